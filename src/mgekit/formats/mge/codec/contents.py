"""The tensor value hooks, and the handling of custom tensors and params that contexts share."""

import ctypes
import math
import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from mgekit.dtypes import Array, DType, as_dtype
from mgekit.errors import FormatError, InputError, MgekitError, UnsupportedError
from mgekit.formats.mge.codec.context import TensorModifier, ValueLoader
from mgekit.formats.mge.wire import values
from mgekit.graph.nodes import Operator
from mgekit.graph.shapes import to_static_shape
from mgekit.graph.tensor import Tensor
from mgekit.operators.core.tensors import constant

TENSOR_WRITE_METHODS = ("META_INPUT", "VALUE_INPUT", "VALUE_SHARED", "VALUE_ANONYMOUS")


def default_tensor_value_dumper(array: Array, operator: Operator | None = None) -> bytes:
    """The bytes that `save` stores for a value when it has no `tensor_value_dumper`.

    Args:
        array: The array that was passed to the hook.
        operator: The operator that contains it.
    """
    array = np.atleast_1d(array)
    tensor = Tensor(_from_hook_dtype(array.dtype), array.shape, array)
    return b"".join(values.concatenate_pieces([values.encode_tensor(tensor)]).chunks())


def default_tensor_value_loader(data: bytes, dtype: Any, shape: tuple[int, ...]) -> Array:
    """The array that `load` decodes from stored bytes when it has no `tensor_value_loader`.

    Args:
        data: The result of `default_tensor_value_dumper`.
        dtype: The dtype that was passed to the hook.
        shape: The shape that was passed to the hook.
    """
    view, element_type = values.as_bytes(data, "a value"), _from_hook_dtype(np.dtype(dtype))
    check_stored_size(view, element_type, tuple(shape))
    return values.StoredValue(view, element_type, tuple(shape))()


def get_hook_dtype(dtype: DType) -> np.dtype[Any]:
    """The NumPy dtype for a hook. Its metadata records a sub-byte type, for the default hooks."""
    return dtype.storage if dtype.bits >= 8 else np.dtype(dtype.storage, metadata={"of": dtype})


def _from_hook_dtype(dtype: np.dtype[Any]) -> DType:
    return dtype.metadata["of"] if dtype.metadata and "of" in dtype.metadata else as_dtype(dtype)


def check_stored_size(data: memoryview, dtype: DType, shape: tuple[int, ...]) -> None:
    if len(data) != (size := values.get_stored_size(dtype, shape)):
        raise FormatError(
            f"a {dtype}{list(shape)} tensor requires {size:,} bytes, but the file has "
            f"{len(data):,}: the file is damaged, or requires a tensor_value_loader"
        )


def call_user_hook(description: str, function: Any, *arguments: Any) -> Any:
    """Call user code. Its exception becomes a `FormatError`, to which callers add a location."""
    try:
        return function(*arguments)
    except MgekitError:
        raise
    except Exception as error:
        raise FormatError(f"{description} raised {error!r}") from error


def load_value_with_hook(
    hook: ValueLoader, data: memoryview, dtype: DType, shape: tuple[int, ...]
) -> Any:
    """Decode `data` with `hook`, and return a `Tensor.source`."""
    array = call_user_hook("tensor_value_loader", hook, bytes(data), get_hook_dtype(dtype), shape)
    if array is None:
        return _raise_skipped_value
    is_array = isinstance(array, np.ndarray)
    has_expected_shape = is_array and array.shape in (shape, (math.prod(shape),))
    if not has_expected_shape or array.dtype != dtype.storage:
        actual = f"{array.dtype}{list(array.shape)}" if is_array else type(array).__name__
        raise FormatError(
            f"tensor_value_loader returned {actual}, expected {dtype.storage}{list(shape)}"
        )
    if array.flags.writeable:  # the hook may reuse its buffer
        array = array.copy()
        array.flags.writeable = False
    return array.view(dtype.storage).reshape(shape)


def _raise_skipped_value() -> Array:
    raise UnsupportedError(
        "a value is required that tensor_value_loader skipped; load that value, or substitute "
        "one with mgekit.replace"
    )


def apply_tensor_modifier(hook: TensorModifier, tensor: Tensor, name: str) -> Tensor:
    has_value = tensor.source is not None and tensor.source is not _raise_skipped_value
    zero = np.zeros((), tensor.dtype.storage)
    old = tensor.array if has_value else np.broadcast_to(zero, to_static_shape(tensor.shape or ()))
    new = call_user_hook("tensor_modifier", hook, name, has_value, old)
    if new is None or new is old:
        return tensor
    is_same = np.asarray(new).dtype in (tensor.dtype.storage, np.float64, np.int64)
    (converted,) = constant(new, tensor.dtype if is_same else None).owner.tensors
    source = None if tensor.source is None else converted.source
    return replace(tensor, dtype=converted.dtype, shape=converted.shape, source=source)


class TensorFactory:
    """Creates tensors from the arguments of `write_tensor`, deduplicating shared values."""

    def __init__(self) -> None:
        self._shared: dict[Any, Array] = {}

    def create_tensor(self, array: Any, dtype: Any, name: Any, method: Any) -> tuple[Tensor, str]:
        method = str(method or ("VALUE_SHARED" if name else "VALUE_ANONYMOUS")).upper()
        if method not in TENSOR_WRITE_METHODS:
            raise InputError(
                f"the method must be one of {', '.join(TENSOR_WRITE_METHODS)}, not {method!r}"
            )
        if (method == "VALUE_ANONYMOUS") == bool(name) or not isinstance(name, str | None):
            raise InputError(f"a tensor written as {method} cannot have the name {name!r}")
        (tensor,) = constant(array, dtype).owner.tensors
        value: Any = tensor.source
        original = np.asarray(array)
        if dtype is None and original.dtype.name != value.dtype.name:
            message = f"write_tensor narrows {original.dtype} to {value.dtype}"
            remedy = "pass dtype=, or use write_buffer"
            pair = value.ravel(), original.ravel()
            rounding = np.finfo(value.dtype).eps if original.dtype.kind in "fc" else 0
            if not np.allclose(*pair, rtol=rounding, atol=0, equal_nan=True):
                raise InputError(f"{message}, which cannot represent its values; {remedy}")
            # A Python scalar has no dtype, so only a change of its value is a narrowing.
            is_exact = np.array_equal(*pair, equal_nan=True)
            if isinstance(array, np.ndarray | np.generic) or not is_exact:
                warnings.warn(f"{message}; {remedy}", stacklevel=3)
        if method == "VALUE_SHARED":
            import xxhash

            key = tensor.dtype, tensor.shape, xxhash.xxh3_128_digest(value.ravel().view(np.uint8))
            value = self._shared.setdefault(key, value)
        source = None if method == "META_INPUT" else value
        return replace(tensor, name=name or None, source=source), method


def get_tensor_value(tensor: Tensor) -> Array:
    array = tensor.array
    if array is not None:
        return array
    if tensor.shape is None or 0 not in tensor.shape:
        raise FormatError("the tensor has no value; use read_stored_tensor for its dtype and shape")
    return values.create_empty_array(tensor.dtype, to_static_shape(tensor.shape))


def get_custom_param_tag(cls: Any) -> bytes | None:
    """The stored tag of a custom param class, or None for any other class."""
    if not (isinstance(cls, type) and issubclass(cls, ctypes.Structure)):
        return None
    tag = getattr(cls, "TAG", None)
    if not isinstance(tag, int) or not 0 <= tag < 2**32:
        raise InputError(f"the param class {cls.__name__} requires a 32-bit TAG, got {tag!r}")
    if not _is_pointer_free(cls):
        raise InputError(f"the param class {cls.__name__} must have numeric fields and no pointer")
    return tag.to_bytes(4, "little")


def _is_pointer_free(cls: Any) -> bool:
    """Bytes from a file must never be interpreted as an address."""
    if issubclass(cls, ctypes.Structure | ctypes.Union):
        fields = (field for base in cls.__mro__ for field in vars(base).get("_fields_", ()))
        return all(_is_pointer_free(field[1]) for field in fields)
    if issubclass(cls, ctypes.Array):
        return _is_pointer_free(cls._type_)
    return getattr(cls, "_type_", None) in tuple("?bBcdfhHiIlLqQ")
