"""Convolutions whose taps vary by position: deformable, region-restricted and masked."""

import functools
import itertools
from typing import Any

from mgekit import params
from mgekit.dtypes import BOOL, FLOAT32, INT32, DType
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.registry import Rules, register
from mgekit.graph.shapes import Shape, count_windows, unify_shapes
from mgekit.operators.autodiff.adjoint import compute_vjp
from mgekit.operators.conv.convolution import convolve
from mgekit.operators.conv.geometry import Geometry, get_geometry
from mgekit.operators.conv.local import compute_tap_indices, extract_patches
from mgekit.operators.core import reduce
from mgekit.operators.core.arithmetic import equal, floor, where
from mgekit.operators.core.checks import (
    check_choice,
    check_divisible,
    check_input_count,
    check_integer,
    check_not_empty,
    check_rank,
    get_float_dtype,
)
from mgekit.operators.core.ranges import arange
from mgekit.operators.core.shape import (
    expand_dims,
    get_dim_vars,
    reshape,
    shape_of,
    transpose,
    zeros,
)
from mgekit.operators.indexing.getitem import take
from mgekit.operators.indexing.padding import pad

_FORWARD_SHAPES = "the shapes of the forward output and dy"


def _get_nchw_geometry(param: Any, w: Var) -> Geometry:
    check_choice("format", param.format, "NCHW")
    return get_geometry(param, w)


def _apply_filter(param: Any, patches: Var, w: Var) -> Var:
    """Apply a filter to windows that are (N, C, height, width, rows, columns)."""
    geo = _get_nchw_geometry(param, w)
    w = geo.unpack_filter(w)
    batch, channels, height, width, rows, columns = get_dim_vars(patches)
    *outputs, inputs = get_dim_vars(w)[:-2]
    patches = reshape(patches, [batch, channels * height * width, rows, columns])
    w = reshape(w, [*outputs, inputs * height * width, 1, 1])
    return convolve(patches, w, params.Convolution(sparse=param.sparse))


def _infer_deformable_shape(param: Any, x: Var, w: Var, offset: Var, mask: Var) -> Shape:
    check_choice("mode", param.mode, "CROSS_CORRELATION")
    batch, _, rows, columns = dims = _get_nchw_geometry(param, w).infer_output_dims(x.dims, w.dims)
    check_rank("mask", mask, 4)
    taps, window = mask.dims[1], w.dims[-2] * w.dims[-1]
    for var, count, name in ((mask, taps, "mask"), (offset, taps * 2, "offset")):
        unify_shapes(
            var.dims, (batch, count, rows, columns), f"the actual and expected shapes of {name}"
        )
    check_not_empty("the channel axis of mask", [taps])
    check_divisible("the channel count of mask", taps, window)
    check_divisible("the channel count of x", x.dims[1], taps // window)
    return dims


def _convolve_deformable(param: Any, x: Var, w: Var, offset: Var, mask: Var) -> Var:
    dtype = x.dtype
    x, w, offset, mask = (var.astype(FLOAT32) for var in (x, w, offset, mask))
    (batch, channels, height, width), window = get_dim_vars(x), get_dim_vars(w)[-2:]
    groups, output_size = shape_of(mask, 1) // (window[0] * window[1]), get_dim_vars(mask)[2:]
    images = batch * groups
    mask = reshape(mask, [images, *window, *output_size])
    offset = reshape(offset, [images, *window, 2, *output_size])
    rows, columns = compute_tap_indices(param, x, window)
    row = offset[:, :, :, 0] + (expand_dims(rows, [1, 3]) - param.pad_h)
    column = offset[:, :, :, 1] + (expand_dims(columns, [0, 2]) - param.pad_w)
    inside = (row > -1) & (row < height) & (column > -1) & (column < width)
    row, column = where(inside, row, 0), where(inside, column, 0)
    top, left = floor(row).astype(INT32), floor(column).astype(INT32)
    # With one pixel of zero padding, each in-bounds point has all four neighbours.
    pixels = reshape(x, [images, channels // groups, height, width])
    pixels = pad(transpose(pixels, [0, 2, 3, 1]), [(0, 0), (1, 1), (1, 1)])
    pixels = reshape(pixels, [images * (height + 2) * (width + 2), channels // groups])
    image = expand_dims(arange(images), [1, 2, 3, 4])
    corner = (image * (height + 2) + top + 1) * (width + 2) + left + 1
    bilinear_weights = [enumerate([1 - part, part]) for part in (row - top, column - left)]
    terms = [
        take(pixels, corner + (down * (width + 2) + right), 0) * expand_dims(a * b, -1)
        for (down, a), (right, b) in itertools.product(*bilinear_weights)
    ]
    patches = sum(terms[1:], terms[0]) * expand_dims(where(inside, mask, 0), -1)
    patches = reshape(
        transpose(patches, [0, 5, 1, 2, 3, 4]), [batch, channels, *window, *output_size]
    )
    return _apply_filter(param, patches, w).astype(dtype)


@register()
class DeformableConv(Rules):
    """Each tap samples x bilinearly, moved by its offset (down, right) and scaled by its mask.

    The channels form as many deformable groups as there are windows of taps in the mask.
    """

    def dtypes(self, op: Operator, x: Var, w: Var, offset: Var, mask: Var) -> DType:
        return get_float_dtype(x, w, offset, mask)

    def shapes(self, op: Operator, *inputs: Var) -> Shape:
        return _infer_deformable_shape(op.param, *inputs)

    def decompose(self, op: Operator, *inputs: Var) -> Var:
        return _convolve_deformable(op.param, *inputs)


@register("DeformableConvBackwardData", "DeformableConvBackwardFilter")
class DeformableConvBackward(Rules):
    """Maps the forward inputs and dy to the gradient of the filter, or of x, offset and mask."""

    def _get_differentiated_inputs(self, op: Operator) -> list[int]:
        return [1] if op.type.endswith("Filter") else [0, 2, 3]

    def dtypes(self, op: Operator, x: Var, w: Var, offset: Var, mask: Var, dy: Var) -> list[DType]:
        return [get_float_dtype(*op.inputs)] * len(self._get_differentiated_inputs(op))

    def shapes(self, op: Operator, *inputs: Var) -> list[Shape]:
        unify_shapes(
            _infer_deformable_shape(op.param, *inputs[:4]), inputs[4].dims, _FORWARD_SHAPES
        )
        return [inputs[i].dims for i in self._get_differentiated_inputs(op)]

    def decompose(self, op: Operator, *inputs: Var) -> list[Var]:
        gradients = compute_vjp(
            functools.partial(_convolve_deformable, op.param), inputs[:4], inputs[4:]
        )
        return [gradients[i] for i in self._get_differentiated_inputs(op)]


def _infer_restricted_shape(param: Any, x: Shape, w: Var, region_in: Var, region_out: Var) -> Shape:
    dims = _get_nchw_geometry(param, w).infer_output_dims(x, w.dims)
    for regions, image in ((region_in, x), (region_out, dims)):
        check_integer("the region masks", regions)
        unify_shapes(
            regions.dims, (image[0], *image[2:]), "the shapes of a region mask and its image"
        )
    return dims


def _convolve_restricted(param: Any, x: Var, w: Var, region_in: Var, region_out: Var) -> Var:
    window = get_dim_vars(w)[-2:]
    regions = extract_patches(param, expand_dims(region_in.astype(INT32), 1), window)
    same = equal(regions, expand_dims(region_out.astype(INT32), [1, 2, 3]))
    return _apply_filter(param, where(same, extract_patches(param, x, window), 0), w)


@register()
class RegionRestrictedConvolution(Rules):
    """An output pixel reads only the input pixels of its region. Region masks are (N, H, W)."""

    def dtypes(self, op: Operator, x: Var, w: Var, region_in: Var, region_out: Var) -> DType:
        return get_float_dtype(x, w)

    def shapes(self, op: Operator, x: Var, *others: Var) -> Shape:
        return _infer_restricted_shape(op.param, x.dims, *others)

    def decompose(self, op: Operator, *inputs: Var) -> Var:
        return _convolve_restricted(op.param, *inputs)


@register()
class RegionRestrictedConvolutionBackwardData(Rules):
    """The inputs are the filter, dy, two region masks and optionally a tensor shaped like dx."""

    def dtypes(self, op: Operator, w: Var, dy: Var, *others: Var) -> DType:
        check_input_count(op, 4, 5)
        return get_float_dtype(w, dy)

    def shapes(self, op: Operator, w: Var, dy: Var, *others: Var) -> Shape:
        dims = (
            others[2].dims
            if others[2:]
            else _get_nchw_geometry(op.param, w).infer_input_dims(dy.dims, w.dims)
        )
        unify_shapes(
            _infer_restricted_shape(op.param, dims, w, *others[:2]), dy.dims, _FORWARD_SHAPES
        )
        return dims

    def decompose(self, op: Operator, w: Var, dy: Var, *others: Var) -> Var:
        batch, height, width = get_dim_vars(others[0])
        channels = shape_of(w, -3) * (shape_of(w, 0) if op.param.sparse == "GROUP" else 1)
        inputs = [zeros([batch, channels, height, width], w.dtype), w, *others[:2]]
        return compute_vjp(functools.partial(_convolve_restricted, op.param), inputs, [dy])[0]


@register()
class RegionRestrictedConvolutionBackwardFilter(Rules):
    """The inputs are x, dy, two region masks and a tensor with the filter's shape."""

    def dtypes(self, op: Operator, x: Var, dy: Var, *others: Var) -> DType:
        check_input_count(op, 5)
        return get_float_dtype(x, dy)

    def shapes(self, op: Operator, x: Var, dy: Var, *others: Var) -> Shape:
        *regions, like = others
        unify_shapes(
            _infer_restricted_shape(op.param, x.dims, like, *regions), dy.dims, _FORWARD_SHAPES
        )
        return like.dims

    def decompose(self, op: Operator, x: Var, dy: Var, *others: Var) -> Var:
        inputs = [x, others[2].astype(x.dtype), *others[:2]]
        return compute_vjp(functools.partial(_convolve_restricted, op.param), inputs, [dy])[1]


@register()
class MaskConvolution(Rules):
    """A convolution whose output is 0 wherever the (rows, columns) mask is 0."""

    def dtypes(self, op: Operator, x: Var, w: Var, mask: Var) -> DType:
        check_integer("mask", mask)
        return get_float_dtype(x, w)

    def shapes(self, op: Operator, x: Var, w: Var, mask: Var) -> Shape:
        dims = _get_nchw_geometry(op.param, w).infer_output_dims(x.dims, w.dims)
        return (
            *dims[:2],
            *unify_shapes(dims[2:], mask.dims, "the spatial dimensions of the output and mask"),
        )

    def decompose(self, op: Operator, x: Var, w: Var, mask: Var) -> Var:
        return where(mask, convolve(x, w, op.param), 0)


@register()
class MaskPropagate(Rules):
    """The mask of a convolution's output: 1 where the window contains a nonzero element."""

    def dtypes(self, op: Operator, mask: Var) -> DType:
        check_integer("mask", mask)
        return mask.dtype

    def shapes(self, op: Operator, mask: Var) -> Shape:
        p = op.param
        check_rank("mask", mask, 2)
        return (
            count_windows(mask.dims[0], p.kernel_h, p.stride_h, p.pad_h, p.dilate_h),
            count_windows(mask.dims[1], p.kernel_w, p.stride_w, p.pad_w, p.dilate_w),
        )

    def decompose(self, op: Operator, mask: Var) -> Var:
        image = expand_dims(mask.astype(BOOL).astype(INT32), [0, 1])
        patches = extract_patches(op.param, image, [op.param.kernel_h, op.param.kernel_w])
        return reduce.max(patches, range(4)).astype(mask.dtype)
