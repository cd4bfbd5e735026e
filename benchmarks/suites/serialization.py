"""`load` and `save`, beside MegEngine's `load_graph` and `dump_graph`, and loading a TracedModule.

Garbage collection stays enabled, and neither side is timed while it frees the previous graph.
Each side has one core, since MegEngine's spinning threads can otherwise slow its own `dump_graph`.
"""

from benchmarks import models
from benchmarks.measurement import Contender, measure_contenders, select_round_count
from benchmarks.tables import Table
from benchmarks.workers import serialization


def add_arguments(parser):
    models.add_network_argument(parser, (*models.NETWORKS, "chain"))


def measure_operation(options, operation, path):
    arguments = [operation, path]
    contenders = {
        "mgekit": Contender(serialization.prepare_mgekit, arguments, is_pinned=True),
        "MegEngine": Contender(
            serialization.prepare_megengine, arguments, "megengine", is_pinned=True
        ),
        "checkout": Contender(serialization.prepare_mgekit, arguments, "checkout", is_pinned=True),
    }
    results = measure_contenders(options, contenders, select_round_count(options, 15, 7))
    name, seconds = operation.capitalize(), results["mgekit"].seconds
    return {
        f"{name}, ms": 1000 * seconds,
        f"MegEngine {operation}, ms": results["MegEngine"].milliseconds,
        f"{name} speedup": results["MegEngine"].seconds / seconds,
        f"{name} speedup over checkout": results["checkout"].seconds / seconds,
    }


def run_suite(options):
    dumps, traced_modules = Table("Dumps:"), Table("TracedModules:")
    for name in options.networks:
        path = models.get_chain(options) if name == "chain" else models.get_dump(options, name)
        cells = measure_operation(options, "load", path) | measure_operation(options, "save", path)
        dumps.add_row(name, cells)
        if name == "resnet50":
            path = models.get_traced_module(options, name)
            traced_modules.add_row(name, measure_operation(options, "load", path))
    dumps.print_markdown()
    traced_modules.print_markdown()
