"""The importer compared with ONNX Runtime, at shapes other than the example shapes."""

import functools

import numpy as np
import onnxruntime
import pytest

import megengine_reference
import mgekit
from harness import has_loop
from mgekit.frontends.onnx import import_onnx
from onnx_cases import CASES, DIM_BINDINGS, generate_feeds


@functools.cache
def import_case(name):
    """Return the imported model, and its inputs and expected outputs for each set of dimensions."""
    proto = CASES[name]()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    source = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    imported, samples = import_onnx(proto), []
    for dim_bindings in DIM_BINDINGS:
        feeds = generate_feeds(proto, dim_bindings)
        narrowed_feeds = {
            v.name: np.atleast_1d(feeds[v.name]).astype(v.dtype) for v in imported.model.inputs
        }
        samples.append((narrowed_feeds, source.run(None, feeds)))
    return imported, samples


def assert_outputs_close(results, expected):
    assert not isinstance(results, str), results
    for actual, reference in zip(results, map(np.atleast_1d, expected), strict=True):
        reference = reference.astype(np.int32) if reference.dtype == np.int64 else reference
        tolerance = 2e-5 if reference.dtype.kind == "f" else 0
        np.testing.assert_allclose(actual, reference, tolerance, tolerance, strict=True)


@pytest.mark.parametrize("name", CASES)
def test_outputs_match_onnx_runtime(name):
    imported, samples = import_case(name)
    session = mgekit.Session(imported.model, backend="numpy")
    for feeds, expected in samples:
        assert_outputs_close(session.run(feeds), expected)


def test_only_dynamic_trip_counts_need_the_loop_operator():
    cases_with_loops = {name for name in CASES if has_loop(import_case(name)[0].model)}
    assert cases_with_loops == {"GRU_", "GRU_lengths", "LSTM_lengths", "loop_free", "scan_free"}


@pytest.mark.megengine
def test_megengine_outputs_match_onnx_runtime():
    names = [name for name in CASES if not has_loop(import_case(name)[0].model)]
    jobs = [(import_case(name)[0].model, import_case(name)[1][-1][0]) for name in names]
    failures = {}
    for name, results in zip(names, megengine_reference.run_in_megengine(jobs)):
        try:
            assert_outputs_close(results, import_case(name)[1][-1][1])
        except AssertionError as error:
            failures[name] = " ".join(str(error).split())[:300]
    assert not failures, "\n".join(f"{name}: {reason}" for name, reason in failures.items())
