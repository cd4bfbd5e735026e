import io
from pathlib import Path

import numpy as np
import pytest

import megengine_reference
import mgekit
from harness import load_all_cases, run
from loops import (
    BACKENDS,
    DOUBLING_OUTPUTS,
    assert_doubles,
    build_doubling_loop,
    create_scalar_input,
    to_lists,
)
from mgekit import UnsupportedError, ops

GOLDEN = Path(__file__).parents[2] / "golden"
STATIC = ("loop_over_a_sequence", "nested_loops", "gradient_of_a_loop")


def save_loop_model(model, **options):
    file = io.BytesIO()
    mgekit.save(model if isinstance(model, mgekit.Model) else mgekit.Model(model), file, **options)
    return file.getvalue()


def unroll_model(model):
    return mgekit.load(save_loop_model(model, unroll=True))


def select_cases(names):
    return [case for case in load_all_cases() if case.name in names]


@pytest.mark.parametrize("format", ["v0", "v1", "v2"])
def test_loop_round_trips(format):
    data = save_loop_model(
        build_doubling_loop(create_scalar_input("x"), is_data_dependent=True), format=format
    )
    for backend in BACKENDS:
        assert_doubles(mgekit.load(data), backend)
    assert save_loop_model(mgekit.load(data), format=format) == data


@pytest.mark.parametrize("format", ["v1", "v2"])
def test_golden_loop_files_load(format):
    model = mgekit.load(GOLDEN / f"loop.{format}.mge")
    assert model.output_names == ("last", "all", "sum", "next")
    assert_doubles(model, "numpy")


@pytest.mark.parametrize("format", ["v1", "v2"])
def test_random_loops_round_trip(format):
    for case in select_cases([*STATIC, "loop_whose_sizes_depend_on_data", "loop_of_other_dtypes"]):
        model, feeds = case.draw(0)
        data = save_loop_model(model, format=format)
        loaded = mgekit.load(data)
        assert [y.shape for y in loaded.outputs] == [y.shape for y in model.outputs]
        case.assert_close(run(loaded, feeds), run(model, feeds))
        assert save_loop_model(loaded, format=format) == data


@pytest.mark.parametrize(
    ("old", "new", "error", "message"),
    [
        (b"Loop\0\1\0\0\0", b"Loop\0\2\0\0\0", UnsupportedError, "version 2"),
        (b"mgekit.Loop", b"others.Loop", UnsupportedError, "does not start with mgekit's header"),
        (b"Loop\0\1\0\0\0\1\0\0", b"Loop\0\1\0\0\0\1\0\3", mgekit.FormatError, "damaged"),
        (b"Loop\0\1\0\0\0\1\0\0", b"Loop\0\1\0\0\0\1\1\0", mgekit.FormatError, "outputs"),
    ],
)
def test_invalid_loop_header_is_rejected(old, new, error, message):
    data = (GOLDEN / "loop.v2.mge").read_bytes()
    assert data.count(old) == 1
    with pytest.raises(error, match=message):
        mgekit.load(data.replace(old, new))


def test_corrupt_loop_raises_only_mgekit_errors():
    data, rng = (GOLDEN / "loop.v2.mge").read_bytes(), np.random.default_rng(0)
    error_count = 0
    for _ in range(200):
        damaged = bytearray(data)
        damaged[rng.integers(len(data))] = rng.integers(8)
        try:
            mgekit.load(bytes(damaged))
        except mgekit.MgekitError:
            error_count += 1
    assert error_count


def test_unrolling_preserves_outputs():
    model = unroll_model(build_doubling_loop(create_scalar_input("x")))
    assert not {op.type for op in model.operators} & {"Loop", "InputMaker", "CounterProvider"}
    assert to_lists(run(model, {"x": [2.0]})) == DOUBLING_OUTPUTS
    for case in select_cases(STATIC):
        for seed in range(3):
            model, feeds = case.draw(seed)
            case.assert_close(run(unroll_model(model), feeds), run(model, feeds))


def build_row_loop(x, value):
    def build_body(loop):
        loop.add_output(value(x[loop.counter]))
        loop.set_condition(loop.counter + 1 < ops.shape_of(x, 0))

    return ops.loop(build_body)


def test_unrolled_loop_rejects_other_trip_count():
    model = unroll_model(build_row_loop(ops.input("x", "float32", (3, 2)), lambda row: row))
    assert to_lists(run(model, {"x": np.eye(3)})) == [[0, 0, 1]]
    with pytest.raises(mgekit.RunError, match="AssertEqual"):
        run(model, {"x": np.eye(4)})


def test_unrolled_loop_keeps_assertions_of_every_iteration():
    model = unroll_model(
        build_row_loop(ops.input("x", "float32", (3,)), lambda x: ops.assert_equal(x, 1.0))
    )
    with pytest.raises(mgekit.RunError, match="expected 5"):
        run(model, {"x": [5.0, 1, 1]})


def test_unsupported_unrolling_raises(monkeypatch):
    with pytest.raises(UnsupportedError, match="depends on data"):
        unroll_model(build_doubling_loop(create_scalar_input("x"), is_data_dependent=True))
    with pytest.raises(UnsupportedError, match="Dropout"):
        unroll_model(build_row_loop(create_scalar_input("x"), lambda x: ops.dropout(x, 0.5)))
    monkeypatch.setenv("MGEKIT_MAX_OPERATORS", "100")
    with pytest.raises(UnsupportedError, match="MGEKIT_MAX_OPERATORS"):
        unroll_model(
            ops.loop(
                lambda loop: (loop.add_output(create_scalar_input("x")), loop.set_condition(1))
            )
        )


@pytest.mark.megengine
def test_megengine_runs_unrolled_loops():
    samples = [(case, *case.draw(seed)) for case in select_cases(STATIC) for seed in range(3)]
    rows = unroll_model(build_row_loop(ops.input("x", "float32", (3, 2)), lambda row: row))
    runs = [(unroll_model(model), feeds) for _, model, feeds in samples]
    *results, error_message = megengine_reference.run_in_megengine(
        [*runs, (rows, {"x": np.eye(4, dtype="float32")})]
    )
    for (case, model, feeds), result in zip(samples, results):
        assert not isinstance(result, str), result
        case.assert_close(result, run(model, feeds))
    assert isinstance(error_message, str)


@pytest.mark.megengine
@pytest.mark.parametrize("case", select_cases(["rnn", "lstm"]), ids=["rnn", "lstm"])
def test_megengine_runs_an_unrolled_recurrent_gradient(case):
    model, feeds = case.draw(0)
    gradient = mgekit.Model(mgekit.grad(model.outputs[0], model.inputs[:1]))
    (result,) = megengine_reference.run_in_megengine([(unroll_model(gradient), feeds)])
    assert not isinstance(result, str), result
    case.assert_close(result, run(gradient, feeds))
