"""Imported int8 and float16 models keep their dtypes."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import megengine_reference
import mgekit
from layers import Layers, run, save_and_load
from mgekit import ops
from mgekit.frontends.onnx import import_onnx
from onnx_cases import create_model

STYLES = {
    "asymmetric": {},
    "unsigned": {"activation_type": "QUInt8"},
    "per channel": {"per_channel": True},
    "symmetric": {"extra_options": {"ActivationSymmetric": True}},
    "operators": {"quant_format": "QOperator", "op_types_to_quantize": ["Conv", "MatMul"]},
    "unsigned weights": {"activation_type": "QUInt8", "weight_type": "QUInt8"},
    "dynamic": None,
}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    from onnxruntime import quantization

    t, directory = Layers(), tmp_path_factory.mktemp("int8")
    x = ops.relu(t.conv(t.image(), 32))
    x = ops.relu(t.conv(ops.relu(t.conv(x, 32, groups=32)), 32) + x)
    y = ops.reshape(t.conv(x, 32, stride=2), [-1, 32, 16]) @ t.weight(16, 64)
    source = directory / "float.onnx"
    onnx.save(mgekit.to_onnx(mgekit.Model({"y": y}), shapes={"x": ["N", 3, 8, 8]}), source)

    class SingleSampleReader(quantization.CalibrationDataReader):
        def __init__(self):
            self.samples = iter([t.sample()])

        def get_next(self):
            return next(self.samples, None)

    enum_members = {**quantization.QuantType.__members__, **quantization.QuantFormat.__members__}
    for style, options in STYLES.items():
        if options is None:
            quantization.quantize_dynamic(source, directory / style)
        else:
            options = {k: enum_members[v] if isinstance(v, str) else v for k, v in options.items()}
            quantization.quantize_static(source, directory / style, SingleSampleReader(), **options)
    return directory


def compute_expected_output(path, feeds):
    """Use ONNX's reference evaluator, since ONNX Runtime's int8 kernels overflow without VNNI."""
    return ReferenceEvaluator(onnx.load(path, "protobuf")).run(None, feeds)[0]


def count_weight_bytes(model):
    return sum(x.array.nbytes for op in model.operators for x in op.tensors if x.array is not None)


@pytest.mark.parametrize("style", STYLES)
def test_int8_layers_stay_quantized(sources, style):
    imported, feeds = import_onnx(sources / style), Layers().sample()
    model, expected = save_and_load(imported.model), compute_expected_output(sources / style, feeds)
    assert count_weight_bytes(model) < 0.35 * count_weight_bytes(
        mgekit.from_onnx(sources / "float.onnx")
    )
    if style == "unsigned weights":
        assert "must compute in float32" in imported.notes[1]
    else:
        assert imported.notes[0] == "5 of 5 layers compute in int8."
    for backend in ("numpy", "onnxruntime"):
        (actual,) = run(model, feeds, backend)
        assert np.linalg.norm(actual - expected) < 0.003 * np.linalg.norm(expected)


def test_symmetric_layers_fuse_into_conv_bias(sources):
    types = [op.type for op in mgekit.from_onnx(sources / "symmetric").operators]
    assert (types.count("ConvBias"), types.count("Convolution")) == (4, 0)


@pytest.mark.megengine
def test_int8_imports_run_in_megengine(sources):
    feeds = Layers().sample()
    jobs = [(mgekit.from_onnx(sources / style), feeds) for style in STYLES]
    for style, (actual,) in zip(STYLES, megengine_reference.run_in_megengine(jobs)):
        expected = compute_expected_output(sources / style, feeds)
        assert np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(expected), style


def test_float16_weights_stay_float16():
    t = Layers()
    weight, scale = t.weight(8, 3, 3, 3).astype("float16"), t.weight(8, 1, 1).astype("float16")
    proto = create_model("float16[1,3,8,8] x", "c = Conv(x, w) y = Mul(c, s)", w=weight, s=scale)
    imported, feeds = import_onnx(proto), {"x": t.sample(1, 3, 8, 8)["x"].astype("float16")}
    stored = save_and_load(imported.model).var("w")
    assert stored.dtype == "float16" and (stored.value == weight).all()
    assert "arithmetic is in float32" in imported.notes[0]
    expected = ReferenceEvaluator(proto).run(None, feeds)[0]
    np.testing.assert_allclose(run(imported.model, feeds)[0], expected, rtol=1e-2, atol=1e-2)
