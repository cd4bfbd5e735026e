"""Shape policies of slices and Split, whose offsets may derive from the old dimension."""

import itertools
from dataclasses import replace
from functools import partial

from mgekit.graph.nodes import Operator, Var
from mgekit.operators.core.shape import as_shape_var
from mgekit.operators.indexing.slicing import IndexItem, parse_index_items
from mgekit.transforms.respecialize.shape_analysis import DATA_DEPENDENT, Ambiguity, ShapeAnalysis
from mgekit.transforms.respecialize.symbolic_dims import (
    Extent,
    ExtentBuilder,
    TensorAxis,
    create_symbolic_extent,
    is_fraction_of,
)

_SLICE_POLICIES = {
    "keep": "the index stays fixed",
    "end": "the index keeps its distance from the end",
    "scale": "the index scales with the axis",
    "middle": "the slice stays centered",
}


def analyze_subtensor(
    analysis: ShapeAnalysis, op: Operator, inputs: list[Var]
) -> list[list[Extent]] | None:
    x, is_read = op.inputs[0], op.type == "Subtensor"
    if not x.is_static or not op.output.is_static:
        return None
    # A table, such as position embeddings, may have been sliced to match a variable dimension.
    is_table = x in analysis.constants and (x.ndim > 1 or x.dtype != "int32" or not x.is_known)
    items = {i.axis: i for i in parse_index_items(op, range(2 - is_read, len(inputs)))}
    output_axes = [k for k in range(x.ndim) if k not in items or items[k].idx is None]
    value = () if is_read else analysis.extents[op.inputs[1]]
    written = dict(zip(reversed(output_axes), reversed(value)))
    extents = dict(enumerate(analysis.extents[x]))
    for k, item in items.items():
        extent = extents[k]
        known = [
            input_index is None or (inputs[input_index].is_known and inputs[input_index].is_static)
            for input_index in item.parts
        ]
        if not all(known):
            extents[k] = Extent(DATA_DEPENDENT)
            continue
        begin, end, step, index = (
            input_index and int(inputs[input_index].get_elements()[0]) for input_index in item.parts
        )
        if (
            index is None
            and step in (None, 1)
            and (segment := _match_concat_segment(analysis, op, inputs, item))
        ):
            extents[k] = segment
            continue
        count = len(range(extent.example)[begin:end:step])
        result, length = (
            TensorAxis(op.output, output_axes.index(k) if k in output_axes else 0),
            None,
        )
        if step in (None, 1) and (begin or 0) >= 0 and end and 0 < end <= extent.example and count:
            if is_read and (is_table or (extent.factors and extent.example > 1)):
                length = analysis.resolve_extent(result) or (
                    _select_crop_extent(analysis, result, extent) if end == 1 else None
                )
            elif k in written and written[k].example == count and written[k].factors:
                length = written[k]
        output_extent = _update_bounds(
            analysis, op, inputs, item, IndexItem(k, begin, end, step, index), length, count
        )
        extents[k] = output_extent or (
            create_symbolic_extent(result, extent.input_changes) if is_read else extent
        )
    if (
        not is_read
        or not output_axes
        or Extent(DATA_DEPENDENT) in [extents[k] for k in output_axes]
    ):
        return None
    if not any(extent.factors for extent in extents.values()):
        return None  # so that a slice of a shape keeps its value
    return [[extents[k] for k in output_axes]]


def _select_crop_extent(
    analysis: ShapeAnalysis, result: TensorAxis, extent: Extent
) -> Extent | None:
    """The extent of a `[:1]`, if the same input axis also gave another tensor a dimension of 1."""
    ones = [
        other
        for other in analysis.first_axes
        if other.example == 1 and other.input_changes == extent.input_changes
    ]
    if not ones or extent.is_batch:
        return None
    policies = {
        "follow": "crop to the tensor whose dimension was 1",
        "keep": _SLICE_POLICIES["keep"],
    }
    description = f"is sliced to length 1 along axis {result.position}"
    ambiguity = Ambiguity(result.var, description, policies, ["follow"], ones, result, "crop")
    return ones[-1] if analysis.select_policy(ambiguity) == "follow" else Extent(1)


def _match_concat_segment(
    analysis: ShapeAnalysis, op: Operator, inputs: list[Var], item: IndexItem[int]
) -> Extent | None:
    """If a slice selects exactly one input of a Concat, keep it selecting that segment."""
    total_extent = analysis.extents[op.inputs[0]][item.axis]
    segments = analysis.concat_segments.get(total_extent, [])
    begin, end = (at and int(inputs[at].get_elements()[0]) for at in (item.begin, item.end))
    selection = range(total_extent.example)[begin:end]
    boundaries = list(itertools.accumulate((segment.example for segment in segments), initial=0))
    if (selection.start, selection.stop) not in (spans := list(itertools.pairwise(boundaries))):
        return None
    index = spans.index((selection.start, selection.stop))
    # A negative bound counts the segments after it.
    bounds = [
        (
            input_index,
            -1 if bound < 0 else 1,
            segments[boundary:] if bound < 0 else segments[:boundary],
        )
        for input_index, bound, boundary in ((item.begin, begin, index), (item.end, end, index + 1))
        if input_index and bound
    ]

    def edit_inputs(inputs: list[Var], build_extent: ExtentBuilder) -> None:
        for input_index, sign, preceding in bounds:
            inputs[input_index] = as_shape_var([sign * sum(map(build_extent, preceding))])

    if any(segment.factors for _, _, preceding in bounds for segment in preceding):
        analysis.add_edit(op, inputs, edit_inputs)
    return segments[index]


def _update_bounds(
    analysis: ShapeAnalysis,
    op: Operator,
    inputs: list[Var],
    input_indices: IndexItem[int],
    item: IndexItem[int],
    length: Extent | None,
    count: int,
) -> Extent | None:
    """Update the bounds along one axis. Return the output extent, or None if it is a new source.

    `input_indices` locates each bound in `inputs`, and `item` has their values.
    """
    extent = analysis.extents[op.inputs[0]][item.axis]
    old, first = extent.example, item.begin if item.idx is None else item.idx
    # A slice whose bounds both count from the same end has a fixed length.
    first = first or 0
    end = item.end if item.end is not None and item.end <= old else None
    # A crop to another tensor's dimension of 1 broadcasts, so no conflict reveals that it is stale.
    ones = [other for other in analysis.first_axes if other.example == 1 and not other.is_batch]
    movable: dict[int, int] = {}
    if first > 1 or (first and first * 2 >= old) or (item.idx == 0 and old == 1):
        movable[input_indices.begin or input_indices.idx or 0] = first
    if input_indices.end and end and end > 0 and length is None and (end > 1 or old <= 2 or ones):
        movable[input_indices.end] = end
    for input_index, bound in (
        (input_indices.begin or input_indices.idx, first),
        (input_indices.end, end),
    ):
        if input_index and bound and bound < -1 and is_fraction_of(-bound, old):
            movable[input_index] = bound  # as in `x[-(n // 2) :]`
    step = abs(item.step or 1)
    if extent.factors and step > 2 and is_fraction_of(step, old):
        description = f"has the step {step} along axis {item.axis}, whose dimension was {old}"
        analysis.report_stale(op.output, description, [extent])
    policy = "keep"
    if extent.factors and movable:
        ambiguity = _create_slice_ambiguity(op, item, extent, list(movable.values()), length)
        equal_extents = [
            other for other in analysis.first_axes if other.example in movable.values()
        ]
        policy = analysis.select_policy(replace(ambiguity, extents=[extent, *equal_extents]))

    def edit_inputs(inputs: list[Var], build_extent: ExtentBuilder) -> None:
        new = build_extent(extent)
        for input_index, bound in movable.items():
            if policy == "scale":
                offset = new * abs(bound) // old
                inputs[input_index] = as_shape_var([offset if bound >= 0 else -offset])
            elif policy == "middle":
                margin = (new - build_extent(length or Extent(count))) // 2
                inputs[input_index] = as_shape_var([margin + (bound - first)])
            elif policy == "end" and input_index == max(movable) and bound >= 0:
                inputs[input_index] = as_shape_var([new - (old - bound)])
        if length is not None and input_indices.end:
            begin = inputs[input_indices.begin] if input_indices.begin else 0
            inputs[input_indices.end] = as_shape_var([build_extent(length) + begin])

    if policy != "keep" or (length and length.factors):
        analysis.add_edit(op, inputs, edit_inputs)
    if length is not None:
        return length
    is_fixed = (first < 0) == (end is None or end < 0) and policy in ("keep", "middle")
    if item.idx is not None or not extent.factors or (is_fixed and (item.step or 1) > 0):
        return Extent(count)
    is_full_range = count == old > 1 or (
        (first, item.end) == (0, None) and abs(item.step or 1) == 1
    )
    return extent if is_full_range else None


def _create_slice_ambiguity(
    op: Operator, item: IndexItem[int], extent: Extent, bounds: list[int], length: Extent | None
) -> Ambiguity:
    old = extent.example
    names = ["keep", "end", "scale"]
    likely_policy = "keep"
    if min(bounds) < 0:
        names = ["keep", "scale"] if max(bounds) < 0 else names
    elif item.begin and item.end and abs(item.begin - (old - item.end)) <= 1:
        names.append("middle")
        likely_policy = "middle" if length else likely_policy
    elif item.idx is None and bounds[-1] == old:
        likely_policy = "keep" if len(bounds) == 1 else "end"
    elif item.idx == old - 1 > 0:
        likely_policy = "end"
    elif item.idx is None and old > 2 and old / 2 in bounds:
        likely_policy = "scale"
    selection = f"{item.begin or ''}:{item.end or ''}" if item.idx is None else str(item.idx)
    return Ambiguity(
        op.output,
        f"selects [{selection}] along axis {item.axis} of its input, whose dimension was {old}",
        {name: _SLICE_POLICIES[name] for name in names},
        [likely_policy],
        [extent],
        key=(op.output, item.axis),
        group=(old, extent.input_changes, len(names)),
    )


def analyze_split(
    analysis: ShapeAnalysis, op: Operator, inputs: list[Var]
) -> list[list[Extent]] | None:
    x, outputs = op.inputs[0], op.outputs
    if not x.is_static or not all(var.is_known for var in inputs[1:]):
        return None
    axis = op.param.axis % x.ndim
    total_extent, old = analysis.extents[x][axis], [int(var.dims[axis]) for var in outputs]
    if not total_extent.factors:
        return None
    # A Split at the boundaries of a Concat is its inverse.
    known: list[Extent | None] = list(analysis.concat_segments.get(total_extent, []))
    if [extent and extent.example for extent in known] != old:
        known = [
            analysis.resolve_extent(TensorAxis(var, axis)) if n else Extent(0)
            for var, n in zip(outputs, old)
        ]
    unconstrained = [i for i, extent in enumerate(known) if extent is None]
    remainder_index = unconstrained[0] if unconstrained else None
    is_even = (
        len(unconstrained) == len(old) and max(old) - min(old) <= 1 and old == sorted(old)[::-1]
    )
    if len(unconstrained) > 1:
        policies = {"scale": "all parts scale proportionally"}
        policies |= {
            f"part{i}": f"the part of length {old[i]} is the remainder" for i in unconstrained
        }
        description = f"splits its input's axis {axis} into {old}"
        key = (op.output, "split")
        policy = analysis.select_policy(
            Ambiguity(
                op.output,
                description,
                policies,
                ["scale" if is_even else f"part{max(unconstrained, key=old.__getitem__)}"],
                [total_extent],
                key,
                tuple(old),
            )
        )
        is_even = is_even and policy == "scale"
        remainder_index = (
            unconstrained[-1] if policy == "scale" else int(policy.removeprefix("part"))
        )
        for i in set(unconstrained) - {remainder_index}:
            known[i] = total_extent.scale_to(old[i]) if policy == "scale" else Extent(old[i])
    analysis.edits[op] = [partial(_set_split_lengths, total_extent, known, is_even)]
    extents = [
        create_symbolic_extent(TensorAxis(var, axis), total_extent.input_changes)
        if extent is None or is_even
        else extent
        for var, extent in zip(outputs, known)
    ]
    return [
        [*analysis.extents[x][:axis], extent, *analysis.extents[x][axis + 1 :]]
        for extent in extents
    ]


def _set_split_lengths(
    total_extent: Extent,
    known: list[Extent | None],
    is_even: bool,
    inputs: list[Var],
    build_extent: ExtentBuilder,
) -> None:
    """Set the lengths of a Split. The output whose extent is None gets the remainder."""
    total, count = build_extent(total_extent), len(known)
    if is_even:  # the first parts are the longer ones, as in MegEngine
        lengths = [(total + (count - 1 - i)) // count for i in range(count)]
    else:
        lengths = [build_extent(extent) if extent else 0 for extent in known]
        lengths = [n if extent else total - sum(lengths) for extent, n in zip(known, lengths)]
    inputs[1:] = [as_shape_var([length]) for length in lengths]
