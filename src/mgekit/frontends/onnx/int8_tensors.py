"""Representation of ONNX's 8-bit tensors as MegEngine's qint8, which keeps a model quantized.

MegEngine's quint8 has a zero point, but no fast x86 kernel and no packed layout. The integers are
therefore stored as int8, and the zero point's contribution is folded into the next layer's bias.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mgekit import params
from mgekit.dtypes import FLOAT32, Array
from mgekit.graph.nodes import Operator, Var, apply
from mgekit.operators.conv.geometry import convert_param
from mgekit.operators.core.tensors import constant
from mgekit.transforms.passes.pattern_matching import (
    RewriteScope,
    get_type_or_mode,
    match_constant_operand,
)
from mgekit.transforms.quantization.calibration import create_qint8_dtype

#: The offset to subtract from the integers of each ONNX dtype to map them to int8.
INT8_OFFSETS = {"int8": 0, "uint8": 128}


@dataclass(frozen=True)
class Int8Tensor:
    """The values `scale * (integers + offset)`. The arrays broadcast to the integers."""

    #: A qint8 tensor. The scale of its dtype is `scale` if that is per-tensor, and otherwise 1.
    integers: Var
    scale: Array
    offset: Array

    @classmethod
    def from_weight(cls, array: Array, scale: Array, zero_point: Array) -> Int8Tensor:
        centred = array.astype(np.int16) - zero_point
        fits_int8 = centred.min() >= -128 and centred.max() <= 127
        int8_offset = (
            zero_point if fits_int8 else np.full_like(zero_point, INT8_OFFSETS[array.dtype.name])
        )
        dtype = create_qint8_dtype(scale.item() if scale.size == 1 else 1)
        return cls(
            constant(array.astype(np.int16) - int8_offset, dtype), scale, int8_offset - zero_point
        )

    def dequantize(self) -> Var:
        y, offset = self.integers.astype(FLOAT32), self.offset.astype(np.float32)
        if self.scale.size == 1:
            return y + offset * self.scale if offset.any() else y
        return (y + offset if offset.any() else y) * self.scale


def build_int8_layer(
    x: Int8Tensor | None,
    weight: Int8Tensor | None,
    multiply: Callable[[Var, Var, Var | None], Var],
    axis: int,
    trailing: int = 0,
) -> Var | None:
    """Compute a layer with int8 products and return its float result, or None if unsupported.

    `multiply(x, weight, padding)` returns the accumulator. `axis` is the weight's output-channel
    axis, and `trailing` is the number of axes that follow the channels in the result.
    """
    if not (x and weight) or x.integers.is_known or (w := weight.integers.value) is None:
        return None
    if weight.offset.any() or weight.scale.size not in (1, weight.scale.shape[axis]):
        return None
    padding = constant(-x.offset.ravel(), x.integers.dtype) if x.offset.any() else None
    y = multiply(x.integers, weight.integers, padding).astype(FLOAT32)
    scales = weight.scale.reshape(-1, *[1] * trailing)
    y = y * np.array(scales, ndmin=y.ndim) if scales.size > 1 else y
    if padding is None:
        return y
    sums = np.moveaxis(w, axis, 0).reshape(w.shape[axis], -1).sum(1).reshape(-1, *[1] * trailing)
    shift = sums * scales.astype(np.float64) * (x.scale.item() * x.offset.item())
    return y + np.array(shift, np.float32, ndmin=y.ndim)


def fuse_requantization(op: Operator, scope: RewriteScope) -> Var | None:
    """Fuse an int8 convolution, its biases, a ReLU and the requantization into one ConvBias."""
    (y,), shift, activation = op.inputs, np.zeros((1, 1, 1, 1)), "IDENTITY"
    if op.output.dtype.name != "qint8":
        return None
    if scope.is_single_use(y, "RELU"):
        (y,), activation = y.owner.inputs, "RELU"
    while scope.is_single_use(y, "ADD") and (pair := match_constant_operand(y.owner)):
        y, shift = pair[0], shift + np.asarray(pair[1].value)
    if not scope.is_single_use(y, "TypeCvt") or not scope.is_single_use(
        sums := y.owner.inputs[0], "Convolution"
    ):
        return None
    if sums.dtype.name != "qint32" or shift.shape not in ((1, 1, 1, 1), (1, sums.dims[1], 1, 1)):
        return None
    exact = shift / np.asarray(sums.dtype.scale) + np.zeros((1, int(sums.dims[1]), 1, 1))
    bias = np.rint(exact)
    # An output's zero point is rarely a multiple of the accumulator's scale. Rounding it would
    # change about one result in a thousand by 1 LSB, and a deep network amplifies such errors.
    if not (np.allclose(bias, exact, rtol=2e-7, atol=0.02) and np.abs(bias).max() < 2**30):
        return None
    param = replace(convert_param(sums.owner.param, params.ConvBias), nonlineMode=activation)
    inputs = [*sums.owner.inputs, constant(bias, sums.dtype)]
    return apply("ConvBias", inputs, param, dtype=op.output.dtype)


def describe_int8_layers(operators: Sequence[Operator]) -> list[str]:
    """Return sentences that report which layers of a quantized model compute in int8."""
    layers = [
        op for op in operators if get_type_or_mode(op).startswith("Conv") or "MatrixMul" in op.type
    ]
    float_count = sum(op.inputs[0].dtype.is_float for op in layers)
    rescaled_count = sum(op.type == "Convolution" and not op.output.dtype.is_float for op in layers)
    lines = []
    if layers:
        lines.append(f"{len(layers) - float_count} of {len(layers)} layers compute in int8.")
    if float_count:
        lines.append(
            f"{float_count} must compute in float32, since int8 requires a forward convolution "
            "or matrix product, an 8-bit input, and constant weights in the symmetric int8 range."
        )
    if rescaled_count:
        lines.append(
            f"{rescaled_count} of the convolutions are rescaled in float32, since MegEngine's fast "
            "kernels have a per-tensor scale and no zero point."
        )
    return lines
