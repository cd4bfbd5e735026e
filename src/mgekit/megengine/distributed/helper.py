"""Data parallelism: the broadcast of initial weights, and the reduction of gradients."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from mgekit.dtypes import DType
from mgekit.megengine.autodiff import get_backwarding_grad_manager
from mgekit.megengine.distributed.group import WORLD, Group, count_gpus, get_backend, group_barrier
from mgekit.megengine.tensor import Tensor


def get_device_count_by_fork(device_type: str) -> int:
    """Count the devices of `device_type`. "xpu" is the type that `install` selected."""
    gpu_count = count_gpus()
    return {"cpu": 1, "gpu": gpu_count, "xpu": gpu_count or 1}.get(device_type, 0)


def synchronized(func: Callable[..., Any]) -> Callable[..., Any]:
    """Decorator: wait for all processes after each call."""

    @functools.wraps(func)
    def call_and_wait(*args: Any, **kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        group_barrier()
        return result

    return call_and_wait


def bcast_list_(inps: Iterable[Tensor], group: Group = WORLD) -> None:
    """Overwrite each of `inps` with its value in the first process."""
    if group.size > 1:
        for tensor in inps:
            tensor._reset(group.get_communicator().broadcast_tensor(tensor))


class AllreduceCallback:
    """A callback for `GradManager.attach`: the "sum" or the "mean" of a gradient over `group`."""

    def __init__(self, reduce_method: str, group: Group = WORLD, backend: str | None = None):
        if reduce_method.lower() not in ("sum", "mean"):
            raise ValueError(f"reduce_method must be 'sum' or 'mean', got {reduce_method!r}")
        if group.size > 1 and backend not in (None, "auto", "nccl", get_backend()):
            raise ValueError(f"backend must be the process's, {get_backend()!r}, got {backend!r}")
        self._operation, self._group = reduce_method.upper(), group
        self._gradients: dict[DType, list[Tensor]] = {}

    def __call__(self, param: Tensor, grad: Tensor) -> Tensor:
        if self._group.size == 1:
            return grad
        manager = get_backwarding_grad_manager()
        if manager is None:
            raise RuntimeError("an all-reduce callback must be called by GradManager.backward")
        if not self._gradients:
            manager._defer_call(self._reduce_gradients)
        result = Tensor(grad)
        self._gradients.setdefault(result._var.dtype, []).append(result)
        return result

    def _reduce_gradients(self) -> None:
        """Evaluate all gradients in one graph, and reduce those of each dtype in one call."""
        gradients_by_dtype, self._gradients = self._gradients, {}
        for gradients in gradients_by_dtype.values():
            results = self._group.get_communicator().reduce_tensors(gradients, self._operation)
            for gradient, result in zip(gradients, results):
                gradient._reset(result)


make_allreduce_cb = AllreduceCallback
