"""MegEngine's element types."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from mgekit.errors import GraphError

type Array = np.ndarray[Any, np.dtype[Any]]

# MegEngine's name: (mgekit's name, the NumPy dtype of an element in memory, bits in a file)
_TYPES = {
    "Float32": ("float32", "float32", 32),
    "Float16": ("float16", "float16", 16),
    "BFloat16": ("bfloat16", "bfloat16", 16),
    "Int8": ("int8", "int8", 8),
    "Int16": ("int16", "int16", 16),
    "Int32": ("int32", "int32", 32),
    "Uint8": ("uint8", "uint8", 8),
    "Uint16": ("uint16", "uint16", 16),
    "Bool": ("bool", "bool", 8),
    "Complex64": ("complex64", "complex64", 64),
    "Byte": ("byte", "uint8", 8),
    "IntB1": ("intb1", "int8", 1),
    "IntB2": ("intb2", "int8", 2),
    "IntB4": ("intb4", "int8", 4),
    "UintB4": ("uintb4", "uint8", 4),
    "QuantizedS1": ("qint1", "int8", 8),
    "QuantizedS4": ("qint4", "int8", 4),
    "QuantizedS8": ("qint8", "int8", 8),
    "QuantizedS16": ("qint16", "int16", 16),
    "QuantizedS32": ("qint32", "int32", 32),
    "Quantized4Asymm": ("quint4", "uint8", 4),
    "Quantized8Asymm": ("quint8", "uint8", 8),
    # The outputs of an unknown operator.
    "Unknown": ("unknown", "uint8", 8),
}
_BY_NAME = {name: type_name for type_name, (name, _, _) in _TYPES.items()}
_NARROW_RANGES = {
    "QuantizedS1": (-1, 1),
    "QuantizedS4": (-8, 7),
    "Quantized4Asymm": (0, 15),
    "IntB1": (-1, 1),
    "IntB2": (-3, 3),
    "IntB4": (-15, 15),
    "UintB4": (0, 15),
}
#: A `DType` that equals a NumPy dtype must have the same hash.
_NUMPY_HASHES = {
    type_name: hash(np.dtype(name))
    for type_name, (name, storage_name, _) in _TYPES.items()
    if name == storage_name != "bfloat16"
}


@functools.cache
def get_numpy_dtype(name: str) -> np.dtype[Any]:
    """`np.dtype` with support for bfloat16, whose package is slow to import."""
    if name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


@functools.lru_cache(64)
def get_dtype_name(dtype: np.dtype[Any]) -> str:
    """`dtype.name`, cached because NumPy recomputes it on every access."""
    return dtype.name


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. One that NumPy also has equals its NumPy dtype, and is accepted as one."""

    type: str  # MegEngine's name, such as "Float32" or "QuantizedS8"
    scale: float | None = None
    zero_point: int = 0

    def __post_init__(self) -> None:
        if self.type not in _TYPES:
            raise GraphError(f"MegEngine has no dtype {self.type!r}")
        if not self.is_quantized:
            if self.scale is not None or self.zero_point:
                raise GraphError(
                    f"{self.name} is not quantized, got scale={self.scale} and "
                    f"zero_point={self.zero_point}"
                )
            return
        with np.errstate(over="ignore"):
            scale = math.nan if self.scale is None else float(np.float32(self.scale))
        if not math.isfinite(scale):
            raise GraphError(f"{self.name} requires a finite scale, got {self.scale}")
        object.__setattr__(self, "scale", scale)
        max_zero_point = 255 if self.type.endswith("Asymm") else 0
        if not 0 <= self.zero_point <= max_zero_point:
            raise GraphError(
                f"the zero point of {self.name} must be in [0, "
                f"{max_zero_point}], got {self.zero_point}"
            )

    @property
    def name(self) -> str:
        return _TYPES[self.type][0]

    @property
    def storage_name(self) -> str:
        return _TYPES[self.type][1]

    @property
    def storage(self) -> np.dtype[Any]:
        """The NumPy dtype of the arrays. A type narrower than a byte occupies a whole byte."""
        return get_numpy_dtype(self.storage_name)

    @property
    def kind(self) -> str:
        return self.storage.kind

    @property
    def itemsize(self) -> int:
        return self.storage.itemsize

    @property
    def bits(self) -> int:
        """The size of one element in a file."""
        return _TYPES[self.type][2]

    @property
    def is_plain(self) -> bool:
        return self.name == self.storage_name

    @property
    def is_quantized(self) -> bool:
        return self.type.startswith("Quantized")

    @property
    def is_float(self) -> bool:
        return "Float" in self.type

    @property
    def is_integer(self) -> bool:
        return self.type.startswith(("Int", "Uint"))

    @property
    def bounds(self) -> tuple[int, int]:
        """The smallest and the largest stored integer."""
        if self.type in _NARROW_RANGES:
            return _NARROW_RANGES[self.type]
        info = np.iinfo(self.storage)
        return int(info.min), int(info.max)

    @property
    def dtype(self) -> np.dtype[Any]:
        """NumPy reads this attribute when this object is passed as a dtype."""
        if not self.is_plain:
            raise AttributeError(f"{self} is not a NumPy dtype; use .storage for its stored type")
        return self.storage

    __numpy_dtype__ = dtype

    def __eq__(self, other: Any) -> bool:
        if isinstance(other, DType):
            return self is other or (
                self.type == other.type
                and self.scale == other.scale
                and self.zero_point == other.zero_point
            )
        if isinstance(other, str) and other == self.name:
            return True
        try:
            return self.is_plain and other is not None and np.dtype(other).name == self.name
        except TypeError, ValueError:
            return False

    def __hash__(self) -> int:
        return _NUMPY_HASHES.get(self.type) or hash((self.type, self.scale, self.zero_point))

    def __repr__(self) -> str:
        if not self.is_quantized:
            return self.name
        zero_point = f", zero_point={self.zero_point}" if self.type.endswith("Asymm") else ""
        return f"{self.name}(scale={np.float32(self.scale)!s}{zero_point})"


FLOAT32 = DType("Float32")
FLOAT16 = DType("Float16")
BFLOAT16 = DType("BFloat16")
INT8 = DType("Int8")
INT16 = DType("Int16")
INT32 = DType("Int32")
UINT8 = DType("Uint8")
BOOL = DType("Bool")
BYTE = DType("Byte")
UNKNOWN = DType("Unknown")


def as_dtype(dtype: Any) -> DType:
    """Convert a `DType`, its name in mgekit or MegEngine, or any NumPy dtype specifier."""
    if isinstance(dtype, DType):
        return dtype
    if isinstance(dtype, str) and (dtype in _BY_NAME or dtype in _TYPES):
        return DType(_BY_NAME.get(dtype, dtype))
    if dtype is float or dtype is int:
        return FLOAT32 if dtype is float else INT32
    try:
        name = np.dtype(dtype).name
    except TypeError, ValueError:
        raise GraphError(f"{dtype!r} is not a dtype") from None
    if name not in _BY_NAME:
        raise GraphError(f"MegEngine has no {name}; use float32 or int32")
    return DType(_BY_NAME[name])
