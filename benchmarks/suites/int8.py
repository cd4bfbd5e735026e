"""int8 and float16 on one thread, with random weights. Errors are relative L2 errors.

quantizer  mgekit's quantizer, beside ONNX Runtime's `quantize_static`, on held-out inputs
dumps      networks that MegEngine quantized, in mgekit and in MegEngine
lite       the sizes of the files that mgekit writes, and ResNet-50's latency in MegEngine Lite
rounding   the difference between the int8 kernels of the back ends and of MegEngine
"""

import functools

import numpy as np

import mgekit
from benchmarks import models
from benchmarks.measurement import (
    Contender,
    compute_relative_error,
    measure_contenders,
    measure_functions,
    select_round_count,
)
from benchmarks.tables import Table
from benchmarks.workers import runtimes
from benchmarks.workers.programs import quantize_onnx_file

QUANTIZABLE_NETWORKS = ("resnet18", "mobilenet_v2")


def add_arguments(parser):
    models.add_network_argument(parser)
    parser.add_argument("--tables", nargs="+", choices=TABLE_BUILDERS, default=list(TABLE_BUILDERS))


def quantize_with_onnxruntime(options, model, samples):
    source, target = (options.scratch_directory / f"{x}.onnx" for x in ("float32", "int8"))
    mgekit.convert(model, source, check=False)
    quantize_onnx_file(source, target, samples)
    return target


def open_session(model, **keywords):
    session = mgekit.Session(model, **keywords)
    return lambda images: session(images)[0]


def generate_images(model, count):
    return np.random.default_rng(1).standard_normal((count, *model.inputs[0].shape), np.float32)


def compare_quantizers(options):
    table = Table("mgekit's quantizer and the baseline:", mean_words=("ms", "error"))
    for network in filter(models.CONVOLUTIONAL_NETWORKS.__contains__, options.networks):
        model = mgekit.load(models.get_dump(options, network))
        images = generate_images(model, 6)
        samples, held_out = [{"data": image} for image in images[:4]], images[4:]
        baseline_path = quantize_with_onnxruntime(options, model, samples)
        runners = {
            "float32": open_session(model, threads=1),
            "int8": open_session(mgekit.quantize(model, samples), threads=1),
            "Baseline": runtimes.open_onnxruntime(baseline_path, 1),
        }
        functions = {x: functools.partial(run, held_out[0]) for x, run in runners.items()}
        results = measure_functions(options, functions, select_round_count(options, 11, 5))
        cells = {f"{label}, ms": result.milliseconds for label, result in results.items()}
        runners["Exact baseline"] = runtimes.open_onnxruntime(baseline_path, 1, is_exact=True)
        outputs = {label: np.stack([*map(run, held_out)]) for label, run in runners.items()}
        expected = outputs.pop("float32")
        cells |= {f"{x} error": compute_relative_error(y, expected) for x, y in outputs.items()}
        table.add_row(network, cells)
    return table


def create_dump_contenders(options, network, precisions):
    sample_path = models.get_quantized_dump(options, network, ".npz")
    return {
        f"{name}, {precision}": Contender(
            runtimes.prepare_inference,
            [name.lower(), sample_path.with_suffix(f".{precision}.mge"), sample_path, 1],
            name.lower(),
            is_pinned=True,
        )
        for name in ("mgekit", "MegEngine")
        for precision in precisions
    }


def compare_dumps(options):
    table = Table("Milliseconds for the networks that MegEngine quantized:")
    for network in filter(QUANTIZABLE_NETWORKS.__contains__, options.networks):
        contenders = create_dump_contenders(options, network, ("int8", "float32"))
        results = measure_contenders(options, contenders, select_round_count(options, 11, 3), 3)
        table.add_row(network, {label: results[label].milliseconds for label in contenders})
    return table


def compare_in_lite(options):
    table = Table("File sizes in percent of MegEngine's optimized dump, and milliseconds in Lite:")
    for network in options.networks:
        paths = {"Dump": models.get_dump(options, network)}
        model = mgekit.load(paths["Dump"])
        variants = {
            "float16": mgekit.optimize(model, precision="float16"),
            "int8": mgekit.quantize(model, [{"data": generate_images(model, 1)[0]}]),
        }
        if network == "resnet50":
            variants["Imported"] = mgekit.optimize(mgekit.from_onnx(mgekit.to_onnx(model)))
        cells = {}
        for label, variant in variants.items():
            paths[label] = options.scratch_directory / f"{label}.mge"
            mgekit.save(variant, paths[label])
            cells[f"{label}, %"] = 100 * paths[label].stat().st_size / paths["Dump"].stat().st_size
        if network == "resnet50":
            sample_path, setup = paths["Dump"].with_suffix(".npz"), runtimes.prepare_inference
            contenders = {
                label: Contender(setup, ["lite", path, sample_path, 1], "megengine")
                for label, path in paths.items()
            }
            results = measure_contenders(options, contenders, select_round_count(options, 7, 3))
            cells |= {f"{label}, ms": results[label].milliseconds for label in contenders}
        table.add_row(network, cells)
    return table


def compare_rounding(options):
    """Also inject only ONNX Runtime's first mismatch into the reference, to show its growth."""
    path = models.get_quantized_dump(options, "mobilenet_v2", ".int8.mge")
    model = mgekit.load(path)
    feeds = {"data": np.load(path.with_name("mobilenet_v2.npz"))["in:data"]}
    (last,) = model.outputs[0].owner.inputs
    layers = [*(op.output for op in model.operators if op.type == "ConvBias"), last]

    def compute_integers(model, backend="numpy"):
        outputs = mgekit.Session(model, backend=backend).run(feeds if model.inputs else {})
        return [x.astype(int) for x in outputs]

    subgraph = mgekit.Model(list(dict.fromkeys(layers)))
    expected, actual = compute_integers(subgraph), compute_integers(subgraph, "onnxruntime")
    outputs = {"mgekit, onnxruntime": actual[-1]}
    if mismatches := [i for i, (a, b) in enumerate(zip(actual, expected)) if (a != b).any()]:
        index = mismatches[0]
        constant = mgekit.ops.constant(actual[index], layers[index].dtype)
        injected = mgekit.replace(mgekit.Model(last), {layers[index]: constant})
        (outputs[f"mgekit, numpy, with onnxruntime's layer {index}"],) = compute_integers(injected)
    contender = create_dump_contenders(options, "mobilenet_v2", ["int8"])["MegEngine, int8"]
    scores = measure_contenders(options, {"MegEngine": contender})["MegEngine"].output
    if scores is not None:
        outputs["MegEngine, x86 kernels"] = np.rint(scores / last.dtype.scale)
    table = Table("The largest difference from the numpy back end, for MobileNetV2:", "Runtime")
    for label, output in outputs.items():
        table.add_row(label, {"LSB at the output": int(np.abs(output - expected[-1]).max())})
    return table


TABLE_BUILDERS = {
    "quantizer": compare_quantizers,
    "dumps": compare_dumps,
    "lite": compare_in_lite,
    "rounding": compare_rounding,
}


def run_suite(options):
    for name in options.tables:
        TABLE_BUILDERS[name](options).print_markdown()
