"""Random networks built twice, with hard-coded and with computed shapes, to test `with_shapes`.

python tests/support/resizing.py FIRST COUNT [READING]
"""

import sys
import warnings
from collections import Counter

import numpy as np

import mgekit
from mgekit import Model, ops

LAYERS = []


def register_layer(function):
    LAYERS.append(function)
    return function


class RandomNetworkBuilder:
    """Generates the same layers and weights whether the shapes are hard-coded or computed."""

    def __init__(self, seed, has_computed_shapes):
        self.rng, self.has_computed_shapes = np.random.default_rng(seed), has_computed_shapes

    def choose_option(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def get_dims(self, x):
        """Batch, channels, height and width. The channel count is an int in both forms."""
        return [
            ops.shape_of(x, k) if self.has_computed_shapes and k != 1 else x.shape[k]
            for k in range(4)
        ]

    def create_weight(self, *shape):
        return (self.rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype("float32")

    def build_conv(self, x, channels=None, kernel=1, stride=1):
        channels = channels or self.choose_option(1, 2, 4, 6, x.shape[3], x.shape[2])
        weight = self.create_weight(channels, x.shape[1], kernel, kernel)
        y = ops.conv2d(x, weight, stride=stride, padding=kernel // 2)
        return ops.tanh(y + self.create_weight(1, channels, 1, 1))

    def build_linear(self, x, count):
        """A linear layer as MegEngine dumps it: a reshape to a matrix, a product and a reshape."""
        lead = [
            ops.shape_of(x, k) if self.has_computed_shapes else x.shape[k]
            for k in range(x.ndim - 1)
        ]
        rows = self.choose_option(-1, np.prod(np.array(lead, object)))
        y = x.reshape(rows, x.shape[-1]) @ self.create_weight(x.shape[-1], count)
        return y.reshape(*lead, count)

    def build_resize(self, x, size):
        mode, corners = self.choose_option(
            ("nearest", None), ("bilinear", None), ("bilinear", True)
        )
        if (
            corners and not self.has_computed_shapes
        ):  # a dump stores the warp's matrix as a constant
            matrix = ops.interpolate(x, size, align_corners=True).owner.inputs[1].value
            return ops.warp_perspective(x, matrix, size)
        return ops.interpolate(x, size, mode=mode, align_corners=corners)


@register_layer
def build_convolution(net, x):
    return net.build_conv(x, kernel=net.choose_option(1, 3), stride=net.choose_option(1, 1, 2))


@register_layer
def build_channel_shuffle(net, x):
    x = net.build_conv(x, net.choose_option(2, 4, 6))
    n, c, h, w = net.get_dims(x)
    if net.choose_option(True, False):
        y = x.reshape(n, 2, c // 2, h, w).transpose(0, 2, 1, 3, 4).reshape(n, c, h, w)
    else:
        y = x.reshape(n * c // 2, 2, h * w).transpose(1, 0, 2).reshape(2, -1, c // 2, h, w)
        y = ops.concat([y[0], y[1]], 1)
    return net.build_conv(y, kernel=3)


@register_layer
def build_skip_connection(net, x):
    deep = net.build_conv(x, x.shape[1], 3, 2)
    up = net.build_resize(deep, net.get_dims(x)[2:])
    return up + x if net.choose_option(True, False) else ops.concat([up, net.build_conv(x)], 1)


@register_layer
def build_global_context(net, x):
    n, _, h, w = net.get_dims(x)
    pooled = net.build_conv(ops.mean(x, (2, 3), keepdims=True))
    if net.choose_option(True, False):
        return ops.concat([ops.interpolate(pooled, [h, w]), x], 1)
    return ops.concat([x, ops.broadcast_to(pooled, [n, pooled.shape[1], h, w])], 1)


@register_layer
def build_squeeze_excitation(net, x):
    n, c, _, _ = net.get_dims(x)
    pooled = ops.adaptive_avg_pool2d(x, 1).reshape(net.choose_option((n, c), (n, -1), (-1, c)))
    return x * ops.sigmoid(pooled @ net.create_weight(c, c)).reshape(n, c, 1, 1)


@register_layer
def build_attention(net, x):
    x = net.build_conv(x, 4)
    (n, c, h, w), heads = net.get_dims(x), net.choose_option(1, 2)
    tokens = x.reshape(n, c, net.choose_option(-1, h * w)).transpose(0, 2, 1)
    q, k, v = (
        net.build_linear(tokens, c)
        .reshape(n, h * w, heads, c // heads)
        .transpose(0, 2, 1, 3)
        .reshape(n * heads, h * w, c // heads)
        for _ in range(3)
    )
    y = ops.softmax(q @ k.transpose(0, 2, 1), 2) @ v
    y = y.reshape(n, heads, h * w, c // heads).transpose(0, 2, 1, 3).reshape(n, h * w, c)
    return (y + tokens).transpose(0, 2, 1).reshape(n, c, h, w)


@register_layer
def build_class_token(net, x):
    n, c, h, w = net.get_dims(x)
    token = net.create_weight(1, 1, c)
    # Constant folding turns the broadcast token into a constant.
    token = (
        ops.broadcast_to(token, [n, 1, c]) if net.has_computed_shapes else np.repeat(token, n, 0)
    )
    tokens = ops.concat([token, x.reshape(n, c, h * w).transpose(0, 2, 1)], 1)
    tokens = net.build_linear(ops.softmax(tokens, 1), c)
    return tokens[:, 1:].transpose(0, 2, 1).reshape(n, c, h, w) + x


@register_layer
def build_window_partition(net, x):
    n, c, h, w = net.get_dims(x)
    y = x.transpose(0, 2, 3, 1).reshape(net.choose_option(n, -1), h // 2, 2, w // 2, 2, c)
    y = y.transpose(0, 1, 3, 2, 4, 5).reshape(-1, 4, c)
    y = ops.softmax(y + net.create_weight(4, c), 1)
    return y.reshape(n, h // 2, w // 2, 2, 2, c).transpose(0, 5, 1, 3, 2, 4).reshape(n, c, h, w)


@register_layer
def build_row_mixer(net, x):
    n, c, h, w = net.get_dims(x)
    y = ops.softmax(x.transpose(0, 2, 3, 1).reshape(n * h, w, c), 1)
    return net.build_linear(y, c).reshape(n, h, w, c).transpose(0, 3, 1, 2) + x


@register_layer
def build_pixel_unshuffle(net, x):
    n, c, h, w = net.get_dims(x)
    y = x.reshape(n, c, h // 2, 2, w // 2, 2).transpose(0, 1, 3, 5, 2, 4)
    return net.build_conv(y.reshape(n, c * 4, h // 2, w // 2))


@register_layer
def build_pixel_shuffle(net, x):
    n, _, h, w = net.get_dims(x)
    y = net.build_conv(x, 8).reshape(n, 2, 2, 2, h, w).transpose(0, 1, 4, 2, 5, 3)
    return net.build_conv(y.reshape(n, 2, h * 2, w * 2), kernel=3, stride=net.choose_option(1, 2))


@register_layer
def build_initial_state(net, x):
    n, _, h, w = net.get_dims(x)
    folded = net.choose_option(True, False) and not net.has_computed_shapes
    state = np.ones((n, 2, h, w), "float32") if folded else ops.ones([n, 2, h, w])
    return net.build_conv(ops.concat([state, x], 1), kernel=3)


@register_layer
def build_coordinate_grid(net, x):
    _, _, h, w = net.get_dims(x)
    return x + ops.linspace(-1, 1, h).reshape(h, 1) + ops.sin(ops.linspace(0, w - 1, w))


@register_layer
def build_cropped_upsampling(net, x):
    _, c, h, w = net.get_dims(x)
    up = ops.conv_transpose2d(net.build_conv(x, c, 3, 2), net.create_weight(c, c, 3, 3), stride=2)
    return up[:, :, :h, :w] + x


@register_layer
def build_padded_transposed_conv(net, x):
    c = x.shape[1]
    y = ops.conv_transpose2d(
        x, net.create_weight(c, 2, 3, 3), stride=2, padding=1, output_padding=1
    )
    if not net.has_computed_shapes and len(y.owner.inputs) == 3:
        y = y.owner.copy([*y.owner.inputs[:2], ops.zeros(y.shape)]).output
    return net.build_conv(y, stride=2)


@register_layer
def build_siamese_pair(net, x):
    n = net.get_dims(x)[0]
    both = net.build_conv(ops.concat([x, -x], 0))
    if net.has_computed_shapes:
        return both[:n] * both[n:]
    first = ops.split(both, [n], 0)[0]
    parts = first.owner.copy([both, ops.constant([n]), ops.constant([n])]).outputs
    return parts[0] * parts[1]


def build_identity_head(net, x, image):
    return x


def build_classifier_head(net, x, image):
    n, c, _, _ = net.get_dims(x)
    return ops.adaptive_avg_pool2d(x, 1).reshape(
        net.choose_option((n, -1), (-1, c))
    ) @ net.create_weight(c, 3)


def build_feature_head(net, x, image):
    n, c, h, w = net.get_dims(x)
    return x.reshape(net.choose_option((n, -1), (-1, c * h * w), (n, c, h * w), (n, c * h * w)))


def build_box_head(net, x, image):
    n = net.get_dims(x)[0]
    levels = [net.build_conv(x, 4), net.build_conv(x, 4, 3, 2)]
    return ops.concat([y.transpose(0, 2, 3, 1).reshape(n, -1, 2) for y in levels], 1)


def build_mask_head(net, x, image):
    return net.build_resize(net.build_conv(x), net.get_dims(image)[2:])


def build_upsampling_head(net, x, image):
    _, _, h, w = net.get_dims(x)
    return net.build_resize(x, net.choose_option([h * 2, w * 2], [4, 4], [6, 8]))


HEADS = [
    build_identity_head,
    build_classifier_head,
    build_classifier_head,
    build_feature_head,
    build_feature_head,
    build_box_head,
    build_box_head,
    build_mask_head,
    build_mask_head,
    build_upsampling_head,
]


def build_network(seed, shape, has_computed_shapes):
    net = RandomNetworkBuilder(seed, has_computed_shapes)
    x = image = ops.input("x", "float32", shape)
    for _ in range(net.choose_option(1, 2, 3, 4)):
        x = net.choose_option(*LAYERS)(net, x)
    return Model(net.choose_option(*HEADS)(net, x, image))


def generate_ambiguous_shapes(rng):
    """Old and new shapes with coincidences: squares, equal areas, 1s, channels equal to width."""
    sides = [1, 2, 3, 4, 4, 6, 6, 8, 8, 12]
    n, h, w = rng.choice([1, 1, 2, 4]), rng.choice(sides), rng.choice(sides)
    w = h if rng.random() < 0.3 else w
    c = rng.choice([1, 3, w])
    swapped = (w, h) if h != w else (2 * h, max(w // 2, 1))
    others = [(h, w), swapped, rng.choice(sides, 2), (2 * h, 2 * w), (h + 1, w + 3), (h + 2, w)]
    new = (rng.choice([n, n, 1, 2, 3]), c, *others[rng.integers(len(others))])
    return tuple(map(int, (n, c, h, w))), tuple(map(int, new))


def run_model(model, x):
    return mgekit.Session(model, backend="numpy").run({"x": x})[0]


def generate_case(seed):
    """A network with hard-coded shapes, an input of another shape, and the expected output."""
    rng = np.random.default_rng(seed)
    while True:
        (old, new), network_seed = generate_ambiguous_shapes(rng), rng.integers(2**32)
        x = rng.standard_normal(new).astype("float32")
        try:
            if old != new:
                return (
                    build_network(network_seed, old, False),
                    x,
                    run_model(build_network(network_seed, old, True), x),
                )
        except mgekit.MgekitError:
            continue  # the network itself does not accept these shapes


def classify_outcome(case, reading=None):
    """One of "correct", "rejected", "incorrect with a warning" and "incorrect"."""
    model, x, expected = case
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        try:
            readings = {"*": reading} if reading else None
            resized = mgekit.with_shapes(model, {"x": x.shape}, readings=readings)
        except mgekit.GraphError:
            return "rejected"
    actual = run_model(resized, x)
    if actual.shape == expected.shape and np.allclose(actual, expected, 1e-4, 1e-4):
        return "correct"
    return "incorrect with a warning" if caught_warnings else "incorrect"


def report_outcomes(generate):
    """Print the outcomes of the seeds on the command line, and return their fractions."""
    first, count, *reading = sys.argv[1:]
    seeds = range(int(first), int(first) + int(count))
    outcomes = {seed: classify_outcome(generate(seed), *reading) for seed in seeds}
    counts = Counter(outcomes.values())
    print(dict(counts), "incorrect:", [seed for seed in outcomes if outcomes[seed] == "incorrect"])
    return Counter({outcome: n / len(seeds) for outcome, n in counts.items()})


if __name__ == "__main__":
    fractions = report_outcomes(generate_case)
    min_correct = 0.85 if sys.argv[3:] else 0.45
    sys.exit(fractions["incorrect"] > 0 or fractions["correct"] < min_correct)
