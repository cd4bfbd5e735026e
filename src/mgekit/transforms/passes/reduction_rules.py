"""Rules that fuse decomposed reductions into Softmax, LayerNorm, mean and global pooling."""

from typing import Any

import numpy as np

from mgekit import params
from mgekit.dtypes import FLOAT32
from mgekit.graph.nodes import Operator, Var, apply
from mgekit.graph.shapes import check_axis
from mgekit.operators.core.tensors import constant
from mgekit.operators.nn.pooling import adaptive_avg_pool2d
from mgekit.transforms.passes.pattern_matching import (
    RewriteScope,
    declare_rule,
    get_scalar_value,
    mark_inexact,
    match_constant_operand,
    match_pattern,
)
from mgekit.transforms.passes.view_rules import build_reshape


def _is_reduction(var: Var, mode: str, axis: int) -> bool:
    param = var.owner.param
    has_mode = param.mode == mode and param.data_type == "DEFAULT"
    return has_mode and check_axis(param.axis, var.ndim) == axis


_EXPONENTIALS = ("=", "exp", ("EXP", ("SUB", "x", ("=", "max", ("Reduce", "x")))))
_SOFTMAX = ("TRUE_DIV", _EXPONENTIALS, ("=", "sum", ("Reduce", "exp")))


@declare_rule("TRUE_DIV")
@mark_inexact
def fuse_softmax(op: Operator, scope: RewriteScope) -> Var | None:
    bindings = match_pattern(op, _SOFTMAX)
    if not bindings:
        return None
    axis = check_axis(bindings["max"].owner.param.axis, op.output.ndim)
    if not (
        _is_reduction(bindings["max"], "MAX", axis) and _is_reduction(bindings["sum"], "SUM", axis)
    ):
        return None
    return apply("Softmax", [bindings["x"]], params.Softmax(axis))


@declare_rule("TRUE_DIV", "MUL")
def fuse_reduce_mean(op: Operator, scope: RewriteScope) -> Var | None:
    """Match a sum divided by its element count."""
    pair = match_constant_operand(op)
    if not pair or not scope.is_single_use(pair[0], "Reduce") or len(pair[0].owner.inputs) != 1:
        return None
    if scope.exact and op.param.mode == "MUL":  # a mean divides, which rounds differently
        return None
    total, factor = pair[0], get_scalar_value(pair[1])
    (x,), axis = total.owner.inputs, check_axis(total.owner.param.axis, total.ndim)
    count = x.dims[axis]
    if not (
        x.dtype.is_float and _is_reduction(total, "SUM", axis) and isinstance(count, int) and count
    ):
        return None
    expected = count if op.param.mode == "TRUE_DIV" else np.float32(1 / count)
    is_mean = factor == expected and total.dims == op.output.dims
    return apply("Reduce", [x], params.Reduce("MEAN", axis)) if is_mean else None


@declare_rule("Reduce")
@mark_inexact
def fuse_global_average_pool(op: Operator, scope: RewriteScope) -> Var | None:
    """Match a mean over one spatial axis followed by a mean over the other."""
    first_mean = op.inputs[0]
    if scope.is_single_use(first_mean, "AxisAddRemove", "Reshape"):
        first_mean = first_mean.owner.inputs[0]
    if (
        not scope.is_single_use(first_mean, "Reduce")
        or len(op.inputs + first_mean.owner.inputs) != 2
    ):
        return None
    (x,), y = first_mean.owner.inputs, op.output
    if x.dtype != FLOAT32 or x.shape is None or x.ndim != 4 or x.dims[:2] != op.inputs[0].dims[:2]:
        return None
    first = next((axis for axis in (2, 3) if _is_reduction(first_mean, "MEAN", axis)), None)
    if first is None or y.ndim < 3 or set(y.dims[2:]) != {1} or y.dims[:2] != x.dims[:2]:
        return None
    if not any(_is_reduction(y, "MEAN", axis) for axis in range(2, y.ndim)):
        return None
    return build_reshape(adaptive_avg_pool2d(x, 1), y.dims, scope)


def _create_square_patterns(x: Any) -> list[Any]:
    return [("MUL", x, x), ("POW", x, 2)]


_CENTERED = ("SUB", "x", ("=", "mean", ("Reduce", "x")))
_VARIANCE = [
    ("=", "second", ("Reduce", _create_square_patterns(("SUB", "x", "mean")))),
    (
        "SUB",
        ("=", "second", ("Reduce", _create_square_patterns("x"))),
        _create_square_patterns("mean"),
    ),
]
_VARIANCE_PLUS_EPS = ("ADD", _VARIANCE, "#eps")
_LAYER_NORM = [
    ("TRUE_DIV", _CENTERED, [("SQRT", _VARIANCE_PLUS_EPS), ("POW", _VARIANCE_PLUS_EPS, 0.5)]),
    ("MUL", _CENTERED, ("POW", _VARIANCE_PLUS_EPS, -0.5)),
]


@declare_rule("TRUE_DIV", "MUL")
@mark_inexact
def fuse_layer_norm(op: Operator, scope: RewriteScope) -> Var | None:
    bindings = match_pattern(op, _LAYER_NORM)
    if not bindings:
        return None
    x, eps = bindings["x"], get_scalar_value(bindings["#eps"])
    feature_count = x.dims[-1]
    has_means = all(
        _is_reduction(bindings[name], "MEAN", x.ndim - 1) for name in ("mean", "second")
    )
    if (
        not has_means
        or not isinstance(feature_count, int)
        or x.dims != op.output.dims
        or x.ndim < 2
    ):
        return None
    weight, bias = (constant(np.full(feature_count, value), x.dtype) for value in (1, 0))
    return apply(
        "LayerNorm", [x, weight, bias], params.LayerNorm(True, eps or 0.0, 1, feature_count)
    )


@declare_rule("MUL", "ADD")
@mark_inexact
def fold_affine_into_layer_norm(op: Operator, scope: RewriteScope) -> Var | None:
    """Fold a per-feature scale or shift into the weight and bias of a LayerNorm."""
    pair = match_constant_operand(op)
    if not pair or not scope.is_single_use(pair[0], "LayerNorm") or pair[0].index:
        return None
    norm, coefficients = pair[0].owner, pair[1]
    if (
        len(norm.inputs) != 3
        or norm.param.normalized_dim != 1
        or norm.output.dims != op.output.dims
    ):
        return None
    x, weight, bias = norm.inputs
    if not (weight.is_known and bias.is_known and weight.ndim == 1) or set(
        coefficients.dims[:-1]
    ) - {1}:
        return None
    coefficients = coefficients.reshape(-1)
    affine = (
        [weight * coefficients, bias * coefficients]
        if op.param.mode == "MUL"
        else [weight, bias + coefficients]
    )
    return norm.copy([x, *affine]).output
