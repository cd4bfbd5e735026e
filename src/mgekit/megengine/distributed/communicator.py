"""The adapter from tensors to a process group of PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from mgekit.dtypes import DType
from mgekit.errors import UnsupportedError
from mgekit.megengine.distributed.server import TIMEOUT, Client, is_loopback
from mgekit.megengine.lazy import eager
from mgekit.megengine.lazy.lazy_tensor import materialize_tensors, state
from mgekit.megengine.tensor import Tensor, wrap_var
from mgekit.runtime.backends.torch.transfer import upload_value, view_as_array


class Communicator:
    """Connects the processes `ranks`. Unlike `torch.distributed`, it keeps no global state."""

    def __init__(self, client: Client, ranks: Sequence[int], rank: int, backend: str) -> None:
        store = dist.PrefixStore(f"group/{list(ranks)}", client.store)
        self._size = len(ranks)
        self._group: Any
        if backend == "nccl":
            self._device = torch.device(eager.get_runtime().device)
            self._group = dist.ProcessGroupNCCL(store, rank, self._size)
            return
        self._device = torch.device("cpu")
        gloo: Any = dist.ProcessGroupGloo
        if is_loopback(client.master_ip):  # Gloo would listen on the address of the host name
            options = gloo._Options()
            options._devices, options._timeout = [gloo.create_device("127.0.0.1")], TIMEOUT
            self._group = gloo(store, rank, self._size, options)
        else:
            self._group = gloo(store, rank, self._size, TIMEOUT)

    def reduce_tensors(self, tensors: Sequence[Tensor], operation: str) -> list[Tensor]:
        """All-reduce tensors of one dtype in one call. `operation` is SUM, MEAN, MIN or MAX."""
        values = self._read_values(tensors)
        packed = torch.cat([value.reshape(-1) for value in values])
        options = dist.AllreduceOptions()
        options.reduceOp = getattr(dist.ReduceOp, operation.replace("MEAN", "SUM"))
        self._group.allreduce([packed], options).wait()
        if operation == "MEAN":
            packed /= self._size
        parts = packed.split([value.numel() for value in values])
        return [
            _wrap_value(part.view(value.shape), x._var.dtype, x._scalar)
            for x, value, part in zip(tensors, values, parts)
        ]

    def broadcast_tensor(self, tensor: Tensor) -> Tensor:
        """Return the `tensor` of rank 0. On the other ranks, it provides the dtype and shape."""
        buffer = self._copy_value(tensor)
        self._group.broadcast([buffer], dist.BroadcastOptions()).wait()
        return _wrap_value(buffer, tensor._var.dtype, tensor._scalar)

    def gather_tensor(self, tensor: Tensor) -> Tensor:
        """Return the `tensor` of every rank, concatenated along axis 0."""
        value = self._copy_value(tensor)
        parts = [torch.empty_like(value) for _ in range(self._size)]
        self._group.allgather([parts], [value]).wait()
        return _wrap_value(torch.cat(parts), tensor._var.dtype, is_scalar=False)

    def send_tensor(self, tensor: Tensor, rank: int) -> None:
        self._group.send([self._copy_value(tensor)], rank, 0).wait()

    def receive_tensor(self, like: Tensor, rank: int) -> Tensor:
        buffer = self._copy_value(like)
        self._group.recv([buffer], rank, 0).wait()
        return _wrap_value(buffer, like._var.dtype, like._scalar)

    def _read_values(self, tensors: Sequence[Tensor]) -> list[torch.Tensor]:
        if state.recording is not None:
            raise UnsupportedError("a traced model cannot contain a collective operation")
        materialize_tensors(*tensors)
        values = [eager.get_device_value(tensor._var) for tensor in tensors]
        return [upload_value(value, self._device).to(self._device) for value in values]

    def _copy_value(self, tensor: Tensor) -> torch.Tensor:
        return self._read_values([tensor])[0].clone(memory_format=torch.contiguous_format)


def _wrap_value(value: torch.Tensor, dtype: DType, is_scalar: bool) -> Tensor:
    runtime = eager.get_runtime()
    result = value.to(runtime.device) if runtime.backend == "torch" else view_as_array(value.cpu())
    return wrap_var(eager.create_leaf(result, dtype, is_hidden=dtype.is_float), is_scalar)
