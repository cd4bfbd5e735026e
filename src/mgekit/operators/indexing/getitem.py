"""NumPy-style indexing, built from the operators in `slicing` and `gathering`."""

import itertools
from collections.abc import Sequence
from types import EllipsisType
from typing import Any

import numpy as np

from mgekit import params
from mgekit._frozen import Frozen
from mgekit.dtypes import BOOL, INT32
from mgekit.errors import GraphError
from mgekit.graph.nodes import Var, apply
from mgekit.graph.shapes import check_axis, unify_shapes
from mgekit.operators.core.arithmetic import maximum
from mgekit.operators.core.checks import check_rank
from mgekit.operators.core.ranges import arange, create_axis_indices
from mgekit.operators.core.shape import (
    as_shape_var,
    broadcast_to,
    expand_dims,
    flatten,
    get_dim_vars,
    reshape,
    shape_of,
    squeeze,
    zeros,
)
from mgekit.operators.core.tensors import VarLike, as_var, constant
from mgekit.operators.indexing.selection import cond_take, nonzero
from mgekit.operators.indexing.slicing import IndexItem, apply_index_operator

__all__ = ["add_at", "gather", "one_hot", "roll", "scatter", "set_at", "take"]


class IndexArray(Frozen):
    """Marks a variable in a key as an index array, even if it has only one element."""

    var: Var


class _ParsedKey:
    """A NumPy key for `x`, as the items of an index operator.

    MegEngine has no rank 0, so a `Var` of shape (1,) is a single index, like an int.
    """

    def __init__(self, x: Var, key: Any) -> None:
        raw = key if isinstance(key, tuple) else [key]
        keys = [_convert_key_entry(k) for k in raw]
        indexed_axis_count = sum(map(_count_indexed_axes, keys))
        if x.shape is not None and indexed_axis_count > x.ndim:
            raise GraphError(
                f"too many indices for {x!r}: expected at most {x.ndim}, got {indexed_axis_count}"
            )
        if sum(k is Ellipsis for k in keys) > 1:
            raise GraphError(f"a key may contain only one ellipsis, got {key!r}")
        #: Whether the key contains an array, and so requires the MultiAxisVec operators.
        self.advanced = any(map(_is_array, raw, keys))
        #: The axes that None adds: to `x` beforehand if `advanced`, else to the result.
        self.added: list[int] = []
        self.items: list[IndexItem[VarLike]] = []
        axis = position = 0
        runs = [entry_type for entry_type, _ in itertools.groupby(map(type, keys))]
        if (
            self.advanced
            and indexed_axis_count == x.ndim
            and (Var, EllipsisType, Var) in zip(runs, runs[1:], runs[2:])
        ):
            # An empty ellipsis still separates two arrays, so their axes come first. Emulate that.
            self.added, self.items, position = [0], [IndexItem(0, idx=0)], 1
        for k in keys:
            count = x.ndim - indexed_axis_count if k is Ellipsis else _count_indexed_axes(k)
            item_axis = position if self.advanced else axis
            if k is None:
                self.added.append(position)
            elif isinstance(k, slice):
                if not (k.start is k.stop is k.step is None):
                    self.items.append(IndexItem(item_axis, k.start, k.stop, k.step))
            elif isinstance(k, Var):
                indices = _convert_mask_to_indices(k, x, axis) if k.dtype == BOOL else [k]
                self.items += [
                    IndexItem(item_axis + i, idx=index) for i, index in enumerate(indices)
                ]
            axis += count
            position += 1 if k is None else count * (self.advanced or not isinstance(k, Var))
        self.x = x
        if self.advanced:
            self.x = expand_dims(x, self.added)
        elif self.added and sum(item.idx is not None for item in self.items) == x.ndim:
            self.added = self.added[:-1]  # a scalar result already has the shape (1,)

    def select_elements(self) -> Var:
        """Return the selected elements. Unless `advanced`, the result lacks the added axes."""
        type = "IndexingMultiAxisVec" if self.advanced else "Subtensor"
        return apply_index_operator(type, [self.x], self.items) if self.items else self.x


def _convert_key_entry(k: Any) -> Any:
    """Convert an integer or an array in a key to a variable."""
    if k is None or k is Ellipsis or isinstance(k, slice):
        return k
    k = k.var if isinstance(k, IndexArray) else k
    if isinstance(k, bool | np.bool_):
        raise GraphError(f"an index must be an integer or a mask, got the scalar {k}")
    var = constant(k, INT32) if isinstance(k, Sequence) and not len(k) else as_var(k)
    if not var.dtype.is_integer and var.dtype != BOOL:
        raise GraphError(f"an index must have an integer or bool dtype, got {var!r}")
    return var


def _count_indexed_axes(k: Any) -> int:
    if isinstance(k, Var) and k.dtype == BOOL:
        return k.ndim
    return int(k is not None and k is not Ellipsis)


def _is_array(raw_entry: Any, k: Any) -> bool:
    if isinstance(raw_entry, Var):
        return raw_entry.dtype == BOOL or raw_entry.shape != (1,)
    return isinstance(k, Var) and (
        isinstance(raw_entry, Sequence | IndexArray) or np.ndim(raw_entry) > 0
    )


def _convert_mask_to_indices(mask: Var, x: Var, axis: int) -> list[Var]:
    axes = slice(axis, axis + mask.ndim)
    unify_shapes(mask.dims, x.dims[axes], "the shapes of the mask and the indexed axes")
    return nonzero(reshape(mask, get_dim_vars(x)[axes]))  # the reshape checks the shape at run time


def getitem(x: Var, key: Any) -> Var:
    if isinstance(key, Var) and key.dtype == BOOL and key.ndim == x.ndim:
        return cond_take(key, x)[0]
    parsed = _ParsedKey(x, key)
    return (
        parsed.select_elements()
        if parsed.advanced
        else expand_dims(parsed.select_elements(), parsed.added)
    )


def set_at(x: VarLike, key: Any, value: VarLike) -> Var:
    """A copy of `x` after `x[key] = value`. Of repeated indices, the last one wins.

    Args:
        x: The tensor.
        key: Any NumPy index expression.
        value: The values to store, broadcast to `x[key]`.
    """
    return _update_at("Set", as_var(x), key, value)


def add_at(x: VarLike, key: Any, value: VarLike) -> Var:
    """A copy of `x` with `value` added at `key`, once for each time that an index occurs.

    Args:
        x: The tensor.
        key: Any NumPy index expression.
        value: The values to add, broadcast to `x[key]`.
    """
    return _update_at("Incr", as_var(x), key, value)


def _update_at(update_mode: str, x: Var, key: Any, value: VarLike) -> Var:
    parsed = _ParsedKey(x, key)
    value = as_var(value, x.dtype).astype(x.dtype)
    if parsed.advanced:
        value = broadcast_to(value, shape_of(parsed.select_elements()))
        y = apply_index_operator(
            f"Indexing{update_mode}MultiAxisVec", [parsed.x, value], parsed.items
        )
        return squeeze(y, parsed.added)
    value = broadcast_to(value, shape_of(expand_dims(parsed.select_elements(), parsed.added)))
    value = squeeze(value, parsed.added)
    if not parsed.items:
        return value if update_mode == "Set" else x + value
    return apply_index_operator(f"{update_mode}Subtensor", [x, value], parsed.items)


def _convert_indices(index: VarLike) -> Var:
    var: Var = _convert_key_entry(index)
    if not isinstance(var, Var) or not var.dtype.is_integer:
        raise GraphError(f"indices must be integers, got {var!r}")
    return var.astype(INT32)


def take(x: VarLike, indices: VarLike, axis: int | None = None) -> Var:
    """The entries at `indices` along an axis, or of the flattened tensor.

    The axes of `indices` replace that axis, even if it is a `Var` of shape (1,).

    Args:
        x: The tensor.
        indices: Integers, in any shape.
        axis: The axis that is indexed.
    """
    x = flatten(x) if axis is None else as_var(x)
    type = "Subtensor" if isinstance(indices, int | np.integer) else "IndexingMultiAxisVec"
    return apply_index_operator(
        type, [x], [IndexItem(check_axis(axis or 0, x.ndim), idx=_convert_indices(indices))]
    )


def _create_gather_items(x: Var, axis: int, index: VarLike) -> list[IndexItem[VarLike]]:
    """Return items that select by `index` along `axis`, and are the identity along other axes."""
    index, axis = _convert_indices(index), check_axis(axis, x.ndim)
    check_rank("index", index, x.ndim)
    return [
        IndexItem(i, idx=index if i == axis else create_axis_indices(index, i))
        for i in range(x.ndim)
    ]


def gather(x: VarLike, axis: int, index: VarLike) -> Var:
    """For axis 1, `y[i, j, k] = x[i, index[i, j, k], k]`. The result has the shape of `index`.

    Args:
        x: The tensor.
        axis: The axis that is indexed.
        index: Integers, of the rank of `x`.
    """
    x = as_var(x)
    return apply_index_operator("IndexingMultiAxisVec", [x], _create_gather_items(x, axis, index))


def scatter(x: VarLike, axis: int, index: VarLike, source: VarLike, *, add: bool = False) -> Var:
    """For axis 1, a copy of `x` with `y[i, index[i, j, k], k] = source[i, j, k]`, or `+=`.

    Args:
        x: The tensor.
        axis: The axis that is indexed.
        index: Integers, of the rank of `x`.
        source: The values, in the shape of `index`.
        add: Whether to accumulate instead of overwriting.
    """
    x, index = as_var(x), _convert_indices(index)
    source = broadcast_to(as_var(source, x.dtype).astype(x.dtype), shape_of(index))
    type = "IndexingIncrMultiAxisVec" if add else "IndexingSetMultiAxisVec"
    return apply_index_operator(type, [x, source], _create_gather_items(x, axis, index))


def one_hot(x: VarLike, num_classes: int | Var) -> Var:
    """int32, with a new last axis that is 1 at the class and 0 elsewhere.

    Args:
        x: Class indices.
        num_classes: The size of the new axis.
    """
    x = _convert_indices(x)
    blank = zeros([*get_dim_vars(x), num_classes], INT32)
    marks = broadcast_to(1, [*get_dim_vars(x), 1])
    return apply("IndexingSetOneHot", [blank, x, marks], params.Axis(x.ndim))


def roll(x: VarLike, shift: Any, axis: int | Sequence[int] | None = None) -> Var:
    """Rotate the elements by `shift` along each axis, or along the flattened tensor.

    Args:
        x: The tensor.
        shift: The offset, for all the axes or for each.
        axis: One axis or several.
    """
    x = as_var(x)
    if axis is None:
        return reshape(roll(flatten(x), shift, 0), shape_of(x))
    axes = list(axis) if isinstance(axis, Sequence) else [axis]
    shifts = list(shift) if isinstance(shift, Sequence) else [shift] * len(axes)
    if len(shifts) != len(axes):
        raise GraphError(
            f"shift must have one entry for each of {len(axes)} axes, got {len(shifts)}"
        )
    for offset, i in zip(shifts, axes):
        size = maximum(shape_of(x, i), 1)
        order = arange(shape_of(x, i)) - as_shape_var(offset) % size
        x = take(x, order, i)  # negative indices count from the end
    return x
