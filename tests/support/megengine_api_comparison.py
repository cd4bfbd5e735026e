"""Compares the compatibility layer with MegEngine's Python API, call by call.

python tests/support/megengine_api_comparison.py [--seeds N] [--only REGEX]

This file is also the program that runs under MegEngine's interpreter.
"""

import argparse
import inspect
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from megengine_api_cases import FAMILIES, build_cases, collect_arrays

#: MegEngine's own namespaces that a TracedModule or a model's source can call into.
NAMESPACES = [
    "functional", "functional.nn", "functional.vision", "functional.loss", "functional.metric",
    "functional.quantized", "module", "module.qat", "module.quantized", "quantization",
]  # fmt: skip


def collect_case_keys(mge, only=""):
    """Map the key of each case to the function that builds its family of cases."""
    pairs = ((key, family) for family in FAMILIES for key in build_cases(mge, family))
    return {key: family for key, family in pairs if re.search(only, key)}


def run_in_megengine(*arguments):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    command = [os.environ["MEGENGINE_PYTHON"], "-B", __file__, "--serve", *map(str, arguments)]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-2000:]


def find_mismatches(seeds, only=""):
    """Describe each call whose outputs differ from MegEngine's. Skip those that it rejects."""
    import mgekit.megengine as mge

    mismatches = []
    with tempfile.TemporaryDirectory() as directory:
        run_in_megengine("outputs", directory, seeds, only)
        for key, family in collect_case_keys(mge, only).items():
            completed_seeds = [
                s for s in range(seeds) if Path(directory, f"{key} {s}.npz").exists()
            ]
            if not completed_seeds:
                errors = [path.read_text() for path in Path(directory).glob(f"{key} 0.error")]
                mismatches.append(f"{key}: MegEngine produced no output {errors}")
            for seed in completed_seeds:
                with np.load(Path(directory, f"{key} {seed}.npz")) as saved:
                    expected = list(saved.values())
                try:
                    mismatch = describe_mismatch(
                        collect_arrays(build_cases(mge, family, key, seed)[key]()), expected
                    )
                except Exception as error:
                    mismatch = repr(error)[:300]
                mismatches += [f"{key}, seed {seed}: {mismatch}"] if mismatch else []
    return mismatches


def describe_mismatch(arrays, expected):
    if len(arrays) != len(expected):
        return f"expected {len(expected)} outputs, got {len(arrays)}"
    for i, (actual_array, expected_array) in enumerate(zip(arrays, expected)):
        if (actual_array.dtype, actual_array.shape) != (expected_array.dtype, expected_array.shape):
            return (
                f"output {i}: expected {expected_array.dtype}{expected_array.shape}, got "
                f"{actual_array.dtype}{actual_array.shape}"
            )
        tolerance = {"float16": 2e-3, "float32": 1e-4}.get(expected_array.dtype.name, 0)
        if not np.allclose(actual_array, expected_array, tolerance, tolerance, equal_nan=True):
            max_error = np.abs(actual_array.astype(float) - expected_array).max()
            return f"output {i} has a maximum absolute error of {max_error:.3g}"
    return None


def format_signature(function):
    """Format the name, kind and literal default of each parameter of `function`."""

    def format_default(parameter):
        default = parameter.default
        if default is parameter.empty:
            return ""
        is_literal = default is None or type(default) in (str, bool, int, float, tuple)
        return f"={float(default) if type(default) is int else default!r}" if is_literal else "=..."

    parameters = inspect.signature(function).parameters.values()
    return [f"{p.kind.name} {p.name}{format_default(p)}" for p in parameters if p.name != "self"]


def collect_signatures(mge, is_included=lambda namespace, member: True):
    """Return the signatures of the public functions, layer constructors and `forward` methods."""
    signatures_by_name = {}
    for namespace in NAMESPACES:
        module = mge
        for part in namespace.split("."):
            module = getattr(module, part)
        for name, member in vars(module).items():
            if name.startswith("_") or not is_included(namespace, member):
                continue
            if inspect.isfunction(member):
                signatures_by_name[f"{namespace}.{name}"] = format_signature(member)
            elif inspect.isclass(member) and issubclass(member, mge.module.Module):
                signatures_by_name[f"{namespace}.{name}"] = format_signature(member.__init__)
                if not inspect.isabstract(member):
                    signatures_by_name[f"{namespace}.{name}.forward"] = format_signature(
                        member.forward
                    )
    return signatures_by_name


def collect_reference_signatures():
    with tempfile.TemporaryDirectory() as directory:
        run_in_megengine("signatures", Path(directory, "signatures.json"))
        return json.loads(Path(directory, "signatures.json").read_text())


def _is_public_api(namespace, member):
    """Whether `member` is public API, not a helper that MegEngine's module imports or defines."""
    defining_module = sys.modules.get(getattr(member, "__module__", ""))
    package = "megengine." + namespace.removesuffix(".nn")  # which also exports its siblings' names
    if (
        defining_module is None
        or not defining_module.__name__.startswith(package)
        or "debug_param" in defining_module.__name__
    ):
        return False
    name = getattr(member, "__name__", None)
    return name in getattr(defining_module, "__all__", [name])


def _save_outputs(mge, family, key, seeds, directory):
    signal.alarm(60 + len(seeds))
    mge.config.async_level = 0  # otherwise an assignment through a mask races with its readers
    for seed in seeds:
        try:
            arrays = collect_arrays(build_cases(mge, family, key, seed)[key]())
            np.savez(Path(directory, f"{key} {seed}.npz"), *arrays)
        except Exception as error:
            Path(directory, f"{key} {seed}.error").write_text(" ".join(repr(error).split())[:300])
            mge.core._imperative_rt.core2.full_sync()


def _run_task(task, path, seeds=0, only=""):
    import megengine
    import megengine.functional.quantized
    import megengine.quantization

    if task == "signatures":
        Path(path).write_text(json.dumps(collect_signatures(megengine, _is_public_api)))
        return
    for key, family in collect_case_keys(megengine, only).items():
        if os.fork() == 0:  # MegEngine crashes on some arguments
            try:
                _save_outputs(megengine, family, key, range(int(seeds)), path)
            finally:
                os._exit(0)
        os.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--only", default="", metavar="REGEX")
    parser.add_argument("--serve", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        sys.exit(_run_task(*options.serve))
    lines = find_mismatches(options.seeds, options.only)
    print(*lines, f"{len(lines)} mismatches", sep="\n")
    sys.exit(bool(lines))
