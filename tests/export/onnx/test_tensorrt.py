"""`runtime="tensorrt"` against the rules in docs/operators.md of onnx-tensorrt, for TensorRT 11.5.

TensorRT itself does not run here. `convert` verifies each file on ONNX Runtime.
"""

import numpy as np
import onnx
import pytest

import mgekit
from mgekit import ops

RANDOM = np.random.default_rng(0)
IMAGE_SHAPE = (1, 4, 8, 8)
#: The operators that these tests' models need, of those that the table marks as supported.
SUPPORTED_TYPES = {
    "Abs",
    "Add",
    "AveragePool",
    "Cast",
    "Clip",
    "Concat",
    "Conv",
    "DequantizeLinear",
    "Div",
    "Floor",
    "Gemm",
    "GlobalAveragePool",
    "HardSigmoid",
    "Identity",
    "MatMul",
    "Max",
    "MaxPool",
    "Min",
    "Mod",
    "Mul",
    "Pow",
    "QuantizeLinear",
    "ReduceMean",
    "Relu",
    "Reshape",
    "Round",
    "Sign",
    "Sqrt",
    "Squeeze",
    "Sub",
    "Transpose",
    "Flatten",
    "Gather",
    "Slice",
    "Where",
    "Less",
    "Equal",
}


def create_weight(*shape):
    return ops.constant(RANDOM.normal(0, 0.3, shape).astype(np.float32))


def build_classifier():
    x = ops.input("x", "float32", IMAGE_SHAPE)
    y = ops.relu(ops.conv2d(x, create_weight(8, 4, 3, 3), create_weight(1, 8, 1, 1), padding=1))
    y = ops.max_pool2d(y + ops.conv2d(y, create_weight(8, 8, 1, 1)), 2)
    return mgekit.Model(
        {"y": ops.linear(y.reshape(1, -1), create_weight(5, 128), create_weight(5))}
    )


def create_samples():
    return [{"x": RANDOM.standard_normal(IMAGE_SHAPE, np.float32)} for _ in range(8)]


def export_and_check_rules(model, path, **options):
    """Return the nodes of the export, and a function that finds the producer of a tensor."""
    mgekit.convert(model, path, runtime="tensorrt", **options)
    onnx.checker.check_model(path, full_check=True)
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    constants = {x.name: onnx.numpy_helper.to_array(x) for x in graph.initializer}
    dtypes = {name: array.dtype.name for name, array in constants.items()}
    for info in (*graph.input, *graph.value_info, *graph.output):
        elem_type = info.type.tensor_type.elem_type
        dtypes[info.name] = onnx.helper.tensor_dtype_to_np_dtype(elem_type).name
    producers = {name: node.op_type for node in graph.node for name in node.output}
    interface = {info.name for info in (*graph.input, *graph.output)}
    for node in graph.node:
        assert node.op_type in SUPPORTED_TYPES
        tensors = [*filter(None, node.input), *node.output]
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            data, scale, zero_point, result = tensors
            assert dtypes[zero_point] == "int8" and not constants[zero_point].any()
            assert (constants[scale] > 0).all()
            assert node.op_type == "QuantizeLinear" or producers[data] == "QuantizeLinear"
            tensors = [data if node.op_type == "QuantizeLinear" else result]
        for name in tensors:
            is_uint8_cast = node.op_type == "Cast" and dtypes[name] == "uint8" and name in interface
            assert is_uint8_cast or dtypes[name] in ("float32", "int32", "int64", "bool"), node
    return graph.node, producers.get


@pytest.mark.parametrize("granularity", ["per_channel", "per_tensor", "stored"])
def test_int8_layers_have_symmetric_quantized_operands(tmp_path, granularity):
    model, options = (
        build_classifier(),
        {"quantize": create_samples(), "granularity": granularity, "max_error": 0.5},
    )
    if granularity == "stored":
        model, options = mgekit.quantize(model, create_samples(), max_error=0.5), {}
    nodes, find_producer = export_and_check_rules(model, tmp_path / "net.onnx", **options)
    layers = [node for node in nodes if node.op_type in ("Conv", "Gemm", "MatMul")]
    assert len(layers) == 3
    assert {find_producer(name) for node in layers for name in node.input[:2]} == {
        "DequantizeLinear"
    }


def build_asymmetric_pool():
    x = ops.input("x", "float32", IMAGE_SHAPE)
    return ops.max_pool2d(x.astype(ops.quantized_dtype("quint8", 0.003, 40)), 2).astype("float32")


def build_uint8_arithmetic():
    return (ops.input("x", "uint8", IMAGE_SHAPE).transpose(0, 2, 3, 1) * np.uint8(3))[:, 1:]


def build_integer_product():
    rows = ops.input("x", "uint8", (2, 8)).astype("int8")
    return ops.matmul(rows, ops.constant(RANDOM.integers(-128, 128, (8, 3)), "int8"))


def build_layer_norm():
    x = ops.input("x", "float32", (2, 8))
    return ops.layer_norm(x, (8,), weight=create_weight(8), bias=create_weight(8))


@pytest.mark.parametrize(
    "build_output",
    [build_asymmetric_pool, build_uint8_arithmetic, build_integer_product, build_layer_norm],
)
def test_other_dtypes_and_operators_are_rewritten(tmp_path, build_output):
    export_and_check_rules(mgekit.Model({"y": build_output()}), tmp_path / "net.onnx")


def test_runtime_of_another_format_is_rejected(tmp_path):
    with pytest.raises(mgekit.InputError, match=r"'tensorrt' or None .* got 'tflite-micro'"):
        mgekit.convert(build_classifier(), tmp_path / "net.onnx", runtime="tflite-micro")
    assert not list(tmp_path.iterdir())
