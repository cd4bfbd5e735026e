"""Label files as text, CSV, JSON or JSON Lines: the class names, or the class of each sample."""

import csv
import io
import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from mgekit._frozen import Frozen
from mgekit.errors import FormatError, InputError
from mgekit.formats import arrays, files, images
from mgekit.graph.formatting import truncate_text

#: Column titles in order of preference, in lower case and without separators.
_NAME_TITLES = ("displayname", "classname", "labelname", "name", "label", "class", "category")
_CLASS_TITLES = ("label", "class", "target", "classid", "labelid", "category", "classname")
_INDEX_TITLES = ("index", "id", "classid", "labelid", "classindex")


class ClassNames(Frozen):
    """For each class index, its display name last, after other names such as a WordNet ID."""

    aliases: Sequence[Sequence[str]]

    @property
    def names(self) -> list[str]:
        return [aliases[-1] for aliases in self.aliases]


class _Table(Frozen):
    rows: list[list[str]]
    #: The keys of JSON objects. The header of a CSV file is the first of `rows`.
    titles: list[str] | None = None


def read_class_names(labels: files.Path | Sequence[str]) -> ClassNames:
    """Read a file of class names, or wrap a list of them."""
    if isinstance(labels, Sequence) and not isinstance(labels, str):
        return ClassNames([[str(name)] for name in labels])
    with files.prefix_errors(labels):
        table = _read_table(labels, _split_class_line)
        rows, titles = table.rows, table.titles
        if titles is None and _has_header(rows):
            titles, *rows = rows
        if not rows:
            raise FormatError("expected one label per line, got no labels")
        columns = range(min(map(len, rows)))
        is_numeric = [all(row[column].isdecimal() for row in rows) for column in columns]
        name_column = _find_column(titles, _NAME_TITLES, [x for x in columns if not is_numeric[x]])
        index_column = None
        if len(columns) > 1 and any(is_numeric):
            index_column = is_numeric.index(True)
            rows = sorted(rows, key=lambda row: int(row[index_column]))
            for expected, row in enumerate(rows):
                if int(row[index_column]) != expected:
                    raise FormatError(
                        f"the class indices must be 0 to {len(rows) - 1}, each once; "
                        f"expected {expected}, got {row[index_column]}"
                    )
    aliases = [[x for column, x in enumerate(row) if column != index_column] for row in rows]
    if name_column is not None:
        aliases = [[*names, row[name_column]] for names, row in zip(aliases, rows)]
    return ClassNames(aliases)


def _split_class_line(lines: Sequence[str]) -> list[list[str]]:
    """A line is a name, unless all lines start with their class indices, as in `0: cat`."""
    matches = [re.fullmatch(r"(\d+)[\s:,]+(.+)", line) for line in lines]
    rows = [list(match.groups()) for match in matches if match]
    if sorted(int(row[0]) for row in rows) == list(range(len(lines))):
        return rows
    return [[re.split(r"[\s,]", line)[0], line] if " " in line else [line] for line in lines]


def _has_header(rows: Sequence[Sequence[str]]) -> bool:
    if len(rows) < 2 or len(rows[0]) < 2:
        return False
    has_title = _find_column(rows[0], _NAME_TITLES + _INDEX_TITLES, range(len(rows[0]))) is not None
    return has_title and not any(cell.isdecimal() for cell in rows[0])


def _find_column(
    titles: Sequence[str] | None, candidates: Sequence[str], columns: Collection[int]
) -> int | None:
    normalized = {re.sub(r"[\W_]", "", x.lower()): i for i, x in enumerate(titles or ())}
    return next((normalized[x] for x in candidates if normalized.get(x, -1) in columns), None)


def read_annotations(
    path: files.Path, find_file: Callable[[str], str | None]
) -> dict[str, str] | None:
    """Return the class of each file, or None if no row names a file that `find_file` finds."""
    with files.prefix_errors(path):
        table = _read_table(path, _split_annotation_lines)
        rows, titles = table.rows, table.titles
        columns = range(min(map(len, rows), default=0))
        counts = [sum(find_file(row[column]) is not None for row in rows) for column in columns]
        if not any(counts):
            return None
        file_column = counts.index(max(counts))
        other_columns = [column for column in columns if column != file_column]
        first_cell = rows[0][file_column]
        if titles is None and not find_file(first_cell) and not images.get_suffix(first_cell):
            titles, *rows = rows
        class_column = _find_column(titles, _CLASS_TITLES, other_columns)
        if class_column is None:
            if len(other_columns) != 1:
                raise FormatError(
                    "expected a file and a class in each row, or a column named 'label'; "
                    f"got the row {truncate_text(repr(min(rows, key=len)))}"
                )
            class_column = other_columns[0]
        return resolve_annotations([(x[file_column], x[class_column]) for x in rows], find_file)


def resolve_annotations(
    pairs: Collection[tuple[str, Any]], find_file: Callable[[str], str | None]
) -> dict[str, str]:
    annotations: dict[str, str] = {}
    for name, value in pairs:
        if (path := find_file(name)) is None:
            raise InputError(
                f"labels= names {truncate_text(name)!r}, which is not one file of the directory"
            )
        if not (label := str(value)):
            raise InputError(f"labels= has an empty class for {name!r}")
        if annotations.setdefault(path, label) != label:
            raise InputError(
                f"labels= has two classes for {name!r}: {annotations[path]!r} and {label!r}"
            )
    return annotations


def _split_annotation_lines(lines: Sequence[str]) -> list[list[str]]:
    """The file comes first. Either field may contain spaces, but only the file has a suffix."""
    pattern = re.compile(r"(.+?\.[A-Za-z]\w{1,4})[\s,;]+(.+)|(.+?)[\s,;]+([^\s,;]+)")
    matches = ((line, pattern.fullmatch(line)) for line in lines)
    return [[*filter(None, match.groups())] if match else [line] for line, match in matches]


def _read_table(
    path: files.Path, split_lines: Callable[[Sequence[str]], list[list[str]]]
) -> _Table:
    text, suffix = arrays.read_text(str(path)), images.get_suffix(str(path))
    lines = [line.strip() for line in re.split(r"[\r\n]", text) if line.strip()]
    if suffix in (".csv", ".tsv") and lines:
        delimiter = next((x for x in "\t;" if all(x in line for line in lines)), ",")
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True)
        try:
            rows = [[cell.strip() for cell in row] for row in reader if "".join(row).strip()]
        except csv.Error as error:
            raise FormatError(f"line {reader.line_num} is not valid CSV: {error}") from None
        if len(rows) > 1 and len(rows[0]) == 1 and _find_column(rows[0], _NAME_TITLES, [0]) == 0:
            return _Table(rows[1:], rows[0])
        return _Table(rows)
    try:
        if suffix == ".jsonl":
            return _convert_json(list(map(json.loads, lines)))
        if suffix == ".json" or text.lstrip().startswith(("{", "[")):
            return _convert_json(json.loads(text))
    except (ValueError, RecursionError) as error:
        if suffix in (".json", ".jsonl"):
            raise FormatError(f"this is not valid JSON ({error})") from None
    return _Table(split_lines(lines))


def _convert_json(content: Any) -> _Table:
    def to_cells(value: Any) -> list[str]:
        cells = value if isinstance(value, list) else [value]
        if not cells or not all(isinstance(cell, str | int) for cell in cells):
            raise FormatError(f"expected names or indices, got {truncate_text(json.dumps(value))}")
        return list(map(str, cells))

    if isinstance(content, dict):
        content = content.get("id2label", content)  # the key in a Transformers configuration
    if isinstance(content, dict):
        return _Table([[key, *to_cells(value)] for key, value in content.items()])
    if not isinstance(content, list):
        raise FormatError(f"expected a JSON list or object, got {type(content).__name__}")
    if content and all(isinstance(entry, dict) for entry in content):
        titles = [key for key, value in content[0].items() if isinstance(value, str | int)]
        return _Table([to_cells([entry.get(key) for key in titles]) for entry in content], titles)
    return _Table(list(map(to_cells, content)))


def assign_class_indices(
    keys: Collection[str], class_names: ClassNames | None, class_count: int | None
) -> Mapping[str, int]:
    """Map the names of subdirectories, or the classes of a label file, to class indices.

    A key is one of `class_names`, or else a decimal index. Without names, keys in sorted order
    are the indices, as in torchvision's and MegEngine's `ImageFolder`, if there is one per class.
    """
    indices: dict[str, set[int]] = {}
    if class_names:
        if class_count not in (None, len(class_names.aliases)):
            raise InputError(
                f"there are {len(class_names.aliases)} class names, "
                f"but the model has {class_count} classes"
            )
        for index, aliases in enumerate(class_names.aliases):
            for alias in aliases:
                indices.setdefault(alias, set()).add(index)
        # A full name takes precedence over the first word of another.
        exact: dict[str, set[int]] = {}
        for index, name in enumerate(class_names.names):
            exact.setdefault(name, set()).add(index)
        indices |= exact
    unmatched = sorted(key for key in keys if len(indices.get(key, ())) != 1)
    if not unmatched:
        return {key: min(indices[key]) for key in keys}
    if all(key.isdecimal() for key in keys):
        if class_count is not None and (largest := max(map(int, keys))) >= class_count:
            raise InputError(
                f"the dataset has the class {largest}, but the model's indices are 0 to "
                f"{class_count - 1}; list the classes in the model's order with class_names="
            )
        return {key: int(key) for key in keys}
    if class_names:
        raise InputError(
            f"the dataset's class {unmatched[0]!r} must match one class name, "
            f"but it matches {len(indices.get(unmatched[0], ()))}"
        )
    if class_count not in (None, len(keys)):
        raise InputError(
            f"the dataset has {len(keys)} classes and the model has {class_count}, so their "
            "indices are unknown; list the classes in the model's order with class_names="
        )
    return {key: index for index, key in enumerate(sorted(keys))}
