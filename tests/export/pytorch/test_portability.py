"""The generated module trains, changes its dtype, and returns its weights to the source."""

import runpy
import subprocess
import sys

import numpy as np
import pytest

import mgekit
from mgekit import ops, params
from mgekit.graph.nodes import apply
from mgekit.megengine import module as M
from onnx_cases import create_model

torch = pytest.importorskip("torch")
RANDOM = np.random.default_rng(0)
IMAGE_SHAPE = (1, 4, 8, 8)


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def convert_and_load(model, **options):
    mgekit.convert(model, "net.py", **options)
    return runpy.run_path("net.py")["load"]()


def create_array(*shape):
    return RANDOM.uniform(-1, 1, shape).astype(np.float32)


def build_model(build_output, dtype="float32"):
    return mgekit.Model([build_output(ops.input("x", dtype, IMAGE_SHAPE))])


def convolve(x):
    return ops.conv2d(x, ops.parameter(create_array(2, 4, 1, 1), "conv.weight"))


def multiply_quantized(x):
    weight = ops.constant(RANDOM.integers(-127, 128, (256, 3)), ops.quantized_dtype("qint8", 0.5))
    return ops.matmul(x.reshape(1, -1).astype(ops.quantized_dtype("qint8", 0.01)), weight).astype(
        "float32"
    )


BUILDERS = {
    "linspace": lambda x: convolve(x + ops.linspace(0, 1, ops.shape_of(x, 3))),
    "mask": lambda x: convolve((x > -2).astype("float32") * create_array(1, 4, 1, 1)),
    "warp": lambda x: convolve(ops.warp_perspective(x, np.eye(3, dtype="f4")[None], (6, 7))),
    "resize": lambda x: convolve(ops.interpolate(x, scale_factor=0.75, mode="nearest")),
}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
@pytest.mark.parametrize("name", BUILDERS)
def test_module_runs_in_another_dtype(name, dtype):
    shapes = None if name == "warp" else {"x": (1, 4, 8, "W")}
    net = convert_and_load(build_model(BUILDERS[name]), shapes=shapes, check=False)
    x, dtype = torch.from_numpy(create_array(*IMAGE_SHAPE)), getattr(torch, dtype)
    expected = net(x)
    torch.testing.assert_close(net.to(dtype)(x.to(dtype)), expected.to(dtype), atol=0.1, rtol=0)


def test_module_with_an_integer_input_runs_in_float16():
    net = convert_and_load(build_model(lambda x: convolve(x.astype("float32") / 255), "uint8"))
    assert net.half()(torch.ones(IMAGE_SHAPE, dtype=torch.uint8)).dtype == torch.float16


@pytest.mark.parametrize("build_output", [BUILDERS["linspace"], multiply_quantized])
def test_source_needs_no_float64(build_output, tmp_path):
    convert_and_load(build_model(build_output), shapes={"x": ("N", 4, 8, 8)})
    source_code = (tmp_path / "net.py").read_text()
    assert "float64" not in source_code and "double" not in source_code


def test_torch_export_traces_a_float_size_and_a_dynamic_resize():
    x = ops.input("x", "float32", IMAGE_SHAPE)
    warp = ops.warp_perspective(x, np.eye(3, dtype=np.float32)[None], (6, 7)).owner
    y = warp.copy([*warp.inputs[:2], ops.constant(np.float32([6, 7]))]).output
    model = mgekit.Model([ops.interpolate(y, ops.shape_of(x)[2:], mode="nearest")])
    net = convert_and_load(model, shapes={"x": (1, 4, 8, "W")}, readings={"*": "heuristic"})
    dynamic_shapes = [{3: torch.export.Dim.DYNAMIC}]
    program = torch.export.export(net, (torch.ones(IMAGE_SHAPE),), dynamic_shapes=dynamic_shapes)
    other = torch.from_numpy(create_array(1, 4, 8, 11))
    torch.testing.assert_close(program.module()(other), net(other))


def test_learnt_weights_from_onnx_are_parameters_and_grids_are_not():
    proto = create_model(
        "float[1,3,4,4] x",
        "centred = Sub(x, mean) c = Conv(centred, w, b) p = PRelu(c, slope) "
        "grid = Neg(steps) shifted = Add(p, grid) y = Conv(shifted, w2, b2)",
        mean=(3, 1, 1),
        w=(5, 3, 1, 1),
        b=(5,),
        slope=(5, 1, 1),
        steps=np.linspace(0, 1, 4, dtype=np.float32),
        w2=(1, 5, 1, 1),
        b2=(1,),
    )
    for node in proto.graph.node:  # names such as PyTorch's exporter writes
        for names in (node.input, node.output):
            names[:] = [f"/{name}" if name in ("grid", "mean") else name for name in names]
    proto.graph.initializer[0].name = "/mean"
    net = convert_and_load(mgekit.from_onnx(proto))
    assert sorted(parameter.numel() for parameter in net.parameters()) == [1, 5, 5, 5, 15]


def test_four_bit_convolution_is_exact_at_ties():
    activation = ops.quantized_dtype("quint4", 0.3, 0)
    weight = ops.constant(RANDOM.integers(-7, 8, (16, 4, 3, 3)), ops.quantized_dtype("qint4", 0.1))
    model = build_model(
        lambda x: apply(
            "ConvBias", [x.astype(activation), weight], params.ConvBias(), dtype=activation
        ).astype("float32")
    )
    x = create_array(*IMAGE_SHAPE) * 4
    actual = convert_and_load(model, check=False)(torch.from_numpy(x))
    np.testing.assert_array_equal(actual, mgekit.Session(model, backend="numpy")(x)[0])


def trace_layer(layer):
    network = M.Sequential(layer)
    network.eval()
    return mgekit.trace(lambda x: network(x), {"x": create_array(*IMAGE_SHAPE)})


def test_dropout_follows_the_mode_of_the_module():
    mgekit.save(trace_layer(M.Dropout(0.75)), "net.mge")
    net, x = convert_and_load("net.mge"), torch.ones(IMAGE_SHAPE)
    assert net(x).unique().tolist() == [1]
    assert net.train()(x).unique().tolist() == [0, 4]


@pytest.mark.parametrize(
    ("arguments", "expected_mean", "parameter_count"),
    [({"momentum": 0.99}, 0.01, 2), ({"freeze": True}, 0, 0)],
)
def test_batch_norm_trains_as_in_the_source(arguments, expected_mean, parameter_count):
    net = convert_and_load(trace_layer(M.BatchNorm2d(4, **arguments))).train()
    net(torch.ones(IMAGE_SHAPE))
    (mean,) = (x for key, x in net.state_dict().items() if key.endswith("running_mean"))
    np.testing.assert_allclose(mean, expected_mean, atol=1e-6)
    assert len(list(net.parameters())) == parameter_count


SOURCE_CODE = """
import megengine.module as M
class Net(M.Module):
    def __init__(self):
        super().__init__()
        self._conv = M.Conv2d(4, 4, 1, groups=2)
        self.bn = M.BatchNorm2d(4)
    def forward(self, x):
        return self.bn(self._conv(x))
"""


def test_trace_loads_the_state_dict_of_its_export(tmp_path):
    from safetensors.torch import save_file

    def run_trace(*arguments):
        command = [sys.executable, "-m", "mgekit", "trace", "source.py:Net", *arguments]
        subprocess.run([*command, "--shape", "x=1,4,8,8", "--no-check"], check=True)

    (tmp_path / "source.py").write_text(SOURCE_CODE)
    run_trace("net.py")
    net, x = runpy.run_path("net.py")["load"](), create_array(*IMAGE_SHAPE)
    save_file(net.state_dict(), "tuned.safetensors")
    run_trace("tuned.mge", "--weights", "tuned.safetensors")
    (actual,) = mgekit.Session(mgekit.load("tuned.mge"))(x)
    np.testing.assert_allclose(actual, net(torch.from_numpy(x)).detach(), atol=1e-5)
