"""Error metrics between two arrays."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from mgekit.dtypes import Array
from mgekit.graph.formatting import format_shape

#: A float32 value below this magnitude may be only the residue of cancellation.
NOISE_FLOOR = 1e-4
#: Caps on a tensor's typical magnitude, as multiples of its median. They keep a few huge values,
#: such as those of an attention mask, from hiding the errors of the rest.
_MEAN_CAP_IN_MEDIANS = 10
_RANGE_CAP_IN_MEDIANS = 1000
#: `has_same_order` ignores inversions below this fraction of the largest magnitude.
_ORDER_TOLERANCE = 1e-5
#: Keeps the relative L2 error of an all-zero tensor finite.
_SQUARED_NORM_EPSILON = 1e-30


@dataclass(frozen=True)
class ErrorStats:
    """The largest errors of a tensor relative to its expected value."""

    max_abs_error: float = 0.0
    #: The divisor is the element's magnitude plus the tensor's mean magnitude, so that zeros do not
    #: dominate. For a 16-bit or 8-bit tensor it is the largest magnitude, which sets the LSB.
    max_rel_error: float = 0.0
    #: Describes a difference that no tolerance accepts, such as another shape.
    mismatch: str = ""

    def exceeds(self, tolerance: float) -> bool:
        return bool(self.mismatch) or self.max_rel_error > tolerance

    @property
    def is_exact(self) -> bool:
        return not (self.mismatch or self.max_abs_error)

    def __str__(self) -> str:
        return self.mismatch or (
            f"largest error {self.max_abs_error:.3g} (relative {self.max_rel_error:.2g})"
        )


def compute_error_stats(
    expected: Array, actual: Array, is_low_precision: bool = False, noise_floor: float = NOISE_FLOOR
) -> ErrorStats:
    """Compare two arrays. Integers must be equal, unless `is_coarse` allows one LSB."""
    expected, actual = np.atleast_1d(expected, actual)
    if expected.shape != actual.shape:
        shapes = f"{format_shape(expected.shape)} vs {format_shape(actual.shape)}"
        return ErrorStats(mismatch=f"shape {shapes}")
    if np.array_equal(expected, actual):
        return ErrorStats()
    complex_dtypes = (x.dtype for x in (expected, actual) if x.dtype.kind == "c")
    wide_dtype = np.result_type(np.float64, *complex_dtypes)
    a, b = expected.astype(wide_dtype), actual.astype(wide_dtype)
    finite = np.isfinite(a) & np.isfinite(b)
    if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
        return ErrorStats(mismatch="NaN or infinity at different indices")
    if not finite.any():
        return ErrorStats()
    errors, magnitudes = np.abs(a[finite] - b[finite]), np.abs(a[finite])
    max_error = float(errors.max())
    if expected.dtype.kind == "b" or (expected.dtype.kind in "iu" and not is_low_precision):
        count = np.count_nonzero(expected != actual)
        mismatch = f"{count:,} of {errors.size:,} values, by up to {max_error:g}"
        return ErrorStats(max_error, math.inf, mismatch)
    if expected.dtype.kind in "iu":
        errors = np.maximum(errors - 1, 0)  # a pixel or a quantized value may round the other way
    median = np.median(magnitudes[magnitudes > 0]) if magnitudes.any() else 0
    if is_low_precision:
        value_range = magnitudes[magnitudes <= _RANGE_CAP_IN_MEDIANS * median].max()
        divisors = np.maximum(magnitudes, value_range)
    else:
        divisors = magnitudes + min(magnitudes.mean(), _MEAN_CAP_IN_MEDIANS * median)
    return ErrorStats(max_error, float((errors / (divisors + noise_floor)).max()))


def merge_error_stats(errors: Iterable[ErrorStats]) -> ErrorStats:
    """Take the maximum of each error over several tensors."""
    errors = [ErrorStats(), *errors]
    return ErrorStats(
        max(stats.max_abs_error for stats in errors), max(stats.max_rel_error for stats in errors)
    )


@dataclass
class RelativeL2Error:
    """Accumulates `|actual - expected| / |expected|` over samples. Another shape makes it inf."""

    squared_error: float = 0.0
    squared_norm: float = 0.0

    def add_sample(self, expected: Array, actual: Array) -> None:
        if expected.shape != actual.shape:
            self.squared_error += math.inf
            return
        expected = expected.astype(np.float64)
        self.squared_error += float(np.square(actual - expected).sum())
        self.squared_norm += float(np.square(expected).sum())

    @property
    def value(self) -> float:
        return math.sqrt(self.squared_error / (self.squared_norm + _SQUARED_NORM_EPSILON))


def has_same_order(a: Array, b: Array) -> bool:
    """Whether `a` and `b` sort identically along some axis, as a softmax and its input do."""
    for axis in (axis for axis, dim in enumerate(a.shape) if dim > 1):
        ordered = np.take_along_axis(b, np.lexsort((b, a), axis), axis).astype(np.float64)
        if (np.diff(ordered, axis=axis) >= -_ORDER_TOLERANCE * np.abs(ordered).max()).all():
            return True
    return a.size <= 1
