"""The Gather and Scatter families, and selection by a mask."""

from collections.abc import Callable

import numpy as np

from mgekit.frontends.onnx.converter_registry import (
    NodeContext,
    register_converter,
    require_choice,
    require_supported,
)
from mgekit.frontends.onnx.converters.shape_ops import reshape_value
from mgekit.frontends.onnx.converters.slicing_ops import MAX_INDEX_ITEMS, pad_axis
from mgekit.frontends.onnx.dim_arithmetic import (
    DimValue,
    align_to_axis,
    create_iota,
    get_shape,
    is_shape_like,
    multiply_all,
    replace_dim,
)
from mgekit.frontends.onnx.onnx_values import OnnxValue, wrap_constant, wrap_var
from mgekit.graph.nodes import Var
from mgekit.graph.shapes import check_axis, require
from mgekit.operators.core import arithmetic as a
from mgekit.operators.core.shape import as_shape_var, broadcast_to, expand_dims, reshape, stack
from mgekit.operators.indexing import getitem as indexing
from mgekit.operators.indexing.selection import cond_take, nonzero
from mgekit.operators.indexing.slicing import IndexItem, apply_index_operator
from mgekit.operators.indexing.sorting import argsort
from mgekit.transforms.lite.arithmetic_workarounds import multiply_exactly


@register_converter("Gather")
def convert_gather(
    node: NodeContext, x: OnnxValue, indices: OnnxValue, *, axis: int = 0
) -> OnnxValue:
    axis = check_axis(axis, x.rank)
    if indices.array is not None and indices.rank == 1 == x.rank and is_shape_like(x.stored):
        entries = x.get_entries()  # by element, so that inference propagates the dimensions
        if selected := [entries[i] for i in indices.require_ints("indices")]:
            return x.wrap_result(as_shape_var(selected))
    if indices.rank == 0:
        return select_index(x, axis, indices)
    return x.wrap_result(indexing.take(x.stored, indices.var, axis))


def select_index(x: OnnxValue, axis: int, index: OnnxValue) -> OnnxValue:
    return x.wrap_result(
        apply_index_operator("Subtensor", [x.stored], [IndexItem(axis, idx=index.var)]), x.rank - 1
    )


def _apply_advanced_index(mode: str, x: Var, coordinates: list[Var], *values: Var) -> Var:
    """Index the leading axes of `x`. `mode` is "" to read, "Set" to write or "Incr" to add."""
    shape = get_shape(x)
    if len(coordinates) > MAX_INDEX_ITEMS:
        merged = [_ravel_coordinates(coordinates[:2], shape[:2]), *coordinates[2:]]
        y = _apply_advanced_index(
            mode, reshape(x, [multiply_all(shape[:2]), *shape[2:]]), merged, *values
        )
        return reshape(y, shape) if mode else y
    items = [IndexItem(i, idx=index) for i, index in enumerate(coordinates)]
    return apply_index_operator(f"Indexing{mode}MultiAxisVec", [x, *values], items)


def _build_coordinate_grids(x: OnnxValue, indices: OnnxValue, axis: int) -> list[Var]:
    """Return coordinates that are `indices` along `axis`, and the identity along other axes."""
    require(indices.rank == x.rank, f"indices must have rank {x.rank}, got {indices.rank}")
    grids = [create_iota(size, i, x.rank) for i, size in enumerate(indices.dim_values)]
    return replace_dim(grids, check_axis(axis, x.rank), indices.var)


@register_converter("GatherElements")
def convert_gather_elements(
    node: NodeContext, x: OnnxValue, indices: OnnxValue, *, axis: int = 0
) -> Var:
    return _apply_advanced_index("", x.stored, _build_coordinate_grids(x, indices, axis))


def _ravel_coordinates(coordinates: list[Var], extents: list[DimValue]) -> Var:
    """Return the flat index of each coordinate tuple, like `np.ravel_multi_index`.

    An out-of-range coordinate produces an out-of-range index, so that the run fails.
    """
    flat_index: Var | None = None
    violations: Var | None = None
    for index, extent in zip(coordinates, extents):
        index = index + a.elemwise("LT", index, 0) * extent
        is_out_of_range = a.elemwise("LT", index, 0) + a.elemwise("LEQ", extent, index)
        flat_index = (
            index
            if flat_index is None
            else multiply_exactly(flat_index, as_shape_var(extent)) + index
        )
        violations = is_out_of_range if violations is None else violations + is_out_of_range
    assert flat_index is not None and violations is not None
    return a.where(violations, multiply_all(extents), flat_index)


def _split_coordinates(indices: OnnxValue) -> list[Var]:
    """Split the last axis of `indices` into one coordinate vector for each indexed axis."""
    count = int(indices.dims[-1])
    table = reshape(indices.var, [multiply_all(indices.dim_values[:-1]), count])
    return [table[:, i] for i in range(count)]


@register_converter("GatherND")
def convert_gather_nd(
    node: NodeContext, x: OnnxValue, indices: OnnxValue, *, batch_dims: int = 0
) -> OnnxValue:
    leading_dims, coordinates = indices.dim_values[:-1], _split_coordinates(indices)
    batches = [
        reshape(
            broadcast_to(create_iota(leading_dims[i], i, len(leading_dims)), leading_dims),
            [multiply_all(leading_dims)],
        )
        for i in range(batch_dims)
    ]
    gathered = _apply_advanced_index("", x.stored, batches + coordinates)
    return reshape_value(
        x.wrap_result(gathered), leading_dims + x.dim_values[batch_dims + len(coordinates) :]
    )


_COMBINE: dict[str, Callable[[Var, Var], Var]] = {
    "mul": multiply_exactly,
    "max": a.maximum,
    "min": a.minimum,
}


def _scatter_updates(
    x: OnnxValue, coordinates: list[Var], updates: OnnxValue, reduction: str
) -> Var:
    """Scatter `updates` into `x` at `coordinates`, one vector for each leading axis."""
    require_choice("reduction", reduction, "none", "add", "mean", *_COMBINE)
    count, extents = get_shape(coordinates[0])[0], x.dim_values[: len(coordinates)]
    rest = x.dim_values[len(coordinates) :]
    y, values = x.numeric_var, reshape(updates.numeric_var, [count, *rest])
    if reduction == "none":
        return _apply_advanced_index("Set", y, coordinates, values)
    if reduction in ("add", "mean"):
        y = _apply_advanced_index("Incr", y, coordinates, values)
        if reduction == "add":
            return y
        terms = _apply_advanced_index(
            "Incr", broadcast_to(1, extents), coordinates, broadcast_to(1, [count])
        )
        terms = expand_dims(terms, range(len(extents), x.rank))
        return y / terms if x.is_float else y // terms
    rows, values = _reduce_duplicate_rows(
        _ravel_coordinates(coordinates, extents), values, _COMBINE[reduction]
    )
    y = reshape(y, [multiply_all(extents), *rest])
    values = _COMBINE[reduction](indexing.take(y, rows, 0), values)
    return reshape(_apply_advanced_index("Set", y, [rows], values), x.dim_values)


def _reduce_duplicate_rows(
    rows: Var, values: Var, combine: Callable[[Var, Var], Var]
) -> tuple[Var, Var]:
    """Reduce the values of duplicate rows, since MegEngine's scatter can only add."""
    order = argsort(rows)
    rows, values = indexing.take(rows, order, 0), indexing.take(values, order, 0)
    (count,), positions = rows.dims, create_iota(get_shape(rows)[0])
    # A segmented scan: each step doubles the distance over which duplicates are combined.
    for step in range((count - 1).bit_length() if isinstance(count, int) else 30):
        earlier = a.maximum(positions - (1 << step), 0)
        same = (positions >= 1 << step) & a.equal(indexing.take(rows, earlier, 0), rows)
        both = combine(indexing.take(values, earlier, 0), values)
        values = a.where(align_to_axis(same, 0, values.ndim), both, values)
    rows, last = cond_take(a.not_equal(rows, pad_axis(rows, 0, 0, 1, -1)[1:]), rows)
    return rows, indexing.take(values, last, 0)


@register_converter("ScatterND")
def convert_scatter_nd(
    node: NodeContext,
    x: OnnxValue,
    indices: OnnxValue,
    updates: OnnxValue,
    *,
    reduction: str = "none",
) -> OnnxValue:
    coordinates, whole = _split_coordinates(indices) if indices.dims[-1] != 0 else [], x
    if not coordinates:  # an empty index tuple addresses the whole tensor
        coordinates = [broadcast_to(0, [multiply_all(indices.dim_values[:-1])])]
        whole = reshape_value(x, [1, *x.dim_values])
    return reshape_value(
        x.wrap_result(_scatter_updates(whole, coordinates, updates, reduction)), x.dim_values
    )


@register_converter("ScatterElements", "Scatter")
def convert_scatter_elements(
    node: NodeContext,
    x: OnnxValue,
    indices: OnnxValue,
    updates: OnnxValue,
    *,
    axis: int = 0,
    reduction: str = "none",
) -> OnnxValue:
    shape, grids = indices.dim_values, _build_coordinate_grids(x, indices, axis)
    coordinates = [reshape(broadcast_to(grid, shape), [multiply_all(shape)]) for grid in grids]
    return x.wrap_result(_scatter_updates(x, coordinates, updates, reduction))


@register_converter("TensorScatter")
def convert_tensor_scatter(
    node: NodeContext,
    cache: OnnxValue,
    update: OnnxValue,
    starts: OnnxValue | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> OnnxValue:
    require_choice("mode", mode, "linear", "circular")
    axis, shape = check_axis(axis, cache.rank), update.dim_values
    positions = create_iota(shape[axis], axis, cache.rank)
    positions = (
        positions if starts is None else positions + align_to_axis(starts.var, 0, cache.rank)
    )
    positions = positions % node.read_shape(cache)[axis] if mode == "circular" else positions
    indices = wrap_var(broadcast_to(positions, shape), "int64")
    return convert_scatter_elements(node, cache, indices, update, axis=axis)


@register_converter("ReverseSequence")
def convert_reverse_sequence(
    node: NodeContext, x: OnnxValue, lengths: OnnxValue, *, batch_axis: int = 1, time_axis: int = 0
) -> Var:
    return reverse_sequences(x.stored, lengths.var, time_axis, batch_axis)


def reverse_sequences(x: Var, lengths: Var, time_axis: int = 0, batch_axis: int = 1) -> Var:
    """Reverse each sequence up to its length. Time and batch are the first two axes."""
    require(
        {time_axis, batch_axis} == {0, 1},
        f"time_axis and batch_axis must be 0 and 1 in any order, got {time_axis} and {batch_axis}",
    )
    time_indices, ends = (
        create_iota(get_shape(x)[time_axis], time_axis, 2),
        align_to_axis(lengths, batch_axis, 2),
    )
    items = [
        IndexItem(
            time_axis, idx=a.where(time_indices < ends, ends - 1 - time_indices, time_indices)
        ),
        IndexItem(batch_axis, idx=create_iota(get_shape(x)[batch_axis], batch_axis, 2)),
    ]
    return apply_index_operator("IndexingMultiAxisVec", [x], items)


@register_converter("NonZero")
def convert_non_zero(node: NodeContext, x: OnnxValue) -> OnnxValue:
    require_supported(x.rank, "input 'X' must have rank 1 or more, got rank 0")
    if x.array is not None:
        return wrap_constant(np.nonzero(x.array), "int64")
    return wrap_var(stack(nonzero(x.var)), "int64")


@register_converter("Compress")
def convert_compress(
    node: NodeContext, x: OnnxValue, condition: OnnxValue, *, axis: int | None = None
) -> Var:
    data = reshape_value(x, [multiply_all(x.dim_values)]) if axis is None else x
    return indexing.take(data.stored, nonzero(condition.var)[0], axis or 0)
