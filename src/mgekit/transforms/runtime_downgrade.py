"""Replacement of the operators that older MegEngine runtimes lack by equivalent older ones."""

import math
from collections.abc import Callable, Sequence

from mgekit import params
from mgekit.errors import UnsupportedError
from mgekit.graph.model import Model
from mgekit.graph.nodes import Operator, Var, apply
from mgekit.graph.rewrite import (
    build_consumer_map,
    decompose_operator,
    rewrite_outputs,
    sort_topologically,
)
from mgekit.operators.control.bodies import transform_recursively
from mgekit.operators.core import arithmetic as a
from mgekit.operators.core import reduce
from mgekit.operators.core.arithmetic import elemwise
from mgekit.operators.core.multi_type import COMPARISONS
from mgekit.operators.core.shape import shape_of

_LARGE = 1e8  # from here on, x * x + 1 is x * x in float32


def _build_log_tail(x: Var) -> Var:
    """The increase of asinh or acosh beyond `_LARGE`, where x * x could overflow."""
    return a.log(a.maximum(x, _LARGE) / _LARGE)


def _build_sign(x: Var) -> Var:
    return elemwise("LT", 0, x) - elemwise("LT", x, 0)


def _build_asinh(x: Var) -> Var:
    magnitude = a.minimum(abs(x), _LARGE)
    result = a.log1p(
        magnitude + magnitude * magnitude / (1 + (magnitude * magnitude + 1) ** 0.5)
    ) + _build_log_tail(abs(x))
    return _build_sign(x) * result + _build_nan_mask(x)


def _build_acosh(x: Var) -> Var:
    above = a.minimum(x, _LARGE) - 1
    return (
        a.log1p(above + above**0.5 * (above + 2) ** 0.5) + _build_log_tail(x) + _build_nan_mask(x)
    )


def _build_nan_mask(x: Var) -> Var:
    """NaN where `x` is NaN and zero elsewhere, since MAX and MIN may drop a NaN."""
    return elemwise("SWITCH_GT0", 1 - elemwise("EQ", x, x), x)


def _build_sinh(x: Var) -> Var:
    exponential = a.expm1(abs(x))
    return _build_sign(x) * (exponential - a.expm1(-abs(x))) / 2


def _build_clip(x: Var, low: Var, high: Var) -> Var:
    clipped = a.minimum(a.maximum(x, low), high)
    if low.value is not None and high.value is not None and (low.value <= high.value).all():
        return clipped
    # If `low` exceeds `high`, CLIP still returns `low` for every x <= low.
    return a.where(x <= low, low, a.minimum(x, high))


#: The modes added after MegEngine 1.7.0. None selects the mode's own decomposition.
_MODES: dict[str, Callable[..., Var] | None] = {
    "SQRT": lambda x: x**0.5 + elemwise("SWITCH_GT0", -x, math.nan),  # -inf ** 0.5 is inf
    "TAN": lambda x: a.sin(x) / a.cos(x),
    "SINH": _build_sinh,
    "COSH": lambda x: a.exp(x - math.log(2)) + a.exp(-x - math.log(2)),
    "ASINH": _build_asinh,
    "ACOSH": _build_acosh,
    "ATANH": lambda x: (a.log1p(x) - a.log1p(-x)) / 2,
    "SOFTPLUS": lambda x: a.log1p(a.exp(-abs(x))) + a.relu(x),
    "SIGN": _build_sign,
    "CLIP": _build_clip,
    "COND_LT_MOV": lambda x, y, z: elemwise("SWITCH_GT0", elemwise("LT", x, y), z),
    "NEQ": a.not_equal,
    "ISNAN": a.isnan,
    "ISINF": a.isinf,
}
_MODES |= dict.fromkeys(["SQUARE", "RELU6", "HSIGMOID", "PRELU", "LOGSIGMOID"])
_MODES |= dict.fromkeys(
    f"{mode}_GRAD" for mode in ("ASINH", "ACOSH", "ATANH", "PRELU", "SOFTPLUS", "RELU6", "HSIGMOID")
)
_NORMS = ("LayerNorm", "GroupNorm", "InstanceNorm", "GeneralNorm")
_DECOMPOSED = (*_NORMS, *(f"{norm}Backward" for norm in _NORMS), "Where", "WhereBackward")


def downgrade_for_older_runtimes(model: Model) -> Model:
    """An equivalent model without the operators and modes that have a converter."""
    return model.apply_mapping(
        dict(zip(model.outputs, transform_recursively(model.outputs, _downgrade_subgraph))),
        is_edit=False,
    )


def _downgrade_subgraph(outputs: Sequence[Var]) -> list[Var]:
    operators = sort_topologically(outputs)
    used = {*build_consumer_map(operators), *outputs}
    if any(op.type == "Dropout" and op.outputs[1] in used for op in operators):
        raise UnsupportedError("older runtimes do not support a Dropout whose mask output is used")
    return rewrite_outputs(outputs, visit=_downgrade_operator)


def _downgrade_operator(op: Operator) -> list[Var] | None:
    results = _build_replacement(op)
    if results is None:
        return None
    return [_copy_name(new.astype(old.dtype), old, op) for new, old in zip(results, op.outputs)]


def _copy_name(new: Var, old: Var, op: Operator) -> Var:
    """`new` with the name of `old`, unless it predates `op` and so has its own name."""
    is_new = new.owner.serial > op.serial and len(new.owner.outputs) == 1 and new.owner.inputs
    return new.owner.copy(names=[old.name]).output if is_new and old.name else new


def _build_replacement(op: Operator) -> list[Var] | None:
    if op.type == "Elemwise" and op.param.mode in _MODES:
        formula = _MODES[op.param.mode]
        if formula is None:
            return decompose_operator(op)
        return [formula(*(a.widen(x) if x.dtype.is_float else x for x in op.inputs))]
    if op.type == "ElemwiseMultiType" and op.param.mode in COMPARISONS:
        return [COMPARISONS[op.param.mode](*op.inputs)]
    if op.type == "Softmax":
        x, axis = a.widen(op.inputs[0]), op.param.axis
        weights = a.exp(x - reduce.max(x, axis, keepdims=True))
        return [weights / reduce.sum(weights, axis, keepdims=True)]
    if op.type == "Dropout":
        x, drop_probability = op.inputs[0], op.param.drop_prob
        noise = apply("UniformRNG", [shape_of(x)], params.UniformRNG(op.param.seed))
        scale = 1 / (1 - drop_probability) if drop_probability < 1 else 0
        return [elemwise("LT", drop_probability, noise) * scale * x, op.outputs[1]]
    return decompose_operator(op) if op.type in _DECOMPOSED else None
