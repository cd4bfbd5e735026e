import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import mgekit
from compat_fixture import compat_layer  # noqa: F401
from networks import DIGITS

TRACE = "trace net.py:Net out.mge --input images.npy --weights"


@pytest.fixture(autouse=True)
def weights(cli, compat_layer):  # noqa: F811
    shutil.copy(DIGITS / "net.py", ".")
    return mgekit.load_weights(DIGITS / "net.pkl", within="state_dict")


@pytest.mark.parametrize("target", ["out.onnx", "out.mge"])
def test_traced_example_matches_megengine_scores(cli, target):
    np.save("one.npy", np.load("images.npy")[:1])
    line = f"trace net.py:Net {target} --input one.npy --shape x=N,1,8,8 --json --weights"
    assert json.loads(cli(line, DIGITS / "net.pkl").out)["checked"]
    cli(f"run {target} --input images.npy --output actual.npy")
    np.testing.assert_allclose(np.load("actual.npy"), np.load("scores.npy"), atol=1e-4)


def test_checkpoint_key_prefix_is_detected(cli, weights):
    mgekit.megengine.save({"model": {f"module.{k}": x for k, x in weights.items()}}, "w.pkl")
    assert "model.module" in cli(TRACE, "w.pkl").out


def test_mismatched_keys_are_listed(cli, weights):
    weights["spare"] = weights.pop("conv1.bias")
    mgekit.save_weights(weights, "w.pkl")
    error = cli(TRACE, "w.pkl", status=2).error
    assert "conv1.bias" in error and "spare" in error and not Path("out.mge").exists()
    assert "conv1.bias" in cli(TRACE, "w.pkl", "--allow-missing").out
    mgekit.save_weights(weights | {"conv2.weight": np.ones(3, "float32")}, "w.pkl")
    assert "conv2.weight is (3,)" in cli(TRACE, "w.pkl", "--allow-missing", status=2).error


def test_repository_imports_dict_inputs_and_arguments_are_supported(cli):
    for directory in ("clone/.git", "clone/repo_model"):
        Path(directory).mkdir(parents=True)
    Path("clone/repo_common.py").write_text("ONE = 1")
    Path("clone/repo_model/parts.py").write_text("import megengine.module as M")
    Path("clone/repo_model/main.py").write_text(
        "from repo_common import ONE\nfrom .parts import M\n"
        "class Net(M.Module):\n"
        "    def forward(self, batch, gain):\n"
        "        return batch['a'] * gain + ONE\n"
    )
    cli("trace clone/repo_model/main.py:Net() out.mge --shape a=2 --arg gain=3")
    assert mgekit.Session(mgekit.load("out.mge")).run({"a": np.float32([1, 2])})[0].tolist() == [
        4,
        7,
    ]


def test_invalid_arguments_name_their_cause(cli):
    assert "'Net'" in cli("trace net.py:Nett out.mge --shape 1,1,8,8", status=2).error
    assert "FILE.py:EXPRESSION" in cli("trace net.py out.mge", status=2).error
    assert "--input or --shape" in cli("trace net.py:Net out.mge", status=2).error
    assert "net.py:15" in cli("trace net.py:Net out.mge --shape 1,3,8,8", status=1).error


def test_the_source_is_not_overwritten(cli):
    before = Path("net.py").read_bytes()
    assert "net.py" in cli("trace net.py:Net net.py --shape 1,1,8,8", status=2).error
    assert Path("net.py").read_bytes() == before
