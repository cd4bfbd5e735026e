"""Extraction of a subgraph before the import, so that no node outside it must be supported."""

from collections.abc import Sequence
from typing import NamedTuple

import onnx

from mgekit.errors import UnsupportedError
from mgekit.frontends.onnx.graph_importer import sort_live_nodes


class OnnxSubgraph(NamedTuple):
    """The tensor names of a subgraph's inputs and outputs. Empty ones keep the model's."""

    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()

    def is_part_of(self, proto: onnx.ModelProto) -> bool:
        """Whether it names any tensor, and `proto` has each of them."""
        names = {name for node in proto.graph.node for name in node.output}
        names.update(info.name for info in proto.graph.input)
        return bool(self.inputs or self.outputs) and names >= {*self.inputs, *self.outputs}

    def extract_from(self, source: onnx.ModelProto) -> onnx.ModelProto:
        """Return a copy of `source` that has only the nodes of the subgraph."""
        proto = onnx.ModelProto.FromString(source.SerializeToString())
        if self.inputs:
            proto = onnx.shape_inference.infer_shapes(proto)
        graph = proto.graph
        infos = {info.name: info for info in (*graph.value_info, *graph.output, *graph.input)}
        for name in self.inputs:
            if name not in infos or not infos[name].type.tensor_type.HasField("shape"):
                raise UnsupportedError(
                    f"the tensor {name!r} cannot be an input, since the model declares no dtype "
                    "and shape for it"
                )
        output_names = self.outputs or [info.name for info in graph.output]
        for node in graph.node:  # disconnect the producers of the new inputs
            node.output[:] = ["" if name in self.inputs else name for name in node.output]
        nodes, used_names = sort_live_nodes(graph.node, output_names)
        input_names = dict.fromkeys([*self.inputs, *(info.name for info in graph.input)])
        subgraph = onnx.helper.make_graph(
            nodes,
            graph.name,
            [infos[name] for name in input_names if name in used_names],
            [infos.get(name) or onnx.ValueInfoProto(name=name) for name in output_names],
            [tensor for tensor in graph.initializer if tensor.name in used_names],
            sparse_initializer=graph.sparse_initializer,
        )
        graph.CopyFrom(subgraph)
        return proto
