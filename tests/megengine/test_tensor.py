import copy
import gc
import weakref

import numpy as np
import pytest

import mgekit.megengine as mge
import mgekit.megengine.functional as F
import mgekit.megengine.module as M
from mgekit.megengine.core.ops import builtin
from mgekit.megengine.core.tensor.utils import subgraph
from mgekit.megengine.lazy import eager

X = np.arange(24, dtype="float32").reshape(2, 3, 4)
KEYS = [
    1,
    (0, 1, 2),
    (..., -1),
    (slice(None), None, 0),
    (0, slice(None), [1, 2]),
    ([1],),
    (slice(None, None, -1), slice(1, None)),
    X[:, 0, 0] > 5,
    X > 10,
    (0, [0], [3]),
    [],
]


@pytest.mark.parametrize("key", KEYS, ids=str)
def test_indexing_and_assignment_match_numpy(key):
    x, expected = mge.tensor(X), X.copy()
    assert x[key].shape == X[key].shape
    np.testing.assert_array_equal(x[key].numpy(), X[key])
    before = x.detach()
    x[key] += 1
    expected[key] += 1
    np.testing.assert_array_equal(x.numpy(), expected)
    np.testing.assert_array_equal(before.numpy(), X)


def test_vector_index_keeps_axis_and_scalar_index_removes_it():
    x = mge.tensor(X)
    assert (x[mge.tensor([1])].shape, x[mge.tensor(1)].shape) == ((1, 3, 4), (3, 4))


@pytest.mark.parametrize(
    ("a", "b", "dtype"),
    [
        ("float16", np.ones(2, "int32"), "float32"),
        ("float16", 1.5, "float16"),
        ("uint8", 300, "uint8"),
        ("uint8", 1.5, "float32"),
        ("bool", 1, "float32"),
        ("int8", np.ones(2, "int16"), "int16"),
    ],
)
def test_dtypes_are_promoted_as_in_megengine(a, b, dtype):
    assert (mge.tensor([1, 1], a) + b).numpy().dtype == dtype


def test_reduction_preserves_rank_0():
    total = mge.tensor(X).sum() * 2
    assert (total.shape, total.item(), repr(total)) == ((), 552, "Tensor(552.0, device=xpux:0)")


def test_complex_arithmetic_matches_numpy():
    z = F.complex(mge.tensor([1.0, 2.0]), mge.tensor([3.0, 4.0]))
    np.testing.assert_array_equal((z * z - 1).numpy(), np.array([1 + 3j, 2 + 4j]) ** 2 - 1)


def test_subgraph_applies_raw_operators():
    @subgraph("Norm", "float32", "xpux", 1)
    def negate_squared_norm(inputs, f, c):
        squares = f(builtin.Elemwise(builtin.Elemwise.Mode.POW), inputs[0], c(2))
        return [f("-", f(builtin.RemoveAxis([2]), f(builtin.Reduce("sum", 2), squares)))], [False]

    np.testing.assert_allclose(
        builtin.apply(negate_squared_norm(), mge.tensor(X))[0].numpy(), -(X**2).sum(2)
    )


def test_random_tensor_is_sampled_once_and_reproducible():
    mge.random.seed(3)
    x = mge.random.normal(size=(100,))
    doubled = (x + x).numpy()
    mge.random.seed(3)
    np.testing.assert_array_equal(doubled, 2 * mge.random.normal(size=(100,)).numpy())


class ConvClassifier(M.Module):
    def __init__(self):
        super().__init__()
        self.stem = M.Sequential(M.Conv2d(3, 16, 3, padding=1), M.BatchNorm2d(16))
        self.heads = {"a": [M.Linear(16, 2, bias=False)]}
        self.eval()

    def forward(self, x, gain=1.0):
        y = self.stem(x * gain)
        return self.heads["a"][0](y.reshape(1, 16, y.shape[2] * y.shape[3]).mean(2))


def test_state_dict_has_dotted_keys_and_flat_statistics():
    state = ConvClassifier().state_dict()
    assert list(state)[:3] == ["heads.a.0.weight", "stem.0.bias", "stem.0.weight"]
    assert state["stem.1.running_mean"].shape == (16,)


def test_mismatched_checkpoint_error_lists_every_key():
    net = ConvClassifier()
    state = net.state_dict() | {"spare": np.ones(1), "stem.0.bias": np.ones(3)}
    del state["heads.a.0.weight"]
    with pytest.raises(ValueError, match=r"stem.0.bias is \(3,\).*heads.a.0.weight.*spare"):
        net.load_state_dict(state)


def test_weight_update_affects_compiled_network_but_not_its_copy():
    net, x = ConvClassifier(), mge.tensor(np.ones((1, 3, 64, 64)))
    first, net_copy = net(x).numpy(), copy.deepcopy(net)
    for factor in (2, 4, 8, 16, 32):
        net.heads["a"][0].weight *= 2
        np.testing.assert_allclose(net(x).numpy(), factor * first, rtol=1e-4)
    np.testing.assert_allclose(net_copy(x).numpy(), first, rtol=1e-4)


@pytest.mark.parametrize("varying", ["image", "size", "number"])
def test_loop_reuses_compiled_graph_and_releases_inputs(varying, monkeypatch):
    compilations = []
    compile_graph = eager._compile_model
    monkeypatch.setattr(
        eager, "_compile_model", lambda *args: compilations.append(1) or compile_graph(*args)
    )
    monkeypatch.setattr(eager, "_cache", type(eager._cache)())
    net, images = ConvClassifier(), []
    for i in range(12):
        image = np.full((1, 3, 64 + i * (varying == "size"), 64), i, "float32")
        gain, x = 1.0 + i * (varying == "number"), mge.tensor(image)
        images.append(weakref.ref(x._var.value))
        output = net(x, gain).numpy()
    assert 1 <= len(compilations) <= (1 if varying == "image" else 4)
    gc.collect()
    assert sum(reference() is not None for reference in images) == 1
    monkeypatch.setattr(eager, "_MAX_NUMPY_ELEMENTS", 10**12)
    np.testing.assert_allclose(output, net(x, gain).numpy(), rtol=1e-3)


def test_replay_distinguishes_values_dtypes_and_aliases():
    a, b = mge.tensor([1, 2]), mge.tensor([3, 4])
    for _ in range(2):
        assert [(x - y).tolist() for x, y in [(a, a), (a, b), (b, a)]] == [[0, 0], [-2, -2], [2, 2]]
        assert [(a * x).dtype for x in (1, 1.0)] == [np.int32, np.float32]
        assert [(1 / F.full(1, x)).item() for x in (0.0, -0.0)] == [np.inf, -np.inf]
        assert [F.zeros(x).shape for x in (a, b)] == [(1, 2), (3, 4)]


def test_data_dependent_shapes_are_not_replayed():
    for count in (3, 5):
        selected = mge.tensor(X)[mge.tensor(X) < count]
        assert (F.zeros_like(selected) + selected[:100]).shape == (count,)
