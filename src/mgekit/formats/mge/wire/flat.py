"""A schema-driven FlatBuffers reader that checks every offset and limits its work."""

import functools
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from mgekit import limits
from mgekit.dtypes import Array
from mgekit.errors import FormatError
from mgekit.formats.mge.wire import schema

_read_u32 = struct.Struct("<I").unpack_from
_read_i32 = struct.Struct("<i").unpack_from
_TABLE_COST = 32  # in decoded bytes
_BASE_BUDGET_BYTES = 2**22  # decoded bytes that even the smallest file may have

type _Decoder = Callable[["FlatBuffer", int], Any]


class Budget:
    """The remaining resource limits for reading one file, shared with its nested graphs."""

    def __init__(self, file_size: int) -> None:
        self.bytes = limits.EXPANSION.value * file_size + _BASE_BUDGET_BYTES
        self.tables = limits.TABLES.value
        self.operators = limits.OPERATORS.value

    def charge_bytes(self, size: int) -> None:
        self.bytes -= size
        if self.bytes < 0:
            raise limits.EXPANSION.create_limit_error()

    def check_table_count(self, count: int) -> None:
        if count > self.tables:
            raise limits.TABLES.create_limit_error()

    def charge_tables(self, count: int) -> None:
        self.check_table_count(count)
        self.tables -= count
        self.charge_bytes(_TABLE_COST * count)

    def charge_operators(self, count: int) -> None:
        self.operators -= count
        if self.operators < 0:
            raise limits.OPERATORS.create_limit_error()


class FlatBuffer:
    """The bytes of one FlatBuffer, which starts `origin` bytes into its file."""

    def __init__(self, data: memoryview, origin: int, budget: Budget) -> None:
        self.data = data
        self.origin = origin
        self.budget = budget
        self._last_word = len(data) - 4
        self._table_decoders: dict[tuple[str, int], list[tuple[str, int, _Decoder]]] = {}
        self._scalar_views: dict[str, Array] = {}

    def view_scalars(self, code: str) -> Array:
        """A view of the scalar of `struct` type `code` that starts at each byte offset."""
        if code not in self._scalar_views:
            count = max(len(self.data) - struct.calcsize(code) + 1, 0)
            self._scalar_views[code] = np.ndarray(count, f"<{code}", self.data, 0, 1)
        return self._scalar_views[code]

    def create_format_error(self, description: str, position: int) -> FormatError:
        return FormatError(f"the file is damaged at byte {self.origin + position}: {description}")

    def read_table(self, position: int, name: str) -> dict[str, Any]:
        """Read the fields that are present. A nested table is returned as its offset."""
        self.budget.charge_tables(1)
        try:
            vtable = position - _read_i32(self.data, position)[0]
            decoders = self._table_decoders.get((name, vtable))
            if decoders is None:
                offsets = self.read_vtable(position)[1:]
                decoders = self._table_decoders[name, vtable] = [
                    (field, offsets[slot], _create_decoder(field_type))
                    for field, slot, field_type, _ in schema.TABLES[name]
                    if slot < len(offsets) and offsets[slot]
                ]
            return {field: decode(self, position + offset) for field, offset, decode in decoders}
        except struct.error:
            raise self.create_format_error(
                f"a {name} table extends past the end of the buffer", position
            ) from None

    def read_vtable(self, position: int) -> tuple[int, ...]:
        """The size of the table at `position`, then the offset in it of each slot's field."""
        distance = int.from_bytes(self.read_bytes(position, 4), "little", signed=True)
        return self.read_vtable_at(position - distance)

    def read_vtable_at(self, start: int) -> tuple[int, ...]:
        size = int.from_bytes(self.data[start : start + 2], "little") if start >= 0 else 0
        if size < 4 or size % 2 or start + size > len(self.data):
            raise self.create_format_error(
                f"a vtable of {size} bytes is invalid or out of bounds", max(start, 0)
            )
        self.budget.charge_bytes(size)
        return struct.unpack_from(f"<{size // 2 - 1}H", self.data, start + 2)

    def read_bytes(self, position: int, size: int) -> memoryview:
        if position + size > len(self.data):
            raise self.create_format_error(
                f"{size} bytes extend past the end of the buffer", position
            )
        self.budget.charge_bytes(size)
        return self.data[position : position + size]

    def follow_offset(self, position: int) -> int:
        """Return the target of the offset that is stored at `position`."""
        try:
            target = position + _read_u32(self.data, position)[0]
        except struct.error:
            raise self.create_format_error(
                "an offset is past the end of the buffer", position
            ) from None
        if not position < target <= self._last_word:
            raise self.create_format_error(
                "an offset is zero or points outside the buffer", position
            )
        return target

    def read_vector(self, position: int, item_size: int = 1) -> memoryview:
        """The bytes of the vector that the offset at `position` points at."""
        start = self.follow_offset(position)
        return self.read_bytes(start + 4, _read_u32(self.data, start)[0] * item_size)

    def read_string(self, position: int) -> str:
        return decode_utf8(self.read_vector(position))

    def read_offset_positions(self, position: int) -> range:
        """The positions of the offsets in a vector of tables."""
        first = self.follow_offset(position) + 4
        return range(first, first + len(self.read_vector(position, 4)), 4)


def decode_utf8(data: bytes | memoryview) -> str:
    """Bytes that are not UTF-8 become escapes, so that any name can be printed and exported."""
    return str(data, "utf-8", "backslashreplace")


@functools.cache
def _create_decoder(field_type: str) -> _Decoder:
    """A vector of tables decodes to the positions of its offsets, so that it is read lazily."""
    item = field_type.strip("[]")
    simple: dict[str, _Decoder] = {
        "table": FlatBuffer.follow_offset,
        "string": FlatBuffer.read_string,
        "bytes": FlatBuffer.read_vector,
        "[table]": FlatBuffer.read_offset_positions,
    }
    if field_type in simple:
        return simple[field_type]
    if item in schema.STRUCTS:
        layout = struct.Struct(schema.STRUCTS[item][0])
        if item == field_type:
            return lambda buffer, offset: layout.unpack_from(buffer.data, offset)
        return lambda buffer, offset: tuple(
            layout.iter_unpack(buffer.read_vector(offset, layout.size))
        )
    scalar = struct.Struct(f"<{item}")
    if item == field_type:
        return lambda buffer, offset: scalar.unpack_from(buffer.data, offset)[0]

    def decode_scalars(buffer: FlatBuffer, offset: int) -> tuple[Any, ...]:
        data = buffer.read_vector(offset, scalar.size)
        return struct.unpack(f"<{len(data) // scalar.size}{item}", data)

    return decode_scalars
