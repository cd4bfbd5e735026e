"""Passes preserve the rounding of values that reach a comparison, a cast or a divisor."""

import numpy as np
import pytest

import mgekit
from harness import run, run_export, select_used_feeds
from mgekit import extend, ops
from mgekit.runtime.backends.onnxruntime import winograd

RANDOM = np.random.default_rng(0)
FEEDS = {
    "mask": (RANDOM.random((1, 128, 28, 28)) < 0.002).astype("float32"),
    "rows": RANDOM.integers(0, 2, (64, 300)).astype("float32"),
    "whole": np.arange(1, 4097, dtype="float32").reshape(64, 64),
    "near": np.float32([2.9999, 0.99999, 5.5, 2049.3, 1.0004, -0.99999, 1e-9, 7e4]),
}
MASK, ROWS, WHOLE, NEAR = (ops.input(name, "float32", x.shape) for name, x in FEEDS.items())
HALF = NEAR.astype("float16")


def build_box_filter(weight=1.0):
    return ops.conv2d(MASK, np.full((128, 128, 3, 3), weight, "float32"), padding=1)


def build_row_sums(x=ROWS):
    return x @ np.ones((300, 4), "float32")


def add_callback(x):
    return ops.callback_injector(lambda array: None, x)


def build_three_iteration_loop(x, step):
    def build_body(loop):
        value = step(loop.add_input(x))
        loop.add_output(value, "last")
        loop.set_condition(loop.counter < 2)

    return ops.loop(build_body)[0]


def standardize(x):
    deviation = x - ops.mean(x, 1, True)
    return deviation / ops.sqrt(ops.mean(deviation * deviation, 1, True) + 0.25)


CASES = {
    "counts": lambda: build_box_filter(),
    "counts compared": lambda: build_box_filter(0.5) > 0,
    "counts cast": lambda: build_box_filter(0.5).astype("int32"),
    "counts as a divisor": lambda: 1 / build_box_filter(0.5),
    "counts under a root": lambda: ops.sqrt(build_box_filter(0.5)),
    "counts moved": lambda: ops.transpose(build_box_filter(0.5), (0, 2, 3, 1))[:, 1:] > 0,
    "counts past a callback": lambda: add_callback(build_box_filter(0.5)) > 0,
    "counts into a loop": lambda: build_three_iteration_loop(build_box_filter(0.5), ops.floor),
    "counts divided": lambda: ops.floor(build_box_filter() / 3),
    "counts scaled": lambda: ops.floor(build_box_filter() * 0.1 * 10),
    "counts shifted twice": lambda: ops.floor(build_box_filter() + 0.1 + 0.9),
    "sums divided": lambda: ops.floor(build_row_sums() / 3),
    "sums scaled": lambda: ops.ceil(build_row_sums() * 0.1 * 10),
    "sums shifted": lambda: ops.floor(build_row_sums() + 0.3 - 0.3),
    "sums of quotients": lambda: ops.floor(build_row_sums(ROWS * 41 / 41)),
    "sums out of a loop": lambda: ops.floor(
        build_three_iteration_loop(ROWS, lambda x: build_row_sums(x) / 3)
    ),
    "mean by a factor": lambda: ops.floor(ops.sum(ROWS[:, :41] * 0 + 1, 1) * np.float32(1 / 41)),
    "mean": lambda: ops.floor(ops.sum(ROWS[:, :41] * 0 + 1, 1) / 41),
    "mean of an image": lambda: ops.mean(MASK[:, :, :7, :7] * 0 + 3, (2, 3)).astype("int32"),
    "average pooling": lambda: ops.avg_pool2d(MASK * 0 + 1, 7, 1).astype("int32"),
    "global pooling": lambda: ops.adaptive_avg_pool2d(MASK[:, :, :1, :] * 0 + 7, 1).astype("int32"),
    "reciprocal": lambda: ops.floor(1 / WHOLE * WHOLE),
    "reciprocal's rank": lambda: ops.divide(np.ones((1, 1, 1), "f4"), NEAR * 0 + 2) * NEAR,
    "root": lambda: ops.floor(ops.sqrt(WHOLE * WHOLE)),
    "spelled hsigmoid": lambda: ops.floor(ops.relu6(WHOLE % 7 - 3 + 3) / 6 * 6),
    "hswish": lambda: ops.ceil(ops.hswish(WHOLE % 7 - 3) * 6),
    "standardized": lambda: ops.sign(standardize(WHOLE[:, :7])),
    "mask remapped": lambda: (
        ops.remap(MASK, np.indices((1, 28, 28), "f4")[:0:-1].transpose(1, 2, 3, 0)) > 0
    ),
    "negative zero plus zero": lambda: 1 / (-ROWS + 0),
    "zero plus negative zero": lambda: 1 / (0 + -ROWS),
    "negative zero minus itself": lambda: 1 / (-ROWS - np.float32(-0.0)),
    "negative zero minus zero": lambda: 1 / (-ROWS - 0),
    "negative zero in a slice": lambda: 1 / ops.add_at(ops.zeros((3,)), 1, -ROWS[0, :1] * 0),
    "half negative zero plus zero": lambda: 1 / (-ROWS.astype("float16") + 0),
    "half floored": lambda: ops.floor(HALF),
    "half compared": lambda: HALF < 3,
    "half shifted": lambda: HALF - 1,
    "half sum widened": lambda: (HALF + 1).astype("float32"),
    "half product floored": lambda: ops.floor(HALF * 0.3333 * 3),
    "half as a divisor": lambda: 1 / HALF,
    "half moved and floored": lambda: ops.floor(ops.pad(HALF.reshape(2, 4), [(0, 1), (1, 0)])),
    "half floor division": lambda: WHOLE.astype("float16") // 0.3,
    "bfloat16 floored": lambda: ops.floor(NEAR.astype("bfloat16") + 1).astype("float32"),
}


@pytest.mark.parametrize("name", CASES)
def test_session_and_export_are_bit_exact(name):
    model = mgekit.Model([CASES[name]()])
    feeds = select_used_feeds(model, FEEDS)
    (expected,) = run(model, feeds)
    session = mgekit.Session(model, threads=1)
    np.testing.assert_array_equal(session.run(feeds)[0], expected, strict=True)
    assert session.engines == {"onnxruntime"}
    if "callback" not in name:
        np.testing.assert_array_equal(run_export(model, feeds)[0], expected, strict=True)


def test_insensitive_layer_is_still_optimized(monkeypatch):
    transformed, original = [], winograd._transform_filters
    monkeypatch.setattr(
        winograd, "_transform_filters", lambda *a: transformed.append(a) or original(*a)
    )
    features = ops.relu(build_box_filter(0.3) * 1.5 + 0.25)
    scores = ops.conv2d(features, np.full((1, 128, 1, 1), 0.1, "f4")) + 0.5
    run([scores], FEEDS, "onnxruntime")
    assert len(transformed) == 1
    model = mgekit.Model([scores > 0])
    types = [node.op_type for node in mgekit.to_onnx(model).graph.node]
    assert types == ["Conv", "Relu", "Conv", "Less"]


@pytest.mark.parametrize(
    "build", [lambda: build_box_filter(0.5) * 0.1 + 0.3 + 0.7, lambda: build_row_sums() / 3 + 0.1]
)
def test_exact_option_disables_rounding_changes(build):
    model = mgekit.Model([build()])
    feeds = select_used_feeds(model, FEEDS)
    (expected,) = run(model, feeds)
    assert not np.array_equal(mgekit.Session(model).run(feeds)[0], expected)
    np.testing.assert_array_equal(mgekit.Session(model, exact=True).run(feeds)[0], expected)
    np.testing.assert_array_equal(run_export(model, feeds, exact=True)[0], expected)


def test_operators_with_different_data_are_not_merged():
    @extend.register("ScaledByItsData")
    class ScaledByItsData(extend.Rules):
        def shapes(self, op, x):
            return x.dims

        def kernel(self, op, x):
            return x * (op.data or 1)

    outputs = [extend.apply("ScaledByItsData", [NEAR], data=data) for data in (None, 2, 4)]
    for actual, factor in zip(run(outputs, FEEDS, "onnxruntime"), (1, 2, 4)):
        np.testing.assert_array_equal(actual, FEEDS["near"] * factor)
