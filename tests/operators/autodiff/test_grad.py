"""Tests of `grad`. The gradient rules of the operators are checked in test_cases.py."""

import io

import pytest

import mgekit
from harness import run
from loops import BACKENDS, build_doubling_loop, create_scalar_input, to_lists
from mgekit import GraphError, ops

all_backends = pytest.mark.parametrize("backend", BACKENDS)
FEEDS = {"x": [2.0], "w": [3.0]}


def save_and_load(outputs, **options):
    file = io.BytesIO()
    mgekit.save(mgekit.Model(outputs), file, **options)
    return mgekit.load(file.getvalue())


def test_grad_handles_repeated_and_unrelated_variables():
    x, w = create_scalar_input("x"), create_scalar_input("w")
    middle = x * x
    y = ops.concat([middle * x, x])
    assert to_lists(run(mgekit.grad(y, [x, w, middle, x, y]), FEEDS)) == [
        [13],
        [0],
        [2],
        [13],
        [1, 1],
    ]


@pytest.mark.parametrize(
    "xs", [create_scalar_input("x"), [1.0], [create_scalar_input("i", "int32")]]
)
def test_grad_rejects_invalid_arguments(xs):
    with pytest.raises(GraphError, match="grad"):
        mgekit.grad(create_scalar_input("y"), xs)


@all_backends
def test_undefined_gradient_raises_only_when_used(backend):
    x, w = create_scalar_input("x"), create_scalar_input("w")
    dx, dw = mgekit.grad(ops.persistent_output_storage(x) * w, [x, w])
    assert to_lists(run([dw], FEEDS, backend)) == [[2]]
    message = "PersistentOutputStorage has no gradient for its input 0, <'x'"
    for use in (mgekit.Session, mgekit.to_onnx, lambda model: save_and_load(model.outputs)):
        with pytest.raises(GraphError, match=message):
            use(mgekit.Model(dx))
    with pytest.raises(GraphError, match=message):
        run(mgekit.grad(dx * x, [x]), FEEDS)


def test_undefined_gradient_in_loop_raises_only_when_used():
    x, w = create_scalar_input("x"), create_scalar_input("w")

    def build_body(loop):
        loop.add_output(ops.set_grad(x, ops.invalid_grad) * w, "sum")
        loop.set_condition(loop.counter < 2)

    dx, dw = mgekit.grad(ops.loop(build_body)[0], [x, w])
    assert to_lists(run([dw], FEEDS)) == to_lists(run(save_and_load([dw]), FEEDS)) == [[6]]
    with pytest.raises(GraphError, match="InvalidGrad"):
        run([dx], FEEDS)


@all_backends
def test_set_grad_overrides_gradient(backend):
    x = create_scalar_input("x")
    ys = [ops.set_grad(x, fn) * 100 + x for fn in (None, lambda x: x * 5, lambda x: 7)]
    assert (
        to_lists(run(ys, FEEDS, backend)) == to_lists(run(save_and_load(ys), FEEDS)) == [[202]] * 3
    )
    expected = [[1], [11], [8]]
    assert to_lists(run([mgekit.grad(y, [x])[0] for y in ys], FEEDS, backend)) == expected
    virtual = [ops.virtual_grad(y, x) for y in ys]
    assert (
        to_lists(run(virtual, FEEDS, backend))
        == to_lists(run(save_and_load(virtual), FEEDS))
        == expected
    )


@all_backends
def test_virtual_loss_seeds_gradients(backend):
    x, w = create_scalar_input("x"), create_scalar_input("w")
    loss = ops.virtual_loss([x * x, x * w], [10.0, w])
    assert (loss.dtype, loss.shape) == ("float32", (1,))
    assert to_lists(run(mgekit.grad(loss, [x, w]), FEEDS, backend)) == [[49], [6]]
    assert to_lists(run(save_and_load([ops.virtual_grad(loss, x)]), FEEDS, backend)) == [[49]]
    with pytest.raises(mgekit.RunError, match="VirtualLoss has no value"):
        run([loss], FEEDS, backend)
    with pytest.raises(GraphError, match="shapes"):
        ops.virtual_loss([x], [[1.0, 2.0]])


@all_backends
def test_virtual_grad_is_serialized_and_nests(backend):
    x = create_scalar_input("x")
    first = ops.virtual_grad(x * x * x, x)
    model = save_and_load(
        [first, ops.virtual_grad(first, x), ops.virtual_grad(build_doubling_loop(x)[2], x)]
    )
    assert [y.owner.type for y in model.outputs] == ["VirtualGrad"] * 3
    assert to_lists(run(model, FEEDS, backend)) == [[12], [12], [17]]


@all_backends
def test_virtual_grad_runs_inside_loop(backend):
    x = create_scalar_input("x")

    def build_body(loop):
        a = loop.add_input(x, has_assign=True)
        loop.assign(a, a - ops.virtual_grad(a * a, a) / 4)
        loop.add_output(a)
        loop.set_condition(loop.counter < 2)

    (y,) = ops.loop(build_body)
    assert to_lists(run([y, *mgekit.grad(y, [x])], FEEDS, backend)) == [[0.5], [0.25]]


def test_gradient_expansion_is_limited(monkeypatch):
    monkeypatch.setenv("MGEKIT_MAX_OPERATORS", "500")
    x = y = create_scalar_input("x")
    for _ in range(40):
        y = ops.virtual_grad(ops.sin(y) * y, x)
    with pytest.raises(mgekit.UnsupportedError, match="MGEKIT_MAX_OPERATORS"):
        mgekit.Session(mgekit.Model(y))

    def build_nested_loop(depth):
        def build_body(loop):
            loop.add_output(build_nested_loop(depth - 1) if depth else x * x)
            loop.set_condition(False)

        return ops.loop(build_body)[0]

    with pytest.raises(GraphError, match="MGEKIT_MAX_OPERATORS"):
        mgekit.Session(mgekit.Model(ops.virtual_grad(build_nested_loop(15), x)))
    with pytest.raises(mgekit.UnsupportedError, match="MGEKIT_MAX_NESTING"):
        build_nested_loop(16)
