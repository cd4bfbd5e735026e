"""Nodes that compute shapes, or that reshape, concatenate, slice or pad tensors."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from mgekit.export.tflite.converters.converter_registry import (
    CONVERTERS,
    check_condition,
    get_constant_values,
    register_converter,
)
from mgekit.export.tflite.layout_propagation import View, choose_common_order, create_view
from mgekit.export.tflite.tflite_ir import (
    MAX_KERNEL_RANK,
    add_operator,
    build_shape_tensor,
    create_constant,
    merge_other_axes,
    reshape_tensor,
)
from mgekit.graph.shapes import (
    Dim,
    Symbol,
    broadcast_shapes,
    create_symbolic_shape,
    is_static,
    multiply_dims,
    to_static_shape,
)

_INT32_MAX = 2**31 - 1
_MAX_STRIDED_RANK = 4  # of STRIDED_SLICE in TFLite Micro

CONVERTERS.update(
    Identity=lambda x: x,
    Transpose=lambda x, perm: x.transpose(perm),
    Flatten=lambda x, axis=1: x.reshape(
        [multiply_dims(x.shape[:axis]), multiply_dims(x.shape[axis:])]
    ),
)


def build_shape_view(shape: Sequence[Dim], *sources: View) -> View:
    stored = build_shape_tensor(shape, *(x.stored for x in sources))
    return View(stored, (0,), np.array(shape, object))


def build_dim_scalar(x: View, axis: int) -> View:
    """Return the dimension of `axis` as a scalar tensor."""
    return build_shape_view([x.shape[axis]], x).reshape([])


def _get_known_dims(shape_tensor: View) -> list[Dim]:
    dims = shape_tensor.array if shape_tensor.shape_value is None else shape_tensor.shape_value
    return list(
        create_symbolic_shape(int(shape_tensor.shape[0])) if dims is None else dims.tolist()
    )


@register_converter("Shape")
def convert_shape(x: View, start: int = 0, end: int | None = None) -> View:
    return build_shape_view(x.shape[start:end], x)


@register_converter("Size")
def convert_size(x: View) -> View:
    if is_static(x.shape):
        return create_view(create_constant(multiply_dims(x.shape), "int32"))
    return create_view(add_operator("REDUCE_PROD", [convert_shape(x).logical_tensor, [0]], []))


@register_converter("Reshape")
def convert_reshape(x: View, target: View, allowzero: int = 0) -> View:
    shape = _get_known_dims(target)
    if not allowzero:
        shape = [x.shape[axis] if dim == 0 else dim for axis, dim in enumerate(shape)]
    # A single unknown dimension follows from the element count.
    dynamic_axes = [axis for axis, dim in enumerate(shape) if isinstance(dim, Symbol)]
    dynamic_axes = dynamic_axes if len(dynamic_axes) == 1 and 0 not in shape else []
    for axis in [axis for axis, dim in enumerate(shape) if dim == -1] or dynamic_axes:
        shape[axis] = multiply_dims(x.shape) // multiply_dims(shape[:axis] + shape[axis + 1 :])
    # A shape that is not plain arithmetic on dimensions may be a guard, which must be able to fail.
    is_opaque = target.array is None and target.shape_value is None
    if not is_opaque and sum(isinstance(dim, Symbol) and dim not in x.shape for dim in shape) < 2:
        return x.reshape(shape)
    check_condition(
        allowzero or 0 not in _get_known_dims(target),
        f"Reshape cannot both copy a dimension and compute several, got the shape {shape}",
    )
    return create_view(add_operator("RESHAPE", [x.logical_tensor, target.logical_tensor], shape))


@register_converter("Squeeze")
def convert_squeeze(x: View, axes: View) -> View:
    dropped = [axis % x.rank for axis in get_constant_values(axes)]
    return x.reshape([dim for axis, dim in enumerate(x.shape) if axis not in dropped])


@register_converter("Unsqueeze")
def convert_unsqueeze(x: View, axes: View) -> View:
    shape, added = list(x.shape), get_constant_values(axes)
    for axis in sorted(axis % (x.rank + len(added)) for axis in added):
        shape.insert(axis, 1)
    return x.reshape(shape)


@register_converter("Concat")
def convert_concat(*values: View, axis: int) -> View:
    values = tuple(x for x in values if x.shape[axis] != 0) or values[:1]
    if len(values) == 1:
        return values[0]
    order = choose_common_order(values)
    tensors, stored_axis = [x.to_layout(order) for x in values], order.index(axis % len(order))
    shape = [
        next((n for n in dims if isinstance(n, int)), dims[0])
        for dims in zip(*(x.shape for x in tensors))
    ]
    shape[stored_axis] = sum(x.shape[stored_axis] for x in tensors)
    if len(shape) > MAX_KERNEL_RANK:
        parts = [create_view(merge_other_axes(x, stored_axis)) for x in tensors]
        return View(reshape_tensor(convert_concat(*parts, axis=1).logical_tensor, shape), order)
    return View(add_operator("CONCATENATION", tensors, shape, axis=stored_axis), order)


@register_converter("Expand")
def convert_expand(x: View, target: View) -> View:
    target_shape = _get_known_dims(target)
    shape = broadcast_shapes(x.shape, tuple(target_shape))
    x = x.expand_rank(len(shape))
    if x.shape == shape:
        return x
    if is_static(shape):
        return x.apply_operator(
            "BROADCAST_TO", [shape[axis] for axis in x.order], new_dims=enumerate(shape)
        )
    broadcast_shape = add_operator(
        "BROADCAST_ARGS", [convert_shape(x).logical_tensor, target.logical_tensor], [len(shape)]
    )
    return create_view(add_operator("BROADCAST_TO", [x.logical_tensor, broadcast_shape], shape))


@register_converter("ConstantOfShape")
def convert_constant_of_shape(target: View, value: Any = np.float32(0)) -> View:  # noqa: B008
    return convert_expand(create_view(create_constant(np.reshape(value, ()))), target)


@register_converter("Range")
def convert_range(start: View, limit: View, step: View) -> View:
    is_shape_range = limit.shape_value is not None and [start.array, step.array] == [0, 1]
    length = np.asarray(limit.shape_value).item() if is_shape_range else Symbol()
    return create_view(
        add_operator("RANGE", [x.logical_tensor for x in (start, limit, step)], [length])
    )


def slice_view(x: View, slices: Mapping[int, slice]) -> View:
    """Apply Python slices to some axes of `x`."""
    parts, output_dims = {axis: slice(0, _INT32_MAX, 1) for axis in range(x.rank)}, {}
    for axis, part in slices.items():
        dim, step = x.shape[axis], part.step or 1
        if isinstance(dim, Symbol):
            start, stop = (
                max(-_INT32_MAX, min(end, _INT32_MAX)) for end in (part.start, part.stop)
            )
            parts[axis % x.rank], output_dims[axis] = slice(start, stop, step), Symbol()
        elif (indices := range(dim)[part]) != range(dim):
            stop = indices.stop if indices.stop >= 0 else -_INT32_MAX
            parts[axis % x.rank], output_dims[axis] = slice(indices.start, stop, step), len(indices)  # type: ignore[assignment]
    if not output_dims:
        return x
    if x.array is not None:
        array = x.array[tuple(slices.get(a, slices.get(a - x.rank, slice(None))) for a in parts)]
        return create_view(create_constant(array, x.dtype, x.stored.quantization))
    is_static_strided = is_static(x.shape) and any(part.step != 1 for part in parts.values())
    max_rank = _MAX_STRIDED_RANK if is_static_strided else MAX_KERNEL_RANK
    if x.rank > max_rank:
        for axis in output_dims:
            x = x.apply_along_axis(axis, partial(_slice_axis, slices[axis]), max_rank)
        return x
    starts, stops, steps = zip(*((parts[a].start, parts[a].stop, parts[a].step) for a in x.order))
    y = x.apply_operator("STRIDED_SLICE", starts, stops, steps, new_dims=output_dims)
    if set(steps) == {1} and is_static(y.shape):  # XNNPACK supports SLICE
        return x.apply_operator(
            "SLICE", starts, to_static_shape(y.stored.shape), new_dims=output_dims
        )
    return y


def _slice_axis(part: slice, x: View, axis: int) -> View:
    return slice_view(x, {axis: part})


@register_converter("Slice")
def convert_slice(x: View, starts: View, ends: View, axes: View, steps: View | None = None) -> View:
    sliced_axes = [axis % x.rank for axis in get_constant_values(axes)]
    strides = get_constant_values(steps) if steps else [1] * len(sliced_axes)
    if starts.array is not None and ends.array is not None:
        return slice_view(
            x,
            dict(
                zip(
                    sliced_axes,
                    map(slice, get_constant_values(starts), get_constant_values(ends), strides),
                )
            ),
        )
    check_condition(
        x.rank <= MAX_KERNEL_RANK,
        f"a dynamic Slice supports at most rank {MAX_KERNEL_RANK}, got {x.rank}",
    )

    def extend_to_all_axes(bound: View, default: int) -> Any:
        if bound.array is not None:
            bound = create_view(create_constant(bound.array.clip(-_INT32_MAX, _INT32_MAX)))
        joined = convert_concat(bound, create_view(create_constant([default])), axis=0)
        indices = [
            sliced_axes.index(axis) if axis in sliced_axes else len(sliced_axes) for axis in x.order
        ]
        return add_operator("GATHER", [joined.logical_tensor, indices], [x.rank])

    stored_strides = [dict(zip(sliced_axes, strides)).get(axis, 1) for axis in x.order]
    bounds = extend_to_all_axes(starts, 0), extend_to_all_axes(ends, _INT32_MAX)
    return x.apply_operator(
        "STRIDED_SLICE",
        *bounds,
        stored_strides,
        new_dims=zip(sliced_axes, create_symbolic_shape(len(sliced_axes))),
    )


@register_converter("Split")
def convert_split(x: View, sizes: View, axis: int = 0) -> list[View]:
    if sizes.array is not None:
        ends = np.cumsum(sizes.array).tolist()
        return [slice_view(x, {axis: slice(*pair)}) for pair in zip([0, *ends], ends)]
    ends, starts = (sizes.apply_operator("CUMSUM", 0, exclusive=flag) for flag in (False, True))
    parts = ({0: slice(i, i + 1)} for i in range(int(sizes.shape[0])))
    return [
        convert_slice(
            x, slice_view(starts, i), slice_view(ends, i), create_view(create_constant([axis]))
        )
        for i in parts
    ]


def pad_view(x: View, widths: Mapping[int, Sequence[int]], value: Any = 0) -> View:
    """`widths` maps an axis to its padding before and after."""
    if not any(map(any, widths.values())):
        return x
    if x.rank > MAX_KERNEL_RANK:
        for axis, pair in widths.items():
            x = x.apply_along_axis(axis, partial(_pad_axis, pair, value))
        return x
    paddings = [widths.get(axis, (0, 0)) for axis in x.order]
    output_dims = {axis: x.shape[axis] + sum(pair) for axis, pair in widths.items()}
    if value == 0:
        return x.apply_operator("PAD", paddings, new_dims=output_dims)
    return x.apply_operator(
        "PADV2", paddings, create_constant(value, x.dtype), new_dims=output_dims
    )


def _pad_axis(widths: Sequence[int], value: Any, x: View, axis: int) -> View:
    return pad_view(x, {axis: widths}, value)


@register_converter("Pad")
def convert_pad(x: View, pads: View, value: View | None = None, mode: str = "constant") -> View:
    amounts = get_constant_values(pads)
    check_condition(min(amounts) >= 0, f"pads must be non-negative, got {amounts}")
    widths = dict(enumerate(zip(amounts[: x.rank], amounts[x.rank :])))
    if mode == "constant":
        return pad_view(x, widths, get_constant_values(value)[0] if value else 0)
    if mode == "reflect":
        output_dims = {axis: x.shape[axis] + sum(pair) for axis, pair in widths.items()}
        return x.apply_operator(
            "MIRROR_PAD", [widths[axis] for axis in x.order], new_dims=output_dims, mode=0
        )
    check_condition(
        mode == "edge", f"the Pad mode must be 'constant', 'reflect' or 'edge', got {mode!r}"
    )
    for axis, (before, after) in widths.items():
        first, last = (slice_view(x, {axis: part}) for part in (slice(0, 1), slice(-1, _INT32_MAX)))
        x = convert_concat(*[first] * before, x, *[last] * after, axis=axis)
    return x
