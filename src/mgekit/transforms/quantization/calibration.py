"""Calibration of the scales and zero points of tensors."""

import math

import numpy as np

from mgekit.dtypes import Array, DType
from mgekit.transforms.quantization_params import UINT8_OFFSET, QuantizationParams

INT8_MAX, UINT8_MAX = 127, 255
CALIBRATORS = ("mse", "minmax")
#: A bin is the sign and the exponent of a float32, and the first six bits of its fraction.
_DROPPED_BITS = 17
_BIN_COUNT = 1 << (32 - _DROPPED_BITS)
#: Rounding errors cancel in a sum, but clipping errors have one sign, so they get more weight.
#: An asymmetric range has finer steps, so it gains less by clipping and leaves more headroom.
_SYMMETRIC_CLIPPING_COST, _ASYMMETRIC_CLIPPING_COST = 4, 64
#: The candidates for a bound, as fractions of the observed one.
_BOUND_FRACTIONS = np.geomspace(1, 1 / 32, 100)
#: An asymmetric range is widened by this over the root of the number of values in a channel.
_HEADROOM_COEFFICIENT, _MAX_HEADROOM = 4, 2
#: A tensor below this magnitude counts as zero, since the product of two scales would underflow.
MIN_PEAK = 1e-12


def create_qint8_dtype(scale: float) -> DType:
    return DType("QuantizedS8", scale)


def simulate_quantization(x: Array, params: QuantizationParams) -> Array:
    """Round `x` to the nearest values that uint8 represents with `params`."""
    low, scale = -params.zero_point, np.float32(params.scale)
    return np.clip(np.rint(x / scale), low, low + UINT8_MAX) * scale


class Histogram:
    """A fixed-size histogram, independent of the range and order of the values."""

    def __init__(self, *arrays: Array) -> None:
        #: The observed range, extended to include 0.
        self.low = self.high = 0.0
        self._counts = np.zeros(_BIN_COUNT, np.int64)
        #: The number of values that each channel has had.
        self._row_count = 0
        for array in arrays:
            self.add(array)

    def add(self, array: Array) -> None:
        values = np.asarray(array, np.float32).ravel("K")
        self._row_count += array.size // max(math.prod(array.shape[1:2]), 1)
        self.low = float(values.min(initial=self.low))
        self.high = float(values.max(initial=self.high))
        np.add.at(self._counts, values.view(np.uint32) >> _DROPPED_BITS, 1)

    def compute_symmetric_params(self, calibrator: str) -> QuantizationParams:
        """The scale that covers the range ("minmax") or that minimizes the error ("mse")."""
        peak = max(-self.low, self.high)
        if peak < MIN_PEAK:
            peak = 1
        elif calibrator == "mse":
            peaks = peak * _BOUND_FRACTIONS
            peak, _ = self._select_range(-peaks, peaks, _SYMMETRIC_CLIPPING_COST)
        return QuantizationParams(float(np.float32(abs(peak) / INT8_MAX)), UINT8_OFFSET)

    def compute_asymmetric_params(
        self, calibrator: str, limits: tuple[float, float]
    ) -> QuantizationParams:
        """As `compute_symmetric_params`, but with any zero point of uint8.

        Few values underestimate the range, so it is widened, though not beyond `limits`.
        """
        low, high = self.low, self.high
        if high - low < MIN_PEAK:
            high = 1
        elif calibrator == "mse":
            low, high = self._select_range(low, high * _BOUND_FRACTIONS, _ASYMMETRIC_CLIPPING_COST)
            low, high = self._select_range(low * _BOUND_FRACTIONS, high, _ASYMMETRIC_CLIPPING_COST)
        headroom = min(1 + _HEADROOM_COEFFICIENT / math.sqrt(self._row_count or 1), _MAX_HEADROOM)
        low, high = (
            min(max(low * headroom, limits[0]), low),
            max(min(high * headroom, limits[1]), high),
        )
        scale = float(np.float32((high - low) / UINT8_MAX))
        return QuantizationParams(scale, round(-low / scale))

    def _select_range(
        self, lows: Array | float, highs: Array | float, clipping_cost: float
    ) -> tuple[float, float]:
        """Among the candidate ranges, return the one with the least squared error."""
        (bins,) = self._counts.nonzero()
        bin_centers = (bins.astype(np.uint32) << _DROPPED_BITS) + (1 << _DROPPED_BITS - 1)
        values = np.clip(bin_centers.view(np.float32), self.low, self.high).astype(np.float64)
        low, high = (x[:, None] for x in np.broadcast_arrays(lows, highs))
        scales = (high - low) / UINT8_MAX
        rounding = np.where(np.abs(values) < scales / 2, values**2, scales**2 / 12)
        clipping = clipping_cost * (values - np.clip(values, low, high)) ** 2
        index = ((rounding + clipping) @ self._counts[bins]).argmin()
        return float(low[index, 0]), float(high[index, 0])
