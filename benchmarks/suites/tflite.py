"""Exported TFLite files in LiteRT with XNNPACK, beside those of onnx2tf from the ONNX export.

onnx2tf pins its dependencies and needs Python 3.12, so install it separately. Its files are cached.
Both sides have NHWC inputs, as onnx2tf writes them. Errors are relative L2 errors.
"""

import functools
import os
import shutil
import subprocess
from pathlib import Path

import mgekit
from benchmarks import models
from benchmarks.measurement import compute_relative_error, measure_functions, select_round_count
from benchmarks.tables import Table
from benchmarks.workers.runtimes import open_litert


def add_arguments(parser):
    models.add_network_argument(parser)
    parser.add_argument("--onnx2tf", default=shutil.which("onnx2tf"), help="its executable")
    parser.add_argument("--threads", type=int, default=1)


def convert_with_onnx2tf(options, network):
    """Return the path of the file, which does not exist if onnx2tf is not installed."""
    path = options.models / "onnx2tf" / f"{network}_float32.tflite"
    if options.onnx2tf and not path.exists():
        source = options.scratch_directory / f"{network}.onnx"
        mgekit.convert(models.get_dump(options, network), source, check=False)
        variables = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        variables["PATH"] = f"{Path(options.onnx2tf).parent}{os.pathsep}{os.environ['PATH']}"
        command = [options.onnx2tf, "-i", source, "-o", path.parent]
        subprocess.run(command, check=True, env=variables, capture_output=True)
    return path


def measure_network(options, network):
    paths = {"mgekit": options.scratch_directory / f"{network}.tflite"}
    mgekit.convert(models.get_dump(options, network), paths["mgekit"], check=False, nhwc=True)
    paths["onnx2tf"] = convert_with_onnx2tf(options, network)
    sample = models.load_sample(options, network)
    image, expected = (x.transpose(0, 2, 3, 1).copy() if x.ndim == 4 else x for x in sample)
    functions = {
        label: functools.partial(open_litert(path, options.threads), image)
        for label, path in paths.items()
        if path.exists()
    }
    results = measure_functions(options, functions, select_round_count(options, 11, 3))
    return {
        **{f"{label}, ms": results[label].milliseconds for label in paths},
        "Speedup": results["onnx2tf"].seconds / results["mgekit"].seconds,
        **{f"{x} error": compute_relative_error(results[x].output, expected) for x in paths},
    }


def run_suite(options):
    table = Table(f"LiteRT, with num_threads={options.threads}:")
    for network in options.networks:
        table.add_row(network, measure_network(options, network))
    table.print_markdown()
