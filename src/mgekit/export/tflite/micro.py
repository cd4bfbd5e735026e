"""The subset of TFLite that TFLite Micro runs: the passes that reach it, and its check."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from mgekit.errors import UnsupportedError
from mgekit.export.tflite import int8_io, integer_operators
from mgekit.export.tflite.converters import CONVERTERS
from mgekit.export.tflite.converters.arithmetic_ops import (
    absolute,
    convert_reduction,
    equal,
    exp,
    maximum,
    minimum,
)
from mgekit.export.tflite.fusion import LAYERS
from mgekit.export.tflite.layout_propagation import View, apply_select, create_view
from mgekit.export.tflite.tflite_ir import (
    TFLiteOperator,
    TFLiteTensor,
    add_operator,
    create_constant,
    replace_tensor,
    sort_operators,
)
from mgekit.graph.shapes import is_static
from mgekit.transforms.quantization_params import UINT8_OFFSET

#: For each set of dtypes, the operators whose kernels have those for their data.
_KERNELS = {
    "float32": """ABS CEIL COS CUMSUM EXP FLOOR FLOOR_DIV FLOOR_MOD LEAKY_RELU LOG NEG PRELU ROUND
        RSQRT SIN SQRT""",
    "float32 int8": """ARG_MAX ARG_MIN AVERAGE_POOL_2D BATCH_MATMUL CONV_2D DEPTHWISE_CONV_2D
        FULLY_CONNECTED GATHER GATHER_ND HARD_SWISH LOGISTIC MAX_POOL_2D MEAN MIRROR_PAD REDUCE_MAX
        REDUCE_MIN RELU RELU6 RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR SELECT_V2 SOFTMAX SUM TANH
        TRANSPOSE TRANSPOSE_CONV""",
    "float32 int8 int32": """ADD DIV GREATER GREATER_EQUAL LESS LESS_EQUAL MAXIMUM MINIMUM MUL PAD
        PADV2 SUB""",
    "float32 int8 int32 bool": "BROADCAST_TO CONCATENATION EQUAL NOT_EQUAL SLICE STRIDED_SLICE",
    "float32 int8 int16 int32 uint8 bool": "RESHAPE SQUEEZE",
    "float32 int8 int16 int32 uint32 bool": "CAST",
    "float32 int8 uint8": "DEQUANTIZE QUANTIZE",
    "bool": "LOGICAL_AND LOGICAL_NOT LOGICAL_OR",
}
_DTYPES = {code: dtypes.split() for dtypes, codes in _KERNELS.items() for code in codes.split()}
#: The operators whose input 0 is not their data.
_DATA_INDICES = {"SELECT_V2": 1, "TRANSPOSE_CONV": 2}
_MAX_RANK = 5
_MAX_CONCATENATED = 10  # inputs
_MAX_TOP_K = 128
#: Formula 7.1.26 of Abramowitz and Stegun for erfc, whose error is at most 1.5e-7.
_ERFC_SLOPE = 0.3275911
_ERFC_COEFFICIENTS = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


def decompose_operators(outputs: Sequence[TFLiteTensor]) -> Sequence[TFLiteTensor]:
    """Compute GELU and a small TOPK_V2, which have no kernels, by other operators."""
    for op in sort_operators(outputs):
        x, results = create_view(op.inputs[0]), []
        if op.code == "GELU":
            results = [_compute_gelu(x, op.options.get("approximate", False))]
        elif op.code == "TOPK_V2" and x.dtype == "float32" and is_static(x.shape):
            count = op.outputs[0].shape[-1]
            if isinstance(count, int) and count <= _MAX_TOP_K:
                results = _compute_top_k(x, count)
        for old, new in zip(op.outputs, results):
            outputs = replace_tensor(outputs, old, new.logical_tensor)
    return outputs


def _compute_gelu(x: View, is_tanh_approximation: bool) -> View:
    if is_tanh_approximation:
        return x * ((x * x * 0.044715 + 1) * x * math.sqrt(8 / math.pi)).apply_operator("LOGISTIC")
    magnitude = minimum(absolute(x), 20)  # the tail is zero from there on
    t = 1 / (magnitude * (_ERFC_SLOPE / math.sqrt(2)) + 1)
    polynomial = t * _ERFC_COEFFICIENTS[-1]
    for coefficient in reversed(_ERFC_COEFFICIENTS[:-1]):
        polynomial = (polynomial + coefficient) * t
    tail = polynomial * exp(magnitude * magnitude * -0.5) * 0.5
    return x.apply_operator("RELU") - magnitude * tail


def _compute_top_k(x: View, count: int) -> list[View]:
    """Select the maximum of the last axis `count` times, and exclude each from the next search."""
    all_indices = create_view(create_constant(np.arange(int(x.shape[-1])), "int32"))
    remaining, values, indices = maximum(x, np.finfo(np.float32).min), [], []
    for _ in range(count):
        indices.append(CONVERTERS["ArgMax"](remaining, axis=-1))
        is_selected = equal(indices[-1], all_indices)
        values.append(convert_reduction("REDUCE_MAX", apply_select(is_selected, x, -np.inf), [-1]))
        remaining = apply_select(is_selected, -np.inf, remaining)
    return [CONVERTERS["Concat"](*parts, axis=-1) for parts in (values, indices)]


def dequantize_unsigned_inputs(
    inputs: Mapping[str, TFLiteTensor], outputs: Sequence[TFLiteTensor]
) -> Sequence[TFLiteTensor]:
    """CAST has no kernel for uint8, and DEQUANTIZE has one."""
    for x in inputs.values():
        if x.dtype == "uint8":
            outputs = int8_io.dequantize_pixels(x, outputs)
    return outputs


def dequantize_unsigned_layers(outputs: Sequence[TFLiteTensor]) -> Sequence[TFLiteTensor]:
    """Compute in float32 each uint8 layer, which is one whose filter is not symmetric."""

    def dequantize_operand(x: TFLiteTensor) -> TFLiteTensor:
        if x.quantization is None:  # the output shape of a TRANSPOSE_CONV
            return x
        if x.array is None:
            signed = integer_operators.convert_signedness(x, "int8")
            return add_operator("DEQUANTIZE", [signed], x.shape, "float32")
        scale, zero_point, _ = x.quantization
        return create_constant((x.array.astype(np.float64) - zero_point) * scale, "float32")

    for op in sort_operators(outputs):
        if op.code in LAYERS and (y := op.outputs[0]).dtype == "uint8":
            operands = list(map(dequantize_operand, op.inputs))
            result = add_operator(op.code, operands, y.shape, "float32", **op.options)
            assert y.quantization is not None
            signed = add_operator("QUANTIZE", [result], y.shape, "int8")
            signed.quantization = y.quantization.shift_zero_point(-UINT8_OFFSET)
            outputs = replace_tensor(
                outputs, y, integer_operators.convert_signedness(signed, "uint8")
            )
        elif op.code == "QUANTIZE" and op.inputs[0].dtype == "uint8":  # it may now be redundant
            signed = integer_operators.convert_signedness(op.inputs[0], "int8")
            outputs = replace_tensor(outputs, op.outputs[0], signed)
    return outputs


def split_concatenations(outputs: Sequence[TFLiteTensor]) -> Sequence[TFLiteTensor]:
    """Limit the number of inputs of each CONCATENATION."""
    for op in sort_operators(outputs):
        while op.code == "CONCATENATION" and len(op.inputs) > _MAX_CONCATENATED:
            parts, axis = op.inputs[:_MAX_CONCATENATED], op.options.get("axis", 0)
            shape = list(op.outputs[0].shape)
            shape[axis] = sum(x.shape[axis] for x in parts)
            joined = add_operator(op.code, parts, shape, axis=axis)
            joined.quantization = parts[0].quantization
            op.inputs[:_MAX_CONCATENATED] = [joined]
    return outputs


def check_kernels(outputs: Sequence[TFLiteTensor]) -> Sequence[TFLiteTensor]:
    """Raise one `UnsupportedError` for all the operators that TFLite Micro cannot run."""
    unsupported = defaultdict(list)
    for op in sort_operators(outputs):
        if reason := _find_unsupported_reason(op):
            unsupported[op.code, reason].append(op.outputs[0].name)
    entries = [
        f"{len(names)} x {code} ({reason})"
        + next((f" first at {name!r}" for name in names if name), "")
        for (code, reason), names in unsupported.items()
    ]
    if entries:
        raise UnsupportedError(f"TFLite Micro cannot run {'; '.join(entries)}")
    return outputs


def _find_unsupported_reason(op: TFLiteOperator) -> str | None:
    x, y = op.inputs[_DATA_INDICES.get(op.code, 0)], op.outputs[0]
    if op.code not in _DTYPES:
        return "no kernel"
    for tensor in (x, y) if op.code == "CAST" else (x,):
        if tensor.dtype not in _DTYPES[op.code]:
            return f"no kernel for {tensor.dtype}"
    if not is_static(y.shape):
        return "the output shape is only known at run time"
    if any(0 in tensor.shape for tensor in (*op.inputs, y)):
        return "no kernel for an empty tensor"
    if len(y.shape) > _MAX_RANK and op.code != "RESHAPE":
        return f"rank {len(y.shape)} is above {_MAX_RANK}"
    return None
