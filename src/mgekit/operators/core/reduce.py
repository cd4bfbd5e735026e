"""Reduce: along the axis in its param, or down to a target shape given as a second input."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mgekit import params
from mgekit.dtypes import BOOL, FLOAT16, FLOAT32, INT32, Array, DType
from mgekit.errors import GraphError
from mgekit.graph.inference import get_partial_values
from mgekit.graph.nodes import Operator, Var, apply
from mgekit.graph.registry import Rules, register
from mgekit.graph.shapes import Shape, Symbol, UnknownSize, check_axis, is_static
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Value
from mgekit.operators.core.arithmetic import elemwise, where, widen
from mgekit.operators.core.checks import check_unique_axes
from mgekit.operators.core.shape import (
    as_shape_var,
    broadcast_to,
    expand_dims,
    get_shape_dims,
    normalize_axis,
    shape_of,
    squeeze,
)
from mgekit.operators.core.tensors import VarLike, as_var

__all__ = ["max", "mean", "min", "prod", "std", "sum", "var"]

type Axes = int | Sequence[int] | None


def reduce(mode: str, x: VarLike, axis: Axes, keepdims: bool) -> Var:
    x = as_var(x)
    if x.shape is None and axis is None and not keepdims:
        return reduce_to(mode, x, 1)
    requested_axes = (
        range(x.ndim) if axis is None else axis if isinstance(axis, Sequence) else [axis]
    )
    axes = [normalize_axis(x, int(i)) for i in requested_axes]
    check_unique_axes("axis", axes)
    for i in axes:
        x = apply("Reduce", [x], params.Reduce(mode, i))
    return x if keepdims else squeeze(x, axes)


def sum(x: VarLike, axis: Axes = None, keepdims: bool = False) -> Var:
    """The sum, which for bool is a count. Like every reduction, it has at least the shape (1,).

    Args:
        x: The tensor.
        axis: One axis or several. None means all.
        keepdims: Whether to keep the reduced axes, with size 1.
    """
    x = as_var(x)
    return reduce("SUM", x.astype(INT32) if x.dtype == BOOL else x, axis, keepdims)


def prod(x: VarLike, axis: Axes = None, keepdims: bool = False) -> Var:
    """The product of the elements.

    Args:
        x: The tensor.
        axis: One axis or several. None means all.
        keepdims: Whether to keep the reduced axes, with size 1.
    """
    return reduce("PRODUCT", x, axis, keepdims)


def max(x: VarLike, axis: Axes = None, keepdims: bool = False) -> Var:
    """The largest element.

    Args:
        x: The tensor.
        axis: One axis or several. None means all.
        keepdims: Whether to keep the reduced axes, with size 1.
    """
    return reduce("MAX", x, axis, keepdims)


def min(x: VarLike, axis: Axes = None, keepdims: bool = False) -> Var:
    """The smallest element.

    Args:
        x: The tensor.
        axis: One axis or several. None means all.
        keepdims: Whether to keep the reduced axes, with size 1.
    """
    return reduce("MIN", x, axis, keepdims)


def mean(x: VarLike, axis: Axes = None, keepdims: bool = False) -> Var:
    """The mean of the elements.

    Args:
        x: The tensor.
        axis: One axis or several. None means all.
        keepdims: Whether to keep the reduced axes, with size 1.
    """
    x = as_var(x)
    is_integer = x.dtype.is_integer or x.dtype == BOOL
    return reduce("MEAN", x.astype(FLOAT32) if is_integer else x, axis, keepdims)


def var(x: VarLike, axis: Axes = None, keepdims: bool = False) -> Var:
    """The variance, divided by the number of elements.

    Args:
        x: The tensor.
        axis: One axis or several. None means all.
        keepdims: Whether to keep the reduced axes, with size 1.
    """
    x = as_var(x)
    deviation = x - mean(x, axis, keepdims=True)
    return mean(deviation * deviation, axis, keepdims)


def std(x: VarLike, axis: Axes = None, keepdims: bool = False) -> Var:
    """The square root of `var`.

    Args:
        x: The tensor.
        axis: One axis or several. None means all.
        keepdims: Whether to keep the reduced axes, with size 1.
    """
    return elemwise("SQRT", var(x, axis, keepdims))


def reduce_to(mode: str, x: Var, shape: Any) -> Var:
    """Reduce the axes that have size 1 in `shape`; the shape (1,) reduces them all."""
    return apply("Reduce", [x, as_shape_var(shape)], params.Reduce(mode))


def count_elements(x: Var) -> Var:
    """Return the number of elements, as a variable."""
    return prod(shape_of(x))


def unbroadcast(gradient: Var, x: Var) -> Var:
    """Sum a gradient over the axes along which `x` was broadcast."""
    extra = gradient.ndim - x.ndim
    if extra <= 0:
        return reduce_to("SUM", gradient, shape_of(x))
    return squeeze(reduce_to("SUM", gradient, shape_of(expand_dims(x, range(extra)))), range(extra))


_ONNX_REDUCTIONS = {
    "SUM": "ReduceSum",
    "PRODUCT": "ReduceProd",
    "MIN": "ReduceMin",
    "MAX": "ReduceMax",
    "MEAN": "ReduceMean",
    "L1": "ReduceL1",
}


@register()
class Reduce(Rules):
    infers_values = True

    def dtypes(self, op: Operator, x: Var, target: Var | None = None) -> DType:
        data_type = op.param.data_type
        if data_type.startswith("Q"):
            return DType("QuantizedS32", x.dtype.scale)
        if data_type == "DEFAULT":
            return x.dtype
        return FLOAT32 if data_type == "FLOAT_O32xC32" else FLOAT16

    def shapes(self, op: Operator, x: Var, target: Var | None = None) -> Shape:
        if target is None:
            axis = check_axis(op.param.axis, x.ndim)
            return x.dims[:axis] + (1,) + x.dims[axis + 1 :]
        dims = get_shape_dims(target)
        if x.shape is None:
            return dims
        pairs = list(zip(dims, x.dims[-len(dims) :]))  # a lower rank drops the leading axes
        is_compatible = all(new in (1, old) or not is_static((new, old)) for new, old in pairs)
        if not is_compatible or len(dims) > x.ndim:
            raise GraphError(
                f"the target shape must be broadcastable to the input shape {x.dims}, got {dims}"
            )
        return tuple(1 if old == 1 else new for new, old in pairs)

    def get_reduced_axes(self, op: Operator) -> list[int]:
        """Return the reduced axes. Raises `UnknownSize` if they are known only at run time."""
        old, new = op.inputs[0].dims, op.output.dims
        if len(op.inputs) == 1:
            return [check_axis(op.param.axis, len(old))]
        new = (1,) * (len(old) - len(new)) + new
        if any(isinstance(b, Symbol) and a != b for a, b in zip(old, new)):
            raise UnknownSize
        return [axis for axis, (a, b) in enumerate(zip(old, new)) if b == 1 and a != 1]

    def values(self, op: Operator, *inputs: Var) -> Array | None:
        arrays = get_partial_values(op, 1) if op.param.mode == "PRODUCT" else None
        return arrays[0].prod(tuple(self.get_reduced_axes(op)), keepdims=True) if arrays else None

    def kernel(self, op: Operator, x: Array, target: Array | None = None) -> Array:
        dtype = op.inputs[0].dtype
        if dtype.is_quantized:
            return NotImplemented
        mode, axes = op.param.mode, tuple(self.get_reduced_axes(op))
        if mode in ("MIN", "MAX"):
            result = (np.min if mode == "MIN" else np.max)(x, axes)
        else:
            is_integer = op.output.dtype.is_integer
            x = x.astype(np.int64 if is_integer else np.float64)
            x = x * x if mode == "SUM_SQR" else x
            result = (np.prod if mode == "PRODUCT" else np.sum)(x, axes)
            if mode == "MEAN":
                # Integers wrap first, and the quotient is then truncated.
                total = np.asarray(result).astype(dtype.storage) if is_integer else result
                result = total / np.float64(math.prod(x.shape[axis] for axis in axes))
        return np.reshape(result, op.output.dims)

    def decompose(self, op: Operator, x: Var, *target: Var) -> Var:
        if not x.dtype.is_quantized:
            return NotImplemented
        float_param = replace(op.param, data_type="DEFAULT")
        return apply("Reduce", [widen(x), *target], float_param).astype(op.output.dtype)

    def gradient(self, op: Operator, dy: Var) -> Var:
        x, mode = op.inputs[0], op.param.mode
        y, dy = op.output.astype(x.dtype), dy.astype(x.dtype)
        if mode == "SUM_SQR":
            return dy * 2 * x
        if mode in ("MIN", "MAX"):  # as in MegEngine, each tied element gets the full gradient
            return elemwise("COND_LEQ_MOV", *((x, y) if mode == "MIN" else (y, x)), dy)
        if mode == "PRODUCT":
            # The product of the others, which y / x would make NaN wherever x is 0.
            zero = elemwise("EQ", x, 0)
            safe = where(zero, 1, x)
            others = elemwise("EQ", reduce_to("SUM", zero, shape_of(y)), zero)
            return dy * others * reduce_to("PRODUCT", safe, shape_of(y)) / safe
        if mode == "MEAN":
            dy = dy * (count_elements(y) / count_elements(x)).astype(x.dtype)
        return broadcast_to(dy, shape_of(x))

    def lower(self, op: Operator, g: Emitter, x: Value, target: Value | None = None) -> Value:
        dtype, mode = op.inputs[0].dtype, op.param.mode
        if dtype.is_quantized:
            return NotImplemented
        if op.param.data_type != "DEFAULT":
            x = g.cast(x, FLOAT32)
        if mode == "SUM_SQR":  # squared even where no axis is reduced
            x, mode = x * x, "SUM"
        if dtype.is_integer and mode in ("SUM", "PRODUCT", "MEAN"):
            # Back ends may saturate where MegEngine wraps, so accumulate in int64.
            result = self._lower_reduction(
                op, g, "SUM" if mode == "MEAN" else mode, g.index(x), target
            )
            if mode == "PRODUCT" and not g.index(x).is_shape_value:
                # ONNX Runtime multiplies in float64, which loses the low bits above 2**53.
                result = g.assert_all(result, (result > -(2**53)) & (result < 2**53))
            if mode == "MEAN":
                count = g.op("Size", x) / g.op("Max", g.op("Size", result), 1)
                result = g.index(g.cast(result, dtype)) / g.op("Max", count, 1)
            return result
        may_be_empty = mode in ("MEAN", "MIN", "MAX") and self._may_reduce_empty_axis(op)
        result = self._lower_reduction(op, g, mode, x, target)
        if may_be_empty and mode == "MEAN":  # ONNX Runtime returns 0
            return result + 0.0 / g.cast(g.op("Size", x), result.dtype)
        if may_be_empty:  # ONNX returns an infinity, and MegEngine raises
            result = g.assert_all(result, g.op("Size", x) >= g.op("Size", result))
        if dtype.is_float and mode in ("MIN", "MAX"):
            # ONNX does not specify whether these propagate NaN, and back ends do not.
            total = self._lower_reduction(op, g, "L1", x, target)
            return g.op("Where", g.op("IsNaN", total), total, result)
        return result

    def _may_reduce_empty_axis(self, op: Operator) -> bool:
        dims = op.inputs[0].dims
        with contextlib.suppress(UnknownSize):
            dims = tuple(dims[axis] for axis in self.get_reduced_axes(op))
        return not is_static(dims) or 0 in dims

    def _lower_reduction(
        self, op: Operator, g: Emitter, mode: str, x: Value, target: Value | None
    ) -> Value:
        dropped = op.inputs[0].ndim - op.output.ndim
        try:
            axes = self.get_reduced_axes(op)
            y = g.reduce(_ONNX_REDUCTIONS[mode], x, axes) if axes else x
        except UnknownSize:
            assert target is not None
            g.require_opset(13 if mode == "SUM" else 18)
            if dropped:
                target = g.op("Concat", [1] * dropped, g.index(target), axis=0)
            reduced_axes = g.op("Reshape", g.op("NonZero", g.op("Equal", target, 1)), [-1])
            y = g.op(_ONNX_REDUCTIONS[mode], x, reduced_axes, noop_with_empty_axes=1)
        return g.op("Squeeze", y, list(range(dropped))) if dropped else y
