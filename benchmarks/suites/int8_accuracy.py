"""The accuracy of int8 on trained weights. Errors are relative L2 errors against float32.

The digits model is scored on the images that its training held out, which needs scikit-learn.
--photos adds timm's `a1_in1k` ResNets, beside ONNX Runtime's `quantize_static`, which needs
huggingface_hub. They are calibrated on crops of every fourth image, and compared on the others.
--targets adds an ONNX model with one input, quantized for each target and run in its own runtime.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

import mgekit
from benchmarks.measurement import ROOT, Contender, compute_relative_error, measure_contenders
from benchmarks.suites.int8 import open_session, quantize_with_onnxruntime
from benchmarks.tables import Table
from benchmarks.workers import runtimes
from mgekit import ops

TARGET_RUNTIMES = {".onnx": "onnxruntime", ".tflite": "litert", ".mge": "lite"}
HELD_OUT = 300
#: The side of each crop as a fraction of the image's shorter side, and its relative position.
CROPS = [
    (0.875, 0.5, 0.5),
    (0.5, 0.5, 0.5),
    *((0.65, x, y) for x in (0.1, 0.9) for y in (0.1, 0.9)),
]


def add_arguments(parser):
    parser.add_argument("--photos", type=Path, help="a directory of photographs")
    parser.add_argument(
        "--targets",
        nargs=3,
        type=lambda argument: Path(argument).resolve(),
        metavar=("MODEL.onnx", "CALIBRATION.npy", "EVALUATION.npy"),
        help="each array has a row for each sample",
    )


def evaluate_digits():
    from sklearn.datasets import load_digits

    model = mgekit.load(ROOT / "examples" / "digits" / "digits.mge")
    dataset = load_digits()
    order = np.random.default_rng(0).permutation(len(dataset.target))  # as in its training
    images, labels = (dataset.images[order, None] / 16).astype("float32"), dataset.target[order]
    quantized = mgekit.quantize(model, [{"data": images[HELD_OUT:]}])
    before, after = (
        100 * np.mean(mgekit.Session(variant)(images[:HELD_OUT])[0].argmax(1) == labels[:HELD_OUT])
        for variant in (model, quantized)
    )
    print(f"digits, {HELD_OUT} images: {before:.2f}% in float32, {after:.2f}% in int8.\n")
    if before - after > 0.5:
        sys.exit(f"int8 lost {before - after:.2f} percentage points, expected at most 0.5")


def build_resnet(name):
    from huggingface_hub import hf_hub_download

    weights = mgekit.load_weights(hf_hub_download(f"timm/{name}.a1_in1k", "model.safetensors"))

    def build_conv_bn(x, conv, norm, stride):
        weight = weights[f"{conv}.weight"]
        stride = stride if weight.shape[-1] > 1 or "downsample" in conv else 1
        x = ops.conv2d(x, weight, stride=stride, padding=weight.shape[-1] // 2)
        parts = ("running_mean", "running_var", "weight", "bias")
        return ops.batch_norm(x, *(weights[f"{norm}.{part}"] for part in parts))

    x = ops.input("data", "float32", (1, 3, 224, 224))
    x = ops.max_pool2d(ops.relu(build_conv_bn(x, "conv1", "bn1", 2)), 3, 2, 1)
    for block in sorted({key[:8] for key in weights if key.startswith("layer")}):
        stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
        depth, y = 3 if f"{block}.conv3.weight" in weights else 2, x
        for i in range(1, depth + 1):
            y = build_conv_bn(
                y, f"{block}.conv{i}", f"{block}.bn{i}", stride if i == depth - 1 else 1
            )
            y = ops.relu(y) if i < depth else y
        if f"{block}.downsample.0.weight" in weights:
            x = build_conv_bn(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = ops.relu(x + y)
    features = ops.flatten(ops.adaptive_avg_pool2d(x, 1), 1)
    return mgekit.Model({"scores": ops.linear(features, weights["fc.weight"], weights["fc.bias"])})


def generate_crops(paths):
    for path in paths:
        image = Image.open(path).convert("RGB")
        for fraction, x_position, y_position in CROPS:
            side = fraction * min(image.size)
            left, top = x_position * (image.width - side), y_position * (image.height - side)
            crop = image.resize((224, 224), Image.BICUBIC, (left, top, left + side, top + side))
            pixels = (np.asarray(crop) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
            yield {"data": pixels.transpose(2, 0, 1)[None].astype("float32", order="C")}


def compare_scores(actual, expected):
    if actual is None:
        return {}
    agreement = np.mean(actual.argmax(1) == expected.argmax(1))
    return {
        "Top-1 agreement, %": 100 * agreement,
        "Error": compute_relative_error(actual, expected),
    }


def compare_resnets(options):
    paths = sorted(options.photos.iterdir())
    samples = list(generate_crops(paths[::4]))
    held_out = list(generate_crops(path for path in paths if path not in paths[::4]))
    table = Table(f"Calibrated on {len(samples)} crops, and compared on {len(held_out)}:")
    for name in ["resnet18"] + ["resnet50"] * (not options.quick):
        model = build_resnet(name)
        baseline_path = quantize_with_onnxruntime(options, model, samples)
        runners = {
            "float32": open_session(model),
            "mgekit": open_session(mgekit.quantize(model, samples)),
            "baseline": runtimes.open_onnxruntime(baseline_path, is_exact=True),
        }
        scores = {
            label: np.concatenate([run_model(feeds["data"]) for feeds in held_out])
            for label, run_model in runners.items()
        }
        for label in ("mgekit", "baseline"):
            table.add_row(f"{name}, {label}", compare_scores(scores[label], scores["float32"]))
    table.print_markdown()


def compare_targets(options):
    source, calibration_path, evaluation_path = options.targets
    expected = runtimes.prepare_dataset_inference("onnxruntime", source, evaluation_path)()
    input_name = mgekit.from_onnx(source).inputs[0].name
    samples = [{input_name: image[None]} for image in np.load(calibration_path)]
    table = Table(f"{source.name} in int8:", "Target")
    for suffix, runtime in TARGET_RUNTIMES.items():
        path = options.scratch_directory / f"int8{suffix}"
        report = mgekit.convert(source, path, quantize=samples, check=False)
        arguments = [runtime, path, evaluation_path]
        environment = "megengine" if runtime == "lite" else "mgekit"
        contender = Contender(runtimes.prepare_dataset_inference, arguments, environment)
        scores = measure_contenders(options, {runtime: contender})[runtime].output
        cells = {"Size, %": 100 * report.bytes / source.stat().st_size}
        cells["Layers"] = " ".join(x for x in report.notes if " layers" in x and ":" not in x)
        table.add_row(suffix, compare_scores(scores, expected) | cells)
    table.print_markdown()


def run_suite(options):
    evaluate_digits()
    if options.photos:
        compare_resnets(options)
    if options.targets:
        compare_targets(options)
