"""Tensors, errors, memory and threads with the PyTorch back end."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mgekit
from mgekit import InputError, RunError, Session, UnsupportedError, ops
from mgekit.runtime.profiler import profile_operators
from networks import DIGITS

X = np.float32([[1, 2], [3, 4]])


def create_session(build_outputs, device, **options):
    model = mgekit.Model(build_outputs(ops.input("x", "float32", X.shape)))
    return Session(model, backend="torch", device=device, **options)


def test_tensor_inputs_give_tensors_that_belong_to_the_caller(torch, device):
    def build_outputs(x):
        y = x + 1
        return [x, ops.constant(X), y, y, y.transpose(1, 0)]

    session, x = create_session(build_outputs, device), torch.tensor(X, device=device)
    for _ in range(3):
        results = session(x.clone().requires_grad_())
        for actual, expected in zip(results, [X, X, X + 1, X + 1, X.T + 1], strict=True):
            assert actual.device.type == device and actual.is_contiguous()
            assert actual.tolist() == expected.tolist()
            actual.zero_()
    assert all(type(y) is np.ndarray for y in session(X))


def test_tensor_inputs_are_validated_like_arrays(torch, device):
    session = create_session(lambda x: x * 2, device)
    assert session(torch.ones(1, 2, dtype=torch.float64))[0].tolist() == [[2, 2]]
    with pytest.raises(InputError, match="'x' must have rank 2"):
        session(torch.ones(2, device=device))
    with pytest.raises(InputError, match="must be float32, got uint8"):
        session(torch.ones(2, 2, dtype=torch.uint8, device=device))


def test_read_only_and_reversed_arrays_are_accepted(device, recwarn):
    session = create_session(lambda x: x * 2, device)
    for x in (X[::-1], X[:1][::-1], np.broadcast_to(np.float32(1), (2, 2))):
        np.testing.assert_array_equal(session(x)[0], x * 2)
    assert not recwarn.list


def test_only_host_operators_download_their_inputs(device, monkeypatch):
    from mgekit.runtime.backends.torch import backend

    def build_output(x):
        total = ops.callback_injector(received.append, ops.sum(x))
        return ops.exp(x) * total

    shapes, received, original = [], [], backend.download_tensors
    monkeypatch.setattr(
        backend,
        "download_tensors",
        lambda tensors, device: (
            shapes.extend(x.shape for x in tensors) or original(tensors, device)
        ),
    )
    np.testing.assert_allclose(create_session(build_output, device)(X)[0], np.exp(X) * 10, 1e-6)
    assert shapes == [(1,), (2, 2)] and type(received[0]) is np.ndarray


def test_unsupported_operator_costs_only_its_partition(device):
    session = create_session(lambda x: ops.svd(x + 1, compute_uv=False) * 2, device)
    np.testing.assert_allclose(session(X)[0], np.linalg.svdvals(X + 1) * 2, 1e-5)
    assert session.fallbacks == {"SVD"} and session.engines == {"torch", "numpy"}


def test_loop_with_a_callback_and_a_dynamic_trip_count(device):
    def build_output(x):
        def build_body(loop):
            state = loop.add_input(x, has_assign=True)
            doubled = ops.callback_injector(totals.append, ops.sum(state)) * 0 + state * 2
            loop.assign(state, doubled)
            loop.add_output(doubled, "last")
            loop.set_condition(ops.sum(doubled) < 50)

        return ops.loop(build_body)[0]

    totals = []
    np.testing.assert_array_equal(create_session(build_output, device)(X)[0], X * 8)
    assert [total.item() for total in totals] == [10, 20, 40]


@pytest.mark.parametrize(
    ("build_output", "invalid", "message"),
    [
        (lambda i: ops.take(np.eye(3, dtype="float32"), i, 0), 3, "Indexing"),
        (lambda i: ops.take(np.eye(3, dtype="float32"), i, 0), -4, "Indexing"),
        (lambda i: ops.gather(np.ones(3, "float32"), 0, i), 1 << 20, "Indexing"),
        (lambda i: ops.scatter(np.ones(3, "float32"), 0, i, np.ones(2, "float32")), 7, "Indexing"),
        (lambda i: ops.one_hot(i, 3), 3, "Indexing"),
        (lambda i: 6 // i, 0, "divided by zero"),
        (lambda i: 6 % i, 0, "divided by zero"),
    ],
)
def test_invalid_value_raises_and_leaves_the_session_usable(build_output, invalid, message, device):
    model = mgekit.Model(build_output(ops.input("i", "int32", (2,))))
    session = Session(model, backend="torch", device=device)
    (expected,) = Session(model, backend="numpy")([1, 2])
    for _ in range(3):
        with pytest.raises(RunError, match=message):
            session([1, invalid])
        np.testing.assert_array_equal(session([1, 2])[0], expected)
    assert not session.fallbacks


def test_smallest_integer_divided_by_minus_one_wraps(device):
    x, y = (ops.input(name, "int32", (2,)) for name in "xy")
    session = Session(mgekit.Model([x // y, x % y]), backend="torch", device=device)
    assert [z.tolist() for z in session([-(2**31), -7], [-1, 2])] == [[-(2**31), -4], [0, 1]]


def test_shapes_share_one_copy_of_the_folded_weights(device):
    session = Session(mgekit.load(DIGITS / "digits.mge"), backend="torch", device=device)
    cache, addresses = session._compiler.backends[0]._weights, []
    for batch_size in range(1, 8):
        session(np.zeros((batch_size, 1, 8, 8), "float32"))
        addresses.append({x.data_ptr() for x in cache._by_content.values() if x.numel() > 4})
    assert addresses[0] and all(current == addresses[0] for current in addresses)


def test_threads_share_a_session(torch, device):
    session = create_session(lambda x: ops.relu(x @ np.eye(2, dtype="float32")) * 2, device)

    def run_on_own_stream(x):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            return session(x)[0]

    arrays = [np.full((1 + i % 9, 2), i, "float32") for i in range(400)]
    with ThreadPoolExecutor(8) as pool:
        for x, y in zip(arrays, pool.map(run_on_own_stream, arrays)):
            np.testing.assert_array_equal(y, x * 2)


def test_session_works_inside_and_outside_inference_mode(torch, device):
    session = create_session(lambda x: x * X, device)
    with torch.inference_mode():
        results = [session(X)[0] for _ in range(3)]
    np.testing.assert_array_equal([*results, session(X)[0]], [X * X] * 4)


def test_thread_count_is_restored(torch):
    thread_count = torch.get_num_threads()
    create_session(ops.exp, "cpu", threads=thread_count + 1)(X)
    assert torch.get_num_threads() == thread_count


def test_profile_uses_the_models_names(device):
    model = mgekit.load(DIGITS / "digits.mge")
    session = Session(model, backend="torch", device=device)
    times = profile_operators(session, {"data": np.load(DIGITS / "images.npy")}, 2)
    convolutions = [time for time in times if time.type.startswith("Conv")]
    assert len(convolutions) == 2 and all(time.ms > 0 for time in convolutions)
    assert {time.name for time in convolutions} <= {op.name for op in model.operators}


def test_torch_session_pickles(device):
    session = pickle.loads(pickle.dumps(create_session(ops.negative, device)))
    np.testing.assert_array_equal(session(X)[0], -X)
    assert session.engines == {"torch"}


def test_missing_device_is_named(torch):
    with pytest.raises(UnsupportedError, match="'cuda:99' is not available"):
        Session(create_session(ops.exp, "cpu").model, device="cuda:99")


def test_missing_torch_is_named():
    program = """import sys; sys.modules["torch"] = None
import mgekit; mgekit.Session(mgekit.load(sys.argv[1]), device="cuda")"""
    command = [sys.executable, "-c", program, DIGITS / "digits.mge"]
    assert "pip install torch" in subprocess.run(command, capture_output=True, text=True).stderr


def test_graph_cache_is_bounded_and_keeps_frequent_shapes(torch):
    from mgekit.runtime.backends.torch.cuda_graphs import MAX_GRAPHS, GraphCache

    def capture_graph(function, inputs):
        captured.append(len(inputs[0]))
        return lambda x: "replayed"

    captured = []
    cache = GraphCache(lambda x: "eager", capture_graph)
    assert [cache(torch.empty(0, device="meta")) for _ in range(2)] == ["eager", "replayed"]
    for length in [*range(20)] * 50:
        cache(torch.empty(length, device="meta"))
    assert captured == [*range(MAX_GRAPHS)]
    assert [cache(torch.empty(99, device="meta")) for _ in range(200)][-1] == "replayed"
    assert len(cache._graphs) == MAX_GRAPHS


def test_out_of_memory_leaves_the_session_usable(cuda):
    session = create_session(lambda x: ops.sum(ops.sin(x[:, :1] * x[:, 0]), 0), cuda)
    (expected,) = [session(X)[0] for _ in range(3)][-1:]
    with pytest.raises(RunError, match="out of memory"):
        session(np.ones((1 << 19, 2), "float32"))
    np.testing.assert_array_equal(session(X)[0], expected)


def test_gpu_memory_is_level_over_many_shapes(torch, cuda):
    session, usage = Session(mgekit.load(DIGITS / "digits.mge"), device=cuda), []
    for _ in range(6):
        for batch_size in range(1, 60):
            session(np.zeros((batch_size, 1, 8, 8), "float32"))
        usage.append(torch.cuda.memory_allocated())
    assert session.engines == {"torch"} and usage[-1] == usage[2]
