"""`megengine.functional.utils`."""

from mgekit.megengine.functional.legacy import assert_equal
from mgekit.megengine.functional.metric import topk_accuracy as topk_accuracy
from mgekit.megengine.functional.tensor import copy as copy
from mgekit.megengine.tensor import Tensor


def _assert_equal(
    expect: Tensor, actual: Tensor, *, maxerr: float = 1e-4, verbose: bool = False
) -> Tensor:
    """Return `expect`, or raise `RunError` if `actual` differs from it by more than `maxerr`."""
    result: Tensor = assert_equal(expect, actual, maxerr, verbose)
    result._read_value()
    return result
