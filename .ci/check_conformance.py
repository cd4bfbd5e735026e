"""Run one conformance check, and compare its failures with those in conformance.toml.

    python .ci/check_conformance.py SHARED_DIRECTORY CHECK_NAME

The exit status is 0 only if exactly the listed cases fail, and each with an MgekitError.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Mapping
from pathlib import Path

CHECKS_PATH = Path(__file__).with_name("conformance.toml")
#: How conformance.py starts the reason of a case that raised an MgekitError.
REJECTION_PREFIX = "refused, "
RETRY_COUNT = 2
#: Makes glibc overwrite each block that it allocates, which hides reads of uninitialized memory.
RETRY_ENVIRONMENT = {"GLIBC_TUNABLES": "glibc.malloc.perturb=165:glibc.malloc.tcache_count=0"}
#: Each case runs in a forked child, so the lazy parts of mgekit are imported before the forks.
LAUNCHER = """import runpy, sys, mgekit
[getattr(mgekit, name) for name in dir(mgekit)]
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")"""


def run_check(
    shared_directory: Path, arguments: list[str], environment: Mapping[str, str]
) -> dict[str, str]:
    """Return the reason for each failed case. Raise if the check crashes or selects no case."""
    with tempfile.TemporaryDirectory() as directory:
        report_path = Path(directory, "failures.json")
        command = [sys.executable, "-c", LAUNCHER, str(shared_directory / "conformance.py")]
        process = subprocess.run(
            [*command, *arguments, "--report", str(report_path)],
            cwd=shared_directory / "corpus",
            env={**os.environ, **environment},
        )
        failures = json.loads(report_path.read_text("utf-8"))
    if not failures:
        process.check_returncode()
    return failures


def find_mismatches(failures: Mapping[str, str], expected_failures: list[str]) -> list[str]:
    """Describe each difference between `failures` and `expected_failures`."""
    mismatches = [f"unexpected pass: {case}" for case in expected_failures if case not in failures]
    for case, reason in failures.items():
        if case not in expected_failures:
            mismatches.append(f"unexpected failure: {case}: {reason}")
        elif not reason.startswith(REJECTION_PREFIX):
            mismatches.append(f"expected an MgekitError: {case}: {reason}")
    return mismatches


def main(shared_directory: Path, check_name: str) -> int:
    check = tomllib.loads(CHECKS_PATH.read_text("utf-8"))[check_name]
    arguments = [os.path.expandvars(word) for word in shlex.split(check["arguments"])]
    failures = run_check(shared_directory, arguments, {})
    for case in check.get("retry", []) * RETRY_COUNT:
        if failures.pop(case, None):
            pattern = f"^{re.escape(case.partition('/')[2])}$"
            retry_arguments = [*arguments, "--only", pattern]
            failures |= run_check(shared_directory, retry_arguments, RETRY_ENVIRONMENT)
    mismatches = find_mismatches(failures, check.get("expected_failures", []))
    print(*mismatches or [f"{check_name}: the {len(failures)} failures are expected"], sep="\n")
    return bool(mismatches)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve(), sys.argv[2]))
