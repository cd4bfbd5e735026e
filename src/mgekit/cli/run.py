"""`mgekit run`."""

import contextlib
from typing import Any

import click

from mgekit.api.report import Report
from mgekit.api.run import RunReport, run
from mgekit.cli import shared_options
from mgekit.cli.load_and_run import LoadAndRunCommand
from mgekit.cli.terminal import ProgressBar, create_progress_callback, print_report
from mgekit.data import postprocessing


@click.command("run", cls=LoadAndRunCommand)
@click.argument("path", metavar="MODEL")
@shared_options.add_input_options
@click.option(
    "-o",
    "--output",
    metavar="PATH",
    help="An .npz file for all outputs; an .npy, .png or .jpg file for the first. For a directory "
    "of inputs: a directory, or a pattern such as 'out/*.png'. A .csv or .jsonl file gets the "
    "predictions for all inputs.",
)
@shared_options.create_shape_option("Generate an input of this shape, such as data=1,3,224,224.")
@shared_options.reading_option
@click.option(
    "--picture",
    type=click.Choice(postprocessing.RENDERING_MODES),
    default="image",
    help="How to render an --output image: as pixels, with a color for each class, or with a "
    "colormap from the lowest value to the highest. [default: image]",
)
@click.option("--top", type=click.IntRange(1), metavar="N", help="Print the top N classes.")
@click.option("--labels", metavar="FILE", help="The class names, as text, CSV or JSON.")
@click.option("--resume", is_flag=True, help="For a directory: skip up-to-date results.")
@click.option("--dump", metavar="FILE.npz", help="Write every tensor that the model computes.")
@shared_options.subgraph_options
@shared_options.batch_options
@shared_options.session_options
@shared_options.timing_options
@shared_options.json_option
@shared_options.source_options
def run_inference(path: str, as_json: bool, **options: Any) -> int:
    """Run a model on arrays, images or a directory of them.

    \b
      mgekit run net.mge --input data=x.npy --output y.npz
      mgekit run net.mge --input cat.jpg --resize 224x224 --scale 1/255 --labels names.txt
      mgekit run net.mge --input photos --output results --resume
      mgekit run net.mge --input photos --crop 224 --top 5 --output predictions.csv

    The flags of load_and_run work too.
    """
    with contextlib.closing(ProgressBar("Running")) as bar:

        def print_file_report(report: Report, fraction: float) -> None:
            bar.update(fraction)
            if not as_json:
                print_report(report, as_json)

        progress = create_progress_callback()
        report = run(path, on_file=print_file_report, progress=progress, **options)
    if not isinstance(report, RunReport) and not as_json:
        return int(not report.ok)  # each file's report is already printed
    return print_report(report, as_json)
