"""`megengine.functional.loss`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from mgekit.megengine.argument_errors import ArgumentValueError, require
from mgekit.megengine.functional.activation import logsigmoid, logsumexp, relu
from mgekit.megengine.functional.basic_layers import indexing_one_hot
from mgekit.megengine.functional.elemwise import log, logaddexp, maximum, minimum
from mgekit.megengine.functional.operator_helpers import get_dim_tensor
from mgekit.megengine.functional.tensor import arange, concat, cumsum, full, gather, where
from mgekit.megengine.lazy.lazy_tensor import materialize_if_idle, state
from mgekit.megengine.tensor import Tensor

__all__ = [
    "binary_cross_entropy", "cross_entropy", "ctc_loss", "hinge_loss", "l1_loss", "square_loss",
]  # fmt: skip

_TINY = float(np.finfo(np.float32).tiny)


def _reduce_losses(losses: Tensor, reduction: str) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise ArgumentValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    return losses if reduction == "none" else losses.mean() if reduction == "mean" else losses.sum()


def _add_reduction(loss_function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """As in MegEngine, a positional `reduction` is ignored, so a TracedModule takes the mean."""

    @functools.wraps(loss_function)
    def compute_loss(*args: Any, reduction: str = "mean", **kwargs: Any) -> Tensor:
        return _reduce_losses(loss_function(*args, **kwargs), reduction)

    return compute_loss


@_add_reduction
def l1_loss(pred: Tensor, label: Tensor, reduction: str = "mean") -> Tensor:
    """The absolute difference."""
    return abs(pred - label)


@_add_reduction
def square_loss(pred: Tensor, label: Tensor, reduction: str = "mean") -> Tensor:
    """The squared difference."""
    return (pred - label) ** 2


@_add_reduction
def cross_entropy(
    pred: Tensor,
    label: Tensor,
    axis: int = 1,
    with_logits: bool = True,
    label_smooth: float = 0,
    reduction: str = "mean",
) -> Tensor:
    """The negative log-likelihood of `label` under the class scores along `axis`."""
    scores, log_normalizer = (pred, logsumexp(pred, axis)) if with_logits else (log(pred), 0)
    label_scores = indexing_one_hot(scores, label, axis)
    if isinstance(label_smooth, Tensor) or label_smooth:
        label_scores = (1 - label_smooth) * label_scores + label_smooth * scores.mean(axis)
    return log_normalizer - label_scores


@_add_reduction
def binary_cross_entropy(
    pred: Tensor, label: Tensor, with_logits: bool = True, reduction: str = "mean"
) -> Tensor:
    """The cross entropy of each element, for labels between 0 and 1."""
    log_positive, log_negative = (
        (logsigmoid(pred), logsigmoid(-pred)) if with_logits else (log(pred), log(1 - pred))
    )
    return -(label * log_positive + (1 - label) * log_negative)


@_add_reduction
def hinge_loss(pred: Tensor, label: Tensor, norm: str = "L1", reduction: str = "mean") -> Tensor:
    """The sum over axis 1 of `relu(1 - pred * label)`, or in the norm "L2" of its square."""
    require(norm.upper() in ("L1", "L2"), f"norm must be 'L1' or 'L2', got {norm!r}")
    margins = relu(1.0 - pred * label)
    return (margins if norm.upper() == "L1" else margins**2).sum(1)


def ctc_loss(
    pred: Tensor,
    pred_lengths: Tensor,
    label: Tensor,
    label_lengths: Tensor,
    blank: int = 0,
    reduction: str = "mean",
) -> Tensor:
    """The CTC loss of probabilities (time, batch, classes), for padded or concatenated labels."""
    batch_size = get_dim_tensor(pred, 1)
    if label.ndim == 1:  # the entries of a row beyond its label's length are ignored
        starts = (cumsum(label_lengths, 0) - label_lengths).reshape(-1, 1)
        label_count = get_dim_tensor(label, 0)
        # A recorded graph avoids a data-dependent shape, at the cost of much longer rows.
        width = label_count if state.recording else maximum(label_lengths.max(), 1).item()
        label = label[minimum(starts + arange(width, dtype="int32"), label_count - 1)]
    # An alignment visits these states in order. It may skip a blank between different labels.
    states = full((batch_size, 2 * get_dim_tensor(label, 1) + 1), blank, dtype="int32")
    states[:, 1::2] = label
    can_skip = states[:, 2:] != states[:, :-2]
    ends = concat([(2 * label_lengths - offset).reshape(-1, 1) for offset in (0, 1)], 1)

    initial_probabilities = gather(pred[0], 1, states)
    initial_probabilities[:, 2:] = 0
    log_alpha, losses = log(maximum(initial_probabilities, _TINY)), full((batch_size,), 0.0)
    for step in range(get_dim_tensor(pred, 0)):
        if step:
            advanced = logaddexp(log_alpha[:, 1:], log_alpha[:, :-1])
            skipped = where(
                can_skip, logaddexp(advanced[:, 1:], log_alpha[:, :-2]), advanced[:, 1:]
            )
            log_alpha = concat([log_alpha[:, :1], advanced[:, :1], skipped], 1)
            log_alpha = log_alpha + log(maximum(gather(pred[step], 1, states), _TINY))
        losses = where(pred_lengths == step + 1, -logsumexp(gather(log_alpha, 1, ends), 1), losses)
        materialize_if_idle()  # one graph of all the steps is slow to compile
    return _reduce_losses(losses / label_lengths if reduction == "mean" else losses, reduction)
