"""The search for the bindings and shape policies with the fewest shape conflicts."""

import contextlib
import functools
import heapq
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mgekit.graph.model import Model
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.rewrite import rewrite_into, walk_operators
from mgekit.graph.shapes import UnknownSize
from mgekit.transforms.respecialize import (
    constant_policies,
    reshape_policies,
    slice_policies,
    target_shape_policies,
    value_policies,
    window_policies,
)
from mgekit.transforms.respecialize.shape_analysis import (
    DATA_DEPENDENT,
    Ambiguity,
    DimBindings,
    ShapeAnalysis,
)
from mgekit.transforms.respecialize.symbolic_dims import (
    DimChange,
    Extent,
    InputEdit,
    Replacement,
    TensorAxis,
    create_symbolic_extent,
)

#: Edits an operator's inputs, and may return its output extents to override the shape rule.
type _Handler = Callable[[ShapeAnalysis, Operator, list[Var]], list[list[Extent]] | None]

_OPERATOR_HANDLERS: dict[str, _Handler] = {
    "Reshape": reshape_policies.analyze_reshape,
    "Concat": window_policies.analyze_concat,
    "Convolution": window_policies.analyze_convolution,
    "Padding": window_policies.analyze_padding,
    "Pooling": window_policies.analyze_pooling,
    "TopK": window_policies.analyze_top_k,
    "Split": slice_policies.analyze_split,
    "ConvolutionBackwardData": target_shape_policies.analyze_transposed_convolution,
    **dict.fromkeys(
        ("Subtensor", "SetSubtensor", "IncrSubtensor"), slice_policies.analyze_subtensor
    ),
    **dict.fromkeys(
        target_shape_policies.IMAGE_TARGET_TYPES, target_shape_policies.analyze_image_target
    ),
    **dict.fromkeys(
        target_shape_policies.SHAPE_TARGET_TYPES, target_shape_policies.analyze_shape_target
    ),
}
#: The types whose last input, if it is a constant, hard-codes dimensions.
_SHAPE_CONSUMER_TYPES = (
    "Reshape",
    "Split",
    *target_shape_policies.IMAGE_TARGET_TYPES,
    *target_shape_policies.SHAPE_TARGET_TYPES,
)
#: Each trial analyzes the whole model. Beyond this count, the remaining ambiguities are undecided.
_MAX_TRIALS = 200


class Diagnostic(NamedTuple):
    """An unresolved ambiguity of the tensor `var`, reported if any of `extents` changes."""

    var: Var
    message: str
    extents: Sequence[Extent]
    #: False if the user allowed the heuristic, and it selected a policy.
    is_error: bool
    has_likely_policy: bool


@dataclass(frozen=True)
class ResizePlan:
    """The edits that replace a model's hard-coded dimensions by shape arithmetic."""

    #: The model's operators, each after its inputs and after the axes that its edits refer to.
    order: Sequence[Operator]
    edits: Mapping[Operator, Sequence[InputEdit]] = field(default_factory=dict)
    replacements: Mapping[Operator, Replacement] = field(default_factory=dict)
    diagnostics: Sequence[Diagnostic] = ()
    #: Whether some operator requires a variable extent to equal one that does not vary with it.
    has_conflicts: bool = False
    #: The tensors for which a policy selected by the user resolved an ambiguity.
    used: set[Hashable] = field(default_factory=set)

    @property
    def edited_operator_count(self) -> int:
        return len({*self.edits, *self.replacements})


def solve_resize_plan(
    model: Model, changes: Mapping[TensorAxis, DimChange], user_policies: Mapping[Hashable, str]
) -> ResizePlan:
    """Search greedily, one ambiguity at a time, restarting whenever the conflicts decrease.

    An ambiguity with several equally feasible policies becomes a diagnostic.
    """
    selected_policies = dict(user_policies)
    best, order = _analyze_model(model, changes, selected_policies)
    feasible_policies: dict[Hashable, list[str]] = {}
    trial_count = 0
    while trial_count < _MAX_TRIALS:
        pending = _find_untried_ambiguity(best, feasible_policies)
        if pending is None:
            break
        ambiguity, selected_policy = pending
        feasible_policies[ambiguity.key] = [selected_policy]
        for policy in [name for name in ambiguity.policies if name != selected_policy]:
            for assignment in _list_assignments(best, ambiguity, policy):
                trial, trial_order = _analyze_model(model, changes, selected_policies | assignment)
                trial_count += 1
                if len(trial.conflicts) <= len(best.conflicts):
                    feasible_policies[ambiguity.key].append(policy)
                    break
            if len(trial.conflicts) < len(best.conflicts):
                selected_policies |= assignment
                best, order, feasible_policies = trial, trial_order, {}
                break
    value_policies.analyze_constant_values(best, model, order)
    diagnostics, used = [], set[Hashable]()
    for ambiguity, selected_policy in best.ambiguities:
        feasible = feasible_policies.get(ambiguity.key)
        is_silent = ambiguity.is_silent and selected_policy in ambiguity.likely_policies
        is_forced = feasible == [selected_policy] and len(ambiguity.policies) > 1
        if selected_policy in ambiguity.unprovable_policies:
            is_forced, feasible = False, None
        is_heuristic = best.allows_heuristic(ambiguity)
        if (user_policy := best.get_user_policy(ambiguity)) or is_heuristic:
            used.add(ambiguity.var)
        if not (user_policy or is_forced or is_silent):
            candidates = feasible or list(ambiguity.policies)
            diagnostics.append(
                _create_diagnostic(ambiguity, selected_policy, candidates, is_heuristic)
            )
    return ResizePlan(order, best.edits, best.replacements, diagnostics, bool(best.conflicts), used)


def _find_untried_ambiguity(
    analysis: ShapeAnalysis, tried: Mapping[Hashable, object]
) -> tuple[Ambiguity, str] | None:
    for ambiguity, selected_policy in analysis.ambiguities:
        is_new = (
            ambiguity.key not in tried
            and ambiguity.affects_shapes
            and not analysis.get_user_policy(ambiguity)
        )
        if is_new and (analysis.conflicts or not ambiguity.is_silent):
            return ambiguity, selected_policy
    return None


def _list_assignments(
    analysis: ShapeAnalysis, ambiguity: Ambiguity, policy: str
) -> list[dict[Hashable, str]]:
    """Assignments of `policy`: to this ambiguity alone, and then to its whole group."""
    position = list(ambiguity.policies).index(policy)
    group = [other for other, _ in analysis.ambiguities if other.group == ambiguity.group]
    group_assignment = {other.key: list(other.policies)[position] for other in group}
    return [{ambiguity.key: policy}, *([group_assignment] if len(group_assignment) > 1 else [])]


def _create_diagnostic(
    ambiguity: Ambiguity, selected_policy: str, feasible: Sequence[str], is_heuristic: bool
) -> Diagnostic:
    has_likely_policy = bool(ambiguity.likely_policies)
    is_assumed = is_heuristic and has_likely_policy
    descriptions = {
        name: f"{name} ({text})" for name, text in ambiguity.policies.items() if name in feasible
    }
    if is_assumed:
        descriptions.pop(selected_policy, None)
        conclusion = f"assuming {selected_policy} ({ambiguity.policies[selected_policy]})"
        conclusion += f", not {' or '.join(descriptions.values())}" if descriptions else ""
    else:
        prefix = "the options are" if len(descriptions) > 1 else "the only option is"
        conclusion = f"{prefix} {' or '.join(descriptions.values())}"
    message = f"{ambiguity.description}: {conclusion}"
    return Diagnostic(ambiguity.var, message, ambiguity.extents, not is_assumed, has_likely_policy)


def _analyze_model(
    model: Model, changes: Mapping[TensorAxis, DimChange], selected_policies: Mapping[Hashable, str]
) -> tuple[ShapeAnalysis, Sequence[Operator]]:
    """Bind hard-coded dimensions until a fixed point, and then select policies for the rest."""
    bindings: DimBindings = {}
    order: Sequence[Operator] = model.operators
    asserted = {var for op in order if op.type == "AssertEqual" for var in op.inputs}
    is_exploring = True
    while True:
        analysis = ShapeAnalysis(changes, dict(bindings), selected_policies, is_exploring, asserted)
        rewrite_into({}, order, copy=functools.partial(_analyze_operator, analysis))
        if not analysis.is_unresolved:
            _check_outputs(analysis, model)
            return analysis, order
        indices = {op: index for index, op in enumerate(order)}
        for axis, other in analysis.constraints:
            if axis in bindings:
                continue
            if other and indices[other.var.owner] >= indices[axis.var.owner]:
                new_order = _sort_with_bindings(model, {**bindings, axis: other})
                if len(new_order) < len(order):  # a cycle: `other` depends on `axis`
                    continue
                order, indices = new_order, {op: index for index, op in enumerate(new_order)}
            bindings[axis] = other
        is_exploring = bindings != analysis.bindings


def _sort_with_bindings(model: Model, bindings: DimBindings) -> list[Operator]:
    """A stable topological order that includes `bindings` as edges. Cycles are omitted."""
    dependencies = {op: {var.owner for var in op.inputs} for op in model.operators}
    for axis, other in bindings.items():
        dependencies[axis.var.owner] |= {other.var.owner} if other else set()
    consumers: dict[Operator, list[int]] = {op: [] for op in dependencies}
    for index, op in enumerate(model.operators):
        for dependency in dependencies[op]:
            consumers[dependency].append(index)
    ready, order = [index for index, op in enumerate(model.operators) if not dependencies[op]], []
    while ready:
        order.append(model.operators[heapq.heappop(ready)])
        for index in consumers[order[-1]]:
            dependencies[model.operators[index]].remove(order[-1])
            if not dependencies[model.operators[index]]:
                heapq.heappush(ready, index)
    return order


def _analyze_operator(
    analysis: ShapeAnalysis, op: Operator, operands: Sequence[Var]
) -> dict[Var, Var]:
    inputs = list(operands)
    if op.rules.pure and analysis.input_independent.issuperset(op.inputs):
        analysis.input_independent.update(op.outputs)
    extents = None
    if op.type in _OPERATOR_HANDLERS:
        with contextlib.suppress(UnknownSize):  # fall back to the shape rule
            extents = _OPERATOR_HANDLERS[op.type](analysis, op, inputs)
    outputs: Sequence[Var | None] = [None] * len(op.outputs)
    if extents is None and tuple(inputs) == op.inputs:
        outputs, extents = op.outputs, [_get_initial_extents(analysis, var) for var in op.outputs]
    elif extents is None:
        outputs = _apply_shape_rule(analysis, op, inputs) or outputs
        extents = [analysis.infer_output_extents(old, new) for old, new in zip(op.outputs, outputs)]
    if op.type == "Concat" and op.output.is_static:
        _record_concat_segments(analysis, op, extents[0])
    mapping = {
        old: analysis.record_extents(old, s, new)
        for old, s, new in zip(op.outputs, extents, outputs)
    }
    analysis.constants.update(
        v for v in op.outputs if v in analysis.input_independent and mapping[v] is v
    )
    _report_hard_coded_body(analysis, op)
    return mapping


def _get_initial_extents(analysis: ShapeAnalysis, var: Var) -> list[Extent]:
    return [
        create_symbolic_extent(axis, frozenset([analysis.changes[axis]]))
        if (axis := TensorAxis(var, k)) in analysis.changes
        else Extent(DATA_DEPENDENT if n is None else n)
        for k, n in enumerate(var.shape or ())
    ]


def _apply_shape_rule(
    analysis: ShapeAnalysis, op: Operator, inputs: list[Var]
) -> Sequence[Var] | None:
    outputs, pairs = analysis.infer_with_constraints(op, inputs)
    if pairs and constant_policies.resize_constant_operands(analysis, op, inputs, pairs):
        outputs, pairs = analysis.infer_with_constraints(op, inputs)
    for pair in pairs:
        a, b = map(analysis.get_extent, pair)
        if a and b:
            analysis.require_equal(op, a, b)
    return outputs


def _record_concat_segments(analysis: ShapeAnalysis, op: Operator, extents: list[Extent]) -> None:
    axis = op.param.axis % len(extents)
    segments = [analysis.extents[var][axis] for var in op.inputs]
    if len(set(segments)) == 1:  # as when two batches go through one network
        factors = (
            factor._replace(outer=factor.outer * len(segments)) for factor in segments[0].factors
        )
        extents[axis] = Extent(extents[axis].example, tuple(factors))
    if extents[axis].factors:
        analysis.concat_segments[extents[axis]] = segments


def _report_hard_coded_body(analysis: ShapeAnalysis, op: Operator) -> None:
    """Extents are not propagated into the body of a loop or a branch."""
    extents = [extent for var in op.inputs for extent in analysis.extents[var] if extent.factors]
    if extents and any(
        inner is not op
        and inner.type in _SHAPE_CONSUMER_TYPES
        and len(inner.inputs) > 1
        and inner.inputs[-1].is_known
        for inner in walk_operators([op])
    ):
        analysis.report_stale(op.output, "has hard-coded dimensions in its body", extents)


def _check_outputs(analysis: ShapeAnalysis, model: Model) -> None:
    """An output's batch axis must not follow the image size."""
    batches = {var.shape[0] for var in model.inputs if var.shape and len(var.shape) > 1}
    for var in model.outputs:
        extents = analysis.extents[var]
        has_batch_axis = len(extents) > 1 and extents[0].example in batches and extents[0].factors
        if has_batch_axis and not extents[0].is_batch:
            analysis.conflicts.append(var.owner)
