"""Serialization of unknown, vendor, dynamic and custom operators."""

import ctypes
import io
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest

import mgekit
from dumps import (
    FORMATS,
    build_constant_record,
    build_input_record,
    build_param_table,
    build_raw_dump,
    save_to_bytes,
)
from harness import run
from mgekit import Model, extend, ops, params
from mgekit.formats.mge.codec import codecs
from mgekit.formats.mge.package.modelfile import ModelFile
from mgekit.formats.mge.wire import schema
from mgekit.graph.nodes import Config
from mgekit.graph.registry import load_all_rules

FEEDS = {"x": np.float32([1, -2])}
GOLDEN = Path(__file__).parents[2] / "golden"
ADD = params.Elemwise("ADD")


@pytest.fixture(autouse=True)
def isolated_registry():
    tables = load_all_rules(), codecs.CODECS, schema.TYPES, schema.TYPES_BY_ID
    before = [set(entries) for entries in tables]
    yield
    for entries, old in zip(tables, before):
        for key in set(entries) - old:
            del entries[key]
    extend._DEFINITIONS.clear()
    codecs._list_entry_points.cache_clear()


def build_unknown_operator_dump(container, identity, param=None):
    fields = build_constant_record(np.int8([1, 2, 3]))[1] | {
        "inputs": [0],
        "blobs": [b"", b"\0blob"],
    }
    fields["params"] = [params.Axis(2), param or build_param_table(200, {0: 7, 2: 2**31})]
    fields["names"] = ["a", "b"] if container == "v2" else None
    x = build_input_record(names=["x"] if container == "v2" else None)
    add = "Elemwise", {"inputs": [1, 2], "params": [ADD], "names": ["y"]}
    return build_raw_dump(container, [x, (identity, fields), add], [3])


@pytest.mark.parametrize("container", FORMATS)
def test_unknown_operator_round_trips(container):
    data = build_unknown_operator_dump(container, (77, 2, "Fancy") if container == "v2" else (77,))
    model = pickle.loads(pickle.dumps(mgekit.load(data)))
    op = mgekit.load(save_to_bytes(model, container)).operators[1]
    assert op.type == ("Fancy" if container == "v2" else "Unknown_0x000000000000004d")
    assert op.params == (params.Axis(2), build_param_table(200, {0: 7, 2: 2**31}))
    assert len(op.outputs) == 2 and op.data.blobs == (b"", b"\0blob")
    assert op.data.tensors[0].array.tolist() == [1, 2, 3]
    with pytest.raises(mgekit.UnsupportedError, match=f"{op.type}.*save it as {container}"):
        save_to_bytes(model, "v1" if container == "v2" else "v2")
    with pytest.raises(mgekit.UnsupportedError, match=op.type):
        run(model, FEEDS)


def test_unknown_operator_converts_to_v1_if_spelling_determines_id():
    model = mgekit.load(
        build_unknown_operator_dump("v2", (schema.compute_type_id("Fancy"), 1, "FancyV2"))
    )
    assert mgekit.load(save_to_bytes(model, "v0")).operators[
        1
    ].data.type_id == schema.compute_type_id("Fancy")
    assert mgekit.load(save_to_bytes(model, "v1")).operators[
        1
    ].data.type_id == schema.compute_type_id("FancyV2\0")


def test_unknown_param_with_possible_offset_is_rejected():
    model = mgekit.load(build_unknown_operator_dump("v1", (77,), build_param_table(200, {0: 4})))
    with pytest.raises(mgekit.UnsupportedError, match="param 200"):
        save_to_bytes(model, "v1")


def test_operator_with_mismatched_id_or_version_is_opaque():
    type_id = schema.TYPES["Elemwise"].written["v2"][0]
    for identity in [(77, 1, "Elemwise"), (type_id, 9, "Elemwise")]:
        assert (
            mgekit.load(build_unknown_operator_dump("v2", identity))
            .operators[1]
            .type.startswith("Elemwise_0x")
        )


def test_ambiguous_output_counts_are_rejected():
    operators = [build_input_record(), *[((77,), {"inputs": [0]})] * 2]
    with pytest.raises(mgekit.UnsupportedError, match="keep_var_name=2"):
        mgekit.load(build_raw_dump("v1", operators, [1, 2, 3]))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("type", "pattern"),
    [("TensorRTRuntimeOpr", "TensorRT"), ("ExternCOprRunner", "'mace'"), ("CustomOpNode", "mace:")],
)
def test_vendor_operator_round_trips_and_names_required_runtime(type, pattern, format):
    data = build_raw_dump(
        "v1", [build_input_record(), (type, {"inputs": [0], "blobs": [b"mace:1", b"z"]})], [1]
    )
    model = mgekit.load(save_to_bytes(mgekit.load(data), format))
    assert (model.operators[1].type, model.operators[1].data.blobs) == (type, (b"mace:1", b"z"))
    assert model.raw_output_names == (None,) and model.outputs[0].name is None
    with pytest.raises(mgekit.UnsupportedError, match=pattern):
        run(model, FEEDS)


def build_dynamic_operator_dump(container):
    fields = build_constant_record(np.float32([10, 20]))[1] | {
        "inputs": [0],
        "params": [params.Axis(3)],
    }
    fields |= {"blobs": [b"my.shift", b"\5"], "config": Config("shift")}
    names = ["x"] if container == "v2" else None
    dynamic = "dynamic", fields | {"names": names and ["a", "b"]}
    add = "Elemwise", {"inputs": [1, 2], "params": [ADD], "names": ["y"]}
    return build_raw_dump(container, [build_input_record(names=names), dynamic, add], [3])


def load_shift(context, inputs):
    factor = context.read_param(params.Axis).axis * context.read_buffer()[0]
    return [inputs[0] * factor, ops.constant(context.read_tensor())]


@pytest.mark.parametrize("container", FORMATS)
def test_dynamic_operator_uses_opr_loader_maker(container):
    data, maker = build_dynamic_operator_dump(container), {"my.shift": load_shift}.get
    assert run(mgekit.load(data, opr_loader_maker=maker), FEEDS)[0].tolist() == [25, -10]
    with pytest.raises(mgekit.UnsupportedError, match=r"'my\.shift'.*opr_loader_maker"):
        mgekit.load(data)
    opaque_model = ModelFile(data).model
    with pytest.raises(mgekit.UnsupportedError, match=r"my\.shift"):
        run(opaque_model, FEEDS)
    for format in FORMATS:
        again = mgekit.load(save_to_bytes(opaque_model, format), opr_loader_maker=maker)
        assert run(again, FEEDS)[0].tolist() == [25, -10]


@pytest.mark.parametrize(
    ("load", "pattern"),
    [
        (lambda context, inputs: context.read_param(params.Pooling), "Pooling, not Axis"),
        (lambda context, inputs: [context.read_tensor(), context.read_tensor()], "further tensor"),
        (lambda context, inputs: inputs, "1 outputs, but the file lists 2"),
        (lambda context, inputs: None, "not a list"),
        (lambda context, inputs: inputs * 2, "left 1 param and 1 buffer and 1 tensor unread"),
    ],
)
def test_invalid_loader_raises_format_error(load, pattern):
    with pytest.raises(mgekit.FormatError, match=f"operator 1 .*{pattern}"):
        mgekit.load(build_dynamic_operator_dump("v2"), opr_loader_maker=lambda id: load)


class Scale(extend.Rules):
    def shapes(self, op, x):
        return x.dims

    def decompose(self, op, x):
        return x * op.data


class StoredScale(Scale):
    def dump(self, context, op):
        context.write_tensor(op.data)

    def load(self, context, inputs):
        self.version = context.version
        return extend.apply("Scale", inputs, data=context.read_tensor().item())


def build_scale_model():
    op = mgekit.Operator("Scale", [ops.input("x", "float32", (2,))], data=3.0, names=["s"])
    return Model(-op.copy(config=Config("triple")).output)


@pytest.mark.parametrize("type_id", [None, 12345])
@pytest.mark.parametrize("format", FORMATS)
def test_registered_operator_round_trips(format, type_id):
    extend.register("Scale", type_id=type_id)(StoredScale)
    model = mgekit.load(save_to_bytes(build_scale_model(), format))
    assert (model.var("s").owner.type, model.var("s").owner.name) == ("Scale", "triple")
    assert run(model, FEEDS)[0].tolist() == [-3, 6]


def test_operator_without_dump_is_saved_decomposed():
    extend.register("Scale")(Scale)
    model = mgekit.load(save_to_bytes(build_scale_model()))
    assert "Scale" not in {op.type for op in model.operators}
    assert run(model, FEEDS)[0].tolist() == [-3, 6]


def test_version_range_selects_operator_type():
    extend.register("Scale", type_id=12345, versions=(2, 4))(StoredScale)
    fields = build_constant_record(np.float32([2]))[1] | {"inputs": [0]}
    for version, type in [(1, "Old"), (2, "Scale"), (4, "Scale"), (5, "Old")]:
        data = build_raw_dump("v2", [build_input_record(), ((12345, version, "Old"), fields)], [1])
        assert mgekit.load(data).operators[1].type == type
    assert load_all_rules()["Scale"].version == 4
    with pytest.raises(mgekit.GraphError, match="Scale already has the id"):
        extend.register("Newer", type_id=12345, versions=(4, 6))(StoredScale)
    extend.register("Newer", type_id=12345, versions=(5, 6))(StoredScale)


def test_invalid_registration_raises_graph_error():
    half = type("Half", (Scale,), {"dump": StoredScale.dump})
    for name, cls in [("Elemwise", Scale), ("Half", half), ("Plain", object)]:
        with pytest.raises(mgekit.GraphError, match=name):
            extend.register(name)(cls)


@pytest.mark.parametrize(("name", "type_id"), [("Scale", None), ("0x3039", 12345)])
def test_plugin_is_loaded_from_entry_point(tmp_path, monkeypatch, name, type_id):
    (tmp_path / "plug-1.dist-info").mkdir()
    (tmp_path / "plug-1.dist-info" / "METADATA").write_text("Name: plug\nVersion: 1\n")
    (tmp_path / "plug-1.dist-info" / "entry_points.txt").write_text(
        f"[mgekit.operators]\n{name} = plug"
    )
    (tmp_path / "plug.py").write_text(
        f"from {__name__} import StoredScale, extend\n"
        f"extend.register('Scale', type_id={type_id})(StoredScale)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    fields = build_constant_record(np.float32([2]))[1] | {"inputs": [0]}
    record = ((type_id,), fields) if type_id else ("dynamic", fields | {"blobs": [b"Scale"]})
    model = mgekit.load(build_raw_dump("v1", [build_input_record(), record], [1]))
    del sys.modules["plug"]
    assert run(model, FEEDS)[0].tolist() == [2, -4]


def test_nested_graphs_round_trip_within_limit(monkeypatch):
    @extend.register("Box")
    class Box(extend.Rules):
        def dump(self, context, op):
            context.write_model(op.data)

        def load(self, context, inputs):
            return extend.apply("Box", inputs, data=context.read_model())

    model = Model(ops.constant([4]))
    for _ in range(3):
        model = Model(extend.apply("Box", [ops.constant(0)], data=model))
    data = save_to_bytes(model)
    model = mgekit.load(data)
    for _ in range(3):
        model = model.outputs[0].owner.data
    assert model.outputs[0].value.tolist() == [4]
    monkeypatch.setenv("MGEKIT_MAX_NESTING", "2")
    with pytest.raises(mgekit.UnsupportedError, match="MGEKIT_MAX_NESTING"):
        mgekit.load(data)


def test_redefinition_replaces_operator():
    for factor in (2, 3):
        rules = type("Gain", (StoredScale,), {"decompose": lambda _, op, x, k=factor: x * k})
        extend.register("Scale", type_id=12345)(rules)
        assert run(mgekit.load(save_to_bytes(build_scale_model())), FEEDS)[0].tolist() == [
            -factor,
            2 * factor,
        ]
    with pytest.raises(mgekit.GraphError, match="already registered"):
        extend.register("Scale")(Scale)


def test_apply_accepts_dtype_name_and_rejects_unknown_type():
    extend.register("Scale")(Scale)
    assert extend.apply("Scale", [ops.constant(1.0)], dtype="int32").dtype == np.int32
    with pytest.raises(mgekit.GraphError, match="Scael"):
        extend.apply("Scael", [ops.constant(1.0)])


class Gain(ctypes.Structure):
    TAG = 0x11223344
    _fields_ = (("on", ctypes.c_bool), ("factors", ctypes.c_float * 2))


TABLE = np.arange(1000, dtype="float32")


def dump_all_item_types(context):
    context.user_data.append(context.config.keep_param_name)
    context.write_param(Gain(True, (0.5, 2)))
    context.write_tensor(np.int8([1]))
    context.write_tensor(TABLE, name="table")
    context.write_tensor(TABLE, name="again", method="VALUE_SHARED")
    context.write_tensor(np.int8([2]), name="default", method="VALUE_INPUT")
    context.write_tensor(np.zeros((2, 3), "uint8"), name="meta", method="META_INPUT")


def load_all_item_types(context):
    context.user_data.append(context.config.const_var_shape)
    assert list(context.read_param(Gain).factors) == [0.5, 2]
    assert context.read_tensor().tolist() == [1]
    table, again, default, meta = (context.read_stored_tensor() for _ in range(4))
    assert [x.name for x in (table, again, default, meta)] == ["table", "again", "default", "meta"]
    assert np.array_equal(again.array, TABLE) and default.array.tolist() == [2]
    assert (meta.dtype, meta.shape, meta.array) == ("uint8", (2, 3), None)
    return table.array is again.array


@pytest.mark.parametrize("format", FORMATS)
def test_file_context_round_trips_all_item_types(format):
    @extend.register("Scale")
    class Everything(Scale):
        def dump(self, context, op):
            dump_all_item_types(context)

        def load(self, context, inputs):
            assert load_all_item_types(context) == (format == "v2")
            return inputs

    user_data = []
    data = save_to_bytes(build_scale_model(), format, user_data=user_data)
    mgekit.load(data, user_data=user_data)
    assert user_data == [True, False]
    assert data.count(TABLE.tobytes()) == (1 if format == "v2" else 2)


def test_raw_context_round_trips_all_item_types():
    stream = io.BytesIO()
    context = extend.RawDumpContext(stream, user_data=[])
    dump_all_item_types(context)
    context.write_raw(b"end")
    golden = (GOLDEN / "stream.raw").read_bytes()
    assert stream.getvalue() == golden and golden.count(TABLE.tobytes()) == 1
    assert golden.startswith(bytes.fromhex("44332211 01000000 0000003f 00000040"))
    reader = extend.RawLoadContext(golden, user_data=[])
    assert load_all_item_types(reader) and reader.read_raw(3) == b"end"
    with pytest.raises(mgekit.FormatError, match="cut short"):
        reader.read_raw(1)
    with pytest.raises(mgekit.FormatError, match=r"wrong tag.*Gain"):
        extend.RawLoadContext(bytes(16)).read_param(Gain)


def test_custom_param_with_pointer_is_rejected():
    fields = {"TAG": 1, "_fields_": [("text", ctypes.c_char_p)]}
    with pytest.raises(mgekit.InputError, match="pointer"):
        extend.RawLoadContext(bytes(16)).read_param(type("Bad", (ctypes.Structure,), fields))


@pytest.mark.filterwarnings("error")
def test_dtype_narrowing_warns():
    context = extend.RawDumpContext(io.BytesIO())
    context.write_tensor(2.0)
    context.write_tensor(np.float64([0.1]), "float32")
    for array in (0.1, np.float64([1]), np.int64([1])):
        with pytest.warns(UserWarning, match="narrows"):
            context.write_tensor(array)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("array", [np.int64([2**40]), np.float64([1e300]), np.float64([1e-300])])
def test_dtype_narrowing_out_of_range_raises(array):
    with pytest.raises(mgekit.MgekitError):
        extend.RawDumpContext(io.BytesIO()).write_tensor(array)
