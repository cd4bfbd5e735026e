"""Sorting and searching.

As in MegEngine, equal elements keep their order when ascending and reverse it when descending.
MegEngine's order for NaN is undefined. mgekit sorts NaN as +inf.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mgekit import params
from mgekit.dtypes import BOOL, FLOAT32, INT32, Array, DType
from mgekit.errors import GraphError
from mgekit.graph.nodes import Operator, Var, apply
from mgekit.graph.registry import Rules, register
from mgekit.graph.shapes import (
    Dim,
    Shape,
    Symbol,
    check_axis,
    is_static,
    unify_dims,
    unify_shapes,
)
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Value
from mgekit.operators.core.arithmetic import elemwise
from mgekit.operators.core.checks import check_rank
from mgekit.operators.core.ranges import check_scalars
from mgekit.operators.core.reduce import prod, sum
from mgekit.operators.core.shape import (
    as_shape_var,
    expand_dims,
    flatten,
    get_dim_vars,
    reshape,
    shape_of,
    squeeze,
    swapaxes,
    zeros_like,
)
from mgekit.operators.core.tensors import VarLike, as_var
from mgekit.operators.indexing.getitem import scatter

__all__ = ["argmax", "argmin", "argsort", "sort", "topk"]


def argmax(x: VarLike, axis: int | None = None, keepdims: bool = False) -> Var:
    """The position of the first largest element, or of the last NaN. None flattens `x`.

    Args:
        x: The tensor.
        axis: The axis to search.
        keepdims: Whether to keep the reduced axes, with size 1.
    """
    return _apply_arg_reduction("Argmax", as_var(x), axis, keepdims)


def argmin(x: VarLike, axis: int | None = None, keepdims: bool = False) -> Var:
    """The position of the first smallest element, or of the last NaN. None flattens `x`.

    Args:
        x: The tensor.
        axis: The axis to search.
        keepdims: Whether to keep the reduced axes, with size 1.
    """
    return _apply_arg_reduction("Argmin", as_var(x), axis, keepdims)


def _apply_arg_reduction(type: str, x: Var, axis: int | None, keepdims: bool) -> Var:
    x = x.astype(INT32) if x.dtype == BOOL else x
    if axis is None:
        y = apply(type, [flatten(x)], params.Axis(0))
        return expand_dims(y, range(x.ndim - 1)) if keepdims else y
    y = apply(type, [x], params.Axis(check_axis(axis, x.ndim)))
    return y if keepdims else squeeze(y, axis)


def sort(x: VarLike, descending: bool = False, *, axis: int = -1) -> tuple[Var, Var]:
    """The sorted values, and the positions that they had.

    Args:
        x: The tensor.
        descending: Whether the largest comes first.
        axis: The axis to sort.
    """
    param = params.Argsort("DESCENDING" if descending else "ASCENDING")
    return _apply_to_rows(as_var(x), axis, lambda rows: Operator("Argsort", [rows], [param]))


def argsort(x: VarLike, descending: bool = False, *, axis: int = -1) -> Var:
    """The positions that would sort `x`.

    Args:
        x: The tensor.
        descending: Whether the largest comes first.
        axis: The axis to sort.
    """
    return sort(x, descending, axis=axis)[1]


def topk(x: VarLike, k: int | Var, descending: bool = False, *, axis: int = -1) -> tuple[Var, Var]:
    """The `k` smallest values in order, or the largest if `descending`, and their positions.

    Args:
        x: The tensor.
        k: The number of values to return.
        descending: Whether the largest comes first.
        axis: The axis to search.
    """
    if not isinstance(k, Var) and k <= 0:
        raise GraphError(f"k must be positive, got {k}")
    count, param = as_shape_var(-k if descending else k), params.TopK("VALUE_IDX_SORTED")
    return _apply_to_rows(as_var(x), axis, lambda rows: Operator("TopK", [rows, count], [param]))


def _apply_to_rows(x: Var, axis: int, build: Callable[[Var], Operator]) -> tuple[Var, Var]:
    """MegEngine sorts only the rows of a matrix."""
    x = swapaxes(x, axis, -1)
    *outer, size = get_dim_vars(x)
    rows = x if x.ndim == 2 else reshape(x, [prod(as_shape_var(outer)), size])
    results = build(rows).outputs
    if x.ndim != 2:
        results = tuple(reshape(y, [*outer, shape_of(y, 1)]) for y in results)
    values, positions = (swapaxes(y, axis, -1) for y in results)
    return values, positions


@register("Argmax", "Argmin")
class ArgReduction(Rules):
    infers_values = True

    def dtypes(self, op: Operator, x: Var) -> DType:
        return INT32

    def shapes(self, op: Operator, x: Var) -> Shape:
        axis = check_axis(op.param.axis, x.ndim)
        if x.dims[axis] == 0:
            raise GraphError(f"axis {axis} must not be empty, got the shape {x.dims}")
        return x.dims[:axis] + (1,) + x.dims[axis + 1 :]

    def kernel(self, op: Operator, x: Array) -> Array:
        axis = op.param.axis
        best = (np.argmax if op.type == "Argmax" else np.argmin)(x, axis, keepdims=True)
        if (nan := x != x).any():
            last = x.shape[axis] - 1 - np.flip(nan, axis).argmax(axis, keepdims=True)
            return np.where(nan.any(axis, keepdims=True), last, best)
        return best

    def lower(self, op: Operator, g: Emitter, x: Value) -> Value:
        axis, name = op.param.axis, "ArgMax" if op.type == "Argmax" else "ArgMin"
        if not op.inputs[0].dtype.is_float:
            return g.op(name, x, axis=axis)
        x = g.cast(x, FLOAT32)
        nan = g.op("IsNaN", x)  # ONNX does not specify the order of NaN
        last = g.op("ArgMax", g.cast(nan, FLOAT32), axis=axis, select_last_index=1)
        has_nan = g.op("GatherElements", nan, last, axis=axis)
        return g.op("Where", has_nan, last, g.op(name, x, axis=axis))


def _get_matrix_dims(x: Var) -> Shape:
    check_rank("the input", x, 2)
    return x.dims


def _argsort_rows(x: Array, descending: bool) -> Array:
    keys = np.where(np.isnan(x), np.inf, x) if x.dtype.kind == "f" else x
    order = np.argsort(keys, axis=1, kind="stable")
    return order[:, ::-1] if descending else order


def _lower_argsort(op: Operator, g: Emitter, x: Value, count: Any, descending: bool) -> Value:
    """Emit the first `count` columns of `_argsort_rows`."""
    if op.inputs[0].dtype.is_float:
        x = g.cast(x, FLOAT32)
        x = g.op("Where", g.op("IsNaN", x), np.inf, x)
    if not descending:
        return g.ops("TopK", x, count, results=[None, "int64"], largest=0)[1]
    # ONNX breaks ties by the lowest index, so reverse the rows first.
    backwards = g.op("Slice", x, [-1], [-(2**63)], [1], [-1])
    return (
        _lower_row_length(op, g, x)
        - 1
        - g.ops("TopK", backwards, count, results=[None, "int64"])[1]
    )


def _lower_row_length(op: Operator, g: Emitter, x: Value) -> Value:
    size = op.inputs[0].dims[1]
    return g.op("Shape", x, start=1) if isinstance(size, Symbol) else g.const([size])


def _scatter_sorted_gradient(op: Operator, dy: Var) -> Var:
    return apply("ArgsortBackward", [dy, op.outputs[1], op.inputs[0]], params.Empty())


@register()
class Argsort(Rules):
    infers_values = True

    def dtypes(self, op: Operator, x: Var) -> list[DType]:
        return [x.dtype, INT32]

    def shapes(self, op: Operator, x: Var) -> list[Shape]:
        return [_get_matrix_dims(x)] * 2

    def kernel(self, op: Operator, x: Array) -> list[Array]:
        order = _argsort_rows(x, op.param.order == "DESCENDING")
        return [np.take_along_axis(x, order, 1), order]

    def gradient(self, op: Operator, dy: Var, _: None) -> Var:
        return _scatter_sorted_gradient(op, dy)

    def lower(self, op: Operator, g: Emitter, x: Value) -> list[Value]:
        order = _lower_argsort(
            op, g, x, _lower_row_length(op, g, x), op.param.order == "DESCENDING"
        )
        return [g.op("GatherElements", x, order, axis=1), order]


@register()
class ArgsortBackward(Rules):
    def shapes(self, op: Operator, dy: Var, order: Var, x: Var) -> Shape:
        rows, _ = unify_shapes(_get_matrix_dims(dy), order.dims, "the shapes of dy and order")
        return unify_dims(rows, _get_matrix_dims(x)[0], "the row counts of dy and x"), x.dims[1]

    def decompose(self, op: Operator, dy: Var, order: Var, x: Var) -> Var:
        return scatter(zeros_like(x).astype(dy.dtype), 1, order, dy)


@register()
class TopK(Rules):
    """A positive k selects the smallest elements and a negative k the largest, at most a full row.

    The VALUE_IDX_NOSORT mode also sorts its output.
    """

    def dtypes(self, op: Operator, x: Var, k: Var) -> Sequence[DType]:
        return [x.dtype] if op.param.mode == "KTH_ONLY" else [x.dtype, INT32]

    def _get_k(self, op: Operator) -> Dim:
        k = op.inputs[1]
        return k.get_elements()[0] if is_static(k.dims) else Symbol()

    def shapes(self, op: Operator, x: Var, k: Var) -> list[Shape]:
        check_scalars(k)
        (rows, size), count = _get_matrix_dims(x), self._get_k(op)
        if count == 0:
            raise GraphError("k must be nonzero, got 0")
        if op.param.mode == "KTH_ONLY":
            if size == 0:
                raise GraphError(f"the rows of x must not be empty, got the shape {x.dims}")
            return [(rows,)]
        known = isinstance(count, int) and isinstance(size, int)
        return [(rows, min(abs(int(count)), int(size)) if known else Symbol())] * 2

    def kernel(self, op: Operator, x: Array, k: Array) -> list[Array]:
        count = int(k.item())
        order = _argsort_rows(x, count < 0)[:, : abs(count)]
        values = np.take_along_axis(x, order, 1)
        return [values[:, -1]] if op.param.mode == "KTH_ONLY" else [values, order]

    def gradient(self, op: Operator, dy: Var, _: None = None) -> Var:
        if op.param.mode != "KTH_ONLY":
            return _scatter_sorted_gradient(op, dy)
        ties = elemwise("EQ", expand_dims(op.output, 1), op.inputs[0])  # ties share the gradient
        return ties * expand_dims(dy, 1) / sum(ties, 1, keepdims=True)

    def lower(self, op: Operator, g: Emitter, x: Value, k: Value) -> list[Value]:
        width, known = _lower_row_length(op, g, x), self._get_k(op)
        if isinstance(known, Symbol):
            k = g.index(g.scalar(k))
            columns = g.op("Range", 0, g.op("Min", g.op("Abs", k), g.scalar(width)), 1)
            columns = g.op("Where", k > 0, columns, -1 - columns)
            order = g.op("Gather", _lower_argsort(op, g, x, width, False), columns, axis=1)
        else:
            count: Any = [abs(known)]
            count = (
                g.op("Min", width, count) if width.array is None else [min(*count, *width.array)]
            )
            order = _lower_argsort(op, g, x, count, known < 0)
        values = g.op("GatherElements", x, order, axis=1)
        if op.param.mode == "KTH_ONLY":
            return [g.op("Gather", values, g.const(-1, "int64"), axis=1)]
        return [values, order]
