"""One step of SGD with momentum, beside PyTorch eager and MegEngine. Each may use every core.

PyTorch trains the source that mgekit generates, and the first losses must agree. --quick omits
MegEngine, which takes more than 10 s for a step.
"""

from benchmarks import models
from benchmarks.measurement import (
    Contender,
    measure_contenders,
    select_round_count,
    verify_output,
)
from benchmarks.tables import Table
from benchmarks.workers import source

NETWORKS = ("resnet18", "mobilenet_v2", "shufflenet_v2", "vit_small")


def add_arguments(parser):
    models.add_network_argument(parser, NETWORKS)
    parser.add_argument("--backend", default="torch")
    parser.add_argument("--batch-size", type=int, default=8)


def measure_step(options, network):
    arguments = [network, models.get_project(options, network), options.batch_size]
    contenders = {
        "mgekit": Contender(source.prepare_training_step, [*arguments, options.backend]),
        "PyTorch": Contender(source.prepare_pytorch_training_step, arguments[1:], "library"),
        "checkout": Contender(source.prepare_training_step, arguments, "checkout"),
    }
    if not options.quick:
        contenders["MegEngine"] = Contender(source.prepare_training_step, arguments, "megengine")
    results = measure_contenders(options, contenders, select_round_count(options, 7, 5))
    cells = {}
    for label in contenders:
        verify_output(label, results[label], results["mgekit"].output, 1e-2)
        cells[f"{label}, s"] = results[label].seconds
        if label != "mgekit":
            cells[f"Speedup over {label}"] = results[label].seconds / results["mgekit"].seconds
    return cells | {f"{label}, MB": results[label].peak_megabytes for label in contenders}


def run_suite(options):
    table = Table(f"A step at batch {options.batch_size}, with backend={options.backend!r}:")
    for network in options.networks:
        table.add_row(network, measure_step(options, network))
    table.print_markdown()
