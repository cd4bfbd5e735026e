"""Encoding of the records of one dump, in any container. Tensor values are streamed."""

import itertools
import json
import struct
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import xxhash

from mgekit._param import Param
from mgekit.dtypes import Array, DType
from mgekit.errors import UnsupportedError
from mgekit.formats.mge.wire import schema
from mgekit.formats.mge.wire.builder import FlatBufferBuilder, get_value_offsets
from mgekit.formats.mge.wire.records import FORMAT_TABLES, HASH_SEED, MAGICS, Dump
from mgekit.formats.mge.wire.values import LazyBytes, Piece, concatenate_pieces
from mgekit.graph.nodes import NO_CONFIG, Config
from mgekit.graph.shapes import is_static
from mgekit.graph.tensor import TensorFormat
from mgekit.operators.core.external import UnknownParam

MAX_TABLES = 1_000_000  # the limit of MegEngine's verifier
MAX_FLATBUFFER_BYTES = 2**31 - 2
_FORMAT_TAGS = {field_type: (tag, table) for tag, (field_type, table) in FORMAT_TABLES.items()}


def write_dump(dump: Dump, position: int = 0) -> LazyBytes:
    """`position` is the file offset of the dump, which is needed to align its values."""
    writer = _DumpWriter(dump, position)
    pieces = writer.encode_v2() if dump.container == "v2" else writer.encode_v1()
    if writer.builder.count > MAX_TABLES:
        advice = "try format='v1'" if dump.container == "v2" else "split the graph"
        raise UnsupportedError(
            f"MegEngine loads at most {MAX_TABLES:,} tables, and this graph needs "
            f"{writer.builder.count:,}; {advice}"
        )
    return concatenate_pieces(pieces)


def _encode_field(field_type: Any, value: Any) -> Any:
    """Encode a param field for a table: enums as integers and structs as tuples."""
    if isinstance(field_type, tuple):
        return field_type.index(value)
    if isinstance(field_type, list):
        return [_encode_field(field_type[0], item) for item in value]
    return tuple(_encode_fields(value).values()) if isinstance(field_type, type) else value


def _encode_fields(param: Param) -> dict[str, Any]:
    return {
        name: _encode_field(field_type, getattr(param, name))
        for name, field_type in param._field_types.items()
    }


def _get_column(rows: Sequence[Any], field: str) -> list[Any]:
    return list(map(attrgetter(field), rows))


def _find_distinct(column: Sequence[Any]) -> tuple[list[Any], Array]:
    """The distinct objects of `column` by identity, and the index of each entry among them."""
    if len(set(ids := list(map(id, column)))) == 1:
        return [column[0]], np.zeros(len(ids), np.int64)
    items = dict(zip(ids, column))
    indices = dict(zip(items, itertools.count()))
    return list(items.values()), np.fromiter(map(indices.__getitem__, ids), np.int64, len(ids))


def _flatten_column(column: Sequence[Sequence[Any]]) -> tuple[Array, list[Any]]:
    """The length of each entry, and all their items."""
    return np.fromiter(map(len, column), np.int64), list(itertools.chain.from_iterable(column))


class _DumpWriter:
    def __init__(self, dump: Dump, position: int) -> None:
        self.dump, self.position = dump, position
        self.builder = FlatBufferBuilder()
        self.family = "v2" if dump.container == "v2" else "v1"
        self.shared: dict[Any, tuple[int, int]] = {}
        self.counts, self.stored_tensors = _flatten_column(dump.records.tensors)
        values = [value for _, value in self.stored_tensors if value is not None]
        # In v2, several tensors can point at one value.
        self.values: list[Piece] = values
        if self.family == "v2":
            self.values = list(dict(zip(map(id, values), values)).values())
        self.sizes = np.fromiter(map(len, self.values), np.int64)
        dump.value_bytes = int(self.sizes.sum())
        if dump.value_bytes >= 2**32:
            self.check_tensor_sizes()

    def check_tensor_sizes(self) -> None:
        for tensor, value in self.stored_tensors:
            if value is not None and len(value) >= 2**32:
                raise UnsupportedError(
                    f"a stored tensor must be smaller than 4 GiB, but {tensor.dtype}"
                    f"{list(tensor.shape or ())} has {len(value):,} bytes; split the tensor"
                )

    def add_table(self, name: str, /, **fields: Any) -> int:
        return self.builder.add_table(f"{self.family}.{name}", fields)

    def add_tables(self, name: str, count: int, /, **columns: Any) -> Array:
        return self.builder.add_tables(f"{self.family}.{name}", count, columns)

    def build_shared_tables(self, column: Sequence[Any], build: Callable[[Any], int]) -> Array:
        """The table of each entry, or 0 for None. Equal entries share one."""
        items, rows = _find_distinct(column)
        distances = []
        for item, uses in zip(items, np.bincount(rows).tolist()):
            # Unlike ==, repr distinguishes 0.0 from -0.0.
            key = type(item), repr(getattr(item, "__dict__", item))
            before = self.builder.count
            if key not in self.shared:
                self.shared[key] = 0 if item is None else build(item), self.builder.count - before
            distance, tables = self.shared[key]
            distances.append(distance)
            self.builder.count = before + tables * uses  # the verifier counts each use
        return np.array(distances, np.int64)[rows]

    def build_root_fields(self) -> dict[str, Any]:
        dump = self.dump
        extension = {key: value for key, value in vars(dump.extension).items() if value}
        text = json.dumps(extension, separators=(",", ":")).encode()
        return {
            "version": dump.version,
            "nr_shared_tensor": dump.shared_tensors,
            "mgekit": self.builder.add_child("bytes", text) if extension else None,
            "metadata": dump.metadata and self.add_table("Metadata", **vars(dump.metadata)),
            "oprs": self.builder.add_child("[table]", self.build_operators()),
        }

    def encode_v1(self) -> list[Piece]:
        dump, values, digest = self.dump, concatenate_pieces(self.values), xxhash.xxh3_64()
        for chunk in values.chunks():
            digest.update(chunk)
        self.builder.prepend_bytes(digest.digest())  # so that the stored hash covers the values too
        fields = self.build_root_fields()
        outputs = self.builder.add_child("[v1.OutputVar]", [(n, n) for n in dump.outputs])
        dump.hash = xxhash.xxh64_intdigest(self.builder.get_built_bytes(), seed=HASH_SEED) or 1
        root = self.add_table("Graph", hash=dump.hash, output_vars_idx=outputs, **fields)
        header = MAGICS[dump.container] + struct.pack("<Q", values.size)
        return [header, values, self.builder.finish_buffer(root, b"mgb1")]

    def encode_v2(self) -> list[Piece]:
        dump, fields = self.dump, self.build_root_fields()
        id_columns = {"compact_id": dump.outputs, "original_id": dump.outputs}
        fields["output_vars_idx"] = self.add_tables(
            "OutputVar", len(dump.outputs), **id_columns
        ).tolist()
        aliases = zip(dump.outputs, dump.aliases or ())
        fields["output_alias"] = [
            self.add_table("OutputAlias", id=n, name=name) for n, name in aliases
        ]
        root = self.add_table(
            "Model", model_version=2, middle_tensors=self.build_middle_tensors(), **fields
        )
        structure = self.builder.finish_buffer(root, b"mgv2", self.position)
        ends = np.concatenate([[0], (starts := get_value_offsets(self.position, self.sizes)) + 4])
        ends[1:] += self.sizes
        size = len(structure) + int(ends[-1])
        if size > MAX_FLATBUFFER_BYTES - 8:
            raise UnsupportedError(
                f"v2 stores at most 2 GiB, but the model has {dump.value_bytes / 2**30:.2f} GiB "
                "of values; save it as v1 (format='v1')"
            )
        paddings = list(zip((starts - ends[:-1]).tolist(), self.sizes.tolist()))
        prefixes = {
            (padding, length): bytes(padding) + struct.pack("<I", length)
            for padding, length in set(paddings)
        }
        struct.pack_into("<I", structure, 0, size + -size % 8 - 4)
        values = itertools.chain.from_iterable(
            zip(map(prefixes.__getitem__, paddings), self.values)
        )
        return [structure, *values, bytes(-size % 8)]

    def build_middle_tensors(self) -> int | None:
        names = list(itertools.chain.from_iterable(filter(None, self.dump.records.names)))
        if not any(names):
            return None
        strings, shapes = self.builder.add_strings(names), self.build_shapes(self.dump.shapes)
        tables = self.add_tables("MiddleTensor", len(names), name=strings, shape=shapes)
        return self.builder.add_child("[table]", tables)

    def build_shapes(self, column: Sequence[Any]) -> Array:
        """Equal shapes share a vector, and an unknown one is an empty vector."""
        distance_by_shape = dict.fromkeys(column)
        known = [shape if shape and is_static(shape) else () for shape in distance_by_shape]
        distances = self.builder.add_integer_vectors(known).tolist()
        distance_by_shape = {
            shape: distance or self.builder.add_child("[I]", ())
            for shape, distance in zip(distance_by_shape, distances)
        }
        return np.fromiter(map(distance_by_shape.__getitem__, column), np.int64)

    def build_operators(self) -> Array:
        builder, records = self.builder, self.dump.records
        columns: dict[str, Any] = self.build_param_columns(records.params)
        columns["type_id"] = records.type_id
        columns["inputs"] = builder.add_integer_vectors(records.inputs)
        if any(config is not NO_CONFIG for config in records.config):
            columns |= self.build_config_columns(records.config)
        if self.stored_tensors:
            columns["tensors"] = builder.add_vectors(self.counts, self.build_tensors(), True)
        if any(column := records.blobs):
            counts, blobs = _flatten_column(column)
            if (size := sum(map(len, blobs))) > MAX_FLATBUFFER_BYTES - 2**28:  # 256 MiB for tables
                raise UnsupportedError(
                    f"operator buffers are limited to 1.75 GiB, got {size:,} bytes"
                )
            tables = self.add_tables("Blob", len(blobs), data=builder.add_byte_vectors(blobs))
            columns["blobs"] = builder.add_vectors(counts, tables, True)
        if self.family == "v1":
            counts, names = _flatten_column([names or () for names in records.names])
            strings = builder.add_strings([name or "" for name in names])
            columns["output_name"] = builder.add_vectors(counts, strings, True)
        else:
            counts = np.array(self.dump.output_counts, np.int64)
            columns["outputs"] = builder.add_vectors(counts, np.arange(counts.sum()))
            columns["type"] = builder.add_strings(records.spelling)
            columns["opr_version"] = records.opr_version
        return self.add_tables("Operator", len(records), **columns)

    def build_config_columns(self, configs: Sequence[Config]) -> dict[str, Any]:
        columns: dict[str, Any] = {"priority": _get_column(configs, "priority")}
        columns["name"] = self.builder.add_strings(_get_column(configs, "name"))
        if any(dtypes := _get_column(configs, "output_dtype")):
            columns["output_dtype"] = self.build_shared_tables(dtypes, self.build_dtype)
        if any(column := _get_column(configs, "devices")):
            counts, devices = _flatten_column(column)
            tables = self.build_shared_tables(devices, self.build_device)
            columns["comp_node"] = self.builder.add_vectors(counts, tables, True)
        return columns

    def build_param_columns(self, column: list[Sequence[Any]]) -> dict[str, Array]:
        """Build the columns for the operators' params. Most operators share their params."""
        distinct, rows = _find_distinct(column)
        counts, params = _flatten_column(distinct)
        tags = np.array([*map(_get_param_tag, params), 0])
        before = self.builder.count
        tables = np.append(self.build_shared_tables(params, self.build_param), 0)
        is_scaled = [isinstance(param, DType) and param.is_quantized for param in params]
        uses = np.repeat(np.bincount(rows), counts)
        self.builder.count = before + int((uses * np.add(is_scaled, 1)).sum())
        firsts = np.where(counts > 0, counts.cumsum() - counts, -1)
        is_additional = np.ones(len(tables), bool)
        is_additional[firsts] = is_additional[-1] = False
        additional = self.builder.add_vectors(
            np.maximum(counts - 1, 0), tables[is_additional], True
        )
        tag_lists = [bytes(map(_get_param_tag, entry[1:])) for entry in distinct]
        tag_vectors = dict(zip(tag_lists, itertools.repeat(0)))
        tag_vectors = {
            tag_list: self.builder.add_child("bytes", tag_list) if tag_list else 0
            for tag_list in tag_vectors
        }
        return {
            "param_type": tags[firsts][rows],
            "param": tables[firsts][rows],
            "additional_params_type": np.array([tag_vectors[tag_list] for tag_list in tag_lists])[
                rows
            ],
            "additional_params": additional[rows],
        }

    def build_param(self, param: Any) -> int:
        if isinstance(param, UnknownParam):
            return self.builder.add_unknown_table(param)
        if isinstance(param, DType):
            return self.build_dtype(param)
        return self.builder.add_table(f"param.{type(param).__name__}", _encode_fields(param))

    def build_dtype(self, dtype: DType) -> int:
        fields = {"type": schema.DTYPE_CODES[dtype.type]}
        if dtype.is_quantized:
            scale = {"scale": dtype.scale, "zero_point": dtype.zero_point}
            fields["param_type"] = 1
            fields["param"] = self.builder.add_table("LinearQuantizationParam", scale)
        return self.builder.add_table("DType", fields)

    def build_device(self, locator: str) -> int:
        return self.add_table("CompNode", logical_locator=locator or None)

    def build_format(self, format: TensorFormat) -> int:
        fields = {"align_axis": format.align_axis, "size_nbits": format.size_bits}
        fields["align_size_in_bits"] = format.align_bits
        return self.builder.add_table(_FORMAT_TAGS[format.kind][1], fields)

    def build_tensors(self) -> Array:
        tensors, values = zip(*self.stored_tensors)
        columns: dict[str, Any] = {
            "name": self.builder.add_strings(_get_column(tensors, "name")),
            "shape": self.build_shapes(_get_column(tensors, "shape")),
            "comp_node": self.build_shared_tables(
                _get_column(tensors, "device"), self.build_device
            ),
            "dtype": self.build_shared_tables(_get_column(tensors, "dtype"), self.build_dtype),
        }
        if self.family == "v1":
            columns["data_size"] = [0 if value is None else len(value) for value in values]
        else:
            offsets = dict(
                zip(map(id, self.values), get_value_offsets(self.position, self.sizes).tolist())
            )
            columns["data"] = [-offsets.get(id(value), 0) for value in values]
            formats = _get_column(tensors, "format")
            columns["format"] = self.build_shared_tables(formats, self.build_format)
            columns["format_type"] = [_FORMAT_TAGS[format.kind][0] for format in formats]
        return self.add_tables("Tensor", len(tensors), **columns)


def _get_param_tag(param: Any) -> int:
    if isinstance(param, UnknownParam):
        return param.tag
    return schema.PARAM_TAGS[str(schema.get_param_table(param))]
