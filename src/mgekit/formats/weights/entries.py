"""The contents of a file of weights, as a tree."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mgekit import limits
from mgekit.dtypes import Array, DType
from mgekit.errors import FormatError, GraphError

#: The key of an array that is the whole file.
_ROOT_ARRAY_KEY = "value"
_BASE_BUDGET_BYTES = 2**25
_ENTRY_COST = 64
_MAX_RANK = 32


@dataclass(eq=False, slots=True)
class Entry:
    """A container, an array or a scalar. Its strings come from the file, unescaped."""

    name: str  # its key or position in its container; "" for the root
    kind: str  # such as "dict", "list", "Conv2d", "Parameter", "array", "int" or "str"
    array: Array | None = None  # read-only, and perhaps a view of the file
    value: bool | int | float | str | None = None
    children: Sequence[Entry] = ()

    def iter_arrays(self, prefix: str = "") -> Iterator[tuple[str, Array]]:
        """Yield every array and scalar of the subtree, with its dotted key."""
        key = prefix[:-1] if prefix else _ROOT_ARRAY_KEY
        if self.array is not None:
            yield key, self.array
        elif isinstance(self.value, int | float):
            yield key, np.array(self.value)
        for child in self.children:
            yield from child.iter_arrays(f"{prefix}{child.name}.")

    def as_dict(self) -> dict[str, Any]:
        """For JSON: `name`, `kind`, and `shape` with `dtype`, or `value`, or `children`."""
        result: dict[str, Any] = {"name": self.name, "kind": self.kind}
        if self.array is not None:
            dtype = get_quantized_dtype(self.array) or self.array.dtype.name
            result |= {"shape": list(self.array.shape), "dtype": str(dtype)}
        if self.value is not None:
            finite = not isinstance(self.value, float) or math.isfinite(self.value)
            result["value"] = self.value if finite else str(self.value)
        if self.children:
            result["children"] = [child.as_dict() for child in self.children]
        return result


class ExpansionBudget:
    """Bounds what a file may expand to, since many of its entries can share the same bytes."""

    def __init__(self, file_size: int, extra_bytes: int = 0) -> None:
        self._bytes = limits.EXPANSION.value * file_size + _BASE_BUDGET_BYTES + extra_bytes
        self._entries = limits.PICKLE_STEPS.value

    def charge_bytes(self, size: int, entries: int = 1) -> None:
        """Charge `entries` entries and `size` bytes of keys and data."""
        self._bytes -= size + _ENTRY_COST
        self._entries -= entries
        if self._bytes < 0:
            raise limits.EXPANSION.create_limit_error()
        if self._entries < 0:
            raise limits.PICKLE_STEPS.create_limit_error()


def view_array(data: Any, dtype: np.dtype[Any], shape: Any, fortran: bool = False) -> Array:
    """View `data` as an array, after validating the untrusted `shape` against its size."""
    valid = isinstance(shape, tuple | list) and len(shape) <= _MAX_RANK
    valid = valid and all(type(size) is int and 0 <= size < 2**48 for size in shape)
    if not valid or math.prod(size or 1 for size in shape) >= 2**48:
        raise FormatError(
            f"an array has no valid shape: expected up to {_MAX_RANK} non-negative "
            "integers with a product below 2**48"
        )
    if math.prod(shape) * dtype.itemsize != len(data):
        raise FormatError(f"{len(data):,} bytes cannot be {dtype.name} of shape {tuple(shape)}")
    return np.frombuffer(data, dtype).reshape(shape, order="F" if fortran else "C")


def get_quantized_dtype(array: Array) -> DType | None:
    """The quantized dtype that MegEngine stores in the metadata of an integer dtype."""
    metadata = array.dtype.metadata
    fields = metadata and metadata.get("mgb_dtype")
    return parse_quantized_dtype(fields) if fields else None


def parse_quantized_dtype(fields: Any) -> DType:
    try:
        name, scale, zero_point = fields["name"], fields["scale"], fields.get("zero_point", 0)
        if isinstance(name, str) and isinstance(scale, int | float) and type(zero_point) is int:
            return DType(name[:32], scale, zero_point)
    except GraphError, ArithmeticError, KeyError, TypeError, ValueError:
        pass
    raise FormatError("an array has an invalid quantized dtype")


def serialize_quantized_dtype(dtype: DType) -> dict[str, Any]:
    zero_point = {"zero_point": dtype.zero_point} if dtype.type.endswith("Asymm") else {}
    return {"name": dtype.type, "scale": dtype.scale, **zero_point}


def annotate_dtype(storage: np.dtype[Any], dtype: DType) -> np.dtype[Any]:
    """Return `storage` with MegEngine's metadata for the quantized `dtype`."""
    return np.dtype(storage.str, metadata={"mgb_dtype": serialize_quantized_dtype(dtype)})


def deduplicate_keys(pairs: Iterable[tuple[str, Array]]) -> dict[str, Array]:
    """Append `_1`, `_2` and so on to a repeated name, avoiding the names in `pairs`."""
    pairs = list(pairs)
    reserved = {name for name, _ in pairs}
    counts: dict[str, int] = {}
    result: dict[str, Array] = {}
    for name, array in pairs:
        key = name
        while key in result or (key != name and key in reserved):
            counts[name] = counts.get(name, 0) + 1
            key = f"{name}_{counts[name]}"
        result[key] = array
    return result


def to_native_byte_order(array: Array) -> Array:
    """Convert to the native byte order, which a file from another machine may not have."""
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
