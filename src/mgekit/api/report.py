"""The results of the high-level API, which format as text, as JSON values and as HTML."""

import dataclasses
import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from mgekit._frozen import Frozen
from mgekit.graph.formatting import escape_unprintable

#: Logs the defaults that a call selected. The command line prints these on standard error.
notes_logger = logging.getLogger("mgekit.notes")


class Message(str):
    """A line of a report that may name Python arguments. Other lines contain only data."""


class Report(Frozen):
    """The base of a result class.

    `str()` returns the text that the command prints. A result that can fail has `ok`, which is
    whether the command exits with 0.
    """

    def _format_lines(self) -> Iterable[str]:
        """Yield the lines of the text. Names from a file need no escaping here."""
        raise NotImplementedError

    def to_dict(self) -> dict[str, Any]:
        """Return the command's JSON output, as dicts, lists, strings, numbers and None."""
        status = {"ok": self.ok} if hasattr(self, "ok") else {}
        return status | _serialize_public_fields(self)

    def __str__(self) -> str:
        return format_report(self)

    def __repr__(self) -> str:
        """An interactive prompt shows the text too."""
        return str(self)

    def _repr_html_(self) -> str:
        import html

        # A notebook would otherwise render the text between two dollar signs as a formula.
        return f'<pre class="tex2jax_ignore mathjax_ignore">{html.escape(str(self))}</pre>'


def format_report(report: Report, format_message: Callable[[str], str] = str) -> str:
    """Return the escaped text of `report`, with `format_message` applied to each `Message`."""
    lines = (format_message(x) if isinstance(x, Message) else x for x in report._format_lines())
    return "\n".join(map(escape_unprintable, lines))


def _serialize_public_fields(result: Any) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(result) if not field.name.startswith("_")]
    return {name: to_json_value(getattr(result, name)) for name in names}


def to_json_value(value: Any) -> Any:
    """Convert `value` for `json.dumps`. A dataclass becomes a dict of its public fields."""
    if isinstance(value, Report):
        return value.to_dict()
    if dataclasses.is_dataclass(value):
        return _serialize_public_fields(value)
    if isinstance(value, Mapping):
        return {key: to_json_value(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [to_json_value(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # JSON has no NaN or infinity
    return value


def format_table(rows: Sequence[Sequence[object]], alignments: str, indent: int = 0) -> list[str]:
    """Format `rows` in columns. `alignments` has `<` or `>` for each column."""
    cells = [[escape_unprintable(cell) for cell in row] for row in rows]
    widths = [max(map(_measure_width, column)) for column in zip(*cells)]
    lines = []
    for row in cells:
        padded = []
        for cell, width, alignment in zip(row, widths, alignments):
            padding = " " * (width - _measure_width(cell))
            padded.append(cell + padding if alignment == "<" else padding + cell)
        lines.append(" " * indent + "  ".join(padded).rstrip())
    return lines


def _measure_width(cell: str) -> int:
    if cell.isascii():
        return len(cell)
    from rich.cells import cell_len  # imported only for the rare table that is not ASCII

    return cell_len(cell)
