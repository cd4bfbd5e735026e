"""Sliding windows: Images2Neibs, its transpose, and the backward operators of both.

Windows are stored as (batch, channels, rows, columns, window height, window width).
"""

import itertools
from typing import Any

import numpy as np

from mgekit import params
from mgekit.dtypes import INT32, Array
from mgekit.errors import GraphError
from mgekit.graph.nodes import Operator, Var, apply
from mgekit.graph.registry import Rules, register
from mgekit.graph.shapes import Shape, count_windows, is_static, to_static_shape, unify_shapes
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Value
from mgekit.operators.core.shape import expand_dims, shape_of, zeros
from mgekit.operators.core.tensors import VarLike, as_var
from mgekit.operators.indexing.slicing import slice_axis
from mgekit.operators.vision.images import (
    Pair,
    create_coordinates,
    get_image_size,
    scatter_add,
    to_pair,
)

__all__ = ["sliding_window", "sliding_window_transpose"]


def sliding_window(
    x: VarLike, kernel_size: Pair, padding: Pair = 0, stride: Pair = 1, dilation: Pair = 1
) -> Var:
    """The windows of NCHW images, as (N, C, rows, columns, window height, window width).

    Args:
        x: NCHW images.
        kernel_size: The size of the window, for both axes or for each.
        padding: The amount added on both sides, for all axes or for each.
        stride: The step between windows, for all axes or for each.
        dilation: The step inside a window, for all axes or for each.
    """
    fields = (*to_pair(padding), *to_pair(stride), *to_pair(dilation), *to_pair(kernel_size))
    return apply("Images2Neibs", [as_var(x)], params.Images2Neibs(*fields))


def sliding_window_transpose(
    x: VarLike,
    output_size: Pair,
    kernel_size: Pair,
    padding: Pair = 0,
    stride: Pair = 1,
    dilation: Pair = 1,
) -> Var:
    """Sum windows, in the layout of `sliding_window`, into images of `output_size`.

    Args:
        x: The windows.
        output_size: The height and width of the result.
        kernel_size: The size of the window, for both axes or for each.
        padding: The amount added on both sides, for all axes or for each.
        stride: The step between windows, for all axes or for each.
        dilation: The step inside a window, for all axes or for each.
    """
    fields = (
        *to_pair(output_size),
        *to_pair(padding),
        *to_pair(stride),
        *to_pair(dilation),
        *to_pair(kernel_size),
    )
    return apply("SlidingWindowTranspose", [as_var(x)], params.SlidingWindowTranspose(*fields))


def _get_axis_params(p: Any) -> list[tuple[int, int, int, int]]:
    """Return (window, stride, padding, dilation) for the height and for the width."""
    return [
        (p.window_h, p.stride_h, p.pad_h, p.dilate_h),
        (p.window_w, p.stride_w, p.pad_w, p.dilate_w),
    ]


def _infer_windows_shape(image: Shape, p: Any) -> Shape:
    if len(image) != 4:
        raise GraphError(f"the images must have rank 4, got {len(image)}")
    counts = [count_windows(size, *axis) for size, axis in zip(image[2:], _get_axis_params(p))]
    return (*image[:2], *counts, p.window_h, p.window_w)


def _to_images2neibs_param(p: Any) -> params.Images2Neibs:
    window, stride, padding, dilation = zip(*_get_axis_params(p))
    return params.Images2Neibs(*padding, *stride, *dilation, *window)


@register()
class Images2Neibs(Rules):
    def shapes(self, op: Operator, x: Var) -> Shape:
        return _infer_windows_shape(x.dims, op.param)

    def kernel(self, op: Operator, x: Array) -> Array:
        p = op.param
        x = np.pad(x, [(0, 0), (0, 0), (p.pad_h, p.pad_h), (p.pad_w, p.pad_w)])
        spans = [(window - 1) * dilation + 1 for window, _, _, dilation in _get_axis_params(p)]
        views = np.lib.stride_tricks.sliding_window_view(x, spans, (2, 3))
        return np.array(views[:, :, :: p.stride_h, :: p.stride_w, :: p.dilate_h, :: p.dilate_w])

    def gradient(self, op: Operator, dy: Var) -> Var:
        return apply("Images2NeibsBackward", [dy, op.inputs[0]], op.param)

    def lower(self, op: Operator, g: Emitter, x: Value) -> Value:
        p = op.param
        if p.pad_h or p.pad_w:
            x = g.op("Pad", x, [0, 0, p.pad_h, p.pad_w] * 2)
        for axis, (window, stride, _, dilation) in reversed(
            list(enumerate(_get_axis_params(p), 2))
        ):
            count = op.output.dims[axis]
            if isinstance(count, int):
                starts = g.const(np.arange(count)[:, None] * stride, "int64")
            else:
                size = g.op("Gather", g.op("Shape", x), g.const(axis, "int64"))
                end = size - (window - 1) * dilation
                starts = g.op("Unsqueeze", g.op("Range", 0, end, stride), [1])
            x = g.op("Gather", x, starts + list(range(0, window * dilation, dilation)), axis=axis)
        return g.op("Transpose", x, perm=[0, 1, 2, 4, 3, 5])


@register()
class Images2NeibsBackward(Rules):
    """Sums windows into images of the shape of its second input."""

    def shapes(self, op: Operator, windows: Var, x: Var) -> Shape:
        expected = _infer_windows_shape(x.dims, op.param)
        return (
            unify_shapes(windows.dims, expected, "the actual and expected shapes of the windows")[
                :2
            ]
            + x.dims[2:]
        )

    def kernel(self, op: Operator, windows: Array, x: Array) -> Array:
        p = op.param
        n, c, height, width = x.shape
        rows, columns = windows.shape[2:4]
        total = np.zeros((n, c, height + 2 * p.pad_h, width + 2 * p.pad_w), windows.dtype)
        for i, j in itertools.product(range(p.window_h), range(p.window_w)):
            strided_view = total[:, :, i * p.dilate_h :: p.stride_h, j * p.dilate_w :: p.stride_w]
            strided_view[:, :, :rows, :columns] += windows[..., i, j]
        return total[:, :, p.pad_h : p.pad_h + height, p.pad_w : p.pad_w + width]

    def decompose(self, op: Operator, windows: Var, x: Var) -> Var:
        y = windows.transpose(0, 1, 2, 4, 3, 5)
        for axis, (window, stride, pad, dilation) in enumerate(_get_axis_params(op.param), 2):
            starts = expand_dims(create_coordinates(shape_of(windows, axis), INT32) * stride, 1)
            size = shape_of(x, axis)
            y = scatter_add(y, starts + np.arange(window) * dilation, axis, size + 2 * pad)
            y = slice_axis(y, axis, pad, size + pad) if pad else y
        return y

    def gradient(self, op: Operator, dy: Var) -> Var:
        return apply("Images2Neibs", [dy], op.param)

    def lower(self, op: Operator, g: Emitter, windows: Value, x: Value) -> Value:
        dims, size = op.inputs[0].dims, get_image_size(op.output, "NCHW")
        if windows.dtype != "float32" or not is_static(dims + size) or 0 in dims:
            return NotImplemented
        g.require_opset(18)
        n, c, rows, columns, height, width = to_static_shape(dims)
        window, strides, pads, dilations = map(list, zip(*_get_axis_params(op.param)))
        blocks = g.op("Transpose", windows, perm=[0, 1, 4, 5, 2, 3])
        blocks = g.op("Reshape", blocks, [n, c * height * width, rows * columns])
        attributes: Any = {"strides": strides, "pads": pads * 2, "dilations": dilations}
        return g.op("Col2Im", blocks, list(size), window, **attributes)


@register()
class SlidingWindowTranspose(Rules):
    def shapes(self, op: Operator, windows: Var) -> Shape:
        dims = (*windows.dims[:2], op.param.out_h, op.param.out_w)
        unify_shapes(
            windows.dims,
            _infer_windows_shape(dims, op.param),
            "the actual and expected shapes of the windows",
        )
        return dims

    def decompose(self, op: Operator, windows: Var) -> Var:
        images = zeros([shape_of(windows)[:2], op.param.out_h, op.param.out_w], windows.dtype)
        return apply("Images2NeibsBackward", [windows, images], _to_images2neibs_param(op.param))


@register()
class SlidingWindowTransposeBackward(Rules):
    def shapes(self, op: Operator, dy: Var, windows: Var) -> Shape:
        return unify_shapes(
            windows.dims,
            _infer_windows_shape(dy.dims, op.param),
            "the actual and expected shapes of the windows",
        )

    def decompose(self, op: Operator, dy: Var, windows: Var) -> Var:
        return apply("Images2Neibs", [dy], _to_images2neibs_param(op.param))
