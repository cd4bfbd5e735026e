"""Saving and loading are lossless, and satisfy the requirements of MegEngine's loader."""

import os
import tracemalloc
import zlib
from dataclasses import replace

import numpy as np
import pytest

import mgekit
from dumps import (
    FIXTURES,
    FORMATS,
    build_input_record,
    build_raw_dump,
    save_to_bytes,
    snapshot_model,
)
from harness import run
from mgekit import Model, Operator, ops, params
from mgekit.dtypes import DType
from mgekit.formats.mge.package.modelfile import ModelFile
from mgekit.formats.mge.wire import values, writer
from mgekit.formats.mge.wire.flat import Budget
from mgekit.formats.mge.wire.reader import read_dump
from mgekit.graph.nodes import Config
from mgekit.graph.shapes import Symbol
from mgekit.graph.tensor import Tensor
from stored_models import REAL, build_edge_case_model, build_random_model


@pytest.mark.parametrize("format", FORMATS)
def test_random_models_round_trip(format):
    for seed in range(100):
        model = build_random_model(seed)
        data = save_to_bytes(model, format)
        file = ModelFile(data)
        assert snapshot_model(file.model) == snapshot_model(model), f"seed {seed}"
        assert save_to_bytes(file.model, format) == data, f"seed {seed}"
        assert (file.container, file.find_problems()) == (format, [])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", REAL)
def test_megengine_files_round_trip(name, format):
    model = mgekit.load(FIXTURES / f"{name}.mge")
    assert snapshot_model(mgekit.load(save_to_bytes(model, format))) == snapshot_model(model)


def test_all_containers_load_equal_graphs():
    paths = sorted(FIXTURES.glob("perceptron_keep_everything.*.mge"))
    graphs = [snapshot_model(mgekit.load(path))[:3] for path in paths]
    assert len(graphs) == 4 and all(graph == graphs[0] for graph in graphs)
    assert not any(ModelFile(path).find_problems() for path in paths)


def test_outputs_match_megengine():
    sample = dict(np.load(FIXTURES / "perceptron.0.npz"))
    feeds = {key[3:]: array for key, array in sample.items() if key.startswith("in:")}
    actual = run(mgekit.load(FIXTURES / "perceptron.v1.mge"), feeds)
    np.testing.assert_allclose(actual[0], sample["out:0"], 1e-4, 1e-4)


@pytest.mark.parametrize("container", ["v1", "v2"])
def test_image_formats_are_read(container):
    model = mgekit.load(FIXTURES / f"folded_constants_hwcd4.{container}.mge")
    tensors = [t for op in model.operators if "WithFormat" in op.type for t in op.data]
    assert "image2d" in {tensor.format.kind for tensor in tensors}


@pytest.mark.parametrize(
    ("dtype", "array", "stored"),
    [
        (DType("QuantizedS4", 1), [[1, -2, 7], [-8, 0, -1]], "e107080f"),
        (DType("Quantized4Asymm", 1, 3), [[1, 2, 15], [8, 0, 3]], "210f0803"),
        (DType("UintB4"), [[1, 2, 15], [8, 0, 3]], "218f30"),
        (DType("IntB1"), [1, -1, -1, 1, 1, 1, 1, 1, 1], "f901"),
        (DType("IntB2"), [-3, -1, 1, 3, 3], "e403"),
        (DType("IntB4"), [-15, 15, 1], "f008"),
        (DType("QuantizedS1", 1), [1, -1], "01ff"),
        (DType("BFloat16"), [1.0, -2.0], "803f00c0"),
    ],
    ids=str,
)
def test_narrow_dtypes_have_expected_encoding(dtype, array, stored):
    (tensor,) = ops.constant(array, dtype).owner.data
    assert values.encode_tensor(tensor).hex() == stored
    decoded = values.StoredValue(memoryview(bytes.fromhex(stored)), dtype, tensor.shape)
    assert replace(tensor, source=decoded).array.tolist() == array


def parse_dump(data, container):
    return read_dump(memoryview(data), 0, container, Budget(len(data)))


@pytest.mark.parametrize("format", ["v1", "v2"])
def test_names_can_be_stripped(format):
    model = mgekit.load(FIXTURES / "perceptron_keep_everything.v2.mge")
    weight = ops.parameter([1.0], "secret")
    y = (model.outputs[0] * weight).owner.copy(config=Config("last", priority=3)).output
    model = Model({"y": y})
    keep = dict.fromkeys(["keep_opr_name", "keep_param_name", "keep_opr_priority"], False)
    data = save_to_bytes(model, format, keep_var_name=0, **keep)
    bare = mgekit.load(data)
    assert b"secret" not in data and bare.output_names == ("output0",)
    assert [v for op in bare.operators for v in op.outputs if v.name] == list(bare.inputs)
    assert not any(op.name or op.config.priority for op in bare.operators)
    assert save_to_bytes(bare, format) == data
    some = mgekit.load(save_to_bytes(model, format, keep_var_name=1))
    assert some.output_names == ("y",)
    assert bool(some.outputs[0].owner.inputs[0].name) == (format == "v2")


def test_aliases_define_output_names():
    negate = "Elemwise", {"inputs": [0], "params": [params.Elemwise("NEGATE")], "names": ["inner"]}
    content = build_raw_dump(
        "v2", [build_input_record(names=["x"]), negate], [1, 0, 1], aliases=["a", "b", "c"]
    )
    model = mgekit.load(content)
    assert model.output_names == ("a", "b", "c")
    assert [var.name for var in model.outputs] == ["inner", "x", "inner"]
    assert parse_dump(save_to_bytes(model), "v2").aliases == ["a", "b", "c"]


def test_v2_values_are_aligned_and_stored_once():
    first, second = np.float32([1.5, 2.5, 3.5]), np.int8([11, 12, 13, 14, 15])
    weight = ops.parameter(first, "w")
    model = Model([weight + weight.owner.copy().output, -weight, ops.constant(second)])
    for data in (
        save_to_bytes(model),
        save_to_bytes(model, tests=[]),
        save_to_bytes(model, package=True),
    ):
        for array in (first, second):
            assert data.count(array.tobytes()) == 1
            assert data.index(array.tobytes()) % 64 == 0


@pytest.mark.skipif(os.name == "nt", reason="files are not mapped on Windows")
@pytest.mark.parametrize("format", ["v1", "v2"])
def test_values_are_streamed(tmp_path, format):
    array = np.broadcast_to(np.int8(7), (48, 2**20))
    model = Model(
        Operator("ImmutableTensor", data=(Tensor(DType("Int8"), array.shape, array),)).output
    )
    tracemalloc.start()
    mgekit.save(model, tmp_path / "big.mge", format=format)
    mgekit.save(mgekit.load(tmp_path / "big.mge"), tmp_path / "big.mge", format=format)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < array.size / 2
    assert (mgekit.load(tmp_path / "big.mge").outputs[0].value == 7).all()


def test_oversized_model_is_rejected_before_reading_values(monkeypatch):
    def build_huge_model(size):
        tensor = Tensor(DType("Int8"), (size, 2**30), lambda: pytest.fail("it was read"))
        return Model(Operator("ImmutableTensor", data=(tensor,)).output)

    with pytest.raises(mgekit.UnsupportedError, match="save it as v1"):
        save_to_bytes(build_huge_model(2))
    with pytest.raises(mgekit.UnsupportedError, match="4 GiB"):
        save_to_bytes(build_huge_model(4), "v1")
    monkeypatch.setattr(writer, "MAX_TABLES", 3)
    with pytest.raises(mgekit.UnsupportedError, match="at most 3 tables"):
        save_to_bytes(Model(ops.constant(1)))


@pytest.mark.parametrize("format", FORMATS)
def test_operators_rejected_by_megengine_are_replaced(format):
    model, feeds = build_edge_case_model()
    data = save_to_bytes(model, format)
    loaded = mgekit.load(data)
    assert not {"TypeCvt", "PowC", "Reshape", "Copy"} & {op.type for op in loaded.operators}
    assert loaded.output_names == model.output_names and save_to_bytes(loaded, format) == data
    for actual, expected in zip(run(loaded, feeds), run(model, feeds), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_new_constants_use_model_device():
    x = ops.input("x", "float32", (2,)).owner
    x = x.copy(data=(replace(x.data[0], device="cpu0:0"),)).output
    loaded = mgekit.load(save_to_bytes(Model(x + 1)))
    assert [op.data[0].device for op in loaded.operators[:2]] == ["cpu0:0"] * 2


def test_symbolic_input_is_saved_without_shape():
    loaded = mgekit.load(save_to_bytes(Model(-ops.input("x", "float32", (Symbol("n"), 3)))))
    assert loaded.inputs[0].shape is None


def test_error_lists_all_unserializable_operators():
    x = ops.input("x", "float32", (1,) * 7)
    deep = Operator("ImmutableTensor", data=(Tensor(x.dtype, (1,) * 8, np.ones((1,) * 8, "f4")),))
    outputs = [ops.shape_hint(x, x.shape), ops.callback_injector(print, x), deep.output]
    with pytest.raises(
        mgekit.UnsupportedError, match=r"ShapeHint.*CallbackInjector.*ImmutableTensor.*rank 8"
    ):
        save_to_bytes(Model(outputs))


@pytest.mark.parametrize(
    "options",
    [
        {"format": "v3"},
        {"keep_var_name": 3},
        {"key": bytes(16)},
        {"cipher": "AES_default", "key": b"k"},
    ],
    ids=str,
)
def test_invalid_options_raise_input_error(options):
    with pytest.raises(mgekit.InputError):
        save_to_bytes(Model(ops.constant(1)), **options)


def decompress_value(data, dtype, shape):
    return np.frombuffer(zlib.decompress(data), dtype).reshape(shape)


@pytest.mark.parametrize("format", FORMATS)
def test_value_hooks_receive_every_value(format):
    for seed in range(10):
        model, seen = build_random_model(seed), []

        def compress_value(array, op, seen=seen):
            seen.append(op.type)
            return zlib.compress(array.tobytes())

        data = save_to_bytes(model, format, tensor_value_dumper=compress_value)
        assert snapshot_model(
            mgekit.load(data, tensor_value_loader=decompress_value)
        ) == snapshot_model(model)
        assert seen == [
            o.type for o in model.operators for t in o.data or () if t.source is not None
        ]


@pytest.mark.parametrize("format", FORMATS)
def test_encoded_values_of_equal_length_require_loader(format):
    model = Model(ops.constant([1.0, 2.0]))
    data = save_to_bytes(model, format, tensor_value_dumper=lambda array, op: array.tobytes()[::-1])
    with pytest.raises(mgekit.FormatError, match="tensor_value_loader"):
        mgekit.load(data)
    with pytest.raises(mgekit.FormatError, match="tensor_value_loader raised"):
        mgekit.load(data, tensor_value_loader=decompress_value)
    with pytest.raises(mgekit.FormatError, match=r"returned float64\[2\], expected float32\[2\]"):
        mgekit.load(data, tensor_value_loader=lambda data, dtype, shape: np.zeros(shape))
    with pytest.raises(mgekit.InputError, match="must be bytes"):
        save_to_bytes(model, format, tensor_value_dumper=lambda array, op: "text")


@pytest.mark.parametrize(("name", "pattern"), [("clip", "constant"), ("sign", "flipped")])
def test_dump_bug_warns_once(name, pattern):
    with pytest.warns(UserWarning, match=f"{name}.*{pattern}.*no_change_graph") as caught:
        mgekit.load(FIXTURES / f"{name}.v2.mge")
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.filterwarnings("error")
def test_correct_clip_and_sign_do_not_warn():
    x, zero = ops.input("x", "float32", (2,)), ops.constant(0.0)
    sign = ops.elemwise("LT", zero, x) - ops.elemwise("LT", x, zero)
    assert (
        len(mgekit.load(save_to_bytes(Model([ops.minimum(ops.maximum(x, 0), 6), sign]))).outputs)
        == 2
    )
