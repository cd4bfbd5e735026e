import itertools
import math
import re

import numpy as np
import pytest

import mgekit
import mgekit.megengine as mge
import mgekit.megengine.functional as F
import mgekit.megengine.module as M

X = np.random.default_rng(0).normal(size=(1, 3, 8, 8)).astype("float32")
DYNAMIC_SHAPES = {"x": ["N", 3, "H", "W"]}


def get_line_pattern(forward, offset):
    return re.escape(f"{__file__}:{forward.__code__.co_firstlineno + offset}")


def assert_matches_eager(forward, model, shape):
    x = np.random.default_rng(1).normal(size=shape).astype("float32")
    expected = forward(mge.tensor(x)).numpy()
    np.testing.assert_allclose(mgekit.Session(model).run({"x": x})[0], expected, 1e-4, 1e-5)


def test_variables_and_weights_have_dotted_names():
    net = M.Sequential(M.Sequential(M.Conv2d(3, 4, 1), M.ReLU()), M.MaxPool2d(2))
    model = mgekit.trace(net, {"inp": X})
    assert model.var("0.0.weight").shape == (4, 3, 1, 1)
    assert model.var("0.1").shape == (1, 4, 8, 8)
    assert [var.name for var in model.inputs] == ["inp"]


def test_containers_are_flattened_and_other_arguments_are_passed():
    def forward(batch, gain):
        return {"z": batch["a"] * gain, "b": [batch["b"][0].sum(), None]}

    model = mgekit.trace(forward, {"batch": {"a": X, "b": [X]}, "gain": 2})
    assert [var.name for var in model.inputs] == ["batch.a", "batch.b.0"]
    assert model.output_names == ("b.0", "z")


@pytest.mark.parametrize(
    "forward",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x * float(x.max()),
        lambda x: x * math.tanh(x.max().item()),
        lambda x: x * max(x[0, 0, 0].tolist()),
        lambda x: x * mge.tensor(np.tanh(x)),
        lambda x: x * len(x[x > 0]),
        lambda x: x * sum(1 for _ in range(x[x > 0].shape[0])),
    ],
)
def test_value_specialization_requires_allow_frozen(forward):
    with pytest.raises(mgekit.GraphError, match=get_line_pattern(forward, 0)):
        mgekit.trace(forward, {"x": X})
    with pytest.warns(UserWarning) as caught:
        model = mgekit.trace(forward, {"x": X}, allow_frozen=True)
    assert __file__ in str(caught[0].message)
    expected = forward(mge.tensor(X)).numpy()
    np.testing.assert_allclose(mgekit.Session(model).run({"x": X})[0], expected, 1e-5)


def test_boolean_masks_are_traced_and_weights_are_readable():
    gain = mge.Parameter([2.0])

    def forward(x):
        x[x < -1] = 0
        kept = x[x > 0]
        assert kept.shape[0] == (kept + 1).shape[0]
        return kept * (gain + 1).item() / kept.shape[0] + F.ones(kept.shape)

    assert_matches_eager(forward, mgekit.trace(forward, {"x": X}), X.shape)


def test_state_between_calls_fails_the_check():
    calls = itertools.count(1)
    with pytest.raises(mgekit.RunError, match="differs from the eager call"):
        mgekit.trace(lambda x: x * next(calls), {"x": X})


def test_shape_arithmetic_stays_dynamic():
    def forward(x):
        n, c, h, w = x.shape
        assert h > 2
        x = x[:, :, : h // 2 * 2, : math.ceil(w / 2)] * w**-0.5
        grid = F.arange(x.shape[3]) / (w - 1)
        return (x + grid).reshape(n * c, 2, -1)

    assert_matches_eager(
        forward, mgekit.trace(forward, {"x": X}, shapes=DYNAMIC_SHAPES), (3, 3, 13, 21)
    )


def test_shape_keyed_cache_does_not_specialize_dimensions():
    cache = {}

    def forward(x):
        return x + cache.setdefault(str(x.shape), F.arange(x.shape[3]))

    forward(mge.tensor(X))
    assert_matches_eager(
        forward, mgekit.trace(forward, {"x": X}, shapes=DYNAMIC_SHAPES), (2, 3, 5, 7)
    )


def divide_by_height(x):
    y = F.relu(x)
    return y / math.sqrt(x.shape[2])


def add_numpy_range(x):
    y = F.relu(x)
    return y + mge.tensor(np.arange(x.shape[3]))


@pytest.mark.parametrize("forward", [divide_by_height, add_numpy_range])
def test_specialized_dimension_raises_with_its_line(forward):
    with pytest.raises(mgekit.GraphError, match=get_line_pattern(forward, 2)):
        mgekit.trace(forward, {"x": X}, shapes=DYNAMIC_SHAPES)


def test_static_shape_source_raises_with_its_line():
    def forward(x):
        return x.reshape(1, 192)

    with pytest.raises(
        mgekit.GraphError, match="source itself fails.*" + get_line_pattern(forward, 1)
    ):
        mgekit.trace(forward, {"x": X}, shapes=DYNAMIC_SHAPES)


def test_shapes_must_match_the_example():
    with pytest.raises(mgekit.InputError, match="example of 'x'"):
        mgekit.trace(F.relu, {"x": X}, shapes={"x": [1, 4, "H", "W"]})


def test_builtin_conversions_keep_a_dynamic_dimension():
    def forward(x):
        batch_size = int(x.size / 192) if isinstance(len(x), (int, float)) else 0
        return x.reshape(batch_size, 192) / float(len(x)) * float(x.max().item())

    model = mgekit.trace(forward, {"x": X}, shapes={"x": ["N", 3, 8, 8]})
    assert_matches_eager(forward, model, (5, 3, 8, 8))
    assert not globals().keys() & {"int", "float", "len"}
