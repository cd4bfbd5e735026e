"""Merges the samples of a batch."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np


class Collator:
    """Stacks arrays and numbers along a new first axis, inside any nesting of containers."""

    def apply(self, inputs: Sequence[Any]) -> Any:
        first = inputs[0]
        if isinstance(first, str | bytes):
            return inputs
        if isinstance(first, int | float | np.generic):
            return np.array(inputs)
        if isinstance(first, Mapping):
            return {key: self.apply([sample[key] for sample in inputs]) for key in first}
        if isinstance(first, Sequence):
            return _rebuild_sequence(first, map(self.apply, zip(*inputs)))
        if not hasattr(first, "__array__") or np.asarray(first).dtype.hasobject:
            raise TypeError(
                "a sample must consist of numeric arrays, numbers, strings, dicts and sequences, "
                f"got {getattr(first, 'dtype', type(first).__name__)}; pass a collator= for it"
            )
        return np.ascontiguousarray(np.stack(inputs))


def map_arrays(function: Callable[[Any], Any], batch: Any) -> Any:
    """Apply `function` to each numeric array of a collated batch."""
    if isinstance(batch, Mapping):
        return {key: map_arrays(function, value) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        return _rebuild_sequence(batch, (map_arrays(function, value) for value in batch))
    is_numeric = isinstance(batch, np.ndarray) and batch.dtype.kind not in "OSU"
    return function(batch) if is_numeric else batch


def _rebuild_sequence(template: Any, items: Iterable[Any]) -> Any:
    """A named tuple keeps its class, and any other sequence becomes a list."""
    return type(template)(*items) if hasattr(template, "_fields") else list(items)
