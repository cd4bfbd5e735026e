import numpy as np
import pytest

from mgekit.verification import metrics


@pytest.mark.parametrize(
    ("expected", "actual", "differs"),
    [
        ([1.0, 0.0], [1.0, 1e-5], False),
        ([1.0, 0.0], [1.0, 1e-2], True),
        ([1e-3, 2e-3], [1.1e-3, 2e-3], True),
        ([-1e9, 0.5, 0.25], [-1e9, 0.6, 0.25], True),
        ([np.nan, np.inf], [np.nan, np.inf], False),
        ([np.nan, 1.0], [1.0, 1.0], True),
        ([np.inf], [-np.inf], True),
        (np.int32([10**6]), np.int32([10**6 + 1]), True),
        (np.uint8([0, 255]), np.uint8([1, 254]), True),
        ([1.0, 1.0], [[1.0, 1.0]], True),
    ],
)
def test_error_stats_classify_differences(expected, actual, differs):
    assert (
        metrics.compute_error_stats(np.array(expected), np.array(actual)).exceeds(1e-3) == differs
    )
