"""Latency on a GPU, beside PyTorch eager on the source that mgekit generates.

Each contender takes a NumPy array and returns one, so transfers count. PyTorch has cuDNN autotuning
enabled and TF32 disabled. The outputs are verified against mgekit's float32 on the CPU.
MegEngine is not needed.
"""

import numpy as np
import torch

import mgekit
from benchmarks import models
from benchmarks.measurement import (
    compute_relative_error,
    measure_functions,
    select_round_count,
    verify_output,
)
from benchmarks.tables import Table
from benchmarks.workers.source import import_megengine, load_pytorch_source

MAX_ERRORS = {"float32": 1e-4, "float16": 2e-2}


def add_arguments(parser):
    models.add_network_argument(parser)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--backend", default="torch")
    parser.add_argument("--compile", action="store_true", help="add torch.compile, which is slow")
    parser.add_argument(
        "--settings",
        nargs="+",
        default=["1,float32", "1,float16", "32,float16"],
        metavar="BATCH,PRECISION",
    )


def measure_network(options, name, batch_size, precision):
    from benchmarks.networks import generate_network

    network, image = generate_network(name)
    images = np.random.default_rng(1).standard_normal((batch_size, *image.shape[1:]), "float32")
    model = mgekit.trace(lambda x: network(x), {"x": images}, check=False)
    path, dtype = options.scratch_directory / f"{name}.py", getattr(torch, precision)
    mgekit.convert(model, path, check=False)
    module = load_pytorch_source(path).to(options.device, dtype)

    def wrap_module(module):
        @torch.inference_mode()
        def run_module():
            tensor = torch.from_numpy(images).to(options.device).to(dtype)
            return module(tensor).float().cpu().numpy()

        return run_module

    keywords = {"backend": options.backend, "device": options.device, "precision": precision}
    session = mgekit.Session(model, **keywords)
    functions = {"mgekit": lambda: session(images)[0], "PyTorch": wrap_module(module)}
    if options.compile:
        functions["torch.compile"] = wrap_module(torch.compile(module, mode="reduce-overhead"))
    results = measure_functions(options, functions, select_round_count(options, 20, 7), 5)
    (expected,) = mgekit.Session(model)(images)
    cells = {}
    for label, result in results.items():
        verify_output(label, result, expected, MAX_ERRORS[precision])
        cells[label] = result.milliseconds
        if label != "mgekit":
            cells[f"Speedup over {label}"] = result.seconds / results["mgekit"].seconds
    return cells | {"Error": compute_relative_error(results["mgekit"].output, expected)}


def run_suite(options):
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    import_megengine()
    is_cuda = options.device.startswith("cuda")
    device_name = torch.cuda.get_device_name(options.device) if is_cuda else options.device
    for setting in options.settings:
        batch_size, precision = setting.split(",")
        table = Table(f"Milliseconds at batch {batch_size} in {precision}, on {device_name}:")
        for name in options.networks:
            table.add_row(name, measure_network(options, name, int(batch_size), precision))
        table.print_markdown()
