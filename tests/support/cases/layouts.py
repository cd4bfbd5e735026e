"""RelayoutFormat, and matrix products in packed formats."""

import re

from cases.quantized import create_quantized_tensor, dequantize, draw_quantized_dtype
from harness import case
from mgekit import params
from mgekit.graph.nodes import apply
from mgekit.operators.conv.relayout import _MODES
from mgekit.operators.core.layouts import get_block_sizes, parse_layout_axes


def apply_relayout(x, mode, dtype=None, **fields):
    return apply("RelayoutFormat", [x], params.RelayoutFormat(mode, **fields), dtype=dtype)


def draw_source_shape(t, name):
    mode = _MODES[name]
    blocks = get_block_sizes(mode.target) if not get_block_sizes(mode.source) else {}

    def draw_dim(axis):
        if axis[1:]:
            return int(axis[1:])
        if axis in "OI" and "CHAN" in name:
            return 1
        # NCHW_NHWCD4 does not pad, but reads on past the last channel.
        if axis in mode.padded and name != "NCHW_NHWCD4":
            return t.int(1, 4 if "SMALL" in name else 2 * mode.block)
        return t.int(1, 3) * (4 if axis == "I" and "GROUP" in name else blocks.get(axis, 1))

    return tuple(map(draw_dim, parse_layout_axes(mode.source)))


def add_relayout_case(name):
    # An OpenCL image needs a static shape, and cannot be an output.
    image = re.search("(DENSE|GROUP|CHAN)I", name)

    @case(
        f"relayout_{name.lower()}",
        gradient="DOT" not in name and "D4I" not in name,
        not_refereed="MegEngine cannot return an OpenCL image" if image else "",
    )
    def build_case(t):
        if name.startswith("NHWCD4I"):
            return apply_relayout(
                apply_relayout(t.constant(t.shape(4)), "NCHW_NHWCD4I"), name
            ) + t.input((1,))
        if name.endswith("NHWCD4I"):
            return apply_relayout(
                apply_relayout(t.constant(t.shape(4)), name), "NHWCD4I_NCHW"
            ) + t.input((1,))
        if "DOT" in name:
            return dequantize(
                apply_relayout(
                    create_quantized_tensor(
                        t, draw_source_shape(t, name), draw_quantized_dtype(t, "qint8")
                    ),
                    name,
                )
            )
        return apply_relayout(t.input(draw_source_shape(t, name)), name)


for _name in params.RelayoutFormat._field_types["mode"]:
    add_relayout_case(_name)


@case(gradient=True)
def build_relayout_in_groups_case(t):
    groups, channels = t.int(1, 3), t.int(1, 6)
    x = apply_relayout(t.input((2, groups * channels, 2, 3)), "NCHW_NCHW4", group=groups)
    back = apply_relayout(x, "NCHW4_NCHW", group=groups, oc=groups * t.int(1, channels))
    return [x, back, apply_relayout(t.input(t.shape(5)), "NCHW_NCHW4_WEIGHT")]


@case(tolerance=0)
def build_relayout_and_convert_case(t):
    shape, name = t.shape(4), t.choice("uint8", "quint8", "qint8")
    x = (
        t.input(shape, name, 0, 255)
        if name == "uint8"
        else create_quantized_tensor(t, shape, draw_quantized_dtype(t, name))
    )
    dtype = None if name == "quint8" and t.bool() else draw_quantized_dtype(t, "qint8")
    return dequantize(apply_relayout(x, "NCHW_NCHW4", dtype))


NO_PACKED = "MegEngine's graphs accept only matrices, although its kernels have these formats"


@case(gradient=True, not_refereed=NO_PACKED)
def build_packed_matmul_case(t):
    format, (m, k, n) = t.choice("MK4", "MK8", "MK4_DOT"), t.shape(3, high=3)
    dtype = "int8" if format == "MK4_DOT" else "float32"
    size, ta, tb = 8 if format == "MK8" else 4, t.bool(), t.bool()
    a = t.input((k, m, size, size) if ta else (m, k, size, size), dtype)
    b = t.input((n, k, size) if tb else (k, n, size), dtype)
    return apply("MatrixMul", [a, b], params.MatrixMul(ta, tb, format=format))


@case(tolerance=0, not_refereed=NO_PACKED)
def build_packed_matmul_n32k4_case(t):
    k, n = t.shape(2, high=3)
    a, b = t.input((1, 4 * k), "int8"), t.input((n, k, 32, 4), "int8")
    return apply("MatrixMul", [a, b], params.MatrixMul(format="N32K4_DOT"))
