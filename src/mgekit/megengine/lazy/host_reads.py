"""The members of `Tensor` through which a dimension or a value reaches Python."""

import math
import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from mgekit.dtypes import Array
from mgekit.graph.nodes import Var
from mgekit.megengine.lazy.active_recordings import active_recordings, find_recording
from mgekit.megengine.lazy.dtype_rules import to_numpy_dtype
from mgekit.megengine.lazy.lazy_tensor import LazyTensor, materialize_tensors, state
from mgekit.megengine.lazy.operands import get_rank

if TYPE_CHECKING:
    from mgekit.megengine.lazy.recording import Recording


class ReadableTensor(LazyTensor):
    def _wrap_scalar(self, var: Var) -> Any:
        """Return a `Tensor` of rank 0 for `var`."""
        raise NotImplementedError

    def __getitem__(self, index: Any) -> Any:
        raise NotImplementedError

    def _get_recording(self) -> Recording | None:
        """Return the recording that observes reads of this tensor, which any thread may make."""
        return (find_recording(self._var) or state.recording) if active_recordings else None

    def _read_value(self) -> Array:
        if (recording := self._get_recording()) is None:
            return super()._read_value()
        array = recording.read_value(self._var)
        return array.reshape(()) if self._scalar else array

    def _read_numbers(self) -> Array:
        """Like `_read_value`, but while recording the elements may be symbolic numbers."""
        if (recording := self._get_recording()) is None:
            return self._read_value()
        array = recording.read_numbers(self._var)
        return array.reshape(()) if self._scalar else array

    @property
    def _tuple_shape(self) -> tuple[Any, ...]:
        if self._scalar:
            return ()
        if (recording := self._get_recording()) is not None:
            dims = recording.get_dims(self._var)
            return tuple(self._wrap_scalar(x) if isinstance(x, Var) else x for x in dims)
        if not self._var.is_static:
            materialize_tensors(self)
        return self._var.dims

    @property
    def _element_count(self) -> Any:
        return math.prod(self._tuple_shape)

    @property
    def ndim(self) -> int:
        return get_rank(self)

    def numpy(self) -> Array:
        return self._read_value().view(to_numpy_dtype(self._var.dtype)).copy()

    def item(self, *args: Any) -> Any:
        return self[args].item() if args else self._read_numbers().item()

    def tolist(self) -> Any:
        return self._read_numbers().tolist()

    def __len__(self) -> int:
        if self._scalar:
            raise TypeError("len() requires a tensor of rank 1 or more, got rank 0")
        return operator.index(self._tuple_shape[0])

    def __iter__(self) -> Iterator[Any]:
        return iter([self[i] for i in range(len(self))])

    def __bool__(self) -> bool:
        return bool(self._read_value().item())

    def __int__(self) -> int:
        return int(self._read_value().item())

    def __float__(self) -> float:
        return float(self._read_value().item())

    def __index__(self) -> int:
        return operator.index(self._read_value().item())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("copy must be True or None: an array cannot share a tensor's memory")
        return self.numpy() if dtype is None else self.numpy().astype(dtype)
