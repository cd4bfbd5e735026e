"""The lowerings that speed up training on ONNX Runtime match the NumPy reference."""

import numpy as np
import pytest

import mgekit
from harness import run
from mgekit import ops
from mgekit.onnx_ir.rewrite import walk_nodes
from mgekit.operators.core.arithmetic import elemwise
from mgekit.runtime.backends.onnxruntime import backend, gradient_lowerings


@pytest.fixture
def check_outputs(t, record_graphs):
    """A function that compares with NumPy, and returns the node types that ONNX Runtime got."""
    graphs = record_graphs("add_barriers")

    def compare_with_numpy(*outputs):
        model = mgekit.Model(outputs)
        session = mgekit.Session(model, threads=1)
        feeds = {x.name: t.feeds[x.name] for x in model.inputs}
        for actual, expected in zip(session.run(feeds), run(model, feeds), strict=True):
            atol = 1e-5 * max(1, abs(expected[np.isfinite(expected)]).max())
            np.testing.assert_allclose(actual, expected, atol=atol, strict=True)
        assert session.engines == {"onnxruntime"}
        return [node.op_type for node in walk_nodes(graphs[-1])]

    return compare_with_numpy


def build_gradients(t, y, sources):
    return mgekit.grad(ops.sum(y * t.input(y.shape)), sources)


def build_random_convolution(t):
    rank = t.choice(2, 2, 2, 2, 3)
    group_count, output_count, input_count = t.choice(
        (t.choice(2, 5, 8, 18), 1, 1),
        (1, t.choice(1, 6, 16, 40), t.choice(1, 3, 8, 12, 32)),
        (t.int(2, 3), t.int(1, 9), t.int(1, 9)),
    )
    window, strides, dilations, pads = (
        tuple(t.int(low, high) for _ in range(rank))
        for low, high in ((1, t.choice(1, 4, 4)), (1, t.choice(1, 3)), (1, 2), (0, t.choice(0, 3)))
    )
    size = [(k - 1) * dilation + t.int(1, 6) for k, dilation in zip(window, dilations)]
    x = t.input((t.int(1, 3), group_count * input_count, *size))
    shape = (group_count,) * (group_count > 1) + (output_count, input_count, *window)
    w = t.choice(t.input, t.input, t.constant)(shape)
    convolve = ops.conv2d if rank == 2 else ops.conv3d
    y = convolve(x, w, None, strides, pads, dilations, group_count)
    return y, *build_gradients(t, y, [x] if w.is_known else [x, w])


@pytest.mark.parametrize("seed", range(80))
def test_convolution_and_its_gradients(t, check_outputs, monkeypatch, seed):
    t.rng = np.random.default_rng(seed)
    if seed % 2:  # then each image is a chunk
        monkeypatch.setattr(gradient_lowerings, "_CHUNK_ELEMENT_COUNT", 1)
    check_outputs(*build_random_convolution(t))


@pytest.mark.parametrize("seed", range(20))
def test_max_pooling_gradient_with_ties(t, check_outputs, seed):
    t.rng = np.random.default_rng(seed)
    window, strides = (t.int(1, 4), t.int(1, 4)), (t.int(1, 3), t.int(1, 3))
    x = t.feed(t.array((2, 3, t.int(4, 9), t.int(4, 9))).round())
    y = ops.max_pool2d(x, window, strides, tuple(t.int(0, size - 1) for size in window))
    assert "Gather" not in check_outputs(*build_gradients(t, y, [x]))


@pytest.mark.parametrize("value", [1, np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("mode", ["SWITCH_GT0", "RELU6_GRAD", "COND_LT_MOV", "COND_LEQ_MOV"])
def test_mask_excludes_nonfinite_values(t, check_outputs, mode, value):
    x, dy = (t.array((64, 64)) * 4).round(), t.array((64, 64))
    x[0, :3], dy[0] = [0, 6, np.nan], value
    bound = [t.input((64,)) * 0] if mode.startswith("COND") else []
    assert "If" in check_outputs(elemwise(mode, *bound, t.feed(x), t.feed(dy)))


@pytest.mark.parametrize(("mode", "expected"), [("TRUE_DIV", np.inf), ("ATAN2", np.float32(np.pi))])
def test_masked_negative_value_is_a_positive_zero(mode, expected):
    x = ops.input("x", "float32", (1 << 13,))
    masked = elemwise("SWITCH_GT0", x, x)
    y = elemwise(mode, -x, masked) if mode == "TRUE_DIV" else elemwise(mode, masked, x)
    (actual,) = mgekit.Session(mgekit.Model(y))(np.full(x.shape, -1, "float32"))
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_operands_of_different_ranks(t, check_outputs):
    w, rate = t.input((64, 64, 1, 1)), t.input((1,))
    assert "Unsqueeze" in check_outputs(rate / w, w - t.input((64, 1, 1)), w * 0.9)


def test_exact_gradients_use_the_lowerings(t, check_outputs):
    """Adam's square root makes every gradient an exact variable."""
    x, w = t.input((2, 8, 5, 5)), t.input((8, 8, 1, 1))
    (dw,) = build_gradients(t, ops.conv2d(x, w), [w])
    assert "Conv" not in check_outputs(ops.sqrt(dw * dw))


@pytest.mark.skipif(not backend._get_block_size(), reason="needs an x86 processor")
def test_variable_depthwise_filters_use_the_nchwc_kernels(t, check_outputs):
    x, w = t.input((2, 6, 9, 9)), t.input((6, 1, 1, 3, 3))
    y = ops.conv2d(x, w, stride=2, padding=1, groups=6)
    op_types = check_outputs(y, *build_gradients(t, y, [x, w]))
    assert op_types.count("com.microsoft.nchwc:Conv") == 3


@pytest.mark.parametrize("update", [ops.set_at, ops.add_at])
@pytest.mark.parametrize("target", ["input", "zeros", "many zeros"])
@pytest.mark.parametrize(
    ("key", "value_shape"),
    [
        (np.s_[1], (4, 5)),
        (np.s_[-1, 1:3], (5,)),
        (np.s_[:, -3:, 2], (3, 1)),
        (np.s_[2, 0, -1], (1,)),
        (np.s_[:9, :, 1:-1], (1,)),
        (np.s_[:], (3, 4, 5)),
    ],
)
def test_contiguous_slice_is_updated_without_scattering(
    t, check_outputs, update, target, key, value_shape
):
    shape = (3, 4, 5, 5000) if target == "many zeros" else (3, 4, 5)
    x = t.input(shape) if target == "input" else ops.zeros(shape)
    y = update(x, key, t.input(value_shape + shape[3:] if value_shape != (1,) else (1,)))
    assert "ScatterElements" not in check_outputs(y)


@pytest.mark.parametrize("key", [np.s_[::2], np.s_[::-1], np.s_[2:1]])
def test_strided_or_empty_slice_is_updated(t, check_outputs, key):
    check_outputs(ops.add_at(t.input((3, 4)), key, t.input((4,))))
