"""Resize and Upsample, as MegEngine's Resize where equivalent, and otherwise axis by axis."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mgekit.dtypes import FLOAT32, INT32
from mgekit.frontends.onnx.converter_registry import NodeContext, register_converter, require_choice
from mgekit.frontends.onnx.converters.elementwise_ops import clamp_values
from mgekit.frontends.onnx.dim_arithmetic import (
    DimValue,
    align_to_axis,
    create_iota,
    get_shape,
    get_symbolic_dim,
    is_static,
    replace_dim,
)
from mgekit.frontends.onnx.onnx_values import (
    OnnxValue,
    get_storage_dtype,
    require_supported_rank,
    wrap_constant,
)
from mgekit.graph.nodes import Var
from mgekit.graph.shapes import check_axis, require
from mgekit.operators.core import arithmetic as a
from mgekit.operators.core import reduce
from mgekit.operators.core.arithmetic import round_to_even
from mgekit.operators.core.shape import broadcast_to, expand_dims, reshape
from mgekit.operators.core.tensors import as_var
from mgekit.operators.indexing.getitem import take
from mgekit.operators.vision.resize import interpolate
from mgekit.transforms.lite.arithmetic_workarounds import add_fusion_barrier


@dataclass
class _ResizedAxis:
    axis: int
    old: DimValue
    new: DimValue
    scale: Var
    #: Whether `scale` is exactly `new / old`, as MegEngine assumes.
    is_ratio: bool
    #: The scale, if it is a constant integer.
    factor: int | None = None
    roi: tuple[Any, Any] = (0.0, 1.0)


def _cast_to_float(x: DimValue) -> Var:
    return as_var(x).astype(FLOAT32)


def _compute_crop_coordinates(i: Var, old: Var, new: Var, r: _ResizedAxis) -> Var:
    start, end = r.roi
    coordinates = start * (old - 1) + i * (end - start) * (old - 1) / a.maximum(new - 1, 1)
    return a.where(new > 1, coordinates, 0.5 * (start + end) * (old - 1))


def _divide_exactly(x: Var, y: Var) -> Var:
    return add_fusion_barrier(add_fusion_barrier(x) / add_fusion_barrier(y))


#: Maps output indices to input coordinates, in ONNX Runtime's order of operations so ties agree.
_COORDINATE_TRANSFORMS: dict[str, Callable[[Var, Var, Var, _ResizedAxis], Var]] = {
    "half_pixel": lambda i, old, new, r: _divide_exactly(i + 0.5, r.scale) - 0.5,
    "pytorch_half_pixel": lambda i, old, new, r: (
        (_divide_exactly(i + 0.5, r.scale) - 0.5) * (new > 1)
    ),
    "half_pixel_symmetric": lambda i, old, new, r: (
        add_fusion_barrier(
            add_fusion_barrier(
                old / 2 * add_fusion_barrier(1 - _divide_exactly(new, r.scale * old))
            )
            + _divide_exactly(i + 0.5, r.scale)
        )
        - 0.5
    ),
    "align_corners": lambda i, old, new, r: _divide_exactly(i * (old - 1), a.maximum(new - 1, 1)),
    "asymmetric": lambda i, old, new, r: _divide_exactly(i, r.scale),
    "tf_half_pixel_for_nn": lambda i, old, new, r: _divide_exactly(i + 0.5, r.scale),
    "tf_crop_and_resize": _compute_crop_coordinates,
}
_NEAREST_MODES: dict[str, Callable[[Var, Var], Var]] = {
    "round_prefer_floor": lambda x, scale: a.ceil(x - 0.5),
    "round_prefer_ceil": lambda x, scale: a.floor(x + 0.5),
    "floor": lambda x, scale: a.floor(x),
    "ceil": lambda x, scale: a.ceil(x),
    "before opset 11": lambda x, scale: a.where(scale < 1, a.ceil(x), a.floor(x)),
}


def _resolve_scales(
    shape: list[DimValue], axes: list[int], scales: OnnxValue
) -> list[_ResizedAxis]:
    require(
        scales.dims == (len(axes),), f"scales must have shape ({len(axes)},), got {scales.dims}"
    )
    resized = []
    for i, axis in enumerate(axes):
        old, scale = shape[axis], scales.var[i : i + 1]
        if scale.value is not None and scale.value.item().is_integer():
            factor = int(scale.value.item())
            resized.append(_ResizedAxis(axis, old, old * factor, scale, True, factor))
            continue
        exact = _cast_to_float(old) * scale
        new: DimValue = exact.astype(INT32)
        new = new if new.value is None else new.value.item()
        is_ratio = is_static([old, new]) and old * _get_constant_scalar(scale) == new
        resized.append(_ResizedAxis(axis, old, new, scale, is_ratio))
    return resized


def _get_constant_scalar(x: Var) -> Any:
    return None if x.value is None else x.value.item()


def _resolve_target_dims(
    shape: list[DimValue], axes: list[int], target_dims: list[DimValue], policy: str
) -> list[_ResizedAxis]:
    require_choice("keep_aspect_ratio_policy", policy, "stretch", "not_larger", "not_smaller")
    rows = list(zip(axes, [shape[axis] for axis in axes], target_dims, strict=True))
    if policy != "stretch":
        ratios = [_cast_to_float(new) / _cast_to_float(old) for _, old, new in rows]
        scale = functools.reduce(a.minimum if policy == "not_larger" else a.maximum, ratios)
        rounded = [a.round(scale * _cast_to_float(old)).astype(INT32) for _, old, _ in rows]
        return [_ResizedAxis(i, old, new, scale, False) for (i, old, _), new in zip(rows, rounded)]
    resized = []
    for axis, old, new in rows:
        ratio = get_symbolic_dim(new) // get_symbolic_dim(old) if get_symbolic_dim(old) != 0 else 1
        factor = (
            ratio
            if isinstance(ratio, int) and get_symbolic_dim(old) * ratio == get_symbolic_dim(new)
            else None
        )
        resized.append(
            _ResizedAxis(axis, old, new, _cast_to_float(new) / _cast_to_float(old), True, factor)
        )
    return resized


@register_converter("Resize", "Upsample")
def convert_resize(
    node: NodeContext,
    x: OnnxValue,
    *inputs: OnnxValue | None,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
    scales: Sequence[float] = (),
) -> Var:
    coordinate_mode = coordinate_transformation_mode
    if node.op_type == "Upsample" or node.opset < 11:
        inputs = (None, inputs[0] if inputs else wrap_constant(scales, "float32"))
        coordinate_mode, nearest_mode = "asymmetric", "before opset 11"
    require_choice("mode", mode, "nearest", "linear", "cubic")
    require_choice("coordinate_transformation_mode", coordinate_mode, *_COORDINATE_TRANSFORMS)
    require_choice("nearest_mode", nearest_mode, *_NEAREST_MODES)
    roi, factors, target_dims = (
        v if v and 0 not in v.dims else None for v in (*inputs, None, None)[:3]
    )
    resized_axes = [check_axis(i, x.rank) for i in axes or range(x.rank)]
    if target_dims is not None:
        resized = _resolve_target_dims(
            node.read_shape(x), resized_axes, target_dims.get_entries(), keep_aspect_ratio_policy
        )
    else:
        require(factors, "input 'scales' or input 'sizes' is required, got neither")
        resized = _resolve_scales(node.read_shape(x), resized_axes, factors)  # type: ignore[arg-type]
    if coordinate_mode == "tf_crop_and_resize" and roi is not None:
        for i, r in enumerate(resized):
            r.roi = roi.var[i], roi.var[i + len(resized)]
    else:
        resized = [r for r in resized if r.factor != 1]

    y = x.stored if mode == "nearest" else x.var.astype(FLOAT32)
    if not resized:
        return x.stored
    if mode == "nearest" and _is_repetition(resized, coordinate_mode, nearest_mode):
        return _repeat_elements(y, resized)
    if mode == "linear" and not antialias and _is_bilinear(y, resized, coordinate_mode):
        y = interpolate(y, _get_output_shape(y, resized)[2:], mode="bilinear")
        resized = []
    in_bounds: list[Var] = []
    for r in resized:
        old = _cast_to_float(r.old)
        source = _COORDINATE_TRANSFORMS[coordinate_mode](
            create_iota(r.new).astype(FLOAT32), old, _cast_to_float(r.new), r
        )
        source = (
            a.where(a.equal(r.scale, 1), create_iota(r.new), source)
            if "_nn" in coordinate_mode
            else source
        )
        in_bounds.append(align_to_axis((source >= 0) & (source <= old - 1), r.axis, x.rank))
        if mode == "nearest":
            nearest = clamp_values(
                _NEAREST_MODES[nearest_mode](add_fusion_barrier(source), r.scale), 0, old - 1
            )
            y = take(y, nearest.astype(INT32), r.axis)
        else:
            cubic = cubic_coeff_a if mode == "cubic" else None
            y = _interpolate_axis(y, r, source, cubic, bool(antialias), bool(exclude_outside))
    if coordinate_mode == "tf_crop_and_resize":
        y = a.where(functools.reduce(a.logical_and, in_bounds), y, extrapolation_value)
    if mode != "nearest" and not x.is_float:
        y = clamp_values(round_to_even(y), *get_storage_dtype(x.dtype).bounds).astype(INT32)
    return y


def _get_output_shape(x: Var, resized: list[_ResizedAxis]) -> list[DimValue]:
    new = {r.axis: r.new for r in resized}
    return [new.get(axis, dim) for axis, dim in enumerate(get_shape(x))]


def _is_repetition(resized: list[_ResizedAxis], coordinate_mode: str, nearest_mode: str) -> bool:
    """Return whether the resize only repeats each element."""
    floors = coordinate_mode == "asymmetric" and nearest_mode in ("floor", "before opset 11")
    centred = coordinate_mode in ("half_pixel", "half_pixel_symmetric") and "round" in nearest_mode
    return (floors or centred) and all(r.factor for r in resized)


def _repeat_elements(x: Var, resized: list[_ResizedAxis]) -> Var:
    # MegEngine divides by the scale in floats, which is exact for powers of two.
    if _is_image(x, resized) and all(r.factor in (2, 4, 8, 16, 32) for r in resized):
        return interpolate(x, _get_output_shape(x, resized)[2:], mode="nearest")
    for r in resized:
        shape = get_shape(x)
        x = broadcast_to(expand_dims(x, r.axis + 1), replace_dim(shape, r.axis, r.old, r.factor))
        x = reshape(x, replace_dim(shape, r.axis, r.new))
    return x


def _is_image(x: Var, resized: list[_ResizedAxis]) -> bool:
    return x.dtype == FLOAT32 and x.ndim == 4 and all(r.axis >= 2 for r in resized)


def _is_bilinear(x: Var, resized: list[_ResizedAxis], coordinate_mode: str) -> bool:
    if coordinate_mode == "pytorch_half_pixel":  # differs only for an output of length 1
        centred = all(r.factor or (isinstance(r.new, int) and r.new > 1) for r in resized)
    else:
        centred = coordinate_mode in ("half_pixel", "half_pixel_symmetric")
    return centred and _is_image(x, resized) and all(r.is_ratio for r in resized)


def _compute_cubic_weight(distance: Var, slope: float) -> Var:
    near = ((slope + 2) * distance - (slope + 3)) * distance * distance + 1
    far = ((distance - 5) * distance + 8) * distance * slope - 4 * slope
    return a.where(distance <= 1, near, a.elemwise("COND_LT_MOV", distance, 2, far))


def _interpolate_axis(
    x: Var,
    r: _ResizedAxis,
    source: Var,
    cubic: float | None,
    antialias: bool,
    exclude_outside: bool,
) -> Var:
    """Interpolate along one axis, as a weighted sum around each coordinate in `source`."""
    require_supported_rank(x.ndim + 1)  # the taps add an axis
    radius: DimValue = 1 if cubic is None else 2
    filter_scale: Any = 1.0
    if antialias:
        filter_scale = a.minimum(r.scale, 1)
        radius = a.ceil(radius / filter_scale).astype(INT32)
        radius = radius if radius.value is None else radius.value.item()
    # The tables are (tap, output).
    taps = a.floor(source) + (create_iota(2 * radius, 0, 2) - (radius - 1))
    distance = abs(taps - source) * filter_scale
    weights = (
        a.maximum(1 - distance, 0) if cubic is None else _compute_cubic_weight(distance, cubic)
    )
    clamped_taps = clamp_values(taps, 0, _cast_to_float(r.old) - 1)
    if exclude_outside:
        weights = weights * a.elemwise("EQ", taps, clamped_taps)
    if exclude_outside or antialias:
        weights = weights / reduce.sum(weights, 0, True)
    index = clamped_taps.astype(INT32)
    if not isinstance(radius, int) or radius > 2:
        broadcast_weights = expand_dims(weights, range(2, x.ndim - r.axis + 1))
        return reduce.sum(take(x, index, r.axis) * broadcast_weights, r.axis)
    terms = [
        take(x, index[i], r.axis) * align_to_axis(weights[i], r.axis, x.ndim)
        for i in range(2 * radius)
    ]
    return functools.reduce(a.add, terms)
