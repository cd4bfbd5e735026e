"""The operators that index with arrays. `getitem` has the builders."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from mgekit.dtypes import BOOL, INT32, Array, DType
from mgekit.errors import GraphError
from mgekit.graph.nodes import Operator, Var, apply
from mgekit.graph.registry import Rules, register
from mgekit.graph.shapes import MAX_RANK, Dim, Shape, broadcast_shapes, is_static
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Value
from mgekit.operators.core.checks import check_dtype, check_same_dtype
from mgekit.operators.core.reduce import unbroadcast
from mgekit.operators.core.shape import DataMovement, zeros_like
from mgekit.operators.indexing.slicing import (
    IndexItem,
    as_slice,
    check_index_range,
    infer_slice_length,
    lower_concat,
    lower_flat_indices,
    lower_scatter,
    lower_slices,
    parse_index_items,
    scatter_elements,
)


def check_indices(index: Var, size: Dim) -> None:
    """Check a constant `index` against `size`. Other indices are checked at run time."""
    check_dtype("the index", index, INT32)
    if not isinstance(size, int) or not index.is_known:
        return
    if (values := index.value) is not None and values.size:
        check_index_range(int(values.min()), size)
        check_index_range(int(values.max()), size)


def check_broadcastable(value: Var, shape: Shape) -> None:
    broadcast_shape = broadcast_shapes(shape, value.dims)
    is_compatible = all(a == b or not is_static((a, b)) for a, b in zip(broadcast_shape, shape))
    if not is_compatible or len(broadcast_shape) != len(shape):
        raise GraphError(f"the value must broadcast to the shape {shape}, got {value.dims}")


def _get_index_arrays(items: Sequence[IndexItem[Any]]) -> tuple[list[int], list[Any]]:
    """Return the axes that have an index array, and those arrays."""
    array_items = [item for item in items if item.idx is not None]
    return [item.axis for item in array_items], [item.idx for item in array_items]


def _get_index_output_axis(axes: Sequence[int]) -> int:
    """Return the first output axis of the indices. As in NumPy, it is 0 unless `axes` adjoin."""
    return axes[0] if axes and axes[-1] - axes[0] == len(axes) - 1 else 0


def _infer_gathered_shape(op: Operator, operands: Sequence[Var]) -> Shape:
    items, dims = parse_index_items(op, operands), list(op.inputs[0].dims)
    for item in items:
        if item.idx is None:
            dims[item.axis] = infer_slice_length(dims[item.axis], item)
        else:
            check_indices(item.idx, dims[item.axis])
    axes, indices = _get_index_arrays(items)
    dims, output_axis = (
        [size for axis, size in enumerate(dims) if axis not in axes],
        _get_index_output_axis(axes),
    )
    dims[output_axis:output_axis] = (
        broadcast_shapes(*(index.dims for index in indices)) if axes else ()
    )
    if len(dims) > MAX_RANK:
        raise GraphError(f"the output rank must be at most {MAX_RANK}, got rank {len(dims)}")
    return tuple(dims)


def _create_numpy_key(op: Operator, operands: Sequence[Array]) -> tuple[Any, ...]:
    key: list[Any] = [slice(None)] * op.inputs[0].ndim
    for item in parse_index_items(op, operands):
        key[item.axis] = as_slice(item) if item.idx is None else item.idx
    return tuple(key)


def _lower_gather(op: Operator, g: Emitter, x: Value, operands: Sequence[Value]) -> Value:
    items = parse_index_items(op, operands)
    x = lower_slices(g, x, items)
    axes, indices = _get_index_arrays(items)
    if len(axes) <= 1:
        return g.op("Gather", x, indices[0], axis=axes[0]) if axes else x
    others = [axis for axis in range(op.inputs[0].ndim) if axis not in axes]
    if axes[-1] >= len(axes):
        x = g.op("Transpose", x, perm=axes + others)
    shapes = [
        v.dims for v in _get_index_arrays(parse_index_items(op, op.inputs[-len(operands) :]))[1]
    ]
    broadcast_shape: Any = broadcast_shapes(*shapes)
    rank = len(broadcast_shape)
    if not all(shape == broadcast_shape for shape in shapes):
        if not is_static(broadcast_shape):
            broadcast_shape = g.op("Shape", functools.reduce(operator.add, indices))
        indices = [g.op("Expand", index, broadcast_shape) for index in indices]
    columns = [g.op("Unsqueeze", index, [rank]) for index in indices]
    y = g.op("GatherND", x, g.index(g.op("Concat", *columns, axis=rank)))
    if output_axis := _get_index_output_axis(axes):
        rest = list(range(rank, rank + len(others)))
        y = g.op("Transpose", y, perm=[*rest[:output_axis], *range(rank), *rest[output_axis:]])
    return y


@register()
class IndexingMultiAxisVec(DataMovement):
    propagates_error = True

    def shapes(self, op: Operator, x: Var, *operands: Var) -> Shape:
        return _infer_gathered_shape(op, operands)

    def kernel(self, op: Operator, x: Array, *operands: Array) -> Any:
        return x[_create_numpy_key(op, operands)]

    def gradient(self, op: Operator, dy: Var) -> Var:
        x, *operands = op.inputs
        return apply("IndexingIncrMultiAxisVec", [zeros_like(x), dy, *operands], op.param)

    def lower(self, op: Operator, g: Emitter, x: Value, *operands: Value) -> Value:
        return _lower_gather(op, g, x, operands)


@register("IndexingSetMultiAxisVec", "IndexingIncrMultiAxisVec")
class ModifyMultiAxisVec(Rules):
    infers_values = True

    def dtypes(self, op: Operator, x: Var, value: Var, *operands: Var) -> DType:
        check_same_dtype("x and value", x, value)
        summable = x.dtype != BOOL and not x.dtype.is_quantized
        if not summable and "Set" not in op.type:
            raise GraphError(f"x must have a floating-point or integer dtype, got {x.dtype}")
        return x.dtype

    def shapes(self, op: Operator, x: Var, value: Var, *operands: Var) -> Shape:
        check_broadcastable(value, _infer_gathered_shape(op, operands))
        return x.dims

    def kernel(self, op: Operator, x: Array, value: Array, *operands: Array) -> Array:
        # With one flat index, NumPy is fastest and applies repeated indices in order.
        y, key = x.flatten(), _create_numpy_key(op, operands)
        grids: Any = np.indices(x.shape, sparse=True)
        positions: Any = 0
        for size, grid in zip(x.shape, grids):
            positions = positions * size + np.broadcast_to(grid, x.shape)[key]
        values = np.broadcast_to(value, positions.shape).ravel()
        if "Set" in op.type:
            y[positions.ravel()] = values
        else:
            np.add.at(y, positions.ravel(), values)
        return y.reshape(x.shape)

    def gradient(self, op: Operator, dy: Var) -> list[Var]:
        _, value, *operands = op.inputs
        part = apply("IndexingMultiAxisVec", [dy, *operands], op.param)
        if "Set" in op.type:  # as in MegEngine, an overwritten value still gets its gradient
            dy = apply(op.type, [dy, zeros_like(part), *operands], op.param)
        return [dy, unbroadcast(part, value)]

    def lower(self, op: Operator, g: Emitter, x: Value, value: Value, *operands: Value) -> Value:
        items, add = parse_index_items(op, operands), "Incr" in op.type
        if len(items) != 1 or items[0].idx is None:
            positions = _lower_gather(op, g, lower_flat_indices(g, x), operands)
            return lower_scatter(g, x, positions, value, add)
        # A single index array, as in an embedding's gradient, needs no flat index tensor.
        axis, index = items[0].axis, items[0].idx
        before, after = g.op("Shape", x, end=axis), g.op("Shape", x, start=axis + 1)
        flat = g.op("Reshape", index, [-1])
        value = g.op("Expand", value, lower_concat(g, [before, g.op("Shape", index), after]))
        shape = lower_concat(g, [before, g.op("Shape", flat), after])
        if trailing := list(range(1, op.inputs[0].ndim - axis)):
            flat = g.op("Unsqueeze", flat, trailing)
        value = g.op("Reshape", value, shape, allowzero=1)
        return scatter_elements(g, x, g.op("Expand", flat, shape), value, axis=axis, add=add)
