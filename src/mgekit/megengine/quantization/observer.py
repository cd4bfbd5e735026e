"""Observers: modules that collect statistics of tensors, and derive quantization scales."""

import bisect
import copy
from typing import Any

import numpy as np

from mgekit.dtypes import Array
from mgekit.megengine import functional as F
from mgekit.megengine.core.tensor.dtype import QuantDtypeMeta
from mgekit.megengine.distributed.functional import all_reduce_max
from mgekit.megengine.distributed.group import is_distributed
from mgekit.megengine.lazy.lazy_tensor import state
from mgekit.megengine.quantization.fake_quant import QuantizerBase
from mgekit.megengine.quantization.utils import (
    QParams,
    QParamsModuleMixin,
    QuantMode,
    create_qparams,
)
from mgekit.megengine.tensor import Tensor

_FLOAT32_MAX = float(np.finfo(np.float32).max)
#: The fraction of all values that each step of the histogram search clips from one tail.
_SEARCH_STEP = 1e-5


class Observer(QuantizerBase, QParamsModuleMixin):
    """The base of observers. `train` enables one, and `eval` disables it."""

    def __init__(self, dtype: str | QuantDtypeMeta, **kwargs: Any) -> None:
        super().__init__(dtype)

    def train(self, mode: bool = True, recursive: bool = True) -> None:
        super().train(mode, recursive)
        self.enabled = mode


class MinMaxObserver(Observer):
    """Tracks the minimum and the maximum of all observed values."""

    def __init__(
        self,
        mode: QuantMode = QuantMode.SYMMERTIC,
        eps: float = 1e-5,
        dtype: str | QuantDtypeMeta = "qint8",
        **kwargs: Any,
    ) -> None:
        super().__init__(dtype)
        self.mode, self.scale_limit = mode, eps
        self.min_val, self.max_val = Tensor(_FLOAT32_MAX), Tensor(-_FLOAT32_MAX)

    def _calculate_qparams(self, low: Tensor, high: Tensor) -> QParams:
        low, high, quantized_range = (
            F.minimum(low, 0.0),
            F.maximum(high, 0.0),
            self.qmax - self.qmin,
        )
        if self.mode == QuantMode.SYMMERTIC:
            scale = F.maximum(F.maximum(-low, high) / (quantized_range / 2), self.scale_limit)
            return create_qparams(self.mode, self.dtype, scale)
        scale = F.maximum((high - low) / quantized_range, self.scale_limit)
        return create_qparams(self.mode, self.dtype, scale, self.qmin - F.round(low / scale))

    def get_qparams(self) -> QParams:
        return self._calculate_qparams(self.min_val, self.max_val)

    def _update_statistics(self, x: Tensor) -> None:
        self.min_val[...] = F.minimum(self.min_val, x.min())
        self.max_val[...] = F.maximum(self.max_val, x.max())

    def forward(self, x_orig: Tensor) -> Tensor:
        if self.enabled:
            self._update_statistics(x_orig.detach())
        return x_orig


def _reduce_extremes(x: Tensor) -> Tensor:
    """Return a tensor whose minimum and maximum are those of `x` over all processes."""
    if not is_distributed():
        return x
    extremes = all_reduce_max(F.stack([-x.min(), x.max()]))
    return F.stack([-extremes[0], extremes[1]])


class SyncMinMaxObserver(MinMaxObserver):
    """`MinMaxObserver` over a process group. As in MegEngine, it ignores `enabled`."""

    def forward(self, x_orig: Tensor) -> Tensor:
        self._update_statistics(_reduce_extremes(x_orig.detach()))
        return x_orig


class ExponentialMovingAverageObserver(MinMaxObserver):
    """Tracks exponential moving averages of the minimum and the maximum."""

    def __init__(
        self,
        momentum: float = 0.9,
        mode: QuantMode = QuantMode.SYMMERTIC,
        eps: float = 1e-5,
        dtype: str | QuantDtypeMeta = "qint8",
        **kwargs: Any,
    ) -> None:
        super().__init__(mode, eps, dtype)
        self.set_momentum(momentum)
        self.runtime_momentum = Tensor(0.0)  # so that the first tensor sets the range

    def set_momentum(self, momentum: float) -> None:
        """Set the weight of the previous range in each update."""
        self.momentum = Tensor(momentum, dtype="float32")

    def _update_statistics(self, x: Tensor) -> None:
        momentum = self.runtime_momentum
        self.min_val[...] = self.min_val * momentum + (1 - momentum) * x.min()
        self.max_val[...] = self.max_val * momentum + (1 - momentum) * x.max()
        self.runtime_momentum[...] = self.momentum


class SyncExponentialMovingAverageObserver(ExponentialMovingAverageObserver):
    """The moving averages over a process group."""

    def _update_statistics(self, x: Tensor) -> None:
        super()._update_statistics(_reduce_extremes(x))


class HistogramObserver(MinMaxObserver):
    """Tracks a histogram, and clips its tails as long as that lowers the quantization error."""

    def __init__(
        self,
        bins: int = 2048,
        upsample_rate: int = 128,
        mode: QuantMode = QuantMode.SYMMERTIC,
        eps: float = 1e-5,
        dtype: str | QuantDtypeMeta = "qint8",
        **kwargs: Any,
    ) -> None:
        super().__init__(mode, eps, dtype)
        self.bins, self.upsample_rate = bins, upsample_rate
        self.dst_nbins = self.qmax - self.qmin + 1
        self.histogram = Tensor([-1.0] + [0.0] * (bins - 1))  # -1 marks an empty histogram

    def get_qparams(self) -> QParams:
        counts = self.histogram.numpy()
        first, last = _find_best_bins(counts, self.dst_nbins)
        width = (self.max_val - self.min_val) / len(counts)
        low, high = self.min_val + width * first, self.min_val + width * (last + 1)
        return self._calculate_qparams(low, high)

    def _update_statistics(self, x: Tensor) -> None:
        values, old = x.numpy(), self.histogram.numpy().astype(np.float64)
        old_low, old_high, bins = self.min_val.item(), self.max_val.item(), len(old)
        low, high = min(float(values.min()), old_low), max(float(values.max()), old_high)
        rebinned_counts = np.zeros(bins)
        if old[0] != -1 and old_low < old_high:
            # Widen the range until each new bin spans a whole number of upsampled old bins.
            upsampled_width = (old_high - old_low) / (bins * self.upsample_rate)
            downsample_rate = np.ceil((high - low) / (bins * upsampled_width))
            margin = (downsample_rate * bins * upsampled_width - (high - low)) / 2
            low, high = low - margin, high + margin
            edges = np.arange(bins + 1)
            old_edges = round((old_low - low) / upsampled_width) + edges * self.upsample_rate
            rebinned_counts = np.diff(
                np.interp(edges * downsample_rate, old_edges, [0, *old.cumsum()])
            )
        self.histogram = Tensor(np.histogram(values, bins, (low, high))[0] + rebinned_counts)
        self.min_val, self.max_val = Tensor(low), Tensor(high)

    def forward(self, x_orig: Tensor) -> Tensor:
        # As in MegEngine, `enabled` has no effect. A recorded graph does not update the histogram.
        if state.recording is None:
            self._update_statistics(x_orig)
        return x_orig


def _find_best_bins(counts: Array, levels: int) -> tuple[int, int]:
    """Return the first and the last bin that the quantized range should cover."""
    cumulative_counts = np.cumsum(counts).tolist()
    first, last, min_error = 0, len(counts) - 1, np.inf
    low_quantile, high_quantile = 0.0, 1.0
    while low_quantile < high_quantile:
        left = bisect.bisect_left(
            cumulative_counts, (low_quantile + _SEARCH_STEP) * cumulative_counts[-1], first, last
        )
        right = bisect.bisect_right(
            cumulative_counts,
            (high_quantile - _SEARCH_STEP) * cumulative_counts[-1],
            first,
            last + 1,
        )
        right = max(right - 1, first)
        if left - first > last - right:
            candidate, low_quantile = (left, last), low_quantile + _SEARCH_STEP
        else:
            candidate, high_quantile = (first, right), high_quantile - _SEARCH_STEP
        if candidate != (first, last):
            error = _compute_squared_error(counts, *candidate, levels)
            if error > min_error:
                break
            (first, last), min_error = candidate, error
    return first, last


def _compute_squared_error(counts: Array, first: int, last: int, levels: int) -> float:
    """Return the error of `levels` levels over the bins `first` to `last`, each one uniform."""
    width = (last + 1 - first) / levels
    edges = np.arange(len(counts) + 1) - first
    level = np.clip(edges // width, 0, levels - 1)
    integral = level * width**3 / 12 + (edges - (level + 0.5) * width) ** 3 / 3
    return float(counts @ np.diff(integral))


class PassiveObserver(Observer):
    """Collects no statistics, and returns the `QParams` from `set_qparams`."""

    def __init__(self, dtype: str | QuantDtypeMeta, **kwargs: Any) -> None:
        super().__init__(dtype)
        self.qparams: Any = None
        self.orig_scale: Any = None

    @property
    def scale(self) -> Any:
        """The scale, which can be set."""
        return self.qparams.scale

    @scale.setter
    def scale(self, value: Any) -> None:
        self.qparams.scale[...] = Tensor(value)

    def get_qparams(self) -> Any:
        return self.qparams

    def set_qparams(self, qparams: QParams) -> None:
        """Store a copy of `qparams`."""
        self.qparams, self.orig_scale = copy.deepcopy(qparams), qparams.scale.numpy()
        self.qparams.dtype_meta = qparams.dtype_meta or self.dtype

    def forward(self, x: Tensor) -> Tensor:
        return x
