"""Each workflow as a program that calls mgekit, and as the script that a user would write instead.

A program reads the directory that `generators.write_project` wrote, and writes in the working
directory. The scripts start from a ready ONNX file or PyTorch module, and pay for no conversion.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

SIZE, SCALE = (224, 224), 0.004


def prepare_command(*arguments):
    """Return a function that runs a new Python process, in an empty directory."""
    command = [sys.executable, *arguments]
    return lambda: subprocess.run(command, check=True, cwd=tempfile.mkdtemp(dir="."))


def prepare_program(name, warm_up_arguments, arguments):
    """Return a call of a program, whose imports a run on a small project has already done."""
    globals()[name](*warm_up_arguments)
    os.chdir(tempfile.mkdtemp(dir="."))
    return lambda: globals()[name](*arguments)


def get_network_name(project):
    return Path(project).name.rpartition("-")[0]


def create_preparation():
    import mgekit

    return mgekit.ImagePreparation(size=SIZE, scale=SCALE)


def summarize_model(project):
    import mgekit

    print(mgekit.summary(f"{project}/net.mge"))


def run_images(project, source, target):
    import mgekit

    options = {"output": target, "preparation": create_preparation()}
    print(mgekit.run(f"{project}/net.mge", f"{project}/{source}", **options))


def evaluate_model(project):
    import mgekit

    preparation = create_preparation()
    print(mgekit.evaluate(f"{project}/net.mge", f"{project}/photos", preparation=preparation))


def convert_model(project, source, target):
    import mgekit

    print(mgekit.convert(f"{project}/{source}", target))


def quantize_model(project):
    import mgekit

    model = mgekit.load(f"{project}/net.mge")
    quantized = mgekit.quantize(model, f"{project}/photos/0", preparation=create_preparation())
    mgekit.save(quantized, "int8.mge")


def trace_source(project):
    import mgekit
    from benchmarks.workers.source import load_image, load_network

    _, network = load_network(get_network_name(project), f"{project}/net.pkl")
    mgekit.save(mgekit.trace(network, {"x": load_image(f"{project}/x.npy")}), "net.mge")


def diff_models(project):
    import mgekit

    report = mgekit.diff(f"{project}/net.mge", f"{project}/net.onnx")
    assert report.ok, report


def draw_model(project):
    import mgekit

    mgekit.draw(f"{project}/net.mge", "net.svg", flat=True)


def copy_model(project):
    import mgekit

    mgekit.save(mgekit.load(f"{project}/net.mge"), "net.mge")


def call_network(project):
    from benchmarks.workers.source import prepare_eager_call

    prepare_eager_call(get_network_name(project), f"{project}/net.pkl", f"{project}/x.npy")()


def train_network(project):
    from benchmarks.workers.source import prepare_training_step

    prepare_training_step(get_network_name(project), project, 1)()


# The baselines.


def read_images(path):
    import numpy as np
    from PIL import Image

    for image_path in sorted(Path(path).rglob("*.jpg")) or [Path(path)]:
        image = Image.open(image_path).convert("RGB").resize(SIZE, Image.BILINEAR)
        yield image_path, np.asarray(image, "float32").transpose(2, 0, 1)[None] * SCALE


def open_session(path):
    from benchmarks.workers.runtimes import open_onnxruntime

    return open_onnxruntime(path)


def compare_outputs(project, path):
    import numpy as np

    image = np.load(f"{project}/x.npy")
    actual, expected = (open_session(x)(image) for x in (path, f"{project}/net.onnx"))
    np.testing.assert_allclose(actual, expected, atol=1e-3 * abs(expected).max())


def summarize_with_onnx(project, *_):
    import collections
    import math

    import onnx

    graph = onnx.shape_inference.infer_shapes(onnx.load(f"{project}/net.onnx")).graph
    print(graph.input, graph.output, collections.Counter(node.op_type for node in graph.node))
    print(sum(math.prod(weight.dims) for weight in graph.initializer))


def run_with_onnxruntime(project, source, _):
    import numpy as np

    run_model = open_session(f"{project}/net.onnx")
    for path, image in read_images(f"{project}/{source}"):
        np.save(path.stem, run_model(image))


def evaluate_with_onnxruntime(project):
    run_model, images = open_session(f"{project}/net.onnx"), read_images(f"{project}/photos")
    matches = [run_model(image).argmax() == int(path.parent.name) for path, image in images]
    print(sum(matches) / len(matches))


def export_with_pytorch(project, *_):
    import torch

    from benchmarks.workers.source import load_pytorch_source

    module = load_pytorch_source(f"{project}/net.py")
    torch.onnx.export(module, (torch.rand(1, 3, *SIZE),), "net.onnx", dynamo=False)
    compare_outputs(project, "net.onnx")


def copy_with_onnx(project, *_):
    """A lower bound for a verified conversion: read a model, write it, and compare both files."""
    import onnx

    onnx.save(onnx.load(f"{project}/net.onnx"), "net.onnx")
    compare_outputs(project, "net.onnx")


def save_with_safetensors(project, *_):
    import onnx
    from safetensors.numpy import save_file

    weights = onnx.load(f"{project}/net.onnx").graph.initializer
    save_file({x.name: onnx.numpy_helper.to_array(x) for x in weights}, "net.safetensors")


def quantize_onnx_file(source, target, samples):
    """Use uint8 activations, int8 weights and per-tensor scales, which is fastest on x86."""
    import logging

    from onnxruntime import quantization

    class SampleReader(quantization.CalibrationDataReader):
        remaining = iter(samples)

        def get_next(self):
            return next(self.remaining, None)

    logging.disable(logging.WARNING)  # it recommends a preprocessing step that is not needed here
    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(source, target, SampleReader(), activation_type=unsigned)


def quantize_with_onnxruntime(project):
    samples = ({"data": image} for _, image in read_images(f"{project}/photos/0"))
    quantize_onnx_file(f"{project}/net.onnx", "int8.onnx", samples)


def trace_with_megengine(project):
    from benchmarks.workers.generators import trace_in_megengine
    from benchmarks.workers.source import load_image, load_network

    _, network = load_network(get_network_name(project), f"{project}/net.pkl")
    trace_in_megengine(network, load_image(f"{project}/x.npy")).dump("net.mge", arg_names=["x"])


def diff_with_onnxruntime(project):
    compare_outputs(project, f"{project}/net.onnx")


def draw_with_graphviz(project):
    import onnx

    nodes = onnx.load(f"{project}/net.onnx").graph.node
    producers = {name: index for index, node in enumerate(nodes) for name in node.output}
    lines = [f"{index} [label={node.op_type}]" for index, node in enumerate(nodes)]
    for index, node in enumerate(nodes):
        lines += [f"{producers[name]} -> {index}" for name in node.input if name in producers]
    source_code = "digraph {" + "\n".join(lines) + "}"
    subprocess.run(["dot", "-Tsvg", "-onet.svg"], input=source_code, text=True, check=True)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
