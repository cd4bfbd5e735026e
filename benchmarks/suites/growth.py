"""The CPU time and peak memory of every workflow at ten times the operators, weights or files.

Each workflow runs from Python in a fresh process, after a warm-up that excludes its imports from
the time. The eager call and the training step include building and compiling the network. The axis
`blocks` times compilation alone, beside ONNX Runtime's on the exported graph.
"""

import os

from benchmarks import models
from benchmarks.measurement import Contender, measure_starts, select_round_count
from benchmarks.suites import workflows
from benchmarks.tables import Table
from benchmarks.workers import compilation, programs

WORKFLOWS = workflows.WORKFLOWS | {"load-save": workflows.Workflow(None, programs.copy_model)}
FILE_WORKFLOWS = ("run-directory", "eval", "quantize")
#: The network and the image count, at the base size and at ten times that.
AXES = {
    "operators": [("stack-20-16", 8), ("stack-200-16", 8)],
    "weights": [("stack-2-256", 8), ("stack-2-832", 8)],
    "files": [("stack-1-8", 80), ("stack-1-8", 800)],
}
BLOCK_COUNTS = (150, 1500)


def add_arguments(parser):
    parser.add_argument("--workflows", nargs="+", choices=WORKFLOWS, default=list(WORKFLOWS))
    parser.add_argument("--axes", nargs="+", choices=[*AXES, "blocks"], default=[*AXES, "blocks"])
    parser.set_defaults(clock="cpu")


def measure_growth(options, contenders):
    results = measure_starts(
        options, dict(enumerate(contenders)), select_round_count(options, 3, 1)
    )
    small, large = results[0], results[1]
    return {
        "1x, s": small.seconds,
        "10x, s": large.seconds,
        "Time ratio": large.seconds / small.seconds,
        "1x, MB": small.peak_megabytes,
        "10x, MB": large.peak_megabytes,
        "Memory ratio": large.peak_megabytes / small.peak_megabytes,
    }


def measure_workflows(options, axis):
    warm_up_project = models.get_project(options, *workflows.PROJECTS["tiny"])
    projects = [models.get_project(options, *project) for project in AXES[axis]]
    table = Table(f"Ten times the {axis}:", "Workflow", mean_words=())
    for name in options.workflows:
        if axis == "files" and name not in FILE_WORKFLOWS:
            continue
        program_name, rest = WORKFLOWS[name].program.__name__, WORKFLOWS[name].arguments
        contenders = [
            Contender(
                programs.prepare_program,
                [program_name, [warm_up_project, *rest], [project, *rest]],
                is_pinned=True,  # spinning threads would count as CPU time
            )
            for project in projects
        ]
        table.add_row(name, measure_growth(options, contenders))
    return table


def measure_compilation(options):
    table = Table("Compiling {:,} and {:,} blocks:".format(*BLOCK_COUNTS), "Block", mean_words=())
    for block in compilation.BLOCK_BUILDERS:
        for runtime in ["mgekit"] + ["ONNX Runtime"] * (block != "callbacks"):
            setup = compilation.prepare_compilation
            contenders = [Contender(setup, [runtime, block, count]) for count in BLOCK_COUNTS]
            table.add_row(f"{block}, {runtime}", measure_growth(options, contenders))
    return table


def run_suite(options):
    os.environ["MGEKIT_MAX_DRAWN"] = "100000"  # the deepest network exceeds the default
    for axis in options.axes:
        table = measure_workflows(options, axis) if axis in AXES else measure_compilation(options)
        table.print_markdown()
