"""`TensorBatchCollector`, which fills one batch with samples from several threads."""

import threading
from collections.abc import Iterable, Sequence
from typing import Any

from mgekit.dtypes import Array
from mgekit.lite.errors import require
from mgekit.lite.structs import LiteDataType, LiteDeviceType, LiteLayout
from mgekit.lite.tensor import LiteTensor


class TensorBatchCollector:
    """A batch that is filled one sample at a time.

    Args:
        shape: The shape of the whole batch.
        dtype: Its dtype.
        device_type: As for `LiteTensor`.
        device_id: As for `LiteTensor`.
        is_pinned_host: As for `LiteTensor`.
        tensor: An existing tensor to fill, instead of a new one.
    """

    def __init__(
        self,
        shape: Sequence[int],
        dtype: Any = LiteDataType.LITE_INT8,
        device_type: int = LiteDeviceType.LITE_CUDA,
        device_id: int = 0,
        is_pinned_host: bool = False,
        tensor: LiteTensor | None = None,
    ) -> None:
        self.shape = list(shape)
        layout = LiteLayout(shape, dtype)
        self._tensor = tensor or LiteTensor(layout, device_type, device_id, is_pinned_host)
        tensor_shape = self._tensor.layout.shapes
        require(
            tensor_shape == self.shape, f"tensor must have shape {self.shape}, got {tensor_shape}"
        )
        self.dtype = self._tensor.layout.data_type
        self._free_indices = list(range(shape[0]))
        self._lock = threading.Lock()

    def _allocate_index(self) -> int:
        with self._lock:
            return self._free_indices.pop(0) if self._free_indices else -1

    def collect(self, array: Array | LiteTensor) -> int:
        """Store the sample `array`, and return its index, or -1 if the batch is full."""
        index = self._allocate_index()
        if index >= 0:
            self.collect_id(array, index)
        return index

    def collect_id(self, array: Array | LiteTensor, batch_id: int) -> None:
        """Store the sample `array` at the index `batch_id`."""
        sample = array.get_data_by_share() if isinstance(array, LiteTensor) else array
        row = self.get_tensor_at(batch_id).get_data_by_share()
        require(
            (sample.shape, sample.dtype) == (row.shape[1:], row.dtype),
            f"array must be {row.dtype} of shape {row.shape[1:]}, got {sample.dtype} of shape "
            f"{sample.shape}",
        )
        with self._lock:
            self._free_indices = [index for index in self._free_indices if index != batch_id]
        row[0] = sample

    def collect_by_ctypes(self, data: Any, length: int) -> int:
        """Like `collect`, for the `length` bytes at the pointer `data`."""
        index = self._allocate_index()
        if index >= 0:
            self.get_tensor_at(index).set_data_by_copy(data, length)
        return index

    def free(self, indexes: Iterable[int]) -> None:
        """Mark `indexes` as available for new samples."""
        freed = list(indexes)
        with self._lock:
            self._free_indices = [
                index for index in self._free_indices if index not in freed
            ] + freed

    def get_tensor_at(self, idx: int) -> LiteTensor:
        """Return sample `idx` as a batch of one that shares the batch's memory."""
        return self._tensor.slice([idx], [idx + 1])

    def get(self) -> LiteTensor:
        """The whole batch."""
        return self._tensor

    def to_numpy(self) -> Array:
        """A copy of the whole batch."""
        return self._tensor.to_numpy()
