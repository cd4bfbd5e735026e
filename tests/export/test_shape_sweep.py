"""A seeded sweep of shapes, for each operator whose indices depend on them."""

import functools
import runpy
import zlib

import numpy as np
import onnxruntime
import pytest

import mgekit
from mgekit import ops
from mgekit.megengine import functional as F

RUNTIMES = ["onnx", "pytorch", "torch_session"]
DYNAMIC_SHAPES = {"x": (1, 2, "H", "W"), "z": (1, 1, "P", "Q")}
#: Input and output widths at which PyTorch's own nearest resize selects other pixels.
NEAR_TIE_WIDTHS = [(14, 8), (14, 46), (26, 22), (2, 82)]
SAMPLE_COUNT = 25


def get_size(z):
    return ops.shape_of(z)[2:]


def build_scaled_resize(x, z):
    return ops.interpolate(x, scale_factor=(0.7, 1.3), mode="nearest")


def build_linspace_gather(x, z):
    indices = ops.linspace(0, ops.shape_of(x, 3) - 1, ops.shape_of(z, 3))
    return ops.take(x, indices.astype("int32"), 3)


#: Each builds an output from the image `x` and the shape of `z`.
BUILDERS = {
    "nearest": lambda x, z: ops.interpolate(x, get_size(z), mode="nearest"),
    "nearest_scaled": build_scaled_resize,
    "bilinear": lambda x, z: ops.interpolate(x, get_size(z)),
    "bilinear_aligned": lambda x, z: ops.interpolate(x, get_size(z), align_corners=True),
    "bicubic": lambda x, z: ops.interpolate(x, get_size(z), mode="bicubic"),
    "adaptive_max": lambda x, z: ops.adaptive_max_pool2d(x, 2),
    "adaptive_average": lambda x, z: ops.adaptive_avg_pool2d(x, 2),
    "max_pool": lambda x, z: ops.max_pool2d(x, 3, 2, 1),
    "average_pool": lambda x, z: ops.avg_pool2d(x, 3, 2, 2),
    "strided_conv": lambda x, z: ops.conv2d(x, np.ones((1, 2, 2, 2), "f4"), stride=3, padding=1),
    "reflect_pad": lambda x, z: ops.pad(x, [(0, 0), (0, 0), (1, 0), (1, 1)], mode="reflect"),
    "reversed_slice": lambda x, z: x[:, :, ::-2, ops.shape_of(x, 3) // 3 :: 2],
    "linspace_gather": build_linspace_gather,
    "mean_by_count": lambda x, z: ops.sum(x, 3) / ops.shape_of(x, 3).astype("float32"),
}


def load_runner(runtime, model, directory, shapes=None):
    """Return a function from the feeds of `model` to its first output on `runtime`."""
    if runtime == "onnx":
        proto = mgekit.to_onnx(model, shapes=shapes)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
        return lambda feeds: session.run(None, feeds)[0]
    torch = pytest.importorskip("torch")
    if runtime == "torch_session":
        session = mgekit.Session(model, backend="torch", shapes=shapes)
        return lambda feeds: session.run(feeds)[0]
    mgekit.convert(model, directory / "net.py", shapes=shapes, check=False)
    module = runpy.run_path(str(directory / "net.py"))["load"]()
    return lambda feeds: module(*map(torch.from_numpy, feeds.values())).detach().numpy()


@functools.cache
def build_case(name):
    """Return the model, and pairs of its feeds and its output on the NumPy reference."""
    x, z = ops.input("x", "float32", (1, 2, 6, 8)), ops.input("z", "float32", (1, 1, 12, 16))
    model = mgekit.Model({"y": BUILDERS[name](x, z)})
    rng, samples = np.random.default_rng(zlib.crc32(name.encode())), []
    reference = mgekit.Session(model, backend="numpy")
    for width, other_width in [*NEAR_TIE_WIDTHS, *rng.integers(2, 49, (SAMPLE_COUNT, 2))]:
        height, other_height = rng.integers(2, 12, 2)
        shapes = {"x": (1, 2, height, width), "z": (1, 1, other_height, other_width)}
        feeds = {v.name: rng.standard_normal(shapes[v.name], np.float32) for v in model.inputs}
        samples.append((feeds, reference.run(feeds)[0]))
    return model, samples


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("name", BUILDERS)
def test_dynamic_export_matches_at_every_shape(name, runtime, tmp_path):
    model, samples = build_case(name)
    shapes = {var.name: DYNAMIC_SHAPES[var.name] for var in model.inputs}
    run_export = load_runner(runtime, model, tmp_path, shapes)
    for feeds, expected in samples:
        description = str([array.shape for array in feeds.values()])
        np.testing.assert_allclose(run_export(feeds), expected, 1e-4, 1e-4, err_msg=description)


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize(("width", "new_width"), NEAR_TIE_WIDTHS)
def test_static_nearest_resize_selects_the_same_pixels(width, new_width, runtime, tmp_path):
    x = ops.input("x", "float32", (1, 1, 1, width))
    model = mgekit.Model({"y": ops.interpolate(x, (1, new_width), mode="nearest")})
    feeds = {"x": np.arange(width, dtype=np.float32).reshape(x.shape)}
    (expected,) = mgekit.Session(model, backend="numpy").run(feeds)
    np.testing.assert_array_equal(load_runner(runtime, model, tmp_path)(feeds), expected)


@pytest.mark.parametrize("runtime", ["onnx", "pytorch"])
@pytest.mark.parametrize("shapes", [None, {"x": ("N", 8)}])
def test_export_rejects_another_value_of_a_static_dimension(shapes, runtime, tmp_path):
    x = ops.input("x", "float32", (1, 8))
    model = mgekit.Model({"y": ops.sum(x, 1) / ops.shape_of(x, 1).astype("float32")})
    run_export = load_runner(runtime, model, tmp_path, shapes)
    with pytest.raises(Exception, match=r"x must have the shape|invalid dimensions"):
        run_export({"x": np.ones((1, 16), np.float32)})


def trace_guarded_model():
    def double_if_short(x):
        return F.relu(x) * (2 if x.shape[1] < 10 else 3)

    shapes = {"x": ("N", "T")}
    return mgekit.trace(double_if_short, {"x": np.ones((2, 4), np.float32)}, shapes=shapes), shapes


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_dynamic_export_keeps_its_shape_guards(runtime, tmp_path):
    model, shapes = trace_guarded_model()
    run_export = load_runner(runtime, model, tmp_path, shapes)
    assert run_export({"x": np.ones((3, 9), np.float32)}).tolist() == [[2] * 9] * 3
    with pytest.raises(Exception, match=r"(?i)shape"):
        run_export({"x": np.ones((3, 10), np.float32)})


def test_guarded_onnx_output_keeps_its_dimension_names():
    model, shapes = trace_guarded_model()
    (output,) = mgekit.to_onnx(model, shapes=shapes).graph.output
    assert [dim.dim_param for dim in output.type.tensor_type.shape.dim] == ["N", "T"]
