"""Helpers that implement functions: raw operators, dynamic dimensions and legacy keywords."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from mgekit import ops
from mgekit.graph.nodes import apply
from mgekit.megengine.lazy.dtype_rules import to_dtype
from mgekit.megengine.lazy.operands import to_var
from mgekit.megengine.tensor import Tensor, wrap_var


def apply_raw_operator(
    op_type: str, inputs: Sequence[Any], *params: Any, dtype: Any = None
) -> Tensor:
    """Apply `op_type` to `inputs`, and return its first output. `dtype` is a quantized output's."""
    output_dtype = None if dtype is None else to_dtype(dtype)
    return wrap_var(apply(op_type, [to_var(x) for x in inputs], *params, dtype=output_dtype))


def get_dim_tensor(x: Tensor, axis: int) -> Tensor:
    """Return a dimension of `x` as a scalar tensor. Unlike `x.shape`, it is never hard-coded."""
    return wrap_var(ops.shape_of(to_var(x), axis), scalar=True)


def accept_legacy_keywords[Function: Callable[..., Any]](
    **names: str | None,
) -> Callable[[Function], Function]:
    """Accept the keywords of older releases. `names` maps each to its new name, or to None."""

    def decorate_function(function: Any) -> Any:
        @functools.wraps(function)
        def rename_keywords(*args: Any, **kwargs: Any) -> Any:
            return function(
                *args, **{new: x for k, x in kwargs.items() if (new := names.get(k, k))}
            )

        return rename_keywords

    return decorate_function
