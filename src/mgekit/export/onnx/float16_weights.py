"""The IR pass that stores weights as float16 again, after constant folding has widened them."""

from dataclasses import replace

from mgekit.dtypes import FLOAT16
from mgekit.graph.model import Model
from mgekit.onnx_ir.nodes import ElementType, Graph, Node, Value
from mgekit.onnx_ir.rewrite import GraphRewriter, Replacement
from mgekit.transforms.lite.float16_conversion import compress_losslessly


def has_float16_weights(model: Model) -> bool:
    """Whether `model` stores a weight as float16, and casts it before computing."""
    casts = (op for op in model.operators if op.type == "TypeCvt")
    return any(op.inputs[0].dtype == FLOAT16 and op.inputs[0].is_known for op in casts)


def store_weights_in_float16(graph: Graph) -> Graph:
    """Replace each float32 constant that float16 holds exactly by a Cast of that form."""
    return _WeightCompressor.apply(graph)


class _WeightCompressor(GraphRewriter):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        #: The replacement of each constant, by the identity of its array.
        self._replacements: dict[int, Value | None] = {}

    def rewrite_node(self, node: Node) -> Replacement:
        if node.op_type.endswith("uantizeLinear"):  # runtimes require their constants directly
            return None
        inputs = [x and (self._compress_constant(x) or x) for x in node.inputs]
        is_changed = any(new is not old for new, old in zip(inputs, node.inputs))
        return replace(node, inputs=inputs) if is_changed else None

    def _compress_constant(self, x: Value) -> Value | None:
        if x.array is None:
            return None
        if id(x.array) not in self._replacements:
            g, array, cast = self.emitter, compress_losslessly(x.array), None
            if array is not None:
                stored = Value(g, "float16", array, name=x.name)
                cast = g.op("Cast", stored, result="float32", to=ElementType("float32"))
            self._replacements[id(x.array)] = cast
        return self._replacements[id(x.array)]
