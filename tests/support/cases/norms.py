"""Softmax and the normalizations, with their backward operators."""

import math

from harness import case
from mgekit import ops, params
from mgekit.graph.nodes import Operator, apply

POSITIVE = {"low": 0.2, "high": 2}


@case(gradient=True)
def build_softmax_case(t):
    x = t.input(t.shape(), t.choice("float32", "float32", "float16"), -4, 4)
    return apply("Softmax", [x], params.Softmax(t.int(-x.ndim, x.ndim - 1)))


@case(gradient=True)
def build_softmax_backward_case(t):
    shape = t.shape()
    param = params.Softmax(t.int(-len(shape), len(shape) - 1))
    return apply("SoftmaxBackward", [t.input(shape), t.input(shape)], param)


@case(gradient=True)
def build_softmax_relatives_case(t):
    x = t.input(t.shape(3), low=-9, high=9)
    axis = t.choice(0, 1, -1, (0, 2))
    return [ops.softmax(x, axis), ops.logsoftmax(x, axis), ops.logsumexp(x, axis, t.bool())]


def draw_norm_spec(t, type):
    """The shapes of x, of the weight and of a statistic, and the param."""
    affine, eps = t.bool(), t.choice(1e-3, 0.1)
    shape = t.shape(t.int(2, 4), low=2, high=4)
    if type == "LayerNorm":
        start = t.int(1, len(shape) - 1)
        param = params.LayerNorm(affine, eps, len(shape) - start, math.prod(shape[start:]))
        return shape, shape[start:], shape[:start], param
    if type == "GeneralNorm":
        start = t.int(0, len(shape) - 1)
        end = t.int(start + 1, len(shape) - (start == 0))  # MegEngine fails on all axes at once
        param = params.GeneralNorm(affine, eps, start, end)
        return shape, shape[start:end], shape[:start] + shape[end:] or (1,), param
    n, groups = t.int(1, 3), t.int(1, 3)
    channels = groups * t.int(1, 3)
    statistic = (n, groups if type == "GroupNorm" else channels)
    shape = (n, channels, t.int(1, 3), t.int(2, 4))
    return shape, (channels,), statistic, params.GroupNorm(affine, eps, groups)


def add_norm_cases(type, name):
    def build_forward(t, dtype="float32"):
        shape, weight, _, param = draw_norm_spec(t, type)
        create_tensor = t.choice(t.input, t.constant)
        weights = [create_tensor(weight, dtype) for _ in range(2 * param.affine)]
        return list(Operator(type, [t.input(shape, dtype), *weights], [param]).outputs)

    def build_backward(t):
        shape, weight, statistic, param = draw_norm_spec(t, type)
        inputs = [t.input(shape), t.input(shape), *[t.input(weight) for _ in range(param.affine)]]
        inputs += [t.input(statistic), t.input(statistic, **POSITIVE)]
        return list(Operator(f"{type}Backward", inputs, [param]).outputs)

    case(name, gradient=True)(build_forward)
    # MegEngine rounds the mean to float16 before it takes the variance.
    case(f"{name}_half", tolerance=2e-2)(lambda t: build_forward(t, "float16"))
    case(f"{name}_backward", gradient=True)(build_backward)


for _kind in ("Layer", "General", "Group", "Instance"):
    add_norm_cases(f"{_kind}Norm", f"{_kind.lower()}_norm")


@case(gradient=True)
def build_norm_builders_case(t):
    x = t.input((t.int(2, 3), 4, *t.shape(3, low=2, high=3)[: t.int(1, 3)]))
    last = x.shape[t.int(0, x.ndim - 1) :]
    weight, bias = t.choice(t.input((4,)), None), t.choice(t.array((4,)), None)
    return [
        ops.layer_norm(x, last, weight=t.array(last), eps=0.01),
        ops.group_norm(x, 2, True, weight, bias, eps=0.01),
        ops.instance_norm(x, True, weight, bias, eps=0.01),
        ops.batch_norm(x, t.array((4,)), t.array((4,), **POSITIVE), weight, bias),
        ops.batch_norm(x, weight=weight, bias=bias, training=True, eps=0.01),
    ]


def draw_batch_norm_spec(t, mode):
    _, c, h, w = shape = t.shape(4, low=2, high=4)
    layout = t.choice("DIM_1C11", "DIM_1CHW", "DIM_111C")
    weight = {"DIM_1C11": (1, c, 1, 1), "DIM_1CHW": (1, c, h, w), "DIM_111C": (1, 1, 1, w)}[layout]
    return shape, weight, params.BN(layout, mode, t.choice(1e-2, 0.1), t.choice(0.1, 1.0))


@case(gradient=True)
def build_batch_norm_inference_case(t):
    shape, weight, param = draw_batch_norm_spec(t, "INFERENCE")
    create_tensor = t.choice(t.input, t.constant)
    inputs = [t.input(shape, t.choice("float32", "float32", "float16"))]
    inputs += [
        create_tensor(weight),
        create_tensor(weight),
        create_tensor(weight),
        create_tensor(weight, **POSITIVE),
    ]
    return Operator("BatchNorm", inputs, [param]).outputs[-1]


@case(gradient=True)
def build_batch_norm_training_case(t):
    shape, weight, param = draw_batch_norm_spec(t, "TRAINING")
    inputs = [t.input(shape), t.input(weight), t.constant(weight)]
    mean, rstd, _, y = Operator("BatchNorm", inputs, [param]).outputs
    return [mean, rstd, y]


@case()
def build_batch_norm_running_case(t):
    shape, weight, param = draw_batch_norm_spec(t, "TRAINING")
    running = [ops.parameter(t.array(weight, **POSITIVE), name) for name in ("mean", "variance")]
    inputs = [t.input(shape), t.input(weight), t.constant(weight), *running]
    *statistics, _, y = Operator("BatchNorm", inputs, [param]).outputs
    return [*statistics, y]


@case(gradient=True)
def build_batch_norm_backward_case(t):
    shape, weight, param = draw_batch_norm_spec(t, "TRAINING")
    x, scale = t.input(shape), t.input(weight)
    mean, rstd, reserve, _ = Operator("BatchNorm", [x, scale, t.constant(weight)], [param]).outputs
    inputs = [x, t.input(shape), mean, rstd, scale, reserve]
    return list(Operator("BatchNormBackward", inputs, [param]).outputs)
