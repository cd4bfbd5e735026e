"""The operators through which values enter and leave a compiled `Graph`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from mgekit import ops
from mgekit.errors import InputError
from mgekit.megengine.core.tensor.graph_nodes import (
    Graph,
    OpNode,
    PendingValue,
    VarNode,
    get_graph,
    unwrap_vars,
)
from mgekit.megengine.device import Device, as_device
from mgekit.megengine.lazy.dtype_rules import to_dtype
from mgekit.megengine.tensor import Tensor


def _add_input_callback(
    callback: Callable[[], Any],
    after: Sequence[VarNode],
    device: Any,
    dtype: Any,
    shape: Any,
    graph: Graph | None,
    owner: OpNode | None = None,
) -> tuple[VarNode, ...]:
    as_device(device)
    if dtype is None:
        raise TypeError("an input callback requires dtype=, got None")
    value, _ = ops.input_callback(callback, to_dtype(dtype), shape or None, unwrap_vars(after))
    return get_graph(after, graph)._wrap(value, owner).owner.outputs


def input_callback(
    callback: Callable[[], Any],
    *args: VarNode,
    device: Any = None,
    dtype: Any = None,
    shape: Any = None,
    graph: Graph | None = None,
) -> tuple[VarNode, ...]:
    """Return the tensor that `callback()` returns in each run, after `args`, and a token."""
    return _add_input_callback(
        lambda: Tensor(callback()).numpy(), args, device, dtype, shape, graph
    )


class InputNode(OpNode):
    """An input whose value `set_value` supplies before each run."""

    def __init__(
        self,
        *args: VarNode,
        device: Any = None,
        dtype: Any = None,
        shape: Any = None,
        graph: Graph | None = None,
        use_static_shape: bool = False,
    ) -> None:
        self._pending_value = PendingValue()
        self._required_shape = tuple(shape) if use_static_shape and shape else None
        _add_input_callback(self._pending_value, args, device, dtype, shape, graph, self)
        self.device, self.dtype = as_device(device), self.outputs[0].dtype

    def set_value(self, value: Any) -> None:
        array = Tensor(value).numpy()
        if self._required_shape not in (None, array.shape or (1,)):
            raise InputError(f"value must have the shape {self._required_shape}, got {array.shape}")
        self._pending_value(array)
        if function := self._pending_value.function:
            function._run_if_ready()

    def reset(self) -> None:
        self._pending_value()


def _add_output_callback(
    callback: Callable[[Any], Any], inputs: Sequence[VarNode], owner: OpNode | None = None
) -> VarNode:
    var, *after = unwrap_vars(inputs)
    token = ops.output_callback(lambda array: callback(Tensor(array, var.dtype)), var, after)
    return get_graph(inputs)._wrap(token, owner)


def output_callback(callback: Callable[[Any], Any], var: VarNode, *args: VarNode) -> VarNode:
    """Return a token for calling `callback` with the value of `var`, after `args`."""
    return _add_output_callback(callback, [var, *args])


class OutputNode(OpNode):
    """Stores the value of `var` in each run. Compile its output to make it run."""

    def __init__(self, var: VarNode, *args: VarNode) -> None:
        self._pending_value = PendingValue()
        _add_output_callback(self._pending_value, [var, *args], self)

    def get_value(self) -> Any:
        if (value := self._pending_value()) is None:
            raise RuntimeError(f"{self!r} has no value: execute its graph and set every InputNode")
        return value

    def drop_value(self) -> None:
        self._pending_value()

    reset = drop_value


class ValueOutputNode(OutputNode):
    def get_value(self) -> Any:
        return super().get_value().numpy()


@dataclasses.dataclass
class TensorAttr:
    shape: tuple[int, ...]
    dtype: Any
    device: Device


class AttrOutputNode(OutputNode):
    def get_value(self) -> Any:
        value = super().get_value()
        return TensorAttr(value._tuple_shape, value.dtype, value.device)


class VirtualDepNode(OpNode):
    """The first of `vars`, once the others are computed."""

    def __init__(self, vars: Sequence[VarNode], device: str = "") -> None:
        as_device(device or None)
        first, *others = unwrap_vars(vars)
        get_graph(vars)._wrap(ops.virtual_dep(first, others), self)
