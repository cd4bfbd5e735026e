"""`precision="float16"` and `compute="float16"` in a conversion."""

import numpy as np
import pytest

import mgekit
from mgekit import ops

RANDOM = np.random.default_rng(0)


def convolve(x, channel_count=32):
    shape = (channel_count, x.shape[1], 3, 3)
    return ops.conv2d(x, ops.constant(RANDOM.uniform(0.05, 1, shape).astype("f4")), padding=1)


def test_float16_precision_halves_an_onnx_file(tmp_path):
    statistics = [ops.constant(RANDOM.uniform(0.5, 1, (1, 32, 1, 1)).astype("f4")) for _ in "mvwb"]
    y = ops.batch_norm(convolve(ops.input("x", "float32", (1, 32, 4, 4))), *statistics)
    model = mgekit.Model({"y": convolve(ops.relu(y)) * 0.3})
    full = mgekit.convert(model, tmp_path / "full.onnx")
    half = mgekit.convert(model, tmp_path / "half.onnx", precision="float16")
    assert half.bytes < 0.52 * full.bytes


#: Each has an intermediate above 65504, and results far below that.
OVERFLOWING_BUILDERS = {
    "rms_norm": lambda x: x / ops.sqrt(ops.mean(x * x, 1, keepdims=True) + 1e-6),
    "pooled_square": lambda x: x / ops.sqrt(ops.avg_pool2d(x * x, 3, 1, 1)),
    "divisive_norm": lambda x: x / ops.sqrt(convolve(x**2)),
    "gate": lambda x: x * ops.relu(x) / 1e6,
}


@pytest.mark.parametrize("name", OVERFLOWING_BUILDERS)
def test_float16_compute_keeps_products_in_float32(name):
    x = ops.input("x", "float32", (1, 3, 4, 4))
    model = mgekit.Model({"y": convolve(OVERFLOWING_BUILDERS[name](convolve(x)))})
    result = mgekit.optimize(model, precision="float16", compute="float16")
    pixels = RANDOM.uniform(0, 255, x.shape).astype(np.float32)
    (expected,), (actual,) = (mgekit.Session(m, backend="numpy")(pixels) for m in (model, result))
    np.testing.assert_allclose(actual, expected, rtol=0.02)
    assert any(
        op.type.startswith("Conv") and op.output.dtype == "float16" for op in result.operators
    )
