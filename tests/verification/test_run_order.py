"""The work that verification overlaps or shares must still expose a wrong result."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mgekit
from mgekit import ops
from mgekit.errors import RunError
from mgekit.transforms.respecialize import ResizeResult
from mgekit.verification import respecialization
from mgekit.verification.onnx_runner import OnnxRunner

FEEDS = {"x": np.array([[-1, 2]], "float32")}


def create_preloaded_runner(content, directory):
    proto = mgekit.to_onnx(mgekit.Model({"y": ops.relu(ops.input("x", "float32", (1, 2)))}))
    runner = OnnxRunner(proto, "")
    (directory / "m.onnx").write_bytes(content)
    with ThreadPoolExecutor(1) as executor:
        runner.start_loading(str(directory / "m.onnx"), executor)
    return runner


def test_preloaded_runner_runs_the_written_file(tmp_path):
    other = mgekit.to_onnx(mgekit.Model({"y": -ops.input("x", "float32", (1, 2))}))
    (y,) = create_preloaded_runner(other.SerializeToString(), tmp_path).run_model(FEEDS)
    assert y.tolist() == [[1, -2]]


def test_loading_failure_is_raised_by_the_run(tmp_path):
    runner = create_preloaded_runner(b"not a model", tmp_path)
    with pytest.raises(RunError, match="ONNX Runtime failed"):
        runner.run_model(FEEDS)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems require Unicode paths")
def test_export_is_verified_in_a_directory_whose_name_is_not_utf8(tmp_path):
    directory = tmp_path / os.fsdecode(b"\xff")
    directory.mkdir()
    model = mgekit.Model({"y": ops.relu(ops.input("x", "float32", (1, 2)))})
    assert len(mgekit.convert(model, directory / "m.onnx").runs) == 1


@pytest.mark.parametrize("shares_input", [True, False])
def test_wrong_respecialization_is_found(shares_input):
    hidden = ops.tanh(ops.input("x", "float32", (1, 2)))
    other = hidden if shares_input else ops.tanh(ops.input("x", "float32", (1, 2)))
    original, shapes = mgekit.Model(hidden * 2), {"x": ["N", 2]}

    def verify_factor(factor):
        result = ResizeResult(mgekit.Model(other * factor), 1, ())
        return respecialization.verify_respecialization(original, shapes, result)

    assert sum(line.startswith("Verified") for line in verify_factor(2)) == 2
    with pytest.raises(RunError, match="differs at the original shape"):
        verify_factor(3)
