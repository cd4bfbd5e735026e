"""Random operators. Every operator is seeded, so each statistical test is deterministic."""

import itertools

import numpy as np
import pytest
from scipy import stats

import mgekit
from harness import run
from mgekit import ops, params
from mgekit.graph.nodes import apply

pytestmark = pytest.mark.parametrize("backend", ["numpy", "onnxruntime"])
COUNT = 20_000
SIGNIFICANCE_LEVEL = 1e-4


def create_session(outputs, backend):
    return mgekit.Session(mgekit.Model(outputs), backend=backend, threads=1)


def draw_samples(build_outputs, value, backend):
    """Run `build_outputs` on an input with the given `value`."""
    value = np.asarray(value, "float32")
    session = create_session(build_outputs(ops.input("x", "float32", value.shape)), backend)
    results = session.run({"x": value})
    assert not session.fallbacks
    return results


def build_exponential(rate):
    return apply("ExponentialRNG", [rate], params.ExponentialRNG(1))


CONTINUOUS = [
    (lambda x: ops.random_uniform(ops.shape_of(x), -1, 3, seed=1), 0, stats.uniform(-1, 4)),
    (lambda x: ops.random_normal(ops.shape_of(x), 2, 3, seed=1), 0, stats.norm(2, 3)),
    (build_exponential, 4, stats.expon(scale=0.25)),
    *(
        (lambda x: ops.random_gamma(x, 2, seed=1), k, stats.gamma(k, scale=2))
        for k in (0.2, 1, 7.5, 1e6)
    ),
    *((lambda x: ops.random_beta(x, 3, seed=1), a, stats.beta(a, 3)) for a in (0.3, 20)),
]


@pytest.mark.parametrize(("build_outputs", "parameter", "distribution"), CONTINUOUS)
def test_continuous_distributions_pass_ks_test(build_outputs, parameter, distribution, backend):
    (draws,) = draw_samples(build_outputs, np.full(COUNT, parameter), backend)
    assert stats.kstest(draws, distribution.cdf).pvalue > SIGNIFICANCE_LEVEL


def test_poisson_passes_chi_square_test(backend):
    rates = [0, 0.3, 9.9, 10, 45, 1e6]
    (draws,) = draw_samples(
        lambda x: ops.random_poisson(x, seed=1), np.tile(rates, (COUNT, 1)), backend
    )
    assert not draws[:, 0].any()
    assert (draws == draws.round()).all()
    for rate, column in zip(rates[1:], draws.T[1:]):
        edges = np.unique(stats.poisson.ppf(np.linspace(0.01, 0.99, 30), rate))
        probabilities = np.diff([0, *stats.poisson.cdf(edges, rate), 1])
        counts = np.bincount(np.searchsorted(edges, column), minlength=len(probabilities))
        assert stats.chisquare(counts, probabilities * COUNT).pvalue > SIGNIFICANCE_LEVEL


@pytest.mark.parametrize("replacement", [True, False])
def test_multinomial_passes_chi_square_test(replacement, backend):
    weights, param = np.array([1, 0, 3, 4]), params.MultinomialRNG(1, 2, replacement)
    (draws,) = draw_samples(
        lambda x: apply("MultinomialRNG", [x], param), np.tile(weights, (COUNT, 1)), backend
    )
    p = weights / weights.sum()
    probabilities = np.outer(p, p) if replacement else np.outer(p / (1 - p), p) * (1 - np.eye(4))
    counts, probabilities = np.bincount(draws @ [4, 1], minlength=16), probabilities.ravel()
    assert not counts[probabilities == 0].any()
    assert (
        stats.chisquare(counts[probabilities > 0], probabilities[probabilities > 0] * COUNT).pvalue
        > SIGNIFICANCE_LEVEL
    )


def test_permutations_are_uniform(backend):
    outputs = [ops.random_permutation(3, seed=1), ops.random_shuffle(np.arange(3), seed=1)]
    session = create_session(outputs, backend)
    orders = list(itertools.permutations(range(3)))
    for draws in zip(*(session.run() for _ in range(600))):
        counts = np.bincount([orders.index(tuple(order)) for order in draws], minlength=6)
        assert stats.chisquare(counts).pvalue > SIGNIFICANCE_LEVEL


def test_dropout_and_gradient_share_mask(backend):
    def build_outputs(x):
        y = ops.dropout(x, 0.25, seed=1)
        return [y, *mgekit.grad(y, [x]), *(ops.dropout(x, p, seed=1) for p in (0, 1))]

    y, dx, everything, nothing = draw_samples(build_outputs, np.full((COUNT // 2, 2), 3), backend)
    np.testing.assert_allclose(np.unique(y), [0, 4])
    np.testing.assert_allclose(dx * 3, y)
    assert stats.binomtest(int((y == 0).sum()), COUNT, 0.25).pvalue > SIGNIFICANCE_LEVEL
    assert (everything == 3).all() and not nothing.any()


def test_shuffle_gradient_uses_same_permutation(backend):
    def build_outputs(x):
        y = ops.random_shuffle(x, seed=1)
        return [y, *mgekit.grad(y * y, [x])]

    x = np.arange(24).reshape(6, 2, 2)
    y, dx = draw_samples(build_outputs, x, backend)
    np.testing.assert_array_equal(y[np.argsort(y[:, 0, 0])], x)
    np.testing.assert_array_equal(dx, 2 * x)


@pytest.mark.parametrize(
    "build_outputs",
    [
        lambda x, seed: ops.random_uniform(ops.shape_of(x), seed=seed),
        lambda x, seed: ops.random_normal(ops.shape_of(x), seed=seed),
        lambda x, seed: ops.random_gamma(x, seed=seed),
        lambda x, seed: ops.random_poisson(x * 9, seed=seed),
        lambda x, seed: ops.dropout(x, 0.5, seed=seed),
    ],
)
def test_samples_differ_between_runs_and_repeat_across_sessions(build_outputs, backend):
    def draw_sequence(seed):
        x = ops.input("x", "float32", (64,))
        session = create_session([build_outputs(x, seed), build_outputs(x, seed)], backend)
        runs = [session.run({"x": np.ones(size, "float32")}) for size in (64, 64, 65, 66, 64, 67)]
        return [tuple(y[:64]) for results in runs for y in results]

    first = draw_sequence(2**63 + 1)
    assert first == draw_sequence(2**63 + 1)
    assert len({*first, *draw_sequence(2**63 + 2)}) == 2 * len(first)


@pytest.mark.parametrize("value", [-1, np.nan, np.inf])
@pytest.mark.parametrize("build_outputs", [ops.random_gamma, ops.random_poisson])
def test_out_of_range_parameter_raises(build_outputs, value, backend):
    with pytest.raises(mgekit.RunError, match="positive and finite"):
        run(
            [build_outputs(ops.input("x", "float32", (2,)))], {"x": np.float32([1, value])}, backend
        )


def test_samples_differ_across_shapes_and_partitions(backend):
    x = ops.input("x", "float32", (1, 8))
    first = x + ops.random_uniform((1, 8), seed=7)
    seen = ops.callback_injector(lambda array: None, x)
    model = mgekit.Model([first, seen + ops.random_uniform(ops.shape_of(seen), seed=7)])

    def collect_samples():
        session = mgekit.Session(model, backend=backend)
        runs = [session(np.zeros((rows, 8))) for rows in (1, 1, 2, 3, 4, 5)]
        return [tuple(y[0]) for results in runs for y in results]

    assert len(set(collect_samples())) == 12
    assert collect_samples() == collect_samples()
