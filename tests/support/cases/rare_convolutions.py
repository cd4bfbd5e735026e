"""Local, deformable, region-restricted and masked convolutions, with their backward operators."""

from harness import case
from mgekit import params
from mgekit.graph.nodes import Operator, apply

MODES = ("CROSS_CORRELATION", "CONVOLUTION")


def draw_window_fields(t, counts, window, stride=2, dilation=1):
    """Return the fields of a param, and an image size whose output size is `counts`."""
    fields, sizes = {}, []
    for name, count, taps in zip("hw", counts, window):
        step, spacing = t.int(1, stride), t.int(1, dilation)
        span = (count - 1) * step + (taps - 1) * spacing + 1 + t.int(0, step - 1)
        margin = t.int(0, min(taps - 1, (span - 1) // 2))
        fields |= {f"stride_{name}": step, f"dilate_{name}": spacing, f"pad_{name}": margin}
        sizes.append(span - 2 * margin)
    return fields, sizes


def build_local_operator(t, type):
    batch, inputs, outputs, *tiles = t.shape(5, high=3)
    window, shared = t.shape(2, high=3), type == "LocalShare"
    groups = [t.int(1, 3)] if type == "GroupLocal" or (shared and t.bool()) else []
    fields, sizes = draw_window_fields(t, [n * t.int(1, 1 + shared) for n in tiles], window)
    if shared:
        fields |= {"spatial_groups_h": tiles[0], "spatial_groups_w": tiles[1]}
        param = params.LocalShare(t.choice(*MODES), sparse=len(groups), **fields)
    else:
        param = params.Convolution(MODES[0] if groups else t.choice(*MODES), **fields)
    x = t.input((batch, inputs * max([1, *groups]), *sizes))
    return Operator(type, [x, t.input((*groups, *tiles, inputs, *window, outputs))], [param])


def add_local_cases(type, name):
    def build_backward(t):
        op = build_local_operator(t, type)
        (x, w), dy = op.inputs, t.input(op.output.shape)
        return [
            apply(f"{type}BackwardData", [w, dy, x], op.param),
            apply(f"{type}BackwardFilter", [x, dy, w], op.param),
        ]

    case(name, gradient=True)(lambda t: build_local_operator(t, type).output)
    skip_reason = "MegEngine's kernel adds to uninitialized memory" if type == "LocalShare" else ""
    case(f"{name}_backward", gradient=type == "Local", not_refereed=skip_reason)(build_backward)


add_local_cases("Local", "local")
add_local_cases("GroupLocal", "group_local")
add_local_cases("LocalShare", "local_share")


def draw_convolution_operands(t, mode, stride=2, channel_step=1):
    """Return x, a filter, a param and the output size."""
    batch, inputs, outputs = t.shape(3, high=2)
    window, counts, groups = t.shape(2, high=3), t.shape(2, high=4), t.choice([], [1], [2], [3])
    fields, sizes = draw_window_fields(t, counts, window, stride, dilation=2)
    inputs, outputs = inputs * channel_step, outputs * channel_step
    x = t.input((batch, inputs * max([1, *groups]), *sizes))
    w = t.input((*groups, outputs, inputs, *window))
    return x, w, params.Convolution(mode, sparse=len(groups), **fields), counts


def build_deformable_operator(t, has_integer_offsets=False):
    groups = t.int(1, 2)
    x, w, param, counts = draw_convolution_operands(t, MODES[0], channel_step=groups)
    batch, taps = x.shape[0], groups * w.shape[-2] * w.shape[-1]
    offset = t.array((batch, 2 * taps, *counts)).round()
    if not has_integer_offsets:  # and clear of the kinks there
        offset += t.array(offset.shape, low=0.1, high=0.9)
    inputs = [x, w, t.feed(offset), t.input((batch, taps, *counts))]
    return Operator("DeformableConv", inputs, [param])


@case(gradient=True)
def build_deformable_conv_case(t):
    return build_deformable_operator(t).output


@case()
def build_deformable_conv_backward_case(t):
    op = build_deformable_operator(t, has_integer_offsets=t.bool())
    inputs = [*op.inputs, t.input(op.output.shape)]
    data = Operator("DeformableConvBackwardData", inputs, op.params).outputs
    return [*data, apply("DeformableConvBackwardFilter", inputs, op.param)]


def build_restricted_operator(t):
    x, w, param, counts = draw_convolution_operands(
        t, t.choice(*MODES), stride=1
    )  # MegEngine has no strides here
    dtype, batch = t.choice("int32", "uint8"), x.shape[0]
    regions = [t.input((batch, *sizes), dtype, 0, 2) for sizes in (x.shape[2:], counts)]
    return Operator("RegionRestrictedConvolution", [x, w, *regions], [param])


@case(gradient=True)
def build_region_restricted_conv_case(t):
    return build_restricted_operator(t).output


@case()
def build_region_restricted_conv_backward_case(t):
    op = build_restricted_operator(t)
    (x, w, *regions), dy = op.inputs, t.input(op.output.shape)
    return [
        apply(f"{op.type}BackwardData", [w, dy, *regions, *t.choice([], [x])], op.param),
        apply(f"{op.type}BackwardFilter", [x, dy, *regions, w], op.param),
    ]


@case(gradient=True)
def build_mask_convolution_case(t):
    x, w, param, counts = draw_convolution_operands(t, t.choice(*MODES))
    mask = t.input(counts, t.choice("int8", "int16", "int32"), -1, 1)
    return apply("MaskConvolution", [x, w, mask], param)


@case()
def build_mask_propagate_case(t):
    window = t.shape(2, high=3)
    fields, sizes = draw_window_fields(t, t.shape(2), window, dilation=2)
    mask = t.array(sizes, t.choice("int8", "int16", "int32")) * (t.rng.random(sizes) < 0.2)
    param = params.MaskPropagate(kernel_h=window[0], kernel_w=window[1], **fields)
    return apply("MaskPropagate", [t.feed(mask)], param)
