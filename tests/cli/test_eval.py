"""`mgekit eval`, `diff` on a directory, and TFLite files in the commands that run a model."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import mgekit
from mgekit import ops
from mgekit.dtypes import DType
from mgekit.runtime import litert


def test_eval_prints_percentages(cli):
    accuracy = (np.load("scores.npy").argmax(1) == np.load("labels.npy")).mean()
    command = "eval digits.mge -i images.npy --labels labels.npy"
    assert f"{accuracy:.2%}" in cli(command).out
    assert json.loads(cli(f"{command} --json").out)["metrics"]["top1"] == pytest.approx(accuracy)
    assert "--labels or --reference" in cli("eval digits.mge -i images.npy", status=2).error


def test_eval_does_not_execute_python_source(cli):
    Path("net.py").write_text("open('executed', 'w')")
    assert "does not execute Python" in cli("eval net.py -i images.npy", status=1).error
    assert not Path("executed").exists()


def test_diff_names_the_file_on_which_models_differ(cli):
    x = ops.input("x", "float32", (2,))
    for name, y in {"a": x + 0, "b": x * 1, "c": ops.minimum(x, 5)}.items():
        mgekit.save(mgekit.Model({"y": y}), f"{name}.mge")
    Path("in").mkdir()
    np.save("in/small.npy", np.float32([1, 2]))
    np.save("in/tall.npy", np.float32([1, 9]))
    assert "on 2 files" in cli("diff a.mge b.mge -i in").out
    assert "on 'tall.npy'" in cli("diff a.mge c.mge -i in", status=1).out


@pytest.mark.parametrize("flags", ["", "--nhwc", "--float16-weights", "--quantize images.npy"])
def test_commands_read_tflite(cli, flags):
    pytest.importorskip("ai_edge_litert")
    cli(f"convert digits.mge net.tflite {flags}")
    summary = json.loads(cli("info net.tflite --json").out)
    assert summary["operator_counts"]["CONV_2D"] > 0
    assert summary["outputs"][0]["shape"][-1] == 10
    assert "1 run" in cli("bench net.tflite --iter 1").out
    np.save("x.npy", np.load("images.npy")[:1])
    assert "agree" in cli("diff net.tflite digits.mge -i x.npy").out
    assert "agree" in cli("diff net.tflite net.tflite").out
    if flags == "":
        cli("run net.tflite -i x.npy -o y.npy")
        np.testing.assert_allclose(np.load("y.npy"), np.load("scores.npy")[:1], atol=1e-4)
        assert "must have the shape" in cli("run net.tflite -i images.npy", status=2).error
        model = mgekit.load("digits.mge")
        mgekit.save(mgekit.Model([model.outputs[0] * 1.1]), "other.mge")
        cli("diff other.mge net.tflite", status=1)
        assert "a TFLite model" in cli("convert net.tflite net.onnx", status=1).error
        Path("cut.tflite").write_bytes(Path("net.tflite").read_bytes()[:300])
        assert "LiteRT cannot load" in cli("info cut.tflite", status=1).error


def test_quantized_tflite_ports_take_real_values(cli):
    pytest.importorskip("ai_edge_litert")
    x = ops.input("x", DType("QuantizedS8", 0.5), (1, 4))
    y = (x.astype("float32") * 2).astype(DType("Quantized8Asymm", 0.25, 100))
    mgekit.save(mgekit.Model({"y": y}), "q.mge")
    cli("convert q.mge q.tflite")
    assert mgekit.run("q.tflite", np.float32([[-3, 0, 0.5, 7]])).arrays[0].tolist() == [
        [-6, 0, 1, 14]
    ]
    cli("diff q.mge q.tflite")
    model = litert.wrap_tflite_model(Path("q.tflite").read_bytes())
    session = pickle.loads(pickle.dumps(mgekit.Session(model)))  # as for a Ray worker
    assert session(np.float32([[1, 2, 3, 4]]))[0].tolist() == [[2, 4, 6, 8]]
