import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import mgekit
import networks
from harness import load_all_cases, run, select_used_feeds
from mgekit import ops, params
from mgekit.api.convert.tflite_target import run_in_litert
from mgekit.export.quantization_passes import is_quantized
from mgekit.export.tflite import export_tflite
from mgekit.export.tflite.converters import CONVERTERS
from mgekit.graph.nodes import apply

litert = pytest.importorskip("ai_edge_litert.interpreter")
schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
CODES = {number: name for name, number in vars(schema.BuiltinOperator).items() if name.isupper()}
DIGITS = networks.DIGITS / "digits.mge"
IMAGES, SCORES = (np.load(networks.DIGITS / name) for name in ("images.npy", "scores.npy"))
EXPECTED_FAILURES = {
    line
    for line in Path(__file__).with_name("expected_failures.txt").read_text("utf-8").splitlines()
    if not line.startswith("#")
}
#: The seed of each case for each shape mode.
SEEDS = {"static": 0, "dynamic": 2}
CASES = [case for case in load_all_cases() if not case.not_exported and not case.random]


def count_operators(content):
    model = schema.ModelT.InitFromPackedBuf(content)
    codes = (model.operatorCodes[op.opcodeIndex] for op in model.subgraphs[0].operators)
    return Counter(CODES[code.builtinCode] for code in codes)


@pytest.mark.parametrize("shape_mode", SEEDS)
@pytest.mark.parametrize("case", CASES, ids=[case.name for case in CASES])
def test_case_matches_numpy_or_fails_as_expected(case, shape_mode):
    model, feeds = case.draw(SEEDS[shape_mode])
    feeds, shapes = select_used_feeds(model, feeds), None
    if shape_mode == "dynamic" and all(array.size for array in feeds.values()):
        shapes = {x.name: [f"{x.name}_0", *x.shape[1:]] for x in model.inputs}
    if f"{case.name}-{shape_mode}" in EXPECTED_FAILURES:
        with pytest.raises(mgekit.UnsupportedError):
            export_tflite(model, shapes)
        return
    actual = run_in_litert(export_tflite(model, shapes).content, model, False, feeds)
    expected = run(model, feeds)
    if any(map(is_quantized, model.operators)):
        assert_within_one_lsb(model, actual, expected)
    else:
        case.assert_close(actual, expected)


def test_expected_failures_name_existing_cases():
    assert {f"{case.name}-{mode}" for case in CASES for mode in SEEDS} >= EXPECTED_FAILURES


def assert_within_one_lsb(model, actual, expected):
    """LiteRT rounds a tie to even, and MegEngine rounds it away from zero."""
    dtypes = (var.dtype for op in model.operators for var in op.outputs)
    scales = [dtype.scale for dtype in dtypes if dtype.is_quantized]
    for var, a, b in zip(model.outputs, actual, expected, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        lsb = max(scales, default=1e-4) if var.dtype.is_float else 1  # one LSB
        np.testing.assert_allclose(a.astype(float), b.astype(float), 1e-4, 1.001 * lsb)


# LiteRT rounds once more where an addition is fused into a layer. The cases bound that by 1 LSB.
@pytest.mark.parametrize("name", sorted(networks.CASES.keys() - {"resnet_int8_nchw4"}))
def test_network_outputs_match_megengine(name):
    model, (inputs, expected) = networks.load_network(name), next(networks.load_samples(name))
    inputs = select_used_feeds(model, inputs)
    content = export_tflite(model, {name: array.shape for name, array in inputs.items()}).content
    actual = run_in_litert(content, model, False, inputs)
    networks.assert_outputs_match(name, actual, expected)


def test_signature_has_names_and_a_dynamic_batch(tmp_path):
    result = mgekit.convert(DIGITS, tmp_path / "m.tflite", shapes={"data": ["N", 1, 8, 8]})
    assert len(result.runs) == 2
    runner = litert.Interpreter(str(tmp_path / "m.tflite")).get_signature_runner()
    assert runner.get_input_details()["data"]["shape_signature"].tolist() == [-1, 1, 8, 8]
    np.testing.assert_allclose(runner(data=IMAGES)["scores"], SCORES, atol=1e-4)


@pytest.mark.parametrize("name", ["mobilenet_v2_opt_sym", "mobilenet_v3_raw"])
def test_no_transpose_or_activation_remains_between_layers(name):
    model = networks.load_network(name)
    assert count_operators(export_tflite(model, None).content)["TRANSPOSE"] == 1
    counts = count_operators(export_tflite(model, None, nhwc=True).content)
    assert not counts.keys() & {"TRANSPOSE", "RELU", "RELU6"}


def test_flatten_permutes_the_weights_instead_of_the_image():
    counts = count_operators(export_tflite(mgekit.load(DIGITS), None, nhwc=True).content)
    counts -= Counter(RESHAPE=2, MAXIMUM=1)  # the check of the input shape
    assert counts == {"CONV_2D": 2, "MAX_POOL_2D": 2, "RESHAPE": 1, "FULLY_CONNECTED": 1}


def test_nhwc_option_transposes_inputs_and_outputs(tmp_path):
    x = ops.input("x", "float32", (1, 3, 4, 5))
    weight = np.arange(6, dtype="float32").reshape(2, 3, 1, 1)
    mgekit.convert(mgekit.Model({"y": ops.conv2d(x, weight)}), tmp_path / "m.tflite", nhwc=True)
    image = np.arange(60, dtype="float32").reshape(1, 4, 5, 3)
    runner = litert.Interpreter(str(tmp_path / "m.tflite")).get_signature_runner()
    assert np.array_equal(runner(x=image)["y"], image @ weight[:, :, 0, 0].T)


def test_float16_weights_halve_the_file_size(tmp_path):
    float32_result = mgekit.convert(DIGITS, tmp_path / "a.tflite")
    float16_result = mgekit.convert(DIGITS, tmp_path / "b.tflite", float16_weights=True)
    assert float16_result.bytes < 0.6 * float32_result.bytes


def test_quantized_model_computes_in_int8_with_its_own_scales():
    model = mgekit.quantize(mgekit.load(DIGITS), [{"data": IMAGES}])
    content, integer_layer_count, float_layer_count = export_tflite(model, {"data": IMAGES.shape})
    assert (integer_layer_count, float_layer_count) == (2, 1)  # the model does not round its scores
    assert "TRANSPOSE" not in count_operators(content)
    assert len(content) < 0.4 * len(export_tflite(mgekit.load(DIGITS), None).content)
    dtypes = [var.dtype for op in model.operators for var in op.outputs if var.dtype.bits == 8]
    tensors = litert.Interpreter(model_content=content).get_tensor_details()
    scales = {x["quantization"][0] for x in tensors if x["dtype"] == np.int8}
    assert scales <= {dtype.scale for dtype in dtypes}
    (scores,) = run_in_litert(content, model, False, {"data": IMAGES})
    assert np.array_equal(scores.argmax(1), SCORES.argmax(1))


def apply_fake_quant(x, scale, zero_point, qmin=-128, qmax=127):
    operands = [ops.constant([value], "float32") for value in (scale, zero_point)]
    return apply("FakeQuant", [x, *operands], params.FakeQuant(qmin, qmax))


def build_qat_conv(zero_point, weight_bound):
    """Return a fake-quantized convolution, and an input. No rounding in it is a tie."""
    random = np.random.default_rng(0)
    weight = ops.parameter(random.uniform(-0.2, 0.2, (4, 3, 3, 3)).astype("float32"), "weight")
    weight = apply_fake_quant(weight, 1 / 32, 0, -weight_bound, weight_bound)
    x = apply_fake_quant(ops.input("x", "float32", (1, 3, 6, 6)), 1 / 16, zero_point)
    y = apply_fake_quant(ops.conv2d(x, weight), 17 / 512, zero_point)
    return mgekit.Model({"y": y}), {"x": random.uniform(-9, 9, x.shape).astype("float32")}


@pytest.mark.parametrize("zero_point", [0, 5, -7])
def test_signed_fake_quantizer_with_a_zero_point_computes_in_int8(zero_point):
    model, feeds = build_qat_conv(zero_point, 127)
    content, integer_layer_count, float_layer_count = export_tflite(model, None)
    assert (integer_layer_count, float_layer_count) == (1, 0)
    interpreter = litert.Interpreter(model_content=content)
    quantizations = {x["quantization"] for x in interpreter.get_tensor_details()}
    assert {(1 / 16, zero_point), (17 / 512, zero_point)} <= quantizations
    (actual,), (expected,) = run_in_litert(content, model, False, feeds), run(model, feeds)
    np.testing.assert_array_equal(actual, expected)


def test_weight_keeps_the_scale_of_its_fake_quantizer():
    content = export_tflite(build_qat_conv(0, 7)[0], None).content
    tensors = litert.Interpreter(model_content=content).get_tensor_details()
    (weight,) = (x for x in tensors if x["shape"].tolist() == [4, 3, 3, 3])
    assert (weight["dtype"], weight["quantization"]) == (np.int8, (1 / 32, 0))


def test_nms_selects_each_empty_box_once():
    boxes = np.float32([[3, 5, 3, 7], [0, 0, 4, 4], [0, 0, 4, 3], [3, 5, 3, 7]])
    x = ops.input("x", "float32", boxes.shape)
    model = mgekit.Model(ops.nms(x, np.float32([4, 3, 2, 1]), 0.5, 4))
    (kept,) = run_in_litert(export_tflite(model, None).content, model, False, {"x": boxes})
    assert kept.tolist() == [0, 1, 3]


def test_unsupported_operators_are_reported_and_no_file_is_written(tmp_path):
    x = ops.input("x", "float32", (65, 65))
    model = mgekit.Model({"a": ops.matinv(x), "b": x + ops.random_normal((65, 65), seed=1)})
    with pytest.raises(mgekit.UnsupportedError, match=r"MatrixInverse.*GaussianRNG"):
        mgekit.convert(model, tmp_path / "m.tflite")
    assert not list(tmp_path.iterdir())


def test_verification_names_the_first_mismatching_tensor(tmp_path, monkeypatch):
    monkeypatch.setitem(CONVERTERS, "MaxPool", CONVERTERS["AveragePool"])
    with pytest.raises(mgekit.RunError, match=r"first in 'net.Pooling\[0\]'"):
        mgekit.convert(DIGITS, tmp_path / "m.tflite")
    assert not list(tmp_path.iterdir())


def test_missing_package_is_named_in_the_error(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert", None)
    with pytest.raises(mgekit.UnsupportedError, match=r"check=False.*mgekit\[tflite\]"):
        mgekit.convert(DIGITS, tmp_path / "m.tflite")
