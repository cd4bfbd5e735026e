"""Workarounds for MegEngine's loader, and detection of the bugs of its dumper."""

import numpy as np
import pytest

import megengine_reference
import mgekit
from dumps import FIXTURES, save_to_bytes
from harness import run
from mgekit import Model, ops
from mgekit.formats.mge.package.modelfile import ModelFile

FEEDS = {"x": np.arange(12, dtype="float32").reshape(3, 4)}
BOUNDS = (None, -9, -4, -3, -1, 1, 9)


def build_graphs_needing_legalization():
    x = ops.input("x", "float32", (3, 4))
    fixed, spread = ops.relu(x.reshape(2, 6)), ops.broadcast_to(ops.sum(x), (2, 3))
    keys = [slice(a, b, step) for a in BOUNDS for b in BOUNDS for step in (1, -2)]
    return [
        [fixed.reshape(2, 6)],
        [ops.broadcast_to(fixed[:1] + ops.shape_of(x, 0), (1, 6))],
        [ops.broadcast_to(-spread, (2, 3)), ops.reshape(x + 1, ops.shape_of(x + 1))],
        [fixed.reshape(ops.shape_of(fixed * 2))],
        [ops.set_at(fixed, 0, x[0, 0]).reshape(2, 6)],
        [ops.full((40, 40), 1, "int32").astype("float32") + x[0, 0]],
        [ops.concat([x * 1, x + 0, x**1, ops.split(x, 2, 1)[1] * 1], 1)],
        [ops.concat([x[key] for key in keys])],
        [ops.set_at(x, np.s_[-5:], 1.0), ops.add_at(x, np.s_[:, -9:-1], 1.0)],
        [x[-7:, np.int32([0, 2])], ops.mark_dynamic_var(x)[-5:]],
    ]


def test_legalization_preserves_outputs():
    for model in map(Model, build_graphs_needing_legalization()):
        data = save_to_bytes(model)
        assert save_to_bytes(mgekit.load(data)) == data
        for actual, expected in zip(run(mgekit.load(data), FEEDS), run(model, FEEDS), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.megengine
def test_megengine_runs_legalized_graphs():
    runs = [(Model(outputs), FEEDS) for outputs in build_graphs_needing_legalization()]
    for (model, feeds), outcome in zip(runs, megengine_reference.run_in_megengine(runs)):
        assert not isinstance(outcome, str), (model.operators, outcome)
        for actual, expected in zip(outcome, run(model, feeds), strict=True):
            np.testing.assert_array_equal(actual, expected)


def test_shape_dependent_no_op_is_kept():
    x = ops.input("x", "float32", (3, 4))
    model = mgekit.load(save_to_bytes(Model([x.reshape(3, 4), x[-5:]])))
    reshaped, sliced = run(model, {"x": np.ones((6, 2), "float32")})
    assert (reshaped.shape, sliced.shape) == ((3, 4), (5, 2))


@pytest.mark.parametrize(
    ("name", "pattern"),
    [("group_norm", "GroupNorm"), ("instance_norm", "InstanceNorm"), ("isinf", "-inf")],
)
def test_dump_bug_is_reported_in_appended_graph(name, pattern):
    buggy_dump = (FIXTURES / f"{name}.v2.mge").read_bytes()
    data = save_to_bytes(Model(-ops.input("x", "float32", (1,)))) + buggy_dump
    with pytest.warns(UserWarning, match=rf"at 'y' \(#\d+\).*({pattern})"):
        mgekit.load_all(data)
    (problem,) = ModelFile(data, warn=False).find_problems()
    assert problem.startswith("graph 1: at ")


@pytest.mark.filterwarnings("error")
def test_similar_correct_graphs_do_not_warn():
    x = ops.input("x", "float32", (1, 4, 2, 4))
    rows = x.reshape(1, 8, 4)
    layer_norm = (rows - ops.mean(rows, 2, True)).reshape(1, 4, 2, 4) * np.ones(4)
    assert not ModelFile(save_to_bytes(Model([layer_norm, ops.equal(x, np.inf)]))).find_problems()


def test_cached_inference_depends_on_input_values():
    x = ops.input("x", "float32", (6,))
    hidden = ops.mark_dynamic_var(x)
    outputs = [x.reshape(2, 3), x.reshape(3, 2), x[:2], x[:4], -hidden, -ops.mark_dynamic_var(x)]
    outputs += [ops.constant([2.0]) + 1, ops.constant([5.0]) + 1]
    *static, a, b, three, six = mgekit.load(save_to_bytes(Model(outputs))).outputs
    assert [var.shape for var in static] == [(2, 3), (3, 2), (2,), (4,)]
    assert a.dims != b.dims and (three.value, six.value) == (3, 6)
