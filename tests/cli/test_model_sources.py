"""info, run, bench and draw cover every model format, loop bodies and appended graphs."""

import json
from pathlib import Path

import numpy as np
import pytest

import mgekit
from mgekit import ops

TRACED = Path(__file__).parents[2] / "examples" / "digits" / "digits.tm"


def build_loop_model():
    x = ops.input("x", "float32", (1, 16))

    def build_body(loop):
        state = loop.add_input(x, has_assign=True)
        value = ops.tanh(state @ ops.constant(np.eye(16)))
        loop.assign(state, value)
        loop.add_output(value, "last")
        loop.set_condition(loop.counter < 2)

    return mgekit.Model({"y": ops.loop(build_body)[0]})


def test_summary_matches_info_output(cli):
    result = mgekit.summary("digits.mge")
    assert f"{result}\n" == cli("info digits.mge").out
    assert result.to_dict() == json.loads(cli("info digits.mge --json").out)
    assert result.inputs[0].shape == (1, 1, 8, 8)
    for source in (Path("digits.mge").read_bytes(), mgekit.load("digits.mge")):
        assert mgekit.summary(source).operators == result.operators


@pytest.mark.parametrize("file_format", ["onnx", "tm"])
def test_commands_accept_onnx_and_traced_modules(cli, file_format):
    mgekit.convert("digits.mge", "m.onnx", shapes={"data": ["N", 1, 8, 8]}, check=False)
    path = TRACED if file_format == "tm" else "m.onnx"
    assert json.loads(cli("info --json", path).out)["multiply_adds"] > 80_000
    result = json.loads(cli("run -i images.npy --top 1 --json", path).out)
    assert [best["index"] for (best,) in result["top"]] == np.load("scores.npy").argmax(1).tolist()
    assert json.loads(cli("bench --iter 2 --json", path).out)["runs"] == 2
    assert json.loads(cli("draw -o m.svg --json", path).out)["boxes"] > 8


def test_loop_body_is_summarized_drawn_and_profiled(cli):
    mgekit.save(build_loop_model(), "m.mge")
    result = mgekit.summary("m.mge")
    assert result.parameters == sum(row.parameters for row in result.operators) == 256
    assert result.operators_in_bodies["MatrixMul"] == 1
    assert any(np.array_equal(x, np.eye(16)) for x in mgekit.load_weights("m.mge").values())
    cli("draw m.mge m.dot")
    assert "1 MatrixMul" in Path("m.dot").read_text("utf-8")
    assert [row.type for row in mgekit.profile("m.mge", runs=2).operators].count("Loop") == 1


def test_additional_graphs_are_reported(cli):
    mgekit.save([mgekit.load("digits.mge"), build_loop_model()], "two.mge")
    for command in ("run", "bench --iter 1", "draw"):
        assert "first of the file's 2 graphs" in cli(command, "two.mge").err
        assert "graphs" not in cli(command, "two.mge", "--graph", 1).err


def test_profile_rows_name_model_operators(cli):
    model = mgekit.load("digits.mge")
    result = mgekit.profile(model, np.load("images.npy"), runs=2, backend="onnxruntime")
    assert {row.name for row in result.operators} <= {op.name for op in model.operators}


def test_verbose_logs_the_backend(cli):
    assert "onnxruntime runs" in cli("run digits.mge --backend onnxruntime --verbose").err
    assert "onnxruntime" not in cli("run digits.mge --backend onnxruntime").err
