import importlib.util
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

import mgekit
from mgekit import InputError, RunError, Session, UnsupportedError, ops
from mgekit.formats import files
from mgekit.runtime.backends.onnxruntime.backend import OnnxRuntime
from mgekit.runtime.profiler import profile_operators
from networks import DIGITS, assert_outputs_match, load_network, load_samples

backends = pytest.mark.parametrize("backend", ["numpy", "onnxruntime"])


def create_doubling_session(dtype="float32", shape=(2, 3), **options):
    x = ops.input("x", dtype, shape)
    return Session(mgekit.Model({"y": x + x}), **options)


@pytest.fixture
def compilations(monkeypatch):
    graphs, original = [], OnnxRuntime.compile_graph
    monkeypatch.setattr(OnnxRuntime, "compile_graph", lambda *a: graphs.append(a) or original(*a))
    return graphs


def test_results_are_indexed_by_position_and_by_name():
    results = create_doubling_session().run({"x": np.ones((2, 3), "float32")})
    assert results["y"] is results[0]
    with pytest.raises(KeyError, match="no output 'z'"):
        results["z"]


def test_call_accepts_arrays_by_position_and_by_name():
    a, b = ops.input("a", "float32", (1,)), ops.input("self", "float32", (1,))
    session = Session(mgekit.Model({"y": a - b}))
    assert session([5], [2])["y"] == session([5], self=[2])["y"] == 3
    with pytest.raises(InputError, match="3 arrays were given"):
        session([1], [2], [3])
    with pytest.raises(InputError, match="'a' was given both"):
        session([1], a=[2])


@pytest.mark.parametrize(
    ("dtype", "inputs", "message"),
    [
        ("float32", {"z": np.ones((2, 3))}, r"no input 'z'; its inputs are \['x'\]"),
        ("float32", {}, "no value was given for the input <'x'"),
        ("float32", {"x": np.ones(3)}, "'x' must have rank 2"),
        ("float32", {"x": np.ones((2, 3), "uint8")}, "'x' must be float32, got uint8"),
        ("float32", {"x": np.full((2, 3), 1e300)}, "cannot hold"),
        ("float32", {"x": np.full((2, 3), 2**24 + 1)}, "cannot hold"),
        ("float32", {"x": [["a"]]}, "'x' must be float32"),
        ("float32", np.ones((2, 3)), "must be a dict"),
        ("int32", {"x": np.full((2, 3), 2**31)}, "cannot hold"),
        ("int32", {"x": np.full((2, 3), 0.5)}, "cannot hold"),
        ("uint8", {"x": np.full((2, 3), -1)}, "cannot hold"),
    ],
)
def test_invalid_input_is_named(dtype, inputs, message):
    with pytest.raises(InputError, match=message):
        create_doubling_session(dtype).run(inputs)


@pytest.mark.parametrize("dtype", ["float32", "int32", "uint8"])
@pytest.mark.parametrize("data", [[[1, 2]], [[1.0, 2.0]], np.array([[1, 2]], ">i8")])
def test_default_numpy_types_are_accepted(dtype, data):
    (y,) = create_doubling_session(dtype).run({"x": data})
    assert (y.dtype, y.tolist()) == (dtype, [[2, 4]])


@backends
def test_invalid_shape_names_the_operator(backend):
    x = ops.input("x", "float32", (2, 3))
    session = Session(mgekit.Model([ops.exp(x.reshape(-1, 6).reshape(-1, 3))]), backend=backend)
    for rows in (
        2,
        4,
        6,
        8,
        10,
    ):  # the last ones share an executable, from which the Reshape is gone
        session.run({"x": np.ones((rows, 3))})
        with pytest.raises(InputError, match="Reshape"):
            session.run({"x": np.ones((rows + 1, 3))})


@backends
def test_results_belong_to_the_caller(backend):
    x, weight = ops.input("x", "float32", (2,)), ops.constant([1.0, 2.0])
    session = Session(mgekit.Model([x, weight, x.reshape(1, 2), x]), backend=backend)
    data = np.float32([5, 6])
    for _ in range(2):
        results = session.run({"x": data})
        for result, expected in zip(results, ([5, 6], [1, 2], [[5, 6]], [5, 6])):
            assert result.tolist() == expected
            result[...] = 0


@backends
def test_a_failure_while_running_is_a_run_error(backend):
    x, y = (ops.input(name, "int32", (2,)) for name in "xy")
    session = Session(mgekit.Model([x // y, x % y]), backend=backend)
    with pytest.raises(RunError, match="divided by zero"):
        session.run({"x": [1, 2], "y": [1, 0]})
    assert [r.tolist() for r in session.run({"x": [-(2**31), -7], "y": [-1, 2]})] == [
        [-(2**31), -4],
        [0, 1],
    ]


def test_varying_shapes_compile_a_bounded_number_of_times(compilations):
    session = create_doubling_session()
    for size in range(1, 200):
        x = np.ones((size, 3 + size // 100), "float32")
        np.testing.assert_array_equal(session.run({"x": x})[0], x * 2)
    assert len(compilations) == 5
    assert session.run({"x": np.ones((0, 3))})[0].shape == (0, 3)


@pytest.mark.parametrize("name", ["vit_opt_sym", "yolox_opt_sym", "unet_denoiser_raw_sym"])
def test_dynamic_executable_matches_megengine(name, compilations):
    (first, _), (second, _) = load_samples(name)
    shapes = {
        key: [a if a == b else f"n{i}" for i, (a, b) in enumerate(zip(x.shape, second[key].shape))]
        for key, x in first.items()
    }
    session = Session(load_network(name), shapes=shapes)
    for inputs, expected in load_samples(name):
        assert_outputs_match(name, session.run(inputs), expected)
    assert len(compilations) == 1


def test_shapes_compile_ahead_of_time(compilations):
    session = create_doubling_session(shapes={"x": (5, 5)})
    assert len(compilations) == 1
    session.run({"x": np.ones((5, 5))})
    assert len(compilations) == 1


@backends
def test_threads_share_a_session(backend):
    session = create_doubling_session(backend=backend)
    arrays = [np.full((1 + i % 9, 3), i, "float32") for i in range(200)]
    with ThreadPoolExecutor(8) as pool:
        for x, (y,) in zip(arrays, pool.map(lambda x: session.run({"x": x}), arrays)):
            np.testing.assert_array_equal(y, x * 2)


def test_models_sessions_and_results_pickle():
    y = x = ops.input("x", "int32", (1,))
    for _ in range(3000):
        y = y + x
    session = pickle.loads(pickle.dumps(Session(mgekit.Model({"y": y}), backend="numpy")))
    assert pickle.loads(pickle.dumps(session.run({"x": [1]})))["y"].tolist() == [3001]


@pytest.mark.parametrize("runs_before", [0, 1])
def test_a_session_outlives_its_mapped_file(tmp_path, monkeypatch, runs_before):
    monkeypatch.setattr(files, "MAP_FROM_BYTES", 1)
    path, x = tmp_path / "net.mge", ops.input("x", "float32", (1, 600))
    mgekit.save(mgekit.Model([x + np.full(600, 2.0)]), path)
    session = Session(mgekit.load(path))
    for _ in range(runs_before):
        session.run({"x": np.zeros((1, 600))})
    mgekit.save(mgekit.Model([x + np.full(600, 9.0)]), path)
    for rows in (1, 2):
        assert (session.run({"x": np.zeros((rows, 600))})[0] == 2).all()
    assert not session.fallbacks


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "tvm"},
        {"threads": 0},
        {"threads": 1.5},
        {"precision": "int8"},
        {"device": "tpu"},
    ],
)
def test_invalid_option_is_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        create_doubling_session(**options)


def test_cuda_never_falls_back_to_the_cpu(monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(UnsupportedError, match="onnxruntime-gpu"):
        create_doubling_session(backend="onnxruntime", device="cuda")


def list_imported_modules(backend):
    program = f"""
import sys, numpy, mgekit
model = mgekit.load(sys.argv[1])
mgekit.Session(model, backend={backend!r}).run({{"data": numpy.zeros((1, 1, 8, 8))}})
print(*sys.modules)"""
    command = [sys.executable, "-c", program, DIGITS / "digits.mge"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()


def test_running_imports_nothing_slow():
    assert not {"onnx", "ml_dtypes", "rich", "openvino"} & set(list_imported_modules("auto"))


@pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="no OpenVINO")
def test_openvino_starts_without_its_telemetry():
    modules = list_imported_modules("openvino")
    assert "openvino" in modules
    assert not [name for name in modules if "telemetry" in name or ".ovc" in name]


@backends
def test_a_profile_uses_the_models_names(backend):
    model = mgekit.load(DIGITS / "digits.mge")
    times = profile_operators(
        Session(model, backend=backend), {"data": np.load(DIGITS / "images.npy")}, 2
    )
    convolutions = [time.name for time in times if time.type.startswith("Conv")]
    assert len(convolutions) == 2
    assert set(convolutions) <= {op.name for op in model.operators}


@pytest.mark.parametrize("command", [["run"], ["convert", "digits.onnx"]])
def test_onnx_runtime_starts_without_its_telemetry(command, tmp_path, monkeypatch):
    """With it, merely importing it leaves a device id and a queue of events at home."""
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    monkeypatch.delenv("CI", raising=False)
    (home := tmp_path / "home").mkdir()
    for name in ("HOME", "XDG_CACHE_HOME", "LOCALAPPDATA"):
        monkeypatch.setenv(name, str(home))
    arguments = [sys.executable, "-m", "mgekit", command[0], DIGITS / "digits.mge", *command[1:]]
    subprocess.run(arguments, cwd=tmp_path, capture_output=True, check=True)
    assert not list(home.iterdir())


@pytest.mark.parametrize("failure", [RuntimeError("no driver"), None], ids=["raised", "skipped"])
def test_cuda_that_does_not_start_is_an_error(monkeypatch, capsys, failure):
    create = onnxruntime.InferenceSession._create_inference_session

    def create_cpu_session(session, providers, *rest):
        if failure and providers != ["CPUExecutionProvider"]:
            raise failure
        create(session, ["CPUExecutionProvider"], None)

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(
        onnxruntime.InferenceSession, "_create_inference_session", create_cpu_session
    )
    preloaded = []
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: preloaded.append(True))
    with pytest.raises(UnsupportedError, match="could not start CUDA"):
        create_doubling_session(backend="onnxruntime", device="cuda").run({"x": np.ones((2, 3))})
    assert preloaded
    assert not capsys.readouterr().out


@pytest.mark.parametrize("backend", ["numpy", "onnxruntime"])
def test_flatten_accepts_an_empty_batch(backend):
    model = mgekit.Model(ops.flatten(ops.input("x", "float32", (2, 3, 4)), 1))
    (y,) = Session(model, backend=backend).run({"x": np.ones((0, 3, 4), "float32")})
    assert y.shape == (0, 12)
