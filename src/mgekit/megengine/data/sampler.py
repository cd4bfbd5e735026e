"""Samplers, which yield the dataset indices of each batch."""

import functools
import itertools
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from mgekit.megengine.distributed.group import get_rank, get_world_size


def _validate_count(name: str, value: Any) -> None:
    if not isinstance(value, int | np.integer) or isinstance(value, bool) or value <= 0:
        raise ValueError(f"{name} must be a positive integer, got {value!r}")


def _validate_sequence(name: str, value: Any) -> None:
    if not isinstance(value, Sequence | np.ndarray | None):
        raise ValueError(f"{name} must be a sequence or None, got {type(value).__name__}")


class Sampler:
    """The base of all samplers."""


class MapSampler(Sampler):
    """Batches this rank's share of the indices that `sample` returns."""

    world_size, rank = 1, 0
    indices: Any = None

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        drop_last: bool = False,
        num_samples: int | None = None,
        world_size: int | None = None,
        rank: int | None = None,
        seed: int | None = None,
    ) -> None:
        _validate_count("batch_size", batch_size)
        if not isinstance(drop_last, bool):
            raise ValueError(f"drop_last must be a bool, got {drop_last!r}")
        self.dataset, self.batch_size, self.drop_last = dataset, batch_size, drop_last
        self.world_size = get_world_size() if world_size is None else world_size
        self.rank = get_rank() if rank is None else rank
        _validate_count("world_size", self.world_size)
        if self.world_size > 1 and not 0 <= self.rank < self.world_size:
            raise ValueError(f"rank must be from 0 to {self.world_size - 1}, got {self.rank}")
        if num_samples is not None:
            _validate_count("num_samples", num_samples)
            self.num_samples = math.ceil(num_samples / self.world_size)
        if drop_last and self.num_samples < batch_size:
            raise ValueError(
                f"with drop_last=True, batch_size must be at most the {self.num_samples} samples "
                f"of each rank, got {batch_size}"
            )
        # The ranks take disjoint shares only if all of them draw the same order.
        self.rng = np.random.RandomState(0 if seed is None and self.world_size > 1 else seed)

    @functools.cached_property
    def num_samples(self) -> int:
        """The number of samples of each rank in one epoch."""
        population = self.dataset if self.indices is None else self.indices
        return math.ceil(len(population) / self.world_size)

    def sample(self) -> Iterable[Any]:
        """Return the indices of one epoch, for all ranks."""
        raise NotImplementedError(f"{type(self).__name__} must implement sample()")

    def scatter(self, indices: Sequence[Any]) -> list[Any]:
        """Return this rank's share. The first indices repeat, so that all shares are equal."""
        total_count = self.num_samples * self.world_size
        if len(indices) > total_count:
            raise ValueError(
                f"sample() must return at most {total_count} indices, got {len(indices)}; pass "
                "their count as num_samples="
            )
        repeated = itertools.cycle(indices)
        return list(itertools.islice(repeated, self.rank, total_count, self.world_size))

    def batch(self) -> Iterator[list[Any]]:
        indices = list(self.sample())
        if self.world_size > 1:
            indices = self.scatter(indices)
        for batch in itertools.batched(indices, self.batch_size, strict=False):
            if len(batch) == self.batch_size or not self.drop_last:
                yield list(batch)

    def __iter__(self) -> Iterator[list[Any]]:
        return self.batch()

    def __len__(self) -> int:
        full_count, remainder = divmod(self.num_samples, self.batch_size)
        return full_count + bool(remainder and not self.drop_last)


class StreamSampler(Sampler):
    """Sets the batch size for a `StreamDataset`. Its indices only count the samples."""

    def __init__(self, batch_size: int = 1) -> None:
        _validate_count("batch_size", batch_size)
        self.batch_size = batch_size

    def sample(self) -> Iterable[int]:
        return itertools.count()

    def batch(self) -> Iterator[list[int]]:
        return map(list, itertools.batched(self.sample(), self.batch_size, strict=False))

    def __iter__(self) -> Iterator[list[int]]:
        return self.batch()


class SequentialSampler(MapSampler):
    """Yields `indices`, or all of the dataset's, in order."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        drop_last: bool = False,
        indices: Any = None,
        world_size: int | None = None,
        rank: int | None = None,
    ) -> None:
        _validate_sequence("indices", indices)
        self.indices = indices
        super().__init__(dataset, batch_size, drop_last, None, world_size, rank)

    def sample(self) -> Iterable[Any]:
        return range(len(self.dataset)) if self.indices is None else self.indices


class RandomSampler(MapSampler):
    """Yields a new permutation of `indices`, or of all of the dataset's, in each epoch."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        drop_last: bool = False,
        indices: Any = None,
        world_size: int | None = None,
        rank: int | None = None,
        seed: int | None = None,
    ) -> None:
        _validate_sequence("indices", indices)
        self.indices = indices
        super().__init__(dataset, batch_size, drop_last, None, world_size, rank, seed)

    def sample(self) -> list[Any]:
        population = len(self.dataset) if self.indices is None else self.indices
        return self.rng.permutation(population).tolist()


class ReplacementSampler(MapSampler):
    """Draws `num_samples` indices with replacement, in proportion to `weights`."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        drop_last: bool = False,
        num_samples: int | None = None,
        weights: Any = None,
        world_size: int | None = None,
        rank: int | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(dataset, batch_size, drop_last, num_samples, world_size, rank, seed)
        _validate_sequence("weights", weights)
        if weights is not None and len(weights) != len(dataset):
            raise ValueError(
                f"weights must have the dataset's length, {len(dataset)}, got {len(weights)}"
            )
        self.weights = None if weights is None else np.array(weights) / sum(weights)

    def sample(self) -> list[int]:
        total_count = self.num_samples * self.world_size
        return self.rng.choice(len(self.dataset), total_count, p=self.weights).tolist()


class Infinite(MapSampler):
    """Repeats the epochs of `sampler`. It is its own iterator, so a new loop continues the last."""

    sampler_iter: Iterator[list[Any]] = iter(())

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler

    def __iter__(self) -> Self:
        return self

    batch = __iter__

    def __next__(self) -> list[Any]:
        if (indices := next(self.sampler_iter, None)) is not None:
            return indices
        self.sampler_iter = iter(self.sampler)
        return next(self.sampler_iter)

    def __len__(self) -> int:
        return sys.maxsize

    def __getattribute__(self, name: str) -> Any:
        """Forward the attributes of a `MapSampler`, including those with a class default."""
        if name in ("world_size", "rank", "indices", "num_samples"):
            return getattr(self.sampler, name)
        return super().__getattribute__(name)

    def __getattr__(self, name: str) -> Any:
        if name == "sampler" or name.startswith("__"):  # before unpickling sets the state
            raise AttributeError(name)
        return getattr(self.sampler, name)
