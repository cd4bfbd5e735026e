"""TopK and Unique. ONNX requires a stable order, and only MegEngine's ascending sort is stable."""

from mgekit.dtypes import INT32
from mgekit.frontends.onnx.converter_registry import NodeContext, register_converter
from mgekit.frontends.onnx.converters.slicing_ops import pad_axis
from mgekit.frontends.onnx.dim_arithmetic import get_shape, multiply_all
from mgekit.frontends.onnx.onnx_values import OnnxValue, wrap_var
from mgekit.graph.nodes import Var
from mgekit.graph.shapes import check_axis
from mgekit.operators.core import arithmetic as a
from mgekit.operators.core import reduce
from mgekit.operators.core.ranges import cumsum
from mgekit.operators.core.shape import as_shape_var, concat, reshape, swapaxes
from mgekit.operators.indexing.getitem import gather, take
from mgekit.operators.indexing.selection import nonzero
from mgekit.operators.indexing.slicing import slice_axis
from mgekit.operators.indexing.sorting import argsort


def argsort_descending(x: Var) -> Var:
    """Return the indices of a stable descending sort along the last axis."""
    return argsort(-x if x.dtype.is_float else -1 - x)


@register_converter("TopK")
def convert_top_k(
    node: NodeContext,
    x: OnnxValue,
    count: OnnxValue | None = None,
    *,
    k: int | None = None,
    axis: int = -1,
    largest: int = 1,
    sorted: int = 1,
) -> list[OnnxValue]:
    axis, kept = check_axis(axis, x.rank), k if count is None else count.get_entries()[0]
    keys = swapaxes(x.var, axis, -1)
    order = slice_axis(argsort_descending(keys) if largest else argsort(keys), -1, end=kept)
    indices = swapaxes(order, axis, -1)
    return [x.wrap_result(gather(x.stored, axis, indices)), wrap_var(indices, "int64")]


@register_converter("Unique")
def convert_unique(
    node: NodeContext, x: OnnxValue, *, axis: int | None = None, sorted: int = 1
) -> list[OnnxValue]:
    data = reshape(x.numeric_var, [multiply_all(x.dim_values)]) if axis is None else x.numeric_var
    axis = check_axis(axis or 0, data.ndim)
    rows = data.transpose([axis, *(i for i in range(data.ndim) if i != axis)])
    count, width = get_shape(rows)[0], multiply_all(get_shape(rows)[1:])
    rows = reshape(rows, [count, width])
    # One stable sort for each column, from the last, puts the rows in lexical order.
    last, *others = range(int(rows.dims[1]))[::-1]
    order = argsort(rows[:, last])
    for column in others:
        order = take(order, argsort(take(rows[:, column], order, 0)), 0)
    ranked = take(rows, order, 0)
    changes = reduce.max(a.not_equal(ranked[1:], ranked[:-1]).astype(INT32), 1)
    is_first = pad_axis(changes, 0, 1, 0, 1)[:count]
    (starts,) = nonzero(is_first)
    first_indices, groups = take(order, starts, 0), take(cumsum(is_first) - 1, argsort(order), 0)
    counts = concat([starts, as_shape_var(count)])[1:] - starts
    if not sorted:
        occurrence_order = argsort(first_indices)
        first_indices, counts, groups = (
            take(first_indices, occurrence_order),
            take(counts, occurrence_order),
            take(argsort(occurrence_order), groups),
        )
    return [
        x.wrap_result(take(data, first_indices, axis)),
        *(wrap_var(v, "int64") for v in (first_indices, groups, counts)),
    ]
