"""`DataLoader`: reads, transforms and collates batches, in this process or in workers."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from mgekit.megengine.data import workers
from mgekit.megengine.data.collator import Collator, map_arrays
from mgekit.megengine.data.dataset import StreamDataset
from mgekit.megengine.data.sampler import SequentialSampler, StreamSampler
from mgekit.megengine.data.streams import iterate_stream
from mgekit.megengine.data.transform.meta_transform import PseudoTransform
from mgekit.megengine.data.workers import Worker, WorkerInfo, get_worker_info
from mgekit.megengine.random.loader_seeds import generate_loader_seed
from mgekit.megengine.tensor import Tensor

__all__ = ["DataLoader", "WorkerInfo", "get_worker_info"]

_TASKS_PER_WORKER = 2


class DataLoader:
    """An iterable over the batches of `dataset`.

    Args:
        dataset: A `Dataset` or a `StreamDataset`.
        sampler: Selects the samples of each batch. The default yields one at a time, in order.
        transform: Applied to the samples before they are collated.
        collator: Merges the samples of a batch.
        num_workers: The number of worker processes. With 0, the calling process loads the batches.
        timeout: The maximum wait in seconds for a worker's batch or a stream's sample, or 0.
        preload: Yield tensors instead of arrays, and load one batch ahead.
        parallel_stream: Each worker iterates over the stream itself; see `get_worker_info`.
    """

    num_workers = 0
    timeout: float = 0
    preload = parallel_stream = False

    def __init__(
        self,
        dataset: Any,
        sampler: Any = None,
        transform: Any = None,
        collator: Any = None,
        num_workers: int = 0,
        timeout: float = 0,
        preload: bool = False,
        parallel_stream: bool = False,
    ) -> None:
        for name, value in ("num_workers", num_workers), ("timeout", timeout):
            if value < 0:
                raise ValueError(f"{name} must be at least 0, got {value}")
        is_stream = isinstance(dataset, StreamDataset)
        if sampler is None:
            sampler = StreamSampler() if is_stream else SequentialSampler(dataset)
        if is_stream != isinstance(sampler, StreamSampler):
            raise ValueError(
                "sampler must be a StreamSampler if and only if dataset is a StreamDataset, got "
                f"{type(sampler).__name__} for {type(dataset).__name__}"
            )
        self.dataset, self.sampler = dataset, sampler
        self.transform = PseudoTransform() if transform is None else transform
        self.collator = Collator() if collator is None else collator
        self.num_workers, self.timeout = num_workers, timeout
        self.preload, self.parallel_stream = preload, parallel_stream

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        seed = generate_loader_seed()
        worker_count = self.num_workers if workers.CAN_FORK else 0
        if isinstance(self.dataset, StreamDataset):
            function, tasks = self._plan_stream_tasks(worker_count)
        else:
            function, tasks = self._load_indices, iter(self.sampler)
        if worker_count:
            pool = [
                Worker(function, WorkerInfo(index, worker_count, seed + index))
                for index in range(worker_count)
            ]
            return _BatchIterator(self, _ParallelMap(pool, tasks, self.timeout))
        return _BatchIterator(self, map(function, tasks))

    def _load_indices(self, indices: Iterable[Any]) -> Any:
        samples = [self.dataset[index] for index in indices]
        transform = PseudoTransform() if self.transform is None else self.transform
        return self.collator.apply(transform.apply_batch(samples))

    def _plan_stream_tasks(self, worker_count: int) -> tuple[Callable[[Any], Any], Iterator[Any]]:
        """Return the function that loads one batch, and its argument for each batch."""
        batch_size = self.sampler.batch_size

        def load_samples(samples: Iterable[Any]) -> Any:
            transformed = [self.transform.apply(sample) for sample in samples]
            return self.collator.apply(transformed) if transformed else _EndOfShard

        if worker_count and self.parallel_stream:
            shard = iterate_stream(self.dataset)  # it starts after the fork, once in each worker
            sizes = itertools.repeat(batch_size)
            return lambda size: load_samples(itertools.islice(shard, size)), sizes
        stream = iterate_stream(self.dataset, self.timeout)
        if worker_count:
            return load_samples, _iterate_full_batches(stream, batch_size)
        transformed = map(self.transform.apply, stream)
        return self.collator.apply, _iterate_full_batches(transformed, batch_size)


def _iterate_full_batches(samples: Iterator[Any], batch_size: int) -> Iterator[list[Any]]:
    batches = itertools.batched(samples, batch_size, strict=False)
    return (list(batch) for batch in batches if len(batch) == batch_size)


class _EndOfShard:
    """The result of a worker whose own stream has ended."""


class _ParallelMap:
    """Assigns `tasks` to the workers round-robin, and yields the results in the same order."""

    def __init__(self, pool: list[Worker], tasks: Iterator[Any], timeout: float) -> None:
        self._pool, self._tasks, self._timeout = pool, tasks, timeout
        #: The worker of each submitted task, oldest first.
        self._pending: collections.deque[Worker] = collections.deque()
        self._failure: BaseException | None = None
        for worker in pool * _TASKS_PER_WORKER:
            self._submit_task(worker)

    def _submit_task(self, worker: Worker) -> None:
        for task in itertools.islice(self._tasks, 1):
            worker.submit_task(task)
            self._pending.append(worker)

    def _close_pool(self) -> None:
        self._pending.clear()
        for worker in self._pool:
            worker.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._failure is not None:
            raise RuntimeError(
                f"the DataLoader's workers were stopped after {self._failure!r}; call iter() again"
            )
        while self._pending:
            worker = self._pending.popleft()
            try:
                message = worker.receive_message(self._timeout)
            except BaseException as error:  # a part of the message may remain in the pipe
                self._failure = error
                self._close_pool()
                raise
            result = None
            try:
                result = workers.decode_result(message)
            finally:  # as without workers, the iteration can continue after a failed batch
                if result is not _EndOfShard:
                    self._submit_task(worker)
            if result is not _EndOfShard:
                return result
        self._close_pool()
        raise StopIteration


class _BatchIterator:
    """One pass over a `DataLoader`."""

    def __init__(self, loader: DataLoader, batches: Iterator[Any]) -> None:
        self._loader, self._batches = loader, batches
        self._preloaded: list[Any] = []

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if not self._loader.preload:
            return next(self._batches)
        for batch in itertools.islice(self._batches, 2 - len(self._preloaded)):
            self._preloaded.append(map_arrays(Tensor, batch))
        if not self._preloaded:
            raise StopIteration
        return self._preloaded.pop(0)
