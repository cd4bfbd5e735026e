"""Operators that sample images at computed coordinates: GridSample, RoiAlign and DeformConv."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from mgekit.dtypes import FLOAT32, INT32
from mgekit.frontends.onnx.converter_registry import (
    NodeContext,
    register_converter,
    require_choice,
    require_supported,
)
from mgekit.frontends.onnx.converters.conv_pool_ops import add_bias, parse_windows
from mgekit.frontends.onnx.converters.elementwise_ops import clamp_values
from mgekit.frontends.onnx.converters.slicing_ops import pad_axis
from mgekit.frontends.onnx.dim_arithmetic import (
    DimValue,
    align_to_axis,
    create_iota,
    get_shape,
    multiply_all,
)
from mgekit.frontends.onnx.onnx_values import OnnxValue
from mgekit.graph.nodes import Var
from mgekit.graph.shapes import require, to_static_shape
from mgekit.operators.control.passthrough import mark_dynamic_var
from mgekit.operators.core import arithmetic as a
from mgekit.operators.core import reduce
from mgekit.operators.core.arithmetic import round_to_even
from mgekit.operators.core.shape import as_shape_var, broadcast_to, expand_dims, reshape
from mgekit.operators.indexing.slicing import IndexItem, apply_index_operator
from mgekit.operators.linalg.matmul import matmul
from mgekit.operators.vision.remap import remap
from mgekit.operators.vision.sampling import apply_border_mode, compute_interpolation_weights

#: The (index, weight) pairs of an interpolation along one axis.
_Taps = list[tuple[Var, Var]]
_MAX_COORDINATE = (
    2.0**24
)  # coordinates are clamped to this magnitude, so that they convert to int32


def _compute_taps(points: Var, dim: DimValue, mode: str, border: str) -> _Taps:
    points, dim = clamp_values(points, -_MAX_COORDINATE, _MAX_COORDINATE), as_shape_var(dim)
    start = round_to_even(points) if mode == "NEAREST" else a.floor(points)
    weights: dict[int, Any] = {0: 1.0}
    if mode != "NEAREST":
        weights = compute_interpolation_weights(mode, points - start)
    taps = []
    for offset, weight in weights.items():
        unclamped_index = start.astype(INT32) + offset
        index = apply_border_mode(unclamped_index, dim, border)
        is_valid = a.elemwise("EQ", index, unclamped_index if border == "CONSTANT" else index)
        taps.append((index, is_valid.astype(FLOAT32) * weight))
    return taps


def _gather_weighted_pixels(x: Var, batch: Var, taps: Sequence[_Taps]) -> Iterator[Var]:
    """Yield the weighted pixels around each point, with the channels on a new last axis."""
    pixels = x.transpose([0, *range(2, x.ndim), 1])
    for corner in itertools.product(*taps):
        indices, weights = zip(*corner)
        items = [IndexItem(axis, idx=index) for axis, index in enumerate([batch, *indices])]
        gathered = apply_index_operator("IndexingMultiAxisVec", [pixels], items)
        yield gathered * expand_dims(functools.reduce(a.multiply, weights), -1)


def _sample_points(
    x: Var, points: list[Var], spatial_dims: list[DimValue], mode: str, border: str
) -> Var:
    """Sample `x` at (image, point) coordinates for each axis; return (image, channel, point)."""
    taps = [
        _compute_taps(along_axis, dim, mode, border)
        for along_axis, dim in zip(points, spatial_dims)
    ]
    batch = create_iota(get_shape(x)[0], 0, 2)
    return functools.reduce(a.add, _gather_weighted_pixels(x, batch, taps)).transpose([0, 2, 1])


@register_converter("GridSample")
def convert_grid_sample(
    node: NodeContext,
    x: OnnxValue,
    grid: OnnxValue,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Var:
    mode = mode.removeprefix("bi")
    borders = {"zeros": "CONSTANT", "border": "REPLICATE"}
    borders["reflection"] = "REFLECT_101" if align_corners else "REFLECT"
    require_choice("mode", mode, "linear", "nearest", "cubic")
    require_choice("padding_mode", padding_mode, *borders)
    require_supported(x.is_float, f"input 'X' must have a floating-point dtype, got {x.dtype}")
    (n, c, *spatial_dims), output_dims = node.read_shape(x), grid.dim_values[1:-1]
    require(grid.rank == x.rank, f"input 'grid' must have rank {x.rank}, got {grid.rank}")
    extents = as_shape_var(spatial_dims[::-1]).astype(FLOAT32)
    if align_corners:
        points = (grid.var + 1) / 2 * (extents - 1)
    else:
        points = ((grid.var + 1) * extents - 1) / 2
    if mode == "linear" and x.rank == 4 and padding_mode != "reflection":
        return remap(x.var, clamp_values(points, -2, extents + 1), borders[padding_mode])
    points = reshape(points, [n, multiply_all(output_dims), len(spatial_dims)])
    columns = [points[:, :, i] for i in range(len(spatial_dims))[::-1]]
    y = _sample_points(x.var, columns, spatial_dims, mode.upper(), borders[padding_mode])
    return reshape(y, [n, c, *output_dims])


@register_converter("RoiAlign")
def convert_roi_align(
    node: NodeContext,
    x: OnnxValue,
    rois: OnnxValue,
    batch: OnnxValue,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Var:
    """Decompose RoiAlign: MegEngine's handles borders differently and lacks adaptive sampling."""
    coordinate_mode = coordinate_transformation_mode or (
        "output_" * (node.opset < 16) + "half_pixel"
    )
    require_choice(
        "coordinate_transformation_mode", coordinate_mode, "half_pixel", "output_half_pixel"
    )
    require_choice("mode", mode, "avg", "max")
    corners = rois.var * spatial_scale - (0.5 if coordinate_mode == "half_pixel" else 0.0)

    # The points are laid out as (region, row, its sample, column, its sample).
    def compute_bin_taps(column: int, axis: int, bins: int, dim: DimValue) -> tuple[_Taps, Any]:
        start, end = corners[:, column], corners[:, column + 2]
        step = (
            end - start if coordinate_mode == "half_pixel" else a.maximum(end - start, 1)
        ) / bins
        count: Any = float(sampling_ratio)
        max_samples: DimValue = sampling_ratio
        if sampling_ratio <= 0:
            count = align_to_axis(a.ceil(step), 0, 5)
            max_samples = reduce.max(pad_axis(a.ceil(step), 0, 0, 1, 1)).astype(INT32)
            # Without the marker, MegEngine infers this from the regions, and fails if it has none.
            max_samples = (
                max_samples if max_samples.is_known else reshape(mark_dynamic_var(max_samples), [1])
            )
        start, step = align_to_axis(start, 0, 5), align_to_axis(step, 0, 5)
        samples = create_iota(max_samples, axis + 1, 5).astype(FLOAT32)
        if mode == "max":  # a region that needs fewer samples repeats its last
            samples = a.minimum(samples, a.maximum(count - 1, 0))
        exists, count = samples < count, a.maximum(count, 1)
        points = start + create_iota(bins, axis, 5) * step + (samples + 0.5) * step / count
        is_valid = exists & (points >= -1) & (points <= dim)
        linear_taps = _compute_taps(clamp_values(points, 0, dim - 1), dim, "LINEAR", "REPLICATE")
        return [(index, weight * is_valid) for index, weight in linear_taps], count

    height, width = node.read_shape(x)[2:]
    rows, row_count = compute_bin_taps(1, 1, output_height, height)
    columns, column_count = compute_bin_taps(0, 3, output_width, width)
    terms = _gather_weighted_pixels(x.var, align_to_axis(batch.var, 0, 5), [rows, columns])
    if mode == "max":
        y = reduce.max(functools.reduce(a.maximum, terms), [2, 4])
    else:
        y = reduce.sum(functools.reduce(a.add, terms), [2, 4])
        y = y / reshape(
            row_count * column_count,
            [multiply_all(batch.dim_values) if sampling_ratio <= 0 else 1, 1, 1, 1],
        )
    return y.transpose([0, 3, 1, 2])


@register_converter("DeformConv")
def convert_deform_conv(
    node: NodeContext,
    x: OnnxValue,
    weight: OnnxValue,
    offset: OnnxValue,
    bias: OnnxValue | None = None,
    mask: OnnxValue | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    kernel_shape: Sequence[int] = (),
    **geometry: Any,
) -> Var:
    (n, c, *spatial_dims), output_dims, kernel = (
        node.read_shape(x),
        offset.dim_values[2:],
        to_static_shape(weight.dims[2:]),
    )
    rank, taps, count, images = (
        len(spatial_dims),
        multiply_all(kernel),
        multiply_all(output_dims),
        n * offset_group,
    )
    require_supported(rank <= 3, f"input 'X' must have at most 3 spatial axes, got {rank}")
    shifts = reshape(offset.var, [images, taps, rank, count])
    points = []
    for i, w in enumerate(parse_windows(rank, kernel, **geometry)):
        kernel_offsets = broadcast_to(create_iota(w.size, i, rank) * w.dilation, kernel)
        starts = broadcast_to(
            create_iota(output_dims[i], i, rank) * w.stride - w.before, output_dims
        )
        coordinates = reshape(kernel_offsets, [taps, 1]) + reshape(starts, [count])
        points.append(reshape(shifts[:, :, i] + coordinates, [images, taps * count]))
    planes = reshape(x.var, [images, c // offset_group, *spatial_dims])
    sampled = _sample_points(planes, points, spatial_dims, "LINEAR", "CONSTANT")
    sampled = sampled if mask is None else sampled * reshape(mask.var, [images, 1, taps * count])
    filters, depth = weight.dim_values[0], c // group * taps
    y = matmul(
        reshape(weight.var, [group, filters // group, depth]),
        reshape(sampled, [n, group, depth, count]),
    )
    return add_bias(reshape(y, [n, filters, *output_dims]), bias)
