"""The PyTorch back end matches the NumPy reference, on the CPU and on a GPU if there is one.

Each session runs three times, since on a GPU the second run captures a graph and the third
replays it.
"""

import numpy as np
import pytest

import mgekit
from harness import load_all_cases, run, select_used_feeds
from mgekit import ops
from networks import CASES, assert_outputs_match, load_network, load_samples

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RUN_COUNT = 3


def create_array(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype("float32")


def get_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("case", load_all_cases(), ids=lambda case: case.name)
def test_operator_matches_numpy(case, device, caplog):
    for seed in range(2):
        model, feeds = case.draw(seed)
        session = mgekit.Session(model, backend="torch", device=device)
        expected = run(model, feeds)
        for _ in range(RUN_COUNT):
            case.assert_close(session.run(select_used_feeds(model, feeds)), expected)
        assert case.not_exported or not session.fallbacks
    assert not caplog.records


@pytest.mark.parametrize("name", CASES)
def test_network_matches_megengine_with_static_and_dynamic_shapes(name, device, caplog):
    (first, _), (second, _) = pairs = list(load_samples(name))
    shapes = {
        key: [
            a if a == b else f"{key}{i}" for i, (a, b) in enumerate(zip(x.shape, second[key].shape))
        ]
        for key, x in first.items()
    }
    for options in ({}, {"shapes": shapes}):
        session = mgekit.Session(load_network(name), backend="torch", device=device, **options)
        for inputs, expected in pairs * RUN_COUNT:
            assert_outputs_match(name, session.run(inputs), expected)
        assert session.engines == {"torch"}
    assert not caplog.records


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "name", ["resnet18_raw", "shufflenet_v2_opt_sym", "bert_raw", "vit_opt_sym"]
)
def test_low_precision_keeps_the_output_dtype(torch, name, precision, device):
    samples = list(load_samples(name))
    expected = np.concatenate([outputs[0].ravel() for _, outputs in samples])
    session = mgekit.Session(
        load_network(name), backend="torch", device=device, precision=precision
    )
    for _ in range(RUN_COUNT):
        actual = np.concatenate([session.run(inputs)[0].ravel() for inputs, _ in samples])
        assert actual.dtype == np.float32
        assert (
            1e-5
            < get_relative_error(actual, expected)
            < 10 * torch.finfo(getattr(torch, precision)).eps
        )
    assert session.engines == {"torch"}


def test_float16_reduces_in_float32(device):
    y = ops.linear(ops.input("x", "float32", (4096, 8)), np.eye(8, dtype="float32"))
    model = mgekit.Model([ops.sum(y), ops.mean(y), ops.mean(y * y), ops.exp(y / 20)[0, :1]])
    session = mgekit.Session(model, backend="torch", device=device, precision="float16")
    actual = np.concatenate(session(np.full((4096, 8), 300, "float32")))
    np.testing.assert_allclose(actual, [300 * 4096 * 8, 300, 300**2, np.exp(15)], 1e-3)


def test_float32_ignores_the_global_tf32_flags(torch, device):
    x = ops.input("x", "float32", (4, 64, 16, 16))
    y = ops.relu(ops.conv2d(x, create_array(64, 64, 3, 3), padding=1))
    model = mgekit.Model([y, ops.linear(x.reshape(256, 256), create_array(256, 256))])
    feeds = {"x": create_array(*x.shape, seed=1)}
    previous = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        session = mgekit.Session(model, backend="torch", device=device)
        with torch.autocast(device):
            results = [session.run(feeds) for _ in range(RUN_COUNT)]
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision(previous)
    for outputs in results:
        assert max(map(get_relative_error, outputs, run(model, feeds))) < 1e-5


def test_division_by_a_constant_is_exact(device):
    x = ops.input("x", "float32", (999,))
    session = mgekit.Session(mgekit.Model(ops.floor(x / 41)), backend="torch", device=device)
    np.testing.assert_array_equal(session(np.arange(999) * 41.0)[0], np.arange(999))


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("activation", [ops.relu, ops.relu6])
def test_fused_activation_keeps_a_nan(activation, precision, device):
    y = ops.conv2d(ops.input("x", "float32", (1, 16, 8, 8)), create_array(16, 16, 1, 1))
    model = mgekit.Model(activation(y + create_array(1, 16, 1, 1)))
    x = create_array(1, 16, 8, 8)
    x[0, 3, 4, 4] = np.nan
    (actual,) = mgekit.Session(model, backend="torch", device=device, precision=precision)(x)
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(run(model, {"x": x})[0]))


@pytest.mark.parametrize("masked_value", [-1e4, -np.inf, np.finfo("float32").min])
def test_fused_attention_matches_its_formula(torch, monkeypatch, masked_value, device):
    calls, original = [], torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        torch.nn.functional,
        "scaled_dot_product_attention",
        lambda *a, **k: calls.append(a) or original(*a, **k),
    )
    feeds = {name: create_array(2, 3, 8, 16, seed=i) for i, name in enumerate("qkv")}
    feeds["mask"] = np.zeros((2, 1, 1, 8), "float32")
    feeds["mask"][0, ..., 5:] = feeds["mask"][1] = masked_value
    q, k, v, mask = (ops.input(name, "float32", x.shape) for name, x in feeds.items())
    model = mgekit.Model(ops.softmax(q @ k.transpose(0, 1, 3, 2) * 0.25 + mask, -1) @ v)
    (actual,) = mgekit.Session(model, backend="torch", device=device).run(feeds)
    np.testing.assert_allclose(actual, run(model, feeds)[0], atol=2e-3)
    assert len(calls) == 1


def create_batch_norm(x, seed):
    scale, bias, mean, variance = create_array(4, 1, x.shape[1], 1, 1, seed=seed)
    return ops.batch_norm(x, mean, variance**2 + 1, scale, bias)


def test_norms_take_at_most_one_call(torch, device):
    x = ops.input("x", "float32", (2, 8, 6, 6))
    y = ops.conv2d(ops.relu(create_batch_norm(x, 1)), create_array(8, 8, 3, 3))
    y = ops.relu(create_batch_norm(y, 2))
    model = mgekit.Model(ops.layer_norm(y, (4,), True, *create_array(2, 4, seed=3)))
    feeds, calls = {"x": create_array(*x.shape)}, []

    class CallRecorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            calls.append(function.__name__)
            return function(*args, **kwargs or {})

    session = mgekit.Session(model, backend="torch", device=device)
    with CallRecorder():
        (actual,) = session.run(feeds)
    np.testing.assert_allclose(actual, run(model, feeds)[0], atol=1e-4)
    arithmetic = {"addcmul", "layer_norm", "batch_norm", "mul", "add"}
    assert [name for name in calls if name in arithmetic] == ["addcmul", "layer_norm"]


def test_last_of_repeated_indices_wins(device):
    values, index = ops.input("values", "float32", (5000,)), ops.input("index", "int32", (5000,))
    model = mgekit.Model(ops.scatter(np.zeros(4, "float32"), 0, index, values))
    feeds = {"values": np.arange(5000.0), "index": np.arange(5000) % 3}
    (actual,) = mgekit.Session(model, backend="torch", device=device).run(feeds)
    assert actual.tolist() == [4998, 4999, 4997, 0]


def test_seed_determines_the_random_sequence(torch, device):
    def draw_sequence(seed):
        model = mgekit.Model(ops.random_normal((100,), seed=seed) + 1)
        session = mgekit.Session(model, backend="torch", device=device)
        return np.stack([session()[0] for _ in range(RUN_COUNT)])

    global_state = torch.get_rng_state()
    sequence = draw_sequence(1)
    np.testing.assert_array_equal(sequence, draw_sequence(1))
    assert len(np.unique([sequence, draw_sequence(2)])) > 590
    assert torch.equal(global_state, torch.get_rng_state())


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_fused_convolution_ignores_stale_memory(torch, cuda, precision, monkeypatch):
    """cuDNN's fused kernel receives its uninitialized output as an operand with a factor of 0."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    for channels, kernel, groups in [(64, 3, 1), (58, 1, 1), (3, 7, 1), (32, 3, 32)]:
        shape = (channels, 1, 1) if groups > 1 else (channels, channels)
        x = ops.input("x", "float32", (2, channels, 28, 28))
        y = ops.conv2d(x, create_array(*shape, kernel, kernel), groups=groups)
        model, feeds = mgekit.Model(ops.relu(y)), {"x": create_array(*x.shape)}
        session = mgekit.Session(model, device=cuda, precision=precision)
        for _ in range(RUN_COUNT):
            stale = [torch.full((1 << 18,), -1, dtype=torch.int32, device=cuda) for _ in range(64)]
            del stale  # all bits set is a NaN in every float dtype
            assert get_relative_error(session.run(feeds)[0], run(model, feeds)[0]) < 1e-2


@pytest.mark.parametrize("name", CASES)
def test_static_function_reads_no_value_on_the_host(torch, name, monkeypatch):
    """A tensor on the meta device has no values, so any such read raises."""
    from mgekit.runtime.backends.torch import backend, weight_cache

    def generate_and_check(graph, options, weights):
        meta = torch.device("meta")
        static, _ = original(graph, options._replace(device=meta), weight_cache.WeightCache(meta))
        inputs = [
            torch.empty(x.dims, dtype=getattr(torch, x.dtype), device=meta) for x in graph.inputs
        ]
        results.append(static(lambda condition: None, *inputs))
        return original(graph, options, weights)

    results, original = [], backend.generate_functions
    monkeypatch.setattr(backend, "generate_functions", generate_and_check)
    mgekit.Session(load_network(name), backend="torch").run(next(load_samples(name))[0])
    assert len(results) == 1
