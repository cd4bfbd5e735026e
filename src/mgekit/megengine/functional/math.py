"""Reductions, sorting and linear algebra."""

import math
from collections.abc import Callable
from typing import Any

from mgekit import ops
from mgekit.dtypes import BOOL, INT32
from mgekit.graph.nodes import Var
from mgekit.megengine.argument_errors import require
from mgekit.megengine.compute_mode import resolve_compute_mode
from mgekit.megengine.functional.elemwise import abs, clip
from mgekit.megengine.functional.operator_helpers import accept_legacy_keywords
from mgekit.megengine.lazy.operands import get_rank, promote_operands, to_dims, to_var
from mgekit.megengine.tensor import (
    Tensor,
    apply_elemwise,
    apply_reduction,
    call_builder,
    multiply_matrices,
    to_axes,
    wrap_var,
)

__all__ = [
    "argmax", "argmin", "argsort", "dot", "isinf", "isnan", "matinv", "matmul", "max", "mean",
    "min", "norm", "normalize", "prod", "sign", "sort", "std", "sum", "svd", "topk", "var",
]  # fmt: skip


def isnan(inp: Tensor) -> Tensor:
    return wrap_var(ops.isnan(to_var(inp)))


def isinf(inp: Tensor) -> Tensor:
    return wrap_var(ops.isinf(to_var(inp)))


def _check_non_finite(inps: Any, scale: float = 1.0) -> Tensor:
    """Multiply each of `inps` by `scale` in place. Return [1] if any was not finite, or [0]."""
    tensors = [inps] if isinstance(inps, Tensor) else list(inps)
    flags = [max(isnan(x) | isinf(x)) for x in tensors]
    for x in tensors:
        x *= scale
    return max(Tensor(flags)).reshape(1).astype("int32")


def sign(x: Tensor) -> Tensor:
    return apply_elemwise("SIGN", x)


def sum(inp: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
    return apply_reduction("SUM", inp, axis, keepdims)


def prod(inp: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
    return apply_reduction("PRODUCT", inp, axis, keepdims)


def mean(inp: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
    return apply_reduction("MEAN", inp, axis, keepdims)


def min(inp: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
    return apply_reduction("MIN", inp, axis, keepdims)


def max(inp: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
    return apply_reduction("MAX", inp, axis, keepdims)


def var(inp: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
    return mean((inp - mean(inp, axis, keepdims=axis is not None)) ** 2, axis, keepdims)


def std(inp: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
    return apply_elemwise("SQRT", var(inp, axis, keepdims))


def _apply_arg_reduction(
    builder: Callable[..., Var], inp: Tensor, axis: Any, keepdims: bool
) -> Tensor:
    x = to_var(inp)
    x = x.astype(INT32) if x.dtype == BOOL else x
    if axis is None:
        require(not keepdims, "keepdims must be False if axis is None")
        return wrap_var(builder(x), scalar=True)
    axes = sorted((i % x.ndim for i in to_axes(axis)), reverse=True)
    for i in axes:
        x = builder(x, i, keepdims)
    return wrap_var(x, not keepdims and len(axes) >= get_rank(inp))


def argmin(inp: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
    return _apply_arg_reduction(ops.argmin, inp, axis, keepdims)


def argmax(inp: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
    return _apply_arg_reduction(ops.argmax, inp, axis, keepdims)


def argsort(inp: Tensor, descending: bool = False) -> Tensor:
    return wrap_var(ops.argsort(to_var(inp), descending))


def sort(inp: Tensor, descending: bool = False) -> Any:
    return call_builder(ops.sort, inp, descending)


def topk(
    inp: Tensor, k: Any, descending: bool = True, kth_only: bool = False, no_sort: bool = False
) -> Any:
    (count,) = to_dims(k)
    if isinstance(count, int) and count < 0:  # MegEngine's operator reads the order from the sign
        count, descending = -count, not descending
    values, indices = call_builder(ops.topk, inp, count, descending)
    if not kth_only:
        return values, indices
    return values[..., -1], argmax(values[..., -1:] == inp, -1)


def matinv(inp: Tensor) -> Tensor:
    return wrap_var(ops.matinv(to_var(inp)))


@accept_legacy_keywords(format=None)
def matmul(
    inp1: Tensor,
    inp2: Tensor,
    transpose_a: bool = False,
    transpose_b: bool = False,
    compute_mode: str = "default",
) -> Tensor:
    ranks = get_rank(inp1), get_rank(inp2)
    require(all(ranks), f"inp1 and inp2 must have rank 1 or more, got the ranks {ranks}")
    return multiply_matrices(
        inp1, inp2, transpose_a, transpose_b, resolve_compute_mode(compute_mode)
    )


def dot(inp1: Tensor, inp2: Tensor) -> Tensor:
    return wrap_var(ops.dot(*promote_operands(inp1, inp2)), scalar=True)


def svd(inp: Tensor, full_matrices: bool = False, compute_uv: bool = True) -> Any:
    return call_builder(ops.svd, inp, full_matrices, compute_uv)


@accept_legacy_keywords(p="ord")
def norm(inp: Tensor, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    if axis is None and get_rank(inp) != 1:
        raise TypeError(f"axis must be specified unless inp has rank 1, got rank {get_rank(inp)}")
    ord = 2 if ord is None else ord
    if ord == 0:
        return sum(inp != 0, axis, keepdims)
    if ord in (math.inf, -math.inf):  # MegEngine ignores the axis here
        return (max if ord > 0 else min)(abs(inp))
    return sum(abs(inp) ** ord, axis, keepdims) ** (1 / ord)


@accept_legacy_keywords(p="ord")
def normalize(inp: Tensor, ord: Any = None, axis: Any = None, eps: float = 1e-12) -> Tensor:
    return inp / clip(norm(inp, ord, axis, keepdims=axis is not None), lower=eps)
