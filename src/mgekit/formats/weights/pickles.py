"""Recognizes NumPy's arrays and MegEngine's tensors and modules among a pickle's inert records."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from mgekit import limits
from mgekit.dtypes import Array, get_numpy_dtype
from mgekit.errors import FormatError, UnsupportedError
from mgekit.formats.weights.entries import (
    Entry,
    ExpansionBudget,
    annotate_dtype,
    parse_quantized_dtype,
    view_array,
)
from mgekit.formats.weights.unpickle import Name, PickleRecord, unpickle

_NUMERIC_DTYPE_PATTERN = re.compile(r"b1|[iu][1248]|f[248]|c8|c16")
_CUSTOM_TYPES = {"bfloat16": "bfloat16", "intb1": "int8", "intb2": "int8", "intb4": "int8"}
#: The attributes of the modules whose `state_dict` flattens their tensors: BatchNorm, GroupNorm
#: and InstanceNorm, and LayerNorm. A subclass has them too, whatever its name.
_NORMS = (
    {"affine", "eps", "num_features", "track_running_stats"},
    {"affine", "eps", "num_channels"},
    {"affine", "eps", "normalized_shape"},
)
_MAX_STRING_LENGTH = 200
#: In entries, charged on each visit: these are slow to read, and one opcode can repeat a million.
#: A scalar counts as an object, since it becomes an array.
_OBJECT_COST, _ARRAY_COST = 2, 7


def read_pickle(data: memoryview) -> Entry:
    try:
        return PickleReader(len(data)).read_entry("", unpickle(data), 0)
    except RecursionError:  # the limit was raised beyond Python's own
        raise FormatError("the pickle is nested too deeply for Python") from None


def _has_constructor(value: Any, package: str, *names: str) -> bool:
    """Whether `value` is a record whose constructor is one of `names` in `package`."""
    if not isinstance(value, PickleRecord) or not isinstance(value.maker, Name):
        return False
    return value.maker.name in names and value.maker.module.startswith(package)


def is_array(value: Any) -> bool:
    return _has_constructor(value, "numpy", "_reconstruct", "ndarray", "_frombuffer", "scalar")


def has_flat_state(fields: dict[str, Any]) -> bool:
    """Whether the `state_dict` of a module with these attributes flattens its tensors."""
    return "normalized_axis" not in fields and any(names <= fields.keys() for names in _NORMS)


class PickleReader:
    """Interprets the records of a pickle, within one budget for the whole file."""

    def __init__(self, file_size: int) -> None:
        self.budget = ExpansionBudget(file_size)
        self.max_depth = limits.PICKLE_DEPTH.value
        self.ancestor_ids: set[int] = set()  # the ids of the enclosing objects, to detect cycles

    def read_entry(self, name: str, value: Any, prefix: int) -> Entry:
        """`prefix` is the length of the dotted key before this name."""
        prefix += len(name) + 1
        self.budget.charge_bytes(
            prefix, _OBJECT_COST if isinstance(value, PickleRecord | int | float) else 1
        )
        if not isinstance(value, PickleRecord | list | tuple):
            return _create_scalar_entry(name, value)
        if id(value) in self.ancestor_ids:
            return Entry(name, "cycle")
        if len(self.ancestor_ids) >= self.max_depth:
            raise limits.PICKLE_DEPTH.create_limit_error()
        self.ancestor_ids.add(id(value))
        try:
            return self.read_compound(name, value, prefix)
        finally:
            self.ancestor_ids.remove(id(value))

    def read_compound(self, name: str, value: Any, prefix: int) -> Entry:
        if isinstance(value, PickleRecord):
            kind = value.kind[:_MAX_STRING_LENGTH]
        else:
            kind = "tuple" if isinstance(value, tuple) else "list"
        data = value if is_array(value) else self.find_tensor_data(value)
        if data is not None:
            array = self.read_array(data)
            if isinstance(array, list):
                return self.read_container(name, "array", self.get_members(array), prefix)
            self.budget.charge_bytes(0 if array is None else array.nbytes)
            return Entry(name, "array" if data is value else kind, array)
        if (module := self.read_module(value)) is not None:
            return self.read_state_dict(name, *module, prefix)
        inert = _has_constructor(value, "numpy", "dtype") or _has_constructor(
            value, "_codecs", "encode"
        )
        return self.read_container(name, kind, () if inert else self.get_members(value), prefix)

    def read_container(
        self, name: str, kind: str, members: Iterable[tuple[str, Any]], prefix: int
    ) -> Entry:
        return Entry(name, kind, children=[self.read_entry(key, x, prefix) for key, x in members])

    def get_members(self, value: Any) -> Iterator[tuple[str, Any]]:
        for index, (key, member) in enumerate(self.get_pairs(value)):
            yield self.format_key(key, index), member

    def get_pairs(self, value: Any) -> Iterable[Any]:
        """The keys and contents of a container, or the attributes of any other object."""
        pairs: Iterable[Any]
        if isinstance(value, PickleRecord):
            first = value.args[0] if len(value.args) == 1 else None
            if value.pairs or value.items:
                pairs = value.pairs or enumerate(value.items)
            elif value.state is not None and (fields := self.read_fields(value.state)):
                pairs = fields.items()
            elif isinstance(first, PickleRecord) and first.pairs:
                pairs = first.pairs
            elif value.kind == "OrderedDict" and isinstance(first, list):  # from Python 2
                self.budget.charge_bytes(len(first))
                pairs = [pair for pair in first if isinstance(pair, list) and len(pair) == 2]
            elif value.kind in ("dict", "OrderedDict", "defaultdict", "Counter"):
                pairs = ()
            else:
                pairs = enumerate(first if isinstance(first, list) else value.args)
        else:
            pairs = enumerate(value)
        return pairs

    def format_key(self, key: Any, index: int) -> str:
        if isinstance(key, str):
            return key
        if isinstance(key, memoryview):
            return str(key, "utf-8", "backslashreplace")
        if _has_constructor(key, "numpy", "scalar") and isinstance(
            array := self.read_array(key), np.ndarray
        ):
            return str(array.tolist())
        parts = key if isinstance(key, tuple) and len(key) <= 8 else [key]
        simple = all(x is None or isinstance(x, str) or _is_number(x) for x in parts)
        return str(key if simple else index)

    def read_fields(self, state: Any) -> dict[str, Any]:
        """The named parts of a pickled dict. With `__slots__`, a state is a pair of them."""
        result: dict[str, Any] = {}
        for part in state if isinstance(state, tuple) and len(state) == 2 else [state]:
            if isinstance(part, PickleRecord):
                self.budget.charge_bytes(8 * len(part.pairs))
                result |= {key: value for key, value in part.pairs if isinstance(key, str)}
        return result

    def find_tensor_data(self, value: Any) -> PickleRecord | None:
        """The array of a Tensor or of a subclass, from its arguments or, before 1.2, its state."""
        if not isinstance(value, PickleRecord):
            return None
        data, dtype, device = (*value.args[:3], None, None, None)[:3]
        is_dtype = isinstance(dtype, Name) or _has_constructor(dtype, "numpy", "dtype")
        if is_array(data) and is_dtype and isinstance(device, str):
            return data
        fields = self.read_fields(value.state) if value.state is not None else {}
        is_tensor = {"device", "dtype"} <= fields.keys() and "training" not in fields
        return fields["data"] if is_tensor and is_array(fields.get("data")) else None

    def read_module(self, value: Any) -> tuple[str, dict[str, Any]] | None:
        """The class and the attributes of a Module."""
        if not isinstance(value, PickleRecord) or value.state is None:
            return None
        kind, fields = value.kind, self.read_fields(value.state)
        if _has_constructor(
            value, "megengine", "_ModuleState"
        ):  # a built-in layer of a TracedModule
            match fields.get("module"):
                case (_, str(kind)):
                    return kind, self.read_fields(fields.get("state"))
        is_module = "_forward_hooks" in fields or "quantize_disabled" in fields
        return (kind, fields) if is_module else None

    def list_module_members(self, fields: dict[str, Any]) -> list[tuple[str, Any]]:
        """A module's tensors and submodules, each under the first of its sorted names."""
        members_by_id: dict[int, tuple[str, Any]] = {}
        for key in sorted(fields):
            for path, member in self.find_tensors_and_modules(key, fields[key], ()):
                members_by_id.setdefault(id(member), (path, member))
        return list(members_by_id.values())

    def read_state_dict(self, name: str, kind: str, fields: dict[str, Any], prefix: int) -> Entry:
        """As in MegEngine, the tensors precede the submodules."""
        children = [self.read_entry(*member, prefix) for member in self.list_module_members(fields)]
        children.sort(key=lambda child: child.array is None)
        if has_flat_state(fields):
            children = [
                x if x.array is None else Entry(x.name, x.kind, x.array.reshape(-1))
                for x in children
            ]
        return Entry(name, kind[:_MAX_STRING_LENGTH], children=children)

    def find_tensors_and_modules(
        self, path: str, value: Any, ancestors: tuple[int, ...]
    ) -> Iterator[tuple[str, Any]]:
        """The tensors and modules in one attribute, which may be nested lists and dicts."""
        self.budget.charge_bytes(len(path))
        if self.find_tensor_data(value) is not None or self.read_module(value) is not None:
            yield path, value
        elif id(value) not in ancestors and (
            isinstance(value, list | tuple)
            or (isinstance(value, PickleRecord) and _has_members(value))
        ):
            if len(ancestors) >= self.max_depth:
                raise limits.PICKLE_DEPTH.create_limit_error()
            for key, member in self.get_members(value):
                yield from self.find_tensors_and_modules(
                    f"{path}.{key}", member, (*ancestors, id(value))
                )

    def read_array(self, record: PickleRecord) -> Array | list[Any] | None:
        """A list for an array of objects, and None for one of text, dates or structures."""
        self.budget.charge_bytes(0, _ARRAY_COST)
        order = None
        match record.kind, record.args, record.state:
            case "scalar", (dtype, data), _:
                shape, fortran = (), False
            case "_frombuffer", (data, dtype, shape, layout), _:
                fortran = layout == "F"
            case "_frombuffer", (data, dtype, shape, "K", order), _:
                fortran = False
            case _, _, (_, shape, dtype, fortran, data) | (shape, dtype, fortran, data):
                pass
            case _:
                raise FormatError("an array in the pickle has no data")
        storage = self.read_dtype(dtype)
        if storage is None:
            return data if isinstance(data, list) else None
        array = view_array(self.read_raw_bytes(data), storage, shape, fortran == 1)
        if order is None:
            return array
        valid = isinstance(order, tuple) and len(order) == array.ndim
        if (
            not valid
            or not all(type(i) is int for i in order)
            or sorted(order) != [*range(array.ndim)]
        ):
            raise FormatError(
                "the axis order of an array in the pickle is not a "
                f"permutation of {array.ndim} axes"
            )
        return array.transpose(order)

    def read_dtype(self, record: Any) -> np.dtype[Any] | None:
        if not _has_constructor(record, "numpy", "dtype") or not record.args:
            raise FormatError("an array in the pickle has no dtype")
        code, state = record.args[0], record.state if isinstance(record.state, tuple) else ()
        if isinstance(code, Name) and code.name not in ("record", "void"):
            name = code.name.removeprefix("py")  # MegEngine's own types start with that
            if name not in _CUSTOM_TYPES:
                raise UnsupportedError(
                    f"an array has the dtype {name[:40]!r}, which is not NumPy's"
                )
            return get_numpy_dtype(_CUSTOM_TYPES[name])
        if not isinstance(code, str) or not _NUMERIC_DTYPE_PATTERN.fullmatch(code):
            return None
        dtype = np.dtype((">" if state[1:2] == (">",) else "<") + code)
        quantization_fields = (
            self.read_fields(state[8]).get("mgb_dtype") if len(state) > 8 else None
        )
        return (
            dtype
            if quantization_fields is None
            else annotate_dtype(dtype, parse_quantized_dtype(self.read_fields(quantization_fields)))
        )

    def read_raw_bytes(self, data: Any) -> bytes | memoryview:
        """Before protocol 3, bytes are pickled as Latin-1 text."""
        if _has_constructor(data, "", "bytearray") and data.args:
            data = data.args[0]
        if _has_constructor(data, "", "encode", "bytes", "bytearray"):
            data = data.args[0] if data.args else ""
        if isinstance(data, str):
            self.budget.charge_bytes(len(data))
            try:
                return data.encode("latin-1")
            except UnicodeError:
                pass
        if not isinstance(data, memoryview):
            raise FormatError("an array in the pickle has no valid data")
        return data


def _has_members(record: PickleRecord) -> bool:
    return bool(record.pairs or record.items)


def _is_number(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, int) and -(2**63) <= value < 2**64)


def _create_scalar_entry(name: str, value: Any) -> Entry:
    if isinstance(value, Name):
        text = f"{value.module[:_MAX_STRING_LENGTH]}.{value.name[:_MAX_STRING_LENGTH]}"
        return Entry(name, "name", value=text)
    if isinstance(value, str):
        is_truncated = len(value) > _MAX_STRING_LENGTH
        return Entry(
            name, "str", value=value[:_MAX_STRING_LENGTH] + "..." if is_truncated else value
        )
    if _is_number(value):
        return Entry(name, type(value).__name__, value=value)
    return Entry(name, {memoryview: "bytes", int: "int"}.get(type(value), "None"))
