"""Mesh, one-hot and coordinate-table indexing."""

from collections.abc import Sequence

import numpy as np

from mgekit.dtypes import INT32, Array
from mgekit.errors import GraphError
from mgekit.graph.nodes import Operator, Var, apply
from mgekit.graph.registry import Rules, register
from mgekit.graph.shapes import Shape, check_axis, unify_dims, unify_shapes
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Value
from mgekit.operators.core.arithmetic import equal, where
from mgekit.operators.core.checks import (
    check_dtype,
    check_integer,
    check_min_rank,
    check_rank,
    check_same_dtype,
)
from mgekit.operators.core.ranges import arange, cumsum
from mgekit.operators.core.reduce import count_elements
from mgekit.operators.core.shape import (
    concat,
    dimshuffle,
    flatten,
    reshape,
    shape_of,
    zeros,
    zeros_like,
)
from mgekit.operators.core.tensors import VarLike
from mgekit.operators.indexing.gathering import check_broadcastable, check_indices
from mgekit.operators.indexing.getitem import take
from mgekit.operators.indexing.slicing import (
    IndexItem,
    apply_index_operator,
    infer_slice_length,
    parse_index_items,
)

#: Replaces an invalid index, so that every back end rejects it and none counts from the end.
_OUT_OF_RANGE = 2**31 - 1


def _infer_mesh_shape(op: Operator, operands: Sequence[Var]) -> Shape:
    dims, batched = list(op.inputs[0].dims), op.type.startswith("Batched")
    for item in parse_index_items(op, operands):
        if item.idx is None:
            dims[item.axis] = infer_slice_length(dims[item.axis], item)
            continue
        check_rank("the index", item.idx, 1 + batched)
        check_indices(item.idx, dims[item.axis])
        if batched:
            if item.axis == 0:
                raise GraphError("the indexed axis must not be the batch axis, got axis 0")
            dims[0] = unify_dims(dims[0], item.idx.dims[0], "the batch sizes")
        dims[item.axis] = item.idx.dims[-1]
    return tuple(dims)


def _create_mesh_items(op: Operator, operands: Sequence[Var]) -> list[IndexItem[VarLike]]:
    """Return equivalent index arrays that broadcast to a grid over adjacent axes."""
    items: dict[int, IndexItem[VarLike]] = {
        item.axis: item for item in parse_index_items(op, operands)
    }
    axes = [axis for axis, item in items.items() if item.idx is not None]
    axis_range = (
        range(0 if op.type.startswith("Batched") else axes[0], axes[-1] + 1) if axes else ()
    )
    for axis in axis_range:
        item = items.get(axis, IndexItem(axis))
        if (index := item.idx) is None:
            index = arange(shape_of(op.inputs[0], axis))
            if axis in items:
                index = apply_index_operator("Subtensor", [index], [IndexItem(0, *item.parts)])
        pattern = [index.ndim - 1 if i == axis else -1 for i in axis_range]
        if index.ndim == 2:
            pattern[0] = 0
        items[axis] = IndexItem(axis, idx=dimshuffle(index, pattern))
    return list(items.values())


@register("MeshIndexing", "BatchedMeshIndexing")
class Mesh(Rules):
    """Each index vector selects along its own axis. A batched index has a row for each sample."""

    def shapes(self, op: Operator, x: Var, *operands: Var) -> Shape:
        return _infer_mesh_shape(op, operands)

    def decompose(self, op: Operator, x: Var, *operands: Var) -> Var:
        return apply_index_operator("IndexingMultiAxisVec", [x], _create_mesh_items(op, operands))


@register(
    "SetMeshIndexing", "IncrMeshIndexing", "BatchedSetMeshIndexing", "BatchedIncrMeshIndexing"
)
class ModifyMesh(Rules):
    def shapes(self, op: Operator, x: Var, value: Var, *operands: Var) -> Shape:
        check_same_dtype("x and value", x, value)
        check_broadcastable(value, _infer_mesh_shape(op, operands))
        return x.dims

    def decompose(self, op: Operator, x: Var, value: Var, *operands: Var) -> Var:
        type = "IndexingSetMultiAxisVec" if "Set" in op.type else "IndexingIncrMultiAxisVec"
        return apply_index_operator(type, [x, value], _create_mesh_items(op, operands))


def _infer_one_hot_shape(op: Operator, x: Var, index: Var) -> Shape:
    check_integer("index", index)
    check_min_rank("x", x, 2)
    axis = check_axis(op.param.axis, x.ndim)
    rest = unify_shapes(
        x.dims[:axis] + x.dims[axis + 1 :], index.dims, "the shapes of x without its axis and index"
    )
    return rest[:axis] + (1,) + rest[axis:]


def _validate_class_indices(op: Operator, x: Array, index: Array) -> Array:
    size = x.shape[op.param.axis]
    invalid_indices = index[(index < 0) | (index >= size)]
    if invalid_indices.size:
        raise GraphError(f"{op!r}: index {invalid_indices[0]} is out of range for {size} classes")
    return np.expand_dims(index, op.param.axis)


def _lower_class_indices(op: Operator, g: Emitter, index: Value) -> Value:
    index = g.cast(index, INT32)
    return g.op("Unsqueeze", g.op("Where", index < 0, _OUT_OF_RANGE, index), [op.param.axis])


@register()
class IndexingOneHot(Rules):
    """Selects one element along the axis for each position. Negative indices are invalid."""

    def shapes(self, op: Operator, x: Var, index: Var) -> Shape:
        return _infer_one_hot_shape(op, x, index)

    def kernel(self, op: Operator, x: Array, index: Array) -> Array:
        return np.take_along_axis(x, _validate_class_indices(op, x, index), op.param.axis)

    def gradient(self, op: Operator, dy: Var) -> Var:
        x, index = op.inputs
        return apply("IndexingSetOneHot", [zeros_like(x), index, dy], op.param)

    def lower(self, op: Operator, g: Emitter, x: Value, index: Value) -> Value:
        return g.op("GatherElements", x, _lower_class_indices(op, g, index), axis=op.param.axis)


@register()
class IndexingSetOneHot(Rules):
    def shapes(self, op: Operator, x: Var, index: Var, value: Var) -> Shape:
        check_same_dtype("x and value", x, value)
        unify_shapes(
            _infer_one_hot_shape(op, x, index), value.dims, "the shapes of the selection and value"
        )
        return x.dims

    def kernel(self, op: Operator, x: Array, index: Array, value: Array) -> Array:
        y = x.copy()
        np.put_along_axis(y, _validate_class_indices(op, x, index), value, op.param.axis)
        return y

    def gradient(self, op: Operator, dy: Var) -> list[Var | None]:
        _, index, value = op.inputs
        dx = apply("IndexingSetOneHot", [dy, index, zeros_like(value)], op.param)
        return [dx, None, apply("IndexingOneHot", [dy, index], op.param)]

    def lower(self, op: Operator, g: Emitter, x: Value, index: Value, value: Value) -> Value:
        return g.op(
            "ScatterElements", x, _lower_class_indices(op, g, index), value, axis=op.param.axis
        )


def _infer_remap_shape(x: Var, table: Var) -> Shape:
    check_dtype("table", table, INT32)
    check_min_rank("table", table, 2)
    unify_dims(table.dims[-1], x.ndim, "the last dimension of table and the rank of x")
    return table.dims[:-1]


def _create_coordinate_items(x: Var, table: Var) -> list[IndexItem[VarLike]]:
    table = where(table < 0, _OUT_OF_RANGE, table)
    return [IndexItem(axis, idx=take(table, axis, -1)) for axis in range(x.ndim)]


@register()
class IndexingRemap(Rules):
    """The last axis of `table` contains the coordinates of the element to gather."""

    def shapes(self, op: Operator, x: Var, table: Var) -> Shape:
        return _infer_remap_shape(x, table)

    def decompose(self, op: Operator, x: Var, table: Var) -> Var:
        return apply_index_operator("IndexingMultiAxisVec", [x], _create_coordinate_items(x, table))


@register()
class IndexingRemapBackward(Rules):
    def shapes(self, op: Operator, dy: Var, table: Var, x: Var) -> Shape:
        unify_shapes(
            dy.dims, _infer_remap_shape(x, table), "the shapes of dy and the forward output"
        )
        return x.dims

    def decompose(self, op: Operator, dy: Var, table: Var, x: Var) -> Var:
        blank = zeros(shape_of(x), dy.dtype)
        return apply_index_operator(
            "IndexingIncrMultiAxisVec", [blank, dy], _create_coordinate_items(x, table)
        )


@register()
class ParamPackConcat(Rules):
    """From MegEngine 0.3. `table` lists each element's input, then its offset or -1 for padding."""

    def shapes(self, op: Operator, first: Var, *others: Var) -> Shape:
        *parts, table = op.inputs
        if not parts:
            raise GraphError("the input count must be 2 or more, got 1")
        check_same_dtype("the data inputs", *parts)
        check_dtype("table", table, INT32)
        check_rank("table", table, 1)
        return (table.dims[0] // 2,)

    def decompose(self, op: Operator, *inputs: Var) -> Var:
        *parts, table = inputs
        sources, offsets = (take(reshape(table, [2, -1]), row, 0) for row in (0, 1))
        sources = where(offsets < 0, 0, sources)
        sizes = concat([count_elements(x) for x in parts])
        positions = take(cumsum(sizes, 0, exclusive=True), sources, 0) + offsets
        positions = where(
            (offsets < take(sizes, sources, 0)) & (offsets >= -1), positions, _OUT_OF_RANGE
        )
        packed = concat([*map(flatten, parts), zeros(1, op.output.dtype)])
        return take(packed, where(equal(offsets, -1), -1, positions), 0)
