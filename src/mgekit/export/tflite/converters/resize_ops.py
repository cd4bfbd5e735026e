"""Resizing, by TFLite's kernels where they read the same pixels as the model."""

import numpy as np

from mgekit.export.tflite.converters.arithmetic_ops import convert_cast, minimum
from mgekit.export.tflite.converters.converter_registry import (
    check_condition,
    check_float_image,
    get_constant_values,
    register_converter,
)
from mgekit.export.tflite.converters.shape_ops import (
    build_dim_scalar,
    convert_range,
    convert_shape,
    slice_view,
)
from mgekit.export.tflite.layout_propagation import View, create_view
from mgekit.export.tflite.tflite_ir import create_constant
from mgekit.graph.shapes import Dim, create_symbolic_shape, is_static


@register_converter("Resize")
def convert_resize(
    x: View, roi: None, scales: View | None, sizes: View | None = None, **attributes: str
) -> View:
    mode = attributes.get("mode")
    coordinate_mode = attributes.get("coordinate_transformation_mode", "half_pixel")
    is_linear = mode == "linear" and coordinate_mode in ("half_pixel", "align_corners")
    is_floor = coordinate_mode == "asymmetric" and attributes.get("nearest_mode") == "floor"
    check_float_image("Resize", x)
    check_condition(
        is_linear or (mode == "nearest" and is_floor),
        f"Resize must be bilinear or asymmetric nearest, got {mode!r} with {coordinate_mode!r}",
    )
    x, factors = x.move_channels_last(), []
    if sizes is None:
        assert scales is not None
        factors = list(map(int, get_constant_values(scales)[2:]))  # lowerings emit only integers
        output_dims = [dim * factor for dim, factor in zip(x.shape[2:], factors)]
        target = convert_shape(x, 2) * create_view(create_constant(factors))
    else:
        target = slice_view(sizes, {0: slice(2, 4)})
        known_dims = sizes.array if sizes.shape_value is None else sizes.shape_value
        output_dims = [*create_symbolic_shape(2)] if known_dims is None else known_dims[2:].tolist()
    if is_static(output_dims):
        target = create_view(create_constant(output_dims))
    if not is_linear and not factors and not all(map(_is_kernel_exact, x.shape[2:], output_dims)):
        for axis, dim in enumerate(output_dims, 2):
            new_dim = slice_view(target, {0: slice(axis - 2, axis - 1)}).reshape([])
            indices = _build_nearest_indices(x, axis, new_dim, dim).logical_tensor
            x = x.apply_operator(
                "GATHER", indices, new_dims={axis: dim}, axis=x.get_stored_axis(axis)
            )
        return x
    # With an integer factor, centres select the same pixels, and no rounding can change them.
    has_inexact_step = not is_linear and any(factor.bit_count() > 1 for factor in factors)
    return x.apply_operator(
        "RESIZE_BILINEAR" if is_linear else "RESIZE_NEAREST_NEIGHBOR",
        target.logical_tensor,
        new_dims=enumerate(output_dims, 2),
        alignCorners=coordinate_mode == "align_corners",
        halfPixelCenters=coordinate_mode == "half_pixel" or has_inexact_step,
    )


def _is_kernel_exact(old_dim: Dim, new_dim: Dim) -> bool:
    """The model divides each index by `new_dim / old_dim`, and TFLite multiplies by the inverse."""
    if not (isinstance(old_dim, int) and isinstance(new_dim, int)):
        return False
    indices = np.arange(new_dim, dtype=np.float32)
    old, new = np.float32(old_dim), np.float32(new_dim)
    return np.array_equal(np.floor(indices / (new / old)), np.floor(indices * (old / new)))


def _build_nearest_indices(x: View, axis: int, new_dim: View, output_dim: Dim) -> View:
    """Return the index along `axis` of the pixel that each output pixel copies."""
    zero, one = (create_view(create_constant(value)) for value in (0, 1))
    limit = View(new_dim.stored, (), np.array(output_dim, object))
    old_dim = build_dim_scalar(x, axis)
    scale = convert_cast(new_dim, "float32") / convert_cast(old_dim, "float32")
    coordinates = convert_cast(convert_range(zero, limit, one), "float32") / scale
    return minimum(convert_cast(coordinates, "int32"), old_dim - 1)
