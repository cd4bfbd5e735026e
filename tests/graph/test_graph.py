import dataclasses
import math

import numpy as np
import pytest
import scipy.special

import mgekit
from harness import run
from mgekit import GraphError, Model, ops, params
from mgekit.graph import registry
from mgekit.graph.rewrite import rewrite
from mgekit.graph.shapes import Symbol, UnknownSize


def test_dtype_equals_numpy_dtype():
    dtype = ops.constant([1.5]).dtype
    assert dtype == np.float32 and np.dtype("float32") == dtype and dtype == "float32"
    assert np.zeros(1, dtype).dtype == np.float32
    assert {np.dtype("float32"): 1}[dtype] == 1
    assert ops.quantized_dtype("qint8", 0.5) != np.int8 != ops.quantized_dtype("qint8", 0.5)


def test_params_are_frozen_and_validated():
    param = params.Pooling(mode="AVERAGE", pad_h=1)
    assert dataclasses.replace(param, pad_h=0) == params.Pooling("AVERAGE")
    assert params.PowC(0.1).exp == float(np.float32(0.1))
    with pytest.raises(dataclasses.FrozenInstanceError):
        param.pad_h = 2
    for invalid_fields in ({"mode": "MEDIAN"}, {"pad_h": -1}, {"pad_h": 0.5}, {"padding": 1}):
        with pytest.raises(GraphError, match=next(iter(invalid_fields))):
            params.Pooling(**invalid_fields)


def test_symbols_track_products_and_reject_comparison():
    n, t = Symbol("n"), Symbol("t")
    assert n * t * 6 // (2 * t) == 3 * n
    assert (n + 1) // 2 == (n + 1) // 2 != (t + 1) // 2
    with pytest.raises(UnknownSize):
        assert n > 0


def test_partly_known_shapes_are_inferred():
    x = ops.input("x", "float32", (Symbol("n"), 6, 4))
    shape = ops.shape_of(x)
    assert x.reshape(shape[0], shape[1] // 2, -1).shape == (None, 3, 8)


def test_graph_error_names_shapes_or_dtypes():
    x = ops.input("x", "float32", (2, 3))
    with pytest.raises(GraphError, match=r"'x' float32\[2, 3\].*float32\[4\].*broadcast"):
        x + np.ones(4)
    with pytest.raises(GraphError, match="does not take float32"):
        x & x
    with pytest.raises(GraphError, match="do not fit int32"):
        ops.constant(2**40)
    with pytest.raises(GraphError, match="neither true nor false"):
        bool(x < 1)


def test_output_names_are_unique():
    x = ops.input("x", "float32", (1,))
    assert Model([x, -x, x]).output_names == ("x", "output1", "x_2")
    with pytest.raises(GraphError, match="two inputs are named 'x'"):
        Model([x + ops.input("x", "float32", (1,))])


def test_var_lookup_rejects_ambiguous_or_unknown_name():
    first, second = ops.parameter([1], "weight"), ops.parameter([2], "weight")
    model = Model({"total": first + second})
    assert model.var("total") is model.outputs[0]
    with pytest.raises(GraphError, match="2 variables are named 'weight'"):
        model.var("weight")
    with pytest.raises(GraphError, match="did you mean 'total'"):
        model.var("totl")


def test_rewrite_copies_only_changed_operators():
    x, other = (ops.input(name, "float32", (size,)) for name, size in (("x", 2), ("y", 5)))
    weight = ops.exp(ops.constant(1.0))
    y = x * weight
    mapping = rewrite([y], {x: other})
    assert mapping[weight] is weight
    assert (mapping[y].shape, y.shape) == ((5,), (2,))


def test_constant_copies_its_array():
    array = np.float32([1])
    constant = ops.constant(array)
    array[0] = 2
    assert constant.value.tolist() == [1]


@pytest.mark.parametrize("backend", ["numpy", "onnxruntime"])
@pytest.mark.parametrize(
    ("name", "reference", "points"),
    [
        ("erf", scipy.special.erf, [-5, -0.31, 0.29, 1e-6, 1, math.inf]),
        ("erfc", scipy.special.erfc, [-3, 0, 0.5, 4, 8]),
        ("erfinv", scipy.special.erfinv, [-1, -0.999999, -0.86, 0, 1e-7, 0.84, 1, 2]),
        ("erfcinv", scipy.special.erfcinv, [0, 1e-30, 1e-9, 0.1, 1, 1.999, 2]),
        ("log1p", np.log1p, [-1, -0.011, 1e-9, 0.009, 5, math.inf]),
        ("expm1", np.expm1, [-100, -1e-9, 1e-4, 3]),
        ("round", lambda x: [0, 1, -3, 8388609], [0.49999997, 0.5, -2.5, 8388609]),
    ],
)
def test_special_functions_match_reference_precision(name, reference, points, backend):
    x = np.float32(points)
    (y,) = run([getattr(ops, name)(ops.input("x", "float32", x.shape))], {"x": x}, backend)
    with np.errstate(divide="ignore"):
        np.testing.assert_allclose(y, reference(x.astype(float)), rtol=1e-5)


def test_export_rejects_out_of_range_opset():
    model = Model([-ops.input("x", "float32", (1,))])
    for opset in (10, 99):
        with pytest.raises(mgekit.UnsupportedError, match=f"opset .* got {opset}"):
            mgekit.to_onnx(model, opset=opset)


@pytest.mark.parametrize("backend", ["numpy", "onnxruntime"])
@pytest.mark.parametrize("shape", [(0, 5), (2, 3, 0, 5)])
def test_matmul_with_empty_inner_dimension_is_zero(shape, backend):
    a, b = ops.input("a", "float32", (2, 3, 4, 0)), ops.input("b", "float32", shape)
    (y,) = run([a @ b], {"a": np.ones(a.shape), "b": np.ones(shape)}, backend)
    np.testing.assert_array_equal(y, np.zeros((2, 3, 4, 5)))


def test_nodes_are_frozen():
    y = ops.input("x", "float32", (2,)) + 1
    for node, field in [(y, "name"), (y, "dtype"), (y.owner, "inputs"), (y.owner, "other")]:
        with pytest.raises(AttributeError, match="immutable"):
            setattr(node, field, None)
        with pytest.raises(AttributeError, match="immutable"):
            delattr(node, field)


@pytest.mark.parametrize("name", ["output_names", "outputs", "inputs", "operators"])
def test_model_rejects_assignment(name):
    model = mgekit.Model({"y": -ops.input("x", "float32", (1,))})
    with pytest.raises(AttributeError, match="immutable"):
        setattr(model, name, ())


@pytest.mark.parametrize("dtype", ["int32", np.int32, "integer"])
def test_dtypes_rule_may_return_a_dtype_specifier(monkeypatch, dtype):
    class RoundToInteger(mgekit.extend.Rules):
        def dtypes(self, op, x):
            return dtype

        def kernel(self, op, x):
            return np.rint(x).astype("int32")

    monkeypatch.setitem(registry.REGISTRY, "RoundToInteger", RoundToInteger())
    x = ops.input("x", "float32", (2,))
    if dtype == "integer":
        with pytest.raises(mgekit.GraphError, match="'integer' is not a dtype"):
            mgekit.extend.apply("RoundToInteger", [x])
    else:
        model = mgekit.Model(mgekit.extend.apply("RoundToInteger", [x]) + 1)
        result = mgekit.Session(model, backend="numpy")(np.float32([1.2, 2.7]))[0]
        np.testing.assert_array_equal(result, np.int32([2, 4]), strict=True)
