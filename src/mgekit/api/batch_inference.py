"""Runs a model on many samples: decoding overlaps inference, and samples are batched if proven."""

import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from mgekit.api import input_resolution
from mgekit.data.input_spec import InputSpec
from mgekit.data.preprocessing import compute_canvas_size
from mgekit.dtypes import Array
from mgekit.errors import FormatError, InputError, MgekitError, RunError, UnsupportedError
from mgekit.graph.model import Model
from mgekit.runtime.cpu_limit import get_usable_cpu_count
from mgekit.runtime.session import Session

EXECUTORS = ("local", "ray")
#: The errors that concern one sample, and not the others.
SAMPLE_ERRORS = (FormatError, InputError, RunError, UnsupportedError)

#: Up to this many pixels, each core runs its own samples, which is faster than sharing one sample.
_MAX_CONCURRENT_PIXELS = 640 * 640
#: A default batch has at most this many samples, and on a CPU at most this many pixels in each.
_DEFAULT_BATCH_SIZE, _MAX_CPU_BATCHED_PIXELS = 32, 64 * 64
#: The number of small samples that are decoded ahead, which continues while the model compiles.
_SMALL_SAMPLE_PREFETCH_COUNT = 48
#: Samples of unknown size may be large, so few of them are in memory at once.
_MAX_LARGE_SAMPLE_DECODERS = 4


@dataclass(frozen=True)
class Schedule:
    """How the samples are distributed over threads."""

    batch_size: int
    worker_count: int
    #: Whether each worker runs the model on one thread. Otherwise the caller runs it, in order.
    is_concurrent: bool
    executor: str


def create_schedule(
    spec: InputSpec,
    session_options: dict[str, Any],
    batch_size: int | None,
    sample_count: int | None,
    models: Sequence[Model],
    executor: str,
    requires_order: bool = False,
) -> Schedule:
    if executor not in EXECUTORS:
        raise InputError(f"executor= must be one of {EXECUTORS}, got {executor!r}")
    if batch_size is not None and (not isinstance(batch_size, int) or batch_size < 1):
        raise InputError(f"batch_size= must be an integer of at least 1, got {batch_size!r}")
    worker_count = session_options["threads"] or get_usable_cpu_count()
    pixel_count: float = math.inf
    if spec.preparation.size is not None or spec.preparation.crop is not None:
        pixel_count = math.prod(compute_canvas_size(spec.preparation, (1, 1)))
    is_cpu, is_small = session_options["device"] == "cpu", pixel_count <= _MAX_CONCURRENT_PIXELS
    if batch_size is None:
        benefits = pixel_count <= _MAX_CPU_BATCHED_PIXELS if is_cpu else is_small
        batch_size = _DEFAULT_BATCH_SIZE if benefits else 1
    operators = [op for model in models for op in model.operators]
    is_concurrent = (
        is_cpu
        and is_small
        and not requires_order
        and session_options["backend"] in ("auto", "onnxruntime")
        and (sample_count or 0) >= worker_count * batch_size
        # Only the main thread can interrupt a loop.
        and all((op.rules.pure or op.rules.holds_tensors) and op.type != "Loop" for op in operators)
    )
    if not is_small:
        worker_count = min(worker_count, _MAX_LARGE_SAMPLE_DECODERS)
    return Schedule(batch_size, worker_count, is_concurrent, executor)


class BatchRunner:
    """Runs a model on samples that differ in the input `input_name`. It can be pickled."""

    def __init__(
        self,
        model: Model,
        input_name: str | None,
        session_options: dict[str, Any],
        schedule: Schedule,
    ) -> None:
        self._input_name, self._batch_size = input_name, schedule.batch_size
        threads = 1 if schedule.is_concurrent else session_options["threads"]
        if schedule.executor == "ray":  # each actor reserves this many CPUs
            threads = session_options["threads"] or 1
        options: dict[str, Any] = session_options | {"threads": threads}
        self.session = Session(model, **options)
        self._proofs: dict[tuple[Any, ...], bool] = {}

    def run_samples(self, samples: Sequence[InputSpec]) -> list[Sequence[Array] | MgekitError]:
        """Return the outputs or the error of each sample."""
        # A partial batch runs sample by sample, so that only two shapes are compiled.
        if len(samples) == self._batch_size > 1 and (results := self._run_batch(samples)):
            return results
        results = []
        for sample in samples:
            try:
                outputs = input_resolution.run_with_image_hint(self.session, sample, sample.arrays)
            except SAMPLE_ERRORS as error:
                results.append(error)
            else:
                results.append(outputs)
        return results

    def _run_batch(self, samples: Sequence[InputSpec]) -> list[Sequence[Array] | MgekitError]:
        """Return an empty list if the samples must run separately."""
        from mgekit.transforms.batch_independence import is_batch_independent

        name, first = self._input_name, samples[0].arrays
        if name is None or any(x.arrays.keys() != first.keys() for x in samples):
            return []
        for key, array in first.items():
            others = [sample.arrays[key] for sample in samples]
            if not all(
                (x.shape, x.dtype) == (array.shape, array.dtype) if key == name else x is array
                for x in others
            ):
                return []
        shapes = {key: array.shape or (1,) for key, array in first.items()}
        if name not in shapes:
            return []
        if (signature := tuple(shapes.items())) not in self._proofs:
            model = self.session.model
            self._proofs[signature] = is_batch_independent(model, shapes, name, len(samples))
        if not self._proofs[signature]:
            return []
        batch = np.concatenate([np.atleast_1d(sample.arrays[name]) for sample in samples])
        try:
            outputs = self.session.run(first | {name: batch})
        except SAMPLE_ERRORS:  # separate runs attribute the error to its sample
            return []
        return [[x[index : index + 1] for x in outputs] for index in range(len(samples))]


class SampleTask[Item, Loaded, Result](Protocol):
    """The work for each sample. It is pickled for the executor "ray"."""

    def load_sample(self, item: Item) -> Loaded:
        """Read and preprocess one sample. Several threads call this at once."""

    def process_samples(self, samples: Sequence[Loaded]) -> list[Result]:
        """Run the model on one batch, and return a result for each sample."""


def map_task[Item, Loaded, Result](
    task: SampleTask[Item, Loaded, Result],
    items: Iterable[Item],
    schedule: Schedule,
    models: Sequence[Model],
    session_options: dict[str, Any],
) -> Generator[Result]:
    """Yield the results in the order of `items`. The memory does not grow with their number."""
    split = functools.partial(itertools.batched, n=schedule.batch_size, strict=False)
    if schedule.executor == "ray":
        from mgekit.api.ray_executor import map_on_ray

        with closing(map_on_ray(task, split(items), models, session_options)) as batches:
            yield from itertools.chain.from_iterable(batches)
        return
    worker_count = schedule.worker_count
    prefetch_count = worker_count + schedule.batch_size
    if schedule.is_concurrent:
        prefetch_count = max(prefetch_count, _SMALL_SAMPLE_PREFETCH_COUNT)
    with closing(_map_in_threads(task.load_sample, items, worker_count, prefetch_count)) as loaded:
        if schedule.is_concurrent:
            batches = _map_in_threads(
                task.process_samples, split(loaded), worker_count, 2 * worker_count
            )
        else:
            batches = (task.process_samples(samples) for samples in split(loaded))
        with closing(batches):
            yield from itertools.chain.from_iterable(batches)


def _map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], worker_count: int, buffer_size: int
) -> Generator[Result]:
    pool = ThreadPoolExecutor(worker_count, "mgekit")
    try:
        yield from pool.map(function, items, buffersize=buffer_size)
    finally:
        pool.shutdown(cancel_futures=True)
