from pathlib import Path

import pytest

import mgekit
from differential import compare_with_megengine
from harness import assert_gradient, load_all_cases, run, run_export, run_onnx, select_used_feeds
from mgekit.export.onnx.exporter import export_onnx
from mgekit.graph.registry import Opaque, load_all_rules
from mgekit.transforms.respecialize.instantiation import RespecializationError

SEEDS = range(3)
#: The cases whose export may require static shapes. Any other must export fully dynamic.
NEED_FIXED_SIZES = Path(__file__).with_name("need_fixed_sizes.txt").read_text("utf-8").split()
#: The operators that are internal to mgekit, that call the host, or that cannot run.
TESTED_ELSEWHERE = {
    "Linear", "StackedMatrixMul", "Deconvolution", "Dequantize", "ReadState", "UpdateState",
    "Branch", "InputMaker", "CounterProvider", "VirtualLoss", "InvalidGrad",
    "InputCallback", "OutputCallback", "NopCallback", "CallbackInjector",
}  # fmt: skip


def parametrize_cases(cases):
    ids = [f"{case.build.__module__.removeprefix('cases.')}.{case.name}" for case in cases]
    return pytest.mark.parametrize("case", cases, ids=ids)


def export_dynamic_model(model, shapes, opset):
    try:
        return mgekit.to_onnx(model, shapes=shapes, opset=opset)
    except RespecializationError as error:
        # A dynamic dimension that must match a constant's has several readings.
        assert "is ambiguous" in str(error)
        return export_onnx(model, shapes, opset)


@parametrize_cases(load_all_cases())
def test_onnxruntime_matches_numpy(case):
    for seed in SEEDS:
        model, feeds = case.draw(seed)
        session = mgekit.Session(model, backend="onnxruntime", threads=1)
        expected = run(model, feeds)
        case.assert_close(session.run(select_used_feeds(model, feeds)), expected)
        assert case.not_exported or not session.fallbacks
        for var, value in zip(model.outputs, expected):
            assert len(var.shape) == value.ndim
            assert all(size in (None, actual) for size, actual in zip(var.shape, value.shape))


@parametrize_cases([case for case in load_all_cases() if not case.not_exported])
def test_dynamic_shape_export_matches_numpy(case):
    for seed, opset in zip(SEEDS, (17, None)):
        model, feeds = case.draw(seed)
        dynamic_shapes = {x.name: [f"{x.name}_{i}" for i in range(x.ndim)] for x in model.inputs}
        try:
            proto = export_dynamic_model(model, dynamic_shapes, opset)
            actual = run_onnx(proto, select_used_feeds(model, feeds))
        except mgekit.UnsupportedError:
            if case.name not in NEED_FIXED_SIZES:
                raise
            actual = run_export(model, select_used_feeds(model, feeds), opset=opset)
        case.assert_close(actual, run(model, feeds))


@parametrize_cases([case for case in load_all_cases() if not case.not_exported])
def test_old_opset_export_matches_numpy(case):
    for seed, opset in zip(SEEDS, (11, 12 + len(case.name) % 5)):
        model, feeds = case.draw(seed)
        try:
            actual = run_export(model, select_used_feeds(model, feeds), opset=opset)
        except mgekit.UnsupportedError as error:
            # Scatter with a reduction requires opset 16, and bfloat16 requires opset 13.
            scatters = b"reduction" in mgekit.to_onnx(model, opset=17).SerializeToString()
            dtypes = [var.dtype for op in model.operators for var in op.outputs]
            assert scatters or "bfloat16" in dtypes, error
        else:
            case.assert_close(actual, run(model, feeds))


@parametrize_cases([case for case in load_all_cases() if case.not_exported])
def test_unexportable_case_raises(case):
    with pytest.raises(mgekit.UnsupportedError):
        mgekit.to_onnx(case.draw(0)[0])


def test_every_operator_has_a_case():
    models = [case.draw(seed)[0] for case in load_all_cases() for seed in SEEDS]
    covered_types = {op.type for model in models for op in model.operators}
    builtin_types = {
        name
        for name, rules in load_all_rules().items()
        if type(rules).__module__.startswith("mgekit.") and not isinstance(rules, Opaque)
    }
    assert builtin_types - covered_types <= TESTED_ELSEWHERE


@parametrize_cases([case for case in load_all_cases() if case.gradient])
def test_gradient_matches_finite_differences(case):
    for seed, backend in zip(SEEDS, ("numpy", "onnxruntime", "numpy")):
        assert_gradient(*case.draw(seed), backend)


@pytest.mark.megengine
def test_cases_match_megengine():
    failures, _ = compare_with_megengine(
        [case for case in load_all_cases() if not case.not_refereed], range(2)
    )
    assert not failures
