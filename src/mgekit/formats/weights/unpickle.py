"""Reads a pickle as plain data. No name in it is looked up, so nothing is imported or called.

Python's own unpickler can be restricted, but not bounded: it allocates what a length or a memo
index claims, and hashes keys, which takes for ever or overflows the stack on nested tuples.
"""

import pickletools
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from mgekit import limits
from mgekit.errors import FormatError, UnsupportedError
from mgekit.formats.detection import is_traced_module_pickle


@dataclass(frozen=True, eq=False, slots=True)
class Name:
    """A class or function that the pickle mentions."""

    module: str
    name: str


@dataclass(eq=False, repr=False, slots=True)
class PickleRecord:
    """An object that the pickle would create: `maker(*args)`, and its later modifications."""

    maker: Any
    args: tuple[Any, ...] = ()
    state: Any = None
    items: list[Any] = field(default_factory=list)  # appended
    pairs: list[tuple[Any, Any]] = field(default_factory=list)  # assigned by key

    @property
    def kind(self) -> str:
        return self.maker.name if isinstance(self.maker, Name) else "object"


class SetItems(list[Any]):
    """The members of a set, which are not hashed."""


class FrozenSetItems(list[Any]):
    """The members of a frozenset, which are not hashed."""


_DICT = Name("builtins", "dict")
_OPCODES = {ord(opcode.code): opcode for opcode in pickletools.opcodes}
_NAMES = {code: opcode.name for code, opcode in _OPCODES.items()}
_UINT32 = struct.Struct("<I").unpack_from
_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_NEWLINE = re.compile(b"\n")
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
#: The size of the length before raw bytes. They become views, so that no weight is copied.
_BYTES = {"SHORT_BINBYTES": 1, "BINBYTES": 4, "BINBYTES8": 8, "BYTEARRAY8": 8}
_LITERALS = {
    "INT",
    "BININT",
    "LONG",
    "LONG1",
    "LONG4",
    "FLOAT",
    "BINFLOAT",
    "STRING",
    "BINSTRING",
    "SHORT_BINSTRING",
    "UNICODE",
    "SHORT_BINUNICODE",
    "BINUNICODE",
    "BINUNICODE8",
    *_BYTES,
}


class _ByteStream:
    def __init__(self, data: memoryview) -> None:
        self.data, self.position = data, 0

    def read_view(self, count: int) -> memoryview:
        start, self.position = self.position, self.position + count
        if self.position > len(self.data):
            raise EOFError
        return self.data[start : self.position]

    def read(self, count: int) -> bytes:
        return bytes(self.read_view(count))

    def readline(self) -> bytes:
        match = _NEWLINE.search(self.data, self.position)
        if match is None:
            raise EOFError
        return self.read(match.end() - self.position)


def unpickle(data: memoryview) -> Any:
    """The first object: numbers, text, memoryviews, lists, tuples, `Name`s and `PickleRecord`s.

    A dict is a `PickleRecord` too, and a set is a list. The result may hold cycles.
    """
    return unpickle_first(data)[0]


def unpickle_first(data: memoryview) -> tuple[Any, int]:
    """Return what `unpickle` does, and the offset at which that object's pickle ends."""
    stream: Any = _ByteStream(data)
    # A TracedModule takes about 200 instructions for each call that it records.
    limit = limits.TRACED_STEPS if is_traced_module_pickle(data) else limits.PICKLE_STEPS
    machine, opcode_budget = _PickleMachine(), iter(range(limit.value))
    for _ in range(limits.PICKLE_STEPS.value):
        try:
            if not machine.run_common_opcodes(stream, opcode_budget):
                raise limit.create_limit_error()
            start = stream.position
            opcode = _OPCODES[stream.read_view(1)[0]]
            if opcode.name == "STOP":
                return machine.stack.pop(), stream.position
            if size := _BYTES.get(opcode.name):
                argument = stream.read_view(int.from_bytes(stream.read_view(size), "little"))
            else:
                argument = opcode.arg and opcode.arg.reader(stream)
            machine.run_opcode(opcode.name, argument)
        except EOFError:
            raise FormatError("the pickle is cut short; download or save it again") from None
        # An odd escape in protocol 0 gives a warning, which the host may have made an error.
        except AttributeError, DeprecationWarning, LookupError, TypeError, ValueError:
            raise _create_damage_error(start) from None
    raise limits.PICKLE_STEPS.create_limit_error()


def _is_truncated(data: memoryview, offset: int) -> bool:
    """Whether the data ends before the instruction at that position does."""
    opcode = _OPCODES.get(data[offset]) if offset < len(data) else None
    return offset + (abs(opcode.arg.n) if opcode and opcode.arg else 0) >= len(data)


def _create_damage_error(position: int) -> FormatError:
    return FormatError(f"the pickle is damaged at byte {position:,}")


class _PickleMachine:
    """Pickle's stack machine. An invalid opcode sequence raises a built-in exception."""

    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.marks: list[list[Any]] = []  # the stacks below this one
        self.memo: dict[int, Any] = {}
        self.records_left = limits.PICKLE_STEPS.value

    def count_record(self, record: PickleRecord) -> PickleRecord:
        """Records are slow to create, so the lower limit applies even in a TracedModule."""
        self.records_left -= 1
        if self.records_left < 0:
            raise limits.PICKLE_STEPS.create_limit_error()
        return record

    def pop_to_mark(self) -> list[Any]:
        """Pop everything since the last mark."""
        items, self.stack = self.stack, self.marks.pop()
        return items

    def pop_items(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def run_common_opcodes(self, stream: _ByteStream, opcode_budget: Iterator[int]) -> bool:
        """Run the most common opcodes, five times as fast as `run_opcode` would.

        It stops before any other opcode, and returns False if `opcode_budget` is exhausted first.
        """
        data, offset, stack, marks, memo = (
            stream.data,
            stream.position,
            self.stack,
            self.marks,
            self.memo,
        )
        try:
            for _ in opcode_budget:
                name = _NAMES[data[offset]]
                if name == "BINGET":
                    stack.append(memo[data[offset + 1]])
                    offset += 1
                elif name == "MEMOIZE":
                    memo[len(memo)] = stack[-1]
                elif name == "LONG_BINGET":
                    stack.append(memo[_UINT32(data, offset + 1)[0]])
                    offset += 4
                elif name in _CONSTANTS:
                    stack.append(_CONSTANTS[name])
                elif name == "MARK":
                    marks.append(stack)
                    stack = []
                elif name == "LONG_BINPUT":
                    memo[_UINT32(data, offset + 1)[0]] = stack[-1]
                    offset += 4
                elif name == "BININT1":
                    stack.append(data[offset + 1])
                    offset += 1
                elif name == "EMPTY_LIST":
                    stack.append([])
                elif name == "EMPTY_DICT":
                    stack.append(self.count_record(PickleRecord(_DICT)))
                elif name == "BUILD":
                    state = stack.pop()
                    stack[-1].state = state
                elif name == "NEWOBJ" or name == "REDUCE":
                    args = stack.pop()
                    stack[-1] = self.count_record(_create_call_record(stack[-1], args))
                elif name == "SETITEMS":
                    items, stack = stack, marks.pop()
                    stack[-1].pairs.extend(_pair_items(items))
                elif name == "APPEND":
                    item = stack.pop()
                    _get_items(stack[-1]).append(item)
                elif name == "APPENDS":
                    items, stack = stack, marks.pop()
                    _get_items(stack[-1]).extend(items)
                elif name == "BININT2":
                    stack.append(data[offset + 1] + 256 * data[offset + 2])
                    offset += 2
                elif name == "TUPLE":
                    items, stack = stack, marks.pop()
                    stack.append(tuple(items))
                elif name == "SHORT_BINUNICODE" and (end := offset + 2 + data[offset + 1]) <= len(
                    data
                ):
                    stack.append(str(data[offset + 2 : end], "utf-8", "surrogatepass"))
                    offset = end - 1
                elif name in _TUPLES and len(stack) >= (count := _TUPLES[name]):
                    stack[-count:] = [tuple(stack[-count:])]
                else:
                    stream.position, self.stack = offset, stack
                    return True
                offset += 1
        except AttributeError, LookupError, TypeError, ValueError, struct.error:
            raise (
                EOFError() if _is_truncated(data, offset) else _create_damage_error(offset)
            ) from None
        return False

    def run_opcode(self, name: str, argument: Any) -> None:
        if name in _LITERALS:
            self.stack.append(argument)
            return
        match name:
            case "PUT" | "BINPUT":
                if not 0 <= argument < 2**32:  # larger ones could be chosen to collide
                    raise ValueError
                self.memo[argument] = self.stack[-1]
            case "ADDITEMS":
                items = self.pop_to_mark()
                _get_items(self.stack[-1]).extend(items)
            case "SETITEM":
                items = self.pop_items(2)
                self.stack[-1].pairs.extend(_pair_items(items))
            case "POP" if self.stack:
                self.stack.pop()
            case "POP" | "POP_MARK":
                self.pop_to_mark()
            case "PROTO" | "FRAME" | "READONLY_BUFFER":
                pass
            case _:
                value = self.create_value(name, argument)  # which may change `self.stack`
                self.stack.append(value)

    def create_value(self, name: str, argument: Any) -> Any:
        match name:
            case "GET":
                return self.memo[argument]
            case "DUP":
                return self.stack[-1]
            case "EMPTY_SET":
                return SetItems()
            case "FROZENSET":
                return FrozenSetItems(self.pop_to_mark())
            case "LIST":
                return self.pop_to_mark()
            case "DICT":
                return PickleRecord(_DICT, pairs=_pair_items(self.pop_to_mark()))
            case "GLOBAL" | "STACK_GLOBAL":
                parts = argument.split(" ", 1) if name == "GLOBAL" else self.pop_items(2)
                if not all(isinstance(part, str) for part in parts):
                    raise TypeError
                return Name(*parts)
            case "EXT1" | "EXT2" | "EXT4":
                return Name("copyreg", f"extension{argument}")
            case "NEWOBJ_EX":
                return _create_call_record(*self.pop_items(3)[:2])
            case "INST":
                return PickleRecord(Name(*argument.split(" ", 1)), tuple(self.pop_to_mark()))
            case "OBJ":
                maker, *args = self.pop_to_mark()
                return PickleRecord(maker, tuple(args))
            case "PERSID" | "BINPERSID" | "NEXT_BUFFER":
                raise UnsupportedError(
                    f"the pickle references external data with the opcode {name}"
                )
        raise ValueError  # a TUPLEn opcode with too few items on the stack


def _get_items(target: Any) -> list[Any]:
    return target.items if isinstance(target, PickleRecord) else target


def _pair_items(items: list[Any]) -> list[tuple[Any, Any]]:
    return list(zip(items[::2], items[1::2], strict=True))


def _create_call_record(maker: Any, args: Any) -> PickleRecord:
    if not isinstance(args, tuple):
        raise TypeError
    if isinstance(maker, Name) and maker.module in ("copyreg", "copy_reg") and len(args) <= 64:
        # How protocols 0 and 1 make an instance.
        if maker.name == "__newobj__":
            return PickleRecord(args[0], args[1:])
        if maker.name == "_reconstructor":
            content = args[2]  # of a subclass of dict, list or tuple
            if isinstance(content, tuple):
                return PickleRecord(args[0], content)
            return PickleRecord(args[0], () if content is None else (content,))
    return PickleRecord(maker, args)
