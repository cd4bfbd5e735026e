"""Indexing, masks, ranges, padding, sorting, matrices and random draws."""

import numpy as np

from harness import case
from mgekit import ops, params
from mgekit.graph.nodes import Operator
from mgekit.operators.indexing.slicing import IndexItem, apply_index_operator

DTYPES = ("float32", "float32", "float16", "int32", "int16", "int8", "uint8")


def create_index_input(t, shape, size):
    return t.input(shape, "int32", -size, size - 1)


def draw_array_key(t, shape):
    """Slices and index arrays that broadcast, with at least one array."""
    broadcast_shape, array_axis = t.shape(t.int(1, 2), low=2, high=3), t.int(0, len(shape) - 1)
    key = []
    for axis, size in enumerate(shape):
        if axis == array_axis:
            key.append(create_index_input(t, broadcast_shape, size))
        elif t.bool():
            key.append(
                create_index_input(
                    t,
                    t.choice(broadcast_shape, broadcast_shape[-1:], (*broadcast_shape[:-1], 1)),
                    size,
                )
            )
        else:
            key.append(t.choice(slice(None), slice(None, None, -1), slice(0, size, 2), size - 1))
    return tuple(key)


@case(gradient=True)
def build_index_by_arrays_case(t):
    shape = t.shape()
    return t.input(shape, t.choice(*DTYPES, "bool"))[draw_array_key(t, shape)]


@case(gradient=True)
def build_add_at_arrays_case(t):
    x = t.input(t.shape(), t.choice(*DTYPES))
    key = draw_array_key(t, x.shape)
    return ops.add_at(
        x,
        key,
        t.input(x[key].shape[t.int(0, x[key].ndim - 1) :], x.dtype, -1 + (x.dtype == "uint8"), 1),
    )


@case()
def build_set_at_repeated_indices_case(t):
    x = t.input(t.shape(), t.choice(*DTYPES, "bool"))
    key = draw_array_key(t, x.shape)
    return ops.set_at(x, key, t.input(x[key].shape, x.dtype))


@case(gradient=True)
def build_set_at_distinct_indices_case(t):
    x = t.input(t.shape(3, low=2))
    key = (slice(None),) * t.int(0, 2)
    key += (t.feed(t.rng.permutation(x.shape[len(key)])[:2].astype("int32")),)
    return ops.set_at(x, key, t.input(x[key].shape))


@case(gradient=True)
def build_modify_slices_case(t):
    x = t.input(t.shape(3, low=2))
    key = t.choice((0, None), (..., slice(1, None)), (1, 0, -1), (None, ..., 1), ...)
    return t.choice(ops.set_at, ops.add_at)(x, key, t.input(x[key].shape[-1:]))


@case()
def build_index_by_nothing_case(t):
    x = t.input(t.shape(3))
    empty = t.input((0,), "int32")
    key = t.choice((empty,), (slice(None), empty), (empty, slice(None), empty), (empty, empty))
    return [x[key], ops.set_at(x, key, t.input(x[key].shape))]


@case(gradient=True)
def build_index_by_mask_case(t):
    x = t.input(t.shape(), t.choice(*DTYPES))
    first = t.int(0, x.ndim - 1)
    mask = t.array(x.shape[first : t.int(first + 1, x.ndim)], "bool")
    mask.flat[0] = True  # MegEngine cannot broadcast a value to an empty shape
    key = (*[slice(None)] * first, t.feed(mask))
    return [x[key if first else key[0]], ops.set_at(x, key, 3)]


@case(gradient=True)
def build_take_case(t):
    x = t.input(t.shape())
    axis = t.int(-x.ndim, x.ndim - 1)
    return ops.take(x, create_index_input(t, t.shape(t.int(1, 2)), x.shape[axis]), axis)


@case(gradient=True)
def build_gather_and_scatter_case(t):
    x = t.input(t.shape(low=2))
    axis = t.int(0, x.ndim - 1)
    index = create_index_input(t, tuple(t.int(1, size) for size in x.shape), x.shape[axis])
    return [ops.gather(x, axis, index), ops.scatter(x, axis, index, t.input(index.shape), add=True)]


@case(gradient=True)
def build_roll_case(t):
    x = t.input(t.shape(3))
    return ops.roll(x, *t.choice((t.int(-9, 9),), (t.int(-9, 9), -1), ((2, -7), (0, 1))))


@case(gradient=True)
def build_linspace_case(t):
    return ops.linspace(t.input((1,)), t.input((1,)), t.int(1, 9), t.bool())


@case()
def build_arange_case(t):
    size = ops.shape_of(t.input(t.shape(1)), 0)
    return [ops.arange(size), ops.arange(size, -3, -t.int(1, 3)), ops.arange(0.5, size, 0.25)]


@case(gradient=True)
def build_cumsum_case(t):
    x = t.input(t.shape(), t.choice("float32", "float32", "int32", "int8", "uint8"))
    return ops.cumsum(x, t.int(-x.ndim, x.ndim - 1), exclusive=t.bool(), reverse=t.bool())


@case(gradient=True)
def build_pad_case(t):
    x = t.input(t.shape(), t.choice(*DTYPES, "bool"))
    mode = t.choice("constant", "replicate", "reflect")
    widths = [[t.int(0, size - 1 if mode == "reflect" else 6) for _ in "ab"] for size in x.shape]
    return ops.pad(x, widths, mode, t.choice(0, 2.5))


@case(gradient=True)
def build_pad_by_variables_case(t):
    x = t.input(t.shape(3, low=3))
    width = ops.shape_of(t.input((t.int(1, 2),)), 0)
    return ops.pad(x, [(0, width), (width, 1)], t.choice("constant", "edge", "reflect"), 1.5)


def apply_operator(type, inputs, *param):
    return list(Operator(type, inputs, param or [params.Empty()]).outputs)


def add_mesh_case(batched, update_mode):
    def build_case(t):
        x = t.input(t.shape(t.int(2, 4), low=2), t.choice(*DTYPES))
        array_axis, items = t.int(batched, x.ndim - 1), []
        for axis, size in list(enumerate(x.shape))[batched:]:
            if axis == array_axis or t.bool():
                rows = [t.rng.permutation(size)[:2] - t.choice(0, size) for _ in range(x.shape[0])]
                index = np.array(rows if batched else rows[0], "int32")
                items.append(
                    IndexItem(axis, idx=t.feed(index if update_mode == "Set" else index // 2))
                )
            elif t.bool():
                items.append(IndexItem(axis, step=t.choice(-1, 2)))
        prefix = "Batched" * batched
        part = apply_index_operator(f"{prefix}MeshIndexing", [x], items)
        if not update_mode:
            return part
        value = t.input(part.shape, x.dtype)
        return apply_index_operator(f"{prefix}{update_mode}MeshIndexing", [x, value], items)

    case(
        f"{'batched_' * batched}mesh_{update_mode.lower() or 'get'}", gradient=True, tolerance=2e-4
    )(build_case)


for _batched in (False, True):
    for _update_mode in ("", "Set", "Incr"):
        add_mesh_case(_batched, _update_mode)


@case(gradient=True)
def build_one_hot_indexing_case(t):
    x = t.input(t.shape(t.int(2, 4)), t.choice(*DTYPES))
    axis = t.int(0, x.ndim - 1)
    index = t.input(x.shape[:axis] + x.shape[axis + 1 :], "int32", 0, x.shape[axis] - 1)
    (part,) = apply_operator("IndexingOneHot", [x, index], params.Axis(axis))
    changed = apply_operator(
        "IndexingSetOneHot", [x, index, t.input(part.shape, x.dtype)], params.Axis(axis)
    )
    return [part, *changed, ops.one_hot(index, x.shape[axis])]


@case(gradient=True)
def build_indexing_remap_case(t):
    x, shape = t.input(t.shape()), t.shape(t.int(1, 3))
    table = t.feed(np.stack([t.array(shape, "int32", 0, size - 1) for size in x.shape], -1))
    backward = apply_operator(
        "IndexingRemapBackward", [t.input(shape), table, x], params.IndexingRemap()
    )
    return apply_operator("IndexingRemap", [x, table], params.IndexingRemap()) + backward


@case(gradient=True)
def build_padding_backward_case(t):
    x = t.input(t.shape(low=3))
    widths = [(t.int(1, 2), t.int(0, 2)) for _ in x.shape]
    y = ops.pad(x, widths, t.choice("constant", "replicate", "reflect"))
    return apply_operator("PaddingBackward", [t.input(y.shape), x], y.owner.param)


@case(gradient=True)
def build_cond_take_case(t):
    shape = t.shape()
    mask = t.array(shape, "int32", 0, 3).astype(t.choice(*DTYPES, "bool"))
    param = params.CondTake(t.choice("EQ", "NEQ", "LT", "LEQ", "GT", "GEQ"), t.choice(0, 1, 1.5))
    mask = ops.constant(mask) if mask.dtype == "float32" else t.feed(mask)  # it has no gradient
    return apply_operator("CondTake", [t.input(shape, t.choice(*DTYPES)), mask], param)


@case(not_refereed="newer than 1.13.0")
def build_non_zero_case(t):
    return apply_operator(
        "NonZero", [t.feed(t.array(t.shape(), "int32", 0, 1).astype(t.choice(*DTYPES)))]
    )


@case(gradient=True, not_refereed="newer than 1.13.0")
def build_where_operator_case(t):
    shape, dtype = t.shape(), t.choice(*DTYPES)
    mask, a, b = t.input(shape, "bool"), t.input(shape, dtype), t.input(shape, dtype)
    return apply_operator("Where", [mask, a, b]) + apply_operator("WhereBackward", [a, mask])


@case(gradient=True)
def build_masked_fill_case(t):
    x = t.input(t.shape(), t.choice(*DTYPES, "bool"))
    mask = t.input(x.shape[: t.int(1, x.ndim)], "bool")
    return apply_operator("MaskedFill", [x, mask], params.Fill(t.choice(0, 2.5, 7)))


@case()
def build_check_non_finite_case(t, scale=1):
    arrays = [t.array(t.shape()) for _ in range(t.int(1, 3))]
    arrays[-1].flat[0] = t.choice(1, np.nan, np.inf, -np.inf)
    ys = apply_operator("CheckNonFinite", map(t.feed, arrays), params.CheckNonFinite(scale))
    return {f"y{i}": y for i, y in enumerate(ys)}  # MegEngine would give them all one name


@case(not_refereed="MegEngine drops the scale when it copies the operator, as GraphInference does")
def build_check_non_finite_scaled_case(t):
    return build_check_non_finite_case(t, t.choice(0, -0.5, 3))


def draw_tied_array(t, shape, dtypes=DTYPES):
    return t.array(shape, "int32", 0, 3).astype(t.choice(*dtypes))


@case()
def build_search_case(t):
    x = draw_tied_array(t, t.shape())
    if x.dtype.kind == "f":
        x[t.rng.random(x.shape) < 0.2] = t.choice(np.nan, np.inf, -np.inf)
    axis = t.choice(None, t.int(-x.ndim, x.ndim - 1))
    return t.choice(ops.argmax, ops.argmin)(t.feed(x), axis, t.bool())


@case()
def build_sort_ties_case(t):
    x = t.feed(draw_tied_array(t, t.shape(high=9)))
    axis = t.int(-x.ndim, x.ndim - 1)
    return [*ops.sort(x, t.bool(), axis=axis), *ops.topk(x, t.int(1, 6), t.bool(), axis=axis)]


@case(gradient=True)
def build_sort_distinct_case(t):
    x = t.input(t.shape())
    return [ops.sort(x, t.bool())[0], ops.topk(x, t.int(1, 3), t.bool())[0]]


@case(gradient=True)
def build_topk_by_variable_case(t):
    k = t.feed(np.array([t.choice(-1, 1) * t.int(1, 6)], "int32"))
    mode = t.choice("KTH_ONLY", "VALUE_IDX_SORTED")
    return apply_operator("TopK", [t.input(t.shape(2)), k], params.TopK(mode))


@case(gradient=True)
def build_argsort_backward_case(t):
    x = t.input(t.shape(2))
    order = ops.topk(t.constant(x.shape), t.int(1, 5))[1]
    return apply_operator("ArgsortBackward", [t.input(order.shape), order, x])


@case(gradient=True)
def build_diagonals_case(t):
    x, k = t.input(t.shape(t.int(1, 2), low=3), t.choice(*DTYPES)), t.int(-2, 2)
    y = ops.diag(x, k)
    return [
        y,
        *apply_operator(
            "DiagBackward", [ops.shape_of(x), t.input(y.shape, x.dtype)], params.Diag(k)
        ),
    ]


@case()
def build_eye_case(t):
    size = ops.shape_of(t.input(t.shape(1)), 0)
    return ops.eye(size, t.choice(None, 3), t.int(-3, 3), t.choice(*DTYPES, "bool"))


@case(random=True)
def build_alloc_case(t):
    shape = ops.shape_of(t.input(t.shape()))
    return apply_operator("Alloc", [shape], params.DType(t.choice("Float32", "Int8")))


@case(gradient=True)
def build_dot_case(t):
    size, dtype = t.int(1, 6), t.choice("float32", "float32", "int32")
    return ops.dot(t.input((size,), dtype), t.input((t.choice(size, 1),), dtype))


@case(gradient=True, not_refereed="newer than 1.13.0")
def build_cross_case(t):
    rest = t.shape(2)
    axes = [t.int(0, 2) for _ in "ab"]
    inputs = [t.input(rest[:axis] + (3,) + rest[axis:]) for axis in axes]
    return apply_operator("Cross", inputs, params.Cross(axes[0], axes[1] - 3, t.int(-3, 2)))


@case(gradient=True)
def build_inverse_case(t):
    size = t.int(1, 5)
    x = t.array((*t.shape(2, high=3)[t.int(0, 2) :], size, size), low=-0.5, high=0.5)
    return ops.matinv(t.feed(x + 3 * np.eye(size, dtype="float32")[t.rng.permutation(size)]))


@case(gradient=True, not_exported="ONNX has no SVD", tolerance=1e-3)
def build_singular_values_case(t):
    x = t.input(t.shape(t.int(2, 3), high=4))
    u, s, vt = ops.svd(x)
    return [u * u, s, vt * vt, u @ vt, ops.svd(x, compute_uv=False)]  # all free of signs


@case(random=True)
def build_random_draws_case(t):
    x = t.input(t.shape(t.int(1, 2)), low=0.1, high=20)
    shape, seed = ops.shape_of(x), t.int(0, 99)
    return [
        ops.random_uniform(shape, -1, 2, seed=seed),
        ops.random_normal(shape, seed=seed),
        ops.random_gamma(x, 2, seed=seed),
        ops.random_beta(0.5, x, seed=seed),
        ops.random_poisson(x, seed=seed),
        ops.random_permutation(shape[0], seed=seed),
        ops.random_shuffle(x, seed=seed),
        ops.dropout(x, 0.3, seed=seed),
    ]


@case(random=True, not_refereed="newer than 1.13.0")
def build_newer_random_draws_case(t):
    x = t.input(t.shape(2, low=2), t.choice("float32", "float16"), low=0.1)
    classes = apply_operator("MultinomialRNG", [x], params.MultinomialRNG(1, 2, t.bool()))
    return classes + apply_operator("ExponentialRNG", [x], params.ExponentialRNG(1))
