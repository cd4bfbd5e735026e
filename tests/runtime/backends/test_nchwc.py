"""The NCHWc kernels and Winograd's algorithm match the NumPy reference."""

import random

import numpy as np
import pytest

import mgekit
from harness import run
from mgekit import ops
from mgekit.onnx_ir.rewrite import walk_nodes
from mgekit.runtime.backends.onnxruntime import backend, nchwc_kernels, winograd

needs_nchwc = pytest.mark.skipif(not backend._get_block_size(), reason="needs an x86 processor")


@pytest.fixture
def compile_and_check(t, record_graphs):
    """A function that checks the outputs, and returns the nodes that ONNX Runtime received."""
    graphs = record_graphs("convert_to_nchwc")

    def check_outputs(*outputs, **options):
        model = mgekit.Model(outputs)
        session = mgekit.Session(model, **options)
        for actual, expected in zip(session.run(t.feeds), run(model, t.feeds), strict=True):
            atol = 1e-4 * max(1, np.nan_to_num(abs(expected)).max())
            np.testing.assert_allclose(actual, expected, atol=atol, strict=True)
        assert session.engines == {"onnxruntime"}
        return list(walk_nodes(graphs[-1]))

    return check_outputs


def get_op_types(nodes):
    return [node.op_type.rpartition(":")[2] for node in nodes]


def add_conv(t, x, channels, size=1, groups=1, **options):
    shape = (channels // groups, x.shape[1] // groups, size, size)
    w = t.array((groups, *shape) if groups > 1 else shape) / np.float32(shape[1] ** 0.5 * size)
    options.setdefault("padding", size // 2)
    return ops.conv2d(x, w, t.array((1, channels, 1, 1)), groups=groups, **options)


def add_conv_transpose(t, x, channels, size, stride):
    w = t.array((x.shape[1], channels, *size)) / np.float32(x.shape[1] ** 0.5)
    return ops.conv_transpose2d(x, w, t.array((1, channels, 1, 1)), stride)


def list_layer_builders(t, pick, x):
    """Builders of a layer on `x`: one for each conversion rule, and some that match no rule."""
    channels, any_width = x.shape[1], pick([1, 3, 8, 12, 16, 18, 32, 48])
    vector = t.array((1, channels, 1, 1))
    size, stride = pick([((2, 2), 2), ((2, 3), (2, 3)), ((3, 3), 2), ((1, 1), 2)])
    combine = pick([ops.add, ops.add, ops.subtract, ops.multiply, ops.maximum, ops.minimum])
    activation = pick([ops.relu, ops.relu6, ops.sigmoid, ops.tanh, ops.leaky_relu, ops.hsigmoid])
    return [
        lambda: add_conv(t, x, any_width, pick([1, 3]), stride=pick([1, 1, 2, (1, 2)])),
        lambda: add_conv(t, x, any_width, 3, padding=pick([2, (3, 2)]), dilation=pick([1, 2])),
        lambda: add_conv(t, x, any_width, padding=1),
        lambda: add_conv(t, x, channels * pick([1, 1, 2]), pick([1, 3]), groups=channels),
        lambda: add_conv(t, x, pick([4, 32]), 3, groups=2 - channels % 2),
        lambda: add_conv_transpose(t, x, any_width, size, stride),
        lambda: activation(x),
        lambda: pick([ops.hswish, ops.gelu, ops.silu, ops.abs])(x),
        lambda: ops.clip(x, pick([None, -0.5]), 0.5),
        lambda: combine(x, x),
        lambda: activation(combine(add_conv(t, x, channels, 3), x)),
        lambda: combine(add_conv(t, x, channels), add_conv(t, x, channels)) + x,
        lambda: combine(*pick([(x, vector), (vector, x), (x, 0.3), (x, vector[:, :1])])),
        lambda: combine(x, ops.sigmoid(add_conv(t, ops.adaptive_avg_pool2d(x, 1), channels))),
        lambda: pick([ops.max_pool2d, ops.avg_pool2d])(x, 3, pick([1, 2]), 1),
        lambda: ops.avg_pool2d(x, 3, 1, 1, mode="average"),
        lambda: ops.concat([add_conv(t, x, pick([16, 12])), x, x], 1),
        lambda: add_conv(
            t, ops.concat([add_conv(t, x, 32), add_conv(t, x, 16, 3)], 1), any_width, 3
        ),
        lambda: ops.concat([x, x], pick([0, 2])),
        lambda: ops.interpolate(x, scale_factor=pick([2, 1.5]), mode=pick(["nearest", "bilinear"])),
    ]


@pytest.mark.parametrize("seed", range(60))
def test_random_layers(t, compile_and_check, seed):
    draw = random.Random(seed)
    pick = draw.choice
    x = t.input((pick([1, 1, 2]), pick([1, 3, 16, 18]), pick([4, 7]), 6))
    layers = [add_conv(t, x, pick([5, 16, 32]), 3)]
    for _ in range(8):
        layers.append(pick(list_layer_builders(t, pick, layers[-1]))())
    compile_and_check(layers[-1], *draw.sample(layers[:-1], pick([0, 0, 2])))


@needs_nchwc
def test_network_stays_in_nchwc(t, compile_and_check):
    x = ops.relu(add_conv(t, t.input((1, 3, 8, 8)), 32, 3))
    y = ops.relu6(add_conv(t, add_conv(t, ops.max_pool2d(x, 2), 58), 58, 3, groups=58))
    y = ops.relu(add_conv(t, y, 58) + y)
    y = ops.concat([add_conv_transpose(t, y, 16, (2, 2), 2), x], 1)
    y = ops.interpolate(add_conv(t, y, 3, 3), scale_factor=2, mode="nearest")
    nodes = [name for name in get_op_types(compile_and_check(y)) if name != "Reshape"]
    assert nodes == [
        "Conv",
        "MaxPool",
        "Conv",
        "Conv",
        "Conv",
        "Conv",
        "Gather",
        "Conv",
        "Conv",
        "Upsample",
        "ReorderOutput",
    ]


@needs_nchwc
def test_dynamic_shapes_and_loop_bodies_use_nchwc(t, compile_and_check):
    x = t.input((2, 16, 5, 6))
    first = add_conv(t, add_conv(t, x, 16), 16)

    def build_body(loop):
        loop.add_output(add_conv(t, ops.relu(add_conv(t, loop.add_input(first), 16, 3)), 16), "sum")
        loop.set_condition(loop.counter < 2)

    nodes = compile_and_check(ops.loop(build_body)[0] + first, shapes={x.name: ["n", 16, "h", "w"]})
    # A loop's inputs and outputs are exact, so their producers stay NCHW.
    assert [node.op_type for node in nodes].count(f"{nchwc_kernels.DOMAIN}:Conv") == 2


@needs_nchwc
def test_layers_that_share_filters_share_their_copy(t, compile_and_check):
    w = ops.constant(t.array((32, 32, 3, 3)) / 17)
    y = ops.conv2d(ops.relu(ops.conv2d(t.input((1, 32, 6, 6)), w)), w)
    first, second = (
        node.inputs[1].array for node in compile_and_check(y) if "Conv" in node.op_type
    )
    assert first is second


@pytest.mark.parametrize(
    "activation", [ops.relu, ops.relu6, ops.leaky_relu, ops.tanh, ops.hsigmoid]
)
def test_a_fused_activation_keeps_a_nan(t, compile_and_check, activation):
    x = t.input((1, 16, 3, 3))
    t.feeds[x.name][0, 2, 1, 1] = np.nan
    compile_and_check(activation(add_conv(t, x, 18)))


def test_packing_error_propagates_from_worker_thread():
    def fill_array(array, w):
        if w[0] == 5:
            raise MemoryError

    filters = nchwc_kernels.FilterPacker()
    for index in range(8):
        filters.schedule_packing((1 << 18,), fill_array, np.full(1, index))
    with pytest.raises(MemoryError):
        filters.run_packing(threads=2)


def test_unknown_layout_disables_nchwc():
    assert nchwc_kernels.detect_block_size(lambda graph: np.ones((1, 32, 1, 1), np.float32)) is None


@pytest.mark.parametrize("kernels", ["nhwc", "narrow", "wide"])
@pytest.mark.parametrize(
    ("shape", "outputs", "padding", "positions"),
    [
        ((1, 128, 29, 26), 130, 1, 36),
        ((3, 134, 18, 21), 128, (0, 2), 36),
        ((2, 128, 55, 50), 144, 1, 36),  # in several bands
        ((1, 128, 47, 90), 128, (2, 0), 36),
        ((1, 256, 14, 14), 264, 1, 16),
        ((1, 256, 13, 15), 256, 1, 16),
        ((1, 256, 7, 8), 256, 1, 16),
        ((1, 256, 6, 7), 256, 1, None),
        ((1, 128, 14, 13), 128, 1, None),
        ((1, 16, 30, 30), 128, 1, None),
    ],
)
def test_winograd(t, compile_and_check, monkeypatch, kernels, shape, outputs, padding, positions):
    monkeypatch.setattr(winograd, "_has_512_bit_units", lambda block: kernels == "wide")
    if kernels == "nhwc":
        monkeypatch.setattr(backend, "_get_block_size", lambda: None)
    if kernels == "wide" and shape[2] < 8:  # such units need more tiles
        positions = None
    nodes = compile_and_check(ops.relu(add_conv(t, t.input(shape), outputs, 3, padding=padding)))
    assert ("MatMul" in get_op_types(nodes)) == bool(positions)
    products = [node for node in nodes if "strides" not in node.attributes]
    groups = {node.attributes["group"] for node in products if "group" in node.attributes}
    assert groups <= {positions}


@pytest.fixture(params=["nchwc", "nhwc"])
def wide_convolution(request, monkeypatch):
    """A convolution with positive filters that is large enough for Winograd's algorithm."""
    if request.param == "nhwc":
        monkeypatch.setattr(backend, "_get_block_size", lambda: None)
    filters = np.random.default_rng(0).uniform(0.01, 0.05, (128, 128, 3, 3)).astype("float32")
    return ops.conv2d(ops.input("x", "float32", (1, 128, 32, 32)), filters, padding=1)


@pytest.mark.parametrize(("runs", "has_winograd"), [(None, False), (1, True)])
def test_single_run_uses_direct_convolution(t, wide_convolution, record_graphs, runs, has_winograd):
    graphs = record_graphs("convert_to_nchwc")
    model, x = mgekit.Model(wide_convolution), t.array((1, 128, 32, 32))
    (actual,) = mgekit.run(model, x, runs=runs).arrays
    assert ("MatMul" in get_op_types(walk_nodes(graphs[-1]))) == has_winograd
    np.testing.assert_allclose(actual, run(model, {"x": x})[0], atol=1e-3)


@pytest.mark.parametrize(
    "build_mask",
    [
        lambda y: ops.max(y, axis=1) > 0,
        lambda y: ops.conv2d(ops.relu(y), np.full((1, 128, 1, 1), 0.3, "float32"))[:, 0] > 0,
        lambda y: ops.sum(y / ops.maximum(ops.sqrt(ops.sum(y * y, axis=1)), 1e-12), axis=1) > 1,
        lambda y: ops.max(ops.callback_injector(lambda array: None, y), axis=1) > 0,
    ],
    ids=["reduction", "layer", "normalization", "partition"],
)
def test_exact_zeros_reach_a_discontinuity(wide_convolution, build_mask):
    x = np.zeros((1, 128, 32, 32), "float32")
    x[0, :, 9, 9] = np.linspace(0.1, 1, 128)
    expected = np.zeros((1, 32, 32), bool)
    expected[0, 8:11, 8:11] = True
    (actual,) = mgekit.Session(mgekit.Model(build_mask(wide_convolution)))(x)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("outlier", [np.nan, np.inf])
@pytest.mark.parametrize("channel", [0, 127])
def test_non_finite_input_stays_in_its_receptive_field(wide_convolution, outlier, channel):
    session, x = mgekit.Session(mgekit.Model(wide_convolution)), np.ones((1, 128, 32, 32), "f4")
    (expected,) = session(x)
    x[0, channel, 31, 9] = expected[..., 30:, 8:11] = outlier
    np.testing.assert_allclose(session(x)[0], expected, 1e-4)
