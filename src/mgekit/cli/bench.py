"""`mgekit bench`."""

from typing import Any

import click

from mgekit.api.profile import profile
from mgekit.cli import shared_options
from mgekit.cli.load_and_run import LoadAndRunCommand
from mgekit.cli.terminal import create_progress_callback, print_report


@click.command("bench", cls=LoadAndRunCommand)
@click.argument("path", metavar="MODEL")
@shared_options.add_input_options
@shared_options.create_shape_option("Generate an input of this shape, such as data=16,3,224,224.")
@shared_options.reading_option
@shared_options.timing_options
@shared_options.session_options
@shared_options.json_option
@shared_options.source_options
def benchmark_model(path: str, profile_path: str | None, as_json: bool, **options: Any) -> int:
    """Time a model, and find its slowest operators.

    Without --iter it runs for about two seconds. The flags of load_and_run work too.
    """
    report = profile(
        path,
        operators=profile_path is not None,
        target=profile_path,
        progress=create_progress_callback(),
        **options,
    )
    return print_report(report, as_json)
