"""Tests of softmax, normalization, recurrent networks and attention beyond the random cases."""

import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from scipy import special

import mgekit
from cases import sequences
from harness import CASES, CaseContext, assert_gradient, run
from mgekit import ops, params
from mgekit.graph.nodes import Operator, apply

BACKENDS = pytest.mark.parametrize("backend", ["numpy", "onnxruntime"])


def create_trial(seed=0):
    return CaseContext(np.random.default_rng(seed))


def get_node_types(outputs, **options):
    return [node.op_type for node in mgekit.to_onnx(mgekit.Model(outputs), **options).graph.node]


@BACKENDS
def test_softmax_family_is_stable_for_extreme_scores(backend):
    t = create_trial()
    scores = np.float32([[1e4, 0, -1e4], [-np.inf, 2, 3], [-1e4, -1e4, -1e4]])
    x, negative_infinities = t.feed(scores), t.feed(np.float32([-np.inf, -np.inf]))
    outputs = [
        ops.softmax(x),
        ops.logsoftmax(x),
        ops.logsumexp(x, 1),
        ops.logsumexp(negative_infinities),
    ]
    expected = [f(scores, 1) for f in (special.softmax, special.log_softmax, special.logsumexp)]
    for actual, expected_output in zip(run(outputs, t.feeds, backend), [*expected, [-np.inf]]):
        np.testing.assert_allclose(actual, expected_output, 1e-6, 1e-6)


@BACKENDS
def test_cross_entropy_matches_scipy(backend):
    t = create_trial()
    scores, labels = t.input((2, 4, 3)), t.input((2, 3), "int32", 0, 3)
    logs = special.log_softmax(t.feeds["x0"], 1)
    losses = -np.take_along_axis(logs, t.feeds["x1"][:, None], 1)[:, 0]
    outputs = [
        ops.cross_entropy(scores, labels, reduction="none"),
        ops.cross_entropy(ops.softmax(scores, 1), labels, with_logits=False, reduction="sum"),
        ops.cross_entropy(scores, labels, label_smooth=0.1),
    ]
    expected = [losses, losses.sum(), 0.9 * losses.mean() - 0.1 * logs.mean()]
    for actual, expected_output in zip(run(outputs, t.feeds, backend), expected):
        np.testing.assert_allclose(actual, expected_output, 1e-5)
    assert_gradient(mgekit.Model(outputs), t.feeds, backend)


def build_norms(x):
    return [
        ops.layer_norm(x, x.shape[1:]),
        ops.group_norm(x, 1),
        ops.instance_norm(x),
        ops.batch_norm(x, training=True),
    ]


@BACKENDS
def test_norms_are_accurate_far_from_zero(backend):
    t = create_trial()
    x = t.input((2, 3, 8, 8), low=999, high=1001)
    exact = t.feeds["x0"].astype("float64")
    axes = [(1, 2, 3), (1, 2, 3), (2, 3), (0, 2, 3)]
    for actual, axis in zip(run(build_norms(x), t.feeds, backend), axes):
        deviation = exact - exact.mean(axis, keepdims=True)
        expected = deviation / np.sqrt(exact.var(axis, keepdims=True) + 1e-5)
        np.testing.assert_allclose(actual, expected, atol=2e-3)


@BACKENDS
def test_empty_batch_produces_empty_outputs(backend):
    x = ops.input("x", "float32", (2, 4, 3, 3))
    outputs = [*build_norms(x), ops.softmax(x, 1), ops.batch_norm(x, np.zeros(4), np.ones(4))]
    session = mgekit.Session(mgekit.Model(outputs), backend=backend)
    results = session.run({"x": np.zeros((0, 4, 3, 3), "float32")})
    assert {y.shape for y in results} == {(0, 4, 3, 3)}
    assert not session.fallbacks


@BACKENDS
def test_batch_norm_runs_start_from_stored_statistics(backend):
    t = create_trial()
    y = ops.batch_norm(t.input((4, 2, 3, 3)), [0, 0], [1, 1], training=True, momentum=0.75)
    session, x = mgekit.Session(mgekit.Model(y.owner.outputs[:2]), backend=backend), t.feeds["x0"]
    for _ in range(2):
        mean, variance = session.run(t.feeds)
        np.testing.assert_allclose(mean.ravel(), 0.25 * x.mean((0, 2, 3)), 1e-5)
        np.testing.assert_allclose(variance.ravel(), 0.75 + 0.25 * x.var((0, 2, 3), ddof=1), 1e-5)


def test_general_norm_normalizes_all_axes():
    t = create_trial()
    y = apply("GeneralNorm", [t.input((2, 3))], params.GeneralNorm(False, 0, 0, 2))
    x = t.feeds["x0"]
    np.testing.assert_allclose(run([y], t.feeds)[0], (x - x.mean()) / x.std(), 1e-5)


def test_common_layers_export_as_native_onnx_operators():
    x = ops.input("x", "float32", (2, 4, 3, 5))
    dynamic_shapes = {"shapes": {"x": ["N", 4, "H", 5]}}
    assert get_node_types([ops.softmax(x, 1)], **dynamic_shapes) == ["Softmax"]
    assert get_node_types([ops.layer_norm(x, 5, bias=np.ones(5))], **dynamic_shapes) == [
        "LayerNormalization"
    ]
    assert get_node_types([ops.instance_norm(x, bias=np.ones(4))], **dynamic_shapes) == [
        "InstanceNormalization"
    ]
    assert get_node_types([ops.batch_norm(x, np.ones(4), np.full(4, 2))], **dynamic_shapes) == [
        "Mul",
        "Add",
    ]


def test_lstm_and_gradient_accept_dynamic_length():
    t = create_trial(3)
    op = sequences.build_recurrent_operator(t, "LSTM", layers=1, directions=2)
    x, *states = op.inputs[:-1]
    shapes = {x.name: ["T", "N", x.shape[2]]} | {s.name: [2, "N", s.shape[2]] for s in states}
    assert get_node_types([op.output], shapes=shapes) == ["LSTM", "Transpose", "Reshape"]
    for name, sizes in shapes.items():
        t.feeds[name] = t.array([{"T": 7, "N": 5}.get(size, size) for size in sizes])
    resized = {v: ops.input(v.name, v.dtype, t.feeds[v.name].shape) for v in (x, *states)}
    y = mgekit.replace(mgekit.Model([op.output]), resized).outputs[0]
    expected = run([y, *mgekit.grad(y, [resized[x]])], t.feeds)
    model = mgekit.Model([op.output, *mgekit.grad(op.output, [x])])
    proto = mgekit.to_onnx(model, shapes=shapes)
    results = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, t.feeds)
    CASES["lstm"].assert_close(results, expected)
    CASES["lstm"].assert_close(run(model, t.feeds), expected)


@pytest.mark.parametrize("type", ["RNN", "LSTM"])
def test_recurrent_backward_matches_autodiff(type):
    t = create_trial(1)
    op = sequences.build_recurrent_operator(t, type, layers=2, directions=2, activation="IDENTITY")
    results = sequences.build_recurrent_backward(t, op)
    dys = results[0].owner.inputs[len(op.inputs) : -2]
    loss = sum(ops.sum(y * dy) for y, dy in zip(op.outputs, dys))
    CASES["lstm"].assert_close(run(results, t.feeds), run(mgekit.grad(loss, op.inputs), t.feeds))


@BACKENDS
def test_attention_gradient_reuses_dropout_masks(backend):
    t = create_trial()
    q, v = t.input((4, 9, 3)), t.input((4, 9, 3))
    param = params.MultiHeadAttn(1, 3, 3, 3, attn_prob=0.25, out_prob=0.5, seed=7)
    y, weights, *_ = Operator("MultiHeadAttn", [q, q, v, t.constant((1,))], [param]).outputs
    session = mgekit.Session(mgekit.Model([y, weights, *mgekit.grad(y, [v])]), backend=backend)
    masks = []
    for _ in range(2):
        y, weights, dv = session.run(t.feeds)
        assert 0.15 < (weights == 0).mean() < 0.35 < (y == 0).mean() < 0.65
        np.testing.assert_allclose(y, (y != 0) * 2 * (weights @ t.feeds["x1"]), 1e-4, 1e-5)
        np.testing.assert_allclose(dv, weights.mT @ ((y != 0) * 2), 1e-4, 1e-5)
        masks.append(weights == 0)
    assert (masks[0] != masks[1]).any()


def test_backward_operator_runs_without_importing_grad(tmp_path):
    x, w = ops.ones((1, 1, 2, 2)), ops.ones((1, 1, 1, 2, 2, 1))
    dx = apply("LocalBackwardData", [w, ops.full((1, 1, 1, 1), 3), x], params.Convolution())
    mgekit.save(mgekit.Model([dx]), tmp_path / "dx.mge")
    program = "import mgekit; print(mgekit.Session(mgekit.load('dx.mge')).run({})[0].sum())"
    assert float(subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path)) == 12


def build_on_zeros(type, param, *shapes):
    return Operator(type, [ops.zeros(shape) for shape in shapes], [param])


@pytest.mark.parametrize(
    "type, param, shapes, cause",
    [
        ("Softmax", params.Softmax(2), [(2, 3)], "no axis 2"),
        ("LayerNorm", params.LayerNorm(False, 0, 1, 4), [(2, 3)], "normalized_size"),
        ("LayerNorm", params.LayerNorm(True, 0, 1, 3), [(2, 3)], "input count must be 3, got 1"),
        ("GroupNorm", params.GroupNorm(False, 0, 2), [(1, 3, 2, 2)], "multiple of 2, got 3"),
        ("BatchNorm", params.BN("DIM_1C11"), [(1, 3, 2, 2), *[(1, 1, 1, 1)] * 2], "axis 1"),
        ("BatchNorm", params.BN("DIM_1C11", "INFERENCE"), [(1, 3, 1, 1)] * 3, "must be 5, got 3"),
        ("RNN", params.RNN(hidden_size=2), [(3, 1, 4), (1, 1, 2), (2, 7)], "the weights"),
        ("LSTM", params.LSTM(hidden_size=2), [(3, 1, 4), (1, 1, 2), (1, 2, 2), (8, 8)], "state"),
        (
            "MultiHeadAttn",
            params.MultiHeadAttn(2, 4, 4, 4, 3),
            [(1, 2, 4)] * 3 + [(12,)],
            "projected size of q",
        ),
        ("Local", params.Convolution(), [(1, 1, 4, 4), (2, 2, 1, 2, 2, 1)], "spatial dimensions"),
    ],
)
def test_incompatible_operands_are_rejected(type, param, shapes, cause):
    with pytest.raises(mgekit.GraphError, match=cause):
        build_on_zeros(type, param, *shapes)


@BACKENDS
def test_recurrent_builders_match_reference_equations(backend):
    t = create_trial()
    x, h, c = (t.rng.normal(size=s).astype("float32") for s in [(3, 2, 4), (1, 2, 5), (1, 2, 5)])
    parts = [t.rng.normal(size=s).astype("float32") for s in [(20, 4), (20, 5), (20,), (20,)]]
    flat, rnn_weights = (np.concatenate([p[:rows].ravel() for p in parts]) for rows in (20, 5))
    y, (_, cell) = ops.lstm(t.feed(x), (h, c), flat)
    _, last = ops.rnn(t.feed(x), h, rnn_weights, nonlinearity="relu")
    state, h, c = h[0], h[0], c[0]
    for step in x:
        state = (step @ parts[0].T + state @ parts[1].T + parts[2] + parts[3])[:, :5].clip(0)
        i, f, g, o = np.split(step @ parts[0].T + h @ parts[1].T + parts[2] + parts[3], 4, 1)
        c = special.expit(f) * c + special.expit(i) * np.tanh(g)
        h = special.expit(o) * np.tanh(c)
    for actual, expected_output in zip(
        run([y[-1], cell[0], last[0]], t.feeds, backend), [h, c, state]
    ):
        np.testing.assert_allclose(actual, expected_output, 1e-4, 1e-5)


@BACKENDS
def test_attention_builder_matches_reference(backend):
    t = create_trial()
    x = t.rng.normal(size=(1, 3, 4)).astype("float32")
    mask = np.triu(np.full((3, 3), -np.inf, "float32"), 1)
    q = t.feed(x)
    outputs = ops.multi_head_attention(q, q, q, [np.eye(4)] * 4, 2, bias=False, mask=mask)
    heads = x.reshape(3, 2, 2).swapaxes(0, 1)
    weights = special.softmax(heads @ heads.swapaxes(1, 2) / 2**0.5 + mask, -1)
    expected = [(weights @ heads).swapaxes(0, 1).reshape(x.shape), weights]
    for actual, expected_output in zip(run(list(outputs), t.feeds, backend), expected):
        np.testing.assert_allclose(actual, expected_output, 1e-4, 1e-5)
