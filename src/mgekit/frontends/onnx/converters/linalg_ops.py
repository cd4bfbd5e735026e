"""Matrix products, Einsum and Det."""

import string
from collections import Counter

from mgekit.frontends.onnx.converter_registry import (
    NodeContext,
    register_converter,
    require_supported,
)
from mgekit.frontends.onnx.dim_arithmetic import (
    DimValue,
    create_iota,
    get_shape,
    get_symbolic_dim,
    is_equal,
    multiply_all,
)
from mgekit.frontends.onnx.int8_tensors import build_int8_layer
from mgekit.frontends.onnx.onnx_values import OnnxValue, require_supported_rank
from mgekit.graph.nodes import Var
from mgekit.graph.shapes import require
from mgekit.operators.core import arithmetic as a
from mgekit.operators.core import reduce
from mgekit.operators.core.shape import broadcast_to, dimshuffle, expand_dims, reshape, swapaxes
from mgekit.operators.indexing.getitem import gather
from mgekit.operators.indexing.slicing import IndexItem, apply_index_operator
from mgekit.operators.indexing.sorting import argmax
from mgekit.operators.linalg.matmul import matmul
from mgekit.transforms.lite.arithmetic_workarounds import multiply_exactly


def multiply_matrices(x: Var, y: Var) -> Var:
    """Return `x @ y`, also for int32, which MegEngine's matrix product does not support."""
    if x.dtype.is_float and x.ndim > 2 == y.ndim:
        *outer, depth = get_shape(x)
        return reshape(
            matmul(reshape(x, [multiply_all(outer), depth]), y), [*outer, get_shape(y)[1]]
        )
    if x.dtype.is_float:
        return matmul(x, y)
    if y.ndim == 1:
        return reduce.sum(multiply_exactly(x, y), -1)
    return reduce.sum(
        multiply_exactly(expand_dims(x, -1), y if x.ndim == 1 else expand_dims(y, -3)), -2
    )


def _build_int8_matmul(x: OnnxValue, y: OnnxValue, transposed: bool = False) -> Var | None:
    def multiply_rows(rows: Var, weight: Var, padding: Var | None) -> Var:
        return matmul(rows, weight, transpose_b=transposed)

    has_supported_ranks = x.rank >= 2 == y.rank
    return (
        build_int8_layer(x.int8_form, y.int8_form, multiply_rows, 0 if transposed else 1)
        if has_supported_ranks
        else None
    )


@register_converter("MatMul")
def convert_mat_mul(node: NodeContext, x: OnnxValue, y: OnnxValue) -> OnnxValue:
    z = _build_int8_matmul(x, y)
    return x.wrap_result(
        multiply_matrices(x.var, y.var) if z is None else z, 0 if x.rank == y.rank == 1 else None
    )


@register_converter("Gemm")
def convert_gemm(
    node: NodeContext,
    x: OnnxValue,
    y: OnnxValue,
    bias: OnnxValue | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Var:
    require(
        x.rank and y.rank == 2,
        f"A must not be a scalar and B must have rank 2, got ranks {x.rank} and {y.rank}",
    )
    if not transA and (int8_result := _build_int8_matmul(x, y, bool(transB))) is not None:
        z = int8_result
    elif x.is_float and x.rank == 2:
        z = matmul(x.var, y.var, bool(transA), bool(transB))
    else:
        first = swapaxes(x.var, -1, -2) if transA and x.rank > 1 else x.var
        z = multiply_matrices(first, y.var.transpose() if transB else y.var)

    def apply_scale(v: Var, factor: float) -> Var:
        return v * (int(factor) if factor.is_integer() and not x.is_float else factor)

    z = apply_scale(z, alpha)
    return z if bias is None or beta == 0 else z + apply_scale(bias.var, beta)


#: An operand of Einsum, and a label for each of its axes.
_EinsumTerm = tuple[Var, str]


def _parse_einsum_labels(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """Return the labels of each operand and of the output, with digits for an ellipsis's axes."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    letters = (left + right).replace("...", "").replace(",", "")
    require(
        set(letters) <= set(string.ascii_letters),
        f"the labels in equation must be ASCII letters, got {equation!r}",
    )
    spans = [rank - len(t) + 3 if "..." in t else 0 for t, rank in zip(terms, ranks, strict=True)]
    digits = string.digits[: max(spans)]
    terms = [t.replace("...", digits[len(digits) - span :]) for t, span in zip(terms, spans)]
    require(
        [len(t) for t in terms] == ranks,
        f"equation {equation!r} does not match the input ranks {ranks}",
    )
    if not arrow:
        right = "..." + "".join(sorted(c for c, n in Counter(letters).items() if n == 1))
    return terms, right.replace("...", digits)


def _extract_diagonals(x: Var, labels: str) -> _EinsumTerm:
    """Take the diagonal over each repeated label."""
    for label in [c for c, count in Counter(labels).items() if count > 1]:
        axes = [i for i, c in enumerate(labels) if c == label]
        x = x.transpose(axes + [i for i in range(x.ndim) if i not in axes])
        items = [IndexItem(i, idx=create_iota(get_shape(x)[0])) for i in range(len(axes))]
        x = apply_index_operator("IndexingMultiAxisVec", [x], items)
        labels = label + labels.replace(label, "")
    return x, labels


def _sum_unused_labels(x: Var, labels: str, kept: str) -> _EinsumTerm:
    axes = [i for i, c in enumerate(labels) if c not in kept]
    return reduce.sum(x, axes), "".join(c for c in labels if c in kept)


def _transpose_to_labels(x: Var, labels: str, order: str) -> Var:
    """Transpose `x` to the labels `order`, inserting an axis of length 1 for each missing one."""
    require_supported_rank(len(order))
    return dimshuffle(x, [labels.find(c) for c in order]) if order else x


def _contract_terms(first: _EinsumTerm, second: _EinsumTerm, kept: str) -> _EinsumTerm:
    (x, left), (y, right) = (
        _sum_unused_labels(*first, kept + second[1]),
        _sum_unused_labels(*second, kept + first[1]),
    )
    batch = "".join(c for c in left if c in right and c in kept)
    contracted = "".join(c for c in left if c in right and c not in kept)
    rows, columns = ("".join(c for c in p if c not in q) for p, q in ((left, right), (right, left)))
    labels = batch + rows + columns
    if not contracted:
        return multiply_exactly(
            _transpose_to_labels(x, left, labels), _transpose_to_labels(y, right, labels)
        ), labels
    extent: dict[str, DimValue] = dict(zip(left, get_shape(x)))
    for label, size in zip(right, get_shape(y)):
        other = extent.get(label, 1)
        if is_equal(other, 1) or (isinstance(size, int) and size != 1):
            extent[label] = size
        elif (
            isinstance(other, Var)
            and isinstance(size, Var)
            and get_symbolic_dim(other) != get_symbolic_dim(size)
        ):
            extent[label] = other + a.elemwise("EQ", other, 1) * (size - 1)

    def reshape_to_matrices(v: Var, names: str, *groups: str) -> Var:
        order = "".join(groups)
        v = broadcast_to(_transpose_to_labels(v, names, order), [extent[c] for c in order])
        return reshape(v, [multiply_all(extent[c] for c in group) for group in groups[not batch :]])

    z = multiply_matrices(
        reshape_to_matrices(x, left, batch, rows, contracted),
        reshape_to_matrices(y, right, batch, contracted, columns),
    )
    return reshape(z, [extent[c] for c in labels]), labels


@register_converter("Einsum")
def convert_einsum(node: NodeContext, *inputs: OnnxValue, equation: str) -> OnnxValue:
    labels, output = _parse_einsum_labels(equation, [x.rank for x in inputs])
    require(
        set(output) <= set("".join(labels)) and len(set(output)) == len(output),
        f"the output labels of equation must be unique and occur in an input, got {equation!r}",
    )
    term, *others = (_extract_diagonals(x.var, names) for x, names in zip(inputs, labels))
    for i, other in enumerate(others, 1):
        term = _contract_terms(term, other, output + "".join(names for _, names in others[i:]))
    return inputs[0].wrap_result(
        _transpose_to_labels(*_sum_unused_labels(*term, output), output), len(output)
    )


@register_converter("Det")
def convert_det(node: NodeContext, x: OnnxValue) -> OnnxValue:
    """Compute the determinant by Gaussian elimination with partial pivoting."""
    order = int(x.dims[-1])
    require_supported(0 < order <= 256, f"the matrix order must be from 1 to 256, got {order}")
    m, factors = reshape(x.var, [multiply_all(x.dim_values[:-2]), order, order]), []
    for size in range(order, 1, -1):
        pivot_row = argmax(abs(m[:, :, :1]), 1, True)
        rows = create_iota(size, 1, 3)
        swapped = a.where(a.equal(rows, 0), pivot_row, a.where(a.equal(rows, pivot_row), 0, rows))
        m = gather(m, 1, broadcast_to(swapped, get_shape(m)))
        pivot = m[:, :1, :1]
        factors.append(a.where(a.equal(pivot_row, 0), pivot, -pivot))
        m = m[:, 1:, 1:] - m[:, 1:, :1] / a.where(a.equal(pivot, 0), 1, pivot) * m[:, :1, 1:]
    return x.wrap_result(reshape(multiply_all([m, *factors]), x.dim_values[:-2]), x.rank - 2)
