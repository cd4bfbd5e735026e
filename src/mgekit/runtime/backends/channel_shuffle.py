"""Fusion of a channel shuffle, and of the Split that usually follows it, into Gather nodes."""

import numpy as np

from mgekit.dtypes import Array
from mgekit.graph.shapes import is_static, to_static_shape
from mgekit.onnx_ir.nodes import Graph, Node, Value
from mgekit.onnx_ir.rewrite import GraphRewriter, Replacement


def fuse_channel_shuffle(graph: Graph) -> Graph:
    has_transpose = any(node.op_type == "Transpose" for node in graph.nodes)
    return _ChannelShuffleFusion.apply(graph) if has_transpose else graph


class _ChannelShuffleFusion(GraphRewriter):
    def rewrite_node(self, node: Node) -> Replacement:
        if node.op_type == "Reshape" and (shuffle := self._match_shuffle(node)):
            return self.emitter.op("Gather", *shuffle, axis=1)
        if node.op_type == "Split" and node.attributes["axis"] == 1:
            reshape, lengths = self.get_producer(node.inputs[0], "Reshape"), node.inputs[1]
            shuffle = self._match_shuffle(reshape) if reshape else None
            if shuffle and lengths and lengths.array is not None:
                x, permutation = shuffle
                parts = np.split(permutation, np.cumsum(lengths.array)[:-1])
                return [self.emitter.op("Gather", x, part, axis=1) for part in parts]
        return None

    def _match_shuffle(self, merge: Node) -> tuple[Value, Array] | None:
        """Match Reshape, Transpose, `merge`. Return the input and the channel permutation."""
        transpose = self.get_producer(merge.inputs[0], "Transpose")
        if not transpose or transpose.attributes["perm"] != [0, 2, 1, 3, 4]:
            return None
        split = self.get_producer(transpose.inputs[0], "Reshape")
        x, grouped = (split.inputs[0], split.outputs[0].dims) if split else (None, None)
        if not (x and x.dtype == "float32" and grouped and is_static(grouped[1:3])):
            return None
        group_count, group_size = to_static_shape(grouped[1:3])
        channel_count = group_count * group_size
        if not x.dims == merge.outputs[0].dims == (grouped[0], channel_count, *grouped[3:]):
            return None
        return x, np.arange(channel_count).reshape(group_count, group_size).T.ravel()
