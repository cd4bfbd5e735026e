"""`mgekit info`."""

from typing import Any

import click

from mgekit.api.summary import summary
from mgekit.cli import shared_options
from mgekit.cli.terminal import create_progress_callback, print_report


@click.command("info")
@click.argument("path", metavar="FILE")
@click.option("--operators", is_flag=True, help="List every operator, with its shape and cost.")
@shared_options.create_shape_option(
    "Report shapes and costs for this input shape, such as data=8,3,224,224."
)
@shared_options.reading_option
@shared_options.json_option
@shared_options.source_options
def describe_file(path: str, as_json: bool, **options: Any) -> int:
    """Show the format and the contents of a file.

    FILE is a MegEngine, ONNX or TFLite model, or a weight file, whatever its name. Nothing in it
    is run.
    """
    return print_report(summary(path, progress=create_progress_callback(), **options), as_json)
