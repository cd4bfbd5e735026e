"""`mgekit diff`."""

from typing import Any

import click

from mgekit.api.diff import diff
from mgekit.cli import shared_options
from mgekit.cli.terminal import create_progress_callback, print_report


@click.command("diff")
@click.argument("first")
@click.argument("second")
@shared_options.add_input_options
@shared_options.create_shape_option("Generate an input of this shape, such as data=1,3,224,224.")
@shared_options.tolerance_option
@shared_options.source_options
@shared_options.json_option
def diff_models(as_json: bool, **options: Any) -> int:
    """Compare two models, or two weight files.

    Models are MegEngine, ONNX or TFLite files. This compares their structure, their weights and
    their values on the same input or directory, and names the first tensor that differs.

    The exit status is 1 if an output differs, or if a weight differs between two equal graphs.
    Graphs with different structures but matching outputs pass.
    """
    return print_report(diff(progress=create_progress_callback(), **options), as_json)
