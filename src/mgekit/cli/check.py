"""`mgekit check`."""

from typing import Any

import click

from mgekit.api.check import check
from mgekit.cli import shared_options
from mgekit.cli.terminal import create_progress_callback, print_report
from mgekit.errors import FormatError


@click.command("check")
@click.argument("path", metavar="MODEL")
@shared_options.backend_option
@shared_options.device_option
@shared_options.decryption_options
@shared_options.json_option
def check_model(path: str, as_json: bool, **options: Any) -> int:
    """Validate a model file, and run its embedded tests.

    This reads every graph in the file, infers every shape, and verifies what MegEngine does not,
    such as the hash of a v1 file. The exit status is 1 if the file has an error.
    """
    report = check(path, progress=create_progress_callback(), **options)
    if not report.ok and not as_json:
        raise FormatError(str(report))  # so that it is printed like every other error
    return print_report(report, as_json)
