"""The command skips the interpreter's teardown, which must lose no output."""

import subprocess
import sys
from pathlib import Path

import pytest


def run_in_subprocess(line):
    command = [sys.executable, "-m", "mgekit", *line.split()]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("line", ["info digits.mge", "info missing.mge", "info --unknown"])
def test_status_and_piped_output_match_those_of_main(cli, line):
    process, expected = run_in_subprocess(line), cli(line, status=None)
    assert process.returncode == expected.status
    assert (process.stdout, process.stderr) == (expected.out, expected.err)


def test_open_file_of_a_traced_program_is_flushed(cli):
    Path("net.py").write_text(
        "import sys\n"
        "sys.log_file = open('log.txt', 'w')\n"
        "def double(x):\n"
        "    sys.log_file.write('called')\n"
        "    return x * 2\n"
    )
    process = run_in_subprocess("trace net.py:double out.mge --input images.npy")
    assert process.returncode == 0, process.stderr
    assert Path("log.txt").read_text().startswith("called")
