"""A 64-bit value that does not fit 32 bits makes the run fail, and any other is exact."""

import numpy as np
import onnxruntime
import pytest

import megengine_reference
import mgekit
from onnx_cases import create_model

#: The input's dtype, the nodes, an input whose results fit, and one whose results do not.
CASES = {
    "add": ("int64", "y = Add(x, x)", [2**30 - 1, -(2**30)], [2**30, 1]),
    "sub": ("int64", "k = Constant<value_int=5>() y = Sub(k, x)", [6 - 2**31], [5 - 2**31]),
    "mul": ("int64", "y = Mul(x, x)", [46340, -3, 4099, 7], [65536, 1, 2, 3]),
    "neg": ("int64", "y = Neg(x)", [2**31 - 1], [-(2**31)]),
    "pow": ("int64", "y = Pow(x, x)", [9, 0, 1], [10, 2]),
    "sum": ("int64", "y = ReduceSum(x)", [2**30, 2**30 - 1], [2**30, 2**30]),
    "mean": ("int64", "y = ReduceMean(x)", [2**20] * 16, [2**28] * 16),
    "product": ("int64", "y = ReduceProd(x)", [2**15, 2**15], [2**16, 2**16]),
    "cumsum": ("int64", "k = Constant<value_int=0>() y = CumSum(x, k)", [3, 4], [2**30] * 3),
    "matmul": ("int64", "y = MatMul(x, x)", [30000, 30001], [40000, 40000]),
    "intermediate": ("int64", "s = Mul(x, x) y = Div(s, x)", [40001], [70000]),
    "shift": ("uint64", 'y = BitShift<direction="LEFT">(x, x)', [26, 3], [32, 3]),
    "cast_unsigned": ("int32", "y = Cast<to=12>(x)", [5], [-5]),
    "cast_float": ("float", "y = Cast<to=7>(x)", [2e9, -2.5], [3e9]),
    "cast_double": ("int32", "d = Cast<to=11>(x) y = Cast<to=6>(d)", [2**24 - 1], [2**24 + 1]),
    "double": ("double", "s = Mul(x, x) y = Sqrt(s)", [2.0**60, np.inf], [2.0**70]),
    "dims": ("float", "n = Shape(x) y = Mul(n, n)", [0] * 46000, [0] * 46341),
    "slice_bound": (
        "float",
        "n = Shape(x) e = Mul(n, n) s = Constant<value_ints=[0]>() y = Slice(x, s, e)",
        [1] * 3,
        [1] * 65536,
    ),
    "positions": (
        "float",
        "n = Size(x) s = Constant<value_int=0>() d = Constant<value_int=1>() r = Range(s, n, d) "
        "k = Constant<value_int=100000001>() y = Mul(r, k)",
        [0] * 22,
        [0] * 23,
    ),
}
NUMPY_DTYPES = {"float": "float32", "double": "float64"}


def import_case(name):
    """Return the model, its valid and overflowing feeds, and ONNX Runtime's valid output."""
    dtype, body, valid, overflowing = CASES[name]
    proto = create_model(f"{dtype}[N] x", body)
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    (expected,) = session.run(None, {"x": np.array(valid, NUMPY_DTYPES.get(dtype, dtype))})
    model = mgekit.from_onnx(proto)
    feeds = [{"x": np.array(x, model.inputs[0].dtype.storage)} for x in (valid, overflowing)]
    return model, *feeds, np.atleast_1d(expected)


@pytest.mark.parametrize("backend", ["numpy", "onnxruntime"])
@pytest.mark.parametrize("name", CASES)
def test_result_is_exact_or_the_run_fails(name, backend):
    model, valid, overflowing, expected = import_case(name)
    session = mgekit.Session(model, backend=backend)
    np.testing.assert_array_equal(session.run(valid)[0], expected)
    with pytest.raises(mgekit.MgekitError, match="values must fit"):
        session.run(overflowing)


@pytest.mark.megengine
def test_megengine_enforces_the_checks():
    cases = [import_case(name) for name in CASES]
    jobs = [(model, feeds) for model, *both_feeds, _ in cases for feeds in both_feeds]
    results = megengine_reference.run_in_megengine(jobs)
    for name, case, valid, overflowing in zip(CASES, cases, results[::2], results[1::2]):
        np.testing.assert_array_equal(valid[0], case[-1], err_msg=f"{name}: {valid}")
        assert isinstance(overflowing, str), name


def test_shape_arithmetic_has_no_check():
    body = (
        "s = Shape(x) n = ReduceProd(s) flat = Reshape(x, n) k = Constant<value_ints=[2]>() "
        "first = Shape<end=1>(x) twice = Mul(first, k) y = Slice(flat, first, twice)"
    )
    model = mgekit.from_onnx(create_model("float[H,W] x", body))
    assert not any("must fit" in (op.name or "") for op in model.operators)


def test_static_dimension_rejects_a_dimension_of_one():
    model = mgekit.from_onnx(create_model("float[N,3] x", "s = Shape(x) y = Expand(x, s)"))
    with pytest.raises(mgekit.MgekitError):
        mgekit.Session(model, backend="numpy")(np.ones((2, 1), np.float32))
