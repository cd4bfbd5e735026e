"""Ranges, cumulative sums and uninitialized tensors: Linspace, Cumsum and Alloc."""

from typing import Any

import numpy as np

from mgekit import params
from mgekit.dtypes import BOOL, FLOAT32, INT32, Array, DType
from mgekit.errors import GraphError
from mgekit.graph.nodes import Operator, Var, apply
from mgekit.graph.registry import Rules, register
from mgekit.graph.shapes import Shape, Symbol, check_axis, is_static, multiply_dims
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Value
from mgekit.operators.core.arithmetic import elemwise, maximum, promote_operands
from mgekit.operators.core.checks import check_numeric
from mgekit.operators.core.reduce import sum
from mgekit.operators.core.shape import (
    as_shape_var,
    dimshuffle,
    flatten,
    get_shape_dims,
    ones,
    shape_of,
    zeros,
)
from mgekit.operators.core.tensors import VarLike, as_var

__all__ = ["arange", "cumsum", "linspace"]


def linspace(start: VarLike, stop: VarLike, num: int | Var, endpoint: bool = True) -> Var:
    """`num` evenly spaced float32 values.

    Args:
        start: The first value.
        stop: The last value.
        num: The number of values.
        endpoint: Whether `stop` is one of them.
    """
    ends = [as_var(x, FLOAT32).astype(FLOAT32) for x in (start, stop)]
    return apply("Linspace", [*ends, as_shape_var(num)], params.Linspace(bool(endpoint)))


def arange(start: VarLike, stop: VarLike = None, step: VarLike = 1, dtype: Any = None) -> Var:
    """As in NumPy: int32 if all the arguments are integers, else float32.

    Args:
        start: The first value. Given alone it is `stop`, and the first value is 0.
        stop: The exclusive upper bound.
        step: The difference between values.
        dtype: The dtype of the result.
    """
    start, stop = (0, start) if stop is None else (start, stop)
    if not isinstance(step, Var) and step == 0:
        raise GraphError("step must be nonzero, got 0")
    from_zero, by_one = (type(x) is int and x == default for x, default in ((start, 0), (step, 1)))
    first, last, stride = promote_operands(start, stop, step)
    if not first.dtype.is_float:
        first, last, stride = (x.astype(INT32) for x in (first, last, stride))
    span = last if from_zero else last - first
    if not any(isinstance(x, Var) for x in (start, stop, step)):
        count = as_var(max(0, int(np.ceil((stop - start) / step))))  # in double precision
    elif span.dtype.is_float:
        count = maximum(elemwise("CEIL", span / stride).astype(INT32), 0)
    elif by_one and span.owner.type == "GetVarShape":
        count = span  # never negative, and inference preserves its symbolic dimension
    else:
        count = maximum(span if by_one else -(-span // stride), 0)
    # Linspace is float32, which represents integers exactly only up to 2**24.
    y = cumsum(ones(count, INT32), 0, exclusive=True).astype(first.dtype)
    y = y if by_one else y * stride
    y = y if from_zero else y + first
    return y if dtype is None else y.astype(dtype)


def create_axis_indices(x: Var, axis: int) -> Var:
    """Return the indices 0, 1, 2... along one axis of `x`, with size 1 along the others."""
    axis = check_axis(axis, x.ndim)
    return dimshuffle(arange(shape_of(x, axis)), [0 if i == axis else -1 for i in range(x.ndim)])


def cumsum(
    x: VarLike, axis: int | None = None, *, exclusive: bool = False, reverse: bool = False
) -> Var:
    """Cumulative sums along an axis, or of the flattened tensor. For bool they are counts.

    Args:
        x: The tensor.
        axis: The axis to sum along.
        exclusive: Whether each sum excludes its own element.
        reverse: Whether to start from the end.
    """
    x = flatten(x) if axis is None else as_var(x)
    param = params.Cumsum(check_axis(axis or 0, x.ndim), bool(exclusive), bool(reverse))
    return apply("Cumsum", [x.astype(INT32) if x.dtype == BOOL else x], param)


def check_scalars(*variables: Var) -> None:
    for var in variables:
        size = multiply_dims(var.dims)
        if not isinstance(size, Symbol) and size != 1:
            raise GraphError(f"{var!r} must have one element, got {size}")


@register()
class Linspace(Rules):
    infers_values = True

    def dtypes(self, op: Operator, start: Var, stop: Var, count: Var) -> DType:
        return FLOAT32

    def shapes(self, op: Operator, start: Var, stop: Var, count: Var) -> Shape:
        check_scalars(start, stop, count)
        return count.get_elements() if is_static(count.dims) else (Symbol(),)

    def kernel(self, op: Operator, start: Array, stop: Array, count: Array) -> Array:
        first, last, size = float(start.item()), float(stop.item()), int(count.item())
        return first + np.arange(size) * ((last - first) / max(size - op.param.endpoint, 1))

    def gradient(self, op: Operator, dy: Var) -> list[Var]:
        start, stop, count = op.inputs
        stop_weight = linspace(0, 1, count, op.param.endpoint)
        pairs = (start, 1 - stop_weight), (stop, stop_weight)
        return [sum(dy * weight).astype(x.dtype).reshape(shape_of(x)) for x, weight in pairs]

    def lower(self, op: Operator, g: Emitter, start: Value, stop: Value, count: Value) -> Value:
        # In double precision, as in MegEngine, so that integer values are exact.
        start, stop = (g.cast(g.scalar(x), "float64") for x in (start, stop))
        size = g.index(g.scalar(count))
        interval_count = g.op("Max", size - 1 if op.param.endpoint else size, 1)
        steps = g.cast(g.op("Range", 0, size, 1), "float64")
        return start + steps * ((stop - start) / g.cast(interval_count, "float64"))


@register()
class Cumsum(Rules):
    infers_values = True

    def shapes(self, op: Operator, x: Var) -> Shape:
        check_numeric("x", x)
        check_axis(op.param.axis, x.ndim)
        return x.dims

    def kernel(self, op: Operator, x: Array) -> Array:
        x = np.moveaxis(x, op.param.axis, 0)
        y = np.zeros(x.shape, x.dtype)
        source, target = (x[::-1], y[::-1]) if op.param.reverse else (x, y)
        if op.param.exclusive:
            source, target = source[:-1], target[1:]
        np.cumsum(source, 0, x.dtype, target)
        return np.moveaxis(y, 0, op.param.axis)

    def gradient(self, op: Operator, dy: Var) -> Var:
        return cumsum(dy, op.param.axis, exclusive=op.param.exclusive, reverse=not op.param.reverse)

    def lower(self, op: Operator, g: Emitter, x: Value) -> Value:
        if _is_arange(op):
            return g.op("Range", 0, g.cast(g.op("Size", x), INT32), 1)
        x = g.cast(x, FLOAT32) if x.dtype == "float16" else x
        flags = {"exclusive": op.param.exclusive or None, "reverse": op.param.reverse or None}
        return g.op("CumSum", x, g.const(op.param.axis, "int64"), **flags)


def _is_arange(op: Operator) -> bool:
    (x,) = op.inputs
    if op.param != params.Cumsum(0, True, False) or x.dtype != INT32 or x.ndim != 1:
        return False
    fill_value = x.owner.inputs[0].value if x.owner.type == "Broadcast" else None
    return fill_value is not None and bool((fill_value == 1).all())


@register()
class Alloc(Rules):
    """MegEngine leaves the memory uninitialized. mgekit fills it with zeros."""

    def dtypes(self, op: Operator, shape: Var) -> DType:
        return op.config.output_dtype or DType(op.param.dtype)

    def shapes(self, op: Operator, shape: Var) -> Shape:
        return get_shape_dims(shape)

    def decompose(self, op: Operator, shape: Var) -> Var:
        return zeros(shape, op.output.dtype)
