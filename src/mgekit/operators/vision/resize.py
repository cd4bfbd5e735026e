"""Resize, ResizeBackward and Resize3D, which interpolate along one axis after another."""

import functools
import operator
from typing import Any

import numpy as np

from mgekit import params
from mgekit.dtypes import FLOAT32, INT32, UINT8, Array
from mgekit.errors import GraphError
from mgekit.graph.nodes import Operator, Var, apply
from mgekit.graph.registry import Rules, register
from mgekit.graph.shapes import Shape, is_static, unify_shapes
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Value
from mgekit.operators.core.arithmetic import clip, elemwise, floor, maximum, minimum, round, where
from mgekit.operators.core.checks import check_choice, check_float, check_not_empty, check_rank
from mgekit.operators.core.layouts import from_nchw, to_nchw
from mgekit.operators.core.shape import (
    ShapeLike,
    as_shape_var,
    broadcast_to,
    concat,
    expand_dims,
    shape_of,
    squeeze,
    swapaxes,
)
from mgekit.operators.core.tensors import VarLike, as_var
from mgekit.operators.indexing.getitem import take
from mgekit.operators.linalg.matmul import matmul
from mgekit.operators.vision.images import (
    create_coordinates,
    expand_along_axis,
    from_pixel_values,
    get_image_size,
    get_spatial_axes,
    parse_output_size,
    replace_image_size,
    scatter_add,
    to_pixel_values,
)
from mgekit.operators.vision.sampling import compute_interpolation_weights

__all__ = ["interpolate"]

# For each mode of `interpolate`, MegEngine's name for it and the number of axes that it resizes.
_MODES = {
    "nearest": ("NEAREST", 2),
    "linear": ("LINEAR", 1),
    "bilinear": ("LINEAR", 2),
    "trilinear": ("LINEAR", 3),
    "bicubic": ("CUBIC", 2),
}


def interpolate(
    x: VarLike,
    size: ShapeLike = None,
    scale_factor: Any = None,
    mode: str = "bilinear",
    align_corners: bool | None = None,
) -> Var:
    """Resize the axes after the channels.

    Args:
        x: The tensor.
        size: The output size: one for all those axes, or one for each.
        scale_factor: Factors, in place of `size`.
        mode: "nearest", "bilinear" or "bicubic" for images, "linear" for one axis and "trilinear"
            for three.
        align_corners: Whether the centres of the input's and output's corner pixels coincide.
    """
    x = as_var(x)
    check_choice("mode", mode.lower(), *_MODES)
    imode, count = _MODES[mode.lower()]
    if x.ndim != count + 2:
        raise GraphError(f"x must have rank {count + 2} in the mode {mode}, got {x!r}")
    if (size is None) == (scale_factor is None):
        raise GraphError(
            "exactly one of size and scale_factor is required, "
            f"got size={size!r} and scale_factor={scale_factor!r}"
        )
    if imode != "LINEAR" and align_corners:
        raise GraphError(f"align_corners requires a linear mode, got {mode!r}")
    if size is None:
        factors = [scale_factor] * count if np.ndim(scale_factor) == 0 else scale_factor
        if len(factors) != count:
            raise GraphError(
                f"scale_factor must have {count} entries in the mode {mode}, got {len(factors)}"
            )
        size = [
            shape_of(x, axis) * (int(factor) if factor == int(factor) else float(factor))
            for axis, factor in enumerate(factors, 2)
        ]
    size = as_shape_var([size] * count if isinstance(size, int | np.integer) else size)
    if count == 1:
        return squeeze(
            interpolate(expand_dims(x, 3), [size, 1], None, "bilinear", align_corners), 3
        )
    if count == 3:
        return apply("Resize3D", [x, size], params.Resize3D(imode, "NCDHW", bool(align_corners)))
    if not align_corners:
        return apply("Resize", [x, size], params.Resize(imode, "NCHW"))
    steps = (shape_of(x)[2:] - 1) / maximum(size - 1, 1)
    matrix = concat([steps[::-1], [1.0]]) * np.eye(3)
    matrices = broadcast_to(matrix, [shape_of(x, 0), 3, 3])
    return apply("WarpPerspective", [x, matrices, size], params.WarpPerspective())


def _compute_taps(
    mode: str, old: Var, new: Var, align_corners: bool = False
) -> list[tuple[Var, Var | None]]:
    """Return the source index and weight of each tap for every output. None is a weight of 1."""
    i, scale = create_coordinates(new), new / old
    if mode == "NEAREST":
        return [(minimum(floor(i / scale), old - 1), None)]
    source = i * ((old - 1) / maximum(new - 1, 1)) if align_corners else (i + 0.5) / scale - 0.5
    if mode == "LINEAR":
        source = clip(source, 0, old - 1)
    start = floor(source)
    weights = compute_interpolation_weights(mode, source - start)
    return [(clip(start + offset, 0, old - 1), weight) for offset, weight in weights.items()]


def _resample(x: Var, axis: int, taps: list[tuple[Var, Var | None]]) -> Var:
    terms = [(take(x, index.astype(INT32), axis), weight) for index, weight in taps]
    parts = [part if w is None else part * expand_along_axis(w, axis, x.ndim) for part, w in terms]
    return functools.reduce(operator.add, parts)


def _compute_area_weights(old: Var, new: Var, shrinks: Var) -> Var:
    """Return the weight of each input pixel (rows) in each output pixel (columns)."""
    # In units of 1 / new of an input pixel, every edge is an integer.
    old_edges, new_edges = (
        expand_dims(create_coordinates(old) * new, 1),
        create_coordinates(new) * old,
    )
    overlap = maximum(minimum(old_edges + new, new_edges + old) - maximum(old_edges, new_edges), 0)
    area_weights = elemwise("COND_LT_MOV", new * 1e-3, overlap, overlap) / old
    # Unless both axes shrink, an output mixes just the pixel where it starts and the next.
    start = floor(new_edges / new)
    t = maximum(new_edges + old - (start + 1) * new, 0) / old
    pixels = expand_dims(create_coordinates(old), 1)
    first, second = (elemwise("EQ", pixels, minimum(start + i, old - 1)) for i in (0, 1))
    return where(shrinks, area_weights, first * (1 - t) + second * t)


def _lower_resize(g: Emitter, op: Operator, x: Value, size: Value, **attributes: Any) -> Value:
    old, new = op.inputs[0].dims, op.output.dims
    factors = [b // a for a, b in zip(old[2:], new[2:])]
    if is_static(factors) and all(a * k == b for a, k, b in zip(old[2:], factors, new[2:])):
        return g.op("Resize", x, None, np.array([1, 1, *factors], np.float32), **attributes)
    if is_static(new):
        return g.op("Resize", x, None, None, list(new), **attributes)
    sizes = g.op("Concat", g.op("Shape", x, end=2), g.index(size), axis=0)
    return g.op("Resize", x, None, None, sizes, **attributes)


def _check_image(x: Var, p: params.Resize) -> None:
    check_not_empty("the image", get_image_size(x, p.format))
    modes = ("NEAREST", "LINEAR", "CUBIC") if p.format == "NCHW" else ("NEAREST", "LINEAR")
    if p.format != "NHWC":
        check_choice(f"the interpolation mode for {p.format}", p.imode, *modes)


@register()
class Resize(Rules):
    """MegEngine follows OpenCV for NHWC with 1 or 3 channels, and has more modes there."""

    interpolates_pixels = True

    def dtypes(self, op: Operator, x: Var, size: Var) -> Any:
        if not x.dtype.is_float and x.dtype.bits != 8:
            raise GraphError(f"x must have a floating-point or 8-bit dtype, got {x.dtype}")
        return x.dtype

    def shapes(self, op: Operator, x: Var, size: Var) -> Shape:
        _check_image(x, op.param)
        return replace_image_size(x, op.param.format, parse_output_size(size))

    def _is_opencv_path(self, op: Operator) -> bool:
        return op.param.format == "NHWC" and int(op.inputs[0].dims[3]) in (1, 3)

    def kernel(self, op: Operator, x: Array, size: Array) -> Array:
        if op.param.imode != "NEAREST":
            return NotImplemented
        # Where a point falls on the edge of a pixel, the precision decides which one is read.
        for axis, new in zip(get_spatial_axes(op.inputs[0], op.param.format), size.tolist()):
            old = x.shape[axis]
            if self._is_opencv_path(op):
                source = np.arange(new) * (1 / (new / old))
            else:
                source = np.arange(new, dtype=np.float32) / (np.float32(new) / np.float32(old))
            x = x.take(source.astype(int), axis, mode="clip")
        return x

    def decompose(self, op: Operator, x: Var, size: Var) -> Var:
        p, mode = op.param, op.param.imode
        opencv = (mode != "LINEAR" or x.dtype == UINT8) and self._is_opencv_path(op)
        if p.format != "NCHW" and not opencv:
            # With other channel counts, MegEngine treats every mode but NEAREST as LINEAR.
            nchw_param = params.Resize(mode if mode == "NEAREST" else "LINEAR", "NCHW")
            return from_nchw(apply("Resize", [to_nchw(x, p.format), size], nchw_param), p.format)
        y, axes = to_pixel_values(x), get_spatial_axes(x, p.format)
        if not x.dtype.is_float and not opencv:
            return from_pixel_values(apply("Resize", [y, size], p), x.dtype)
        sizes = [(shape_of(x, axis), size[i]) for i, axis in enumerate(axes)]
        shrinks = (sizes[0][0] >= sizes[0][1]) & (sizes[1][0] >= sizes[1][1])
        for axis, (old, new) in reversed(list(zip(axes, sizes))):
            old, new = old.astype(FLOAT32), new.astype(FLOAT32)
            if mode == "AREA":
                y = swapaxes(
                    matmul(swapaxes(y, axis, 3), _compute_area_weights(old, new, shrinks)), axis, 3
                )
                continue
            taps = _compute_taps(mode, old, new)
            if x.dtype == UINT8:  # OpenCV's weights for it have 11 bits
                taps = [(index, w if w is None else round(w * 2048) / 2048) for index, w in taps]
            y = _resample(y, axis, taps)
        return from_pixel_values(y, x.dtype)

    def gradient(self, op: Operator, dy: Var) -> Var:
        p = op.param
        if p.format != "NCHW" and (p.format, p.imode) != ("NHWC", "LINEAR"):
            return NotImplemented
        return apply("ResizeBackward", [dy, op.inputs[0]], p)

    def lower(self, op: Operator, g: Emitter, x: Value, size: Value) -> Value:
        mode, dtype = op.param.imode, op.inputs[0].dtype
        if mode == "NEAREST" and self._is_opencv_path(op):
            for axis in (1, 2):
                new = g.cast(g.op("Gather", size, g.const(axis - 1, "int64")), "float64")
                old = g.cast(g.op("Gather", g.op("Shape", x), g.const(axis, "int64")), "float64")
                # A back end may rewrite `y * (1 / x)` as `y / x`, which rounds differently.
                index = g.index(g.op("Range", 0, new, 1) * g.op("Reciprocal", new / old))
                x = g.op("Gather", x, index, axis=axis)
            return x
        if op.param.format != "NCHW" or not (dtype.is_float or mode == "NEAREST"):
            return NotImplemented
        attributes: dict[str, Any] = {"mode": mode.lower()}
        if mode == "NEAREST":
            attributes |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return _lower_resize(g, op, x, size, **attributes)


@register()
class ResizeBackward(Rules):
    def dtypes(self, op: Operator, dy: Var, x: Var) -> Any:
        check_float("dy", dy)
        return dy.dtype

    def shapes(self, op: Operator, dy: Var, x: Var) -> Shape:
        p = op.param
        _check_image(x, p)
        if p.format != "NCHW":
            check_choice(f"the interpolation mode for {p.format}", p.imode, "LINEAR")
        size = get_image_size(x, p.format)
        return unify_shapes(
            x.dims,
            replace_image_size(dy, p.format, size),
            "the batch or channel dimensions of x and dy",
        )

    def decompose(self, op: Operator, dy: Var, x: Var) -> Var:
        dx = dy.astype(FLOAT32)
        for axis in get_spatial_axes(x, op.param.format):
            old, new = shape_of(x, axis), shape_of(dy, axis)
            parts = [
                scatter_add(
                    dx if w is None else dx * expand_along_axis(w, axis, x.ndim), index, axis, old
                )
                for index, w in _compute_taps(
                    op.param.imode, old.astype(FLOAT32), new.astype(FLOAT32)
                )
            ]
            dx = functools.reduce(operator.add, parts)
        return dx.astype(dy.dtype)

    def gradient(self, op: Operator, ddx: Var) -> Var:
        dy = op.inputs[0]
        size = concat([shape_of(dy, axis) for axis in get_spatial_axes(dy, op.param.format)])
        return apply("Resize", [ddx, size], op.param)


@register()
class Resize3D(Rules):
    interpolates_pixels = True

    def shapes(self, op: Operator, x: Var, size: Var) -> Shape:
        p = op.param
        check_choice("format", p.format, "NCDHW")
        check_choice("the interpolation mode", p.imode, "LINEAR")
        check_rank("x", x, 5)
        check_float("x", x)
        check_not_empty("the volume", x.dims[2:])
        return x.dims[:2] + parse_output_size(size, 3)

    def decompose(self, op: Operator, x: Var, size: Var) -> Var:
        y = x.astype(FLOAT32)
        for axis in (4, 3, 2):
            old, new = shape_of(x, axis).astype(FLOAT32), size[axis - 2].astype(FLOAT32)
            y = _resample(y, axis, _compute_taps("LINEAR", old, new, op.param.align_corners))
        return y.astype(x.dtype)

    def lower(self, op: Operator, g: Emitter, x: Value, size: Value) -> Value:
        coordinate_mode = "align_corners" if op.param.align_corners else "half_pixel"
        return _lower_resize(
            g, op, x, size, mode="linear", coordinate_transformation_mode=coordinate_mode
        )
