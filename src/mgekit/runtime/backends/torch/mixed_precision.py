"""Conversion of a float32 graph to float16 or bfloat16, with its inputs and outputs unchanged."""

from dataclasses import replace

import numpy as np

from mgekit.onnx_ir.nodes import Graph, Node, Value
from mgekit.onnx_ir.rewrite import GraphRewriter, Replacement
from mgekit.onnx_ir.traits import DATA_MOVEMENT, LINEAR_LAYERS

#: These always compute in the low precision. Their kernels accumulate in float32.
_LAYERS = LINEAR_LAYERS | {"Linear", "Attention"}
#: These compute in the low precision if their inputs already are in it. The norms, means and
#: pools accumulate in float32 and cannot overflow. Every other operator computes in float32.
_PRECISION_FOLLOWERS = (
    DATA_MOVEMENT
    | {"Add", "Sub", "Mul", "MulAdd", "Neg", "Abs", "Max", "Min", "Clip", "Where", "Resize"}
    | {"Relu", "LeakyRelu", "PRelu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Gelu"}
    | {"MaxPool", "GlobalMaxPool", "ReduceMax", "ReduceMin", "Softmax"}
    | {"AveragePool", "GlobalAveragePool", "ReduceMean"}
    | {"LayerNormalization", "GroupNorm", "InstanceNormalization"}
)
#: By operator type, the number of leading inputs that are converted, if not all are.
_DATA_INPUT_COUNTS = {"Resize": 1, "Attention": 3}
_FLOAT16_RANGE = np.finfo(np.float16)


def convert_to_mixed_precision(graph: Graph, dtype: str) -> Graph:
    return graph if dtype == "float32" else _MixedPrecisionConversion.apply(graph, dtype)


class _MixedPrecisionConversion(GraphRewriter):
    """Each low-precision result is also cast back, which is dead code unless it is read."""

    def __init__(self, graph: Graph, dtype: str) -> None:
        super().__init__(graph)
        self._dtype = dtype
        #: By float32 value: the low-precision one that it is cast from, or cast to.
        self._computed: dict[Value, Value] = {}
        self._casts: dict[Value, Value] = {}

    def rewrite_node(self, node: Node) -> Replacement:
        count = _DATA_INPUT_COUNTS.get(node.op_type)
        operands = [x for x in node.inputs[:count] if x and x.dtype == "float32"]
        if not self._is_convertible(node, operands):
            return None
        g = self.emitter
        inputs = [self._cast_operand(x) if x in operands else x for x in node.inputs[:count]]
        outputs = [Value(g, self._dtype, dims=y.dims) for y in node.outputs]
        g.nodes.append(replace(node, inputs=inputs + node.inputs[len(inputs) :], outputs=outputs))
        self._computed.update(zip(node.outputs, outputs))
        return [Node("Cast", [x], [y], {}, node.name) for x, y in zip(outputs, node.outputs)]

    def _is_convertible(self, node: Node, operands: list[Value]) -> bool:
        if node.is_exact or any(y.dtype != "float32" for y in node.outputs):
            return False
        if node.op_type not in _LAYERS:
            variables = [x for x in operands if x.array is None]
            is_follower = node.op_type in _PRECISION_FOLLOWERS or _is_silu(node)
            is_square = node.op_type == "Mul" and node.inputs[0] is node.inputs[1]
            if is_square or not is_follower or not variables:
                return False
            if not all(x in self._computed for x in variables):
                return False
        return self._dtype != "float16" or all(map(_fits_float16, operands))

    def _cast_operand(self, x: Value) -> Value:
        if x not in self._computed and x not in self._casts:
            self._casts[x] = self.emitter.cast(x, self._dtype)
            self._casts[x].dims = x.dims
        return self._computed.get(x) or self._casts[x]


def _is_silu(node: Node) -> bool:
    return node.op_type == "Call" and node.attributes["text"].startswith("F.silu(")


def _fits_float16(value: Value) -> bool:
    """Whether the largest finite magnitude of a constant is 0 or a normal float16."""
    if value.array is None:
        return True
    largest = np.abs(value.array).max(initial=0, where=np.isfinite(value.array))
    return bool(largest == 0 or _FLOAT16_RANGE.tiny <= largest <= _FLOAT16_RANGE.max)
