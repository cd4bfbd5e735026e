import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

from mgekit.cli import main

DIGITS = Path(__file__).parents[2] / "examples" / "digits"


@dataclass
class CommandResult:
    status: int
    out: str
    err: str

    @property
    def error(self):
        """The single error line of a failed command."""
        (line,) = [line for line in self.err.splitlines() if line.startswith("mgekit: ")]
        assert "Traceback" not in self.err
        assert "internal error" not in line
        return line


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command in a directory with the digits example, and checks its exit status."""
    for name in ("digits.mge", "images.npy", "labels.npy", "scores.npy"):
        shutil.copy(DIGITS / name, tmp_path)
    monkeypatch.chdir(tmp_path)

    def run_command(line, *extra_arguments, status=0):
        result = CommandResult(
            main([*line.split(), *map(str, extra_arguments)]), *capsys.readouterr()
        )
        assert status is None or result.status == status, result
        return result

    return run_command
