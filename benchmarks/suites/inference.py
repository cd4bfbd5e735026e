"""Latency, throughput and start-up, beside MegEngine Lite and ncnn. Every output is verified.

ncnn needs `pip install ncnn pnnx`. --quick omits the throughput and all of --also.
"""

import functools
import timeit
from pathlib import Path

import numpy as np

from benchmarks import models
from benchmarks.measurement import (
    Contender,
    compute_relative_error,
    measure_contenders,
    measure_functions,
    measure_starts,
    select_round_count,
    verify_output,
)
from benchmarks.tables import Table
from benchmarks.workers import runtimes

BATCH_SIZE = 16
WARM_UP_SECONDS = 0.25
#: The runtime, the suffix of its file, its options, and the largest relative L2 error.
VARIANTS = {
    "mgekit": ("mgekit", ".mge", {}, 1e-4),
    "checkout": ("mgekit", ".mge", {}, 1e-4),
    "lite": ("lite", ".mge", {}, 1e-2),
    "ncnn": ("ncnn", None, {}, 1e-3),
    "lite-profiled": ("lite", ".mge", {"is_profiled": True}, 1e-2),
    "lite-nchw88": ("lite", ".nchw88.mge", {}, 1e-2),
    "unoptimized-dump": ("mgekit", ".raw.mge", {}, 1e-4),
    "nchw88-dump": ("mgekit", ".nchw88.mge", {}, 1e-4),
    "openvino": ("mgekit", ".mge", {"backend": "openvino"}, 1e-4),
    "bfloat16": ("mgekit", ".mge", {"precision": "bfloat16"}, 5e-2),
    "numpy": ("mgekit", ".mge", {"backend": "numpy"}, 1e-4),
}
DEFAULT_EXTRAS = ["lite-profiled", "unoptimized-dump", "nchw88-dump", "openvino", "bfloat16"]
BASELINE_NAMES = {
    "lite": "Lite default",
    "lite-profiled": "Lite profiled",
    "lite-nchw88": "Lite nchw88",
    "ncnn": "ncnn",
    "checkout": "checkout",
}


def add_arguments(parser):
    models.add_network_argument(parser)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--throughput", action="store_true", help="measure it despite --quick")
    parser.add_argument(
        "--also",
        nargs="*",
        choices=list(VARIANTS)[4:],
        help="by default, all but numpy and lite-nchw88, which hangs on some processors",
    )
    parser.add_argument("--onnx", type=Path, help="a directory with each network as NAME.onnx")


def create_contenders(options, network, labels, batch_size=1):
    sample_path, contenders = models.get_dump(options, network, ".npz"), {}
    for label in labels:
        runtime, suffix, keywords, _ = VARIANTS[label]
        if suffix:
            path = models.get_dump(options, network, suffix)
        elif not (path := models.get_ncnn_model(options, network)):
            continue
        default = "megengine" if runtime == "lite" else "library"
        contenders[label] = Contender(
            runtimes.prepare_inference,
            [runtime, path, sample_path, options.threads, batch_size, keywords],
            label if label in ("mgekit", "checkout") else default,
            timeout_seconds=45 if label == "lite-nchw88" else 600,
        )
    return contenders


def verify_outputs(results, expected):
    for label in results.keys() & VARIANTS.keys():
        verify_output(label, results[label], expected, VARIANTS[label][-1])
    return results


def measure_latency(options, network, extras):
    contenders = create_contenders(options, network, [*list(VARIANTS)[:4], *extras])
    for runtime in ("onnxruntime", "openvino") if options.onnx else ():
        # These files have other weights, so their outputs cannot be verified.
        paths = (
            options.onnx.resolve() / f"{network}.onnx",
            models.get_dump(options, network, ".npz"),
        )
        arguments = [runtime, *paths, options.threads]
        contenders[f"direct ONNX, {runtime}"] = Contender(runtimes.prepare_inference, arguments)
    round_count, call_count = select_round_count(options, 11, 5), 3 if options.quick else 5
    return measure_contenders(options, contenders, round_count, call_count, WARM_UP_SECONDS)


def format_rates(results, get_value):
    """Return each contender's `get_value(seconds)`, and mgekit's speedup over each baseline."""
    seconds = results["mgekit"].seconds
    cells = {"mgekit": get_value(seconds)}
    for label, name in BASELINE_NAMES.items():
        cells[name] = get_value(results[label].seconds)
        cells[f"Speedup over {name}"] = results[label].seconds / seconds
    return cells


def format_start_up(results):
    actual = results["mgekit"]
    cells = {"mgekit, s": actual.start_seconds, "mgekit, MB": actual.peak_megabytes}
    for label, name in (("lite", "Lite"), ("checkout", "checkout")):
        baseline = results[label]
        cells[f"{name}, s"], cells[f"{name}, MB"] = baseline.start_seconds, baseline.peak_megabytes
        cells[f"Speedup over {name}"] = baseline.start_seconds / actual.start_seconds
        cells[f"Memory ratio to {name}"] = baseline.peak_megabytes / actual.peak_megabytes
    return cells


def measure_call_overhead(options, call_count=1000):
    import mgekit

    model = mgekit.Model({"y": mgekit.ops.relu(mgekit.ops.input("x", "float32", (1, 8)) + 1)})
    runners = {
        "mgekit": mgekit.Session(model, threads=1),
        "ONNX Runtime": runtimes.open_onnxruntime(mgekit.to_onnx(model).SerializeToString(), 1),
    }
    x = np.ones((1, 8), "float32")
    functions = {
        label: functools.partial(timeit.timeit, functools.partial(run_model, x), number=call_count)
        for label, run_model in runners.items()
    }
    results = measure_functions(options, functions, select_round_count(options, 21, 7))
    table = Table("Microseconds for a call of a trivial model:", "Model")
    table.add_row("relu(x + 1)", {x: 1e6 * results[x].seconds / call_count for x in runners})
    return table


def run_suite(options):
    extras = DEFAULT_EXTRAS * (not options.quick) if options.also is None else options.also
    latency = Table(f"Milliseconds at batch 1, with {options.threads} threads:")
    variants = Table("Latency relative to mgekit's on the optimized NCHW dump:")
    throughput = Table(f"Images per second at batch {BATCH_SIZE}:")
    start_up = Table("The time from process start to the first output, and the peak memory:")
    core_labels = "mgekit", "checkout", "lite"
    for network in options.networks:
        _, expected = models.load_sample(options, network)
        results = verify_outputs(measure_latency(options, network, extras), expected)
        cells = {
            f"Ratio, {label}": result.seconds / results["mgekit"].seconds
            for label, result in results.items()
            if label not in ("mgekit", *BASELINE_NAMES)
        }
        cells["bfloat16 error"] = compute_relative_error(results["bfloat16"].output, expected)
        variants.add_row(network, cells)
        latency.add_row(network, format_rates(results, lambda seconds: 1000 * seconds))

        contenders = create_contenders(options, network, core_labels)
        results = measure_starts(options, contenders, select_round_count(options, 11, 3))
        start_up.add_row(network, format_start_up(results))

        if options.throughput or not options.quick:
            contenders = create_contenders(options, network, core_labels, BATCH_SIZE)
            results = measure_contenders(options, contenders, 1, 2)
            verify_outputs(results, expected.repeat(BATCH_SIZE, axis=0))
            throughput.add_row(network, format_rates(results, lambda seconds: BATCH_SIZE / seconds))
    for table in (latency, variants, throughput, start_up, measure_call_overhead(options)):
        table.print_markdown()
