"""Reductions, cumulative sums and products, ArgMax and ArgMin."""

import math
from collections.abc import Callable, Sequence

from mgekit.dtypes import BOOL, FLOAT32
from mgekit.frontends.onnx.converter_registry import (
    NodeContext,
    register_converter,
    require_supported,
)
from mgekit.frontends.onnx.converters.elementwise_ops import divide_truncating
from mgekit.frontends.onnx.converters.slicing_ops import pad_axis
from mgekit.frontends.onnx.dim_arithmetic import create_iota, get_shape, multiply_all
from mgekit.frontends.onnx.onnx_values import OnnxValue, get_storage_dtype, wrap_var
from mgekit.graph.nodes import Var
from mgekit.graph.rewrite import sort_topologically
from mgekit.graph.shapes import Symbol, check_axis
from mgekit.operators.core import arithmetic as a
from mgekit.operators.core import reduce
from mgekit.operators.core.ranges import cumsum
from mgekit.operators.core.shape import as_shape_var, full, reshape, squeeze
from mgekit.operators.indexing.slicing import flip, slice_axis
from mgekit.operators.indexing.sorting import argmax, argmin
from mgekit.operators.nn.softmax import logsumexp
from mgekit.transforms.lite.arithmetic_workarounds import multiply_exactly


def get_dtype_limit(x: OnnxValue, sign: int = -1) -> float:
    """Return the minimum of the dtype of `x`, or the maximum if `sign` is positive."""
    if x.is_float:
        return sign * math.inf
    return int(sign > 0) if x.dtype == "bool" else get_storage_dtype(x.dtype).bounds[sign > 0]


def _reduce_min_or_max(x: OnnxValue, v: Var, axes: list[int], is_max: bool) -> Var:
    # MegEngine rejects min and max of an empty tensor, and a selection may be empty at run time.
    if any(isinstance(v.dims[i], Symbol) for i in axes) and _is_after_selection(v):
        for i in (i for i in axes if isinstance(v.dims[i], Symbol)):
            v = pad_axis(v, i, 0, 1, get_dtype_limit(x, -1 if is_max else 1))
    y = (reduce.max if is_max else reduce.min)(v, axes, True)
    if not x.is_float or not axes:
        return y
    # MegEngine's accumulator starts at a finite float, which is wrong for a row of infinities.
    infinity = get_dtype_limit(x, -1 if is_max else 1)
    return a.where(reduce.min(a.elemwise("EQ", v, infinity), axes, True), infinity, y)


def _is_after_selection(x: Var) -> bool:
    recent = sort_topologically([x], since=x.owner.serial - 5000)
    return any(op.type in ("CondTake", "NMSKeep") for op in recent)


def _reduce_mean(x: OnnxValue, v: Var, axes: list[int]) -> Var:
    if x.is_float:
        return reduce.mean(v, axes, True)
    return divide_truncating(
        reduce.sum(v, axes, True), as_shape_var(multiply_all(get_shape(v)[i] for i in axes))
    )


_REDUCTIONS: dict[str, Callable[[OnnxValue, Var, list[int]], Var]] = {
    "ReduceSum": lambda x, v, axes: reduce.sum(v, axes, True),
    "ReduceProd": lambda x, v, axes: reduce.prod(v, axes, True),
    "ReduceMean": _reduce_mean,
    "ReduceMax": lambda x, v, axes: _reduce_min_or_max(x, v, axes, is_max=True),
    "ReduceMin": lambda x, v, axes: _reduce_min_or_max(x, v, axes, is_max=False),
    "ReduceSumSquare": lambda x, v, axes: reduce.sum(multiply_exactly(v, v), axes, True),
    "ReduceL1": lambda x, v, axes: reduce.sum(abs(v), axes, True),
    "ReduceL2": lambda x, v, axes: a.sqrt(reduce.sum(v * v.astype(FLOAT32), axes, True)),
    "ReduceLogSum": lambda x, v, axes: a.log(reduce.sum(v, axes, True)),
    "ReduceLogSumExp": lambda x, v, axes: logsumexp(v, axes, True),
}
_EMPTY_REDUCTION_VALUES = {
    "ReduceProd": 1,
    "ReduceMean": math.nan,
    "ReduceLogSum": -math.inf,
    "ReduceLogSumExp": -math.inf,
}


@register_converter(*_REDUCTIONS)
def convert_reduction(
    node: NodeContext,
    x: OnnxValue,
    axes_input: OnnxValue | None = None,
    *,
    axes: Sequence[int] = (),
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> OnnxValue:
    if axes_input is not None and 0 not in axes_input.dims:
        axes = axes_input.require_ints("axes")
    reduced_axes = sorted({check_axis(i, max(x.rank, 1)) for i in axes}) if x.rank else []
    if not axes and not noop_with_empty_axes:
        reduced_axes = list(range(x.rank))
    if any(x.dims[i] == 0 for i in reduced_axes):
        extremes = {"ReduceMax": get_dtype_limit(x), "ReduceMin": get_dtype_limit(x, 1)}
        require_supported(
            x.dtype not in ("int64", "uint64", "uint32"),
            f"the reduction of an empty {x.dtype} tensor does not fit int32",
        )
        shape = [1 if i in reduced_axes else dim for i, dim in enumerate(x.dim_values)]
        y = full(
            shape, (_EMPTY_REDUCTION_VALUES | extremes).get(node.op_type, 0), x.numeric_var.dtype
        )
    else:
        y = _REDUCTIONS[node.op_type](x, x.numeric_var, reduced_axes)
    y = y if x.dtype != "bool" else y.astype(BOOL)
    return (
        x.wrap_result(y, x.rank)
        if keepdims
        else x.wrap_result(squeeze(y, reduced_axes), x.rank - len(reduced_axes))
    )


@register_converter("ArgMax", "ArgMin")
def convert_arg_reduction(
    node: NodeContext, x: OnnxValue, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> OnnxValue:
    axis, find = check_axis(axis, x.rank), argmax if node.op_type == "ArgMax" else argmin
    if select_last_index:
        y = node.read_shape(x)[axis] - 1 - find(flip(x.numeric_var, axis), axis, True)
    else:
        y = find(x.numeric_var, axis, True)
    return wrap_var(y, "int64") if keepdims else wrap_var(squeeze(y, axis), "int64", x.rank - 1)


@register_converter("Hardmax")
def convert_hardmax(node: NodeContext, x: OnnxValue, *, axis: int | None = None) -> Var:
    def mark_maximum(v: Var, i: int) -> Var:
        return a.elemwise("EQ", argmax(v, i, True), create_iota(get_shape(v)[i], i, v.ndim))

    return apply_softmax_axis(node, x, axis, mark_maximum)


def apply_softmax_axis(
    node: NodeContext, x: OnnxValue, axis: int | None, function: Callable[[Var, int], Var]
) -> Var:
    """Apply `function` along `axis`. Before opset 13, the axes from `axis` on are flattened."""
    axis = check_axis((1 if node.opset < 13 else -1) if axis is None else axis, x.rank)
    if node.opset >= 13 or axis == x.rank - 1:
        return function(x.var, axis)
    rows = reshape(x.var, [multiply_all(x.dim_values[:axis]), multiply_all(x.dim_values[axis:])])
    return reshape(function(rows, 1), x.dim_values)


@register_converter("CumSum")
def convert_cum_sum(
    node: NodeContext, x: OnnxValue, axis: OnnxValue, *, exclusive: int = 0, reverse: int = 0
) -> Var:
    return cumsum(
        x.var, axis.require_ints("axis")[0], exclusive=bool(exclusive), reverse=bool(reverse)
    )


@register_converter("CumProd")
def convert_cum_prod(
    node: NodeContext, x: OnnxValue, axis: OnnxValue, *, exclusive: int = 0, reverse: int = 0
) -> Var:
    i = check_axis(axis.require_ints("axis")[0], x.rank)
    dim = node.read_shape(x)[i]

    def shift_right(v: Var, offset: int) -> Var:
        return slice_axis(pad_axis(v, i, offset, 0, 1), i, end=dim)

    y = flip(x.var, i) if reverse else x.var
    y = shift_right(y, 1) if exclusive else y
    # Each step doubles the number of factors.
    for step in range((int(x.dims[i]) - 1).bit_length()):
        y = y * shift_right(y, 1 << step)
    return flip(y, i) if reverse else y
