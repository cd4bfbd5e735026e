from pathlib import Path

import numpy as np
import pytest

import megengine_reference
import mgekit
from harness import run
from loops import create_scalar_input, to_lists
from mgekit import GraphError, Model, ops

DIGITS = Path(__file__).parents[2] / "examples" / "digits"


def set_name(x, name):
    return x.owner.copy(names=[name]).output


def build_small_model():
    hidden = set_name(create_scalar_input("x") * ops.parameter([3.0], "w"), "hidden")
    return Model({"y": hidden + create_scalar_input("b")})


def run_scalar_model(model, **feeds):
    return [y.item() for y in run(model, {"x": [2.0], "b": [1.0], **feeds})]


def get_input_names(model):
    return [x.name for x in model.inputs]


def test_replace_substitutes_variables_and_operators():
    model = build_small_model()
    x, b, hidden = model.var("x"), model.var("b"), model.var("hidden")
    for replacements, expected in [
        ({"w": [5]}, 11),
        ({"hidden": "x"}, 3),
        ({x: x * 10}, 61),
        ({x: b, b: x}, 5),
        ({x: b * 2, b: x * 2}, 10),
        ({hidden: hidden * 10, "w": [5]}, 101),
        ({"y": -hidden, "w": [5]}, -10),
        ({hidden.owner: (x - 7).owner}, -4),
        ({hidden.owner: [100]}, 101),
    ]:
        edited = mgekit.replace(model, replacements)
        assert (run_scalar_model(edited), edited.output_names) == ([expected], ("y",))
    assert run_scalar_model(model) == [7]


def test_replace_shares_weights_and_preserves_parameters():
    model = build_small_model()
    edited = mgekit.replace(model, {"x": create_scalar_input("z")})
    assert edited.var("w").value is model.var("w").value
    weight = mgekit.replace(model, {"w": np.ones(1)}).var("w")
    assert (weight.owner.type, weight.dtype) == ("SharedDeviceTensor", "float32")


def test_replace_skips_shape_inference_of_dead_operators():
    x = ops.input("x", "float32", (2,))
    y = x + np.ones(2)
    wide = ops.input("wide", "float32", (3,))
    assert mgekit.replace(Model([y, -x]), {x: wide, y: wide}).outputs[1].shape == (3,)


def test_extract_returns_subgraph():
    model = build_small_model()
    head = mgekit.extract(model, outputs="hidden")
    assert (get_input_names(head), head.output_names, run_scalar_model(head)) == (
        ["x"],
        ("hidden",),
        [6],
    )
    tail = mgekit.extract(model, inputs=["hidden", "b"])
    assert (get_input_names(tail), run_scalar_model(tail, hidden=[9.0])) == (["hidden", "b"], [10])
    both = mgekit.extract(model, inputs={"in": "x"}, outputs={"a": "y", "c": model.var("hidden")})
    assert (get_input_names(both), both.output_names) == (["b", "in"], ("a", "c"))
    assert run_scalar_model(both, **{"in": [1.0]}) == [4, 3]


def test_extract_accepts_unnamed_input_with_unknown_shape():
    x = ops.input("x", "float32", (4,))
    positive = x[x > 0]
    tail = mgekit.extract(Model(ops.sum(positive)), inputs=[positive])
    assert to_lists(run(tail, {"input0": np.ones(7)})) == [[7]]


def test_rename_survives_save_and_load(tmp_path):
    names = {"x": "b", "b": "x", "y": "out", "w": "weight", "hidden": "inner"}
    mgekit.save(mgekit.rename(build_small_model(), names), tmp_path / "a.mge")
    model = mgekit.load(tmp_path / "a.mge")
    assert (get_input_names(model), model.output_names, run_scalar_model(model)) == (
        ["b", "x"],
        ("out",),
        [5],
    )
    assert model.var("inner").owner.inputs[1] is model.var("weight")


def test_join_connects_outputs_to_inputs():
    first = Model({"x": create_scalar_input("raw") / 255})
    assert run_scalar_model(mgekit.join(first, build_small_model()), raw=[255.0]) == [4]
    assert run_scalar_model(mgekit.join(first, build_small_model(), {"b": "x"}), raw=[510.0]) == [8]
    assert run_scalar_model(
        mgekit.join(build_small_model(), Model(-create_scalar_input("other")))
    ) == [-7]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: mgekit.replace(m, {"hiden": 1}), "did you mean 'hidden'"),
        (
            lambda m: mgekit.replace(m, {create_scalar_input("x"): 1}),
            "not a variable of this model",
        ),
        (lambda m: mgekit.replace(m, {"x": 1, m.var("x"): 2}), "twice"),
        (lambda m: mgekit.replace(m, {"x": [1, 2], "w": [1, 2, 3]}), "broadcast"),
        (lambda m: mgekit.replace(m, {m.var("x").owner: [1, 2]}), "1 outputs, got 2"),
        (lambda m: mgekit.extract(m, inputs=["b"], outputs=["hidden"]), "do not depend on 'b'"),
        (lambda m: mgekit.rename(m, {"x": "b"}), "two inputs"),
        (lambda m: mgekit.join(m, build_small_model()), "links= is required"),
        (lambda m: mgekit.join(m, Model(create_scalar_input("i", "int32") + 1)), "cannot feed"),
        (lambda m: mgekit.with_shapes(m, {"z": (1,)}), "no input 'z'"),
        (lambda m: mgekit.with_shapes(m, {"x": (1, 2)}), "cannot have the shape"),
        (lambda m: mgekit.with_shapes(m, batch=0), "cannot have the shape"),
    ],
)
def test_invalid_edit_raises_graph_error(edit, message):
    with pytest.raises(GraphError, match=message):
        edit(build_small_model())


def shuffle_channels(x, n):
    return x.reshape(n, 2, 3, 4).transpose(0, 2, 1, 3).reshape(n, 6, 4)


@pytest.mark.megengine
def test_megengine_runs_edited_network():
    model = mgekit.load(DIGITS / "digits.mge")
    model = mgekit.replace(model, {"net.classify.bias": np.arange(10)})
    model = mgekit.extract(model, outputs=["scores", "net.Pooling[1]"])
    model = mgekit.join(Model(ops.input("raw", "uint8", (1, 1, 8, 8)) / 16), model)
    model = mgekit.with_shapes(mgekit.rename(model, {"raw": "pixels"}), batch=3)
    static_model = mgekit.with_shapes(
        Model(shuffle_channels(ops.input("x", "float32", (1, 6, 4)), 1)), batch=2
    )
    rng = np.random.default_rng(0)
    feeds = {"pixels": rng.integers(17, size=(3, 1, 8, 8), dtype="uint8")}
    feeds["x"] = rng.random((2, 6, 4), "float32")
    jobs = [(model, feeds), (static_model, feeds)]
    for job, results in zip(jobs, megengine_reference.run_in_megengine(jobs)):
        for actual, expected in zip(results, run(*job), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)
