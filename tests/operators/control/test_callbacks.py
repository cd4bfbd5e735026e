import io

import numpy as np
import pytest

import mgekit
from harness import run
from loops import BACKENDS, create_scalar_input, to_lists
from mgekit import ops, params
from mgekit.extend import apply, shallow_copy

all_backends = pytest.mark.parametrize("backend", BACKENDS)


@all_backends
def test_reachable_callbacks_run_once_in_order(backend):
    log = []
    first = ops.nop_callback(lambda: log.append("nop"))
    x, read = ops.input_callback(lambda: log.append("in") or [1, 2], "float32", (5,), [first])
    y = ops.callback_injector(lambda a, b: log.append(to_lists([a, b])), [x * 2, x + 1])
    written = ops.output_callback(lambda a: log.append(a.tolist()), y + y, after=[read])
    ops.nop_callback(lambda: log.append("not needed"), after=[written])
    session = mgekit.Session(mgekit.Model([ops.virtual_dep(y, [written]), read]), backend=backend)
    assert not log
    for _ in range(2):
        assert to_lists(session.run()) == [[2, 4], []]
        assert log == ["nop", "in", [[2, 4], [2, 3]], [4, 8]]
        log.clear()
    assert not session.fallbacks


@all_backends
def test_callbacks_are_not_merged_folded_or_eliminated(backend):
    seen, one = [], ops.constant(1.0)
    duplicates = [ops.callback_injector(seen.append, one) for _ in range(2)]
    for_shape = ops.shape_of(ops.callback_injector(seen.append, one))
    times_zero = ops.callback_injector(seen.append, one) * 0
    assert to_lists(run([duplicates[0] + duplicates[1], for_shape, times_zero], {}, backend)) == [
        [2],
        [1],
        [0],
    ]
    assert len(seen) == 4


@all_backends
def test_input_callback_shape_is_dynamic(backend):
    sizes = iter(range(1, 9))
    x, _ = ops.input_callback(lambda: np.ones(next(sizes), "float32"), "float32", (3,))
    session = mgekit.Session(mgekit.Model([ops.sum(x), ops.shape_of(x)]), backend=backend)
    assert [to_lists(session.run()) for _ in range(8)] == [[[n], [n]] for n in range(1, 9)]


@pytest.mark.parametrize("value", [None, "text", np.ones(2, "int8"), np.ones((2, 2))])
def test_input_callback_rejects_wrong_dtype_or_rank(value):
    x, _ = ops.input_callback(lambda: value, "float32", (2,))
    with pytest.raises(mgekit.RunError, match="InputCallback must return"):
        run([x])


@all_backends
def test_callback_cannot_mutate_graph_or_inputs(backend):
    x, received, input_array = create_scalar_input("x"), [], np.ones(1, "float32")
    tokens = [
        ops.output_callback(lambda a: a.fill(7), x),
        ops.output_callback(received.append, x),
        ops.output_callback(lambda a: received.append(a.flags.writeable), x, borrow=True),
    ]
    y = ops.callback_injector(lambda a: a.fill(7), ops.virtual_dep(x, tokens))
    assert to_lists(run([y], {"x": input_array}, backend)) == [[1]]
    assert input_array.flags.writeable
    input_array[0] = 9
    assert received == [1, False]


@all_backends
@pytest.mark.parametrize("in_loop", [False, True])
def test_callback_exception_propagates_and_session_stays_usable(backend, in_loop):
    failure, x = ValueError("mine"), create_scalar_input("x")

    def raise_if_negative(array):
        if array < 0:
            raise failure

    def build_body(loop):
        loop.add_output(ops.callback_injector(raise_if_negative, x * 2))
        loop.set_condition(loop.counter < 1)

    y = ops.loop(build_body)[0] if in_loop else ops.callback_injector(raise_if_negative, x * 2)
    session = mgekit.Session(mgekit.Model(y + 1), backend=backend)
    with pytest.raises(ValueError, match="mine") as caught:
        session.run({"x": [-1.0]})
    assert caught.value is failure
    assert to_lists(session.run({"x": [1.0]})) == [[3]]


@all_backends
def test_callback_runs_once_per_iteration_in_differentiated_loop(backend):
    x, seen = create_scalar_input("x"), []

    def build_body(loop):
        a = loop.add_input(x, has_assign=True)
        loop.assign(a, ops.callback_injector(seen.append, a * x))
        loop.add_output(a)
        loop.add_output(ops.callback_injector(lambda _: seen.append("not needed"), a))
        loop.set_condition(loop.counter < 2)

    y, _ = ops.loop(build_body)
    session = mgekit.Session(mgekit.Model([y, *mgekit.grad(y, [x])]), backend=backend)
    assert to_lists(session.run({"x": [2.0]})) == [[8], [12]]
    assert seen == [4, 8, 16]
    assert not session.fallbacks


@all_backends
def test_loop_reads_stream_from_input_callback(backend):
    stream = iter([3, 2, 1, 0, 9])

    def build_body(loop):
        item, _ = ops.input_callback(lambda: next(stream), "int32", (1,))
        loop.add_output(item * loop.add_input(10), "all")
        loop.set_condition(item)

    assert run(ops.loop(build_body), {}, backend)[0].ravel().tolist() == [30, 20, 10, 0]


BUILDERS = {
    "InputCallback": lambda fn, x: ops.input_callback(lambda: fn() or 0, "int32", (1,), [x])[1],
    "OutputCallback": ops.output_callback,
    "NopCallback": lambda fn, x: ops.nop_callback(fn, [x]),
    "CallbackInjector": ops.callback_injector,
}


@pytest.mark.parametrize("type", BUILDERS)
def test_callback_is_copyable_but_not_serializable(type):
    calls = []
    y = BUILDERS[type](lambda *arrays: calls.append(1), create_scalar_input("x"))
    run([shallow_copy(y.owner, [create_scalar_input("other")])[y]], {"other": [1.0]})
    assert calls == [1]
    model = mgekit.Model(ops.shape_of(y))
    with pytest.raises(mgekit.UnsupportedError, match=type):
        mgekit.save(model, io.BytesIO())
    with pytest.raises(mgekit.UnsupportedError, match=type):
        mgekit.to_onnx(model)
    with pytest.raises(mgekit.GraphError, match="must be a function"):
        ops.nop_callback(None)


@pytest.mark.parametrize(
    "formula",
    [
        ops.sum,
        lambda v: ops.mean(v, 1),
        lambda v: ops.flatten(v, 1) @ np.ones((32, 2)),
        lambda v: ops.softmax(v[0, :, 1:].transpose(2, 0, 1)),
        lambda v: ops.stack([v, v], 1),
        lambda v: ops.max_pool2d(ops.conv2d(v, np.ones((3, 2, 3, 3)), np.ones(3)), 2),
    ],
)
def test_common_builders_accept_unknown_rank(formula):
    array = np.linspace(0, 1, 32, dtype="float32").reshape(1, 2, 4, 4)
    value, _ = ops.input_callback(lambda: array, "float32")
    session = mgekit.Session(mgekit.Model([formula(value), formula(ops.constant(array))]))
    np.testing.assert_allclose(*session.run({}), rtol=1e-5)
    assert not session.fallbacks


@all_backends
def test_ignore_side_effect_eliminates_only_constant_calls(backend):
    seen, x = [], ops.input("x", "float32", (1,))
    a, b = (ops.callback_injector(seen.append, v, ignore_side_effect=True) for v in (x, [5.0]))
    (y,) = mgekit.Session(mgekit.Model(a + b), backend=backend).run({"x": [1.0]})
    assert (y, seen) == (6, [1])


def test_inference_calls_injector_only_with_invoke_for_static_infer():
    seen, shape = [], ops.shape_of(ops.input("x", "float32", (2, 3)))
    assert ops.callback_injector(seen.append, shape).value is None and not seen
    followed = ops.callback_injector(seen.append, shape, invoke_for_static_infer=True)
    assert followed.value.tolist() == seen[0].tolist() == [2, 3]


def test_allow_auto_dup_permits_injector_in_shared_branch():
    def build_model(**flags):
        x = ops.input("x", "float32", (1,))
        test = params.CondExecPred("CASE_FALLBACK")
        predicates = mgekit.Operator("CondExecPred", [ops.constant(1.0), x], [test]).outputs
        a, b = (apply("CondExecMark", [x, side], params.CondExecMark()) for side in predicates)
        a = ops.callback_injector(len, a, **flags)
        merge = params.CondExecMerge(1)
        return mgekit.Model([apply("CondExecMerge", [a * k, b], merge) for k in (2, 3)])

    assert to_lists(run(build_model(allow_auto_dup=True), {"x": [1.0]})) == [[2], [3]]
    with pytest.raises(mgekit.UnsupportedError, match="share"):
        run(build_model(), {"x": [1.0]})
