"""Constant, replicate and reflect padding."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mgekit import params
from mgekit.dtypes import BOOL, UINT8, Array
from mgekit.errors import GraphError
from mgekit.graph.nodes import Operator, Var, apply
from mgekit.graph.registry import Rules, register
from mgekit.graph.shapes import Shape, Symbol, unify_shapes
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Value
from mgekit.operators.core.arithmetic import clip
from mgekit.operators.core.ranges import arange
from mgekit.operators.core.shape import full, get_dim_vars, shape_of, zeros
from mgekit.operators.core.tensors import VarLike, as_var
from mgekit.operators.indexing.getitem import take
from mgekit.operators.indexing.selection import cast_fill_value
from mgekit.operators.indexing.slicing import IndexItem, apply_index_operator

__all__ = ["pad"]

_MODES = {"CONSTANT": "constant", "REPLICATE": "edge", "REFLECT": "reflect"}


def pad(x: VarLike, pad_width: Any, mode: str = "constant", constant_value: float = 0) -> Var:
    """`x` with a border around it.

    Args:
        x: The tensor.
        pad_width: One width, or a (before, after) pair for each axis from the first. A width may be
            a `Var`.
        mode: "constant", "replicate" (or "edge") or "reflect".
        constant_value: The border's value. For a quantized tensor it is the stored integer.
    """
    x, name = as_var(x), "REPLICATE" if mode == "edge" else str(mode).upper()
    if name not in _MODES:
        raise GraphError(f"mode must be constant, replicate or reflect, got {mode!r}")
    if x.dtype == BOOL:  # which MegEngine does not pad
        return pad(x.astype(UINT8), pad_width, mode, bool(constant_value)).astype(BOOL)
    is_sequence = isinstance(pad_width, Sequence | np.ndarray)
    pairs = list(pad_width) if is_sequence else [(pad_width, pad_width)] * x.ndim
    is_valid = all(isinstance(pair, Sequence | np.ndarray) and len(pair) == 2 for pair in pairs)
    if not is_valid or len(pairs) > x.ndim:
        raise GraphError(
            "pad_width must be an integer or at most one (before, after) pair for each axis of "
            f"{x!r}, "
            f"got {pad_width}"
        )
    static_widths = [width for pair in pairs for width in pair if not isinstance(width, Var)]
    is_valid = all(isinstance(width, int | np.integer) and width >= 0 for width in static_widths)
    if not is_valid:
        raise GraphError(f"pad_width must contain non-negative integers, got {pad_width}")
    if len(static_widths) < 2 * len(pairs):
        return _pad_by_variables(x, pairs, name, constant_value)
    fields: dict[str, Any] = {"padding_val": float(constant_value), "padding_mode": name}
    for axis, (before, after) in enumerate(pairs):
        fields |= {f"front_offset_dim{axis}": int(before), f"back_offset_dim{axis}": int(after)}
    return apply("Padding", [x], params.Padding(**fields)) if any(static_widths) else x


def _pad_by_variables(x: Var, pairs: Sequence[Any], mode: str, value: float) -> Var:
    if mode == "CONSTANT":
        dims = get_dim_vars(x)
        shape = [size + before + after for size, (before, after) in zip(dims, pairs)]
        blank = full(shape + dims[len(pairs) :], value, x.dtype)
        return apply_index_operator("SetSubtensor", [blank, x], _create_interior_items(x, pairs))
    for axis, (before, after) in enumerate(pairs):
        x = take(x, _compute_source_indices(shape_of(x, axis), before, after, mode), axis)
    return x


def _create_interior_items(x: Var, pairs: Sequence[Any]) -> list[IndexItem[VarLike]]:
    """Return the slices of the padded tensor that contain `x`."""
    return [IndexItem(i, before, shape_of(x, i) + before) for i, (before, _) in enumerate(pairs)]


def _compute_source_indices(size: Var, before: VarLike, after: VarLike, mode: str) -> Var:
    """Return the source index of each element along a padded axis."""
    indices, last = arange(size + before + after) - before, size - 1
    return clip(indices, 0, last) if mode == "REPLICATE" else last - abs(last - abs(indices))


def _get_pad_widths(op: Operator) -> list[tuple[int, int]]:
    return [
        (getattr(op.param, f"front_offset_dim{i}"), getattr(op.param, f"back_offset_dim{i}"))
        for i in range(op.inputs[0].ndim)
    ]


def _infer_padded_shape(op: Operator, x: Var) -> Shape:
    mode = op.param.padding_mode
    for size, pair in zip(x.dims, _get_pad_widths(op), strict=True):
        if mode != "CONSTANT" and any(pair) and not isinstance(size, Symbol):
            minimum_size = max(pair) + 1 if mode == "REFLECT" else 1
            if size < minimum_size:
                raise GraphError(
                    f"{mode.lower()} padding by {max(pair)} requires a dimension of at least "
                    f"{minimum_size}, got {size}"
                )
    return tuple(
        size + (before + after) for size, (before, after) in zip(x.dims, _get_pad_widths(op))
    )


@register()
class Padding(Rules):
    infers_values = True
    propagates_error = True

    def shapes(self, op: Operator, x: Var) -> Shape:
        return _infer_padded_shape(op, x)

    def kernel(self, op: Operator, x: Array) -> Any:
        mode: Any = _MODES[op.param.padding_mode]
        if mode != "constant":
            return np.pad(x, _get_pad_widths(op), mode)
        value = cast_fill_value(op.param.padding_val, op.output).astype(x.dtype)
        return np.pad(x, _get_pad_widths(op), constant_values=value)

    def gradient(self, op: Operator, dy: Var) -> Var:
        return apply("PaddingBackward", [dy, op.inputs[0]], op.param)

    def lower(self, op: Operator, g: Emitter, x: Value) -> Value:
        mode, value = (
            _MODES[op.param.padding_mode],
            cast_fill_value(op.param.padding_val, op.output),
        )
        pads = [width for side in zip(*_get_pad_widths(op)) for width in side]
        if mode != "constant":
            return g.op("Pad", x, pads, mode=mode)
        return g.op("Pad", x, pads, value if value else None)


@register()
class PaddingBackward(Rules):
    def shapes(self, op: Operator, dy: Var, x: Var) -> Shape:
        unify_shapes(dy.dims, _infer_padded_shape(op, x), "the shapes of dy and the forward output")
        return x.dims

    def decompose(self, op: Operator, dy: Var, x: Var) -> Var:
        mode = op.param.padding_mode
        for axis, (before, after) in enumerate(_get_pad_widths(op)):
            if not before + after:
                continue
            dims = get_dim_vars(dy)
            dims[axis] = shape_of(x, axis)
            if mode == "CONSTANT":
                dy = apply_index_operator(
                    "Subtensor", [dy], [IndexItem(axis, before, -after or None)]
                )
            else:
                item = IndexItem(axis, idx=_compute_source_indices(dims[axis], before, after, mode))
                dy = apply_index_operator(
                    "IndexingIncrMultiAxisVec", [zeros(dims, dy.dtype), dy], [item]
                )
        return dy
