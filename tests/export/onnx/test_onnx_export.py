from collections import Counter

import numpy as np
import onnx
import pytest

import mgekit
from mgekit import ops, params
from mgekit.export.onnx.barriers import add_barriers
from mgekit.export.onnx.float_layers import keep_float_layers
from mgekit.export.onnx.opset_downgrade import downgrade_opset
from mgekit.export.onnx.qdq import canonicalize_qdq_layers
from mgekit.export.onnx.serialize import serialize_graph
from mgekit.graph.nodes import apply
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Graph
from mgekit.onnx_ir.rewrite import walk_nodes

FILTER = np.ones((2, 2, 1, 1), np.int8)


def list_op_types(graph):
    return [node.op_type for node in walk_nodes(graph)]


def build_graph(build_output, dtype="float32", opset=20):
    g = Emitter(opset)
    x = g.placeholder(dtype, (1, 2, 4, 4))
    return Graph([x], [build_output(g, x)], g.nodes)


def apply_pass(ir_pass, graph):
    """Return the result of `ir_pass`, after checking that it leaves `graph` unchanged."""
    before = [(node, list(node.inputs)) for node in walk_nodes(graph)]
    result = ir_pass(graph)
    assert [(node, node.inputs) for node in walk_nodes(graph)] == before
    return result


def emit_dequantize(g, x):
    return g.op("DequantizeLinear", x, g.const(0.5, "float32"), np.array(0, "i1"), result="float32")


def emit_exact_conv_add(g, x):
    y = g.op("Identity", g.op("Conv", x, FILTER.astype(np.float32))) + 1
    g.nodes[-1].is_exact = True
    return y


def test_barrier_separates_a_layer_from_an_exact_consumer():
    graph = apply_pass(add_barriers, build_graph(emit_exact_conv_add))
    assert list_op_types(graph) == ["Conv", "Identity", "Max", "Add"]


def test_barrier_is_added_inside_a_subgraph():
    def emit_if(g, x):
        then_branch = g.subgraph([], lambda: [emit_exact_conv_add(g, x)])
        else_branch = g.subgraph([], lambda: [-x])
        branches = {"then_branch": then_branch, "else_branch": else_branch}
        return g.op("If", g.const(True), result="float32", **branches)

    assert "Max" in list_op_types(apply_pass(add_barriers, build_graph(emit_if)))


def test_dequantize_before_a_float_layer_is_decomposed():
    def emit_conv(g, x):
        return g.op("Conv", emit_dequantize(g, x), FILTER.astype(np.float32))

    graph = apply_pass(keep_float_layers, build_graph(emit_conv, "int8"))
    assert list_op_types(graph) == ["Cast", "Mul", "Conv"]


@pytest.mark.parametrize(("bias", "last_op_type"), [(0.75, "Conv"), (0.3, "Add")])
def test_bias_is_fused_only_if_it_is_a_multiple_of_the_scale(bias, last_op_type):
    def emit_conv(g, x):
        y = g.op("Conv", emit_dequantize(g, x), emit_dequantize(g, FILTER), kernel_shape=[1, 1])
        y.dims = x.dims
        return y + np.full((1, 2, 1, 1), bias, np.float32)

    graph = apply_pass(canonicalize_qdq_layers, build_graph(emit_conv, "int8"))
    assert list_op_types(graph)[-1] == last_op_type
    assert keep_float_layers(graph).nodes == graph.nodes


@pytest.mark.parametrize(("opset", "expected"), [(13, ["HardSigmoid", "Mul"]), (14, ["HardSwish"])])
def test_downgrade_decomposes_only_what_the_opset_lacks(opset, expected):
    graph = build_graph(lambda g, x: g.op("HardSwish", x), opset=opset)
    assert list_op_types(apply_pass(downgrade_opset, graph)) == expected


def test_serializer_runs_no_pass():
    graph = build_graph(emit_exact_conv_add)
    proto = apply_pass(lambda ir: serialize_graph(onnx.ModelProto(), ir, 20, ["x"], ["y"]), graph)
    assert [node.op_type for node in proto.graph.node] == ["Conv", "Identity", "Add"]


@pytest.mark.parametrize(("exact", "pair_count"), [(False, 1), (True, 0)])
def test_fake_quantizer_becomes_a_qdq_pair_unless_exact(exact, pair_count):
    x = ops.input("x", "float32", (2, 3))
    scale, zero_point = ops.constant([0.5], "float32"), ops.constant([5], "float32")
    y = apply("FakeQuant", [x, scale, zero_point], params.FakeQuant(-128, 127))
    model = mgekit.Model({"y": y})
    counts = Counter(node.op_type for node in mgekit.to_onnx(model, exact=exact).graph.node)
    assert counts["QuantizeLinear"] == counts["DequantizeLinear"] == pair_count


def test_output_with_the_name_of_an_input_is_renamed():
    model = mgekit.Model({"x": ops.tanh(ops.input("x", "float32", (3,)))})
    assert [output.name for output in mgekit.to_onnx(model).graph.output] == ["x_out"]


def test_unsupported_opset_is_rejected():
    model = mgekit.Model({"y": ops.tanh(ops.input("x", "float32", (3,)))})
    with pytest.raises(mgekit.UnsupportedError, match=r"opset must be from 11 to \d+, got 10"):
        mgekit.to_onnx(model, opset=10)
