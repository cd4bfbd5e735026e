"""`LiteTensor`: a layout over host memory, which the caller may own."""

import builtins
import ctypes
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from mgekit.dtypes import Array
from mgekit.lite.errors import LiteError, require
from mgekit.lite.structs import LiteDeviceType, LiteLayout

_POINTERS = (
    int,
    ctypes.c_void_p,
    ctypes.c_char_p,
    ctypes._Pointer,
    type(ctypes.byref(ctypes.c_int())),
)


class LiteTensor:
    """An array that a network reads or fills.

    Args:
        layout: Its shape and dtype.
        device_type: Stored, with no effect. The memory is always on the host.
        device_id: Likewise.
        is_pinned_host: Likewise.
        shapes: Its shape, if `layout` is None.
        dtype: Its dtype, if `layout` is None.
        physic_construct: It has no effect.
    """

    def __init__(
        self,
        layout: LiteLayout | None = None,
        device_type: int = LiteDeviceType.LITE_CPU,
        device_id: int = 0,
        is_pinned_host: bool = False,
        shapes: Iterable[int] | None = None,
        dtype: Any = None,
        physic_construct: bool = True,
    ) -> None:
        self.device_type = LiteDeviceType(device_type)
        self.device_id = device_id
        self.is_pinned_host = bool(is_pinned_host)
        self._set_array(np.zeros(0, np.uint8))
        self.layout = layout or LiteLayout(shapes, dtype)

    def _set_array(self, array: Array) -> None:
        self._array = array
        self._has_shape = True
        #: The bytes that a new layout reuses if it fits, as in Lite. A strided slice has none.
        self._memory = array.reshape(-1).view(np.uint8) if array.flags.c_contiguous else None

    @property
    def layout(self) -> LiteLayout:
        """A copy: assign to this property to change it."""
        return LiteLayout(self._array.shape if self._has_shape else None, self._array.dtype)

    @layout.setter
    def layout(self, layout: LiteLayout | Sequence[int]) -> None:
        if not isinstance(layout, LiteLayout):
            layout = LiteLayout(layout, self._array.dtype)
        self._set_layout(tuple(layout.shapes) or (0,), np.dtype(layout.dtype))
        self._has_shape = layout.ndim > 0

    def _set_layout(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._has_shape = True
        if (shape, dtype) == (self._array.shape, self._array.dtype):
            return
        size = math.prod(shape) * dtype.itemsize
        try:
            if self._memory is None or size > self._memory.size:
                self._memory = np.zeros(size, np.uint8)
            self._array = self._memory[:size].view(dtype).reshape(shape)
        except MemoryError, ValueError:
            raise LiteError(f"cannot allocate {size} bytes for a tensor of shape {shape}") from None

    def _get_writable_array(self) -> Array:
        if not self._array.flags.writeable:  # it was shared with a read-only array
            self._set_array(self._array.copy())
        return self._array

    def _copy_array(self, array: Array) -> None:
        """Copy the layout and the values of `array`."""
        self._set_layout(array.shape, array.dtype)
        self._get_writable_array()[...] = array

    @property
    def nbytes(self) -> int:
        return self._array.nbytes

    @property
    def is_continue(self) -> bool:
        """Whether its memory is contiguous."""
        return self._array.flags.c_contiguous

    def update(self) -> None:
        """Has no effect, because the layout is always current."""

    def fill_zero(self) -> None:
        """Set every element to 0."""
        self._get_writable_array()[...] = 0

    def share_memory_with(self, src_tensor: LiteTensor) -> None:
        """Use the layout and the memory of `src_tensor`, without a copy."""
        self._set_array(src_tensor._array)

    def copy_from(self, src_tensor: LiteTensor) -> None:
        """Copy the values of `src_tensor`, and its layout if this tensor has none."""
        source = src_tensor._array
        require(src_tensor._has_shape, "src_tensor must have a layout, but none was set")
        if self._has_shape:
            require(
                source.dtype == self._array.dtype,
                f"src_tensor must have dtype {self._array.dtype}, got {source.dtype}",
            )
            require(
                source.size == self._array.size,
                f"src_tensor must have {self._array.size} elements, got shape {source.shape}",
            )
            source = source.reshape(self._array.shape)
        self._copy_array(source)

    def reshape(self, shape: Iterable[int]) -> None:
        """Change the shape to `shape`, keeping the elements."""
        require(self.is_continue, "reshape requires a contiguous tensor, got a strided slice")
        try:
            self._array = self._array.reshape(list(shape))
        except ValueError as error:
            raise LiteError(str(error)) from None

    def slice(
        self, start: Sequence[int], end: Sequence[int], step: Sequence[int] | None = None
    ) -> LiteTensor:
        """A tensor that shares this one's memory from `start` to `end` by `step`, for each axis."""
        step, shape = step or [1] * len(start), self._array.shape
        is_valid = len(start) == len(end) == len(step) <= len(shape) and min(step, default=1) > 0
        is_valid = is_valid and all(0 <= a <= b <= size for a, b, size in zip(start, end, shape))
        require(
            is_valid,
            f"start={start}, end={end} and step={step} are not a valid slice of shape {shape}",
        )
        view = LiteTensor(None, self.device_type, self.device_id, self.is_pinned_host)
        view._set_array(self._array[tuple(map(builtins.slice, start, end, step))])
        return view

    def set_data_by_copy(
        self, data: Any, data_length: int = 0, layout: LiteLayout | None = None
    ) -> None:
        """Copy `data` into the tensor. An array also sets the layout.

        A list, or a ctypes pointer to `data_length` bytes, uses `layout` or else the current one.
        """
        if isinstance(data, np.ndarray):
            self._copy_array(
                np.atleast_1d(data.astype(LiteLayout(data.shape, data.dtype).dtype, copy=False))
            )
            return
        if layout is not None:
            self.layout = layout
        if isinstance(data, list):
            values = np.ravel(np.asarray(data, self._array.dtype))
            require(
                values.size <= self._array.size,
                f"data must have at most {self._array.size} values, got {values.size}",
            )
            self._get_writable_array().flat[: values.size] = values
        else:
            self._copy_array(self._view_memory(data, self.nbytes if layout else data_length))

    def set_data_by_share(
        self, data: Any, length: int = 0, layout: LiteLayout | None = None
    ) -> None:
        """Use the memory of `data`, which `forward` then reads or writes.

        It is an array, or a ctypes pointer to `length` bytes in `layout` or else the present one.
        """
        if layout is not None:
            self.layout = layout
        if isinstance(data, np.ndarray):
            require(
                data.flags.c_contiguous,
                "data must be C-contiguous, got a strided array; use numpy.ascontiguousarray",
            )
            if data.nbytes != self.nbytes and layout is None:
                self._set_array(np.atleast_1d(data).view(LiteLayout(data.shape, data.dtype).dtype))
                return
            dtype = self._array.dtype
            # Lite would reinterpret the bits of any other dtype. Here only uint8 is reinterpreted.
            is_bytes = data.dtype == np.uint8 and data.nbytes == self.nbytes
            require(
                data.dtype == dtype or is_bytes,
                f"data must have the tensor's dtype {dtype}, got {data.dtype}; convert it with "
                ".astype",
            )
        self._set_array(self._view_memory(data, self.nbytes if layout or not length else length))

    def _view_memory(self, data: Any, length: int) -> Array:
        """Return a view of `data`, a buffer or a pointer, in this tensor's layout."""
        require(
            length == self.nbytes, f"the length of data must be {self.nbytes} bytes, got {length}"
        )
        if isinstance(data, _POINTERS):
            address = ctypes.cast(data, ctypes.c_void_p).value
            require(address, "data must be a non-null pointer, got a null pointer")
            pointer, data = data, (ctypes.c_char * length).from_address(address or 0)
            data.owner = pointer  # which may be all that keeps the memory alive
        try:
            return np.frombuffer(data, self._array.dtype, self._array.size).reshape(
                self._array.shape
            )
        except (TypeError, ValueError) as error:
            raise LiteError(
                f"data of type {type(data).__name__} cannot fill the layout {self.layout}: {error}"
            ) from None

    def get_ctypes_memory(self) -> ctypes.c_void_p:
        """A pointer to the first element."""
        return ctypes.c_void_p(self._array.ctypes.data)

    def get_data_by_share(self) -> Array:
        """The tensor's own memory, which the next `forward` reads or overwrites."""
        return self._array.view()

    def to_numpy(self) -> Array:
        """A copy of the values."""
        return self._array.copy()

    def __repr__(self) -> str:
        fields = ("layout", "device_type", "device_id", "is_pinned_host")
        return repr({name: getattr(self, name) for name in fields})


def LiteTensorConcat(
    tensors: Sequence[LiteTensor],
    dim: int,
    device_type: int = LiteDeviceType.LITE_DEVICE_DEFAULT,
    device_id: int = -1,
) -> LiteTensor:
    """Concatenate `tensors` along `dim`. `device_type` and `device_id` default to the first's."""
    require(tensors, "tensors must contain at least one tensor, got none")
    if device_type == LiteDeviceType.LITE_DEVICE_DEFAULT:
        device_type = tensors[0].device_type
    result = LiteTensor(None, device_type, tensors[0].device_id if device_id < 0 else device_id)
    try:
        result._set_array(np.concatenate([tensor._array for tensor in tensors], dim, casting="no"))
    except (TypeError, ValueError) as error:
        raise LiteError(f"cannot concatenate tensors along dim={dim}: {error}") from None
    return result
