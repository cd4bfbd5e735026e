"""Warps, regions of interest, suppression and correlation."""

import numpy as np

from cases.vision import QINT8, QUINT8, create_image, to_integer_levels
from harness import case
from mgekit import ops, params
from mgekit.graph.nodes import Operator, apply

BORDERS = ("REPLICATE", "REFLECT", "REFLECT_101", "WRAP", "CONSTANT", "CONSTANT")


def draw_matrices(t, count, rows=3):
    """Near the identity, but reaching well outside a small image."""
    spread = np.array([[0.3, 0.3, 3], [0.3, 0.3, 3], [0.01, 0.01, 0.1]])
    return (np.eye(3) + t.array((count, 3, 3)) * spread).astype("float32")[:, :rows]


def apply_warp(t, x, format, mode="linear", mat=None):
    options = (t.choice(*BORDERS), t.choice(0, 1.7, 5), format, mode)
    if format != "NCHW4" and t.bool():
        mat = draw_matrices(t, x.shape[0]) if mat is None else mat
        return ops.warp_affine(x, t.feed(mat[:, :2]), t.shape(2, 1, 8), *options)
    mat = draw_matrices(t, x.shape[0]) if mat is None else mat
    return ops.warp_perspective(x, t.feed(mat), t.shape(2, 1, 8), None, *options)


@case(gradient=True)
def build_warp_case(t):
    format = t.choice("NCHW", "NCHW", "NHWC")
    return apply_warp(
        t, create_image(t, format, low=1, channels=4 if format == "NHWC" else None), format
    )


@case(gradient=True)
def build_warp_with_indices_case(t):
    x, count = create_image(t), t.int(1, 4)
    index = t.input((count,), "int32", 0, x.shape[0] - 1)
    mat = t.feed(draw_matrices(t, count))
    return ops.warp_perspective(x, mat, t.shape(2), index, t.choice(*BORDERS), 0.5)


@case(gradient=True, not_refereed="MegEngine loads the second image as the matrices")
def build_warp_several_images_case(t):
    shape = (1, *t.shape(3, 2))
    images, index = [t.input(shape) for _ in range(3)], [ops.constant([2, 0, 2])][: t.int(0, 1)]
    inputs = [*images, t.feed(draw_matrices(t, 3)), *index, ops.constant(t.shape(2))]
    return apply("WarpPerspective", inputs, params.WarpPerspective())


@case()
def build_warp_like_opencv_case(t):
    x = create_image(t, "NHWC", channels=t.int(1, 3), low=2)
    return apply_warp(t, x, "NHWC", t.choice("nearest", "linear", "cubic", "lanczos4"))


@case()
def build_warp_like_opencv_on_ties_case(t):
    mode, step = t.choice(("nearest", 2), ("linear", 64))
    mat = np.array([[[1, 0, t.int(-5, 5) / step], [0, 1 / 2, t.int(-5, 5) / step], [0, 0, 1]]])
    return apply_warp(
        t, create_image(t, "NHWC", channels=3, batch=1), "NHWC", mode, mat.astype("float32")
    )


@case(tolerance=1)  # OpenCV's weights have 15 bits
def build_warp_bytes_like_opencv_case(t):
    x = create_image(t, "NHWC", "uint8", channels=t.int(1, 3))
    return apply_warp(t, x, "NHWC", t.choice("nearest", "linear", "cubic"))


@case(tolerance=1)  # a sum that is a tie may round either way
def build_warp_integers_case(t):
    format, dtype = t.choice(
        ("NCHW4", QINT8), *(("NCHW", d) for d in ("int8", "uint8", QINT8, QUINT8))
    )
    return to_integer_levels(apply_warp(t, create_image(t, format, dtype), format))


def apply_converting_warp(t, format):
    x = create_image(t, format[:4], t.choice("uint8", QUINT8), channels=t.choice(1, 3))
    packed = ops.quantized_dtype("qint8", x.dtype.scale if x.dtype.is_quantized else 1)
    dtype = packed if "SMALL" in format else ops.constant(0.0).dtype
    inputs = [x, t.feed(draw_matrices(t, x.shape[0])), ops.constant(t.shape(2))]
    param = params.WarpPerspective("LINEAR", t.choice(*BORDERS), format, 9)
    return to_integer_levels(apply("WarpPerspective", inputs, param, dtype=dtype))


@case(tolerance=1)  # a sum that is a tie may round either way
def build_warp_bytes_to_qint8_case(t):
    return apply_converting_warp(t, t.choice("NHWC_NCHW4_IC_SMALL", "NCHW_NCHW4_IC_SMALL"))


@case()
def build_warp_bytes_to_floats_case(t):
    return apply_converting_warp(t, t.choice("NHWC_NCHW", "NCHW"))


@case()
def build_warp_half_case(t):
    return apply_warp(t, create_image(t, dtype="float16"), "NCHW")


@case()
def build_warp_through_infinity_case(t):
    mat = t.feed(np.array([[[1, 0, 0], [0, 1, 0], [-0.5, 0, 1]]], "float32"))
    return ops.warp_perspective(create_image(t, batch=1), mat, (3, 4), None, "constant", 7)


@case(gradient=True)
def build_interpolate_with_aligned_corners_case(t):
    return [
        ops.interpolate(create_image(t), t.shape(2, 1, 12), align_corners=True),
        ops.interpolate(t.input(t.shape(3)), t.int(1, 9), mode="linear", align_corners=t.bool()),
    ]


@case(gradient=True, tolerance=1e-3)  # the matrices' gradients are long sums that cancel
def build_warp_backward_case(t):
    x = create_image(t)
    index = [t.input(x.shape[:1], "int32", 0, x.shape[0] - 1)][: t.int(0, 1)]
    mat, dy = ops.constant(draw_matrices(t, x.shape[0])), t.input((*x.shape[:2], *t.shape(2)))
    param = params.WarpPerspective("LINEAR", t.choice(*BORDERS), "NCHW", 0.5)
    return [
        apply("WarpPerspectiveBackwardData", [mat, *index, dy, x], param),
        apply("WarpPerspectiveBackwardMat", [x, mat, *index, dy], param),
    ]


def create_remap_inputs(t, format="NCHW", dtype="float32"):
    x, mode = create_image(t, format, dtype, low=1), t.choice("LINEAR", "LINEAR", "NEAREST")
    points = t.array((x.shape[0], *t.shape(2), 2), low=-9, high=18)
    points = t.feed(points) if mode == "LINEAR" else ops.constant(np.round(points * 2) / 2)
    return x, points, params.Remap(mode, t.choice(*BORDERS), format, t.choice(0, 1.7))


@case(gradient=True)
def build_remap_case(t):
    x, points, p = create_remap_inputs(t)
    return ops.remap(x, points, p.border_type, p.scalar, p.imode)


@case(tolerance=1)  # a sum that is a tie may round either way
def build_remap_integers_case(t):
    *inputs, param = create_remap_inputs(t, t.choice("NCHW", "NHWC"), t.choice("int8", "uint8"))
    return apply("Remap", inputs, param)


@case(gradient=True)
def build_remap_backward_case(t):
    x, points, param = create_remap_inputs(t)
    dy = t.input((*x.shape[:2], *points.shape[1:3]))
    return [
        apply("RemapBackwardData", [points, dy, x], param),
        apply("RemapBackwardMat", [x, points, dy], param),
    ]


def create_regions(t, x, count=None, low=-2):
    """Some extend outside the image, and with a negative `low` some have swapped corners."""
    count = count or t.choice(1, 3, 5, 40)
    start = t.array((count, 2), low=-3, high=9)
    batch = t.array((count, 1), "int32", 0, x.shape[0] - 1)
    return ops.constant(np.hstack([batch, start, start + t.array((count, 2), low=low, high=9)]))


@case(gradient=True)
def build_roi_align_case(t):
    x, samples = create_image(t), t.choice(1, 2, t.shape(2, 1, 3))
    mode, scale = t.choice("average", "max"), t.choice(1, 0.5)
    return ops.roi_align(x, create_regions(t, x), t.shape(2, 1, 3), mode, scale, samples, t.bool())


@case(gradient=True)
def build_roi_pooling_case(t):
    x = create_image(t)
    return ops.roi_pooling(
        x, create_regions(t, x, low=1), t.shape(2, 1, 3), t.choice("average", "max"), 0.7
    )


@case()
def build_roi_maxima_and_their_indices_case(t):
    x = ops.floor(create_image(t))  # with ties
    pooled = ops.roi_pooling(x, create_regions(t, x), t.shape(2, 1, 3))
    aligned = ops.roi_align(t.input(x.shape), create_regions(t, x, low=1), t.shape(2, 1, 3), "max")
    return [*pooled.owner.outputs, *aligned.owner.outputs]


@case(gradient=True)
def build_roi_pooling_backward_case(t):
    x = ops.floor(create_image(t))
    op = ops.roi_pooling(
        x, create_regions(t, x), t.shape(2, 1, 3), t.choice("average", "max")
    ).owner
    inputs = [t.input(op.output.shape), *op.inputs[:2], op.outputs[1]]
    return apply("ROIPoolingBackward", inputs, op.param)


@case(gradient=True, not_refereed="MegEngine's kernel adds to uninitialized memory")
def build_roi_align_backward_case(t):
    x = ops.constant(t.array((2, 2, 6, 7)))
    op = ops.roi_align(x, create_regions(t, x), t.shape(2, 1, 3), t.choice("average", "max")).owner
    inputs = [t.input(op.output.shape), *op.inputs, op.outputs[1]]
    return apply("ROIAlignBackward", inputs, op.param)


def build_deformable_pooling(t, make):
    x, size = create_image(t), t.int(1, 3)
    rois, trans = create_regions(t, x, 3), make((3, 2, size, size))
    options = (t.choice(False, False, True), t.int(1, size), size, size, t.int(1, 3), 0.7)
    return ops.deformable_psroi_pooling(x, rois, trans, *options).owner


@case(gradient=True)
def build_deformable_psroi_pooling_case(t):
    return list(build_deformable_pooling(t, t.input).outputs)


@case(gradient=True)
def build_deformable_psroi_pooling_backward_case(t):
    op = build_deformable_pooling(t, t.constant)
    inputs = [*op.inputs, t.input(op.output.shape), op.outputs[1]]
    return list(Operator("DeformablePSROIPoolingBackward", inputs, op.params).outputs)


def create_boxes(t, shape):
    """The coordinates are integers, so that some overlaps equal the threshold."""
    start = t.array((*shape, 2), "int32", 0, 5)
    corners = np.concatenate([start, start + t.array((*shape, 2), "int32", 0, 5)], -1)
    return t.feed(corners.astype("float32"))


@case()
def build_nms_keep_case(t):
    param = params.NMSKeep(t.choice(0, 0.25, 0.3, 0.5, 1), t.int(1, 30))
    return list(
        Operator("NMSKeep", [create_boxes(t, (t.int(1, 3), t.int(1, 30)))], [param]).outputs
    )


@case()
def build_nms_case(t):
    count = t.int(1, 30)
    return ops.nms(create_boxes(t, (count,)), t.input((count,)), 0.4, t.int(1, 30))


def build_correlation_case(t):
    a = create_image(t, low=7, high=8)
    sizes = (t.int(1, 3), t.int(0, 2), t.int(1, 2), t.int(1, 2), t.int(0, 3))
    return ops.correlation(a, t.input(a.shape), *sizes, t.bool())


case("correlation", gradient=True)(build_correlation_case)


@case()
def build_correlation_backward_case(t):
    op = build_correlation_case(t).owner
    inputs = [t.input(op.output.shape), *op.inputs]
    return [apply(f"CorrelationBackwardData{i}", inputs, op.param) for i in (1, 2)]
