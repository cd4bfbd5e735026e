"""Conversion between mgekit's dtypes and those of MegEngine's Python API, and type promotion."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from mgekit.dtypes import BOOL, FLOAT32, INT32, Array, DType, as_dtype
from mgekit.megengine.argument_errors import ArgumentTypeError

_NARROWED_DTYPES = {"float64": "float32", "int64": "int32", "complex128": "complex64"}


def to_dtype(dtype: Any) -> DType:
    """Convert a user's `dtype` to a `DType`. A quantized one is a NumPy dtype with metadata."""
    if isinstance(dtype, DType):
        return dtype
    metadata = (getattr(dtype, "metadata", None) or {}) if isinstance(dtype, np.dtype) else {}
    if quantized := metadata.get("mgb_dtype"):
        return DType(quantized["name"], quantized.get("scale"), int(quantized.get("zero_point", 0)))
    return _to_unquantized_dtype(dtype)


@functools.lru_cache(64)
def _to_unquantized_dtype(dtype: Any) -> DType:
    try:
        name = np.dtype(dtype).name
    except TypeError:
        return as_dtype(dtype)
    return as_dtype(_NARROWED_DTYPES.get(name, name))


def to_numpy_dtype(dtype: DType) -> np.dtype[Any]:
    """Convert `dtype` to the NumPy dtype that MegEngine's API exposes."""
    if not dtype.is_quantized:
        return dtype.storage
    quantization: dict[str, Any] = {"name": dtype.type, "scale": dtype.scale}
    if dtype.type.endswith("Asymm"):
        quantization["zero_point"] = dtype.zero_point
    return np.dtype(dtype.storage, metadata={"mgb_dtype": quantization})


def to_array(data: Any, dtype: Any = None) -> tuple[Array, DType]:
    """Return a read-only copy of `data` and its dtype. Integers truncate and wrap on conversion."""
    array = np.asarray(data)
    if array.dtype.kind in "OUSMm":
        raise ArgumentTypeError(
            f"the data of a tensor must be numeric, got {type(data).__name__} with dtype "
            f"{array.dtype}"
        )
    tensor_dtype = to_dtype(array.dtype if dtype is None else dtype)
    with np.errstate(all="ignore"):
        array = array.astype(tensor_dtype.storage, order="C")
    array.flags.writeable = False
    return array, tensor_dtype


def _get_category(dtype: DType) -> int:
    """Return 0 for bool, 1 for integers and 2 for floats."""
    return 0 if dtype == BOOL else 1 if dtype.is_integer else 2


def promote_dtypes(dtypes: Iterable[DType]) -> DType:
    """Return the promoted dtype. Unlike in NumPy, a mix of categories is always float32."""
    first, *others = all_dtypes = list(dtypes)
    if all(other == first for other in others):
        return first
    if all(dtype.is_integer for dtype in all_dtypes):
        return _to_unquantized_dtype(np.result_type(*(dtype.storage for dtype in all_dtypes)))
    return FLOAT32


def infer_literal_dtype(dtypes: list[DType], numbers: list[Any]) -> DType:
    """Return the dtype of the Python `numbers` (or lists) in an operator with `dtypes` tensors."""
    literal_category = max(2 if isinstance(x, float) else int(type(x) is not bool) for x in numbers)
    tensor_category = max(map(_get_category, dtypes), default=-1)
    if literal_category > tensor_category:
        return (BOOL, INT32, FLOAT32)[literal_category]
    return promote_dtypes(dtype for dtype in dtypes if _get_category(dtype) == tensor_category)
