"""Rebuilds the Python values of a pickle from its inert records.

Only the data types that are listed here are constructed, and each record only once, so shared
objects stay shared. No name in the file is imported or called.
"""

import argparse
import collections
import contextlib
import datetime
import math
import pathlib
import re
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from mgekit import limits
from mgekit.errors import FormatError
from mgekit.formats.weights.entries import to_native_byte_order
from mgekit.formats.weights.pickles import PickleReader, is_array
from mgekit.formats.weights.unpickle import FrozenSetItems, Name, PickleRecord, SetItems

_TEXT_DTYPE_PATTERN = re.compile(r"[SU][1-9]\d{0,7}")
_MAX_HASH_COLLISIONS = 32
_BUILTIN_TYPES = bool, int, float, complex, str, bytes, list, tuple, dict, set
#: The classes that may be values, as in `{"dtype": np.float32}` or `defaultdict(list)`.
_TYPE_VALUES: dict[tuple[str, str], Any] = {
    **{("builtins", cls.__name__): cls for cls in _BUILTIN_TYPES},
    **{("numpy", cls.__name__): cls for cls in np.sctypeDict.values()},
    ("numpy", "bool_"): np.bool_,
    ("collections", "OrderedDict"): collections.OrderedDict,
}
_MAPPING_TYPES: dict[tuple[str, str], Any] = {
    ("builtins", "dict"): dict,
    ("collections", "Counter"): collections.Counter,
    ("collections", "OrderedDict"): collections.OrderedDict,
    ("collections", "defaultdict"): collections.defaultdict,
}
_NAMESPACE_TYPES: dict[tuple[str, str], Any] = {
    ("argparse", "Namespace"): argparse.Namespace,
    ("types", "SimpleNamespace"): types.SimpleNamespace,
}
#: Each constructs an immutable value from scalars, in time that is linear in their size.
_VALUE_TYPES: dict[tuple[str, str], Callable[..., Any]] = {
    **{("builtins", cls.__name__): cls for cls in (bool, int, float, complex, range, slice)},
    **{
        ("datetime", name): getattr(datetime, name)
        for name in ("date", "time", "datetime", "timedelta", "timezone")
    },
    **{("pathlib", f"{system}Path"): pathlib.Path for system in ("Posix", "Windows")},
    **{("pathlib", f"Pure{system}Path"): pathlib.PurePath for system in ("Posix", "Windows")},
}


def _get_qualified_name(name: Any) -> tuple[str, str]:
    """Return the top-level package and the name, with Python 3's spelling."""
    if not isinstance(name, Name):
        return "", ""
    package = name.module[:100].partition(".")[0]
    if package == "__builtin__":
        return "builtins", {"xrange": "range", "long": "int"}.get(name.name, name.name)
    return package, name.name


class ObjectReader(PickleReader):
    """Converts records to values. A subclass handles other classes in `read_instance`."""

    def __init__(self, file_size: int) -> None:
        super().__init__(file_size)
        #: By the id of the item, which the unpickled root keeps alive.
        self.values: dict[int, Any] = {}
        self.depth = 0

    def read_root(self, root: Any) -> Any:
        try:
            return self.read_value(root)
        except RecursionError:
            raise FormatError("the pickle is nested too deeply for Python") from None
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise FormatError(f"an object in the pickle is damaged: {str(error)[:200]}") from None

    def read_value(self, item: Any) -> Any:
        if not isinstance(item, PickleRecord | Name | list | tuple | memoryview):
            return item
        if id(item) not in self.values:
            self.depth += 1
            if self.depth > self.max_depth:
                raise limits.PICKLE_DEPTH.create_limit_error()
            self.values[id(item)] = self.create_value(item)
            self.depth -= 1
        return self.values[id(item)]

    def register_value[T](self, item: Any, container: T) -> T:
        """Record an empty `container` before its members are read, since they may refer to it."""
        self.values[id(item)] = container
        return container

    def read_items(self, items: Iterable[Any]) -> list[Any]:
        values = [self.read_value(item) for item in items]
        self.budget.charge_bytes(len(values), 0)
        return values

    def create_value(self, item: Any) -> Any:
        match item:
            case memoryview():
                return bytes(item)
            case Name():
                name = f"{item.module[:200]}.{item.name[:200]}"
                return _TYPE_VALUES.get(_get_qualified_name(item), name)
            case SetItems():
                return set(self.read_keys(item))
            case FrozenSetItems():
                return frozenset(self.read_keys(item))
            case tuple():
                return tuple(self.read_items(item))
            case list():
                values: list[Any] = self.register_value(item, [])
                values += self.read_items(item)
                return values
        return self.read_numpy_value(item) if is_array(item) else self.read_record(item)

    def read_record(self, record: PickleRecord) -> Any:
        name, args = _get_qualified_name(record.maker), record.args
        if name in _MAPPING_TYPES:
            mapping = self.register_value(record, _MAPPING_TYPES[name]())
            if record.kind == "defaultdict" and args and callable(cls := self.read_value(args[0])):
                mapping.default_factory = cls
            return self.fill_mapping(mapping, self.get_pairs(record))
        if name in _NAMESPACE_TYPES:
            namespace = self.register_value(record, _NAMESPACE_TYPES[name]())
            self.fill_mapping(vars(namespace), self.read_fields(record.state).items())
            return namespace
        if name in _VALUE_TYPES:
            self.budget.charge_bytes(sum(len(x) for x in args if isinstance(x, str | memoryview)))
            arguments = self.read_items(args)
            with contextlib.suppress(TypeError):  # such as a time zone of an unknown class
                return _VALUE_TYPES[name](*arguments)
        match name:
            case "builtins", "set" | "frozenset":
                keys = self.read_keys(args[0] if args else ())
                return set(keys) if record.kind == "set" else frozenset(keys)
            case ("builtins", "bytes" | "bytearray") | ("_codecs", "encode"):
                data = self.read_raw_bytes(record)
                self.budget.charge_bytes(len(data))
                return bytearray(data) if record.kind == "bytearray" else bytes(data)
            case "collections", "deque":
                items = self.read_items(record.items or (args[0] if args else ()))
                return collections.deque(items, *args[1:2])
            case "numpy", "dtype" if (dtype := self.read_dtype(record)) is not None:
                return dtype
        return self.read_instance(record)

    def read_instance(self, record: PickleRecord) -> Any:
        """Convert a record of any other class."""
        raise NotImplementedError

    def fill_mapping[T: dict[Any, Any]](self, mapping: T, pairs: Iterable[Any]) -> T:
        pairs = list(pairs)
        keys = self.read_keys([key for key, _ in pairs])
        for key, value in zip(keys, self.read_items(item for _, item in pairs)):
            mapping[key] = value
        return mapping

    def read_keys(self, items: Iterable[Any]) -> list[Any]:
        """Convert the keys of a dict or a set, and bound the time that hashing them takes."""
        keys = self.read_items(items)
        pending = [(key, 0) for key in keys]
        while pending:
            key, depth = pending.pop()
            if depth > self.max_depth:
                raise limits.PICKLE_DEPTH.create_limit_error()
            if isinstance(key, slice | range):
                key = key.start, key.stop, key.step
            if isinstance(key, tuple | frozenset):
                self.budget.charge_bytes(len(key))
                pending += [(member, depth + 1) for member in key]
            elif isinstance(key, int):
                self.budget.charge_bytes(key.bit_length() // 8, 0)
        if max(collections.Counter(map(hash, keys)).values(), default=0) > _MAX_HASH_COLLISIONS:
            raise FormatError(f"more than {_MAX_HASH_COLLISIONS} keys in the pickle have one hash")
        return keys

    def read_dtype(self, record: Any) -> np.dtype[Any] | None:
        dtype = super().read_dtype(record)
        code = record.args[0]
        if dtype is None and isinstance(code, str) and _TEXT_DTYPE_PATTERN.fullmatch(code):
            return np.dtype((">" if record.state[1] == ">" else "<") + code)
        return dtype

    def read_numpy_value(self, record: PickleRecord) -> Any:
        array = self.read_array(record)
        if array is None:
            return self.read_instance(record)
        if isinstance(array, list):
            shape = record.state[-4]
            if len(shape) > 32 or math.prod(map(int, shape)) != len(array):
                raise FormatError("an array of objects in the pickle has no valid shape")
            return np.fromiter(self.read_items(array), object, len(array)).reshape(shape)
        self.budget.charge_bytes(array.nbytes)
        array = np.array(to_native_byte_order(array))
        return array[()] if record.kind == "scalar" else array
