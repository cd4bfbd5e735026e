"""Terminal output. Every line is escaped, and none is parsed as markup."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import click

from mgekit.api.report import Report, format_report
from mgekit.cli.flag_translation import translate_arguments
from mgekit.graph.formatting import escape_unprintable

#: The warnings of the running command. It is not a context variable, since threads warn too.
_warnings: list[str] = []


@contextlib.contextmanager
def collect_warnings() -> Iterator[None]:
    """Limit the warnings in a JSON report to those of the block."""
    try:
        yield
    finally:
        _warnings.clear()


def print_warning(message: str) -> None:
    """Print a warning on standard error, and keep it for the JSON report."""
    _warnings.append(message := translate_arguments(message))
    print_diagnostic(f"warning: {message}")


def print_diagnostic(line: str) -> None:
    """Print an error, a warning or a note on standard error."""
    sys.stdout.flush()  # preserves the order when both streams go to one file
    print(escape_unprintable(line), file=sys.stderr)


def print_report(report: Report, as_json: bool) -> int:
    """Print `report` on standard output, and return the exit status."""
    if as_json:
        import json

        fields = report.to_dict()
        if _warnings:
            fields["warnings"] = list(dict.fromkeys([*fields.get("warnings", ()), *_warnings]))
        print(json.dumps(fields, indent=2))
    elif content := format_report(report, translate_arguments):
        print(content)
    return int(not getattr(report, "ok", True))


class ProgressBar:
    """A bar below the output, if standard error is a terminal. It appears on the first update."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._progress: Any = None

    def update(self, fraction: float) -> None:
        if self._progress is None and fraction < 1 and sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import Progress

            console = Console(
                stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True
            )
            self._progress = Progress(
                console=console, transient=True, redirect_stdout=sys.stdout.isatty()
            )
            self._task = self._progress.add_task(self._title, total=1)
            self._progress.start()
        if self._progress is not None:
            self._progress.update(self._task, completed=fraction)
        if fraction >= 1:
            self.close()

    def close(self) -> None:
        if self._progress is not None:
            self._progress.stop()
        self._progress = None


def create_progress_callback(title: str = "Applying the cipher") -> Callable[[float], None]:
    """Return the `progress` argument for an API call. Its bar closes when the command ends."""
    context = click.get_current_context()
    return context.with_resource(contextlib.closing(ProgressBar(title))).update
