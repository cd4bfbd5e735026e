"""Indexing and item assignment on tensors, with support for rank 0, which the graph lacks."""

from typing import Any

import numpy as np

from mgekit import ops
from mgekit.dtypes import BOOL, INT32
from mgekit.errors import GraphError
from mgekit.graph.nodes import Var
from mgekit.megengine.argument_errors import ArgumentIndexError, ArgumentValueError
from mgekit.megengine.lazy.lazy_tensor import LazyTensor
from mgekit.megengine.lazy.operands import get_rank, is_symbolic, to_dims, to_var
from mgekit.operators.indexing.getitem import IndexArray, getitem


def _split_key(key: Any, rank: int) -> list[Any]:
    # As in old NumPy releases, a list is treated as a tuple unless it contains only numbers.
    is_tuple = isinstance(key, tuple) or (
        isinstance(key, list)
        and any(
            get_rank(index)
            or index is None
            or index is Ellipsis
            or isinstance(index, slice | LazyTensor)
            for index in key
        )
    )
    entries = [_resolve_boolean(index) for index in (key if is_tuple else [key])]
    if (ellipsis_count := sum(index is Ellipsis for index in entries)) > 1:
        raise ArgumentIndexError(f"a key may contain only one ellipsis, got {ellipsis_count}")
    axis_count = sum(index is not None and index is not False for index in entries) - ellipsis_count
    if axis_count > rank:
        raise ArgumentIndexError(f"too many indices: expected at most {rank}, got {axis_count}")
    return entries


def _resolve_boolean(index: Any) -> Any:
    """A boolean scalar adds an axis: True becomes None, and False, whose axis is empty, stays."""
    is_tensor = isinstance(index, LazyTensor) and index._scalar and index._var.dtype == BOOL
    if is_tensor or isinstance(index, bool | np.bool_):
        return None if index else False
    return index


def _is_scalar_index(index: Any) -> bool:
    return not (
        index is None or index is Ellipsis or isinstance(index, slice | range) or get_rank(index)
    )


def _is_basic_index(index: Any) -> bool:
    return index is None or index is Ellipsis or isinstance(index, slice) or _is_scalar_index(index)


def _convert_index(index: Any) -> Any:
    if isinstance(index, slice):
        return slice(*(to_dims(bound)[0] for bound in (index.start, index.stop, index.step)))
    if index is None or index is Ellipsis:
        return index
    if type(index) is float:
        raise ArgumentIndexError(f"an index must be an integer, got {index}")
    if _is_scalar_index(index):
        return to_dims(index)[0]
    is_empty_list = (
        get_rank(index) == 1 and not isinstance(index, LazyTensor) and len(index) == 0
    )  # it has no dtype
    var = to_var(
        index if is_symbolic(index) else np.asarray(index), INT32 if is_empty_list else None
    )
    return var if var.dtype == BOOL else IndexArray(var)


def get_item(x: LazyTensor, key: Any) -> tuple[Var, bool]:
    """Return the variable for `x[key]`, and whether the result has rank 0."""
    entries = _split_key(key, x._var.ndim)
    if any(index is False for index in entries):
        true_entries = [None if index is False else index for index in entries]
        if not all(map(_is_basic_index, true_entries)):
            raise IndexError(f"False cannot be combined with an index array, got {key!r}")
        var, _ = get_item(x, tuple(true_entries))
        output_entries = [
            index for index in entries if index is False or not _is_scalar_index(index)
        ]
        keys = tuple(
            index if index is Ellipsis else slice(0 if index is False else None)
            for index in output_entries
        )
        return getitem(var, keys), False
    if x._scalar:
        if not all(index is None or index is Ellipsis for index in entries):
            raise IndexError(f"an index of a rank-0 tensor must be None or ..., got {key!r}")
        new_axis_count = sum(index is None for index in entries)
        return ops.reshape(x._var, [1] * new_axis_count), not new_axis_count
    keys = tuple(map(_convert_index, entries))
    explicit_entries = [index for index in entries if index is not Ellipsis]
    scalar = len(explicit_entries) == x._var.ndim and all(map(_is_scalar_index, explicit_entries))
    return getitem(x._var, keys[0] if len(keys) == 1 else keys), scalar


def _has_one_element(value: Any) -> bool:
    """Read the size through the tensor, so that a recording guards it."""
    return not isinstance(value, LazyTensor) or bool(value._element_count == 1)  # type: ignore[attr-defined]


def set_item(x: LazyTensor, key: Any, value: Any) -> Var:
    """Return the variable that `x` has after `x[key] = value`."""
    entries = _split_key(key, x._var.ndim)
    if any(index is False for index in entries):
        return x._var
    keys = tuple(map(_convert_index, entries))
    source = to_var(value, x._var.dtype)
    if len(keys) == 1 and isinstance(mask := keys[0], Var) and mask.dtype == BOOL:
        trailing_rank = x._var.ndim - mask.ndim
        if get_rank(value) <= trailing_rank or (source.dims == (1,) and _has_one_element(value)):
            # Every selected element gets the same value, so no shape depends on the mask.
            return ops.where(ops.expand_dims(mask, range(mask.ndim, x._var.ndim)), source, x._var)
    try:
        return ops.set_at(x._var, keys, source)
    except GraphError as error:
        getitem(x._var, keys)  # raises if the key is the cause
        raise ArgumentValueError(f"value must broadcast to the selection: {error}") from error
