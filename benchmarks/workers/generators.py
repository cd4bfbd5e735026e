"""Generators of the cached files. Each writes `path` last, so that its presence marks success."""

import shutil
import subprocess
from pathlib import Path

import numpy as np

CLASS_COUNT = 8
IMAGE_SIZE = (640, 480)


def trace_in_megengine(network, image, symbolic=True):
    import megengine

    traced = megengine.jit.trace(lambda x: network(x), symbolic=symbolic, capture_as_const=True)
    traced(megengine.tensor(image))
    return traced


def run_in_megengine(path, image):
    from benchmarks.workers.runtimes import open_megengine

    return open_megengine(str(path), 1)(image)


def write_dumps(path, name):
    """Write a checkpoint, an .npz sample, and the dumps .mge, .raw.mge and .nchw88.mge."""
    import megengine

    from benchmarks.networks import BUILDERS, generate_network

    network, image = generate_network(name)
    traced, stem = trace_in_megengine(network, image), path.removesuffix(".pkl")
    common = {"arg_names": ["data"], "output_names": ["out"], "dump_format": "FBS_V2"}
    traced.dump(f"{stem}.mge", **common)
    np.savez(f"{stem}.npz", **{"in:data": image, "out:0": run_in_megengine(f"{stem}.mge", image)})
    if name in BUILDERS:
        traced.dump(f"{stem}.raw.mge", **common, optimize_for_inference=False)
        blocked = {"enable_nchw88": True, "enable_fuse_conv_bias_nonlinearity": True}
        traced.dump(f"{stem}.nchw88.mge", **common, **blocked)
    megengine.save(network.state_dict(), path)


def write_chain(path):
    """Write 2,000 small blocks, for which the operator count dominates the cost."""
    import megengine

    rng = np.random.default_rng(0)
    layers = [megengine.module.Conv2d(4, 4, 3, padding=1) for _ in range(2000)]
    for layer in layers:
        layer.bias[...] = rng.normal(size=(1, 4, 1, 1)).astype("float32")

    def run_chain(x):
        for layer in layers:
            x = megengine.functional.tanh(layer(x))
        return x

    traced = trace_in_megengine(run_chain, np.ones((1, 4, 8, 8), "float32"), symbolic=False)
    traced.dump(path, arg_names=["data"], output_names=["out"], optimize_for_inference=False)


def write_traced_module(path, name):
    import megengine
    from megengine.traced_module import trace_module

    from benchmarks.networks import generate_network

    network, image = generate_network(name)
    megengine.save(trace_module(network, megengine.tensor(image)), path)


def write_quantized_dumps(path, name):
    """Write an .npz sample, and the dumps .float32.mge and .int8.mge, which MegEngine quantizes."""
    import megengine
    from megengine import quantization
    from megengine.quantization.quantize import quantize, quantize_qat

    from benchmarks.quantizable_networks import build_quantizable_network

    def dump_network(suffix):
        network.eval()
        options = {"output_names": ["out"], "enable_fuse_conv_bias_nonlinearity": True}
        target = str(Path(path).with_suffix(suffix))
        trace_in_megengine(network, images[:1]).dump(target, arg_names=["data"], **options)

    megengine.config.async_level = 0
    np.random.seed(0)
    network = build_quantizable_network(name)
    images = np.random.randn(2, 3, 224, 224).astype("float32")
    for module in network.modules():
        if isinstance(module, megengine.module.BatchNorm2d):
            module.momentum = 0.0  # use the statistics of these images
    network(megengine.tensor(images))
    dump_network(".float32.mge")
    quantize_qat(network, qconfig=quantization.min_max_fakequant_qconfig)
    network.eval()
    quantization.enable_observer(network)
    network(megengine.tensor(images))
    quantize(network)
    dump_network(".int8.mge")
    np.savez(path, **{"in:data": images[:1]})


def write_ncnn_model(path, source):
    """Convert mgekit's ONNX export with pnnx."""
    import importlib.util

    import mgekit

    mgekit.convert(source, "net.onnx", opset=17, check=False)
    pnnx = Path(importlib.util.find_spec("pnnx").origin).with_name("pnnx")
    subprocess.run([pnnx, "net.onnx", "fp16=0"], check=True)
    shutil.move("net.ncnn.bin", Path(path).with_suffix(".bin"))
    shutil.move("net.ncnn.param", path)


def write_project(path, name, image_count):
    """Write a user's files: net.mge, .onnx, .py and .pkl, x.npy and photos/CLASS/."""
    from PIL import Image

    import mgekit
    from benchmarks.workers.source import import_megengine

    megengine, directory = import_megengine(), Path(path).parent
    from benchmarks.networks import generate_network

    rng = np.random.default_rng(0)
    for index in range(image_count):
        class_directory = directory / "photos" / str(index % CLASS_COUNT)
        class_directory.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(rng.integers(256, size=(30, 40, 3), dtype="uint8"))
        image.resize(IMAGE_SIZE).save(class_directory / f"{index}.jpg")
    network, image = generate_network(name)
    np.save(directory / "x.npy", image)
    megengine.save(network.state_dict(), str(directory / "net.pkl"))
    shapes = {"data": ("N", *image.shape[1:])}
    model = mgekit.trace(lambda data: network(data), {"data": image}, shapes=shapes, check=False)
    mgekit.convert(model, directory / "net.onnx", check=False)
    mgekit.convert(model, directory / "net.py", shapes=shapes, check=False)
    mgekit.save(model, path)
