"""A schema-driven FlatBuffers builder.

Tables and vectors of one type are built in batches with NumPy. Building them one at a time makes
a long chain more than twice as slow to save.
"""

import functools
import itertools
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mgekit.dtypes import Array
from mgekit.formats.mge.wire import schema
from mgekit.operators.core.external import UnknownParam

#: The alignment of the values that follow a buffer in its file.
ALIGNMENT = 64
#: Longer strings are not shared, so that the file stays within `limits.EXPANSION`.
_SHARED_STRING_LENGTH = 64


class FlatBufferBuilder:
    """Objects are built children first, and identified by their distance from the buffer's end.

    A distance of 0 denotes no object, and a negative one denotes data that follows the buffer.
    """

    def __init__(self) -> None:
        self._pieces: list[Any] = []  # the last one comes first
        self._size = 0
        self._vtables: dict[bytes, int] = {}
        #: How many tables were built.
        self.count = 0

    def _get_next_distance(self, size: int, alignment: int = 4, remainder: int = 0) -> int:
        """The distance that the next `size` bytes will have."""
        return self._size + size + -(self._size + size + remainder) % alignment

    def prepend_bytes(self, data: Any, alignment: int = 4, remainder: int = 0) -> int:
        start = self._get_next_distance(len(data), alignment, remainder)
        self._pieces += [bytes(start - self._size - len(data)), data]
        self._size = start
        return start

    def _add_vtable(self, vtable: bytes) -> int:
        if vtable not in self._vtables:
            self._vtables[vtable] = self.prepend_bytes(vtable, 2)
        return self._vtables[vtable]

    def add_table(self, name: str, fields: Mapping[str, Any]) -> int:
        """Build one table. None omits a field, and an existing child is passed as its distance."""
        self.count += 1
        present = {}
        for field, (_, field_type, default) in schema.get_table_fields(name).items():
            value = fields.get(field)
            if value is not None and (value != default or repr(value) == "-0.0"):
                is_child = _is_offset(field_type) and not isinstance(value, int)
                present[field] = self.add_child(field_type, value) if is_child else value
        vtable, size, locations = _get_table_layout(name, tuple(present))
        vtable_start, data = self._add_vtable(vtable), bytearray(size)
        start = self._get_next_distance(size, 8, 4)
        struct.pack_into("<i", data, 0, vtable_start - start)
        for field, offset, code, is_offset in locations:
            value = start - offset - present[field] if is_offset else present[field]
            struct.pack_into(code, data, offset, *(value if type(value) is tuple else [value]))
        return self.prepend_bytes(data, 8, 4)

    def add_tables(self, name: str, count: int, columns: Mapping[str, Any]) -> Array:
        """Build `count` tables whose fields are scalars or distances. 0 omits a field."""
        self.count += count
        arrays = {
            field: np.asarray(columns[field], "Q" if field_type == "Q" else np.int64)
            for field, (_, field_type, _) in schema.get_table_fields(name).items()
            if field in columns
        }
        masks, distances = np.zeros(count, np.int64), np.zeros(count, np.int64)
        for bit, array in enumerate(arrays.values()):
            masks |= (array != 0) << bit
        for mask in sorted(set(masks.tolist())):
            (rows,) = (masks == mask).nonzero()
            present = tuple(field for bit, field in enumerate(arrays) if mask >> bit & 1)
            vtable, size, locations = _get_table_layout(name, present)
            vtable_start, data = self._add_vtable(vtable), bytearray(size * len(rows))
            starts = distances[rows] = self.prepend_bytes(data, 8, 4) - np.arange(
                0, len(data), size
            )
            np.ndarray(len(rows), "<i", data, 0, size)[:] = vtable_start - starts
            for field, offset, code, is_offset in locations:
                values = starts - offset - arrays[field][rows] if is_offset else arrays[field][rows]
                np.ndarray(len(rows), code, data, offset, size)[:] = values
        return distances

    def add_vectors(self, counts: Any, items: Any, are_offsets: bool = False) -> Array:
        """Build vectors of 32-bit words with lengths `counts`. An empty one gets distance 0."""
        counts = np.asarray(counts, np.int64)
        (rows,) = counts.nonzero()
        distances, sizes = np.zeros(len(counts), np.int64), counts[rows] + 1
        if len(rows):
            first_offsets, data = sizes.cumsum() - sizes, bytearray(4 * int(sizes.sum()))
            start, words = self.prepend_bytes(data), np.frombuffer(data, "<u4")
            words[first_offsets] = sizes - 1
            (locations,) = (words == 0).nonzero()
            words[locations] = start - 4 * locations - items if are_offsets else items
            distances[rows] = start - 4 * first_offsets
        return distances

    def add_integer_vectors(self, column: Sequence[Sequence[int]]) -> Array:
        items = np.fromiter(itertools.chain.from_iterable(column), np.int64)
        return self.add_vectors(np.fromiter(map(len, column), np.int64), items)

    def add_byte_vectors(self, column: Sequence[Any]) -> Array:
        """Build byte vectors. Each ends with a NUL, as a string and `user_info` must."""
        lengths = np.fromiter(map(len, column), np.int64)
        sizes = 4 + lengths + (4 - lengths % 4)
        first_offsets = sizes.cumsum() - sizes
        # The gap after each vector contains its padding and the length of the next vector.
        separators = map([bytes(8 - rest) for rest in range(4)].__getitem__, (lengths % 4).tolist())
        data = bytearray(4) + b"".join(itertools.chain.from_iterable(zip(column, separators)))
        del data[-4:]
        np.frombuffer(data, "<u4")[first_offsets // 4] = lengths
        return self.prepend_bytes(data) - first_offsets

    def add_strings(self, column: Sequence[str | None]) -> Array:
        distance_by_string: dict[Any, int] = dict.fromkeys(column, 0)
        distinct_strings = [string for string in distance_by_string if string is not None]
        if not distinct_strings:
            return np.zeros(len(column), np.int64)
        encoded = [string.encode("utf-8", "backslashreplace") for string in distinct_strings]
        if len(distinct_strings) == len(column):
            return self.add_byte_vectors(encoded)
        distance_by_string.update(zip(distinct_strings, self.add_byte_vectors(encoded).tolist()))
        distances = list(map(distance_by_string.__getitem__, column))
        if max(map(len, distinct_strings)) > _SHARED_STRING_LENGTH:
            seen = set()
            for row, string in enumerate(column):
                if string is not None and len(string) > _SHARED_STRING_LENGTH:
                    distances[row] = (
                        self.add_child("string", string)
                        if string in seen
                        else distance_by_string[string]
                    )
                    seen.add(string)
        return np.array(distances, np.int64)

    def add_child(self, field_type: str, value: Any) -> int:
        """One string or vector."""
        item = field_type[1:-1]
        if field_type == "string":
            value = value.encode("utf-8", "backslashreplace")
        if field_type in ("string", "bytes"):
            data = bytes(value) + b"\0"
        elif item in schema.STRUCTS:
            data = b"".join(struct.pack(schema.STRUCTS[item][0], *row) for row in value)
        elif item == "table":
            first = self._get_next_distance(4 * len(value))
            locations = first - np.arange(0, 4 * len(value), 4)
            data = (locations - np.asarray(value, np.int64)).astype("<u4").tobytes()
        else:
            data = struct.pack(f"<{len(value)}{item}", *value)
        return self.prepend_bytes(struct.pack("<I", len(value)) + data)

    def add_unknown_table(self, param: UnknownParam) -> int:
        self.count += 1
        size, offsets = 4 + len(param.fields), param.offsets
        vtable = struct.pack(f"<{2 + len(offsets)}H", 4 + 2 * len(offsets), size, *offsets)
        start = self.prepend_bytes(
            struct.pack("<i", len(vtable)) + param.fields, 8, param.alignment
        )
        self.prepend_bytes(vtable, 1)
        return start

    def get_built_bytes(self) -> bytes:
        """What has been built so far."""
        return b"".join(reversed(self._pieces))

    def finish_buffer(self, root: int, identifier: bytes | None, position: int = 0) -> bytearray:
        """With an identifier, the buffer also starts with its size.

        `position` is its offset in the file, as also passed to `get_value_offsets`.
        """
        header = 12 if identifier else 4
        size = self._get_next_distance(header, ALIGNMENT, position - position % 8)
        words = struct.pack("<I", size - root)
        if identifier:
            words = struct.pack("<II", size - 4, size - 4 - root) + identifier
        return bytearray().join([words.ljust(size - self._size, b"\0"), *reversed(self._pieces)])


def get_value_offsets(position: int, sizes: Array) -> Array:
    """The offsets, from the end of a buffer, of the length words of aligned trailing vectors."""
    spans = sizes + 4 + -(sizes + 4) % ALIGNMENT
    # A length word must be aligned relative to the start of the buffer, not of the file.
    return ALIGNMENT - 4 - (position & 4) + spans.cumsum() - spans


def _is_offset(field_type: str) -> bool:
    return len(field_type) > 1 and field_type not in schema.STRUCTS


@functools.cache
def _get_table_layout(
    name: str, present: tuple[str, ...]
) -> tuple[bytes, int, list[tuple[Any, ...]]]:
    """The vtable and size of a table with these fields, and each one's offset and format.

    A table starts 4 bytes short of a multiple of 8, so that the widest fields can come first.
    """
    fields, codes = schema.get_table_fields(name), {}
    for field in present:
        field_type = fields[field][1]
        codes[field] = (
            "<I"
            if _is_offset(field_type)
            else schema.STRUCTS.get(field_type, [f"<{field_type}"])[0]
        )
    offsets = [0] * (1 + max((fields[field][0] for field in present), default=-1))
    locations, size = [], 4
    for field in sorted(present, key=lambda field: -struct.calcsize(codes[field])):
        offsets[fields[field][0]] = size
        locations.append((field, size, codes[field], _is_offset(fields[field][1])))
        size += struct.calcsize(codes[field])
    size += -size % 8
    return (
        struct.pack(f"<{2 + len(offsets)}H", 4 + 2 * len(offsets), size, *offsets),
        size,
        locations,
    )
