"""Sequences and optionals whose lengths and positions are static."""

from typing import Any

from mgekit.frontends.onnx.converter_registry import (
    NodeContext,
    register_converter,
    require_supported,
)
from mgekit.frontends.onnx.converters.control_flow_ops import MAX_UNROLLED_ITERATIONS, stack_values
from mgekit.frontends.onnx.converters.shape_ops import squeeze_value
from mgekit.frontends.onnx.onnx_values import OnnxSequence, OnnxValue, wrap_constant
from mgekit.graph.shapes import check_axis, require
from mgekit.operators.core.shape import concat, split_by_sizes


@register_converter("SequenceConstruct", "SequenceEmpty")
def convert_sequence_construct(
    node: NodeContext, *items: OnnxValue, dtype: int = 1
) -> OnnxSequence:
    return OnnxSequence(items)


def _resolve_position(position: OnnxValue, items: OnnxSequence, last: int) -> int:
    (i,) = position.require_ints("position")
    require(-len(items) <= i <= last, f"position must be from {-len(items)} to {last}, got {i}")
    return i + len(items) if i < 0 else i


@register_converter("SequenceAt")
def convert_sequence_at(node: NodeContext, items: OnnxSequence, position: OnnxValue) -> OnnxValue:
    return items[_resolve_position(position, items, len(items) - 1)]


@register_converter("SequenceInsert")
def convert_sequence_insert(
    node: NodeContext, items: OnnxSequence, x: OnnxValue, position: OnnxValue | None = None
) -> OnnxSequence:
    i = len(items) if position is None else _resolve_position(position, items, len(items))
    return OnnxSequence((*items[:i], x, *items[i:]))


@register_converter("SequenceErase")
def convert_sequence_erase(
    node: NodeContext, items: OnnxSequence, position: OnnxValue | None = None
) -> OnnxSequence:
    i = _resolve_position(position or wrap_constant(-1), items, len(items) - 1)
    return OnnxSequence(items[:i] + items[i + 1 :])


@register_converter("SequenceLength")
def convert_sequence_length(node: NodeContext, items: OnnxSequence) -> OnnxValue:
    return wrap_constant(len(items), "int64")


@register_converter("ConcatFromSequence")
def convert_concat_from_sequence(
    node: NodeContext, items: OnnxSequence, *, axis: int, new_axis: int = 0
) -> OnnxValue:
    if new_axis:
        return stack_values(items, check_axis(axis, items[0].rank + 1))
    return items[0].wrap_result(concat([x.stored for x in items], axis))


@register_converter("SplitToSequence")
def convert_split_to_sequence(
    node: NodeContext,
    x: OnnxValue,
    split: OnnxValue | None = None,
    *,
    axis: int = 0,
    keepdims: int = 1,
) -> OnnxSequence:
    axis = check_axis(axis, x.rank)
    if split is not None and split.rank:
        lengths = split.get_entries()
    else:
        dim, chunk_length = (
            int(x.dims[axis]),
            1 if split is None else split.require_ints("split")[0],
        )
        max_dim = chunk_length * MAX_UNROLLED_ITERATIONS * 16
        require_supported(
            dim <= max_dim, f"axis {axis} must have at most {max_dim} elements, got {dim}"
        )
        lengths = [min(chunk_length, dim - start) for start in range(0, dim, chunk_length)]
    parts = [x.wrap_result(part) for part in split_by_sizes(x.stored, lengths, axis)]
    return OnnxSequence(
        parts if split or keepdims else [squeeze_value(part, [axis]) for part in parts]
    )


@register_converter("Optional", "OptionalGetElement")
def convert_optional(node: NodeContext, x: Any = None, *, type: Any = None) -> list[Any]:
    require(x is not None or node.op_type == "Optional", "the optional input must not be empty")
    return [x]


@register_converter("OptionalHasElement")
def convert_optional_has_element(node: NodeContext, x: Any = None) -> OnnxValue:
    return wrap_constant(x is not None)
