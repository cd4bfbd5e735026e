"""Correlation, FlowNet's comparison of one image with displaced copies of another."""

import functools
import itertools
import operator

from mgekit import params
from mgekit.dtypes import FLOAT32, INT32
from mgekit.errors import GraphError
from mgekit.graph.nodes import Operator, Var, apply
from mgekit.graph.registry import Rules, register
from mgekit.graph.shapes import Shape, count_windows, unify_shapes
from mgekit.limits import CORRELATION_RADIUS
from mgekit.operators.core.checks import check_choice, check_positive, check_rank, get_float_dtype
from mgekit.operators.core.reduce import mean
from mgekit.operators.core.shape import concat, reshape, shape_of, zeros
from mgekit.operators.core.tensors import VarLike, as_var
from mgekit.operators.indexing.getitem import take
from mgekit.operators.indexing.padding import pad
from mgekit.operators.linalg.matmul import matmul
from mgekit.operators.vision.images import create_coordinates

__all__ = ["correlation"]


def correlation(
    data1: VarLike,
    data2: VarLike,
    kernel_size: int = 1,
    max_displacement: int = 1,
    stride1: int = 1,
    stride2: int = 1,
    pad_size: int = 0,
    is_multiply: bool = True,
) -> Var:
    """One channel for each displacement of `data2`, in steps of `stride2`.

    It contains the mean product, or absolute difference, of patches that are `stride1` apart.

    Args:
        data1: NCHW images.
        data2: Images of the same shape.
        kernel_size: The size of a patch.
        max_displacement: The maximum displacement of `data2` in each direction.
        stride1: The step between patches.
        stride2: The step between displacements.
        pad_size: The zeros added around both.
        is_multiply: True for the product, and false for the absolute difference.
    """
    fields = (kernel_size, max_displacement, stride1, stride2, pad_size)
    param = params.Correlation("NCHW", *fields, is_multiply)
    return apply("Correlation", [as_var(data1), as_var(data2)], param)


def _get_patch_size(p: params.Correlation) -> int:
    return (p.kernel_size - 1) // 2 * 2 + 1


def _get_shifts(p: params.Correlation) -> range:
    reach = p.max_displacement // p.stride2 * p.stride2
    return range(-reach, reach + 1, p.stride2)


def _list_displacements(p: params.Correlation) -> list[tuple[int, ...]]:
    return list(itertools.product(_get_shifts(p), repeat=2))


def _infer_correlation_shape(a: Var, b: Var, p: params.Correlation) -> Shape:
    check_choice("format", p.format, "NCHW")
    check_rank("data1", a, 4)
    get_float_dtype(a, b)
    check_positive("stride2", p.stride2)
    check_positive("kernel_size", p.kernel_size)
    radius = p.max_displacement // p.stride2
    if radius > CORRELATION_RADIUS:
        raise GraphError(
            f"max_displacement // stride2 must be at most {CORRELATION_RADIUS}, got {radius}"
        )
    n, _, *size = unify_shapes(a.dims, b.dims, "the shapes of data1 and data2")
    span = _get_patch_size(p) + 2 * p.max_displacement
    return (
        n,
        (2 * radius + 1) ** 2,
        *(count_windows(s, span, p.stride1, p.pad_size) for s in size),
    )


def _pad_shifted(x: Var, margin: int, row_shift: int = 0, column_shift: int = 0) -> Var:
    widths = [(margin + shift, margin - shift) for shift in (row_shift, column_shift)]
    return pad(x, [(0, 0), (0, 0), *widths]) if margin else x


def _crop_shifted(x: Var, margin: int, row_shift: int = 0, column_shift: int = 0) -> Var:
    rows, columns = (
        slice(margin + i or None, i - margin or None) for i in (row_shift, column_shift)
    )
    return x[:, :, rows, columns]


def _compute_mean_differences(a: Var, b: Var, p: params.Correlation) -> Var:
    moved = (_crop_shifted(b, p.max_displacement, *shift) for shift in _list_displacements(p))
    return concat([mean(abs(a - other), 1, keepdims=True) for other in moved], 1)


def _compute_mean_products(a: Var, b: Var, p: params.Correlation) -> Var:
    """Multiply whole rows as matrices and extract a band: more arithmetic, but much faster."""
    margin, rows = p.max_displacement, a.transpose(0, 2, 3, 1)
    diagonal = create_coordinates(shape_of(a, 3), INT32) * (shape_of(b, 3) + 1)
    band = diagonal + [[margin + column_shift] for column_shift in _get_shifts(p)]
    others, bands = b.transpose(0, 2, 1, 3), []
    for row_shift in _get_shifts(p):
        products = matmul(rows, others[:, margin + row_shift : row_shift - margin or None])
        flat = reshape(products, [shape_of(rows)[:2], shape_of(a, 3) * shape_of(b, 3)])
        bands.append(take(flat, band, 2))
    return concat(bands, 2).transpose(0, 2, 1, 3) / shape_of(a, 1)


@register()
class Correlation(Rules):
    """Its gradient comes from the decomposition, since MegEngine's for the first input is wrong."""

    def shapes(self, op: Operator, a: Var, b: Var) -> Shape:
        return _infer_correlation_shape(a, b, op.param)

    def decompose(self, op: Operator, a: Var, b: Var) -> Var:
        p = op.param
        a, b = (_pad_shifted(x.astype(FLOAT32), p.pad_size) for x in (a, b))
        compare = _compute_mean_products if p.is_multiply else _compute_mean_differences
        y = compare(_crop_shifted(a, p.max_displacement), b, p)
        if _get_patch_size(p) > 1 or p.stride1 > 1:
            mode, window = "AVERAGE_COUNT_EXCLUDE_PADDING", _get_patch_size(p)
            y = apply(
                "Pooling", [y], params.Pooling(mode, 0, 0, p.stride1, p.stride1, window, window)
            )
        return y.astype(op.output.dtype)


@register("CorrelationBackwardData1", "CorrelationBackwardData2")
class CorrelationBackward(Rules):
    def shapes(self, op: Operator, dy: Var, a: Var, b: Var) -> Shape:
        unify_shapes(
            dy.dims,
            _infer_correlation_shape(a, b, op.param),
            "the shapes of dy and the forward output",
        )
        return a.dims

    def decompose(self, op: Operator, dy: Var, a: Var, b: Var) -> Var:
        p, margin = op.param, op.param.max_displacement
        a, b = (_pad_shifted(x.astype(FLOAT32), p.pad_size) for x in (a, b))
        a, dy = _crop_shifted(a, margin), dy.astype(FLOAT32)
        pooling = params.Pooling(
            "AVERAGE", 0, 0, p.stride1, p.stride1, _get_patch_size(p), _get_patch_size(p)
        )
        planes = zeros([shape_of(dy)[:2], shape_of(a)[2:]])
        patch_gradients = apply("PoolingBackward", [planes, dy, dy], pooling) / shape_of(a, 1)
        terms = []
        for i, (row_shift, column_shift) in enumerate(_list_displacements(p)):
            if op.type.endswith("1"):
                # MegEngine swaps the two directions here, and stored models depend on that.
                other, shift = _crop_shifted(b, margin, column_shift, row_shift), (0, 0)
                derivative = other if p.is_multiply else (a > other) * 2.0 - 1
            else:
                other, shift = (
                    _crop_shifted(b, margin, row_shift, column_shift),
                    (row_shift, column_shift),
                )
                derivative = a if p.is_multiply else (a < other) * 2.0 - 1
            terms.append(_pad_shifted(patch_gradients[:, i : i + 1] * derivative, margin, *shift))
        return _crop_shifted(functools.reduce(operator.add, terms), p.pad_size).astype(
            op.output.dtype
        )
