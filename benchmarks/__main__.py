"""Run one suite on an idle machine, and print its Markdown tables.

  workflows        every workflow, beside the script that a user would write instead
  growth           the time and memory of every workflow at ten times the size
  inference        latency, throughput and start-up, beside MegEngine Lite and ncnn
  serialization    load and save, beside MegEngine
  source           eager calls, traces and generated PyTorch source
  training         a training step, beside PyTorch and MegEngine
  int8             int8 and float16, beside ONNX Runtime's quantizer and MegEngine
  int8_accuracy    int8 on trained weights
  tflite           exported files in LiteRT, beside onnx2tf's
  tflite_rounding  LiteRT's int8 outputs, beside MegEngine's
  gpu              latency on a GPU, beside PyTorch
  prepare          generate the cached models, which a suite otherwise does on first use

`python -m benchmarks SUITE --help` lists a suite's options.
"""

import argparse
import compileall
import importlib
import importlib.util
import os
import pkgutil
import signal
import sys
import tempfile
from pathlib import Path

from benchmarks import suites
from benchmarks.measurement import ROOT, WorkerError


def resolve_path(argument):
    return Path(argument).resolve()


def parse_arguments(arguments):
    """Return the suite's module and its options. No other suite is imported."""
    formatter = {"formatter_class": argparse.RawDescriptionHelpFormatter}
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__, **formatter)
    names = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    parser.add_argument("suite", choices=names, metavar="SUITE")
    name = parser.parse_args(arguments[:1]).suite
    suite = importlib.import_module(f"benchmarks.suites.{name}")

    parser = argparse.ArgumentParser(f"{parser.prog} {name}", None, suite.__doc__, **formatter)
    parser.add_argument("--quick", action="store_true", help="run fewer rounds and variants")
    parser.add_argument("--rounds", type=int, help="override the number of interleaved rounds")
    parser.add_argument("--clock", choices=["wall", "cpu"], default="wall")
    parser.add_argument("--baseline", type=resolve_path, help="the src of another checkout")
    parser.add_argument(
        "--models",
        type=resolve_path,
        default=ROOT / "build" / "benchmarks",
        help="the cache directory of generated models; by default build/benchmarks",
    )
    parser.add_argument(
        "--megengine-python",
        default=os.environ.get("MEGENGINE_PYTHON"),
        help="an interpreter with MegEngine 1.13; by default MEGENGINE_PYTHON",
    )
    if hasattr(suite, "add_arguments"):
        suite.add_arguments(parser)
    options = parser.parse_args(arguments[1:])
    if options.baseline and not (options.baseline / "mgekit").is_dir():
        parser.error(f"--baseline must contain the directory mgekit, got {options.baseline}")
    return suite, options


def main():
    suite, options = parse_arguments(sys.argv[1:])
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # the baselines import ONNX Runtime directly
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwinding ends the workers
    # pip compiles a package's bytecode as it installs it, but not an editable one's.
    package_directory = Path(importlib.util.find_spec("mgekit").origin).parent
    for directory in filter(None, (package_directory, ROOT / "benchmarks", options.baseline)):
        compileall.compile_dir(directory, quiet=1)
    with tempfile.TemporaryDirectory() as directory:
        options.scratch_directory = Path(directory)
        try:
            suite.run_suite(options)
        except WorkerError as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
