"""Random tensors: sampled immediately in eager mode, and operators of the graph in a trace."""

from typing import Any

import numpy as np

from mgekit import ops
from mgekit.dtypes import FLOAT32
from mgekit.graph.interpreter import Context, run_operator
from mgekit.graph.nodes import Var
from mgekit.megengine.argument_errors import require
from mgekit.megengine.device import as_device
from mgekit.megengine.lazy import eager
from mgekit.megengine.lazy.lazy_tensor import state
from mgekit.megengine.lazy.operands import get_rank, to_dims, to_var
from mgekit.megengine.random.loader_seeds import reset_loader_seeds
from mgekit.megengine.tensor import Tensor, move_to_device, wrap_var


class RNG:
    """A stream of random tensors."""

    _device: Any = None

    def __init__(self, seed: int | None = None, device: Any = None) -> None:
        self._seeds = np.random.default_rng(seed)
        # As in MegEngine, a generator without a seed has the default device.
        self._device = None if device is None or seed is None else as_device(device)

    def _generate_seed(self) -> int:
        return int(self._seeds.integers(2**31))

    def _wrap_sample(self, var: Var) -> Tensor:
        if state.recording is not None:
            return wrap_var(var)
        # The seed is part of the operator, so a pending sample would recompile the whole graph.
        arrays = [wrap_var(x)._read_value() for x in var.owner.inputs]
        return Tensor(
            run_operator(var.owner, arrays, Context())[var.index], var.dtype, self._device
        )

    def _draw_samples(self, distribution: str, size: Any) -> Tensor:
        """Draw "uniform" or "normal" samples on the device, as data for the graphs that use it."""
        shape = [
            wrap_var(dim).item() if isinstance(dim, Var) else dim
            for dim in to_dims(_resolve_size(size))
        ]
        require(min(shape, default=0) >= 0, f"size must be non-negative, got {tuple(shape)}")
        values = eager.get_runtime().draw_samples(distribution, shape or [1], self._generate_seed())
        leaf = eager.create_leaf(values, FLOAT32, is_hidden=bool(state.tapes))
        return move_to_device(wrap_var(leaf), self._device)

    def uniform(self, low: float = 0, high: float = 1, size: Any = None) -> Tensor:
        if state.recording is None:
            unit = self._draw_samples("uniform", size)
        else:
            shape = to_dims(_resolve_size(size))
            unit = wrap_var(ops.random_uniform(shape, seed=self._generate_seed()))
        return unit if (low, high) == (0, 1) else low + (high - low) * unit

    def normal(self, mean: float = 0, std: float = 1, size: Any = None) -> Tensor:
        if state.recording is None:
            unit = self._draw_samples("normal", size)
            return unit if (mean, std) == (0, 1) else unit * float(std) + float(mean)
        shape = to_dims(_resolve_size(size))
        return wrap_var(ops.random_normal(shape, mean, std, seed=self._generate_seed()))

    def gamma(self, shape: Any, scale: Any = 1, size: Any = None) -> Tensor:
        return self._wrap_sample(
            ops.random_gamma(*_broadcast_parameters(size, shape, scale), seed=self._generate_seed())
        )

    def beta(self, alpha: Any, beta: Any, size: Any = None) -> Tensor:
        return self._wrap_sample(
            ops.random_beta(*_broadcast_parameters(size, alpha, beta), seed=self._generate_seed())
        )

    def poisson(self, lam: Any, size: Any = None) -> Tensor:
        return self._wrap_sample(
            ops.random_poisson(*_broadcast_parameters(size, lam), seed=self._generate_seed())
        )

    def permutation(self, n: Any, *, dtype: str = "int32") -> Tensor:
        if get_rank(n) and state.recording is None:  # indexing keeps the gradient
            return Tensor(n)[self.permutation(len(n))]
        if get_rank(n):
            return self._wrap_sample(ops.random_shuffle(to_var(n), seed=self._generate_seed()))
        order = ops.random_permutation(to_dims(n)[0], seed=self._generate_seed())
        return self._wrap_sample(order).astype(dtype)

    def shuffle(self, inp: Tensor) -> None:
        inp._reset(self.permutation(inp))


def _resolve_size(size: Any) -> Any:
    return 1 if size is None else size


def _broadcast_parameters(size: Any, *parameters: Any) -> list[Var]:
    """Broadcast a distribution's `parameters` to `size` followed by their common shape."""
    variables = [to_var(x, FLOAT32) for x in parameters]
    parameter_shape = (
        [ops.shape_of(sum(variables[1:], variables[0]))] if any(map(get_rank, parameters)) else []
    )
    shape = [*([] if size is None else to_dims(size)), *parameter_shape]
    return [ops.broadcast_to(var, shape) for var in variables]


_default = RNG()


def seed(seed: int) -> None:
    _default._seeds = np.random.default_rng(seed)
    reset_loader_seeds(seed)


def generate_seed() -> int:
    """Return a seed for one sample, from the stream that `seed` initializes."""
    return _default._generate_seed()
