"""Colour conversion, normalization over channels, and the fixed transforms of images."""

import numpy as np

from cases.vision import create_image, to_integer_levels
from cases.vision_geometry import BORDERS
from harness import case
from mgekit import ops, params
from mgekit.graph.nodes import apply

FOR_FLOATS = {"RGB2GRAY": 3, "BGR2GRAY": 3, "RGB2YUV": 3, "YUV2RGB": 3, "GRAY2RGB": 1}
FOR_BYTES = {**FOR_FLOATS, "RGB2BGR": 3, "BGR2RGB": 3, "RGBA2RGB": 4, "RGBA2BGR": 4, "RGBA2GRAY": 4}


def convert_colors(t, modes, dtype):
    return [
        ops.cvt_color(create_image(t, "NHWC", dtype, channels=c), mode) for mode, c in modes.items()
    ]


@case(gradient=True)
def build_color_case(t):
    return convert_colors(t, FOR_FLOATS, "float32")


@case()
def build_color_bytes_case(t):
    return convert_colors(t, FOR_BYTES, "uint8")


@case()
def build_color_subsampled_case(t):
    x = t.input((t.int(1, 2), 6 * t.int(1, 2), 2 * t.int(1, 9), 1), "uint8", 0, 255)
    layout, target = t.choice("NV21", "NV12", "YV12", "YU12"), t.choice("RGB", "BGR")
    modes = [f"YUV2GRAY_{layout}", f"YUV2{target}_{layout}", f"BT601_YUV2{target}_{layout}"]
    return [ops.cvt_color(x, mode) for mode in (*modes, f"YCrCb2{target}")]


@case(gradient=True)
def build_local_response_norm_case(t):
    x = create_image(t, channels=t.int(1, 7))
    y = ops.local_response_norm(x, t.choice(1, 3, 5), 1.5, t.choice(0.3, 0.01), t.choice(0.75, -1))
    return [y, apply("LRNBackward", [x, y, t.input(x.shape)], y.owner.param)]


def create_small_image(t):
    return create_image(t, "NHWC", t.choice("float32", "uint8"), channels=t.choice(1, 3))


@case(gradient=True, not_refereed="MegEngine cannot load Flip")
def build_flip_image_case(t):
    return apply("Flip", [create_small_image(t)], params.Flip(t.bool(), t.bool()))


@case(gradient=True)
def build_rotate_case(t):
    return apply("Rotate", [create_small_image(t)], params.Rotate(t.bool()))


@case(gradient=True)
def build_gaussian_blur_case(t):
    sigmas = t.choice(0, 0.6, 1.3), t.choice(0, 0.9)
    sizes = [t.choice(0 if sigmas[0] else 1, 3, 5, 7, 9) for _ in range(2)]
    param = params.GaussianBlur(t.choice(*BORDERS), *sizes, *sigmas)
    return apply("GaussianBlur", [create_small_image(t)], param)


def apply_dct(t, format, dtype=None):
    channels = t.int(1, 3)
    x = t.input((t.int(1, 2), channels, 8 * t.int(1, 2), 8 * t.int(1, 3)), "uint8", 0, 255)
    offsets = np.cumsum([0, *(4 * t.int(1, 3) for _ in range(channels))])
    mask = [ops.constant(offsets), t.constant((offsets[-1],), "int32", 0, 63)] if t.bool() else []
    return apply("DctChannelSelect", [x, *mask], params.DctChannelSelect(format), dtype=dtype)


@case(tolerance=1e-3)  # sums of 64 bytes, which cancel
def build_dct_channel_select_case(t):
    return apply_dct(t, "NCHW")


@case(tolerance=1)  # a sum that is a tie may round either way
def build_dct_channel_select_quantized_case(t):
    return to_integer_levels(apply_dct(t, "NCHW4", ops.quantized_dtype("qint8", 3.1)))
