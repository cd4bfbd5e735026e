"""Instantiation of a `ResizePlan` at concrete input shapes, and the search for valid shapes."""

import functools
from collections.abc import Iterable, Mapping, Sequence

from mgekit.errors import GraphError, InputError
from mgekit.graph import formatting
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.rewrite import rebuild_operator, rewrite_into
from mgekit.operators.core.tensors import resize_input
from mgekit.transforms.respecialize.policy_solver import ResizePlan
from mgekit.transforms.respecialize.symbolic_dims import DimChange, TensorAxis, build_extent

type ConcreteInputShapes = dict[Var, list[int]]
#: The number of operators that the search for valid dimensions may rebuild.
_SEARCH_BUDGET = 100_000
#: The maximum distance from the requested dimension that it tries.
_SEARCH_RADIUS = 128


class RespecializationError(GraphError, InputError):
    """The requested shapes are invalid for the model, or a hard-coded dimension is ambiguous."""


def instantiate_plan(
    plan: ResizePlan, input_shapes: ConcreteInputShapes, mapping: dict[Var, Var]
) -> None:
    """Fill `mapping` with the graph at `input_shapes`. After an error it has the valid prefix."""
    mapping.update({var: resize_input(var, dims) for var, dims in input_shapes.items()})
    build_cached_extent = functools.cache(lambda extent: build_extent(extent, mapping))

    def copy_operator(op: Operator, inputs: Sequence[Var]) -> dict[Var, Var]:
        edited = list(inputs)
        for edit in plan.edits.get(op, ()):
            edit(edited, build_cached_extent)
        if replacement := plan.replacements.get(op):
            return {op.output: replacement(edited, build_cached_extent)}
        return rebuild_operator(op, edited)

    rewrite_into(mapping, plan.order, copy=copy_operator)


def find_shape_error(
    plan: ResizePlan,
    input_shapes: ConcreteInputShapes,
    overrides: Mapping[TensorAxis, int],
    mapping: dict[Var, Var] | None = None,
) -> GraphError | None:
    """The error, if any, of instantiating `plan` with `overrides` replacing some dimensions."""
    shapes = {
        var: [overrides.get(TensorAxis(var, k), n) for k, n in enumerate(input_shapes[var])]
        for var in input_shapes
    }
    try:
        instantiate_plan(plan, shapes, {} if mapping is None else mapping)
    except GraphError as error:
        return error
    return None


def is_valid_without_edits(
    plan: ResizePlan, input_shapes: ConcreteInputShapes, changes: Mapping[TensorAxis, DimChange]
) -> bool:
    """Whether the unedited graph accepts the requested shapes.

    It must accept every probed value of the dynamic dimensions that the edits would make valid. If
    the edits rest on a guess, it is enough that each dimension has a second valid value.
    """
    unedited = ResizePlan(plan.order)
    if find_shape_error(unedited, input_shapes, {}):
        return False
    dynamic = {axis: change for axis, change in changes.items() if isinstance(change.new, str)}
    if not dynamic or not plan.edited_operator_count:
        return True
    names = dict.fromkeys(change.new for change in dynamic.values())
    groups = [[axis for axis in dynamic if dynamic[axis].new == name] for name in names]

    def list_probes(axes: Iterable[TensorAxis]) -> list[dict[TensorAxis, int]]:
        return [
            {axis: max(int(axis.example * factor) + offset, 1) for axis in axes}
            for factor, offset in ((2, 0), (1, 1), (1, -1), (0.5, 0), (3, 0))
        ]

    def is_other_valid_shape(probe: dict[TensorAxis, int]) -> bool:
        is_other = any(dim != axis.example for axis, dim in probe.items())
        return is_other and not find_shape_error(unedited, input_shapes, probe)

    if plan.diagnostics and all(any(map(is_other_valid_shape, list_probes(g))) for g in groups):
        return True
    return not any(
        find_shape_error(unedited, input_shapes, probe)
        and not find_shape_error(plan, input_shapes, probe)
        for axes in ([*groups, list(dynamic)] if groups[1:] else groups)
        for probe in list_probes(axes)
    )


def suggest_valid_dims(
    plan: ResizePlan, input_shapes: ConcreteInputShapes, changes: Mapping[TensorAxis, DimChange]
) -> str:
    """Search around each requested dimension alone, and return a suffix for the error message."""
    examples = {axis: change.old for axis, change in changes.items()}
    groups = _group_axes_by_change(changes)
    radius = min(_SEARCH_RADIUS, _SEARCH_BUDGET // (2 * len(plan.order) * max(len(groups), 1)))
    axes_by_multiple: dict[str, list[str]] = {}
    nearest = []
    for change, axes in groups.items():
        requested = change.new

        def is_valid_dim(n: int, axes: list[TensorAxis] = axes) -> bool:
            return not find_shape_error(plan, input_shapes, examples | dict.fromkeys(axes, n))

        if isinstance(requested, str) or is_valid_dim(requested):
            continue
        directions = (
            range(requested - 1, max(requested - radius, 0), -1),
            range(requested + 1, requested + radius),
        )
        valid_dims = [
            n for direction in directions if (n := next(filter(is_valid_dim, direction), None))
        ] or [change.old]
        nearest.append(f"{' or '.join(map(str, valid_dims))} for {_format_axis(axes[0])}")
        step = valid_dims[-1] - valid_dims[0] or valid_dims[0]
        if not any(n % step for n in (*valid_dims, change.old)) and is_valid_dim(
            valid_dims[-1] + step
        ):
            axes_by_multiple.setdefault(f"of {step}", []).append(_format_image_axis(axes[0]))
    lines = [
        f"{' and '.join(names)} must be {'multiples' if names[1:] else 'a multiple'} {rule}"
        for rule, names in axes_by_multiple.items()
    ]
    if nearest:
        lines.append(f"the nearest valid dimensions are {', and '.join(nearest)}")
    return "".join(f"; {line}" for line in lines)


def check_dynamic_dims(
    plan: ResizePlan, input_shapes: ConcreteInputShapes, changes: Mapping[TensorAxis, DimChange]
) -> list[str]:
    """Raise for a dynamic dimension with no other valid value. Return warnings for a few values."""
    dynamic = {axis: change for axis, change in changes.items() if isinstance(change.new, str)}
    lines = []
    for change, axes in _group_axes_by_change(dynamic).items():
        old = change.old
        # Dynamic dimensions with different names may still have to be equal.
        equals = [axis for axis in dynamic if dynamic[axis].old == old]
        far, near = (2 * old, 2 * old - 1, old // 2), (old + 1, old - 1)
        candidates = [
            (n, tested_axes)
            for n in far + near
            if n not in (0, old)
            for tested_axes in (axes, equals)
        ]
        working = (
            n
            for n, tested_axes in candidates
            if not find_shape_error(plan, input_shapes, dict.fromkeys(tested_axes, n))
        )
        if (valid_dim := next(working, None)) not in far:
            name = f"dimension {change.new!r} ({_format_axis(axes[0])})"
            error = find_shape_error(plan, input_shapes, dict.fromkeys(axes, 2 * old))
            problem = f"at {2 * old}, the model fails because of {error}"
            if valid_dim is None:
                raise RespecializationError(f"{name} cannot be dynamic: {problem}")
            lines.append(f"{name} is dynamic only near {old}: {problem}")
    return lines


def _group_axes_by_change(
    changes: Mapping[TensorAxis, DimChange],
) -> dict[DimChange, list[TensorAxis]]:
    return {
        change: [axis for axis in changes if changes[axis] == change] for change in changes.values()
    }


def _format_axis(axis: TensorAxis) -> str:
    return f"axis {axis.position} of {formatting.truncate_text(axis.var.name)}"


def _format_image_axis(axis: TensorAxis) -> str:
    """ "height" or "width" if the input appears to be an NCHW or NHWC image, else the axis."""
    shape = axis.var.shape or ()
    first = 1 if shape[-1] in (1, 3, 4) and shape[1:2] not in ((1,), (3,), (4,)) else 2
    names = {first: "height", first + 1: "width"} if len(shape) == 4 else {}
    return names.get(axis.position) or _format_axis(axis)
