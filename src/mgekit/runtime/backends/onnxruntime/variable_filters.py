"""Runs the convolutions whose filters are not constants, as in training, on the NCHWc kernels.

ONNX Runtime would use im2col, which is several times slower for a depthwise convolution.
"""

import math
from collections.abc import Callable

from mgekit.graph.shapes import is_static
from mgekit.onnx_ir.nodes import Graph, Node, Value
from mgekit.onnx_ir.rewrite import GraphRewriter, Replacement, walk_nodes
from mgekit.runtime.backends.onnxruntime.nchwc_kernels import (
    emit_nchwc_node,
    emit_reorder_input,
    get_channel_count,
)


def convert_variable_filters(graph: Graph, get_block_size: Callable[[], int | None]) -> Graph:
    block = any(map(_is_convertible, walk_nodes(graph))) and get_block_size()
    return _VariableFilterConversion.apply(graph, block) if block else graph


def _is_convertible(node: Node) -> bool:
    """Whether `node` is a float32 2-D convolution of static shapes, without a bias."""
    if node.op_type != "Conv" or any(node.inputs[2:]) or "kernel_shape" not in node.attributes:
        return False
    return _is_static_image(node.inputs[0]) and _is_static_image(node.outputs[0])


def _is_static_image(x: Value | None) -> bool:
    dims = x.dims if x and x.dims and x.dtype == "float32" else ()
    return len(dims) == 4 and is_static(dims) and 0 not in dims


class _VariableFilterConversion(GraphRewriter):
    def __init__(self, graph: Graph, block: int) -> None:
        super().__init__(graph)
        self._block = block
        #: ONNX Runtime folds these, or fuses them into an integer kernel.
        self._constants: set[Value] = set()
        for node in self.nodes:
            if all(map(self._is_constant, filter(None, node.inputs))):
                self._constants.update(node.outputs)

    def _is_constant(self, x: Value) -> bool:
        return x.array is not None or x in self._constants

    def rewrite_node(self, node: Node) -> Replacement:
        x, w = [*node.inputs, None, None][:2]
        if not (x and w and _is_convertible(node)) or self._is_constant(w):
            return None
        g, block, attributes = self.emitter, self._block, dict(node.attributes)
        group_count, window = attributes.get("group", 1), attributes["kernel_shape"]
        input_count = get_channel_count(x) // group_count
        output_count = get_channel_count(node.outputs[0])
        padded_count = output_count + -output_count % block
        if group_count == output_count > 1 and input_count == 1:  # depthwise
            attributes["group"] = padded_count
            x = emit_reorder_input(g, x)
        elif group_count > 1 or max(window) == 1:  # a 1x1 filter is already one matrix product
            return None
        elif input_count >= block:  # otherwise the kernel reads NCHW
            if input_count % block:
                return None
            x = emit_reorder_input(g, x)
        # Blocking the output channels of a filter is the same as blocking those of an image.
        w = g.reshape(w, [1, output_count, input_count, -1])
        w.dims = 1, output_count, input_count, math.prod(window)
        w = emit_reorder_input(g, w)
        if input_count >= block:
            w = g.reshape(w, [-1, block, math.prod(window), block])
            w = g.op("Transpose", w, perm=[0, 2, 1, 3])
        w = g.reshape(w, [padded_count, input_count, *window])
        y = emit_nchwc_node(g, "Conv", x, w, **attributes)
        return emit_nchwc_node(g, "ReorderOutput", y, channels=output_count)
