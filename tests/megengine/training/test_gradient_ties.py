"""MegEngine's gradients at ties and non-differentiable points."""

import numpy as np
import pytest

import mgekit.megengine as mge
from mgekit.megengine import functional as F
from mgekit.megengine.autodiff import GradManager
from mgekit.megengine.quantization.utils import create_qparams, fake_quant_tensor

TIED_IMAGE, TIED_MASK = [[[[1, 3], [3, 3]]]], [[[[0, 1], [1, 1]]]]
CASES = {
    "abs": (abs, [0, 2], [-1, 1]),
    "l1_loss": (lambda x: F.nn.l1_loss(x, mge.tensor([1.0, 0.0])), [1, 2], [-0.5, 0.5]),
    "max": (lambda x: x.max(), [2, 1, 2], [1, 0, 1]),
    "min": (lambda x: x.min(), [1, 1, 2], [1, 1, 0]),
    "max_pool2d": (lambda x: F.max_pool2d(x, 2), TIED_IMAGE, TIED_MASK),
    "padded_max_pool2d": (
        lambda x: F.max_pool2d(x, 3, 1, 1),
        np.zeros((1, 1, 2, 2)),
        np.full((1, 1, 2, 2), 4),
    ),
    "adaptive_max_pool2d": (lambda x: F.adaptive_max_pool2d(x, 1), TIED_IMAGE, TIED_MASK),
    "maximum_first": (lambda x: F.maximum(x, 0), [0, -1], [1, 0]),
    "maximum_second": (lambda x: F.maximum(0, x), [0, 1], [0, 1]),
    "minimum_first": (lambda x: F.minimum(x, 0), [0, 1], [1, 0]),
    "minimum_second": (lambda x: F.minimum(0, x), [0, -1], [0, 1]),
    "leaky_relu": (lambda x: F.leaky_relu(x, 0.25), [0, -1], [1, 0.25]),
    "relu": (F.relu, [0, 1], [0, 1]),
    "relu6": (F.relu6, [0, 3, 6], [0, 1, 0]),
    "clip": (lambda x: F.clip(x, -1, 1), [-1, 1, 2], [1, 1, 0]),
    "hswish": (F.hswish, [-3, 3], [-0.5, 1.5]),
    "norm": (F.norm, [0, 0], [np.nan, np.nan]),
    "repeated_index": (lambda x: x[[0, 0, 1]], [1, 2], [2, 1]),
    "where": (lambda x: F.where(x > 0, F.sqrt(x), x), [-1, 4], [np.nan, 0.25]),
    "zero_factor": (lambda x: x * 0, [1, 2], [0, 0]),
    "empty_mask": (lambda x: x[x > 9].sum(), [1, 2], [0, 0]),
    "fake_quant": (
        lambda x: fake_quant_tensor(x, create_qparams(dtype_meta="qint8", scale=mge.tensor(1.0))),
        [127.4, -128.4, 127.6, -128.6],
        [1, 1, 0, 0],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_gradient_matches_megengine(name, runtime):
    function, values, expected = CASES[name]
    x = mge.tensor(values, "float32")
    with GradManager().attach(x) as manager:
        manager.backward(function(x))
    np.testing.assert_allclose(x.grad.numpy(), expected, rtol=1e-6)
