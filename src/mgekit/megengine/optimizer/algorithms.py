"""The optimizers.

Each update rule is a cached function of tensors. Its hyperparameters are tensors too, so a
schedule changes the inputs of the compiled step and not its graph. Step counts stay on the host.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mgekit.megengine import functional as F
from mgekit.megengine.lazy.replay import cache_subgraph
from mgekit.megengine.optimizer.optimizer import Optimizer, create_variable
from mgekit.megengine.tensor import Tensor, apply_elemwise

type Group = dict[str, Any]


def _inplace_add_(dest: Tensor, delta: Tensor, alpha: Any, beta: Any) -> Tensor:
    dest._reset(dest * alpha + delta * beta)
    return dest


def _check_options(upper_bound: float = math.inf, **options: float) -> None:
    for name, value in options.items():
        if not 0 <= value <= upper_bound:
            raise ValueError(f"{name} must be in [0, {upper_bound}], got {value}")


def _create_scalars(*values: Any) -> list[Tensor]:
    return [create_variable(value, "float32") for value in values]


def _create_decay(group: Group) -> Tensor | None:
    return create_variable(group["weight_decay"], "float32") if group["weight_decay"] else None


def _complement(value: Any) -> np.float32:
    """`1 - value` as MegEngine rounds it. For 0.999, float64 would differ by 5e-5 relative."""
    return np.float32(1) - np.float32(value)


def _add_product(x: Tensor, y: Tensor, factor: Tensor | None) -> Tensor:
    """`x + y * factor` as one operator. A `factor` of None stands for 0."""
    return x if factor is None else apply_elemwise("FUSE_MUL_ADD3", y, factor, x)


def _assign_values(targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for target, value in zip(targets, values):
        target._set_var(value._var.astype(target._var.dtype), target._scalar)


@cache_subgraph
def _update_sgd(
    param: Tensor, grad: Tensor, velocity: Tensor | None, nesterov: bool, *scalars: Any
) -> tuple[Tensor, ...]:
    negative_lr, decay, momentum = scalars
    grad = _add_product(grad, param, decay)
    if velocity is None:
        return (_add_product(param, grad, negative_lr),)
    velocity = _add_product(grad, velocity, momentum)
    direction = _add_product(grad, velocity, momentum) if nesterov else velocity
    return _add_product(param, direction, negative_lr), velocity


class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum."""

    def __init__(
        self,
        params: Any,
        lr: float,
        momentum: float = 0.0,
        nesterov: bool = False,
        weight_decay: float = 0.0,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        _check_options(**defaults)
        if nesterov and not momentum:
            raise ValueError(f"nesterov=True requires a positive momentum, got {momentum}")
        super().__init__(params, defaults)
        self.nesterov = nesterov

    def _create_state(self, param_group: Group) -> None:
        for param in param_group["params"] if param_group["momentum"] else ():
            if param not in self._state:
                self._add_state(param, "momentum_buffer")

    def _updates(self, param_group: Group) -> None:
        SGD._create_state(self, param_group)  # a schedule may have raised the momentum from 0
        negative_lr, momentum = _create_scalars(-param_group["lr"], param_group["momentum"])
        scalars = negative_lr, _create_decay(param_group), momentum
        for param in param_group["params"]:
            if param.grad is not None:
                has_momentum = param_group["momentum"] != 0
                velocity: Any = self._state[param]["momentum_buffer"] if has_momentum else None
                values = _update_sgd(param, param.grad, velocity, bool(self.nesterov), *scalars)
                _assign_values([param, velocity], values)


class _CountingOptimizer(Optimizer):
    """Its state for each parameter is the tensors `_state_names`, and a step count."""

    _state_names: tuple[str, ...]

    def _create_state(self, param_group: Group) -> None:
        for param in param_group["params"]:
            for name in self._state_names:
                self._add_state(param, name)
            self._add_state(param, "step", 0.0)

    def _count_steps(self, group: Group) -> Iterator[tuple[Tensor, list[Tensor], float]]:
        """Yield each parameter that has a gradient, with its state and its incremented count."""
        create_count = functools.cache(create_variable)
        for param in group["params"]:
            if param.grad is not None:
                state = self._state[param]
                step = float(state["step"].item()) + 1
                state["step"]._reset(create_count(step))
                yield param, [state[name] for name in self._state_names], step


@cache_subgraph
def _update_adagrad(
    param: Tensor, grad: Tensor, squares: Tensor, negative_lr: Tensor, decay: Any, eps: Tensor
) -> tuple[Tensor, ...]:
    grad = _add_product(grad, param, decay)
    squares = _add_product(squares, grad, grad)
    return _add_product(param, grad / F.sqrt(squares + eps), negative_lr), squares


class Adagrad(_CountingOptimizer):
    """Divides by the root of the sum of all squared gradients."""

    _state_names = ("square_avg",)

    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        lr_decay: float = 0.0,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
    ) -> None:
        defaults = {"lr": lr, "lr_decay": lr_decay, "eps": eps, "weight_decay": weight_decay}
        _check_options(**defaults)
        super().__init__(params, defaults)

    def _updates(self, param_group: Group) -> None:
        scalars = _create_decay(param_group), *_create_scalars(param_group["eps"])

        @functools.cache
        def create_rate(step: float) -> list[Tensor]:
            return _create_scalars(-param_group["lr"] / (1 + (step - 1) * param_group["lr_decay"]))

        for param, state, step in self._count_steps(param_group):
            values = _update_adagrad(param, param.grad, *state, *create_rate(step), *scalars)
            _assign_values([param, *state], values)


@cache_subgraph
def _update_adadelta(
    param: Tensor, grad: Tensor, squares: Tensor, deltas: Tensor, *scalars: Any
) -> tuple[Tensor, ...]:
    decay, negative_lr, rho, rho_complement, eps = scalars
    grad = _add_product(grad, param, decay)
    squares = _add_product(squares * rho, grad * grad, rho_complement)
    delta = F.sqrt(deltas + eps) / F.sqrt(squares + eps) * grad
    deltas = _add_product(deltas * rho, delta * delta, rho_complement)
    return _add_product(param, delta, negative_lr), squares, deltas


class Adadelta(_CountingOptimizer):
    """Scales the gradient by the ratio of the running magnitudes of updates and gradients."""

    _state_names = ("square_avg", "acc_delta")

    def __init__(
        self,
        params: Any,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
    ) -> None:
        defaults = {"lr": lr, "rho": rho, "eps": eps, "weight_decay": weight_decay}
        _check_options(**defaults)
        _check_options(1, rho=rho)
        super().__init__(params, defaults)

    def _updates(self, param_group: Group) -> None:
        lr, rho, eps = (param_group[key] for key in ("lr", "rho", "eps"))
        scalars = _create_decay(param_group), *_create_scalars(-lr, rho, _complement(rho), eps)
        for param, state, _ in self._count_steps(param_group):
            _assign_values([param, *state], _update_adadelta(param, param.grad, *state, *scalars))


@cache_subgraph
def _update_adam(
    variant: str, param: Tensor, grad: Tensor, mean: Tensor, squares: Tensor, *scalars: Any
) -> tuple[Tensor, ...]:
    """`variant` is "coupled" or "decoupled" for the weight decay, or "layerwise" for LAMB."""
    decay, negative_lr, eps, beta1, beta2, complement1, complement2, *corrections = scalars
    if variant == "coupled":
        grad, decay = _add_product(grad, param, decay), None
    grad = grad.astype("float32")
    mean = _add_product(mean * beta1, grad, complement1)
    squares = _add_product(squares * beta2, grad * grad, complement2)
    delta = (mean / corrections[0]) / (F.sqrt(squares / corrections[1]) + eps)
    delta = _add_product(delta, param, decay)
    if variant == "layerwise":
        param_norm, delta_norm = (F.sqrt((x.astype("float32") ** 2).sum()) for x in (param, delta))
        is_defined = (param_norm > 0) & (delta_norm > 0)
        ratio = F.where(is_defined, (param_norm / delta_norm).reshape(1), F.ones(1))
        negative_lr = negative_lr * ratio
    return _add_product(param, delta, negative_lr), mean, squares


class Adam(_CountingOptimizer):
    """Divides the running mean of the gradient by the root of that of its square."""

    _state_names = ("exp_avg", "exp_avg_sq")
    bias_correction = True

    def __init__(
        self,
        params: Any,
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        _check_options(lr=lr, weight_decay=weight_decay)
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers in [0, 1), got {betas}")
        defaults = {"lr": lr, "weight_decay": weight_decay, "betas": betas, "eps": eps}
        super().__init__(params, defaults)

    def _get_variant(self, group: Group) -> str:
        return "coupled"

    def _updates(self, param_group: Group) -> None:
        lr, eps, betas = (param_group[key] for key in ("lr", "eps", "betas"))
        variant, decay = self._get_variant(param_group), _create_decay(param_group)
        scalars = decay, *_create_scalars(-lr, eps, *betas, *map(_complement, betas))

        @functools.cache
        def create_corrections(step: float) -> list[Tensor]:
            powers = [np.float32(beta) ** step if self.bias_correction else 0 for beta in betas]
            return _create_scalars(*map(_complement, powers))

        for param, state, step in self._count_steps(param_group):
            master = self._state[param].get("param_fp32", param)
            arguments: Any = master, param.grad, *state, *scalars, *create_corrections(step)
            _assign_values([master, *state], _update_adam(variant, *arguments))
            if master is not param:
                _assign_values([param], [master])


class AdamW(Adam):
    """Adam whose weight decay does not enter the running means."""

    def __init__(
        self,
        params: Any,
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)

    def _get_variant(self, group: Group) -> str:
        return "decoupled"


class LAMB(Adam):
    """AdamW that scales each update to the norm of its parameter, if that has weight decay."""

    def __init__(
        self,
        params: Any,
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        bias_correction: bool = True,
        weight_decay: float = 0.0,
        always_adapt: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)
        self.bias_correction, self.always_adapt = bias_correction, always_adapt

    def _get_variant(self, group: Group) -> str:
        return "layerwise" if self.always_adapt or group["weight_decay"] > 0 else "decoupled"


class LAMBFp16(LAMB):
    """LAMB for float16 parameters, of which it keeps a float32 copy."""

    def _create_state(self, param_group: Group) -> None:
        super()._create_state(param_group)
        for param in param_group["params"]:
            self._add_state(param, "param_fp32", param.astype("float32"))
