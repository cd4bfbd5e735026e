"""Random networks whose constants, windows, crops and index arithmetic come from a dimension.

Each is built at the old shape, resized, and compared with the one built at the new shape.

python tests/support/resizing_values.py FIRST COUNT [READING]
"""

import math

import numpy as np

import mgekit
import resizing
from mgekit import Model, ops


def build_convolution(net, x):
    return net.build_conv(x, net.choose_option(2, 3, 4), 3, net.choose_option(1, 1, 2))


def build_hard_swish(net, x):
    return x * ops.clip(x + 3, 0, 6) / 6


def build_fixed_pooling(net, x):
    return ops.max_pool2d(x, 2, 2) if net.choose_option(True, False) else ops.avg_pool2d(x, 3, 1, 1)


def build_fixed_border(net, x):
    padded = ops.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1)))
    return net.choose_option(padded, x[:, :, 1:-1, 1:-1])


def build_flattened_softmax(net, x):
    n, c, h, w = x.shape
    return ops.softmax(x.reshape(n, c, h * w), 2).reshape(n, c, h, w) + x


def build_mean_subtraction(net, x):
    n, _, h, w = x.shape
    axes, count = net.choose_option(((2, 3), h * w), (3, w), (2, h), ((0, 2, 3), n * h * w))
    total = ops.sum(x, axes, keepdims=True)
    return x - net.choose_option(total / count, total * (1 / count))


def build_variance_scaling(net, x):
    _, _, h, w = x.shape
    return x / ops.sqrt(ops.sum(x * x, (2, 3), keepdims=True) / (h * w - 1) + 0.1)


def build_flow_normalization(net, x):
    _, _, h, w = x.shape
    return x * net.choose_option(2 / (w - 1), 1 / h, float(w), 1 / math.sqrt(h * w))


def build_position_ramp(net, x):
    w = x.shape[3]
    return x + ops.linspace(0, w - 1, w) / net.choose_option(w, w - 1, (w - 1) / 2)


def build_global_gate(net, x):
    window = net.choose_option(x.shape[2:], (1, x.shape[3]), (x.shape[2], 1))
    return x * ops.sigmoid(net.choose_option(ops.avg_pool2d, ops.max_pool2d)(x, window, window))


def build_crop(net, x):
    _, _, h, w = x.shape
    rows, columns = net.choose_option(
        (slice(h // 4, h - h // 4), slice(w // 4, w - w // 4)),
        (slice(h // 2), slice(None)),
        (slice(None), slice(-(w // 2), None)),
        (slice(h - 1), slice(w - 2)),
    )
    return x[:, :, rows, columns]


def build_roll(net, x):
    half = x.shape[3] // 2
    return ops.concat([x[:, :, :, half:], x[:, :, :, :half]], 3)


def build_aligning_padding(net, x):
    _, _, h, w = x.shape
    multiple = net.choose_option(4, 8)
    return ops.pad(x, ((0, 0), (0, 0), (0, -h % multiple), (0, -w % multiple)))


def build_identity_head(net, x):
    return x


def build_mean_head(net, x):
    return ops.mean(x, (2, 3))


def build_keypoint_head(net, x):
    n, c, h, w = x.shape
    indices = ops.argmax(x.reshape(n, c, net.choose_option(-1, h * w)), 2)
    rows, columns = (indices // w).astype("float32"), (indices % w).astype("float32")
    return ops.concat(net.choose_option([rows, columns], [rows / h, columns * (256 / w)]), 1)


def build_gram_head(net, x):
    n, c, h, w = x.shape
    features = x.reshape(n, c, h * w)
    return features @ features.transpose(0, 2, 1) / net.choose_option(c * h * w, h * w)


def build_box_head(net, x):
    _, _, h, w = x.shape
    boxes = ops.sigmoid(ops.mean(net.build_conv(x, 4), (2, 3)))
    return boxes * np.array([w, h, w, h], "float32")


def build_pyramid_head(net, x):
    window = (x.shape[2] // 2, x.shape[3] // 2)
    return ops.avg_pool2d(x, window, window)


def build_center_head(net, x):
    _, _, h, w = x.shape
    return net.choose_option(x[:, :, h // 2, w // 2], x[:, :, np.array([0, h // 2, h - 1])])


#: The first five have no constant that comes from a dimension, so they detect false rejections.
LAYERS = [
    build_convolution,
    build_hard_swish,
    build_fixed_pooling,
    build_fixed_border,
    build_flattened_softmax,
    build_mean_subtraction,
    build_variance_scaling,
    build_flow_normalization,
    build_position_ramp,
    build_global_gate,
    build_crop,
    build_roll,
    build_aligning_padding,
]
HEADS = [
    build_identity_head,
    build_identity_head,
    build_mean_head,
    build_mean_head,
    build_keypoint_head,
    build_gram_head,
    build_box_head,
    build_pyramid_head,
    build_center_head,
]


def build_network(seed, shape):
    net = resizing.RandomNetworkBuilder(seed, has_computed_shapes=False)
    x = ops.input("x", "float32", shape)
    for _ in range(net.choose_option(1, 2, 3)):
        x = net.choose_option(*LAYERS, *LAYERS[:5])(net, x)
    return Model(net.choose_option(*HEADS)(net, x))


def generate_case(seed):
    """A network, an input of another shape, and the output of the network built for that shape."""
    rng = np.random.default_rng(seed)
    sides = [7, 8, 10, 12, 14, 16, 20, 24, 28, 32]
    while True:
        n, h, w = int(rng.choice([1, 2])), *map(int, rng.choice(sides, 2))
        old = (n, 3, h, h if rng.random() < 0.3 else w)
        new = (int(rng.choice([n, 3])), 3, *map(int, rng.choice(sides, 2)))
        network_seed, x = rng.integers(2**32), rng.standard_normal(new).astype("float32")
        try:
            if old != new:
                expected = resizing.run_model(build_network(network_seed, new), x)
                return build_network(network_seed, old), x, expected
        except (mgekit.MgekitError, ZeroDivisionError):
            continue  # the network itself does not accept these shapes


if __name__ == "__main__":
    resizing.report_outcomes(generate_case)
