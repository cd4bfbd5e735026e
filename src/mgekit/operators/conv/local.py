"""Locally connected layers, whose filter varies by position: Local, GroupLocal and LocalShare.

The filter is (rows, columns, inputs, height, width, outputs), after an axis of groups if there is
one. The output is split into that many rows and columns of tiles, and each tile has its own filter.
Only in LocalShare is a tile more than one pixel.
"""

import functools
from collections.abc import Sequence
from typing import Any

from mgekit import params
from mgekit.dtypes import DType
from mgekit.graph.nodes import Operator, Var, apply
from mgekit.graph.registry import Rules, register
from mgekit.graph.shapes import Shape, count_windows, unify_dims, unify_shapes
from mgekit.operators.autodiff.adjoint import compute_vjp
from mgekit.operators.core.checks import check_choice, check_divisible, check_rank, get_float_dtype
from mgekit.operators.core.ranges import arange
from mgekit.operators.core.shape import expand_dims, get_dim_vars, reshape, shape_of, transpose
from mgekit.operators.indexing.getitem import take
from mgekit.operators.indexing.padding import pad
from mgekit.operators.indexing.slicing import flip

_TYPES = ("Local", "GroupLocal", "LocalShare")


def compute_tap_indices(param: Any, x: Var, window: Sequence[Var | int]) -> list[Var]:
    """Return, for rows and for columns, the index of each window's taps in the padded image.

    Each result is (taps, windows).
    """
    positions = []
    for axis, name, taps in zip((2, 3), "hw", window):
        stride, margin, dilation = (
            getattr(param, f"{f}_{name}") for f in ("stride", "pad", "dilate")
        )
        count = (shape_of(x, axis) + 2 * margin - (taps - 1) * dilation - 1) // stride + 1
        positions.append(expand_dims(arange(taps) * dilation, 1) + arange(count) * stride)
    return positions


def extract_patches(param: Any, x: Var, window: Sequence[Var | int]) -> Var:
    """Return the patches of an NCHW image, as (N, C, height, width, rows, columns).

    Unlike Images2Neibs, this accepts a window size that is known only at run time.
    """
    rows, columns = compute_tap_indices(param, x, window)
    x = pad(x, [(0, 0), (0, 0), (param.pad_h, param.pad_h), (param.pad_w, param.pad_w)])
    return transpose(take(take(x, columns, 3), rows, 2), [0, 1, 2, 4, 3, 5])


def _is_shared(op: Operator) -> bool:
    return op.type.startswith("LocalShare")


def _is_grouped(op: Operator) -> bool:
    return op.param.sparse == "GROUP" if _is_shared(op) else op.type.startswith("Group")


def _infer_output_dims(op: Operator, x: Var, w: Var) -> Shape:
    p, rank = op.param, 6 + _is_grouped(op)
    check_choice("format", p.format, "NCHW")
    check_rank("x", x, 4)
    check_choice("the dilation", (p.dilate_h, p.dilate_w), (1, 1))
    check_rank("the filter", w, rank)
    groups, rows, columns, inputs, height, width, outputs = (1, *w.dims)[-7:]
    unify_dims(x.dims[1], groups * inputs, "the channel counts of the input and the filter")
    counts: Shape = (
        count_windows(x.dims[2], height, p.stride_h, p.pad_h),
        count_windows(x.dims[3], width, p.stride_w, p.pad_w),
    )
    if _is_shared(op):
        tiles = (p.spatial_groups_h, p.spatial_groups_w)
        unify_shapes((rows, columns), tiles, "the spatial groups of the filter and of the param")
        for count, tile_count in zip(counts, tiles):
            check_divisible("each spatial dimension of the output", count, tile_count)
    else:
        counts = unify_shapes(
            counts, (rows, columns), "the spatial dimensions of the output and the filter"
        )
    return (x.dims[0], groups * outputs, *counts)


def _convolve(op: Operator, x: Var, w: Var) -> Var:
    w = w if _is_grouped(op) else expand_dims(w, 0)
    if op.param.mode == "CONVOLUTION" and not _is_shared(op):  # LocalShare ignores the mode
        w = flip(flip(w, 4), 5)
    groups, rows, columns, inputs, height, width, outputs = get_dim_vars(w)
    patches = extract_patches(op.param, x, [height, width])
    batch, *_, out_h, out_w = get_dim_vars(patches)
    tile_h, tile_w = out_h // rows, out_w // columns
    filters, depth = groups * rows * columns, inputs * height * width
    patches = reshape(patches, [batch, groups, depth, rows, tile_h, columns, tile_w])
    patches = reshape(
        transpose(patches, [1, 3, 5, 0, 4, 6, 2]), [filters, batch * tile_h * tile_w, depth]
    )
    y = apply(
        "BatchedMatrixMul", [patches, reshape(w, [filters, depth, outputs])], params.MatrixMul()
    )
    y = reshape(y, [groups, rows, columns, batch, tile_h, tile_w, outputs])
    return reshape(transpose(y, [3, 0, 6, 1, 4, 2, 5]), [batch, groups * outputs, out_h, out_w])


@register(*_TYPES)
class Local(Rules):
    def dtypes(self, op: Operator, x: Var, w: Var) -> DType:
        return get_float_dtype(x, w)

    def shapes(self, op: Operator, x: Var, w: Var) -> Shape:
        return _infer_output_dims(op, x, w)

    def decompose(self, op: Operator, x: Var, w: Var) -> Var:
        return _convolve(op, x, w)


@register(*(f"{type}Backward{operand}" for type in _TYPES for operand in ("Data", "Filter")))
class LocalBackward(Rules):
    """The gradient of the third input, x or the filter, from the other of the two and dy."""

    def _get_forward_inputs(self, op: Operator) -> list[Var]:
        other, _, like = op.inputs
        return [other, like] if op.type.endswith("Filter") else [like, other]

    def dtypes(self, op: Operator, other: Var, dy: Var, like: Var) -> DType:
        return get_float_dtype(other, dy)

    def shapes(self, op: Operator, other: Var, dy: Var, like: Var) -> Shape:
        expected = _infer_output_dims(op, *self._get_forward_inputs(op))
        unify_shapes(expected, dy.dims, "the shapes of the forward output and dy")
        return like.dims

    def decompose(self, op: Operator, other: Var, dy: Var, like: Var) -> Var:
        inputs = [x.astype(dy.dtype) for x in self._get_forward_inputs(op)]
        dx, dw = compute_vjp(functools.partial(_convolve, op), inputs, [dy])
        return dw if op.type.endswith("Filter") else dx
