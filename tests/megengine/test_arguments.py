"""Devices, formats, compute modes and symbolic shapes, and the errors for invalid arguments."""

import copy
import io
import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import megengine_reference
import mgekit
from mgekit.megengine import Parameter, Tensor, amp, autodiff, config, jit, load, optimizer, save
from mgekit.megengine import functional as F
from mgekit.megengine import module as M
from mgekit.megengine.core.ops import builtin
from mgekit.megengine.random import RNG

X = np.arange(6, dtype="float32").reshape(2, 3)

#: Each expression, with the class that it raises in MegEngine.
INVALID_CALLS = {
    "F.where(x, x, x)": "ValueError",
    "F.where(x > 0, x, 0)": "TypeError",
    "F.where(x.numpy() > 0, x, x)": "TypeError",
    "x + None": "TypeError",
    "x & x": "TypeError",
    "x + x.T": "RuntimeError",
    "x.reshape(2, 2)": "RuntimeError",
    "x[..., ...]": "IndexError",
    "x[0, 0, 0]": "RuntimeError",
    "x[0.5]": "RuntimeError",
    "x.__setitem__(slice(None), Tensor([1.0, 2.0]))": "ValueError",
    "x.sum((1, -1))": "AssertionError",
    "x.max(keepdims=True)": "AssertionError",
    "F.argmax(x, keepdims=True)": "AssertionError",
    "F.tile(x, (2,))": "AssertionError",
    "x.to('disk0')": "ValueError",
    "Tensor([1], device='disk0')": "RuntimeError",
    "Tensor(x, dtype='int32')": "RuntimeError",
    "Tensor(x.to('cpu0'), device='cpu1')": "RuntimeError",
    "Tensor([1], format='hwc')": "RuntimeError",
    "Tensor([1], format='nhwc')": "RuntimeError",
    "F.clip(x)": "AssertionError",
    "F.gather(x, 0, Tensor([0]))": "ValueError",
    "F.concat([x.to('cpu0'), x.to('cpu1')])": "ValueError",
    "F.conv2d(image, image, compute_mode='fast')": "RuntimeError",
    "F.matmul(x.astype(dtype.qint8(0.1)), x.T)": "RuntimeError",
    "F.vision.interpolate(image, 2, mode='linear')": "AssertionError",
    "builtin.Elemwise(mode='add', axis=1)": "TypeError",
    "GradManager().attach(Tensor([1]))": "AssertionError",
    "setattr(M.Identity(), 'weights', {0: x})": "AssertionError",
    "megengine.load(io.BytesIO(), map_location=0)": "AssertionError",
}
ERROR_SCRIPT = """
import io, json, sys
import megengine, megengine.functional as F, megengine.module as M
from megengine import Tensor
from megengine.autodiff import GradManager
from megengine.core.ops import builtin
from megengine.core.tensor import dtype

x, image = F.ones((2, 3)), F.ones((1, 1, 2, 2))
mismatches = []
for expression, class_name in json.loads(sys.argv[1]).items():
    try:
        eval(expression)
        mismatches.append((expression, None))
    except Exception as error:
        if not isinstance(error, eval(class_name)):
            mismatches.append((expression, repr(error)[:200]))
assert not mismatches, mismatches
"""
PICKLE_SCRIPT = """
import pickle, sys, megengine
weight = megengine.Parameter([1.0, 2.0], device="cpu1")
weight.qparams.scale = megengine.Tensor(0.5)
with open(sys.argv[1], "wb") as file:
    pickle.dump([weight, megengine.Tensor(3)], file)
"""
UNPICKLE_SCRIPT = """
import pickle, sys, megengine
with open(sys.argv[1], "rb") as file:
    weight, scalar = pickle.load(file)
assert type(weight) is megengine.Parameter and weight.tolist() == [1, 2]
assert str(weight.device) == "cpu1:0" and weight.qparams.scale.item() == 0.5
assert scalar.shape == () and scalar.item() == 3
"""


def run_script(directory, source, argument, is_reference):
    (path := directory / "script.py").write_text(source)
    command, environment = [sys.executable, "-m", "mgekit.megengine"], dict(os.environ)
    if is_reference:
        command = [megengine_reference.PYTHON]
        environment.pop("PYTHONPATH", None)
    subprocess.run([*command, path, argument], env=environment, check=True, timeout=120)


@pytest.mark.parametrize("is_reference", [False, pytest.param(True, marks=pytest.mark.megengine)])
def test_invalid_calls_raise_megengines_classes(tmp_path, is_reference):
    run_script(tmp_path, ERROR_SCRIPT, json.dumps(INVALID_CALLS), is_reference)


@pytest.mark.megengine
def test_pickle_loads_megengines_tensors(tmp_path):
    run_script(tmp_path, PICKLE_SCRIPT, tmp_path / "tensors.pkl", is_reference=True)
    run_script(tmp_path, UNPICKLE_SCRIPT, tmp_path / "tensors.pkl", is_reference=False)


def test_pickle_keeps_the_device_and_the_qparams():
    tensor = Parameter(X, device="cpu1")
    tensor.qparams.scale = 0.5
    loaded = pickle.loads(pickle.dumps(tensor))
    assert (type(loaded), loaded.device, loaded.qparams.scale) == (Parameter, "cpu1", 0.5)
    assert_array_equal(loaded, X)


@pytest.mark.parametrize(
    "create_tensor",
    [
        lambda: Tensor(X, device="cpu1"),
        lambda: copy.deepcopy(Parameter(Tensor(X, device="cpu1"))),
        lambda: (Tensor(X, device="cpu1") * 2).sum(0)[1:],
        lambda: Tensor(X, device="cpu2").to("cpu1"),
        lambda: F.copy(Tensor(X) + 1, "cpu1"),
        lambda: F.zeros(2, device="cpu1"),
        lambda: F.arange(3, device="cpu1"),
        lambda: F.eye(2, device="cpu1"),
        lambda: F.stack([Tensor(X, device="cpu0"), Tensor(X, device="cpu2")], 0, "cpu1"),
        lambda: RNG(0, "cpu1").normal(1, 2, (2,)),
    ],
)
def test_device_survives_evaluation_and_replay(create_tensor):
    for _ in range(2):
        tensor = create_tensor()
        assert str(tensor.device) == "cpu1:0"
        tensor.numpy()
        assert str(tensor.device) == str((tensor + 1).device) == "cpu1:0"
    assert str(F.zeros(2).device) == str((Tensor(X) * 2).device) == "xpux:0"


def test_to_keeps_the_source_and_the_gradient():
    x = Tensor(X)
    with autodiff.GradManager().attach(x) as manager:
        y = x.to("cpu1")
        manager.backward((y * y).sum())
    assert_array_equal(x.grad, 2 * X)
    assert (str(x.device), str(y.device)) == ("xpux:0", "cpu1:0")


@pytest.mark.parametrize(
    ("map_location", "expected"),
    [
        (None, "gpu1:0"),
        ("cpux", "cpux:0"),
        ({"gpu1": "cpu2"}, "cpu2:0"),
        ({"gpu0": "cpu2"}, "gpu1:0"),
        (lambda name: name.replace("gpu", "cpu"), "cpu1:0"),
    ],
)
def test_load_maps_devices(tmp_path, map_location, expected):
    save({"x": Tensor(X, device="gpu1")}, tmp_path / "x.pkl")
    tensor = load(tmp_path / "x.pkl", map_location)["x"]
    assert str(tensor.device) == expected
    assert_array_equal(tensor, X)


def test_load_rejects_another_pickle_module():
    with pytest.raises(mgekit.UnsupportedError, match="pickle_module"):
        load(io.BytesIO(pickle.dumps(1)), pickle_module=json)


def test_format_is_stored_and_changes_no_value():
    layer = amp.convert_module_format(M.Conv2d(1, 2, 1))
    assert layer.weight.format == Tensor(layer.bias).format == "nhwc"
    image = Tensor(X[None, None])
    converted = amp.convert_tensor_format(image, inplace=False)
    assert (image.format, converted.format) == ("default", "nhwc")
    assert_array_equal(layer(converted), layer(image))
    results = layer(converted), converted + 1, converted.T, converted[0], image + 1
    assert [y.format for y in results] == ["nhwc", "nhwc", "default", "default", "default"]


def dump_function(function, *inputs):
    traced = jit.trace(function, capture_as_const=True)
    traced(*inputs)
    traced.dump(file := io.BytesIO(), optimize_for_inference=False)
    return mgekit.load(file.getvalue())


@pytest.mark.parametrize("mode", ["default", "float32"])
def test_compute_mode_reaches_the_operators(mode):
    layers = [cls(2, 2, 1, compute_mode=mode) for cls in (M.Conv2d, M.ConvTranspose2d)]
    layers.append(M.Linear(2, 2, compute_mode=mode))

    def forward(x):
        with amp.autocast():
            y = M.Sequential(*layers)(F.matmul(x, x))
            return F.matmul(y, y, compute_mode=mode)

    model = dump_function(forward, F.ones((1, 2, 2, 2)))
    modes = [getattr(op.param, "compute_mode", None) for op in model.operators if op.params]
    assert list(filter(None, modes)) == ["DEFAULT", *[mode.upper()] * 4]


def test_float32_mode_accumulates_beyond_float16():
    x = F.ones((1, 4096), dtype="float16")  # a float16 sum of ones stops at 2048
    assert F.linear(x, x, compute_mode="float32").item() == 4096
    (total,) = builtin.apply(builtin.Reduce("sum", 1, "float_o32xc32"), x * 100)
    assert (total.dtype, total.item()) == (np.float32, 409600)


def test_shape_is_a_tensor_after_set_symbolic_shape():
    previous = config.set_symbolic_shape(True)
    try:
        x, layer = Tensor(X), M.Sequential(M.Linear(3, 4), M.BatchNorm1d(4), M.Dropout(0.5))
        assert (x.shape.tolist(), x.size.item(), x.sum().shape, len(x)) == ([2, 3], 6, (), 2)
        layer.load_state_dict(layer.state_dict())
        sgd = optimizer.SGD(layer.parameters(), lr=0.1, momentum=0.9)
        with autodiff.GradManager().attach(layer.parameters()) as manager:
            y = layer(x.reshape(x.shape[0], -1))
            manager.backward(y.sum())
        sgd.step().load_state_dict(sgd.state_dict())
        assert F.zeros(y.shape).shape.tolist() == [2, 4]
    finally:
        config.set_symbolic_shape(previous)
    assert x.shape == (2, 3)


def test_target_shape_tensor_may_contain_minus_one():
    x = Tensor(X)
    for dims, expected in [([3, -1], (3, 2)), ([1, -1], (1, 6)), ([6, 1], (6, 1))]:
        assert x.reshape(Tensor(dims) * 1).shape == expected
        assert x.reshape(F.matmul(F.eye(2), Tensor(dims, "float32"))).shape == expected
    model = dump_function(lambda x, shape: x.reshape(shape), x, Tensor([3, -1]))
    outputs = mgekit.Session(model).run({"arg_0": X, "arg_1": np.int32([1, -1])})
    assert outputs[0].shape == (1, 6)


def test_batch_norm_cannot_start_to_track_statistics():
    layer = M.BatchNorm1d(3, track_running_stats=False)
    layer.track_running_stats = True
    with pytest.raises(AssertionError, match="track_running_stats"):
        layer(Tensor(X))
