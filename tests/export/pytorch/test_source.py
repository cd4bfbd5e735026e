import ast
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import mgekit
import networks
from harness import load_all_cases
from megengine_reference import run_in_megengine
from mgekit import ops
from mgekit.export.pytorch import operator_table

torch = pytest.importorskip("torch")
RANDOM = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def convert_and_load(model, **options):
    mgekit.convert(model, "net.py", **options)
    return runpy.run_path("net.py")["load"]()


def create_weight(name, *shape):
    return ops.parameter(RANDOM.uniform(0.1, 1, shape).astype("f4"), name)


def build_block(x, name, in_channels, out_channels):
    filters = create_weight(f"{name}.conv.weight", 2, out_channels // 2, in_channels // 2, 3, 3)
    x = ops.conv2d(x, filters, padding=1, groups=2) + create_weight(
        f"{name}.conv.bias", 1, out_channels, 1, 1
    )
    parts = ("running_mean", "running_var", "weight", "bias")
    return ops.relu(
        ops.batch_norm(x, *(create_weight(f"{name}.bn.{p}", 1, out_channels, 1, 1) for p in parts))
    )


def build_small_network():
    x = build_block(ops.input("x", "float32", (1, 4, 6, 6)), "layers.0", 4, 6)
    x = ops.mean(build_block(x, "layers.2", 6, 8), (2, 3))
    return mgekit.Model(
        {"y": ops.linear(x, create_weight("fc.weight", 3, 8), create_weight("fc.bias", 3))}
    )


def test_layers_keep_their_keys_and_blocks_share_a_class():
    model = build_small_network()
    net = convert_and_load(model, shapes={"x": ["N", 4, "H", "W"]})
    keys = {key for key in net.state_dict() if not key.endswith("num_batches_tracked")}
    assert keys == set(mgekit.load_weights("net.safetensors"))
    assert keys == {var.name for op in model.operators for var in op.outputs if var.name} - {"x"}
    assert type(net.layers[0]) is type(net.layers[2]) is not torch.nn.Module
    assert (net.layers[2].conv.groups, net.layers[2].conv.weight.shape) == (2, (8, 3, 3, 3))
    assert isinstance(net.fc, torch.nn.Linear)
    assert not net.training


def test_trained_weights_load_back_into_the_model():
    model, x = build_small_network(), torch.rand(5, 4, 6, 6)
    net = convert_and_load(model, shapes={"x": ["N", 4, 6, 6]})
    before = net(x)
    net.train()(x).square().sum().backward()
    assert all(parameter.grad is not None for parameter in net.parameters())
    torch.optim.SGD(net.parameters(), lr=0.01).step()
    after = net.eval()(x)
    assert net.layers[0].bn.num_batches_tracked == 1
    assert not torch.allclose(before, after)
    mgekit.convert(model, "tuned.mge", weights=net.state_dict())
    (y,) = mgekit.Session(mgekit.load("tuned.mge")).run({"x": x.numpy()})
    np.testing.assert_allclose(y, after.detach(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"fc.bias": np.ones(3), "head.bias": np.ones(3)}, "no weight for 'head.bias'"),
        ({"fc.weight": np.ones((8, 3))}, "has the shape"),
        ({"fc.bias": np.full(3, np.nan)}, "NaN"),
    ],
)
def test_mismatched_weights_are_rejected(weights, message):
    with pytest.raises(mgekit.InputError, match=message):
        mgekit.convert(build_small_network(), "tuned.mge", weights=weights)
    assert not Path("tuned.mge").exists()


def test_module_supports_torch_export_and_device_transfer():
    x = ops.input("x", "float32", (2, 4, 6, 6))
    y = ops.interpolate(build_block(x, "stem", 4, 4), scale_factor=2).reshape(
        ops.shape_of(x, 0), 4, -1
    )
    ramp = ops.arange(ops.shape_of(y, 2)).astype("float32")
    net = convert_and_load(
        mgekit.Model({"y": y * ramp + np.float32([[1], [2], [3], [4]])}),
        shapes={"x": ["N", 4, "H", 6]},
    )
    dynamic_dims = {0: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC}
    program = torch.export.export(net, (torch.rand(2, 4, 6, 6),), dynamic_shapes=(dynamic_dims,))
    other = torch.rand(3, 4, 9, 6)
    torch.testing.assert_close(program.module()(other), net(other))
    assert net.to("meta")(other.to("meta")).shape == (3, 4, 216)


@pytest.mark.parametrize(
    "name",
    [
        'a"\nprint(1)#',
        "class.def",
        "forward.weight",
        "_modules.x",
        "0.weight",
        "a.1",
        "w",
        "w.inner",
        "a.999999999.weight",
        "constant1",
        "$v0",
        "torch",
        "self",
        "权重",
        "F",
    ],
)
def test_tensor_name_cannot_inject_code(name):
    assert list_called_functions(name) == list_called_functions("data")


def list_called_functions(name):
    """Return the global functions that the source calls, if `name` names a model's tensors."""
    x = ops.input(name, "float32", (2, 3))
    y = ops.linear(x, create_weight(name, 3, 3)) * create_weight("w", 3) + [1, 2, 3]
    convert_and_load(mgekit.Model({name: y}))
    nodes = ast.walk(ast.parse(Path("net.py").read_text("utf-8")))
    callees = [node.func for node in nodes if isinstance(node, ast.Call)]
    return {callee.id for callee in callees if isinstance(callee, ast.Name)}


@pytest.mark.parametrize("name", networks.CASES)
def test_network_outputs_match_megengine(name):
    model, (inputs, expected) = networks.load_network(name), next(networks.load_samples(name))
    net = convert_and_load(model, shapes={n: x.shape for n, x in inputs.items()}, check=False)
    outputs = net(*(torch.from_numpy(inputs[var.name]) for var in model.inputs))
    outputs = outputs if isinstance(outputs, tuple) else [outputs]
    networks.assert_outputs_match(name, [x.detach().numpy() for x in outputs], expected)


@pytest.mark.parametrize(
    "case", [c for c in load_all_cases() if not c.not_exported], ids=lambda c: c.name
)
def test_exportable_operator_passes_verification(case):
    model, feeds = case.draw(0)[:2]
    inputs = {var.name: feeds[var.name] for var in model.inputs if var.name in feeds}
    assert mgekit.convert(model, "net.py", inputs=inputs).runs


def test_unsupported_operator_is_reported_and_no_file_is_written():
    x = ops.input("x", "float32", (3, 3))
    with pytest.raises(mgekit.UnsupportedError, match=r"cannot express 1 x SVD \(PyTorch .* 's'"):
        mgekit.convert(mgekit.Model({"s": ops.svd(x)[1]}), "net.py")
    assert not list(Path().iterdir())


def test_mismatch_names_the_tensor_and_preserves_existing_files(monkeypatch):
    activation = ops.tanh(ops.input("x", "float32", (2, 3)) + 1)
    model = mgekit.Model({"y": activation * create_weight("w", 3)})
    model = mgekit.rename(model, {activation: "activation"})
    mgekit.convert(model, "net.py")
    old_files = {path.name: path.read_bytes() for path in Path().iterdir()}
    monkeypatch.setitem(operator_table._TEMPLATES, "Tanh", "{0}.sigmoid()")
    with pytest.raises(mgekit.RunError, match="first in 'activation'"):
        mgekit.convert(model, "net.py")
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == old_files


def test_only_verification_requires_pytorch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(mgekit.UnsupportedError, match=r"mgekit\[torch\].*check=False"):
        mgekit.convert(build_small_network(), "net.py")
    assert not list(Path().iterdir())
    assert mgekit.convert(build_small_network(), "net.py", check=False).files == (
        "net.py",
        "net.safetensors",
    )


@pytest.mark.parametrize("use_megengine", [False, pytest.param(True, marks=pytest.mark.megengine)])
def test_training_example_improves_accuracy(use_megengine):
    namespace = runpy.run_path(str(networks.DIGITS.parent / "train_in_pytorch.py"))
    assert namespace["before"] < 0.6 < 0.8 < namespace["after"]
    runs = [(mgekit.load("tuned.mge"), {"data": namespace["images"].numpy()})]
    (actual,) = run_in_megengine(runs)[0] if use_megengine else [namespace["mge_scores"]]
    np.testing.assert_allclose(actual, namespace["scores"], atol=1e-4)
