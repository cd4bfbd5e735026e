"""The steps of a random graph. Each receives the graph builder and an operand."""

import itertools
import math

import numpy as np

from mgekit import ops

MAX_ELEMENTS = 40_000
STEPS = []


def register_step(weight):
    """Register a step, which returns a function of Vars. `weight` is its sampling frequency."""

    def register(function):
        STEPS.extend([function] * weight)
        return function

    return register


class NotApplicable(Exception):
    """The step or the check does not apply to this operand."""


def assume_true(condition):
    if not condition:
        raise NotApplicable


# Layers


@register_step(6)
def sample_conv(g, x):
    assume_true(x.ndim == 4 and x.is_fixed(1))
    channels = x.shape[1]
    groups = g.choose_option([1, 1, 1, channels] + [2] * (channels % 2 == 0))
    group_outputs = (
        g.choose_option([1, 2]) if groups > 1 else g.choose_option([channels, channels, 1, 4, 8])
    )
    kernel = g.choose_option([(1, 1), (3, 3), (3, 3), (2, 2), (1, 3), (3, 2)])
    options = {
        "stride": g.choose_option([1, 1, 1, 2, (1, 2)]),
        "dilation": g.choose_option([1, 1, 1, 2]),
    }
    options["groups"] = groups
    options["padding"] = g.choose_option([0, 1, (kernel[0] // 2, kernel[1] // 2)])
    transposed = g.sample_bool(0.25)
    sides = (
        (channels // groups, group_outputs) if transposed else (group_outputs, channels // groups)
    )
    scale = (channels // groups * math.prod(kernel)) ** -0.5
    weight = g.sample_normal(*[groups] * (groups > 1), *sides, *kernel, scale=scale)
    bias = g.sample_normal(1, groups * group_outputs, 1, 1) if g.sample_bool(0.5) else None
    layer = ops.conv_transpose2d if transposed else ops.conv2d
    return lambda v: layer(v, weight, bias, **options)


@register_step(3)
def sample_pool(g, x):
    assume_true(x.ndim == 4)
    kernel = g.choose_option([2, 3, (1, 2), (3, 2)])
    window = (
        kernel,
        g.choose_option([None, 1, 2]),
        g.choose_option([0, 1]) if kernel in (2, 3) else 0,
    )
    mode, size = (
        g.choose_option(["average", "average_count_exclude_padding"]),
        g.choose_option([1, 1, 2]),
    )
    return g.choose_option(
        [
            lambda v: g.record_tie_candidate(v) or ops.max_pool2d(v, *window),
            lambda v: ops.avg_pool2d(v, *window, mode=mode),
            lambda v: ops.adaptive_avg_pool2d(v, size),
        ]
    )


@register_step(3)
def sample_batch_norm(g, x):
    assume_true(x.ndim == 4 and x.is_fixed(1))
    mean, variance, weight, bias = (g.sample_normal(1, x.shape[1], 1, 1) for _ in range(4))
    return lambda v: ops.batch_norm(v, mean, np.abs(variance) + 0.5, weight, bias)


@register_step(2)
def sample_pad(g, x):
    mode = g.choose_option(["constant", "constant", "constant", "replicate", "reflect"])
    first_axis = 2 if x.ndim == 4 and g.sample_bool(0.8) else 0
    widths = [
        (g.sample_integer(0, 1), g.sample_integer(0, 1)) if a >= first_axis else (0, 0)
        for a in range(x.ndim)
    ]
    value = g.choose_option([0, 0, 0.7])
    return lambda v: ops.pad(v, widths, mode, value)


@register_step(1)
def sample_resize(g, x):
    assume_true(x.ndim == 4)
    mode, size = (
        g.choose_option(["nearest", "bilinear"]),
        g.choose_option([{"scale_factor": 2}, {"size": (4, 8)}]),
    )
    # With dynamic dimensions, a Resize to the input's own shape is assumed to follow the input.
    assume_true(size.get("size") not in itertools.pairwise(g.items[0].shape[1:]))
    return lambda v: ops.interpolate(v, mode=mode, **size)


@register_step(4)
def sample_linear(g, x):
    assume_true(x.is_fixed(-1))
    outputs = g.choose_option([1, 3, 4, x.shape[-1]])
    assume_true(outputs * x.shape[-1] <= MAX_ELEMENTS)
    weight = g.sample_normal(outputs, x.shape[-1], scale=x.shape[-1] ** -0.5)
    bias = g.sample_normal(outputs) if g.sample_bool(0.5) else None
    return g.choose_option(
        [lambda v: ops.linear(v, weight, bias), lambda v: ops.matmul(v, weight.T)]
    )


@register_step(3)
def sample_matmul(g, x):
    assume_true(x.ndim >= 2)
    g.sample_operand(x)
    left, right, scale = g.sample_bool(0.4), g.sample_bool(0.5), g.choose_option([0.125, 0.3])
    return g.choose_option(
        [
            lambda a, b: ops.matmul(a, b, left, right) * scale,
            lambda a, b: ops.matmul(a * scale, ops.swapaxes(b, -1, -2)),
            lambda a, b: ops.matmul(ops.swapaxes(a, -1, -2), b / 4),
            lambda a, b: ops.matmul(ops.softmax(ops.matmul(a, b, False, True) * scale), b),
        ]
    )


# Elementwise operators


@register_step(5)
def sample_unary(g, x):
    return g.choose_option(
        [
            ops.relu,
            ops.relu,
            ops.relu6,
            ops.sigmoid,
            ops.tanh,
            ops.hswish,
            ops.hsigmoid,
            ops.gelu,
            ops.silu,
            ops.abs,
            ops.negative,
            ops.sin,
            ops.erf,
            ops.softplus,
            ops.identity,
            ops.leaky_relu,
            ops.logsigmoid,
            lambda v: ops.exp(ops.tanh(v)),
            lambda v: ops.log(abs(v) + 1),
            lambda v: ops.sqrt(v * v + 1),
            lambda v: 1 / (v**2 + 1),
            lambda v: ops.clip(v, -0.4, 0.9),
        ]
    )


@register_step(9)
def sample_constant_op(g, x):
    c, p = g.sample_constant(x), g.sample_constant(x, positive=True)
    return g.choose_option(
        [
            *[lambda v: v + c, lambda v: v * c] * 2,
            lambda v: ops.add(c, v),
            lambda v: ops.multiply(c, v),
            lambda v: v - c,
            lambda v: ops.subtract(c, v),
            lambda v: v / p,
            lambda v: v * p + c,
            lambda v: ops.divide(c, abs(v) + p) * v,
            lambda v: ops.maximum(v, c),
            lambda v: ops.minimum(v, c),
        ]
    )


@register_step(6)
def sample_binary(g, x):
    g.sample_operand(x)
    return g.choose_option(
        [
            ops.add,
            ops.add,
            ops.subtract,
            lambda a, b: a * ops.tanh(b),
            lambda a, b: a * ops.sigmoid(b),
            lambda a, b: a / (abs(b) + 1),
            lambda a, b: ops.relu(a + b),
            lambda a, b: ops.maximum(a, b + 0.0371),
        ]
    )


@register_step(5)
def sample_decomposed_activation(g, x):
    """Activations as MegEngine decomposes them, and near misses that must not be fused."""
    three, six = g.choose_option([(3, 6)] * 4 + [(2, 6), (3, 5)])
    low, high, slope = (
        g.choose_option([0, 0, -1, 0.5]),
        g.choose_option([6, 1, 0.25, -0.5]),
        g.sample_constant(x),
    )
    return g.choose_option(
        [
            lambda v: ops.minimum(ops.maximum(v, low), high),
            lambda v: ops.maximum(ops.minimum(v, high), low),
            lambda v: ops.relu(ops.minimum(v, high)),
            lambda v: ops.maximum(v, 0) + ops.minimum(v, 0) * slope,
            lambda v: ops.relu6(v + three) / six,
            lambda v: v * ops.minimum(ops.maximum(v + three, 0), 6) / six,
            lambda v: v * (ops.clip(v + three, 0, 6) * (1 / six)),
            lambda v: v * 0.5 * (ops.erf(v / math.sqrt(2)) + three / 3),
            lambda v: 0.5 * v * (1 + ops.tanh(0.7978845608 * (v + 0.044715 * v**3))),
            lambda v: v * ops.sigmoid(v * (three / 3)),
        ]
    )


@register_step(3)
def sample_discontinuity(g, x):
    g.smooth = False

    def apply_mask(v):
        g.record_discontinuity(v - 0.1234)
        return ops.where(v > 0.1234, v, v * 0.5 - 1) + (v <= 0.1234).astype("float32")

    def cast_through_integers(v):
        v = ops.tanh(v) * 2.3 + (2.45 if dtype == "uint8" else 0.45)
        g.record_discontinuity(v - ops.round(v))
        return (v.astype(dtype).astype("int32") * 3 // 2 - 1).astype("float32")

    def apply_rounding(v):
        g.record_discontinuity(ops.sin((v + 0.2345) * (2 * math.pi)))
        return rounding(v + 0.2345)

    dtype, rounding = (
        g.choose_option(["int32", "int8", "uint8", "int16"]),
        g.choose_option([ops.floor, ops.round]),
    )
    return g.choose_option([apply_mask, cast_through_integers, apply_rounding])


# Reductions and norms


@register_step(4)
def sample_reduction(g, x):
    axes = tuple(g.random.sample(range(x.ndim), g.sample_integer(1, min(2, x.ndim))))
    axis, keep = (
        g.choose_option(
            [g.sample_axis(x), g.sample_axis(x), axes, (2, 3) if x.ndim == 4 else None]
        ),
        g.sample_bool(0.6),
    )
    one = g.sample_axis(x)
    return g.choose_option(
        [
            lambda v: ops.mean(v, axis, keep),
            lambda v: ops.mean(v, axis, keep),
            lambda v: ops.sum(v, axis, keep) / 8,
            lambda v: ops.sum(v, one, keep) / x.shape[one],
            lambda v: g.record_tie_candidate(v) or ops.max(v, axis, keep),
            lambda v: g.record_tie_candidate(v) or ops.min(v, axis, keep),
            lambda v: ops.logsumexp(v, axis, keep),
            lambda v: ops.var(ops.tanh(v), axis, keep),
            lambda v: ops.cumsum(v, one, reverse=keep) / 4,
        ]
    )


@register_step(3)
def sample_softmax(g, x):
    axis = g.sample_axis(x)
    other = axis if g.sample_bool(0.7) else g.sample_axis(x)

    def build_decomposed(v):
        powers = ops.exp(v - ops.max(v, axis, True))
        g.record_tie_candidate(v)
        return powers / ops.sum(powers, other, True)

    return g.choose_option(
        [build_decomposed, lambda v: ops.softmax(v, axis), lambda v: ops.logsoftmax(v, axis)]
    )


@register_step(3)
def sample_norm(g, x):
    axis, eps = -1 if g.sample_bool(0.7) else g.sample_axis(x), g.choose_option([0.1, 0.01])
    weight, bias = g.sample_normal(x.shape[-1]), g.sample_normal(x.shape[-1])

    def build_decomposed(v):
        centred = v - ops.mean(v, axis, True)
        return centred / ops.sqrt(ops.mean(centred**2, axis, True) + eps)

    def build_from_moments(v):
        v = ops.tanh(v)
        mean = ops.mean(v, axis, True)
        return (v - mean) * (ops.mean(v * v, axis, True) - mean * mean + 0.1) ** -0.5

    return g.choose_option(
        [
            build_decomposed,
            build_from_moments,
            lambda v: v / ops.sqrt(ops.mean(v**2, axis, True) + eps),
            lambda v: ops.layer_norm(v, x.shape[-1:], True, weight, bias, eps),
            lambda v: assume_true(x.ndim == 4) or ops.group_norm(v, 2, False, eps=eps),
        ]
    )


# Shapes


def get_dims(x, v):
    return [
        size if x.is_fixed(axis) else ops.shape_of(v, axis) for axis, size in enumerate(x.shape)
    ]


@register_step(5)
def sample_transpose(g, x):
    order = g.random.sample(range(x.ndim), x.ndim)
    if x.ndim == 4 and g.sample_bool(0.5):
        order = g.choose_option([(0, 2, 3, 1), (0, 3, 1, 2), (0, 1, 3, 2)])
    return lambda v: ops.transpose(v, order)


@register_step(6)
def sample_reshape(g, x):
    axis, factor = g.sample_integer(0, x.ndim - 1), g.choose_option([1, 2, 2, 3, 4])

    def split_axis(v):
        assume_true(x.is_fixed(axis) and x.shape[axis] % factor == 0)
        dims = get_dims(x, v)
        return ops.reshape(v, [*dims[:axis], factor, x.shape[axis] // factor, *dims[axis + 1 :]])

    def merge_axes(v):
        dims = get_dims(x, v)
        return ops.reshape(v, [*dims[:axis], -1, *dims[axis + 2 :]])

    def shuffle_channels(v):
        assume_true(x.ndim == 4 and x.is_fixed(1) and x.shape[1] % factor == 0)
        n, c, h, w = get_dims(x, v)
        grouped = ops.reshape(v, [n, factor, c // factor, h, w])
        return ops.reshape(ops.transpose(grouped, (0, 2, 1, 3, 4)), [n, c, h, w])

    return g.choose_option(
        [
            split_axis,
            split_axis,
            merge_axes,
            merge_axes,
            shuffle_channels,
            lambda v: ops.reshape(v, get_dims(x, v)[::-1]),
            lambda v: ops.expand_dims(v, axis),
            lambda v: assume_true(x.ndim > 1) or ops.squeeze(v, axis),
            lambda v: ops.flatten(v, axis),
            lambda v: ops.broadcast_to(ops.expand_dims(v, 0), [2, *get_dims(x, v)]),
        ]
    )


@register_step(3)
def sample_concat(g, x):
    g.sample_operand(x)
    axis = g.sample_axis(x)
    return g.choose_option(
        [
            lambda a, b: ops.concat([a, b], axis),
            lambda a, b: ops.concat([b, a, b], axis),
            lambda a, b: ops.stack([a, b], axis),
            lambda a, b: ops.reshape(a, ops.shape_of(b)) + b,
        ]
    )


@register_step(2)
def sample_split(g, x):
    axis, part = g.sample_axis(x), g.sample_integer(0, 1)
    sections = g.choose_option([2, [1]])
    assume_true(x.shape[axis] > 1 and (x.is_fixed(axis) or sections != 2))
    return g.choose_option(
        [
            lambda v: ops.split(v, sections, axis)[part],
            lambda v: ops.concat(ops.split(v, sections, axis)[::-1], axis),
            lambda v: assume_true(sections == 2) or ops.subtract(*ops.split(v, 2, axis)),
        ]
    )


@register_step(4)
def sample_indexing(g, x):
    slices = [
        np.s_[:],
        np.s_[:],
        np.s_[1:],
        np.s_[:-1],
        np.s_[::2],
        np.s_[::-1],
        np.s_[:4],
        np.s_[-3:],
    ]
    key = tuple(
        g.choose_option([*slices, np.s_[-2::-2], 0, -1]) for _ in range(g.sample_integer(1, x.ndim))
    )
    axis = g.sample_integer(0, x.ndim - 1)
    indices = np.array([g.sample_integer(0, min(x.shape[axis], 2) - 1) for _ in range(3)], np.int32)
    return g.choose_option(
        [
            *[lambda v: v[key]] * 3,
            lambda v: ops.take(v, indices, axis),
            lambda v: ops.set_at(v, key, 0.75),
            lambda v: ops.add_at(v, key, ops.tanh(v[key])),
            lambda v: ops.flip(v, axis),
            lambda v: ops.roll(v, 1, axis),
            lambda v: ops.repeat(v, 2, axis),
        ]
    )


# float16. Its rounding is a discontinuity, so it occurs only at the start or the end of a graph.


def sample_float16_head(g, x):
    """Every execution path starts from the same bits, and so must round identically."""
    g.smooth = False
    c, p = (g.sample_constant(x, positive).astype(np.float16) for positive in (False, True))
    order = g.random.sample(range(x.ndim), x.ndim)
    forms = [
        ops.identity,
        ops.relu,
        ops.floor,
        ops.round,
        ops.hswish,
        lambda v: v + c,
        lambda v: v * c,
        lambda v: v * p + c,
        lambda v: v / p,
        lambda v: v // p,
        lambda v: c / (abs(v) + p),
        lambda v: ops.floor(v * 1000) / 1000,
        lambda v: ops.where(v * p > c, v, -v),
        lambda v: ops.flip(v, 0),
    ]
    first, second = g.choose_option(forms), g.choose_option(forms)
    return lambda v: ops.transpose(second(first(v.astype("float16"))), order).astype("float32")


def sample_float16_tail(g, x):
    g.smooth = False
    axis, size = g.sample_axis(x), x.shape[-1]
    assume_true(size <= 64)
    weight = g.sample_normal(3, size, scale=size**-0.5).astype(np.float16)
    filters = g.sample_normal(2, min(x.shape[1 % x.ndim], 64), 1, 1, scale=0.2).astype(np.float16)
    form = g.choose_option(
        [
            ops.identity,
            ops.sigmoid,
            ops.gelu,
            lambda v: ops.softmax(v, axis),
            lambda v: ops.mean(v, axis),
            lambda v: ops.concat([v, v * v], axis),
            lambda v: assume_true(x.is_fixed(-1)) or ops.linear(v, weight),
            lambda v: (
                assume_true(x.ndim == 4 and x.is_fixed(1)) or ops.relu(ops.conv2d(v, filters))
            ),
            lambda v: assume_true(x.ndim == 4) or ops.max_pool2d(v, 2),
        ]
    )
    return lambda v: form(ops.tanh(v).astype("float16"))


#: Sequences of steps that mgekit or ONNX Runtime may fuse.
MOTIFS = [
    (sample_pad, sample_pool),
    (sample_pad, sample_conv, sample_pool),
    (sample_conv, sample_batch_norm, sample_unary),
    (sample_conv, sample_constant_op, sample_constant_op, sample_decomposed_activation),
    (sample_conv, sample_binary, sample_constant_op, sample_unary),
    (sample_conv, sample_pool, sample_batch_norm, sample_conv),
    (sample_conv, sample_concat, sample_resize, sample_conv),
    (sample_conv, sample_reduction, sample_conv, sample_binary),
    (sample_conv, sample_transpose, sample_constant_op),
    (sample_linear, sample_constant_op, sample_decomposed_activation),
    (sample_constant_op, sample_linear, sample_constant_op),
    (sample_norm, sample_constant_op, sample_constant_op),
    (sample_transpose, sample_matmul, sample_constant_op),
    (sample_transpose, sample_linear, sample_transpose),
    (sample_transpose, sample_constant_op, sample_transpose),
    (sample_transpose, sample_reduction, sample_reduction),
    (sample_transpose, sample_softmax, sample_transpose),
    (sample_transpose, sample_indexing, sample_pad),
    (sample_reshape, sample_constant_op, sample_reshape),
    (sample_reshape, sample_transpose, sample_reshape, sample_split),
    (sample_reshape, sample_linear, sample_reshape),
    (sample_decomposed_activation, sample_decomposed_activation),
    (sample_indexing, sample_indexing, sample_concat),
]
