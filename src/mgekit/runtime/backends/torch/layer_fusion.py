"""Fusions of the lowered IR into single calls of `kernels`."""

import math
from dataclasses import replace

from mgekit.onnx_ir.nodes import Graph, Node, Value
from mgekit.onnx_ir.rewrite import GraphRewriter, Replacement


def fuse_convolutions(graph: Graph) -> Graph:
    """Conv, an optional Add, and Relu or Clip become a Conv with a fourth input and a `bound`."""
    return _ConvolutionFusion.apply(graph)


def fuse_attention(graph: Graph) -> Graph:
    """MatMul, an optional scale and mask, Softmax and MatMul become an Attention node."""
    return _AttentionFusion.apply(graph)


def fuse_scale_and_shift(graph: Graph) -> Graph:
    """Mul and Add with constants, as from a BatchNorm that did not fold, become a MulAdd node."""
    return _ScaleAndShiftFusion.apply(graph)


class _Fusion(GraphRewriter):
    def find_fusable(self, value: Value | None, *op_types: str) -> Node | None:
        """The producer of `value`, if it has one of `op_types` and can be fused into its use."""
        node = self.get_producer(value)
        if value is None or node is None or node.op_type not in op_types or node.is_exact:
            return None
        return node if "float" in value.dtype and self.get_sole_consumer(value) else None


class _ConvolutionFusion(_Fusion):
    def rewrite_node(self, node: Node) -> Replacement:
        if not (bound := _get_relu_bound(node)):
            return None
        candidates: list[tuple[Value | None, Value | None]] = [(node.inputs[0], None)]
        if add := self.find_fusable(node.inputs[0], "Add"):
            a, b = add.inputs
            candidates = [(a, b), (b, a)] if a and b and a.dims and a.dims == b.dims else []
        for y, residual in candidates:
            if conv := self.find_fusable(y, "Conv"):
                x, weight, bias = [*conv.inputs, None][:3]
                bias, residual = self._merge_shortcut_bias(bias, residual)
                attributes = conv.attributes | {"bound": bound}
                return Node(
                    "Conv", [x, weight, bias, residual], node.outputs, attributes, conv.name
                )
        return None

    def _merge_shortcut_bias(
        self, bias: Value | None, residual: Value | None
    ) -> tuple[Value | None, Value | None]:
        """Move the bias of a Conv that produces `residual` into `bias`, which saves a kernel."""
        shortcut = self.find_fusable(residual, "Conv")
        other = [*shortcut.inputs, None][2] if shortcut else None
        if not (shortcut and bias and other) or bias.array is None or other.array is None:
            return bias, residual
        unbiased = replace(shortcut.outputs[0])
        self.emitter.nodes.append(replace(shortcut, inputs=shortcut.inputs[:2], outputs=[unbiased]))
        return self.emitter.const(bias.array + other.array), unbiased


def _get_relu_bound(node: Node) -> float | None:
    """The upper bound of a node that clamps to an interval from 0."""
    if node.op_type == "Relu":
        return math.inf
    if node.op_type != "Clip" or len(node.inputs) != 3:
        return None
    low, high = map(_get_scalar, node.inputs[1:])
    return high if low == 0 and high and high > 0 else None


def _get_scalar(value: Value | None) -> float | None:
    is_scalar = value is not None and value.array is not None and value.array.size == 1
    return float(value.array.item()) if is_scalar else None  # type: ignore[union-attr]


class _ScaleAndShiftFusion(_Fusion):
    def rewrite_node(self, node: Node) -> Replacement:
        if node.op_type != "Add" or node.is_exact or not (terms := _split_constant(node)):
            return None
        product = self.find_fusable(terms[0], "Mul")
        if not product or not (factors := _split_constant(product)):
            return None
        return Node("MulAdd", [*factors, terms[1]], node.outputs, {}, node.name)


def _split_constant(node: Node) -> tuple[Value | None, Value] | None:
    """The other operand and the constant one of a binary node, unless that is a scalar."""
    for x, constant in (node.inputs, node.inputs[::-1]):
        if constant and constant.array is not None and constant.array.size > 1:
            return x, constant
    return None


class _AttentionFusion(_Fusion):
    def rewrite_node(self, node: Node) -> Replacement:
        is_product = node.op_type == "MatMul" and not node.is_exact
        softmax = self.find_fusable(node.inputs[0], "Softmax") if is_product else None
        dims = softmax.outputs[0].dims if softmax else None
        if not softmax or not dims or len(dims) not in (3, 4) or 0 in dims:
            return None
        if softmax.attributes.get("axis", -1) not in (-1, len(dims) - 1):
            return None
        candidates: list[tuple[Value | None, Value | None]] = [(softmax.inputs[0], None)]
        if add := self.find_fusable(softmax.inputs[0], "Add"):
            a, b = add.inputs
            candidates = [(a, b), (b, a)]
        for scores, mask in candidates:
            scores, scale = self._match_scale(scores)
            product = self.find_fusable(scores, "MatMul")
            if not product or product.outputs[0].dims != dims:
                continue
            operands = [*product.inputs, node.inputs[1]]
            if all(x and x.dims and x.dims[:-2] == dims[:-2] for x in operands):
                attributes = {"scale": scale}
                return Node("Attention", [*operands, mask], node.outputs, attributes, node.name)
        return None

    def _match_scale(self, scores: Value | None) -> tuple[Value | None, float]:
        """Return the operand and the factor if `scores` is scaled by a positive constant."""
        if node := self.find_fusable(scores, "Mul", "Div"):
            a, b = node.inputs
            if node.op_type == "Mul" and _get_scalar(a):
                a, b = b, a
            if (factor := _get_scalar(b)) and 0 < factor < math.inf:
                return a, factor if node.op_type == "Mul" else 1 / factor
        return scores, 1.0
