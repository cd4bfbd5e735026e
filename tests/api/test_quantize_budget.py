"""The error budget of `quantize`, and the tensors and channels that it is measured on."""

import math

import numpy as np
import pytest

import mgekit
from layers import Layers, compute_relative_error, run, save_and_load
from mgekit import InputError, RunError, ops, quantize
from mgekit.api.quantize_check import find_measured_tensors
from mgekit.transforms.quantization.sensitivity import search_selection

parametrize_granularities = pytest.mark.parametrize("granularity", ["per_tensor", "per_channel"])


@pytest.fixture
def builder():
    return Layers()


def quantize_with_report(model, samples, **options):
    reports = []
    return quantize(model, samples, report=reports.append, **options), reports[0]


def build_fragile_model(builder, factor=1e-3):
    """Return a model, and the id of its layer whose input has one channel 1000 times the others.

    The layer's weights for that channel are multiplied by `factor`.
    """
    ranges = np.array([1000] + [1] * 7, "float32").reshape(1, 8, 1, 1)
    x = ops.tanh(builder.conv(builder.image(), 8)) * ranges
    weight = builder.weight(8, 8, 1, 1)
    weight[:, 0] *= factor
    fragile = ops.conv2d(x, ops.parameter(weight, "fragile"))
    model = mgekit.Model({"y": builder.conv(ops.tanh(fragile), 4)})
    return model, f"#{model.operators.index(fragile.owner)}"


@parametrize_granularities
@pytest.mark.parametrize("factor", [0, 1e-3], ids=["int8 weights", "float weights"])
def test_budget_takes_only_the_fragile_layer_out_of_int8(builder, granularity, factor):
    (model, label), samples = build_fragile_model(builder, factor), [builder.sample()]
    _, unbounded = quantize_with_report(model, samples, granularity=granularity, max_error=math.inf)
    assert unbounded.errors["y"] > 0.3 and next(iter(unbounded.losses)) == label
    result, report = quantize_with_report(model, samples, granularity=granularity)
    assert list(report.float_layers if factor else report.weight_only_layers) == [label]
    assert "Quantized 2 of 3 layers" in str(report)
    error = compute_relative_error(model, save_and_load(result), samples[0])
    assert error < 0.1 and report.errors["y"] == pytest.approx(error, 0.05)


def test_layer_with_int8_weights_survives_packing_and_export(builder, tmp_path):
    model, feeds = build_fragile_model(builder, 0)[0], builder.sample()
    result = quantize(model, [feeds])
    packed = save_and_load(mgekit.optimize(result, layout="nchw44"))
    assert compute_relative_error(result, packed, feeds, "onnxruntime") < 0.005
    assert mgekit.convert(result, tmp_path / "a.onnx").runs[0].relative < 0.02


def test_keep_float_accepts_an_id_or_a_weight_name(builder):
    (model, label), samples = build_fragile_model(builder), [builder.sample()]
    for name in (label, "fragile"):
        _, report = quantize_with_report(model, samples, keep_float=[name])
        assert report.float_layers == {label: "it was asked for"}
    with pytest.raises(mgekit.MgekitError, match="did you mean 'fragile'"):
        quantize(model, samples, keep_float=["fragil"])


def test_unreachable_budget_raises(builder):
    with pytest.raises(RunError, match=r"output 'y'.*max_error= \(currently 1e-09\)"):
        quantize(build_fragile_model(builder)[0], [builder.sample()], max_error=1e-9)


@pytest.mark.parametrize(
    "options", [{"max_error": 0}, {"max_error": math.nan}, {"max_error": "1"}, {"granularity": "x"}]
)
def test_invalid_option_is_named(builder, options):
    model = mgekit.Model(builder.conv(builder.image(), 4))
    with pytest.raises(InputError, match=next(iter(options))):
        quantize(model, [builder.sample()], **options)


@pytest.mark.parametrize("is_channels_last", [False, True])
def test_small_channels_are_measured_on_their_own_scale(builder, is_channels_last):
    weight = builder.weight(16, 3, 3, 3)
    weight[:-1] *= 300
    y = ops.conv2d(builder.image(), weight)
    model = mgekit.Model(y.transpose(0, 2, 3, 1) if is_channels_last else y)
    feeds = builder.sample()
    expected, actual = (
        run(x, feeds)[0].take(-1, 3 if is_channels_last else 1)
        for x in (model, quantize(model, [builder.sample()]))
    )
    assert np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected)


def test_report_covers_every_sample_and_the_top_class(builder):
    model = mgekit.Model(
        {"y": ops.linear(ops.input("x", "float32", (1, 8)), builder.weight(30, 8))}
    )
    x = builder.sample(200, 8)["x"] * np.geomspace(1, 0.01, 200, dtype="float32")[:, None]
    result, report = quantize_with_report(model, [{"x": row[None]} for row in x])
    expected, actual = (run(variant, {"x": x})[0] for variant in (model, result))
    agreement = np.mean(expected.argmax(1) == actual.argmax(1))
    assert agreement < 1 and report.agreements["y"] == pytest.approx(agreement, abs=0.006)
    assert report.errors["y"] == pytest.approx(
        compute_relative_error(model, result, {"x": x}), 0.01
    )


def test_decisions_are_measured_by_their_scores(builder):
    y = builder.conv(builder.image(), 4)
    leaky = ops.where(y > 0, y, 0.1 * y)
    model = mgekit.Model({"leaky": leaky, "best": ops.argmax(y, 1), "mask": y > 0})
    assert find_measured_tensors(model) == {leaky: ["leaky"], y: ["best", "mask"]}
    result, report = quantize_with_report(model, [builder.sample()])
    assert result.output_names == model.output_names and 0 < report.errors["best"] < 0.05


def test_convert_applies_the_budget_to_its_inputs(builder, tmp_path):
    model = mgekit.Model(builder.conv(builder.image(), 4, bias=False))
    samples, feeds = [{"x": builder.sample()["x"] * 255}], builder.sample(1, 3, 8, 8)
    with pytest.raises(RunError, match=r"100\.0% on inputs="):
        mgekit.convert(model, tmp_path / "a.mge", quantize=samples, inputs=feeds)
    assert not (tmp_path / "a.mge").exists()


@pytest.mark.parametrize("exponent", [0.25, 0.5, 1])
def test_search_meets_the_budget_when_predictions_are_off(exponent):
    predictions = np.geomspace(1, 1e-12, 60)
    errors = predictions**exponent
    index = search_selection(predictions, lambda i: (errors[i], i), errors[0], 0.01)
    assert errors[index] <= 0.01 < errors[index - 6]


@pytest.mark.parametrize("first_passing_index", range(5, 100, 10))
def test_search_finds_a_step_that_the_predictions_miss(first_passing_index):
    errors = np.where(np.arange(100) < first_passing_index, 0.5, 0.001)
    index = search_selection(np.geomspace(1, 1e-6, 100), lambda i: (errors[i], i), 0.5, 0.08)
    assert first_passing_index <= index < first_passing_index + 4
