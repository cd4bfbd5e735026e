"""A TFLite file declares what it needs, and runs on older runtimes and on TFLite Micro."""

import numpy as np
import pytest

import mgekit
import networks
from harness import run, select_used_feeds
from mgekit import extend, ops, params
from mgekit.api.convert.tflite_target import run_in_litert
from mgekit.export.tflite import export_tflite

litert = pytest.importorskip("ai_edge_litert.interpreter")
schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
CODES = {number: name for name, number in vars(schema.BuiltinOperator).items() if name.isupper()}
IMAGE_SHAPE = (1, 4, 8, 8)


def generate_array(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def build_model(build_output, dtype="float32"):
    return mgekit.Model({"y": build_output(ops.input("x", dtype, IMAGE_SHAPE))})


def round_to_int8(x, scale):
    return x.astype(ops.quantized_dtype("qint8", scale)).astype("float32")


def create_weights(shape, low=-127, high=127):
    integers = np.random.default_rng(0).permutation(np.linspace(low, high, np.prod(shape)).round())
    return (integers.reshape(shape) * 0.01).astype(np.float32)


def build_int8_conv(x, low=-127, high=127):
    weights = create_weights((8, 4, 3, 3), low, high)
    return round_to_int8(ops.conv2d(round_to_int8(x, 0.05), weights), 0.2137)


def list_operators(content):
    """Return the name and version of each operator, and whether all its inputs are constant."""
    model = schema.ModelT.InitFromPackedBuf(content)
    (graph,) = model.subgraphs
    return [
        (CODES[code.builtinCode], code.version, all(graph.tensors[i].buffer for i in op.inputs))
        for op in graph.operators
        for code in [model.operatorCodes[op.opcodeIndex]]
    ]


def read_min_runtime_version(content):
    model = schema.ModelT.InitFromPackedBuf(content)
    (entry,) = (x for x in model.metadata if x.name == b"min_runtime_version")
    return bytes(model.buffers[entry.buffer].data).rstrip(b"\0").decode()


@pytest.mark.parametrize(
    ("code", "version", "runtime_version", "build_output"),
    [
        ("CONV_2D", 1, "2.3.0", lambda x: ops.conv2d(x, generate_array(2, 4, 3, 3))),
        ("CONV_2D", 3, "2.3.0", build_int8_conv),
        ("CONV_2D", 6, "2.9.0", lambda x: ops.conv2d(x, generate_array(2, 3, 2, 1, 1), groups=2)),
        ("RESIZE_BILINEAR", 3, "2.3.0", lambda x: ops.interpolate(x, scale_factor=2)),
        ("CAST", 5, "2.12.0", lambda x: x.astype("float16")),
        ("SLICE", 5, "2.5.0", lambda x: x.reshape(2, 2, 4, 4, 4)[:, :, 1:]),
    ],
)
def test_operator_version_and_minimum_runtime(code, version, runtime_version, build_output):
    content = export_tflite(build_model(build_output), None).content
    assert {actual for name, actual, _ in list_operators(content) if name == code} == {version}
    assert read_min_runtime_version(content) == runtime_version


@pytest.mark.parametrize("is_quantized", [False, True])
def test_transposed_convolution_has_a_separate_activation(is_quantized):
    round_values = round_to_int8 if is_quantized else lambda x, scale: x
    weights = create_weights((4, 4, 2, 2))
    model = build_model(
        lambda x: round_values(
            ops.relu(ops.conv_transpose2d(round_values(x, 0.05), weights, stride=2)), 0.1137
        )
    )
    content, integer_layer_count, _ = export_tflite(model, None)
    versions = {name: version for name, version, _ in list_operators(content)}
    assert (versions["TRANSPOSE_CONV"], versions["RELU"]) == (3, 1 + is_quantized)
    assert integer_layer_count == is_quantized
    feeds = {"x": generate_array(*IMAGE_SHAPE)}
    actual = run_in_litert(content, model, False, feeds)
    np.testing.assert_allclose(actual, run(model, feeds), atol=0.114 if is_quantized else 1e-5)


@pytest.mark.parametrize(
    "build_output",
    [
        lambda x: ops.interpolate(x, (13, 11), mode="nearest"),
        lambda x: ops.interpolate(x, (13, 11), mode="bicubic"),
        lambda x: ops.conv_transpose2d(x, generate_array(4, 1, 1, 4, 4), stride=2, groups=4),
    ],
)
def test_no_operator_has_only_constant_inputs(build_output):
    content = export_tflite(build_model(build_output), None).content
    assert not [name for name, _, is_constant in list_operators(content) if is_constant]


def test_4_bit_residual_convolution_is_exact():
    def quantize_tensor(x, name, scale, **options):
        return x.astype(ops.quantized_dtype(name, scale=scale, **options))

    x = ops.input("x", "float32", IMAGE_SHAPE)
    operands = [
        quantize_tensor(x, "quint4", 0.083, zero_point=0),
        quantize_tensor(ops.parameter(create_weights((4, 4, 1, 1), -42, 42), "w"), "qint4", 0.061),
        quantize_tensor(ops.parameter(np.zeros((1, 4, 1, 1)), "b"), "qint32", 0.083 * 0.061),
        quantize_tensor(x * 0.9, "quint4", 0.127, zero_point=8),
    ]
    dtype = ops.quantized_dtype("quint4", scale=0.079, zero_point=0)
    y = extend.apply("ConvBias", operands, params.ConvBias(nonlineMode="RELU"), dtype=dtype)
    model, feeds = mgekit.Model({"y": y.astype("float32")}), {"x": generate_array(*IMAGE_SHAPE)}
    actual = run_in_litert(export_tflite(model, None).content, model, False, feeds)
    np.testing.assert_allclose(actual, run(model, feeds), atol=1e-6)


def list_io_types(path):
    interpreter = litert.Interpreter(str(path))
    tensors = interpreter.get_input_details() + interpreter.get_output_details()
    return [(x["dtype"], *x["quantization"]) for x in tensors]


def test_int8_io_has_the_scales_of_the_model_and_no_float_operator(tmp_path):
    mgekit.convert(build_model(build_int8_conv), tmp_path / "m.tflite", int8_io=True)
    expected = [(np.int8, np.float32(scale), 0) for scale in (0.05, 0.2137)]
    assert list_io_types(tmp_path / "m.tflite") == expected
    names = {name for name, _, _ in list_operators((tmp_path / "m.tflite").read_bytes())}
    assert not names & {"QUANTIZE", "DEQUANTIZE"}


@pytest.mark.parametrize(
    ("dtype", "expected_scale", "expected_zero_point"), [("uint8", 1, -128), ("float32", 1, -28)]
)
def test_int8_io_spans_normalization_and_softmax(
    tmp_path, dtype, expected_scale, expected_zero_point
):
    def build_output(x):
        features = build_int8_conv((x.astype("float32") - 28) * 0.05)
        return ops.softmax(ops.mean(features, (2, 3)), 1)

    pixels = np.random.default_rng(0).integers(0, 60, IMAGE_SHAPE).astype(dtype)
    path = tmp_path / "m.tflite"
    mgekit.convert(build_model(build_output, dtype), path, int8_io=True, inputs={"x": pixels})
    input_type = (np.int8, pytest.approx(expected_scale), expected_zero_point)
    assert list_io_types(path) == [input_type, (np.int8, 1 / 256, -128)]


def test_int8_io_of_a_calibrated_model(tmp_path):
    samples = [{"data": np.load(networks.DIGITS / "images.npy")}]
    path = tmp_path / "m.tflite"
    mgekit.convert(networks.DIGITS / "digits.mge", path, quantize=samples, int8_io=True)
    assert [dtype for dtype, _, _ in list_io_types(path)] == [np.int8, np.int8]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"int8_io": True}, "no quantizer next to input 'x', output 'y'"),
        ({"runtime": "tensorrt"}, "must be 'tflite-micro' .* got 'tensorrt'"),
        ({"runtime": "tflite-micro", "float16_weights": True}, "float16_weights= does not apply"),
        ({"runtime": "tflite-micro", "shapes": {"x": ("N", 4, 8, 8)}}, "requires static shapes"),
        ({"runtime": "tflite-micro"}, r"1 x POW \(no kernel\)"),
    ],
)
def test_inapplicable_option_is_reported_and_no_file_is_written(tmp_path, options, message):
    with pytest.raises(mgekit.MgekitError, match=message):
        mgekit.convert(build_model(lambda x: x**x), tmp_path / "m.tflite", **options)
    assert not list(tmp_path.iterdir())


def run_in_micro(model, feeds):
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    shapes = {name: array.shape for name, array in feeds.items()}
    content = export_tflite(model, shapes, is_micro=True).content
    interpreter = runtime.Interpreter.from_bytes(content, arena_size=2**24)
    for index, var in enumerate(model.inputs):
        interpreter.set_input(feeds[var.name], index)
    interpreter.invoke()
    return [interpreter.get_output(index) for index in range(len(model.outputs))]


@pytest.mark.parametrize("name", ["mobilenet_v2_opt_sym", "mobilenet_v3_raw"])
def test_network_runs_in_micro(name):
    model, (inputs, expected) = networks.load_network(name), next(networks.load_samples(name))
    actual = run_in_micro(model, select_used_feeds(model, inputs))
    networks.assert_outputs_match(name, actual, expected)


@pytest.mark.parametrize(
    ("dtype", "tolerance", "build_output"),
    [
        ("uint8", 1e-2, lambda x: ops.conv2d(x.astype("float32"), generate_array(4, 4, 3, 3))),
        ("float32", 0.214, build_int8_conv),
        ("float32", 0.214, lambda x: build_int8_conv(x, -55, 200)),
        ("float32", 1e-5, lambda x: ops.concat([x + offset for offset in range(23)], 1)),
        ("float32", 2e-6, lambda x: ops.gelu(x * 12 - 6)),
        ("float32", 0, lambda x: ops.topk(x.reshape(4, 64), 12, descending=True)[1]),
        ("float32", 0, lambda x: ops.topk(x.reshape(4, 64), 3)[0]),
        ("float32", 0, lambda x: x.reshape(2, 2, 4, 4, 4)[:, ::-1, :, 1::2]),
    ],
    ids=["uint8", "int8", "asymmetric", "concat", "gelu", "top_indices", "top_values", "strides"],
)
def test_rewritten_operator_runs_in_micro(dtype, tolerance, build_output):
    model = build_model(build_output, dtype)
    pixels = np.random.default_rng(0).random(IMAGE_SHAPE) * (255 if dtype == "uint8" else 1)
    feeds = {"x": pixels.astype(dtype)}
    np.testing.assert_allclose(run_in_micro(model, feeds), run(model, feeds), atol=tolerance)
