"""`mgekit draw`."""

from typing import Any

import click

from mgekit.api.draw import choose_default_target, draw
from mgekit.cli import shared_options
from mgekit.cli.terminal import create_progress_callback, print_report


@click.command("draw")
@click.argument("path", metavar="MODEL")
@click.argument("target", required=False)
@click.option("-o", "--output", metavar="TARGET", help="An alternative to the TARGET argument.")
@click.option("--all", "everything", is_flag=True, help="Show weights and shape arithmetic too.")
@click.option("--flat", is_flag=True, help="Do not collapse the modules of a large model.")
@shared_options.subgraph_options
@shared_options.json_option
@shared_options.source_options
def draw_model(
    path: str, target: str | None, output: str | None, as_json: bool, **options: Any
) -> int:
    """Draw a model's graph.

    TARGET ends in .html (one page with zoom, search and each operator's details), .svg, or .dot
    (for Graphviz). The default is the model's name with .html appended, in the current directory.
    """
    if target and output:
        raise click.UsageError("TARGET and --output are mutually exclusive")
    target = target or output or choose_default_target(path)
    return print_report(draw(path, target, progress=create_progress_callback(), **options), as_json)
