"""The IR pass that keeps the float layers of a partly quantized graph in floating point.

If one operand of a layer comes from a DequantizeLinear, ONNX Runtime quantizes the other operands,
which changes the outputs. Such a DequantizeLinear is decomposed into Cast, Sub and Mul.
"""

from collections.abc import Sequence
from typing import Any

from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import ElementType, Graph, Node, Value
from mgekit.onnx_ir.rewrite import GraphRewriter, Replacement, get_subgraphs
from mgekit.onnx_ir.traits import (
    CONVOLUTIONS,
    LINEAR_LAYERS,
    QUANTIZATION_INVARIANT,
    UNARY_DATA_MOVEMENT,
)

#: A runtime may move a DequantizeLinear across these, or remove them.
_TRANSPARENT_TYPES = (
    UNARY_DATA_MOVEMENT | QUANTIZATION_INVARIANT | {"Cast", "Clip", "Pad", "Relu", "Resize"}
)


def keep_float_layers(graph: Graph) -> Graph:
    """Decompose each DequantizeLinear that would make ONNX Runtime quantize a float layer."""
    if not any(node.op_type == "DequantizeLinear" or get_subgraphs(node) for node in graph.nodes):
        return graph
    return _DequantizeDecomposer.apply(graph)


class _DequantizeDecomposer(GraphRewriter):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._unsafe_nodes = _find_unsafe_dequantize_nodes(self.nodes)

    def rewrite_node(self, node: Node) -> Replacement:
        return expand_dequantize(self.emitter, node) if node in self._unsafe_nodes else None


def expand_dequantize(g: Emitter, node: Any) -> Value:
    """Emit a DequantizeLinear as Cast, Sub and Mul. With an axis, its input is a constant."""
    x, scale = node.inputs[:2]
    zero_point = [*node.inputs, None][2]
    if "axis" in node.attributes:
        shape = [-1] + [1] * (x.array.ndim - node.attributes["axis"] - 1)
        scale, zero_point = g.reshape(scale, shape), zero_point and g.reshape(zero_point, shape)
    y = g.op("Cast", x, result="float32", to=ElementType("float32"))
    if zero_point and zero_point.array is not None and zero_point.array.any():
        y = g.op("Sub", y, g.cast(zero_point, "float32"))
    return g.op("Mul", y, scale)


def _find_unsafe_dequantize_nodes(nodes: Sequence[Node]) -> set[Node]:
    sources: dict[Value | None, Node] = {}  # the DequantizeLinear upstream of each value
    unsafe: set[Node] = set()

    def is_constant(x: Any) -> bool:
        return (sources[x].inputs[0] if x in sources else x).array is not None  # type: ignore[union-attr]

    for node in nodes:
        if node.op_type == "DequantizeLinear":
            sources[node.outputs[0]] = node
        elif node.op_type in _TRANSPARENT_TYPES and node.inputs[0] in sources:
            source = sources[node.inputs[0]]
            sources.update(dict.fromkeys(node.outputs, source))
            if node.op_type in QUANTIZATION_INVARIANT and _has_propagation_bug(source):
                unsafe.add(source)
        elif node.op_type == "Mul" and all(map(is_constant, node.inputs)):
            # ONNX Runtime folds no DequantizeLinear, so it would scale a weight in every run.
            unsafe.update(sources[x] for x in node.inputs if x in sources)
        elif node.op_type in LINEAR_LAYERS:
            operands = [x for x in node.inputs if x]
            is_direct = all(x in sources and sources[x].outputs[0] is x for x in operands)
            is_safe = is_direct and (
                node.op_type in CONVOLUTIONS or _is_overflow_free_weight(sources[operands[1]])
            )
            if not is_safe:
                unsafe.update(sources[x] for x in operands if x in sources)
    return unsafe


def _is_overflow_free_weight(dequantize: Node) -> bool:
    """Whether ONNX Runtime's integer matrix product cannot overflow with these weights.

    That holds for uint8, and `canonicalize_qdq_layers` has checked per-channel int8 weights.
    """
    x, is_per_channel = dequantize.inputs[0], "axis" in dequantize.attributes
    return x is not None and x.array is not None and (x.dtype == "uint8" or is_per_channel)


def _has_propagation_bug(dequantize: Node) -> bool:
    """From opset 21, ONNX Runtime propagates an int8 node with a wrong type, and fails to load."""
    x = dequantize.inputs[0]
    return x is not None and x.dtype == "int8" and x.emitter.opset >= 21
