"""Shape policies of Reshape: each variable factor goes to the output axis that contains it.

Containment is by memory order. It is ambiguous if the Reshape splits a factor across several axes,
or if dimensions of 1 make the boundaries between axes coincide.
"""

import itertools
import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from mgekit.graph.formatting import format_shape
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.shapes import Symbol, to_static_shape
from mgekit.operators.core.shape import NO_AXIS, as_shape_var
from mgekit.operators.indexing.slicing import slice_axis
from mgekit.transforms.respecialize.shape_analysis import Ambiguity, ShapeAnalysis
from mgekit.transforms.respecialize.symbolic_dims import (
    DimChange,
    Extent,
    ExtentBuilder,
    ExtentFactor,
    TensorAxis,
    create_symbolic_extent,
)


class MemoryInterval(NamedTuple):
    """An interval in memory order: the cumulative product of dims before and after an axis."""

    start: int
    end: int


def _compute_intervals(shape: tuple[int, ...]) -> list[MemoryInterval]:
    edges = itertools.accumulate(shape, operator.mul, initial=1)
    return [MemoryInterval(*pair) for pair in itertools.pairwise(edges)]


def analyze_reshape(
    analysis: ShapeAnalysis, op: Operator, inputs: list[Var]
) -> list[list[Extent]] | None:
    x, y = op.inputs[0], op.output
    variable_extents = [extent for extent in analysis.extents[x] if extent.factors]
    if not variable_extents:
        return None
    if not (x.is_static and y.is_static and inputs[1].is_static) or 0 in x.dims:
        lengths = to_static_shape(inputs[1].get_elements()) if inputs[1].is_known else ()
        stale = [e for e in variable_extents if any(n > 0 and n % e.example == 0 for n in lengths)]
        if stale:
            description = f"reshapes a data-dependent shape to the constant {format_shape(lengths)}"
            analysis.report_stale(y, description, stale)
        return None
    entries = inputs[1].get_elements()
    inferred_axis = None if op.param.axis == NO_AXIS else op.param.axis % y.ndim
    # The target dimensions that the graph already computes. None if one is not a pure product.
    computed = {k: analysis.get_extent(n) for k, n in enumerate(entries) if isinstance(n, Symbol)}
    intervals = _compute_intervals(to_static_shape(y.dims))
    assigned: list[list[ExtentFactor]] = [[] for _ in intervals]
    located_factors = _locate_factors(analysis, x)
    # Memory order is weak evidence for a Reshape that regroups across axes, such as 3x4 to 4x3.
    edges = itertools.product(_compute_intervals(to_static_shape(x.dims)), intervals)
    is_regrouped = any(a.end % b.end and b.end % a.end for a, b in edges)
    for index, (interval, factor) in enumerate(located_factors):
        if factor is None:
            continue
        candidates = _find_candidate_axes(interval, intervals, inferred_axis)
        unassigned = {
            k: _count_input_changes(n.factors) - _count_input_changes(assigned[k])
            for k, n in computed.items()
            if n
        }
        preferred_axes = [
            k for k in (*candidates, *unassigned) if factor.input_changes in unassigned.get(k, ())
        ]
        preferred_axes += [k for k in candidates if k in computed and computed[k] is None]
        if (
            inferred_axis is not None and computed
        ):  # beside computed dimensions, constants are intentional
            preferred_axes.append(inferred_axis)
        candidates = (
            preferred_axes[:1] or [k for k in candidates if k not in computed] or candidates
        )
        if (
            inferred_axis is not None
            and not preferred_axes
            and inferred_axis not in candidates
            and is_regrouped
        ):
            candidates.append(inferred_axis)
        k = candidates[0]
        if len(candidates) > 1:
            ambiguity = _create_reshape_ambiguity(
                op, located_factors, index, candidates, inferred_axis
            )
            if is_regrouped and inferred_axis in candidates:
                ambiguity = replace(
                    ambiguity, likely_policies=[f"axis{inferred_axis}"], is_silent=False
                )
            k = int(analysis.select_policy(ambiguity).removeprefix("axis"))
        assigned[k].append(_intersect_factor(factor, interval, intervals[k]))
    extents = [Extent(n, tuple(factors)) for n, factors in zip(to_static_shape(y.dims), assigned)]
    for k, extent in computed.items():
        if extent is None or _count_input_changes(extent.factors) != _count_input_changes(
            assigned[k]
        ):
            extents[k] = create_symbolic_extent(
                TensorAxis(y, k), extents[k].input_changes or frozenset(analysis.changes.values())
            )

    is_target_computed = op.inputs[1] not in analysis.input_independent

    def edit_inputs(inputs: list[Var], build_extent: ExtentBuilder) -> None:
        def build_dim(k: int) -> int | Var:
            # A computed target keeps its other entries, since they may enforce a shape guard.
            is_kept = k in computed or (is_target_computed and not extents[k].factors)
            return slice_axis(inputs[1], 0, k, k + 1) if is_kept else build_extent(extents[k])

        inputs[1] = as_shape_var(
            [-1 if k == inferred_axis else build_dim(k) for k in range(y.ndim)]
        )

    if any(
        extent.factors and k != inferred_axis and k not in computed
        for k, extent in enumerate(extents)
    ):
        analysis.edits[op] = [edit_inputs]
    return [extents]


def _locate_factors(
    analysis: ShapeAnalysis, x: Var
) -> list[tuple[MemoryInterval, ExtentFactor | None]]:
    """The variable factors of `x` in memory order, with None for each fixed dimension of 1."""
    located_factors: list[tuple[MemoryInterval, ExtentFactor | None]] = []
    for extent, interval in zip(analysis.extents[x], _compute_intervals(to_static_shape(x.dims))):
        if extent == Extent(1):
            located_factors.append((interval, None))
        for factor in extent.factors:
            start = interval.start * factor.outer
            located_factors.append((MemoryInterval(start, start * factor.example), factor))
    return located_factors


def _find_candidate_axes(
    interval: MemoryInterval, intervals: list[MemoryInterval], inferred_axis: int | None
) -> list[int]:
    """The output axes that overlap `span`, and those that could contain a factor of 1 of it."""
    return [
        k
        for k, (start, end) in enumerate(intervals)
        if (start <= interval.end and interval.start <= end)
        and (
            interval.start == interval.end
            or start == end
            or k == inferred_axis
            or _is_overlapping(interval, intervals[k])
        )
    ]


def _is_overlapping(a: MemoryInterval, b: MemoryInterval) -> bool:
    return max(a.start, b.start) < min(a.end, b.end)


def _count_input_changes(factors: Sequence[ExtentFactor]) -> Counter[frozenset[DimChange]]:
    return Counter(factor.input_changes for factor in factors)


def _intersect_factor(
    factor: ExtentFactor, interval: MemoryInterval, axis: MemoryInterval
) -> ExtentFactor:
    """The intersection of `factor` with one output axis."""
    start, end = (min(max(edge, axis.start), axis.end) for edge in interval)
    if start % axis.start or end % start or axis.end % end:
        start, end = axis
    return factor._replace(outer=start // axis.start, example=end // start)


def _create_reshape_ambiguity(
    op: Operator,
    located_factors: list[tuple[MemoryInterval, ExtentFactor | None]],
    index: int,
    candidates: list[int],
    inferred_axis: int | None,
) -> Ambiguity:
    (interval, factor), old, new = (
        located_factors[index],
        to_static_shape(op.inputs[0].dims),
        to_static_shape(op.output.dims),
    )
    assert factor is not None
    intervals, is_batch = _compute_intervals(new), factor.extent.is_batch
    if interval.start < interval.end:
        likely = [k for k in candidates if _is_overlapping(interval, intervals[k])]
        likely_axis = inferred_axis if inferred_axis in likely else None
        is_silent = is_batch and len(likely) == 1
    else:
        # Dimensions of 1 most likely keep their order, and the batch prefers an axis of its own.
        ones = [k for k in candidates if new[k] == 1]
        coincident = [i for i, (other, _) in enumerate(located_factors) if other == interval]
        likely = candidates[::-1]
        likely_axis = (
            ones[0] if ones and is_batch else inferred_axis if inferred_axis in candidates else None
        )
        if len(ones) == len(coincident):
            likely_axis = ones[coincident.index(index)]
        elif ones and likely_axis is None:
            likely = ones
        elif (
            ones
            and is_batch
            and inferred_axis in candidates
            and coincident.index(index) >= len(ones)
        ):
            # In (1, n, 4) to (1, -1), the new 1 may be either the fixed dimension or the batch.
            likely, likely_axis = [ones[0], inferred_axis], None
        is_silent = is_batch and likely_axis is not None and len(ones) in (1, len(coincident))
    likely = likely if likely_axis is None else [likely_axis]
    candidates = list(dict.fromkeys([*likely, *candidates]))
    intersections = tuple(
        _intersect_factor(factor, interval, intervals[k]).example for k in candidates
    )
    return Ambiguity(
        op.output,
        f"reshapes {format_shape(old)} to {format_shape(new)}, and the output axis of the "
        "dimension "
        f"that was {factor.example} is ambiguous",
        {f"axis{k}": f"the dimension {new[k]} changes" for k in candidates},
        [f"axis{k}" for k in likely],
        [factor.extent],
        key=(old, new, inferred_axis, interval, factor.input_changes, index),
        group=(factor.input_changes, intersections),
        is_silent=is_silent,
    )
