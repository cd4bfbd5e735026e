"""`mgekit eval`."""

from typing import Any

import click

from mgekit.api.evaluate import evaluate
from mgekit.cli import shared_options
from mgekit.cli.input_syntax import InputFlags
from mgekit.cli.terminal import create_progress_callback, print_report
from mgekit.verification.task_metrics import METRICS


@click.command("eval")
@click.argument("path", metavar="MODEL")
@shared_options.add_input_options
@click.option(
    "--labels",
    metavar="PATH",
    help="A file with the class of each input file, or with the class names of the "
    "subdirectories; or a directory of masks or clean images.",
)
@click.option("--class-names", metavar="FILE", help="The class names, in the model's order.")
@click.option("--reference", metavar="MODEL", help="Score this model too, and compare the outputs.")
@click.option(
    "--metric",
    "metrics",
    type=click.Choice(list(METRICS)),
    multiple=True,
    help="Repeat it for several. [default: those that suit the labels]",
)
@click.option("--data-range", type=float, metavar="X", help="The peak value for PSNR.")
@shared_options.create_shape_option("Resize the model to this shape first, such as 1,3,224,224.")
@shared_options.reading_option
@shared_options.batch_options
@shared_options.session_options
@shared_options.json_option
@shared_options.source_options
def evaluate_model(path: str, inputs: InputFlags, as_json: bool, **options: Any) -> int:
    """Score a model on a dataset, or compare it with another model.

    \b
      mgekit eval net.mge --input val --resize-shorter 256 --crop 224 --scale 1/255
      mgekit eval net.mge --input images --labels masks
      mgekit eval int8.tflite --input photos --resize 224x224 --reference net.mge

    MODEL is a MegEngine, ONNX or TFLite file. The input is a directory, or an array with a row for
    each sample. Without --labels, each subdirectory is a class.
    """
    if not inputs.values:
        raise click.UsageError("Missing option '--input', such as a directory of images")
    report = evaluate(path, inputs, progress=create_progress_callback("Evaluating"), **options)
    return print_report(report, as_json)
