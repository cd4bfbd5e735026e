import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import mgekit
from harness import run
from loops import (
    BACKENDS,
    DOUBLING_OUTPUTS,
    assert_doubles,
    build_doubling_loop,
    create_scalar_input,
    to_lists,
)
from mgekit import GraphError, ops
from mgekit.extend import shallow_copy


def build_counting_loop(x, condition, mode="all"):
    def build_body(loop):
        loop.add_input(x)
        loop.add_output(loop.counter, mode)
        loop.set_condition(condition(loop.counter))

    return ops.loop(build_body)[0]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("is_data_dependent", [False, True])
def test_loop_computes_values_and_gradients(backend, is_data_dependent):
    assert_doubles(
        mgekit.Model(build_doubling_loop(create_scalar_input("x"), is_data_dependent)), backend
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_loop_survives_copy_and_pickle(backend):
    outputs = build_doubling_loop(create_scalar_input("old"))
    x = create_scalar_input("x")
    mapping = shallow_copy(outputs[0].owner, [x, x])
    model = mgekit.Model([mapping[y] for y in outputs])
    assert_doubles(model, backend)
    assert_doubles(pickle.loads(pickle.dumps(model)), backend)
    assert to_lists(run(outputs, {"old": [2.0]})) == DOUBLING_OUTPUTS


def test_copy_maps_and_reinfers_body():
    x, outside, seen = create_scalar_input("x"), create_scalar_input("outside"), {}

    def build_body(loop):
        a = seen["state"] = loop.add_input(x, has_assign=True)
        seen["counter"], seen["unused"] = loop.counter, a - 1
        loop.assign(a, seen.setdefault("next", a * outside))
        loop.add_output(a)
        loop.set_condition(loop.counter < 1)

    (y,) = ops.loop(build_body)
    mapping = shallow_copy(y.owner, [ops.input("wide", "float32", (2, 3)), outside])
    assert [mapping[v].shape for v in (y, seen["state"], seen["next"])] == [(2, 3)] * 3
    assert mapping[seen["counter"]].owner.type == "CounterProvider"
    assert mapping[seen["state"]].owner.type == "InputMaker"
    with pytest.raises(GraphError, match="used by its body"):
        mapping[seen["unused"]]


@pytest.mark.parametrize("backend", BACKENDS)
def test_states_update_simultaneously(backend):
    def build_body(loop):
        a, b = loop.add_input(1, has_assign=True), loop.add_input(1, has_assign=True)
        loop.assign(a, b)
        loop.assign(b, a + b)
        loop.add_output(a, "all")
        loop.set_condition(b < 10)

    assert run(ops.loop(build_body), backend=backend)[0].ravel().tolist() == [1, 1, 2, 3, 5, 8]


@pytest.mark.parametrize(
    ("condition", "iteration_count"),
    [
        (lambda i: i < 3, 4),
        (lambda i: i <= 3, 5),
        (lambda i: i + 1 < 3, 3),
        (lambda i: 2 + i <= 0, 1),
        (lambda i: i < 2.5, 4),
        (lambda i: i <= 2.5, 4),
        (lambda i: ops.constant(3) > i, 4),
        (lambda i: i < -4, 1),
        (lambda i: False, 1),
    ],
)
def test_static_trip_count_is_inferred(condition, iteration_count):
    y = build_counting_loop(create_scalar_input("x"), condition)
    assert y.shape == (iteration_count, 1)
    for backend in BACKENDS:
        assert run([y], {"x": [0.0]}, backend)[0].ravel().tolist() == list(range(iteration_count))


def test_trip_count_follows_input_shape():
    x = ops.input("x", "float32", (3,))
    model = mgekit.Model(build_counting_loop(x, lambda i: i + 1 < ops.shape_of(x, 0), "sum"))
    session = mgekit.Session(model)
    for size in range(1, 9):
        assert session.run({"x": np.zeros(size)})[0] == sum(range(size))
    assert not session.fallbacks


def test_loop_exports_as_one_node_with_simplified_body():
    x = create_scalar_input("x")

    def build_body(loop):
        a = loop.add_input(x, has_assign=True)
        loop.assign(a, ops.tanh(ops.identity(a)) * (ops.constant(2.0) + 1))
        loop.add_output(a, "all")
        loop.set_condition(loop.counter < 4)

    proto = mgekit.to_onnx(mgekit.Model(ops.loop(build_body)))
    onnx.checker.check_model(proto, full_check=True)
    (node,) = proto.graph.node
    assert node.op_type == "Loop"
    assert [n.op_type for n in node.attribute[0].g.node if n.op_type != "Identity"] == [
        "Tanh",
        "Mul",
    ]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("mode", ["state", "all", "sum"])
def test_shape_change_between_iterations_raises(backend, mode):
    x = ops.input("x", "float32", (3,))

    def build_body(loop):
        a, growing = loop.add_input(x[:1], has_assign=True), x[: loop.counter + 1]
        loop.assign(a, growing if mode == "state" else a)
        loop.add_output(a if mode == "state" else growing, "last" if mode == "state" else mode)
        loop.set_condition(loop.counter < 2)

    with pytest.raises(mgekit.RunError, match="changes its shape"):
        run(ops.loop(build_body), {"x": np.ones(3)}, backend)


def complete_loop(loop, x):
    loop.add_output(loop.add_input(x))
    loop.set_condition(False)


@pytest.mark.parametrize(
    ("build_body", "message"),
    [
        (lambda loop, x: loop.set_condition(x), "has no output"),
        (lambda loop, x: loop.add_output(x), "has no condition"),
        (lambda loop, x: (loop.add_output(1), loop.set_condition(0)), "has no input"),
        (lambda loop, x: loop.add_output(x, "product"), "got 'product'"),
        (lambda loop, x: loop.add_output(x > 0, "sum"), "'sum' must have a floating-point"),
        (lambda loop, x: loop.set_condition([1, 2]), "element counts of the condition"),
        (lambda loop, x: (loop.add_input(x, True), complete_loop(loop, x)), "not assigned"),
        (lambda loop, x: loop.assign(loop.add_input(x), x), "has_assign"),
        (lambda loop, x: loop.assign(loop.add_input(x, True), loop.counter), "same dtype"),
        (lambda loop, x: loop.assign(loop.add_input(x, True), [1, 2]), "shapes of a state"),
        (lambda loop, x: [loop.assign(a, x) for a in [loop.add_input(x, True)] * 2], "twice"),
        (lambda loop, x: loop.add_input(loop.counter + 1), "from outside"),
    ],
)
def test_invalid_loop_bodies_are_rejected(build_body, message):
    with pytest.raises(GraphError, match=message):
        ops.loop(lambda loop: build_body(loop, create_scalar_input("x")))


def test_body_variables_cannot_escape_loop():
    kept = []
    ops.loop(lambda loop: (kept.append(loop), complete_loop(loop, create_scalar_input("x"))))
    with pytest.raises(GraphError, match="finished"):
        kept[0].add_output(1)
    with pytest.raises(GraphError, match="only inside its loop"):
        mgekit.Session(mgekit.Model(kept[0].counter + 1))


def test_parameter_created_in_body_belongs_to_model():
    def build_body(loop):
        loop.add_output(ops.parameter([3.0], "w") * loop.counter, "sum")
        loop.set_condition(loop.counter < 2)

    model = mgekit.Model(ops.loop(build_body))
    assert to_lists(run(mgekit.replace(model, {"w": [5.0]}))) == [[15]]
    assert to_lists(run(mgekit.grad(model.outputs[0], [model.var("w")]))) == [[3]]


@pytest.mark.parametrize("backend", BACKENDS)
def test_unused_infinite_derivatives_do_not_reach_gradient(backend):
    x = create_scalar_input("x")

    def build_body(loop):
        a = loop.add_input(x, has_assign=True)
        loop.assign(a, ops.sqrt(a) - 1)  # the derivative is infinite at the final state, 0
        loop.add_output(a)
        loop.add_output(ops.sqrt(1 - a))  # and this one at the initial state, 1
        loop.set_condition(loop.counter < 1)

    gradients = [mgekit.grad(y, [x])[0] for y in ops.loop(build_body)]
    assert to_lists(run(gradients, {"x": [1.0]}, backend)) == [[0.5], [-0.25]]


def test_random_body_has_no_gradient():
    x = ops.input("x", "float32", (50,))

    def build_body(loop):
        loop.add_output(ops.dropout(x, 0.5, seed=1), "all")
        loop.set_condition(loop.counter < 1)

    (y,) = ops.loop(build_body)
    for backend in BACKENDS:
        first, second = run([y], {"x": np.ones(50)}, backend)[0]
        assert (first != second).any()
    with pytest.raises(GraphError, match=r"Loop has no gradient.*Dropout"):
        mgekit.Session(mgekit.Model(mgekit.grad(y, [x])))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("on_host", [False, True])
def test_loop_session_is_thread_safe(backend, on_host):
    x = create_scalar_input("x")
    y = build_counting_loop(
        x, lambda i: i < (ops.callback_injector(id, x) if on_host else x), "sum"
    )
    session = mgekit.Session(mgekit.Model(y), backend=backend, threads=1)
    with ThreadPoolExecutor(4) as pool:
        sums = pool.map(lambda n: session.run({"x": [float(n)]})[0].item(), range(24))
        assert list(sums) == [n * (n + 1) // 2 for n in range(24)]


def test_deep_body_does_not_exceed_recursion_limit():
    x = create_scalar_input("x")

    def build_body(loop):
        a = value = loop.add_input(x, has_assign=True)
        for _ in range(1100):
            value = -value
        loop.assign(a, value * 2)
        loop.add_output(a)
        loop.set_condition(loop.counter < 1)

    model = pickle.loads(pickle.dumps(mgekit.Model(mgekit.grad(ops.loop(build_body)[0], [x]))))
    assert to_lists(run(model, {"x": [1.0]})) == [[2]]


INFINITE_LOOP_PROGRAM = """
import signal, sys, threading, mgekit
from mgekit import ops

x = ops.input("x", "float32", (1,))
def body(loop):
    loop.add_output(loop.counter)
    loop.set_condition(x)

signal.signal(signal.SIGINT, signal.default_int_handler)
for backend in "numpy", "onnxruntime":
    session = mgekit.Session(mgekit.Model(ops.loop(body)), backend=backend, threads=1)
    session.run({"x": [0.0]})
    try:
        threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
        session.run({"x": [1.0]})
    except KeyboardInterrupt:
        print(backend, session.run({"x": [0.0]})[0], sorted(session.fallbacks))
"""


def test_infinite_loop_is_interruptible():
    process = subprocess.run(
        [sys.executable, "-c", INFINITE_LOOP_PROGRAM], capture_output=True, text=True, timeout=60
    )
    assert process.stdout.splitlines() == ["numpy [0] []", "onnxruntime [0] []"], process.stderr
