"""The result of `save`, and the options of `load` and `save` that MegEngine's C++ interface has."""

import io
import json
import zlib

import numpy as np
import pytest

import megengine_reference
import mgekit
from dumps import FIXTURES, FORMATS, run_json_command, save_to_bytes
from harness import run
from mgekit import Model, extend, ops, params
from mgekit.formats.mge.wire.flat import Budget
from mgekit.formats.mge.wire.reader import read_dump
from mgekit.graph.nodes import Operator

FEEDS = {"x": np.float32([1, 2])}
QINT4 = ops.quantized_dtype("qint4", 1.0)


def build_affine_model(scale=(2.0, 3.0)):
    x = ops.input("x", "float32", (2,))
    return Model({"y": x * ops.parameter(scale, "w") + ops.parameter([1.0], "b")})


@pytest.mark.parametrize("format", FORMATS)
def test_save_returns_statistics(format):
    file = io.BytesIO()
    result = mgekit.save(build_affine_model(), file, format=format)
    assert (result.operators, result.total_bytes, result.tensor_bytes) == (5, file.tell(), 12)
    assert (result.inputs, result.outputs, result.params) == (("x",), ("y",), ("w", "b"))
    assert json.dumps(result.to_dict()) and str(result).startswith("5 operators")
    same, other = (
        mgekit.save(m, io.BytesIO(), format=format)
        for m in (build_affine_model(), build_affine_model((2.0, 4)))
    )
    assert result.content_hash == same.content_hash != other.content_hash
    assert (result.content_hash.to_bytes(8, "little") in file.getvalue()) == (format != "v2")
    assert mgekit.save(build_affine_model(), io.BytesIO(), keep_param_name=False).params == ()


@pytest.mark.megengine
def test_save_statistics_match_megengine(tmp_path):
    result = mgekit.save(mgekit.load(FIXTURES / "perceptron.v1.mge"), tmp_path / "m.mge")
    code = """if True:
        import json, sys
        from megengine.core.tensor.megbrain_graph import dump_graph, load_graph
        _, r = dump_graph(load_graph(sys.argv[1]).output_vars_list, no_change_graph=True)
        print(json.dumps([r.nr_opr, r.tensor_value_bytes, len(r.inputs), r.outputs]))"""
    actual = [result.operators, result.tensor_bytes, len(result.inputs), list(result.outputs)]
    assert run_in_megengine(code, tmp_path / "m.mge") == actual


def run_in_megengine(code, *arguments):
    return run_json_command(megengine_reference.PYTHON, "-c", code, *arguments)


@pytest.mark.parametrize("format", FORMATS)
def test_default_hooks_match_no_hooks(format):
    model = Model([*build_affine_model().outputs, ops.constant([[-8, 0, 7]], QINT4)])
    data = save_to_bytes(model, format, tensor_value_dumper=extend.default_tensor_value_dumper)
    assert data == save_to_bytes(model, format)
    loaded = mgekit.load(data, tensor_value_loader=extend.default_tensor_value_loader)
    assert [y.tolist() for y in run(loaded, FEEDS)] == [[3, 7], [[-8, 0, 7]]]


def test_hook_can_delegate_to_default_hook():
    def dump_value(array, operator):
        data = extend.default_tensor_value_dumper(array, operator)
        return zlib.compress(data) if array.size > 100 else data

    def load_value(data, dtype, shape):
        data = zlib.decompress(data) if np.prod(shape) > 100 else data
        return extend.default_tensor_value_loader(data, dtype, shape)

    model = Model([*build_affine_model().outputs, ops.constant(np.ones(9999, "int8"), QINT4)])
    data = save_to_bytes(model, tensor_value_dumper=dump_value)
    small, large = run(mgekit.load(data, tensor_value_loader=load_value), FEEDS)
    assert len(data) < 3000 and small.tolist() == [3, 7] and large.sum() == 9999


def test_skipped_value_raises_on_use():
    model = mgekit.load(save_to_bytes(build_affine_model()), tensor_value_loader=lambda *_: None)
    assert model.var("w").shape == (2,)
    for use in (lambda: run(model, FEEDS), lambda: save_to_bytes(model)):
        with pytest.raises(mgekit.UnsupportedError, match="skipped"):
            use()
    assert run(mgekit.replace(model, {"w": [1, 1], "b": [0]}), FEEDS)[0].tolist() == [1, 2]


def build_gpu_loop_model():
    def build_body(loop):
        loop.add_output(ops.copy(loop.add_input(y), "gpu0"))
        loop.set_condition(loop.counter < 0)

    y = mgekit.load(
        save_to_bytes(build_affine_model()), comp_node_mapper=lambda device: "gpu0:0"
    ).outputs[0]
    return Model(ops.loop(build_body))


@pytest.mark.parametrize("mapper", [{"gpu0": "cpu0"}, lambda name: name.replace("gpu", "cpu")])
def test_device_mapper_applies_to_loop_bodies(mapper):
    data = save_to_bytes(build_gpu_loop_model())
    assert b"gpu0" in data and b"gpu0" not in save_to_bytes(
        mgekit.load(data, comp_node_mapper=mapper)
    )
    with pytest.raises(mgekit.GraphError, match="'cuda' is not a device"):
        mgekit.load(data, comp_node_mapper={"gpu0": "cuda"})


@pytest.mark.megengine
def test_megengine_runs_gpu_model_mapped_to_cpu():
    data = save_to_bytes(build_gpu_loop_model(), unroll=True)
    models = mgekit.load(data), mgekit.load(data, comp_node_mapper={"gpu0": "cpu0"})
    error_message, (y,) = megengine_reference.run_in_megengine([(model, FEEDS) for model in models])
    assert isinstance(error_message, str) and y.tolist() == [3, 7]


def test_tensor_modifier_receives_every_tensor():
    seen = []

    def modify_tensor(name, has_value, array):
        seen.append((name, has_value, array.shape))
        return {"x": np.zeros((3, 2)), "w": array * 10}.get(name)

    model = mgekit.load(save_to_bytes(build_affine_model()), tensor_modifier=modify_tensor)
    assert seen == [("x", False, (2,)), ("w", True, (2,)), ("b", True, (1,))]
    assert model.outputs[0].shape == (3, 2) and model.inputs[0].owner.tensors[0].array is None
    assert run(model, {"x": np.ones((1, 2), "float32")})[0].tolist() == [[21, 31]]


def test_const_var_shape_rejects_other_shapes():
    model = mgekit.load(
        save_to_bytes(Model(-ops.input("x", "float32", (2,)))), const_var_shape=True
    )
    assert run(model, FEEDS)[0].tolist() == [-1, -2]
    with pytest.raises(mgekit.InputError, match="const_var_shape"):
        run(model, {"x": np.float32([1, 2, 3])})


def test_compat_8_14_writes_legacy_check_non_finite():
    x = ops.input("x", "float32", (2,))
    scaled, flag = Operator("CheckNonFinite", [ops.sqrt(x)], [params.CheckNonFinite(2)]).outputs
    data = save_to_bytes(Model({"scaled": scaled, "flag": flag}), compat_older_version="8.14")
    assert data.startswith(b"MGBS") and b"SQRT" not in repr(mgekit.load(data).operators).encode()
    dump = read_dump(memoryview(data), 0, "v0", Budget(len(data)))
    (record,) = [record for record in dump.records if record.names == ("flag",)]
    assert (dump.version, record.params) == (101300, (params.Empty(),))
    results = run(mgekit.load(data), {"x": np.float32([4, np.inf])})
    assert [y.tolist() for y in results] == [[4, np.inf], [1]]
    with pytest.raises(mgekit.InputError, match=r"8\.14"):
        save_to_bytes(build_affine_model(), compat_older_version="8.13")


def test_edit_sets_graph_modified_in_metadata():
    model = mgekit.load(save_to_bytes(build_affine_model().with_metadata(user_info=b"v7")))
    assert model.metadata == mgekit.Metadata(user_info=b"v7") and model.output_names == ("y",)
    for edited in (
        mgekit.replace(model, {"b": [2.0]}),
        mgekit.rename(model, {"x": "z"}),
        mgekit.extract(model, outputs="w"),
    ):
        assert mgekit.load(save_to_bytes(edited)).metadata == mgekit.Metadata(True, True, b"v7")
    with pytest.raises(mgekit.GraphError, match="user_info must be bytes"):
        mgekit.Metadata(user_info="v7")


@pytest.mark.megengine
def test_megengine_reads_saved_metadata(tmp_path):
    mgekit.save(build_affine_model().with_metadata(user_info=b"\x80\x03K\x07."), tmp_path / "m.mge")
    code = "import sys, megengine.utils.network as n\n"
    code += "print(n.Network.load(sys.argv[1]).metadata['user_info'])"
    assert run_in_megengine(code, tmp_path / "m.mge") == 7


def build_holder_models():
    x, image = ops.input("x", "float32", (2,)), np.ones((1, 2, 1, 2, 4))
    a, b = ops.multiple_device_tensor_holder({"a": [2.0, 3.0], "b": [1.0]})
    c, d, e = ops.multiple_device_tensor_with_format_holder(
        {"c": [5.0], "d": image, "e": ops.constant([[1, 2]], QINT4)}, {"d": 2}
    )
    f = ops.shared_device_tensor_with_format([10.0], "f")
    g = ops.shared_device_tensor_with_format(image, "g", align_axis=2)
    return Model({"y": (x * a + b) * c + f}), Model([d, e, g])


@pytest.mark.parametrize("format", FORMATS)
def test_tensor_holders_round_trip(format):
    default_format_model, image_format_model = (
        mgekit.load(save_to_bytes(model, format)) for model in build_holder_models()
    )
    assert run(default_format_model, FEEDS)[0].tolist() == [25, 45]
    formats = [var.owner.tensors[var.index].format.kind for var in image_format_model.outputs]
    assert (image_format_model.output_names, formats) == (
        ("d", "e", "g"),
        ["image2d", "lowbits", "image2d"],
    )


@pytest.mark.megengine
def test_megengine_loads_tensor_holders(tmp_path):
    default_format_model, image_format_model = build_holder_models()
    for format in ("v1", "v2"):
        ((y,),) = megengine_reference.run_in_megengine(
            [(default_format_model, FEEDS)], format=format
        )
        assert y.tolist() == [25, 45]
        mgekit.save(image_format_model, tmp_path / format, format=format)
    code = "import sys\nfrom megengine.core.tensor.megbrain_graph import load_graph\n"
    code += "print([len(load_graph(path).output_vars_list) for path in sys.argv[1:]])"
    assert run_in_megengine(code, tmp_path / "v1", tmp_path / "v2") == [3, 3]


def test_shallow_copy_sets_name_and_device():
    y, w = build_affine_model().outputs[0], ops.parameter([1.0], "w")
    copy = extend.shallow_copy(y.owner, y.owner.inputs, name="z", device="cpu1")[y]
    assert (copy.name, copy.owner.name, copy.owner.config.devices) == ("z", "z", ("cpu1",))
    (tensor,) = extend.shallow_copy(w.owner, [], name="v", device="cpu1")[w].owner.tensors
    assert (tensor.name, tensor.device) == ("v", "cpu1") and tensor.array is w.value


def test_save_warns_on_suffix_of_other_format(tmp_path):
    with pytest.warns(UserWarning, match="convert"):
        mgekit.save(build_affine_model(), tmp_path / "net.onnx")


def test_hook_error_propagates_unchanged(tmp_path):
    with pytest.raises(FileNotFoundError):
        mgekit.save(
            build_affine_model(),
            tmp_path / "m",
            tensor_value_dumper=lambda *_: (tmp_path / "no").read_bytes(),
        )
    assert not list(tmp_path.iterdir())
