"""Convolutions, pooling, matrix products and norms. TFLite has these only in NHWC."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mgekit.export.tflite.converters.arithmetic_ops import convert_cast, convert_reduction
from mgekit.export.tflite.converters.converter_registry import (
    check_condition,
    check_float_image,
    get_constant_values,
    register_converter,
)
from mgekit.export.tflite.converters.shape_ops import (
    build_shape_view,
    convert_concat,
    convert_expand,
    convert_shape,
    pad_view,
    slice_view,
)
from mgekit.export.tflite.layout_propagation import (
    View,
    apply_elementwise,
    create_view,
    get_channels_last_order,
)
from mgekit.export.tflite.tflite_ir import (
    TFLiteTensor,
    add_operator,
    create_constant,
    reshape_tensor,
)
from mgekit.graph.shapes import (
    Dim,
    broadcast_shapes,
    is_static,
    multiply_dims,
    to_static_shape,
)

_SAME, _VALID = 0, 1
_NHWC = get_channels_last_order(4)


def _build_axis_options(name: str, values: Sequence[int]) -> dict[str, int]:
    return {name.format(axis): value for axis, value in zip("DHW"[-len(values) :], values)}


def _compute_window_geometry(
    x: View, window: Sequence[int], strides: Sequence[int], pads: Sequence[int]
) -> tuple[dict[int, Dim], dict[int, tuple[int, int]], bool]:
    """Return the output dimensions, the padding by axis, and whether that equals SAME padding."""
    output_dims, widths, is_same = {}, dict(enumerate(zip(pads, pads[len(window) :]), 2)), any(pads)
    for (axis, (before, after)), extent, stride in zip(widths.items(), window, strides):
        dim = x.shape[axis]
        output_dim = output_dims[axis] = (dim + (before + after - extent + stride)) // stride
        if isinstance(dim, int):
            total = max((int(output_dim) - 1) * stride + extent - dim, 0)
            is_same &= output_dim == -(-dim // stride) and before == total // 2
        else:
            is_same &= stride == 1 and (before, after) == ((extent - 1) // 2, extent // 2)
    return output_dims, widths, is_same


def _get_bias_or_zeros(bias: View | None, channel_count: Dim) -> TFLiteTensor:
    return (
        bias.logical_tensor if bias else create_constant(np.zeros(int(channel_count), np.float32))
    )


def _split_into_groups(x: View, w: View, bias: View | None, group: int) -> list[tuple[Any, ...]]:
    def slice_group(value: View | None, axis: int, index: int) -> View | None:
        group_size = int(value.shape[axis]) // group if value else 0
        return value and slice_view(
            value, {axis: slice(index * group_size, (index + 1) * group_size)}
        )

    return [
        (slice_group(x, 1, i), slice_group(w, 0, i), slice_group(bias, 0, i)) for i in range(group)
    ]


@register_converter("Conv")
def convert_conv(
    x: View, w: View, bias: View | None = None, group: int = 1, **attributes: Any
) -> View:
    spatial_rank, (out_channels, group_channels, *kernel) = x.rank - 2, to_static_shape(w.shape)
    check_condition(
        spatial_rank in (2, 3), f"a convolution must have 2 or 3 spatial axes, got {spatial_rank}"
    )
    if spatial_rank == 3 and group > 1:
        return convert_concat(
            *(convert_conv(*part, **attributes) for part in _split_into_groups(x, w, bias, group)),
            axis=1,
        )
    strides, dilations = (
        attributes.get(name, [1] * spatial_rank) for name in ("strides", "dilations")
    )
    window = [(dim - 1) * dilation + 1 for dim, dilation in zip(kernel, dilations)]
    output_dims, widths, is_same = _compute_window_geometry(
        x, window, strides, attributes.get("pads", [0] * 2 * spatial_rank)
    )
    x = x.move_channels_last() if is_same else pad_view(x.move_channels_last(), widths)
    options = _build_axis_options("stride{}", strides) | _build_axis_options(
        "dilation{}Factor", dilations
    )
    options["padding"] = _SAME if is_same else _VALID
    if spatial_rank == 3:
        code, filter = "CONV_3D", w.to_layout([2, 3, 4, 1, 0])
    elif group > 1 and group_channels == 1:
        code, filter = "DEPTHWISE_CONV_2D", w.to_layout([1, 2, 3, 0])
        options["depthMultiplier"] = out_channels // group
    else:
        code, filter = "CONV_2D", w.to_layout(_NHWC)
    return x.apply_operator(
        code,
        filter,
        _get_bias_or_zeros(bias, out_channels),
        new_dims=output_dims | {1: out_channels},
        **options,
    )


@register_converter("ConvTranspose")
def convert_conv_transpose(
    x: View, w: View, bias: View | None = None, group: int = 1, **attributes: Any
) -> View:
    spatial_rank, (in_channels, group_channels, *kernel) = x.rank - 2, to_static_shape(w.shape)
    strides, dilations = (
        attributes.get(name, [1] * spatial_rank) for name in ("strides", "dilations")
    )
    pads, output_padding = (
        attributes.get("pads", [0] * 2 * spatial_rank),
        attributes.get("output_padding", [0] * spatial_rank),
    )
    if spatial_rank == 2 and group == 1 and set(dilations) == {1}:
        factors = [1, *strides, 0]
        terms = [0, *(np.add(kernel, output_padding) - strides).tolist(), group_channels]
        image = create_view(x.to_layout(_NHWC))
        shape = [dim * factor + term for dim, factor, term in zip(image.shape, factors, terms)]
        output_shape = create_view(create_constant(shape)) if is_static(shape) else None
        output_shape = output_shape or convert_shape(image) * create_view(
            create_constant(factors)
        ) + create_view(create_constant(terms))
        operands = [
            output_shape.logical_tensor,
            w.to_layout([1, 2, 3, 0]),
            image.stored,
            _get_bias_or_zeros(bias, group_channels),
        ]
        options = _build_axis_options("stride{}", strides) | {"padding": _VALID}
        y = View(add_operator("TRANSPOSE_CONV", operands, shape, "float32", **options), _NHWC)
        crops = {2 + i: pads[i::2] for i in (0, 1) if any(pads[i::2])}
        return slice_view(
            y, {axis: slice(start, -end or 2**31) for axis, (start, end) in crops.items()}
        )
    # Any other form is a convolution of the zero-dilated input with the flipped filter.
    w = w.reshape([group, in_channels // group, group_channels, *kernel]).transpose(
        [0, 2, 1, *range(3, 3 + spatial_rank)]
    )
    w = w.reshape([group * group_channels, in_channels // group, *kernel])
    w = slice_view(w, dict.fromkeys(range(2, x.rank), slice(-1, -(2**31), -1)))
    x = x.move_channels_last()
    for i, (stride, extent) in enumerate(zip(strides, kernel)):
        full_padding = (extent - 1) * dilations[i]
        before, after = (
            full_padding - pads[i],
            full_padding - pads[spatial_rank + i] + output_padding[i] - (stride - 1),
        )
        x = pad_view(_insert_zeros(x, 2 + i, stride), {2 + i: (max(before, 0), max(after, 0))})
        if min(before, after) < 0:
            x = slice_view(x, {2 + i: slice(max(-before, 0), after if after < 0 else 2**31)})
    return convert_conv(x, w, bias, group, dilations=dilations)


def _insert_zeros(x: View, axis: int, stride: int) -> View:
    """Insert `stride - 1` zeros after each element along `axis`."""
    if stride == 1:
        return x
    stored_axis, shape = x.get_stored_axis(axis), x.stored.shape
    before, after = shape[:stored_axis], shape[stored_axis + 1 :]
    rows = create_view(
        reshape_tensor(
            x.stored, [multiply_dims(before) * shape[stored_axis], 1, multiply_dims(after)]
        )
    )
    dilated = pad_view(rows, {1: (0, stride - 1)}).logical_tensor
    return View(reshape_tensor(dilated, [*before, shape[stored_axis] * stride, *after]), x.order)


def _apply_pooling(
    code: str, x: View, kernel_shape: list[int], fill: float | None, **attributes: Any
) -> View:
    """`fill` is the value of the padding, or None to exclude the padding from an average."""
    check_float_image("pooling", x)
    strides = attributes.get("strides", [1, 1])
    output_dims, widths, is_same = _compute_window_geometry(
        x, kernel_shape, strides, attributes.get("pads", [0] * 4)
    )
    is_same &= fill is None or code == "MAX_POOL_2D"
    options = _build_axis_options("stride{}", strides) | {"padding": _SAME if is_same else _VALID}
    options |= {"filterHeight": kernel_shape[0], "filterWidth": kernel_shape[1]}
    image = (
        x.move_channels_last() if is_same else pad_view(x.move_channels_last(), widths, fill or 0)
    )
    y = image.apply_operator(code, new_dims=output_dims, **options)
    if fill is not None or is_same or not any(map(any, widths.values())):
        return y
    coverage = []  # along each axis, the fraction of each window that is not padding
    for (axis, (before, _)), extent, stride in zip(widths.items(), kernel_shape, strides):
        starts = np.arange(int(output_dims[axis])) * stride - before
        coverage.append(((starts + extent).clip(max=int(x.shape[axis])) - starts.clip(0)) / extent)
    return y * create_view(create_constant(1 / np.outer(*coverage)))


@register_converter("AveragePool")
def convert_average_pool(x: View, count_include_pad: int = 0, **attributes: Any) -> View:
    return _apply_pooling("AVERAGE_POOL_2D", x, fill=0 if count_include_pad else None, **attributes)


@register_converter("MaxPool")
def convert_max_pool(x: View, **attributes: Any) -> View:
    if x.dtype == "int32":  # widened from 8 bits, so float32 holds it exactly
        return convert_cast(convert_max_pool(convert_cast(x, "float32"), **attributes), "int32")
    source = x.stored
    while source.code in ("QUANTIZE", "DEQUANTIZE", "RESHAPE"):
        source = source.inputs[0]
    # XNNPACK pads only with zeros, which are equivalent to -inf after a ReLU.
    return _apply_pooling(
        "MAX_POOL_2D", x, fill=0 if source.code in ("RELU", "RELU6") else -np.inf, **attributes
    )


@register_converter("MatMul")
def convert_matmul(a: View, b: View) -> View:
    check_condition(
        a.dtype == "float32" and min(a.rank, b.rank) > 1,
        f"MatMul requires float32 of rank 2 or more, got {a.dtype} of ranks {a.rank} and {b.rank}",
    )
    batch_shape = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch_shape, a.shape[-2], b.shape[-1])
    if a.shape[-1] == 0:
        return create_view(create_constant(np.zeros(to_static_shape(shape), np.float32)))
    if b.array is not None and b.rank == 2:
        return _apply_fully_connected(a, b)
    if len(batch_shape) > 3:  # BATCH_MATMUL supports at most rank 5
        a, b = (convert_expand(x, build_shape_view([*batch_shape, 1, 1], a, b)) for x in (a, b))
        return convert_matmul(
            *(x.reshape([multiply_dims(batch_shape), *x.shape[-2:]]) for x in (a, b))
        ).reshape(shape)
    is_transposed = b.get_stored_axis(-1) < b.get_stored_axis(-2)
    right = b.to_layout([*range(b.rank - 2), -1, -2]) if is_transposed else b.logical_tensor
    return create_view(
        add_operator("BATCH_MATMUL", [a.logical_tensor, right], shape, adjY=is_transposed)
    )


def _apply_fully_connected(a: View, b: View) -> View:
    image, (in_features, out_features) = a.source, b.shape
    is_flat = image and a.rank == 2 < image.rank and multiply_dims(image.shape[1:]) == in_features
    if image and is_flat and image.order[0] == 0:
        # The weights are permuted, so that the image is flattened in its stored order.
        weights = (
            b.transpose([1, 0]).reshape([out_features, *image.shape[1:]]).to_layout(image.order)
        )
        rows, weights = (
            create_view(reshape_tensor(image.stored, a.shape)),
            reshape_tensor(weights, [out_features, in_features]),
        )
    else:
        rows, weights = a.move_axis_last(-1), b.to_layout([1, 0])
    bias = _get_bias_or_zeros(None, out_features)
    return rows.apply_along_axis(
        -1,
        lambda x, _: x.apply_operator(
            "FULLY_CONNECTED", weights, bias, new_dims={-1: out_features}, keepNumDims=x.rank > 2
        ),
    )


@register_converter("Gemm")
def convert_gemm(
    a: View, b: View, bias: View | None = None, transA: int = 0, transB: int = 0
) -> View:
    y = convert_matmul(
        *(
            x.transpose([1, 0]) if is_transposed else x
            for x, is_transposed in ((a, transA), (b, transB))
        )
    )
    return y + bias if bias else y


def _cast_to_exact_floats(term_count: Dim, *pairs: tuple[View, View]) -> list[View]:
    """Subtract each zero point and cast, if float32 holds every sum of `term_count` products."""
    max_product = multiply_dims(
        max(zero, 255 - zero) for _, point in pairs for zero in get_constant_values(point)
    )
    max_sum = int(term_count * max_product)
    check_condition(
        max_sum <= 2**24, f"an integer sum must be at most 2**24 for float32, got up to {max_sum}"
    )
    return [convert_cast(x - zero, "float32") for x, zero in pairs]


@register_converter("MatMulInteger")
def convert_matmul_integer(a: View, b: View, a_zero: View, b_zero: View) -> View:
    return convert_cast(
        convert_matmul(*_cast_to_exact_floats(a.shape[-1], (a, a_zero), (b, b_zero))), "int32"
    )


@register_converter("ConvInteger")
def convert_conv_integer(x: View, w: View, x_zero: View, w_zero: View, **attributes: Any) -> View:
    x, w = _cast_to_exact_floats(multiply_dims(w.shape[1:]), (x, x_zero), (w, w_zero))
    return convert_cast(convert_conv(x, w, **attributes), "int32")


@register_converter("Softmax")
def convert_softmax(x: View, axis: int = -1) -> View:
    return x.move_axis_last(axis).apply_operator("SOFTMAX", beta=1.0)


def _normalize_axes(x: View, axes: range, epsilon: float) -> View:
    centred = x - convert_reduction("MEAN", x, axes)
    return centred * apply_elementwise(
        "RSQRT", convert_reduction("MEAN", centred * centred, axes) + epsilon
    )


@register_converter("LayerNormalization")
def convert_layer_norm(
    x: View, weight: View, bias: View | None = None, *, axis: int, epsilon: float
) -> View:
    y = _normalize_axes(x, range(axis % x.rank, x.rank), epsilon) * weight
    return y + bias if bias else y


@register_converter("InstanceNormalization")
def convert_instance_norm(x: View, weight: View, bias: View, epsilon: float) -> View:
    shape = [*weight.shape, *[1] * (x.rank - 2)]
    return _normalize_axes(x, range(2, x.rank), epsilon) * weight.reshape(shape) + bias.reshape(
        shape
    )


@register_converter("LRN")
def convert_lrn(x: View, size: int, alpha: float, beta: float, bias: float) -> View:
    options = {"radius": size // 2, "alpha": alpha / size, "beta": beta, "bias": bias}
    return x.move_channels_last().apply_operator("LOCAL_RESPONSE_NORMALIZATION", **options)
