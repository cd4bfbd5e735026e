"""LayerNorm, GeneralNorm, GroupNorm and InstanceNorm: one computation over different axes.

The inputs are `x` and, if the param sets `affine`, a weight and a bias. The outputs are `y`, the
mean, and either the variance (GroupNorm and InstanceNorm) or 1 / sqrt(variance + eps). The backward
operators take those statistics as inputs.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mgekit import params
from mgekit.dtypes import FLOAT32, DType
from mgekit.errors import GraphError
from mgekit.graph.nodes import Operator, Var, apply
from mgekit.graph.registry import Rules, register
from mgekit.graph.shapes import (
    Shape,
    is_static,
    multiply_dims,
    to_static_shape,
    unify_dims,
    unify_shapes,
)
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Value
from mgekit.operators.core import reduce
from mgekit.operators.core.arithmetic import promote_operands, sqrt
from mgekit.operators.core.checks import (
    check_choice,
    check_divisible,
    check_dtype,
    check_input_count,
    check_min_rank,
    check_positive,
    check_rank,
    get_float_dtype,
)
from mgekit.operators.core.shape import (
    expand_dims,
    flatten,
    get_dim_vars,
    ones_like,
    reshape,
    shape_of,
    squeeze,
    zeros_like,
)
from mgekit.operators.core.tensors import VarLike, as_var

__all__ = ["group_norm", "instance_norm", "layer_norm"]


def layer_norm(
    x: VarLike,
    normalized_shape: int | Sequence[int],
    affine: bool = True,
    weight: VarLike = None,
    bias: VarLike = None,
    eps: float = 1e-5,
) -> Var:
    """Normalize over the last axes, whose dimensions are `normalized_shape`.

    Args:
        x: The tensor.
        normalized_shape: The dimensions of those axes.
        affine: Whether `weight` and `bias` apply.
        weight: Multiplies the normalized values.
        bias: Added afterwards.
        eps: Added to the variance.
    """
    x, *weights = _prepare_operands(x, affine, weight, bias)
    dims = tuple(np.atleast_1d(normalized_shape).tolist())
    unify_shapes(x.dims[-len(dims) :], dims, "the last dimensions of x and normalized_shape")
    param = params.LayerNorm(bool(weights), eps, len(dims), math.prod(dims))
    if len(dims) == x.ndim:  # MegEngine needs an axis that is not normalized
        return squeeze(apply("LayerNorm", [expand_dims(x, 0), *weights], param), 0)
    return apply("LayerNorm", [x, *weights], param)


def group_norm(
    x: VarLike,
    num_groups: int,
    affine: bool = True,
    weight: VarLike = None,
    bias: VarLike = None,
    eps: float = 1e-5,
) -> Var:
    """Normalize each sample's groups of channels, on axis 1. Weight and bias are per channel.

    Args:
        x: The tensor.
        num_groups: The number of channel groups.
        affine: Whether `weight` and `bias` apply.
        weight: Multiplies the normalized values.
        bias: Added afterwards.
        eps: Added to the variance.
    """
    return _apply_channel_norm(
        "GroupNorm", _prepare_operands(x, affine, weight, bias), num_groups, eps
    )


def instance_norm(
    x: VarLike, affine: bool = True, weight: VarLike = None, bias: VarLike = None, eps: float = 1e-5
) -> Var:
    """Normalize each channel, on axis 1, of each sample.

    Args:
        x: The tensor.
        affine: Whether `weight` and `bias` apply.
        weight: Multiplies the normalized values.
        bias: Added afterwards.
        eps: Added to the variance.
    """
    return _apply_channel_norm("InstanceNorm", _prepare_operands(x, affine, weight, bias), 1, eps)


def _prepare_operands(x: VarLike, affine: bool, weight: VarLike, bias: VarLike) -> list[Var]:
    if not isinstance(affine, bool):
        raise GraphError(
            "affine must be True or False and precedes weight and bias, "
            f"got {type(affine).__name__}"
        )
    (x,) = promote_operands(x, floating=True)
    if not affine or (weight is None and bias is None):
        return [x]
    weight = ones_like(bias) if weight is None else as_var(weight)
    bias = zeros_like(weight) if bias is None else as_var(bias)
    return [x, weight.astype(x.dtype), bias.astype(x.dtype)]


def _apply_channel_norm(type: str, operands: list[Var], groups: int, eps: float) -> Var:
    x, *weights = operands
    check_min_rank("x", x, 2)
    y = apply(type, [reshape_to_nchw(x), *weights], params.GroupNorm(bool(weights), eps, groups))
    return y if x.ndim == 4 else reshape(y, shape_of(x))


def reshape_to_nchw(x: Var) -> Var:
    """Reshape (N, C, ...) to rank 4, the only rank at which MegEngine normalizes channels."""
    return flatten(x, 3) if x.ndim > 4 else expand_dims(x, range(x.ndim, 4))


class _NormAxes(NamedTuple):
    """The role of each axis of `split_groups(x)` in one type of normalization."""

    normalized: range
    weighted: range
    groups: int = 0  # if the channels are first split into that many groups
    saves_variance: bool = False

    @staticmethod
    def from_operator(op: Operator, x: Var) -> _NormAxes:
        p = op.param
        if op.type.startswith("LayerNorm"):
            if not 0 < p.normalized_dim <= x.ndim:
                raise GraphError(
                    f"normalized_dim must be from 1 to the rank {x.ndim}, got {p.normalized_dim}"
                )
            axes = range(x.ndim - p.normalized_dim, x.ndim)
            unify_dims(
                multiply_dims(x.dims[axes.start :]),
                p.normalized_size,
                "the element count of the normalized axes and normalized_size",
            )
            return _NormAxes(axes, axes)
        if op.type.startswith("GeneralNorm"):
            axes = range(p.axis_start, p.axis_end)
            if not axes.start < axes.stop <= x.ndim:
                raise GraphError(
                    f"axis_start < axis_end <= {x.ndim} is required, "
                    f"got {axes.start} and {axes.stop}"
                )
            return _NormAxes(axes, axes)
        check_rank("x", x, 4)
        check_choice("format", p.format, "NCHW")
        if op.type.startswith("InstanceNorm"):
            return _NormAxes(range(2, 4), range(1, 2), saves_variance=True)
        check_positive("group", p.group)
        check_divisible("the channel count", x.dims[1], p.group)
        return _NormAxes(range(2, 5), range(1, 3), p.group, saves_variance=True)

    def infer_statistic_shape(self, x: Var) -> Shape:
        if self.groups:
            return (x.dims[0], self.groups)
        return x.dims[: self.normalized.start] + x.dims[self.normalized.stop :] or (1,)

    def check_weight(self, x: Var, weight: Var) -> None:
        if self.saves_variance:  # any shape with one value for each channel is valid
            unify_dims(
                multiply_dims(weight.dims),
                x.dims[1],
                "the weight's element count and the channel count",
            )
        else:
            dims = x.dims[self.weighted.start : self.weighted.stop]
            unify_shapes(weight.dims, dims, "the weight's shape and the normalized dimensions")

    def split_groups(self, x: Var) -> Var:
        """Cast to float32, and split the channels into groups if there are any."""
        x = x.astype(FLOAT32)
        if not self.groups:
            return x
        n, c, h, w = get_dim_vars(x)
        return reshape(x, [n, self.groups, c // self.groups, h, w])

    def merge_groups(self, y: Var, like: Var) -> Var:
        """The inverse of `split_groups`."""
        return (reshape(y, shape_of(like)) if self.groups else y).astype(like.dtype)

    def broadcast_weight(self, weight: Var, x: Var) -> Var:
        """Reshape a weight or a bias to broadcast against the grouped `x`."""
        dims = [shape_of(x, i) if i in self.weighted else 1 for i in range(x.ndim)]
        return reshape(weight.astype(FLOAT32), dims)

    def broadcast_statistic(self, statistic: Var, x: Var) -> Var:
        if len(self.normalized) == x.ndim:
            return statistic
        return expand_dims(statistic, self.normalized)


class _Norm(Rules):
    def dtypes(self, op: Operator, x: Var, *weights: Var) -> list[DType]:
        check_input_count(op, 3 if op.param.affine else 1)
        return [get_float_dtype(x, *weights), FLOAT32, FLOAT32]

    def shapes(self, op: Operator, x: Var, *weights: Var) -> list[Shape]:
        axes = _NormAxes.from_operator(op, x)
        for weight in weights:
            axes.check_weight(x, weight)
        return [x.dims, axes.infer_statistic_shape(x), axes.infer_statistic_shape(x)]

    def decompose(self, op: Operator, source: Var, *weights: Var) -> list[Var]:
        axes = _NormAxes.from_operator(op, source)
        x = axes.split_groups(source)
        mean = reduce.mean(x, axes.normalized, keepdims=True)
        deviation = x - mean
        variance = reduce.mean(deviation * deviation, axes.normalized, keepdims=True)
        rstd = 1 / sqrt(variance + op.param.eps)
        y = deviation * rstd
        if weights:
            weight, bias = (axes.broadcast_weight(w, x) for w in weights)
            y = y * weight + bias
        statistics = (mean, variance if axes.saves_variance else rstd)
        return [axes.merge_groups(y, source), *(squeeze(s, axes.normalized) for s in statistics)]

    def gradient(self, op: Operator, dy: Var | None, *statistic_gradients: Any) -> list[Var]:
        if op.type != "LayerNorm" or dy is None or statistic_gradients != (None, None):
            return NotImplemented
        inputs = [dy, *op.inputs[:2], *op.outputs[1:]]
        return list(Operator("LayerNormBackward", inputs, op.params).outputs)

    def lower(self, op: Operator, g: Emitter, *values: Value) -> list[Value]:
        y = self.lower_result(op, g, *values)
        if y is NotImplemented:
            return NotImplemented
        # Few graphs use the statistics, and not every back end outputs them: emit them separately.
        if not any(map(g.is_needed, op.outputs[1:])):
            return [y, *(g.placeholder(var.dtype) for var in op.outputs[1:])]
        statistics = self.decompose(op, *op.inputs)[1:]
        return [y, *g.emit(statistics, dict(zip(op.inputs, values)))]

    def lower_result(self, op: Operator, g: Emitter, x: Value, *weights: Value) -> Value:
        raise NotImplementedError


def _lower_full(g: Emitter, value: float, x: Value, dims: Shape, start: int, end: int) -> Value:
    """Emit a tensor filled with `value`, whose shape is `x.shape[start:end]`."""
    if is_static(dims[start:end]):
        return g.const(np.full(to_static_shape(dims[start:end]), value), x.dtype)
    return g.op("Expand", g.const(value, x.dtype), g.op("Shape", x, start=start, end=end))


@register("LayerNorm", "GeneralNorm")
class LayerNorm(_Norm):
    def lower_result(self, op: Operator, g: Emitter, x: Value, *weights: Value) -> Value:
        dims, axes = op.output.dims, _NormAxes.from_operator(op, op.output).normalized
        if axes.stop != len(dims) or 0 in dims:
            return NotImplemented
        weights = weights or (_lower_full(g, 1, x, dims, axes.start, axes.stop),)
        return g.op("LayerNormalization", x, *weights, axis=-len(axes), epsilon=op.param.eps)


@register("GroupNorm", "InstanceNorm")
class GroupNorm(_Norm):
    def lower_result(self, op: Operator, g: Emitter, x: Value, *weights: Value) -> Value:
        dims, groups, eps = (
            op.output.dims,
            _NormAxes.from_operator(op, op.output).groups,
            op.param.eps,
        )
        if 0 in dims:
            return NotImplemented
        if not groups:
            identity_weights = [_lower_full(g, value, x, dims, 1, 2) for value in (1, 0)]
            flat = [g.reshape(weight, [-1]) for weight in weights]
            return g.op("InstanceNormalization", x, *(flat or identity_weights), epsilon=eps)
        # GroupNormalization is missing in opset 17, and changes its meaning in opset 21.
        identity_weights = [g.const(np.full(groups, value), x.dtype) for value in (1, 0)]
        y = g.op(
            "InstanceNormalization",
            g.op("Reshape", x, [0, groups, -1]),
            *identity_weights,
            epsilon=eps,
        )
        y = g.op("Reshape", y, list(dims) if is_static(dims) else g.op("Shape", x))
        if not weights:
            return y
        weight, bias = (g.reshape(w, [-1, 1, 1]) for w in weights)
        return y * weight + bias


def compute_normalization_gradient(
    dy: Var, normalized: Var, rstd: Var, statistic_shape: Var
) -> Var:
    """Return the gradient of `x`, given that of `normalized`, which is `(x - mean) * rstd`."""
    count = (reduce.count_elements(dy) / reduce.prod(statistic_shape)).astype(dy.dtype)
    shift, mean_projection = (
        reduce.reduce_to("SUM", x, statistic_shape) / count for x in (dy, dy * normalized)
    )
    return (dy - shift - normalized * mean_projection) * rstd


@register("LayerNormBackward", "GeneralNormBackward", "GroupNormBackward", "InstanceNormBackward")
class NormBackward(Rules):
    """Maps dy, x, the optional weight and the two statistics to dx, dweight and dbias."""

    def dtypes(self, op: Operator, dy: Var, x: Var, *others: Var) -> list[DType]:
        *weights, mean, dispersion = others
        check_input_count(op, 5 if op.param.affine else 4)
        for statistic in (mean, dispersion):
            check_dtype("the statistics", statistic, FLOAT32)
        return [get_float_dtype(dy, x, *weights)] * (3 if weights else 1)

    def shapes(self, op: Operator, dy: Var, x: Var, *others: Var) -> list[Shape]:
        axes, weights = _NormAxes.from_operator(op, x), others[:-2]
        for weight in weights:
            axes.check_weight(x, weight)
        for statistic in others[-2:]:
            unify_shapes(
                statistic.dims,
                axes.infer_statistic_shape(x),
                "the actual and expected shapes of a statistic",
            )
        return [
            unify_shapes(x.dims, dy.dims, "the shapes of x and dy"),
            *[weight.dims for weight in weights] * 2,
        ]

    def decompose(self, op: Operator, dy: Var, source: Var, *others: Var) -> list[Var]:
        axes = _NormAxes.from_operator(op, source)
        x, dy = axes.split_groups(source), axes.split_groups(dy)
        mean, dispersion = (axes.broadcast_statistic(statistic, x) for statistic in others[-2:])
        rstd = 1 / sqrt(dispersion + op.param.eps) if axes.saves_variance else dispersion
        normalized = (x - mean) * rstd
        weight_gradients = []
        if op.param.affine:
            weight, shared = others[0], [i for i in range(x.ndim) if i not in axes.weighted]
            weight_gradients = [
                reshape(reduce.sum(part, shared), shape_of(weight)).astype(weight.dtype)
                for part in (dy * normalized, dy)
            ]
            dy = dy * axes.broadcast_weight(weight, x)
        dx = compute_normalization_gradient(dy, normalized, rstd, shape_of(mean))
        return [axes.merge_groups(dx, source), *weight_gradients]
