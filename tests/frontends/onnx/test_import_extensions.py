"""ONNX Runtime's quantized operators, random operators, and subgraphs of unsupported models."""

import numpy as np
import onnx
import onnxruntime
import pytest

import mgekit
from onnx_cases import create_model

RANDOM = np.random.default_rng(0)
CONTRIB_NODES = {
    "add": "QLinearAdd(q, s, z, q, t, z, t, z)",
    "mul": "QLinearMul(q, s, z, q, t, z, t, z)",
    "concat": "QLinearConcat<axis=1>(t, z, q, s, z, q, t, z)",
    "where": "QLinearWhere(mask, q, s, z, q, t, z, t, z)",
    "sigmoid": "QLinearSigmoid(q, s, z, s, z)",
    "leaky_relu": "QLinearLeakyRelu<alpha=0.3>(q, s, z, t, z)",
    "softmax": "QLinearSoftmax<axis=1, opset=21>(q, t, z, fine, z)",
    "pool": "QLinearAveragePool<kernel_shape=[2,2]>(q, s, z, t, z)",
    "pool_nhwc": "QLinearGlobalAveragePool<channels_last=1>(q, s, z, t, z)",
    "gemm": "QGemm<transB=1, alpha=0.5>(rows, s, z, w, scales, zeros, bias, t, z)",
    "dynamic_matmul": "DynamicQuantizeMatMul(x, w, scales, zeros, scales)",
    "matmul_to_float": "MatMulIntegerToFloat(q, w, s, scales, z, zeros)",
}


@pytest.mark.parametrize("name", CONTRIB_NODES)
def test_contrib_node_matches_onnx_runtime(name):
    proto = create_model(
        "float[2,3,4,5] x",
        "q = QuantizeLinear(x, s, z) rows = Flatten<axis=3>(q) mask = Greater(x, s) "
        f"y = com.microsoft.{CONTRIB_NODES[name]}",
        s=np.float32(0.02),
        t=np.float32(0.047),
        fine=np.float32(1 / 256),
        z=np.uint8(100),
        w=RANDOM.integers(-60, 60, (5, 5), np.int8),
        scales=np.float32([0.01, 0.02, 0.03, 0.02, 0.01]),
        zeros=np.zeros(5, np.int8),
        bias=np.int32([900, -900, 0, 2000, 50]),
    )
    proto.opset_import.add(domain="com.microsoft", version=1)
    x = RANDOM.standard_normal((2, 3, 4, 5), np.float32)
    (expected,) = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {"x": x})
    (actual,) = mgekit.Session(mgekit.from_onnx(proto), backend="numpy")(x)
    assert actual.dtype == expected.dtype
    np.testing.assert_allclose(actual * 1.0, expected, atol=1 if actual.dtype == "uint8" else 1e-4)


@pytest.mark.parametrize(
    ("body", "mean", "std"),
    [
        ("y = RandomUniform<shape=[4000], low=1.0, high=3.0, seed=1.0>()", 2, 3**-0.5),
        ("y = RandomUniformLike<seed=1.0>(x)", 0.5, 12**-0.5),
        ("y = RandomNormal<shape=[4000], mean=2.0, scale=0.5, seed=1.0>()", 2, 0.5),
        (
            "a = RandomNormalLike<seed=1.0>(x) b = RandomNormalLike<seed=2.0>(x) y = Sub(a, b)",
            0,
            2**0.5,
        ),
        ("y = Bernoulli<seed=1.0>(x)", 0.2, 0.4),
        ("y = Multinomial<sample_size=4000, seed=1.0>(logits)", 1.6, 0.8),
        ("y = Dropout<seed=1>(x, ratio, training)", 0.2, 0.2),
    ],
)
def test_random_node_has_its_distribution(body, mean, std):
    logits = np.float32([[0, -np.inf, np.log(4)]])
    proto = create_model("float[N] x", body, logits=logits, ratio=np.float32(0.5), training=True)
    model = mgekit.from_onnx(proto)
    session = mgekit.Session(model, backend="numpy")
    feeds = {var.name: np.full(4000, 0.2, np.float32) for var in model.inputs}
    (first,), (second,) = session.run(feeds), session.run(feeds)
    assert first.size == 4000 and not np.array_equal(first, second)
    np.testing.assert_allclose([first.mean(), first.std()], [mean, std], atol=0.07 * std)


def test_max_roi_pool_matches_onnx_runtime():
    rois = np.float32([[0, 0, 0, 15, 15], [1, 3, 1, 9, 12], [1, 5, 5, 5, 5], [0, 10, 9, 30, 40]])
    body = "y = MaxRoiPool<pooled_shape=[2,3], spatial_scale=0.5>(x, rois)"
    proto = create_model("float[2,3,8,9] x", body, rois=rois)
    x = RANDOM.standard_normal((2, 3, 8, 9), np.float32)
    (expected,) = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {"x": x})
    np.testing.assert_array_equal(mgekit.Session(mgekit.from_onnx(proto))(x)[0], expected)


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"to_tensors": ["a"]}, [0, 2]), ({"from_tensors": ["b"]}, [1, -2])],
)
def test_unsupported_node_blocks_only_its_dependents(tmp_path, options, expected):
    body = "a = Relu(x) b = local.Mystery(a) y = Neg(b)"
    source, target = tmp_path / "net.onnx", tmp_path / "net.mge"
    onnx.save(create_model("float[2] x", body, constants="float[2] b"), source)
    with pytest.raises(mgekit.UnsupportedError, match="Mystery"):
        mgekit.convert(source, target)
    assert mgekit.convert(source, target, **options).runs
    assert mgekit.Session(mgekit.load(target))(np.float32([-1, 2]))[0].tolist() == expected


def test_subgraph_may_end_at_a_tensor_that_the_import_optimizes_away(tmp_path):
    source, target = tmp_path / "net.onnx", tmp_path / "net.mge"
    onnx.save(create_model("float[2] x", "a = Relu(x) y = Shape(a)"), source)
    mgekit.convert(source, target, to_tensors=["a"])
    assert mgekit.Session(mgekit.load(target))(np.float32([-1, 2]))[0].tolist() == [0, 2]
