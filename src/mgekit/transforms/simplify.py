"""The simplifier, which prepares a graph for a back end or an exporter.

It runs `BASIC_PASSES` in one traversal, and then the peephole rules of `passes` to a fixed point.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mgekit import limits
from mgekit.errors import GraphError, RunError, UnsupportedError
from mgekit.graph.interpreter import Context, run_operator
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.pass_pipeline import log_pipeline
from mgekit.graph.rewrite import (
    Visitor,
    decompose_operator,
    rebuild_operator,
    rewrite,
    sort_topologically,
)
from mgekit.graph.shapes import multiply_dims
from mgekit.graph.validation import call_rule
from mgekit.operators.control.bodies import Body, get_body, rewrite_bodies
from mgekit.operators.core.tensors import create_shared_constant
from mgekit.transforms.exactness import exact_variables
from mgekit.transforms.passes import PEEPHOLE_RULE_TABLE, PEEPHOLE_RULES, RewriteScope
from mgekit.transforms.passes.pattern_matching import PeepholeRule, RuleTable
from mgekit.transforms.passes.view_rules import is_self_contained_reshape

#: Folding may expand a constant up to this element count. More would inflate an exported file.
_MAX_EXPANDED_ELEMENTS = 1 << 18
#: One round can leave a variable with a single consumer, which enables a rule in the next round.
_MAX_ROUNDS = 4


@dataclass(eq=False)
class BasicPassState:
    """The state that the basic passes share during one traversal."""

    #: Whether the target supports an operator without decomposition.
    keep: Callable[[Operator], bool]
    #: The first operator that computed each expression.
    expressions: dict[Any, Operator] = field(default_factory=dict)


def fold_constants(op: Operator, state: BasicPassState | None = None) -> list[Var] | None:
    """Replace the outputs of `op` by constants, if they can be computed at compile time."""
    if not op.rules.pure:
        return None
    if op.inputs[0].dtype.is_quantized and not op.output.dtype.is_quantized:
        return None  # quantized weights stay quantized
    values: Any = [var.value for var in op.outputs]
    if any(value is None for value in values):
        if not all(var.is_known for var in op.inputs) or _exceeds_folding_limit(op):
            return None
        try:
            values = run_operator(op, [var.value for var in op.inputs], Context())  # type: ignore[misc]
        except RunError, UnsupportedError:
            return None  # execution reports the error, if it reaches this operator
    return [create_shared_constant(value, var.dtype) for var, value in zip(op.outputs, values)]


def decompose_unsupported_operators(op: Operator, state: BasicPassState) -> list[Var] | None:
    if not op.rules.has_rule("decompose") or state.keep(op):
        return None
    try:
        return decompose_operator(op)
    except UnsupportedError:
        return None  # execution or export retries it, and reports the reason


def eliminate_common_subexpressions(op: Operator, state: BasicPassState) -> list[Var] | None:
    if not op.rules.pure or op.data is not None:  # the key does not cover `data`
        return None
    key = (op.type, op.inputs, op.params, op.config.output_dtype)
    first = state.expressions.setdefault(key, op)
    return None if first is op else list(first.outputs)


#: The first that returns a replacement applies. CSE is last, since it must record only the
#: operators that stay in the graph.
BASIC_PASSES: list[Callable[[Operator, BasicPassState], list[Var] | None]] = [
    fold_constants,
    decompose_unsupported_operators,
    eliminate_common_subexpressions,
]


def simplify(
    outputs: Sequence[Var],
    substitutions: Mapping[Var, Var],
    keep: Callable[[Operator], bool],
    rules: RuleTable = PEEPHOLE_RULE_TABLE,
    exact: bool = False,
    exact_outputs: Sequence[Var] = (),
) -> dict[Var, Var]:
    """Run `BASIC_PASSES`, decomposing the operators that `keep` rejects, and then `rules`.

    `substitutions` maps every input to a placeholder, whose `dims` must hold for every run. The
    result maps each old variable that still has a counterpart. The rules preserve the rounding of
    `exact_outputs` and of the `exact_variables`. With `exact`, they preserve all rounding.
    """
    log_pipeline("simplify", [*BASIC_PASSES, *_list_rules(rules)])
    return run_simplifier(outputs, substitutions, keep, rules, exact, exact_outputs)


def run_simplifier(
    outputs: Sequence[Var],
    substitutions: Mapping[Var, Var],
    keep: Callable[[Operator], bool],
    rules: RuleTable,
    exact: bool = False,
    exact_outputs: Sequence[Var] = (),
) -> dict[Var, Var]:
    """`simplify` without the log record, for a subgraph or for one step of another pipeline."""

    def simplify_body(op: Operator) -> list[Var]:
        body = get_body(op)
        entries = {var: var for var in (*body.inputs, body.counter)}
        body_mapping = run_simplifier(body.outputs, entries, keep, rules, exact, body.outputs)
        return [body_mapping[var] for var in body.outputs]

    seeded = _add_inferred_constants(outputs, substitutions)
    mapping = rewrite(outputs, seeded, _create_basic_visitor(keep))
    inputs = list(substitutions.values())
    if any(isinstance(var.owner.data, Body) for var in mapping.values()):
        changes = rewrite_bodies([mapping[var] for var in outputs], simplify_body)
        mapping = compose_mappings(mapping, changes)
    for _ in range(_MAX_ROUNDS):
        results = [mapping[var] for var in outputs]
        protected = exact_variables(results, [mapping[var] for var in exact_outputs], exact)
        changes = _run_peephole_round(results, inputs, rules, protected)
        if all(old is new for old, new in changes.items()):
            break
        mapping = compose_mappings(mapping, changes)
    return mapping


def fold_constant_subgraphs(
    outputs: Sequence[Var], substitutions: Mapping[Var, Var] | None = None
) -> dict[Var, Var]:
    """Run only constant folding and CSE, which leave a graph that can still be saved."""
    return rewrite(outputs, substitutions, _create_basic_visitor(lambda op: True))


def compose_mappings(first: Mapping[Var, Var], second: Mapping[Var, Var]) -> dict[Var, Var]:
    """The mapping across two consecutive rewrites, for the variables that survive both."""
    return {old: second[new] for old, new in first.items() if new in second}


def _list_rules(table: RuleTable) -> list[PeepholeRule]:
    """The rules in `table`: the caller's own, and then the standard ones in their order."""
    rules = dict.fromkeys(rule for rules in table.values() for rule in rules)
    custom = [rule for rule in rules if rule not in PEEPHOLE_RULES]
    return custom + [rule for rule in PEEPHOLE_RULES if rule in rules]


def _add_inferred_constants(
    outputs: Sequence[Var], substitutions: Mapping[Var, Var]
) -> Mapping[Var, Var]:
    """If no input changes, reuse the inferred values instead of recomputing shape arithmetic."""
    if any(old is not new for old, new in substitutions.items()):
        return substitutions
    extended = dict(substitutions)
    for op in sort_topologically(outputs, stop=substitutions):
        if not op.output.is_known:
            for var in op.inputs:
                if var.is_known and var.owner.inputs and var not in extended:
                    extended.update(zip(var.owner.outputs, fold_constants(var.owner) or ()))
    return extended


def _create_basic_visitor(keep: Callable[[Operator], bool]) -> Visitor:
    state = BasicPassState(keep)

    def visit_operator(op: Operator) -> list[Var] | None:
        if op.inputs:
            for apply_pass in BASIC_PASSES:
                if (replacement := apply_pass(op, state)) is not None:
                    return replacement
        return None

    return visit_operator


def _run_peephole_round(
    outputs: Sequence[Var], inputs: Sequence[Var], rules: RuleTable, exact: set[Var]
) -> dict[Var, Var]:
    used, shared = set(outputs), set()
    operators = sort_topologically(outputs, stop=set(inputs))
    # A Reshape whose target depends only on its own input's shape counts as one consumer.
    reshape_inputs = {op.inputs[0] for op in operators if is_self_contained_reshape(op, inputs)}
    for op in operators:
        for var in op.inputs:
            if op.type == "GetVarShape" and var in reshape_inputs:
                continue
            if var in used:
                shared.add(var)
            used.add(var)
    # Fusing an operator into a consumer duplicates it if another of its outputs is used.
    shared.update(var.owner.output for var in used if var.index)
    scope = RewriteScope(inputs)

    def copy_operator(old: Operator, operands: Sequence[Var]) -> dict[Var, Var]:
        scope.exact = old.output in exact  # this also applies to the operators that replace `old`
        return rebuild_operator(old, operands)

    def visit_operator(op: Operator) -> Var | list[Var] | None:
        if not op.inputs:
            return None
        return fold_constants(op) or _apply_rules(op, scope, rules)

    def track_shared_variable(old: Var, new: Var) -> None:
        if old in shared:
            scope.shared.add(new)

    scope.shared.update(shared.intersection(inputs))
    entries = {var: var for var in inputs}
    return rewrite(outputs, entries, visit_operator, track_shared_variable, copy_operator)


def _apply_rules(op: Operator, scope: RewriteScope, table: RuleTable) -> Var | None:
    if op.output.shape is None or any(var.shape is None for var in op.inputs):
        return None
    rules = table.get(op.type, [])
    if op.type == "Elemwise":
        rules = table.get(op.param.mode, []) + rules
    for rule in rules:
        try:
            result = call_rule(rule, op, scope)
        except GraphError, UnsupportedError:
            continue  # rules are optional, so one that fails is skipped
        if result is not None:
            return result
    return None


def _exceeds_folding_limit(op: Operator) -> bool:
    """Whether the outputs of `op` are too large, relative to its inputs, to store as constants."""
    if not all(var.is_static for var in op.outputs):
        return True
    before, after = (
        sum(int(multiply_dims(v.dims)) for v in side) for side in (op.inputs, op.outputs)
    )
    too_large = after > before and after * op.output.dtype.bits // 8 > limits.FOLDED_BYTES.value
    return too_large or after > max(2 * before, _MAX_EXPANDED_ELEMENTS)
