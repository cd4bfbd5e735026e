"""Conversion of a layer's argument to one value for each spatial axis."""

import functools
from collections.abc import Iterable
from typing import Any


def get_ndtuple(value: Any, *, n: int, allow_zero: bool = True) -> tuple[int, ...]:
    items = tuple(map(int, value)) if isinstance(value, Iterable) else (int(value),) * n
    minimum = 0 if allow_zero else 1
    if len(items) != n or min(items) < minimum:
        raise AssertionError(f"value must be 1 or {n} integers from {minimum}, got {value!r}")
    return items


_single, _pair, _triple, _quadruple = (functools.partial(get_ndtuple, n=n) for n in (1, 2, 3, 4))
_pair_nonzero = functools.partial(_pair, allow_zero=False)
_triple_nonzero = functools.partial(_triple, allow_zero=False)
