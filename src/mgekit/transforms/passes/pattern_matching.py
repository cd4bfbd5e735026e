"""The declaration of peephole rules, and the pattern matcher that they use."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mgekit.graph.nodes import Operator, Var

_COMMUTATIVE = {"ADD", "MUL", "MAX", "MIN"}


@dataclass(eq=False, repr=False)
class RewriteScope:
    """The context of the operator that a rule is applied to."""

    inputs: Sequence[Var]
    #: The variables with several consumers. Fusing one into a consumer would compute it twice.
    shared: set[Var] = field(default_factory=set)
    #: Whether the operator's output must keep its rounding. See `transforms/exactness.py`.
    exact: bool = False

    def is_single_use(self, var: Var, *op_types: str) -> bool:
        """Whether `var` has one consumer, and its producer has one of these types or modes."""
        return get_type_or_mode(var.owner) in op_types and var not in self.shared


type PeepholeRule = Callable[[Operator, RewriteScope], Var | None]
#: Rules in order, each with the operator types or Elemwise modes that it is tried on.
type RuleSet = dict[PeepholeRule, Sequence[str]]
#: The rules to try in order, by operator type or Elemwise mode.
type RuleTable = Mapping[str, list[PeepholeRule]]


def declare_rule(*root_types: str) -> Callable[[PeepholeRule], PeepholeRule]:
    """Decorator: declare the operator types or Elemwise modes that a rule can match."""

    def set_root_types(function: PeepholeRule) -> PeepholeRule:
        vars(function)["root_types"] = root_types
        return function

    return set_root_types


def create_rule_set(*rules: PeepholeRule) -> RuleSet:
    """Pair each of `rules` with the root types that its decorator declared."""
    return {function: vars(function)["root_types"] for function in rules}


def index_rules(rule_set: RuleSet) -> dict[str, list[PeepholeRule]]:
    """Group the rules by root type, preserving their order."""
    table: dict[str, list[PeepholeRule]] = {}
    for function, root_types in rule_set.items():
        for root_type in root_types:
            table.setdefault(root_type, []).append(function)
    return table


def mark_inexact(function: PeepholeRule) -> PeepholeRule:
    """Decorator: skip this rule for outputs whose rounding must be preserved."""

    @functools.wraps(function)
    def apply_unless_exact(op: Operator, scope: RewriteScope) -> Var | None:
        return None if scope.exact else function(op, scope)

    return apply_unless_exact


def get_type_or_mode(op: Operator) -> str:
    """The mode of an Elemwise, or the type of any other operator."""
    return op.param.mode if op.type == "Elemwise" else op.type


def get_scalar_value(var: Var) -> float | None:
    """The value of a constant with one element."""
    if not var.is_known or var.dtype.is_quantized or any(dim != 1 for dim in var.dims):
        return None
    return float(var.value.reshape(-1)[0].real)  # type: ignore[union-attr]


def match_constant_operand(op: Operator) -> tuple[Var, Var] | None:
    """The operands of `x op constant`, in that order."""
    x, y = op.inputs
    if x.is_known and get_type_or_mode(op) in _COMMUTATIVE:
        x, y = y, x
    return (x, y) if y.is_known and not x.is_known else None


def match_pattern(op: Operator, pattern: Any) -> dict[str, Var] | None:
    """The variables that the names in `pattern` bind to, if the output of `op` matches it.

    A pattern is a name, a number (a constant with approximately that value), a list of
    alternatives, or a tuple of an operator type or mode and the patterns of its inputs.
    `("=", name, pattern)` binds a subpattern. A name that starts with "#" binds a scalar constant.
    """
    return next(_match_variable(op.output, pattern, {}), None)


def _match_variable(var: Var, pattern: Any, bindings: dict[str, Var]) -> Iterator[dict[str, Var]]:
    if isinstance(pattern, str):
        if bindings.get(pattern, var) is var and (
            pattern[0] != "#" or get_scalar_value(var) is not None
        ):
            yield {**bindings, pattern: var}
    elif isinstance(pattern, list):
        for alternative in pattern:
            yield from _match_variable(var, alternative, bindings)
    elif not isinstance(pattern, tuple):
        value = get_scalar_value(var)
        if value is not None and math.isclose(value, pattern, rel_tol=1e-6):
            yield bindings
    elif pattern[0] == "=":
        yield from _match_all([var, var], pattern[1:], bindings)
    elif get_type_or_mode(var.owner) == pattern[0] and len(var.owner.inputs) == len(pattern) - 1:
        yield from _match_all(var.owner.inputs, pattern[1:], bindings)
        if pattern[0] in _COMMUTATIVE:
            yield from _match_all(var.owner.inputs[::-1], pattern[1:], bindings)


def _match_all(
    variables: Sequence[Var], patterns: Sequence[Any], bindings: dict[str, Var]
) -> Iterator[dict[str, Var]]:
    if not variables:
        yield bindings
        return
    for first in _match_variable(variables[0], patterns[0], bindings):
        yield from _match_all(variables[1:], patterns[1:], first)
