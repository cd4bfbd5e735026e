"""Per-channel quantization: weight rounding, and the result in each target and back end."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest

import mgekit
from layers import Layers, compute_relative_error, run, save_and_load
from mgekit import ops, params, quantize
from mgekit.graph.nodes import apply
from mgekit.transforms.quantization.quantizable_layers import QuantizableLayer
from mgekit.transforms.quantization.weight_rounding import WeightRounder, is_pair_overflow_free


@pytest.fixture
def builder():
    return Layers()


@pytest.fixture(scope="module")
def model():
    """Seven layers, with a hard swish, a SiLU, a squeeze-excitation and a residual addition."""
    builder = Layers()
    x = ops.max_pool2d(ops.relu6(builder.conv(builder.image(), 8)), 2)
    y = ops.hswish(builder.conv(x, 8, groups=8))
    y = y * ops.hsigmoid(builder.conv(ops.adaptive_avg_pool2d(y, 1), 8, 1))
    y = ops.relu(x + builder.conv(ops.silu(builder.conv(y, 8, groups=2)), 8, 1))
    pooled = ops.flatten(ops.adaptive_avg_pool2d(builder.conv(y, 8), 1), 1)
    return mgekit.Model({"scores": ops.linear(pooled, builder.weight(20, 8), builder.weight(20))})


@pytest.fixture(scope="module")
def quantized(model):
    return quantize(model, [Layers().sample(32, 3, 8, 8)], granularity="per_channel")


def count_kernels(proto, tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "fused.onnx"), 3
    onnxruntime.InferenceSession(proto.SerializeToString(), options)
    return Counter(node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node)


@pytest.mark.parametrize("backend", ["numpy", "onnxruntime", "torch", "openvino"])
def test_result_runs_on_every_backend(model, quantized, builder, backend):
    pytest.importorskip(backend)
    feeds = builder.sample(2, 3, 12, 10)
    assert compute_relative_error(model, save_and_load(quantized), feeds, backend) < 0.05
    assert compute_relative_error(quantized, quantized, feeds, backend) < 0.005


def test_onnx_runtime_stays_in_integers_from_input_to_output(quantized, tmp_path):
    kernels = count_kernels(mgekit.to_onnx(quantized), tmp_path)
    assert (kernels["QLinearConv"], kernels["QuantizeLinear"]) == (6, 1)
    assert not kernels["DequantizeLinear"]


@pytest.mark.parametrize(
    ("name", "package", "options"),
    [
        ("a.onnx", "onnx", {}),
        ("a.onnx", "onnx", {"opset": 11}),
        ("a.onnx", "onnx", {"opset": 21, "shapes": {"x": ("N", 3, "H", "W")}}),
        ("a.tflite", "ai_edge_litert", {}),
        ("a.py", "torch", {}),
    ],
)
def test_export_matches_the_quantized_model(quantized, tmp_path, name, package, options):
    pytest.importorskip(package)
    assert mgekit.convert(quantized, tmp_path / name, **options).runs[0].relative < 0.02


def test_tflite_stays_in_integers_from_input_to_output(model, builder, tmp_path):
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    samples = [builder.sample(1, 3, 8, 8) for _ in range(8)]
    report = str(mgekit.convert(model, tmp_path / "a.tflite", quantize=samples))
    assert "Quantized 7 of 7 layers" in report and "7 of its 7 layers compute in int8" in report
    interpreter = litert.Interpreter(str(tmp_path / "a.tflite"))
    assert Counter(op["op_name"] for op in interpreter._get_ops_details())["DEQUANTIZE"] == 1
    tensors = interpreter.get_tensor_details()
    assert any(len(x["quantization_parameters"]["scales"]) == 20 for x in tensors)


def test_mge_target_warns_that_per_channel_is_simulated(model, builder, tmp_path):
    options = {"quantize": [builder.sample()], "granularity": "per_channel"}
    assert "only simulate int8" in str(mgekit.convert(model, tmp_path / "a.mge", **options))


def test_per_channel_weights_that_could_overflow_are_exported_as_uint8(builder):
    def fake_quantize(x, scales, qmin, qmax):
        operands = [ops.constant(np.array(value, "float32", ndmin=1)) for value in (scales, 0)]
        return apply("FakeQuant", [x, *operands], params.FakeQuant(qmin, qmax))

    scales = np.array([0.01, 0.02], "float32").reshape(2, 1, 1, 1)
    weight = ops.constant(np.full((2, 4, 1, 1), 127, "float32") * scales)
    x = fake_quantize(builder.image(4), 0.1, 0, 255)
    y = fake_quantize(ops.conv2d(x, fake_quantize(weight, scales, -127, 127)), 2, 0, 255)
    tensors = mgekit.to_onnx(mgekit.Model(y)).graph.initializer
    assert [x.data_type for x in tensors if x.dims == [2, 4, 1, 1]] == [onnx.TensorProto.UINT8]


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (8, 2), (140, 1)])
def test_rounding_beats_nearest_on_other_correlated_inputs(builder, channels, groups, paired):
    def generate_smooth_input():
        return builder.sample(48, channels, 12, 12)["x"].cumsum(2).cumsum(3)

    y = builder.conv(builder.image(channels), 8, groups=groups, bias=False, dilation=(1, 2))
    layer = QuantizableLayer(y.owner)
    rounder = WeightRounder(layer, 1)
    rounder.add_input(generate_smooth_input())
    result = rounder.round_weight(1, "mse", per_channel=True, paired=paired)
    assert is_pair_overflow_free(result.integers) == paired and result.integers.min() >= -127
    feeds, nearest = {"x": generate_smooth_input()}, np.rint(layer.weight / result.scales)
    errors = []
    for integers in (result.integers, nearest):
        error = ops.constant(layer.to_weight_layout(integers * result.scales - layer.weight))
        output = layer.build_float_layer(y.owner.inputs[0], error, layer.bias)
        errors.append(np.linalg.norm(run(mgekit.Model(output), feeds)[0]))
    assert errors[0] < 0.8 * errors[1]


def test_per_channel_model_of_another_tool_stays_int8_in_tflite(builder, tmp_path):
    pytest.importorskip("ai_edge_litert")
    quantization = pytest.importorskip("onnxruntime.quantization")
    x = ops.relu(builder.conv(builder.image(), 8))
    model = mgekit.Model(builder.conv(x + builder.conv(x, 8, groups=8), 4, stride=2))
    onnx.save(mgekit.to_onnx(model), tmp_path / "float.onnx")
    samples = iter([builder.sample(1, 3, 8, 8)])
    reader = SimpleNamespace(get_next=lambda: next(samples, None))
    paths = tmp_path / "float.onnx", tmp_path / "int8.onnx"
    quantization.quantize_static(*paths, reader, per_channel=True)
    report = mgekit.convert(paths[1], tmp_path / "int8.tflite")
    assert "3 of its 3 layers compute in int8." in report.notes
