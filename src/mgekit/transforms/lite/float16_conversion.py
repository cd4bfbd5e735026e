"""Conversion to float16: of stored weights, which suits any device, and of layer arithmetic."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mgekit.dtypes import FLOAT16, FLOAT32, Array
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.rewrite import rewrite_outputs, sort_topologically
from mgekit.operators.core.tensors import create_shared_constant
from mgekit.transforms.lite.region_conversion import (
    RegionConverter,
    copy_unnamed,
    get_data_inputs,
    is_convertible_data_movement,
)
from mgekit.transforms.passes.pattern_matching import get_type_or_mode

#: For a weight with fewer elements, the added cast costs more bytes than float16 saves.
_MIN_ELEMENT_COUNT = 100
#: Twice the relative rounding error of float16. A larger error means that the values underflow.
_MAX_RELATIVE_ERROR = 2**-10
#: The layers that can compute in float16, each with the input index of its weight.
_LAYERS = {"Convolution": 1, "ConvBias": 1, "ConvolutionBackwardData": 0, "MatrixMul": 1}
#: Other operators whose constants are trained, and so tolerate rounding, unlike grids and masks.
_OTHER_TRAINED_TYPES = [
    "Convolution3D",
    "Convolution3DBackwardData",
    "BatchedMatrixMul",
    "DeformableConvForward",
    "GroupLocal",
    "LSTM",
    "LSTMCell",
    "RNN",
    "RNNCell",
    "MultiHeadAttn",
    "IndexingMultiAxisVec",
]
#: The types and Elemwise modes that compute in float16 between layers, besides data movement.
_BETWEEN_LAYERS = [
    "ADD",
    "MUL",
    "MIN",
    "MAX",
    "RELU",
    "PRELU",
    "SIGMOID",
    "H_SWISH",
    "Pooling",
    "FUSE_ADD_RELU",
    "FUSE_ADD_SIGMOID",
    "FUSE_ADD_H_SWISH",
]
#: The types and Elemwise modes whose results do not grow with their inputs' values.
_BOUNDED_TYPES = [
    "SIGMOID",
    "HSIGMOID",
    "TANH",
    "RELU6",
    "CLIP",
    "SIN",
    "COS",
    "ERF",
    "LOG",
    "LT",
    "LEQ",
    "EQ",
    "Softmax",
    "LayerNorm",
    "GroupNorm",
    "InstanceNorm",
    "GetVarShape",
]


def _cast_to_float16(array: Array, tolerance: float) -> Array | None:
    """None if the cast overflows, or its error exceeds `tolerance` times the largest value."""
    with np.errstate(all="ignore"):
        float16_array = array.astype(np.float16)
        error = np.abs(float16_array - array).max(initial=0)
        return float16_array if error <= tolerance * np.abs(array).max(initial=0) else None


def convert_weights_to_float16(outputs: Sequence[Var], rounding: bool = True) -> list[Var]:
    """Store constants as float16 if that is lossless. With `rounding`, also round the weights."""
    operators = sort_topologically(outputs)
    used = {x for op in operators for x in op.inputs}
    exact = {
        x for op in operators if op.type not in (*_LAYERS, *_OTHER_TRAINED_TYPES) for x in op.inputs
    }.union(outputs)
    changes = {}
    for x in (var for op in operators if not op.inputs for var in op.outputs if var in used):
        if x.dtype == FLOAT32 and x.value is not None and x.value.size >= _MIN_ELEMENT_COUNT:
            float16_array = _cast_to_float16(
                x.value, _MAX_RELATIVE_ERROR if rounding and x not in exact else 0
            )
            if float16_array is not None:
                stored = (
                    create_shared_constant(float16_array, FLOAT16).owner.copy(names=[x.name]).output
                )
                changes[x] = stored.astype(FLOAT32)
    return rewrite_outputs(outputs, changes)


def compress_losslessly(array: Array) -> Array | None:
    """Return a float32 `array` as float16 if that is exact and saves space, and otherwise None."""
    is_large = array.dtype == np.float32 and array.size >= _MIN_ELEMENT_COUNT
    return _cast_to_float16(array, 0) if is_large else None


def _is_float16_representable(x: Var) -> bool:
    """Whether `x` is a float32 constant within the range of float16."""
    return (
        x.dtype == FLOAT32
        and x.value is not None
        and _cast_to_float16(x.value, _MAX_RELATIVE_ERROR) is not None
    )


def _infer_degree(op: Operator, degrees: Sequence[float]) -> float:
    """Return the power of the activations' magnitude that the result of `op` grows with.

    `degrees` has that of each input. A bounded tensor has the degree 0, and a square has 2.
    """
    mode, largest = get_type_or_mode(op), max(degrees, default=float(op.rules.is_input))
    if op.type in _LAYERS:
        return 0 if getattr(op.param, "nonlineMode", "") == "SIGMOID" else max(largest, 1)
    if mode.removeprefix("FUSE_ADD_") in _BOUNDED_TYPES or (mode == "MIN" and min(degrees) == 0):
        return 0
    if op.type == "Reduce" and largest > 0:
        return {"SUM": largest + 1, "SUM_SQR": 2 * largest + 1}.get(op.param.mode, largest)
    if mode in ("MUL", "BatchedMatrixMul", "FUSE_MUL_ADD3", "FUSE_MUL_ADD4"):
        return max(degrees[0] + degrees[1], sum(degrees[2:])) if degrees[2:] else sum(degrees)
    if mode == "TRUE_DIV":
        return degrees[0] - degrees[1]
    if mode == "POW" and (exponent := op.inputs[1].value) is not None:
        return degrees[0] * float(exponent.max(initial=-np.inf))
    if op.type == "PowC":
        return degrees[0] * float(op.param.exp)
    return largest * {"SQRT": 0.5, "SQUARE": 2, "EXP": 2, "POW": 2}.get(mode, 1)


class Float16Converter(RegionConverter):
    """Converts layers, and the activations, sums and data movement between them, to float16.

    A product of unbounded activations, such as a square, overflows float16 from 256 on. It stays
    in float32, as does what follows until a root, a division or a bounded function.
    """

    def convert_graph(self, outputs: Sequence[Var]) -> list[Var]:
        self._degrees: dict[Var, float] = {}
        for op in sort_topologically(outputs):
            degree = _infer_degree(op, [self._degrees[x] for x in op.inputs])
            self._degrees.update(dict.fromkeys(op.outputs, degree))
        return super().convert_graph(outputs)

    def restore_output(self, y: Var) -> Var:
        return y.astype(FLOAT32)

    def _convert_input(self, x: Var) -> Var:
        converted = self.get_converted(x)
        return x.astype(FLOAT16) if converted is None else converted

    def convert_operator(self, op: Operator, inputs: Sequence[Var]) -> Operator | None:
        if op.output.dtype != FLOAT32 or any(self._degrees[x] > 1 for x in (op.output, *op.inputs)):
            return None
        if op.type in _LAYERS and _is_float16_representable(inputs[_LAYERS[op.type]]):
            if all(_is_float16_representable(x) for x in inputs if x.is_known):
                config = replace(op.config, output_dtype=None)
                return copy_unnamed(op, [self._convert_input(x) for x in inputs], config=config)
        elif get_type_or_mode(op) in _BETWEEN_LAYERS or is_convertible_data_movement(op):
            data = get_data_inputs(op, inputs)
            if all(self.get_converted(x) is not None or _is_float16_representable(x) for x in data):
                return copy_unnamed(op, [*map(self._convert_input, data), *inputs[len(data) :]])
        return None
