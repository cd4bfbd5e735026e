"""mgekit's encoding of a Loop under MegEngine's type ids. The manual's file format defines it."""

import struct

from mgekit.errors import FormatError, GraphError, UnsupportedError
from mgekit.formats.mge.codec.context import FileDumpContext, FileLoadContext
from mgekit.graph.nodes import Operator, Var, apply
from mgekit.operators.control.bodies import Body, Slot, get_body
from mgekit.operators.control.loop import MODES

_MAGIC = b"mgekit.Loop\0"
_VERSION = 1
_VERSION_FIELD = struct.Struct(f"<{len(_MAGIC)}sI")


def dump_loop(context: FileDumpContext, op: Operator) -> None:
    body = get_body(op)
    states = set(body.states)
    flags = bytes(index in states for index in range(len(op.inputs)))
    modes = bytes(map(MODES.index, body.modes))
    context.write_buffer(_VERSION_FIELD.pack(_MAGIC, _VERSION) + flags + modes)
    context.write_model(body.as_model())


def load_loop(context: FileLoadContext, inputs: list[Var]) -> tuple[Var, ...]:
    header = context.read_buffer() if context.count_unread_items()[1] else b""
    if not header.startswith(_MAGIC) or len(header) < _VERSION_FIELD.size:
        raise UnsupportedError(
            "the Loop does not start with mgekit's header, and no other encoding is known"
        )
    _, version = _VERSION_FIELD.unpack_from(header)
    if version != _VERSION:
        raise UnsupportedError(
            f"the Loop is encoded in version {version}, expected {_VERSION}; upgrade mgekit"
        )
    codes = header[_VERSION_FIELD.size :]
    flags, modes = codes[: len(inputs)], codes[len(inputs) :]
    if len(flags) < len(inputs) or any(x > 1 for x in flags) or any(x >= len(MODES) for x in modes):
        raise FormatError("the Loop header is damaged: invalid state flags or output modes")
    states = [index for index, flag in enumerate(flags) if flag]
    try:
        body = Body.from_model(context.read_model(), len(inputs), states, [MODES[x] for x in modes])
    except GraphError as error:
        raise FormatError(str(error)) from None
    return Operator(
        "Loop", inputs, data=body, config=context.op_config, names=context.names
    ).outputs


def dump_input_maker(context: FileDumpContext, op: Operator) -> None:
    context.write_dtype(op.output.dtype)


def load_input_maker(context: FileLoadContext, inputs: list[Var]) -> Var:
    return apply("InputMaker", inputs, data=Slot(context.read_dtype()))


def dump_counter(context: FileDumpContext, op: Operator) -> None:
    """A CounterProvider has no attributes to store."""


def load_counter(context: FileLoadContext, inputs: list[Var]) -> Var:
    return apply("CounterProvider", inputs)
