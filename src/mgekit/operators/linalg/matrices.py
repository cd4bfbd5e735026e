"""Diagonals, products of vectors, inverses and singular values."""

from typing import Any

import numpy as np

from mgekit import params
from mgekit.dtypes import FLOAT32, Array, DType, as_dtype
from mgekit.errors import GraphError
from mgekit.graph.nodes import Operator, Var, apply
from mgekit.graph.registry import Rules, register
from mgekit.graph.shapes import (
    Dim,
    Shape,
    Symbol,
    broadcast_shapes,
    check_axis,
    is_static,
    unify_dims,
    unify_shapes,
)
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Value
from mgekit.operators.core.arithmetic import equal, minimum, promote_operands, widen
from mgekit.operators.core.checks import check_float, check_min_rank, check_rank, check_same_dtype
from mgekit.operators.core.ranges import arange
from mgekit.operators.core.reduce import sum
from mgekit.operators.core.shape import (
    as_shape_var,
    expand_dims,
    get_dim_vars,
    get_shape_dims,
    shape_of,
    swapaxes,
    transpose,
    zeros,
)
from mgekit.operators.core.tensors import VarLike, as_var
from mgekit.operators.indexing.getitem import take
from mgekit.operators.indexing.slicing import IndexItem, apply_index_operator

__all__ = ["diag", "dot", "eye", "matinv", "svd"]

#: A matrix is singular if sum(|x * inverse.T|), a scale-invariant condition number, reaches this.
_SINGULARITY_THRESHOLD = 1e13


def eye(n: int | Var, m: int | Var | None = None, k: int = 0, dtype: Any = "float32") -> Var:
    """An `n` by `m` matrix with ones on the `k`-th diagonal.

    Args:
        n: The number of rows.
        m: The number of columns, by default `n`.
        k: The offset above the main diagonal.
        dtype: The dtype of the result.
    """
    shape = as_shape_var([n, n if m is None else m])
    return apply("Eye", [shape], params.Eye(k, as_dtype(dtype).type))


def diag(x: VarLike, k: int = 0) -> Var:
    """The `k`-th diagonal of a matrix, or the matrix with a vector on that diagonal.

    Args:
        x: A matrix or a vector.
        k: The offset above the main diagonal.
    """
    return apply("Diag", [as_var(x)], params.Diag(k))


def dot(x: VarLike, y: VarLike) -> Var:
    """The inner product of two vectors.

    Args:
        x: One vector.
        y: The other.
    """
    return apply("Dot", promote_operands(x, y), params.Empty())


def matinv(x: VarLike) -> Var:
    """The inverse of each matrix in the last two axes. Running fails on a singular one.

    Args:
        x: Square matrices.
    """
    return apply("MatrixInverse", promote_operands(x, floating=True), params.Empty())


def svd(x: VarLike, full_matrices: bool = False, compute_uv: bool = True) -> Any:
    """`(u, s, vt)`, or only the singular values `s`, of each matrix in the last two axes.

    Args:
        x: The matrices.
        full_matrices: Whether `u` and `vt` are square.
        compute_uv: Whether to return `u` and `vt`.
    """
    param = params.SVD(bool(full_matrices), bool(compute_uv))
    outputs = Operator("SVD", [as_var(x).astype(FLOAT32)], [param]).outputs
    return outputs if compute_uv else outputs[0]


@register()
class Eye(Rules):
    def dtypes(self, op: Operator, shape: Var) -> DType:
        return DType(op.param.dtype)

    def shapes(self, op: Operator, shape: Var) -> Shape:
        dims = get_shape_dims(shape)
        if len(dims) > 2:
            raise GraphError(f"the shape must have 1 or 2 dimensions, got {dims}")
        return dims[0], dims[-1]

    def decompose(self, op: Operator, shape: Var) -> Var:
        rows, columns = (arange(take(shape, i, 0)) for i in (0, -1))
        return equal(columns - expand_dims(rows, 1), op.param.k).astype(op.output.dtype)


def _create_diagonal_items(count: Var, k: int) -> list[IndexItem[VarLike]]:
    indices = arange(count)
    return [IndexItem(0, idx=indices + max(-k, 0)), IndexItem(1, idx=indices + max(k, 0))]


def _infer_diag_shape(dims: Shape, k: int) -> Shape:
    if len(dims) not in (1, 2):
        raise GraphError(f"the input must have rank 1 or 2, got {len(dims)}")
    if len(dims) == 1:
        return (dims[0] + abs(k),) * 2
    size = _get_min_dim(dims[0] - max(-k, 0), dims[1] - max(k, 0))
    if 0 in dims:
        return (0,)
    if not isinstance(size, Symbol) and size <= 0:
        raise GraphError(f"k must select a diagonal of the matrix of shape {dims}, got {k}")
    return (size,)


def _get_min_dim(a: Dim, b: Dim) -> Dim:
    return a if a == b else min(int(a), int(b)) if is_static((a, b)) else Symbol()


def _scatter_diagonal(shape: Any, vector: Var, k: int) -> Var:
    data = [zeros(shape, vector.dtype), vector]
    return apply_index_operator(
        "IndexingSetMultiAxisVec", data, _create_diagonal_items(shape_of(vector, 0), k)
    )


@register()
class Diag(Rules):
    def shapes(self, op: Operator, x: Var) -> Shape:
        return _infer_diag_shape(x.dims, op.param.k)

    def decompose(self, op: Operator, x: Var) -> Var:
        k = op.param.k
        if x.ndim == 1:
            return _scatter_diagonal([shape_of(x, 0) + abs(k)] * 2, x, k)
        rows, columns = get_dim_vars(x)
        count = minimum(rows - max(-k, 0), columns - max(k, 0))
        return apply_index_operator("IndexingMultiAxisVec", [x], _create_diagonal_items(count, k))


@register()
class DiagBackward(Rules):
    def dtypes(self, op: Operator, shape: Var, dy: Var) -> DType:
        return dy.dtype

    def shapes(self, op: Operator, shape: Var, dy: Var) -> Shape:
        dims = get_shape_dims(shape)
        unify_shapes(
            _infer_diag_shape(dims, op.param.k), dy.dims, "the shapes of the forward output and dy"
        )
        return dims

    def decompose(self, op: Operator, shape: Var, dy: Var) -> Var:
        return diag(dy, op.param.k) if dy.ndim == 2 else _scatter_diagonal(shape, dy, op.param.k)


@register()
class Dot(Rules):
    """Either vector may have a single element, which is broadcast."""

    def shapes(self, op: Operator, a: Var, b: Var) -> Shape:
        check_rank("a", a, 1)
        check_rank("b", b, 1)
        check_same_dtype("a and b", a, b)
        broadcast_shapes(a.dims, b.dims)
        return (1,)

    def decompose(self, op: Operator, a: Var, b: Var) -> Var:
        return sum(widen(a) * widen(b)).astype(op.output.dtype)


def _get_moveaxis_permutation(rank: int, old: int, new: int) -> list[int]:
    """Return the permutation that moves the axis `old` to `new`."""
    order = list(range(rank))
    order.insert(check_axis(new, rank), order.pop(check_axis(old, rank)))
    return order


@register()
class Cross(Rules):
    def _get_permutations(self, op: Operator) -> list[list[int]]:
        axes = op.param.axisa, op.param.axisb
        return [
            _get_moveaxis_permutation(x.ndim, axis, op.param.axisc)
            for x, axis in zip(op.inputs, axes)
        ]

    def shapes(self, op: Operator, a: Var, b: Var) -> Shape:
        check_same_dtype("a and b", a, b)
        first, second = (
            [x.dims[i] for i in order] for x, order in zip((a, b), self._get_permutations(op))
        )
        dims = list(unify_shapes(first, second, "the shapes of a and b"))
        dims[op.param.axisc] = unify_dims(
            dims[op.param.axisc], 3, "the actual and required vector lengths"
        )
        return tuple(dims)

    def decompose(self, op: Operator, *inputs: Var) -> Var:
        (a1, a2), (b1, b2) = (
            [
                take(transpose(x, order), rotation, op.param.axisc)
                for rotation in ([1, 2, 0], [2, 0, 1])
            ]
            for x, order in zip(inputs, self._get_permutations(op))
        )
        return a1 * b2 - a2 * b1


def _split_matrix_dims(x: Var) -> tuple[Shape, Dim, Dim]:
    check_min_rank("x", x, 2)
    check_float("x", x)
    return x.dims[:-2], x.dims[-2], x.dims[-1]


def _transpose_matrices(x: Var) -> Var:
    return swapaxes(x, -1, -2)


@register()
class MatrixInverse(Rules):
    def shapes(self, op: Operator, x: Var) -> Shape:
        batch, rows, columns = _split_matrix_dims(x)
        return batch + (unify_dims(rows, columns, "the row and column counts"),) * 2

    def kernel(self, op: Operator, x: Array) -> Array:
        finite = np.isfinite(x).all((-1, -2), keepdims=True)
        x = np.where(finite, x, np.eye(x.shape[-1]))
        y = np.linalg.inv(x)
        is_invertible = np.abs(x * y.swapaxes(-1, -2)).sum((-1, -2)) < _SINGULARITY_THRESHOLD
        if not is_invertible.all():
            raise GraphError(f"{op!r}: the input must be invertible, got a singular matrix")
        return np.where(finite, y, np.nan)

    def gradient(self, op: Operator, dy: Var) -> Var:
        return -(_transpose_matrices(op.output) @ dy @ _transpose_matrices(op.output))

    def lower(self, op: Operator, g: Emitter, x: Value) -> Value:
        """ONNX has no inverse, so this is Gauss-Jordan elimination with row pivoting."""
        rank = op.output.ndim
        x = g.cast(x, "float64")
        size = g.op("Shape", x, start=-1)
        columns = g.op("Range", 0, g.scalar(size), 1)
        rows = g.op("Unsqueeze", columns, [1])
        identity = g.op("Expand", g.cast(g.op("Equal", rows, columns), "float64"), g.op("Shape", x))
        inputs = [g.placeholder("int64", ()), g.placeholder("bool", ()), g.placeholder("float64")]

        def eliminate() -> list[Value]:
            step, condition, augmented = inputs
            step_index = g.op("Unsqueeze", step, [0])
            magnitude = g.cast(g.op("Abs", g.op("Gather", augmented, step_index, axis=-1)), FLOAT32)
            pivot = g.op("ArgMax", g.op("Where", rows < step, -1, magnitude), axis=-2)
            is_pivot_row = g.op("Equal", rows, step)
            swapped = g.op(
                "Where", is_pivot_row, pivot, g.op("Where", g.op("Equal", rows, pivot), step, rows)
            )
            augmented = g.op(
                "GatherElements",
                augmented,
                g.op("Expand", swapped, g.op("Shape", augmented)),
                axis=-2,
            )
            row = g.op("Gather", augmented, step_index, axis=-2)
            row = row / g.op("Gather", row, step_index, axis=-1)
            rest = augmented - g.op("Gather", augmented, step_index, axis=-1) * row
            return [g.op("Identity", condition), g.op("Where", is_pivot_row, row, rest)]

        start, body = g.op("Concat", x, identity, axis=-1), g.subgraph(inputs, eliminate)
        augmented = g.op("Loop", g.scalar(size), np.array(True), start, result="float64", body=body)
        y = g.op("Gather", augmented, columns + size, axis=-1)
        condition_terms = g.op(
            "Abs", x * g.op("Transpose", y, perm=_get_moveaxis_permutation(rank, -1, -2))
        )
        nan_unless_finite = g.reduce("ReduceSum", x * 0, [-1, -2])
        is_invertible = g.reduce("ReduceSum", condition_terms, [-1, -2]) < _SINGULARITY_THRESHOLD
        not_finite = g.op("IsNaN", g.cast(nan_unless_finite, FLOAT32))
        return g.assert_all(y + nan_unless_finite, is_invertible | not_finite)


@register()
class SVD(Rules):
    def dtypes(self, op: Operator, x: Var) -> list[DType]:
        return [x.dtype] * (3 if op.param.compute_uv else 1)

    def shapes(self, op: Operator, x: Var) -> list[Shape]:
        batch, rows, columns = _split_matrix_dims(x)
        count = _get_min_dim(rows, columns)
        left, right = (rows, columns) if op.param.full_matrices else (count, count)
        u, s, vt = (*batch, rows, left), (*batch, count), (*batch, right, columns)
        return [u, s, vt] if op.param.compute_uv else [s]

    def kernel(self, op: Operator, x: Array) -> Any:
        if not np.isfinite(x).all():
            raise GraphError(f"{op!r}: the input must be finite, got NaN or infinity")
        result = np.linalg.svd(x.astype(np.float64), op.param.full_matrices, op.param.compute_uv)
        return list(result) if op.param.compute_uv else result

    def gradient(self, op: Operator, *gradients: Var | None) -> Var:
        du, ds, dvt = gradients if op.param.compute_uv else (None, gradients[0], None)
        reduced = op.param.compute_uv and not op.param.full_matrices
        if op.param.full_matrices and not (du is dvt is None):
            return NotImplemented  # the extra vectors are not unique
        u, s, vt = op.outputs if reduced else svd(op.inputs[0])
        row, column = expand_dims(s, -2), expand_dims(s, -1)
        same = eye(shape_of(s, -1), dtype=s.dtype)
        inverse_differences = (1 - same) / (row * row - column * column + same)
        terms = [] if ds is None else [(u * expand_dims(ds, -2)) @ vt]
        if du is not None:
            projection = _transpose_matrices(u) @ du
            terms.append(
                (
                    u @ (inverse_differences * (projection - _transpose_matrices(projection)) * row)
                    + (du - u @ projection) / row
                )
                @ vt
            )
        if dvt is not None:
            projection = dvt @ _transpose_matrices(vt)
            terms.append(
                u
                @ (
                    (column * inverse_differences * (_transpose_matrices(projection) - projection))
                    @ vt
                    + (dvt - projection @ vt) / column
                )
            )
        total, *others = terms
        for term in others:
            total = total + term
        return total
