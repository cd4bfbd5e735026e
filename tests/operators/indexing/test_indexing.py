"""Indexing, sorting and matrices compared with NumPy, and edge cases that random cases miss."""

import numpy as np
import pytest

import mgekit
from harness import run
from mgekit import ops, params
from mgekit.graph.nodes import Operator, apply

X = np.arange(120, dtype="float32").reshape(2, 3, 4, 5)
MASK = X[0, :, :, 0] % 3 == 0
all_backends = pytest.mark.parametrize("backend", ["numpy", "onnxruntime"])


def run_on_inputs(build_outputs, *arrays, backend):
    """Pass the arrays as inputs, so that nothing is constant-folded."""
    feeds = {f"x{i}": np.asarray(array) for i, array in enumerate(arrays)}
    model = mgekit.Model(build_outputs(*(ops.input(k, x.dtype, x.shape) for k, x in feeds.items())))
    session = mgekit.Session(model, backend=backend, threads=1)
    results = session.run({var.name: feeds[var.name] for var in model.inputs})
    assert not session.fallbacks
    return results


def to_int32(*values):
    return np.array(values, "int32")


KEYS = [
    np.s_[:, -9::-1],
    np.s_[:, 9:-9:-2, -4::-1],
    np.s_[[1]],
    np.s_[[]],
    np.s_[:, [2, 0], 1],
    np.s_[0, :, [3, 1]],
    np.s_[:, [0, 1], None, [1, 2]],
    np.s_[None, ..., [[0], [-1]], [1, 2]],
    np.s_[:, [0, 1], ..., [1, 2], :],
    np.s_[::-1, MASK],
    np.s_[1, MASK, 1:],
    np.s_[[True, False], None],
    np.s_[X > 50],
    np.s_[X < 0],
    np.s_[1, None, 2, 3, 4],
    np.s_[None, 1:, None, -1],
]


@all_backends
@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
def test_keys_match_numpy_semantics(key, backend):
    value = -np.arange(X[key].size, dtype="float32").reshape(X[key].shape)
    replaced, added = X.copy(), X.copy()
    replaced[key] = value
    added[key] += value

    def build_outputs(x, value):
        return [x[key], ops.set_at(x, key, value), ops.add_at(x, key, value)]

    for actual, expected in zip(
        run_on_inputs(build_outputs, X, value, backend=backend), (X[key], replaced, added)
    ):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_one_element_variable_is_scalar_index_except_in_take():
    x, index = ops.constant(X), ops.input("i", "int32", (1,))
    assert (x[index].shape, ops.take(x, index, 0).shape) == ((3, 4, 5), (1, 3, 4, 5))


def test_embedding_exports_as_gather_and_arange_as_range():
    ids = ops.input("ids", "int32", (2, 3))
    table = ops.parameter(X.reshape(30, 4), "table")

    def get_node_types(y):
        proto = mgekit.to_onnx(mgekit.Model(y), shapes={"ids": ["N", "T"]})
        return [node.op_type for node in proto.graph.node]

    assert get_node_types(table[ids]) == ["Gather"]
    assert "CumSum" not in get_node_types(ops.arange(ops.shape_of(ids, 1)))


@all_backends
def test_arange_handles_large_empty_and_descending_ranges(backend):
    def build_outputs(n):
        return [ops.arange(n, n + 3), ops.arange(n, 0), ops.arange(1, 0, -0.3), ops.arange(n - n)]

    beyond_float32, none, down, zero = run_on_inputs(
        build_outputs, to_int32(2**30 + 1), backend=backend
    )
    assert (beyond_float32 - 2**30).tolist() == [1, 2, 3]
    assert none.shape == zero.shape == (0,)
    np.testing.assert_allclose(down, np.arange(1, 0, -0.3), atol=1e-6)


OUT_OF_RANGE = {
    "take": lambda x, i: ops.take(x, i + 4, 1),
    "two arrays": lambda x, i: x[i, i + 4],
    "from the end": lambda x, i: x[i - 4, i],
    "add_at": lambda x, i: ops.add_at(x, i + 3, 1),
    "set_at": lambda x, i: ops.set_at(x, (i, i + 4), 1),
    "one_hot": lambda x, i: ops.one_hot(i, 1),
    "negative one_hot": lambda x, i: ops.one_hot(i - 1, 4),
    "negative remap": lambda x, i: apply("IndexingRemap", [x, i[None] - 1], params.IndexingRemap()),
}


@all_backends
@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_out_of_range_index_raises(name, backend):
    with pytest.raises(mgekit.RunError, match=r"out of (range|bounds)"):
        run_on_inputs(OUT_OF_RANGE[name], X[0, :, :, 0], to_int32(0, 1), backend=backend)


@pytest.mark.parametrize(
    ("build_outputs", "message"),
    [
        (lambda x: x[[2]], "out of range"),
        (lambda x: x[[0.5]], "integer or bool dtype"),
        (lambda x: x[MASK], "the shapes of the mask"),
        (lambda x: x[..., 0, ...], "only one"),
        (lambda x: ops.set_at(x, [0], np.ones(4)), "does not broadcast"),
        (lambda x: ops.pad(x, [(2, 0)], "reflect"), "dimension of at least 3, got 2"),
        (lambda x: ops.pad(x, [(-1, 0)]), "non-negative integers"),
        (lambda x: ops.argmax(x[:0], 0), "empty"),
        (lambda x: ops.diag(x[0, 0], 5), "k must select a diagonal"),
        (lambda x: ops.matinv(x), "row and column counts"),
        (lambda x: ops.dropout(x, 1.5), "drop_prob must be in"),
    ],
)
def test_invalid_arguments_raise_at_build_time(build_outputs, message):
    with pytest.raises(mgekit.GraphError, match=message):
        build_outputs(ops.input("x", "float32", X.shape))


@all_backends
def test_sorting_orders_ties_and_nan(backend):
    def build_outputs(x):
        orders = [ops.argsort(x), ops.argsort(x, True), ops.topk(x, 4, True)[1]]
        return [*orders, ops.argmax(x), ops.argmin(x), ops.argmax(x[::2]), ops.sort(x)[0]]

    x = np.array([2, np.nan, 1, np.nan, 2, 1], "float32")
    *positions, values = run_on_inputs(build_outputs, x, backend=backend)
    up = [2, 5, 0, 4, 1, 3]
    assert [y.tolist() for y in positions] == [up, up[::-1], up[:1:-1], [3], [3], [0]]
    np.testing.assert_array_equal(values, np.sort(x))
    assert run_on_inputs(ops.argmax, to_int32(2**30, 2**30 + 1), backend=backend)[0] == 1


@all_backends
@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_operators_accept_empty_tensors(shape, backend):
    def build_outputs(x):
        same = [*ops.sort(x), ops.cumsum(x, 1), ops.roll(x, 1, 1), ops.dropout(x, 0.5)]
        same += [ops.random_shuffle(x), ops.random_poisson(x), ops.set_at(x, x > 0, 1)]
        return [*same, x[x > 0], ops.diag(x), ops.topk(x, 5)[0], ops.pad(x, 1, constant_value=2)]

    *empty, padded = run_on_inputs(build_outputs, np.zeros(shape, "float32"), backend=backend)
    assert [y.shape for y in empty] == [shape] * 8 + [(0,), (0,), shape]
    np.testing.assert_array_equal(padded, np.full(np.add(shape, 2), 2))


@all_backends
def test_matinv_handles_scaled_and_singular_matrices(backend):
    scaled = np.array([[[0, 1e-12], [1e12, 1]], [[np.nan, 0], [0, 1]]], "float32")
    (y,) = run_on_inputs(ops.matinv, scaled, backend=backend)
    np.testing.assert_allclose(y, [[[-1, 1e-12], [1e12, 0]], np.full((2, 2), np.nan)], 1e-6)
    for singular in (np.zeros((2, 2)), np.arange(1, 10).reshape(3, 3)):
        with pytest.raises(mgekit.RunError, match=r"(?i)singular"):
            run_on_inputs(ops.matinv, singular.astype("float32"), backend=backend)


@all_backends
def test_check_non_finite_scales_only_finite_elements(backend):
    def build_outputs(x):
        return Operator("CheckNonFinite", [x], [params.CheckNonFinite(-2)]).outputs

    scaled, flag = run_on_inputs(build_outputs, np.float32([3, np.inf]), backend=backend)
    assert (scaled.tolist(), flag.tolist()) == ([-6, np.inf], [1])


def test_full_svd_reconstructs_input():
    x = X[0, 0, :3]
    u, s, vt = run(list(ops.svd(x, full_matrices=True)))
    np.testing.assert_allclose(u * s @ vt[:3], x, atol=1e-4)
    np.testing.assert_allclose(vt @ vt.T, np.eye(5), atol=1e-5)


@all_backends
def test_operators_missing_from_megengine_1_13_match_numpy(backend):
    def build_outputs(a, b, non_finite, table):
        return [
            apply("Cross", [a, b], params.Cross(1, 0, 0)),
            apply("NonZero", [a], params.Empty()),
            apply("Where", [a > 1, a, a * np.inf], params.Empty()),
            *Operator("WhereBackward", [a, a > 1], [params.Empty()]).outputs,
            *(apply("CheckHasInf", [x], params.Empty()) for x in (non_finite, non_finite[:1])),
            apply("ParamPackConcat", [a, non_finite, table], params.Empty()),
        ]

    a, b = np.array([[0, 2, 1e-7], [4, 0, -1]], "float32"), X[0, 0, :3, :2]
    non_finite, table = np.array([np.nan, -np.inf], "float32"), to_int32(0, 0, 0, 1, 1, 3, -1, 1)
    expected_outputs = [np.cross(a, b, 1, 0, 0), [[0, 1, 1], [1, 0, 2]]]
    expected_outputs += [[[np.nan, 2, np.inf], [4, np.nan, -np.inf]], a * (a > 1), a * (a <= 1)]
    expected_outputs += [[1], [0], [2, 4, 0, -np.inf]]
    for actual, expected in zip(
        run_on_inputs(build_outputs, a, b, non_finite, table, backend=backend),
        expected_outputs,
        strict=True,
    ):
        np.testing.assert_allclose(actual, expected, 1e-6)
