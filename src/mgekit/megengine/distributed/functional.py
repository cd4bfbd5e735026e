"""Collective operations. All are composed of a sum, a concatenation and a broadcast.

`device` names a MegEngine device for the result. A process has only one, so it is only validated.
"""

from typing import Any

import numpy as np

from mgekit import ops
from mgekit.megengine.autodiff import Function
from mgekit.megengine.distributed.group import WORLD, Group, get_client, get_group_size, get_rank
from mgekit.megengine.lazy.lazy_tensor import state
from mgekit.megengine.tensor import Tensor, call_builder, move_to_device

__all__ = [
    "all_gather", "all_reduce_max", "all_reduce_min", "all_reduce_sum", "all_to_all", "broadcast",
    "gather", "reduce_scatter_sum", "reduce_sum", "remote_recv", "remote_send", "scatter",
]  # fmt: skip


def _reduce_tensor(inp: Tensor, group: Any, operation: str) -> Tensor:
    if get_group_size(group) == 1:
        return inp
    return group.get_communicator().reduce_tensors([inp], operation)[0]


def _describe_tensor(tensor: Tensor) -> dict[str, Any]:
    return {"shape": tensor._tuple_shape, "dtype": np.dtype(tensor.dtype).name}


def _create_buffer(description: dict[str, Any]) -> Tensor:
    return Tensor(np.zeros(description["shape"], description["dtype"]))


def _select_part(inp: Tensor, group: Group, axis: int) -> Tensor:
    """Return this process's part of `inp`, which is split evenly along `axis`."""
    length, remainder = divmod(inp._tuple_shape[axis], group.size)
    if remainder:
        raise ValueError(
            f"axis {axis} of inp must be divisible by the group size {group.size}, got the shape "
            f"{inp._tuple_shape}"
        )
    part = slice(group.rank * length, (group.rank + 1) * length)
    return inp[(slice(None),) * (axis % inp.ndim) + (part,)]


class _Collective(Function):
    """Every process gets the same output, so its gradient is the sum of theirs.

    With `is_asymmetric`, some processes may not use the output, but must still join that sum.
    """

    def __init__(self, group: Group, is_asymmetric: bool = False) -> None:
        self.group, self._requires_backward = group, is_asymmetric

    def compute_output(self, inp: Tensor) -> Tensor:
        return _reduce_tensor(inp, self.group, "SUM")

    def compute_input_gradient(self, total: Tensor) -> Tensor | None:
        return total

    def forward(self, inp: Tensor) -> Tensor:
        output = self.compute_output(inp)
        self._output_description = _describe_tensor(output)
        return output

    def backward(self, grad: Tensor | None) -> Tensor | None:
        if self._requires_backward:
            if not _reduce_tensor(Tensor(int(grad is not None)), self.group, "SUM").item():
                return None
            grad = _create_buffer(self._output_description) if grad is None else grad
        assert grad is not None
        return self.compute_input_gradient(all_reduce_sum(grad, self.group))


class _Concatenation(_Collective):
    def compute_output(self, inp: Tensor) -> Tensor:
        return self.group.get_communicator().gather_tensor(inp)

    def compute_input_gradient(self, total: Tensor) -> Tensor:
        return _select_part(total, self.group, 0)


class _Broadcast(_Collective):
    def compute_output(self, inp: Tensor) -> Tensor:
        return self.group.get_communicator().broadcast_tensor(inp)

    def compute_input_gradient(self, total: Tensor) -> Tensor | None:
        return None if self.group.rank else total


def all_reduce_sum(inp: Tensor, group: Any = WORLD, device: str | None = None) -> Tensor:
    """The sum over the processes."""
    return move_to_device((inp if get_group_size(group) == 1 else _Collective(group)(inp)), device)


def all_reduce_max(inp: Tensor, group: Any = WORLD, device: str | None = None) -> Tensor:
    """The maximum over the processes. It has no gradient."""
    return move_to_device(_reduce_tensor(inp, group, "MAX").detach(), device)


def all_reduce_min(inp: Tensor, group: Any = WORLD, device: str | None = None) -> Tensor:
    """The minimum over the processes. It has no gradient."""
    return move_to_device(_reduce_tensor(inp, group, "MIN").detach(), device)


def reduce_sum(inp: Tensor, group: Any = WORLD, device: str | None = None) -> Tensor | None:
    """The sum over the processes in the first one, and None in the others."""
    if get_group_size(group) > 1:
        inp = _Collective(group, is_asymmetric=True)(inp)
    return None if group and group.rank else move_to_device(inp, device)


def _concatenate_parts(inp: Tensor, group: Any, axis: int, is_asymmetric: bool) -> Tensor:
    if get_group_size(group) == 1:
        return inp
    if not axis:
        return _Concatenation(group, is_asymmetric)(inp)
    swapped = _Concatenation(group, is_asymmetric)(call_builder(ops.swapaxes, inp, 0, axis))
    return call_builder(ops.swapaxes, swapped, 0, axis)


def all_gather(inp: Tensor, group: Any = WORLD, device: str | None = None, axis: int = 0) -> Tensor:
    """The tensors of all processes, concatenated along `axis`."""
    return move_to_device(_concatenate_parts(inp, group, axis, is_asymmetric=False), device)


def gather(
    inp: Tensor, group: Any = WORLD, device: str | None = None, axis: int = 0
) -> Tensor | None:
    """`all_gather` in the first process, and None in the others."""
    result = _concatenate_parts(inp, group, axis, is_asymmetric=True)
    return None if group and group.rank else move_to_device(result, device)


def broadcast(inp: Any, group: Any = WORLD, device: str | None = None) -> Tensor:
    """The tensor of the first process. The others may pass None."""
    if get_group_size(group) > 1:
        header = None if group.rank else _describe_tensor(inp)
        header = get_client().bcast_val(header, group.key, group.size)
        inp = _Broadcast(group, is_asymmetric=True)(_create_buffer(header) if header else inp)
    return move_to_device(inp, device)


def scatter(inp: Any, group: Any = WORLD, device: str | None = None, axis: int = 0) -> Tensor:
    """This process's part, along `axis`, of the tensor of the first process."""
    result = broadcast(inp, group, device)
    return _select_part(result, group, axis) if group else result


def reduce_scatter_sum(
    inp: Tensor, group: Any = WORLD, device: str | None = None, axis: int = 0
) -> Tensor:
    """This process's part, along `axis`, of the sum over the processes."""
    result = all_reduce_sum(inp, group, device)
    return _select_part(result, group, axis) if group else result


def all_to_all(
    inp: Tensor,
    group: Any = WORLD,
    device: str | None = None,
    split_axis: int = 0,
    concat_axis: int = 0,
) -> Tensor:
    """This process's part along `split_axis` of every tensor, concatenated on `concat_axis`."""
    stacked = all_gather(inp[None], group, device)
    parts = [_select_part(x, group, split_axis) if group else x for x in stacked]
    return call_builder(ops.concat, parts, concat_axis)


def _send_tensor(tensor: Tensor | None, rank: int, is_recorded: bool = False) -> None:
    group = Group(sorted([get_rank(), rank]))
    header = {"tensor": None if tensor is None else _describe_tensor(tensor)}
    get_client().bcast_val(header | {"is_recorded": is_recorded}, f"{get_rank()}->{rank}", 2)
    if tensor is not None:
        group.get_communicator().send_tensor(tensor, 1 - group.rank)


def _receive_tensor(rank: int) -> tuple[Tensor | None, bool]:
    group = Group(sorted([get_rank(), rank]))
    header = get_client().bcast_val(None, f"{rank}->{get_rank()}", 2)
    if header["tensor"] is None:
        return None, False
    buffer = _create_buffer(header["tensor"])
    return group.get_communicator().receive_tensor(buffer, 1 - group.rank), header["is_recorded"]


class _RemoteGradient(Function):
    """Receives the gradient of a tensor that was sent to `rank`, or sends that of one from it."""

    _requires_backward = True

    def __init__(self, rank: int, is_sender: bool) -> None:
        self.rank, self.is_sender = rank, is_sender

    def forward(self, inp: Tensor) -> Tensor:
        return inp

    def backward(self, grad: Tensor | None) -> Tensor | None:
        if self.is_sender:
            return _receive_tensor(self.rank)[0]
        _send_tensor(grad, self.rank)
        return None


def remote_send(inp: Tensor, dest_rank: int) -> None:
    """Send `inp` to the process `dest_rank`. If both record, its gradient is sent back."""
    _send_tensor(inp, dest_rank, bool(state.tapes))
    if state.tapes and get_client().bcast_val(None, f"{dest_rank} records for {get_rank()}", 2):
        _RemoteGradient(dest_rank, is_sender=True)(inp)


def remote_recv(src_rank: int, device: str | None = None, inp: Any = None) -> Tensor:
    """Return the tensor that the process `src_rank` sends. MegEngine uses `inp` only internally."""
    result, is_recorded = _receive_tensor(src_rank)
    assert result is not None
    if is_recorded:
        get_client().bcast_val(bool(state.tapes), f"{get_rank()} records for {src_rank}", 2)
        result = _RemoteGradient(src_rank, is_sender=False)(result)
    return move_to_device(result, device)
