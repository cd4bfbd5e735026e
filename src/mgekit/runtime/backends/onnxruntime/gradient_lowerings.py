"""Lowerings of the backward operators of convolution and pooling, for ONNX Runtime's CPU kernels.

They require static shapes and float32, and leave the other forms to the operators' own rules.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mgekit.dtypes import FLOAT32, Array
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.shapes import to_static_shape
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Value
from mgekit.operators.conv.geometry import Geometry, get_geometry
from mgekit.runtime.backends.onnxruntime.elemwise_lowerings import emit_masking

#: A batch is split into chunks whose im2col buffers have about this many elements.
_CHUNK_ELEMENT_COUNT = 1 << 22
_MAX_CHUNK_COUNT = 16
#: The largest im2col buffer of one chunk. The decomposition needs none for all channels at once.
_MAX_IM2COL_ELEMENT_COUNT = 1 << 26
#: Each offset in a pooling window needs two nodes.
_MAX_POOLING_WINDOW_AREA = 64


def _has_static_float32_operands(op: Operator) -> bool:
    variables = *op.inputs, op.output
    return all(var.dtype == FLOAT32 and var.is_static and 0 not in var.dims for var in variables)


class _ConvolutionShapes:
    """The dimensions of a canonical convolution of `x` and `w` to `y`."""

    def __init__(self, geometry: Geometry, x: Var, w: Var, y: Var) -> None:
        self.geometry = geometry
        self.batch_size, _, *self.input_size = to_static_shape(x.dims)
        self.output_size = to_static_shape(y.dims[2:])
        #: The channel counts are those of one group.
        self.group_count, self.output_channels, self.input_channels, *self.window = to_static_shape(
            geometry.get_filter_dims(w.dims)
        )
        #: For each spatial axis, the distance from the first input of a window to the last.
        self.margins = [(k - 1) * d for k, d in zip(self.window, geometry.dilations)]
        self.is_depthwise = (
            len(self.window) == 2 and self.output_channels == self.input_channels == 1
        )
        self.is_strided = max(geometry.strides) > 1


def _match_convolution(op: Operator, x: Var, w: Var, y: Var) -> _ConvolutionShapes | None:
    geometry = get_geometry(op.param, w)
    is_supported = geometry.is_canonical and _has_static_float32_operands(op)
    return _ConvolutionShapes(geometry, x, w, y) if is_supported else None


def _swap_axes(g: Emitter, x: Value, outer: int, first: int, second: int) -> Value:
    """View `x` as (outer, first, second, rest), and swap the middle axes. The shape is unspecified.

    Transpose has a fast kernel only for this form.
    """
    if 1 in (first, second):
        return x
    if x.array is not None:
        return g.const(x.array.reshape(outer, first, second, -1).swapaxes(1, 2).copy())
    return g.op("Transpose", g.reshape(x, [outer, first, second, -1]), perm=[0, 2, 1, 3])


def _emit_convolution(
    g: Emitter, x: Value, w: Value, shapes: Sequence[Sequence[int]], **attributes: Any
) -> Value:
    """`shapes` are those of `x`, `w` and the result. The NCHWc passes read them."""
    x, w = (g.reshape(value, list(shape)) for value, shape in zip((x, w), shapes))
    y = g.op("Conv", x, w, kernel_shape=list(shapes[1][2:]), **attributes)
    x.dims, w.dims, y.dims = map(tuple, shapes)
    return y


def lower_input_gradient(op: Operator, g: Emitter, w: Value, dy: Value, like: Value) -> Any:
    """Convolve `dy` with the flipped filter, since Conv has faster kernels than ConvTranspose."""
    conv = _match_convolution(op, op.output, *op.inputs[:2])
    if conv is None or (conv.is_strided and not conv.is_depthwise):
        return NotImplemented
    geometry, group_count = conv.geometry, conv.group_count
    pads = [margin - pad for margin, pad in zip(conv.margins, geometry.pads)]
    if min(pads) < 0:
        return NotImplemented
    channels = [conv.batch_size, group_count * conv.output_channels]
    size = [n + margin - 2 * pad for n, margin, pad in zip(conv.input_size, conv.margins, pads)]
    if conv.is_strided:  # insert zeros between the elements
        dy = g.op("Col2Im", g.reshape(dy, [*channels, -1]), size, [1, 1], strides=geometry.strides)
    w = _swap_axes(g, w, group_count, conv.output_channels, conv.input_channels)
    if (area := math.prod(conv.window)) > 1:
        w = g.reshape(w, [-1, area])
        if w.array is None:
            w = g.op("Slice", w, [-1], [-area - 1], [1], [-1])
        else:
            w = g.const(w.array[:, ::-1].copy())
    return _emit_convolution(
        g,
        dy,
        w,
        [
            [*channels, *size],
            [group_count * conv.input_channels, conv.output_channels, *conv.window],
            to_static_shape(op.output.dims),
        ],
        pads=pads * 2 if any(pads) else None,
        dilations=geometry.dilations if max(geometry.dilations) > 1 else None,
        group=group_count if group_count > 1 else None,
    )


def lower_filter_gradient(op: Operator, g: Emitter, x: Value, dy: Value, like: Value) -> Any:
    conv = _match_convolution(op, op.inputs[0], op.output, op.inputs[1])
    if conv is None:
        return NotImplemented
    dw: Value | None
    if conv.is_depthwise:
        dw = _correlate_planes(g, conv, x, dy)
    elif max(conv.window) == 1 and not (conv.is_strided or any(conv.geometry.pads)):
        dw = _multiply_pixels(g, conv, x, dy)
    else:
        dw = _multiply_windows(g, conv, x, dy)
    return NotImplemented if dw is None else g.reshape(dw, [*to_static_shape(op.output.dims)])


def _sum_over_batch(g: Emitter, x: Value, batch_size: int) -> Value:
    return g.reduce("ReduceSum", g.reshape(x, [batch_size, -1]), [0]) if batch_size > 1 else x


def _correlate_planes(g: Emitter, conv: _ConvolutionShapes, x: Value, dy: Value) -> Value:
    """A depthwise convolution, in which each plane of `dy` is the filter for one of `x`."""
    geometry, plane_count = conv.geometry, conv.batch_size * conv.group_count
    axes = zip(conv.input_size, conv.output_size, geometry.strides, geometry.pads, conv.margins)
    end_pads = [(m - 1) * stride + margin + 1 - n - pad for n, m, stride, pad, margin in axes]
    # Inputs that no window reads, where an end pad is negative, give surplus outputs.
    size = [k + max(-pad, 0) // d for k, pad, d in zip(conv.window, end_pads, geometry.dilations)]
    dw = _emit_convolution(
        g,
        x,
        dy,
        [
            [1, plane_count, *conv.input_size],
            [plane_count, 1, *conv.output_size],
            [1, plane_count, *size],
        ],
        strides=geometry.dilations,
        dilations=geometry.strides,
        pads=[*geometry.pads, *(max(pad, 0) for pad in end_pads)],
        group=plane_count,
    )
    if size != conv.window:
        dw = g.op("Slice", dw, [0, 0], conv.window, [2, 3])
    return _sum_over_batch(g, dw, conv.batch_size)


def _multiply_pixels(g: Emitter, conv: _ConvolutionShapes, x: Value, dy: Value) -> Value:
    """The gradient of a 1x1 filter is the product of `dy` and the transpose of `x`."""
    batch_size, group_count = conv.batch_size, conv.group_count
    channel_counts = conv.output_channels, conv.input_channels
    operands = [dy, x]
    # One product for each image writes a filter for each. One for all transposes both operands.
    if math.prod(channel_counts) > math.prod(conv.input_size) * sum(channel_counts):
        operands = [
            _swap_axes(g, value, 1, batch_size, group_count * count)
            for value, count in zip(operands, channel_counts)
        ]
        batch_size = 1
    matrices = (
        g.reshape(value, [batch_size * group_count, count, -1])
        for value, count in zip(operands, channel_counts)
    )
    return _sum_over_batch(g, g.op("com.microsoft:FusedMatMul", *matrices, transB=1), batch_size)


def _multiply_windows(g: Emitter, conv: _ConvolutionShapes, x: Value, dy: Value) -> Value | None:
    """Multiply `dy` by the im2col matrix of `x`, which is gathered with the channels last."""
    group_count, channel_count, pads = conv.group_count, conv.input_channels, conv.geometry.pads
    pixel_count, area = math.prod(conv.output_size), math.prod(conv.window)
    image_element_count = group_count * channel_count * area * pixel_count
    chunk_size = max(
        _CHUNK_ELEMENT_COUNT // image_element_count, math.ceil(conv.batch_size / _MAX_CHUNK_COUNT)
    )
    if min(chunk_size, conv.batch_size) * image_element_count > _MAX_IM2COL_ELEMENT_COUNT:
        return None
    padded_size = [n + 2 * pad for n, pad in zip(conv.input_size, pads)]
    indices, products = g.const(_build_window_indices(conv, padded_size)), []
    for start in range(0, conv.batch_size, chunk_size):
        count = min(chunk_size, conv.batch_size - start)
        images, rows = (
            value if count == conv.batch_size else g.op("Slice", value, [start], [start + count])
            for value in (x, dy)
        )
        if any(pads):
            images = g.op("Pad", images, [0, 0, *pads] * 2)
        images = _swap_axes(g, images, 1, count, group_count)
        images = _swap_axes(g, images, group_count * count, channel_count, math.prod(padded_size))
        images = g.reshape(images, [group_count * count, -1, channel_count])
        windows = g.op("Gather", images, indices, axis=1)
        windows = g.reshape(windows, [group_count, -1, area * channel_count])
        rows = _swap_axes(g, rows, 1, count, group_count * conv.output_channels)
        rows = g.reshape(rows, [group_count, conv.output_channels, -1])
        products.append(g.op("MatMul", rows, windows))
    dw = g.op("Sum", *products) if len(products) > 1 else products[0]
    return _swap_axes(g, dw, group_count * conv.output_channels, area, channel_count)


def _build_window_indices(conv: _ConvolutionShapes, padded_size: Sequence[int]) -> Array:
    """For each output pixel and each offset in its window, the index into a padded plane."""
    grid = np.arange(math.prod(padded_size), dtype=np.int32).reshape(padded_size)
    windows = np.lib.stride_tricks.sliding_window_view(grid, tuple(n + 1 for n in conv.margins))
    steps = conv.geometry.strides + conv.geometry.dilations
    return windows[tuple(slice(None, None, step) for step in steps)].flatten()


def lower_pooling_gradient(op: Operator, g: Emitter, x: Value, y: Value, dy: Value) -> Any:
    """Compare each offset of the windows with `y`, in the layout that Col2Im reads."""
    p = op.param
    window, strides, pads = [p.window_h, p.window_w], [p.stride_h, p.stride_w], [p.pad_h, p.pad_w]
    if (p.mode, p.format) != ("MAX", "NCHW") or not _has_static_float32_operands(op):
        return NotImplemented
    if math.prod(window) > _MAX_POOLING_WINDOW_AREA:
        return NotImplemented
    batch_size, channel_count, *output_size = to_static_shape(op.inputs[1].dims)
    plane_count, size = batch_size * channel_count, to_static_shape(op.output.dims[2:])
    # A Slice with a step on its last axis is slow, so the columns are deinterleaved first.
    extra = -(size[1] + 2 * p.pad_w) % p.stride_w
    if any(pads) or extra:  # Col2Im discards the padding
        x = g.op("Pad", x, [0, 0, *pads, 0, 0, p.pad_h, p.pad_w + extra])
    height, width = size[0] + 2 * p.pad_h, (size[1] + 2 * p.pad_w + extra) // p.stride_w
    x = _swap_axes(g, x, plane_count, height * width, p.stride_w)
    x = g.reshape(x, [plane_count, p.stride_w, height, width])
    y, dy = (g.reshape(value, [plane_count, 1, *output_size]) for value in (y, dy))
    masks, row_span = [], (output_size[0] - 1) * p.stride_h + 1
    for row, offset in np.ndindex(*window):
        column, phase = divmod(offset, p.stride_w)
        ends = [phase + 1, row + row_span, column + output_size[1]]
        candidates = g.op("Slice", x, [phase, row, column], ends, [1, 2, 3], [1, p.stride_h, 1])
        masks.append(g.op("Equal", candidates, y))
    columns = emit_masking(g, g.op("Concat", *masks, axis=1), dy)
    columns = g.reshape(columns, [batch_size, -1, math.prod(output_size)])
    return g.op("Col2Im", columns, size, window, strides=strides, pads=pads * 2)
