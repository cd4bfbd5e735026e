"""Quantized dtypes. Each is a NumPy integer dtype with its scale in the metadata."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mgekit.dtypes import Array, DType
from mgekit.megengine.lazy.dtype_rules import to_dtype, to_numpy_dtype


class QuantDtypeMeta(NamedTuple):
    """A quantized type without its scale. `cname` is None if only fake quantization supports it."""

    name: str
    cname: str | None
    np_dtype_str: str
    qmin: int
    qmax: int
    is_unsigned: bool | None = None


_builtin_quant_dtypes = {
    name: QuantDtypeMeta(name, cname, storage, qmin, qmax, storage == "uint8")
    for name, cname, storage, qmin, qmax in [
        ("quint8", "Quantized8Asymm", "uint8", 0, 255),
        ("qint8", "QuantizedS8", "int8", -128, 127),
        ("qint8_narrow", "QuantizedS8", "int8", -127, 127),
        ("quint4", "Quantized4Asymm", "uint8", 0, 15),
        ("qint4", "QuantizedS4", "int8", -8, 7),
        ("quint2", None, "uint8", 0, 3),
        ("qint2", None, "int8", -2, 1),
        ("qint1", "QuantizedS1", "int8", 0, 1),
        ("qint32", "QuantizedS32", "int32", -(2**31), 2**31 - 1),
    ]
}


def get_dtype_meta(dtype: str | QuantDtypeMeta) -> QuantDtypeMeta:
    """Return the metadata for the name `dtype`. Metadata is returned unchanged."""
    if not isinstance(dtype, str):
        return dtype
    if dtype not in _builtin_quant_dtypes:
        raise ValueError(f"dtype must be one of {', '.join(_builtin_quant_dtypes)}, got {dtype!r}")
    return _builtin_quant_dtypes[dtype]


def create_quantized_dtype(dtype_meta: QuantDtypeMeta, scale: float, zp: int | None) -> Any:
    """Return the dtype `dtype_meta` with `scale` and, if it is asymmetric, the zero point `zp`."""
    if dtype_meta.cname is None:
        raise ValueError(
            f"dtype_meta {dtype_meta.name} supports only fake quantization; it has no storage dtype"
        )
    if dtype_meta.cname.endswith("Asymm") == (zp is None):
        expected = "an integer" if zp is None else "None"
        raise ValueError(f"the zero point zp must be {expected} for {dtype_meta.name}, got {zp}")
    if zp is not None and not (zp == int(zp) and dtype_meta.qmin <= zp <= dtype_meta.qmax):
        raise ValueError(
            f"zp must be an integer from {dtype_meta.qmin} to {dtype_meta.qmax}, got {zp}"
        )
    return to_numpy_dtype(DType(dtype_meta.cname, float(scale), int(zp or 0)))


def _make_symmetric_factory(name: str) -> Callable[[float], Any]:
    return lambda scale: create_quantized_dtype(get_dtype_meta(name), scale, None)


def _make_asymmetric_factory(name: str) -> Callable[[float, int], Any]:
    return lambda scale, zero_point: create_quantized_dtype(get_dtype_meta(name), scale, zero_point)


qint1, qint4, qint8, qint32 = map(_make_symmetric_factory, ["qint1", "qint4", "qint8", "qint32"])
quint4, quint8 = map(_make_asymmetric_factory, ["quint4", "quint8"])


def is_quantize(dtype: Any) -> bool:
    """Whether the dtype is a quantized one."""
    return isinstance(dtype, np.dtype) and "mgb_dtype" in (dtype.metadata or {})


def is_bfloat16(dtype: Any) -> bool:
    return to_dtype(dtype).name == "bfloat16"


def is_differentible_dtype(dtype: Any) -> bool:
    return to_dtype(dtype).is_float or is_quantize(dtype)


def get_dtype_bit(dtype_name: str) -> int:
    """The width in bits of the dtype with this name. As in MegEngine, a bool has one."""
    return 1 if dtype_name == "bool" else int(re.findall(r"\d+", dtype_name)[0])


def get_scale(dtype: Any) -> Any:
    """The scale of a quantized dtype."""
    return dtype.metadata["mgb_dtype"]["scale"]


def get_zero_point(dtype: Any) -> Any:
    """The zero point of an unsigned quantized dtype."""
    return dtype.metadata["mgb_dtype"]["zero_point"]


def _quantize_array(arr: Array, q: Any) -> Array:
    dtype = to_dtype(q)
    bounds = (0, 1) if dtype.name == "qint1" else dtype.bounds
    return (np.round(arr / get_scale(q)) + dtype.zero_point).clip(*bounds).astype(q)


def _dequantize_array(arr: Array) -> Array:
    return (arr.astype(np.float32) - to_dtype(arr.dtype).zero_point) * get_scale(arr.dtype)


convert_to_qint4 = convert_to_qint8 = convert_to_qint32 = _quantize_array
convert_to_qint1 = convert_to_quint4 = convert_to_quint8 = _quantize_array
convert_from_qint4 = convert_from_qint8 = convert_from_qint32 = _dequantize_array
convert_from_qint1 = convert_from_quint4 = convert_from_quint8 = _dequantize_array
