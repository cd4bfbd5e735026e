"""Edge cases in which ONNX, or a back end, differs from MegEngine's semantics."""

import importlib.util
import itertools

import numpy as np
import pytest

import mgekit
from harness import CASES, load_all_cases, run, run_export, select_used_feeds
from mgekit import ops

SPECIAL = np.array([np.nan, -np.inf, -2, -0.0, 0, 2, np.inf], "float32")


@pytest.mark.parametrize("opset", [17, 21, 23])
@pytest.mark.parametrize("name", ["gelu_f", "int8_nhwc", "relayout_and_convert", "roi_pooling"])
def test_opset_dependent_lowerings_match_numpy(name, opset):
    load_all_cases()
    model, feeds = CASES[name].draw(11)
    actual = run_export(model, select_used_feeds(model, feeds), opset=opset)
    CASES[name].assert_close(actual, run(model, feeds))


@pytest.mark.parametrize("backend", ["numpy", "onnxruntime"])
@pytest.mark.parametrize(
    ("build_output", "numpy_function"),
    [
        (ops.atan2, np.arctan2),
        (lambda x, y: ops.prelu(x, 0.5), lambda x, y: np.where(x > 0, x, x / 2)),
        (lambda *xs: ops.max(ops.stack(xs), 0), np.maximum),
        (lambda *xs: ops.min(ops.stack(xs, 1), 1), np.minimum),
    ],
)
def test_nan_infinity_and_signed_zero_match_numpy(t, backend, build_output, numpy_function):
    x, y = map(np.array, zip(*itertools.product(SPECIAL, repeat=2)))
    (actual,) = run([build_output(t.feed(x), t.feed(y))], t.feeds, backend)
    np.testing.assert_allclose(actual, numpy_function(x, y), rtol=1e-6)


def test_reverse_slice_to_int32_max_is_empty(t):
    x, end = t.input((4,)), 2**31 - 1
    parts = [x[:end:-1], x[: t.feed(np.array([end], "int32")) : -1]]
    assert [y.size for y in run(parts, t.feeds, "onnxruntime")] == [0, 0]


def test_integer_product_wraps(t):
    x = np.full(9, 1234567, "int32")
    assert run([ops.prod(t.feed(x))], t.feeds, "onnxruntime")[0] == x.prod(dtype="int32")


@pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="no OpenVINO")
def test_openvino_rejects_scaled_rank_3_reduction(t, caplog):
    y = ops.sum(t.input((4, 2, 6)), 2, keepdims=True) * t.array((2, 1))
    session = mgekit.Session(mgekit.Model([y]), backend="openvino")
    np.testing.assert_allclose(session.run(t.feeds), run([y], t.feeds), atol=1e-5)
    assert session.engines == {"onnxruntime"} and "along the wrong axis" in caplog.text
