"""Normalization layers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mgekit.megengine import functional as F
from mgekit.megengine.argument_errors import require
from mgekit.megengine.distributed.group import WORLD
from mgekit.megengine.functional.operator_helpers import accept_legacy_keywords
from mgekit.megengine.module import init
from mgekit.megengine.module.module import Module
from mgekit.megengine.tensor import Parameter, Tensor


class _Norm(Module):
    """With `affine`, it has a weight initialized to 1 and a bias initialized to 0."""

    def __init__(self, shape: Any, eps: float, affine: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.eps, self.affine = eps, affine
        self.weight: Any = Parameter(np.ones(shape, np.float32)) if affine else None
        self.bias: Any = Parameter(np.zeros(shape, np.float32)) if affine else None

    def reset_parameters(self) -> None:
        """Set the weight to one and the bias to zero."""
        if self.affine:
            init.ones_(self.weight)
            init.zeros_(self.bias)


class _BatchNorm(_Norm):
    _flat_state = _track_running_stats_saved = True
    _ranks: tuple[int, ...] = (2, 3, 4)

    @accept_legacy_keywords(compute_mode=None, param_dim=None)
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.9,
        affine: bool = True,
        track_running_stats: bool = True,
        freeze: bool = False,
        **kwargs: Any,
    ) -> None:
        shape, uses_running_stats = (1, num_features, 1, 1), track_running_stats
        super().__init__(shape, eps, affine, **kwargs)
        if freeze and not uses_running_stats:
            raise ValueError("freeze=True requires track_running_stats=True")
        self.num_features, self.momentum, self.freeze = num_features, momentum, freeze
        self.track_running_stats = self._track_running_stats_saved = uses_running_stats
        self.running_mean: Any = Tensor(np.zeros(shape, np.float32)) if uses_running_stats else None
        self.running_var: Any = Tensor(np.ones(shape, np.float32)) if uses_running_stats else None

    def reset_running_stats(self) -> None:
        """Set the running mean to zero and the running variance to one."""
        if self.track_running_stats:
            init.zeros_(self.running_mean)
            init.ones_(self.running_var)

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        super().reset_parameters()

    def _check_input_ndim(self, inp: Tensor) -> None:
        if inp.ndim not in self._ranks:
            raise ValueError(
                f"the input of {type(self).__name__} must have rank "
                f"{' or '.join(map(str, self._ranks))}, got {inp.ndim}"
            )

    def _normalize_input(self, inp: Tensor) -> Tensor:
        training = (self.training and not self.freeze) or self.running_mean is None
        uses_running_stats = self.track_running_stats or not training
        mean, variance = (
            (self.running_mean, self.running_var) if uses_running_stats else (None, None)
        )
        momentum = (
            1.0 if self.freeze else self.momentum
        )  # frozen statistics keep all of their value
        options: Any = {"training": training, "momentum": momentum, "eps": self.eps}
        return self._apply_function(inp, mean, variance, *self._get_weights(), **options)

    def _apply_function(self, *args: Any, **kwargs: Any) -> Tensor:
        return F.batch_norm(*args, **kwargs)

    def _get_weights(self) -> list[Any]:
        """Return the weight and the bias, which get no gradient if the layer is frozen."""
        weights = [self.weight, self.bias]
        return [x.detach() for x in weights] if self.freeze and self.affine else weights

    def forward(self, inp: Tensor) -> Tensor:
        self._check_input_ndim(inp)
        require(
            self._track_running_stats_saved or not self.track_running_stats,
            "track_running_stats must stay False in a layer that was created with False",
        )
        if not self.freeze or inp.ndim == 4:
            return self._normalize_input(inp)
        # With `freeze`, MegEngine broadcasts its rank-4 statistics against an input of any rank.
        weight, bias = self._get_weights() if self.affine else (1, 0)
        factor = (self.running_var + self.eps) ** -0.5 * weight
        return inp * factor + (bias - self.running_mean * factor)

    def _module_info_string(self) -> str:
        names = "eps", "momentum", "affine", "track_running_stats"
        return ", ".join([str(self.num_features), *(f"{n}={getattr(self, n)}" for n in names)])


class BatchNorm1d(_BatchNorm):
    """Normalizes each channel of (N, C) or (N, C, L)."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Normalizes each channel of (N, C, H, W)."""

    _ranks = (4,)


class SyncBatchNorm(_BatchNorm):
    """BatchNorm over the batches of all processes of `group`."""

    group: Any = WORLD  # for a layer that is restored from its state

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.9,
        affine: bool = True,
        track_running_stats: bool = True,
        freeze: bool = False,
        group: Any = WORLD,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, freeze, **kwargs)
        self.group = group

    def _apply_function(self, *args: Any, **kwargs: Any) -> Tensor:
        return F.sync_batch_norm(*args, **kwargs | {"group": self.group})

    def forward(self, inp: Tensor) -> Tensor:
        self._check_input_ndim(inp)
        return self._normalize_input(inp)


class GroupNorm(_Norm):
    """Normalizes each group of channels of each sample."""

    _flat_state = True

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_channels, eps, affine, **kwargs)
        if num_channels % num_groups:
            raise ValueError(
                f"num_channels must be divisible by num_groups={num_groups}, got {num_channels}"
            )
        self.num_groups, self.num_channels = num_groups, num_channels

    def forward(self, x: Tensor) -> Tensor:
        return F.group_norm(x, self.num_groups, self.affine, self.weight, self.bias, self.eps)


class InstanceNorm(_Norm):
    """Normalizes each channel of each sample."""

    _flat_state = True

    def __init__(
        self, num_channels: int, eps: float = 1e-5, affine: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(num_channels, eps, affine, **kwargs)
        self.num_channels = num_channels

    def forward(self, x: Tensor) -> Tensor:
        return F.instance_norm(x, self.affine, self.weight, self.bias, self.eps)


class LayerNorm(_Norm):
    """Normalizes over the trailing axes, whose shape is `normalized_shape`."""

    _flat_state = True

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        affine: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(normalized_shape, eps, affine, **kwargs)
        self.normalized_shape = tuple(np.atleast_1d(normalized_shape).tolist())

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.normalized_shape, self.affine, self.weight, self.bias, self.eps)


class GeneralNorm(_Norm):
    """Normalizes over `normalized_axis`, whose shape is `normalized_shape`."""

    def __init__(
        self,
        normalized_shape: Any = None,
        normalized_axis: Any = 0,
        eps: float = 1e-5,
        affine: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(normalized_shape, eps, affine, **kwargs)
        self.normalized_shape, self.normalized_axis = normalized_shape, normalized_axis

    def forward(self, x: Tensor) -> Tensor:
        return F.general_norm(
            x, self.normalized_axis, self.affine, self.weight, self.bias, self.eps
        )


class LocalResponseNorm(Module):
    """Divides by a power of the sum of squares over neighbouring channels."""

    def __init__(
        self,
        kernel_size: int = 5,
        k: float = 2.0,
        alpha: float = 1e-4,
        beta: float = 0.75,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.kernel_size, self.k, self.alpha, self.beta = kernel_size, k, alpha, beta

    def forward(self, inp: Tensor) -> Tensor:
        return F.local_response_norm(inp, self.kernel_size, self.k, self.alpha, self.beta)
