"""Backward operators that are defined as the gradient of their forward computation."""

from collections.abc import Callable, Sequence

from mgekit.graph.nodes import Var
from mgekit.graph.registry import as_list
from mgekit.operators.autodiff.reverse_mode import backward
from mgekit.operators.core.shape import reshape, shape_of, zeros_like


def compute_vjp(
    forward: Callable[..., Var | list[Var]], inputs: Sequence[Var], dys: Sequence[Var]
) -> list[Var]:
    """Return the gradient of each input of `forward(*inputs)`, given those of its first outputs."""
    # Alias the inputs, so that a variable that is passed twice gets a gradient for each argument.
    aliases = [reshape(x, shape_of(x)) for x in inputs]
    seeds = dict(zip(as_list(forward(*aliases)), dys))
    gradients = backward(seeds, aliases, closed=True)
    return [zeros_like(x) if dx is None else dx for x, dx in zip(inputs, gradients)]
