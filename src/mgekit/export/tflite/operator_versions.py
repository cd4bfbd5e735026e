"""Operator versions, by which a runtime rejects a form that its kernel does not implement.

The tables cover the operators and dtypes that the exporter emits. Their facts are those of
`op_version.cc` and `runtime_version.cc` in LiteRT.
"""

from collections.abc import Iterable

from mgekit.export.tflite.fusion import ACTIVATION
from mgekit.export.tflite.tflite_ir import TFLiteOperator

#: By operator, the version for each dtype of input 0 that needs one above the first.
_DTYPE_VERSIONS = {
    "ABS": {"int32": 5},
    "BROADCAST_TO": {"int8": 3},
    "CONV_2D": {"int8": 3},
    "DEPTHWISE_CONV_2D": {"int8": 3},
    "DEQUANTIZE": {"int8": 2, "float16": 3},
    "FLOOR_DIV": {"float32": 2},
    "FULLY_CONNECTED": {"int8": 4},
    "GATHER_ND": {"bool": 5},
    "RELU": {"int8": 2, "uint8": 2},
    "SIGN": {"int32": 2},
    "WHERE": {"float32": 2, "int32": 2},
    **{code: {"int8": 2, "bool": 5} for code in ("PAD", "PADV2")},
    **{
        code: {"int8": 2, "bool": 3}
        for code in ("ARG_MAX", "ARG_MIN", "GATHER", "STRIDED_SLICE", "TRANSPOSE")
    },
    **{
        code: {"int8": 2}
        for code in ("ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM", "MEAN", "BATCH_MATMUL")
        + ("AVERAGE_POOL_2D", "MAX_POOL_2D", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
        + ("CONCATENATION", "MIRROR_PAD", "SLICE", "LOGISTIC", "RELU6", "SOFTMAX", "TANH")
    },
}
#: The version of CAST for each dtype of its input or output.
_CAST_VERSIONS = {"uint32": 2, "int8": 3, "uint16": 4, "float16": 5, "float64": 5, "bfloat16": 7}
#: The version of an operator for each rank of input 0 that needs one above the first.
_RANK_VERSIONS = {
    "PAD": {5: 4},
    "PADV2": {5: 4},
    "SLICE": {5: 5},
    "STRIDED_SLICE": {5: 4},
    "TRANSPOSE": {5: 4, 6: 6},
}

#: The oldest release that a file declares. It has each operator version that `_RELEASES` omits.
_BASE_RELEASE = (2, 3, 0)
#: By minor release of TensorFlow 2, the operator versions that it introduced.
_RELEASES = {
    4: {"CUMSUM": 1},
    5: {"BROADCAST_TO": 2, "CONV_3D": 1, "GATHER": 5, "SLICE": 5},
    6: {"BROADCAST_ARGS": 1, "PAD": 4, "PADV2": 4},
    7: {"CAST": 2, "DEQUANTIZE": 5},
    8: {"CAST": 3, "WHERE": 2},
    9: {"ARG_MAX": 3, "ARG_MIN": 3, "CAST": 4, "CONV_2D": 6, "GELU": 1},
    10: {"ATAN2": 1, "UNSORTED_SEGMENT_MAX": 1, "UNSORTED_SEGMENT_SUM": 1},
    11: {"SIGN": 1},
    12: {"ABS": 5, "CAST": 5, "SIGN": 2, "TRANSPOSE": 6},
    13: {"TRANSPOSE_CONV": 4},
    16: {"GATHER_ND": 5},
    17: {"CAST": 7},
    20: {"PAD": 5, "PADV2": 5},
}


def get_operator_version(op: TFLiteOperator) -> int:
    """Return the lowest version of `op` that has its dtypes, its rank and its options."""
    x = op.inputs[0]
    return max(
        _DTYPE_VERSIONS.get(op.code, {}).get(x.dtype, 1),
        _RANK_VERSIONS.get(op.code, {}).get(len(x.shape), 1),
        _get_feature_version(op),
    )


def _get_feature_version(op: TFLiteOperator) -> int:
    x, y, options = op.inputs[0], op.outputs[0], op.options
    match op.code:
        case "BROADCAST_TO":  # version 1 was withdrawn
            return 2
        case "CAST":
            return max(_CAST_VERSIONS.get(tensor.dtype, 1) for tensor in (x, y))
        case "CONV_2D" if x.shape[-1] != op.inputs[1].shape[-1]:  # grouped
            return 6
        case "DEPTHWISE_CONV_2D" if options["dilationHFactor"] * options["dilationWFactor"] > 1:
            return 2
        case "DEQUANTIZE" if x.quantization and x.quantization.axis is not None:
            return 5
        case "FULLY_CONNECTED" if options["keepNumDims"]:
            return 5
        case "GATHER" if options.get("batchDims"):
            return 5
        case "MUL" if x.dtype == "int8":
            a, b, product = (t.quantization.scale for t in (*op.inputs, y) if t.quantization)
            return 3 if a * b >= product else 2
        case "RESIZE_BILINEAR" | "RESIZE_NEAREST_NEIGHBOR" if options["halfPixelCenters"]:
            return 3
        case "TRANSPOSE_CONV":  # it always has a bias
            return 4 if ACTIVATION in options else 3
    return 1


def find_min_runtime_version(operator_versions: Iterable[tuple[str, int]]) -> str:
    """Return the first release of TFLite that has each pair of operator code and version."""
    releases = [
        (2, minor, 0)
        for code, version in operator_versions
        for minor, introduced in _RELEASES.items()
        if code in introduced and version >= introduced[code]
    ]
    return ".".join(map(str, max([_BASE_RELEASE, *releases])))
