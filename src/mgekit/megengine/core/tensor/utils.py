"""`subgraph`, with which a model fuses raw operators. Here its body is called without fusion."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mgekit.megengine.argument_errors import require
from mgekit.megengine.core.ops import builtin
from mgekit.megengine.functional.tensor import concat
from mgekit.megengine.lazy.operands import get_rank, to_dims, to_var
from mgekit.megengine.tensor import Tensor, move_to_device, wrap_var

_MODES = {"+": "ADD", "-": "SUB", "*": "MUL", "/": "TRUE_DIV", "//": "FLOOR_DIV", "**": "POW"}
_MODES |= {"additive": "ADD", "fma3": "FUSE_MUL_ADD3", "fma4": "FUSE_MUL_ADD4"}


def _apply_operator(op: Any, *inputs: Any, nr_out: int | None = None) -> Any:
    if op in ("[?:]", "[:?]"):  # a slice of the first axis, whose one bound is an input
        op = builtin.Subtensor([(0, op == "[?:]", op == "[:?]", False, False)])
    elif isinstance(op, str):
        op = builtin.Elemwise("NEGATE" if (op, len(inputs)) == ("-", 1) else _MODES.get(op, op))
    results = builtin.apply(op, *inputs)
    return results[0] if nr_out is None else results


def subgraph_fn(
    name: str,
    dtype: Any,
    device: Any,
    nr_inputs: int,
    gopt_level: int | None = None,
    jit_fusion: bool = False,
    custom_grad: bool = False,
    *,
    interpret: bool = False,
) -> Callable[..., Any]:
    def make_constant(value: Any, dtype: Any = dtype, device: Any = device) -> Tensor:
        return Tensor(value, dtype, device)

    def decorate_body(body: Callable[..., Any]) -> Callable[..., Any]:
        def call_body(*inputs: Tensor) -> Any:
            require(
                len(inputs) == nr_inputs, f"{name} expects {nr_inputs} inputs, got {len(inputs)}"
            )
            result = body(inputs, _apply_operator, make_constant)
            return next(result) if custom_grad else result[0]

        return call_body

    return decorate_body


def subgraph(*arguments: Any, **options: Any) -> Callable[..., Any]:
    return lambda body: lambda: subgraph_fn(*arguments, **options)(body)


def make_shape_tuple(shape: Any) -> tuple[int, ...]:
    return tuple(int(Tensor(dim)) for dim in to_dims(shape))


def astensor1d(x: Any, *reference: Any, dtype: Any = None, device: Any = None) -> Tensor:
    """Convert a vector, or a sequence of numbers, scalars and vectors, to one vector."""
    if isinstance(x, list | tuple) and x:
        return concat([astensor1d(item, *reference, dtype=dtype) for item in x], 0, device)
    if get_rank(x) > 1:
        raise ValueError(f"x must have rank 0 or 1, got rank {get_rank(x)}")
    vector = move_to_device(wrap_var(to_var(x, dtype)), device)
    node_classes = [type(tensor) for tensor in reference if hasattr(tensor, "owner")]
    return node_classes[0](vector) if node_classes else vector  # a variable of a `Network`


def isscalar(x: Any) -> bool:
    return x.ndim == 0 if isinstance(x, Tensor) else bool(np.isscalar(x))
