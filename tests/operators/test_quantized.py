"""Known values of quantized operators, and the nodes that they are lowered to."""

import io

import numpy as np
import onnx
import onnxruntime
import pytest

import mgekit
from harness import run
from mgekit import ops, params
from mgekit.dtypes import FLOAT32
from mgekit.graph.model import Metadata
from mgekit.graph.nodes import apply
from mgekit.operators.vision.images import to_pixel_values
from mgekit.runtime.backends.onnxruntime.backend import OnnxRuntime

BACKENDS = pytest.mark.parametrize("backend", ["numpy", "onnxruntime"])


def create_qint8(scale):
    return ops.quantized_dtype("qint8", scale)


def build_layer(x, weights, activation="IDENTITY", dtype=None, bias_scale=1):
    bias_dtype = ops.quantized_dtype("qint32", x.dtype.scale * bias_scale)
    bias = ops.constant(np.zeros((1, len(weights), 1, 1)), bias_dtype)
    inputs = [x, ops.constant(weights, create_qint8(1)), bias]
    return apply("ConvBias", inputs, params.ConvBias(activation), dtype=dtype or create_qint8(1))


@BACKENDS
@pytest.mark.parametrize(
    ("dtype", "stored"),
    [
        (("qint8", 2), [-128, -3, -1, 0, 1, 2, 3, 127]),
        (("quint8", 2, 2), [0, 0, 1, 2, 3, 4, 5, 255]),
        (("qint4", 2), [-8, -3, -1, 0, 1, 2, 3, 7]),
        (("quint4", 2, 13), [0, 10, 12, 13, 14, 15, 15, 15]),
        (("qint32", 2), [-(2**31), -3, -1, 0, 1, 2, 3, 2147483520]),
    ],
)
def test_quantize_rounds_ties_away_from_zero_and_saturates(backend, dtype, stored):
    x = np.array([-np.inf, -5, -1, 0.99, 1, 3, 5, 1e20], "float32")
    y = ops.input("x", "float32", x.shape).astype(ops.quantized_dtype(*dtype))
    assert run([y], {"x": x}, backend)[0].tolist() == stored


def test_largest_products_do_not_overflow():
    x = ops.input("x", "float32", (1, 64, 4, 4))
    y = build_layer(
        x.astype(create_qint8(1)), np.full((8, 64, 1, 1), 127), dtype=create_qint8(127 * 64)
    )
    model, feeds = mgekit.Model(y.astype("float32")), {"x": np.full(x.shape, 127, "float32")}
    onnx_session = onnxruntime.InferenceSession(mgekit.to_onnx(model).SerializeToString())
    for (result,) in (
        onnx_session.run(None, feeds),
        run(model, feeds, "onnxruntime"),
        run(model, feeds),
    ):
        assert (result == 127 * 127 * 64).all()


def build_two_layer_model():
    weights = np.full((8, 8, 1, 1), 127)
    x = build_layer(
        ops.input("x", "float32", (1, 8, 4, 4)).astype(create_qint8(1)), weights, "RELU"
    )
    return mgekit.Model(build_layer(ops.max_pool2d(x, 2), weights, "RELU").astype("float32"))


def test_export_has_quantized_weights_between_quantize_and_dequantize():
    graph = mgekit.to_onnx(build_two_layer_model()).graph
    producers = {node.output[0]: node for node in graph.node}
    stored = {tensor.name: tensor.data_type for tensor in graph.initializer}
    convolutions = [node for node in graph.node if node.op_type == "Conv"]
    assert len(convolutions) == 2
    for node in convolutions:
        x, w, bias = (producers[name] for name in node.input)
        assert x.op_type == w.op_type == bias.op_type == "DequantizeLinear"
        assert stored[w.input[0]] == onnx.TensorProto.UINT8


def test_onnxruntime_fuses_every_layer_to_integer_kernel(monkeypatch, tmp_path):
    original = OnnxRuntime.create_session_options

    def create_options(self):
        result = original()
        result.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        result.optimized_model_filepath = str(tmp_path / "optimized.onnx")
        return result

    monkeypatch.setattr(OnnxRuntime, "create_session_options", create_options)
    run(build_two_layer_model(), {"x": np.ones((1, 8, 4, 4), "float32")}, "onnxruntime")
    types = [node.op_type for node in onnx.load(tmp_path / "optimized.onnx").graph.node]
    assert types.count("QLinearConv") == 2 and "Cast" not in types


@BACKENDS
def test_float_output_of_quantized_convolution_can_be_scaled(backend):
    inputs = [
        ops.input("x", create_qint8(1), (1, 1, 1, 1)),
        ops.constant([[[[3]]]], create_qint8(0.5)),
    ]
    y = apply("Convolution", inputs, params.Convolution(), dtype=FLOAT32) * 2.5 + 1
    assert run([y], {"x": np.full((1, 1, 1, 1), 4, "int8")}, backend)[0].item() == 16


def test_bias_with_mismatched_scale_is_rejected():
    with pytest.raises(mgekit.GraphError, match="the bias must have the scale"):
        build_layer(
            ops.input("x", create_qint8(1), (1, 1, 1, 1)), np.ones((1, 1, 1, 1)), bias_scale=2
        )


@pytest.mark.parametrize("type", ["FakeQuant", "TQT", "LSQ"])
def test_gradients_use_straight_through_estimator(type):
    x, scale = ops.constant([-9.0, 0.75, 9.0]), ops.constant(0.0 if type == "TQT" else 1.0)
    others = [ops.constant(0.0), ops.constant(1.0)][: {"TQT": 0, "FakeQuant": 1, "LSQ": 2}[type]]
    y = apply(type, [x, scale, *others], getattr(params, type)(-2, 3))
    value, dx, dscale = run([y, *mgekit.grad(y, [x, scale])])
    assert (value.tolist(), dx.tolist()) == ([-2, 1, 3], [0, 1, 0])
    assert dscale.item() == pytest.approx(
        {"FakeQuant": 0, "TQT": 1.25 * np.log(2), "LSQ": 1.25}[type]
    )


@pytest.mark.parametrize(("layout", "shape"), [(2, (1, 4, 2, 3)), (0, (1, 2, 1, 3, 4))])
def test_nhwcd4_output_is_converted_to_nchw_on_load(layout, shape):
    x = ops.input("x", create_qint8(1), (1, 4, 2, 3))
    y = apply("RelayoutFormat", [x], params.RelayoutFormat("NCHW_NHWCD4I"))
    y = apply("ElemwiseMultiType", [y], params.ElemwiseMultiType("QRELU"), dtype=x.dtype)
    model = mgekit.Model({"y": y}, metadata=Metadata(True, optimize_options=layout << 32))
    for _ in range(2):
        mgekit.save(model, file := io.BytesIO())
        model = mgekit.load(file.getvalue())
        assert (model.output_names, model.outputs[0].shape) == (("y",), shape)


@BACKENDS
@pytest.mark.parametrize("scale", [1e-6, 0.0137, 3.3])
@pytest.mark.parametrize(("name", "zero_point"), [("qint8", 0), ("quint8", 131), ("qint16", 0)])
def test_pixel_values_equal_stored_integers(backend, scale, name, zero_point):
    dtype = ops.quantized_dtype(name, scale, zero_point)
    stored = np.arange(dtype.bounds[0], dtype.bounds[1] + 1).astype(dtype.storage)
    model = mgekit.Model(to_pixel_values(ops.input("x", dtype, stored.shape)))
    (actual,) = mgekit.Session(model, backend=backend).run({"x": stored})
    np.testing.assert_array_equal(actual, stored)
