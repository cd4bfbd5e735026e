"""Convolution tests beyond the random cases: known values, errors and exported nodes."""

import numpy as np
import pytest
from scipy.signal import convolve2d, correlate2d

import mgekit
from harness import run
from mgekit import ops, params
from mgekit.graph.nodes import apply
from mgekit.operators.core.layouts import IMAGE_LAYOUTS, from_nchw, to_nchw

RNG = np.random.default_rng(0)


def generate_floats(*shape):
    return RNG.uniform(-1, 1, shape).astype("float32")


def create_image_input(*shape):
    return ops.input("x", "float32", shape)


@pytest.mark.parametrize(
    ("mode", "reference"), [("CROSS_CORRELATION", correlate2d), ("CONVOLUTION", convolve2d)]
)
def test_modes_match_scipy(mode, reference):
    x, w = generate_floats(5, 6), generate_floats(2, 3)
    inputs = [ops.constant(x[None, None]), ops.constant(w[None, None])]
    (y,) = run([apply("Convolution", inputs, params.Convolution(mode))])
    np.testing.assert_allclose(y[0, 0], reference(x, w, "valid"), atol=1e-6)


def test_flat_and_grouped_filter_shapes_are_equivalent():
    x, w = generate_floats(1, 4, 5, 5), generate_floats(6, 2, 3, 3)
    flat, split = run([ops.conv2d(x, w, groups=2), ops.conv2d(x, w.reshape(2, 3, 2, 3, 3))])
    np.testing.assert_array_equal(flat, split)
    np.testing.assert_allclose(flat[:, 3:], run([ops.conv2d(x[:, 2:], w[3:])])[0], atol=1e-6)


def test_z_is_added_before_the_activation():
    """As in MegEngine's reference kernels. Its x86 kernels drop z."""
    inputs = [ops.constant(np.full((1, 1, 1, 1), n, "float32")) for n in (2, 3, -10, 5)]
    assert run([apply("ConvBias", inputs, params.ConvBias("RELU"))])[0].item() == 1


def test_conv_bias_exports_as_one_node_with_dynamic_shape():
    inputs = [
        create_image_input(1, 4, 5, 5),
        ops.constant(generate_floats(2, 3, 2, 3, 3)),
        ops.constant(generate_floats(1, 6, 1, 1)),
    ]
    model = mgekit.Model(apply("ConvBias", inputs, params.ConvBias(sparse="GROUP")))
    (node,) = mgekit.to_onnx(model, shapes={"x": ["N", 4, "H", "W"]}).graph.node
    assert (node.op_type, len(node.input)) == ("Conv", 3)


@pytest.mark.parametrize("backend", ["numpy", "onnxruntime"])
def test_strided_gradients_accept_other_input_shapes(backend):
    def build_gradients(*shape):
        x, w = (
            create_image_input(*shape),
            ops.parameter(np.arange(54.0).reshape(3, 2, 3, 3) / 54, "w"),
        )
        (dx, dw) = mgekit.grad(ops.conv2d(x, w, stride=2, padding=1) ** 2, [x, w])
        return [dx, dw, *mgekit.grad(ops.sum(dx * dx) + ops.sum(dw), [x, w])]

    feeds = {"x": generate_floats(2, 2, 8, 5)}
    for actual, expected in zip(
        run(build_gradients(1, 2, 7, 6), feeds, backend), run(build_gradients(2, 2, 8, 5), feeds)
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("format", IMAGE_LAYOUTS)
def test_layouts_round_trip(format):
    x = generate_floats(2, 64, 3, 5)
    np.testing.assert_array_equal(run([to_nchw(from_nchw(ops.constant(x), format), format)])[0], x)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda x: ops.conv2d(x, generate_floats(2, 3, 3, 3)),
            "channel counts of the input and the filter",
        ),
        (lambda x: ops.conv2d(x, generate_floats(2, 4, 7, 7)), "does not fit"),
        (lambda x: ops.conv2d(x, generate_floats(2, 4, 3, 3), stride=0), "must be positive, got 0"),
        (lambda x: ops.conv2d(x, generate_floats(2, 4, 3, 3), stride=(1, 1, 1)), "or 2 integers"),
        (lambda x: ops.conv2d(x, generate_floats(2, 4, 3, 3), padding=-1), "pad_h cannot be -1"),
        (
            lambda x: ops.conv2d(x, generate_floats(3, 2, 3, 3), groups=2),
            "multiple of groups=2, got 3",
        ),
        (lambda x: ops.conv2d(x, generate_floats(4, 3, 3)), "layout OIHW requires rank 4"),
        (lambda x: ops.conv1d(x[0], 1.0), "weight must have rank 3 or 4, got 1"),
        (lambda x: ops.conv2d(x.astype("int32"), np.ones((1, 4, 1, 1), int)), "got int32"),
        (
            lambda x: ops.conv_transpose2d(x, generate_floats(4, 1, 1, 1), padding=3),
            "must be positive",
        ),
        (
            lambda x: ops.conv_transpose2d(x, generate_floats(4, 1, 1, 1), output_padding=1),
            "below the",
        ),
        (lambda x: from_nchw(x, "NCHW88"), "multiple of 8"),
        (lambda x: to_nchw(x, "NCHW4"), "layout NCHWc4 requires rank 5"),
    ],
)
def test_invalid_arguments_raise_graph_error(build, message):
    with pytest.raises(mgekit.GraphError, match=message):
        build(create_image_input(1, 4, 5, 5))
