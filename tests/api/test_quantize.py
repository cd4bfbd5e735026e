"""Post-training int8: the quantized graph, its accuracy, and the report."""

import math
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from PIL import Image

import megengine_reference
import mgekit
from layers import Layers, compute_relative_error, run, save_and_load
from mgekit import InputError, ops, quantize
from mgekit.transforms.quantization.quantizable_layers import QuantizableLayer
from networks import DIGITS


@pytest.fixture
def builder():
    return Layers()


@pytest.fixture(scope="module")
def model():
    builder = Layers()
    x = ops.relu6(builder.norm(builder.conv(builder.image(), 8, bias=False)))
    y = builder.conv(ops.relu(builder.conv(x, 8, groups=8)), 8, 1)
    y = ops.max_pool2d(ops.relu(x + y), 2)
    y = ops.conv_transpose2d(
        y * ops.sigmoid(builder.conv(y, 8)), builder.weight(8, 4, 4, 4), None, 2, 1
    )
    y = builder.conv(ops.concat([ops.relu(y), x], 1), 8, stride=2)
    pooled = ops.flatten(ops.adaptive_avg_pool2d(y, 1), 1)
    return mgekit.Model(
        {"map": y, "scores": ops.linear(pooled, builder.weight(50, 8), builder.weight(50))}
    )


def get_layer_dtypes(model):
    layer_types = ("ConvBias", "Convolution", "ConvolutionBackwardData", "MatrixMul")
    return [op.inputs[1].dtype.name for op in model.operators if op.type in layer_types]


def create_report(model, samples, **options):
    reports = []
    quantize(model, samples, report=reports.append, **options)
    return reports[0]


@pytest.mark.parametrize("calibrator", ["mse", "minmax"])
def test_every_layer_is_int8_and_accurate_at_another_shape(model, builder, calibrator):
    result = save_and_load(
        quantize(model, [builder.sample() for _ in range(4)], calibrator=calibrator)
    )
    assert get_layer_dtypes(result) == ["qint8"] * 7 and result.output_names == model.output_names
    assert {var.dtype.name for var in (*result.inputs, *result.outputs)} == {"float32"}
    casts = [op.output.dtype.name for op in result.operators if op.type == "TypeCvt"]
    assert Counter(casts) == {"qint8": 3, "float32": 3}  # the ends, the mean, and a slice's ReLU
    feeds = builder.sample(2, 3, 12, 6)
    assert compute_relative_error(model, result, feeds) < 0.05
    assert compute_relative_error(result, result, feeds, "onnxruntime") < 0.005


@pytest.mark.megengine
def test_quantized_model_matches_megengine(model, builder):
    result, feeds = quantize(model, [builder.sample()]), builder.sample(2, 3, 12, 6)
    jobs = [(variant, feeds) for variant in (result, mgekit.optimize(result, layout="nchw44-dot"))]
    for outputs in megengine_reference.run_in_megengine(jobs):
        for actual, expected in zip(outputs, run(result, feeds), strict=True):
            np.testing.assert_allclose(actual, expected, atol=0.02 * np.abs(expected).max())


def test_quantized_model_exports_as_qdq(model, builder):
    graph = mgekit.to_onnx(quantize(model, [builder.sample()])).graph
    producers = {name: node.op_type for node in graph.node for name in node.output}
    layers = [node for node in graph.node if node.op_type in ("Conv", "Gemm")]
    assert len(layers) == 7
    assert {producers[name] for node in layers for name in node.input[:2]} == {"DequantizeLinear"}


@pytest.mark.parametrize(
    ("window", "stride", "padding"), [(2, 2, 0), (4, 2, 1), (3, 2, 1), (3, 1, 1), (2, 3, 0)]
)
def test_transposed_convolution_is_int8(builder, window, stride, padding):
    weight, bias = builder.weight(3, 4, window, window + 1), builder.weight(4)
    model = mgekit.Model(ops.conv_transpose2d(builder.image(), weight, bias, (stride, 2), padding))
    result = quantize(model, [builder.sample()])
    assert get_layer_dtypes(result) == ["qint8"]
    assert compute_relative_error(model, result, builder.sample(1, 3, 5, 6), "onnxruntime") < 0.04


@pytest.mark.parametrize("activation", [ops.relu, ops.relu6, lambda x: ops.leaky_relu(x, 0.1)])
def test_equalization_reduces_error_of_unequal_channel_ranges(builder, activation):
    ranges = np.geomspace(1e-3, 3, 8, dtype="float32").reshape(-1, 1, 1, 1)
    x = activation(ops.conv2d(builder.image(), builder.weight(8, 3, 3, 3) * ranges))
    x = ops.relu(ops.conv2d(x, builder.weight(8, 1, 3, 3) / ranges, groups=8))
    model, samples = mgekit.Model(builder.conv(x, 4, 1)), [builder.sample() for _ in range(8)]
    errors = [
        compute_relative_error(model, result, builder.sample())
        for equalize in (True, False)
        for result in [quantize(model, samples, equalize=equalize, max_error=math.inf)]
    ]
    assert errors[0] < 0.05 and errors[1] > 0.2


def test_equalization_crosses_a_residual_add(builder):
    ranges = np.geomspace(1e-2, 10, 8, dtype="float32").reshape(-1, 1, 1, 1)
    image = builder.image()
    x, y = (ops.conv2d(image, builder.weight(8, 3, 1, 1) * ranges) for _ in range(2))
    weight = builder.weight(4, 8, 1, 1) / ranges.reshape(1, -1, 1, 1)
    model = mgekit.Model(ops.conv2d(ops.relu(x + y), weight))
    assert (
        compute_relative_error(
            model, quantize(model, [builder.sample() for _ in range(8)]), builder.sample()
        )
        < 0.05
    )


def test_bias_correction_removes_the_mean_rounding_error(builder):
    weight = np.full((1, 64), 0.4, "float32")  # each rounds to 0 beside the first
    weight[0, 0] = 127
    model = mgekit.Model(ops.linear(ops.input("x", "float32", (1, 64)), weight))
    feeds = {"x": builder.random.uniform(0, 2, (500, 64)).astype("float32")}
    result = quantize(model, [feeds], calibrator="minmax")
    assert abs(np.mean(run(result, feeds)[0] - run(model, feeds)[0])) < 0.2  # and not 25


def test_window_sums_reproduce_the_convolution_mean(builder):
    y = builder.conv(builder.image(4), 6, groups=2, bias=False, stride=(2, 3), dilation=(1, 2))
    layer, feeds = QuantizableLayer(y.owner), builder.sample(2, 4, 9, 7)
    sums, count = layer.compute_window_sums(feeds["x"])
    means = np.einsum("goihw,gihw->go", layer.weight, sums.reshape(2, 2, 3, 3) / count)
    np.testing.assert_allclose(means.ravel(), run(mgekit.Model(y), feeds)[0].mean((0, 2, 3)), 1e-4)


def test_only_mse_calibrator_clips_an_outlier(builder):
    model, feeds = mgekit.Model(builder.conv(builder.image(), 4)), builder.sample(64, 3, 64, 64)
    feeds["x"][0, 0, 0, 0] = 127
    scales = {
        calibrator: next(op.param.scale for op in result.operators if op.type == "TypeCvt")
        for calibrator in ("mse", "minmax")
        for result in [quantize(model, [feeds], calibrator=calibrator, max_error=math.inf)]
    }
    assert scales["minmax"] == 1 and scales["mse"] < 0.8


@pytest.mark.parametrize("channels", [3, 8, 64])
def test_maximal_inputs_do_not_overflow_kernels(builder, channels):
    """Without VNNI, ONNX Runtime adds pairs of products in 16 bits."""
    weight = builder.random.choice([1, 1, 1, -1, 0], (16, channels, 3, 3)).astype("float32")
    feeds = {"x": np.ones((1, channels, 8, 8), "float32")}
    quantized = quantize(mgekit.Model(ops.conv2d(builder.image(channels), weight)), [feeds])
    (layer,) = (op for op in quantized.operators if op.type == "ConvBias")
    unpaired = ops.constant(weight * 127, layer.inputs[1].dtype)
    for model in (quantized, mgekit.replace(quantized, {layer.inputs[1]: unpaired})):
        assert compute_relative_error(model, model, feeds, "onnxruntime") < 0.005


def test_layer_without_constant_weights_is_not_quantized(builder):
    x = builder.conv(builder.image(), 4)
    y = ops.conv2d(x, ops.tanh(x[:, :, :3, :3]))
    model = mgekit.Model(y)
    assert create_report(model, [builder.sample()]).float_layers == {
        f"#{model.operators.index(y.owner)}": "it has no constant weights"
    }
    with pytest.warns(UserWarning, match="no layer to quantize"):
        quantize(mgekit.Model(ops.tanh(builder.image())), [builder.sample()])


def test_generator_is_read_once_in_bounded_memory(builder):
    model, progress_calls = mgekit.Model(builder.conv(builder.image(), 4)), []

    def measure_peak_memory(count):
        tracemalloc.start()
        samples = (builder.sample(1, 3, 128, 128) for _ in range(count))
        quantize(model, samples, progress=lambda *counts: progress_calls.append(counts))
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    baseline_bytes = measure_peak_memory(12)
    assert progress_calls == [(index, None) for index in range(1, 13)]
    assert measure_peak_memory(100) < 1.2 * baseline_bytes


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([], "at least one sample"),
        ({"x": np.zeros((1, 3, 8, 8))}, "iterable of dicts, got dict"),
        ([np.zeros((1, 3, 8, 8))], "sample 0: expected a dict"),
        ([{"y": np.zeros((1, 3, 8, 8))}], "sample 0: the model has no input 'y'"),
        ([{"x": np.full((1, 3, 8, 8), x)} for x in (1.0, np.nan)], "sample 1 gives NaN"),
    ],
)
def test_invalid_samples_raise_input_error(model, samples, message):
    with pytest.raises(InputError, match=message):
        quantize(model, samples)


@pytest.fixture
def image_directory(tmp_path):
    (tmp_path / "photos").mkdir()
    for i, image in enumerate(np.load(DIGITS / "images.npy")):
        Image.fromarray(np.uint8(image[0] * 255)).save(tmp_path / "photos" / f"{i}.png")
    return tmp_path / "photos"


def test_calibration_on_a_directory_preserves_predictions(image_directory):
    model, progress_calls = mgekit.load(DIGITS / "digits.mge"), []
    preparation = mgekit.ImagePreparation(scale=1 / 255)
    result = quantize(
        model,
        image_directory,
        preparation=preparation,
        progress=lambda *x: progress_calls.append(x),
    )
    feeds = {"data": np.load(DIGITS / "images.npy")}
    assert progress_calls[-1] == (10, 10) and compute_relative_error(model, result, feeds) < 0.02
    assert (run(result, feeds)[0].argmax(1) == np.load(DIGITS / "labels.npy")).all()


def test_convert_command_quantizes_and_packs(image_directory, tmp_path, capsys):
    from mgekit.cli import main

    arguments = [
        "convert",
        str(DIGITS / "digits.mge"),
        str(tmp_path / "a.mge"),
        "--layout",
        "nchw44",
    ]
    arguments += ["--quantize", str(image_directory), "--scale", "0.004"]
    assert main([*arguments, "--tolerance", "1e-6"])
    assert "in int8, the output 'scores' has a relative L2 error of" in capsys.readouterr().err
    assert not (tmp_path / "a.mge").exists()
    assert not main(arguments)
    assert "Quantized 3 of 3 layers, on 10 samples" in capsys.readouterr().out
    layers = [op for op in mgekit.load(tmp_path / "a.mge").operators if op.type == "ConvBias"]
    assert {(op.param.format, op.output.dtype.name) for op in layers} == {("NCHW44", "qint8")}
