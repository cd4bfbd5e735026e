"""Each peephole rule produces the expected ONNX nodes, and preserves the outputs of the graph."""

import numpy as np
import pytest

import mgekit
from harness import run
from mgekit import ops
from mgekit.operators.core.layouts import from_nchw, to_nchw
from mgekit.runtime.backends.onnxruntime import backend
from networks import load_network


def export_node_types(t, *outputs, shapes=None):
    model = mgekit.Model(outputs)
    for actual, expected in zip(
        run(model, t.feeds, "onnxruntime"), run(model, t.feeds), strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)
    return [node.op_type for node in mgekit.to_onnx(model, shapes=shapes).graph.node]


@pytest.mark.parametrize(
    ("formula", "nodes"),
    [
        (lambda x: ops.maximum(0, x), ["Relu"]),
        (lambda x: ops.minimum(6, ops.maximum(x, 0)), ["Clip"]),
        (lambda x: ops.maximum(ops.minimum(x, 1), -1), ["Clip"]),
        (lambda x: ops.maximum(ops.minimum(x, -1), 1), ["Min", "Max"]),
        (lambda x: ops.maximum(x, 0) + 0.2 * ops.minimum(x, 0), ["LeakyRelu"]),
        (lambda x: ops.relu6(x + 3) / 6, ["HardSigmoid"]),
        (lambda x: x * ops.minimum(ops.relu(x + 3), 6) / 6, ["HardSwish"]),
        (lambda x: 0.5 * x * (1 + ops.erf(x / 2**0.5)), ["Gelu"]),
        (lambda x: ops.exp((x + 0) * 1 - 0), ["Exp"]),
        (lambda x: ops.exp(x) + ops.exp(x), ["Exp", "Add"]),
        (lambda x: x * ops.shape_of(x, 1), ["Mul"]),
        (lambda x: ops.exp(x.reshape(-1).reshape(3, 8).reshape(2, 3, 4)), ["Exp"]),
        (lambda x: ops.exp(x.transpose(1, 2, 0)).transpose(2, 0, 1), ["Exp"]),
        (lambda x: ops.exp(x[:, ::-1]), ["Slice", "Exp"]),
        (lambda x: ops.sum(x, 1, keepdims=True) / 3, ["ReduceMean"]),
    ],
)
def test_expression_simplifies_to_expected_nodes(t, formula, nodes):
    assert export_node_types(t, formula(t.input((2, 3, 4), low=-8, high=8))) == nodes


def test_rank_increasing_constant_is_not_eliminated(t):
    x = t.input((3,))
    assert run([x + np.zeros((2, 1))], t.feeds, "onnxruntime")[0].shape == (2, 3)
    assert run([ops.maximum(x, np.zeros((1, 1)))], t.feeds, "onnxruntime")[0].shape == (1, 3)


@pytest.mark.parametrize("other_axis", [False, True])
def test_softmax_is_fused_only_if_axes_match(t, other_axis):
    x = t.input((3, 3, 3))
    powers = ops.exp(x - ops.max(x, 1, keepdims=True))
    nodes = export_node_types(t, powers / ops.sum(powers, 2 if other_axis else 1, keepdims=True))
    assert (nodes == ["Softmax"]) != other_axis


@pytest.mark.parametrize("two_passes", [False, True])
def test_layer_norm_is_fused_with_its_affine(t, two_passes):
    x = t.input((2, 3, 8))
    mean = ops.mean(x, -1, keepdims=True)
    second_moment = ops.mean(((x - mean) if two_passes else x) ** 2, -1, keepdims=True)
    y = (x - mean) / ops.sqrt((second_moment if two_passes else second_moment - mean * mean) + 1e-5)
    assert export_node_types(t, y * t.constant((8,)) + t.constant((1, 1, 8))) == [
        "LayerNormalization"
    ]


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize(
    ("layer", "node"), [("conv2d", "Conv"), ("conv_transpose2d", "ConvTranspose")]
)
def test_batch_norm_and_scale_fold_into_convolution(t, layer, node, groups):
    y = getattr(ops, layer)(t.input((2, 4, 5, 5)), t.array((4, 4 // groups, 3, 3)), groups=groups)
    mean, variance, weight, bias = (t.array((1, 4, 1, 1), low=0.5) for _ in range(4))
    y = (ops.batch_norm(y, mean, variance, weight, bias) * 0.5 - 1) / weight
    assert export_node_types(t, y) == [node]


@pytest.mark.parametrize("shapes", [None, {"x0": ["N", 3, "H", "W"]}])
def test_spatial_means_fuse_to_global_pooling(t, shapes):
    y = ops.mean(ops.mean(t.input((2, 3, 4, 5)), 3), 2)
    assert export_node_types(t, y, shapes=shapes) == ["GlobalAveragePool", "Reshape"]


def test_hard_sigmoid_is_fused_after_convolution_bias(t):
    y = ops.conv2d(t.input((1, 2, 4, 4)), t.array((2, 2, 1, 1)), t.array((2,)))
    assert export_node_types(t, ops.relu6(y + 3) / 6) == ["Conv", "HardSigmoid"]


def test_shape_arithmetic_needs_no_casts(t):
    x = t.input((2, 4, 6))
    y = x.reshape(ops.shape_of(x, 2), ops.shape_of(x, 1) * 2, -1)
    assert "Cast" not in export_node_types(t, y, shapes={"x0": ["a", "b", "c"]})


def test_shared_convolution_is_not_duplicated(t):
    y = ops.conv2d(t.input((1, 2, 4, 4)), t.array((2, 2, 1, 1)))
    assert export_node_types(t, y * 2, y + 1).count("Conv") == 1


def test_spatially_varying_shift_is_not_folded(t):
    y = ops.conv2d(t.input((1, 2, 2, 2)), t.array((2, 2, 1, 1)))
    assert export_node_types(t, y + t.constant((2,))) == ["Conv", "Add"]


def test_bias_folds_across_residual_add(t):
    x = t.input((1, 2, 4, 4))
    y = x + ops.conv2d(x, t.array((2, 2, 1, 1))) + t.constant((1, 2, 1, 1))
    assert export_node_types(t, y) == ["Conv", "Add"]


@pytest.mark.parametrize("shapes", [None, {"x0": ["N", "T", 8]}])
def test_linear_needs_no_reshape(t, shapes):
    y = ops.linear(t.input((2, 3, 8)), t.array((5, 8)), t.array((5,))) * 2
    assert export_node_types(t, y, shapes=shapes) == ["MatMul", "Add"]


def test_attention_needs_no_reshape(t):
    q, k, v = (t.input((2, 3, 4, 5)) for _ in range(3))
    y = ops.softmax(ops.matmul(q, k, transpose_b=True) * 0.5, -1) @ v
    assert export_node_types(t, y) == ["Transpose", "MatMul", "Mul", "Softmax", "MatMul"]


@pytest.mark.parametrize("shapes", [None, {"x0": ["N", 8, "H", "W"]}])
@pytest.mark.parametrize("format", ["NCHW44", "NHWCD4", "CHWN4"])
def test_packing_cancels_unpacking(t, format, shapes):
    x = t.input((2, 8, 3, 5))
    packed, shift = from_nchw(x, format), from_nchw(t.constant((1, 8, 1, 1)), format)
    y = to_nchw(ops.tanh(packed + shift) * packed, format)
    assert export_node_types(t, y, shapes=shapes) == ["Add", "Tanh", "Mul"]


@pytest.mark.parametrize("name", ["nchw88_residual", "hwcd4_residual"])
def test_packed_network_exports_without_transposes(name):
    assert "Transpose" not in {
        node.op_type for node in mgekit.to_onnx(load_network(name)).graph.node
    }


@pytest.mark.parametrize(
    ("groups", "axis", "gathers"),
    [((2, 3, 4, 4, 5), 1, 3), ((2, 3, 4, 4, 5), 2, 1), ((1, 6, 4, 4, 5), 1, 0)],
    ids=["split by channel", "split by row", "across the batch"],
)
def test_channel_shuffle_lowers_to_gather(t, groups, axis, gathers, monkeypatch):
    graphs, gathered = [], backend.fuse_channel_shuffle
    monkeypatch.setattr(
        backend, "fuse_channel_shuffle", lambda g: graphs.append(gathered(g)) or graphs[-1]
    )
    y = t.input((2, 12, 4, 5)).reshape(groups).transpose(0, 2, 1, 3, 4).reshape(2, 12, 4, 5)
    export_node_types(t, y, *ops.split(y, [3], axis))
    assert [node.op_type for node in graphs[0].nodes].count("Gather") == gathers
