"""`python -m mgekit.megengine SCRIPT ARGS` runs a script that was written for MegEngine."""

import os
import runpy
import sys

from mgekit.megengine.installation import install
from mgekit.megengine.numpy_aliases import install_numpy_aliases

USAGE = """usage: python -m mgekit.megengine [--backend NAME] [--device NAME] SCRIPT.py [ARGS...]
       python -m mgekit.megengine [--backend NAME] [--device NAME] -m MODULE [ARGS...]

Runs the script as Python would, with mgekit's compatibility layer installed as `megengine`."""


def main(arguments: list[str]) -> None:
    if arguments[:1] in (["-h"], ["--help"]):
        print(USAGE)
        return
    options = {}
    while arguments[1:] and arguments[0] in ("--backend", "--device"):
        flag, options[flag[2:]], *arguments = arguments
    if arguments in ([], ["-m"]):
        sys.exit(USAGE)
    install(**options)
    install_numpy_aliases()
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    elif os.path.exists(arguments[0]):
        sys.argv = arguments
        sys.path.insert(0, os.path.dirname(os.path.abspath(arguments[0])))
        runpy.run_path(arguments[0], run_name="__main__")
    else:
        sys.exit(f"mgekit: the script {arguments[0]} does not exist")


if __name__ == "__main__":
    main(sys.argv[1:])
