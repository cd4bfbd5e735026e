"""Subtensor and its two modifying forms: slices and scalar indices, as in Python."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mgekit import params
from mgekit.dtypes import INT32, Array
from mgekit.errors import GraphError
from mgekit.graph.nodes import Operator, Var, apply
from mgekit.graph.registry import Rules, register
from mgekit.graph.shapes import Dim, Shape, Symbol, broadcast_shapes, check_axis, is_static
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Value
from mgekit.operators.core.checks import check_same_dtype
from mgekit.operators.core.reduce import unbroadcast
from mgekit.operators.core.shape import DataMovement, zeros_like
from mgekit.operators.core.tensors import VarLike, as_var

__all__ = ["flip"]

#: A slice end beyond any dimension.
_UNBOUNDED_END = 2**63 - 1
#: ONNX Runtime treats an end of 2**31 - 1 as unbounded, even if the step is negative.
_MAX_REVERSE_END = 2**31 - 2


class IndexItem[T](NamedTuple):
    """The slice or index of an index operator along one axis."""

    axis: int
    begin: T | None = None
    end: T | None = None
    step: T | None = None
    idx: T | None = None

    @property
    def parts(self) -> tuple[T | None, ...]:
        return self.begin, self.end, self.step, self.idx


def parse_index_items[T](op: Operator, operands: Sequence[T]) -> list[IndexItem[T]]:
    """Return the items by ascending axis. `operands` has one value for each index input."""
    rank, masks = op.inputs[0].ndim, op.param.items
    flags = [(mask.begin, mask.end, mask.step, mask.idx) for mask in masks]
    expected_count = sum(map(sum, flags))
    if expected_count != len(operands):
        raise GraphError(f"the param requires {expected_count} index inputs, got {len(operands)}")
    rest, items = iter(operands), {}
    for mask, present in zip(masks, flags):
        if mask.idx and sum(present) != 1:
            raise GraphError(f"axis {mask.axis} must have a slice or an index, got both")
        axis = check_axis(mask.axis, rank)
        items[axis] = IndexItem(axis, *[next(rest) if flag else None for flag in present])
    if len(items) != len(masks):
        raise GraphError(
            f"each axis may be indexed only once, got the axes {[mask.axis for mask in masks]}"
        )
    return [items[axis] for axis in sorted(items)]


def apply_index_operator(
    type: str, data: Sequence[Var], items: Sequence[IndexItem[VarLike]]
) -> Var:
    """Build one of the operators whose param is an `IndexDescMaskDump`."""
    items = sorted(items, key=lambda item: -item.axis)
    masks = [params.IndexDescMaskItem(i.axis, *(p is not None for p in i.parts)) for i in items]
    indices = [as_var(p, INT32).astype(INT32) for i in items for p in i.parts if p is not None]
    return apply(type, [*data, *indices], params.IndexDescMaskDump(tuple(masks)))


def slice_axis(x: Var, axis: int, begin: Any = None, end: Any = None, step: Any = None) -> Var:
    """`x[..., begin:end:step, ...]` along one axis."""
    return apply_index_operator(
        "Subtensor", [x], [IndexItem(check_axis(axis, x.ndim), begin, end, step)]
    )


def flip(x: VarLike, axis: int) -> Var:
    """`x` in reverse order along an axis.

    Args:
        x: The tensor.
        axis: The axis to reverse.
    """
    return slice_axis(as_var(x), axis, step=-1)


def _lower_reverse_slice_end(
    g: Emitter, x: Value, axis: int, step: Value, begin: Value, end: Value
) -> Value:
    """A negative step from before index 0 must select nothing, but ONNX clamps `begin` to 0."""
    if begin.array is not None:
        size = x.dims[axis] if x.dims else None
        if begin.array[0] >= (-size if isinstance(size, int) else -1):
            return end
    before = (step < 0) & (begin < -g.op("Shape", x, start=axis, end=axis + 1))
    return g.op("Where", before, 0, end)


def lower_concat(g: Emitter, values: Sequence[Value]) -> Value:
    """Concatenate vectors, folding the result if they are all constants."""
    arrays = [value.array for value in values if value.array is not None]
    if len(arrays) == len(values):
        return g.const(np.concatenate([array.ravel() for array in arrays]))
    return g.op("Concat", *values, axis=0) if len(values) > 1 else values[0]


def _get_scalar_index(var: Var | None) -> Dim | None:
    if var is None:
        return None
    entries = var.get_elements() if var.is_static else (Symbol(),)
    if len(entries) != 1:
        raise GraphError(f"a slice bound or scalar index must have one element, got {var!r}")
    return entries[0]


def infer_slice_length(size: Dim, item: IndexItem[Var]) -> Dim:
    begin, end, step = map(_get_scalar_index, item.parts[:3])
    if step == 0:
        raise GraphError(f"the slice step along axis {item.axis} must be nonzero, got 0")
    if isinstance(size, int) and not any(isinstance(x, Symbol) for x in (begin, end, step)):
        return len(range(size)[begin:end:step])
    forward = step in (None, 1) and begin in (None, 0) and end in (None, size)
    return size if forward or (begin, end, step) == (None, None, -1) else Symbol()


def as_slice(item: IndexItem[Array]) -> slice:
    return slice(*(None if part is None else int(part.item()) for part in item.parts[:3]))


def lower_slices(g: Emitter, x: Value, items: Sequence[IndexItem[Value]]) -> Value:
    """Emit one Slice node for all the items that are slices."""
    columns: list[list[Value]] = [[], [], []]
    items = [item for item in items if item.idx is None]
    for item in items:
        step = g.const([1]) if item.step is None else g.index(item.step)
        if step.array is not None:
            first, last = (
                ([0], [_UNBOUNDED_END]) if step.array[0] > 0 else ([-1], [-_UNBOUNDED_END])
            )
            edges = [g.const(first), g.const(last)]
        else:
            edges = [
                g.op("Where", step > 0, [0], [-1]),
                g.op("Where", step > 0, [_UNBOUNDED_END], [-_UNBOUNDED_END]),
            ]
        bounds = [edge if x is None else g.index(x) for x, edge in zip(item.parts, edges)]
        may_be_reversed = step.array is None or step.array[0] < 0
        end = bounds[1].array
        if may_be_reversed and item.end is not None and (end is None or end[0] > _MAX_REVERSE_END):
            bounds[1] = g.op("Min", bounds[1], _MAX_REVERSE_END)
        if may_be_reversed and item.begin is not None:
            bounds[1] = _lower_reverse_slice_end(g, x, item.axis, step, *bounds)
        for column, value in zip(columns, [*bounds, step]):
            column.append(value)
    if not items:
        return x
    begins, ends, steps = (lower_concat(g, column) for column in columns)
    has_unit_steps = steps.array is not None and (steps.array == 1).all()
    return g.op(
        "Slice", x, begins, ends, [item.axis for item in items], None if has_unit_steps else steps
    )


def check_index_range(index: int, size: int) -> None:
    if not -size <= index < size:
        raise GraphError(f"index {index} is out of range for a dimension of {size}")


def _infer_subtensor_shape(op: Operator, indices: Sequence[Var]) -> Shape:
    dims = list(op.inputs[0].dims)
    for item in reversed(parse_index_items(op, indices)):
        size, index = dims[item.axis], _get_scalar_index(item.idx)
        if index is None:
            dims[item.axis] = infer_slice_length(size, item)
            continue
        if is_static((size, index)):
            check_index_range(int(index), int(size))
        del dims[item.axis]
    return tuple(dims) or (1,)


def build_index_key(op: Operator, indices: Sequence[Array]) -> tuple[slice | int, ...]:
    """Return the slice or the index for each axis of the operator's first input."""
    key: list[slice | int] = [slice(None)] * op.inputs[0].ndim
    for item in parse_index_items(op, indices):
        key[item.axis] = as_slice(item) if item.idx is None else int(item.idx.item())
    return tuple(key)


def _create_numpy_key(op: Operator, indices: Sequence[Array]) -> tuple[Any, ...]:
    key = build_index_key(op, indices)
    # None makes a scalar result an array of shape (1,).
    return (*key, None) if all(isinstance(k, int) for k in key) else key


def _lower_subtensor(op: Operator, g: Emitter, x: Value, indices: Sequence[Value]) -> Value:
    items = parse_index_items(op, indices)
    x = lower_slices(g, x, items)
    rank = op.inputs[0].ndim
    for item in reversed(items):
        if item.idx is not None:
            index = g.index(item.idx)
            x = g.op("Gather", x, g.scalar(index) if rank > 1 else index, axis=item.axis)
            rank -= 1
    return x


def lower_flat_indices(g: Emitter, x: Value) -> Value:
    """Emit a tensor with the shape of `x` that contains each element's flat index."""
    positions = g.op("Range", 0, g.op("Size", x), 1)
    return g.op("Reshape", positions, g.op("Shape", x), allowzero=1)


def lower_scatter(g: Emitter, x: Value, positions: Value, value: Value, add: bool) -> Value:
    """Write or add `value` into `x` at `positions`, a selection from `lower_flat_indices`."""
    value = g.op("Expand", value, g.op("Shape", positions))
    flat = [g.op("Reshape", tensor, [-1]) for tensor in (x, positions, value)]
    y = scatter_elements(g, *flat, axis=0, add=add)
    return g.op("Reshape", y, g.op("Shape", x), allowzero=1)


def scatter_elements(
    g: Emitter, x: Value, index: Value, value: Value, *, axis: int, add: bool
) -> Value:
    """ScatterElements. Unlike ScatterND, ONNX Runtime applies its repeated indices in order."""
    dtype = x.dtype
    if dtype == "float16":  # ONNX Runtime cannot add while it scatters float16
        x, value = g.cast(x, "float32"), g.cast(value, "float32")
    y = g.op("ScatterElements", x, index, value, axis=axis, reduction="add" if add else None)
    return g.cast(y, dtype)


@register()
class Subtensor(DataMovement):
    is_data_movement = True
    propagates_error = True

    def shapes(self, op: Operator, x: Var, *indices: Var) -> Shape:
        return _infer_subtensor_shape(op, indices)

    def kernel(self, op: Operator, x: Array, *indices: Array) -> Array:
        return x[_create_numpy_key(op, indices)]

    def gradient(self, op: Operator, dy: Var) -> Var:
        x, *indices = op.inputs
        return apply("IncrSubtensor", [zeros_like(x), dy, *indices], op.param)

    def lower(self, op: Operator, g: Emitter, x: Value, *indices: Value) -> Value:
        return _lower_subtensor(op, g, x, indices)


@register("IncrSubtensor")
class ModifySubtensor(Rules):
    infers_values = True

    def shapes(self, op: Operator, x: Var, value: Var, *indices: Var) -> Shape:
        check_same_dtype("x and value", x, value)
        part = _infer_subtensor_shape(op, indices)
        broadcast_shape = broadcast_shapes(part, value.dims)
        if broadcast_shape != part and is_static(part):
            raise GraphError(f"the value must broadcast to the shape {part}, got {value.dims}")
        return x.dims

    def kernel(self, op: Operator, x: Array, value: Array, *indices: Array) -> Array:
        y, key = x.copy(), _create_numpy_key(op, indices)
        y[key] = value if op.type == "SetSubtensor" else y[key] + value
        return y

    def gradient(self, op: Operator, dy: Var) -> list[Var]:
        _, value, *indices = op.inputs
        part = apply("Subtensor", [dy, *indices], op.param)
        if op.type == "SetSubtensor":
            dy = apply("SetSubtensor", [dy, zeros_like(part), *indices], op.param)
        return [dy, unbroadcast(part, value)]

    def lower(self, op: Operator, g: Emitter, x: Value, value: Value, *indices: Value) -> Value:
        positions = _lower_subtensor(op, g, lower_flat_indices(g, x), indices)
        return lower_scatter(g, x, positions, value, add=op.type == "IncrSubtensor")


@register()
class SetSubtensor(ModifySubtensor):
    propagates_error = True
