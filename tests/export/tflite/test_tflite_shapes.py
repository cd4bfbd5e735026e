"""A TFLite file is right at every input shape that it accepts."""

import numpy as np
import pytest

import mgekit
from harness import run
from mgekit import ops
from mgekit.export.tflite import export_tflite
from mgekit.operators.control.shape_guards import ShapeGuard, build_violation_flag, guard_output

litert = pytest.importorskip("ai_edge_litert.interpreter")
SHAPE_COUNT = 12


def generate_array(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def create_runner(model, shapes=None):
    """Return the signature runner, which resizes an input to any shape."""
    interpreter = litert.Interpreter(model_content=export_tflite(model, shapes).content)
    runner = interpreter.get_signature_runner()
    return lambda **feeds: runner(**feeds)["y"]


def assert_matches_numpy(runner, model, **feeds):
    (expected,) = run(model, feeds)
    shapes = str([array.shape for array in feeds.values()])
    np.testing.assert_allclose(runner(**feeds), expected, 1e-4, 1e-4, err_msg=shapes, strict=True)


def resize_like(x, z, **options):
    return ops.interpolate(x, ops.shape_of(z)[2:], **options)


def transpose_convolve(x, filter_shape, **options):
    return ops.conv_transpose2d(x, generate_array(*filter_shape), **options)


#: Functions of two images with independent heights and widths.
SWEPT_OPERATORS = {
    "nearest": lambda x, z: resize_like(x, z, mode="nearest"),
    "nearest_factor_41": lambda x, z: ops.interpolate(x, scale_factor=(3, 41), mode="nearest"),
    "nearest_fixed_size": lambda x, z: ops.interpolate(x, (23, 46), mode="nearest"),
    "bilinear": resize_like,
    "bilinear_fraction": lambda x, z: ops.interpolate(x, scale_factor=0.7),
    "bilinear_align_corners": lambda x, z: resize_like(x, z, align_corners=True),
    "bicubic": lambda x, z: resize_like(x, z, mode="bicubic"),
    "strided_convolution": lambda x, z: ops.conv2d(
        x, generate_array(2, 4, 3, 3), stride=2, padding=1
    ),
    "transposed_convolution": lambda x, z: transpose_convolve(x, (4, 2, 3, 3), stride=2, padding=1),
    "grouped_transposed_convolution": lambda x, z: transpose_convolve(
        x, (2, 2, 3, 4, 4), stride=(2, 3), padding=1, groups=2
    ),
    "max_pool": lambda x, z: ops.max_pool2d(x, 3, 2, 1),
    "average_pool": lambda x, z: ops.avg_pool2d(x, 3, 1, 1),
    "reversed_slice": lambda x, z: x[:, :, ::-3, -2:0:-2],
    "computed_slice": lambda x, z: x[:, :, ops.shape_of(x, 2) // 3 :, : ops.shape_of(x, 3) // 2],
    "reflected_padding": lambda x, z: ops.pad(x, [(0, 0), (0, 0), (2, 1), (0, 3)], "reflect"),
    "rank_7_broadcast": lambda x, z: ops.sum(
        ops.softmax(ops.expand_dims(x, (1, 4, 6)) * ops.expand_dims(z[0], (0, 2, 3, 5)), 1), (1, 4)
    ),
}


@pytest.mark.parametrize("name", SWEPT_OPERATORS)
def test_dynamic_export_matches_numpy_at_seeded_shapes(name):
    x, z = (ops.input(input_name, "float32", (1, 4, 8, 8)) for input_name in "xz")
    model = mgekit.Model({"y": SWEPT_OPERATORS[name](x, z)})
    names = [var.name for var in model.inputs]
    runner = create_runner(model, {n: (1, 4, f"{n}_height", f"{n}_width") for n in names})
    random = np.random.default_rng(0)
    max_dim = 12 if name == "rank_7_broadcast" else 48
    for seed in range(SHAPE_COUNT):
        feeds = {n: generate_array(1, 4, *random.integers(5, max_dim, 2), seed=seed) for n in names}
        assert_matches_numpy(runner, model, **feeds)


def build_nearest_model(old_width, new_width):
    x = ops.input("x", "float32", (1, 1, 1, old_width))
    z = ops.input("z", "float32", (1, 1, 1, new_width))
    return mgekit.Model({"y": resize_like(x, z, mode="nearest")})


def test_dynamic_nearest_resize_reads_the_same_pixels_for_every_width_pair():
    runner = create_runner(build_nearest_model(8, 16), {n: (1, 1, 1, n) for n in "xz"})
    for old, new in np.ndindex(48, 48):
        x, z = (np.arange(width + 1, dtype="float32").reshape(1, 1, 1, -1) for width in (old, new))
        expected = np.floor(z / (np.float32(new + 1) / np.float32(old + 1)))
        assert np.array_equal(runner(x=x, z=z), expected), (old + 1, new + 1)


@pytest.mark.parametrize(("old_width", "new_width"), [(14, 8), (2, 82), (26, 22), (8, 12)])
def test_static_nearest_resize_reads_the_same_pixels(old_width, new_width):
    model = build_nearest_model(old_width, new_width)
    feeds = {"x": generate_array(1, 1, 1, old_width), "z": generate_array(1, 1, 1, new_width)}
    assert_matches_numpy(create_runner(model), model, **feeds)


@pytest.mark.parametrize("dtype", ["float32", "int32", "uint8", "float16"])
@pytest.mark.parametrize("shape", [(1, 16, 4), (1, 4, 8), (8, 1, 4), (1, 1, 4), (2, 8, 4)])
def test_static_export_fails_at_another_shape(shape, dtype):
    x = ops.input("x", dtype, (1, 8, 4))
    model = mgekit.Model({"y": ops.sum(x.astype("float32"), 1) / ops.shape_of(x, 1)})
    runner = create_runner(model)
    assert_matches_numpy(runner, model, x=np.ones(x.shape, dtype))
    with pytest.raises(RuntimeError):
        runner(x=np.ones(shape, dtype))


@pytest.mark.parametrize(
    ("x_shape", "z_shape"), [((3, 5), (3, 2)), ((3, 4), (3, 6)), ((3, 4), (1, 2))]
)
def test_static_and_shared_dimensions_of_a_dynamic_export_are_checked(x_shape, z_shape):
    x, z = ops.input("x", "float32", (1, 4)), ops.input("z", "float32", (1, 2))
    model = mgekit.Model({"y": x * ops.shape_of(x, 1) * ops.shape_of(z, 1)})
    shapes = {"x": ("N", 4), "z": ("N", 2)}
    runner = create_runner(model, shapes)
    assert_matches_numpy(runner, model, x=generate_array(3, 4), z=generate_array(3, 2))
    with pytest.raises(RuntimeError):
        runner(x=generate_array(*x_shape), z=generate_array(*z_shape))


@pytest.mark.parametrize("trailing_dims", [(), (3,), (3, 2, 2)])
def test_shape_guard_fails_at_another_shape(trailing_dims):
    x = ops.input("x", "float32", (2, *trailing_dims))
    guard = ShapeGuard(ops.shape_of(x, 0) < 4, "x.shape[0] < 4", "net.py:1")
    y = guard_output(x + 1, build_violation_flag([guard]), [None, *trailing_dims])
    model = mgekit.Model({"y": y})
    runner = create_runner(model, {"x": ("N", *trailing_dims)})
    assert_matches_numpy(runner, model, x=generate_array(3, *trailing_dims))
    with pytest.raises(RuntimeError):
        runner(x=generate_array(4, *trailing_dims))


RANK_7_OPERATORS = {
    "activation": lambda x: ops.tanh(ops.relu(x)),
    "alternating_broadcast": lambda x: ops.maximum(x, generate_array(1, 2, 1, 2, 1, 2, 1)),
    "softmax": lambda x: ops.softmax(x, 2),
    "mean": lambda x: ops.mean(x, (1, 4)),
    "transpose": lambda x: x.transpose(6, 4, 2, 0, 5, 3, 1),
    "slice": lambda x: x[:, 1:, :, :, ::-1],
    "concat": lambda x: ops.concat([x, x * 2], 3),
    "pad": lambda x: ops.pad(x, [(0, 0), (1, 0), *[(0, 0)] * 4, (0, 2)]),
    "argmax": lambda x: ops.argmax(x, 2),
    "cumsum": lambda x: ops.cumsum(x, 2),
    "broadcast_to": lambda x: ops.broadcast_to(x[:, :1], ops.shape_of(x)),
}


@pytest.mark.parametrize("batch", [2, "N"])
@pytest.mark.parametrize("name", RANK_7_OPERATORS)
def test_rank_7_operator_matches_numpy(name, batch):
    x = ops.input("x", "float32", (2, 2, 3, 2, 3, 2, 2))
    model = mgekit.Model({"y": RANK_7_OPERATORS[name](x)})
    runner = create_runner(model, {"x": (batch, *x.shape[1:])})
    assert_matches_numpy(runner, model, x=generate_array(3 if batch == "N" else 2, *x.shape[1:]))


def test_example_shape_is_the_default_shape():
    x = ops.input("x", "float32", (2, 4, 8, 12))
    model = mgekit.Model({"y": ops.conv2d(x, generate_array(3, 4, 4, 4), stride=4)})
    content = export_tflite(model, {"x": ("N", 4, "H", "W")}, nhwc=True).content
    interpreter = litert.Interpreter(model_content=content)
    interpreter.allocate_tensors()
    assert interpreter.get_input_details()[0]["shape"].tolist() == [2, 8, 12, 4]
    assert interpreter.get_output_details()[0]["shape"].tolist() == [2, 2, 3, 3]


def test_matrix_inverse_pivots_and_rejects_a_singular_matrix():
    model = mgekit.Model({"y": ops.matinv(ops.input("x", "float32", (1, 3, 3)))})
    runner = create_runner(model)
    assert_matches_numpy(runner, model, x=np.float32([[[0, 2, 1], [1e-9, 0, 3], [4, 1, 0]]]))
    with pytest.raises(RuntimeError):
        runner(x=np.float32([[[1, 2, 3], [4, 5, 6], [7, 8, 9]]]))
