"""An IR pass that lets activations and their gradients overwrite an operand that is dead.

A training step keeps most of its tensors alive, so each new one costs page faults on the CPU.
"""

from mgekit.onnx_ir.nodes import Graph, Node, Value
from mgekit.onnx_ir.rewrite import GraphRewriter, Replacement

#: The beginnings of the calls whose results share no memory with another tensor.
_ALLOCATING_CALLS = ("training.normalize_batch(", "training.compute_input_gradient(")
#: The beginnings of the calls of (x, dy) that can write their result into `dy`.
_GRADIENT_CALLS = ("torch.ops.aten.threshold_backward(", "torch.ops.aten.hardtanh_backward(")


def reuse_dead_operands(graph: Graph) -> Graph:
    return _InPlaceRewriter.apply(graph)


class _InPlaceRewriter(GraphRewriter):
    def rewrite_node(self, node: Node) -> Replacement:
        text = node.attributes.get("text", "")
        if node.op_type == "Relu" and self._can_overwrite(node.inputs[0]):
            text = "{0}.relu_()"
        elif text == "F.relu6({0})" and self._can_overwrite(node.inputs[0]):
            text = "{0}.clamp_(0, 6)"
        elif text.startswith(_GRADIENT_CALLS) and self._can_overwrite(node.inputs[1]):
            text = text.replace("(", ".grad_input(", 1).removesuffix(")") + ", grad_input={1})"
        else:
            return None
        return Node("Call", node.inputs, node.outputs, {"text": text}, node.name)

    def _can_overwrite(self, value: Value | None) -> bool:
        producer = self.get_producer(value)
        if value is None or producer is None or not self.get_sole_consumer(value):
            return False
        if producer.op_type == "Add":  # after a convolution, `fuse_convolutions` does better
            sources = map(self.get_producer, producer.inputs)
            return "float" in value.dtype and not any(x and x.op_type == "Conv" for x in sources)
        return producer.attributes.get("text", "").startswith(_ALLOCATING_CALLS)
