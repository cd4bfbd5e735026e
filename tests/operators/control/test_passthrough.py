import io
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

import megengine_reference
import mgekit
from harness import run
from loops import BACKENDS, create_scalar_input, to_lists
from mgekit import GraphError, RunError, ops, params
from mgekit.extend import apply

all_backends = pytest.mark.parametrize("backend", BACKENDS)


def create_vector_input(name, size=3):
    return ops.input(name, "float32", (size,))


def save_and_load(outputs):
    file = io.BytesIO()
    mgekit.save(mgekit.Model(outputs), file)
    return mgekit.load(file.getvalue())


def run_exported_onnx(outputs, feeds):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    proto = mgekit.to_onnx(mgekit.Model(outputs))
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    return session.run(None, {name: np.float32(value) for name, value in feeds.items()})


def build_assertion(form, a, b):
    if form == "two inputs":
        return apply("AssertEqual", [a, b], params.AssertEqual())
    if form == "only its shape":
        return ops.ones_like(ops.assert_equal(a, b)) * a
    if form == "only its order":
        return ops.virtual_dep(a, [ops.assert_equal(a, b)])

    def build_body(loop):
        loop.add_output(ops.ones_like(ops.assert_equal(a, b)) * a)
        loop.set_condition(loop.counter < 1)

    return ops.loop(build_body)[0] if form == "in a loop" else ops.assert_equal(a, b)


@pytest.mark.parametrize(
    "form", ["plain", "two inputs", "only its shape", "only its order", "in a loop"]
)
def test_assert_equal_is_enforced_on_every_backend(form):
    outputs, expected = (
        [build_assertion(form, create_vector_input("a"), create_vector_input("b"))],
        [1, 1000, 0],
    )
    runners = [lambda feeds, backend=backend: run(outputs, feeds, backend) for backend in BACKENDS]
    runners += [
        lambda feeds: run(save_and_load(outputs), feeds),
        lambda f: run_exported_onnx(outputs, f),
    ]
    for runner in runners:
        feeds = {"a": np.float32(expected), "b": np.float32([1, 1000.05, 5e-5])}
        assert to_lists(runner(feeds)) == [expected]
        for mismatching in ([1, 1000.5, 0], [1, np.nan, 0], [1, 1000, np.nan]):
            with pytest.raises(
                Exception, match=r"AssertEqual failed.*at \[\d\]|out of data bounds"
            ):
                runner({**feeds, "b": np.float32(mismatching)})


def test_assert_equal_checks_only_error_input(capsys):
    y = ops.assert_equal(1.0, 5.0, 0.5, error=create_scalar_input("e"), verbose=True)
    assert to_lists(run([y], {"e": [0.5]})) == [[1]]
    assert "err=0.5" in capsys.readouterr().out
    for error in (-0.1, 0.6, np.nan):
        with pytest.raises(RunError, match="AssertEqual"):
            run([y], {"e": [error]})
    with pytest.raises(GraphError, match="element counts of error"):
        ops.assert_equal(1, 1, error=[0, 0])


def test_assert_equal_distinguishes_large_integers():
    with pytest.raises(RunError, match="AssertEqual"):
        run([ops.assert_equal(2**30, 2**30 + 1, 0)])


@all_backends
def test_sleep_waits_only_at_run_time(backend, monkeypatch):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    model = save_and_load([ops.sleep(ops.sleep(1.0, 100), 7, device=False) + 1])
    session = mgekit.Session(model, backend=backend)
    mgekit.to_onnx(model)
    assert not waits
    assert to_lists(session.run()) == to_lists(session.run()) == [[2]]
    assert waits == [100, 100]
    with pytest.raises(GraphError, match="seconds must be in"):
        ops.sleep(1, -1)


@all_backends
def test_shape_hint_restores_dynamic_dimensions(backend):
    hidden = ops.mark_dynamic_var(create_vector_input("x"))
    assert hidden.shape == (None,)
    assert ops.mark_dynamic_var(1).value is None
    hinted, enforced = ops.shape_hint(hidden, (3,)), ops.shape_hint(hidden, (3,), const=True)
    assert hinted.shape == enforced.shape == (3,)
    assert to_lists(run([ops.shape_of(hinted)], {"x": np.ones(5)}, backend)) == [[5]]
    assert to_lists(run([enforced], {"x": np.ones(3)}, backend)) == [[1, 1, 1]]
    with pytest.raises(RunError, match="promises the shape"):
        run([enforced], {"x": np.ones(5)}, backend)
    with pytest.warns(UserWarning, match="ignored"):
        assert ops.shape_hint(create_vector_input("x"), (4,)).shape == (3,)


@all_backends
def test_mark_no_broadcast_rejects_broadcasting(backend):
    marked = ops.mark_no_broadcast_elemwise(create_scalar_input("x"))
    with pytest.raises(GraphError, match="MarkNoBroadcastElemwise"):
        marked + create_vector_input("y")
    model = mgekit.Model(marked + create_scalar_input("y"))
    assert to_lists(run(model, {"x": [1.0, 2], "y": [1.0]}, backend)) == [[2, 3]]
    with pytest.raises(RunError, match="MarkNoBroadcastElemwise"):
        run(model, {"x": [1.0], "y": [1.0, 2]}, backend)


def test_storage_hints_preserve_values():
    x = create_scalar_input("x")
    session = mgekit.Session(mgekit.Model(ops.persistent_output_storage(x + 1)))
    first = session.run({"x": [1.0]})
    assert to_lists([*first, *session.run({"x": [5.0]})]) == [[2], [6]]
    with pytest.raises(GraphError, match="static shape"):
        mgekit.Session(mgekit.Model(ops.persistent_output_storage(ops.mark_dynamic_var(x))))
    assert to_lists(run([ops.require_input_dynamic_storage(x)], {"x": [1.0]})) == [[1]]


def test_save_names_unserializable_operator():
    x = create_scalar_input("x")
    unsaved = [
        ops.require_input_dynamic_storage,
        ops.invalid_grad,
        lambda x: ops.shape_hint(x, [1]),
    ]
    for y in [build(x) for build in unsaved] + [ops.virtual_loss([x], [x])]:
        with pytest.raises(mgekit.MgekitError, match=y.owner.type):
            save_and_load([y])


def build_accumulator():
    w = ops.parameter([1.0, 2.0], "w")
    return mgekit.Model(
        [w * 1, ops.add_update(ops.add_update(w, create_scalar_input("x")), 0, alpha=2)]
    )


@all_backends
def test_state_is_per_session(backend):
    model = save_and_load(build_accumulator().outputs)
    first, second = (mgekit.Session(model, backend=backend) for _ in range(2))
    assert to_lists(first.run({"x": [1.0]})) == [[1, 2], [4, 6]]
    first.run({"x": [1.0]})[1].fill(0)
    assert to_lists(first.run({"x": [1.0]})) == [[10, 14], [22, 30]]
    assert to_lists(second.run({"x": [0.0]})) == [[1, 2], [2, 4]]
    assert model.var("w").value.tolist() == [1, 2]
    with pytest.raises(mgekit.MgekitError, match="shape"):
        first.run({"x": [1.0, 2, 3]})
    assert not first.fallbacks


def test_add_update_is_atomic():
    session = mgekit.Session(mgekit.Model(ops.add_update(ops.parameter([0], "count"), 1)))
    with ThreadPoolExecutor(4) as pool:
        counts = pool.map(lambda _: session.run()[0].item(), range(200))
        assert sorted(counts) == list(range(1, 201))


def test_unsupported_state_update_raises():
    with pytest.raises(mgekit.UnsupportedError, match=r"AddUpdate \(it keeps state"):
        mgekit.to_onnx(build_accumulator())
    with pytest.raises(GraphError, match="constant"):
        ops.add_update(ops.constant(1.0), 1)
    with pytest.raises(mgekit.UnsupportedError, match="through Subtensor"):
        run([ops.add_update(ops.parameter([1.0, 2.0], "w")[:1], 1)])


@pytest.mark.megengine
def test_add_update_and_assert_equal_match_megengine():
    a, b = create_vector_input("a", 1), create_vector_input("b", 1)
    one, two = np.float32([1]), np.float32([2])
    jobs = [(build_accumulator(), {"x": one})]
    jobs += [
        (mgekit.Model(build_assertion("two inputs", a, b)), {"a": one, "b": x}) for x in (one, two)
    ]
    updated, passed, failed = megengine_reference.run_in_megengine(jobs)
    assert to_lists(updated)[1] == [4, 6]
    assert to_lists(passed) == [[1]]
    assert isinstance(failed, str)


def test_assert_equal_logs_without_throw_on_error(caplog):
    x = ops.input("x", "float32", (1,))
    model = mgekit.Model(ops.assert_equal(x, x + 1, throw_on_error=False))
    for candidate in (model, mgekit.from_onnx(mgekit.to_onnx(model))):
        assert mgekit.Session(candidate).run({"x": [1.0]})[0] == 1
    (record,) = [record for record in caplog.records if record.levelname == "ERROR"]
    assert "expected 1 and got 2" in record.getMessage()
    with pytest.raises(mgekit.UnsupportedError, match="only logs"):
        mgekit.save(model, io.BytesIO())
