"""Builders for convolutions. Their rules are in `convolution`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mgekit import params
from mgekit.errors import GraphError
from mgekit.graph.nodes import Var
from mgekit.graph.shapes import unify_dims
from mgekit.operators.conv.convolution import convolve, convolve_backward_data
from mgekit.operators.conv.geometry import get_geometry
from mgekit.operators.core.arithmetic import promote_operands
from mgekit.operators.core.checks import check_rank
from mgekit.operators.core.shape import expand_dims, get_dim_vars, reshape, squeeze, zeros
from mgekit.operators.core.tensors import VarLike, as_var

__all__ = ["conv1d", "conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d"]

#: One integer for all spatial axes, or one for each.
type SpatialInts = int | Sequence[int]


def conv1d(
    inp: VarLike,
    weight: VarLike,
    bias: VarLike = None,
    stride: SpatialInts = 1,
    padding: SpatialInts = 0,
    dilation: SpatialInts = 1,
    groups: int = 1,
) -> Var:
    """`conv2d` for an input of the shape (N, C, L).

    Args:
        inp: The input.
        weight: The filters.
        bias: Added to each channel of the result.
        stride: The step between windows, for all axes or for each.
        padding: The amount added on both sides, for all axes or for each.
        dilation: The step inside a window, for all axes or for each.
        groups: The number of independent channel groups.
    """
    inp = as_var(inp)
    check_rank("inp", inp, 3)
    check_rank("weight", as_var(weight), 3, 4)
    weight = expand_dims(weight, -2) if isinstance(weight, Var) else np.expand_dims(weight, -2)
    window = (
        (1, *_expand_per_axis(stride, 1)),
        (0, *_expand_per_axis(padding, 1)),
        (1, *_expand_per_axis(dilation, 1)),
    )
    return _add_bias(
        squeeze(conv2d(expand_dims(inp, 2), weight, None, *window, groups), 2), bias, 3
    )


def conv2d(
    inp: VarLike,
    weight: VarLike,
    bias: VarLike = None,
    stride: SpatialInts = 1,
    padding: SpatialInts = 0,
    dilation: SpatialInts = 1,
    groups: int = 1,
) -> Var:
    """Cross-correlate an NCHW input with filters of the shape (out, in / groups, h, w).

    Grouped filters may also have MegEngine's shape, (groups, out / groups, in / groups, h, w).
    `bias` is a vector, or anything that broadcasts to the result.

    Args:
        inp: The input.
        weight: The filters.
        bias: Added to each channel of the result.
        stride: The step between windows, for all axes or for each.
        padding: The amount added on both sides, for all axes or for each.
        dilation: The step inside a window, for all axes or for each.
        groups: The number of independent channel groups.
    """
    x, w, param = _prepare_operands("hw", inp, weight, stride, padding, dilation, groups)
    return _add_bias(convolve(x, w, param), bias, 4)


def conv3d(
    inp: VarLike,
    weight: VarLike,
    bias: VarLike = None,
    stride: SpatialInts = 1,
    padding: SpatialInts = 0,
    dilation: SpatialInts = 1,
    groups: int = 1,
) -> Var:
    """`conv2d` for an NCDHW input.

    Args:
        inp: The input.
        weight: The filters.
        bias: Added to each channel of the result.
        stride: The step between windows, for all axes or for each.
        padding: The amount added on both sides, for all axes or for each.
        dilation: The step inside a window, for all axes or for each.
        groups: The number of independent channel groups.
    """
    x, w, param = _prepare_operands("dhw", inp, weight, stride, padding, dilation, groups)
    return _add_bias(convolve(x, w, param), bias, 5)


def conv_transpose2d(
    inp: VarLike,
    weight: VarLike,
    bias: VarLike = None,
    stride: SpatialInts = 1,
    padding: SpatialInts = 0,
    output_padding: SpatialInts = 0,
    dilation: SpatialInts = 1,
    groups: int = 1,
) -> Var:
    """The transpose of `conv2d`, with filters of the shape (in, out / groups, h, w).

    Grouped filters may also have MegEngine's shape, (groups, in / groups, out / groups, h, w).

    Args:
        inp: The input.
        weight: The filters.
        bias: Added to each channel of the result.
        stride: The step between windows, for all axes or for each.
        padding: The amount added on both sides, for all axes or for each.
        output_padding: Extra size at the end of each axis of the result.
        dilation: The step inside a window, for all axes or for each.
        groups: The number of independent channel groups.
    """
    x, w, param = _prepare_operands("hw", inp, weight, stride, padding, dilation, groups)
    return _add_bias(_apply_transposed_convolution(x, w, param, output_padding), bias, 4)


def conv_transpose3d(
    inp: VarLike,
    weight: VarLike,
    bias: VarLike = None,
    stride: SpatialInts = 1,
    padding: SpatialInts = 0,
    output_padding: SpatialInts = 0,
    dilation: SpatialInts = 1,
    groups: int = 1,
) -> Var:
    """`conv_transpose2d` for an NCDHW input.

    Args:
        inp: The input.
        weight: The filters.
        bias: Added to each channel of the result.
        stride: The step between windows, for all axes or for each.
        padding: The amount added on both sides, for all axes or for each.
        output_padding: Extra size at the end of each axis of the result.
        dilation: The step inside a window, for all axes or for each.
        groups: The number of independent channel groups.
    """
    x, w, param = _prepare_operands("dhw", inp, weight, stride, padding, dilation, groups)
    return _add_bias(_apply_transposed_convolution(x, w, param, output_padding), bias, 5)


def _expand_per_axis(sizes: SpatialInts, rank: int) -> list[Any]:
    values = list(sizes) if isinstance(sizes, Sequence | np.ndarray) else [sizes] * rank
    if len(values) != rank:
        raise GraphError(
            f"stride, padding and dilation must be an integer or {rank} integers, got {sizes}"
        )
    return values


def _prepare_operands(
    space: str,
    x: VarLike,
    w: VarLike,
    stride: SpatialInts,
    pad: SpatialInts,
    dilation: SpatialInts,
    groups: int,
) -> tuple[Var, Var, Any]:
    rank = len(space)
    if not isinstance(groups, int | np.integer) or groups <= 0:
        raise GraphError(f"groups must be a positive integer, got {groups!r}")
    weight = as_var(w)
    if weight.ndim == rank + 2 and groups > 1:
        count = weight.dims[0]
        is_divisible = not isinstance(count, int) or count % groups == 0
        if not is_divisible:
            raise GraphError(
                f"the first dimension of weight must be a multiple of groups={groups}, got {count}"
            )
        if isinstance(w, Var):
            weight = reshape(w, [groups, -1, *get_dim_vars(w)[1:]])
        else:
            weight = as_var(np.reshape(w, (groups, -1, *np.shape(w)[1:])))
    grouped = weight.ndim == rank + 3
    if grouped and groups > 1:
        unify_dims(weight.dims[0], int(groups), "the first dimension of weight and groups")
    fields: dict[str, Any] = {"sparse": "GROUP" if grouped else "DENSE"}
    for name, values in {"stride": stride, "pad": pad, "dilate": dilation}.items():
        fields |= {
            f"{name}_{axis}": size for axis, size in zip(space, _expand_per_axis(values, rank))
        }
    x = as_var(x)
    if not x.dtype.is_quantized:
        x, weight = promote_operands(x, weight)
    return x, weight, (params.Convolution if rank == 2 else params.Convolution3D)(**fields)


def _apply_transposed_convolution(x: Var, w: Var, param: Any, output_padding: SpatialInts) -> Var:
    geo = get_geometry(param, w)
    rank = len(geo.space)
    extra = _expand_per_axis(output_padding, rank)
    if not any(extra):
        return convolve_backward_data(w, x, None, param)
    is_valid = all(0 <= size < stride for size, stride in zip(extra, geo.strides))
    if not is_valid:
        raise GraphError(
            f"output_padding must be non-negative and below the stride {geo.strides}, "
            f"got {output_padding}"
        )
    check_rank("inp", x, rank + 2)
    (batch, _, *counts), sizes = get_dim_vars(x), get_dim_vars(w)
    channels = sizes[0] * sizes[2] if geo.grouped else sizes[1]
    space = [
        n + extra_size
        for n, extra_size in zip(geo.infer_spatial_dims(counts, sizes[-rank:]), extra)
    ]
    return convolve_backward_data(w, x, zeros([batch, channels, *space]), param)


def _add_bias(y: Var, bias: VarLike, rank: int) -> Var:
    if bias is None:
        return y
    if not isinstance(bias, Var) and np.ndim(bias) == 1:
        bias = np.reshape(bias, (1, -1) + (1,) * (rank - 2))
    elif isinstance(bias, Var) and bias.ndim == 1:
        bias = expand_dims(bias, [0, *range(2, rank)])
    return y + bias
