"""Codecs for the operators whose serialized form the schema alone does not describe."""

import functools
import struct
from dataclasses import replace
from typing import Any, NamedTuple

from mgekit import params
from mgekit.errors import FormatError, UnsupportedError
from mgekit.formats.mge.codec import loop
from mgekit.formats.mge.codec.context import Dumper, FileDumpContext, FileLoadContext, Loader
from mgekit.formats.mge.wire import schema
from mgekit.formats.mge.wire.records import FORMAT_TABLES
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.tensor import Tensor, TensorFormat
from mgekit.operators.core.tensors import INPUT, WEIGHT_TYPES


class Codec(NamedTuple):
    dump: Dumper  # (context, operator)
    load: Loader  # (context, inputs) -> outputs, which then get their stored names and config


#: By operator type. A type that has no id is stored as `dynamic`, with its name as loader id.
CODECS: dict[str, Codec] = {}


def register_codec(type: str, dump_weights: Dumper, load_weights: Loader) -> None:
    CODECS[type] = Codec(dump_weights, load_weights)


def find_dynamic_codec(loader_id: str) -> Codec | None:
    """The codec of a registered operator, which an entry point may provide."""
    if loader_id in schema.TYPES:
        return None
    if loader_id not in CODECS:
        _import_plugins(loader_id)
    return CODECS.get(loader_id)


def find_stored_type(type_id: int, version: int) -> schema.OperatorType | None:
    """The operator type with this id, which an entry point may provide."""
    if (type_id, version) not in schema.TYPES_BY_ID:
        _import_plugins(str(type_id), f"{type_id:#x}", f"{type_id:#018x}", f"0x{type_id:X}")
    return schema.TYPES_BY_ID.get((type_id, version))


def _import_plugins(*names: str) -> None:
    for entry_point in _list_entry_points():
        if entry_point.name in names:
            try:
                entry_point.load()
            except Exception as error:
                raise UnsupportedError(f"importing {entry_point.value} raised {error!r}") from error


@functools.cache
def _list_entry_points() -> list[Any]:
    from importlib.metadata import entry_points

    return list(entry_points(group="mgekit.operators"))


def _dump_input(context: FileDumpContext, op: Operator) -> None:
    (tensor,) = op.tensors
    param = op.param if op.params else params.Host2DeviceCopy()
    context.write_param(replace(param, dump_default_value=tensor.source is not None))
    context.write_stored_tensor(tensor)


def _load_input(context: FileLoadContext, inputs: list[Var]) -> tuple[Var, ...]:
    param = context.read_param(params.Host2DeviceCopy)
    tensor = context.read_stored_tensor()
    if tensor.name is None:
        if not context.names or not context.names[0]:
            raise FormatError("the input has no name in either its tensor or its variable")
        tensor = replace(tensor, name=context.names[0])
    if context.config.const_var_shape:
        tensor = replace(tensor, is_fixed=True)
    config, names = context.op_config, [tensor.name]
    return Operator(INPUT, inputs, [param], data=(tensor,), config=config, names=names).outputs


def _register_weights(type: str) -> None:
    is_multiple, has_format = type.startswith("Multiple"), "WithFormat" in type
    is_shared = type not in ("ImmutableTensor", "SharedDeviceTensorWithFormat")

    def dump_weights(context: FileDumpContext, op: Operator) -> None:
        in_blobs = context.config.format != "v2"
        if is_multiple and in_blobs:
            context.write_buffer(struct.pack("<I", len(op.tensors)))
        for tensor in op.tensors:
            if not is_shared and tensor.name is not None:
                tensor = replace(tensor, name=None)  # MegEngine treats a named one as an input
            context.write_stored_tensor(tensor, is_shared)
            if has_format and in_blobs:
                context.write_buffer(_encode_tensor_format(tensor.format))

    def load_weights(context: FileLoadContext, inputs: list[Var]) -> tuple[Var, ...]:
        _, buffers, count = context.count_unread_items()
        if count != 1 and not is_multiple:
            raise FormatError(f"the weight stores {count} tensors, expected 1")
        if is_multiple and buffers and context.read_buffer() != struct.pack("<I", count):
            raise FormatError(f"the stored tensor count differs from the actual count, {count}")
        tensors = [context.read_stored_tensor() for _ in range(count)]
        if any(tensor.source is None for tensor in tensors):
            raise FormatError("a tensor of the weight has no value")
        if has_format and buffers:
            tensors = [
                replace(t, format=_decode_tensor_format(context.read_buffer())) for t in tensors
            ]
        names = [name or t.name for name, t in zip(context.names or [None] * count, tensors)]
        return Operator(
            type, inputs, data=tuple(tensors), config=context.op_config, names=names
        ).outputs

    register_codec(type, dump_weights, load_weights)


_FORMAT_KINDS = [kind for kind, _ in FORMAT_TABLES.values()]
_FORMAT_FIELDS = {"default": (), "image2d": ("align_axis",), "lowbits": ("size_bits", "align_bits")}


def _encode_tensor_format(format: TensorFormat) -> bytes:
    fields = bytes(getattr(format, field) for field in _FORMAT_FIELDS[format.kind])
    return struct.pack("<I", _FORMAT_KINDS.index(format.kind)) + fields


def _decode_tensor_format(blob: bytes) -> TensorFormat:
    tag = int.from_bytes(blob[:4], "little")
    kind = _FORMAT_KINDS[tag] if tag < len(_FORMAT_KINDS) else None
    if kind is None or len(blob) != 4 + len(_FORMAT_FIELDS[kind]):
        raise FormatError(f"MegEngine has no tensor format {blob[:16].hex()}")
    return replace(Tensor.format, kind=kind, **dict(zip(_FORMAT_FIELDS[kind], blob[4:])))


register_codec(INPUT, _dump_input, _load_input)
register_codec("Loop", loop.dump_loop, loop.load_loop)
register_codec("InputMaker", loop.dump_input_maker, loop.load_input_maker)
register_codec("CounterProvider", loop.dump_counter, loop.load_counter)
for _type in WEIGHT_TYPES:
    _register_weights(_type)
