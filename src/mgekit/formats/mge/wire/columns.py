"""Vectorized reading of one field of many FlatBuffers tables.

Reading one table at a time is three times as slow for a long chain. As in `FlatBuffer`, every
offset is bounds-checked, and work is charged to the budget before it is done.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from mgekit.dtypes import Array
from mgekit.formats.mge.wire import schema
from mgekit.formats.mge.wire.flat import FlatBuffer


def _read_scalars(buffer: FlatBuffer, positions: Array, code: str) -> Array:
    try:
        return buffer.view_scalars(code)[positions]
    except IndexError:
        raise buffer.create_format_error(
            "a field is past the end of the buffer", int(positions.max())
        ) from None


def follow_offsets(buffer: FlatBuffer, positions: Array) -> Array:
    """Return the targets of the offsets that are stored at `positions`."""
    offsets = _read_scalars(buffer, positions, "I")
    targets = positions + offsets
    is_outside = targets > len(buffer.data) - 4
    if np.count_nonzero(is_outside) or np.count_nonzero(offsets) < len(offsets):
        position = int(positions[is_outside | (offsets == 0)][0])
        raise buffer.create_format_error("an offset is zero or points outside the buffer", position)
    return targets


def _find_distinct(values: Array) -> Array:
    """Return the distinct values in ascending order. `np.unique` has more fixed overhead."""
    ordered = values.copy()
    ordered.sort()
    is_first = np.empty(len(ordered), bool)
    is_first[:1], is_first[1:] = True, ordered[1:] != ordered[:-1]
    return ordered[is_first]


def split_groups(counts: Array, items: Iterable[Any]) -> Iterator[tuple[Any, ...]]:
    """Split `items` into consecutive tuples with the lengths `counts`."""
    if not np.count_nonzero(counts - 1):
        return zip(items)
    ends = counts.cumsum()
    return map(tuple(items).__getitem__, map(slice, (ends - counts).tolist(), ends.tolist()))


class TableColumns:
    """Tables of one type, viewed as one row for each table and one column for each field."""

    def __init__(self, buffer: FlatBuffer, name: str, positions: Array) -> None:
        buffer.budget.charge_tables(len(positions))
        self.buffer, self.positions = buffer, positions
        self._fields = schema.get_table_fields(name)
        self.vtables = positions - _read_scalars(self.buffer, positions, "i")
        # A file has only a few distinct vtables, however many tables it has.
        starts = _find_distinct(self.vtables)
        self._vtable_indices = starts.searchsorted(self.vtables)
        #: The table size in each distinct vtable, and then the offset of each slot in each.
        width = 2 + max([slot for slot, _, _ in self._fields.values()], default=0)
        padding = (0,) * width
        rows = [buffer.read_vtable_at(start)[:width] + padding for start in starts.tolist()]
        self._layouts = list(zip(*rows)) or [()] * width
        self._all_rows = np.arange(len(positions))

    def __len__(self) -> int:
        return len(self.positions)

    def get_table_sizes(self) -> Array:
        """The size of each table in bytes."""
        return np.array(self._layouts[0], np.int64)[self._vtable_indices]

    def has_field(self, field: str) -> bool:
        """Whether any of the tables has this field."""
        return field in self._fields and any(self._layouts[1 + self._fields[field][0]])

    def _locate_field(self, field: str) -> tuple[Array, Array]:
        """The rows that have a field, and its position in each."""
        if not self.has_field(field):
            return self.positions[:0], self.positions[:0]
        slot_offsets = self._layouts[1 + self._fields[field][0]]
        if len(set(slot_offsets)) == 1:
            return self._all_rows, self.positions + slot_offsets[0]
        offsets = np.array(slot_offsets)[self._vtable_indices]
        (rows,) = offsets.nonzero()
        return rows, (self.positions + offsets)[rows]

    def scatter_items(self, rows: Array, items: list[Any], default: Any = None) -> list[Any]:
        """Create a column that has `items` at `rows`, and `default` elsewhere."""
        if len(items) == len(self.positions):
            return items
        column = [default] * len(self)
        for row, item in zip(rows.tolist(), items):
            column[row] = item
        return column

    def read_scalars(self, field: str) -> Array:
        _, code, default = self._fields.get(field, (0, "I", 0))
        rows, positions = self._locate_field(field)
        if len(rows) == len(self.positions):
            return _read_scalars(self.buffer, positions, code)
        column = np.full(len(self), default, code)
        if len(rows):
            column[rows] = _read_scalars(self.buffer, positions, code)
        return column

    def read_targets(self, field: str) -> tuple[Array, Array]:
        """The rows that have the offset field `field`, and its target in each."""
        rows, positions = self._locate_field(field)
        return rows, follow_offsets(self.buffer, positions) if len(rows) else positions

    def read_child_tables(self, field: str, name: str) -> tuple[Array, TableColumns]:
        """The rows that have a table in this field, and those tables."""
        rows, targets = self.read_targets(field)
        return rows, TableColumns(self.buffer, name, targets)

    def read_extents(self, targets: Array, item_size: int = 1) -> tuple[Array, Array]:
        """The start offset and the item count of each vector at `targets`."""
        starts, counts = targets + 4, _read_scalars(self.buffer, targets, "I").astype(np.int64)
        is_invalid = starts + counts * item_size > len(self.buffer.data)
        if np.count_nonzero(is_invalid):
            raise self.buffer.create_format_error(
                "a vector extends past the end of the buffer", int(starts[is_invalid][0])
            )
        return starts, counts

    def read_items(self, field: str) -> tuple[Array, Array, Array]:
        """The rows that have this vector, its length in each, and all the items in one array.

        An item that is an offset is resolved to its target.
        """
        rows, targets = self.read_targets(field)
        if not len(rows):
            return rows, rows, rows
        item_type = self._fields[field][1][1:-1]
        size = 1 if item_type == "B" else 4
        positions, counts = self.read_extents(targets, size)
        ends = counts.cumsum()
        item_count = int(ends[-1])
        self.buffer.budget.charge_bytes(item_count * size)
        if item_type == "table":
            self.buffer.budget.check_table_count(item_count)
        if not item_count == len(counts) == np.count_nonzero(counts):  # most have one item each
            positions = (positions - (ends - counts) * size).repeat(counts)
            positions += np.arange(0, item_count * size, size)
        if len(item_type) == 1:
            return rows, counts, _read_scalars(self.buffer, positions, item_type)
        return rows, counts, follow_offsets(self.buffer, positions)

    def group_items(self, rows: Array, counts: Array, items: Any, default: Any = ()) -> list[Any]:
        """Create a column of tuples. `rows` and `counts` are results of `read_items`."""
        return self.scatter_items(rows, list(split_groups(counts, items)), default)

    def read_vectors(self, field: str) -> list[Any]:
        rows, counts, items = self.read_items(field)
        return self.group_items(rows, counts, items.tolist())

    def get_views(self, starts: Array, sizes: Array) -> list[memoryview]:
        data = self.buffer.data
        return [data[start:end] for start, end in zip(starts.tolist(), (starts + sizes).tolist())]

    def decode_strings(self, targets: Array) -> list[str | None]:
        """Decode the strings at `targets`, as `decode_utf8` does. An empty one becomes None."""
        distinct = _find_distinct(targets)  # a shared string is decoded once
        indices = distinct.searchsorted(targets)
        starts, sizes = self.read_extents(distinct)
        self.buffer.budget.charge_bytes(int(sizes[indices].sum()))
        data, bounds = self.buffer.data, zip(starts.tolist(), (starts + sizes).tolist())
        decoded = [
            str(data[start:end], "utf-8", "backslashreplace") or None for start, end in bounds
        ]
        return list(map(decoded.__getitem__, indices.tolist()))

    def read_strings(self, field: str) -> list[str | None]:
        rows, targets = self.read_targets(field)
        return self.scatter_items(rows, self.decode_strings(targets) if len(rows) else [])
