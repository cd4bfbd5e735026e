"""Converts float32 convolutions, and the layers between them, to the NCHWc layout.

ONNX Runtime has such a pass, but it keeps two or more copies of each filter, and it leaves the
layout for a transposed convolution, for Winograd's algorithm and for a channel count that is not
a multiple of 4.

Each NCHWc result is also converted back to NCHW, which is dead code unless an NCHW node reads it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from mgekit.dtypes import Array
from mgekit.graph.shapes import is_static, to_static_shape
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Graph, Node, Value
from mgekit.onnx_ir.rewrite import GraphRewriter, Replacement, walk_nodes
from mgekit.onnx_ir.traits import CONVOLUTIONS
from mgekit.runtime.backends.onnxruntime.nchwc_kernels import (
    DOMAIN,
    FilterPacker,
    emit_nchwc_node,
    emit_reorder_input,
    get_channel_count,
    pack_filters,
    pad_to_multiples,
)
from mgekit.runtime.backends.onnxruntime.winograd import Winograd, find_eligible_convolutions

#: The activations that fuse into a convolution, with their attributes.
_ACTIVATIONS = {
    **dict.fromkeys(["Relu", "Sigmoid", "Tanh", "Clip"], ()),
    "LeakyRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
}
#: These keep the padding channels of a block finite, which the next convolution requires.
_UNARY, _BINARY = (*_ACTIVATIONS, "HardSwish", "Gelu"), ("Add", "Sub", "Mul", "Max", "Min")
_POOLS = ("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool")


def convert_to_nchwc(
    graph: Graph, get_block_size: Callable[[], int | None], threads: int, allows_winograd: bool
) -> Graph:
    """A CPU whose block size is None has no NCHWc kernels, and gets only Winograd's algorithm.

    If that algorithm is used, the result has one more output: the sum of `Winograd.checksums`.
    """
    if not any(node.op_type in CONVOLUTIONS for node in walk_nodes(graph)):
        return graph
    block, eligible = get_block_size(), allows_winograd and find_eligible_convolutions(graph)
    winograd = Winograd(FilterPacker(), block, eligible or ())
    if block:
        graph = _NchwcConversion.apply(graph, block, winograd)
    else:
        graph = _NhwcWinogradConversion.apply(graph, winograd)
    winograd.filters.run_packing(threads)
    if not winograd.checksums:
        return graph
    g = Emitter(graph.opset)
    checksum = g.op("Sum", *winograd.checksums)
    return Graph(graph.inputs, [*graph.outputs, checksum], [*graph.nodes, *g.nodes])


class _NhwcWinogradConversion(GraphRewriter):
    def __init__(self, graph: Graph, winograd: Winograd) -> None:
        super().__init__(graph)
        self._winograd = winograd

    def rewrite_node(self, node: Node) -> Replacement:
        layer = node.op_type == "Conv" and _match_convolution(node)
        if not layer or not (side := self._winograd.choose_tile_side(node, layer[1])):
            return None
        g = self.emitter
        x = g.op("Transpose", layer[0], perm=[0, 2, 3, 1])
        y = self._winograd.convolve(g, node, side, x, *layer[1:])
        return g.op("Transpose", y, perm=[0, 3, 1, 2])


class _NchwcConversion(GraphRewriter):
    """Each rule maps a node and its NCHW inputs to the NCHWc result, or to None."""

    def __init__(self, graph: Graph, block: int, winograd: Winograd) -> None:
        super().__init__(graph)
        self._block, self._winograd = block, winograd
        #: By NCHW value: the NCHWc value that it is converted from, or converted to.
        self._blocked: dict[Value, Value] = {}
        self._reordered: dict[Value, Value] = {}
        #: By NCHW value with one use: the convolution that produces it, or its Concat's inputs.
        self._convolutions: dict[Value, Node] = {}
        self._parts: dict[Value, tuple[Value, ...]] = {}
        self._rules: dict[str, Callable[..., Value | None]] = {
            "Conv": self._convert_conv,
            "ConvTranspose": self._convert_conv_transpose,
            "Concat": self._convert_concat,
            "Resize": self._convert_resize,
            **dict.fromkeys(_POOLS, self._convert_pool),
            **dict.fromkeys(_UNARY, self._convert_unary),
            **dict.fromkeys(_BINARY, self._convert_binary),
        }

    def rewrite_node(self, node: Node) -> Replacement:
        rule = None if node.is_exact else self._rules.get(node.op_type)
        if not rule or not (result := rule(node, *node.inputs)):
            return None
        (y,), last = node.outputs, self.emitter.nodes[-1]
        self._blocked[y] = result
        can_fuse = last.op_type == f"{DOMAIN}:Conv" and "activation" not in last.attributes
        if can_fuse and self.get_sole_consumer(y):
            self._convolutions[y] = last
        return Node(
            f"{DOMAIN}:ReorderOutput", [result], [y], {"channels": get_channel_count(y)}, node.name
        )

    def _reorder_input(self, x: Value) -> Value:
        if x not in self._blocked and x not in self._reordered:
            self._reordered[x] = emit_reorder_input(self.emitter, x)
        return self._blocked.get(x) or self._reordered[x]

    def _emit_convolution(
        self, x: Value, w: Array, bias: Array | None, term: Value | None = None, **attributes: Any
    ) -> Value:
        """`x` is NCHW. The result is NCHWc, like the `term` that is added to it."""
        block, groups = self._block, attributes.get("group", 1)
        lanes = block if w.shape[1] >= block else 1
        if groups > 1 and lanes == 1:  # depthwise
            attributes["group"] += -groups % block
        if groups > 1 or lanes > 1:  # otherwise the kernel reads NCHW
            x = self._reorder_input(x)
        shape = (len(w) + -len(w) % block, w.shape[1] + -w.shape[1] % lanes, *w.shape[2:])
        filters = self._winograd.filters.schedule_packing(shape, pack_filters, w, block, lanes)
        bias = None if bias is None else pad_to_multiples(bias, block)
        return emit_nchwc_node(self.emitter, "Conv", x, filters, bias, term, **attributes)

    def _convert_conv(self, node: Node, *_: Value | None) -> Value | None:
        if not (layer := _match_convolution(node)):
            return None
        (x, w, bias), groups = layer, node.attributes.get("group", 1)
        if groups > 1:
            is_aligned = len(w) // groups % self._block == w.shape[1] % self._block == 0
            is_supported = is_aligned or w.shape[:2] == (groups, 1)
            return self._emit_convolution(x, w, bias, **node.attributes) if is_supported else None
        if side := self._winograd.choose_tile_side(node, w):
            return self._winograd.convolve(
                self.emitter, node, side, self._reorder_input(x), w, bias
            )
        # Summing one convolution for each input of a Concat avoids the Concat.
        y, parts = None, self._parts.get(x, [x])
        for part in parts:
            part_filters, w = w[:, : get_channel_count(part)], w[:, get_channel_count(part) :]
            y = self._emit_convolution(
                part, part_filters, None if w.size else bias, y, **node.attributes
            )
        return y

    def _convert_conv_transpose(self, node: Node, *_: Value | None) -> Value | None:
        """If the windows do not overlap, each offset in a window is a 1x1 convolution."""
        if not (layer := _match_convolution(node)) or set(node.attributes) != {
            "kernel_shape",
            "strides",
        }:
            return None
        g, block, (x, w, bias) = self.emitter, self._block, layer
        if not (x.dims and is_static(x.dims)) or w.shape[2:] != tuple(node.attributes["strides"]):
            return None
        (batch, channels, height, width), (stride_h, stride_w) = (
            to_static_shape(x.dims),
            w.shape[2:],
        )
        w = (
            pad_to_multiples(w, 1, block)
            .reshape(channels, -1, block, stride_h * stride_w)
            .transpose(1, 3, 2, 0)
        )
        if bias is not None:
            bias = (
                pad_to_multiples(bias, block)
                .reshape(-1, 1, block)
                .repeat(stride_h * stride_w, 1)
                .ravel()
            )
        y = self._emit_convolution(x, w.reshape(-1, channels, 1, 1), bias)
        indices = np.arange(stride_h * stride_w * height * width, dtype=np.int32)
        indices = indices.reshape(stride_h, stride_w, height, width).transpose(2, 0, 3, 1).ravel()
        y = g.op("Gather", g.op("Reshape", y, [-1, indices.size, block]), indices, axis=1)
        return g.op("Reshape", y, [batch, -1, height * stride_h, width * stride_w])

    def _convert_unary(self, node: Node, x: Value, *bounds: Value | None) -> Value | None:
        if x not in self._blocked:
            return None
        node.outputs[0].dims, convolution = x.dims, self._convolutions.get(x)
        parameters = [bound.array.item() for bound in bounds if bound and bound.array is not None]
        if (
            convolution
            and node.op_type in _ACTIVATIONS
            and len(parameters) == 2 * (node.op_type == "Clip")
        ):
            parameters += [float(node.attributes[name]) for name in _ACTIVATIONS[node.op_type]]
            activation: Any = {"activation": node.op_type, "activation_params": parameters or None}
            return self.emitter.op(
                convolution.op_type, *convolution.inputs, **convolution.attributes, **activation
            )
        return self.emitter.op(node.op_type, self._blocked[x], *bounds, **node.attributes)

    def _convert_binary(self, node: Node, x: Value, y: Value, *more: Value) -> Value | None:
        if more or not (x in self._blocked and y in self._blocked and x.dims == y.dims):
            return self._convert_per_channel(node, x, y) or self._convert_per_channel(node, y, x)
        node.outputs[0].dims = x.dims
        for first, second in ((x, y), (y, x)):
            convolution = self._convolutions.get(first)
            if node.op_type == "Add" and convolution and not convolution.inputs[3]:
                inputs = *convolution.inputs[:3], self._blocked[second]
                return self.emitter.op(convolution.op_type, *inputs, **convolution.attributes)
        return self.emitter.op(node.op_type, self._blocked[x], self._blocked[y])

    def _convert_per_channel(self, node: Node, x: Value, other: Value) -> Value | None:
        """A per-channel scale or shift is a depthwise convolution."""
        if x not in self._blocked or node.op_type not in ("Add", "Mul"):
            return None
        g, channels = self.emitter, get_channel_count(x)
        groups = channels + -channels % self._block
        if other in self._blocked and other.dims == (1, channels, 1, 1):
            vector = self._blocked[other]
        elif other.array is not None and other.array.shape in ((), (1,), (1, channels, 1, 1)):
            vector = g.const(pad_to_multiples(np.resize(other.array, channels), self._block))
        else:
            return None
        node.outputs[0].dims = x.dims
        if node.op_type == "Mul":
            w, bias = g.reshape(vector, [groups, 1, 1, 1]), None
        else:
            w, bias = g.const(np.ones((groups, 1, 1, 1), np.float32)), g.reshape(vector, [groups])
        return emit_nchwc_node(g, "Conv", self._blocked[x], w, bias, None, group=groups)

    def _convert_pool(self, node: Node, x: Value) -> Value | None:
        is_supported = x in self._blocked or (
            _is_image(x) and get_channel_count(x) % self._block == 0
        )
        if not is_supported or not _is_image(node.outputs[0]):
            return None
        return emit_nchwc_node(
            self.emitter, node.op_type, self._reorder_input(x), **node.attributes
        )

    def _convert_concat(self, node: Node, *parts: Value) -> Value | None:
        if node.attributes["axis"] != 1 or not _is_image(y := node.outputs[0]):
            return None
        if not all(x in self._blocked and get_channel_count(x) % self._block == 0 for x in parts):
            return None
        if self.get_sole_consumer(y):
            self._parts[y] = parts
        return self.emitter.op("Concat", *map(self._blocked.get, parts), axis=1)

    def _convert_resize(
        self, node: Node, x: Value, _: None, scales: Value | None, *sizes: Any
    ) -> Any:
        """The lowerings emit only integer scales."""
        attributes = {"coordinate_transformation_mode": "half_pixel"} | node.attributes
        is_supported = (
            attributes.pop("nearest_mode", None) == "floor" or attributes["mode"] == "linear"
        )
        if x not in self._blocked or not is_supported or not _is_image(node.outputs[0]):
            return None
        if scales is None or scales.array is None:
            return None
        return emit_nchwc_node(
            self.emitter,
            "Upsample",
            self._blocked[x],
            scales=[*map(int, scales.array)],
            **attributes,
        )


def _is_image(x: Value) -> bool:
    dims = x.dims or ()
    return x.dtype == "float32" and len(dims) == 4 and is_static(dims[1:2]) and 0 not in dims


def _match_convolution(node: Node) -> tuple[Value, Array, Array | None] | None:
    """The input, filters and bias of a float32 2-D convolution with constant weights."""
    x, w, bias = [*node.inputs, None][:3]
    if not (x and w and _is_image(x) and _is_image(node.outputs[0])) or w.array is None:
        return None
    return None if bias and bias.array is None else (x, w.array, bias.array if bias else None)
