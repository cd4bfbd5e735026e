"""The IR pass that blocks the fusions of a runtime that break a graph or change exact rounding.

The barrier is `Max(x, x)`, which changes no value and which no fusion pattern matches.
"""

from dataclasses import replace
from itertools import permutations

import numpy as np

from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Graph, Node, Value
from mgekit.onnx_ir.rewrite import GraphRewriter, Replacement
from mgekit.onnx_ir.traits import LINEAR_LAYERS, RESHAPES

#: By consumer type, the producer types that ONNX Runtime fuses with it.
_FUSIBLE_PRODUCERS = {
    "Add": LINEAR_LAYERS,
    "Mul": LINEAR_LAYERS | {"Div"},  # (1 / x) * y becomes y / x
    "Div": LINEAR_LAYERS | {"Sqrt"},  # a square root and a division may be part of a LayerNorm
    **dict.fromkeys(["MatMul", "Gemm"], frozenset({"Mul", "Div"})),
    **dict.fromkeys(["ReduceMean", "Pow", "LayerNormalization"], frozenset({"Cast"})),
}
#: A runtime may remove or move these, and then fuse their producer with their consumer.
_TRANSPARENT_TYPES = RESHAPES | {"Transpose", "Expand"}


def add_barriers(graph: Graph) -> Graph:
    """Insert a barrier between each producer and consumer that must not be fused."""
    return _BarrierInserter.apply(graph)


class _BarrierInserter(GraphRewriter):
    def rewrite_node(self, node: Node) -> Replacement:
        if node.is_exact and (total := _rewrite_addition_of_zero(self.emitter, node)):
            return total
        if node.op_type not in _FUSIBLE_PRODUCERS:
            return None
        inputs, barriers = list(node.inputs), []
        for index, x in enumerate(node.inputs):
            producer = self._find_fusion_candidate(x)
            if x and producer and _is_harmful_fusion(producer, node):
                inputs[index] = output = Value(x.emitter, x.dtype)
                barriers.append(Node("Max", [x, x], [output], {}, node.name))
        return [*barriers, replace(node, inputs=inputs)] if barriers else None

    def _find_fusion_candidate(self, x: Value | None) -> Node | None:
        producer = self.get_producer(x)
        while producer and producer.op_type in _TRANSPARENT_TYPES:
            producer = self.get_producer(producer.inputs[0])
        return producer


def _rewrite_addition_of_zero(g: Emitter, node: Node) -> Value | None:
    """ONNX Runtime removes `x + 0`, although -0 + 0 is 0. It keeps the equivalent `0 - (-x)`."""
    if node.op_type not in ("Add", "Sub") or "float" not in node.outputs[0].dtype:
        return None
    for x, zero in permutations(node.inputs) if node.op_type == "Add" else [node.inputs]:
        if not (x and zero) or (array := zero.array) is None or array.size != 1 or array.any():
            continue
        if np.signbit(array.item()) == (node.op_type == "Sub"):
            return g.op("Sub", np.zeros_like(array), -x)
    return None


def _is_harmful_fusion(producer: Node, consumer: Node) -> bool:
    if producer.op_type not in _FUSIBLE_PRODUCERS[consumer.op_type]:
        return False
    if "float" not in producer.outputs[0].dtype:
        return False
    if producer.op_type == "Cast":  # a fused norm absorbs it, and then rejects the integer input
        return any(x and "float" not in x.dtype for x in producer.inputs)
    if (producer.op_type, consumer.op_type) == ("Div", "Mul"):
        numerator = producer.inputs[0].array if producer.inputs[0] else None
        if numerator is None or numerator.size != 1 or numerator.item() != 1:
            return False
        return consumer.is_exact or numerator.ndim > 1  # the fusion drops the numerator's axes
    return consumer.is_exact
