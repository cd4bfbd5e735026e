"""The converters for older runtimes compute the same outputs with older operators."""

import numpy as np
import pytest

import megengine_reference
import mgekit
from dumps import save_to_bytes
from harness import run
from mgekit import Model, Operator, ops, params
from mgekit.dtypes import BOOL
from mgekit.graph.nodes import apply
from mgekit.operators.core.elemwise import MODES

# The modes after COND_LT_MOV in the enum are the newer ones.
ALL_MODES = params.Elemwise._field_types["mode"]
NEW_MODES = ALL_MODES[ALL_MODES.index("COND_LT_MOV") :]
POINTS = np.float32([0, 1e-20, 1e-4, 0.5, 1, 1.001, 3, 6, 20, 80, 1e10, 1e30, np.inf])
POINTS = np.concatenate([POINTS, -POINTS])


def downgrade_outputs(outputs):
    model = Model(outputs)
    result = mgekit.load(save_to_bytes(model, "v0", compatible=True))
    assert not {op.param.mode for op in result.operators if op.type == "Elemwise"} & {*NEW_MODES}
    return model, result


def assert_same_outputs(model, result, feeds):
    for actual, expected in zip(run(result, feeds), run(model, feeds), strict=True):
        np.testing.assert_allclose(actual, expected, 1e-5, 1e-30, strict=True)


def build_mode_case(mode):
    arity = MODES[mode].arity
    grid = np.meshgrid(*[POINTS if arity == 1 else np.float32([-4, -1, 0, 0.5, 2, 7])] * arity)
    feeds = {f"x{i}": values.ravel() for i, values in enumerate(grid)}
    inputs = [ops.input(name, "float32", values.shape) for name, values in feeds.items()]
    return Operator("Elemwise", inputs, [params.Elemwise(mode)], names=["y"]).output, feeds


@pytest.mark.parametrize("mode", NEW_MODES)
def test_downgraded_elemwise_mode_preserves_outputs(mode):
    y, feeds = build_mode_case(mode)
    model, result = downgrade_outputs(y)
    assert result.outputs[0].name == "y"
    assert_same_outputs(model, result, feeds)


@pytest.mark.filterwarnings("error")
def test_clip_sign_and_isinf_avoid_megengine_converter_bugs():
    x = ops.input("x", "float32", (4,))
    is_inf = apply("ElemwiseMultiType", [x], params.ElemwiseMultiType("ISINF"), dtype=BOOL)
    _, result = downgrade_outputs([ops.clip(x, -1, 2), ops.sign(x), is_inf])
    assert "ElemwiseMultiType" not in {op.type for op in result.operators}
    actual = [y.tolist() for y in run(result, {"x": np.float32([-np.inf, -0.5, 1, 3])})]
    assert actual == [[-1, -0.5, 1, 2], [-1, -1, 1, 1], [True, False, False, False]]


def build_layers():
    x = ops.input("x", "float32", (2, 4, 3, 3))
    weights = [ops.constant(np.float32([1, 2, 3, 4]) * sign) for sign in (1, -1)]
    norm = apply("GroupNorm", [x, *weights], params.GroupNorm(affine=True, group=2))
    return [norm, apply("Softmax", [x], params.Softmax(1)), apply("Where", [x < 0, x, -x])]


def test_downgraded_layers_accept_other_shapes():
    model, result = downgrade_outputs(build_layers())
    assert not {"GroupNorm", "Softmax", "Where"} & {op.type for op in result.operators}
    x = np.random.default_rng(0).normal(size=(3, 4, 2, 5)).astype("float32")
    for actual, expected in zip(run(result, {"x": x}), run(model, {"x": x}), strict=True):
        np.testing.assert_allclose(actual, expected, 1e-5, 1e-5)


def test_downgraded_dropout_preserves_mean_and_rejects_mask():
    x = ops.input("x", "float32", (4000,))
    op = Operator("Dropout", [x], [params.Dropout(0.75, seed=1)], names=["y", "mask"])
    _, result = downgrade_outputs(op.output)
    assert "Dropout" not in {op.type for op in result.operators}
    (y,) = run(result, {"x": np.ones(4000, "float32")})
    assert set(y.tolist()) == {0, 4} and abs(y.mean() - 1) < 0.15
    with pytest.raises(mgekit.UnsupportedError, match="mask"):
        downgrade_outputs(op.outputs)


@pytest.mark.megengine
def test_megengine_runs_downgraded_graphs():
    jobs = [(downgrade_outputs(y)[1], feeds) for y, feeds in map(build_mode_case, NEW_MODES)]
    jobs.append(
        (
            downgrade_outputs(build_layers())[1],
            {"x": np.sin(np.arange(72, dtype="f4")).reshape(2, 4, 3, 3)},
        )
    )
    for name, job, outcome in zip(
        [*NEW_MODES, "layers"], jobs, megengine_reference.run_in_megengine(jobs, True, "v0")
    ):
        assert not isinstance(outcome, str), f"{name}: {outcome}"
        for actual, expected in zip(outcome, run(*job), strict=True):
            np.testing.assert_allclose(actual, expected, 1e-4, 1e-5, err_msg=name)
