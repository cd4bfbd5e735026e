"""`with_shapes` returns a correct model or raises an error, unless the heuristic is selected."""

import re

import numpy as np
import pytest

import mgekit
import resizing
import resizing_values
from mgekit import GraphError, InputError, Model, ops

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
HEURISTIC = {"*": "heuristic"}


def run_model(model, feeds):
    return mgekit.Session(model, backend="numpy").run(feeds)


def create_random_array(*shape):
    return np.random.default_rng(0).random(shape, "float32")


def assert_matches_rebuilt_model(build, old, new, **options):
    """The model built at the `old` shape and resized must equal the one built at `new`."""
    first, second = (Model(build(ops.input("x", "float32", s), *s)) for s in (old, new))
    resized, feeds = (
        mgekit.with_shapes(first, {"x": new}, **options),
        {"x": create_random_array(*new)},
    )
    for actual, expected in zip(run_model(resized, feeds), run_model(second, feeds), strict=True):
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def build_conv(x, channels=2, stride=1):
    return ops.conv2d(x, create_random_array(channels, x.shape[1], 3, 3), stride=stride, padding=1)


def shuffle_channels(x, n):
    return x.reshape(n, 2, 3, 4).transpose(0, 2, 1, 3).reshape(n, 6, 4)


HARD_CODED_BATCH_CASES = {
    "flatten": lambda x, n: x.reshape(n, 24),
    "flatten with -1": lambda x, n: x.reshape(n, -1),
    "already free": lambda x, n: x.reshape(-1, 24),
    "computed": lambda x, n: ops.flatten(x, 1),
    "half computed": lambda x, n: x.reshape(n, ops.shape_of(x, 2), 6),
    "channel shuffle": shuffle_channels,
    "heads": lambda x, n: ops.softmax(x.reshape(n * 3, 2, 4), 1).reshape(n, 3, 8),
    "rows": lambda x, n: (x.reshape(n * 6, 4) @ np.ones((4, 2))).reshape(n, 6, 2),
    "time first": lambda x, n: x.transpose(1, 0, 2).reshape(6, n, 2, 2),
}


@pytest.mark.parametrize("old", [1, 2])
@pytest.mark.parametrize("name", HARD_CODED_BATCH_CASES)
def test_hard_coded_batch_in_reshape_is_updated(name, old):
    def build_model(n):
        return Model(HARD_CODED_BATCH_CASES[name](ops.input("x", "float32", (n, 6, 4)), n))

    resized = mgekit.with_shapes(build_model(old), batch=5)
    assert resized.outputs[0].shape == build_model(5).outputs[0].shape
    for n in (5, 3):
        feeds = {"x": np.random.default_rng(0).random((n, 6, 4))}
        np.testing.assert_array_equal(
            run_model(resized, feeds)[0], run_model(build_model(n), feeds)[0]
        )


def test_hard_coded_image_size_in_reshape_is_updated():
    model = Model(ops.input("x", "float32", (1, 6, 4, 4)).reshape(1, 2, 3, 16))
    assert mgekit.with_shapes(model, {"x": (2, 6, 5, 3)}).outputs[0].shape == (2, 2, 3, 15)


CONSTRAINED_IMAGE_CASES = {
    "flattened and back": lambda x, n, c, h, w: ops.softmax(x.reshape(n, c, h * w), 2).reshape(
        n, c, h, w
    ),
    "width first": lambda x, n, c, h, w: (
        x.transpose(0, 1, 3, 2).reshape(n, c, -1).reshape(n, c, w, h)
    ),
    "not a larger batch": lambda x, n, c, h, w: x.reshape(-1, c * h * w),
    "skip": lambda x, n, c, h, w: ops.interpolate(build_conv(x, c, 2), (h, w)) + x,
    "skip made later": lambda x, n, c, h, w: (
        ops.interpolate(x, ((h + 1) // 2, (w + 1) // 2))
        + build_conv(x.reshape(n, c, h * w).reshape(n, c, h, w), c, 2)
    ),
    "zeros": lambda x, n, c, h, w: build_conv(ops.concat([ops.zeros((n, 5, h, w)) + 1, x], 1)),
    "positions": lambda x, n, c, h, w: x + ops.linspace(0, w - 1, w),
    "cropped table": lambda x, n, c, h, w: x + ops.constant(create_random_array(20, 20))[:h, :w],
    "class token": lambda x, n, c, h, w: ops.concat(
        [ops.mean(x.reshape(n, c, -1), 2, keepdims=True), x.reshape(n, c, -1)], 2
    )[:, :, 1:].reshape(n, c, h, w),
    "two batches": lambda x, n, c, h, w: build_conv(ops.concat([x, -x], 0))[n:],
}


@pytest.mark.parametrize("new", [(1, 3, 8, 6), (2, 3, 9, 13)])
@pytest.mark.parametrize("old", [(1, 3, 6, 8), (2, 3, 4, 4)])
@pytest.mark.parametrize("name", CONSTRAINED_IMAGE_CASES)
def test_constrained_dimensions_resolve_without_warning(name, old, new):
    assert_matches_rebuilt_model(CONSTRAINED_IMAGE_CASES[name], old, new)


def test_valid_reshape_is_not_edited():
    model = Model(ops.input("x", "float32", (1, 45, 1, 2)).transpose(0, 2, 3, 1).reshape(1, -1, 5))
    resized = mgekit.with_shapes(model, {"x": (1, 45, 2, 2)})
    assert resized.outputs[0].shape == (1, 36, 5)
    assert resized.outputs[0].owner.inputs[1] is model.outputs[0].owner.inputs[1]


def test_final_resize_follows_input_only_with_heuristic():
    def build_mask_head(x, n, c, h, w):
        return {"mask": ops.interpolate(build_conv(x, stride=4), (h, w))}

    shapes = (1, 3, 65, 65), (1, 3, 68, 66)
    with pytest.raises(GraphError, match=r"'mask'.*keep .* or scale .* or follow .*'heuristic'"):
        assert_matches_rebuilt_model(build_mask_head, *shapes)
    for key in ("*", "mask"):
        with pytest.warns(UserWarning, match=r"'mask'.*assuming follow.*the input 'x'"):
            assert_matches_rebuilt_model(build_mask_head, *shapes, readings={key: "heuristic"})
    with pytest.raises(GraphError, match="unknown reading 'heuristics'"):
        assert_matches_rebuilt_model(build_mask_head, *shapes, readings={"*": "heuristics"})


def test_ambiguous_resize_requires_policy():
    def build_upsampler(x, n, c, h, w):
        return {"y": ops.interpolate(x, (2 * h, 2 * w))}

    with pytest.raises(GraphError, match=r"'y'.*keep .* or scale .*readings=\{'#2'"):
        assert_matches_rebuilt_model(build_upsampler, (1, 3, 4, 6), (1, 3, 5, 5))
    for key in ("y", "#2", "*"):
        assert_matches_rebuilt_model(
            build_upsampler, (1, 3, 4, 6), (1, 3, 5, 5), readings={key: "scale"}
        )
    with pytest.raises(GraphError, match="selects 'crop' for tensor 'y', which has no ambiguous"):
        assert_matches_rebuilt_model(
            build_upsampler, (1, 3, 4, 6), (1, 3, 5, 5), readings={"y": "crop"}
        )


def test_resize_constrained_by_weights_stays_fixed():
    def build_classifier(x, n, c, h, w):
        return build_conv(ops.interpolate(x, (4, 4)), stride=2).reshape(n, 8) @ create_random_array(
            8, 2
        )

    assert_matches_rebuilt_model(build_classifier, (1, 3, 8, 8), (2, 3, 5, 9))


@pytest.mark.parametrize("old", [1, 2])
def test_per_sample_constant_is_tiled(old):
    def build_masked_rows(x, n, rows, c):
        return x.reshape(n * rows, c) + np.tile(create_random_array(rows, c), (n, 1))

    assert_matches_rebuilt_model(build_masked_rows, (old, 4, 5), (3, 4, 5))


def test_position_embeddings_require_policy():
    def build_embedding(x, n, length, c):
        return x + ops.parameter(create_random_array(20, c)[:length], "positions")

    for length in (1, 9):
        with pytest.raises(GraphError, match=r"'positions'.*old dimension 12.*crop"):
            assert_matches_rebuilt_model(build_embedding, (2, 12, 4), (3, length, 4))
    assert_matches_rebuilt_model(
        build_embedding, (2, 12, 4), (3, 9, 4), readings={"positions": "crop"}
    )
    assert_matches_rebuilt_model(build_embedding, (2, 12, 4), (3, 12, 4))


def test_extend_policy_extrapolates_folded_grid():
    def build_grid_decoder(x, n, c, h, w):
        grid = np.stack(np.meshgrid(np.arange(w), np.arange(h)), 2).reshape(1, -1, 2) * 8.0
        return x.reshape(n, c, -1).transpose(0, 2, 1) + grid

    assert_matches_rebuilt_model(
        build_grid_decoder, (1, 2, 4, 4), (2, 2, 3, 7), readings={"*": "extend"}
    )


def test_interpolate_policy_resizes_position_embeddings():
    def build_embedding(x, n, c, h, w):
        table = run_model(Model(ops.interpolate(create_random_array(1, c, 4, 4), (h, w))), {})[0]
        return x.reshape(n, c, -1) + table.reshape(c, -1)

    assert_matches_rebuilt_model(
        build_embedding, (1, 2, 4, 4), (1, 2, 6, 9), readings={"*": "interpolate"}
    )


def test_indexed_anchor_table_is_rejected():
    best = ops.argmax(ops.input("x", "float32", (2, 1, 4, 6)).reshape(2, -1), 1)
    model = Model(ops.parameter(create_random_array(24, 4), "anchors")[best])
    for readings in (None, HEURISTIC):
        with pytest.raises(GraphError, match=r"'anchors'.*each of the old 24 positions"):
            mgekit.with_shapes(model, {"x": (2, 1, 6, 4)}, readings=readings)


def decode_keypoints(x, n, c, h, w):
    indices = ops.argmax(x.reshape(n, c, -1), 2)
    return ops.concat([indices // w, indices % w], 1)


def build_gram_matrix(x, n, c, h, w):
    features = x.reshape(n, c, h * w)
    return features @ features.transpose(0, 2, 1) / (c * h * w)


#: Each has a value from the old shape that the reading "scale" updates.
SCALABLE_CASES = {
    "keypoints": decode_keypoints,
    "gram matrix": build_gram_matrix,
    "mean": lambda x, n, c, h, w: ops.sum(x, (2, 3)) / (h * w),
    "batch mean": lambda x, n, c, h, w: ops.sum(x, 0) * (1 / n),
    "variance": lambda x, n, c, h, w: ops.sum(x * x, (1, 2, 3)) / (c * h * w - 1),
    "flow": lambda x, n, c, h, w: x * (2 / (w - 1)),
    "ramp": lambda x, n, c, h, w: x + ops.linspace(0, w - 1, w) / w,
    "clip": lambda x, n, c, h, w: ops.minimum(x * 50, w - 1),
    "boxes": lambda x, n, c, h, w: ops.mean(x, (2, 3))[:, :2] * np.array([w, h], "float32"),
    "global pooling": lambda x, n, c, h, w: ops.avg_pool2d(x, (h, w)),
    "strip pooling": lambda x, n, c, h, w: ops.max_pool2d(x, (1, w), (1, w)),
    "pooling pyramid": lambda x, n, c, h, w: ops.avg_pool2d(x, (h // 2, w // 2)),
    "adaptive strip": lambda x, n, c, h, w: ops.adaptive_avg_pool2d(x, (h, 1)),
    "threshold": lambda x, n, c, h, w: ops.minimum(ops.sum(x, (2, 3)), 0.4 * h * w),
    "last half": lambda x, n, c, h, w: x[:, :, -(h // 2) :],
    "top quarter": lambda x, n, c, h, w: ops.topk(x.reshape(n * c, -1), h * w // 4)[0],
}


@pytest.mark.parametrize("name", SCALABLE_CASES)
def test_value_from_old_dimension_requires_policy(name):
    arguments = SCALABLE_CASES[name], (2, 3, 10, 12), (5, 3, 16, 22)
    with pytest.raises(GraphError, match=r"keep .* or scale"):
        assert_matches_rebuilt_model(*arguments)
    assert_matches_rebuilt_model(*arguments, readings={"*": "scale"})


@pytest.mark.parametrize("name", ["keypoints", "gram matrix", "mean", "global pooling"])
def test_data_flow_detects_small_dimensions(name):
    arguments = SCALABLE_CASES[name], (1, 3, 2, 3), (1, 3, 5, 4)
    with pytest.raises(GraphError, match="is ambiguous"):
        assert_matches_rebuilt_model(*arguments)
    with pytest.warns(UserWarning, match="assuming scale"):
        assert_matches_rebuilt_model(*arguments, readings=HEURISTIC)


def pad_image(x, rows, columns):
    return ops.pad(x, ((0, 0), (0, 0), rows, columns))


STALE_VALUE_CASES = {
    "selects .3:.": lambda x: x[:, :, 3:],
    r"log\(120\)": lambda x: ops.log(ops.sum(ops.exp(x), (2, 3))) - np.log(120),
    "224 / 12": lambda x: x * (224 / 12),
    "has the stride 5": lambda x: ops.conv2d(x, create_random_array(2, 3, 1, 1), stride=5),
    "has the step 5": lambda x: x[:, :, ::5],
    "with indices into": lambda x: x[:, :, np.array([0, 4, 9])],
    "pads axis 2 from the old dimension 10 to 16": lambda x: pad_image(x, (0, 6), (0, 4)),
    "pads axis 3": lambda x: ops.concat([x, np.zeros((1, 3, 10, 4), "float32")], 3),
    "coordinates in a resized image": lambda x: ops.warp_perspective(
        x, np.array([[[-1, 0, 11], [0, 1, 0], [0, 0, 1]]], "float32"), (5, 5)
    ),
    "uniform filter": lambda x: ops.conv2d(x, np.full((1, 3, 10, 12), 0.1, "float32")),
    "constant output": lambda x: [x, ops.constant([10, 12])],
}


@pytest.mark.parametrize("pattern", STALE_VALUE_CASES)
def test_possibly_stale_value_requires_policy(pattern):
    model = Model(STALE_VALUE_CASES[pattern](ops.input("x", "float32", (1, 3, 10, 12))))
    shapes = {"x": (1, 3, 20, 24)}
    with pytest.raises(GraphError, match=pattern):
        mgekit.with_shapes(model, shapes)
    with pytest.warns(UserWarning) as caught_warnings:
        mgekit.with_shapes(model, shapes, readings=HEURISTIC)
    assert any(re.search(pattern, str(warning.message)) for warning in caught_warnings)
    mgekit.with_shapes(model, shapes, readings={"*": "keep"})


def build_attention(x, n, c, h, w):
    tokens = x.reshape(n, c, -1).transpose(0, 2, 1) @ create_random_array(c, 256)
    return ops.softmax(tokens @ tokens.transpose(0, 2, 1) / 16, 2)


SHAPE_INDEPENDENT_CASES = {
    "hard swish": lambda x, n, c, h, w: x * ops.clip(x + 3, 0, 6) / 6,
    "leaky ReLU": lambda x, n, c, h, w: ops.maximum(x, 0) + ops.minimum(x, 0) * (1 / 16),
    "attention scale": build_attention,
    "weights": lambda x, n, c, h, w: [
        x / ops.parameter(np.full((1, c, 1, 1), 16.0), "running_var"),
        ops.parameter(np.ones(16), "running_mean"),
    ],
    "computed mean": lambda x, n, c, h, w: ops.sum(x, 3) / ops.shape_of(x, 3) * 0.25,
    "shape arithmetic": lambda x, n, c, h, w: x * ((ops.shape_of(x, 3) + 15) // 16),
    "strided keypoints": lambda x, n, c, h, w: ops.argmax(x, 3) * 4 + 0.5,
    "fixed windows": lambda x, n, c, h, w: ops.max_pool2d(pad_image(x, (1, 1), (1, 1)), 2, 2),
    "normalized grid": lambda x, n, c, h, w: x + ops.linspace(-1, 1, w),
}


@pytest.mark.parametrize("name", SHAPE_INDEPENDENT_CASES)
def test_shape_independent_constant_is_not_reported(name):
    assert_matches_rebuilt_model(SHAPE_INDEPENDENT_CASES[name], (1, 3, 16, 16), (2, 3, 10, 12))


def test_pixel_range_is_not_reported():
    assert_matches_rebuilt_model(lambda x, *_: x / 255, (1, 1, 256, 256), (1, 1, 8, 8))


def test_global_window_is_not_proved_by_dense_layer():
    """The window of 7 is as valid for an 8x8 image as a global pooling."""

    def build_classifier(x, n, c, h, w):
        return ops.avg_pool2d(x, 7, 7).reshape(n, c) @ create_random_array(c, 2)

    with pytest.raises(GraphError, match="window of 7x7"):
        assert_matches_rebuilt_model(build_classifier, (1, 3, 7, 7), (1, 3, 8, 8))


def test_assertion_is_not_resized():
    x = ops.input("x", "float32", (2, 4))
    model = Model(ops.assert_equal(np.zeros((2, 4), "float32"), x))
    with pytest.raises(GraphError, match=r"cannot take x \[3,4\]"):
        mgekit.with_shapes(model, {"x": (3, 4)}, readings=HEURISTIC)


@pytest.mark.parametrize("readings", [None, HEURISTIC, {"*": "scale"}])
@pytest.mark.parametrize("old", [(1, 8), (2, 8), (8, 8)])
def test_shape_guard_of_traced_model_is_preserved(old, readings):
    def double_wide_rows(x):
        return x * 2 if x.shape[1] >= 8 else x

    model = mgekit.trace(double_wide_rows, {"x": np.ones(old, "f4")}, shapes={"x": ("N", "W")})
    with pytest.raises(GraphError, match="sizes fixed by"):
        mgekit.with_shapes(model, {"x": (3, 4)}, readings=readings)
    for shape in ((3, 8), (3, 16), ("N", "W")):
        resized = mgekit.with_shapes(model, {"x": shape}, readings=readings)
        (y,) = run_model(resized, {"x": np.ones((3, 16), "f4")})
        np.testing.assert_array_equal(y, np.full((3, 16), 2))
        with pytest.raises(mgekit.MgekitError, match="sizes fixed by"):
            run_model(resized, {"x": np.ones((3, 4), "f4")})


def test_single_row_constant_requires_policy():
    x = ops.input("x", "float32", (1, 2, 1, 1))
    with pytest.raises(GraphError, match="Linspace"):
        mgekit.with_shapes(Model(x + ops.linspace(0, 0, 1)), {"x": (2, 2, 2, 2)})
    with pytest.raises(GraphError, match="repeat its only row"):
        mgekit.with_shapes(
            Model(ops.concat([x, ops.constant(np.zeros((1, 1, 1, 1), "f4"))], 1)),
            {"x": (1, 2, 2, 1)},
        )


def test_ambiguous_batch_axis_is_resolved_by_consumers():
    def flatten_rows(x, n, length, c):
        return x.transpose(1, 0, 2).reshape(length * n, c)

    with pytest.raises(GraphError, match=r"is ambiguous: the options are axis1 .* or axis0"):
        assert_matches_rebuilt_model(flatten_rows, (1, 6, 4), (2, 6, 4))
    assert_matches_rebuilt_model(flatten_rows, (1, 6, 4), (2, 6, 4), readings={"*": "axis0"})
    assert_matches_rebuilt_model(
        lambda *args: flatten_rows(*args) @ np.ones((4, 2), "float32"), (1, 6, 4), (2, 6, 4)
    )


def test_uneven_split_and_unrolled_loop_require_policy():
    def build_roll(x, n, length, c):
        first = ops.split(x, [2], 1)[0].owner
        a, b = first.copy([x, ops.constant([2]), ops.constant([length - 2])]).outputs
        return ops.concat([b, a], 1)

    with pytest.raises(GraphError, match=r"splits.*part1"):
        assert_matches_rebuilt_model(build_roll, (1, 7, 2), (1, 9, 2))
    assert_matches_rebuilt_model(build_roll, (1, 7, 2), (1, 9, 2), readings={"*": "part1"})
    with pytest.raises(GraphError, match=r"selects \[5\]"):
        assert_matches_rebuilt_model(
            lambda x, n, t, c: sum(x[:, i] for i in range(t)), (2, 6, 2), (2, 8, 2)
        )


def build_u_net(shape):
    x = ops.input("x", "float32", shape)
    up = ops.conv_transpose2d(
        ops.max_pool2d(x, 32, 32), create_random_array(3, 3, 32, 32), stride=32
    )
    return Model(ops.concat([up, x], 1))


def test_shape_error_reports_actual_shapes_and_valid_dimensions():
    with pytest.raises(InputError) as caught:
        mgekit.with_shapes(build_u_net((1, 3, 64, 64)), {"x": (1, 3, 100, 70)})
    message = str(caught.value)
    assert "float32[1, 3, 96, 64]" in message
    assert "height and width must be multiples of 32" in message
    assert "96 or 128 for axis 2 of x, and 64 or 96 for axis 3 of x" in message


def test_dynamic_dimension_is_rejected_if_weights_fix_it():
    dynamic = mgekit.with_shapes(build_u_net((1, 3, 64, 64)), {"x": ("N", 3, "H", "W")})
    assert dynamic.inputs[0].shape == (1, 3, 64, 64)
    assert run_model(dynamic, {"x": create_random_array(2, 3, 32, 96)})[0].shape == (2, 6, 32, 96)
    dense = Model(
        ops.input("x", "float32", (1, 3, 4, 4)).reshape(-1, 48) @ create_random_array(48, 2)
    )
    with pytest.raises(GraphError, match=r"'H' .* cannot be dynamic"):
        mgekit.with_shapes(dense, {"x": ("N", 3, "H", 4)})


def test_random_networks_are_correct_or_rejected():
    cases = [resizing.generate_case(seed) for seed in range(60)]
    outcomes = [resizing.classify_outcome(case) for case in cases]
    assert set(outcomes) == {"correct", "rejected"}
    assert outcomes.count("correct") >= 0.45 * len(outcomes)
    outcomes = [resizing.classify_outcome(case, "heuristic") for case in cases]
    assert "incorrect" not in outcomes
    assert outcomes.count("correct") >= 0.85 * len(outcomes)


def test_random_networks_with_derived_values_are_correct_or_rejected():
    outcomes = {resizing.classify_outcome(resizing_values.generate_case(s)) for s in range(100)}
    assert outcomes == {"correct", "rejected"}
