"""Arithmetic, casts, reductions, shapes, slices and matrix products."""

import numpy as np

from harness import case
from mgekit import ops, params
from mgekit.graph.nodes import apply
from mgekit.operators.core.elemwise import MODES
from mgekit.operators.core.reduce import reduce_to
from mgekit.operators.core.shape import dimshuffle
from mgekit.operators.indexing.slicing import IndexItem, apply_index_operator

INTEGERS = ("int32", "int16", "int8", "uint8")
POSITIVE = {"low": 0.1, "high": 1.9}
UNIT = {"low": -0.9, "high": 0.9}
DOMAINS = {
    **dict.fromkeys(["SQRT", "LOG", "POW", "ERFCINV"], POSITIVE),
    **dict.fromkeys(["LOG1P", "ASIN", "ACOS", "ATANH", "ATANH_GRAD", "ERFINV", "TAN"], UNIT),
    **{mode: {"low": 1.1, "high": 4} for mode in ("ACOSH", "ACOSH_GRAD")},
}


def draw_broadcastable_shape(t, shape):
    return tuple(t.choice(size, size, 1) for size in shape[t.int(0, len(shape) - 1) :])


def add_elemwise_case(name, mode, dtype_kind):
    def build_case(t):
        dtype = {"f": "float32", "b": "bool", "i": t.choice(*INTEGERS)}[dtype_kind]
        shape = t.shape()
        # MegEngine restricts how the operands of its fused modes may broadcast.
        shapes = [shape] + [
            shape if "FUSE_MUL" in name else draw_broadcastable_shape(t, shape) for _ in range(3)
        ]
        domain = DOMAINS.get(name, {"low": -7, "high": 7} if dtype_kind == "f" else {})
        arrays = [t.array(shapes[i], dtype, **domain) for i in range(mode.arity)]
        if name in ("TRUE_DIV", "FLOOR_DIV", "MOD"):
            arrays[1][np.abs(arrays[1]) < 0.5] = 3
        if name in ("SHL", "SHR"):
            arrays[1] = t.array(shapes[1], dtype, 0, 6)
        if name == "RMULH":
            info = np.iinfo(dtype)
            arrays = [t.array(shapes[i], dtype, info.min, info.max) for i in range(2)]
        return ops.elemwise(name, *map(t.feed, arrays))

    skip_reason = (
        "MegEngine's Elemwise lacks this mode" if name in ("NEQ", "ISNAN", "ISINF") else ""
    )
    case(f"{name.lower()}_{dtype_kind}", gradient=dtype_kind == "f", not_refereed=skip_reason)(
        build_case
    )


for _name, _mode in MODES.items():
    for _kind in _mode.dtype_kinds:
        add_elemwise_case(_name, _mode, _kind)


@case()
def build_half_precision_case(t):
    x, y = (t.input((3, 4), "float16") for _ in range(2))
    return ops.elemwise(t.choice("ADD", "MUL", "MAX", "FUSE_ADD_SIGMOID", "SWITCH_GT0"), x, y)


@case(tolerance=1e-2)
def build_bfloat16_case(t):
    x, y = (t.input((3, 4)).astype("bfloat16") for _ in range(2))
    return ops.elemwise(t.choice("ADD", "MUL", "MAX"), x, y).astype("float32")


@case(gradient=True)
def build_pow_c_case(t):
    exponent = t.choice(2, 3, -1, 0.5, -0.5, 1.7)
    return apply("PowC", [t.input(t.shape(), **POSITIVE)], params.PowC(exponent))


@case(gradient=True)
def build_where_and_remainder_case(t):
    x, y = t.input((2, 5)), t.input((5,), low=0.5)
    return ops.where(x < 0.3, x % -y, ops.leaky_relu(y - 1, 0.2))


@case()
def build_cast_case(t):
    source, target = t.rng.choice(["float32", "float16", "bool", *INTEGERS], 2, replace=False)
    wide = {"low": -300, "high": 300} if source in ("float32", "int32", "int16") else {}
    return t.input(t.shape(), str(source), **wide).astype(str(target))


def draw_reduce_mode(t):
    return t.choice("SUM", "SUM_SQR", "PRODUCT", "MIN", "MAX", "MEAN")


@case(gradient=True)
def build_reduce_axis_case(t):
    x = t.input(t.shape())
    return apply("Reduce", [x], params.Reduce(draw_reduce_mode(t), t.int(0, x.ndim - 1)))


@case()
def build_reduce_integers_case(t):
    x = t.input(t.shape(high=4), t.choice(*INTEGERS), high=100)
    return apply("Reduce", [x], params.Reduce(draw_reduce_mode(t), t.int(0, x.ndim - 1)))


@case(gradient=True)
def build_reduce_to_shape_case(t):
    x = t.input(t.shape(high=3))
    target = t.choice((1,), *[tuple(t.choice(size, 1) for size in x.shape)] * 3)
    return reduce_to(draw_reduce_mode(t), x, ops.shape_of(t.input(target)))


@case(gradient=True)
def build_reduce_to_lower_rank_case(t):
    x = t.input(t.shape(t.int(2, 4)))
    target = [t.choice(1, size) for size in x.shape[t.int(1, x.ndim - 1) :]]
    return reduce_to("SUM", x, ops.shape_of(t.input(target)))


@case(gradient=True)
def build_statistics_case(t):
    x = t.input(t.shape(3, low=2))
    return t.choice(ops.sum, ops.mean, ops.max, ops.var, ops.std)(
        x, t.choice(None, -1, (0, 2)), t.bool()
    )


@case(gradient=True)
def build_reshape_case(t):
    x = t.input(t.shape(3))
    a, b, c = (ops.shape_of(x, axis) for axis in range(3))
    return x.reshape(t.choice((-1,), (a, -1), (a * b, c), (c, 1, -1, a), (a, c, b))) * 2


@case()
def build_shape_of_several_case(t):
    shape = t.shape()
    inputs = [t.input(draw_broadcastable_shape(t, shape)), t.input(shape)]
    return apply("GetVarShape", inputs, params.OptionalAxisV1(t.choice(7, 0, -1)))


@case(gradient=True)
def build_broadcast_case(t):
    shape = t.shape()
    return (
        ops.broadcast_to(t.input(draw_broadcastable_shape(t, shape)), ops.shape_of(t.input(shape)))
        * 2
    )


@case(gradient=True)
def build_shuffle_case(t):
    x = t.input((*t.shape(3), 1))
    pattern = [int(axis) for axis in t.rng.permutation([0, 1, 2, -1, t.choice(3, -1)])]
    return ops.squeeze(ops.expand_dims(dimshuffle(x, pattern), (0, -1)), t.choice(0, -1))


@case(gradient=True)
def build_concat_and_split_case(t):
    shape, axis = t.shape(3, low=2), t.int(-3, 2)
    sizes = [t.int(2, 4), t.int(0, 2), t.int(1, 3)]
    parts = [t.input(tuple(n if i == axis % 3 else s for i, s in enumerate(shape))) for n in sizes]
    return ops.split(ops.concat(parts, axis), t.choice(2, 3, [1]), axis)


@case(gradient=True)
def build_tile_repeat_stack_case(t):
    x = t.input(t.shape(2))
    return [ops.tile(x, t.shape(3, high=2)), ops.repeat(x, 2, t.int(0, 1)), ops.stack([x, -x], 1)]


def draw_slices(t, shape):
    items = []
    for axis in t.rng.permutation(len(shape))[: t.int(1, len(shape))]:
        size = shape[axis]
        if t.int(0, 3) == 0:
            items.append(IndexItem(int(axis), idx=t.int(-size, size - 1)))
        else:
            begin, end = (t.choice(None, t.int(-size, size + 1)) for _ in range(2))
            items.append(IndexItem(int(axis), begin, end, t.choice(1, 2, 3, -1, -2)))
    return items


@case(gradient=True)
def build_subtensor_case(t):
    x = t.input(t.shape(low=2, high=6))
    return apply_index_operator("Subtensor", [x], draw_slices(t, x.shape))


@case()
def build_subtensor_by_input_case(t):
    x = t.input(t.shape(2, low=3))
    begin, step = t.input((1,), "int32", 0, 2), t.feed(np.int32([t.choice(1, 2, -1)]))
    return x[begin::step]


@case(gradient=True)
def build_modify_subtensor_case(t):
    x = t.input(t.shape(low=2, high=6))
    items = draw_slices(t, x.shape)
    value = t.input(apply_index_operator("Subtensor", [x], items).shape)
    return apply_index_operator(t.choice("SetSubtensor", "IncrSubtensor"), [x, value], items)


@case(gradient=True)
def build_matmul_case(t):
    (rows, depth, columns), ta, tb = t.shape(3), t.bool(), t.bool()
    first, second = t.choice(((), ()), ((2,), ()), ((), (2,)), ((3,), (3,)), ((2, 1), (3,)))
    a = t.input(first + ((depth, rows) if ta else (rows, depth)))
    b = t.input(second + ((columns, depth) if tb else (depth, columns)))
    return ops.matmul(a, b, ta, tb)


@case(gradient=True)
def build_matmul_vectors_case(t):
    first, second = t.choice(((4,), (4,)), ((4,), (4, 3)), ((2, 3, 4), (4,)), ((4,), (2, 4, 3)))
    return t.input(first) @ t.input(second)


@case()
def build_matmul_int8_case(t):
    rows, depth, columns = t.shape(3)
    return t.input((rows, depth), "int8", -128, 127) @ t.input((depth, columns), "int8", -128, 127)


@case()
def build_integer_remainders_case(t):
    x, y = t.input((4, 6), "int32"), t.feed(np.int32([3, -3, 7, -7, 1, -2]))
    return [x % y, ops.fmod(x, y)]
