import importlib.util

import numpy as np
import onnx
import onnxruntime
import pytest

import mgekit
from networks import CASES, DIGITS, assert_outputs_match, load_network, load_samples

needs_openvino = pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="no OpenVINO")
#: The others have integers, half precision or sampling, which OpenVINO leaves to ONNX Runtime.
ON_OPENVINO = {
    *("resnet18_raw", "mobilenet_v3_raw", "mobilenet_v2_opt_sym", "shufflenet_v2_opt_sym"),
    *("vit_opt_sym", "unet_denoiser_raw_sym", "nchw88_residual", "hwcd4_residual"),
    *("nchw44_symbolic_encoder_decoder", "input_as_output", "repeated_output"),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    "backend", ["numpy", "onnxruntime", pytest.param("openvino", marks=needs_openvino)]
)
def test_network_matches_megengine(name, backend):
    session = mgekit.Session(load_network(name), backend=backend, threads=1)
    for inputs, expected in load_samples(name):
        assert_outputs_match(name, session.run(inputs), expected)
    assert not session.fallbacks
    is_rejected = backend == "openvino" and name not in ON_OPENVINO
    assert session.engines == {"onnxruntime" if is_rejected else backend}


@pytest.mark.parametrize("name", CASES)
def test_one_export_serves_every_sample(name):
    (first, _), (second, _) = pairs = list(load_samples(name))
    shapes = {
        key: [
            a if a == b else f"{key}_{i}"
            for i, (a, b) in enumerate(zip(x.shape, second[key].shape))
        ]
        for key, x in first.items()
    }
    proto = mgekit.to_onnx(load_network(name), shapes=shapes)
    onnx.checker.check_model(proto, full_check=True)
    assert {node.domain for node in proto.graph.node} == {""}
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    for inputs, expected in pairs:
        assert_outputs_match(name, session.run(None, inputs), expected)


def test_digits_are_classified_as_megengine_does():
    session = mgekit.Session(mgekit.load(DIGITS / "digits.mge"))
    scores = session.run({"data": np.load(DIGITS / "images.npy")})["scores"]
    np.testing.assert_allclose(scores, np.load(DIGITS / "scores.npy"), atol=1e-4)
    np.testing.assert_array_equal(scores.argmax(1), np.load(DIGITS / "labels.npy"))
