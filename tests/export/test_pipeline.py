import logging
import subprocess
import sys

import pytest

import mgekit
from mgekit import ops
from mgekit.export.pipeline import (
    Target,
    emit_graph,
    find_unsupported_reason,
    lower_model,
    run_graph_passes,
    simplify_graph,
)
from mgekit.onnx_ir.rewrite import find_live_nodes


def list_op_types(graph):
    return [node.op_type for node in find_live_nodes(graph)]


def reject_tanh(op, graph):
    if "Tanh" in list_op_types(graph):
        raise mgekit.UnsupportedError("Tanh is unsupported")


def test_passes_run_in_order_and_are_logged(caplog):
    calls = []

    def record_state(state):
        calls.append(state.outputs[0].shape)
        return state

    def record_graph(graph):
        calls.append(list_op_types(graph))
        return graph

    target = Target("Test", 20, [record_state, simplify_graph, record_state], [record_graph])
    model = mgekit.Model({"y": ops.tanh(ops.input("x", "float32", (1, 3)))})
    with caplog.at_level(logging.INFO, "mgekit.passes"):
        lower_model(model, {"x": (5, 3)}, target)
    assert calls == [(1, 3), (5, 3), ["Tanh"]]
    assert "Test graph passes: record_state, simplify_graph, record_state" in caplog.text
    assert "Test IR passes: record_graph" in caplog.text


def test_report_lists_each_reason_with_tensor_names():
    x = ops.input("x", "float32", (3, 3))
    outputs = {f"y{index}": ops.tanh(x + index) for index in range(1, 6)} | {"s": ops.svd(x)[1]}
    with pytest.raises(mgekit.UnsupportedError) as error:
        lower_model(mgekit.Model(outputs), None, Target("Test", 20, check_nodes=reject_tanh))
    assert str(error.value) == (
        "Test cannot express 5 x Elemwise (Tanh is unsupported) at 'y1', 'y2', 'y3' and 2 more; "
        "1 x SVD (Test has no counterpart) at 's'"
    )


def test_probe_uses_the_lowerings_of_the_target():
    op = ops.tanh(ops.input("x", "float32", (3,))).owner
    lowerings = {"Elemwise": lambda op, g, x: g.op("Sigmoid", x * 2) * 2 - 1}
    assert find_unsupported_reason(op, Target("Test", 20, check_nodes=reject_tanh))
    assert Target("Test", 20, lowerings=lowerings, check_nodes=reject_tanh).is_supported(op)


def test_stages_lower_a_partition():
    boundary = ops.exp(ops.input("x", "float32", (1, 3)))
    placeholder, target = ops.input("boundary", "float32", (4, 3)), Target("Test", 20)
    state = run_graph_passes([ops.tanh(boundary)], {boundary: placeholder}, target)
    assert state.inputs == [placeholder]
    graph = emit_graph(state.inputs, state.outputs, target, {})
    assert list_op_types(graph) == ["Tanh"]
    assert graph.outputs[0].dims == (4, 3)


def test_pipeline_does_not_import_onnx():
    code = "import sys, mgekit.export.pipeline; sys.exit('onnx' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
