"""Distributes the batches of a `SampleTask` over a Ray cluster, with Ray Data."""

import pickle
from collections.abc import Generator, Iterable, Sequence
from typing import Any

from mgekit.errors import MgekitError, UnsupportedError
from mgekit.graph.model import Model
from mgekit.graph.rewrite import walk_operators

#: The operators whose results depend on the previous runs of the same session.
_STATEFUL_TYPES = ("AddUpdate", "ReadState", "UpdateState")
_BATCHES_PER_BLOCK = 16


class _BatchWorker:
    """A Ray actor, which compiles the model once. Rows are pickled, so Arrow converts nothing."""

    def __init__(self, task_references: list[Any]) -> None:
        import ray

        self._task = ray.get(task_references[0])

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        try:
            samples = list(map(self._task.load_sample, pickle.loads(row["payload"])))
            results = self._task.process_samples(samples)
        except (MgekitError, OSError) as error:  # Ray would wrap it in a type of its own
            results = error
        return {"payload": pickle.dumps(results)}


def map_on_ray(
    task: Any,
    batches: Iterable[Sequence[Any]],
    models: Sequence[Model],
    session_options: dict[str, Any],
) -> Generator[list[Any]]:
    """Yield the results of each batch in order. This connects to a cluster, and starts none."""
    for model in models:
        for op in walk_operators(model.operators):
            if op.type in _STATEFUL_TYPES or op.rules.is_random(op):
                raise UnsupportedError(
                    f"executor='ray' requires a model without state or random numbers, "
                    f"but this one has the operator {op.type}"
                )
    ray = _connect_to_cluster()
    rows = [{"payload": pickle.dumps(batch)} for batch in batches]
    if not rows:
        return
    cpu_count, uses_gpu = session_options["threads"] or 1, session_options["device"] != "cpu"
    resources = ray.cluster_resources()
    actor_count = int(resources.get("GPU", 0) if uses_gpu else resources.get("CPU", 0) // cpu_count)
    if not actor_count:
        requirement = "a GPU" if uses_gpu else f"{cpu_count} CPUs for threads="
        raise UnsupportedError(f"executor='ray' requires {requirement}, but the cluster has fewer")
    block_count = min(len(rows), max(actor_count, len(rows) // _BATCHES_PER_BLOCK))
    dataset = ray.data.from_items(rows, override_num_blocks=block_count).map(
        _BatchWorker,
        fn_constructor_args=[[ray.put(task)]],  # the weights are stored once on each node
        compute=ray.data.ActorPoolStrategy(min_size=1, max_size=min(actor_count, block_count)),
        num_cpus=cpu_count,
        num_gpus=int(uses_gpu),
    )
    dataset.context.execution_options.preserve_order = True  # each dataset has its own context
    dataset.context.enable_progress_bars = False
    for row in dataset.iter_rows():
        if isinstance(results := pickle.loads(row["payload"]), Exception):
            raise results
        yield results


def _connect_to_cluster() -> Any:
    try:
        import ray.data
    except ImportError:
        raise UnsupportedError(
            "executor='ray' requires Ray Data: pip install 'mgekit[ray]'"
        ) from None
    if not ray.is_initialized():
        try:
            ray.init(address="auto", log_to_driver=False)
        except ConnectionError:
            raise UnsupportedError(
                "executor='ray' requires a running cluster; start one with `ray start`, "
                "set RAY_ADDRESS, or call ray.init first"
            ) from None
    return ray
