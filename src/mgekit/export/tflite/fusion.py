"""Passes over TFLite operators: operator fusion, and float16 storage of weights."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from mgekit.dtypes import Array
from mgekit.export.tflite.tflite_ir import (
    TFLiteOperator,
    TFLiteTensor,
    add_operator,
    create_constant,
    sort_operators,
)
from mgekit.transforms.quantization_params import QuantizationParams

#: The layers with a filter as their second input and a bias as their last.
LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "CONV_3D")
ACTIVATION = "fusedActivationFunction"
_ACTIVATION_PRODUCERS = (*LAYERS, "ADD", "SUB", "MUL", "AVERAGE_POOL_2D", "MAX_POOL_2D")
_ACTIVATIONS = {"RELU": 1, "RELU6": 3}
_MIN_FLOAT16_SIZE = 256  # elements


def fuse_biases_and_activations(outputs: Sequence[TFLiteTensor]) -> Sequence[TFLiteTensor]:
    """Fuse each bias, activation and filter scale into a producer that has no other consumer."""
    operators = sort_operators(outputs)
    use_counts = Counter([*outputs, *(x for op in operators for x in op.inputs)])
    for op in operators:
        x, *others = sorted(op.inputs, key=lambda operand: operand.array is not None)
        if x.op is None or use_counts[x] > 1 or ACTIVATION in x.op.options:
            continue
        if op.code in _ACTIVATIONS and x.code in _ACTIVATION_PRODUCERS:
            x.op.options[ACTIVATION] = _ACTIVATIONS[op.code]
        elif op.code == "ADD" and x.code in LAYERS and _is_bias(others[0], x.op):
            x.op.inputs[-1] = create_constant(x.op.inputs[-1].array + others[0].array)  # type: ignore[operator]
        elif op.code == "MUL" and x.code in LAYERS and _is_filter_scale(others[0], x.op):
            _scale_layer(x.op, np.asarray(others[0].array))
        else:
            continue
        x.op.outputs, op.outputs[0].op = op.outputs, x.op
    return outputs


def unfuse_transposed_activations(outputs: Sequence[TFLiteTensor]) -> Sequence[TFLiteTensor]:
    """Runtimes before 2.13 and the GPU delegate have no activation in a TRANSPOSE_CONV."""
    codes = {value: code for code, value in _ACTIVATIONS.items()}
    for op in sort_operators(outputs):
        if op.code == "TRANSPOSE_CONV" and ACTIVATION in op.options:
            (y,), code = op.outputs, codes[op.options.pop(ACTIVATION)]
            op.outputs = [TFLiteTensor(y.dtype, y.shape, op=op, quantization=y.quantization)]
            y.op = TFLiteOperator(code, list(op.outputs), {}, [y])
    return outputs


def _is_bias(addend: TFLiteTensor, layer: TFLiteOperator) -> bool:
    bias = layer.inputs[-1]
    return addend.array is not None and bias.array is not None and addend.shape in (bias.shape, ())


def get_channel_axis(layer_code: str | None) -> int:
    """The axis of the output channels in the filter of a layer."""
    return {"DEPTHWISE_CONV_2D": 3, "CONV_3D": 4}.get(str(layer_code), 0)


def _is_filter_scale(factor: TFLiteTensor, layer: TFLiteOperator) -> bool:
    """Whether `factor` rescales the channels of a quantized layer, as an ONNX import does."""
    is_quantized = layer.inputs[1].array is not None and layer.inputs[1].quantization is not None
    return is_quantized and _is_bias(factor, layer) and bool(np.all(np.asarray(factor.array) > 0))


def _scale_layer(layer: TFLiteOperator, factor: Array) -> None:
    filter, bias = layer.inputs[1], layer.inputs[-1]
    assert filter.array is not None and bias.array is not None and filter.quantization
    shape = [-1] + [1] * (filter.array.ndim - get_channel_axis(layer.code) - 1)
    scales = np.float32(filter.quantization.scale) * factor
    params = QuantizationParams(tuple(scales) if scales.ndim else scales)
    layer.inputs[1] = create_constant(filter.array * factor.reshape(shape), quantization=params)
    layer.inputs[-1] = create_constant(bias.array * factor)


def store_weights_as_float16(outputs: Sequence[TFLiteTensor]) -> Sequence[TFLiteTensor]:
    """Store the large float constants as float16. The runtime dequantizes them when it loads."""
    dequantized: dict[TFLiteTensor, TFLiteTensor] = {}
    for op in sort_operators(outputs):
        for index, x in enumerate(op.inputs):
            if x.array is None or x.dtype != "float32" or x.array.size < _MIN_FLOAT16_SIZE:
                continue
            if x not in dequantized and np.abs(x.array).max() <= np.finfo(np.float16).max:
                float16_constant = create_constant(x.array, "float16")
                float16_constant.name = x.name
                dequantized[x] = add_operator("DEQUANTIZE", [float16_constant], x.shape, "float32")
            op.inputs[index] = dequantized.get(x, x)
    return outputs
