"""Normalization functions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mgekit import ops, params
from mgekit.megengine.argument_errors import require
from mgekit.megengine.distributed.functional import all_gather
from mgekit.megengine.distributed.group import WORLD, get_group_size
from mgekit.megengine.functional import math
from mgekit.megengine.functional.elemwise import maximum
from mgekit.megengine.functional.operator_helpers import (
    accept_legacy_keywords,
    apply_raw_operator,
    get_dim_tensor,
)
from mgekit.megengine.lazy.lazy_tensor import state
from mgekit.megengine.lazy.operands import is_symbolic, to_dims, to_var
from mgekit.megengine.lazy.replay import cache_subgraph
from mgekit.megengine.tensor import Tensor, apply_autocast, call_builder, to_axes, wrap_var
from mgekit.operators.nn.batch_norm import apply_batch_norm

__all__ = [
    "batch_norm", "general_norm", "group_norm", "instance_norm", "layer_norm",
    "local_response_norm", "sync_batch_norm",
]  # fmt: skip


def _compute_batch_statistics(inp: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the per-channel mean and variance of `inp`, and the element count per channel."""
    axes = [0, *range(2, inp.ndim)]
    count = wrap_var(ops.prod(ops.shape_of(to_var(inp)))) / get_dim_tensor(inp, 1)
    return inp.mean(axes), math.var(inp, axes), count


def _update_statistics(
    running: Sequence[Tensor | None], mean: Tensor, variance: Tensor, count: Tensor, momentum: Any
) -> list[Any]:
    """Return the new running mean and variance. `variance` is the biased one of the batch."""
    return [
        None
        if old is None
        else old * momentum + new.reshape(wrap_var(ops.shape_of(to_var(old)))) * (1 - momentum)
        for old, new in zip(running, (mean, variance * count / (count - 1)))
    ]


def _assign_statistics(running: Sequence[Tensor | None], updated: Sequence[Any]) -> None:
    for statistic, value in zip(running, updated):
        if statistic is not None:
            statistic._reset(value.detach())


@cache_subgraph
def _normalize_and_update(
    inp: Tensor, mean: Tensor, variance: Tensor, weight: Any, bias: Any, momentum: float, eps: float
) -> tuple[Tensor, ...]:
    """Return the output of training and the new running statistics, all from one operator."""
    operands = [None if x is None else to_var(x) for x in (inp, mean, variance, weight, bias)]
    y, *statistics = apply_batch_norm(*operands, training=True, momentum=momentum, eps=eps)
    updated = [
        (new if old.ndim == 4 else ops.reshape(new, ops.shape_of(old._var))).astype(old._var.dtype)
        for old, new in zip((mean, variance), statistics)
    ]
    return tuple(map(wrap_var, (y, *updated)))


@accept_legacy_keywords(compute_mode=None, param_dim=None)
def batch_norm(
    inp: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    training: bool = False,
    momentum: float = 0.9,
    eps: float = 1e-5,
    inplace: bool = True,
) -> Any:
    """Normalize each channel, by the running statistics or, in training, by those of the batch.

    Training also updates the running statistics. Without `inplace`, their new values are returned
    after the output instead.
    """
    inp = apply_autocast(inp)
    if not training:
        # Only an export to PyTorch uses the momentum here.
        options = {"eps": float(eps)} | (
            {} if is_symbolic(momentum) else {"momentum": float(momentum)}
        )
        return call_builder(ops.batch_norm, inp, running_mean, running_var, weight, bias, **options)
    running: Any = running_mean, running_var
    has_statistics = running_mean is not None and running_var is not None
    # In a saved graph, the operator would make MegEngine overwrite the statistics at every run.
    if has_statistics and state.recording is None and not is_symbolic(momentum):
        y, *updated = _normalize_and_update(
            inp, running[0], running[1], weight, bias, float(momentum), float(eps)
        )
    else:
        y = call_builder(
            ops.batch_norm, inp, None, None, weight, bias, training=True, eps=float(eps)
        )
        if running_mean is None and running_var is None:
            return y
        updated = _update_statistics(running, *_compute_batch_statistics(inp), momentum)
    if not inplace:
        return y, *(None if x is None else x.detach() for x in updated)
    _assign_statistics(running, updated)
    return y


def sync_batch_norm(
    inp: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.9,
    eps: float = 1e-5,
    eps_mode: str = "additive",
    group: Any = WORLD,
) -> Any:
    """`batch_norm` over the batches of all processes of `group`.

    With `eps_mode="max"`, `eps` is the minimum variance.
    """
    require(
        eps_mode.lower() in ("additive", "max"),
        f"eps_mode must be 'additive' or 'max', got {eps_mode!r}",
    )
    running, is_additive = (running_mean, running_var), eps_mode.lower() == "additive"
    is_synchronized = training and get_group_size(group) > 1
    if is_additive and not is_synchronized:
        return batch_norm(
            inp, *running, weight, bias, training=training, momentum=momentum, eps=eps
        )
    mean, variance = running
    if training:
        statistics = _compute_batch_statistics(inp.astype("float32"))
        if is_synchronized:
            statistics = _merge_statistics(*statistics, group)
        _assign_statistics(running, _update_statistics(running, *statistics, momentum))
        mean, variance, _ = statistics
    variance = variance + eps if is_additive else maximum(variance, eps)
    return batch_norm(inp, mean, variance, weight, bias, eps=0)


def _merge_statistics(
    mean: Tensor, variance: Tensor, count: Tensor, group: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Combine the results of `_compute_batch_statistics` of all processes, in one collective."""
    rows = all_gather(call_builder(ops.concat, [count, mean, variance])[None], group)
    counts, means, variances = rows[:, :1], rows[:, 1 : 1 + len(mean)], rows[:, 1 + len(mean) :]
    count = counts.detach().sum()
    shares = counts.detach() / count
    mean = (means * shares).sum(0)
    return mean, ((variances + (means - mean) ** 2) * shares).sum(0), count


def instance_norm(
    inp: Tensor,
    affine: bool,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize each channel of each sample."""
    return call_builder(ops.instance_norm, inp, bool(affine), weight, bias, float(eps))


def group_norm(
    inp: Tensor,
    num_groups: int,
    affine: bool,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize each group of channels of each sample."""
    return call_builder(
        ops.group_norm, inp, int(num_groups), bool(affine), weight, bias, float(eps)
    )


def layer_norm(
    inp: Tensor,
    normalized_shape: Any,
    affine: bool,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize over the trailing axes, whose shape is `normalized_shape`."""
    inp, dims = apply_autocast(inp, is_high_precision=True), to_dims(normalized_shape)
    if is_symbolic(dims):  # this form keeps the dimensions dynamic
        return general_norm(inp, range(-len(dims), 0), affine, weight, bias, eps)
    return call_builder(ops.layer_norm, inp, dims, bool(affine), weight, bias, float(eps))


def general_norm(
    inp: Tensor,
    normalized_axis: Any,
    affine: bool = True,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize over `normalized_axis`. `weight` and `bias` have the shape of those axes."""
    axes = [axis + inp.ndim if axis < 0 else axis for axis in to_axes(normalized_axis)]
    require(
        axes and axes == sorted(set(axes)),
        f"normalized_axis must be non-empty and strictly increasing, got {axes}",
    )
    if axes[-1] - axes[0] >= len(axes):  # the operator supports only adjacent axes
        order = [axis for axis in range(inp.ndim) if axis not in axes] + axes
        y = general_norm(inp.transpose(order), range(-len(axes), 0), affine, weight, bias, eps)
        return y.transpose(np.argsort(order))
    param = params.GeneralNorm(affine, eps, axes[0], axes[-1] + 1)
    weights = [to_var(x, inp.dtype) for x in (weight, bias) if affine]
    return apply_raw_operator("GeneralNorm", [inp, *weights], param)


def local_response_norm(
    inp: Tensor, kernel_size: int = 5, k: float = 2.0, alpha: float = 1e-4, beta: float = 0.75
) -> Tensor:
    """`x / (k + alpha * s) ** beta`, where `s` sums the squares over neighbouring channels."""
    return call_builder(
        ops.local_response_norm, inp, int(kernel_size), float(k), float(alpha), float(beta)
    )
