"""The utilities that scripts import, older names, and arguments that MegEngine validates."""

import io
import logging
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mgekit
from mgekit.megengine import Tensor, config, device, hub, logger
from mgekit.megengine import functional as F
from mgekit.megengine import module as M
from mgekit.megengine.core.autodiff.grad import Grad
from mgekit.megengine.utils import bn_fusion, module_utils
from mgekit.megengine.utils.module_stats import module_stats

X = [[1.0, 3.0, 2.0]]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: F.top_k(x, 1)[0], [[1]]),
        (lambda x: F.remove_axis(F.dimshuffle(x, (1, 0)), 1), [1, 3, 2]),
        (lambda x: F.batched_matrix_mul(F.add_axis(x, 0), F.add_axis(x, 2)), [[[14]]]),
        (lambda x: F.accuracy(x, Tensor([1])), 1),
        (lambda x: F.clamp(x, 1.5, 2.5), [[1.5, 2.5, 2]]),
        (lambda x: F.norm(x, p=1, axis=1), [6]),
        (lambda x: F.nll_loss(F.concat([x, x]), Tensor([1, -1])), -3),
        (lambda x: F.smooth_l1_loss(x, Tensor([[1.5, 0.0, 2.0]])), 0.875),
        (lambda x: F.triplet_margin_loss(x, x + 2, x - 1, p=1), 4),
        (lambda x: F.add_update(x, x, alpha=2, bias=1), [[4, 10, 7]]),
        (lambda x: F.where(x.sum() > Tensor(0), x, -x), X),
        (lambda x: F.where(Tensor(True), x.sum(), x.max()), 6),
        (lambda x: F.expand_dims(x[0], [1, 1]), [[[1]], [[3]], [[2]]]),
    ],
)
def test_function_returns_megengine_result(function, expected):
    assert function(Tensor(X)).tolist() == expected


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.split(x, 4, axis=1),
        lambda x: F.split(x, [2, 1], axis=1),
        lambda x: F.broadcast_to(x, (-1, 3)),
    ],
)
def test_invalid_argument_raises_value_error(function):
    with pytest.raises(ValueError, match="got"):
        function(Tensor(X))


def test_settings_and_devices_are_validated():
    assert device.Device("cpu0") == "xpux" != device.Device("cpu1")
    with pytest.raises(mgekit.GraphError, match="'tpu' is not a device"):
        F.zeros(1, device="tpu")
    with pytest.raises(AssertionError, match="async_level"):
        config.async_level = 3
    with pytest.raises(mgekit.InputError, match="no_option"):
        config.set_option("no_option", 1)


def test_numpy_aliases_are_only_installed_by_the_entry_point(tmp_path):
    (tmp_path / "demo.py").write_text("import numpy as np; print(np.product([2, 3], dtype=np.int))")
    command = [sys.executable, "-m", "mgekit.megengine", tmp_path / "demo.py"]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "6\n"
    code = "import numpy, mgekit.megengine as m; m.install(); print('float' in vars(numpy))"
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True).stdout.strip() == b"False"
    )


def test_log_file_receives_messages_at_the_level(monkeypatch):
    monkeypatch.setattr(logger, "_file_handlers", [])
    monkeypatch.setattr(logger, "_loggers", [])
    monkeypatch.setattr(logger, "_level", logging.INFO)
    logger.set_log_file(file := io.StringIO())
    assert logger.set_log_level("WARNING") == logging.INFO
    logger.get_logger("script").info("hidden")
    logger.get_logger("script").warning("shown")
    assert [line.split()[-1] for line in file.getvalue().splitlines()] == ["shown"]


def test_module_stats_counts_flops_and_restores_the_mode():
    network = M.Sequential(M.Conv2d(2, 4, 3), M.BatchNorm2d(4), M.MaxPool2d(2))
    totals, details = module_stats(network, input_shapes=(1, 2, 6, 6), logging_to_stdout=False)
    assert [row["flops_num"] for row in details.flops[:-1]] == [64 * 19, 64 * 7, 16 * 4]
    assert (totals.flops, totals.param_dims, totals.act_dims) == (1728, 84, 144)
    assert network.training


def test_hub_loads_a_local_checkout(tmp_path, monkeypatch):
    monkeypatch.setenv("MGE_HOME", str(tmp_path))
    (tmp_path / "hubconf.py").write_text("def build(width=1):\n    'Docs.'\n    return width * 2")
    assert (hub.list(str(tmp_path)), hub.help(str(tmp_path), "build")) == (["build"], "Docs.")
    assert hub.load(str(tmp_path), "build", width=4, use_cache=True) == 8
    with pytest.raises(mgekit.InputError, match=r"Clone github\.com/owner/name"):
        hub.load("owner/name:main", "build")


def test_member_is_accessed_by_its_key():
    network = M.Sequential(M.ReLU())
    network.extra = {"layers": [M.ReLU()]}
    for key in ("0", "extra.layers.0"):
        module_utils.set_expand_structure(network, key, layer := M.Sigmoid())
        assert module_utils.get_expand_structure(network, key) is layer


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("layer_class", [M.Conv2d, M.ConvTranspose2d])
def test_fused_layer_matches_its_parts(layer_class, training):
    rng = np.random.default_rng(0)
    layers = M.Sequential(layer_class(4, 6, 3, groups=2, bias=False), M.BatchNorm2d(6), M.ReLU())
    layers.load_state_dict({key: rng.random(x.shape) for key, x in layers.state_dict().items()})
    layers.train(training)
    x = Tensor(rng.normal(size=(2, 4, 5, 5)))
    assert_allclose(bn_fusion.fuse_conv_bn_relu_module(*layers)(x), layers(x), atol=1e-5)


def test_grad_passes_gradients_to_callbacks():
    x, gradients = Tensor(X), []
    with Grad() as grad:
        grad.wrt(x, callback=gradients.append)
        grad(x * x, F.ones_like(x))
    assert (gradients[0].tolist(), x.grad) == ([[2, 6, 4]], None)


@pytest.mark.parametrize("key", [False, (False, slice(1)), (..., np.False_), (..., True, 1)])
def test_boolean_scalar_index_adds_an_axis(key):
    array = np.arange(6, dtype=np.float32).reshape(2, 3)
    tensor = Tensor(array)
    assert tensor[key].shape == array[key].shape
    tensor[key] = array[key] = 9
    assert tensor.tolist() == array.tolist()
