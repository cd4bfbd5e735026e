"""The operators that `optimize` produces, and the equality of its outputs with the original's."""

from collections import Counter

import numpy as np
import pytest

import megengine_reference
import mgekit
from layers import Layers, compute_relative_error, run, save_and_load
from mgekit import InputError, UnsupportedError, ops, optimize
from mgekit.graph.rewrite import walk_operators
from mgekit.transforms.passes.pattern_matching import get_type_or_mode
from onnx_cases import create_model


@pytest.fixture(scope="module")
def model():
    t = Layers()
    x = ops.relu(t.norm(t.conv(t.image(), 8, bias=False)))
    y = ops.relu6(t.norm(t.conv(x, 8, groups=8)))
    y = ops.max_pool2d(ops.relu(t.norm(t.conv(y, 8, 1)) + x), 2)
    y = ops.concat([ops.hswish(t.conv(y, 16, groups=1)), y * ops.sigmoid(t.conv(y, 1))], 1)
    y = ops.relu(t.norm(ops.conv_transpose2d(t.conv(y, 6), t.weight(6, 4, 2, 2), stride=2)))
    pooled = ops.flatten(ops.adaptive_avg_pool2d(y, 1), 1)
    return mgekit.Model({"map": y, "scores": t.norm(ops.linear(pooled, t.weight(30, 4)))})


def count_op_types(model):
    return Counter(get_type_or_mode(op) for op in model.operators)


def get_convolution_formats(model):
    return [op.param.format for op in model.operators if op.type in ("ConvBias", "Convolution")]


OPTIONS = [
    {},
    {"fuse": False},
    {"layout": "nchw44"},
    {"layout": "nchw44", "fuse": False},
    {"layout": "nchw88"},
    {"precision": "float16"},
    {"precision": "float16", "compute": "float16", "layout": "nchw88"},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_optimize_preserves_interface_and_outputs_at_other_shapes(model, options):
    result = save_and_load(optimize(model, **options))
    assert result.output_names == model.output_names
    assert [(x.name, x.shape) for x in result.inputs] == [("x", (1, 3, 8, 8))]
    assert {var.dtype.name for var in result.outputs} == {"float32"}
    for shape in [(1, 3, 8, 8), (2, 3, 12, 6)]:
        assert compute_relative_error(model, result, Layers().sample(*shape)) < (
            3e-3 if "precision" in options else 1e-5
        )


@pytest.mark.megengine
def test_optimized_model_matches_in_megengine(model):
    feeds = Layers().sample(2, 3, 12, 6)
    jobs = [(optimize(model, **options), feeds) for options in OPTIONS]
    for options, outputs in zip(
        OPTIONS, megengine_reference.run_in_megengine(jobs, reference_kernels=True)
    ):
        for actual, expected in zip(outputs, run(model, feeds), strict=True):
            limit = (1e-2 if "precision" in options else 1e-5) * np.abs(expected).max()
            np.testing.assert_allclose(actual, expected, atol=limit, err_msg=str(options))


def test_optimize_folds_norms_and_fuses_activations(model):
    result = optimize(model)
    modes = [op.param.nonlineMode for op in result.operators if op.type == "ConvBias"]
    assert modes == ["RELU", "RELU", "IDENTITY", "H_SWISH", "SIGMOID", "IDENTITY"]
    counts = count_op_types(result)
    assert (counts["BatchNorm"], counts["RELU"], counts["MUL"], counts["FUSE_ADD_RELU"]) == (
        0,
        0,
        1,
        2,
    )


def test_packed_region_has_no_internal_unpacking(model):
    result = optimize(model, layout="nchw88")
    assert get_convolution_formats(result) == ["NCHW88"] * 4 + ["NCHW"] * 2
    (pool,) = (op for op in result.operators if op.type == "Pooling")
    assert (
        pool.param.format == "NCHW88" and get_type_or_mode(pool.inputs[0].owner) == "FUSE_ADD_RELU"
    )


def test_optimize_unpacks_and_unfuses_model(model):
    unpacked = optimize(save_and_load(optimize(model, layout="nchw44")), fuse=False)
    assert get_convolution_formats(unpacked) == ["NCHW"] * 6
    assert not [
        name for name in count_op_types(unpacked) if name.startswith(("FUSE", "ConvBias", "Dimsh"))
    ]
    assert compute_relative_error(model, unpacked, Layers().sample(2, 3, 6, 10)) < 1e-5


def test_optimize_does_not_fold_example_shapes():
    x = ops.input("x", "float32", (2, 3))
    model = mgekit.Model(x / ops.shape_of(x, 0).astype("float32"))
    assert run(optimize(model), {"x": np.ones((4, 3), "float32")})[0][0, 0] == 0.25


def test_float16_conversion_skips_unrepresentable_constants():
    t = Layers()
    x, weight = ops.input("x", "float32", (1, 20)), t.weight(20, 20)
    grid = np.arange(3001, 3201, dtype="float32")
    outputs = [x @ weight, x @ (weight * 1e6), x @ (weight * 1e-8), x[:, :1] + grid]
    result = optimize(mgekit.Model(outputs), precision="float16")
    large = [op.output for op in result.operators if op.tensors and op.output.dims[0] >= 20]
    assert Counter(var.dtype.name for var in large) == {"float16": 1, "float32": 3}
    assert compute_relative_error(mgekit.Model(outputs), result, t.sample(1, 20)) < 1e-3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int8"}, "precision must be one of float32, float16"),
        ({"layout": "nhwc"}, "layout must be one of nchw, nchw44"),
        ({"compute": "float16"}, "requires precision='float16'"),
    ],
)
def test_optimize_rejects_invalid_option(model, options, message):
    with pytest.raises(InputError, match=message):
        optimize(model, **options)


def test_optimize_rejects_training_graph():
    weight = ops.parameter([1.0], "w")
    with pytest.raises(UnsupportedError, match="updates its weights"):
        optimize(mgekit.Model(ops.add_update(weight, ops.input("x", "float32", (1,)))))


def test_optimized_loop_body_has_only_serializable_operators():
    body = (
        "y = Loop(n, , x) <body = g (int64 i, bool c, float[2,6] h) => (bool d, float[2,6] k) "
        "{ d = Identity(c) k = Gemm(h, w, b) }>"
    )
    model = mgekit.from_onnx(create_model("float[2,6] x, int64 n", body, w=(6, 6), b=(6,)))
    result = optimize(model)
    assert {op.type for op in walk_operators(result.operators)} == {
        op.type for op in walk_operators(model.operators)
    }
    assert (
        compute_relative_error(
            model, save_and_load(result), {**Layers().sample(2, 6), "n": np.int32([3])}
        )
        < 1e-6
    )
