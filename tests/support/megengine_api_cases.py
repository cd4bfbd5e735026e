"""Calls of MegEngine's Python API with seeded random arguments, one or more for each name.

The same file runs on the compatibility layer and, under Python 3.10, on real MegEngine. A key is
the name that its case covers, optionally followed by a space and a qualifier. It seeds the case.
"""

# ruff: noqa: B008, SIM905  (loops over names bind each case's function as a default)
import operator
import zlib
from functools import partial

import numpy as np

BORDERS = "replicate", "reflect", "reflect_101", "wrap", "constant"
ELEMWISE_METHODS = "add", "mul", "sub", "max", "fuse_add_relu", "fuse_add_sigmoid"


class ArgumentGenerator:
    """Draws random arguments. `n`, `c`, `h` and `w` are dimensions that a case can reuse."""

    def __init__(self, mge, key, seed):
        self.mge, self.rng = mge, np.random.RandomState(zlib.crc32(f"{key} {seed}".encode()))
        self.n, self.c, self.h, self.w = (
            self.draw_int(*r) for r in [(2, 3), (2, 4), (5, 8), (5, 8)]
        )

    def draw_int(self, low, high):
        return int(self.rng.randint(low, high + 1))

    def draw_choice(self, *options):
        return options[self.rng.randint(len(options))]

    def draw_bool(self):
        return self.draw_choice(False, True)

    def draw_spatial_size(self, low, high, count=2):
        return self.draw_choice(
            self.draw_int(low, high), tuple(self.draw_int(low, high) for _ in range(count))
        )

    def draw_floats(self, *shape, low=-2, high=2):
        return self.mge.Tensor(np.asarray(self.rng.uniform(low, high, shape), "float32"))

    def draw_ints(self, *shape, low=0, high=4, dtype="int32"):
        return self.mge.Tensor(np.asarray(self.rng.randint(low, high + 1, shape), dtype))

    def draw_bools(self, *shape):
        return self.draw_ints(*shape, high=1, dtype="bool")

    def draw_image(self):
        return self.draw_floats(self.n, self.c, self.h, self.w)

    def draw_matrix(self):
        return self.draw_floats(self.h, self.w)

    def draw_shape(self):
        """One of several shapes that broadcast together, of rank 0 to 3."""
        return self.draw_choice((), (1,), (self.w,), (self.c, 1), (self.n, self.c, self.w))

    def draw_float_tensor(self, low=-2, high=2):
        return self.draw_floats(*self.draw_shape(), low=low, high=high)

    def draw_numeric_tensor(self, low=1, high=4):
        """A tensor of any shape and numeric dtype."""
        dtype = self.draw_choice("float32", "float32", "int32", "int8", "uint8", "int16", "float16")
        return self.draw_ints(*self.draw_shape(), low=low, high=high, dtype=dtype)

    def draw_operand(self):
        return self.draw_choice(self.draw_numeric_tensor(), self.draw_numeric_tensor(), 2, 1.5)

    def draw_axes(self):
        return self.draw_choice(None, 0, 1, -1, (0, 2), [1, 3])

    def draw_rois(self):
        corners = self.rng.uniform([0, 0, 3, 3], [2, 2, 5, 5], (3, 4))
        return self.mge.Tensor(np.c_[self.rng.randint(0, 2, 3), corners].astype("float32"))

    def randomize_weights(self, layer):
        """Load random weights into `layer`, and return it in eval mode."""
        state = sorted(layer.state_dict().items())
        ranges = {key: (0.5, 1.5) if key.endswith("var") else (-0.7, 0.7) for key, _ in state}
        values = {k: np.asarray(self.rng.uniform(*ranges[k], x.shape), x.dtype) for k, x in state}
        layer.load_state_dict(values)
        layer.eval()
        return layer

    def run_layer(self, layer, *args, training=False, **kwargs):
        """Return the outputs of `layer`, and its state with a checksum of each key."""
        self.randomize_weights(layer).train(training)
        results = layer(*args, **kwargs)
        state = sorted(layer.state_dict().items())
        return results, [(np.uint32(zlib.crc32(key.encode())), x) for key, x in state]


def build_elemwise_cases(gen, F, M):
    cases = {}
    for name in "abs ceil cos cosh exp expm1 floor neg round sign sin sinh square tan".split():
        cases[name] = lambda f=getattr(F, name): (
            f(gen.draw_float_tensor(-1.3, 1.3)),
            f(gen.draw_ints(3)),
        )
    for name in "asinh atan tanh relu relu6 sigmoid logsigmoid hsigmoid hswish silu".split():
        cases[name] = lambda f=getattr(F, name): f(gen.draw_float_tensor(-7, 7))
    for name in "gelu softplus isinf isnan".split():
        cases[name] = lambda f=getattr(F, name): f(gen.draw_float_tensor(-7, 7))
    for name in "acos asin atanh log log1p sqrt".split():
        cases[name] = lambda f=getattr(F, name): f(gen.draw_float_tensor(0.1, 0.9))
    for name in "add sub mul div floor_div mod pow maximum minimum equal not_equal".split():
        cases[name] = lambda f=getattr(F, name): f(gen.draw_numeric_tensor(), gen.draw_operand())
    for name in "less less_equal greater greater_equal".split():
        cases[name] = lambda f=getattr(F, name): f(gen.draw_numeric_tensor(), gen.draw_operand())
    for name in "atan2 logaddexp prelu".split():
        cases[name] = lambda f=getattr(F, name): f(gen.draw_float_tensor(), gen.draw_float_tensor())
    for name in "logical_and logical_or logical_xor".split():
        cases[name] = lambda f=getattr(F, name): f(
            gen.draw_bools(*gen.draw_shape()), gen.draw_bools(*gen.draw_shape())
        )
    for name in "left_shift right_shift".split():
        cases[name] = lambda f=getattr(F, name): f(
            gen.draw_ints(*gen.draw_shape(), high=99), gen.draw_ints(1)
        )
    return cases | {
        "acosh": lambda: F.acosh(gen.draw_float_tensor(1.1, 4)),
        "logical_not": lambda: F.logical_not(gen.draw_bools(*gen.draw_shape())),
        "clip": lambda: F.clip(
            gen.draw_float_tensor(), *gen.draw_choice((-1, 1), (None, 0.5), (0, None))
        ),
        "leaky_relu": lambda: F.leaky_relu(gen.draw_float_tensor(), gen.draw_choice(0.01, 0.3)),
        "where": lambda: F.where(
            gen.draw_bools(gen.h, gen.w), gen.draw_matrix(), gen.draw_matrix()
        ),
        "complex": lambda: F.real(F.complex(gen.draw_matrix(), gen.draw_matrix())),
        "real": lambda: F.real(F.polar(gen.draw_matrix(), gen.draw_matrix())),
        "imag": lambda: F.imag(F.complex(gen.draw_matrix(), gen.draw_matrix())),
        "polar": lambda: F.imag(F.polar(gen.draw_matrix(), gen.draw_matrix())),
    }


def build_reduction_cases(gen, F, M):
    cases = {}
    for name in "sum prod mean min max var std".split():
        cases[name] = lambda f=getattr(F, name): f(
            gen.draw_image() * 0.2 + 1, gen.draw_axes(), gen.draw_bool()
        )
    for name in "sum mean max".split():
        cases[f"{name} dtypes"] = lambda f=getattr(F, name): f(
            gen.draw_choice(gen.draw_numeric_tensor(), gen.draw_bools(4))
        )
    for name in "argmax argmin".split():
        cases[name] = lambda f=getattr(F, name): f(
            gen.draw_image(), gen.draw_choice(None, 0, 1, -1), gen.draw_bool()
        )
    return cases | {
        "norm": lambda: F.norm(
            gen.draw_image(),
            gen.draw_choice(None, 0, 1, 3),
            gen.draw_choice(0, 1, -1),
            gen.draw_bool(),
        ),
        "normalize": lambda: F.normalize(
            gen.draw_image(), gen.draw_choice(None, 1), gen.draw_choice(1, -1)
        ),
        "argsort": lambda: F.argsort(
            gen.draw_choice(gen.draw_matrix(), gen.draw_floats(6)), gen.draw_bool()
        ),
        "sort": lambda: F.sort(
            gen.draw_choice(gen.draw_matrix(), gen.draw_floats(6)), gen.draw_bool()
        ),
        "topk": lambda: F.topk(
            gen.draw_choice(gen.draw_matrix(), gen.draw_floats(6)),
            gen.draw_int(1, 4),
            gen.draw_bool(),
        ),
        "cumsum": lambda: F.cumsum(gen.draw_image(), gen.draw_int(0, 3)),
        "dot": lambda: F.dot(gen.draw_floats(gen.w), gen.draw_floats(gen.w)),
        "matmul": lambda: F.matmul(
            gen.draw_floats(*gen.draw_choice((), (4,), (2, 4), (3, 2, 4)), 4),
            gen.draw_floats(*gen.draw_choice((), (4,), (2, 4)), 4),
        ),
        "matmul transposed": lambda: F.matmul(
            gen.draw_floats(2, 4, 3), gen.draw_floats(2, 5, 4), True, True
        ),
        "matinv": lambda: F.matinv(gen.draw_floats(2, 3, 3) * 0.2 + F.eye(3)),
        "svd": lambda: F.svd(gen.draw_matrix())[1],
        "softmax": lambda: F.softmax(
            gen.draw_floats(*[3] * gen.draw_int(1, 4)), gen.draw_choice(None, None, 0, -1, [0])
        ),
        "logsoftmax": lambda: F.logsoftmax(gen.draw_image(), gen.draw_choice(1, -1, (2, 3))),
        "logsumexp": lambda: F.logsumexp(
            gen.draw_image(), gen.draw_choice(1, -1, (2, 3)), gen.draw_bool()
        ),
        "topk_accuracy": lambda: F.metric.topk_accuracy(
            gen.draw_matrix(), gen.draw_ints(gen.h), gen.draw_choice(1, (1, 3))
        ),
    }


def build_layout_cases(gen, F, M):
    def draw_dtype():
        return gen.draw_choice("float32", "int32", "float16", np.uint8)

    return {
        "arange": lambda: F.arange(
            *gen.draw_choice([5], [2, 9, 2], [0.5, 3, 0.7], [9, 1, -3]), dtype=draw_dtype()
        ),
        "linspace": lambda: F.linspace(gen.draw_int(-3, 0), gen.draw_int(1, 5), gen.draw_int(1, 6)),
        "eye": lambda: F.eye(gen.h, gen.draw_choice(None, gen.w), dtype=draw_dtype()),
        "diag": lambda: F.diag(
            gen.draw_choice(gen.draw_matrix(), gen.draw_floats(4)), gen.draw_int(-2, 2)
        ),
        "zeros": lambda: F.zeros(gen.draw_choice(3, gen.draw_shape()), dtype=draw_dtype()),
        "ones": lambda: F.ones(gen.draw_choice(3, gen.draw_shape()), dtype=draw_dtype()),
        "full": lambda: F.full(
            gen.draw_shape(),
            gen.draw_choice(2, 2.5, True),
            dtype=gen.draw_choice(None, draw_dtype()),
        ),
        "zeros_like": lambda: F.zeros_like(gen.draw_numeric_tensor()),
        "ones_like": lambda: F.ones_like(gen.draw_numeric_tensor()),
        "full_like": lambda: F.full_like(gen.draw_numeric_tensor(), 3),
        "broadcast_to": lambda: F.broadcast_to(gen.draw_float_tensor(), (2, gen.n, gen.c, gen.w)),
        "concat": lambda: F.concat(
            [gen.draw_matrix(), gen.draw_choice(gen.draw_matrix(), gen.draw_ints(gen.h, gen.w))],
            gen.draw_int(-1, 1),
        ),
        "stack": lambda: F.stack(
            [gen.draw_matrix() for _ in range(gen.draw_int(1, 3))], gen.draw_int(0, 2)
        ),
        "split": lambda: F.split(
            gen.draw_image(), gen.draw_choice(2, 3, [1, 4]), gen.draw_choice(2, 3, -1)
        ),
        "gather": lambda: F.gather(
            gen.draw_matrix(), gen.draw_int(0, 1), gen.draw_ints(gen.h, gen.w)
        ),
        "scatter": lambda: F.scatter(
            gen.draw_matrix(), 0, gen.draw_ints(1, gen.w), gen.draw_floats(1, gen.w)
        ),
        "cond_take": lambda: F.cond_take(gen.draw_bools(gen.h, gen.w), gen.draw_matrix()),
        "copy": lambda: F.copy(gen.draw_numeric_tensor()),
        "transpose": lambda: F.transpose(gen.draw_matrix(), gen.draw_choice((1, 0), (0, "x", 1))),
        "swapaxes": lambda: F.swapaxes(gen.draw_image(), gen.draw_int(0, 3), gen.draw_int(-2, 3)),
        "reshape": lambda: F.reshape(
            gen.draw_image(), gen.draw_choice((-1,), (gen.h, -1), (1, -1, gen.w))
        ),
        "flatten": lambda: F.flatten(
            gen.draw_image(), gen.draw_int(0, 2), gen.draw_choice(-1, 2, 3)
        ),
        "expand_dims": lambda: F.expand_dims(
            gen.draw_float_tensor(), gen.draw_choice(0, -1, (0, 1))
        ),
        "squeeze": lambda: F.squeeze(
            gen.draw_floats(1, gen.draw_int(1, 2), 1), gen.draw_choice(None, 0, -1, (0, 2))
        ),
        "repeat": lambda: F.repeat(
            gen.draw_matrix(), gen.draw_int(1, 3), gen.draw_choice(None, 0, 1)
        ),
        "tile": lambda: F.tile(gen.draw_matrix(), gen.draw_choice((2,), (2, 1), (2, 1, 3))),
        "roll": lambda: F.roll(
            gen.draw_matrix(), *gen.draw_choice((2,), (-1, 0), ((1, 9), (0, 1)))
        ),
        "meshgrid": lambda: F.meshgrid(
            gen.draw_floats(2), gen.draw_floats(3), indexing=gen.draw_choice("xy", "ij")
        ),
        "pad": lambda: F.pad(
            gen.draw_image(),
            [(0, 0), (0, 1), (gen.draw_int(0, 2), 1), (2, gen.draw_int(0, 2))][
                : gen.draw_int(2, 4)
            ],
            gen.draw_choice("constant", "edge", "REPLICATE", "reflect"),
            1.5,
        ),
        "pixel_shuffle": lambda: F.pixel_shuffle(
            gen.draw_floats(*gen.draw_choice([], [2], [2, 2]), 8, 3, 2), 2
        ),
        "one_hot": lambda: F.one_hot(
            gen.draw_ints(*gen.draw_choice([3], [2, 3])), gen.draw_int(5, 7)
        ),
        "indexing_one_hot": lambda: F.indexing_one_hot(
            gen.draw_floats(5, 5, 5), gen.draw_ints(5, 5), gen.draw_int(0, 2), gen.draw_bool()
        ),
        "embedding": lambda: F.embedding(
            gen.draw_ints(*gen.draw_choice([], [3], [2, 3])), gen.draw_matrix()
        ),
        "dropout": lambda: F.dropout(
            gen.draw_float_tensor(), *gen.draw_choice((0.0, True), (0.5, False))
        ),
    }


def build_method_cases(gen, F, M):
    def apply_in_place(function, x, *others):
        alias = x
        function(x, *others)
        return alias

    def draw_index():
        basic_indices = 1, -1, (0, 1, 2, 3), (..., 2), (slice(None), slice(None, None, -1), 2)
        tensors = (
            gen.draw_ints(2, high=1),
            (..., gen.draw_ints(2), gen.draw_ints(2)),
            gen.draw_bools(gen.n, gen.c),
        )
        return gen.draw_choice(*basic_indices, *tensors, (0, slice(1, None), [0, 2]))

    cases = {}
    for name in "add sub mul truediv floordiv mod pow lshift rshift and or xor matmul".split():
        draw = {"lshift": gen.draw_ints, "rshift": gen.draw_ints, "matmul": gen.draw_floats}.get(
            name
        )
        draw = gen.draw_bools if name in ("and", "or", "xor") else draw
        first, second = (
            [partial(draw, 3, 3)] * 2 if draw else (gen.draw_numeric_tensor, gen.draw_operand)
        )
        for special in f"__{name}__", f"__r{name}__":
            cases[special] = lambda s=special, a=first, b=second: getattr(a(), s)(b())
        function = getattr(operator, f"__i{name}__")
        cases[f"__i{name}__"] = lambda f=function, a=first, b=second: apply_in_place(f, a(), b())
    for name in "lt le gt ge eq ne".split():
        cases[f"__{name}__"] = lambda f=getattr(operator, name): f(
            gen.draw_numeric_tensor(), gen.draw_operand()
        )
    for name in "neg pos abs round floor ceil".split():
        cases[f"__{name}__"] = lambda s=f"__{name}__": getattr(gen.draw_float_tensor(), s)()
    for name in "sum prod mean min max".split():
        cases[name] = lambda s=name: getattr(gen.draw_image() * 0.2 + 1, s)(
            gen.draw_axes(), gen.draw_bool()
        )
    cases |= {
        "__invert__": lambda: ~gen.draw_bools(*gen.draw_shape()),
        "__getitem__": lambda: [gen.draw_image()[draw_index()] for _ in range(4)],
        "__setitem__": lambda: [
            apply_in_place(operator.setitem, gen.draw_image(), draw_index(), 7) for _ in range(4)
        ],
        "__new__": lambda: gen.mge.Tensor(
            gen.draw_choice(gen.draw_numeric_tensor(), 2, [1.5], np.arange(3), True)
        ),
        "astype": lambda: (gen.draw_float_tensor() * 9).astype(
            gen.draw_choice("int32", "float16", "bool", np.int8)
        ),
        "reshape": lambda: gen.draw_image().reshape(gen.h, -1),
        "transpose": lambda: (gen.draw_image().transpose(0, 2, 3, 1), gen.draw_matrix().T),
        "flatten": lambda: gen.draw_float_tensor().flatten(),
        "_broadcast": lambda: gen.draw_float_tensor()._broadcast(gen.n, gen.c, gen.w),
        "detach": lambda: gen.draw_numeric_tensor().detach(),
    }
    return {f"Tensor.{name}": case for name, case in cases.items()}


def build_convolution_cases(gen, F, M):
    def draw_window(count=2):
        draw_value = partial(gen.draw_spatial_size, count=count) if count > 1 else gen.draw_int
        return {
            "stride": draw_value(1, 2),
            "padding": draw_value(0, 2),
            "dilation": draw_value(1, 2),
        }

    def run_conv(function, rank, grouped=True):
        groups = gen.draw_int(1, 2) if grouped else 1
        weight = gen.draw_floats(*[groups] * (groups > 1), 3, 3, *[gen.draw_int(2, 3)] * rank)
        bias = gen.draw_choice(None, gen.draw_floats(1, 3 * groups, *[1] * rank))
        return function(
            gen.draw_floats(2, 3 * groups, *[6] * rank),
            weight,
            bias,
            groups=groups,
            **draw_window(rank),
        )

    def run_conv_layer(cls, rank=2, **options):
        conv_layer = cls(
            4,
            6,
            gen.draw_int(2, 3),
            groups=gen.draw_int(1, 2),
            bias=gen.draw_bool(),
            **draw_window(rank),
            **options,
        )
        training = hasattr(conv_layer, "bn") and gen.draw_bool()
        return gen.run_layer(conv_layer, gen.draw_floats(2, 4, *[6] * rank), training=training)

    def draw_deformation():
        return gen.draw_floats(2, 18, 4, 4), gen.draw_floats(2, 9, 4, 4, low=0, high=1)

    def draw_regions():
        return gen.draw_ints(2, 6, 6, high=1), gen.draw_ints(2, 4, 4, high=1)

    def draw_pooling_window():
        return (
            gen.draw_spatial_size(2, 3),
            gen.draw_choice(None, gen.draw_spatial_size(1, 2)),
            gen.draw_spatial_size(0, 1),
        )

    def draw_average_mode():
        return gen.draw_choice("average", "average_count_exclude_padding")

    def draw_padding_mode():
        return {"padding_mode": gen.draw_choice("zeros", "reflect", "replicate")}

    def draw_patches():
        return gen.draw_floats(2, 3, 3, 3, 2, 2), (6, 6), 2, 0, 2

    draw_input = partial(gen.draw_floats, 2, 4, 6, 6)
    return {
        "conv1d": lambda: run_conv(F.conv1d, 1, grouped=False),
        "conv2d": lambda: run_conv(F.conv2d, 2),
        "conv3d": lambda: run_conv(F.conv3d, 3),
        "conv_transpose2d": lambda: run_conv(F.conv_transpose2d, 2),
        "conv_transpose2d padded": lambda: gen.run_layer(
            M.ConvTranspose2d(
                4, 2, 3, 2, gen.draw_spatial_size(0, 1), gen.draw_choice(1, (0, 1), (1, 0))
            ),
            draw_input(),
        ),
        "conv_transpose3d": lambda: run_conv(F.conv_transpose3d, 3, grouped=False),
        "deformable_conv2d": lambda: F.deformable_conv2d(
            draw_input(), gen.draw_floats(3, 4, 3, 3), *draw_deformation()
        ),
        "local_conv2d": lambda: F.local_conv2d(draw_input(), gen.draw_floats(2, 4, 4, 2, 3, 3, 2)),
        "region_restricted_conv": lambda: F.region_restricted_conv(
            draw_input(), gen.draw_floats(4, 1, 1, 3, 3), *draw_regions(), groups=4
        ),
        "linear": lambda: F.linear(
            gen.draw_floats(*gen.draw_choice([], [2], [2, 3]), gen.w),
            gen.draw_matrix(),
            gen.draw_choice(None, gen.draw_floats(gen.h)),
        ),
        "max_pool2d": lambda: F.max_pool2d(gen.draw_image(), *draw_pooling_window()),
        "avg_pool2d": lambda: F.avg_pool2d(
            gen.draw_image(), *draw_pooling_window(), draw_average_mode()
        ),
        "adaptive_max_pool2d": lambda: F.adaptive_max_pool2d(
            gen.draw_image(), gen.draw_spatial_size(1, 4)
        ),
        "adaptive_avg_pool2d": lambda: F.adaptive_avg_pool2d(
            gen.draw_image(), gen.draw_spatial_size(1, 4)
        ),
        "sliding_window": lambda: F.sliding_window(
            gen.draw_image(), gen.draw_spatial_size(1, 3), **draw_window()
        ),
        "sliding_window_transpose": lambda: F.sliding_window_transpose(*draw_patches()),
        "M.Conv1d": lambda: gen.run_layer(
            M.Conv1d(4, 3, 3, **draw_window(1), **draw_padding_mode()), gen.draw_floats(2, 4, 9)
        ),
        "M.Conv2d": lambda: run_conv_layer(M.Conv2d, **draw_padding_mode()),
        "M.ConvRelu2d": lambda: run_conv_layer(M.ConvRelu2d, **draw_padding_mode()),
        "M.ConvBn2d": lambda: run_conv_layer(
            M.ConvBn2d, affine=gen.draw_bool(), **draw_padding_mode()
        ),
        "M.ConvBnRelu2d": lambda: run_conv_layer(M.ConvBnRelu2d, eps=0.01),
        "M.Conv3d": lambda: run_conv_layer(M.Conv3d, 3),
        "M.ConvTranspose2d": lambda: run_conv_layer(M.ConvTranspose2d),
        "M.ConvTransposeRelu2d": lambda: run_conv_layer(M.ConvTransposeRelu2d),
        "M.ConvTransposeBn2d": lambda: run_conv_layer(M.ConvTransposeBn2d),
        "M.ConvTransposeBnRelu2d": lambda: run_conv_layer(M.ConvTransposeBnRelu2d),
        "M.ConvTranspose3d": lambda: gen.run_layer(
            M.ConvTranspose3d(2, 3, 2, 2, gen.draw_int(0, 1), gen.draw_spatial_size(0, 1, 3)),
            gen.draw_floats(2, 2, 3, 3, 3),
        ),
        "M.DeformableConv2d": lambda: gen.run_layer(
            M.DeformableConv2d(4, 2, 3), draw_input(), *draw_deformation()
        ),
        "M.LocalConv2d": lambda: gen.run_layer(
            M.LocalConv2d(4, 2, 6, 6, 3, gen.draw_int(1, 2), 1), draw_input()
        ),
        "M.RegionRestrictedConv": lambda: gen.run_layer(
            M.RegionRestrictedConv(4, 4, 3, gen.draw_choice(1, 4)), draw_input(), *draw_regions()
        ),
        "M.MaxPool2d": lambda: M.MaxPool2d(*draw_pooling_window())(gen.draw_image()),
        "M.AvgPool2d": lambda: M.AvgPool2d(*draw_pooling_window(), draw_average_mode())(
            gen.draw_image()
        ),
        "M.AdaptiveMaxPool2d": lambda: M.AdaptiveMaxPool2d(gen.draw_spatial_size(1, 4))(
            gen.draw_image()
        ),
        "M.AdaptiveAvgPool2d": lambda: M.AdaptiveAvgPool2d(gen.draw_choice(1, (None, 2)))(
            gen.draw_image()
        ),
        "M.SlidingWindow": lambda: M.SlidingWindow(gen.draw_spatial_size(1, 3), **draw_window())(
            gen.draw_image()
        ),
        "M.SlidingWindowTranspose": lambda: M.SlidingWindowTranspose(*draw_patches()[1:])(
            draw_patches()[0]
        ),
    }


def build_normalization_cases(gen, F, M):
    def draw_channel_values(low=-2):
        return gen.draw_floats(1, gen.c, 1, 1, low=low)

    def run_batch_norm(function, **options):
        running = draw_channel_values(), draw_channel_values(0.5)
        weights = gen.draw_choice((None, None), (draw_channel_values(), draw_channel_values()))
        training = gen.draw_bool()
        return function(gen.draw_image(), *running, *weights, training=training, **options), running

    def draw_affine_arguments(*shape):
        return gen.draw_choice((False,), (True, gen.draw_floats(*shape), gen.draw_floats(*shape)))

    def run_batch_norm_layer(cls, x):
        tracks_statistics = gen.draw_bool()
        layer = cls(
            gen.c,
            1e-3,
            0.8,
            gen.draw_bool(),
            tracks_statistics,
            freeze=tracks_statistics and x.ndim == 4 and gen.draw_bool(),
        )
        return gen.run_layer(layer, x, training=gen.draw_bool())

    return {
        "batch_norm": lambda: run_batch_norm(F.batch_norm, momentum=0.7, inplace=gen.draw_bool()),
        "sync_batch_norm": lambda: run_batch_norm(
            F.sync_batch_norm, eps=0.9, eps_mode=gen.draw_choice("max", "additive")
        ),
        "group_norm": lambda: F.group_norm(
            gen.draw_floats(2, 6, 3, 4), gen.draw_int(1, 3), *draw_affine_arguments(6)
        ),
        "instance_norm": lambda: F.instance_norm(gen.draw_image(), *draw_affine_arguments(gen.c)),
        "layer_norm": lambda: F.layer_norm(
            gen.draw_image(), (gen.h, gen.w), *draw_affine_arguments(gen.h, gen.w), eps=0.1
        ),
        "general_norm": lambda: F.general_norm(
            gen.draw_floats(2, 3, 3, 3),
            gen.draw_choice([1, 2], [1, 3], [-2, -1]),
            *draw_affine_arguments(3, 3),
        ),
        "local_response_norm": lambda: F.local_response_norm(
            gen.draw_image(), gen.draw_choice(3, 5), 1.5, 0.1
        ),
        "M.BatchNorm1d": lambda: run_batch_norm_layer(
            M.BatchNorm1d, gen.draw_floats(4, gen.c, *gen.draw_choice([], [3]))
        ),
        "M.BatchNorm2d": lambda: run_batch_norm_layer(M.BatchNorm2d, gen.draw_image()),
        "M.SyncBatchNorm": lambda: run_batch_norm_layer(
            M.SyncBatchNorm, gen.draw_choice(gen.draw_image(), gen.draw_floats(4, gen.c))
        ),
        "M.GroupNorm": lambda: gen.run_layer(
            M.GroupNorm(2, 6, 0.1, gen.draw_bool()), gen.draw_floats(2, 6, 3, 4)
        ),
        "M.InstanceNorm": lambda: gen.run_layer(
            M.InstanceNorm(gen.c, 0.1, gen.draw_bool()), gen.draw_image()
        ),
        "M.LayerNorm": lambda: gen.run_layer(
            M.LayerNorm(gen.draw_choice(gen.w, (gen.h, gen.w)), 0.1, gen.draw_bool()),
            gen.draw_image(),
        ),
        "M.GeneralNorm": lambda: gen.run_layer(
            M.GeneralNorm((gen.c, gen.w), (1, -1)), gen.draw_image()
        ),
        "M.LocalResponseNorm": lambda: M.LocalResponseNorm(3, alpha=0.2)(gen.draw_image()),
    }


def build_vision_cases(gen, F, M):
    def run_interpolate():
        mode = gen.draw_choice("bilinear", "nearest", "bicubic")
        size = gen.draw_choice(
            {"size": gen.draw_spatial_size(2, 11)},
            {"scale_factor": gen.draw_choice(2, 0.7, 1.3, (0.6, 1.5))},
        )
        return F.vision.interpolate(gen.draw_floats(2, 2, 10, gen.w), mode=mode, **size)

    def run_nms():
        corners = gen.draw_floats(12, 2, low=0, high=4)
        boxes = F.concat([corners, corners + gen.draw_floats(12, 2, low=2, high=5)], 1)
        return F.vision.nms(boxes, gen.draw_floats(12), 0.4, gen.draw_choice(None, 3))

    def draw_psroi_options():
        return gen.draw_bool(), 2, 2, 2, 2, 0.9, 0.2

    def draw_warp_matrix(rows):
        return gen.draw_floats(gen.n, rows, 3) * 0.03 + gen.mge.Tensor(
            np.eye(rows, 3, dtype="float32")
        )

    def draw_border_options():
        return {"border_mode": gen.draw_choice(*BORDERS), "border_val": 0.5}

    V = F.vision
    return {
        "interpolate": lambda: [run_interpolate() for _ in range(3)],
        "interpolate corners": lambda: V.interpolate(
            gen.draw_image(), (gen.draw_int(2, 11), 9), align_corners=True
        ),
        "interpolate linear": lambda: V.interpolate(
            gen.draw_floats(2, 2, 5), 8, None, "linear", gen.draw_bool()
        ),
        "interpolate volume": lambda: V.interpolate(
            gen.draw_floats(1, 2, 3, 4, 4), None, 1.5, "trilinear", gen.draw_bool()
        ),
        "remap": lambda: V.remap(
            gen.draw_image(),
            gen.draw_floats(gen.n, 3, 4, 2, high=9),
            gen.draw_choice(*BORDERS),
            0.5,
        ),
        "warp_affine": lambda: V.warp_affine(
            gen.draw_floats(gen.n, 6, 6, 3), draw_warp_matrix(2), (4, 5), **draw_border_options()
        ),
        "warp_perspective": lambda: V.warp_perspective(
            gen.draw_image(),
            draw_warp_matrix(3),
            (4, 5),
            gen.draw_choice(None, [0] * gen.n),
            **draw_border_options(),
        ),
        "roi_pooling": lambda: V.roi_pooling(
            gen.draw_image(),
            gen.draw_rois(),
            gen.draw_spatial_size(1, 3),
            gen.draw_choice("max", "average"),
        ),
        "roi_align": lambda: V.roi_align(
            gen.draw_image(),
            gen.draw_rois(),
            gen.draw_spatial_size(1, 3),
            gen.draw_choice("max", "average"),
            0.9,
            gen.draw_spatial_size(1, 2),
            gen.draw_bool(),
        ),
        "deformable_psroi_pooling": lambda: F.deformable_psroi_pooling(
            gen.draw_image(), gen.draw_rois(), gen.draw_floats(3, 2, 2, 2), *draw_psroi_options()
        ),
        "M.DeformablePSROIPooling": lambda: M.DeformablePSROIPooling(*draw_psroi_options())(
            gen.draw_image(), gen.draw_rois(), gen.draw_floats(3, 2, 2, 2)
        ),
        "nms": run_nms,
        "correlation": lambda: V.correlation(
            gen.draw_image(), gen.draw_image(), 1, gen.draw_int(1, 2), 1, 1, 2, gen.draw_bool()
        ),
        "cvt_color": lambda: V.cvt_color(
            gen.draw_floats(2, 4, 4, 3), gen.draw_choice("rgb2gray", "RGB2BGR", "RGB2YUV")
        ),
    }


def build_loss_cases(gen, F, M):
    def draw_reduction():
        return {"reduction": gen.draw_choice("mean", "sum", "none")}

    def draw_probabilities(*shape):
        return gen.draw_floats(*shape, low=0.05, high=0.95)

    def run_ctc_loss():
        lengths, padded = [gen.draw_int(1, 3) for _ in range(3)], gen.draw_ints(3, 3, low=1, high=3)
        concatenated = F.concat([padded[i, :length] for i, length in enumerate(lengths)])
        labels = gen.draw_choice(padded, concatenated), gen.mge.Tensor(lengths)
        return L.ctc_loss(
            draw_probabilities(7, 3, 4),
            gen.draw_ints(3, low=5, high=7),
            *labels,
            **draw_reduction(),
        )

    L = F.loss
    return {
        "l1_loss": lambda: L.l1_loss(gen.draw_matrix(), gen.draw_matrix(), **draw_reduction()),
        "l1_loss positional": lambda: L.l1_loss(gen.draw_matrix(), gen.draw_matrix(), "none"),
        "square_loss": lambda: L.square_loss(
            gen.draw_matrix(), gen.draw_matrix(), **draw_reduction()
        ),
        "hinge_loss": lambda: L.hinge_loss(
            gen.draw_matrix(), gen.draw_matrix(), gen.draw_choice("L1", "l2"), **draw_reduction()
        ),
        "cross_entropy": lambda: L.cross_entropy(
            draw_probabilities(5, 5, 5),
            gen.draw_ints(5, 5),
            gen.draw_int(1, 2),
            gen.draw_bool(),
            gen.draw_choice(0, 0.2),
            **draw_reduction(),
        ),
        "binary_cross_entropy": lambda: L.binary_cross_entropy(
            draw_probabilities(3, 4), draw_probabilities(3, 4), gen.draw_bool(), **draw_reduction()
        ),
        "ctc_loss": run_ctc_loss,
    }


def build_layer_cases(gen, F, M):
    def run_recurrent_layer(cls, count, **options):
        layers, bidirectional, batch_first = gen.draw_int(1, 2), gen.draw_bool(), gen.draw_bool()
        layer = cls(
            4, 3, layers, gen.draw_bool(), batch_first, bidirectional=bidirectional, **options
        )
        states = [gen.draw_floats(layers * (1 + bidirectional), 5, 3) for _ in range(count)]
        return gen.run_layer(
            layer,
            gen.draw_floats(5, 5, 4),
            gen.draw_choice(None, states[0] if count == 1 else states),
        )

    def draw_masks():
        scores = gen.draw_choice(
            None, gen.draw_floats(3, 5), gen.draw_floats(4, 3, 5), gen.draw_floats(3, 5) > 1.5
        )
        keys = gen.draw_choice(None, gen.draw_floats(2, 5), gen.draw_floats(2, 5) > 1.5)
        weights = {"need_weights": gen.draw_bool(), "average_attn_weights": gen.draw_bool()}
        return {
            "attn_mask": scores,
            "key_padding_mask": keys,
            "is_causal": gen.draw_bool() and scores is not None,
            **weights,
        }

    def draw_sequences():
        return gen.draw_floats(2, 3, 4), gen.draw_floats(2, 5, 4), gen.draw_floats(2, 5, 4)

    def run_linear_layer(cls):
        return gen.run_layer(
            cls(gen.w, 3, gen.draw_bool()), gen.draw_matrix(), training=gen.draw_bool()
        )

    cases = {}
    for name in "ReLU Sigmoid SiLU GELU Identity QuantStub DequantStub Dropout Softmax".split():
        cases[f"M.{name}"] = lambda cls=getattr(M, name): gen.run_layer(cls(), gen.draw_image())
    for name in "Linear LinearRelu LinearBn1d LinearBnRelu1d".split():
        cases[f"M.{name}"] = partial(run_linear_layer, getattr(M, name))
    return cases | {
        "M.LeakyReLU": lambda: M.LeakyReLU(0.2)(gen.draw_float_tensor()),
        "M.PReLU": lambda: gen.run_layer(M.PReLU(gen.draw_choice(1, gen.c)), gen.draw_image()),
        "M.Elemwise": lambda: M.Elemwise(gen.draw_choice(*ELEMWISE_METHODS))(
            gen.draw_float_tensor(), gen.draw_float_tensor()
        ),
        "M.Concat": lambda: M.Concat()([gen.draw_image(), gen.draw_image()], gen.draw_int(0, 3)),
        "M.Pad": lambda: M.Pad([(1, 0), (2, 1)], gen.draw_choice("constant", "reflect"), 3)(
            gen.draw_matrix()
        ),
        "M.PixelShuffle": lambda: M.PixelShuffle(3)(gen.draw_floats(2, 9, 2, 3)),
        "M.Embedding": lambda: gen.run_layer(M.Embedding(5, 3), gen.draw_ints(2, 3)),
        "M.Sequential": lambda: gen.run_layer(
            M.Sequential(M.Linear(gen.w, 3), M.ReLU()), gen.draw_matrix()
        ),
        "M.BatchMatMulActivation": lambda: gen.run_layer(
            M.BatchMatMulActivation(2, 4, 3, gen.draw_bool(), gen.draw_choice("identity", "RELU")),
            gen.draw_floats(2, 4, 3),
        ),
        "M.RNNCell": lambda: gen.run_layer(
            M.RNNCell(4, 3, gen.draw_bool(), gen.draw_choice("tanh", "relu")),
            gen.draw_floats(2, 4),
            gen.draw_choice(None, gen.draw_floats(2, 3)),
        ),
        "M.LSTMCell": lambda: gen.run_layer(
            M.LSTMCell(4, 3, gen.draw_bool()),
            gen.draw_floats(2, 4),
            gen.draw_choice(None, (gen.draw_floats(2, 3), gen.draw_floats(2, 3))),
        ),
        "M.RNN": lambda: run_recurrent_layer(
            M.RNN, 1, nonlinearity=gen.draw_choice("tanh", "relu")
        ),
        "M.LSTM": lambda: run_recurrent_layer(M.LSTM, 2),
        "M.MultiHeadAttention": lambda: gen.run_layer(
            M.MultiHeadAttention(4, 2, bias=gen.draw_bool()), *draw_sequences(), **draw_masks()
        ),
        "multi_head_attention": lambda: F.multi_head_attention(
            *draw_sequences(),
            4,
            2,
            0.0,
            0.0,
            gen.draw_floats(1, 68) * 0.4,
            qbias=True,
            **draw_masks(),
        ),
    }


def build_quantization_cases(gen, F, M):
    Q, dtypes = gen.mge.quantization, gen.mge.core.tensor.dtype

    class BinaryLayerWrapper(M.Module):
        """Feeds two tensors of different scales to a layer."""

        def __init__(self, layer):
            super().__init__()
            self.other, self.layer = M.Elemwise("add"), layer

        def forward(self, x):
            operands = x, self.other(x, x)
            return (
                self.layer(operands)
                if "Concat" in type(self.layer).__name__
                else self.layer(*operands)
            )

    def calibrate_network(layer, *shape, qconfig=None):
        """Return a QAT network that is calibrated on three batches, and a fourth batch."""
        net = gen.randomize_weights(M.Sequential(M.QuantStub(), layer, M.DequantStub()))
        Q.quantize_qat(net, qconfig=qconfig or Q.ema_fakequant_qconfig).train()
        for _ in range(3):
            net(gen.draw_floats(*shape))
        net.eval()
        return net, gen.draw_floats(*shape)

    def run_qat_and_integer_forms(create_layer, *shape):
        net, x = calibrate_network(create_layer(), *shape)
        state, name = net.state_dict(), type(net[1]).__name__
        if name.startswith("LinearBn"):
            del state["1.bias"]  # which is never read
        results = [net(x), [state[key] for key in sorted(state)]]
        if not name.startswith(("ConvTransposeBn", "ConvTransposeRelu")):  # MegEngine has none
            Q.quantize(net).eval()
            results.append(net(x))
        return results

    def run_with_qconfig(qconfig, next_qconfig=None):
        net, x = calibrate_network(M.ConvRelu2d(2, 3, 3), 2, 2, 5, 5, qconfig=qconfig)
        if next_qconfig:
            Q.reset_qconfig(net, next_qconfig).eval()
        return net(x), net[1].get_activation_qparams().scale

    def run_observer(observer):
        for step in range(3):
            observer(gen.draw_floats(300) ** 3 * gen.draw_choice(1, step + 1) + 1)
        qparams = observer.get_qparams()
        return qparams.scale, qparams.zero_point, Q.fake_quant_tensor(gen.draw_matrix(), qparams)

    def make_observer_case(cls, **options):
        mode, dtype = gen.draw_choice((Q.QuantMode(1), "qint8"), (Q.QuantMode(2), "quint8"))
        return lambda: run_observer(cls(mode=mode, dtype=dtype, **options))

    def draw_qint8(*shape, scale=0.05):
        return gen.draw_floats(*shape).astype(dtypes.qint8(scale))

    def draw_bias(*shape):
        return gen.draw_floats(*shape).astype(dtypes.qint32(0.05 * 0.05))

    def draw_output_options():
        return {
            "dtype": dtypes.qint8(0.3713),
            "nonlinear_mode": gen.draw_choice("identity", "relu"),
        }

    def make_conv_factory(cls):
        return lambda: cls(
            4,
            6,
            3,
            gen.draw_int(1, 2),
            gen.draw_int(0, 1),
            groups=gen.draw_int(1, 2),
            bias=gen.draw_bool(),
        )

    def make_transposed_conv_factory(cls):
        return lambda: cls(4, 6, 3, gen.draw_int(1, 2), gen.draw_int(0, 1), bias=False)

    layers = {
        name: make_conv_factory(getattr(M, name))
        for name in "Conv2d ConvRelu2d ConvBn2d ConvBnRelu2d".split()
    }
    for name in "", "Relu", "Bn", "BnRelu":
        layers[f"ConvTranspose{name}2d"] = make_transposed_conv_factory(
            getattr(M, f"ConvTranspose{name}2d")
        )
    layers["Elemwise"] = lambda: BinaryLayerWrapper(
        M.Elemwise(gen.draw_choice(*ELEMWISE_METHODS[:5]))
    )
    layers["Concat"] = lambda: BinaryLayerWrapper(M.Concat())
    layers["QuantStub"] = layers["DequantStub"] = M.Identity
    cases = {
        f"qat.{name}": partial(run_qat_and_integer_forms, create_layer, 2, 4, 5, 5)
        for name, create_layer in layers.items()
    }
    for name in "Linear LinearRelu LinearBn1d LinearBnRelu1d".split():
        cases[f"qat.{name}"] = partial(
            run_qat_and_integer_forms, partial(getattr(M, name), 6, 4), 5, 6
        )
    batched = partial(M.BatchMatMulActivation, 2, 4, 3, False)
    fake = partial(Q.LSQ, dtype="qint8")
    return cases | {
        "qat.BatchMatMulActivation": partial(run_qat_and_integer_forms, batched, 2, 4, 3),
        "Q.FakeQuantize": lambda: run_with_qconfig(
            gen.draw_choice(Q.min_max_fakequant_qconfig, Q.ema_lowbit_fakequant_qconfig)
        ),
        "Q.TQT": lambda: run_with_qconfig(Q.min_max_fakequant_qconfig, Q.tqt_qconfig),
        "Q.LSQ": lambda: run_with_qconfig(
            Q.min_max_fakequant_qconfig, Q.QConfig(None, None, fake, fake)
        ),
        "Q.PassiveObserver": lambda: run_with_qconfig(Q.ema_fakequant_qconfig, Q.passive_qconfig),
        "Q.MinMaxObserver": make_observer_case(Q.MinMaxObserver),
        "Q.SyncMinMaxObserver": make_observer_case(Q.SyncMinMaxObserver),
        "Q.ExponentialMovingAverageObserver": make_observer_case(
            Q.ExponentialMovingAverageObserver
        ),
        "Q.SyncExponentialMovingAverageObserver": make_observer_case(
            Q.SyncExponentialMovingAverageObserver
        ),
        "Q.HistogramObserver": make_observer_case(Q.HistogramObserver, bins=256),
        "matmul qint8": lambda: F.matmul(
            draw_qint8(*gen.draw_choice((), (2,)), 3, 4), draw_qint8(5, 4, scale=0.03), False, True
        ),
        "matmul qint8 dequantized": lambda: F.matmul(
            draw_qint8(2, 3, 4), draw_qint8(2, 4, 5, scale=0.03)
        ).astype("float32"),
        "quantized.conv_bias_activation": lambda: F.quantized.conv_bias_activation(
            draw_qint8(2, 4, 5, 5),
            draw_qint8(3, 4, 3, 3),
            draw_bias(1, 3, 1, 1),
            **draw_output_options(),
        ),
        "quantized.batch_conv_bias_activation": lambda: F.quantized.batch_conv_bias_activation(
            draw_qint8(2, 4, 5, 5),
            draw_qint8(2, 3, 4, 1, 1),
            draw_bias(1, 3, 1, 1),
            **draw_output_options(),
        ),
        "quantized.conv_transpose2d": lambda: F.quantized.conv_transpose2d(
            draw_qint8(2, 4, 5, 5),
            draw_qint8(4, 3, 3, 3),
            None,
            dtypes.qint8(0.3713),
            gen.draw_spatial_size(1, 2),
        ),
    }


FAMILIES = [
    build_elemwise_cases,
    build_reduction_cases,
    build_layout_cases,
    build_method_cases,
    build_convolution_cases,
    build_normalization_cases,
    build_vision_cases,
    build_loss_cases,
    build_layer_cases,
    build_quantization_cases,
]


def build_cases(mge, family, key="", seed=0):
    return family(ArgumentGenerator(mge, key, seed), mge.functional, mge.module)


def collect_arrays(result):
    """Return every tensor and array in `result`. A quantized one is followed by its scale."""
    if isinstance(result, (list, tuple)):
        return [array for part in result for array in collect_arrays(part)]
    if result is None:
        return []
    array = result.numpy() if hasattr(result, "numpy") else np.asarray(result)
    metadata = (array.dtype.metadata or {}).get("mgb_dtype")
    return [array.view(array.dtype.name), np.float32(metadata["scale"])] if metadata else [array]
