"""Convolutions and pooling, which share their geometry."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mgekit.dtypes import FLOAT32
from mgekit.frontends.onnx.converter_registry import (
    NodeContext,
    register_converter,
    require_choice,
    require_supported,
)
from mgekit.frontends.onnx.converters.reduction_ops import get_dtype_limit
from mgekit.frontends.onnx.converters.slicing_ops import crop_axis, pad_axis
from mgekit.frontends.onnx.dim_arithmetic import (
    DimValue,
    align_to_axis,
    compute_max,
    compute_min,
    create_iota,
    divide_round_up,
    get_shape,
    is_equal,
    is_static,
    multiply_all,
)
from mgekit.frontends.onnx.int8_tensors import build_int8_layer
from mgekit.frontends.onnx.onnx_values import OnnxValue, wrap_var
from mgekit.graph.nodes import Var
from mgekit.graph.shapes import require, to_static_shape
from mgekit.operators.conv import builders as conv_builders
from mgekit.operators.core import arithmetic as a
from mgekit.operators.core import reduce
from mgekit.operators.core.shape import broadcast_to, expand_dims, reshape, squeeze, zeros
from mgekit.operators.indexing.getitem import add_at, set_at
from mgekit.operators.indexing.slicing import slice_axis
from mgekit.operators.nn.pooling import avg_pool2d, max_pool2d

_MAX_KERNEL_SIZE = 4096  # applies to decomposed pooling, which needs one operator per kernel offset


@dataclass
class AxisWindow:
    """The kernel size, stride, dilation and padding along one axis."""

    size: int
    stride: int = 1
    dilation: int = 1
    before: DimValue = 0
    after: DimValue = 0

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def count_positions(self, length: DimValue) -> DimValue:
        return (length + (self.before + self.after - self.span + self.stride)) // self.stride

    def distribute_padding(self, padding: DimValue, auto_pad: str) -> None:
        half = padding // 2
        self.before = half if auto_pad == "SAME_UPPER" else padding - half
        self.after = padding - self.before


def parse_windows(
    rank: int,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
) -> list[AxisWindow]:
    pads = pads or [0] * (2 * rank)
    columns = kernel_shape, strides or [1] * rank, dilations or [1] * rank, pads[:rank], pads[rank:]
    lengths = [len(column) for column in columns]
    require(
        set(lengths) == {rank},
        f"kernel_shape, strides, dilations and each half of pads must have {rank} entries, "
        f"got {lengths}",
    )
    require(
        min(map(min, columns[:3])) > 0,
        f"kernel_shape, strides and dilations must be positive, got {columns[:3]}",
    )
    require_supported(min(pads) >= 0, f"pads must be non-negative, got {list(pads)}")
    return [AxisWindow(*row) for row in zip(*columns)]


def _resolve_auto_pad(
    node: NodeContext, x: OnnxValue, auto_pad: str = "NOTSET", **geometry: Any
) -> list[AxisWindow]:
    require_choice("auto_pad", auto_pad, "NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")
    windows = parse_windows(x.rank - 2, **geometry)
    for axis, w in enumerate(windows, 2):
        if auto_pad == "VALID":
            w.before = w.after = 0
        elif auto_pad.startswith("SAME"):
            # The distance from the start of the last window to the last element.
            remaining = 0 if w.stride == 1 else (node.read_shape(x)[axis] - 1) % w.stride
            w.distribute_padding(compute_max(w.span - 1 - remaining, 0), auto_pad)
    return windows


def _call_with_2d_operands(function: Callable[..., Var], *operands: Var) -> Var:
    """Call `function` with 1-D operands expanded to 2-D, which MegEngine requires."""
    if operands[0].ndim > 3:
        return function(*operands)
    return squeeze(function(*(expand_dims(x, -2) for x in operands)), 2)


def _get_window_fields(windows: list[AxisWindow], *names: str) -> list[list[int]]:
    padded_out = [AxisWindow(1)] * (len(windows) == 1) + windows
    return [[getattr(w, name) for w in padded_out] for name in names]


def _reshape_to_groups(weight: Var, group: int) -> Var:
    filters, *rest = get_shape(weight)
    return weight if group == 1 else reshape(weight, [group, filters // group, *rest])


def create_convolution(
    node: NodeContext,
    x: OnnxValue,
    weight: OnnxValue,
    group: int = 1,
    kernel_shape: Any = None,
    **geometry: Any,
) -> Callable[..., Var]:
    """Return the convolution as a function of tensors with the shapes of `x` and `weight`.

    The function's optional third argument is the padding value, which defaults to zero.
    """
    require_supported(
        3 <= x.rank <= 5, f"input 'X' must have 1 to 3 spatial axes, got {x.rank - 2}"
    )
    kernel_shape = kernel_shape or to_static_shape(weight.dims[2:])
    windows = _resolve_auto_pad(node, x, kernel_shape=kernel_shape, **geometry)
    # MegEngine's padding is symmetric, so the asymmetric remainder is added explicitly.
    symmetric_pads = [
        min(w.before, w.after) if is_static((w.before, w.after)) else 0 for w in windows
    ]
    strides, dilations = _get_window_fields(windows, "stride", "dilation")
    builder = conv_builders.conv3d if x.rank == 5 else conv_builders.conv2d

    def apply_convolution(image: Var, filters: Var, padding: Var | None = None) -> Var:
        native_pads = symmetric_pads if padding is None else [0] * len(symmetric_pads)
        for axis, (w, common) in enumerate(zip(windows, native_pads), 2):
            fill = 0 if padding is None else padding
            image = pad_axis(image, axis, w.before - common, w.after - common, fill)
        pads = [0] * (x.rank == 3) + native_pads
        return _call_with_2d_operands(
            lambda v, f: builder(v, f, None, strides, pads, dilations, group),
            image,
            _reshape_to_groups(filters, group),
        )

    return apply_convolution


def add_bias(y: Var, bias: OnnxValue | None) -> Var:
    return y if bias is None else y + align_to_axis(bias.var, 1, y.ndim)


@register_converter("Conv")
def convert_conv(
    node: NodeContext,
    x: OnnxValue,
    weight: OnnxValue,
    bias: OnnxValue | None = None,
    **attributes: Any,
) -> Var:
    apply_convolution = create_convolution(node, x, weight, **attributes)
    y = (
        build_int8_layer(x.int8_form, weight.int8_form, apply_convolution, 0, x.rank - 2)
        if x.rank < 5
        else None
    )
    return add_bias(apply_convolution(x.var, weight.var) if y is None else y, bias)


@register_converter("ConvTranspose")
def convert_conv_transpose(
    node: NodeContext,
    x: OnnxValue,
    weight: OnnxValue,
    bias: OnnxValue | None = None,
    *,
    auto_pad: str = "NOTSET",
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **geometry: Any,
) -> Var:
    rank = x.rank - 2
    require_supported(1 <= rank <= 3, f"input 'X' must have 1 to 3 spatial axes, got {rank}")
    require_choice("auto_pad", auto_pad, "NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")
    windows = parse_windows(rank, kernel_shape or to_static_shape(weight.dims[2:]), **geometry)
    # `before` and `after` are cropped from the full result. A negative value extends it.
    for i, (w, extra) in enumerate(zip(windows, output_padding or [0] * rank, strict=True)):
        if output_shape:
            full = (node.read_shape(x)[2 + i] - 1) * w.stride + w.span + extra
            excess = full - output_shape[i - rank]
            w.distribute_padding(compute_max(excess, 0), auto_pad)
            w.after = w.after + compute_min(excess, 0)
        elif auto_pad.startswith("SAME"):
            w.distribute_padding(max(w.span + extra - w.stride, 0), auto_pad)
        elif auto_pad == "VALID":
            w.before = w.after = 0
        w.after = w.after - extra
    symmetric_pads = [
        max(min(w.before, w.after), 0) if is_static((w.before, w.after)) else 0 for w in windows
    ]
    strides, dilations = _get_window_fields(windows, "stride", "dilation")
    builder = conv_builders.conv_transpose3d if rank == 3 else conv_builders.conv_transpose2d
    y = _call_with_2d_operands(
        lambda v, f: builder(
            v, f, None, strides, [0] * (rank == 1) + symmetric_pads, 0, dilations, group
        ),
        x.var,
        _reshape_to_groups(weight.var, group),
    )
    for axis, (w, common) in enumerate(zip(windows, symmetric_pads), 2):
        y = pad_axis(y, axis, 0, compute_max(-w.after, 0))
        y = crop_axis(y, axis, w.before - common, compute_max(w.after, 0) - common)
    return add_bias(y, bias)


def _resolve_pooling_windows(
    node: NodeContext, x: OnnxValue, ceil_mode: int = 0, **geometry: Any
) -> tuple[list[AxisWindow], list[DimValue]]:
    """Return the windows, and for each axis how far `ceil_mode` extends past the padding."""
    windows = _resolve_auto_pad(node, x, **geometry)
    overhangs: list[DimValue] = [0] * len(windows)
    for i, w in enumerate(windows):
        if ceil_mode and geometry.get("auto_pad", "NOTSET") in ("NOTSET", ""):
            length = node.read_shape(x)[2 + i]
            last_start = length + (w.before + w.after - w.span)
            # No window may start in the padding at the end.
            last = compute_min(
                divide_round_up(last_start, w.stride), (length + (w.before - 1)) // w.stride
            )
            overhangs[i] = last * w.stride - last_start
    return windows, overhangs


def _pad_for_pooling(x: Var, axis: int, w: AxisWindow, overhang: DimValue, fill: float) -> Var:
    after = w.after + overhang
    return crop_axis(
        pad_axis(x, axis, w.before, compute_max(after, 0), fill), axis, 0, compute_max(-after, 0)
    )


def _slice_kernel_offsets(x: Var, axis: int, w: AxisWindow) -> list[Var]:
    """Return one strided slice of the padded axis for each kernel offset."""
    require_supported(
        w.size <= _MAX_KERNEL_SIZE, f"kernel_shape must be at most {_MAX_KERNEL_SIZE}, got {w.size}"
    )
    offsets = range(0, w.span, w.dilation)
    return [slice_axis(x, axis, i, i + 1 - w.span or None, w.stride) for i in offsets]


def _is_native(windows: list[AxisWindow], overhangs: list[DimValue]) -> bool:
    """Return whether MegEngine's pooling supports these windows, including their padding."""
    return all(is_equal(overhang, 0) for overhang in overhangs) and all(
        isinstance(w.before, int) and is_equal(w.after, w.before) and w.before < w.size
        for w in windows
    )


def _build_pooling(
    x: Var, windows: list[AxisWindow], overhangs: list[DimValue], fill: float, mode: str
) -> Var:
    """Pool `x`. `mode` is "max", or "include" or "exclude" for a mean with or without padding."""
    can_use_pooling = (
        x.dtype == FLOAT32 and len(windows) <= 2 and all(w.dilation == 1 for w in windows)
    )
    native = can_use_pooling and _is_native(windows, overhangs)
    if mode == "exclude" and not native:
        ones = broadcast_to(1.0, [1, 1, *get_shape(x)[2:]])
        sums, counts = (_build_pooling(v, windows, overhangs, 0, "include") for v in (x, ones))
        return sums / counts
    for axis, (w, overhang) in enumerate(zip(windows, overhangs), 2):
        x = x if native else _pad_for_pooling(x, axis, w, overhang, fill)
        if not can_use_pooling:
            x = functools.reduce(
                a.maximum if mode == "max" else a.add, _slice_kernel_offsets(x, axis, w)
            )
    if not can_use_pooling:
        return x if mode == "max" else x / multiply_all(w.size for w in windows)
    size, stride, pad = _get_window_fields(windows, "size", "stride", "before")
    geometry: Any = size, stride, pad if native else 0
    if mode == "max":
        return _call_with_2d_operands(lambda v: max_pool2d(v, *geometry), x)
    average_mode = "average" if mode == "include" else "average_count_exclude_padding"
    return _call_with_2d_operands(
        lambda v: avg_pool2d(v, geometry[0], geometry[1], geometry[2], average_mode), x
    )


@register_converter("MaxPool")
def convert_max_pool(
    node: NodeContext, x: OnnxValue, *, storage_order: int = 0, **geometry: Any
) -> list[OnnxValue]:
    windows, overhangs = _resolve_pooling_windows(node, x, **geometry)
    if not node.is_output_used(1):
        return [x.wrap_result(_build_pooling(x.var, windows, overhangs, get_dtype_limit(x), "max"))]
    shape, y = node.read_shape(x), x.var
    order = [0, 1, *range(2, x.rank)[:: -1 if storage_order else 1]]
    indices = reshape(create_iota(multiply_all(shape)), [shape[i] for i in order]).transpose(order)
    # Reduce the last axis first, so that a tie resolves to the lowest index.
    for axis, (w, overhang) in reversed(list(enumerate(zip(windows, overhangs), 2))):
        values = _slice_kernel_offsets(
            _pad_for_pooling(y, axis, w, overhang, get_dtype_limit(x)), axis, w
        )
        (y, indices), *others = zip(
            values, _slice_kernel_offsets(_pad_for_pooling(indices, axis, w, overhang, -1), axis, w)
        )
        for value, index in others:
            is_new_maximum = (value > y) | (indices < 0)
            y, indices = a.maximum(y, value), a.where(is_new_maximum, index, indices)
    return [x.wrap_result(y), wrap_var(indices, "int64")]


@register_converter("AveragePool")
def convert_average_pool(
    node: NodeContext, x: OnnxValue, *, count_include_pad: int = 0, **geometry: Any
) -> Var:
    windows, overhangs = _resolve_pooling_windows(node, x, **geometry)
    if not count_include_pad:
        return _build_pooling(x.var, windows, overhangs, 0, "exclude")
    y = _build_pooling(x.var, windows, overhangs, 0, "include")
    # The padding counts, but the overhang does not.
    for axis, (w, overhang) in enumerate(zip(windows, overhangs), 2):
        if not is_equal(overhang, 0):
            # ONNX and ONNX Runtime count the overhang of a dilated window differently.
            require_supported(
                w.dilation == 1,
                f"dilations must be 1 with ceil_mode and count_include_pad, got {w.dilation}",
            )
            length = x.dim_values[axis] + w.before + w.after
            remaining = length - create_iota(get_shape(y)[axis], axis, x.rank) * w.stride
            y = y * (w.size / a.minimum(remaining, w.size))
    return y


@register_converter("LpPool")
def convert_lp_pool(node: NodeContext, x: OnnxValue, *, p: int = 2, **geometry: Any) -> Var:
    windows, overhangs = _resolve_pooling_windows(node, x, **geometry)
    means = _build_pooling(abs(x.var) ** p, windows, overhangs, 0, "include")
    return (means * multiply_all(w.size for w in windows)) ** (1 / p)


@register_converter("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def convert_global_pool(node: NodeContext, x: OnnxValue, *, p: int = 2) -> Var:
    n, c, *spatial_dims = x.dim_values
    rows = reshape(x.var, [n, c, multiply_all(spatial_dims)])
    if node.op_type == "GlobalLpPool":
        y = reduce.sum(abs(rows) ** p, 2, True) ** (1 / p)
    else:
        y = (reduce.max if node.op_type == "GlobalMaxPool" else reduce.mean)(rows, 2, True)
    return expand_dims(y, range(3, x.rank)) if spatial_dims else squeeze(y, 2)


@register_converter("MaxUnpool")
def convert_max_unpool(
    node: NodeContext,
    x: OnnxValue,
    indices: OnnxValue,
    output_shape: OnnxValue | None = None,
    **geometry: Any,
) -> Var:
    n, c, *spatial_dims = node.read_shape(x)
    windows = parse_windows(len(spatial_dims), **geometry)
    shape = [
        n,
        c,
        *((m - 1) * w.stride + w.size - w.before - w.after for m, w in zip(spatial_dims, windows)),
    ]
    shape = shape if output_shape is None else output_shape.get_entries()
    flat = [reshape(v.var, [multiply_all(x.dim_values)]) for v in (indices, x)]
    return reshape(set_at(zeros([multiply_all(shape)], x.var.dtype), *flat), shape)


@register_converter("Col2Im")
def convert_col2im(
    node: NodeContext, x: OnnxValue, image_shape: OnnxValue, block_shape: OnnxValue, **geometry: Any
) -> Var:
    spatial_dims, block = image_shape.get_entries(), block_shape.require_ints("block_shape")
    windows, rank = parse_windows(len(spatial_dims), block, **geometry), len(spatial_dims)
    lengths = [m + w.before + w.after for m, w in zip(spatial_dims, windows)]
    # The flat index in the padded image of each element of each block.
    indices: Any = 0
    for i, (w, m, length) in enumerate(zip(windows, spatial_dims, lengths)):
        offsets = create_iota(w.size, i, 2 * rank) * w.dilation
        indices = (
            indices * length
            + offsets
            + create_iota(w.count_positions(m), rank + i, 2 * rank) * w.stride
        )
    n, rows, count = x.dim_values
    c, element_count = rows // multiply_all(block), multiply_all(block) * count
    accumulator = zeros([n, c, multiply_all(lengths)], x.numeric_var.dtype)
    key = slice(None), slice(None), reshape(indices, [element_count])
    y = reshape(
        add_at(accumulator, key, reshape(x.numeric_var, [n, c, element_count])), [n, c, *lengths]
    )
    for axis, w in enumerate(windows, 2):
        y = crop_axis(y, axis, w.before, w.after)
    return y
