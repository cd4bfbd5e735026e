"""A command overwrites only its target and its own side files, and loses nothing in place."""

import errno
import os
import pickle
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import mgekit
from mgekit import ops
from mgekit.api.convert import onnx_target
from mgekit.cli import main
from mgekit.formats import files, input_protection

ARRAY = np.ones(3, "float32")


@pytest.fixture(autouse=True)
def enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build_model(factor=1.0):
    weight = ops.parameter(np.full((32, 32), factor, "float32"), "fc.weight")
    return mgekit.Model({"y": ops.linear(ops.input("x", "float32", (1, 32)), weight)})


def read_directory():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()}


def assert_rejected(pattern, function, *arguments, **options):
    before = read_directory()
    with pytest.raises(mgekit.MgekitError, match=pattern):
        function(*arguments, **options)
    assert read_directory() == before


def write_files(*paths):
    with files.group_writes():
        for path in paths:
            with files.atomic_write(path) as file:
                file.write(b"new")


@pytest.mark.parametrize("function_name", ["fsync", "replace"])
@pytest.mark.parametrize("failing_call", [1, 2, 3])
def test_failed_transaction_keeps_every_file(monkeypatch, function_name, failing_call):
    Path("a").write_bytes(b"old a")
    Path("c").write_bytes(b"old c")
    function, calls = getattr(os, function_name), []

    def fail_once(*arguments):
        calls.append(arguments)
        if len(calls) == failing_call:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return function(*arguments)

    monkeypatch.setattr(os, function_name, fail_once)
    assert_rejected("No space", write_files, "a", "b", "c")


def test_transaction_rejects_a_duplicate_path():
    assert_rejected("two outputs", write_files, "a", "./a")


def test_file_that_was_read_is_protected_under_any_name():
    Path("a").write_bytes(b"old")
    os.link("a", "b")
    with input_protection.protect_inputs():
        files.read_bytes("a")
        assert_rejected("being read", write_files, "b")
    write_files("a", "b")
    assert read_directory() == {"a": b"new", "b": b"new"}


def test_pytorch_weights_are_replaced_only_if_they_are_the_targets():
    mgekit.convert(build_model(1), "net.py", check=False)
    mgekit.convert(build_model(2), "net.py", check=False)
    assert mgekit.load_weights("net.safetensors")["fc.weight"][0, 0] == 2
    shutil.copy("net.safetensors", "other.safetensors")
    assert_rejected("not written for", mgekit.convert, build_model(3), "other.py", check=False)
    mgekit.save_weights({"fc.weight": np.zeros((32, 32), "float32")}, "net.safetensors")
    assert_rejected("has changed", mgekit.convert, build_model(3), "net.py", check=False)


def test_generated_module_rejects_the_weights_of_another_export():
    pytest.importorskip("torch")
    mgekit.convert(build_model(1), "net.py", check=False)
    mgekit.convert(build_model(2), "other.py", check=False)
    load = runpy.run_path("net.py")["load"]
    assert load("other.safetensors").fc.weight[0, 0] == 2
    shutil.copy("other.safetensors", "net.safetensors")
    with pytest.raises(ValueError, match="is from export"):
        load()
    mgekit.save_weights({"fc.weight": np.zeros((32, 32), "float32")}, "net.safetensors")
    assert load().fc.weight[0, 0] == 0  # trained weights have no export id


def test_onnx_external_data_is_paired_with_its_model(monkeypatch):
    monkeypatch.setattr(onnx_target, "EXTERNAL_DATA_THRESHOLD", 1)
    assert mgekit.convert(build_model(1), "a.onnx").files[1].endswith("a.onnx.data")
    assert_rejected("being read", mgekit.convert, "a.onnx", "a.onnx.data", format="v2")
    os.unlink("a.onnx.data")
    shutil.copy("a.onnx", "old.onnx")
    assert mgekit.convert(build_model(2), "a.onnx").files[1].endswith("a.onnx.1.data")
    shutil.copy("a.onnx.1.data", "a.onnx.data")
    assert_rejected("checksum", mgekit.from_onnx, "old.onnx")


def test_failed_onnx_rename_removes_the_external_data(monkeypatch):
    def raise_error(*arguments):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(onnx_target, "EXTERNAL_DATA_THRESHOLD", 1)
    monkeypatch.setattr(os, "replace", raise_error)
    assert_rejected("cannot write", mgekit.convert, build_model(), "a.onnx", check=False)


@pytest.mark.parametrize("target", ["layers.py", "table.npz"])
def test_trace_keeps_the_files_that_the_source_reads(target):
    Path("layers.py").write_text("from megengine.module import ReLU\n")
    np.savez("table.npz", table=ARRAY)
    Path("net.py").write_text("import numpy\nfrom layers import ReLU\nnumpy.load('table.npz')\n")
    before = read_directory()
    command = ["-m", "mgekit", "trace", "net.py:ReLU", target, "--shape", "1,4", "--no-check"]
    result = subprocess.run([sys.executable, *command], capture_output=True, text=True, timeout=120)
    assert "being read" in result.stderr and read_directory() == before


def test_draw_replaces_only_a_diagram_by_default(capsys):
    mgekit.save(build_model(), "net.mge")
    assert main(["draw", "net.mge"]) == main(["draw", "net.mge"]) == 0
    Path("net.mge.html").write_text("notes")
    assert main(["draw", "net.mge"]) == 2 and Path("net.mge.html").read_text() == "notes"


@pytest.mark.parametrize(
    ("graph_count", "save_options", "options", "pattern"),
    [
        (2, {}, {"optimize": True}, "additional graphs"),
        (2, {}, {"graph": 0}, "additional graphs"),
        (2, {}, {"graph": 1}, "additional graphs"),
        (1, {"tests": [{"x": np.ones((1, 32))}]}, {"optimize": True}, "embedded tests"),
        (1, {"package": True}, {}, "Lite package"),
        (1, {"cipher": "RC4_default"}, {"cipher": "RC4_default"}, "encryption"),
        (1, {}, {"format": "onnx"}, "format"),
        (1, {}, {"format": "npz"}, "graph"),
    ],
)
def test_in_place_conversion_of_a_graph_loses_nothing(graph_count, save_options, options, pattern):
    mgekit.save([build_model(i) for i in range(graph_count)], "net.mge", **save_options)
    assert_rejected(f"would lose its {pattern}", mgekit.convert, "net.mge", "net.mge", **options)


def test_in_place_conversion_keeps_graphs_and_package_info():
    mgekit.save([build_model(1), build_model(2)], "net.mge", package={"name": "pair"})
    mgekit.convert("net.mge", "net.mge", format="v1", package=True)
    assert len(mgekit.load_all("net.mge")) == 2 and b"pair" in Path("net.mge").read_bytes()


def test_in_place_conversion_of_onnx_keeps_metadata():
    proto = mgekit.to_onnx(build_model())
    Path("net.onnx").write_bytes(proto.SerializeToString())
    mgekit.convert("net.onnx", "net.onnx", opset=13)
    proto.metadata_props.add(key="labels", value="cat,dog")
    Path("net.onnx").write_bytes(proto.SerializeToString())
    assert_rejected("would lose its metadata", mgekit.convert, "net.onnx", "net.onnx")


def test_in_place_conversion_of_weights_loses_nothing():
    import safetensors.numpy

    Path("a.pkl").write_bytes(pickle.dumps({"state_dict": {"w": ARRAY}, "note": "best"}))
    assert_rejected("would lose its structure", mgekit.convert, "a.pkl", "a.pkl")
    safetensors.numpy.save_file({"w": ARRAY}, "a.safetensors", {"author": "me"})
    assert_rejected("would lose its metadata", mgekit.convert, "a.safetensors", "a.safetensors")
    mgekit.save_weights({"a.w": ARRAY, "b.w": ARRAY}, "a.npz")
    assert_rejected("would lose its keys", mgekit.convert, "a.npz", "a.npz", within="a")
    assert mgekit.convert("a.npz", "a.npz", weight_shapes="pytorch").ok


@pytest.mark.skipif(os.name == "nt", reason="needs a limit on file size")
def test_profile_reports_a_trace_that_cannot_be_written():
    mgekit.save(build_model(), "net.mge")
    script = (
        "import resource, sys; from mgekit.cli import main;"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100));"
        "sys.exit(main(['bench', 'net.mge', '--iter', '2', '--profile']))"
    )
    command = [sys.executable, "-B", "-c", script]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1 and "cannot write the profiler's trace" in result.stderr


def test_failed_run_keeps_all_of_its_old_outputs():
    Path("y.npy").write_bytes(b"old")
    options = {"output": "y.npy", "dump": "missing/all.npz"}
    assert_rejected("cannot write", mgekit.run, build_model(), np.ones((1, 32), "f"), **options)
