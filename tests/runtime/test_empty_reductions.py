"""As in MegEngine, the mean of no elements is NaN, and their maximum is an error."""

import numpy as np
import pytest

import mgekit
from harness import run_export
from mgekit import ops


@pytest.fixture(params=["numpy", "onnxruntime", "torch", "export"])
def run_on_empty_axis(request):
    """Runs a function on an input of shape (1, 2, 0, 3)."""
    if request.param == "torch":
        pytest.importorskip("torch")

    def run_function(function):
        model = mgekit.Model(function(ops.input("x", "float32", (1, 2, 4, 3))))
        feeds = {"x": np.zeros((1, 2, 0, 3), "float32")}
        if request.param == "export":
            return run_export(model, feeds, shapes={"x": [1, 2, "height", 3]})[0]
        return mgekit.Session(model, backend=request.param).run(feeds)[0]

    return run_function


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ops.mean(x, 2),
        lambda x: ops.mean(x[0]),
        lambda x: ops.mean(ops.cond_take(x > 0, x)[0]),
    ],
    ids=["axis", "all", "data-dependent"],
)
def test_mean_is_nan(run_on_empty_axis, function):
    result = run_on_empty_axis(function)
    assert result.size and np.isnan(result).all()


def test_spatial_mean_is_nan():
    x = ops.input("x", "float32", (1, 2, 4, 3))
    model = mgekit.Model(ops.mean(ops.mean(x, 3, keepdims=True), 2, keepdims=True))
    (actual,) = mgekit.Session(model)(np.zeros((1, 2, 0, 3), "float32"))
    np.testing.assert_array_equal(actual, np.full((1, 2, 1, 1), np.nan, "float32"), strict=True)


def test_mean_over_another_axis_is_empty(run_on_empty_axis):
    assert run_on_empty_axis(lambda x: ops.max(ops.mean(x, 3), 1)).shape == (1, 0)


@pytest.mark.parametrize("function", [ops.max, ops.min, ops.argmax])
def test_extremum_raises(run_on_empty_axis, function):
    with pytest.raises(Exception, match=r"Reduce|Argmax|ONNXRuntimeError"):
        run_on_empty_axis(lambda x: function(x, 2))
