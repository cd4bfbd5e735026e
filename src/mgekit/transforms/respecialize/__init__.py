"""Respecialization of a model for other input shapes, including its hard-coded dimensions.

A graph traced with static shapes has constants that derive from the example input: the target of a
Reshape or Resize, slice bounds, position tables. They are replaced by shape arithmetic as follows.

1. `shape_analysis` propagates a symbol for each changed input dimension through the shape rules,
   and records the equalities that they require. `symbolic_dims` represents the symbols.
2. A hard-coded dimension that must equal a variable one is bound to it, up to a fixed point.
3. Any other is ambiguous. The `*_policies` modules list its shape policies (`readings=` in the
   public API), such as "keep" and "scale", and the edit that implements each.
4. `policy_solver` searches for the policies with the fewest shape conflicts, and returns a
   `ResizePlan`. If several are equally feasible, that is an error, unless the user selects one or
   the heuristic. `value_policies` adds the constants whose value may derive from a dimension.
5. `instantiation` applies the plan at the requested shapes.

This module validates the arguments and formats the diagnostics.
"""

import re
import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mgekit.errors import GraphError
from mgekit.graph import formatting
from mgekit.graph.input_shapes import Shapes as Shapes
from mgekit.graph.model import Model
from mgekit.graph.nodes import Var
from mgekit.graph.shapes import to_static_shape
from mgekit.operators.control.shape_guards import is_guard_violation
from mgekit.transforms.respecialize.instantiation import (
    ConcreteInputShapes,
    RespecializationError,
    check_dynamic_dims,
    instantiate_plan,
    is_valid_without_edits,
    suggest_valid_dims,
)
from mgekit.transforms.respecialize.policy_solver import Diagnostic, ResizePlan, solve_resize_plan
from mgekit.transforms.respecialize.shape_analysis import HEURISTIC
from mgekit.transforms.respecialize.symbolic_dims import (
    DimChange,
    TensorAxis,
    has_changed_extent,
)

#: Shape policies by tensor name, or strings `TENSOR=POLICY`. A bare `POLICY` applies to all.
type ShapePolicies = Mapping[str, str] | Sequence[str] | None

_MAX_LISTED_TENSORS = 8
#: Each may have a numeric suffix, as in `axis1`.
_POLICY_NAMES = (
    HEURISTIC,
    "keep",
    "follow",
    "scale",
    "crop",
    "extend",
    "interpolate",
    "repeat",
    "end",
    "middle",
    "count",
    "span",
    "axis",
    "part",
)


@dataclass(frozen=True)
class ResizeResult:
    #: The model at the requested shapes. A dynamic dimension keeps its example value.
    model: Model
    #: The number of operators in which a hard-coded dimension is now computed.
    edited_operator_count: int
    #: One message for each tensor whose policy the heuristic selected.
    warnings: tuple[str, ...]


def with_shapes(
    model: Model,
    shapes: Shapes | None = None,
    *,
    batch: int | None = None,
    readings: Mapping[str, str] | None = None,
) -> Model:
    """Return the model for other input shapes, with its hard-coded dimensions updated.

    Only what the graph determines is updated. A tensor that may derive from an old dimension in
    several ways is an error that names its readings.

    Args:
        model: The model to resize. It is not modified.
        shapes: The new shapes of some inputs, by name. A string in place of an integer makes the
            dimension dynamic, and keeps its example value.
        batch: The first dimension of all other inputs.
        readings: The shape policy of each tensor that an error names, such as `{"#18": "crop"}`.
            The key `"*"` selects a policy wherever it is applicable. The policy `"heuristic"`
            selects the most likely one, with a warning.

    Raises:
        GraphError: The shapes are invalid for the model, or a tensor's policy is ambiguous.
    """
    _check_argument(isinstance(model, Model), f"model must be a Model, got {type(model).__name__}")
    requested_shapes = dict(shapes or {})
    if batch is not None:
        others = [var for var in model.inputs if var.name not in requested_shapes]
        leading = {var.dims[0] for var in others}
        _check_argument(
            len(leading) <= 1,
            f"batch={batch!r} requires inputs that share their first dimension, got {others}; "
            "pass shapes= instead",
        )
        requested_shapes |= {
            str(var.name): (batch, *to_static_shape(var.dims[1:])) for var in others
        }
    _check_shapes(model, requested_shapes, min_dim=1)
    result = respecialize_model(model, requested_shapes, readings)
    _emit_warnings(result.warnings)
    return result.model


def respecialize_model(
    model: Model, shapes: Shapes, readings: ShapePolicies = None
) -> ResizeResult:
    """Implement `with_shapes` for every entry point, returning the warnings instead of emitting."""
    input_shapes, changes = _parse_shapes(model, shapes)
    plan = _create_plan(model, changes, readings)
    return _apply_plan(model, shapes, plan, input_shapes, changes)


def respecialize_if_required(
    model: Model, shapes: Shapes | None, readings: ShapePolicies = None
) -> Model:
    """`with_shapes` for execution and export, which compute what the stored graph computes.

    Without `readings`, a graph that accepts `shapes` as it is keeps all of its constants.
    """
    if not shapes:
        return model
    input_shapes, changes = _parse_shapes(model, shapes)
    plan = _create_plan(model, changes, readings)
    if readings or not is_valid_without_edits(plan, input_shapes, changes):
        result = _apply_plan(model, shapes, plan, input_shapes, changes)
    else:
        result = _keep_constants(model, plan, input_shapes, changes)
    _emit_warnings(result.warnings)
    return result.model


def set_input_shapes(model: Model, shapes: Shapes) -> Model:
    """Change only the shapes of the inputs, for a graph that is known to hard-code no dimension."""
    input_shapes, changes = _parse_shapes(model, shapes)
    return _apply_plan(model, shapes, ResizePlan(model.operators), input_shapes, changes).model


def _keep_constants(
    model: Model,
    plan: ResizePlan,
    input_shapes: ConcreteInputShapes,
    changes: Mapping[TensorAxis, DimChange],
) -> ResizeResult:
    """Set only the input shapes, with one warning if `with_shapes` would raise an error."""
    mapping: dict[Var, Var] = {}
    instantiate_plan(ResizePlan(model.operators), input_shapes, mapping)
    lines = _format_diagnostics(model, _select_diagnostics(plan, changes, mapping))
    if not lines and plan.has_conflicts:
        try:
            lines = check_dynamic_dims(plan, input_shapes, changes)
        except RespecializationError as error:
            lines = [str(error)]
    others = f"; with_shapes reports {len(lines) - 1} more" if lines[1:] else ""
    messages = (f"the model is used unchanged, but {line}{others}" for line in lines[:1])
    return ResizeResult(model.apply_mapping(mapping), 0, tuple(messages))


def _create_plan(
    model: Model, changes: Mapping[TensorAxis, DimChange], readings: ShapePolicies
) -> ResizePlan:
    if not changes:
        return ResizePlan(model.operators)
    if not isinstance(readings, Mapping):
        pairs = (line.rpartition("=") for line in readings or ())
        readings = {name or "*": policy for name, _, policy in pairs}
    user_policies = _resolve_policy_keys(model, readings)
    plan = solve_resize_plan(model, changes, user_policies)
    for (key, policy), name in zip(user_policies.items(), readings):
        _check_argument(
            key in plan.used or name == "*",
            f"readings= selects {policy!r} for tensor {name!r}, which has no ambiguous "
            "dimension with that policy",
        )
    return plan


def _apply_plan(
    model: Model,
    shapes: Shapes,
    plan: ResizePlan,
    input_shapes: ConcreteInputShapes,
    changes: Mapping[TensorAxis, DimChange],
) -> ResizeResult:
    mapping: dict[Var, Var] = {}
    failure = None
    try:
        instantiate_plan(plan, input_shapes, mapping)
    except GraphError as error:
        failure = error
    diagnostics = _select_diagnostics(plan, changes, mapping)
    errors = [diagnostic for diagnostic in diagnostics if diagnostic.is_error]
    if errors and not (failure and is_guard_violation(failure)):  # no policy satisfies a guard
        raise RespecializationError(_format_ambiguity_error(model, shapes, errors))
    if failure:
        advice = suggest_valid_dims(plan, input_shapes, changes)
        raise RespecializationError(
            f"{_format_error_prefix(shapes)}, because of {failure}{advice}"
        ) from failure
    lines = _format_diagnostics(model, diagnostics)
    if plan.has_conflicts:
        lines += check_dynamic_dims(plan, input_shapes, changes)
    return ResizeResult(model.apply_mapping(mapping), plan.edited_operator_count, tuple(lines))


def _select_diagnostics(
    plan: ResizePlan, changes: Mapping[TensorAxis, DimChange], mapping: Mapping[Var, Var]
) -> list[Diagnostic]:
    """The diagnostics about extents that are dynamic, or differ in the graph of `mapping`."""
    dynamic_changes = {change for change in changes.values() if isinstance(change.new, str)}
    return [
        diagnostic
        for diagnostic in plan.diagnostics
        if has_changed_extent(diagnostic.extents, mapping)
        or any(extent.input_changes & dynamic_changes for extent in diagnostic.extents)
    ]


def _emit_warnings(messages: Iterable[str]) -> None:
    """Attribute the warnings to the caller of the function that calls this one."""
    for message in messages:
        warnings.warn(message, stacklevel=3)


def _parse_shapes(
    model: Model, shapes: Shapes
) -> tuple[ConcreteInputShapes, dict[TensorAxis, DimChange]]:
    """The concrete input shapes, with examples for dynamic dimensions, and the changed axes."""
    _check_shapes(model, shapes, min_dim=0)
    input_shapes: ConcreteInputShapes = {}
    changes: dict[TensorAxis, DimChange] = {}
    examples: dict[str, int] = {}
    for var in model.inputs:
        if requested := shapes.get(str(var.name)):
            pairs = list(zip(var.shape or [None] * len(requested), requested))
            input_shapes[var] = [
                examples.setdefault(new, old or 1) if isinstance(new, str) else int(new)
                for old, new in pairs
            ]
            changes |= {
                TensorAxis(var, k): DimChange(k, old, new)
                for k, (old, new) in enumerate(pairs)
                if old and old != new
            }
    return input_shapes, changes


def _check_argument(condition: object, message: str) -> None:
    if not condition:
        raise RespecializationError(message)


def _check_shapes(model: Model, shapes: Shapes, min_dim: int) -> None:
    inputs = {var.name: var for var in model.inputs}
    for name, shape in shapes.items():
        _check_argument(
            name in inputs, f"the model has no input {name!r}; its inputs are {list(inputs)}"
        )
        problem = f"input {inputs[name]!r} cannot have the shape {shape!r}"
        _check_argument(isinstance(shape, tuple | list), f"{problem}: expected a tuple or a list")
        rank = len(inputs[name].shape or shape)
        _check_argument(len(shape) == rank, f"{problem}: expected rank {rank}, got {len(shape)}")
        for n in shape:
            valid = n if isinstance(n, str) else isinstance(n, int | np.integer) and n >= min_dim
            _check_argument(
                valid, f"{problem}: expected a name or an integer >= {min_dim}, got {n!r}"
            )


def _resolve_policy_keys(model: Model, readings: Mapping[str, str]) -> dict[Hashable, str]:
    labels = (
        (formatting.assign_var_labels(model), formatting.assign_var_ids(model)) if readings else ()
    )
    keys: dict[str, Hashable] = {
        name: var for label_map in labels for var, name in label_map.items()
    }
    keys["*"] = "*"
    for name, policy in readings.items():
        _check_argument(
            name in keys, f"readings= has the key {name!r}, but the model has no such tensor"
        )
        message = f"the policy for tensor {name!r} in readings= must be a str, got {policy!r}"
        _check_argument(isinstance(policy, str), message)
        for part in policy.split(","):
            _check_argument(
                re.sub(r"\d+$", "", part) in _POLICY_NAMES,
                f"readings= has the unknown reading {part!r} for {name!r}; expected one of "
                f"{', '.join(_POLICY_NAMES[:-2])}, axisN or partN",
            )
    return {keys[name]: policy for name, policy in readings.items()}


def _format_error_prefix(shapes: Shapes) -> str:
    descriptions = (
        f"{formatting.truncate_text(name)} {formatting.format_shape(dims)}"
        for name, dims in shapes.items()
    )
    return f"the model cannot take {', '.join(descriptions)}"


def _format_diagnostics(model: Model, diagnostics: Iterable[Diagnostic]) -> list[str]:
    messages = dict.fromkeys((diagnostic.var, diagnostic.message) for diagnostic in diagnostics)
    # Describing a tensor labels the whole model, so the tail of a long list gets only tensor ids.
    tensor_ids = formatting.assign_var_ids(model) if messages else {}
    lines = []
    for index, (var, message) in enumerate(messages):
        is_described = index < 4 * _MAX_LISTED_TENSORS
        label = formatting.describe_var(model, var) if is_described else tensor_ids[var]
        lines.append(f"{label} {message}")
    return lines


def _format_ambiguity_error(model: Model, shapes: Shapes, errors: Sequence[Diagnostic]) -> str:
    lines = _format_diagnostics(model, errors)
    if len(lines) > _MAX_LISTED_TENSORS:
        lines[_MAX_LISTED_TENSORS:] = [f"and {len(lines) - _MAX_LISTED_TENSORS} more"]
    tensor_id = formatting.assign_var_ids(model)[errors[0].var]
    has_heuristic = all(error.has_likely_policy for error in errors)
    alternative = f", or the most likely with readings={{'*': '{HEURISTIC}'}}"
    return (
        f"{_format_error_prefix(shapes)}, because a hard-coded dimension is ambiguous: "
        f"{'; '.join(lines)}. Select one with readings={{'{tensor_id}': READING}}"
        f"{alternative if has_heuristic else ''}"
    )
