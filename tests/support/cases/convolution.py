"""Convolutions of floats and integers in every format, and their backward operators."""

from harness import case
from mgekit import ops, params
from mgekit.graph.nodes import apply
from mgekit.operators.conv.convolution import (
    convolve,
    convolve_backward_data,
    convolve_backward_filter,
)
from mgekit.operators.conv.geometry import convert_param, create_geometry
from mgekit.operators.core.layouts import get_block_sizes, pack_dims


class ConvolutionSpec:
    """A random param, and matching shapes. `w_rank` selects among a format's filter layouts."""

    def __init__(self, t, format="NCHW", w_rank=None, quantized=False, **fixed):
        space = "dhw" if format in ("NCDHW", "NDHWC") else "hw"
        fields = {"format": format, "sparse": t.choice("DENSE", "GROUP")}
        fields["mode"] = t.choice("CROSS_CORRELATION", "CROSS_CORRELATION", "CONVOLUTION")
        if format == "NHWCD4":  # where MegEngine cannot flip a filter
            fields["mode"] = "CROSS_CORRELATION"
        # MegEngine has no dilation in its blocked formats.
        dilation = 3 if format in ("NCHW", "NHWC", "NHWCD4") or space == "dhw" else 1
        for axis in space:
            fields |= {f"stride_{axis}": t.int(1, 3), f"pad_{axis}": t.int(0, 2)}
            fields[f"dilate_{axis}"] = t.choice(1, t.int(1, dilation))
        self.param = (params.Convolution if space == "hw" else params.Convolution3D)(
            **fields | fixed
        )
        geo = self.geo = create_geometry(self.param, w_rank, quantized)
        blocks = get_block_sizes(geo.w_layout)
        groups = t.int(1, 3) * blocks.get("G", 1) if geo.grouped else 1
        inputs, outputs = (
            1 if "G" in blocks else t.int(1, 2 if "c" in x else 3) * get_block_sizes(x).get("C", 1)
            for x in (geo.x_layout, geo.y_layout)
        )
        window = t.shape(len(space), high=3)
        sizes = [(k - 1) * d + t.int(1, 5) for k, d in zip(window, geo.dilations)]
        self.x = pack_dims((t.int(1, 3), groups * inputs, *sizes), geo.x_layout, geo.image_axes)
        logical_dims = (groups,) * geo.grouped + (outputs, inputs, *window)
        self.w = pack_dims(logical_dims, geo.w_layout, geo.filter_axes)
        self.y = geo.infer_output_dims(self.x, self.w)
        self.bias = pack_dims(
            (1, groups * outputs, *[1] * len(space)), geo.y_layout, geo.image_axes
        )

    def create_fused_param(self, activation, cls=params.ConvBias):
        return convert_param(self.param, cls, nonlineMode=activation)

    def needs_shape(self):
        """Whether the transposed convolution requires an explicit output shape."""
        if self.param.format == "NDHWC":  # MegEngine would interpret it as NCDHW
            return True
        rank = len(self.geo.space)
        counts = self.y[2:] if self.geo.y_layout.startswith("NC") else self.y[1:]
        if self.param.format == "NHWCD4":
            counts = self.y[1::2]
        return (
            min(self.geo.infer_spatial_dims(counts[:rank], self.geo.get_filter_dims(self.w)[3:]))
            <= 0
        )


def create_weight(t, shape, dtype="float32", **bounds):
    return t.choice(t.input, t.constant)(shape, dtype, **bounds)


def add_format_cases(format):
    def build_forward(t):
        layer = ConvolutionSpec(t, format)
        return convolve(t.input(layer.x), create_weight(t, layer.w), layer.param)

    def build_backward_data(t):
        layer = ConvolutionSpec(t, format)
        like = t.input(layer.x) if layer.needs_shape() or t.bool() else None
        return convolve_backward_data(
            create_weight(t, layer.w), t.input(layer.y), like, layer.param
        )

    def build_backward_filter(t):
        layer = ConvolutionSpec(t, format)
        return convolve_backward_filter(
            t.input(layer.x), t.input(layer.y), t.input(layer.w), layer.param
        )

    for suffix, build_case in {
        "forward": build_forward,
        "data": build_backward_data,
        "filter": build_backward_filter,
    }.items():
        skip_reason = (
            "MegEngine has no such kernel" if (format, suffix) == ("NHWCD4", "filter") else ""
        )
        case(f"{format.lower()}_{suffix}", gradient=True, not_refereed=skip_reason)(build_case)


for _format in ("NCHW", "NHWC", "NCDHW", "NDHWC", "NHWCD4", "NCHW44"):
    add_format_cases(_format)


def build_conv_bias(t, layer):
    inputs = [t.input(layer.x), create_weight(t, layer.w)]
    inputs += [create_weight(t, t.choice(layer.bias, layer.bias, layer.y)), t.input(layer.y)]
    param = layer.create_fused_param(t.choice("IDENTITY", "RELU", "SIGMOID", "H_SWISH"))
    return apply("ConvBias", inputs[: t.int(2, 4)], param)


@case(gradient=True)
def build_conv_bias_case(t):
    return build_conv_bias(t, ConvolutionSpec(t, t.choice("NCHW", "NCHW", "NHWC")))


def add_packed_case(name, format, w_rank=None, **fixed):
    @case(f"conv_bias_{name}", gradient=w_rank is not None)
    def build_case(t):
        return build_conv_bias(t, ConvolutionSpec(t, format, w_rank, **fixed))


for _format in ("NCHW4", "NCHW8", "NCHW44", "NCHW44_DOT", "NCHW88", "NHWCD4"):
    add_packed_case(_format.lower(), _format)
for _format in ("NCHW44", "NCHW44_DOT", "NCHW88"):
    add_packed_case(f"{_format.lower()}_first_layer", _format, 5, sparse="DENSE")
    add_packed_case(f"{_format.lower()}_depthwise", _format, 6, sparse="GROUP")
add_packed_case("nhwcd4_depthwise", "NHWCD4", 5, sparse="GROUP")


@case(not_refereed="MegEngine defines these formats, but rejects them")
def build_conv_bias_unfinished_formats_case(t):
    format = t.choice("NHWC_NCHW", "NHWC_NCHW4_IC_SMALL", "NCHW_NCHW4_IC_SMALL")
    return build_conv_bias(t, ConvolutionSpec(t, format))


@case(tolerance=3e-2)
def build_half_precision_convolution_case(t):
    dtype = t.choice("float16", "bfloat16")
    # MegEngine's default sums in float16, and has no kernel for bfloat16.
    layer = ConvolutionSpec(
        t, compute_mode="FLOAT32" if dtype == "bfloat16" or t.bool() else "DEFAULT"
    )
    x, w, y = (t.input(s, low=-1, high=1).astype(dtype) for s in (layer.x, layer.w, layer.y))
    results = [
        convolve(x, w, layer.param),
        convolve_backward_data(w, y, x, layer.param),
        convolve_backward_filter(x, y, w, layer.param),
        apply(
            "ConvBias",
            [x, w, t.constant(layer.bias).astype(dtype)],
            layer.create_fused_param("RELU"),
        ),
    ]
    return t.choice(*results).astype("float32")


FULL = {"low": -128, "high": 127}


@case(tolerance=0)
def build_integer_convolution_case(t):
    layer = ConvolutionSpec(t, t.choice("NCHW", "NHWC"))
    x, w = t.input(layer.x, "int8", **FULL), create_weight(t, layer.w, "int8", **FULL)
    dtype = ops.constant(0, t.choice("int32", "int16")).dtype
    if t.bool():
        return convolve(x, w, layer.param, dtype)
    inputs = [x, w, t.constant(layer.bias, dtype)]
    return apply(
        "ConvBias", inputs, layer.create_fused_param(t.choice("IDENTITY", "RELU")), dtype=dtype
    )


@case(tolerance=0)
def build_integer_backward_data_case(t):
    layer = ConvolutionSpec(t)
    like = t.input(layer.x, "int32") if layer.needs_shape() or t.bool() else None
    w, y = create_weight(t, layer.w, "int8", **FULL), t.input(layer.y, "int8", **FULL)
    return convolve_backward_data(w, y, like, layer.param)


@case(not_refereed="MegEngine's runner rejects an empty input here")
def build_empty_batch_case(t):
    layer = ConvolutionSpec(t)
    x, y = (t.input((0, *shape[1:])) for shape in (layer.x, layer.y))
    w = t.constant(layer.w)
    return [
        convolve(x, w, layer.param),
        convolve_backward_data(w, y, x, layer.param),
        convolve_backward_filter(x, y, w, layer.param),
    ]


@case(gradient=True)
def build_convolution_builders_case(t):
    rank, groups, stride = t.int(1, 3), t.int(1, 2), t.int(1, 2)
    x = t.input((2, 2 * groups, *t.shape(rank, low=4)))
    w, bias = t.array((2 * groups, 2, *t.shape(rank, high=3))), t.array((2 * groups,))
    w, bias = (t.feed(w), t.feed(bias)) if t.bool() else (w, bias)
    options = {"stride": stride, "padding": t.int(0, 1), "groups": groups}
    if rank > 1 and t.bool():
        builder = ops.conv_transpose2d if rank == 2 else ops.conv_transpose3d
        return builder(x, w, bias, output_padding=t.int(0, stride - 1), **options)
    return [ops.conv1d, ops.conv2d, ops.conv3d][rank - 1](x, w, bias, **options)
