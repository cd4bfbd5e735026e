"""Convolutions, pooling and sliding windows."""

from typing import Any

from mgekit import ops, params
from mgekit.graph.nodes import Var
from mgekit.megengine.argument_errors import require
from mgekit.megengine.compute_mode import apply_compute_mode, resolve_compute_mode
from mgekit.megengine.functional.operator_helpers import apply_raw_operator
from mgekit.megengine.lazy.operands import promote_operands, to_dims, to_var
from mgekit.megengine.lazy.replay import cache_subgraph
from mgekit.megengine.tensor import Tensor, apply_autocast, call_builder, wrap_var

__all__ = [
    "adaptive_avg_pool2d", "adaptive_max_pool2d", "avg_pool2d", "conv1d", "conv2d", "conv3d",
    "conv_transpose2d", "conv_transpose3d", "deformable_conv2d", "local_conv2d", "max_pool2d",
    "region_restricted_conv", "sliding_window", "sliding_window_transpose",
]  # fmt: skip

#: One value for all spatial axes, or a sequence with one value per axis.
type SpatialArgument = Any


def _broadcast_to_axes(value: SpatialArgument, axis_count: int) -> list[Any]:
    dims = to_dims(value)
    require(
        len(dims) in (1, axis_count),
        f"a kernel size, stride, padding or other spatial argument must have 1 or {axis_count} "
        f"values, got {len(dims)}",
    )
    return dims * (axis_count // len(dims))


def to_spatial_tuple(value: SpatialArgument, axis_count: int = 2) -> tuple[int, ...]:
    """Convert `value` to one built-in int for each of `axis_count` spatial axes."""
    return tuple(
        int(wrap_var(x)) if isinstance(x, Var) else x for x in _broadcast_to_axes(value, axis_count)
    )


def build_window_fields(
    stride: SpatialArgument, padding: SpatialArgument, dilation: SpatialArgument, conv_mode: Any
) -> dict[str, Any]:
    """Return the param fields that all 2-D convolutions share."""
    fields: dict[str, Any] = {"mode": str(getattr(conv_mode, "name", conv_mode)).upper()}
    for name, value in {"stride": stride, "pad": padding, "dilate": dilation}.items():
        fields[f"{name}_h"], fields[f"{name}_w"] = to_spatial_tuple(value)
    return fields


def _add_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    """Add `bias` by broadcasting. Unlike in `ops`, a vector is not a per-channel bias."""
    if bias is None:
        return y
    bias = apply_autocast(bias)
    return wrap_var(to_var(y) + to_var(bias)) if to_var(y).dtype.is_quantized else y + bias


@cache_subgraph
def _apply_convolution(
    builder: Any,
    inp: Tensor,
    weight: Tensor,
    spatial_args: list[SpatialArgument],
    groups: int,
    conv_mode: Any,
    compute_mode: str = "DEFAULT",
) -> Tensor:
    mode = str(getattr(conv_mode, "name", conv_mode)).lower()
    require(mode == "cross_correlation", f"conv_mode must be 'cross_correlation', got {mode!r}")
    x, w = to_var(apply_autocast(inp)), to_var(apply_autocast(weight))
    if not x.dtype.is_quantized:
        x, w = promote_operands(x, w)
    # The shape of a grouped filter already contains the group count.
    groups = 1 if w.ndim > x.ndim else int(groups)
    y = builder(x, w, None, *(to_spatial_tuple(size, x.ndim - 2) for size in spatial_args), groups)
    return wrap_var(apply_compute_mode(y, [x, w], compute_mode))


def conv1d(
    inp: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int = 1,
    padding: int = 0,
    dilation: int = 1,
    groups: int = 1,
    conv_mode: str = "cross_correlation",
    compute_mode: str = "default",
) -> Tensor:
    """A convolution over (N, C, L)."""
    spatial_args = [stride, padding, dilation]
    modes = conv_mode, resolve_compute_mode(compute_mode)
    y = _apply_convolution(ops.conv1d, inp, weight, spatial_args, groups, *modes)
    return _add_bias(y, bias)


def conv2d(
    inp: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: SpatialArgument = 1,
    padding: SpatialArgument = 0,
    dilation: SpatialArgument = 1,
    groups: int = 1,
    conv_mode: str = "cross_correlation",
    compute_mode: str = "default",
) -> Tensor:
    """A convolution over (N, C, H, W). The bias has the shape (1, C, 1, 1)."""
    spatial_args = [stride, padding, dilation]
    modes = conv_mode, resolve_compute_mode(compute_mode)
    y = _apply_convolution(ops.conv2d, inp, weight, spatial_args, groups, *modes)
    return _add_bias(y, bias)


def conv3d(
    inp: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: SpatialArgument = 1,
    padding: SpatialArgument = 0,
    dilation: SpatialArgument = 1,
    groups: int = 1,
    conv_mode: str = "cross_correlation",
) -> Tensor:
    """A convolution over (N, C, D, H, W)."""
    spatial_args = [stride, padding, dilation]
    return _add_bias(
        _apply_convolution(ops.conv3d, inp, weight, spatial_args, groups, conv_mode), bias
    )


def resolve_output_padding(output_padding: SpatialArgument) -> SpatialArgument:
    """Return the effective `output_padding`: MegEngine ignores its width if its height is 0."""
    return output_padding if to_spatial_tuple(output_padding)[0] else 0


def conv_transpose2d(
    inp: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: SpatialArgument = 1,
    padding: SpatialArgument = 0,
    output_padding: SpatialArgument = 0,
    dilation: SpatialArgument = 1,
    groups: int = 1,
    conv_mode: str = "cross_correlation",
    compute_mode: str = "default",
) -> Tensor:
    """The transpose of `conv2d`."""
    spatial_args = [stride, padding, resolve_output_padding(output_padding), dilation]
    modes = conv_mode, resolve_compute_mode(compute_mode)
    y = _apply_convolution(ops.conv_transpose2d, inp, weight, spatial_args, groups, *modes)
    return _add_bias(y, bias)


def conv_transpose3d(
    inp: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: SpatialArgument = 1,
    padding: SpatialArgument = 0,
    output_padding: SpatialArgument = 0,
    dilation: SpatialArgument = 1,
    groups: int = 1,
) -> Tensor:
    """The transpose of `conv3d`."""
    spatial_args = [stride, padding, output_padding, dilation]
    y = _apply_convolution(
        ops.conv_transpose3d, inp, weight, spatial_args, groups, "cross_correlation"
    )
    return _add_bias(y, bias)


def _apply_raw_convolution(op_type: str, inputs: Any, param: Any, compute_mode: Any) -> Tensor:
    y = to_var(apply_raw_operator(op_type, inputs, param))
    return wrap_var(apply_compute_mode(y, y.owner.inputs, resolve_compute_mode(compute_mode)))


def deformable_conv2d(
    inp: Tensor,
    weight: Tensor,
    offset: Tensor,
    mask: Tensor,
    bias: Tensor | None = None,
    stride: SpatialArgument = 1,
    padding: SpatialArgument = 0,
    dilation: SpatialArgument = 1,
    groups: int = 1,
    conv_mode: str = "cross_correlation",
    compute_mode: str = "default",
) -> Tensor:
    """A convolution whose taps are moved by `offset` and scaled by `mask`."""
    fields = build_window_fields(stride, padding, dilation, conv_mode)
    param = params.Convolution(sparse="DENSE" if groups == 1 else "GROUP", **fields)
    inputs = [inp, weight, offset.astype("float32"), mask.astype("float32")]
    return _add_bias(_apply_raw_convolution("DeformableConv", inputs, param, compute_mode), bias)


def local_conv2d(
    inp: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: SpatialArgument = 1,
    padding: SpatialArgument = 0,
    dilation: SpatialArgument = 1,
    conv_mode: str = "cross_correlation",
) -> Tensor:
    """A convolution with a separate filter for each output position."""
    param = params.Convolution(**build_window_fields(stride, padding, dilation, conv_mode))
    return _add_bias(apply_raw_operator("GroupLocal", promote_operands(inp, weight), param), bias)


def region_restricted_conv(
    inp: Tensor,
    weight: Tensor,
    rin: Tensor,
    rout: Tensor,
    bias: Tensor | None = None,
    stride: SpatialArgument = 1,
    padding: SpatialArgument = 0,
    dilation: SpatialArgument = 1,
    groups: int = 1,
    conv_mode: str = "cross_correlation",
    compute_mode: str = "default",
) -> Tensor:
    """A convolution in which an output pixel reads only the input pixels of its own region."""
    group_count = to_var(weight).dims[0] if weight.ndim == 5 else 1
    require(groups == group_count, f"groups must be {group_count}, as in weight, got {groups}")
    param = params.Convolution(
        sparse="GROUP", **build_window_fields(stride, padding, dilation, conv_mode)
    )
    inputs = [inp, weight, rin, rout]
    y = _apply_raw_convolution("RegionRestrictedConvolution", inputs, param, compute_mode)
    return _add_bias(y, bias)


def _split_dynamic_windows(
    inp: Tensor, kernel_size: SpatialArgument, stride: SpatialArgument, padding: SpatialArgument
) -> Tensor | None:
    """Reshape `inp` to (N, C, rows, height, columns, width) if its windows have a dynamic size.

    Return None unless they are also adjacent and unpadded. The pooling operator would hard-code the
    window size, which is often the size of the whole image.
    """
    height, width = window = _broadcast_to_axes(kernel_size, 2)
    is_dynamic = any(isinstance(size, Var) for size in window)
    if (
        not is_dynamic
        or not (stride is None or stride is kernel_size)
        or any(to_spatial_tuple(padding))
    ):
        return None
    x = to_var(inp)
    rows, columns = ops.shape_of(x, 2) // height, ops.shape_of(x, 3) // width
    shape = [ops.shape_of(x, 0), ops.shape_of(x, 1), rows, height, columns, width]
    return wrap_var(ops.reshape(x[:, :, : rows * height, : columns * width], shape))


def max_pool2d(
    inp: Tensor,
    kernel_size: SpatialArgument,
    stride: SpatialArgument = None,
    padding: SpatialArgument = 0,
) -> Tensor:
    """The largest value of each window. The stride defaults to the size of the window."""
    if (tiles := _split_dynamic_windows(inp, kernel_size, stride, padding)) is not None:
        return tiles.max([3, 5])
    spatial_args = kernel_size, kernel_size if stride is None else stride, padding
    return call_builder(ops.max_pool2d, inp, *map(to_spatial_tuple, spatial_args))


def avg_pool2d(
    inp: Tensor,
    kernel_size: SpatialArgument,
    stride: SpatialArgument = None,
    padding: SpatialArgument = 0,
    mode: str = "average_count_exclude_padding",
) -> Tensor:
    """The mean of each window. In the mode "average", the padding counts as zeros."""
    if (tiles := _split_dynamic_windows(inp, kernel_size, stride, padding)) is not None:
        return tiles.mean([3, 5]).astype(inp.dtype)
    spatial_args = kernel_size, kernel_size if stride is None else stride, padding
    return call_builder(ops.avg_pool2d, inp, *map(to_spatial_tuple, spatial_args), mode)


def _resolve_output_size(inp: Tensor, oshp: SpatialArgument) -> list[Any]:
    dims = enumerate(_broadcast_to_axes(oshp, 2), 2)
    return [ops.shape_of(to_var(inp), axis) if dim is None else dim for axis, dim in dims]


def adaptive_max_pool2d(inp: Tensor, oshp: SpatialArgument) -> Tensor:
    """Max pooling to the height and width `oshp`. None keeps the input's dimension."""
    return call_builder(ops.adaptive_max_pool2d, inp, _resolve_output_size(inp, oshp))


def adaptive_avg_pool2d(inp: Tensor, oshp: SpatialArgument) -> Tensor:
    """Average pooling to the height and width `oshp`. None keeps the input's dimension."""
    return call_builder(ops.adaptive_avg_pool2d, inp, _resolve_output_size(inp, oshp))


def sliding_window(
    inp: Tensor,
    kernel_size: SpatialArgument,
    padding: SpatialArgument = 0,
    stride: SpatialArgument = 1,
    dilation: SpatialArgument = 1,
) -> Tensor:
    """The windows of an image, as (N, C, rows, columns, window height, window width)."""
    return call_builder(
        ops.sliding_window, inp, *map(to_spatial_tuple, (kernel_size, padding, stride, dilation))
    )


def sliding_window_transpose(
    inp: Tensor,
    output_size: SpatialArgument,
    kernel_size: SpatialArgument,
    padding: SpatialArgument = 0,
    stride: SpatialArgument = 1,
    dilation: SpatialArgument = 1,
) -> Tensor:
    """Sum windows, in the layout of `sliding_window`, into an image of `output_size`."""
    spatial_args = output_size, kernel_size, padding, stride, dilation
    return call_builder(ops.sliding_window_transpose, inp, *map(to_spatial_tuple, spatial_args))
