"""A traced model follows its source at other shapes and values, or rejects them."""

import concurrent.futures
import contextlib
import copy
import functools
import io
import json
import math
import pickle
import runpy
import struct

import numpy as np
import onnxruntime
import pytest

import mgekit
import mgekit.megengine.functional as F
import mgekit.megengine.module as M
from megengine_reference import run_in_megengine
from mgekit.megengine import Tensor

GUARD_MESSAGE = "sizes fixed by test_trace_guards.py"
BATCH_SHAPES = {"x": ["N", 3]}


def create_rows(row_count):
    return np.random.default_rng(row_count).normal(size=(row_count, 3)).astype("float32")


def assert_matches_source(forward, model, x, backend="numpy"):
    (actual,) = mgekit.Session(model, backend=backend).run({"x": x})
    np.testing.assert_allclose(actual, forward(Tensor(x)).numpy(), 1e-5, 1e-6, strict=True)


def call_on_thread(function, *arguments):
    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        return executor.submit(function, *arguments).result()


def reload_model(model):
    stream = io.BytesIO()
    mgekit.save(model, stream)
    return mgekit.load(stream.getvalue())


SPECIALIZING_READS = {
    "range": lambda x: sum(range(x.shape[0])),
    "len": lambda x: x.__len__(),
    "iteration": lambda x: sum(1 for _ in x),
    "list_index": lambda x: [5, 6, 7][x.shape[0]],
    "list_repeat": lambda x: len([0] * x.shape[0]),
    "dict_key": lambda x: {2: 3}.get(x.shape[0], 1),
    "lru_cache": lambda x: functools.lru_cache(lambda n: 3)(x.shape[0]),
    "format": lambda x: len(f"{x.shape[0]:d}"),
    "percent_format": lambda x: len("%d" % x.shape[0]),  # noqa: UP031
    "shape_repr": lambda x: len(str(x.shape)),
    "numpy_ufunc": lambda x: float(np.sqrt(x.shape[0])),
    "numpy_array": lambda x: int(np.array(x.shape)[0]),
    "math": lambda x: math.log(x.shape[0]),
    "struct": lambda x: struct.pack("i", x.shape[0])[0],
    "json": lambda x: len(json.dumps(x.shape)),
    "pickle": lambda x: pickle.loads(pickle.dumps(x.shape))[0],
    "int_method": lambda x: x.shape[0].bit_length(),
    "exponent": lambda x: 2 ** x.shape[0],
    "inexact_floor": lambda x: math.floor(x.shape[0] * 0.7),
    "shape_tensor": lambda x: int(Tensor(x.shape).numpy()[0]),
    "shape_dependent_tensor": lambda x: F.arange(x.shape[0] * 50).numpy().size,
    "other_thread": lambda x: call_on_thread(lambda: len(list(F.relu(x)))),
}


@pytest.mark.parametrize("name", SPECIALIZING_READS)
def test_specialized_dimension_is_guarded_or_raises_if_dynamic(name):
    def forward(x):
        return x * SPECIALIZING_READS[name](x)

    model = mgekit.trace(forward, {"x": create_rows(2)})
    assert_matches_source(forward, model, create_rows(2))
    with pytest.raises(mgekit.InputError, match=GUARD_MESSAGE):
        mgekit.Session(model, backend="numpy").run({"x": create_rows(40)})
    with pytest.raises(mgekit.GraphError, match="N cannot be dynamic"):
        mgekit.trace(forward, {"x": create_rows(2)}, shapes=BATCH_SHAPES)


SYMBOLIC_READS = {
    "padding": lambda x: -x.shape[0] % 32 + (1 - x.shape[0]) // 4,
    "division": lambda x: math.ceil(x.shape[0] / 8) + math.floor(x.shape[0] * 1.5 - 0.25),
    "power": lambda x: x.shape[0] ** 2 + x.shape[0] ** -0.5,
    "divmod": lambda x: sum(divmod(x.size, 7)) + (x.shape[0] >> 1),
    "type_test": lambda x: x.shape[0] if isinstance(x.shape[0], int) else 0,
    "shape_tensor": lambda x: x.reshape(Tensor([x.shape[0], -1])),
    "copy": lambda x: copy.deepcopy(x.shape)[0],
    "equal_shapes": lambda x: int(x.shape == (x + 1).shape),
    "other_thread": lambda x: math.prod(call_on_thread(lambda: (M.ReLU()(x).sum(), x.size))),
    "item": lambda x: x.max().item() * 2 - 1,
    "tolist": lambda x: Tensor([[2 * value for value in x[0].tolist()]]),
}


@pytest.mark.parametrize("shapes", [None, BATCH_SHAPES])
@pytest.mark.parametrize("name", SYMBOLIC_READS)
def test_symbolic_read_follows_the_input(name, shapes):
    def forward(x):
        return x * SYMBOLIC_READS[name](x)

    model = mgekit.trace(forward, {"x": create_rows(2)}, shapes=shapes)
    assert_matches_source(forward, model, create_rows(41))


def test_tensor_rebuilt_from_a_list_stays_connected():
    def forward(x):
        return Tensor(x.tolist()) + 1

    model = mgekit.trace(forward, {"x": create_rows(50)})
    assert_matches_source(forward, model, -create_rows(50))
    assert not any(op.type == "Subtensor" for op in model.operators)


def test_integer_overflow_is_rejected():
    model = mgekit.trace(lambda x: x * (x.shape[0] * 10**8), {"x": create_rows(2)})
    with pytest.raises(mgekit.InputError, match=GUARD_MESSAGE):
        mgekit.Session(model, backend="numpy").run({"x": create_rows(40)})


def test_printing_needs_no_guard(capsys):
    def forward(x):
        print(x.shape, f"{len(x)} rows", x.max().item() > 100)
        return x + 1

    model = mgekit.trace(forward, {"x": create_rows(2)}, shapes=BATCH_SHAPES)
    assert capsys.readouterr().out.startswith("(2, 3) 2 rows False\n")
    assert_matches_source(forward, model, create_rows(40))


def test_memoized_tensor_follows_the_input():
    ramps = {}

    def forward(x):
        key = (x.shape[0], f"{x.shape}")
        if key not in ramps:
            ramps[key] = F.arange(x.shape[0]).reshape(-1, 1)
        return x + ramps[key]

    forward(Tensor(create_rows(2)))
    model = mgekit.trace(forward, {"x": create_rows(2)}, shapes=BATCH_SHAPES)
    assert_matches_source(forward, model, create_rows(40))


@pytest.mark.parametrize(
    "read_value",
    [
        lambda x: bool(x.max() > 5),
        lambda x: x.max().item() > 5,
        lambda x: "nan" in repr(x),
        lambda x: call_on_thread(lambda: (x + 1).numpy().max() > 5),
    ],
)
def test_value_read_raises_even_if_the_source_catches_it(read_value):
    def forward(x):
        with contextlib.suppress(Exception):
            if read_value(x):
                return x / 255
        return x + 1

    with pytest.raises(mgekit.GraphError, match="Python reads a value"):
        mgekit.trace(forward, {"x": create_rows(2)}, check=False)


def truncate_rows(x):
    return F.relu(x[: min(x.shape[0], 10)]) + -x.shape[0] % 4


@pytest.fixture(scope="module")
def guarded_model():
    return reload_model(mgekit.trace(truncate_rows, {"x": create_rows(2)}, shapes=BATCH_SHAPES))


@pytest.mark.parametrize("backend", ["numpy", "onnxruntime", "openvino", "torch"])
def test_every_backend_enforces_a_comparison(guarded_model, backend):
    if backend == "torch":
        pytest.importorskip("torch")
    try:
        session = mgekit.Session(guarded_model, backend=backend)
    except mgekit.UnsupportedError as error:
        pytest.skip(str(error))
    for row_count in range(1, 11):  # enough shapes that the session stops specializing
        x = create_rows(row_count)
        np.testing.assert_allclose(session(x)[0], truncate_rows(Tensor(x)).numpy(), 1e-6)
    with pytest.raises(mgekit.InputError, match=GUARD_MESSAGE):
        session(create_rows(11))


def test_guard_rejects_an_empty_output():
    model = mgekit.trace(lambda x: x * len(x), {"x": create_rows(2)})
    with pytest.raises(mgekit.InputError, match=GUARD_MESSAGE):
        mgekit.Session(model).run({"x": np.zeros((5, 0), "float32")})


def load_onnx_export(path):
    session = onnxruntime.InferenceSession(path)
    return lambda x: session.run(None, {"x": x})[0]


def load_pytorch_export(path):
    torch = pytest.importorskip("torch")
    module = runpy.run_path(path)["load"]()
    return lambda x: module(torch.from_numpy(x)).numpy()


def load_tflite_export(path):
    interpreter = pytest.importorskip("ai_edge_litert.interpreter").Interpreter(path)

    def run_interpreter(x):
        index = interpreter.get_input_details()[0]["index"]
        interpreter.resize_tensor_input(index, x.shape)
        interpreter.allocate_tensors()
        interpreter.set_tensor(index, x)
        interpreter.invoke()
        return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])

    return run_interpreter


@pytest.mark.parametrize(
    ("suffix", "load_export"),
    [("onnx", load_onnx_export), ("py", load_pytorch_export), ("tflite", load_tflite_export)],
)
def test_dynamic_export_enforces_a_comparison(guarded_model, suffix, load_export, tmp_path):
    if suffix == "tflite":
        pytest.importorskip("ai_edge_litert")
    path = str(tmp_path / f"net.{suffix}")
    mgekit.convert(guarded_model, path, shapes=BATCH_SHAPES, check=False)
    run_export, x = load_export(path), create_rows(7)
    np.testing.assert_allclose(run_export(x), truncate_rows(Tensor(x)).numpy(), 1e-6)
    with pytest.raises(Exception, match=r"(?i)shape"):
        run_export(create_rows(11))


def test_static_export_has_no_guard():
    model = mgekit.trace(lambda x: F.relu(x) if len(x) == 2 else x, {"x": create_rows(2)})
    assert [node.op_type for node in mgekit.to_onnx(model).graph.node] == ["Relu"]
    with pytest.raises(mgekit.MgekitError, match=GUARD_MESSAGE):
        mgekit.to_onnx(model, shapes={"x": (4, 3)})


@pytest.mark.parametrize("readings", [None, {"*": "heuristic"}])
@pytest.mark.parametrize("row_count", [74, "N"])
@pytest.mark.parametrize(
    "forward",
    [
        lambda x: F.relu(x) if len(x) < 50 else x,
        lambda x: x if x.size <= 111 else -x,
        lambda x: x if Tensor(x.shape).numpy()[0] < 50 else -x,
    ],
)
def test_with_shapes_keeps_a_guard(forward, row_count, readings):
    model = reload_model(mgekit.trace(forward, {"x": create_rows(37)}))
    with pytest.raises(mgekit.MgekitError, match=GUARD_MESSAGE):
        resized = mgekit.with_shapes(model, {"x": (row_count, 3)}, readings=readings)
        mgekit.Session(resized).run({"x": create_rows(74)})


def test_with_shapes_accepts_shapes_that_satisfy_the_guards(guarded_model):
    resized = mgekit.with_shapes(guarded_model, {"x": (7, 3)})
    assert_matches_source(truncate_rows, resized, create_rows(7))


@pytest.mark.megengine
def test_megengine_enforces_a_comparison(guarded_model):
    x = create_rows(7)
    (actual,), error = run_in_megengine([(guarded_model, {"x": y}) for y in (x, create_rows(11))])
    np.testing.assert_allclose(actual, truncate_rows(Tensor(x)).numpy(), 1e-6)
    assert "reshape" in error.lower()
