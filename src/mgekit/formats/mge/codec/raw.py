"""MegEngine's raw stream of C structs, as a dump context and a load context."""

import ctypes
import functools
import io
import struct
from dataclasses import replace
from typing import IO, Any

import numpy as np

from mgekit import params
from mgekit.dtypes import Array, DType, as_dtype
from mgekit.errors import FormatError, GraphError, InputError
from mgekit.formats import files
from mgekit.formats.mge.codec.contents import (
    TENSOR_WRITE_METHODS,
    TensorFactory,
    get_custom_param_tag,
    get_tensor_value,
)
from mgekit.formats.mge.codec.context import DumpConfig, DumpContext, LoadConfig, LoadContext
from mgekit.formats.mge.wire import schema, values
from mgekit.formats.mge.wire.flat import decode_utf8
from mgekit.graph.shapes import MAX_RANK
from mgekit.graph.tensor import Tensor

_TAGS = {table: pod[0] for table, pod in schema.PODS.items()}
_TAGS |= {"DType": 0xB83D5F46, "param.NMSKeep": 0x988A7630}
_DTYPES = {code: name for name, code in schema.RAW_DTYPE_CODES.items()}
_READ_CHUNK = 2**24
_REPEATED = len(
    TENSOR_WRITE_METHODS
)  # in place of a method, for a shared value that was written before

# The structs without a generated layout: their `struct` formats and field order.
_CUSTOM_LAYOUTS = {
    "param.Host2DeviceCopy": ("???", "enable_value_infer dump_default_value allow_cpu_mem_fwd"),
    "param.MGBSleep": ("d??6x", "seconds device host"),
    "param.NMSKeep": ("fI", "iou_thresh max_output"),
    "param.MGBAddUpdate": ("4sI" * 3, "alpha beta bias"),
    "param.PersistentDTypeScalar": ("4sI", "storage dtype"),
    "param.Dimshuffle": ("I7iI", "pattern ndim"),
    "param.AxisAddRemove": ("I" + "Ii" * 14, "desc"),
    "param.IndexDescMaskDump": ("B" + "b????" * 7, "items"),
}
#: A vector is stored as a count, followed by a fixed array of this many items.
_CAPACITY = {"pattern": MAX_RANK, "desc": 2 * MAX_RANK, "items": MAX_RANK}


@functools.cache
def _get_struct_layout(table: str) -> struct.Struct:
    if table in _CUSTOM_LAYOUTS:
        return struct.Struct(f"<{_CUSTOM_LAYOUTS[table][0]}")
    _, size, offsets = schema.PODS[table]
    field_types, code = schema.get_param_class(table)._field_types, "<"
    for (field, _, field_type, _), offset in zip(schema.TABLES[table], offsets, strict=True):
        code += "x" * (offset - struct.calcsize(code))
        code += "I" if isinstance(field_types[field], tuple) else field_type
    return struct.Struct(code + "x" * (size - struct.calcsize(code)))


def _get_fields(cls: Any) -> list[tuple[str, Any]]:
    custom_layout = _CUSTOM_LAYOUTS.get(f"param.{cls.__name__}")
    return [
        (name, cls._field_types[name])
        for name in (custom_layout[1].split() if custom_layout else cls._field_types)
    ]


def _is_dtype(field_type: Any) -> bool:
    return isinstance(field_type, tuple) and field_type[0] == "Float32"


def _flatten_field(name: str, field_type: Any, value: Any) -> list[Any]:
    """The scalars of a field, in the order of the C struct."""
    if isinstance(field_type, list):
        (item,), capacity = field_type, _CAPACITY[name]
        if len(value) > capacity:
            raise GraphError(
                f"{name} has at most {capacity} entries in a raw param, got {len(value)}"
            )
        entries = [*value, *[item() if isinstance(item, type) else 0] * (capacity - len(value))]
        return [len(value), *(x for entry in entries for x in _flatten_field(name, item, entry))]
    if isinstance(field_type, type):
        return [
            x
            for field, k in _get_fields(field_type)
            for x in _flatten_field(field, k, getattr(value, field))
        ]
    if _is_dtype(field_type):
        return [schema.RAW_DTYPE_CODES[value]]
    return [field_type.index(value) if isinstance(field_type, tuple) else value]


def _unflatten_field(name: str, field_type: Any, scalars: list[Any]) -> Any:
    """The inverse of `_flatten_field`. It consumes items from the front of `scalars`."""
    if isinstance(field_type, list):
        (item,), capacity, count = field_type, _CAPACITY[name], scalars.pop(0)
        if count > capacity:
            raise FormatError(f"{name} has {count} entries, expected at most {capacity}")
        items = [_unflatten_field(name, item, scalars) for _ in range(count)]
        # The unused items are uninitialized.
        del scalars[
            : (capacity - count) * (len(_get_fields(item)) if isinstance(item, type) else 1)
        ]
        return items
    if isinstance(field_type, type):
        return field_type(
            **{field: _unflatten_field(field, k, scalars) for field, k in _get_fields(field_type)}
        )
    return _get_dtype_name(scalars.pop(0)) if _is_dtype(field_type) else scalars.pop(0)


def _get_dtype_name(code: int) -> str:
    if code not in _DTYPES:
        raise FormatError(f"MegEngine has no raw dtype with the code {code}")
    return _DTYPES[code]


def _get_dtype_layout(name: str) -> struct.Struct:
    is_quantized = name.startswith("Quantized")
    return struct.Struct("<fB3x" if name.endswith("Asymm") else "<f" if is_quantized else "")


def _get_table_name(cls: Any) -> str:
    name = getattr(cls, "__name__", repr(cls))
    if f"param.{name}" not in _TAGS or getattr(params, name) is not cls:
        raise InputError(f"{name} is not a class of mgekit.params that has a raw form")
    return f"param.{name}"


class RawDumpContext(DumpContext):
    """A `DumpContext` that writes MegEngine's raw stream.

    Args:
        file: A file open for writing bytes.
        check_param_tag: Whether each param and dtype follows a 32-bit tag.
        user_data: An object that `dump` can read from its context.
    """

    def __init__(
        self, file: IO[bytes], check_param_tag: bool = True, *, user_data: Any = None
    ) -> None:
        self.config = DumpConfig("raw", user_data=user_data)
        self._file = file
        self._has_tags = check_param_tag
        self._tensor_factory = TensorFactory()
        self._shared: dict[int, int] = {}  # the index of each shared value, by its id

    def write_raw(self, data: bytes | memoryview) -> None:
        """Write some bytes with no length and no tag.

        Args:
            data: The bytes.
        """
        files.write_all(self._file, values.as_bytes(data, "raw data"))

    def _write_tagged(self, table: str, data: bytes) -> None:
        self.write_raw(struct.pack("<I", _TAGS[table]) * self._has_tags + data)

    def write_param(self, param: Any) -> None:
        if isinstance(param, DType):
            self.write_dtype(param)
        elif tag := get_custom_param_tag(type(param)):
            self.write_raw(tag * self._has_tags + bytes(param))
        else:
            table = _get_table_name(type(param))
            self._write_tagged(
                table, _get_struct_layout(table).pack(*_flatten_field("", type(param), param))
            )

    def write_dtype(self, dtype: Any) -> None:
        dtype = as_dtype(dtype)
        if dtype.type not in schema.RAW_DTYPE_CODES:
            raise GraphError(f"MegEngine has no dtype {dtype}")
        fields = [dtype.scale] * dtype.is_quantized + [dtype.zero_point] * ("Asymm" in dtype.type)
        code = struct.pack("<I", schema.RAW_DTYPE_CODES[dtype.type])
        self._write_tagged("DType", code + _get_dtype_layout(dtype.type).pack(*fields))

    def write_buffer(self, data: bytes | memoryview) -> None:
        self._write_value(values.as_bytes(data, "a buffer"))

    def write_tensor(
        self, array: Any, dtype: Any = None, *, name: str | None = None, method: str | None = None
    ) -> None:
        # MegEngine defines no raw form of a tensor. The manual defines mgekit's.
        tensor, method = self._tensor_factory.create_tensor(array, dtype, name, method)
        value = b"" if tensor.source is None else values.encode_tensor(tensor)
        self.write_dtype(tensor.dtype)
        if name:
            code = TENSOR_WRITE_METHODS.index(method)
            if method == "VALUE_SHARED" and id(tensor.source) in self._shared:
                code, value = _REPEATED, struct.pack("<I", self._shared[id(tensor.source)])
            elif method == "VALUE_SHARED":
                self._shared[id(tensor.source)] = len(self._shared)
            self.write_buffer(b"")
            self.write_buffer(bytes([code]) + name.encode(errors="backslashreplace"))
        self.write_buffer(np.array(tensor.shape, "<u4").tobytes())
        self._write_value(value)

    def _write_value(self, value: values.Piece) -> None:
        if len(value) >= 2**32:
            raise InputError(f"a buffer must be smaller than 4 GiB, got {len(value):,} bytes")
        for chunk in values.concatenate_pieces([struct.pack("<I", len(value)), value]).chunks():
            files.write_all(self._file, chunk)


class RawLoadContext(LoadContext):
    """A `LoadContext` that reads MegEngine's raw stream.

    A wrong tag or a short stream is a `FormatError`.

    Args:
        file: Bytes, or a file open for reading them.
        check_param_tag: Whether each param and dtype follows a 32-bit tag.
        user_data: An object that `load` can read from its context.
    """

    version = 0

    def __init__(
        self,
        file: IO[bytes] | bytes | memoryview,
        check_param_tag: bool = True,
        *,
        user_data: Any = None,
    ) -> None:
        self.config = LoadConfig(user_data=user_data)
        self._shared: list[Tensor] = []
        self._file: Any = file if hasattr(file, "read") else values.as_bytes(file, "a raw stream")
        self._has_tags = check_param_tag
        self._position = 0

    def _read_bytes(self, size: int, description: str) -> memoryview:
        file = self._file
        if isinstance(file, memoryview):
            data = file[self._position : self._position + size]
        elif isinstance(file, io.BytesIO):  # `getvalue` shares the bytes
            data = memoryview(file.getvalue())[file.tell() :][:size]
            file.seek(len(data), io.SEEK_CUR)
        else:
            buffer = bytearray()  # grown incrementally, since `size` is untrusted
            while len(buffer) < size and (chunk := file.read(min(size - len(buffer), _READ_CHUNK))):
                buffer += chunk
            data = memoryview(buffer)
        if len(data) < size:
            raise FormatError(
                f"the stream is cut short at byte {self._position + len(data)}: "
                f"{description} requires {size:,} bytes, got {len(data):,}"
            )
        self._position += size
        return data.toreadonly()

    def _read_uint32(self, description: str) -> int:
        return int.from_bytes(self._read_bytes(4, description), "little")

    def _check_tag(self, expected: int, name: str) -> None:
        if self._has_tags and (tag := self._read_uint32(f"the tag of {name}")) != expected:
            names = [key.removeprefix("param.") for key, value in _TAGS.items() if value == tag]
            tag_description = f"that of {names[0]}" if names else "which no param has"
            raise FormatError(
                f"wrong tag at byte {self._position - 4}: expected {name} "
                f"({expected:#010x}), got {tag:#010x}, {tag_description}"
            )

    def read_param[P](self, cls: type[P]) -> P:
        if cls is DType:
            dtype: Any = self.read_dtype()
            return dtype
        if get_custom_param_tag(cls):
            struct_type: Any = cls
            self._check_tag(struct_type.TAG, cls.__name__)
            return struct_type.from_buffer_copy(
                self._read_bytes(ctypes.sizeof(struct_type), cls.__name__)
            )
        table = _get_table_name(cls)
        self._check_tag(_TAGS[table], cls.__name__)
        scalars = _get_struct_layout(table).unpack(
            self._read_bytes(_get_struct_layout(table).size, cls.__name__)
        )
        try:
            return _unflatten_field("", cls, list(scalars))
        except GraphError as error:
            raise FormatError(str(error)) from None

    def read_dtype(self) -> DType:
        self._check_tag(_TAGS["DType"], "a dtype")
        name = _get_dtype_name(self._read_uint32("a dtype"))
        layout = _get_dtype_layout(name)
        try:
            return DType(name, *layout.unpack(self._read_bytes(layout.size, name)))
        except GraphError as error:
            raise FormatError(str(error)) from None

    def read_raw(self, size: int) -> bytes:
        """Read some bytes that have no length and no tag.

        Args:
            size: The number of bytes.
        """
        if not isinstance(size, int | np.integer) or size < 0:
            raise InputError(f"size must be a non-negative integer, got {size!r}")
        return bytes(self._read_bytes(int(size), "raw data"))

    def read_shared_buffer(self) -> memoryview:
        """`read_buffer` with no copy, if the stream is bytes or a `BytesIO`."""
        return self._read_bytes(self._read_uint32("the length of a buffer"), "a buffer")

    def read_stored_tensor(self) -> Tensor:
        dtype, shape_data = self.read_dtype(), self.read_shared_buffer()
        method, name = "VALUE_ANONYMOUS", None
        if not shape_data:
            head, shape_data = self.read_shared_buffer(), self.read_shared_buffer()
            if len(head) < 2 or head[0] > _REPEATED:
                raise FormatError("a tensor has neither a shape nor a name")
            method, name = (*TENSOR_WRITE_METHODS, "repeated")[head[0]], decode_utf8(head[1:])
        if len(shape_data) not in range(4, 4 * MAX_RANK + 1, 4):
            raise FormatError(
                f"a tensor's shape must be 1 to {MAX_RANK} uint32 values, "
                f"got {len(shape_data)} bytes"
            )
        shape, data = tuple(np.frombuffer(shape_data, "<u4").tolist()), self.read_shared_buffer()
        if method == "META_INPUT":
            return Tensor(dtype, shape, None, name)
        if method == "repeated":
            index = int.from_bytes(data[:4], "little")
            if index >= len(self._shared):
                raise FormatError(
                    f"shared tensor {index} is referenced, but the stream has {len(self._shared)}"
                )
            return replace(self._shared[index], name=name)
        if len(data) != (size := values.get_stored_size(dtype, shape)):
            raise FormatError(
                f"a {dtype}{list(shape)} tensor requires {size:,} bytes, got {len(data):,}"
            )
        array = (
            values.StoredValue(data, dtype, shape)()
            if data
            else values.create_empty_array(dtype, shape)
        )
        tensor = Tensor(dtype, shape, array, name)
        if method == "VALUE_SHARED":
            self._shared.append(tensor)
        return tensor

    def read_tensor(self) -> Array:
        return get_tensor_value(self.read_stored_tensor())
