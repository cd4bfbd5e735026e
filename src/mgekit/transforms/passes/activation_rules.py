"""Rules that fuse decomposed activation functions, so that back ends can recognize them."""

import math
from typing import Any

from mgekit.graph.nodes import Operator, Var
from mgekit.operators.core import arithmetic as a
from mgekit.transforms.passes.pattern_matching import (
    RewriteScope,
    declare_rule,
    get_scalar_value,
    mark_inexact,
    match_pattern,
)


def _create_division_patterns(x: Any, divisor: float) -> list[Any]:
    """The two forms of `x / divisor`."""
    return [("TRUE_DIV", x, divisor), ("MUL", x, 1 / divisor)]


def _create_product_patterns(x: Any, y: Any, z: Any) -> list[Any]:
    """The three associations of `x * y * z`."""
    return [("MUL", ("MUL", x, y), z), ("MUL", ("MUL", x, z), y), ("MUL", ("MUL", y, z), x)]


_CLIP = [
    ("MIN", [("MAX", "x", "#low"), ("RELU", "x")], "#high"),
    ("MAX", ("MIN", "x", "#high"), "#low"),
    ("RELU", ("MIN", "x", "#high")),
]
_PRELU = ("ADD", ("RELU", "x"), ("MUL", ("MIN", "x", 0), "slope"))
_SHIFTED_RELU6 = ("CLIP", ("ADD", "x", 3), 0, 6)
_HARD_SIGMOID = _create_division_patterns(_SHIFTED_RELU6, 6)
_HARD_SWISH = [
    ("MUL", "x", ("HSIGMOID", "x")),
    *_create_division_patterns(("MUL", "x", _SHIFTED_RELU6), 6),
]
_HARD_SIGMOID_AFTER_BIAS = _create_division_patterns(
    ("CLIP", ("=", "x", ("ConvBias", "in", "weight", "bias")), 0, 6), 6
)
_ERF_PLUS_ONE = ("ADD", ("ERF", _create_division_patterns("x", math.sqrt(2))), 1)
_GELU = _create_product_patterns("x", _ERF_PLUS_ONE, 0.5)


def _match_activation(op: Operator, pattern: Any) -> dict[str, Var] | None:
    """The bindings of `pattern`, if `op` is a float function of "x" that preserves its shape."""
    bindings = match_pattern(op, pattern) if op.output.dtype.is_float else None
    # A constant of a higher rank would have added axes.
    return bindings if bindings and bindings["x"].optional_dims == op.output.optional_dims else None


@declare_rule("MAX")
def fuse_relu(op: Operator, scope: RewriteScope) -> Var | None:
    bindings = _match_activation(op, ("MAX", "x", 0))
    return a.relu(bindings["x"]) if bindings else None


@declare_rule("MIN", "MAX", "RELU")
def fuse_clip(op: Operator, scope: RewriteScope) -> Var | None:
    bindings = _match_activation(op, _CLIP)
    if not bindings:
        return None
    low = get_scalar_value(bindings["#low"]) if "#low" in bindings else 0.0
    high = get_scalar_value(bindings["#high"])
    assert low is not None and high is not None
    return a.clip(bindings["x"], low, high) if low <= high else None


@declare_rule("ADD")
def fuse_prelu(op: Operator, scope: RewriteScope) -> Var | None:
    bindings = _match_activation(op, _PRELU)
    if not bindings or not bindings["slope"].is_known:
        return None
    return a.prelu(bindings["x"], bindings["slope"])


@declare_rule("TRUE_DIV", "MUL")
@mark_inexact
def fuse_hard_sigmoid(op: Operator, scope: RewriteScope) -> Var | None:
    bindings = _match_activation(op, _HARD_SIGMOID)
    return a.hsigmoid(bindings["x"]) if bindings else None


@declare_rule("TRUE_DIV", "MUL")
@mark_inexact
def fuse_hard_swish(op: Operator, scope: RewriteScope) -> Var | None:
    bindings = _match_activation(op, _HARD_SWISH)
    return a.hswish(bindings["x"]) if bindings else None


@declare_rule("TRUE_DIV", "MUL")
@mark_inexact
def fuse_hard_sigmoid_after_bias(op: Operator, scope: RewriteScope) -> Var | None:
    """Match a hard sigmoid whose `+ 3` is already folded into a convolution's bias."""
    bindings = _match_activation(op, _HARD_SIGMOID_AFTER_BIAS)
    return a.hsigmoid(bindings["x"] - 3) if bindings else None


@declare_rule("MUL")
@mark_inexact
def fuse_gelu(op: Operator, scope: RewriteScope) -> Var | None:
    bindings = _match_activation(op, _GELU)
    return a.gelu(bindings["x"]) if bindings else None


@declare_rule("HSIGMOID", "H_SWISH")
def decompose_exact_hard_activation(op: Operator, scope: RewriteScope) -> Var | None:
    """ONNX's HardSigmoid and HardSwish multiply by a rounded 1/6, but MegEngine divides by 6."""
    if not scope.exact:
        return None
    x = a.widen(op.inputs[0])
    gate = a.clip(x + 3, 0, 6) / 6
    return (gate if op.param.mode == "HSIGMOID" else x * gate).astype(op.output.dtype)
