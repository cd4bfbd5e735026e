"""Gradient clipping."""

from collections.abc import Iterable

from mgekit.megengine import functional as F
from mgekit.megengine.autodiff import to_tensor_list
from mgekit.megengine.lazy.replay import cache_subgraph
from mgekit.megengine.tensor import Tensor


def get_gradients(tensors: Tensor | Iterable[Tensor]) -> list[Tensor]:
    """Return the gradients of those of `tensors` that have one."""
    return [x.grad for x in to_tensor_list(tensors) if x is not None and x.grad is not None]


@cache_subgraph
def _compute_norm(x: Tensor, order: float) -> Tensor:
    return F.norm(x.flatten(), ord=order)


def clip_grad_norm(tensors: Tensor | Iterable[Tensor], max_norm: float, ord: float = 2.0) -> Tensor:
    """Scale the gradients so that their joint norm is at most `max_norm`. Return the old norm."""
    gradients = get_gradients(tensors)
    if not gradients:
        return Tensor(0.0)
    norms = [_compute_norm(gradient, ord) for gradient in gradients]
    norm = norms[0] if len(norms) == 1 else _compute_norm(F.stack(norms), ord)
    scale = F.minimum(max_norm / (norm + 1e-6), 1)
    for gradient in gradients:
        gradient._reset((gradient * scale).astype(gradient.dtype))
    return norm


def clip_grad_value(tensors: Tensor | Iterable[Tensor], lower: float, upper: float) -> None:
    """Clip each element of the gradients to [`lower`, `upper`]."""
    for gradient in get_gradients(tensors):
        gradient._reset(F.clip(gradient, lower, upper))
