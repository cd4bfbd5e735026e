"""Conversion between NumPy arrays on the host and tensors on the device."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from mgekit.dtypes import Array, get_dtype_name, get_numpy_dtype

#: An upload is staged in chunks, so that the copy of one overlaps the transfer of the previous one.
_CHUNK_BYTES = 4 << 20
#: A smaller result is copied out of its pinned buffer, which takes no measurable time.
_MIN_LENT_BYTES = 1 << 20
#: The limit on the pinned memory of the results that callers hold.
_MAX_LENT_BYTES = 512 << 20

_lent_arrays: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()


def view_as_tensor(array: Array) -> torch.Tensor:
    """Return a CPU tensor, which shares the memory of `array` if PyTorch allows that."""
    array = np.require(array, None, ["C", "A", "W"])
    if 0 in array.strides or min(array.strides, default=0) < 0:  # of an axis of length 1
        array = array.copy()
    if get_dtype_name(array.dtype) == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def view_as_array(tensor: torch.Tensor) -> Array:
    """Return an array that shares the memory of a CPU tensor."""
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(get_numpy_dtype("bfloat16"))
    return tensor.numpy()


def upload_value(value: Any, device: torch.device) -> torch.Tensor:
    """Return an array or a tensor as a tensor on `device`. A CUDA upload is asynchronous."""
    if isinstance(value, torch.Tensor):
        return value
    source = view_as_tensor(value)
    if device.type != "cuda":
        return source.to(device)
    result = torch.empty_like(source, device=device)
    # PyTorch reuses a pinned buffer only after the transfers from it have finished.
    staging = torch.empty_like(source, pin_memory=True)
    if source.nbytes <= _CHUNK_BYTES:
        return result.copy_(staging.copy_(source), non_blocking=True)
    chunks = (x.view(-1).split(_CHUNK_BYTES // x.itemsize) for x in (source, staging, result))
    for source_chunk, staging_chunk, result_chunk in zip(*chunks):
        result_chunk.copy_(staging_chunk.copy_(source_chunk), non_blocking=True)
    return result


def download_tensors(tensors: Sequence[torch.Tensor], device: torch.device) -> list[Array]:
    """Return C-contiguous arrays that share no memory with `tensors`."""
    if device.type != "cuda":
        layout = torch.contiguous_format
        return [view_as_array(x.to("cpu", copy=True, memory_format=layout)) for x in tensors]
    buffers = [
        torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=True).copy_(x, True)
        for x in tensors
    ]
    torch.cuda.current_stream(device).synchronize()
    return [_lend_or_copy(buffer) for buffer in buffers]


def _lend_or_copy(buffer: torch.Tensor) -> Array:
    """Return the pinned buffer itself if it is large, since a copy would fault in new pages."""
    array = view_as_array(buffer)
    if array.nbytes < _MIN_LENT_BYTES or buffer.dtype == torch.bfloat16:
        return array.copy()
    if array.nbytes + sum(lent.nbytes for lent in _lent_arrays.values()) > _MAX_LENT_BYTES:
        return array.copy()
    _lent_arrays[id(array)] = array
    return array
