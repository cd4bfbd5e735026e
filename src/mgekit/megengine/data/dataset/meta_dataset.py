"""The dataset interfaces, and the datasets that combine arrays or other datasets."""

import abc
import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn


class Dataset(abc.ABC):
    """A sequence of samples."""

    @abc.abstractmethod
    def __getitem__(self, index: int) -> Any: ...

    @abc.abstractmethod
    def __len__(self) -> int: ...


class StreamDataset(Dataset):
    """An iterable of samples, which may be endless."""

    @abc.abstractmethod
    def __iter__(self) -> Iterator[Any]: ...

    def __getitem__(self, index: int) -> NoReturn:
        raise TypeError(f"{type(self).__name__} is a StreamDataset, which has no index {index}")

    def __len__(self) -> NoReturn:
        raise TypeError(f"{type(self).__name__} is a StreamDataset, which has no length")


class ArrayDataset(Dataset):
    """Sample `i` is the tuple of element `i` of each array."""

    def __init__(self, *arrays: Any) -> None:
        if len(set(lengths := [len(array) for array in arrays])) > 1:
            raise ValueError(f"the arrays must have equal lengths, got {lengths}")
        self.arrays: Sequence[Any] = arrays

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return tuple(array[index] for array in self.arrays)

    def __len__(self) -> int:
        return len(self.arrays[0])


class ConcatDataset(Dataset):
    """The samples of each of `datasets` in turn."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)
        if not self.datasets:
            raise ValueError("datasets must contain at least 1 dataset, got 0")
        self.cumulative_sizes = list(itertools.accumulate(map(len, self.datasets)))

    def __getitem__(self, index: int) -> Any:
        if not -len(self) <= index < len(self):
            raise IndexError(f"index must be from {-len(self)} to {len(self) - 1}, got {index}")
        index %= len(self)
        dataset_index = bisect.bisect(self.cumulative_sizes, index)
        start = self.cumulative_sizes[dataset_index - 1] if dataset_index else 0
        return self.datasets[dataset_index][index - start]

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]
