"""Each network's source, on the compatibility layer and in MegEngine's eager mode, on one core.

"First output" is the time from process start, with the checkpoint on disk. "Traced" is mgekit's
trace, and "Dumped" and "TracedModule" are MegEngine's files, all run by mgekit.
"""

from pathlib import Path

from benchmarks import models
from benchmarks.measurement import (
    Contender,
    measure_contenders,
    select_round_count,
    verify_output,
)
from benchmarks.tables import Table
from benchmarks.workers import runtimes, source


def add_arguments(parser):
    models.add_network_argument(parser)
    parser.add_argument("--crestereo", type=Path, help="also measure this clone of CREStereo")


def measure_network(options, network):
    sample_path = models.get_dump(options, network, ".npz")
    arguments = [network, models.get_dump(options, network, ".pkl"), sample_path]
    contenders = {
        "Warm eager call": Contender(source.prepare_eager_call, arguments, is_pinned=True),
        "MegEngine": Contender(source.prepare_eager_call, arguments, "megengine", is_pinned=True),
        "Checkout": Contender(source.prepare_eager_call, arguments, "checkout", is_pinned=True),
        "Traced": Contender(source.prepare_traced_call, arguments, is_pinned=True),
    }
    paths = {"Dumped": models.get_dump(options, network)}
    if network == "resnet50":
        paths["TracedModule"] = models.get_traced_module(options, network)
    for label, path in paths.items():
        arguments = ["mgekit", path, sample_path, 1]
        contenders[label] = Contender(runtimes.prepare_inference, arguments, is_pinned=True)
    results = measure_contenders(options, contenders, select_round_count(options, 7, 3), 1, 0.1)
    _, expected = models.load_sample(options, network)
    for label, result in results.items():
        verify_output(label, result, expected, 1e-2)
    return {
        "First output": 1000 * results["Warm eager call"].start_seconds,
        "MegEngine's first": 1000 * results["MegEngine"].start_seconds,
        **{label: results[label].milliseconds for label in contenders},
    }


def measure_pytorch_source(options):
    import mgekit

    path = options.scratch_directory / "resnet18.py"
    mgekit.convert(models.get_dump(options, "resnet18", ".raw.mge"), path, check=False)
    contenders = {
        "Generated": Contender(source.prepare_pytorch_call, [path], "library"),
        "torchvision": Contender(source.prepare_pytorch_call, [], "library"),
    }
    results = measure_contenders(options, contenders, select_round_count(options, 15, 7), 3, 0.1)
    cells = {label: results[label].milliseconds for label in contenders}
    return cells | {"Ratio": cells["Generated"] / cells["torchvision"]}


def run_suite(options):
    table = Table("Milliseconds, on one core:")
    clones = [str(options.crestereo.resolve())] if options.crestereo else []
    for network in [*options.networks, *clones]:
        table.add_row(Path(network).name, measure_network(options, network))
    table.print_markdown()
    if "resnet18" in options.networks:
        table = Table("Milliseconds of PyTorch source, on one thread:")
        table.add_row("resnet18", measure_pytorch_source(options))
        table.print_markdown()
