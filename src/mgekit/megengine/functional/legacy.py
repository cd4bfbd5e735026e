"""The functions of MegEngine 0.x that 1.0 renamed or removed. Published models still call them."""

from typing import Any

from mgekit import ops
from mgekit.megengine.functional import activation, elemwise, loss, math, metric, normalization
from mgekit.megengine.functional.basic_layers import indexing_one_hot
from mgekit.megengine.functional.tensor import expand_dims, squeeze, transpose, where
from mgekit.megengine.tensor import Tensor, call_builder

__all__ = [
    "accuracy", "add_axis", "add_update", "arccos", "arcsin", "assert_equal", "batch_norm2d",
    "batched_matrix_mul", "clamp", "cross_entropy_with_softmax", "dimshuffle", "divide",
    "identity", "matrix_mul", "multiply", "nll_loss", "power", "remove_axis", "shapeof",
    "smooth_l1_loss", "subtract", "top_k", "triplet_margin_loss", "zero_grad",
]  # fmt: skip

accuracy = metric.topk_accuracy
add_axis, remove_axis, dimshuffle = expand_dims, squeeze, transpose
arccos, arcsin, clamp = elemwise.acos, elemwise.asin, elemwise.clip
subtract, multiply, divide, power = elemwise.sub, elemwise.mul, elemwise.div, elemwise.pow
matrix_mul = batched_matrix_mul = math.matmul


def top_k(
    inp: Tensor, k: Any, descending: bool = False, kth_only: bool = False, no_sort: bool = False
) -> Any:
    """`topk`, which by default selects the smallest values."""
    return math.topk(inp, k, descending, kth_only, no_sort)


def identity(inp: Tensor) -> Tensor:
    return Tensor(inp)


def zero_grad(inp: Tensor) -> Tensor:
    return inp.detach()


def shapeof(x: Tensor, axis: int | None = None) -> Any:
    return call_builder(ops.shape_of, x, axis)


def assert_equal(get: Tensor, expect: Tensor, max_err: float = 1e-4, verbose: bool = False) -> Any:
    return call_builder(ops.assert_equal, get, expect, max_err, verbose=verbose)


def add_update(
    dest: Tensor, delta: Any, *, alpha: Any = 1.0, beta: Any = 1.0, bias: Any = 0.0
) -> Tensor:
    dest._reset((alpha * dest + beta * delta + bias).astype(dest.dtype).detach())
    return dest


def batch_norm2d(
    inp: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.9,
    eps: float = 1e-5,
) -> Tensor:
    return normalization.batch_norm(
        inp, running_mean, running_var, weight, bias, training=training, momentum=momentum, eps=eps
    )


def cross_entropy_with_softmax(
    pred: Tensor, label: Tensor, axis: int = 1, label_smooth: float = 0
) -> Tensor:
    return loss.cross_entropy(pred, label, axis, with_logits=True, label_smooth=label_smooth)


def nll_loss(pred: Tensor, label: Tensor, axis: int = 1, ignore_index: int = -1) -> Tensor:
    is_counted = label != ignore_index
    selected = indexing_one_hot(pred, label * is_counted.astype(label.dtype), axis)
    weights = is_counted.astype("float32")
    return -(selected * weights).sum() / elemwise.maximum(weights.sum(), 1.0)


def smooth_l1_loss(pred: Tensor, label: Tensor) -> Tensor:
    distance = abs(pred - label)
    return where(distance < 1, distance * distance / 2, distance - 0.5).mean()


def triplet_margin_loss(
    anchor: Tensor, positive: Tensor, negative: Tensor, margin: float = 1.0, p: int = 2
) -> Tensor:
    near, far = (math.norm(anchor - other, p, axis=1) for other in (positive, negative))
    return activation.relu(near - far + margin).mean()
