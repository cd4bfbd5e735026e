"""The passes that replace float operators between a DEQUANTIZE and a QUANTIZE by int8 ones."""

from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np

from mgekit.dtypes import Array
from mgekit.export.tflite.fusion import ACTIVATION, LAYERS, get_channel_axis
from mgekit.export.tflite.tflite_ir import (
    TFLiteTensor,
    add_operator,
    create_constant,
    reshape_tensor,
    sort_operators,
)
from mgekit.transforms.quantization_params import UINT8_OFFSET, QuantizationParams

#: These commute with quantization. Their inputs and output share one set of parameters.
QUANTIZATION_INVARIANT = {
    "CONCATENATION",
    "GATHER",
    "MAXIMUM",
    "MAX_POOL_2D",
    "MINIMUM",
    "MIRROR_PAD",
    "PAD",
    "PADV2",
    "RESHAPE",
    "RESIZE_NEAREST_NEIGHBOR",
    "SLICE",
    "STRIDED_SLICE",
    "TRANSPOSE",
}
#: These compute new values, and their output must have the parameters of their input.
_AVERAGING = {"AVERAGE_POOL_2D", "RESIZE_BILINEAR"}
#: Each input and the output of these has its own parameters.
_RESCALING = {"ADD", "SUB", "MUL", "MEAN", "RELU", "RELU6", "HARD_SWISH", "BATCH_MATMUL"}
#: The only output parameters that the int8 kernel of LOGISTIC accepts.
LOGISTIC_PARAMS = QuantizationParams(np.float32(1 / 256), -128)
#: A value within this many LSBs of a quantized value differs from it by float32 rounding only.
_MAX_RESIDUE = 1e-3
#: The candidates for the largest quantized magnitude of a filter, the most common first.
_MAX_MAGNITUDES = (127, 128, *range(126, 63, -1), *range(129, 256))


def convert_to_int8(outputs: Sequence[TFLiteTensor]) -> list[TFLiteTensor]:
    """Compute in int8 each operator whose inputs and output are quantized."""
    replacements: dict[TFLiteTensor, TFLiteTensor] = {}

    @cache
    def find_int8_source(x: TFLiteTensor) -> TFLiteTensor | None:
        """Return an int8 tensor that represents the float tensor `x` exactly, or None."""
        if x.code == "DEQUANTIZE":
            return x.inputs[0]
        if x.array is not None:
            return _quantize_losslessly(x, x.quantization and x.quantization.scale)
        if x.code in QUANTIZATION_INVARIANT and x.code not in ("MAXIMUM", "MINIMUM"):
            operands = [y for y in _get_float_inputs(x) if x.code != "PADV2" or y.shape]
            candidates = {
                source and source.quantization for source in map(find_int8_source, operands)
            }
            params = candidates.pop() if len(candidates) == 1 else None
            if params and _has_exact_padding(x, params):
                return quantize_tensor(x, params)
        return None

    @cache
    def quantize_tensor(x: TFLiteTensor, params: QuantizationParams) -> TFLiteTensor:
        """Return the float tensor `x`, quantized with `params`."""
        if x.array is not None:
            return create_constant(_quantize_array(x.array, params), "int8", params)
        if x.code == "DEQUANTIZE":
            return _requantize_tensor(x.inputs[0], params)
        if _is_narrow_fused_layer(x, params):
            return _requantize_tensor(x, params)
        if x.code in QUANTIZATION_INVARIANT:
            operands = {y: quantize_tensor(y, params) for y in _get_float_inputs(x)}
            return _copy_as_integer(x, operands, params)
        return compute_in_int8(x, params) or _requantize_tensor(x, params)

    def compute_in_int8(x: TFLiteTensor, params: QuantizationParams) -> TFLiteTensor | None:
        if x.code in LAYERS and x.code != "CONV_3D":
            source = find_int8_source(_get_data_input(x))
            return source and _build_integer_layer(x, source, params)
        if (
            x.code in _AVERAGING
            and (source := find_int8_source(x.inputs[0]))
            and source.quantization
        ):
            y = _copy_as_integer(x, {x.inputs[0]: source}, source.quantization)
            return _requantize_tensor(y, params)
        if x.code == "LOGISTIC" and (source := find_int8_source(x.inputs[0])):
            y = _copy_as_integer(x, {x.inputs[0]: source}, LOGISTIC_PARAMS)
            return _requantize_tensor(y, params)
        if x.code not in _RESCALING:
            return None
        sources = {operand: find_int8_source(operand) for operand in _get_float_inputs(x)}
        missing = [operand for operand, source in sources.items() if source is None]
        if len(missing) == 1 and missing[0].code in LAYERS:
            layer_params = _choose_intermediate_params(x, params, [*filter(None, sources.values())])
            sources[missing[0]] = layer_params and compute_in_int8(missing[0], layer_params)
        if x.code in ("ADD", "MUL") and (scalar := _quantize_positive_scalar(x.inputs[1])):
            operand, constant = x.inputs  # a hard sigmoid is one of each
            sources[constant] = sources[constant] or scalar
            if x.code == "MUL" and operand.code == "ADD":
                scale = np.float32(params.scale / np.asarray(constant.array).item())
                sources[operand] = compute_in_int8(operand, params._replace(scale=scale))
        if not all(sources.values()):
            return None
        return _copy_as_integer(x, sources, params)  # type: ignore[arg-type]

    for op in sort_operators(outputs):
        op.inputs = [replacements.get(x, x) for x in op.inputs]
        (y, *_), x = op.outputs, op.inputs[0]
        if op.code == "QUANTIZE" and y.quantization:
            is_float = x.dtype == "float32"
            replacements[y] = (
                quantize_tensor(x, y.quantization) if is_float else convert_signedness(x, y.dtype)
            )
    return [replacements.get(x, x) for x in outputs]


def store_weights_as_int8(outputs: Sequence[TFLiteTensor]) -> Sequence[TFLiteTensor]:
    """Store as int8 the quantized filter of each layer that still computes in float32."""
    for op in sort_operators(outputs):
        filter = op.inputs[1] if op.code in LAYERS else None
        if not (filter and filter.dtype == "float32" and filter.quantization):
            continue
        if weights := _quantize_filter(filter, get_channel_axis(op.code)):
            op.inputs[1] = add_operator("DEQUANTIZE", [weights], filter.shape, "float32")
    return outputs


def convert_signedness(x: TFLiteTensor, dtype: str) -> TFLiteTensor:
    """Return the same real values as `dtype`, which is int8 or uint8."""
    assert x.quantization is not None
    if x.dtype == dtype:
        return x
    if x.code == "QUANTIZE" and x.inputs[0].dtype == dtype:
        return x.inputs[0]
    offset = UINT8_OFFSET if dtype == "uint8" else -UINT8_OFFSET
    params = x.quantization.shift_zero_point(offset)
    if x.array is not None:
        return create_constant(x.array.astype(np.int32) + offset, dtype, params)
    y = add_operator("QUANTIZE", [x], x.shape, dtype)
    y.quantization = params
    return y


def _get_float_inputs(x: TFLiteTensor) -> list[TFLiteTensor]:
    return [operand for operand in x.inputs if operand.dtype == "float32"]


def _get_data_input(layer: TFLiteTensor) -> TFLiteTensor:
    return layer.inputs[2 if layer.code == "TRANSPOSE_CONV" else 0]


def _is_narrow_fused_layer(x: TFLiteTensor, params: QuantizationParams) -> bool:
    """Whether `x` clips a layer with a fused addition or hard swish to fewer than 8 bits.

    An int8 tensor inside such a layer changes too many results, and one LSB of 4 bits is large.
    """
    if x.code != "MINIMUM" or (clipped := x.inputs[0]).code != "MAXIMUM":
        return False
    high, low, source = x.inputs[1].array, clipped.inputs[1].array, clipped.inputs[0]
    if high is None or low is None or source.code not in ("ADD", "HARD_SWISH"):
        return False
    return any(y.code in LAYERS for y in source.inputs) and np.max(high - low) < 128 * params.scale


def _has_exact_padding(x: TFLiteTensor, params: QuantizationParams) -> bool:
    """A padding of -inf precedes a max pool, for which the lowest int8 value is equivalent."""
    if x.code != "PADV2" or (fill := x.inputs[2].array) == -np.inf:
        return True
    return fill is not None and np.allclose(
        _quantize_array(fill, params), fill / params.scale + params.zero_point, 0, _MAX_RESIDUE
    )


def _quantize_array(values: Array, params: QuantizationParams) -> Array:
    return np.clip(np.rint(values / np.float32(params.scale)) + params.zero_point, -128, 127)


def _copy_as_integer(
    x: TFLiteTensor,
    operands: Mapping[TFLiteTensor, TFLiteTensor],
    params: QuantizationParams,
    dtype: str = "int8",
) -> TFLiteTensor:
    """Copy the producer of `x`, with its inputs replaced by the quantized `operands`."""
    assert x.op is not None
    inputs = [operands.get(operand, operand) for operand in x.inputs]
    if x.code == "RESHAPE" and x.inputs[1].array is not None:
        return reshape_tensor(inputs[0], x.shape)
    y = add_operator(x.op.code, inputs, x.shape, dtype, **x.op.options)
    y.quantization, y.name = params, x.name
    return y


def _requantize_tensor(x: TFLiteTensor, params: QuantizationParams) -> TFLiteTensor:
    if x.dtype == "int8" and x.quantization == params:
        return x
    y = add_operator("QUANTIZE", [x], x.shape, "int8")
    y.quantization, y.name = params, x.name
    return y


def _quantize_losslessly(x: TFLiteTensor, scale: float | None) -> TFLiteTensor | None:
    """Return the constant `x` in int8, if its values are multiples of `scale` within that range."""
    if not scale or np.ndim(scale) or x.array is None or not x.array.size:
        return None
    scaled = x.array / np.float32(scale)
    low, high = round(min(scaled.min(), 0)), round(max(scaled.max(), 0))
    if high - low > 255 or np.abs(scaled - np.rint(scaled)).max() > _MAX_RESIDUE:
        return None
    params = QuantizationParams(scale, max(-128 - low, 0) - max(high - 127, 0))
    return create_constant(_quantize_array(x.array, params), "int8", params)


def _quantize_positive_scalar(x: TFLiteTensor) -> TFLiteTensor | None:
    if x.array is None or x.array.size != 1 or not 0 < x.array.item() < np.inf:
        return None
    return _quantize_losslessly(x, float(np.float32(x.array.item() / 127)))


def _quantize_filter(filter: TFLiteTensor, channel_axis: int) -> TFLiteTensor | None:
    """Return `filter` in int8, if that is lossless."""
    if filter.array is None or not np.isfinite(filter.array).all():
        return None
    if filter.quantization is None:
        return _quantize_losslessly(filter, _recover_scale(filter.array))
    scales = filter.quantization.scale
    if not np.ndim(scales):
        return _quantize_losslessly(filter, scales)
    if len(scales) != filter.shape[channel_axis]:
        return None
    shape = [-1] + [1] * (filter.array.ndim - channel_axis - 1)
    scaled = filter.array / np.reshape(scales, shape)
    integers = np.rint(scaled)
    if np.abs(scaled - integers).max() > _MAX_RESIDUE or np.abs(integers + 0.5).max() > 128:
        return None
    return create_constant(integers, "int8", QuantizationParams(scales, 0, channel_axis))


def _recover_scale(weights: Array) -> float | None:
    """Search for the scale of weights whose fake quantizer MegEngine folded when it dumped them."""
    levels = create_constant(np.unique(weights))
    if int(levels.shape[0]) > 256:
        return None
    max_abs = np.abs(weights).max()
    scales = (max_abs / magnitude for magnitude in _MAX_MAGNITUDES)
    return next((scale for scale in scales if _quantize_losslessly(levels, scale)), None)


def _build_integer_layer(
    x: TFLiteTensor, source: TFLiteTensor, params: QuantizationParams
) -> TFLiteTensor | None:
    filter, bias = x.inputs[1], x.inputs[-1]
    weights = _quantize_filter(filter, get_channel_axis(x.code))
    if (
        weights is None
        or weights.quantization is None
        or bias.array is None
        or source.quantization is None
    ):
        return None
    bias_scale = np.float32(source.quantization.scale) * np.float32(weights.quantization.scale)
    quantized_bias = np.rint(bias.array / np.float64(bias_scale))
    if np.abs(quantized_bias).max() >= 2**30:
        return None
    # The int8 kernels require a filter in [-127, 127] with no zero point, and the uint8 kernels
    # require one scale.
    is_symmetric = not weights.quantization.zero_point and np.min(np.asarray(weights.array)) > -128
    if not is_symmetric and weights.quantization.axis is not None:
        return None
    dtype = "int8" if is_symmetric else "uint8"
    params = params.shift_zero_point(UINT8_OFFSET if dtype == "uint8" else 0)
    operands = {
        _get_data_input(x): convert_signedness(source, dtype),
        filter: convert_signedness(weights, dtype),
        bias: create_constant(quantized_bias, "int32", QuantizationParams(bias_scale)),
    }
    return convert_signedness(_copy_as_integer(x, operands, params, dtype), "int8")


def get_real_range(params: QuantizationParams) -> tuple[float, float]:
    return (-128 - params.zero_point) * params.scale, (127 - params.zero_point) * params.scale


def _choose_intermediate_params(
    x: TFLiteTensor, params: QuantizationParams, addends: list[TFLiteTensor]
) -> QuantizationParams | None:
    """Choose the output parameters of a layer whose consumer `x` is an ADD or a HARD_SWISH.

    MegEngine fuses the two, but TFLite must quantize between them. The range covers every value of
    the layer that does not saturate `x`, whose parameters are `params`.
    """
    low, high = get_real_range(params)
    if x.code == "HARD_SWISH":
        low, high = -3, max(high, 3)
    elif x.code == "ADD" and x.op and addends and addends[0].quantization:
        low = 0 if ACTIVATION in x.op.options else low
        addend_low, addend_high = get_real_range(addends[0].quantization)
        addend_low = 0 if addends[0].op and ACTIVATION in addends[0].op.options else addend_low
        low, high = low - addend_high, high - addend_low
    else:
        return None
    return fit_params(low, high)


def fit_params(low: float, high: float) -> QuantizationParams:
    """Return the int8 parameters that cover the real values from `low` to `high`."""
    scale = np.float32((high - low) / 255)
    return QuantizationParams(scale, int(np.clip(round(-128 - low / scale), -128, 127)))
