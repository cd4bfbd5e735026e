"""Fixed transforms of images: Flip, Rotate, GaussianBlur and DctChannelSelect."""

import functools
import math
import operator

import numpy as np

from mgekit import params
from mgekit.dtypes import FLOAT32, INT32, UINT8, Array, DType
from mgekit.errors import GraphError
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.registry import Rules, register
from mgekit.graph.shapes import Shape, UnknownSize, unify_dims
from mgekit.limits import BLUR_WINDOW, DCT_BLOCK
from mgekit.operators.core.arithmetic import elemwise
from mgekit.operators.core.checks import (
    check_divisible,
    check_dtype,
    check_input_count,
    check_not_empty,
    check_rank,
)
from mgekit.operators.core.layouts import convert_dims_from_nchw, from_nchw
from mgekit.operators.core.shape import get_dim_vars, reshape, shape_of, swapaxes
from mgekit.operators.indexing.getitem import take
from mgekit.operators.indexing.slicing import flip, slice_axis
from mgekit.operators.linalg.matmul import matmul
from mgekit.operators.vision.images import create_coordinates, expand_along_axis
from mgekit.operators.vision.sampling import apply_border_mode, apply_mask, check_border

# OpenCV's kernels for small windows when no standard deviation is specified.
_SMALL_BLURS = {1: [1], 3: [1, 2, 1], 5: [1, 4, 6, 4, 1], 7: [2, 7, 14, 18, 14, 7, 2]}


def _get_nhwc_shape(x: Var) -> Shape:
    check_rank("x", x, 4)
    return x.dims


@register()
class Flip(Rules):
    def shapes(self, op: Operator, x: Var) -> Shape:
        return _get_nhwc_shape(x)

    def decompose(self, op: Operator, x: Var) -> Var:
        x = flip(x, 1) if op.param.vertical else x
        return flip(x, 2) if op.param.horizontal else x


@register()
class Rotate(Rules):
    """Rotates by 90 degrees."""

    def shapes(self, op: Operator, x: Var) -> Shape:
        n, height, width, channels = _get_nhwc_shape(x)
        return (n, width, height, channels)

    def decompose(self, op: Operator, x: Var) -> Var:
        return flip(swapaxes(x, 1, 2), 2 if op.param.clockwise else 1)


def _create_gaussian_kernel(size: int, sigma: float) -> Array:
    if not size and sigma > 0:
        size = int(sigma * 8 + 1.5) | 1
    if not size % 2 or size >= BLUR_WINDOW:
        raise GraphError(f"the kernel size must be odd and below {BLUR_WINDOW}, got {size}")
    if sigma <= 0 and size in _SMALL_BLURS:
        weights = np.array(_SMALL_BLURS[size], np.float32)
    else:
        sigma = sigma if sigma > 0 else 0.3 * (size // 2 - 1) + 0.8
        weights = np.exp(-0.5 * ((np.arange(size) - size // 2) / sigma) ** 2).astype(np.float32)
    return np.asarray(weights / weights.sum(dtype=np.float64), np.float32)


def _create_axis_kernels(p: params.GaussianBlur) -> dict[int, Array]:
    """Return the 1-D kernel for each spatial axis."""
    sigma_y = p.sigma_y if p.sigma_y > 0 else p.sigma_x
    return {
        2: _create_gaussian_kernel(p.kernel_width, p.sigma_x),
        1: _create_gaussian_kernel(p.kernel_height, sigma_y),
    }


@register()
class GaussianBlur(Rules):
    interpolates_pixels = True

    def shapes(self, op: Operator, x: Var) -> Shape:
        check_border(op.param.border_mode)
        _create_axis_kernels(op.param)
        check_dtype("x", x, FLOAT32, UINT8)
        check_not_empty("the image", x.dims[1:3])
        return _get_nhwc_shape(x)

    def decompose(self, op: Operator, x: Var) -> Var:
        border, is_uint8 = op.param.border_mode, x.dtype == UINT8
        y = x.astype(INT32) if is_uint8 else x
        for axis, weights in _create_axis_kernels(op.param).items():
            size, radius = shape_of(x, axis), len(weights) // 2
            index = create_coordinates(size + 2 * radius, INT32) - radius
            border_index = apply_border_mode(index, size, border)
            y = take(y, border_index, axis)
            if border == "CONSTANT":
                y = apply_mask(expand_along_axis(elemwise("EQ", index, border_index), axis, 4), y)
            # For uint8, MegEngine rounds each weight down to 256ths, which darkens the image.
            factors = (weights * 256).astype(np.int32) if is_uint8 else weights
            terms = (
                slice_axis(y, axis, i, i - 2 * radius or None) * w for i, w in enumerate(factors)
            )
            y = functools.reduce(operator.add, terms)
        return ((y + 2**15) // 2**16).astype(UINT8) if is_uint8 else y


def _get_selected_channels(x: Var, offsets: Var, values: Var, block: int) -> Array:
    """`values` lists the selected coefficients, and `offsets` partitions that list by channel."""
    if offsets.value is None or values.value is None:
        raise UnknownSize(
            f"the masks of DctChannelSelect must be constants, got {offsets!r} and {values!r}"
        )
    for mask in (offsets, values):
        check_rank("each mask", mask, 1)
        check_dtype("each mask", mask, INT32)
    counts = np.diff(offsets.value)
    is_valid = (
        offsets.value[0] == 0 and offsets.value[-1] == len(values.value) and counts.min() >= 0
    )
    if not is_valid:
        raise GraphError(
            f"the mask offsets must ascend from 0 to {len(values.value)}, got {offsets.value}"
        )
    if not ((values.value >= 0) & (values.value < block**2)).all():
        raise GraphError(f"the mask values must be in [0, {block**2}), got {values.value}")
    unify_dims(x.dims[1], len(counts), "the channel counts of x and the mask")
    return np.asarray(np.repeat(np.arange(len(counts)), counts) * block**2 + values.value)


@register()
class DctChannelSelect(Rules):
    """The cosine transform of each block of an NCHW image, with a channel for each coefficient."""

    def dtypes(self, op: Operator, x: Var, *mask: Var) -> DType:
        check_dtype("x", x, UINT8)
        check_input_count(op, 1, 3)
        return op.config.output_dtype or FLOAT32

    def shapes(self, op: Operator, x: Var, *mask: Var) -> Shape:
        block = op.param.dct_block_size
        check_rank("x", x, 4)
        if not 0 < block <= DCT_BLOCK:
            raise GraphError(f"dct_block_size must be from 1 to {DCT_BLOCK}, got {block}")
        n, channels, height, width = x.dims
        check_divisible("the height of x", height, block)
        check_divisible("the width of x", width, block)
        count = (
            len(_get_selected_channels(x, mask[0], mask[1], block)) if mask else channels * block**2
        )
        return convert_dims_from_nchw((n, count, height // block, width // block), op.param.format)

    def decompose(self, op: Operator, x: Var, *mask: Var) -> Var:
        block = op.param.dct_block_size
        steps = np.arange(block)
        basis = np.cos(np.outer(steps + 0.5, steps) * math.pi / block) * math.sqrt(2 / block)
        basis[:, 0] /= math.sqrt(2)
        n, channels, height, width = get_dim_vars(x)
        rows, columns = height // block, width // block
        y = reshape(x.astype(FLOAT32), [n, channels, rows, block, columns, block])
        y = matmul(swapaxes(matmul(y, basis), 3, 5), basis).transpose(0, 1, 5, 3, 2, 4)
        y = reshape(y, [n, channels * block**2, rows, columns])
        if mask:
            y = take(y, _get_selected_channels(x, mask[0], mask[1], block), 1)
        return from_nchw(y, op.param.format).astype(op.output.dtype)
