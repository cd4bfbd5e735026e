"""Simulated quantization for training: FakeQuant, TQT, LSQ and their backward operators.

Their gradients use the straight-through estimator. The backward operators output the gradient of
the scale for each element, and the caller sums it.
"""

import math

import numpy as np

from mgekit.dtypes import FLOAT32, Array, DType
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.registry import Rules, register
from mgekit.graph.shapes import Shape, broadcast_shapes, unify_shapes
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Value
from mgekit.operators.core import arithmetic as a
from mgekit.operators.core.checks import check_input_count, get_float_dtype
from mgekit.operators.core.reduce import unbroadcast


def _clamp(op: Operator, x: Var) -> Var:
    return a.clip(x, float(op.param.qmin), float(op.param.qmax))


def _mask_out_of_range(op: Operator, x: Var, value: Var, margin: float = 0.0) -> Var:
    """Return `value` where `x` is in [qmin, qmax], and 0 elsewhere."""
    value = a.elemwise("COND_LEQ_MOV", x, op.param.qmax + margin, value)
    return a.elemwise("COND_LEQ_MOV", op.param.qmin - margin, x, value)


class _SimulatedQuantization(Rules):
    """The other inputs must broadcast to the shape of the first."""

    arity: int
    output_count = 1

    def dtypes(self, op: Operator, *inputs: Var) -> list[DType]:
        check_input_count(op, self.arity)
        return [get_float_dtype(*inputs)] * self.output_count

    def shapes(self, op: Operator, *inputs: Var) -> list[Shape]:
        broadcast_shape = broadcast_shapes(*(x.dims for x in inputs))
        return [
            unify_shapes(
                inputs[0].dims, broadcast_shape, "the shape of input 0 and the broadcast shape"
            )
        ] * self.output_count


class _FakeQuantizer(_SimulatedQuantization):
    is_fake_quantizer = True

    def gradient(self, op: Operator, dy: Var) -> list[Var]:
        dx, *rest = Operator(op.type + "Backward", [dy, *op.inputs], op.params).outputs
        return [dx, *(unbroadcast(dscale, op.inputs[1]) for dscale in rest)]


@register()
class FakeQuant(_FakeQuantizer):
    arity = 3

    def decompose(self, op: Operator, x: Var, scale: Var, zero_point: Var) -> Var:
        return (_clamp(op, a.round(x / scale) + zero_point) - zero_point) * scale


@register()
class Dequantize(Rules):
    """A constant int8 weight times its per-channel scales. Only the exporters create it.

    The scales have the rank of the weight, and vary along adjacent axes only.
    """

    def dtypes(self, op: Operator, weight: Var, scales: Var) -> DType:
        return FLOAT32

    def shapes(self, op: Operator, weight: Var, scales: Var) -> Shape:
        return weight.dims

    def kernel(self, op: Operator, weight: Array, scales: Array) -> Array:
        return weight * scales

    def lower(self, op: Operator, g: Emitter, weight: Value, scales: Value) -> Value:
        assert weight.array is not None and scales.array is not None
        shape, axes = list(weight.array.shape), np.flatnonzero(np.array(scales.array.shape) > 1)
        merged_shape = [*shape[: axes[0]], scales.array.size, *shape[axes[-1] + 1 :]]
        y = g.op(
            "DequantizeLinear",
            g.reshape(weight, merged_shape),
            scales.array.ravel(),
            np.zeros(scales.array.size, np.int8),
            result="float32",
            axis=int(axes[0]),
        )
        return y if merged_shape == shape else g.reshape(y, shape)


@register()
class FakeQuantBackward(_SimulatedQuantization):
    arity = 4

    def decompose(self, op: Operator, dy: Var, x: Var, scale: Var, zero_point: Var) -> Var:
        return _mask_out_of_range(op, a.round(x / scale) + zero_point, dy)


@register()
class TQT(_FakeQuantizer):
    """Its second input is the binary logarithm of the scale."""

    arity = 2

    def decompose(self, op: Operator, x: Var, exponent: Var) -> Var:
        scale = 2.0**exponent
        return _clamp(op, a.round(x / scale)) * scale


@register()
class TQTBackward(_SimulatedQuantization):
    arity, output_count = 3, 2

    def decompose(self, op: Operator, dy: Var, x: Var, exponent: Var) -> list[Var]:
        scale = 2.0**exponent
        scaled = x / scale
        error = _clamp(op, a.round(scaled)) - _mask_out_of_range(op, scaled, scaled, margin=0.5)
        return [_mask_out_of_range(op, scaled, dy, margin=0.5), dy * error * scale * math.log(2)]


@register()
class LSQ(_FakeQuantizer):
    """Its last input only scales the gradient of the scale."""

    arity = 4

    def decompose(
        self, op: Operator, x: Var, scale: Var, zero_point: Var, gradient_scale: Var
    ) -> Var:
        return (a.round(_clamp(op, x / scale + zero_point)) - zero_point) * scale


@register()
class LSQBackward(_SimulatedQuantization):
    arity, output_count = 5, 2

    def decompose(
        self, op: Operator, dy: Var, x: Var, scale: Var, zero_point: Var, gradient_scale: Var
    ) -> list[Var]:
        scaled = x / scale + zero_point
        error = a.round(_clamp(op, scaled)) - _mask_out_of_range(op, scaled, scaled)
        return [_mask_out_of_range(op, scaled, dy), error * gradient_scale * dy]
