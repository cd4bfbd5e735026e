"""Pooling, sliding windows and resizing."""

import numpy as np

from harness import case
from mgekit import ops, params
from mgekit.graph.nodes import apply
from mgekit.operators.core.layouts import from_nchw

POOLING_MODES = ("MAX", "AVERAGE", "AVERAGE_COUNT_EXCLUDE_PADDING")
QINT8 = ops.quantized_dtype("qint8", 0.07)
QUINT8 = ops.quantized_dtype("quint8", 0.11, 121)
BLOCKS = {"NCHW": 1, "NHWC": 1, "NCHW44": 4, "NCHW4": 4, "CHWN4": 4, "NCHW88": 8, "NCHW32": 32}


def create_image(t, format="NCHW", dtype="float32", low=3, high=9, channels=None, batch=None):
    """Integers span their whole range. A quantized image is made inside the graph."""
    channels = channels or BLOCKS[format] * t.int(1, 2 if BLOCKS[format] > 1 else 4)
    shape = (batch or t.int(1, 3), channels, *t.shape(2, low, high))
    if dtype in ("int8", "uint8"):
        x = t.input(shape, dtype, np.iinfo(dtype).min, np.iinfo(dtype).max)
    elif isinstance(dtype, str):
        x = t.input(shape, dtype)
    else:
        x = (t.input(shape, "int32", -120, 120) * dtype.scale).astype(dtype)
    return from_nchw(x, format)


def to_integer_levels(y):
    """Convert a quantized result to units of its scale, so that one tolerance suits every dtype."""
    return (
        ops.round(y.astype("float32") / y.dtype.scale).astype("int32")
        if y.dtype.is_quantized
        else y
    )


def draw_pooling_param(t, format="NCHW", modes=POOLING_MODES):
    window = t.shape(2, 1, 3)
    padding = [t.int(0, size - 1) for size in window]
    return params.Pooling(t.choice(*modes), *padding, *t.shape(2, 1, 3), *window, format)


@case(gradient=True)
def build_pooling_case(t):
    return apply("Pooling", [create_image(t)], draw_pooling_param(t))


@case(gradient=True)
def build_pooling_builders_case(t):
    x = create_image(t)
    return [
        ops.max_pool2d(x, 3, 2, 1),
        ops.avg_pool2d(x, (2, 3)),
        ops.avg_pool2d(x, 2, 1, (2, 1), "average"),
        ops.avg_pool2d(x, x.shape[2:]),
    ]


@case(gradient=True)
def build_pooling_formats_case(t):
    format = t.choice("NHWC", "NCHW44", "NCHW88")
    return apply("Pooling", [create_image(t, format)], draw_pooling_param(t, format))


@case()
def build_pooling_half_case(t):
    return apply("Pooling", [create_image(t, dtype="float16")], draw_pooling_param(t))


@case()
def build_pooling_integers_case(t):
    format = t.choice("NCHW", "NCHW", *BLOCKS)
    x = create_image(t, format, t.choice("int8", QINT8, QUINT8))
    return to_integer_levels(apply("Pooling", [x], draw_pooling_param(t, format)))


@case()
def build_pooling_empty_batch_case(t):
    x = t.input((0, 2, 5, 6))
    return [apply("Pooling", [x], draw_pooling_param(t)), ops.adaptive_avg_pool2d(x, t.int(1, 2))]


@case(gradient=True)
def build_pooling_backward_case(t):
    format = t.choice("NCHW", "NHWC")
    param = draw_pooling_param(t, format)
    x = ops.floor(create_image(t, format))  # with ties
    y = apply("Pooling", [x], param)
    return apply("PoolingBackward", [x, y, t.input(y.shape)], param)


@case(gradient=True)
def build_adaptive_pooling_case(t):
    x, pool = create_image(t), t.choice(ops.adaptive_avg_pool2d, ops.adaptive_max_pool2d)
    return [pool(x, 1), pool(x, t.shape(2, 1, 3)), pool(x, ops.shape_of(x)[2:] // 2)]


@case()
def build_adaptive_pooling_formats_case(t):
    format = t.choice("NCHW", "NHWC", "NCHW44", "NCHW88")
    x = create_image(t, format, t.choice("float32", QINT8))
    size = ops.constant(t.shape(t.int(1, 2), 1, 3))
    param = params.AdaptivePooling(t.choice(*POOLING_MODES), format)
    return to_integer_levels(apply("AdaptivePooling", [x, size], param))


@case(gradient=True)
def build_adaptive_pooling_backward_case(t):
    format = t.choice("NCHW", "NHWC")
    x, size = ops.floor(create_image(t, format)), ops.constant(t.choice((1, 1), t.shape(2, 1, 3)))
    param = params.AdaptivePooling(t.choice(*POOLING_MODES), format)
    y = apply("AdaptivePooling", [x, size], param)
    return apply("AdaptivePoolingBackward", [x, size, y, t.input(y.shape)], param)


def draw_window_sizes(t):
    return t.shape(2, 1, 3), t.shape(2, 0, 2), t.shape(2, 1, 3), t.shape(2, 1, 2)


@case(gradient=True)
def build_sliding_window_case(t):
    x = create_image(t, dtype=t.choice("float32", "float32", "int32"), low=5)
    y = ops.sliding_window(x, *draw_window_sizes(t))
    return [y, apply("Images2NeibsBackward", [t.input(y.shape, y.dtype), x], y.owner.param)]


@case(gradient=True)
def build_sliding_window_transpose_case(t):
    sizes, shape = draw_window_sizes(t), (*t.shape(2, 1, 3), *t.shape(2, 5, 9))
    windows = t.input(ops.sliding_window(np.zeros(shape), *sizes).shape)
    y = ops.sliding_window_transpose(windows, shape[2:], *sizes)
    return [y, apply("SlidingWindowTransposeBackward", [t.input(shape), windows], y.owner.param)]


def apply_resize(t, x, mode, format, high=14):
    return apply("Resize", [x, ops.constant(t.shape(2, 1, high))], params.Resize(mode, format))


@case(gradient=True)
def build_resize_case(t):
    x = create_image(t, low=1)
    return [apply_resize(t, x, mode, "NCHW") for mode in ("NEAREST", "LINEAR", "CUBIC")]


@case()
def build_resize_nearest_on_pixel_edges_case(t):
    format = t.choice("NCHW", "NHWC")
    step = t.int(2, 7)
    x = from_nchw(t.input((1, t.int(1, 2), step * t.int(1, 12), step * t.int(1, 12))), format)
    size = ops.constant([step * t.int(1, 12), step * t.int(1, 12)])
    return apply("Resize", [x, size], params.Resize("NEAREST", format))


@case(gradient=True)
def build_interpolate_case(t):
    mode = t.choice("nearest", "bilinear", "bicubic")
    return ops.interpolate(create_image(t), scale_factor=t.choice(2, 3, 0.5, (1.5, 2)), mode=mode)


@case(gradient=True)
def build_resize_like_opencv_case(t):
    x = create_image(t, "NHWC", channels=t.choice(1, 3), low=4, high=12)
    modes = ("NEAREST", "LINEAR", "AREA", "CUBIC", "LANCZOS4")
    return [apply_resize(t, x, mode, "NHWC", t.choice(4, 14)) for mode in modes]


@case(tolerance=1)  # a sum that is a tie may round either way
def build_resize_bytes_like_opencv_case(t):
    x = create_image(t, "NHWC", "uint8", channels=t.choice(1, 3), low=4, high=12)
    modes = ("NEAREST", "LINEAR", "AREA", "CUBIC", "LANCZOS4")
    return [apply_resize(t, x, mode, "NHWC", t.choice(4, 14)) for mode in modes]


@case(gradient=True)
def build_resize_formats_case(t):
    format = t.choice("NHWC", "NCHW44", "NCHW88")
    x = create_image(t, format, t.choice("float32", "float16"), channels=8, low=4)
    return apply_resize(t, x, t.choice("NEAREST", "LINEAR"), format)


@case(tolerance=1)  # a sum that is a tie may round either way
def build_resize_integers_case(t):
    format, dtype = t.choice(
        ("NCHW4", QINT8), ("NHWC", QINT8), *(("NCHW", d) for d in ("int8", "uint8", QINT8, QUINT8))
    )
    x = create_image(t, format, dtype, channels=4, low=4)
    return to_integer_levels(apply_resize(t, x, t.choice("NEAREST", "LINEAR"), format))


@case(gradient=True)
def build_resize_backward_case(t):
    format, mode = t.choice(
        ("NHWC", "LINEAR"), *(("NCHW", m) for m in ("NEAREST", "LINEAR", "CUBIC"))
    )
    x = create_image(t, format, low=1)
    dy = t.input(apply_resize(t, x, mode, format).shape)
    return apply("ResizeBackward", [dy, x], params.Resize(mode, format))


@case(gradient=True)
def build_resize_3d_case(t):
    x = t.input((*t.shape(2, 1, 2), *t.shape(3, 1, 4)))
    return ops.interpolate(x, t.shape(3, 1, 6), mode="trilinear", align_corners=t.bool())
