"""Remap and its backward operators. The map has a source column and row for each output pixel."""

from typing import Any

import numpy as np

from mgekit import params
from mgekit.dtypes import FLOAT32, INT32, DType
from mgekit.graph.nodes import Operator, Var, apply
from mgekit.graph.registry import Rules, register
from mgekit.graph.shapes import Shape, is_static, unify_dims, unify_shapes
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Value
from mgekit.operators.core.checks import check_choice, check_float, check_not_empty, check_rank
from mgekit.operators.core.layouts import convert_dims_from_nchw, convert_dims_to_nchw
from mgekit.operators.core.shape import expand_dims, shape_of, stack, zeros_like
from mgekit.operators.core.tensors import VarLike, as_var
from mgekit.operators.vision.images import create_coordinates, from_nhwc, from_pixel_values, to_nhwc
from mgekit.operators.vision.sampling import SamplePoints, check_border

__all__ = ["remap"]


def remap(
    x: VarLike,
    map_xy: VarLike,
    border_mode: str = "replicate",
    scalar: float = 0.0,
    interp_mode: str = "linear",
) -> Var:
    """Read images at the pixel coordinates in a map.

    Args:
        x: NCHW images.
        map_xy: A column and a row for each pixel of the result, as (N, height, width, 2).
        border_mode: How to extend the image: "replicate", "reflect", "reflect_101", "wrap" or
            "constant".
        scalar: The value outside the image, for "constant".
        interp_mode: "linear" or "nearest".
    """
    param = params.Remap(interp_mode.upper(), border_mode.upper(), "NCHW", scalar)
    return apply("Remap", [as_var(x), as_var(map_xy).astype(FLOAT32)], param)


def _infer_remap_shape(x: Var, map_xy: Var, p: params.Remap) -> Shape:
    check_border(p.border_type)
    check_choice("the interpolation mode", p.imode, "LINEAR", "NEAREST")
    check_rank("map_xy", map_xy, 4)
    check_float("map_xy", map_xy)
    unify_dims(map_xy.dims[3], 2, "the actual and required last dimensions of map_xy")
    n, c, *size = convert_dims_to_nchw(x.dims, p.format)
    check_not_empty("the image", size)
    n = unify_dims(n, map_xy.dims[0], "the batch sizes of x and map_xy")
    return convert_dims_from_nchw((n, c, *map_xy.dims[1:3]), p.format)


def _create_sample_points(map_xy: Var, p: params.Remap, dtype: DType) -> SamplePoints:
    map_xy, fill = map_xy.astype(FLOAT32), p.scalar
    if not dtype.is_float:
        fill = float(np.clip(np.trunc(fill + np.copysign(0.5, fill)), *dtype.bounds))
    batch = expand_dims(create_coordinates(shape_of(map_xy, 0), INT32), (1, 2))
    return SamplePoints(batch, map_xy[..., 1], map_xy[..., 0], p.border_type, fill, p.imode)


@register()
class Remap(Rules):
    interpolates_pixels = True

    def shapes(self, op: Operator, x: Var, map_xy: Var) -> Shape:
        return _infer_remap_shape(x, map_xy, op.param)

    def decompose(self, op: Operator, x: Var, map_xy: Var) -> Var:
        y = _create_sample_points(map_xy, op.param, x.dtype).sample(to_nhwc(x, op.param.format))
        return from_nhwc(from_pixel_values(y, x.dtype), op.param.format)

    def gradient(self, op: Operator, dy: Var) -> list[Var]:
        x, map_xy = op.inputs
        if op.param.format != "NCHW" or x.dtype != FLOAT32:
            return NotImplemented
        return [
            apply("RemapBackwardData", [map_xy, dy, x], op.param),
            apply("RemapBackwardMat", [x, map_xy, dy], op.param),
        ]

    def lower(self, op: Operator, g: Emitter, x: Value, map_xy: Value) -> Value:
        # GridSample's coordinates are scaled, which would move the ties of NEAREST and of integers.
        p, padding = (
            op.param,
            {"REPLICATE": "border", "CONSTANT": "zeros"}.get(op.param.border_type),
        )
        if (p.format, p.imode) != ("NCHW", "LINEAR") or x.dtype != "float32" or not padding:
            return NotImplemented
        if g.produces_exact:  # a point exactly on a pixel would blend in a little of its neighbour
            return NotImplemented
        size: Any = op.inputs[0].dims[:1:-1]
        size = g.const(size) if is_static(size) else g.op("Gather", g.op("Shape", x), [3, 2])
        map_xy, size, fill = g.cast(map_xy, FLOAT32), g.cast(size, FLOAT32), 0.0
        if padding == "zeros":  # a point that is not finite is outside
            map_xy, fill = g.op("Where", g.op("Abs", map_xy) < 2**30, map_xy, -2), p.scalar
        else:  # ONNX Runtime returns zero for a very distant point
            map_xy = g.op("Min", g.op("Max", map_xy, -1), size)
        if not np.isfinite(fill) or abs(fill) > 255:  # subtracting it would lose precision
            return NotImplemented
        grid = (map_xy * 2 + 1) / size - 1
        y = g.op("GridSample", x - fill if fill else x, grid, padding_mode=padding)
        return y + fill if fill else y


@register()
class RemapBackwardData(Rules):
    def dtypes(self, op: Operator, map_xy: Var, dy: Var, x: Var) -> DType:
        check_float("dy", dy)
        return dy.dtype

    def shapes(self, op: Operator, map_xy: Var, dy: Var, x: Var) -> Shape:
        unify_shapes(
            dy.dims,
            _infer_remap_shape(x, map_xy, op.param),
            "the shapes of dy and the forward output",
        )
        return x.dims

    def decompose(self, op: Operator, map_xy: Var, dy: Var, x: Var) -> Var:
        format, points = op.param.format, _create_sample_points(map_xy, op.param, dy.dtype)
        dx = points.compute_image_gradient(to_nhwc(dy, format).astype(FLOAT32), to_nhwc(x, format))
        return from_nhwc(dx, format).astype(dy.dtype)


@register()
class RemapBackwardMat(Rules):
    def dtypes(self, op: Operator, x: Var, map_xy: Var, dy: Var) -> DType:
        check_float("dy", dy)
        return map_xy.dtype

    def shapes(self, op: Operator, x: Var, map_xy: Var, dy: Var) -> Shape:
        unify_shapes(
            dy.dims,
            _infer_remap_shape(x, map_xy, op.param),
            "the shapes of dy and the forward output",
        )
        return map_xy.dims

    def decompose(self, op: Operator, x: Var, map_xy: Var, dy: Var) -> Var:
        if op.param.imode == "NEAREST":
            return zeros_like(map_xy)
        format, points = op.param.format, _create_sample_points(map_xy, op.param, dy.dtype)
        coordinate_gradients = points.compute_coordinate_gradients(
            to_nhwc(dy, format).astype(FLOAT32), to_nhwc(x, format)
        )
        return stack(coordinate_gradients, 3).astype(map_xy.dtype)
