"""TypeCvt, whose param is the target dtype. A quantized tensor is stored as its integers."""

from collections.abc import Sequence

import numpy as np

from mgekit.dtypes import BOOL, INT32, Array, DType
from mgekit.errors import GraphError
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.registry import Rules, register
from mgekit.graph.shapes import Shape
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Value
from mgekit.operators.core.elemwise import lower_round_half_away, round_half_away

_LARGEST_INT32_FLOAT = 2147483520


def dequantize(x: Array, dtype: DType) -> Array:
    return (x.astype(np.float32) - dtype.zero_point) * np.float32(dtype.scale)


def quantize(x: Array, dtype: DType) -> Array:
    return _saturate(round_half_away(x.astype(np.float32) / np.float32(dtype.scale)), dtype)


def _get_saturation_bounds(dtype: DType) -> tuple[int, int]:
    """Return the saturation bounds. qint1 can store -1, but quantization never produces it."""
    low, high = dtype.bounds
    return 0 if dtype.name == "qint1" else low, min(high, _LARGEST_INT32_FLOAT)


def _saturate(quantized: Array, dtype: DType) -> Array:
    low, high = _get_saturation_bounds(dtype)
    return np.fmin(np.fmax(quantized + dtype.zero_point, low), high).astype(dtype.storage)


def enumerate_real_values(dtype: DType) -> Array:
    """Return every real value that a narrow quantized dtype can represent."""
    low, high = dtype.bounds
    return dequantize(np.arange(low, high + 1), dtype)


def subtract_zero_point(x: Array, dtype: DType) -> Array:
    """Return `x - zero_point` as float64, in which sums of products are exact."""
    return x.astype(np.float64) - dtype.zero_point


def _get_onnx_scale(dtype: DType) -> np.float32:
    """QuantizeLinear rounds ties to even. A scale 1 or 2 ULPs smaller rounds them away from 0."""
    return np.float32(dtype.scale) * np.float32(1 - 2.0**-23)


def lower_unsigned(g: Emitter, x: Value, dtype: DType) -> tuple[Value, Value]:
    """Convert int8 or uint8 values to uint8, and return them with their zero point.

    On x86 without VNNI, ONNX Runtime's products with signed 8-bit weights overflow silently.
    """
    if x.dtype == "uint8":
        return x, g.const(dtype.zero_point, "uint8")
    if x.array is None:
        unsigned = g.cast(g.cast(x, INT32) + 128, "uint8")
    else:
        unsigned = g.const(x.array.view(np.uint8) ^ 128)
        unsigned.name = x.name
    return unsigned, g.const(128, "uint8")


def lower_dequantize(g: Emitter, x: Value, dtype: DType, weight: bool = False) -> Value:
    """`weight` marks a filter or a bias, which a back end may pass to an integer kernel."""
    if dtype.bits > 8 and not weight:
        # Not DequantizeLinear: moving a Transpose past one, ONNX Runtime narrows int32 to uint8.
        return g.cast(x, "float32") * dtype.scale
    if dtype.bits > 8:
        zero_point = None
    elif dtype.bits == 8 and (weight or x.array is not None):
        x, zero_point = lower_unsigned(g, x, dtype)
    else:
        zero_point = g.const(dtype.zero_point, x.dtype)
    scale = g.const(dtype.scale, "float32")
    return g.op("DequantizeLinear", x, scale, zero_point, result="float32")


def lower_quantize(g: Emitter, x: Value, dtype: DType, exact: bool = False) -> Value:
    """Emit QuantizeLinear, which may be off by one LSB near a tie, unless `exact` is set."""
    assert dtype.scale is not None
    x, (low, high), zero_point = (
        g.cast(x, "float32"),
        _get_saturation_bounds(dtype),
        dtype.zero_point,
    )
    if exact or dtype.bits > 8 or dtype.scale <= 0:
        quantized = lower_round_half_away(g, x / dtype.scale)
        quantized = quantized + zero_point if zero_point else quantized
        return g.cast(g.op("Clip", quantized, low, high), dtype)
    if high - low < 255:
        x = g.op("Clip", x, (low - zero_point) * dtype.scale, (high - zero_point) * dtype.scale)
    stored = dtype.storage_name
    return g.op(
        "QuantizeLinear", x, _get_onnx_scale(dtype), g.const(zero_point, stored), result=stored
    )


def _has_onnx_rounding_mismatch(source: DType, target: DType) -> bool:
    """Whether QuantizeLinear misrounds any value of the narrow quantized dtype `source`."""
    if not source.is_quantized or source.bits > 8:
        return False
    with np.errstate(all="ignore"):
        x = enumerate_real_values(source)
        quantized = np.rint(x / _get_onnx_scale(target))
        return bool((_saturate(quantized, target) != quantize(x, target)).any())


@register()
class TypeCvt(Rules):
    infers_values = True
    propagates_error = True

    def get_discontinuous_inputs(self, op: Operator) -> Sequence[Var]:
        # A quantized result may be off by one LSB, and its layer must stay fusible.
        return () if op.output.dtype.is_quantized else op.inputs

    def dtypes(self, op: Operator, x: Var) -> DType:
        if not isinstance(op.param, DType):
            raise GraphError(f"the param must be a DType, got {op.param!r}")
        return op.param

    def shapes(self, op: Operator, x: Var) -> Shape:
        return x.dims

    def kernel(self, op: Operator, x: Array) -> Array:
        source, target = op.inputs[0].dtype, op.output.dtype
        if source.is_quantized:
            x = dequantize(x, source)
        if target.is_quantized:
            return quantize(x, target)
        if target.is_integer and x.dtype.kind not in "biu":
            x = x.astype(np.int32)  # truncate first, then wrap
        return x.astype(target.storage)

    def gradient(self, op: Operator, dy: Var) -> Var:
        return dy.astype(op.inputs[0].dtype)

    def lower(self, op: Operator, g: Emitter, x: Value) -> Value:
        source, target = op.inputs[0].dtype, op.output.dtype
        if source.is_quantized:
            x = lower_dequantize(g, x, source)
        if target.is_quantized:
            return lower_quantize(g, x, target, exact=_has_onnx_rounding_mismatch(source, target))
        if "float" in x.dtype and not target.is_float and target != BOOL:
            x = g.cast(x, INT32)
        return x
