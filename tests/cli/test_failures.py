import errno
import os
import pickle
import random
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from mgekit.cli import COMMANDS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html><html>", "HTML page"),
        (b"\x08\x08\x12\x07pytorch", "ONNX"),
        (pickle.dumps({"a": 1}), "pickle"),
        (b"mgb0001\0\0\0", "mgb0001"),
        ("missing", "no such file"),
        ("directory", "directory"),
        ("torch", "PyTorch"),
    ],
)
def test_non_model_file_fails_with_one_line(cli, content, message):
    if content == "directory":
        os.mkdir("x.mge")
    elif content == "torch":
        with zipfile.ZipFile("x.mge", "w") as archive:
            archive.writestr("archive/data.pkl", b"")
    elif content != "missing":
        Path("x.mge").write_bytes(content)
    for command in ("run", "check", "bench", "draw"):
        result = cli(command, "x.mge", status=1)
        assert result.err == result.error + "\n"
        assert result.error.startswith("mgekit: x.mge: ")
        assert message in result.error


@pytest.mark.parametrize("line", ["nonsense", "run", "info a b", "run digits.mge --threads 0"])
def test_usage_error_is_one_line(cli, line):
    result = cli(line, status=2)
    assert result.err == result.error + "\n"


def test_help_lists_every_command(cli):
    assert all(command in cli("--help").out for command in COMMANDS)
    assert "Usage:" in cli("", status=2).err


@pytest.mark.parametrize("line", ["--debug info gone.mge", "info gone.mge --debug"])
def test_debug_shows_the_traceback(cli, line):
    assert "Traceback" in cli(line, status=1).err


def test_corrupt_files_cause_no_internal_error(cli):
    original, rng = Path("digits.mge").read_bytes(), random.Random(0)
    lines = ["info x.mge --operators", "info x.mge --json", "check x.mge", "draw x.mge x.svg"]
    lines += ["run x.mge --backend numpy", "convert x.mge y.mge", "diff digits.mge x.mge"]
    for _ in range(15):
        data = bytearray(original)
        for _ in range(3):
            data[rng.randrange(-3000, 3000)] = rng.choice([0, 1, 2, 127, 255])
        Path("x.mge").write_bytes(data)
        for line in lines:
            result = cli(line, status=None)
            assert result.status == 0 or "differ" in result.out or result.error


@pytest.mark.parametrize(
    ("failure", "status", "message"),
    [(KeyboardInterrupt(), 130, "interrupted"), (OSError(errno.ENOSPC, "No space"), 1, "No space")],
)
@pytest.mark.parametrize(
    "line",
    [
        "run digits.mge -o old.npz",
        "draw digits.mge old.svg",
        *(f"convert digits.mge old.{suffix}" for suffix in ("mge", "onnx", "safetensors")),
    ],
)
def test_failed_write_keeps_the_old_file(cli, monkeypatch, line, failure, status, message):
    def raise_failure(descriptor):
        raise failure

    target = Path(line.split()[-1])
    target.write_bytes(b"old")
    before = sorted(os.listdir())
    monkeypatch.setattr(os, "fsync", raise_failure)
    assert message in cli(line, status=status).error
    assert (target.read_bytes(), sorted(os.listdir())) == (b"old", before)


def test_broken_pipe_exits_silently(cli):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    command = [sys.executable, "-m", "mgekit", "info", "digits.mge"]
    process = subprocess.run(command, stdout=write_descriptor, stderr=subprocess.PIPE)
    os.close(write_descriptor)
    assert (process.returncode, process.stderr) == (141, b"")


def test_info_and_run_skip_slow_imports(cli):
    program = """
import sys
from mgekit.cli import main
heavy = {"onnx", "rich", "PIL", "ml_dtypes", "graphlay", "zipfile", "tempfile"}
assert main(["info", "digits.mge"]) == 0
assert not (heavy | {"onnxruntime", "google.protobuf"}) & set(sys.modules)
assert main(["run", "digits.mge", "--backend", "onnxruntime"]) == 0
assert not heavy & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True, stdout=subprocess.DEVNULL)
