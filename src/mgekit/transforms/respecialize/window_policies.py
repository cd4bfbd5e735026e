"""Shape policies of operators with a length in their params: pooling windows, padding, top k."""

from collections.abc import Sequence

from mgekit import params
from mgekit.graph.nodes import Operator, Var, apply
from mgekit.graph.shapes import to_static_shape
from mgekit.operators.core.layouts import IMAGE_LAYOUTS
from mgekit.operators.core.shape import as_shape_var
from mgekit.operators.vision.images import get_spatial_axes
from mgekit.transforms.respecialize.constant_policies import evaluate_constant
from mgekit.transforms.respecialize.shape_analysis import Ambiguity, ShapeAnalysis
from mgekit.transforms.respecialize.symbolic_dims import (
    Extent,
    ExtentBuilder,
    is_fraction_of,
    select_image_extents,
)

#: The padding of a 7x7 filter.
_MAX_CONVENTIONAL_PADDING = 3
#: The largest number of bins along an axis of a pooling pyramid.
_MAX_BIN_COUNT = 8


def analyze_pooling(
    analysis: ShapeAnalysis, op: Operator, inputs: list[Var]
) -> list[list[Extent]] | None:
    """A window is ambiguous if it covered an axis, or divided it into a few large bins."""
    x, y, p = op.inputs[0], op.output, op.param
    if not (x.is_static and y.is_static) or p.format not in IMAGE_LAYOUTS or p.pad_h or p.pad_w:
        return None
    axes = get_spatial_axes(x, p.format)
    binned, is_adaptive = [], True
    for axis, window, stride in zip(axes, (p.window_h, p.window_w), (p.stride_h, p.stride_w)):
        extent, bin_count = analysis.extents[x][axis], int(y.dims[axis])
        is_tiling = window == stride or window + (bin_count - 1) * stride == extent.example
        is_unusual = stride > 2 or (p.window_h, p.window_w, stride) == (1, 1, 1)
        has_large_bins = is_unusual and bin_count <= _MAX_BIN_COUNT
        is_global = window == extent.example and (window > 1 or y.dims[axes[0]] == y.dims[axes[1]])
        is_fraction = window > 3 and is_fraction_of(window, extent.example)
        if extent.factors and (is_global or is_fraction or (is_tiling and has_large_bins)):
            binned.append(axis)
        adaptive_stride = extent.example // bin_count
        is_adaptive &= window == extent.example - (bin_count - 1) * adaptive_stride
        is_adaptive &= bin_count == 1 or stride == adaptive_stride
        is_adaptive &= axis in binned or not extent.factors or window == 1
    if not binned:
        return None
    policies = {"keep": "the window stays fixed"}
    if is_adaptive:
        policies["scale"] = "the window scales with the image, as in adaptive pooling"
    is_global = all(y.dims[axis] == 1 for axis in binned)
    ambiguity = Ambiguity(
        y,
        f"pools an image of {x.dims[axes[0]]}x{x.dims[axes[1]]} with a window of "
        f"{p.window_h}x{p.window_w}",
        policies,
        ["scale" if is_adaptive and is_global else "keep"],
        [analysis.extents[x][axis] for axis in binned],
        key=(y, "window"),
        group=tuple(policies),
        # A fixed window has the same output shape for a range of image sizes.
        unprovable_policies=["scale"],
    )
    if analysis.select_policy(ambiguity) == "keep":
        return None
    extents = [
        Extent(int(y.dims[axis])) if axis in binned else extent
        for axis, extent in enumerate(analysis.extents[x])
    ]
    for axis in axes:
        extents[axis] = extents[axis] if extents[axis].factors else Extent(int(y.dims[axis]))

    def build_adaptive_pooling(inputs: Sequence[Var], build_extent: ExtentBuilder) -> Var:
        size = as_shape_var([build_extent(extents[axis]) for axis in axes])
        return apply("AdaptivePooling", [inputs[0], size], params.AdaptivePooling(p.mode, p.format))

    analysis.replacements[op] = build_adaptive_pooling
    return [extents]


def analyze_convolution(analysis: ShapeAnalysis, op: Operator, inputs: list[Var]) -> None:
    """A stride that skips pixels, or a uniform filter that was a global pooling."""
    x, weight, y = *op.inputs[:2], op.output
    if op.param.format != "NCHW" or not (x.is_static and y.is_static and weight.is_static):
        return
    image = [extent for extent in analysis.extents[x][2:] if extent.factors]
    strides = (op.param.stride_h, op.param.stride_w)
    for extent, stride, length in zip(analysis.extents[x][2:], strides, weight.dims[-2:]):
        if (
            extent.factors
            and stride > 2 * int(length) + 1
            and is_fraction_of(stride, extent.example)
        ):
            description = f"has the stride {stride} for the old dimension {extent.example}"
            analysis.report_stale(y, description, [extent])
    is_global = weight.dims[-2:] == x.dims[2:] != (1, 1) and y.dims[2:] == (1, 1)
    array = evaluate_constant(analysis, weight) if image and is_global else None
    if array is not None and (array == array[..., :1, :1]).all():
        analysis.report_stale(y, "has a uniform filter that covered the whole image", image)


def analyze_padding(analysis: ShapeAnalysis, op: Operator, inputs: list[Var]) -> None:
    if not (op.inputs[0].is_static and op.output.is_static):
        return
    image = select_image_extents(analysis.extents[op.inputs[0]])
    if image and op.output.dims == op.inputs[0].dims:
        analysis.report_stale(op.output, "adds no padding at the old shape", image)
    for axis, extent in enumerate(analysis.extents[op.inputs[0]]):
        front, back = (getattr(op.param, f"{side}_offset_dim{axis}") for side in ("front", "back"))
        _report_stale_padding(analysis, op, axis, extent, front, back)


def analyze_concat(analysis: ShapeAnalysis, op: Operator, inputs: list[Var]) -> None:
    """A Concat of a tensor and zeros is padding."""
    if len(op.inputs) != 2 or not op.output.is_static or op.output.ndim == 0:
        return
    (x, tail), axis = op.inputs, op.param.axis % op.output.ndim
    extent, length = analysis.extents[x][axis], analysis.extents[tail][axis]
    array = evaluate_constant(analysis, tail) if extent.factors and not length.factors else None
    if array is not None and not array.any():
        _report_stale_padding(analysis, op, axis, extent, 0, length.example)


def _report_stale_padding(
    analysis: ShapeAnalysis, op: Operator, axis: int, extent: Extent, front: int, back: int
) -> None:
    """Padding to a multiple of a power of 2 or to a fixed size, or by a fraction of the axis."""
    old, shape = extent.example, to_static_shape(op.output.dims)
    total = old + front + back
    is_large = max(front, back) > _MAX_CONVENTIONAL_PADDING
    is_aligning = (back > front or is_large) and total & -total > front + back
    is_square = len(shape) == 4 and axis > 0 and total in (*shape[1:axis], *shape[axis + 1 :])
    is_square &= shape.count(total) > to_static_shape(op.inputs[0].dims).count(total) > 0
    is_filling = (is_large and (back > front or is_square)) or (is_square and back > front + 1)
    is_fraction = any(is_fraction_of(n, old) for n in (front, back) if n > 2 or n == old > 1)
    # An axis that needed no padding at the old shape may need some at the new one.
    image = select_image_extents(analysis.extents[op.inputs[0]])
    is_image_axis = extent.factors or (len(shape) == 4 and axis > 1)
    if front + back and is_image_axis and (is_aligning or is_fraction or is_filling):
        description = f"pads axis {axis} from the old dimension {old} to {total}"
        if extents := [*image, extent] if extent.factors else image:
            analysis.report_stale(op.output, description, extents)


def analyze_top_k(analysis: ShapeAnalysis, op: Operator, inputs: list[Var]) -> None:
    extents, count = analysis.extents[op.inputs[0]], evaluate_constant(analysis, op.inputs[1])
    if count is None or not extents or not extents[-1].factors:
        return
    extent, k = extents[-1], int(count.item())
    if abs(k) < 2 or not is_fraction_of(abs(k), extent.example):
        return
    policies = {"keep": "the count stays fixed", "scale": "the count scales with the axis"}
    description = f"selects the top {abs(k)} of the old {extent.example} elements"
    ambiguity = Ambiguity(
        op.output, description, policies, ["keep"], [extent], (op.output, "k"), tuple(policies)
    )

    def edit_inputs(inputs: list[Var], build_extent: ExtentBuilder) -> None:
        length = build_extent(extent.scale_to(abs(k)))
        inputs[1] = as_shape_var([length if k > 0 else -length])

    if analysis.select_policy(ambiguity) == "scale":
        analysis.add_edit(op, inputs, edit_inputs)
