"""Decoding of the attributes of operators: params, dtypes, devices and tensors.

A file repeats a few params and dtypes many times, so each distinct one is decoded once.
"""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from mgekit.dtypes import Array, DType
from mgekit.errors import FormatError, GraphError, MgekitError
from mgekit.formats.mge.wire import legacy, schema
from mgekit.formats.mge.wire.columns import TableColumns
from mgekit.formats.mge.wire.flat import FlatBuffer
from mgekit.formats.mge.wire.records import FORMAT_TABLES
from mgekit.formats.mge.wire.values import StoredValue, get_stored_size
from mgekit.graph.shapes import MAX_RANK
from mgekit.graph.tensor import Tensor, TensorFormat
from mgekit.operators.core.external import UnknownParam

#: The params that contain a vector, with its field name and item size.
_VECTORS = {
    schema.PARAM_TAGS["param.Dimshuffle"]: ("pattern", 4),
    schema.PARAM_TAGS["param.AxisAddRemove"]: ("desc", 8),
    schema.PARAM_TAGS["param.IndexDescMaskDump"]: ("items", 5),
}
_DTYPE_TAG = schema.PARAM_TAGS["DType"]


def add_operator_context(operator: Any, error: MgekitError | str) -> MgekitError:
    is_kept = isinstance(error, MgekitError) and not isinstance(error, GraphError)
    error_type: Any = type(error) if is_kept else FormatError
    return error_type(f"operator {operator}: {error}")


class AttributeDecoder:
    """The argument `owners` has the operator index of each item, for error messages."""

    def __init__(self, buffer: FlatBuffer, family: str, releases: list[str]) -> None:
        self.buffer, self.family, self.releases = buffer, family, releases
        self._dtype_cache: dict[Any, Any] = {}

    def _decode_distinct(self, keys: Iterable[Any], owners: Array, decode: Any) -> list[Any]:
        """Return `decode(row)` for each row, computed once for each distinct key."""
        first_rows: dict[Any, int] = {}
        rows, results = list(map(first_rows.setdefault, keys, itertools.count())), {}
        for row in first_rows.values():
            try:
                results[row] = decode(row)
            except MgekitError as error:
                raise add_operator_context(owners[row], error) from None
        return list(map(results.__getitem__, rows))

    def decode_params(
        self, tags: Array, positions: Array, owners: Array
    ) -> tuple[list[int], list[Any]]:
        """Return the index of each param in a list of distinct params, and that list."""
        tables = TableColumns(self.buffer, "v1.Reserved0", positions)
        data, sizes = self.buffer.data, tables.get_table_sizes()
        self.buffer.budget.charge_bytes(int(sizes.sum()))
        bounds = zip((positions + 4).tolist(), (positions + sizes).tolist())
        contents: list[Any] = [data[start:end].tobytes() for start, end in bounds]
        tag_list, offsets = tags.tolist(), positions.tolist()
        # If a table may reference other data, its own bytes do not identify it.
        for tag in set(tag_list):
            if tag in _VECTORS or tag == _DTYPE_TAG or tag not in schema.PARAM_TABLES:
                (rows,) = (tags == tag).nonzero()
                for row, referenced_data in zip(
                    rows.tolist(), self._read_referenced_data(tag, positions[rows])
                ):
                    contents[row] = contents[row], referenced_data
        keys = zip(tag_list, tables.vtables.tolist(), contents)
        indices: dict[tuple[int, str], int] = {}
        distinct: list[Any] = []

        def intern_param(row: int) -> int:
            param = self._decode_param(tag_list[row], offsets[row])
            key = tag_list[row], repr(vars(param))  # unlike ==, repr distinguishes 0.0 from -0.0
            if indices.setdefault(key, len(distinct)) == len(distinct):
                distinct.append(param)
            return indices[key]

        return self._decode_distinct(keys, owners, intern_param), distinct

    def _read_referenced_data(self, tag: int, positions: Array) -> list[Any]:
        if tag not in _VECTORS:
            return positions.tolist()
        field, size = _VECTORS[tag]
        tables = TableColumns(self.buffer, schema.PARAM_TABLES[tag], positions)
        rows, targets = tables.read_targets(field)
        starts, counts = tables.read_extents(targets, size)
        self.buffer.budget.charge_bytes(int(counts.sum()) * size)
        return tables.scatter_items(rows, list(map(bytes, tables.get_views(starts, counts * size))))

    def _decode_param(self, tag: int, position: int) -> Any:
        table = schema.PARAM_TABLES.get(tag)
        if table is None:
            return self._decode_unknown_param(tag, position)
        if tag == _DTYPE_TAG:
            fields, pair = self.buffer.read_table(position, "DType"), None
            if "param" in fields:
                get = self.buffer.read_table(fields["param"], "LinearQuantizationParam").get
                pair = get("scale", 0.0), get("zero_point", 0)
            return self._decode_dtype(fields.get("type", 0), pair)
        fields = legacy.read_param_fields(self.buffer, position, table, self.releases)
        for name, _, field_type, _ in schema.TABLES[table]:
            if name in fields and field_type.strip("[]") in schema.STRUCTS:
                cls, value = schema.get_param_class(field_type.strip("[]")), fields[name]
                fields[name] = [cls(*row) for row in value] if "[" in field_type else cls(*value)
        return schema.get_param_class(table)(**fields)

    def _decode_unknown_param(self, tag: int, position: int) -> UnknownParam:
        data = self.buffer.data
        size, *offsets = self.buffer.read_vtable(position)
        if size < 4 or any(0 < offset < 4 or offset >= size for offset in offsets):
            raise self.buffer.create_format_error(
                f"a field offset is outside the {size}-byte param", position
            )
        fields = bytes(self.buffer.read_bytes(position, size)[4:])

        def can_be_offset(offset: int) -> bool:
            field_position = position + offset
            target = field_position + int.from_bytes(
                data[field_position : field_position + 4], "little"
            )
            is_word = field_position % 4 == 0 and offset + 4 <= size
            return is_word and target % 4 == 0 and position + size <= target < len(data)

        whole = not any(can_be_offset(offset) for offset in offsets if offset)
        return UnknownParam(tag, tuple(offsets), fields, position % 8, whole)

    def decode_dtypes(self, holders: TableColumns, field: str, owners: Array) -> list[DType | None]:
        if not holders.has_field(field):
            return [None] * len(holders)
        rows, tables = holders.read_child_tables(field, "DType")
        keys: list[Any] = tables.read_scalars("type").tolist()
        pairs: list[Any] = [None] * len(keys)
        codes = keys
        if tables.has_field("param"):
            scaled, scales = tables.read_child_tables("param", "LinearQuantizationParam")
            columns = (scales.read_scalars(name).tolist() for name in ("scale", "zero_point"))
            pairs = tables.scatter_items(scaled, list(zip(*columns)))
            keys = list(zip(codes, pairs))
        results = self._decode_distinct(
            keys, owners[rows], lambda row: self._decode_dtype(codes[row], pairs[row])
        )
        return holders.scatter_items(rows, results)

    def _decode_dtype(self, code: int, quantization: tuple[float, int] | None) -> DType:
        name = schema.DTYPE_NAMES.get(code)
        if name is None:
            raise FormatError(f"MegEngine has no dtype with the code {code}")
        key: tuple[Any, ...] = (name,)
        if name.startswith("Quantized"):
            if quantization is None:
                raise FormatError(f"the quantized dtype {name} has no scale")
            key += quantization if name.endswith("Asymm") else quantization[:1]
        if key not in self._dtype_cache:
            self._dtype_cache[key] = DType(*key)
        return self._dtype_cache[key]

    def decode_devices(self, positions: Array) -> list[str | None]:
        return TableColumns(self.buffer, f"{self.family}.CompNode", positions).read_strings(
            "logical_locator"
        )

    def decode_tensors(
        self,
        tables: TableColumns,
        owners: Array,
        values: list[memoryview | None],
        problems: list[str],
    ) -> list[tuple[Tensor, memoryview | None]]:
        """Each tensor with its stored bytes, which become its value if their size matches."""
        rows, positions = tables.read_targets("comp_node")
        devices = tables.scatter_items(rows, self.decode_devices(positions))
        if None in devices:
            problems.append("a tensor has no device, so MegEngine cannot load the file")
        dtypes, (rows, ranks, dims) = (
            self.decode_dtypes(tables, "dtype", owners),
            tables.read_items("shape"),
        )
        shapes = tables.group_items(rows, ranks, dims.tolist())
        interned_shapes: dict[Any, Any] = {}
        shapes = list(map(interned_shapes.setdefault, shapes, shapes))

        def validate_and_get_size(row: int) -> int | None:
            dtype, rank = dtypes[row], len(shapes[row])
            if rank > MAX_RANK:
                raise FormatError(
                    f"a tensor has rank {rank}, but MegEngine's maximum is {MAX_RANK}"
                )
            if dtype is None:
                raise FormatError("a tensor has no dtype")
            return get_stored_size(dtype, shapes[row]) if rank else None

        sizes = self._decode_distinct(zip(map(id, dtypes), shapes), owners, validate_and_get_size)
        names, formats = tables.read_strings("name"), self._read_formats(tables, owners)
        columns: Any = zip(dtypes, shapes, values, sizes, names, devices, formats)
        return [
            (
                Tensor(
                    dtype,
                    shape or None,
                    StoredValue(data, dtype, shape) if data and len(data) == size else None,
                    name,
                    device or Tensor.device,
                    format,
                ),
                data or None,
            )
            for dtype, shape, data, size, name, device, format in columns
        ]

    def _read_formats(self, tables: TableColumns, owners: Array) -> list[TensorFormat]:
        tags, formats = tables.read_scalars("format_type"), [Tensor.format] * len(tables)
        if tags.max() <= 1:
            return formats
        for row, position in np.transpose(tables.read_targets("format")).tolist():
            if (tag := int(tags[row])) not in (0, *FORMAT_TABLES):
                raise add_operator_context(
                    owners[row], f"MegEngine has no tensor format with the tag {tag}"
                )
            if tag > 1:
                kind, table = FORMAT_TABLES[tag]
                get = self.buffer.read_table(position, table).get
                sizes = get("align_axis", 0), get("size_nbits", 0), get("align_size_in_bits", 0)
                formats[row] = TensorFormat(kind, *sizes)
        return formats
