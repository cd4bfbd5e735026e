"""ONNX tensors, which unlike a `Var` may be 64-bit, have rank 0, or have a rank above 7."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from mgekit.dtypes import BOOL, Array, DType, as_dtype
from mgekit.errors import FormatError, UnsupportedError
from mgekit.frontends.onnx.dim_arithmetic import DimValue, get_shape, get_symbolic_dim
from mgekit.frontends.onnx.int8_tensors import Int8Tensor
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.shapes import MAX_RANK, Shape
from mgekit.graph.tensor import Tensor
from mgekit.operators.core.arithmetic import widen

INT32_MAX = 2**31 - 1
NARROWED_DTYPES = {"float64": "float32", "int64": "int32", "uint64": "int32", "uint32": "int32"}
#: The bounds of the sub-byte integer dtypes, which are stored in one byte per element.
SUB_BYTE_BOUNDS = {"int4": (-8, 7), "uint4": (0, 15), "int2": (-2, 1), "uint2": (0, 3)}
_NATIVE_DTYPES = (
    "float32",
    "float16",
    "bfloat16",
    "int32",
    "int16",
    "uint16",
    "int8",
    "uint8",
    "bool",
)


def get_dtype_name(elem_type: int) -> str:
    """Return NumPy's name for an ONNX element type."""
    try:
        return onnx.helper.tensor_dtype_to_np_dtype(elem_type).name
    except KeyError:
        raise FormatError(f"elem_type must be an ONNX data type, got {elem_type}") from None


def get_storage_dtype(name: str) -> DType:
    """Return the MegEngine dtype that represents the ONNX dtype `name`."""
    if name in SUB_BYTE_BOUNDS:
        return as_dtype("uint8" if name.startswith("u") else "int8")
    if name not in _NATIVE_DTYPES and name not in NARROWED_DTYPES:
        raise UnsupportedError(f"MegEngine has no dtype {'string' if name == 'object' else name}")
    return as_dtype(NARROWED_DTYPES.get(name, name))


def require_supported_rank(rank: int) -> None:
    if rank > MAX_RANK:
        raise UnsupportedError(f"MegEngine supports ranks up to {MAX_RANK}, got rank {rank}")


def _get_compute_dtype(name: str) -> DType:
    """As in ONNX Runtime, float16 is rounded only by a Cast and at the outputs."""
    return get_storage_dtype("float32" if name == "float16" else name)


@dataclass(frozen=True, eq=False)
class OnnxValue:
    """One tensor of the ONNX graph. A constant stays an exact array until a `Var` is needed."""

    data: Var | Array
    dtype: str  # NumPy's name for the dtype that it has in ONNX
    rank: int
    name: str | None = None
    #: The shape, if the rank is above 7. `data` then has the elements in row-major order.
    shape: Sequence[DimValue] | None = None
    #: Whether its integers were saturated to int32, so that it is only valid as a slice bound.
    clamped: bool = False
    #: The qint8 form of an 8-bit tensor, or of its dequantized values.
    int8_form: Int8Tensor | None = None
    #: For shape arithmetic with an overflow check, the same value without that check.
    unchecked: OnnxValue | None = None

    @property
    def array(self) -> Array | None:
        """The value, if it is a constant."""
        return None if isinstance(self.data, Var) else self.data

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def dims(self) -> Shape:
        if not isinstance(self.data, Var):
            return self.data.shape
        if self.shape is not None:
            return tuple(map(get_symbolic_dim, self.shape))
        return self.data.dims if self.rank else ()

    @property
    def dim_values(self) -> list[DimValue]:
        if not isinstance(self.data, Var):
            return list(self.data.shape)
        return list(self.shape or get_shape(self.data)[: self.rank])

    @cached_property
    def elements(self) -> Var:
        """The elements in their storage dtype and in row-major order, for any rank."""
        if self.clamped:
            raise UnsupportedError("an operand contains a constant that does not fit int32")
        if isinstance(self.data, Var):
            return self.data
        if self.int8_form:  # a weight keeps its 8 bits in the file
            return self.int8_form.dequantize()
        dtype = _get_compute_dtype(self.dtype)
        array = _narrow_array(self.data if 0 < self.rank <= MAX_RANK else self.data.ravel(), dtype)
        tensor = Tensor(dtype, array.shape, array)
        return Operator("ImmutableTensor", data=(tensor,), names=[self.name]).output

    @property
    def stored(self) -> Var:
        """The tensor in its storage dtype, for data-movement operators."""
        require_supported_rank(self.rank)
        return self.elements

    @cached_property
    def var(self) -> Var:
        """The tensor as float32, int32 or bool, for arithmetic.

        MegEngine lacks many kernels for the narrower dtypes, and some that it has are incorrect.
        """
        return self.stored if self.stored.dtype == BOOL else widen(self.stored)

    @property
    def numeric_var(self) -> Var:
        """`var`, with bool as int32."""
        return widen(self.var)

    def wrap_result(self, var: Var, rank: int | None = None) -> OnnxValue:
        """Wrap `var` as a value with the ONNX dtype of this one."""
        return wrap_var(var, self.dtype, rank)

    def require_constant(self, input_name: str) -> Array:
        """Return the value of an input that MegEngine stores as a param, or that sets a rank."""
        if isinstance(self.data, Var):
            raise UnsupportedError(f"input {input_name!r} must be constant, got a run-time value")
        return self.data

    def require_ints(self, input_name: str) -> list[int]:
        return [int(x) for x in self.require_constant(input_name).ravel().tolist()]

    def get_entries(self) -> list[DimValue]:
        """Return the elements of a short integer vector, as Python ints where they are static."""
        if not isinstance(self.data, Var):
            return self.require_ints("value")
        var = self.var
        if not isinstance(var.dims[0], int):
            raise UnsupportedError(
                f"a shape or axes input must have a static length, got {var.dims[0]}"
            )
        if var.dims == (1,):
            return [var]
        return [
            x if isinstance(x, int) else var[i : i + 1] for i, x in enumerate(var.get_elements())
        ]

    def saturate_to_int32(self) -> OnnxValue:
        """Clamp the integers to int32, for uses in which all larger values are equivalent."""
        if not self.exceeds_int32:
            return self
        if isinstance(self.data, Var):
            return replace(self, clamped=False)
        low = 0 if self.dtype.startswith("u") else -INT32_MAX
        return replace(self, data=np.asarray(np.clip(self.data, low, INT32_MAX)))

    @property
    def exceeds_int32(self) -> bool:
        """Whether it contains an integer outside the range of int32."""
        if isinstance(self.data, Var) or self.is_float or self.dtype not in NARROWED_DTYPES:
            return self.clamped
        return not _is_in_int32_range(self.data)


class OnnxSequence(tuple[OnnxValue, ...]):
    """An ONNX sequence. Its length is static, so it exists only during the import."""


def wrap_constant(array: Any, dtype: str | None = None, name: str | None = None) -> OnnxValue:
    """Wrap `array` as a constant value."""
    array = np.asarray(array, dtype)
    return OnnxValue(array, array.dtype.name, array.ndim, name)


def wrap_var(var: Var, dtype: str, rank: int | None = None) -> OnnxValue:
    """Wrap `var` as a value of the ONNX dtype `dtype`, to which it is cast."""
    return OnnxValue(
        var.astype(_get_compute_dtype(dtype)), dtype, var.ndim if rank is None else rank
    )


def _is_in_int32_range(array: Array) -> bool:
    return not array.size or (int(array.min()) >= -INT32_MAX - 1 and int(array.max()) <= INT32_MAX)


def _narrow_array(array: Array, dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        narrow = np.ascontiguousarray(array, dtype.storage).view()
    if array.dtype.name in NARROWED_DTYPES and array.size:
        if dtype.is_float:
            largest = np.abs(array[np.isfinite(array)]).max(initial=0)
            with np.errstate(all="ignore"):
                is_representable = largest == 0 or 0 < np.float32(largest) < np.inf
        else:
            largest, is_representable = (
                max(int(array.min()), int(array.max()), key=abs),
                _is_in_int32_range(array),
            )
        if not is_representable:
            raise UnsupportedError(f"the constant {largest} does not fit {dtype}")
    narrow.flags.writeable = False
    return narrow
