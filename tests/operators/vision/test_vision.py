"""Image operator tests beyond the random cases: errors, exported nodes and known values."""

import numpy as np
import pytest

import megengine_reference
import mgekit
from harness import run
from mgekit import ops, params
from mgekit.graph.nodes import Operator, apply

BACKENDS = pytest.mark.parametrize("backend", ["numpy", "onnxruntime"])
IMAGE = np.random.default_rng(0).normal(size=(2, 3, 8, 8)).astype("float32")
IDENTITY_MATRICES = np.tile(np.eye(3, dtype="float32"), (2, 1, 1))
REGIONS = np.array([[0, 1, 1, 6, 5], [1, -2, 0, 4, 9]], "float32")


def create_image_input():
    return ops.input("x", "float32", IMAGE.shape)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: ops.max_pool2d(x, 9), "does not fit"),
        (lambda x: ops.max_pool2d(x, 2, 0), "must be positive, got 0"),
        (lambda x: ops.max_pool2d(x, 2, 1, 2), "padding must be less than the window"),
        (lambda x: ops.max_pool2d(x, (1, 2, 3)), "a pair"),
        (lambda x: ops.max_pool2d(x.astype("int32"), 2), "int8 or quantized, got int32"),
        (lambda x: ops.adaptive_avg_pool2d(x, 9), "at most the input size 8, got 9"),
        (lambda x: ops.interpolate(x), "exactly one of size and scale_factor"),
        (lambda x: ops.interpolate(x, (0, 2)), "must not be empty"),
        (lambda x: ops.interpolate(x, 4, mode="trilinear"), "rank 5"),
        (lambda x: ops.warp_perspective(x, IDENTITY_MATRICES[:1], (2, 2)), "shapes of mat"),
        (
            lambda x: ops.warp_perspective(x, IDENTITY_MATRICES, (2, 2), interp_mode="cubic"),
            "got CUBIC",
        ),
        (
            lambda x: ops.warp_perspective(x, IDENTITY_MATRICES, (2, 2), None, "transparent"),
            "border mode",
        ),
        (lambda x: ops.remap(x, np.zeros((2, 4, 4, 3))), "3 and 2"),
        (lambda x: ops.roi_align(x, REGIONS[:, 1:], 2), "4 and 5"),
        (lambda x: ops.cvt_color(x, "RGB2GRAY"), "8 and 3"),
        (lambda x: ops.local_response_norm(x, 4), "must be odd"),
        (lambda x: ops.correlation(x, x, 1, 10**6, pad_size=10**6), "max_displacement"),
        (lambda x: ops.sliding_window_transpose(ops.sliding_window(x, 3), 9, 3), "of the windows"),
    ],
)
def test_invalid_arguments_raise_graph_error(build, message):
    with pytest.raises(mgekit.GraphError, match=message):
        build(create_image_input())


@BACKENDS
@pytest.mark.parametrize("batch", [-1, 2])
@pytest.mark.parametrize("mode", ["average", "max"])
@pytest.mark.parametrize("pool", [ops.roi_align, ops.roi_pooling])
def test_out_of_range_roi_batch_index_raises(pool, mode, batch, backend):
    y = pool(create_image_input(), ops.input("rois", "float32", (1, 5)), 2, mode)
    with pytest.raises(mgekit.RunError):
        run([y], {"x": IMAGE, "rois": np.array([[batch, 0, 0, 3, 3]], "float32")}, backend)


@BACKENDS
def test_empty_regions_and_boxes_produce_empty_outputs(backend):
    x, rois = create_image_input(), ops.input("rois", "float32", (4, 5))
    pools = [ops.roi_align, ops.roi_pooling]
    ys = [pool(x, rois, 2, mode) for pool in pools for mode in ("average", "max")]
    ys.append(ops.nms(rois[:, 1:], rois[:, 0], 0.5, 3))
    results = run(ys, {"x": IMAGE, "rois": REGIONS[:0]}, backend)
    assert [y.shape for y in results] == [(0, 3, 2, 2)] * 4 + [(0,)]


@BACKENDS
def test_box_with_swapped_corners_is_empty(backend):
    boxes = np.array([[[0, 0, 2, 2], [2, 0, 0, 2], [0, 0, 2, 2]]], "float32")
    op = Operator("NMSKeep", [ops.input("b", "float32", boxes.shape)], [params.NMSKeep(0.5, 3)])
    indices, counts = run(list(op.outputs), {"b": boxes}, backend)
    assert (indices.tolist(), counts.tolist()) == ([[0, 1, 1]], [2])


@BACKENDS
def test_nearest_resize_divides_in_float32(backend):
    row = np.arange(49, dtype="float32").reshape(1, 1, 1, 49)
    x, sizes = ops.input("x", "float32", row.shape), range(7, 85, 7)
    ys = [ops.interpolate(x, (1, size), mode="nearest") for size in sizes]
    for size, y in zip(sizes, run(ys, {"x": row}, backend)):
        scale = np.float32(size) / np.float32(49)
        np.testing.assert_array_equal(y.ravel(), np.floor(np.arange(size, dtype="float32") / scale))


@BACKENDS
def test_opencv_nearest_resize_multiplies_in_float64(backend):
    row = np.arange(49, dtype="float32").reshape(1, 1, 49, 1)
    inputs = [ops.input("x", "float32", row.shape), ops.constant([1, 63])]
    (y,) = run([apply("Resize", inputs, params.Resize("NEAREST", "NHWC"))], {"x": row}, backend)
    np.testing.assert_array_equal(y.ravel(), np.floor(np.arange(63) * (1 / (63 / 49))))


@BACKENDS
def test_distant_point_reads_the_replicated_edge(backend):
    y = ops.remap(create_image_input(), np.tile([1e12, -1e12], (2, 1, 1, 1)))
    np.testing.assert_allclose(run([y], {"x": IMAGE}, backend)[0], IMAGE[:, :, :1, -1:], 1e-6)


@BACKENDS
def test_opencv_warp_rounds_ties_to_even(backend):
    row = np.arange(6, dtype="float32").reshape(1, 1, 6, 1)
    shift = [[[1, 0, 0.5], [0, 1, 0], [0, 0, 1]]]
    x = ops.input("x", "float32", row.shape)
    y = ops.warp_perspective(x, shift, (1, 4), format="NHWC", interp_mode="nearest")
    assert run([y], {"x": row}, backend)[0].ravel().tolist() == [0, 2, 2, 4]


def test_opencv_warp_has_a_gradient_for_its_matrix():
    ramp = np.tile(np.arange(8, dtype="float32").reshape(1, 1, 8, 1), (1, 8, 1, 1))
    mat = ops.parameter([[[1, 0, 0.3], [0, 1, 0.3]]], "mat")
    (gradient,) = run(mgekit.grad(ops.warp_affine(ramp, mat, (2, 2)), [mat]))
    np.testing.assert_allclose(gradient, [[[2, 2, 4], [0, 0, 0]]], atol=1e-5)


@pytest.mark.parametrize(
    ("build", "sizes", "node"),
    [
        (lambda x: ops.adaptive_avg_pool2d(x, 1), "NHW", "GlobalAveragePool"),
        (lambda x: ops.adaptive_max_pool2d(x, 1), "NHW", "GlobalMaxPool"),
        (lambda x: ops.avg_pool2d(x, 8), ("N", 8, 8), "GlobalAveragePool"),
        (lambda x: ops.max_pool2d(x, 3, 2, 1), "NHW", "MaxPool"),
        (lambda x: ops.interpolate(x, scale_factor=2), "NHW", "Resize"),
        (lambda x: ops.interpolate(x, 13, align_corners=True), (2, 8, 8), "Resize"),
        (ops.local_response_norm, "NHW", "LRN"),
    ],
)
def test_common_forms_export_as_one_node(build, sizes, node):
    n, height, width = sizes
    proto = mgekit.to_onnx(
        mgekit.Model([build(create_image_input())]), shapes={"x": [n, 3, height, width]}
    )
    assert [onnx_node.op_type for onnx_node in proto.graph.node] == [node]


def build_losses(x):
    size = ops.constant([5, 11])
    return [
        ops.max_pool2d(x, 3, 2, 1),
        ops.avg_pool2d(x, 3, 2, 1),
        ops.adaptive_max_pool2d(x, 3),
        ops.interpolate(x, size, mode="bicubic"),
        ops.interpolate(x, size, align_corners=True),
        apply("Resize", [x.transpose(0, 2, 3, 1), size], params.Resize("AREA", "NHWC")),
        ops.remap(x, x[:, :2].transpose(0, 2, 3, 1) * 3),
        ops.roi_align(x, REGIONS, 2),
        ops.roi_align(x, REGIONS, 2, "max"),
        ops.roi_pooling(x, REGIONS, 2),
        ops.correlation(x, x * x, pad_size=1),
        ops.local_response_norm(x, alpha=0.3),
    ]


def build_gradient_models():
    x = create_image_input()
    return [mgekit.Model(mgekit.grad(ops.sin(y), [x])) for y in build_losses(x)]


def test_gradients_accept_other_input_shapes():
    other = np.random.default_rng(1).normal(size=(3, 3, 7, 10)).astype("float32")
    x = ops.input("x", "float32", other.shape)
    for model, y in zip(build_gradient_models(), build_losses(x)):
        (expected,) = run(mgekit.grad(ops.sin(y), [x]), {"x": other})
        np.testing.assert_array_equal(run(model, {"x": other})[0], expected)


@pytest.mark.megengine
def test_gradient_graphs_match_megengine():
    models = build_gradient_models()
    for model, outcome in zip(
        models, megengine_reference.run_in_megengine([(m, {"x": IMAGE}) for m in models])
    ):
        assert not isinstance(outcome, str), outcome
        np.testing.assert_allclose(outcome[0], run(model, {"x": IMAGE})[0], 1e-4, 1e-4)
