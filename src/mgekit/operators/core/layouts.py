"""Tensor layouts, and the reshapes and transposes that convert between them.

A layout string lists its axes. An upper-case letter is a logical axis. A lower-case letter with a
number is a block of that size, split from the axis of the same letter. So in "NCHWc4" channel `c`
is stored at `[n, c // 4, h, w, c % 4]`. An axis that a layout omits has size 1.
"""

import functools
import re
from typing import Any

from mgekit.errors import GraphError
from mgekit.graph.nodes import Var
from mgekit.graph.shapes import Dim, Shape, Symbol, unify_dims
from mgekit.operators.core.checks import check_choice
from mgekit.operators.core.shape import dimshuffle, get_dim_vars, reshape

#: The layout of an image in each of MegEngine's formats.
IMAGE_LAYOUTS = {
    "NCHW": "NCHW",
    "NHWC": "NHWC",
    "NHWCD4": "NHCWc4",
    "CHWN4": "CHWNc4",
    **dict.fromkeys(["NCHW4", "NCHW44", "NCHW44_DOT"], "NCHWc4"),
    **dict.fromkeys(["NCHW8", "NCHW88"], "NCHWc8"),
    "NCHW32": "NCHWc32",
    "NCHW64": "NCHWc64",
}


def to_nchw(x: Var, format: str) -> Var:
    """An image in one of MegEngine's formats, as NCHW."""
    return unpack(x, _get_image_layout(format), "NCHW")


def from_nchw(x: Var, format: str) -> Var:
    return pack(x, _get_image_layout(format), "NCHW")


def convert_dims_to_nchw(dims: Shape, format: str) -> Shape:
    """Return the shape of `to_nchw`'s result. Raises `GraphError` if `dims` is not in `format`."""
    return unpack_dims(dims, _get_image_layout(format), "NCHW")


def convert_dims_from_nchw(dims: Shape, format: str) -> Shape:
    return pack_dims(dims, _get_image_layout(format), "NCHW")


def _get_image_layout(format: str) -> str:
    check_choice("the image format", format, *IMAGE_LAYOUTS)
    return IMAGE_LAYOUTS[format]


@functools.cache
def parse_layout_axes(layout: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[A-Z]|[a-z]\d+", layout))


def get_block_sizes(layout: str) -> dict[str, int]:
    """Return the block size of each blocked axis."""
    return {axis[0].upper(): int(axis[1:]) for axis in parse_layout_axes(layout) if axis[1:]}


def _split_axes(layout: str, logical_layout: str) -> list[str]:
    """Return the axes of `logical_layout`, each followed by its block."""
    blocks = [axis for axis in parse_layout_axes(layout) if axis[1:]]
    return [part for a in logical_layout for part in (a, *(b for b in blocks if b[0] == a.lower()))]


def _merge_blocked_dims(dims: Any, layout: str, logical_layout: str) -> list[Any]:
    """Convert packed dimensions to logical ones. They may be `Dim`s or variables."""
    dims_by_axis, blocks = dict(zip(parse_layout_axes(layout), dims)), get_block_sizes(layout)
    return [
        dims_by_axis[a] * blocks[a] if a in blocks else dims_by_axis.get(a, 1)
        for a in logical_layout
    ]


def _split_blocked_dims(dims: Any, layout: str, logical_layout: str) -> dict[str, Any]:
    """Map each axis of `layout` to its dimension, given the logical dimensions."""
    dims_by_axis = dict(zip(logical_layout, dims))
    for axis, block in get_block_sizes(layout).items():
        dims_by_axis[axis], dims_by_axis[f"{axis.lower()}{block}"] = (
            dims_by_axis[axis] // block,
            block,
        )
    return dims_by_axis


def unpack_dims(dims: Shape, layout: str, logical_layout: str) -> Shape:
    if layout == logical_layout and len(dims) == len(logical_layout):
        return dims
    axes = parse_layout_axes(layout)
    if len(dims) != len(axes):
        raise GraphError(f"the layout {layout} requires rank {len(axes)}, got the shape {dims}")
    for axis, dim in zip(axes, dims):
        if axis[1:]:
            unify_dims(dim, int(axis[1:]), "the block sizes of the tensor and its layout")
    return tuple(_merge_blocked_dims(dims, layout, logical_layout))


def pack_dims(dims: Shape, layout: str, logical_layout: str) -> Shape:
    if len(dims) != len(logical_layout):
        raise GraphError(
            f"the layout {logical_layout} requires rank {len(logical_layout)}, got the shape {dims}"
        )
    if layout == logical_layout:
        return dims
    dims_by_axis: dict[str, Dim] = dict(zip(logical_layout, dims))
    for axis, block in get_block_sizes(layout).items():
        dim = dims_by_axis[axis]
        is_divisible = isinstance(dim, Symbol) or dim % block == 0
        if not is_divisible:
            raise GraphError(
                f"axis {axis} must be a multiple of {block} in the layout {layout}, got {dim}"
            )
    for axis in set(logical_layout) - set(layout):
        unify_dims(
            dims_by_axis[axis],
            1,
            f"the actual and required sizes of axis {axis}, which {layout} omits,",
        )
    packed_dims_by_axis = _split_blocked_dims(dims, layout, logical_layout)
    return tuple(packed_dims_by_axis[axis] for axis in parse_layout_axes(layout))


def unpack(x: Var, layout: str, logical_layout: str) -> Var:
    """Convert `x` from `layout` to the unblocked `logical_layout`."""
    unpack_dims(x.dims, layout, logical_layout)
    axes = parse_layout_axes(layout)
    y = dimshuffle(
        x, [axes.index(a) if a in axes else -1 for a in _split_axes(layout, logical_layout)]
    )
    return (
        reshape(y, _merge_blocked_dims(get_dim_vars(x), layout, logical_layout))
        if get_block_sizes(layout)
        else y
    )


def pack(x: Var, layout: str, logical_layout: str) -> Var:
    """The inverse of `unpack`."""
    pack_dims(x.dims, layout, logical_layout)
    parts = _split_axes(layout, logical_layout)
    if get_block_sizes(layout):
        packed_dims_by_axis = _split_blocked_dims(get_dim_vars(x), layout, logical_layout)
        x = reshape(x, [packed_dims_by_axis[axis] for axis in parts])
    return dimshuffle(x, [parts.index(axis) for axis in parse_layout_axes(layout)])
