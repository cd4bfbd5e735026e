"""The stored bytes of a tensor's value, for every dtype."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from mgekit._frozen import Frozen
from mgekit.dtypes import Array, DType
from mgekit.errors import FormatError, GraphError, InputError
from mgekit.formats.mapped import MappedFile, detach_view, is_borrowed
from mgekit.graph.shapes import to_static_shape
from mgekit.graph.tensor import Tensor

_CHUNK = 2**22  # elements encoded at a time; a multiple of 8, so that chunks end on a byte
_SMALL_PIECE, _JOINED_PIECES = 2**10, 2**10


class LazyBytes(Frozen):
    """A byte string of known size, whose chunks are produced lazily during writing."""

    size: int
    chunks: Callable[[], Iterable[Any]]

    def __len__(self) -> int:
        return self.size


type Piece = LazyBytes | bytes | bytearray | memoryview


def concatenate_pieces(pieces: Sequence[Piece]) -> LazyBytes:
    sizes = list(map(len, pieces))

    def generate_chunks() -> Iterator[Any]:
        small: list[Any] = []  # joined, to reduce the number of writes
        for piece, size in zip(pieces, sizes):
            is_small = size <= _SMALL_PIECE and type(piece) is not LazyBytes
            if small and (not is_small or len(small) == _JOINED_PIECES):
                yield b"".join(small)
                small = []
            if is_small:
                small.append(piece)
            else:
                yield from piece.chunks() if isinstance(piece, LazyBytes) else [piece]
        yield b"".join(small)

    return LazyBytes(sum(sizes), generate_chunks)


def _has_padded_rows(dtype: DType) -> bool:
    return dtype.bits == 4 and dtype.is_quantized


def get_stored_size(dtype: DType, shape: tuple[int, ...]) -> int:
    if _has_padded_rows(dtype):
        return math.prod(shape[:-1]) * ((shape[-1] + 1) // 2)
    return (math.prod(shape) * dtype.bits + 7) // 8


class StoredValue:
    """A `Tensor.source` that decodes bytes of a file on demand."""

    __slots__ = ("_cached", "data", "dtype", "shape")

    def __init__(self, data: memoryview, dtype: DType, shape: tuple[int, ...]) -> None:
        self.data, self.dtype, self.shape = data, dtype, shape
        self._cached: tuple[memoryview, Array] | None = None

    def __call__(self) -> Array:
        data, cached = self.data, self._cached
        if isinstance(data.obj, MappedFile) and not is_borrowed(data):
            data = self.data = detach_view(data)
        if cached is None or cached[0] is not data:
            if self.dtype.bits < 8:
                return self._unpack_bits()
            array = np.frombuffer(data, self.dtype.storage).reshape(self.shape)
            cached = self._cached = data, array
        return cached[1]

    def _unpack_bits(self) -> Array:
        dtype, shape, bits = self.dtype, self.shape, self.dtype.bits
        stored = np.frombuffer(self.data, np.uint8)
        codes = (stored[:, None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (2**bits - 1)
        if _has_padded_rows(dtype):
            codes = codes.reshape(*shape[:-1], shape[-1] + shape[-1] % 2)[..., : shape[-1]]
        else:
            codes = codes.ravel()[: math.prod(shape)].reshape(shape)
        array = codes.astype(dtype.storage)
        if dtype.type == "QuantizedS4":
            array = (array ^ 8) - 8
        elif dtype.type.startswith("IntB"):
            array = 2 * array - (2**bits - 1)
        array.flags.writeable = False
        return array


def create_empty_array(dtype: DType, shape: tuple[int, ...]) -> Array:
    """The value of a tensor that has a zero dimension."""
    try:
        return np.empty(shape, dtype.storage)
    except ValueError:
        raise FormatError(f"the shape {list(shape)} is too large for an array") from None


def encode_tensor(tensor: Tensor) -> Piece:
    source, dtype, shape = tensor.source, tensor.dtype, tensor.shape
    if type(source) is StoredValue and source.dtype is dtype and source.shape == shape:
        return source.data
    assert shape is not None
    size = get_stored_size(dtype, to_static_shape(shape))
    if size <= _SMALL_PIECE:
        return b"".join(_encode_chunks(tensor))
    return LazyBytes(size, lambda: _encode_chunks(tensor))


def _encode_chunks(tensor: Tensor) -> Iterator[Any]:
    dtype = tensor.dtype
    array = tensor.array
    assert array is not None
    if array.shape != tensor.shape or array.dtype != dtype.storage:
        raise GraphError(f"expected a {dtype}{tensor.shape} value, got {array.dtype}{array.shape}")
    if _has_padded_rows(dtype) and array.shape[-1] % 2:
        array = np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, 1)])
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    for start in range(0, array.size, _CHUNK):
        chunk = flat[start : start + _CHUNK]
        yield (_pack_bits(chunk, dtype) if dtype.bits < 8 else chunk.view(np.uint8)).data


def _pack_bits(values: Array, dtype: DType) -> Array:
    mask = 2**dtype.bits - 1
    low, high = dtype.bounds
    if values.min() < low or values.max() > high:
        raise GraphError(f"values from {values.min()} to {values.max()} do not fit {dtype}")
    if dtype.type.startswith("IntB"):
        if not (values & 1).all():
            raise GraphError(f"{dtype} represents only odd integers, got an even one")
        values = (values + mask) // 2
    shifts = np.arange(0, 8, dtype.bits, dtype=np.uint8)
    codes = np.pad(values.astype(np.uint8) & mask, (0, -values.size % len(shifts)))
    return np.bitwise_or.reduce(codes.reshape(-1, len(shifts)) << shifts, axis=1)


def as_bytes(data: Any, description: str) -> memoryview:
    """A flat view of any object that supports the buffer protocol."""
    try:
        view = memoryview(data)
    except TypeError, ValueError:
        raise InputError(f"{description} must be bytes, not {type(data).__name__}") from None
    return (
        view
        if view.format == "B" and view.ndim == 1 and view.contiguous
        else memoryview(view.tobytes())
    )
