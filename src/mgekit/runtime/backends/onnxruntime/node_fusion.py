"""The IR pass for two of ONNX Runtime's own fusions, which are slow there on a large graph.

ONNX Runtime searches every node name for each node that it creates, which is quadratic, and
resolves the whole graph again after each optimizer that has changed it.
"""

import math
from dataclasses import replace
from typing import Any

from mgekit.graph.shapes import is_static
from mgekit.onnx_ir.nodes import Graph, Node, Value
from mgekit.onnx_ir.rewrite import GraphRewriter, Replacement


def fuse_reshapes_and_transposes(graph: Graph) -> Graph:
    """Merge consecutive Reshapes, and fuse a batched MatMul with the Transpose of an operand."""
    return _NodeFuser.apply(graph)


class _NodeFuser(GraphRewriter):
    def rewrite_node(self, node: Node) -> Replacement:
        if node.op_type == "Reshape":
            return self._merge_reshapes(node)
        if node.op_type == "MatMul" and node.outputs[0].dtype == "float32":
            return self._fuse_transposes(node)
        return None

    def _merge_reshapes(self, node: Any) -> Node | None:
        x, shape = node.inputs
        if shape.array is None or not shape.array.all() or not x.dims or not is_static(x.dims):
            return None  # a zero copies a dimension of the input
        # The merged shape has no -1, so that it still checks the element count at run time.
        inferred_dim = math.prod(x.dims) // abs(math.prod(shape.array.tolist()))
        dims = [inferred_dim if dim == -1 else dim for dim in shape.array.tolist()]
        while (producer := self.get_producer(x, "Reshape")) and _is_constant(producer.inputs[1]):
            x = producer.inputs[0]
        if x is node.inputs[0] or 0 in dims:
            return None
        return replace(node, inputs=[x, self.emitter.const(dims)])

    def _fuse_transposes(self, node: Node) -> Node | None:
        a, b = map(self._skip_matrix_transpose, node.inputs)
        flags = {"transA": a is not node.inputs[0], "transB": b is not node.inputs[1]}
        if not any(flags.values()):
            return None
        return replace(node, op_type="com.microsoft:FusedMatMul", inputs=[a, b], attributes=flags)

    def _skip_matrix_transpose(self, x: Value | None) -> Value | None:
        """The batch of matrices that `x` is the transpose of, or else `x`."""
        if (producer := self.get_producer(x, "Transpose")) is None:
            return x
        axes = list(producer.attributes.get("perm", ()))
        rank = len(axes)  # at rank 2, ONNX Runtime prefers a Gemm, which also absorbs a bias
        is_fusible = rank > 2 and axes == [*range(rank - 2), rank - 1, rank - 2]
        return producer.inputs[0] if is_fusible else x


def _is_constant(x: Value | None) -> bool:
    return x is not None and x.array is not None
