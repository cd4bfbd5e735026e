"""Nodes that gather or scatter elements, or that compute indices."""

from functools import partial

import numpy as np

from mgekit.export.tflite.converters.arithmetic_ops import convert_cast, maximum
from mgekit.export.tflite.converters.converter_registry import (
    CONVERTERS,
    check_condition,
    get_constant_values,
    register_converter,
)
from mgekit.export.tflite.converters.shape_ops import (
    build_dim_scalar,
    convert_concat,
    convert_range,
    convert_shape,
    convert_size,
    convert_slice,
    slice_view,
)
from mgekit.export.tflite.layout_propagation import View, apply_select, create_view
from mgekit.export.tflite.tflite_ir import (
    add_multi_output_operator,
    add_operator,
    cast_tensor,
    create_constant,
)
from mgekit.graph.shapes import Symbol, is_static, multiply_dims, to_static_shape


def _create_int32_view(data: object) -> View:
    return create_view(create_constant(data, "int32"))


def _normalize_indices(indices: View, dims: View) -> View:
    """Add `dims` to each negative index, since TFLite does not support those."""
    if indices.array is None:
        return indices + dims * convert_cast(indices < 0, "int32")
    if indices.array.min(initial=0) >= 0:
        return indices
    is_negative = (indices.array < 0).astype(np.int32)
    if dims.array is not None:
        return _create_int32_view(indices.array + dims.array * is_negative)
    return indices + dims * _create_int32_view(is_negative)


@register_converter("Gather")
def convert_gather(x: View, indices: View, axis: int = 0) -> View:
    axis %= x.rank
    shape = x.shape[:axis] + indices.shape + x.shape[axis + 1 :]
    indices = _normalize_indices(indices, build_dim_scalar(x, axis))
    if (
        multiply_dims(indices.shape) == 1
        and indices.array is not None
        and is_static([x.shape[axis]])
    ):
        (index,) = get_constant_values(indices)
        check_condition(
            index < x.shape[axis],
            f"an index into axis {axis} must be below {x.shape[axis]}, got {index}",
        )
        return slice_view(x, {axis: slice(index, index + 1)}).reshape(shape)
    if indices.rank == 1:
        return x.apply_operator(
            "GATHER",
            indices.logical_tensor,
            new_dims={axis: shape[axis]},
            axis=x.get_stored_axis(axis),
        )
    return create_view(
        add_operator("GATHER", [x.logical_tensor, indices.logical_tensor], shape, axis=axis)
    )


def _swap_with_last_axis(x: View, axis: int) -> View:
    """Swap `axis` with the last axis."""
    axes = list(range(x.rank))
    axes[axis], axes[-1] = axes[-1], axes[axis]
    return x.transpose(axes)


def _move_indexed_axis_last(x: View, indices: View, axis: int) -> tuple[View, View]:
    x, indices = (
        _swap_with_last_axis(x, axis),
        _swap_with_last_axis(_normalize_indices(indices, build_dim_scalar(x, axis)), axis),
    )
    pairs = [pair for pair in zip(x.shape[:-1], indices.shape) if is_static(pair)]
    check_condition(
        all(a == b for a, b in pairs),
        f"indices must match the data on all other axes, got {indices.shape} and {x.shape}",
    )
    return x, indices


@register_converter("GatherElements")
def convert_gather_elements(x: View, indices: View, axis: int = 0) -> View:
    x, indices = _move_indexed_axis_last(x, indices, axis)
    operands, last_axis = [x.logical_tensor, indices.logical_tensor], x.rank - 1
    y = add_operator("GATHER", operands, indices.shape, axis=last_axis, batchDims=last_axis)
    return _swap_with_last_axis(create_view(y), axis)


@register_converter("GatherND")
def convert_gather_nd(x: View, indices: View) -> View:
    depth = int(indices.shape[-1])
    indices = _normalize_indices(indices, convert_shape(x, 0, depth))
    return create_view(
        add_operator(
            "GATHER_ND",
            [x.logical_tensor, indices.logical_tensor],
            indices.shape[:-1] + x.shape[depth:],
        )
    )


def _build_flat_indices(x: View) -> View:
    """Return the index of each element in the flattened tensor."""
    if is_static(x.shape):
        return _create_int32_view(
            np.arange(int(multiply_dims(x.shape))).reshape(to_static_shape(x.shape))
        )
    flat = convert_range(_create_int32_view(0), convert_size(x), _create_int32_view(1))
    return create_view(
        add_operator("RESHAPE", [flat.logical_tensor, convert_shape(x).logical_tensor], x.shape)
    )


@register_converter("ScatterElements")
def convert_scatter_elements(
    x: View, indices: View, updates: View, axis: int = 0, reduction: str = "none"
) -> View:
    check_condition(
        reduction in ("none", "add"), f"reduction must be 'none' or 'add', got {reduction!r}"
    )
    x, indices = _move_indexed_axis_last(x, indices, axis)
    if 0 in indices.shape:
        return _swap_with_last_axis(x, axis)
    if x.rank > 1:
        indices += slice_view(_build_flat_indices(x), {-1: slice(0, 1)})
    flat = [multiply_dims(indices.shape)]
    flat_indices, values = (
        indices.reshape(flat).logical_tensor,
        _swap_with_last_axis(updates, axis).reshape(flat),
    )

    def reduce_segments(code: str, data: View) -> View:
        result = add_operator(
            code,
            [data.logical_tensor, flat_indices, convert_size(x).logical_tensor],
            [multiply_dims(x.shape)],
        )
        return create_view(
            add_operator("RESHAPE", [result, convert_shape(x).logical_tensor], x.shape)
        )

    if reduction == "add":
        return _swap_with_last_axis(x + reduce_segments("UNSORTED_SEGMENT_SUM", values), axis)
    last_update = reduce_segments(
        "UNSORTED_SEGMENT_MAX", _build_flat_indices(values)
    )  # negative where nothing is written
    values = convert_concat(
        values, create_view(create_constant([0], x.dtype)), axis=0
    )  # `values` may be empty
    return _swap_with_last_axis(
        apply_select(last_update < 0, x, convert_gather(values, maximum(last_update, 0))), axis
    )


@register_converter("TopK")
def convert_top_k(
    x: View, count: View, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[View]:
    def reverse_order(values: View) -> View:
        """Reverse the order, since TOPK_V2 finds only the largest. `-values` could overflow."""
        if largest:
            return values
        return values * -1 if x.dtype == "float32" else -1 - values

    rows = reverse_order(x).move_axis_last(axis)
    shape = (
        *rows.stored.shape[:-1],
        Symbol() if count.array is None else get_constant_values(count)[0],
    )
    results = [(x.dtype, shape), ("int32", shape)]
    values, indices = add_multi_output_operator(
        "TOPK_V2", [rows.stored, count.reshape([]).logical_tensor], results
    )
    return [reverse_order(View(values, rows.order)), View(indices, rows.order)]


def _convert_arg_reduction(
    code: str, x: View, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> View:
    axis %= x.rank
    rows = slice_view(x, {axis: slice(-1, -(2**31), -1)}) if select_last_index else x
    shape = [n for other, n in zip(rows.order, rows.stored.shape) if other != axis]
    indices = add_operator(
        code, [rows.stored, rows.get_stored_axis(axis)], shape, "int32", outputType="int32"
    )
    y = View(indices, tuple(other - (other > axis) for other in rows.order if other != axis))
    y = build_dim_scalar(x, axis) - y - 1 if select_last_index else y
    return y.reshape([*y.shape[:axis], 1, *y.shape[axis:]]) if keepdims else y


CONVERTERS.update(
    ArgMax=partial(_convert_arg_reduction, "ARG_MAX"),
    ArgMin=partial(_convert_arg_reduction, "ARG_MIN"),
)


@register_converter("NonZero")
def convert_nonzero(x: View) -> View:
    indices = add_operator("WHERE", [x.logical_tensor], [Symbol(), x.rank], "int64")
    return create_view(cast_tensor(indices, "int32")).transpose([1, 0])


def _replace_empty_boxes(boxes: View) -> View:
    """Replace each empty box by a distant, disjoint one. TFLite would select it repeatedly."""
    x1, y1, x2, y2 = (slice_view(boxes, {1: slice(i, i + 1)}) for i in range(4))
    steps, corners = (
        create_view(create_constant(x, "float32")) for x in ([2, 0, 2, 0], [0, -2e30, 1, -1e30])
    )
    distant = convert_cast(_build_flat_indices(x1), "float32") * steps + corners
    return apply_select((x2 - x1) * (y2 - y1) > 0, boxes, distant)


@register_converter("NonMaxSuppression")
def convert_nms(boxes: View, scores: View, limit: View, iou_threshold: View) -> View:
    """Return a row of batch index, class index and box index for each selected box."""
    check_condition(
        scores.shape[1] == 1, f"NonMaxSuppression requires one class, got {scores.shape[1]}"
    )
    # TFLite suppresses a box at the threshold, and ONNX only above it.
    threshold = np.nextafter(
        np.float32(max(get_constant_values(iou_threshold)[0], 1e-30)), np.float32(2)
    )
    check_condition(
        threshold <= 1,
        f"the IoU threshold must be below 1, got {get_constant_values(iou_threshold)[0]}",
    )
    (max_count,), rows = get_constant_values(limit), []
    for batch_index in range(int(boxes.shape[0])):
        image_boxes, image_scores = (
            convert_gather(x, _create_int32_view(batch_index)) for x in (boxes, scores)
        )
        inputs = [
            _replace_empty_boxes(image_boxes).logical_tensor,
            image_scores.reshape(image_scores.shape[1:]).logical_tensor,
            max_count,
        ]
        inputs += [create_constant(x, "float32") for x in (threshold, np.finfo(np.float32).min)]
        results = [("int32", (max_count,)), ("int32", ())]
        selected, count = map(
            create_view, add_multi_output_operator("NON_MAX_SUPPRESSION_V4", inputs, results)
        )
        table = convert_concat(
            _create_int32_view([[batch_index, 0]] * max_count),
            selected.reshape([max_count, 1]),
            axis=1,
        )
        rows.append(
            convert_slice(
                table, _create_int32_view([0]), count.reshape([1]), _create_int32_view([0])
            )
        )
    return convert_concat(*rows, axis=0)
