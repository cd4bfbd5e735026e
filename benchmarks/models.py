"""The cache of generated models and inputs. Delete a file in --models to generate it again."""

import importlib.util
import sys

import numpy as np

from benchmarks.measurement import Contender, Worker
from benchmarks.workers import generators

NETWORKS = ("resnet18", "resnet50", "mobilenet_v2", "shufflenet_v2", "unet", "vit_small")
CONVOLUTIONAL_NETWORKS = NETWORKS[:5]


def add_network_argument(parser, default=NETWORKS):
    parser.add_argument("--networks", nargs="+", default=default, choices=default)


def generate_once(options, path, generator, *arguments, environment="megengine"):
    """Return `path`. If it is missing, call `generator(path, *arguments)`, which writes it last."""
    if not path.exists():
        print(f"generating {path}", file=sys.stderr)
        path.parent.mkdir(parents=True, exist_ok=True)
        worker = Worker(options, Contender(generator, [path, *arguments], environment))
        try:
            worker.read_response()
        finally:
            worker.close()
    return path


def get_dump(options, network, suffix=".mge"):
    """Return the path of a file that `generators.write_dumps` describes."""
    stem = network.rpartition("/")[2]
    generate_once(options, options.models / f"{stem}.pkl", generators.write_dumps, network)
    return options.models / f"{stem}{suffix}"


def load_sample(options, network):
    """Return the network's example input, and MegEngine's output for it."""
    with np.load(get_dump(options, network, ".npz")) as sample:
        return sample["in:data"], sample["out:0"]


def get_chain(options):
    return generate_once(options, options.models / "chain.mge", generators.write_chain)


def get_traced_module(options, network):
    path = options.models / f"{network}.tm"
    return generate_once(options, path, generators.write_traced_module, network)


def get_quantized_dump(options, network, suffix):
    """Return the path of a file that `generators.write_quantized_dumps` describes."""
    path = options.models / "quantized" / f"{network}.npz"
    generate_once(options, path, generators.write_quantized_dumps, network)
    return path.with_suffix(suffix)


def get_ncnn_model(options, network):
    """Return None if ncnn cannot run the network, or its converter pnnx is not installed."""
    if network not in CONVOLUTIONAL_NETWORKS or not importlib.util.find_spec("pnnx"):
        return None
    path, source = options.models / f"{network}.ncnn.param", get_dump(options, network)
    return generate_once(options, path, generators.write_ncnn_model, source, environment="mgekit")


def get_project(options, network, image_count=8):
    """Return a directory that `generators.write_project` describes. It needs no MegEngine."""
    path = options.models / f"{network}-{image_count}" / "net.mge"
    arguments = generators.write_project, network, image_count
    return generate_once(options, path, *arguments, environment="mgekit").parent
