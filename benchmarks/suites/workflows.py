"""Every workflow, as a command and from Python, beside the script that a user would write instead.

Each time is that of a whole process, except for the eager call and the training step, which are
warm. No optimization was tuned to the two networks.
"""

import dataclasses
import shlex
from collections.abc import Callable

from benchmarks import models
from benchmarks.measurement import ROOT, Contender, measure_contenders, select_round_count
from benchmarks.tables import Table
from benchmarks.workers import programs, source

#: The network and the image count.
PROJECTS = {"tiny": ("stack-1-8", 8), "small": ("squeezenet", 32), "large": ("resnext50", 128)}
IMAGE_FLAGS = "--resize {},{} --scale {}".format(*programs.SIZE, programs.SCALE)
TRAINING_BATCH_SIZE = 4
BASELINE_NAMES = {
    programs.summarize_with_onnx: "onnx",
    programs.run_with_onnxruntime: "ONNX Runtime, Pillow",
    programs.evaluate_with_onnxruntime: "ONNX Runtime, Pillow",
    programs.export_with_pytorch: "torch.onnx.export, verified",
    programs.copy_with_onnx: "copy of the ONNX file, verified",
    programs.save_with_safetensors: "onnx, safetensors",
    programs.trace_with_megengine: "MegEngine",
    programs.quantize_with_onnxruntime: "quantize_static",
    programs.diff_with_onnxruntime: "ONNX Runtime",
    programs.draw_with_graphviz: "onnx, Graphviz",
}


@dataclasses.dataclass(frozen=True)
class Workflow:
    command: str | None  # the arguments of `mgekit`, where @ is the project directory
    program: Callable
    baseline: Callable | None = None
    arguments: tuple = ()  # of both functions, after the project directory


def define_run(source_name, target):
    command = f"run @/net.mge --input @/{source_name} {IMAGE_FLAGS} --output {target}"
    functions = programs.run_images, programs.run_with_onnxruntime
    return Workflow(command, *functions, (source_name, target))


def define_conversion(source_name, target, baseline=programs.copy_with_onnx):
    command = f"convert @/{source_name} {target}"
    return Workflow(command, programs.convert_model, baseline, (source_name, target))


WORKFLOWS = {
    "info": Workflow("info @/net.mge", programs.summarize_model, programs.summarize_with_onnx),
    "run-file": define_run("photos/0/0.jpg", "scores.npy"),
    "run-directory": define_run("photos", "results"),
    "eval": Workflow(
        f"eval @/net.mge --input @/photos {IMAGE_FLAGS}",
        programs.evaluate_model,
        programs.evaluate_with_onnxruntime,
    ),
    "convert-onnx": define_conversion("net.mge", "net.onnx", programs.export_with_pytorch),
    "convert-tflite": define_conversion("net.mge", "net.tflite"),
    "convert-pytorch": define_conversion("net.mge", "net.py"),
    "convert-mge": define_conversion("net.onnx", "net.mge"),
    "convert-weights": define_conversion(
        "net.mge", "net.safetensors", programs.save_with_safetensors
    ),
    "trace": Workflow(
        "trace {source} net.mge --weights @/net.pkl --input @/x.npy",
        programs.trace_source,
        programs.trace_with_megengine,
    ),
    "quantize": Workflow(
        f"convert @/net.mge int8.mge --quantize @/photos/0 {IMAGE_FLAGS}",
        programs.quantize_model,
        programs.quantize_with_onnxruntime,
    ),
    "diff": Workflow(
        "diff @/net.mge @/net.onnx", programs.diff_models, programs.diff_with_onnxruntime
    ),
    "draw": Workflow(
        "draw @/net.mge net.svg --flat", programs.draw_model, programs.draw_with_graphviz
    ),
    "eager-call": Workflow(None, programs.call_network),
    "training-step": Workflow(None, programs.train_network),
}


def add_arguments(parser):
    parser.add_argument("--workflows", nargs="+", choices=WORKFLOWS, default=list(WORKFLOWS))
    parser.add_argument("--sizes", nargs="+", choices=PROJECTS, default=["small", "large"])


def create_process_contenders(workflow, network, project):
    def create_program(function, environment):
        arguments = ["-m", programs.__name__, function.__name__, project, *workflow.arguments]
        return Contender(programs.prepare_command, arguments, environment)

    expression = f"{ROOT}/benchmarks/networks.py:build_network({network!r})"
    words = workflow.command.format(source=shlex.quote(expression))
    command = ["-m", "mgekit", *shlex.split(words.replace("@/", shlex.quote(f"{project}/")))]
    baseline_name = BASELINE_NAMES[workflow.baseline]
    environment = "megengine" if baseline_name == "MegEngine" else "library"
    return baseline_name, {
        "Command": Contender(programs.prepare_command, command),
        "Python": create_program(workflow.program, "mgekit"),
        "Baseline": create_program(workflow.baseline, environment),
        "Checkout": Contender(programs.prepare_command, command, "checkout"),
    }


def create_warm_contenders(name, network, project):
    if name == "eager-call":
        call = source.prepare_eager_call, [network, project / "net.pkl", project / "x.npy"]
        baseline_name, baseline = "MegEngine", Contender(*call, "megengine")
    else:
        call = source.prepare_training_step, [network, project, TRAINING_BATCH_SIZE]
        setup = source.prepare_pytorch_training_step
        baseline_name, baseline = "PyTorch", Contender(setup, call[1][1:], "library")
    checkout = Contender(*call, "checkout")
    return baseline_name, {"Python": Contender(*call), "Baseline": baseline, "Checkout": checkout}


def measure_workflow(options, name, network, project):
    round_count = select_round_count(options, 3, 0)
    if WORKFLOWS[name].command:
        baseline_name, contenders = create_process_contenders(WORKFLOWS[name], network, project)
        results = measure_contenders(options, contenders, round_count)
    else:
        baseline_name, contenders = create_warm_contenders(name, network, project)
        results = measure_contenders(options, contenders, max(1, round_count), 3, 0.25)
    mgekit_seconds = results[next(iter(contenders))].seconds
    labels = "Command", "Python", "Baseline", "Checkout"
    return {
        "Baseline": baseline_name,
        **{f"{label}, s": results[label].seconds for label in labels},
        "Speedup": results["Baseline"].seconds / mgekit_seconds,
        "Speedup over checkout": results["Checkout"].seconds / mgekit_seconds,
        **{f"{label}, MB": results[label].peak_megabytes for label in labels},
    }


def run_suite(options):
    for size in options.sizes:
        network, image_count = PROJECTS[size]
        project = models.get_project(options, network, image_count)
        table = Table(f"{network}, with {image_count} images:", "Workflow", mean_words=())
        for name in options.workflows:
            table.add_row(name, measure_workflow(options, name, network, project))
        table.print_markdown()
