"""Quantized operators.

In a model with convolutions or matrix products, an 8-bit tensor with a constant scale also has an
`int8_form`, with which those layers compute in int8. Otherwise the operators are decomposed into
integer and float arithmetic. That is slow but exact, whereas MegEngine's quantized dtypes do not
round ties to even.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from mgekit.dtypes import FLOAT32, INT8, INT32, Array
from mgekit.frontends.onnx.converter_registry import (
    NodeContext,
    register_converter,
    require_supported,
)
from mgekit.frontends.onnx.converters.conv_pool_ops import (
    add_bias,
    convert_conv,
    create_convolution,
)
from mgekit.frontends.onnx.converters.elementwise_ops import cast_value, clamp_values
from mgekit.frontends.onnx.converters.linalg_ops import convert_mat_mul
from mgekit.frontends.onnx.dim_arithmetic import align_to_axis, create_iota
from mgekit.frontends.onnx.int8_tensors import INT8_OFFSETS, Int8Tensor
from mgekit.frontends.onnx.onnx_values import (
    SUB_BYTE_BOUNDS,
    OnnxValue,
    get_dtype_name,
    get_storage_dtype,
    wrap_constant,
    wrap_var,
)
from mgekit.graph.nodes import Var
from mgekit.graph.shapes import check_axis, multiply_dims
from mgekit.operators.core.arithmetic import round_to_even
from mgekit.operators.core.tensors import constant
from mgekit.operators.indexing.getitem import take
from mgekit.operators.linalg.matmul import matmul
from mgekit.transforms.lite.arithmetic_workarounds import multiply_exactly
from mgekit.transforms.quantization.calibration import create_qint8_dtype


def _broadcast_parameter(factor: OnnxValue, x: OnnxValue, axis: int, block_size: int = 0) -> Var:
    """Reshape a scale or a zero point so that it broadcasts to `x`."""
    if factor.dims in ((), (1,)):
        return factor.var
    axis = check_axis(axis, x.rank)
    if block_size:
        return take(factor.var, create_iota(x.dim_values[axis]) // block_size, axis)
    return align_to_axis(factor.var, axis, x.rank) if factor.rank == 1 else factor.var


def _round_and_saturate(
    quantized_values: Var, zero_point: Var | None, dtype: str, rank: int | None = None
) -> OnnxValue:
    require_supported("int" in dtype, f"the quantized dtype must be an integer dtype, got {dtype}")
    rounded = (
        round_to_even(quantized_values)
        if zero_point is None
        else round_to_even(quantized_values) + zero_point
    )
    low, high = SUB_BYTE_BOUNDS.get(dtype) or get_storage_dtype(dtype).bounds
    require_supported(high < 2**24, f"the quantized dtype must have at most 16 bits, got {dtype}")
    return wrap_var(clamp_values(rounded, low, high).astype(INT32), dtype, rank)


def _get_constant_parameters(
    node: NodeContext,
    x: OnnxValue,
    dtype: str,
    scale: OnnxValue,
    zero_point: OnnxValue | None,
    axis: int = 1,
) -> tuple[Array, Array] | None:
    """Return the scale and zero point in the rank of `x`, if `Int8Tensor` can represent them."""
    scales, zeros = scale.array, zero_point.array if zero_point else np.zeros(())
    if not node.keeps_int8 or dtype not in INT8_OFFSETS or scales is None or zeros is None:
        return None
    if scale.dtype != "float32" or not np.all((scales > 1e-12) & np.isfinite(scales)):
        return None
    # Only a weight may have per-channel scales, and a constant of rank 1 is not a weight.
    is_representable = x.rank > 0 and scales.size == 1 if x.array is None else x.rank > 1
    if not is_representable or 0 in x.dims or scale.rank > 1:
        return None
    shape = [-1 if scales.size > 1 and i == check_axis(axis, x.rank) else 1 for i in range(x.rank)]
    return scales.reshape(shape), zeros.astype(np.int16).reshape(shape)


def _create_int8_tensor(x: OnnxValue, scale: Array, zero_point: Array) -> Int8Tensor:
    """Return the 8-bit tensor `x` with its quantization parameters."""
    if x.array is not None:
        return Int8Tensor.from_weight(x.array, scale, zero_point)
    int8_offset, dtype = INT8_OFFSETS[x.dtype], create_qint8_dtype(scale.item())
    if x.int8_form and x.int8_form.integers.dtype == dtype:
        return Int8Tensor(x.int8_form.integers, scale, int8_offset - zero_point)
    return Int8Tensor(
        ((x.var - int8_offset).astype(FLOAT32) * scale).astype(dtype),
        scale,
        int8_offset - zero_point,
    )


@register_converter("QuantizeLinear")
def convert_quantize_linear(
    node: NodeContext,
    x: OnnxValue,
    scale: OnnxValue,
    zero_point: OnnxValue | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> OnnxValue:
    dtype = (
        zero_point.dtype
        if zero_point
        else get_dtype_name(output_dtype)
        if output_dtype
        else "uint8"
    )
    is_float32_activation = (
        x.array is None and x.dtype == "float32" and not (block_size or precision)
    )
    if is_float32_activation and (
        parameters := _get_constant_parameters(node, x, dtype, scale, zero_point)
    ):
        scale_array, offset = parameters[0], INT8_OFFSETS[dtype] - parameters[1]
        shifted = x.var + (-offset * scale_array).astype(np.float32) if offset.any() else x.var
        integers = shifted.astype(create_qint8_dtype(scale_array.item()))
        unquantized = (
            round_to_even(integers.astype(FLOAT32) / scale_array).astype(INT32)
            + INT8_OFFSETS[dtype]
        )
        return replace(
            wrap_var(unquantized, dtype), int8_form=Int8Tensor(integers, scale_array, offset)
        )
    quantized_values = wrap_var(x.var / _broadcast_parameter(scale, x, axis, block_size), "float32")
    if scale.is_float:
        quantized_values = cast_value(
            quantized_values, get_dtype_name(precision) if precision else scale.dtype
        )
    return _round_and_saturate(
        quantized_values.var,
        _broadcast_parameter(zero_point, x, axis, block_size) if zero_point else None,
        dtype,
        x.rank,
    )


@register_converter("DequantizeLinear")
def convert_dequantize_linear(
    node: NodeContext,
    x: OnnxValue,
    scale: OnnxValue,
    zero_point: OnnxValue | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> OnnxValue:
    if not (block_size or output_dtype) and (
        parameters := _get_constant_parameters(node, x, x.dtype, scale, zero_point, axis)
    ):
        int8_tensor = _create_int8_tensor(x, *parameters)
        if x.array is None:
            return replace(wrap_var(int8_tensor.dequantize(), "float32"), int8_form=int8_tensor)
        return replace(
            wrap_constant((x.array - parameters[1]) * parameters[0], "float32"),
            int8_form=int8_tensor,
        )
    if x.array is not None and x.is_float:  # 8-bit floats, which MegEngine lacks
        x, zero_point = cast_value(x, "float32"), zero_point and cast_value(zero_point, "float32")
    quantized_values = (
        x.var
        if zero_point is None
        else x.var - _broadcast_parameter(zero_point, x, axis, block_size)
    )
    y = quantized_values.astype(FLOAT32) * _broadcast_parameter(scale, x, axis, block_size)
    return wrap_var(y, get_dtype_name(output_dtype) if output_dtype else scale.dtype, x.rank)


def _center_weight(weight: OnnxValue, zero_point: OnnxValue | None) -> Array | None:
    """Subtract a uniform zero point from a constant weight, if the result fits int8."""
    zeros = zero_point.array if zero_point else np.zeros(())
    if weight.array is None or zeros is None or len(np.unique(zeros)) != 1 or 0 in weight.dims:
        return None
    centred = weight.array.astype(np.int16) - int(zeros.flat[0])
    return centred if centred.min() >= -128 and centred.max() <= 127 else None


def _multiply_in_int8(
    multiply: Callable[[Var, Var], Var],
    x: OnnxValue,
    zero_point: OnnxValue | None,
    weight: Array,
    sums: Array,
) -> Var:
    """Compute `multiply(x - zero_point, weight)` exactly in int8. `sums` is its result for ones."""
    int8_offset = INT8_OFFSETS[x.dtype]
    y = multiply((x.var - int8_offset).astype(INT8), constant(weight, INT8))
    return y + multiply_exactly(
        constant(sums, INT32),
        int8_offset - zero_point.var if zero_point else constant(int8_offset, INT32),
    )


def _build_integer_matmul(
    x: OnnxValue, y: OnnxValue, x_zero: OnnxValue | None, y_zero: OnnxValue | None
) -> Var:
    weight = _center_weight(y, y_zero)
    if weight is not None and x.rank >= 2 == y.rank and (not x_zero or x_zero.dims in ((), (1,))):
        return _multiply_in_int8(matmul, x, x_zero, weight, weight.sum(0))
    first = x.var if x_zero is None else x.var - _broadcast_parameter(x_zero, x, -2)
    second = y.var if y_zero is None else y.var - _broadcast_parameter(y_zero, y, -1)
    return _multiply_in_float32(matmul, first, second, y.dims[-2 if y.rank > 1 else 0])


def _multiply_in_float32(multiply: Callable[[Var, Var], Var], x: Var, y: Var, depth: Any) -> Var:
    """Compute a sum of `depth` products of 9-bit integers with MegEngine's fast float kernels.

    Float32 is exact below 2**24, so `x` is split into digits that get narrower as `depth` grows.
    """
    terms = int(depth)
    bits = int(np.log2(2**24 / (255 * max(terms, 1))))
    require_supported(
        bits >= 1, f"the reduction length must be at most {2**23 // 255}, got {terms}"
    )
    weights = y.astype(FLOAT32)
    if bits >= 8:
        return multiply(x.astype(FLOAT32), weights).astype(INT32)
    parts = []
    for shift in range(0, 8, bits):
        digit = x // (1 << shift)
        digit = digit % (1 << bits) if shift + bits < 8 else digit
        parts.append(multiply(digit.astype(FLOAT32), weights).astype(INT32) * (1 << shift))
    return sum(parts[1:], parts[0])


@register_converter("MatMulInteger")
def convert_matmul_integer(
    node: NodeContext,
    x: OnnxValue,
    y: OnnxValue,
    x_zero: OnnxValue | None = None,
    y_zero: OnnxValue | None = None,
) -> OnnxValue:
    rank = 0 if x.rank == y.rank == 1 else None
    return wrap_var(_build_integer_matmul(x, y, x_zero, y_zero), "int32", rank)


@register_converter("QLinearMatMul")
def convert_qlinear_matmul(node: NodeContext, *inputs: OnnxValue) -> OnnxValue:
    x, x_scale, x_zero, y, y_scale, y_zero, scale, zero_point = inputs
    if y.array is not None and x_scale.dims in ((), (1,)) and y_scale.rank < 2:
        rows = convert_dequantize_linear(node, x, x_scale, x_zero)
        weight = convert_dequantize_linear(node, y, y_scale, y_zero, axis=-1)
        if rows.int8_form and weight.int8_form:
            return convert_quantize_linear(
                node, convert_mat_mul(node, rows, weight), scale, zero_point
            )
    factor = _broadcast_parameter(x_scale, x, -2) * _broadcast_parameter(y_scale, y, -1) / scale.var
    quantized_values = _build_integer_matmul(x, y, x_zero, y_zero).astype(FLOAT32) * factor
    return _round_and_saturate(
        quantized_values, zero_point.var, zero_point.dtype, 0 if x.rank == y.rank == 1 else None
    )


@register_converter("ConvInteger")
def convert_conv_integer(
    node: NodeContext,
    x: OnnxValue,
    weight: OnnxValue,
    x_zero: OnnxValue | None = None,
    weight_zero: OnnxValue | None = None,
    **geometry: Any,
) -> OnnxValue:
    convolve, signed = (
        create_convolution(node, x, weight, **geometry),
        _center_weight(weight, weight_zero),
    )
    if signed is not None and x.rank < 5:
        padding = (x_zero.var if x_zero else constant(0, INT32)) - INT8_OFFSETS[x.dtype]
        sums = signed.sum(tuple(range(1, x.rank)), keepdims=True).swapaxes(0, 1)
        convolve_padded = functools.partial(convolve, padding=padding.astype(INT8))
        return wrap_var(_multiply_in_int8(convolve_padded, x, x_zero, signed, sums), "int32")
    image = x.var if x_zero is None else x.var - x_zero.var
    filters = (
        weight.var
        if weight_zero is None
        else weight.var - _broadcast_parameter(weight_zero, weight, 0)
    )
    return wrap_var(
        _multiply_in_float32(convolve, image, filters, multiply_dims(weight.dims[1:])), "int32"
    )


@register_converter("QLinearConv")
def convert_qlinear_conv(node: NodeContext, *inputs: OnnxValue, **geometry: Any) -> OnnxValue:
    x, x_scale, x_zero, weight, weight_scale, weight_zero, scale, zero_point, *bias = inputs
    if weight.array is not None and weight_scale.array is not None:
        image = convert_dequantize_linear(node, x, x_scale, x_zero)
        filters = convert_dequantize_linear(node, weight, weight_scale, weight_zero, axis=0)
        if image.int8_form and filters.int8_form:
            y = convert_conv(node, image, filters, **geometry)
            if bias and bias[0]:
                y = y + align_to_axis(
                    bias[0].var.astype(FLOAT32) * x_scale.var * weight_scale.var, 1, x.rank
                )
            return convert_quantize_linear(node, wrap_var(y, "float32"), scale, zero_point)
    sums = convert_conv_integer(node, x, weight, x_zero, weight_zero, **geometry)
    factor = x_scale.var * _broadcast_parameter(weight_scale, sums, 1) / scale.var
    quantized_values = add_bias(sums.var, bias[0] if bias else None).astype(FLOAT32) * factor
    return _round_and_saturate(quantized_values, zero_point.var, zero_point.dtype)
