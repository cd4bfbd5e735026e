"""`megengine.functional.quantized`: convolutions of integers, with a quantized result."""

from typing import Any

from mgekit import ops, params
from mgekit.errors import UnsupportedError
from mgekit.megengine.compute_mode import resolve_compute_mode
from mgekit.megengine.functional.convolution import (
    SpatialArgument,
    build_window_fields,
    resolve_output_padding,
    to_spatial_tuple,
)
from mgekit.megengine.functional.operator_helpers import apply_raw_operator
from mgekit.megengine.lazy.operands import to_var
from mgekit.megengine.tensor import Tensor

__all__ = ["batch_conv_bias_activation", "conv_bias_activation", "conv_transpose2d"]


def conv_bias_activation(
    inp: Tensor,
    weight: Tensor,
    bias: Tensor,
    dtype: Any = None,
    stride: SpatialArgument = 1,
    padding: SpatialArgument = 0,
    dilation: SpatialArgument = 1,
    groups: int = 1,
    nonlinear_mode: str = "identity",
    conv_mode: str = "cross_correlation",
    compute_mode: str = "default",
) -> Tensor:
    """A convolution, its bias and an activation as one operator, whose result has `dtype`."""
    resolve_compute_mode(compute_mode)  # integers accumulate exactly in either mode
    fields = build_window_fields(stride, padding, dilation, conv_mode)
    sparse = "DENSE" if groups == 1 else "GROUP"
    param = params.ConvBias(nonlinear_mode.upper(), sparse=sparse, **fields)
    return apply_raw_operator("ConvBias", [inp, weight, bias], param, dtype=dtype)


def batch_conv_bias_activation(
    inp: Tensor,
    weight: Tensor,
    bias: Tensor,
    dtype: Any = None,
    stride: SpatialArgument = 1,
    padding: SpatialArgument = 0,
    dilation: SpatialArgument = 1,
    groups: int = 1,
    nonlinear_mode: str = "identity",
    conv_mode: str = "cross_correlation",
    compute_mode: str = "default",
) -> Tensor:
    """`conv_bias_activation` with a filter for each item of the batch."""
    resolve_compute_mode(compute_mode)  # integers accumulate exactly in either mode
    fields = build_window_fields(stride, padding, dilation, conv_mode)
    sparse = "DENSE" if groups == 1 else "GROUP"
    param = params.BatchConvBias(nonlinear_mode.upper(), sparse=sparse, **fields)
    return apply_raw_operator("BatchConvBias", [inp, weight, bias], param, dtype=dtype)


def conv_transpose2d(
    inp: Tensor,
    weight: Tensor,
    bias: None = None,
    dtype: Any = None,
    stride: SpatialArgument = 1,
    padding: SpatialArgument = 0,
    output_padding: SpatialArgument = 0,
    dilation: SpatialArgument = 1,
    groups: int = 1,
    conv_mode: str = "cross_correlation",
    compute_mode: str = "default",
) -> Tensor:
    """A transposed convolution whose result has `dtype`."""
    resolve_compute_mode(compute_mode)  # integers accumulate exactly in either mode
    if bias is not None or groups != 1:
        raise UnsupportedError(
            "as in MegEngine, a quantized conv_transpose2d requires bias=None and groups=1, got "
            f"{'no' if bias is None else 'a'} bias and groups={groups}"
        )
    mode = build_window_fields(1, 0, 1, conv_mode)["mode"]
    if mode != "CROSS_CORRELATION":
        raise UnsupportedError(f"conv_mode must be 'cross_correlation', got {conv_mode!r}")
    spatial_args: Any = map(
        to_spatial_tuple, (stride, padding, resolve_output_padding(output_padding), dilation)
    )
    op = ops.conv_transpose2d(to_var(inp), to_var(weight), None, *spatial_args).owner
    return apply_raw_operator(op.type, op.inputs, op.param, dtype=dtype)
