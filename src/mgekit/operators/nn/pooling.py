"""Pooling and AdaptivePooling, and their backward operators."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from mgekit import params
from mgekit.dtypes import FLOAT32, INT32, Array
from mgekit.errors import GraphError
from mgekit.graph.nodes import Operator, Var, apply
from mgekit.graph.registry import Rules, register
from mgekit.graph.shapes import Shape, count_windows, is_static, to_static_shape, unify_shapes
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Value
from mgekit.operators.core.arithmetic import elemwise, maximum, minimum
from mgekit.operators.core.checks import check_choice, check_input_count
from mgekit.operators.core.layouts import from_nchw, to_nchw
from mgekit.operators.core.shape import (
    ShapeLike,
    as_shape_var,
    broadcast_to,
    expand_dims,
    get_dim_vars,
    shape_of,
)
from mgekit.operators.core.tensors import VarLike, as_var
from mgekit.operators.indexing.getitem import take
from mgekit.operators.vision.images import (
    Pair,
    create_coordinates,
    from_pixel_values,
    get_image_size,
    parse_output_size,
    replace_image_size,
    scatter_add,
    to_pair,
    to_pixel_values,
)

__all__ = ["adaptive_avg_pool2d", "adaptive_max_pool2d", "avg_pool2d", "max_pool2d"]

_EXCLUDE_PADDING = "AVERAGE_COUNT_EXCLUDE_PADDING"


def max_pool2d(x: VarLike, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0) -> Var:
    """The largest value of each window.

    Args:
        x: NCHW images.
        kernel_size: The size of the window, for both axes or for each.
        stride: The step between windows, by default their size.
        padding: The amount added on both sides, for all axes or for each.
    """
    return _apply_pooling("MAX", x, kernel_size, stride, padding)


def avg_pool2d(
    x: VarLike,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    mode: str = "average_count_exclude_padding",
) -> Var:
    """The mean of each window.

    Args:
        x: NCHW images.
        kernel_size: The size of the window, for both axes or for each.
        stride: The step between windows, by default their size.
        padding: The amount added on both sides, for all axes or for each.
        mode: "average" counts the padding as zeros, and the default excludes it.
    """
    check_choice("mode", mode.upper(), "AVERAGE", _EXCLUDE_PADDING)
    return _apply_pooling(mode.upper(), x, kernel_size, stride, padding)


def _apply_pooling(mode: str, x: VarLike, window: Pair, stride: Pair | None, padding: Pair) -> Var:
    strides = to_pair(window if stride is None else stride)
    param = params.Pooling(mode, *to_pair(padding), *strides, *to_pair(window))
    return apply("Pooling", [as_var(x)], param)


def adaptive_max_pool2d(x: VarLike, output_size: ShapeLike) -> Var:
    """Max pooling to a given size.

    As in MegEngine, the stride is `in // out` and the window covers whatever that leaves.

    Args:
        x: NCHW images.
        output_size: The height and width of the result.
    """
    return _apply_adaptive_pooling("MAX", x, output_size)


def adaptive_avg_pool2d(x: VarLike, output_size: ShapeLike) -> Var:
    """Average pooling to a given size.

    As in MegEngine, the stride is `in // out` and the window covers whatever that leaves.

    Args:
        x: NCHW images.
        output_size: The height and width of the result.
    """
    return _apply_adaptive_pooling("AVERAGE", x, output_size)


def _apply_adaptive_pooling(mode: str, x: VarLike, size: ShapeLike) -> Var:
    size = as_shape_var(to_pair(int(size)) if isinstance(size, int | np.integer) else size)
    return apply("AdaptivePooling", [as_var(x), size], params.AdaptivePooling(mode))


def _get_axis_params(p: params.Pooling) -> list[tuple[int, int, int]]:
    """Return (window, stride, padding) for the height and for the width."""
    return [(p.window_h, p.stride_h, p.pad_h), (p.window_w, p.stride_w, p.pad_w)]


def _infer_pooled_shape(x: Var, p: params.Pooling) -> Shape:
    if p.mode != "AVERAGE":
        for window, _, pad in _get_axis_params(p):
            if pad >= window:
                raise GraphError(
                    f"the padding must be less than the window size {window}, got {pad}"
                )
    spatial_dims = [
        count_windows(size, *axis)
        for size, axis in zip(get_image_size(x, p.format), _get_axis_params(p))
    ]
    return replace_image_size(x, p.format, spatial_dims)


def _pool_array(x: Array, p: params.Pooling) -> Array:
    """Pools the rows and then the columns, which is less work than whole windows."""
    lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    combine, fill = (np.maximum, lowest) if p.mode == "MAX" else (np.add, 0)
    counts: Any = 1
    for axis, (window, stride, pad) in enumerate(_get_axis_params(p), 2):
        size = x.shape[axis]
        if pad:
            widths = [(pad, pad) if i == axis else (0, 0) for i in range(4)]
            x = np.pad(x, widths, constant_values=fill)
        views = np.lib.stride_tricks.sliding_window_view(x, window, axis)
        views = views[:, :, ::stride] if axis == 2 else views[:, :, :, ::stride]
        starts = np.arange(views.shape[axis]) * stride - pad
        if window > len(starts):
            x = combine.reduce(views, -1)
        else:  # NumPy is slow to reduce many short runs
            x = functools.reduce(combine, np.moveaxis(views, -1, 0))
        inside = np.minimum(starts + window, size) - np.maximum(starts, 0)
        counts = np.multiply.outer(counts, inside if p.mode == _EXCLUDE_PADDING else [window])
    return x if p.mode == "MAX" else x / counts.astype(np.float32)


def _lower_pool(g: Emitter, x: Value, p: params.Pooling, size: Shape) -> Value:
    window, strides, pads = map(list, zip(*_get_axis_params(p)))
    if list(size) == window and not any(pads):
        return _lower_global_pool(g, x, p.mode)
    if any(pad >= extent for pad, extent in zip(pads, window)):  # more than ONNX allows
        x, pads = g.op("Pad", x, [0, 0, *pads] * 2), [0, 0]
    attributes: Any = {"kernel_shape": window, "strides": strides, "pads": pads * 2}
    if p.mode != "MAX":
        return g.op("AveragePool", x, count_include_pad=int(p.mode == "AVERAGE"), **attributes)
    return g.op("MaxPool", x, **attributes)


def _lower_global_pool(g: Emitter, x: Value, mode: str) -> Value:
    if "float" not in x.dtype:
        return g.reduce("ReduceMax", x, [2, 3])
    return g.op("GlobalMaxPool" if mode == "MAX" else "GlobalAveragePool", x)


class _Pooling(Rules):
    """The kernels accept only NCHW, and integers only in MAX mode."""

    def has_direct_kernel(self, op: Operator) -> bool:
        dtype = op.inputs[0].dtype
        small_max = op.param.mode == "MAX" and dtype.storage_name in ("int8", "uint8")
        return op.param.format == "NCHW" and (dtype.is_float or small_max)

    def dtypes(self, op: Operator, x: Var, *size: Var) -> Any:
        is_supported = x.dtype.is_float or x.dtype.is_quantized or x.dtype == "int8"
        if not is_supported:
            raise GraphError(f"x must be floating-point, int8 or quantized, got {x.dtype}")
        return x.dtype

    def decompose(self, op: Operator, x: Var, *size: Var) -> Var:
        p, dtype = op.param, x.dtype
        if p.format != "NCHW":
            y = apply(op.type, [to_nchw(x, p.format), *size], replace(p, format="NCHW"))
            return from_nchw(y, p.format)
        if dtype.is_float:
            return NotImplemented
        # The padding value is the zero point, but rounding applies to the stored integers.
        y = apply(op.type, [to_pixel_values(x) - dtype.zero_point, *size], p) + dtype.zero_point
        # Scaling by two ULPs compensates for a back end whose mean falls just below a tie.
        y = y * (1 + 2**-22) if dtype.bits <= 8 else y
        truncates = p.mode == "AVERAGE" and not dtype.is_quantized
        return y.astype(dtype) if truncates else from_pixel_values(y, dtype)

    def gradient(self, op: Operator, dy: Var) -> Var:
        if op.param.format != "NCHW":
            return NotImplemented
        return apply(op.type + "Backward", [*op.inputs, op.output, dy], op.param)


@register()
class Pooling(_Pooling):
    propagates_error = True

    def shapes(self, op: Operator, x: Var) -> Shape:
        return _infer_pooled_shape(x, op.param)

    def kernel(self, op: Operator, x: Array) -> Array:
        return _pool_array(x, op.param) if self.has_direct_kernel(op) else NotImplemented

    def lower(self, op: Operator, g: Emitter, x: Value) -> Value:
        if not self.has_direct_kernel(op):
            return NotImplemented
        return _lower_pool(g, x, op.param, op.inputs[0].dims[2:])


def _infer_adaptive_shape(x: Var, size: Var, format: str) -> Shape:
    spatial_dims = parse_output_size(size, 1) * 2 if size.dims == (1,) else parse_output_size(size)
    for old, new in zip(get_image_size(x, format), spatial_dims):
        if is_static((old, new)) and new > old:
            raise GraphError(f"the output size must be at most the input size {old}, got {new}")
    return replace_image_size(x, format, spatial_dims)


@register()
class AdaptivePooling(_Pooling):
    def shapes(self, op: Operator, x: Var, size: Var) -> Shape:
        return _infer_adaptive_shape(x, size, op.param.format)

    def _to_pooling_param(self, op: Operator) -> params.Pooling:
        spatial_dims = list(
            zip(to_static_shape(op.inputs[0].dims[2:]), to_static_shape(op.output.dims[2:]))
        )
        stride_h, stride_w = (old // new for old, new in spatial_dims)
        window_h, window_w = (old - (new - 1) * (old // new) for old, new in spatial_dims)
        return params.Pooling(op.param.mode, 0, 0, stride_h, stride_w, window_h, window_w)

    def kernel(self, op: Operator, x: Array, size: Array) -> Array:
        return (
            _pool_array(x, self._to_pooling_param(op))
            if self.has_direct_kernel(op)
            else NotImplemented
        )

    def lower(self, op: Operator, g: Emitter, x: Value, size: Value) -> Value:
        if not self.has_direct_kernel(op):
            return NotImplemented
        old, new = op.inputs[0].dims[2:], op.output.dims[2:]
        if new == (1, 1):
            return _lower_global_pool(g, x, op.param.mode)
        if is_static(old + new):
            return _lower_pool(g, x, self._to_pooling_param(op), old)
        # ONNX's windows are attributes, so ones that depend on the input are gathered.
        for axis, entry in ((2, 0), (3, -1)):
            count = g.op("Gather", g.index(size), g.const(entry, "int64"))
            extent = g.op("Gather", g.op("Shape", x), g.const(axis, "int64"))
            stride = extent / count
            # For an input that is too small the stride is 0, which Range rejects.
            starts = g.op("Unsqueeze", g.op("Range", 0, count * stride, stride), [1])
            index = starts + g.op("Range", 0, extent - (count - 1) * stride, 1)
            reduction = "ReduceMax" if op.param.mode == "MAX" else "ReduceMean"
            x = g.reduce(reduction, g.op("Gather", x, index, axis=axis), [axis + 1], keepdims=False)
        return x


class _PoolingBackward(Rules):
    """The inputs are the forward inputs, y and dy. Each tied maximum gets the full gradient."""

    def infer_forward_shape(self, op: Operator) -> Shape:
        raise NotImplementedError

    def compute_input_gradient(self, op: Operator, x: Var, y: Var, dy: Var) -> Var:
        """Return dx, for NCHW inputs."""
        raise NotImplementedError

    def shapes(self, op: Operator, x: Var, *others: Var) -> Shape:
        check_input_count(op, 3 if op.type == "PoolingBackward" else 4)
        for var in others[-2:]:
            unify_shapes(
                var.dims, self.infer_forward_shape(op), "the actual and expected shapes of y or dy"
            )
        return x.dims

    def decompose(self, op: Operator, x: Var, *others: Var) -> Var:
        format = op.param.format
        planes = [to_nchw(var, format).astype(FLOAT32) for var in (x, *others[-2:])]
        return from_nchw(self.compute_input_gradient(op, *planes), format).astype(x.dtype)


@register()
class PoolingBackward(_PoolingBackward):
    def infer_forward_shape(self, op: Operator) -> Shape:
        return _infer_pooled_shape(op.inputs[0], op.param)

    def compute_input_gradient(self, op: Operator, x: Var, y: Var, dy: Var) -> Var:
        p = op.param
        windows = params.Images2Neibs(
            p.pad_h, p.pad_w, p.stride_h, p.stride_w, window_h=p.window_h, window_w=p.window_w
        )
        if p.mode == "MAX":
            is_maximum = elemwise("EQ", apply("Images2Neibs", [x], windows), expand_dims(y, (4, 5)))
            window_gradients = elemwise("SWITCH_GT0", is_maximum, expand_dims(dy, (4, 5)))
        else:
            counts: Any = p.window_h * p.window_w
            if p.mode == _EXCLUDE_PADDING and (p.pad_h or p.pad_w):
                rows, columns = (
                    _count_unpadded_elements(x, dy, i, *axis)
                    for i, axis in enumerate(_get_axis_params(p), 2)
                )
                counts = expand_dims(rows, 1) * columns
            shape = [shape_of(dy), p.window_h, p.window_w]
            window_gradients = broadcast_to(expand_dims(dy / counts, (4, 5)), shape)
        return apply("Images2NeibsBackward", [window_gradients, x], windows)


def _count_unpadded_elements(x: Var, y: Var, axis: int, window: int, stride: int, pad: int) -> Var:
    """Count the non-padding elements of each window along an axis."""
    starts = create_coordinates(shape_of(y, axis)) * stride - pad
    return minimum(starts + window, shape_of(x, axis)) - maximum(starts, 0)


@register()
class AdaptivePoolingBackward(_PoolingBackward):
    def infer_forward_shape(self, op: Operator) -> Shape:
        return _infer_adaptive_shape(op.inputs[0], op.inputs[1], op.param.format)

    def compute_input_gradient(self, op: Operator, x: Var, y: Var, dy: Var) -> Var:
        n, c, height, width = get_dim_vars(x)
        size, is_max = op.inputs[1], op.param.mode == "MAX"
        if not size.owner.inputs and size.is_known and set(size.get_elements()) == {1}:
            if is_max:
                return elemwise("SWITCH_GT0", elemwise("EQ", x, y), dy)
            return broadcast_to(dy / (height * width), shape_of(x))
        rows, columns = _compute_adaptive_windows(x, dy, 2), _compute_adaptive_windows(x, dy, 3)
        y, dy = expand_dims(y, (3, 5)), expand_dims(dy, (3, 5))
        if is_max:
            is_maximum = elemwise("EQ", take(take(x, columns, 3), rows, 2), y)
            window_gradients = elemwise("SWITCH_GT0", is_maximum, dy)
        else:
            area = shape_of(rows, 1) * shape_of(columns, 1)
            window_gradients = broadcast_to(dy / area, [n, c, shape_of(rows), shape_of(columns)])
        return scatter_add(scatter_add(window_gradients, rows, 2, height), columns, 3, width)


def _compute_adaptive_windows(x: Var, y: Var, axis: int) -> Var:
    """Return the input indices that each output element pools along an axis."""
    size, count = shape_of(x, axis), shape_of(y, axis)
    stride = size // count
    starts = expand_dims(create_coordinates(count, INT32) * stride, 1)
    return starts + create_coordinates(size - (count - 1) * stride, INT32)
