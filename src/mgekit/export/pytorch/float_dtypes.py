"""Casts that let the generated module run in any floating-point dtype.

`module.half()` converts the parameters and buffers, and the caller converts the inputs. A tensor
that the code itself creates, such as an index grid or an integer input cast to float, stays
float32. It is cast where it meets a converted tensor.
"""

from collections.abc import Mapping, Sequence

from mgekit.export.pytorch.translator import NodeTranslator, Statement, Translator, Weight
from mgekit.onnx_ir.nodes import Graph, Node, Value
from mgekit.onnx_ir.rewrite import get_subgraphs

#: These take a Python scalar as an operand, which has no dtype.
_SCALAR_OPERAND_TYPES = {"Add", "Sub", "Mul", "Div", "Pow", "Mod", "Min", "Max", "Where", "Clip"}
#: The float inputs after the first are settings of these, and not tensors.
_SINGLE_OPERAND_TYPES = {
    "Clip",
    "DequantizeLinear",
    "NonMaxSuppression",
    "Pad",
    "QuantizeLinear",
    "Range",
    "Resize",
}


class ModuleTranslator(Translator):
    def __init__(
        self, table: Mapping[str, NodeTranslator], weights: Mapping[Value, Weight]
    ) -> None:
        super().__init__(table, weights)
        #: The float32 values whose dtype does not follow that of the module.
        self._fixed: set[Value] = set()
        self._main_graph: Graph | None = None

    def translate_block(self, graph: Graph) -> tuple[list[Statement], list[str]]:
        self._main_graph = self._main_graph or graph
        return super().translate_block(graph)

    def prepare_inputs(self, node: Node) -> Sequence[Value | None]:
        if get_subgraphs(node):
            return node.inputs
        data = node.inputs[:1] if node.op_type in _SINGLE_OPERAND_TYPES else node.inputs
        operands = [x for x in data if x and self._is_float32_tensor(x, node)]
        fixed = [x for x in operands if x in self._fixed or x in self.scalars]
        constants = [x for x in operands if x.array is not None]
        converted = [x for x in operands if x not in fixed and x not in constants]
        if converted:
            reference = self.format_tensor(converted[0])
            casts = {x: self.wrap_value(x, f"{{}}.to({reference}.dtype)") for x in fixed}
        elif fixed or not constants or node.op_type == "Range":
            self._fixed.update(node.outputs)
            casts = {x: self._keep_float32(x) for x in constants if fixed}
        else:
            casts = {}
        return [x and casts.get(x, x) for x in node.inputs]

    def prepare_outputs(self, graph: Graph) -> Sequence[Value]:
        references = [x for x in (*graph.inputs, *self.weights) if x.dtype == "float32"]
        if graph is not self._main_graph or not references:
            return graph.outputs
        template = f"{{}}.to({self.format_tensor(references[0])}.dtype)"
        return [
            self.wrap_value(y, template) if y.dtype == "float32" and y in self._fixed else y
            for y in graph.outputs
        ]

    def _is_float32_tensor(self, x: Value, node: Node) -> bool:
        if x.dtype != "float32":
            return False
        others = [other for other in node.inputs if other and other is not x]
        return not (node.op_type in _SCALAR_OPERAND_TYPES and self.format_scalar(x, *others))

    def _keep_float32(self, constant: Value) -> Value:
        """A short constant may scale a shape, so it is written as literals and never rounded."""
        scalars = self.get_scalars(constant)
        if scalars is None:
            return self.wrap_value(constant, "{}.float()")
        literal = Value(constant.emitter, constant.dtype, constant.array)
        self.scalars[literal] = scalars
        return literal
