"""Slice, Split and Pad."""

from collections.abc import Sequence
from typing import Any

from mgekit.frontends.onnx.converter_registry import NodeContext, register_converter, require_choice
from mgekit.frontends.onnx.dim_arithmetic import (
    DimValue,
    compute_max,
    compute_min,
    create_iota,
    divide_round_up,
    get_shape,
    is_equal,
    is_non_negative,
    is_static,
    replace_dim,
)
from mgekit.frontends.onnx.onnx_values import INT32_MAX, OnnxValue, wrap_constant
from mgekit.graph.nodes import Var
from mgekit.graph.shapes import check_axis, require
from mgekit.operators.core import arithmetic as a
from mgekit.operators.core.shape import as_shape_var, broadcast_to, concat, split_by_sizes
from mgekit.operators.core.tensors import as_var
from mgekit.operators.indexing.getitem import take
from mgekit.operators.indexing.slicing import IndexItem, apply_index_operator, slice_axis
from mgekit.operators.vision.sampling import apply_border_mode

_BORDERS = {"edge": "REPLICATE", "reflect": "REFLECT_101", "wrap": "WRAP"}
MAX_INDEX_ITEMS = 6  # the most that MegEngine loads in one indexing operator


def _create_slice_item(
    axis: int, dim: DimValue, start: DimValue, end: DimValue, step: DimValue
) -> IndexItem[DimValue] | None:
    """Return a slice with bounds that are valid in MegEngine, which clamps them only from above."""
    require(not is_equal(step, 0), f"steps must be nonzero, got 0 for axis {axis}")
    backward = a.elemwise("LT", step, 0) if isinstance(step, Var) else int(step < 0)
    if is_equal(backward, 0) and (is_equal(start, 0) or is_equal(start, -INT32_MAX)):
        start = None
    elif not is_non_negative(start):
        start = compute_max(start, -dim)
    if isinstance(backward, int) and is_equal(end, -INT32_MAX if backward else INT32_MAX):
        end = None
    elif not is_non_negative(end):
        end = compute_max(end, -dim - backward)
    elif is_equal(backward, 0) and is_static((end, dim)) and end >= dim:
        end = None
    step = None if is_equal(step, 1) else step
    return None if start is end is step is None else IndexItem(axis, start, end, step)


@register_converter("Slice")
def convert_slice(
    node: NodeContext, x: OnnxValue, *inputs: OnnxValue | None, **attributes: Sequence[int]
) -> OnnxValue:
    if node.opset < 10:
        attribute_values = [attributes.get(name) for name in ("starts", "ends", "axes")]
        inputs = tuple(
            None if values is None else wrap_constant(values, "int64")
            for values in attribute_values
        )
    first, last, axes_input, strides = (*inputs, None, None)[:4]
    assert first is not None and last is not None
    starts, ends = first.saturate_to_int32().get_entries(), last.saturate_to_int32().get_entries()
    axes = range(len(starts)) if axes_input is None else axes_input.require_ints("axes")
    steps = [1] * len(starts) if strides is None else strides.saturate_to_int32().get_entries()
    rows = zip([check_axis(i, x.rank) for i in axes], starts, ends, steps, strict=True)
    items = [
        item for i, *bounds in rows if (item := _create_slice_item(i, x.dim_values[i], *bounds))
    ]
    if x.array is not None and all(is_static(item.parts) for item in items):
        slices = {item.axis: slice(*item.parts[:3]) for item in items}
        return wrap_constant(x.array[tuple(slices.get(i, slice(None)) for i in range(x.rank))])
    node.uses_static_dims |= x.array is None and len(items) < len(starts)
    y = x.stored
    for i in range(0, len(items), MAX_INDEX_ITEMS):
        y = apply_index_operator("Subtensor", [y], items[i : i + MAX_INDEX_ITEMS])
    return x.wrap_result(y, x.rank)


@register_converter("Split")
def convert_split(
    node: NodeContext,
    x: OnnxValue,
    split_input: OnnxValue | None = None,
    *,
    axis: int = 0,
    split: Sequence[int] | None = None,
    num_outputs: int | None = None,
) -> list[Var]:
    axis, count = check_axis(axis, x.rank), len(node.used_outputs)
    lengths = split if split_input is None else split_input.get_entries()
    if not lengths:
        dim = x.dim_values[axis]
        chunk_length = divide_round_up(dim, count)
        lengths = [
            compute_max(compute_min(chunk_length, dim - chunk_length * i), 0) if i else chunk_length
            for i in range(count)
        ]
    require(len(lengths) == count, f"split must have {count} entries, got {len(lengths)}")
    return split_by_sizes(x.stored, lengths, axis)


def pad_axis(x: Var, axis: int, before: DimValue, after: DimValue, value: Any = 0) -> Var:
    """Pad `x` with `value` by concatenation, which is much faster than MegEngine's Padding."""
    element = as_var(value, x.dtype)
    front, back = (
        []
        if is_equal(width, 0)
        else [broadcast_to(element, replace_dim(get_shape(x), axis, width))]
        for width in (before, after)
    )
    return concat([*front, x, *back], axis)


def crop_axis(x: Var, axis: int, before: DimValue, after: DimValue) -> Var:
    if is_equal(before, 0) and is_equal(after, 0):
        return x
    end = (
        None
        if is_equal(after, 0)
        else -after
        if isinstance(after, int)
        else get_shape(x)[axis] - after
    )
    return slice_axis(x, axis, None if is_equal(before, 0) else before, end)


@register_converter("Pad")
def convert_pad(
    node: NodeContext,
    x: OnnxValue,
    pads_input: OnnxValue | None = None,
    fill: OnnxValue | None = None,
    axes_input: OnnxValue | None = None,
    *,
    mode: str = "constant",
    pads: Sequence[int] = (),
    value: float = 0.0,
) -> OnnxValue:
    require_choice("mode", mode, "constant", *_BORDERS)
    widths = list(pads) if pads_input is None else pads_input.get_entries()
    axes = (
        range(x.rank)
        if axes_input is None
        else [check_axis(i, x.rank) for i in axes_input.require_ints("axes")]
    )
    require(
        len(widths) == 2 * len(axes), f"pads must have {2 * len(axes)} entries, got {len(widths)}"
    )
    y = x.stored
    for axis, before, after in zip(axes, widths, widths[len(axes) :]):
        crops: list[DimValue] = [0, 0]
        if not (is_non_negative(before) and is_non_negative(after)):
            crops = [compute_max(-before, 0), compute_max(-after, 0)]
            before, after = compute_max(before, 0), compute_max(after, 0)
        if mode == "constant":  # a negative pad may extend into the other side's padding
            element = fill.stored if fill and 0 not in fill.dims else value
            y = crop_axis(pad_axis(y, axis, before, after, element), axis, *crops)
            continue
        y = crop_axis(y, axis, *crops)
        if not (is_equal(before, 0) and is_equal(after, 0)):
            dim = node.read_shape(x.wrap_result(y))[axis]
            indices = create_iota(dim + before + after) - before
            y = take(y, apply_border_mode(indices, as_shape_var(dim), _BORDERS[mode]), axis)
    return x.wrap_result(y, x.rank)
