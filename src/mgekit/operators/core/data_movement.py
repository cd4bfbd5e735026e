"""Rules of the operators that read a shape, or that rearrange elements without changing them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mgekit.dtypes import INT32, Array, DType
from mgekit.errors import GraphError
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.registry import Rules, register
from mgekit.graph.shapes import (
    Dim,
    Shape,
    Symbol,
    broadcast_shapes,
    check_axis,
    is_static,
    multiply_dims,
    to_static_shape,
    unify_dims,
)
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Value
from mgekit.operators.core.checks import check_rank, check_same_dtype
from mgekit.operators.core.reduce import unbroadcast
from mgekit.operators.core.shape import (
    NO_AXIS,
    AxisPermutation,
    DataMovement,
    concat,
    get_shape_dims,
    reshape,
    shape_of,
    split_by_sizes,
    zeros_like,
)


@register()
class GetVarShape(Rules):
    """The shape that its inputs broadcast to, or one entry of it."""

    def dtypes(self, op: Operator, *inputs: Var) -> DType:
        return INT32

    def _select_dims(self, op: Operator, shapes: Sequence[Shape]) -> Shape:
        shape, axis = broadcast_shapes(*shapes), op.param.axis
        return shape if axis == NO_AXIS else (shape[check_axis(axis, len(shape))],)

    def shapes(self, op: Operator, *inputs: Var) -> Shape:
        if any(x.shape is None for x in inputs):
            return (Symbol() if op.param.axis == NO_AXIS else 1,)
        return (len(self._select_dims(op, [x.dims for x in inputs])),)

    def values(self, op: Operator, *inputs: Var) -> Array:
        return np.array(self._select_dims(op, [x.dims for x in inputs]), object)

    def kernel(self, op: Operator, *arrays: Array) -> Array:
        return np.array(self._select_dims(op, [x.shape for x in arrays]))

    def gradient(self, op: Operator, dy: Var) -> list[Var]:
        return []

    def lower(self, op: Operator, g: Emitter, first: Value, *others: Value) -> Value:
        for other in others:
            first = g.op("Expand", first, g.op("Shape", other))
        if op.param.axis == NO_AXIS:
            return g.op("Shape", first)
        return g.op("Shape", first, start=op.param.axis, end=op.param.axis + 1 or None)


@register()
class Reshape(DataMovement):
    """The param's axis is the index of the inferred dimension."""

    is_data_movement = True
    propagates_error = True

    def shapes(self, op: Operator, x: Var, shape: Var) -> Shape:
        dims = list(get_shape_dims(shape))
        size = Symbol() if x.shape is None else multiply_dims(x.dims)
        if op.param.axis != NO_AXIS:
            axis = check_axis(op.param.axis, len(dims))
            rest = multiply_dims(dims[:axis] + dims[axis + 1 :])
            if rest == 0:
                raise GraphError(
                    f"the inferred dimension is ambiguous in the empty shape {tuple(dims)}"
                )
            dims[axis] = size // rest
        if is_static((size, multiply_dims(dims))) and size != multiply_dims(dims):
            raise GraphError(
                f"the target shape must have {size} elements, got {get_shape_dims(shape)}"
            )
        return tuple(dims)

    def kernel(self, op: Operator, x: Array, shape: Array) -> Array:
        return x.reshape(to_static_shape(op.output.dims))

    def gradient(self, op: Operator, dy: Var) -> Var:
        return reshape(dy, shape_of(op.inputs[0]))

    def lower(self, op: Operator, g: Emitter, x: Value, shape: Value) -> Value:
        dims, old = op.output.dims, op.inputs[0].dims
        if is_static(dims):
            return g.op("Reshape", x, list(dims), allowzero=1 if 0 in dims else None)
        # In ONNX, 0 copies the input's dimension, and -1 is inferred.
        kept = [
            0 if isinstance(d, Symbol) and old[i : i + 1] == (d,) else d for i, d in enumerate(dims)
        ]
        symbolic_dims = [d for d in kept if isinstance(d, Symbol)]
        implied = op.param.axis != NO_AXIS and symbolic_dims == [dims[op.param.axis]]
        if 0 not in dims and (
            not symbolic_dims
            or implied
            or (len(symbolic_dims) == 1 and multiply_dims(dims) == multiply_dims(old))
        ):
            return g.op("Reshape", x, [-1 if isinstance(d, Symbol) else d for d in kept])
        shape = g.index(shape)
        if op.param.axis != NO_AXIS and op.inputs[1].get_elements()[op.param.axis] != -1:
            shape = g.op("Where", np.arange(len(dims)) == op.param.axis % len(dims), -1, shape)
        return g.op("Reshape", x, shape, allowzero=1)


@register()
class Broadcast(DataMovement):
    is_data_movement = True
    propagates_error = True

    def shapes(self, op: Operator, x: Var, shape: Var) -> Shape:
        dims = list(get_shape_dims(shape))
        if len(dims) < x.ndim:
            raise GraphError(f"the shape {x.dims} does not broadcast to {tuple(dims)}")
        for axis, size in enumerate(x.dims, len(dims) - x.ndim):
            if isinstance(size, int) and size != 1:
                if not isinstance(dims[axis], Symbol) and dims[axis] != size:
                    raise GraphError(f"the shape {x.dims} does not broadcast to {tuple(dims)}")
                dims[axis] = size
        return tuple(dims)

    def kernel(self, op: Operator, x: Array, shape: Array) -> Array:
        return np.broadcast_to(x, to_static_shape(op.output.dims))

    def gradient(self, op: Operator, dy: Var) -> Var:
        return unbroadcast(dy, op.inputs[0])

    def lower(self, op: Operator, g: Emitter, x: Value, shape: Value) -> Value:
        return g.op("Expand", x, g.index(shape))


@register()
class Dimshuffle(AxisPermutation):
    is_data_movement = True
    propagates_error = True

    def pattern(self, op: Operator) -> list[int]:
        pattern, rank = list(op.param.pattern), op.param.ndim
        if rank:
            check_rank("the input", op.inputs[0], rank)
        if not pattern or min(pattern) < -1:
            raise GraphError(f"the pattern must be a non-empty list of axes or -1, got {pattern}")
        return pattern


@register()
class AxisAddRemove(AxisPermutation):
    is_data_movement = True
    propagates_error = True

    def pattern(self, op: Operator) -> list[int]:
        pattern = list(range(op.inputs[0].ndim))
        for desc in op.param.desc:
            if desc.method == "ADD_1":
                pattern.insert(check_axis(desc.axis, len(pattern) + 1), -1)
            else:
                del pattern[check_axis(desc.axis, len(pattern))]
                pattern = pattern or [-1]
        return pattern


def _replace_dim(dims: Shape, axis: int, size: Dim) -> Shape:
    return dims[:axis] + (size,) + dims[axis + 1 :]


@register()
class Concat(DataMovement):
    is_data_movement = True
    propagates_error = True

    def count_data_inputs(self, op: Operator) -> int:
        return len(op.inputs)

    def dtypes(self, op: Operator, first: Var, *others: Var) -> DType:
        check_same_dtype("the inputs", first, *others)
        return first.dtype

    def shapes(self, op: Operator, first: Var, *others: Var) -> Shape:
        axis = check_axis(op.param.axis, first.ndim)
        dims = list(first.dims)
        for x in others:
            check_rank("each input", x, len(dims))
            for k, dim in enumerate(x.dims):
                if k == axis:
                    dims[k] += dim
                elif dim != dims[k]:
                    dims[k] = unify_dims(dims[k], dim, f"the inputs' dimensions along axis {k}")
        return tuple(dims)

    def kernel(self, op: Operator, *arrays: Array) -> Array:
        return np.concatenate(arrays, op.param.axis)

    def gradient(self, op: Operator, dy: Var) -> list[Var]:
        return split_by_sizes(dy, [shape_of(x, op.param.axis) for x in op.inputs], op.param.axis)

    def lower(self, op: Operator, g: Emitter, *values: Value) -> Value:
        return g.op("Concat", *values, axis=op.param.axis)


@register()
class Split(DataMovement):
    """The inputs are the tensor and then the length of each part."""

    is_data_movement = True
    propagates_error = True

    def dtypes(self, op: Operator, x: Var, first: Var, *others: Var) -> list[DType]:
        return [x.dtype] * (1 + len(others))

    def shapes(self, op: Operator, x: Var, *lengths: Var) -> list[Shape]:
        axis = check_axis(op.param.axis, x.ndim)
        sizes = [size for length in lengths for size in length.get_elements()]
        unify_dims(
            sum(sizes), x.dims[axis], "the total length of the parts and the input's dimension"
        )
        return [_replace_dim(x.dims, axis, size) for size in sizes]

    def kernel(self, op: Operator, x: Array, *lengths: Array) -> list[Array]:
        return list(np.split(x, np.cumsum(np.concatenate(lengths), dtype=int)[:-1], op.param.axis))

    def gradient(self, op: Operator, *dys: Var | None) -> Var:
        parts = [zeros_like(y) if dy is None else dy for y, dy in zip(op.outputs, dys)]
        return concat(parts, op.param.axis)

    def lower(self, op: Operator, g: Emitter, x: Value, *lengths: Value) -> list[Value]:
        sizes: Any = [y.dims[op.param.axis] for y in op.outputs]
        if not is_static(sizes):
            sizes = g.op("Concat", *map(g.index, lengths), axis=0)
        return g.ops("Split", x, sizes, results=[None] * len(lengths), axis=op.param.axis)
