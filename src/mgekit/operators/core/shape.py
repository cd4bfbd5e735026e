"""Builders that read or change a shape, and the base classes of the rules in `data_movement`."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from mgekit import params
from mgekit.dtypes import INT32, Array
from mgekit.errors import GraphError
from mgekit.graph.inference import get_partial_values
from mgekit.graph.nodes import Operator, Var, apply
from mgekit.graph.registry import Rules
from mgekit.graph.shapes import (
    MAX_RANK,
    Shape,
    check_axis,
    to_static_shape,
    unify_dims,
)
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Value
from mgekit.operators.core.arithmetic import promote_operands
from mgekit.operators.core.checks import check_positive, check_unique_axes
from mgekit.operators.core.tensors import VarLike, as_var, constant

__all__ = [
    "broadcast_to", "concat", "expand_dims", "flatten", "full", "full_like", "ones", "ones_like",
    "repeat", "reshape", "shape_of", "split", "squeeze", "stack", "swapaxes", "tile", "transpose",
    "zeros", "zeros_like",
]  # fmt: skip

#: An int, an int32 vector as a `Var`, or a sequence of ints and such vectors.
type ShapeLike = Any
NO_AXIS = 7


def normalize_axis(x: Var, axis: int, added: int = 0) -> int:
    """Return the non-negative axis. A non-negative `axis` is valid even if the rank is unknown."""
    return axis if x.shape is None and axis >= 0 else check_axis(axis, x.ndim + added)


def shape_of(x: VarLike, axis: int | None = None) -> Var:
    """The run-time shape of `x` as an int32 vector, or its dimension along one axis.

    Args:
        x: The tensor.
        axis: The axis whose dimension to return. By default, all of them.
    """
    param = params.OptionalAxisV1(NO_AXIS if axis is None else normalize_axis(as_var(x), axis))
    return apply("GetVarShape", [as_var(x)], param)


def get_dim_vars(x: Var) -> list[Var]:
    """Return `shape_of` for each axis, as in `n, c, h, w = sizes_of(x)`."""
    return [shape_of(x, axis) for axis in range(x.ndim)]


def as_shape_var(shape: ShapeLike) -> Var:
    """Convert a `ShapeLike` to one int32 vector."""
    if isinstance(shape, Var):
        return shape.astype(INT32)
    parts: list[Var] = []
    for is_var, run in itertools.groupby(
        _parse_integers(shape) or [1], lambda x: isinstance(x, Var)
    ):
        items = list(run)
        parts += [x.astype(INT32) for x in items] if is_var else [constant(items, INT32)]
    return concat(parts)


def _parse_integers(shape: ShapeLike) -> list[Any]:
    items = list(shape) if isinstance(shape, Sequence | np.ndarray) else [shape]
    try:
        return [x if isinstance(x, Var) else operator.index(x) for x in items]
    except TypeError:
        raise GraphError(f"a shape or axis must be integers or variables, got {shape!r}") from None


def reshape(x: VarLike, shape: ShapeLike) -> Var:
    """The elements of `x` in another shape. One dimension may be -1, and is then inferred.

    Args:
        x: The tensor.
        shape: The shape of the result, as integers or as an int32 `Var`.
    """
    axis, position = NO_AXIS, 0
    for item in [] if isinstance(shape, Var) else _parse_integers(shape):
        if not isinstance(item, Var) and item == -1:
            if axis != NO_AXIS:
                raise GraphError(f"shape may contain only one -1, got {shape}")
            axis = position
        position += int(item.dims[0]) if isinstance(item, Var) else 1
    return apply("Reshape", [as_var(x), as_shape_var(shape)], params.OptionalAxisV1(axis))


def flatten(x: VarLike, start_axis: int = 0, end_axis: int = -1) -> Var:
    """`x` with a range of axes merged into one.

    Args:
        x: The tensor.
        start_axis: The first axis to merge.
        end_axis: The last axis to merge.
    """
    x = as_var(x)
    if x.shape is None and start_axis >= 0 and end_axis == -1:
        return reshape(x, [*(shape_of(x, axis) for axis in range(start_axis)), -1])
    sizes = get_dim_vars(x)
    start, end = check_axis(start_axis, x.ndim), check_axis(end_axis, x.ndim)
    if start > end:
        raise GraphError(f"start_axis must not follow end_axis, got {start_axis} and {end_axis}")
    # If another axis is empty, -1 is ambiguous.
    merges_all_axes = end - start == x.ndim - 1
    merged = -1 if merges_all_axes else functools.reduce(operator.mul, sizes[start : end + 1])
    return reshape(x, [*sizes[:start], merged, *sizes[end + 1 :]])


def broadcast_to(x: VarLike, shape: ShapeLike) -> Var:
    """`x`, repeated along new leading axes and along its axes of size 1.

    Args:
        x: The tensor.
        shape: The shape of the result, as integers or as an int32 `Var`.
    """
    return apply("Broadcast", [as_var(x), as_shape_var(shape)], params.Empty())


def full(shape: ShapeLike, value: Any, dtype: Any = "float32") -> Var:
    """A tensor filled with one value.

    Args:
        shape: The shape of the result, as integers or as an int32 `Var`.
        value: The fill value.
        dtype: The dtype of the result.
    """
    return broadcast_to(as_var(value, dtype).astype(dtype), shape)


def zeros(shape: ShapeLike, dtype: Any = "float32") -> Var:
    """A tensor of zeros.

    Args:
        shape: The shape of the result, as integers or as an int32 `Var`.
        dtype: The dtype of the result.
    """
    return full(shape, 0, dtype)


def ones(shape: ShapeLike, dtype: Any = "float32") -> Var:
    """A tensor of ones.

    Args:
        shape: The shape of the result, as integers or as an int32 `Var`.
        dtype: The dtype of the result.
    """
    return full(shape, 1, dtype)


def full_like(x: VarLike, value: Any) -> Var:
    """One value, in the shape and dtype of `x`.

    Args:
        x: The tensor.
        value: The fill value.
    """
    return full(shape_of(x), value, as_var(x).dtype)


def zeros_like(x: VarLike) -> Var:
    """Zeros, in the shape and dtype of `x`.

    Args:
        x: The tensor.
    """
    return full_like(x, 0)


def ones_like(x: VarLike) -> Var:
    """Ones, in the shape and dtype of `x`.

    Args:
        x: The tensor.
    """
    return full_like(x, 1)


def transpose(x: VarLike, axes: Sequence[int] | None = None) -> Var:
    """`x` with its axes in another order.

    Args:
        x: The tensor.
        axes: For each axis of the result, the axis of `x`. By default they are reversed.
    """
    x = as_var(x)
    rank = len(_parse_integers(axes)) if x.shape is None and axes is not None else x.ndim
    order = (
        range(rank)[::-1] if axes is None else [check_axis(i, rank) for i in _parse_integers(axes)]
    )
    if sorted(order) != list(range(rank)):
        raise GraphError(f"axes must be a permutation of the {rank} axes of {x!r}, got {axes}")
    if x.shape is None:
        return apply("Dimshuffle", [x], params.Dimshuffle(tuple(order), rank))
    return dimshuffle(x, order)


def swapaxes(x: VarLike, axis1: int, axis2: int) -> Var:
    """`x` with two axes exchanged.

    Args:
        x: The tensor.
        axis1: The first axis.
        axis2: The second axis.
    """
    x = as_var(x)
    order = list(range(x.ndim))
    i, j = check_axis(axis1, x.ndim), check_axis(axis2, x.ndim)
    order[i], order[j] = j, i
    return dimshuffle(x, order)


def dimshuffle(x: Var, pattern: Sequence[int]) -> Var:
    """Reorder axes. -1 inserts an axis of size 1, and an omitted axis must have size 1."""
    if list(pattern) == list(range(x.ndim)):
        return x
    return apply("Dimshuffle", [x], params.Dimshuffle(tuple(pattern), x.ndim))


def expand_dims(x: VarLike, axis: int | Sequence[int]) -> Var:
    """`x` with new axes of size 1.

    Args:
        x: The tensor.
        axis: Their positions in the result.
    """
    x, axes = as_var(x), _parse_integers(axis)
    return _add_or_remove_axes(x, "ADD_1", sorted(normalize_axis(x, i, len(axes)) for i in axes))


def squeeze(x: VarLike, axis: int | Sequence[int]) -> Var:
    """Remove axes of size 1. Removing every axis results in the shape (1,).

    Args:
        x: The tensor.
        axis: The axis or axes to remove.
    """
    x = as_var(x)
    return _add_or_remove_axes(
        x, "REMOVE", sorted(normalize_axis(x, i) for i in _parse_integers(axis))[::-1]
    )


def _add_or_remove_axes(x: Var, method: str, axes: list[int]) -> Var:
    check_unique_axes("axis", axes)
    desc = tuple(params.AxisDesc(method, axis) for axis in axes)
    return apply("AxisAddRemove", [x], params.AxisAddRemove(desc)) if axes else x


def concat(xs: Sequence[VarLike], axis: int = 0) -> Var:
    """The tensors joined along an existing axis.

    Args:
        xs: The tensors.
        axis: The only axis in which their dimensions may differ.
    """
    if isinstance(xs, Var) or not len(xs):
        raise GraphError(f"xs must be a list of one or more tensors, got {xs!r}")
    parts = promote_operands(*xs)
    axis = normalize_axis(parts[0], axis)
    return parts[0] if len(parts) == 1 else apply("Concat", parts, params.Axis(axis))


def stack(xs: Sequence[VarLike], axis: int = 0) -> Var:
    """Tensors of one shape, joined along a new axis.

    Args:
        xs: The tensors.
        axis: The position of the new axis.
    """
    return concat([expand_dims(x, axis) for x in xs], axis)


def split(x: VarLike, sections: int | Sequence[int], axis: int = 0) -> list[Var]:
    """Split `x` into parts along an axis.

    Args:
        x: The tensor.
        sections: The number of parts, of nearly equal size, or the indices at which to split.
        axis: The axis to split.
    """
    x = as_var(x)
    size = shape_of(x, axis)
    if isinstance(sections, int | np.integer):
        count = int(sections)
        check_positive("sections", count)
        return split_by_sizes(x, [(size + (count - 1 - i)) // count for i in range(count)], axis)
    edges = [0, *_parse_integers(sections), size]
    return split_by_sizes(x, [end - start for start, end in itertools.pairwise(edges)], axis)


def split_by_sizes(x: Var, sizes: Sequence[VarLike], axis: int) -> list[Var]:
    if len(sizes) == 1:
        return [x]
    inputs = [x, *(as_shape_var(size) for size in sizes)]
    return list(Operator("Split", inputs, [params.Axis(normalize_axis(x, axis))]).outputs)


def repeat(x: VarLike, repeats: int | Var, axis: int | None = None) -> Var:
    """Repeat each element along an axis, or of the flattened tensor.

    Args:
        x: The tensor.
        repeats: The number of copies of each element.
        axis: The axis along which to repeat.
    """
    x = flatten(x) if axis is None else as_var(x)
    return _repeat_along_axis(x, check_axis(axis or 0, x.ndim), repeats, inner=True)


def tile(x: VarLike, reps: int | Sequence[int | Var]) -> Var:
    """Repeat the whole of `x` along each axis.

    Args:
        x: The tensor.
        reps: The number of copies along each axis, aligned with the last axes.
    """
    x, counts = as_var(x), _parse_integers(reps)
    x = expand_dims(x, range(len(counts) - x.ndim))
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        if isinstance(count, Var) or count != 1:
            x = _repeat_along_axis(x, axis, count, inner=False)
    return x


def _repeat_along_axis(x: Var, axis: int, count: int | Var, inner: bool) -> Var:
    sizes: list[Any] = get_dim_vars(x)
    new_axis = axis + inner
    expanded = broadcast_to(expand_dims(x, new_axis), [*sizes[:new_axis], count, *sizes[new_axis:]])
    return reshape(expanded, [*sizes[:axis], sizes[axis] * count, *sizes[axis + 1 :]])


def get_shape_dims(shape: Var) -> Shape:
    """Return the dimensions in a shape tensor, with a symbol for each unknown one."""
    if shape.ndim != 1 or shape.dtype.is_quantized:
        raise GraphError(f"a shape must be an unquantized vector, got {shape!r}")
    entries = shape.get_elements()
    if not 0 < len(entries) <= MAX_RANK:
        raise GraphError(f"a shape must have 1 to {MAX_RANK} dimensions, got {len(entries)}")
    return entries


class DataMovement(Rules):
    """An operator that only moves elements, so its kernel also accepts symbolic dimensions."""

    infers_values = True

    def count_data_inputs(self, op: Operator) -> int:
        """Return the number of leading inputs that are data, and not indices or shapes."""
        return 1

    def values(self, op: Operator, *inputs: Var) -> Any:
        arrays = get_partial_values(op, self.count_data_inputs(op))
        return self.kernel(op, *arrays) if arrays else None


class AxisPermutation(DataMovement):
    """Reorders, adds and removes axes. The pattern maps each output axis to an input axis or -1."""

    def pattern(self, op: Operator) -> list[int]:
        raise NotImplementedError

    def shapes(self, op: Operator, x: Var) -> Shape:
        pattern = self.pattern(op)
        kept = [axis for axis in pattern if axis >= 0]
        check_unique_axes("the pattern", kept)
        for axis in set(range(x.ndim)) - set(kept):
            unify_dims(x.dims[axis], 1, f"the actual and required sizes of the removed axis {axis}")
        return tuple(1 if axis < 0 else x.dims[axis] for axis in pattern)

    def kernel(self, op: Operator, x: Array) -> Array:
        kept = [axis for axis in self.pattern(op) if axis >= 0]
        dropped = [axis for axis in range(x.ndim) if axis not in kept]
        return x.transpose(kept + dropped).reshape(to_static_shape(op.output.dims))

    def gradient(self, op: Operator, dy: Var) -> Var:
        pattern = self.pattern(op)
        axes = range(op.inputs[0].ndim)
        return dimshuffle(dy, [pattern.index(axis) if axis in pattern else -1 for axis in axes])

    def lower(self, op: Operator, g: Emitter, x: Value) -> Value:
        pattern = self.pattern(op)
        kept = [axis for axis in pattern if axis >= 0]
        if dropped := [axis for axis in range(op.inputs[0].ndim) if axis not in kept]:
            x = g.op("Squeeze", x, dropped)
        if kept != sorted(kept):
            x = g.op("Transpose", x, perm=[sorted(kept).index(axis) for axis in kept])
        if added := [i for i, axis in enumerate(pattern) if axis < 0]:
            x = g.op("Unsqueeze", x, added)
        return x
