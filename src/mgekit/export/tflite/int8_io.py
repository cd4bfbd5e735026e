"""Int8 inputs and outputs, with parameters that follow from the model's own quantizers."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from mgekit.dtypes import Array
from mgekit.errors import UnsupportedError
from mgekit.export.tflite import integer_operators
from mgekit.export.tflite.tflite_ir import (
    TFLiteOperator,
    TFLiteTensor,
    add_operator,
    cast_tensor,
    replace_tensor,
    sort_operators,
)
from mgekit.transforms.quantization_params import UINT8_OFFSET, QuantizationParams

#: The output of each is within the range of its float inputs.
_RANGE_PRESERVING = {
    *integer_operators.QUANTIZATION_INVARIANT,
    *("AVERAGE_POOL_2D", "MEAN", "REDUCE_MAX", "RELU", "RELU6", "RESIZE_BILINEAR", "SQUEEZE"),
}
#: The parameters that the quantization specification sets for the outputs of these.
_FIXED_PARAMS = {
    "LOGISTIC": integer_operators.LOGISTIC_PARAMS,
    "SOFTMAX": integer_operators.LOGISTIC_PARAMS,
    "TANH": QuantizationParams(np.float32(1 / 128), 0),
}
#: For an operator with a constant second input, the first input as a function of the output.
_INVERSES = {"ADD": np.subtract, "SUB": np.add, "MUL": np.divide, "DIV": np.multiply}
#: A uint8 tensor without quantization parameters represents its own integers.
_PIXEL_PARAMS = QuantizationParams(np.float32(1))


def quantize_io(
    inputs: Mapping[str, TFLiteTensor],
    output_names: Sequence[str],
    outputs: Sequence[TFLiteTensor],
) -> Sequence[TFLiteTensor]:
    """Make each float32 or uint8 input and output int8. The inputs are changed in place."""
    consumers = defaultdict(list)
    for op in sort_operators(outputs):
        for x in op.inputs:
            consumers[x].append(op)
    missing = []
    for name, x in inputs.items():
        if x.dtype == "uint8":
            outputs = _convert_unsigned_input(x, outputs)
        elif x.dtype == "float32" and consumers[x]:
            if params := _find_input_params(x, consumers):
                x.dtype, x.quantization = "int8", params
                outputs = replace_tensor(outputs, x, _dequantize_tensor(x))
            else:
                missing.append(f"input {name!r}")
    results = []
    for name, y in zip(output_names, outputs):
        if y.dtype == "uint8" and y.quantization:
            y = integer_operators.convert_signedness(y, "int8")
        elif y.dtype == "float32" and (params := _find_output_params(y)):
            y = add_operator("QUANTIZE", [y], y.shape, "int8")
            y.quantization = params
        elif y.dtype == "float32":
            missing.append(f"output {name!r}")
        results.append(y)
    if missing:
        raise UnsupportedError(
            "int8_io= requires a scale for each float input and output, but the model has no "
            f"quantizer next to {', '.join(missing)}; see quantize= and max_error="
        )
    return results


def _dequantize_tensor(x: TFLiteTensor) -> TFLiteTensor:
    return add_operator("DEQUANTIZE", [x], x.shape, "float32")


def _convert_unsigned_input(
    x: TFLiteTensor, outputs: Sequence[TFLiteTensor]
) -> Sequence[TFLiteTensor]:
    outputs = dequantize_pixels(x, outputs)
    x.dtype = "int8"
    x.quantization = (x.quantization or _PIXEL_PARAMS).shift_zero_point(-UINT8_OFFSET)
    for op in sort_operators(outputs):
        if op.code == "QUANTIZE" and op.inputs[0] is x:  # it changed only the signedness
            outputs = replace_tensor(outputs, op.outputs[0], x)
    return outputs


def dequantize_pixels(x: TFLiteTensor, outputs: Sequence[TFLiteTensor]) -> Sequence[TFLiteTensor]:
    """Read the uint8 input `x` by a DEQUANTIZE of scale 1, if it is not quantized already."""
    if x.quantization:
        return outputs
    x.quantization, pixels = _PIXEL_PARAMS, _dequantize_tensor(x)
    for op in sort_operators(outputs):
        if op.code == "CAST" and op.inputs[0] is x:
            outputs = replace_tensor(
                outputs, op.outputs[0], cast_tensor(pixels, op.outputs[0].dtype)
            )
    return outputs


def _find_input_params(
    x: TFLiteTensor, consumers: Mapping[TFLiteTensor, list[TFLiteOperator]]
) -> QuantizationParams | None:
    """Return parameters that cover the values of `x` that the nearest quantizers distinguish."""
    candidates = []
    for op in consumers[x]:
        y, constant = op.outputs[0], op.inputs[-1].array
        if op.code == "QUANTIZE":
            candidates.append(y.quantization)
        elif op.code in _RANGE_PRESERVING:
            candidates.append(_find_input_params(y, consumers))
        elif op.code in _INVERSES and constant is not None and not op.options:
            candidates.append(_invert_params(op.code, constant, _find_input_params(y, consumers)))
    return _merge_params([params for params in candidates if params])


def _invert_params(
    code: str, constant: Array, params: QuantizationParams | None
) -> QuantizationParams | None:
    """Return parameters for input 0 of the operator `code`, whose output has `params`."""
    if params is None:
        return None
    with np.errstate(all="ignore"):
        limits = [_INVERSES[code](y, constant) for y in integer_operators.get_real_range(params)]
    return _cover_range(np.min(limits), np.max(limits))


def _find_output_params(y: TFLiteTensor) -> QuantizationParams | None:
    """Return parameters that cover every value of `y`."""
    if y.code == "DEQUANTIZE":
        return y.inputs[0].quantization
    if y.code not in _RANGE_PRESERVING:
        return _FIXED_PARAMS.get(str(y.code))
    operands = [x for x in y.inputs if x.dtype == "float32" and x.array is None]
    return _merge_params(list(map(_find_output_params, operands)))


def _merge_params(candidates: Sequence[QuantizationParams | None]) -> QuantizationParams | None:
    if not candidates or not all(candidates):
        return None
    if len(set(candidates)) == 1:
        return candidates[0]
    limits = [integer_operators.get_real_range(params) for params in candidates if params]
    return _cover_range(np.min(limits), np.max(limits))


def _cover_range(low: float, high: float) -> QuantizationParams | None:
    low, high = min(low, 0), max(high, 0)
    return integer_operators.fit_params(low, high) if 0 < high - low < np.inf else None
