"""Activations, softmax and dropout."""

from typing import Any

from mgekit import ops
from mgekit.megengine import random
from mgekit.megengine.argument_errors import require
from mgekit.megengine.lazy.lazy_tensor import state
from mgekit.megengine.lazy.operands import get_rank, is_scalar, promote_operands, to_var
from mgekit.megengine.lazy.replay import cache_subgraph
from mgekit.megengine.tensor import Tensor, apply_autocast, apply_elemwise, to_axes, wrap_var
from mgekit.operators.random.inactive_dropout import mark_inactive_dropout

__all__ = [
    "dropout", "gelu", "hsigmoid", "hswish", "leaky_relu", "logsigmoid", "logsoftmax", "logsumexp",
    "prelu", "relu", "relu6", "sigmoid", "silu", "softmax", "softplus",
]  # fmt: skip


def relu(x: Tensor) -> Tensor:
    """`max(x, 0)`."""
    return apply_elemwise("RELU", x)


def relu6(x: Tensor) -> Tensor:
    """`x` clipped to [0, 6]."""
    return apply_elemwise("RELU6", x)


def sigmoid(x: Tensor) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return apply_elemwise("SIGMOID", x)


def logsigmoid(inp: Tensor) -> Tensor:
    """`log(sigmoid(x))`."""
    return apply_elemwise("LOGSIGMOID", inp)


def hsigmoid(x: Tensor) -> Tensor:
    """`relu6(x + 3) / 6`."""
    return apply_elemwise("HSIGMOID", x)


def hswish(x: Tensor) -> Tensor:
    """`x * hsigmoid(x)`."""
    return apply_elemwise("H_SWISH", x)


def silu(x: Tensor) -> Tensor:
    """`x * sigmoid(x)`."""
    return apply_elemwise("SILU", x)


def gelu(x: Tensor) -> Tensor:
    """`x` times the normal distribution's cumulative probability at `x`."""
    return apply_elemwise("GELU", x)


def softplus(inp: Tensor) -> Tensor:
    """`log(1 + exp(x))`."""
    return apply_elemwise("SOFTPLUS", inp)


def prelu(x: Tensor, y: Tensor) -> Tensor:
    """`x` where it is positive, and `x * y` elsewhere."""
    return apply_elemwise("PRELU", x, y)


def leaky_relu(inp: Tensor, negative_slope: float = 0.01) -> Tensor:
    """`prelu` with one slope."""
    return apply_elemwise("PRELU", inp, negative_slope)


@cache_subgraph
def softmax(inp: Tensor, axis: Any = None) -> Tensor:
    """`exp(x) / sum(exp(x))`. The axis defaults to 0 for the ranks 1 and 3, and otherwise to 1."""
    axes = [int(get_rank(inp) not in (0, 1, 3))] if axis is None else to_axes(axis)
    (x,) = promote_operands(inp, floating=True)
    return wrap_var(ops.softmax(x, axes[0] if len(axes) == 1 else axes), is_scalar(inp))


@cache_subgraph
def logsoftmax(inp: Tensor, axis: Any) -> Tensor:
    """`log(softmax(x))`, which stays finite where the softmax itself would be 0."""
    (x,) = promote_operands(apply_autocast(inp, is_high_precision=True), floating=True)
    return wrap_var(ops.logsoftmax(x, range(x.ndim) if axis is None else to_axes(axis)))


@cache_subgraph
def logsumexp(inp: Tensor, axis: Any, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))` without overflow."""
    (x,) = promote_operands(apply_autocast(inp, is_high_precision=True), floating=True)
    axes = range(x.ndim) if axis is None else to_axes(axis)
    return wrap_var(ops.logsumexp(x, axes, keepdims), not keepdims and len(axes) == x.ndim)


def dropout(inp: Tensor, drop_prob: float, training: bool = True) -> Tensor:
    """In training, zero each element with probability `drop_prob`, and rescale the others."""
    require(0 <= drop_prob < 1, f"drop_prob must be in [0, 1), got {drop_prob}")
    if not training and drop_prob and state.recording is not None and to_var(inp).dtype.is_float:
        return wrap_var(mark_inactive_dropout(to_var(inp), drop_prob), is_scalar(inp))
    if not training or drop_prob == 0:
        return inp
    # In a trace, the dimensions must stay dynamic.
    size = inp._tuple_shape if state.recording is None else wrap_var(ops.shape_of(to_var(inp)))
    return _apply_dropout_mask(inp, random.uniform(size=size), drop_prob)


@cache_subgraph
def _apply_dropout_mask(inp: Tensor, samples: Tensor, drop_prob: float) -> Tensor:
    factors = (samples > drop_prob).astype(inp.dtype) / (1 - drop_prob)
    return inp * wrap_var(to_var(factors, inp.dtype), is_scalar(inp))
