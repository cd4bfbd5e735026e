"""The benchmark runner still runs."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")

ROOT = Path(__file__).parents[1]


def test_workflows_suite_prints_a_table(tmp_path):
    options = ["--quick", "--sizes", "tiny", "--workflows", "run-directory", "--models", tmp_path]
    command = [sys.executable, "-m", "benchmarks", "workflows", *options]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    lines = [line for line in process.stdout.splitlines() if line.startswith("| ")]
    header, row = (line.strip("| ").split(" | ") for line in lines)
    cells = dict(zip(header, row, strict=True))
    assert cells["Workflow"] == "run-directory"
    for label in ("Command", "Python", "Baseline"):
        assert float(cells[f"{label}, s"]) > 0
        assert float(cells[f"{label}, MB"]) > 0
