"""Small networks with seeded weights, for the tests of `optimize` and `quantize`."""

import io

import numpy as np

import mgekit
from mgekit import ops


class Layers:
    def __init__(self):
        self.random = np.random.default_rng(0)

    def image(self, channels=3):
        return ops.input("x", "float32", (1, channels, 8, 8))

    def sample(self, *sizes):
        return {"x": self.random.standard_normal(sizes or (4, 3, 8, 8), np.float32)}

    def weight(self, *sizes):
        return self.random.normal(0, np.prod(sizes[1:]) ** -0.5, sizes).astype("float32")

    def conv(self, x, outputs, window=3, groups=1, bias=True, **options):
        weight = self.weight(outputs, x.shape[1] // groups, window, window)
        bias = self.weight(outputs) / 10 if bias else None
        return ops.conv2d(x, weight, bias, padding=window // 2, groups=groups, **options)

    def norm(self, x):
        mean, variance, weight, bias = self.random.uniform(0.5, 1.5, (4, x.shape[1]))
        return ops.batch_norm(x, mean - 1, variance, weight, bias - 1)


def save_and_load(model):
    file = io.BytesIO()
    mgekit.save(model, file)
    return mgekit.load(file.getvalue())


def run(model, feeds, backend="numpy"):
    session = mgekit.Session(model, backend=backend)
    results = session.run(feeds)
    assert not session.fallbacks
    return results


def compute_relative_error(model, other, feeds, backend="numpy"):
    """Return the largest relative L2 error of `other` against `model`, over the outputs."""
    pairs = list(zip(run(model, feeds), run(other, feeds, backend), strict=True))
    assert all(a.shape == b.shape for a, b in pairs)
    return max(np.linalg.norm(a - b) / np.linalg.norm(a) for a, b in pairs)
