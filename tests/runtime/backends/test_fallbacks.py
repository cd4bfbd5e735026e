"""A session reports which back end ran each partition, and every fallback."""

import importlib.util
import logging
import subprocess
import sys

import numpy as np
import pytest

import mgekit
from mgekit import extend, ops
from mgekit.runtime.backends.onnxruntime.backend import OnnxRuntime
from networks import DIGITS

X = np.float32([[1, 2], [3, 4]])


def create_session(function, **options):
    return mgekit.Session(mgekit.Model([function(ops.input("x", "float32", X.shape))]), **options)


def get_warnings(caplog):
    return [r.getMessage() for r in caplog.records if r.levelno == logging.WARNING]


def test_log_names_each_back_end_and_fallback_reason(caplog):
    caplog.set_level(logging.INFO, "mgekit")
    session = create_session(lambda x: ops.svd(x + 1, compute_uv=False))
    session(X)
    assert session.engines == {"onnxruntime", "numpy"}
    assert "onnxruntime runs the graph from [<'x'" in caplog.text
    assert "numpy runs SVD: ONNX has no counterpart" in caplog.text
    assert not get_warnings(caplog)


@pytest.mark.parametrize("stage", ["compiling", "running"])
def test_back_end_failure_is_reported_once(monkeypatch, caplog, stage):
    def raise_error(*arguments):
        raise RuntimeError("a broken\nkernel")

    monkeypatch.setattr(
        OnnxRuntime,
        "compile_graph",
        raise_error if stage == "compiling" else lambda *_: raise_error,
    )
    session = create_session(ops.negative)
    for _ in range(2):
        np.testing.assert_array_equal(session(X)[0], -X)
    (message,) = get_warnings(caplog)
    assert "onnxruntime failed with a broken kernel; NumPy runs" in message
    assert "numpy" in session.engines and session.fallbacks == {"Elemwise"}


@pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="no OpenVINO")
def test_openvino_reports_its_fallback_to_onnx_runtime(caplog):
    supported, rejected = (create_session(f, backend="openvino") for f in (ops.exp, ops.log))
    supported(X)
    assert supported.engines == {"openvino"} and not get_warnings(caplog)
    rejected(X)
    assert (
        rejected.engines == {"onnxruntime"} and "unsupported form of Log" in get_warnings(caplog)[0]
    )


def test_a_rule_that_crashes_is_named(caplog):
    @extend.register("WithBrokenRules")
    class WithBrokenRules(extend.Rules):
        def shapes(self, op, x):
            return x.dims

        def kernel(self, op, x):
            return -x

        def lower(self, op, g, x):
            raise KeyError("a typo in lower")

        def decompose(self, op, x):
            raise ValueError("a typo in decompose")

    session = create_session(lambda x: extend.apply("WithBrokenRules", [x]))
    np.testing.assert_array_equal(session(X)[0], -X)
    assert "a typo in lower" in get_warnings(caplog)[0]
    with pytest.raises(mgekit.UnsupportedError, match="a typo in decompose"):
        mgekit.to_onnx(session.model)


def test_without_a_back_end_a_model_is_read_saved_and_run(tmp_path):
    program = """
import sys
sys.modules["onnx"] = sys.modules["onnxruntime"] = None
import numpy, mgekit

mgekit.convert(sys.argv[1], "copy.mge")
session = mgekit.Session(mgekit.load("copy.mge"))
print(session(numpy.zeros((1, 1, 8, 8)))[0].shape, session.engines)
for function in (lambda m: mgekit.Session(m, backend="onnxruntime"), mgekit.to_onnx):
    try:
        function(session.model)
    except mgekit.UnsupportedError as error:
        print(error)
"""
    command = [sys.executable, "-c", program, DIGITS / "digits.mge"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.stdout.startswith("(1, 10) {'numpy'}"), process.stderr
    assert process.stdout.count("pip install") == 2
    assert "ONNX Runtime is not installed" in process.stderr
