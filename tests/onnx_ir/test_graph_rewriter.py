import numpy as np

from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Graph
from mgekit.onnx_ir.rewrite import GraphRewriter, walk_nodes


class ExpandNegation(GraphRewriter):
    def rewrite_node(self, node):
        return 0 - node.inputs[0] if node.op_type == "Neg" else None


def build_conditional_graph():
    g = Emitter(20)
    x = g.placeholder("float32", (2,))
    negated = -x
    g.op("Exp", negated)  # dead
    branches = {"then_branch": g.subgraph([], lambda: [-negated])}
    branches["else_branch"] = g.subgraph([], lambda: [g.op("Abs", x)])
    outputs = g.ops("If", np.array(True), results=["float32"], **branches)
    return Graph([x], [*outputs, negated], g.nodes)


def get_op_types(graph):
    return [node.op_type for node in walk_nodes(graph)]


def test_pass_rewrites_subgraphs_and_leaves_its_argument_unchanged():
    graph = build_conditional_graph()
    result = ExpandNegation.apply(graph)
    assert get_op_types(result) == ["Sub", "If", "Sub", "Abs"]
    assert len(result.nodes) == 2
    assert get_op_types(graph) == ["Neg", "If", "Neg", "Abs"]


def test_consumers_include_subgraphs_and_outputs_but_no_dead_node():
    graph = build_conditional_graph()
    rewriter, negated = GraphRewriter(graph), graph.outputs[1]
    assert [node and node.op_type for node in rewriter.get_consumers(negated)] == ["Neg", None]
    assert rewriter.get_sole_consumer(negated) is None
    assert rewriter.get_producer(negated, "Neg") is graph.nodes[0]
    assert rewriter.get_producer(negated, "Abs") is None
