"""`convert` repairs or rejects the graphs that MegEngine dumps wrongly."""

import json

import numpy as np
import pytest

import mgekit
from dumps import FIXTURES, save_to_bytes
from mgekit import ops
from mgekit.cli import main

VALUES = np.float32([-np.inf, -2, 0, 3, np.inf])


def run_model(model, x):
    return mgekit.Session(model, backend="numpy")(x)[0]


def load_result(path):
    assert mgekit.check(path).ok
    return mgekit.from_onnx(path) if path.suffix == ".onnx" else mgekit.load(path)


def build_flipped_sign():
    x, zero = ops.input("x", "float32", (5,)), ops.constant(0.0)
    return mgekit.Model({"y": ops.elemwise("LT", x, zero) - ops.elemwise("LT", zero, x)})


def build_dumped_norm(shape, groups, weight, bias):
    x = ops.input("x", "float32", shape)
    grouped = x.reshape(shape[0], groups, -1)
    mean = ops.mean(grouped, 2, True)
    variance = ops.mean(grouped * grouped, 2, True) - mean * mean
    normalized = (grouped - mean) / ops.elemwise("POW", variance + 1e-5, ops.constant(0.5))
    images = normalized.reshape(ops.shape_of(x))
    return mgekit.Model({"y": images * ops.parameter(weight, "w") + ops.parameter(bias, "b")})


@pytest.mark.parametrize("suffix", [".mge", ".onnx"])
def test_sign_is_repaired(tmp_path, suffix):
    report = mgekit.convert(save_to_bytes(build_flipped_sign()), target := tmp_path / f"y{suffix}")
    assert any(note.startswith("Repaired: at 'y'") for note in report.notes)
    np.testing.assert_array_equal(run_model(load_result(target), VALUES), np.sign(VALUES))


@pytest.mark.parametrize(("shape", "groups"), [((2, 4, 3, 4), 2), ((2, 4, 1, 4), 4)])
def test_norm_is_repaired(tmp_path, shape, groups):
    rng = np.random.default_rng(0)
    x, weight, bias = (rng.standard_normal(dims).astype("float32") for dims in (shape, 4, 4))
    mgekit.convert(
        save_to_bytes(build_dumped_norm(shape, groups, weight, bias)), tmp_path / "y.mge"
    )
    grouped = x.reshape(2, groups, -1)
    centered = grouped - grouped.mean(2, keepdims=True)
    normalized = (centered / np.sqrt(grouped.var(2, keepdims=True) + 1e-5)).reshape(shape)
    expected = normalized * weight[:, None, None] + bias[:, None, None]
    np.testing.assert_allclose(run_model(load_result(tmp_path / "y.mge"), x), expected, atol=1e-4)


@pytest.mark.parametrize("name", ["group_norm", "instance_norm"])
def test_appended_megengine_dump_is_repaired(tmp_path, name):
    first = save_to_bytes(mgekit.Model(-ops.input("x", "float32", (1,))))
    mgekit.convert(first + (FIXTURES / f"{name}.v2.mge").read_bytes(), tmp_path / "y.mge")
    assert mgekit.check(tmp_path / "y.mge").ok


@pytest.mark.parametrize("suffix", [".mge", ".onnx", ".tflite", ".py"])
@pytest.mark.parametrize("policy", ["auto", "repair"])
def test_clip_is_rejected(tmp_path, suffix, policy):
    x, low = ops.input("x", "float32", (5,)), ops.constant(0.0)
    source = save_to_bytes(mgekit.Model(ops.minimum(ops.maximum(x, low), low)))
    with pytest.raises(mgekit.UnsupportedError, match=r"clip.*no_change_graph=True"):
        mgekit.convert(source, tmp_path / f"y{suffix}", check=False, dump_bugs=policy)
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore:.*wrong graph")
@pytest.mark.parametrize(("policy", "function"), [("repair", np.isinf), ("keep", np.isposinf)])
def test_isinf_requires_a_choice(tmp_path, policy, function):
    infinity = ops.parameter(np.float32([np.inf]), "const<inf>[4]")
    model = mgekit.Model(ops.equal(ops.input("x", "float32", (5,)), infinity))
    source, target = save_to_bytes(model), tmp_path / "y.mge"
    with pytest.raises(mgekit.UnsupportedError, match="dump_bugs='repair' or dump_bugs='keep'"):
        mgekit.convert(source, target)
    mgekit.convert(source, target, dump_bugs=policy)
    np.testing.assert_array_equal(run_model(mgekit.load(target), VALUES), function(VALUES))


def test_built_graph_is_not_assumed_to_be_a_dump(tmp_path):
    with pytest.raises(mgekit.UnsupportedError, match="unless its author"):
        mgekit.convert(build_flipped_sign(), tmp_path / "y.mge")


def test_repair_that_fails_the_embedded_tests_is_rejected(tmp_path):
    source = tmp_path / "tested.mge"
    mgekit.convert(build_flipped_sign(), source, tests="add", dump_bugs="keep")
    with pytest.raises(mgekit.RunError, match="after the repair"):
        mgekit.convert(source, tmp_path / "y.mge")


@pytest.mark.filterwarnings("always")
@pytest.mark.parametrize("command", [["info"], ["run"], ["bench", "--iter", "1"], ["draw"]])
def test_warning_is_in_json(tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    mgekit.save(build_flipped_sign(), "dump.mge")
    assert main([*command, "dump.mge", "--json"]) == 0
    (warning,) = json.loads(capsys.readouterr().out)["warnings"]
    assert "flipped" in warning
