"""The NumPy kernel unrolls a few images, or a band of one image, at a time."""

import numpy as np
import pytest

import mgekit
from mgekit import ops
from mgekit.operators.conv import kernels


@pytest.mark.parametrize("chunk_pixels", [1, 13, 64])
def test_chunks_give_the_same_result_as_onnxruntime(chunk_pixels, monkeypatch):
    monkeypatch.setattr(kernels, "_CHUNK_ELEMENTS", 1)
    monkeypatch.setattr(kernels, "_MIN_CHUNK_PIXELS", chunk_pixels)
    rng = np.random.default_rng(0)
    images = rng.integers(-9, 9, (3, 4, 9, 6)).astype("float32")
    filters = ops.constant(rng.integers(-9, 9, (2, 3, 2, 3, 3)).astype("float32"))
    x = ops.input("x", "float32", images.shape)
    model = mgekit.Model(ops.conv2d(x, filters, stride=(2, 1), padding=1, groups=2))
    (expected,) = mgekit.Session(model, backend="onnxruntime")(images)
    np.testing.assert_array_equal(mgekit.Session(model, backend="numpy")(images)[0], expected)
