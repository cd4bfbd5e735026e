import os
import pickle
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import mgekit
from mgekit import ops
from mgekit.api.convert import onnx_target
from mgekit.formats.mge.package.modelfile import ModelFile
from mgekit.operators.core.elemwise import MODES


def assert_classifies(path):
    feeds = {"data": np.load("images.npy")}
    if path.endswith(".onnx"):
        (scores,) = onnxruntime.InferenceSession(path).run(None, feeds)
    else:
        (scores,) = mgekit.Session(mgekit.load(path)).run(feeds)
    np.testing.assert_allclose(scores, np.load("scores.npy"), atol=1e-4)


@pytest.mark.parametrize("format", ["v0", "v1", "v2"])
def test_container_conversion_preserves_the_graph(cli, format):
    line = f"convert digits.mge digits.mge --format {format} --keep-var-name 1 --strip opr-name"
    assert "the same operators and weights" in cli(line).out
    file = ModelFile("digits.mge")
    assert file.container == format
    assert not any(op.name for op in file.model.operators)
    assert_classifies("digits.mge")


def test_package_and_encryption_round_trip(cli):
    key = bytes(range(16))
    Path("key.bin").write_bytes(key)
    cli("convert digits.mge t.mge --tests add -i images.npy")
    cli("convert t.mge p.mge --package --encrypt RC4_default --encrypt-key key.bin")
    assert "wrong key" in cli("check p.mge", status=1).error
    assert "1 embedded test passed" in cli("check p.mge --key", key.hex()).out
    result = cli("convert p.mge plain.mge --tests drop --key key.bin")
    assert "omits the source's Lite package and encryption" in result.out
    assert_classifies("plain.mge")


def test_appended_graphs_are_kept_or_selected(cli):
    other = mgekit.Model({"y": ops.input("x", "float32", (1,)) + 1})
    mgekit.save([other, mgekit.load("digits.mge")], "both.mge")
    cli("convert both.mge copy.mge --format v1")
    assert len(mgekit.load_all("copy.mge")) == 2
    cli("convert copy.mge second.mge --graph 1")
    assert len(mgekit.load_all("second.mge")) == 1
    assert_classifies("second.mge")


def test_check_detects_a_failing_test_and_a_wrong_hash(cli):
    cli("convert digits.mge t.mge --tests add -i images.npy")
    (case,) = mgekit.load_tests("t.mge")
    wrong = case | {"scores:expect": case["scores:expect"] + 1}
    mgekit.save(mgekit.load("t.mge"), "t.mge", tests=[case, wrong])
    assert "embedded test 1" in cli("check t.mge", status=1).error

    cli("convert digits.mge v1.mge --format v1")
    data = bytearray(Path("v1.mge").read_bytes())
    data[data.index(b"net.conv1")] ^= 1
    Path("v1.mge").write_bytes(data)
    assert "hash" in cli("check v1.mge", status=1).error


def test_onnx_export_is_checked_at_two_shapes(cli):
    out = cli("convert digits.mge d.onnx --shape data=N,1,8,8 --opset 17").out
    assert "Checked at data [1,1,8,8]" in out
    assert "Checked at data [3,1,8,8]" in out
    assert_classifies("d.onnx")
    assert "pass --shape" in cli("convert digits.mge d.onnx -i images.npy", status=2).error


def test_dimension_that_cannot_be_dynamic_is_reported(cli):
    x = ops.input("x", "float32", (1, 6))
    mgekit.save(mgekit.Model({"y": ops.concat([x, np.ones((1, 2), "f4")], 1)}), "m.mge")
    assert "Checked at x [3,6]" in cli("convert m.mge m.onnx --shape N,6").out
    mgekit.save(mgekit.Model({"y": x @ np.ones((6, 2), "f4")}), "m.mge")
    assert "cannot be dynamic" in cli("convert m.mge m.onnx --shape 1,C", status=2).error


def test_hard_coded_batch_size_becomes_dynamic(cli):
    x = ops.input("x", "float32", (1, 2, 3))
    mgekit.save(mgekit.Model({"y": x.reshape(1, 6)}), "m.mge")
    assert "Checked at x [3,2,3]" in cli("convert m.mge m.onnx --shape N,2,3").out
    cli("convert m.mge four.mge --shape 4,2,3")
    assert mgekit.load("four.mge").outputs[0].shape == (4, 6)


def save_onnx(graph_source):
    import onnx.parser

    onnx.save(
        onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 20]> {graph_source}'), "m.onnx"
    )


def test_onnx_import_reports_its_changes(cli):
    save_onnx("""g (int64[N, 3] x, float k, float[2] unused) => (float[N, 3] y, int64 total) {
        f = Cast<to = 1>(x)  y = Mul(f, k)  total = ReduceSum<keepdims = 0>(x) }""")
    out = cli("convert m.onnx m.mge --shape x=5,3").out
    for fragment in ("'x': int64 became int32", "'k': rank 0", "output 'total'", "'unused'"):
        assert fragment in out
    assert "Checked at x [5,3]" in out
    assert "Checked at x [10,3]" in out
    y, total = mgekit.Session(mgekit.load("m.mge")).run({"x": [[1, 2, 3]], "k": [2.0]})
    assert (y.tolist(), total.tolist()) == ([[2, 4, 6]], [6])


def test_incorrect_import_names_the_tensor(cli, monkeypatch):
    save_onnx("g (float[2] x) => (float[2] y) { activation = Tanh(x)  y = Exp(activation) }")
    monkeypatch.setitem(MODES, "TANH", MODES["SIGMOID"])
    assert "first in 'activation'" in cli("convert m.onnx m.mge", status=1).error
    assert not os.path.exists("m.mge")


def test_loop_is_reported_or_unrolled(cli):
    x = ops.input("x", "float32", (2,))

    def build_body(loop):
        state = loop.add_input(x, has_assign=True)
        loop.assign(state, state * 2)
        loop.add_output(state * 2, "last")
        loop.set_condition(loop.counter < 2)

    mgekit.save(mgekit.Model({"y": ops.loop(build_body)[0]}), "m.mge")
    out = cli("convert m.mge v1.mge --format v1").out
    assert "Loop extension" in out
    assert "the same operators and weights" in out
    out = cli("convert m.mge flat.mge --unroll").out
    assert "Checked at x [2]" in out
    assert "Loop extension" not in out
    assert "Loop" not in {op.type for op in mgekit.load("flat.mge").operators}


def test_incorrect_export_names_the_tensor_and_keeps_the_old_file(cli, monkeypatch):
    x = ops.input("x", "float32", (2, 3))
    activation = ops.tanh(x + 1)
    model = mgekit.rename(mgekit.Model({"y": activation * 2}), {activation: "activation"})
    mgekit.save(model, "m.mge")
    export = onnx_target.export_onnx

    def export_incorrectly(*arguments):
        proto = export(*arguments)
        next(node for node in proto.graph.node if node.op_type == "Tanh").op_type = "Sigmoid"
        return proto

    monkeypatch.setattr(onnx_target, "export_onnx", export_incorrectly)
    Path("m.onnx").write_bytes(b"old")
    before = sorted(os.listdir())
    assert "first in 'activation'" in cli("convert m.mge m.onnx", status=1).error
    assert (Path("m.onnx").read_bytes(), sorted(os.listdir())) == (b"old", before)
    assert "unchecked" in cli("convert m.mge m.onnx --no-check").out


def test_external_data_never_overwrites_the_old_weights(cli, monkeypatch):
    monkeypatch.setattr(onnx_target, "EXTERNAL_DATA_THRESHOLD", 1000)
    for data in ("d.onnx.data", "d.onnx.1.data"):
        assert data in cli("convert digits.mge d.onnx --shape N,1,8,8").out
        assert os.path.getsize("d.onnx") < 10_000 < os.path.getsize(data)
        assert_classifies("d.onnx")
    cli("convert digits.mge d.onnx --opset 3", status=None)
    assert not os.path.exists("d.onnx.2.data")


def test_external_data_is_closed_before_it_is_checked(tmp_path, monkeypatch):
    files = []

    def record_open(*arguments):
        files.append(open(*arguments))  # noqa: SIM115
        return files[-1]

    monkeypatch.setattr(onnx_target, "open", record_open, raising=False)
    with onnx_target.create_external_data_file(tmp_path / "m.onnx") as (_, store):
        assert [store("w", np.ones(3))["offset"] for _ in range(2)] == ["0", "64"]
        assert files and all(file.closed for file in files)


def test_generated_divisors_are_not_zero(cli):
    a, b = (ops.input(name, "int32", (20,)) for name in "ab")
    mgekit.save(mgekit.Model({"y": a // b}), "m.mge")
    assert "largest error 0" in cli("convert m.mge m.onnx").out


def test_to_tensor_extracts_a_subgraph(cli):
    cli("convert digits.mge head.onnx --to-tensor net.Pooling[0]")
    (output,) = onnxruntime.InferenceSession("head.onnx").get_outputs()
    assert (output.name, output.shape) == ("net.Pooling[0]", [1, 16, 4, 4])


def test_weight_files_convert_between_formats(cli):
    state = {
        "conv.weight": np.ones((2, 3, 1, 3, 3), "f4"),
        "conv.bias": np.ones((1, 6, 1, 1), "f4"),
    }
    Path("c.mge").write_bytes(pickle.dumps(state))
    cli("convert c.mge w.safetensors --weight-shapes pytorch")
    cli("convert w.safetensors w.npz")
    shapes = {key: array.shape for key, array in np.load("w.npz").items()}
    assert shapes == {"conv.weight": (6, 1, 3, 3), "conv.bias": (6,)}
    assert "contains no graph" in cli("convert c.mge c.onnx", status=1).error
    cli("convert digits.mge digits.pkl")
    assert pickle.loads(Path("digits.pkl").read_bytes())["net.conv1.weight"].shape == (16, 1, 3, 3)


@pytest.mark.parametrize(
    "line",
    [
        "x.bin",
        "x.mge --opset 17",
        "x.onnx --package",
        "x.mge --shape N,1,8,8",
        "x.onnx --shape 1,8",
    ],
)
def test_invalid_options_exit_with_usage_status(cli, line):
    assert cli(f"convert digits.mge {line}", status=2).error
    assert not list(Path().glob("*x.*"))
