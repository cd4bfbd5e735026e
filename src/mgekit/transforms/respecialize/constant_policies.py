"""Shape policies of constants whose shape derives from the old input shape."""

import contextlib
import itertools
import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from mgekit import limits
from mgekit.dtypes import FLOAT32, Array
from mgekit.errors import MgekitError
from mgekit.graph.interpreter import Context, build_numpy_runner
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.rewrite import sort_topologically
from mgekit.graph.shapes import Dim, Symbol, require
from mgekit.graph.validation import check_size
from mgekit.operators.core import tensors
from mgekit.operators.core.ranges import arange
from mgekit.operators.core.shape import broadcast_to, reshape, shape_of
from mgekit.operators.indexing.slicing import slice_axis
from mgekit.operators.vision.resize import interpolate
from mgekit.transforms.respecialize.shape_analysis import Ambiguity, ShapeAnalysis
from mgekit.transforms.respecialize.symbolic_dims import Extent, ExtentBuilder, ExtentFactor

KEEP_DESCRIPTION = "the constant stays unchanged"
_POLICIES = {
    "keep": KEEP_DESCRIPTION,
    "crop": "take the leading values, for a smaller dimension",
    "extend": "extrapolate with a constant step, as for a coordinate grid",
    "interpolate": "resize linearly, as for the position embeddings of an image",
}


def evaluate_constant(analysis: ShapeAnalysis, var: Var) -> Array | None:
    """The value of an input-independent tensor at the old shapes, or None."""
    if var in analysis.input_independent:
        if var.is_known:
            return var.value
        with contextlib.suppress(MgekitError):
            for op in sort_topologically([var]):
                check_size(op, limits.TRIAL_BYTES)
            return build_numpy_runner([], [var], Context())([])[0]
    return None


def resize_constant_operands(
    analysis: ShapeAnalysis, op: Operator, inputs: list[Var], pairs: Sequence[tuple[Dim, Dim]]
) -> bool:
    """Resize the constant operands that must match a variable extent. Return whether any was.

    Each candidate axis gets a fresh symbol, and the shape rule reveals what it must equal.
    """
    constrained_dims = {n for pair in pairs for n in pair if isinstance(n, int)}
    probes = list(inputs)
    locations: dict[Dim, tuple[int, int]] = {}
    for position, var in enumerate(op.inputs):
        is_resizable = var in analysis.constants and var not in analysis.asserted
        if is_resizable and var.is_static and constrained_dims & set(var.dims):
            dims = [Symbol() if n in constrained_dims else n for n in var.dims]
            locations |= {dim: (position, k) for k, dim in enumerate(dims) if dim not in var.dims}
            probes[position] = tensors.input("probe", var.dtype, dims)
    outputs, pairs = analysis.infer_with_constraints(op, probes) if locations else (None, [])
    # A dimension that the output lacks is contracted, and weights are not resized along those.
    output_dims = {dim for var in outputs or () if var.shape for dim in var.dims}
    variable_extents: dict[Dim, Extent | None] = {
        dim: analysis.get_extent(dim) for dim in output_dims
    }
    for a, b in [*pairs, *reversed(pairs)]:
        variable_extents[a] = variable_extents[b] = variable_extents.get(a) or variable_extents.get(
            b
        )
    has_resized = False
    for dim, (position, k) in locations.items():
        extent, var = variable_extents.get(dim), op.inputs[position]
        if extent and extent.factors and extent.example == var.dims[k]:
            has_resized |= _resize_operand(analysis, op, inputs, position, k, extent)
    return has_resized


def _resize_operand(
    analysis: ShapeAnalysis,
    op: Operator,
    inputs: list[Var],
    position: int,
    axis: int,
    extent: Extent,
) -> bool:
    var = op.inputs[position]
    array = evaluate_constant(analysis, var)
    if array is None:
        return False
    description = f"is a constant with the old dimension {extent.example} at axis {axis}"
    factors = extent.factors
    if any(a.outer * a.example > b.outer for a, b in itertools.pairwise(factors)):
        factors = ()  # their order in memory is not known
    views = [_view_as_rank_3(array, axis, factor.outer, factor.example) for factor in factors]
    if all(
        (view == view[:, :1]).all()
        for view in views or [_view_as_rank_3(array, axis, 1, extent.example)]
    ):
        policy = "repeat"
        # Every policy gives the same values. But a single row may be the start of any table.
        if extent.example == 1 and not (extent.is_batch or extent.is_unresolved):
            policies = {"repeat": "repeat its only row", "keep": KEEP_DESCRIPTION}
            ambiguity = Ambiguity(
                var, description, policies, ["repeat"], [extent], (var, axis), affects_shapes=False
            )
            policy = analysis.select_policy(ambiguity)
    elif extent.is_unresolved:
        return False
    else:
        # Rows concatenated before an image's, such as a class token, cannot be interpolated.
        names = (
            list(_POLICIES)
            if factors and extent not in analysis.concat_segments
            else ["keep", "crop"]
        )
        names = [name for name in names if name != "interpolate" or var.dtype.is_float]
        policies = {name: _POLICIES[name] for name in names}
        likely = [_guess_table_policy(views, names)]
        ambiguity = Ambiguity(
            var, description, policies, likely, [extent], (var, axis), affects_shapes=False
        )
        policy = analysis.select_policy(ambiguity)
    if policy == "keep":
        return False
    analysis.resized.add(var)
    analysis.edits.setdefault(op, []).append(
        partial(_build_resized_constant, position, axis, extent, factors, policy)
    )
    dims = list(inputs[position].dims)
    dims[axis] = analysis.get_symbol(extent)
    inputs[position] = tensors.input("grown", var.dtype, dims)
    return True


def _guess_table_policy(views: Sequence[Array], names: Sequence[str]) -> str:
    """Extend a grid, interpolate the embeddings of an image, and crop those of a sequence."""
    steps = [np.diff(np.asarray(view, float), axis=1) for view in views]
    is_linear = all(np.allclose(step, step[:, :1], 1e-4, 0) for step in steps)
    if is_linear and "extend" in names:
        return "extend"
    return "interpolate" if len(views) > 1 and "interpolate" in names else "crop"


def _view_as_rank_3(array: Array, axis: int, outer: int, length: int) -> Array:
    return array.reshape(math.prod(array.shape[:axis]) * outer, length, -1)


def _build_resized_constant(
    position: int,
    axis: int,
    extent: Extent,
    factors: Sequence[ExtentFactor],
    policy: str,
    inputs: list[Var],
    build_extent: ExtentBuilder,
) -> None:
    """Resize each factor of one axis, innermost first, as the middle axis of a rank-3 view."""
    x = inputs[position]
    shape = [build_extent(extent) if k == axis else shape_of(x, k) for k in range(x.ndim)]
    before = math.prod(shape[:axis], start=1)
    segments = [(p.outer, p.extent) for p in reversed(factors)] or [(1, extent)]
    for outer, segment in segments:
        x = reshape(x, [before * outer, segment.example, -1])
        length, first = build_extent(segment), slice_axis(x, 1, 0, 1)
        if policy == "repeat" or segment.example == 1:
            x = broadcast_to(first, [shape_of(x, 0), length, shape_of(x, 2)])
        elif policy == "crop":
            x = slice_axis(x, 1, 0, length)
            is_long_enough = (
                isinstance(length, int)
                or not length.is_known
                or length.get_elements() == x.dims[1:2]
            )
            message = (
                f"a constant with {segment.example} values along axis {axis}, too few to crop "
                "to the new dimension"
            )
            require(is_long_enough, message)
        elif policy == "extend":
            steps = arange(length).astype(x.dtype).reshape(-1, 1)
            x = first + (slice_axis(x, 1, 1, 2) - first) * steps
        else:
            rows = x.transpose(0, 2, 1).astype(FLOAT32)
            x = interpolate(rows, [length], mode="linear").transpose(0, 2, 1).astype(x.dtype)
    inputs[position] = reshape(x, shape)
