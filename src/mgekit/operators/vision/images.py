"""Helpers that the image operators share: formats, pixel values and coordinates."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mgekit.dtypes import FLOAT32, INT32, DType
from mgekit.errors import GraphError
from mgekit.graph.nodes import Var
from mgekit.graph.shapes import Dim, Shape
from mgekit.operators.core.arithmetic import clip, floor, round
from mgekit.operators.core.checks import check_not_empty
from mgekit.operators.core.layouts import (
    IMAGE_LAYOUTS,
    convert_dims_to_nchw,
    from_nchw,
    parse_layout_axes,
    to_nchw,
)
from mgekit.operators.core.ranges import arange
from mgekit.operators.core.shape import expand_dims, get_dim_vars, get_shape_dims, zeros
from mgekit.operators.indexing.slicing import IndexItem, apply_index_operator

#: One size for both the height and the width, or one for each.
type Pair = int | Sequence[int]


def to_pair(value: Pair) -> tuple[int, int]:
    dims: Any = value if isinstance(value, Sequence | np.ndarray) else (value, value)
    if len(dims) != 2 or not all(isinstance(size, int | np.integer) for size in dims):
        raise GraphError(f"expected an integer or a pair of integers, got {value!r}")
    return int(dims[0]), int(dims[1])


def get_spatial_axes(x: Var, format: str) -> tuple[int, int]:
    """Check that `x` is in `format`, and return its height and width axes."""
    convert_dims_to_nchw(x.dims, format)
    axes = parse_layout_axes(IMAGE_LAYOUTS[format])
    return axes.index("H"), axes.index("W")


def get_image_size(x: Var, format: str) -> Shape:
    return tuple(x.dims[axis] for axis in get_spatial_axes(x, format))


def replace_image_size(x: Var, format: str, size: Sequence[Dim]) -> Shape:
    """Return the shape of `x` with another height and width."""
    changes = dict(zip(get_spatial_axes(x, format), size, strict=True))
    return tuple(changes.get(axis, dim) for axis, dim in enumerate(x.dims))


def to_nhwc(x: Var, format: str = "NCHW") -> Var:
    return x if format == "NHWC" else from_nchw(to_nchw(x, format), "NHWC")


def from_nhwc(x: Var, format: str = "NCHW") -> Var:
    return x if format == "NHWC" else from_nchw(to_nchw(x, "NHWC"), format)


def parse_output_size(size: Var, count: int = 2) -> Shape:
    """Return the spatial dimensions that the shape tensor `size` contains."""
    dims = get_shape_dims(size)
    if len(dims) != count:
        raise GraphError(f"the output size must have {count} entries, got {dims}")
    check_not_empty("the output size", dims)
    return dims


def to_pixel_values(x: Var) -> Var:
    """Return the pixel values as float32. For a quantized tensor they are the stored integers."""
    if not x.dtype.is_quantized:
        return x.astype(FLOAT32)
    quantized = x.astype(FLOAT32) / x.dtype.scale
    # A narrow dtype's values are never near a tie, and `round` lowers to nine nodes.
    quantized = floor(quantized + 0.5) if x.dtype.bits <= 16 else round(quantized)
    return quantized + x.dtype.zero_point if x.dtype.zero_point else quantized


def from_pixel_values(x: Var, dtype: DType) -> Var:
    """The inverse of `to_pixel_values`. It rounds ties away from zero and saturates."""
    if dtype.is_quantized:
        quantized = round(x) - dtype.zero_point if dtype.zero_point else round(x)
        return (quantized * dtype.scale).astype(dtype)
    return (x if dtype.is_float else clip(round(x), *dtype.bounds)).astype(dtype)


def create_coordinates(count: int | Var, dtype: DType = FLOAT32) -> Var:
    """Return the range [0, count)."""
    return arange(0, count, dtype=dtype)


def expand_along_axis(vector: Var, axis: int, rank: int) -> Var:
    """Reshape `vector` to broadcast along `axis` of a tensor of rank `rank`."""
    return expand_dims(vector, range(1, rank - axis))


def scatter_add(values: Var, index: Var, axis: int, size: int | Var) -> Var:
    """The transpose of `take`: add slices at `index` along an axis of length `size`."""
    dims = get_dim_vars(values)
    empty = zeros([*dims[:axis], size, *dims[axis + index.ndim :]], values.dtype)
    item = IndexItem(axis, idx=index.astype(INT32))
    return apply_index_operator("IndexingIncrMultiAxisVec", [empty, values], [item])
