"""Fuzz one of the targets in targets.py with atheris, seeded from the tests' files.

python fuzz/run.py containers|wrappers|raw|checkpoints|sessions [libFuzzer's options]
"""

import os
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["mgekit"]):
    import targets

    # Otherwise they would be imported later, uninstrumented.
    import mgekit.formats.mge.package.wrappers
    import mgekit.runtime.session  # noqa: F401


def run_target(data):
    targets.TARGETS[sys.argv[1]](data)  # libFuzzer expects no return value


if __name__ == "__main__":
    os.environ.update(targets.SMALL_TENSORS)
    target = targets.TARGETS[sys.argv[1]]
    with tempfile.TemporaryDirectory() as corpus:
        for index, seed in enumerate(targets.load_seeds(target)):
            if len(seed) < 2**14:
                Path(corpus, str(index)).write_bytes(seed)
        limits = ["-timeout=5", "-rss_limit_mb=2048"]
        atheris.Setup([sys.argv[0], corpus, *limits, *sys.argv[2:]], run_target)
        atheris.Fuzz()
