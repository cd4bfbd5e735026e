"""Affine quantization parameters, and the canonical quantize/dequantize (QDQ) form.

In the canonical form, a TypeCvt to a quantized dtype is followed by a TypeCvt to float32. A clip
precedes the pair if the quantized range is narrower than that of the dtype. A weight with
per-channel scales, which no dtype can hold, is the output of a Dequantize.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mgekit.dtypes import FLOAT32, Array, DType
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.rewrite import rewrite
from mgekit.operators.core.arithmetic import clip
from mgekit.operators.core.elemwise import round_half_away
from mgekit.operators.core.tensors import create_shared_constant

#: A scale and its reciprocal must both be normal float32 values.
_MIN_SCALE, _MAX_SCALE = 1e-30, 1e30
#: A larger exponent is out of that range anyway, and could overflow a Python float.
_MAX_EXPONENT = 200
#: The difference between the zero points of the same values in uint8 and in int8.
UINT8_OFFSET = 128


class QuantizationParams(NamedTuple):
    """The quantized value `q` represents the real value `(q - zero_point) * scale`."""

    #: A number, or a tuple with one element for each index of `axis`.
    scale: Any
    zero_point: int = 0
    #: The channel axis, or None for per-tensor quantization.
    axis: int | None = None

    def shift_zero_point(self, offset: int) -> QuantizationParams:
        """Return the parameters of the same real values, with `offset` added to each `q`."""
        return self._replace(zero_point=self.zero_point + offset)


def match_fake_quantizer(op: Operator) -> QuantizationParams | None:
    """Return the parameters of a float32 fake quantizer that has one constant scale, or None."""
    if not op.rules.is_fake_quantizer or op.inputs[0].dtype != FLOAT32:
        return None
    x, *operands = op.inputs[:3]
    if not all(_is_scalar_constant(var, x) for var in operands):
        return None
    scale, zero_point = [*(float(np.asarray(var.value).item()) for var in operands), 0.0][:2]
    if op.type == "TQT":  # its operand is the binary logarithm of the scale
        scale = 2.0 ** min(scale, _MAX_EXPONENT)
    if not (_MIN_SCALE < scale < _MAX_SCALE and zero_point.is_integer()):
        return None
    return QuantizationParams(scale, int(zero_point))


def find_qdq_dtype(op: Operator) -> DType | None:
    """Return the 8-bit dtype that holds every result of a fake quantizer, or None."""
    params = match_fake_quantizer(op)
    if params is None:
        return None
    qmin, qmax = op.param.qmin, op.param.qmax
    if params.zero_point == 0 and -128 <= qmin < 0 <= qmax <= 127:
        return DType("QuantizedS8", params.scale)
    offset = UINT8_OFFSET if qmin < 0 else 0  # MegEngine's dtypes with a zero point are unsigned
    zero_point = params.zero_point + offset
    if 0 <= zero_point <= 255 and 0 <= qmin + offset <= qmax + offset <= 255:
        return DType("Quantized8Asymm", params.scale, zero_point)
    return None


def find_per_channel_scales(op: Operator) -> Array | None:
    """Return the scales, in the weight's rank, of a FakeQuant of a symmetric int8 weight."""
    if op.type != "FakeQuant" or op.output.dtype != FLOAT32:
        return None
    weight, scales, zero_points = (var.value for var in op.inputs)
    if weight is None or scales is None or zero_points is None or zero_points.any():
        return None
    scales = np.array(scales, ndmin=weight.ndim)
    axes = np.flatnonzero(np.array(scales.shape) > 1)
    if not len(axes) or scales.size != np.prod(weight.shape[axes[0] : axes[-1] + 1]):
        return None
    is_valid = ((scales > _MIN_SCALE) & (scales < _MAX_SCALE)).all() and np.isfinite(weight).all()
    return scales if is_valid and -128 <= op.param.qmin < 0 <= op.param.qmax <= 127 else None


def has_qdq_form(op: Operator) -> bool:
    """Whether `op` is a fake quantizer that `rewrite_fake_quantizers` rewrites."""
    return find_qdq_dtype(op) is not None or find_per_channel_scales(op) is not None


def build_qdq(x: Var, dtype: DType, name: str | None = None) -> Var:
    """Quantize `x` to `dtype`, and dequantize the result to float32."""
    return Operator("TypeCvt", [x.astype(dtype)], [FLOAT32], names=[name]).output


def rewrite_fake_quantizers(outputs: Sequence[Var]) -> dict[Var, Var]:
    """Rewrite each fake quantizer that `has_qdq_form` accepts to the canonical form."""
    return rewrite(outputs, visit=_convert_fake_quantizer)


def _is_scalar_constant(var: Var, x: Var) -> bool:
    """Whether `var` is a constant with one element, which does not raise the rank of `x`."""
    return var.is_known and set(var.dims) == {1} and var.ndim <= len(x.shape or (1,))


def _convert_fake_quantizer(op: Operator) -> Var | None:
    if (scales := find_per_channel_scales(op)) is not None:
        integers = round_half_away(op.inputs[0].value / scales).clip(op.param.qmin, op.param.qmax)
        constants = [  # constant folding keeps a weight of a quantized dtype
            create_shared_constant(integers.astype(np.int8), DType("QuantizedS8", 1.0)),
            create_shared_constant(scales, FLOAT32),
        ]
        return Operator("Dequantize", constants, names=op.names).output
    params, dtype = match_fake_quantizer(op), find_qdq_dtype(op)
    if params is None or dtype is None:
        return None
    x, qmin, qmax = op.inputs[0], op.param.qmin, op.param.qmax
    if qmax - qmin < 255:
        scale = dtype.scale or params.scale  # as the dtype has rounded it
        x = clip(x, (qmin - params.zero_point) * scale, (qmax - params.zero_point) * scale)
    return build_qdq(x, dtype, op.output.name)
