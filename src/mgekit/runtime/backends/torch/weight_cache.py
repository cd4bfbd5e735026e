"""The constants on the device, which all executables of a session share."""

import weakref
from collections.abc import Hashable

import numpy as np
import torch
import xxhash

from mgekit.dtypes import Array
from mgekit.runtime.backends.torch.transfer import view_as_tensor


class WeightCache:
    """Keyed by content, since each shape specialization folds its weights into new arrays."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._by_content = weakref.WeakValueDictionary[Hashable, torch.Tensor]()
        self._by_address = weakref.WeakValueDictionary[int, torch.Tensor]()

    def get_tensor(self, array: Array, is_channels_last: bool) -> torch.Tensor:
        """Return `array` on the device. It stays there for as long as a caller refers to it."""
        array = np.require(array, None, "C")
        digest = xxhash.xxh3_128_digest(array.reshape(-1).view(np.uint8).data)
        key = digest, array.dtype, array.shape, is_channels_last
        tensor = self._by_content.get(key)
        if tensor is None:
            layout = torch.channels_last if is_channels_last else torch.contiguous_format
            tensor = view_as_tensor(array).to(self._device, memory_format=layout)
            self._by_content[key] = self._by_address[get_address(tensor)] = tensor
        return tensor

    def contains_address(self, address: int) -> bool:
        return address in self._by_address


def get_address(tensor: torch.Tensor) -> int:
    """An address that all views of a tensor share."""
    return tensor.untyped_storage().data_ptr()
