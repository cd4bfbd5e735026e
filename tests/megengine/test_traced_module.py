"""Loading and running a TracedModule."""

import collections
import io
import json
import pickle
from pathlib import Path

import mutations
import numpy as np
import onnx
import onnxruntime
import pytest

import mgekit
import traced_files
from megengine_reference import run_in_megengine
from mgekit.cli import main
from mgekit.megengine import Tensor
from mgekit.megengine import functional as F
from mgekit.megengine import module as M
from mgekit.megengine.traced_module.tm_reader import read_module
from traced_files import TraceBuilder, make_layer, make_tensor

FIXTURE_DIRECTORY = Path(__file__).parent.parent / "fixtures" / "traced"
NAMES = sorted(path.name.partition(".")[0] for path in FIXTURE_DIRECTORY.glob("*.npz"))
NN = "megengine.functional.nn."


def load_fixture(name, **options):
    return mgekit.load(FIXTURE_DIRECTORY / f"{name}.tm", **options)


def load_sample(name):
    """Return inputs with other shapes than in the trace, and MegEngine's outputs for them."""
    with np.load(FIXTURE_DIRECTORY / f"{name}.resized.npz") as saved:
        feeds = {key[3:]: saved[key] for key in saved if key.startswith("in:")}
        return feeds, [saved[f"out:{i}"] for i in range(len(saved) - len(feeds))]


def assert_close(outputs, expected, tolerance=1e-4):
    for actual_array, expected_array in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(
            actual_array, np.atleast_1d(expected_array), tolerance, tolerance, strict=True
        )


def run_model(data, x, **options):
    model = mgekit.load(data, **options)
    return mgekit.Session(model, backend="numpy").run({"x": np.float32(x)} if model.inputs else {})


def count_operator_types(model):
    return collections.Counter(op.type for op in model.operators)


@pytest.mark.parametrize("backend", ["numpy", "onnxruntime"])
@pytest.mark.parametrize("name", NAMES)
def test_outputs_match_megengine_at_other_shapes(name, backend):
    feeds, expected = load_sample(name)
    assert_close(mgekit.Session(load_fixture(name), backend=backend).run(feeds), expected)


@pytest.mark.megengine
def test_saved_graph_runs_in_megengine():
    names = ["net_resnet_flat", "qat_residual", "quantized_residual", "m_lstm"]
    for name, outputs in zip(
        names, run_in_megengine([(load_fixture(n), load_sample(n)[0]) for n in names])
    ):
        assert_close(outputs, load_sample(name)[1])


def test_module_loads_from_stream_and_inside_checkpoint():
    trace = TraceBuilder((2,))
    data = traced_files.pickle_records(
        traced_files.make_dict(epoch=3, net=trace.build_module(trace.x))
    )
    assert mgekit.load(io.BytesIO(data)).inputs[0].shape == (2,)


def test_weights_and_tensors_are_named_after_modules():
    model, weights = (
        load_fixture("net_resnet_flat"),
        mgekit.load_weights(FIXTURE_DIRECTORY / "net_resnet_flat.tm"),
    )
    for key, array in weights.items():
        np.testing.assert_array_equal(model.var(key).value.ravel(), array.ravel())
    assert model.var("features.2.body.0.0").owner.type == "Convolution"
    added = [op.output.name for op in model.operators if "ADD" in repr(op)]
    assert added[0].startswith("features.2.")  # though the graph was flattened


def test_result_dict_keys_name_outputs():
    trace = TraceBuilder((2,))
    data = trace.build_file({"twice": trace.call_method("__mul__", trace.x, 2), "same": trace.x})
    assert mgekit.load(data).output_names == ("same", "twice")
    assert [y.tolist() for y in run_model(data, [1, 2])] == [[1, 2], [2, 4]]


def test_module_runs_eagerly():
    feeds, expected = load_sample("net_resnet_flat")
    module = read_module(memoryview((FIXTURE_DIRECTORY / "net_resnet_flat.tm").read_bytes()))
    assert_close([module(image=Tensor(feeds["image"])).numpy()], expected)


def test_dynamic_pooling_window_follows_input_shape():
    trace = TraceBuilder((1, 1, 2, 2))
    window = trace.get_dim(trace.x, 2), trace.get_dim(trace.x, 3)
    data = trace.build_file(trace.call_function(NN + "avg_pool2d", trace.x, window))
    assert run_model(data, np.arange(15).reshape(1, 1, 3, 5))[0].tolist() == [[[[7]]]]


def test_shape_guard_rejects_change_of_hard_coded_dimension():
    trace = TraceBuilder((1, 1, 2, 4))
    data = trace.build_file(
        trace.call_function(NN + "max_pool2d", trace.x, trace.get_dim(trace.x, 2), 1)
    )
    assert run_model(data, np.ones((3, 1, 2, 6)))[0].shape == (3, 1, 1, 5)
    with pytest.raises(mgekit.InputError, match="sizes fixed by max_pool2d"):
        run_model(data, np.ones((1, 1, 3, 4)))
    with pytest.raises(mgekit.InputError, match="sizes fixed by max_pool2d"):
        mgekit.to_onnx(mgekit.load(data), shapes={"x": (1, 1, 3, 4)})
    assert [node.op_type for node in mgekit.to_onnx(mgekit.load(data)).graph.node] == ["MaxPool"]


def test_raw_operator_falls_back_to_graph_operator():
    trace = TraceBuilder((1, 1, 2, 2))
    settings = {"mode": "AVERAGE", "window_h": 1, "stride_h": 1, "strategy": 1}
    data = trace.build_file(trace.apply_operator("Pooling", trace.x, **settings))
    assert run_model(data, [[[[1, 3], [5, 9]]]])[0].ravel().tolist() == [2, 7]


# Quantization


@pytest.mark.parametrize("name", ["qat_residual", "qat_asymmetric", "qat_tqt"])
def test_qat_exports_with_every_layer_between_quantize_nodes(name):
    (feeds, expected), model = load_sample(name), load_fixture(name)
    proto = mgekit.to_onnx(model, shapes={key: x.shape for key, x in feeds.items()})
    assert_close(onnxruntime.InferenceSession(proto.SerializeToString()).run(None, feeds), expected)
    producers = {node.output[0]: node for node in proto.graph.node}
    layers = [node for node in proto.graph.node if node.op_type in ("Conv", "Gemm")]
    assert {producers[x].op_type for node in layers for x in node.input} == {"DequantizeLinear"}
    constants = {x.name: onnx.numpy_helper.to_array(x) for x in proto.graph.initializer}
    first = next(op for op in model.operators if model.inputs[0] in op.inputs).inputs[1].value
    learnt = 2**first if name == "qat_tqt" else first
    np.testing.assert_allclose(constants[producers[layers[0].input[0]].input[1]], learnt[0], 1e-6)


def test_integer_option_converts_qat_layers():
    (feeds, expected), model = load_sample("qat_tqt"), load_fixture("qat_tqt", integer=True)
    assert (
        count_operator_types(model)["ConvBias"]
        == count_operator_types(load_fixture("qat_tqt"))["Convolution"]
        == 4
    )
    assert not count_operator_types(model)["TQT"]
    assert_close(mgekit.Session(model, backend="numpy").run(feeds), expected)
    with pytest.raises(mgekit.InputError, match="no QAT layers"):
        load_fixture("m_lstm", integer=True)


# Unsupported calls


def build_file_with_missing_calls():
    trace = TraceBuilder((2,), custom=make_layer("mine.Scale", gain=make_tensor([3])))
    trace.members["custom"].maker = traced_files.Name("mine", "Scale")
    y = trace.call_function("mine.shift", trace.call_method("__neg__", trace.x), 10)
    y = trace.call_function(
        "megengine.distributed.functional.all_reduce_sum", trace.call_module("custom", y)
    )
    return trace.build_file(y)


def test_error_lists_all_unsupported_calls():
    names = ["mine.shift", "mine.Scale", "all_reduce_sum: collective operations"]
    model = mgekit.load(build_file_with_missing_calls())
    for use_model in mgekit.Session, mgekit.to_onnx, lambda m: mgekit.save(m, io.BytesIO()):
        with pytest.raises(mgekit.UnsupportedError) as caught:
            use_model(model)
        assert all(name in str(caught.value) for name in names)
    before = mgekit.Model(model.var("NEGATE"))
    assert mgekit.Session(before).run({"x": np.float32([1, 2])})[0].tolist() == [-1, -2]


def test_missing_functions_and_classes_can_be_supplied():
    class Scale(M.Module):
        def forward(self, x):
            return x * self.gain

    functions = {"mine.shift": F.add, "all_reduce_sum": F.copy}
    for scale in Scale, Scale.forward:
        (y,) = run_model(
            build_file_with_missing_calls(), [1, 2], functions=functions | {"Scale": scale}
        )
        assert y.tolist() == [27, 24]


@pytest.mark.parametrize(
    "path",
    ["os.system", "builtins.eval", "megengine.load", "megengine.functional.nn.__getattribute__"],
)
def test_name_resolves_only_in_function_table(path):
    trace = TraceBuilder((2,))
    with pytest.raises(mgekit.UnsupportedError, match=path):
        run_model(trace.build_file(trace.call_function(path, "exit 1")), [1, 2])


def test_file_cannot_call_unlisted_methods_or_override_forward():
    trace = TraceBuilder((2,))
    with pytest.raises(mgekit.UnsupportedError, match="__reduce__"):
        run_model(trace.build_file(trace.call_method("__reduce__", trace.x)), [1, 2])
    other = make_layer("module.activation.Sigmoid")
    hooks = traced_files.make_dict(first=other)
    trace = TraceBuilder(
        (2,), act=make_layer("module.activation.ReLU", forward=other, _forward_pre_hooks=hooks)
    )
    assert run_model(trace.build_file(trace.call_module("act", trace.x)), [-1, 2])[0].tolist() == [
        0,
        2,
    ]


# Older releases, with files written from the description of their format


@pytest.mark.parametrize("version", [None, "1.9.1"])
def test_legacy_argument_orders_are_supported(version):
    trace = TraceBuilder((1, 1, 2, 2), version, w=make_tensor(np.ones((1, 1, 3, 3))))
    rest = (1, 1, "cross_correlation", "default") if version else (1,)
    transposed = trace.call_function(
        NN + "conv_transpose2d", trace.x, trace.get_member("w"), None, 2, 1, *rest
    )
    ones = trace.call_function("megengine.functional.tensor.ones", (2,), "int32", None)
    rest = False, False, "default", "default"
    product = trace.call_function("megengine.functional.math.matmul", trace.x, trace.x, *rest)
    padded = trace.call_function(NN + "pad", ones, pad_witdth=((1, 0),))
    square = trace.call_function("megengine.functional.elemwise.square", ones)
    outputs = run_model(
        trace.build_file([transposed, product, padded, square]), np.ones((1, 1, 2, 2))
    )
    expected = [np.float32([[[[1, 2, 1], [2, 4, 2], [1, 2, 1]]]]), np.full((1, 1, 2, 2), 2, "f")]
    assert_close(outputs, [*expected, np.int32([0, 1, 1]), np.float32([1, 1])])


def test_release_1_6_file_loads():
    options = {"stride": (1, 1), "padding": (0, 0), "dilation": (1, 1), "groups": 1}
    weights = {"weight": make_tensor([[[[2]]]]), "bias": None, "conv_mode": "CROSS_CORRELATION"}
    members = {
        "conv": make_layer("module.conv.Conv2d", **options, **weights),
        "one": make_tensor([[[[1]]]]),
    }
    members["pool"] = make_layer("module.pooling.AvgPool2d", kernel_size=1, stride=1, padding=0)
    trace = TraceBuilder((1, 1, 1, 3), None, **members)
    y = trace.call_module("pool", trace.call_module("conv", trace.x))
    inputs = y, *[trace.get_member("one")] * 4
    y = trace.apply_operator(
        "BatchNorm", *inputs, count=5, fwd_mode="INFERENCE", param_dim="DIM_1C11"
    )[-1]
    smallest, _ = trace.call_function(
        "megengine.functional.math.topk", trace.call_method("flatten", y), 1, count=2
    )
    assert_close(run_model(trace.build_file(smallest), [[[[3, 1, 2]]]]), [np.float32([2])])


# Corruption and limits


@pytest.mark.parametrize("mutate_file", [mutations.mutate_bytes, traced_files.mutate_records])
def test_corrupt_file_runs_or_raises_mgekit_error(mutate_file, monkeypatch):
    monkeypatch.setenv("MGEKIT_MAX_TENSOR_BYTES", str(2**22))
    files = [
        path.read_bytes()
        for path in sorted(FIXTURE_DIRECTORY.glob("*.tm"))
        if "resnet" not in path.name
    ]
    outcomes = collections.Counter()
    for seed in range(150):
        try:
            model = mgekit.load(mutate_file(files[seed % len(files)], seed))
            mgekit.Session(model, backend="numpy").run(
                {
                    var.name: np.broadcast_to(var.dtype.storage.type(), var.shape)
                    for var in model.inputs
                }
            )
            outcomes["output"] += 1
        except mgekit.MgekitError:
            outcomes["error"] += 1
    assert outcomes["output"] and outcomes["error"]


def test_exponential_call_count_is_rejected_before_execution():
    assert (
        count_operator_types(mgekit.load(traced_files.build_exponential_file(3)))["Elemwise"] == 8
    )
    with pytest.raises(mgekit.UnsupportedError, match="MGEKIT_MAX_TRACED_CALLS"):
        mgekit.load(traced_files.build_exponential_file(40))


def test_self_referencing_module_is_rejected():
    trace = TraceBuilder((2,), inner=None)
    module = trace.build_module(trace.call_module("inner", trace.x))
    module.state.pairs[-1] = "inner", module
    with pytest.raises(mgekit.UnsupportedError, match="MGEKIT_MAX_PICKLE_DEPTH"):
        mgekit.load(traced_files.pickle_records(module))


def test_traced_module_has_its_own_opcode_limit(monkeypatch):
    data = traced_files.build_chain_file(200)
    monkeypatch.setenv("MGEKIT_MAX_PICKLE_STEPS", "5000")
    assert count_operator_types(mgekit.load(data))["Elemwise"] == 200
    monkeypatch.setenv("MGEKIT_MAX_TRACED_STEPS", "5000")
    with pytest.raises(mgekit.UnsupportedError, match="MGEKIT_MAX_TRACED_STEPS"):
        mgekit.load(data)


def test_load_rejects_checkpoint_without_graph():
    with pytest.raises(mgekit.FormatError, match="load_weights"):
        mgekit.load(pickle.dumps({"a": np.ones(2)}))


# Commands


@pytest.mark.parametrize(
    "line",
    [
        "check NET",
        "run NET",
        "diff NET NET",
        "draw NET net.svg",
        "bench NET --iter 1",
        "convert NET net.onnx",
        "convert NET net.mge",
        "convert NET net.mge --integer",
        "convert NET net.safetensors",
        "convert NET part.mge --to-tensor 1.act_fake_quant",
    ],
)
def test_commands_accept_traced_module(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert not main(
        [str(FIXTURE_DIRECTORY / "qat_tqt.tm") if x == "NET" else x for x in line.split()]
    )


def test_info_reports_graph_and_weights(capsys):
    assert not main(["info", str(FIXTURE_DIRECTORY / "registered_module.tm"), "--json"])
    summary = json.loads(capsys.readouterr().out)
    assert (summary["kind"], summary["arrays"], summary["parameters"]) == ("pickle", 3, 9)
    assert summary["contents"]["kind"] == "TracedModule"
    assert summary["outputs"][0]["shape"] == [2, 2]
    assert "MyLayer" in summary["unsupported"]["MissingCall"]
