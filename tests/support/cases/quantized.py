"""Quantized operators, and those that simulate them."""

import numpy as np

from cases.convolution import ConvolutionSpec, create_weight
from harness import case
from mgekit import ops, params
from mgekit.dtypes import BOOL, FLOAT32
from mgekit.graph.nodes import Operator, apply
from mgekit.operators.conv.convolution import (
    convolve,
    convolve_backward_data,
    get_accumulator_dtype,
)
from mgekit.operators.core.elemwise import MODES


def draw_quantized_dtype(t, name, scale=1.0):
    """Power-of-two scales make ties common, and add no rounding error that hides a mismatch."""
    zero_point = t.int(0, 255 if name == "quint8" else 15) if name.startswith("qu") else 0
    return ops.quantized_dtype(name, scale * 2.0 ** t.int(-1, 1), zero_point)


def create_quantized_tensor(t, shape, dtype, make=None):
    """Any values of the dtype. MegEngine's Python cannot feed or fetch all of them directly."""
    low, high = np.clip(dtype.bounds, -5000, 5000)
    if make is create_weight and t.bool():
        return t.constant(shape, dtype, low, high)
    stored = t.array(shape, "int32", low, high)
    return t.feed(((stored - dtype.zero_point) * dtype.scale).astype("float32")).astype(dtype)


def dequantize(y):
    return y.astype("float32")


NAMES = ("qint8", "quint8", "qint4", "quint4", "qint32")


@case(tolerance=0)
def build_quantize_ties_and_saturation_case(t):
    dtype = draw_quantized_dtype(t, t.choice(*NAMES, "qint1"))
    x = t.array((6, 8), "int32", -600, 600) / t.choice(4, 32)
    return dequantize(t.feed(x.astype("float32")).astype(dtype))


@case(tolerance=0)
def build_requantize_case(t):
    source = draw_quantized_dtype(t, t.choice(*NAMES[:4]), t.choice(1, 0.05, 0.3))
    target = draw_quantized_dtype(t, t.choice(*NAMES), t.choice(1, 0.1, 0.6))
    return dequantize(create_quantized_tensor(t, (16, 16), source).astype(target))


@case(tolerance=0)
def build_elemwise_on_stored_integers_case(t):
    dtype, mode = (
        draw_quantized_dtype(t, t.choice("qint8", "qint32")),
        t.choice("ADD", "SUB", "MAX", "RELU"),
    )
    return dequantize(
        ops.elemwise(
            mode, *(create_quantized_tensor(t, (3, 8), dtype) for _ in range(MODES[mode].arity))
        )
    )


def add_quantized_mode(mode):
    @case(mode.lower(), tolerance=0)
    def build_case(t):
        name = t.choice("qint8", "quint8")
        # Inside (0, 1) every mode is defined.
        narrow = mode[1:] in ("ACOS", "ASIN", "LOG", "LOG1P", "ERFINV", "ERFCINV", "POW")
        inputs = []
        for i in range(MODES[mode[1:]].arity):
            positive = narrow or (i == 1 and mode in ("QTRUE_DIV", "QFLOOR_DIV", "QMOD"))
            bounds = {"low": 0.1, "high": 0.9} if positive else {}
            dtype = ops.quantized_dtype(name, 2.0 ** t.int(-6, -4), 120 * (name == "quint8"))
            inputs.append(t.input((3, 16), **bounds).astype(dtype))
        result = draw_quantized_dtype(t, name, 2.0**-4)
        return dequantize(
            apply("ElemwiseMultiType", inputs, params.ElemwiseMultiType(mode), dtype=result)
        )


for _mode in params.ElemwiseMultiType._field_types["mode"]:
    if _mode.startswith("Q"):
        add_quantized_mode(_mode)


def apply_multi_type(mode, *inputs, dtype=None):
    return apply("ElemwiseMultiType", inputs, params.ElemwiseMultiType(mode), dtype=dtype)


@case()
def build_multi_type_tests_case(t):
    mode = t.choice("EQ", "NEQ", "LT", "LEQ", "ISNAN", "ISINF")
    pool = np.array([np.nan, np.inf, -np.inf, 0, 1], "float32")
    inputs = [t.feed(t.rng.choice(pool, (4, 5))) for _ in range(MODES[mode].arity)]
    return apply_multi_type(mode, *inputs, dtype=BOOL)


@case(gradient=True)
def build_multi_type_multiply_add_case(t):
    x, y, z = (t.input((3, 4), dtype) for dtype in ("int16", "uint8", "int32"))
    k, b = t.input((3, 4)), t.input((1, 4))
    return [
        apply_multi_type("FUSE_MUL_ADD3_INT16x32x32x32", x, z, z),
        apply_multi_type("FUSE_MUL_ADD3_INT16xF32xF32xF32", x, k, b),
        apply_multi_type("FUSE_MUL_ADD3_UINT8xF32xF32xF32", y, k, b),
        apply_multi_type("MUL_INT16xF32xF32", x, b),
    ]


def create_affine_inputs(t):
    k, b = (t.feed((t.array((1, 8), "int32") / 2).astype("float32")) for _ in range(2))
    return [t.input((4, 8), t.choice("int8", "uint8", "int16", "int32")), k, b]


@case(tolerance=0)
def build_multi_type_affine_case(t):
    return apply_multi_type("FUSE_MUL_ADD3_IXxF32xF32xI8", *create_affine_inputs(t))


@case(tolerance=0, not_refereed="MegEngine's loader rejects this operator")
def build_affine_int_case(t):
    return apply("AffineInt", create_affine_inputs(t), params.Empty())


@case(tolerance=0)
def build_multi_type_rounding_shift_case(t):
    # Not uint8, which MegEngine compares with the limits of int8 after casting those to uint8.
    dtype = t.choice("int16", "int32")
    top = np.iinfo(dtype).max >> t.choice(0, 8)
    x, b, k = (t.input((6, 8), dtype, -top, top) for _ in range(3))
    bits = t.input((1,), "int8", 0, int(top).bit_length() - 1)
    low, high = t.input((1,), "int8", -128, 0), t.input((1,), "int8", 0, 127)
    fused = f"FUSE_ADD_RMULH_ROUND_SHR_SATURATE_INT{'x'.join([dtype[3:]] * 3)}x8"
    return [
        apply_multi_type("ROUND_SHR_SATURATE_IXxI8xI8", x, bits),
        apply_multi_type("ROUND_SHR_SATURATE_IXxI8xI16", x, bits),
        apply_multi_type(fused, x, b, k, bits, low, high),
    ]


def build_simulated_quantization(t, type, count):
    shape = t.choice((1,), (3, 1))
    x = t.feed((t.array((3, 16), "int32", -80, 80) / 8).astype("float32"))
    exponent = t.array(shape, "int32", -2, 0)
    scale = t.feed((exponent if type == "TQT" else 2.0**exponent).astype("float32"))
    others = [scale, dequantize(t.input(shape, "int32", -3, 3)), t.input(shape)][:count]
    param = getattr(params, type)(t.int(-9, 0), t.int(1, 9))
    backward = Operator(type + "Backward", [t.input((3, 16)), x, *others], [param])
    return [apply(type, [x, *others], param), *backward.outputs]


case("fake_quant")(lambda t: build_simulated_quantization(t, "FakeQuant", 2))
case("tqt")(lambda t: build_simulated_quantization(t, "TQT", 1))
case("lsq")(lambda t: build_simulated_quantization(t, "LSQ", 3))


def create_operands(t, layer, name, w_name=None):
    x, w = draw_quantized_dtype(t, name, 2.0**-4), draw_quantized_dtype(t, w_name or name, 2.0**-4)
    return (
        create_quantized_tensor(t, layer.x, x),
        create_quantized_tensor(t, layer.w, w, create_weight),
        get_accumulator_dtype(x, w),
    )


def build_quantized_conv_bias(t, layer, name="qint8", w_name=None, z=True, real_output=False):
    x, w, accumulator_dtype = create_operands(t, layer, name, w_name)
    dtype = FLOAT32 if real_output else draw_quantized_dtype(t, name, 1 if "8" in name else 2.0**-3)
    shape = t.choice(layer.bias, layer.bias, layer.y)
    inputs = [
        x,
        w,
        create_weight(t, shape)
        if real_output
        else create_quantized_tensor(t, shape, accumulator_dtype, create_weight),
    ]
    if z and t.bool():
        inputs.append(
            t.input(layer.y)
            if real_output
            else create_quantized_tensor(t, layer.y, draw_quantized_dtype(t, name))
        )
    param = layer.create_fused_param(t.choice("IDENTITY", "RELU", "H_SWISH"))
    return dequantize(apply("ConvBias", inputs, param, dtype=dtype))


def add_format_case(format, w_rank=None, suffix="", z=True, **fixed):
    @case(f"int8_{format.lower()}{suffix}", tolerance=0)
    def build_case(t):
        return build_quantized_conv_bias(t, ConvolutionSpec(t, format, w_rank, True, **fixed), z=z)


for _format in ("NCHW", "NHWC", "NCHW4", "NCHW8", "NCHW32", "NCHW64", "NCHW44", "NCHW44_DOT"):
    add_format_case(_format)
for _format in ("NHWCD4", "NCHW4_NHWC", "NCHW4_NCHW"):
    add_format_case(_format)
for _format in ("NCHW4_NCHW32", "NCHW32_NCHW4"):
    add_format_case(_format, z=False)
# MegEngine steps four times too far from one group of a CHWN4 filter to the next.
add_format_case("CHWN4", sparse="DENSE")
add_format_case("NHWCD4", 5, "_depthwise", sparse="GROUP")


@case()
def build_int8_to_float_case(t):
    return build_quantized_conv_bias(
        t, ConvolutionSpec(t, t.choice("NCHW", "NCHW4_NCHW")), real_output=True
    )


@case(tolerance=0)
def build_conv_bias_other_widths_case(t):
    names = t.choice(("quint8", None), ("qint4", None), ("quint4", None), ("quint4", "qint4"))
    return build_quantized_conv_bias(t, ConvolutionSpec(t), *names)


@case(tolerance=0)
def build_quantized_sums_case(t):
    layer = ConvolutionSpec(t)
    x, w, accumulator_dtype = create_operands(t, layer, t.choice("qint8", "quint8"))
    y = create_quantized_tensor(t, layer.y, x.dtype)
    like = t.input(layer.x) if layer.needs_shape() or t.bool() else None
    param = layer.create_fused_param(t.choice("IDENTITY", "RELU"))
    return dequantize(
        t.choice(
            convolve(x, w, layer.param),
            convolve_backward_data(w, y, like, layer.param),
            apply(
                "ConvBias",
                [x, w, create_quantized_tensor(t, layer.bias, accumulator_dtype, create_weight)],
                param,
            ),
        )
    )


@case(tolerance=0)
def build_quantized_backward_data_case(t):
    layer = ConvolutionSpec(t, t.choice("NCHW", "NCHW4"))
    x, w, _ = create_operands(t, layer, "qint8")
    like = x if layer.needs_shape() or t.bool() else None
    y = create_quantized_tensor(t, layer.y, x.dtype)
    return dequantize(
        convolve_backward_data(w, y, like, layer.param, draw_quantized_dtype(t, "qint8"))
    )


@case(tolerance=0)
def build_batch_conv_bias_case(t):
    layer = ConvolutionSpec(t, "NCHW4", sparse="DENSE")
    x, w, accumulator_dtype = create_operands(t, layer, "qint8")
    w, dtype = (
        create_quantized_tensor(t, (layer.x[0], *layer.w), w.dtype),
        draw_quantized_dtype(t, "qint8"),
    )
    inputs = [
        x,
        w,
        create_quantized_tensor(t, layer.bias, accumulator_dtype),
        create_quantized_tensor(t, layer.y, dtype),
    ][: t.int(3, 4)]
    param = layer.create_fused_param(t.choice("IDENTITY", "RELU", "H_SWISH"), params.BatchConvBias)
    return dequantize(apply("BatchConvBias", inputs, param, dtype=dtype))


def build_quantized_matmul(t, name):
    (m, k, n), batch = t.shape(3, high=9), t.choice((), (2,)) * (name == "qint8")
    ta, tb = t.bool(), t.bool()
    a = create_quantized_tensor(
        t, (*batch, k, m) if ta else (*batch, m, k), draw_quantized_dtype(t, name)
    )
    b = create_quantized_tensor(
        t, (*batch, n, k) if tb else (*batch, k, n), draw_quantized_dtype(t, name), create_weight
    )
    return dequantize(
        apply("BatchedMatrixMul" if batch else "MatrixMul", [a, b], params.MatrixMul(ta, tb))
    )


@case(tolerance=0)
def build_matmul_8_bits_case(t):
    return build_quantized_matmul(t, t.choice("qint8", "quint8"))


@case(tolerance=0, not_refereed="MegEngine cannot convert the qint16 output of a qint4 product")
def build_matmul_4_bits_case(t):
    return build_quantized_matmul(t, t.choice("qint4", "quint4"))


@case(tolerance=0)
def build_int8_block_case(t):
    """Several consecutive layers, so that the back end chains its integer kernels."""

    def build_layer(x, activation, groups=1):
        w = ops.quantized_dtype("qint8", 2.0**-8)
        shape = (groups, 8 // groups, 8 // groups, 3, 3)
        extreme = ops.constant(t.rng.choice([-128, 127], shape), w)
        inputs = [
            x,
            extreme,
            t.constant((1, 8, 1, 1), get_accumulator_dtype(x.dtype, w), -999, 999),
        ]
        param = params.ConvBias(activation, sparse="GROUP", pad_h=1, pad_w=1)
        return apply(
            "ConvBias", inputs, param, dtype=draw_quantized_dtype(t, "qint8", x.dtype.scale)
        )

    x = create_quantized_tensor(t, (2, 8, 6, 6), draw_quantized_dtype(t, "qint8"))
    a = build_layer(x, "RELU")
    b = build_layer(build_layer(a, "RELU", t.choice(1, 4, 8)), t.choice("IDENTITY", "H_SWISH"))
    mode, scale = t.choice("QADD", "QFUSE_ADD_RELU"), b.dtype.scale
    c = apply_multi_type(mode, a, b, dtype=draw_quantized_dtype(t, "qint8", scale))
    pooled = apply("Pooling", [c], params.Pooling("MAX"))
    return [dequantize(build_layer(pooled, "IDENTITY")), *([c] if t.bool() else [])]


@case(tolerance=0)
def build_float_layer_among_quantized_case(t):
    """A back end must not quantize the float layer, or its input."""
    dtype = draw_quantized_dtype(t, t.choice("qint8", "quint8"), 2.0**-4)
    x = create_quantized_tensor(t, (2, 32, 4, 4), dtype)
    rows = dequantize(x.reshape(32, 32))
    w, bias = (t.array(shape, "int32", -300, 300) / 1024 for shape in [(32, 32, 1, 1), (32,)])
    stored = t.constant((32, 32), dtype, *dtype.bounds)
    layers = [
        ops.conv2d(dequantize(x), w, bias),
        ops.conv2d(dequantize(x), dequantize(stored).reshape(32, 32, 1, 1), bias / 64),
        ops.conv_transpose2d(dequantize(x), w, bias),
        ops.linear(rows, w[..., 0, 0], bias),
        rows @ w[..., 0, 0],
        rows @ dequantize(stored),
        t.feed((t.array((4, 32), "int32", -999, 999) / 64).astype("float32")) @ dequantize(stored),
    ]
    y = t.choice(*layers)
    return dequantize(
        t.choice(y, ops.relu(y)).astype(draw_quantized_dtype(t, dtype.name, 2.0 ** t.int(-3, 1)))
    )
