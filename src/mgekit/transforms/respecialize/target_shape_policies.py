"""Shape policies of operators with a target shape input, such as Resize, Broadcast and Linspace.

A hard-coded target dimension is bound to the extent that its consumers require. If they require
none, it is ambiguous.
"""

import math
from collections.abc import Sequence

import numpy as np

from mgekit.dtypes import FLOAT32
from mgekit.graph.formatting import format_shape
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.shapes import Symbol, to_static_shape
from mgekit.operators.conv.geometry import get_geometry
from mgekit.operators.core.arithmetic import maximum
from mgekit.operators.core.layouts import IMAGE_LAYOUTS, parse_layout_axes
from mgekit.operators.core.shape import as_shape_var, broadcast_to, concat, shape_of, zeros
from mgekit.operators.indexing.slicing import slice_axis
from mgekit.operators.vision.images import get_spatial_axes
from mgekit.transforms.respecialize.constant_policies import evaluate_constant
from mgekit.transforms.respecialize.shape_analysis import Ambiguity, ShapeAnalysis
from mgekit.transforms.respecialize.symbolic_dims import (
    Extent,
    ExtentBuilder,
    TensorAxis,
    create_symbolic_extent,
)

#: The last input is the output's spatial shape for the first, and its full shape for the second.
IMAGE_TARGET_TYPES = ("AdaptivePooling", "Resize", "Resize3D", "WarpAffine", "WarpPerspective")
SHAPE_TARGET_TYPES = (
    "Alloc",
    "Broadcast",
    "Eye",
    "GaussianRNG",
    "Linspace",
    "Reduce",
    "UniformRNG",
)
#: Common scale factors of images.
_COMMON_SCALE_FACTORS = (
    *range(1, 33),
    *(1 / n for n in (2, 3, 4, 8, 16, 32)),
    0.75,
    1.25,
    1.5,
    2.5,
)


def analyze_image_target(analysis: ShapeAnalysis, op: Operator, inputs: list[Var]) -> None:
    x, y = op.inputs[0], op.output
    if op.type != "Resize3D" and op.param.format not in IMAGE_LAYOUTS:
        return  # a warp that also converts the layout is preprocessing to a fixed image size
    axes = (2, 3, 4) if op.type == "Resize3D" else get_spatial_axes(x, op.param.format)
    extents = {
        k: analysis.resolve_extent(TensorAxis(y, k))
        for k in _find_hard_coded_axes(op, inputs, axes)
    }
    is_aligned = _is_align_corners_warp(analysis, op, axes)
    if unconstrained := [k for k, extent in extents.items() if extent is None]:
        is_resize = is_aligned or op.type.startswith("Resize")
        extents.update(
            zip(unconstrained, _select_image_extents(analysis, op, axes, unconstrained, is_resize))
        )
    _set_target_extents(analysis, op, inputs, axes, extents)

    def update_matrix(inputs: list[Var], build_extent: ExtentBuilder) -> None:
        old = concat([shape_of(inputs[0], k) for k in axes])
        steps = (old - 1) / maximum(inputs[2] - 1, 1)
        matrix = concat([steps[::-1], [1.0]]) * np.eye(3)
        inputs[1] = broadcast_to(matrix, [shape_of(inputs[0], 0), 3, 3])

    if is_aligned:
        analysis.aligned_warps.add(op)
    if is_aligned and (
        op in analysis.edits or any(extent.factors for extent in analysis.extents[x])
    ):
        analysis.add_edit(op, inputs, update_matrix)


def _find_hard_coded_axes(op: Operator, inputs: list[Var], axes: Sequence[int]) -> list[int]:
    """The output axes whose target dimension is a constant."""
    if not (op.output.is_static and inputs[-1].is_static) or 0 in op.output.dims:
        return []
    if op.inputs[-1].owner.type == "GetVarShape":  # another tensor's shape, even if that is fixed
        return []
    # Pooling to 1 is a global pooling at any size.
    constant_entries = [
        (k, n) for k, n in zip(axes, inputs[-1].get_elements()) if not isinstance(n, Symbol)
    ]
    return [
        k for k, n in constant_entries if n != 1 or op.type not in ("AdaptivePooling", "Reduce")
    ]


def _set_target_extents(
    analysis: ShapeAnalysis,
    op: Operator,
    inputs: list[Var],
    axes: Sequence[int],
    extents: dict[int, Extent | None],
) -> None:
    def edit_inputs(inputs: list[Var], build_extent: ExtentBuilder) -> None:
        old = inputs[-1]
        lengths = [
            build_extent(extent) if (extent := extents.get(k)) else slice_axis(old, 0, i, i + 1)
            for i, k in enumerate(axes)
        ]
        inputs[-1] = as_shape_var(lengths)

    if any(extent and extent.factors for extent in extents.values()):
        analysis.add_edit(op, inputs, edit_inputs)


def _is_align_corners_warp(analysis: ShapeAnalysis, op: Operator, axes: Sequence[int]) -> bool:
    """Whether `op` is the WarpPerspective that MegEngine emits for `align_corners=True`."""
    x, y = op.inputs[0], op.output
    if op.type != "WarpPerspective" or len(op.inputs) != 3 or not (x.is_static and y.is_static):
        return False
    matrices = evaluate_constant(analysis, op.inputs[1])
    steps = [(int(x.dims[k]) - 1) / max(int(y.dims[k]) - 1, 1) for k in reversed(axes)]
    return matrices is not None and np.allclose(matrices, np.diag([*steps, 1]), 1e-5, 0)


def _select_image_extents(
    analysis: ShapeAnalysis,
    op: Operator,
    axes: Sequence[int],
    unconstrained: list[int],
    is_resize: bool,
) -> list[Extent]:
    x, y = op.inputs[0], op.output
    target = [int(y.dims[k]) for k in axes]
    options = {"keep": [Extent(int(y.dims[k])) for k in unconstrained]}
    descriptions = {"keep": "the dimensions stay fixed"}
    likely_policy = "keep"
    old = [int(x.dims[k]) for k in axes]
    is_downscaled = min(target) > 3 and target in ([n // 2 for n in old], [n // 4 for n in old])
    is_strip = 1 in target and all(y.dims[k] == x.dims[k] for k in unconstrained)
    if (is_resize or is_downscaled or is_strip) and any(
        analysis.extents[x][k].factors for k in unconstrained
    ):
        options["scale"] = [analysis.extents[x][k].scale_to(int(y.dims[k])) for k in unconstrained]
        descriptions["scale"] = "the output scales with the resized tensor"
        is_common = any([int(n * f) for n in old] == target for f in _COMMON_SCALE_FACTORS)
        likely_policy = "scale" if (is_resize and is_common) or is_strip else "keep"
    if match := _find_matching_image(analysis, target):
        var, extents = match
        options["follow"] = [extents[axes.index(k)] for k in unconstrained]
        is_input = var.owner.rules.is_input
        descriptions["follow"] = "the output follows " + (
            f"the input {var.name!r}" if is_input else "the first tensor with those dimensions"
        )
        if op.type != "AdaptivePooling" and (is_input or (is_resize and likely_policy == "keep")):
            likely_policy = "follow"
    precedes_convolutions = not any("Conv" in var.owner.type for var in analysis.extents)
    if (
        precedes_convolutions and [x.dims[k] for k in axes] == target
    ):  # preprocessing to the training size
        likely_policy = "keep"
    description = f"has the hard-coded target shape {format_shape(target)}"
    return _select_extents(analysis, y, description, options, descriptions, likely_policy)


def _find_matching_image(
    analysis: ShapeAnalysis, target: list[int]
) -> tuple[Var, Sequence[Extent]] | None:
    """The first tensor, inputs first, with adjacent variable dimensions equal to `target`."""
    for var in sorted(analysis.extents, key=lambda var: not var.owner.rules.is_input):
        for start in range(len(analysis.extents[var]) - len(target), 0, -1):
            extents = analysis.extents[var][start : start + len(target)]
            if [extent.example for extent in extents] == target and any(
                extent.factors for extent in extents
            ):
                return var, extents
    return None


def _select_extents(
    analysis: ShapeAnalysis,
    var: Var,
    description: str,
    options: dict[str, list[Extent]],
    descriptions: dict[str, str],
    likely_policy: str,
) -> list[Extent]:
    if len(options) == 1:
        return options["keep"]
    extents = [extent for option in options.values() for extent in option]
    ambiguity = Ambiguity(
        var,
        description,
        descriptions,
        [likely_policy],
        extents,
        (var, description),
        tuple(options),
    )
    return options[analysis.select_policy(ambiguity)]


def analyze_shape_target(analysis: ShapeAnalysis, op: Operator, inputs: list[Var]) -> None:
    y = op.output
    if (op.type == "Reduce" and len(inputs) == 1) or not op.inputs[-1].is_static or not y.is_static:
        return
    axes = range(len(op.inputs[-1].get_elements()))
    data = analysis.extents[op.inputs[0]] if op.type in ("Broadcast", "Reduce") else ()
    input_extents = dict(zip(reversed(axes), reversed(data)))
    extents: dict[int, Extent | None] = {}
    for k in _find_hard_coded_axes(op, inputs, axes):
        axis, input_extent = TensorAxis(y, k), input_extents.get(k, Extent(1))
        if input_extent == Extent(1):
            extents[k] = analysis.resolve_extent(axis) or _select_unconstrained_extent(
                analysis, axis, inputs[-1].is_known
            )
        elif input_extent.example == axis.example:
            extents[k] = input_extent
        else:  # a variable dimension whose example is 1 can no longer be broadcast
            analysis.conflicts.append(op)
    _set_target_extents(analysis, op, inputs, axes, extents)
    if op.type == "Linspace" and (count := extents.get(0)) and count.factors:
        _update_linspace_stop(analysis, op, inputs, count)


def _select_unconstrained_extent(
    analysis: ShapeAnalysis, axis: TensorAxis, is_constant_shape: bool
) -> Extent:
    """Resolve an unconstrained dimension: fixed, unless a variable one matches its position."""
    equal_extents = [
        (extent, location)
        for extent, location in analysis.first_axes.items()
        if extent.example == axis.example
    ]
    same_position = [
        extent
        for extent, location in equal_extents
        if (location.position, location.var.ndim) == (axis.position, axis.var.ndim)
    ]
    same_position += [
        extent for extent, _ in equal_extents if extent.is_batch and axis.position == 0
    ]
    others = [extent for extent, _ in equal_extents if axis.example > 1 or not extent.is_batch]
    options = {"keep": [Extent(axis.example)]}
    descriptions = {"keep": "the dimension stays fixed"}
    candidates = [*same_position, *others]
    for input_changes in dict.fromkeys(extent.input_changes for extent in candidates):
        name = f"follow{len(options) if len(options) > 1 else ''}"
        options[name] = [extent for extent in candidates if extent.input_changes == input_changes]
        axes = " and ".join(sorted({str(change.axis) for change in input_changes}))
        descriptions[name] = f"the dimension follows the first equal one from input axis {axes}"
    description = f"has the hard-coded dimension {axis.example} at axis {axis.position}"
    is_single_element = math.prod(to_static_shape(axis.var.dims)) == 1
    likely_policy = (
        "follow" if same_position and is_constant_shape and not is_single_element else "keep"
    )
    return _select_extents(analysis, axis.var, description, options, descriptions, likely_policy)[0]


def _update_linspace_stop(
    analysis: ShapeAnalysis, op: Operator, inputs: list[Var], count: Extent
) -> None:
    """When the count of a Linspace changes, keep its step, as `arange` does, or its endpoints."""
    start, stop = (evaluate_constant(analysis, var) for var in op.inputs[:2])
    if start is None or stop is None:
        return
    interval_count = count.example - op.param.endpoint
    step = (stop.item() - start.item()) / interval_count if interval_count else 1.0
    descriptions = {"count": f"the step stays {step:g}", "span": "the endpoints stay fixed"}
    likely = ["count"] if step == round(step) and (interval_count or start == stop) else ["span"]
    endpoints = (start.item(), stop.item())
    description = f"runs from {start.item():g} to {stop.item():g} in {count.example} values"
    if endpoints == (-1, 1):
        # Normalized coordinates, unless the values are also consecutive integers.
        likely, is_silent = ["span"], interval_count > 2
    elif endpoints == (0, 1):
        # A step such as 1/7 can only come from the count, but one such as 0.25 may be a constant.
        likely, is_silent = ["span"], interval_count > 1 and 10**6 % interval_count != 0
    else:
        is_silent = interval_count > 1 and step == 1 and start.item() in (0, 0.5, 1)
    ambiguity = Ambiguity(
        op.output,
        description,
        descriptions,
        likely,
        [count],
        key=(op.output, "step"),
        is_silent=is_silent,
        affects_shapes=False,
    )

    def edit_inputs(inputs: list[Var], build_extent: ExtentBuilder) -> None:
        inputs[1] = (inputs[2].astype(FLOAT32) - int(op.param.endpoint)) * step + start.item()

    if analysis.select_policy(ambiguity) == "count":
        analysis.add_edit(op, inputs, edit_inputs)


def analyze_transposed_convolution(
    analysis: ShapeAnalysis, op: Operator, inputs: list[Var]
) -> list[list[Extent]] | None:
    """With output padding, the third input is a constant that hard-codes the output shape."""
    y, result = op.inputs[1], op.output
    if len(inputs) < 3 or op.inputs[2] not in analysis.input_independent or not y.is_static:
        return None
    geometry = get_geometry(op.param, op.inputs[0])
    steps = {"N": 1, **dict(zip(geometry.space, geometry.strides))}
    sources = {name: parse_layout_axes(geometry.y_layout).index(name) for name in steps}
    extents, variable_axes = [Extent(n) for n in to_static_shape(result.dims)], {}
    for k, name in enumerate(parse_layout_axes(geometry.x_layout)):
        if name in steps and (extent := analysis.extents[y][sources[name]]).factors:
            extents[k] = (
                extent
                if name == "N"
                else create_symbolic_extent(TensorAxis(result, k), extent.input_changes)
            )
            variable_axes[k] = extent, steps[name]

    def edit_inputs(inputs: list[Var], build_extent: ExtentBuilder) -> None:
        lengths: list[int | Var] = list(to_static_shape(result.dims))
        for k, (extent, step) in variable_axes.items():
            lengths[k] = build_extent(extent) * step + (lengths[k] - extent.example * step)
        inputs[2] = zeros(lengths, inputs[2].dtype)

    if variable_axes:
        analysis.edits[op] = [edit_inputs]
    return [extents]
