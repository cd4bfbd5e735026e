"""Every entry point that accepts `shapes=` produces the same model, and `convert` verifies it."""

import numpy as np
import onnxruntime
import pytest

import mgekit
from mgekit import Model, ops
from mgekit.transforms.respecialize import ResizeResult
from mgekit.verification import respecialization


def build_segmenter(n, h, w):
    x = ops.input("x", "float32", (n, 3, h, w))
    y = ops.conv2d(x, np.linspace(-1, 1, 81).reshape(3, 3, 3, 3), stride=4, padding=1)
    return Model({"mask": (ops.interpolate(y, (h, w)) + x).reshape(n, 3, h * w)})


def run_onnx(content, feeds):
    return onnxruntime.InferenceSession(content).run(None, feeds)[0]


@pytest.mark.parametrize("shape", [(2, 3, 12, 20), ("N", 3, "H", "W")])
def test_all_entry_points_produce_same_outputs(shape, tmp_path):
    model, shapes = build_segmenter(1, 16, 16), {"x": shape}
    feeds = {"x": np.random.default_rng(0).random((2, 3, 12, 20), "float32")}
    report = str(mgekit.convert(model, tmp_path / "m.onnx", shapes=shapes))
    for fragment in (
        "Inferred",
        "Verified: at the",
        "Verified: in a larger",
    ):
        assert fragment in report
    for actual in (
        mgekit.Session(mgekit.with_shapes(model, shapes)).run(feeds)[0],
        mgekit.Session(model, shapes=shapes).run(feeds)[0],
        run_onnx(mgekit.to_onnx(model, shapes=shapes).SerializeToString(), feeds),
        run_onnx(str(tmp_path / "m.onnx"), feeds),
    ):
        (expected,) = mgekit.Session(build_segmenter(2, 12, 20)).run(feeds)
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def test_export_of_valid_ambiguous_model_only_warns():
    model = Model(ops.interpolate(ops.input("x", "float32", (1, 1, 4, 4)), (8, 8)))
    with pytest.warns(UserWarning, match="used unchanged"):
        proto = mgekit.to_onnx(model, shapes={"x": (1, 1, "H", "W")})
    output = run_onnx(proto.SerializeToString(), {"x": np.ones((1, 1, 5, 6), "f4")})
    assert output.shape[2:] == (8, 8)


@pytest.mark.parametrize("shape", [(1, 1, 8, 12), (1, 1, "H", "W")])
def test_graph_that_runs_as_stored_is_exported_unchanged(shape, tmp_path):
    x = ops.input("x", "float32", (1, 1, 4, 6))
    model, shapes = Model(ops.interpolate(ops.max_pool2d(x, 2, 2), (4, 6))), {"x": shape}
    feeds = {"x": np.random.default_rng(0).random((1, 1, 8, 12), "float32")}
    (expected,) = mgekit.Session(model, backend="numpy").run(feeds)
    with pytest.warns(UserWarning, match="used unchanged"):
        proto, session = mgekit.to_onnx(model, shapes=shapes), mgekit.Session(model, shapes=shapes)
    for actual in (run_onnx(proto.SerializeToString(), feeds), session.run(feeds)[0]):
        assert actual.shape == (1, 1, 4, 6)
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)
    with pytest.raises(mgekit.GraphError, match="is ambiguous"):
        mgekit.convert(model, tmp_path / "m.onnx", shapes=shapes)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("entry_point", [mgekit.to_onnx, mgekit.Session])
@pytest.mark.parametrize("shape", [(2, 1, 8, 12), ("N", 1, "H", "W")])
def test_graph_that_needs_edits_is_not_guessed(entry_point, shape):
    x = ops.input("x", "float32", (1, 1, 4, 6))
    model = Model(ops.interpolate(ops.max_pool2d(x, 2, 2), (4, 6)).reshape(1, 24))
    with pytest.raises(mgekit.GraphError, match="is ambiguous"):
        entry_point(model, shapes={"x": shape})


def test_dimension_that_onnx_declares_dynamic_is_not_ambiguous(tmp_path):
    x = ops.input("x", "float32", (1, 1, 16, 16))
    with pytest.warns(UserWarning, match="used unchanged"):
        proto = mgekit.to_onnx(Model(x[:, :, 3:] / 224), shapes={"x": (1, 1, "H", "W")})
    (tmp_path / "m.onnx").write_bytes(proto.SerializeToString())
    mgekit.convert(tmp_path / "m.onnx", tmp_path / "m.mge", shapes={"x": (1, 1, 5, 2)})
    (y,) = mgekit.Session(mgekit.load(tmp_path / "m.mge"))(np.full((1, 1, 5, 2), 224, "float32"))
    np.testing.assert_allclose(y, np.ones((1, 1, 2, 2)), rtol=1e-6)


def test_cross_sample_dependency_fails_verification(tmp_path):
    x = ops.input("x", "float32", (1, 2, 3)).reshape(1, 6)
    model = Model({"y": x / ops.sum(x)})
    with pytest.raises(mgekit.RunError, match=r"'y'.*output for each sample"):
        mgekit.convert(model, tmp_path / "m.mge", shapes={"x": (4, 2, 3)})
    assert not list(tmp_path.iterdir())


def test_non_batch_leading_axis_skips_batch_verification(tmp_path):
    model = Model(ops.cumsum(ops.input("x", "float32", (5, 2, 3)).reshape(5, 6), 0))
    assert "Not verified" in str(mgekit.convert(model, tmp_path / "m.mge", shapes={"x": (7, 2, 3)}))


def test_verification_detects_incorrect_respecialization():
    x = ops.input("x", "float32", (2, 6))
    with pytest.raises(mgekit.RunError, match="differs at the original shape"):
        respecialization.verify_respecialization(
            Model(x * 2), {"x": (3, 6)}, ResizeResult(Model(x * 3), 1, ())
        )


def test_crop_policy_rejects_larger_dimension(tmp_path):
    model = Model(ops.input("x", "float32", (1, 4)) + np.arange(4, dtype="float32"))
    mgekit.convert(model, tmp_path / "m.mge", shapes={"x": (1, 3)}, readings=["crop"])
    with pytest.raises(mgekit.GraphError, match="too few to crop"):
        mgekit.with_shapes(model, {"x": (1, 5)}, readings={"*": "crop"})
