"""Writes the predictions for many inputs to one CSV or JSON Lines file."""

import csv
import io
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from mgekit.data.postprocessing import ClassScore
from mgekit.dtypes import Array
from mgekit.formats import files, images

SUFFIXES = (".csv", ".jsonl")
#: A spreadsheet evaluates a cell that starts with one of these.
_FORMULA_PREFIXES = tuple("=+-@\t\r\n ")


class PredictionRecord(NamedTuple):
    """The top classes for each sample of one file, or else its outputs, or else an error."""

    file: str
    top: Sequence[Sequence[ClassScore]] = ()
    outputs: Mapping[str, Array] | None = None
    error: str | None = None


def has_prediction_suffix(path: str) -> bool:
    return images.get_suffix(path) in SUFFIXES


def write_predictions(path: str, records: Iterable[PredictionRecord]) -> None:
    """Stream `records` to `path`, which is replaced only once it is complete."""
    is_csv = images.get_suffix(path) == ".csv"
    with files.atomic_write(path, named=False) as file:
        for line in _format_csv(records) if is_csv else _format_json_lines(records):
            # A file name that is not Unicode contains surrogates, which JSON escapes in this way.
            file.write(line.encode(errors="backslashreplace"))


def _list_values(array: Array) -> Any:
    """Convert to nested lists. JSON has no NaN, infinity or complex number, so those are text."""

    def convert(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(convert, value))
        return str(value) if isinstance(value, complex) or not math.isfinite(value) else value

    return convert(array.tolist())


def _format_json_lines(records: Iterable[PredictionRecord]) -> Iterator[str]:
    for record in records:
        entries: list[dict[str, Any]] = [{"error": record.error}]
        if record.top:
            entries = [
                {
                    "top": [
                        vars(x) | ({} if math.isfinite(x.score) else {"score": str(x.score)})
                        for x in top
                    ]
                }
                for top in record.top
            ]
        elif record.outputs is not None:
            entries = [{"outputs": {name: _list_values(x) for name, x in record.outputs.items()}}]
        for entry in entries:
            yield json.dumps({"file": record.file} | entry, ensure_ascii=True) + "\n"


def _format_csv(records: Iterable[PredictionRecord]) -> Iterator[str]:
    """The first result determines the columns, so earlier errors wait for it."""
    titles, pending = None, []
    for record in records:
        pending.append(record)
        if titles is None and record.error is None:
            titles = ["class", "label", "score"] if record.top else ["output", "index", "value"]
            for rank in range(2, len(record.top[0]) + 1 if record.top else 0):
                titles += [f"{title}_{rank}" for title in titles[:3]]
            yield _format_csv_row(["file", *titles, "error"])
        if titles is not None:
            yield from (line for x in pending for line in _format_record(x, len(titles)))
            pending.clear()
    if titles is None:
        yield _format_csv_row(["file", "error"])
        yield from (line for record in pending for line in _format_record(record, 0))


def _format_record(record: PredictionRecord, column_count: int) -> Iterator[str]:
    name = record.file
    # A relative path stays valid behind "./", and is then neither a formula nor a number.
    if name.startswith(_FORMULA_PREFIXES) or not images.get_suffix(name)[1:2].isalpha():
        name = name if name.startswith(("/", "./")) else f"./{name}"
    rows: Iterable[list[Any]] = [[None] * column_count]
    if record.top:
        rows = (
            [cell for x in top for cell in (x.index, _escape_formula(x.label), x.score)]
            for top in record.top
        )
    elif record.outputs is not None:
        rows = (
            [_escape_formula(output_name), index, value]
            for output_name, array in record.outputs.items()
            for index, value in enumerate(_list_values(array.ravel()))
        )
    return (_format_csv_row([name, *row, _escape_formula(record.error)]) for row in rows)


def _escape_formula(text: str | None) -> str | None:
    return f"'{text}" if text and text.startswith(_FORMULA_PREFIXES) else text


def _format_csv_row(cells: Sequence[Any]) -> str:
    csv.writer(buffer := io.StringIO(), quoting=csv.QUOTE_STRINGS).writerow(cells)
    return buffer.getvalue()
