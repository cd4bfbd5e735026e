"""The fusions that precede ONNX Runtime's own match the NumPy reference."""

import numpy as np
import pytest

import mgekit
from harness import run
from mgekit import ops
from mgekit.onnx_ir.rewrite import walk_nodes


@pytest.fixture
def compile_and_check(t, record_graphs):
    """A function that checks the outputs, and returns the node types that ONNX Runtime received."""
    graphs = record_graphs("fuse_reshapes_and_transposes")

    def check_outputs(*outputs):
        model = mgekit.Model(outputs)
        session = mgekit.Session(model)
        for actual, expected in zip(session.run(t.feeds), run(model, t.feeds), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-4, strict=True)
        assert session.engines == {"onnxruntime"}
        return [node.op_type.rpartition(":")[2] for node in walk_nodes(graphs[-1])]

    return check_outputs


@pytest.mark.parametrize(
    ("left_axes", "right_axes", "expected"),
    [
        ((0, 1, 2), (0, 2, 1), ["FusedMatMul"]),
        ((0, 2, 1), (0, 1, 2), ["FusedMatMul"]),
        ((0, 2, 1), (0, 2, 1), ["FusedMatMul"]),
        ((0, 1, 2), (1, 0, 2), ["Transpose", "MatMul"]),
    ],
)
def test_batched_product_absorbs_a_matrix_transpose(
    t, compile_and_check, left_axes, right_axes, expected
):
    a, b = t.input((4, 4, 4)).transpose(left_axes), t.input((4, 4, 4)).transpose(right_axes)
    assert compile_and_check(a @ b) == expected


def test_transpose_with_another_consumer_is_kept(t, compile_and_check):
    x = t.input((2, 3, 4))
    transposed = x.transpose(0, 2, 1)
    assert sorted(compile_and_check(x @ transposed, transposed)) == ["FusedMatMul", "Transpose"]


def test_reshapes_between_linear_layers_are_merged(t, compile_and_check):
    y = ops.linear(t.input((2, 3, 4)), t.array((6, 4)), t.array((6,))).reshape(2, 9, 2)
    y = ops.linear(y, t.array((5, 2)), t.array((5,)))
    assert compile_and_check(y) == ["Reshape", "Gemm", "Reshape", "Gemm", "Reshape"]
