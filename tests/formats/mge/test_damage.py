"""Any bytes produce a result or an `MgekitError`, at a cost that is bounded by their size."""

import struct

import mutations
import numpy as np
import pytest
import targets

import mgekit
from dumps import FIXTURES, build_constant_record, build_input_record, build_raw_dump, save_to_bytes
from mgekit import Model, ops, params
from mgekit.dtypes import FLOAT32
from mgekit.formats.mge.package.modelfile import ModelFile
from mgekit.formats.mge.wire import values
from mgekit.formats.mge.wire.builder import FlatBufferBuilder
from mgekit.graph.tensor import Tensor

NEGATE = params.Elemwise("NEGATE")


@pytest.fixture
def small_tensors(monkeypatch):
    for variable, value in targets.SMALL_TENSORS.items():
        monkeypatch.setenv(variable, value)


@pytest.mark.parametrize("name", targets.TARGETS)
def test_mutated_bytes_raise_only_mgekit_errors(name, small_tensors):
    target = targets.TARGETS[name]
    seeds = targets.load_seeds(target, [FIXTURES, targets.TESTS / "golden"])
    assert len(seeds) > 10
    for seed in range(100 if name == "sessions" else 400):
        target(mutations.mutate_bytes(seeds[seed % len(seeds)], seed))


def test_mutated_graphs_raise_only_mgekit_errors():
    seeds = targets.load_seeds(targets.fuzz_containers, [FIXTURES])
    assert len(seeds) > 10
    for seed in range(200):
        targets.fuzz_containers(mutations.mutate_graph(seeds[seed % len(seeds)], seed))


def test_mutated_graphs_run_and_convert(small_tensors, tmp_path):
    seeds, passed = targets.load_seeds(targets.fuzz_sessions, [FIXTURES]), set()
    for seed in range(90):
        data = mutations.mutate_graph(seeds[seed % len(seeds)], seed)
        passed.update(targets.fuzz_sessions(data))
        passed.update(targets.fuzz_commands(data, tmp_path, (".onnx", ".mge", ".npz")[seed % 3]))
    assert passed >= {"Session on numpy", "Session on onnxruntime", "check", "convert to .onnx"}


@pytest.mark.parametrize("name", ["perceptron.v1", "functional_qint4.v2", "lite_packed.v2"])
def test_truncated_file_raises_format_error(name):
    data = (FIXTURES / f"{name}.mge").read_bytes()
    for size in range(0, len(data) - 64, 13):
        with pytest.raises(mgekit.FormatError):
            mgekit.load(data[:size])


def build_mismatched_constant(shape):
    value = values.concatenate_pieces([bytes(8)])
    return "ImmutableTensor", {"tensors": [(Tensor(FLOAT32, shape), value)]}


@pytest.mark.parametrize("container", ["v1", "v2"])
@pytest.mark.parametrize(
    ("operator", "pattern"),
    [
        (("Elemwise", {"inputs": [1], "params": [NEGATE]}), "variable 1 before"),
        (("Elemwise", {"inputs": [0]}), "param 0 must be Elemwise"),
        (("Elemwise", {"inputs": [0, 0], "params": [NEGATE]}), "input count"),
        (("Elemwise", {"inputs": [0], "params": [params.Axis()]}), "got Axis"),
        (("CondExecMerge", {"params": [params.CondExecMerge(2**31)]}), "outputs"),
        (("ImmutableTensor", {}), "0 tensors"),
        (build_mismatched_constant((2**32 - 1,) * 7), "the file has 8"),
        (build_mismatched_constant((1,) * 8), "rank 8"),
        (build_mismatched_constant(None), "no shape"),
    ],
)
def test_invalid_operator_error_names_its_index(container, operator, pattern):
    with pytest.raises(mgekit.FormatError, match=f"operator 1.*{pattern}"):
        mgekit.load(build_raw_dump(container, [build_input_record(), operator], [1]))


def test_check_reports_hash_mismatch_and_trailing_bytes():
    data = (FIXTURES / "perceptron.v1.mge").read_bytes()
    assert ModelFile(data).find_problems() == []
    (problem,) = ModelFile(data.replace(b"xpux:0", b"xpux:1")).find_problems()
    assert "hash" in problem
    assert "3 bytes after" in ModelFile(data + b"abc").find_problems()[0]


def test_unowned_value_bytes_raise_format_error():
    data = build_raw_dump("v1", [build_constant_record(np.int32([1]))], [0])
    with pytest.raises(mgekit.FormatError, match="no tensor owns 2"):
        mgekit.load(data[:16] + struct.pack("<Q", 6) + b"xx" + data[24:])


def test_non_utf8_name_is_escaped():
    data = save_to_bytes(Model(ops.input("name", "float32", (1,)))).replace(b"name", b"n\xffme")
    assert mgekit.load(data).inputs[0].name == "n\\xffme"


@pytest.mark.parametrize("variable", ["MGEKIT_MAX_OPERATORS", "MGEKIT_MAX_TABLES"])
def test_limit_error_names_its_environment_variable(monkeypatch, variable):
    monkeypatch.setenv(variable, "5")
    with pytest.raises(mgekit.UnsupportedError, match=f"limit of 5 .*{variable}"):
        mgekit.load(FIXTURES / "perceptron.v1.mge")
    monkeypatch.setenv(variable, "many")
    with pytest.raises(mgekit.InputError, match=variable):
        mgekit.load(FIXTURES / "perceptron.v1.mge")


def test_aliased_blobs_exceed_expansion_limit():
    builder = FlatBufferBuilder()
    blob = builder.add_table("v2.Blob", {"data": bytes(2**14)})
    operator = builder.add_table("v2.Operator", {"blobs": [blob] * 1000})
    data = builder.finish_buffer(
        builder.add_table("v2.Model", {"oprs": [operator] * 1000}), b"mgv2"
    )
    with pytest.raises(mgekit.UnsupportedError, match="MGEKIT_MAX_EXPANSION"):
        mgekit.load(data)


def test_nested_wrappers_exceed_nesting_limit():
    with pytest.raises(mgekit.UnsupportedError, match="MGEKIT_MAX_NESTING"):
        mgekit.load(b"mgbtest0\0\0\0\0" * 1000)


def test_deep_graph_loads_without_recursion():
    y = ops.input("x", "float32", (1,))
    for _ in range(3000):
        y = -y
    assert len(mgekit.load(save_to_bytes(Model(y), "v1")).operators) == 3001
