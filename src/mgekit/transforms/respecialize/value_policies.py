"""Shape policies of constants whose value Python may have computed from an old dimension.

No shape constraint reveals the `w` of `argmax // w` or the `h * w` of `sum / (h * w)`. A constant
is ambiguous if it equals a simple formula of an extent. The match is strong if `value_flow` also
connects the two, and otherwise needs a value that is too specific to be a convention.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from mgekit.dtypes import FLOAT32, Array
from mgekit.graph.model import Model
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.rewrite import sort_topologically
from mgekit.graph.shapes import to_static_shape
from mgekit.operators.core.arithmetic import equal, round_to_even, where
from mgekit.operators.core.tensors import as_var
from mgekit.transforms.respecialize.constant_policies import KEEP_DESCRIPTION, evaluate_constant
from mgekit.transforms.respecialize.shape_analysis import Ambiguity, ShapeAnalysis
from mgekit.transforms.respecialize.symbolic_dims import (
    Extent,
    ExtentBuilder,
    multiply_extents,
    select_image_extents,
)
from mgekit.transforms.respecialize.value_flow import ValueFlow, merge_flows, trace_value_flows

#: Without a data flow from the dimension, these values are conventions: ReLU6, the pixel range.
_CONVENTIONAL_VALUES = (0, 0.5, 1, 1.5, 2, 2.5, 3, 4, 5, 6, 127.5, 255)
_FLOAT32_TOLERANCE = 5e-7
#: A constant with more distinct values than this is a table, and only its range is compared.
_MAX_DISTINCT_VALUES = 4
#: The largest matrix whose elements are compared: a homogeneous transform of coordinates.
_MAX_MATRIX_SIZE = 16
_COMPARISON_MODES = ("EQ", "NEQ", "LT", "LEQ", "MAX", "MIN")
_OPERAND_TYPES = ("Broadcast", "Concat", "MaskedFill", "MatrixMul", "SetSubtensor", "Where")
#: These take coordinates of their first input in their second.
_SAMPLING_TYPES = (
    "DeformablePSROIPooling",
    "ROIAlign",
    "ROIPooling",
    "Remap",
    "WarpAffine",
    "WarpPerspective",
)


#: The value of a formula at the old shape, with its offset and its exponent.
type _Candidate = tuple[float, int, float]


class _Formula(NamedTuple):
    """A value is proportional to `(extent + offset) ** exponent`."""

    extent: Extent
    offset: int = 0
    exponent: float = 1
    #: Whether the data flow leaves little doubt that the value derives from `extent`.
    is_strong: bool = False

    @property
    def example(self) -> float:
        return float((self.extent.example + self.offset) ** self.exponent)


def analyze_constant_values(
    analysis: ShapeAnalysis, model: Model, order: Sequence[Operator]
) -> None:
    """Record an ambiguity for each constant whose value may be stale at the new shapes."""
    flows = trace_value_flows(analysis, order)
    # The extents that a value most likely derives from: input dimensions, and areas so far.
    characteristic = dict.fromkeys(
        extent
        for var in model.inputs
        for extent in select_image_extents(analysis.extents.get(var, ()))
    )
    strides = _collect_grid_constants(analysis, order, flows)
    for op in order:
        if not op.outputs or op.output in analysis.constants:
            continue
        area = multiply_extents(select_image_extents(analysis.extents[op.output]))
        if len(area.factors) > 1:
            characteristic[area] = None
        constants = {
            position: var for position, var in enumerate(op.inputs) if _is_constant(analysis, var)
        }
        for position in constants:
            if "Indexing" in op.type or op.type in _SAMPLING_TYPES:
                _analyze_lookup(analysis, op, position, flows)
            elif _is_value_operand(op, position):
                _analyze_operand(analysis, op, position, flows, list(characteristic), strides)
    for var in model.outputs:
        if _is_constant(analysis, var) and not _is_weight(var):
            _analyze_constant_output(analysis, var, list(characteristic))


def _collect_grid_constants(
    analysis: ShapeAnalysis, order: Sequence[Operator], flows: Mapping[Var, ValueFlow]
) -> set[float]:
    """The values that are applied to a grid of computed length, such as a detector's strides.

    The source had the dimension as a tensor there, so it did not derive these from it.
    """
    return {
        value
        for op in order
        if op.type == "Elemwise" and flows[op.output].has_computed_grid
        for var in op.inputs
        if _is_constant(analysis, var)
        for value in _summarize_values(analysis, var)[0]
    }


def _is_constant(analysis: ShapeAnalysis, var: Var) -> bool:
    return var in analysis.constants and var.is_static


def _is_weight(var: Var) -> bool:
    """Whether `var` derives from a parameter or a buffer, which is the same at every shape."""
    return any("SharedDeviceTensor" in op.type for op in sort_topologically([var]))


def _is_value_operand(op: Operator, position: int) -> bool:
    """Whether the input at `position` is a number to compute with, and not a shape or a slope."""
    if op.type.startswith("Elemwise"):
        producer = op.inputs[position - 1].owner
        is_negative_part = producer.type == "Elemwise" and producer.param.mode == "MIN"
        is_slope = op.param.mode == "MUL" and is_negative_part and _has_zero_operand(producer)
        return op.param.mode != "PRELU" and not is_slope
    if op.type == "MatrixMul":
        return math.prod(to_static_shape(op.inputs[position].dims)) <= _MAX_MATRIX_SIZE
    positions = {"Broadcast": (0,), "SetSubtensor": (1,)}.get(op.type, (position,))
    return op.type in _OPERAND_TYPES and position in positions


def _has_zero_operand(op: Operator) -> bool:
    return any(var.is_known and not np.any(var.value) for var in op.inputs)


def _analyze_operand(
    analysis: ShapeAnalysis,
    op: Operator,
    position: int,
    flows: Mapping[Var, ValueFlow],
    characteristic: Sequence[Extent],
    strides: set[float],
) -> None:
    var = op.inputs[position]
    operands = [other for other in op.inputs if other not in analysis.constants]
    flow = merge_flows(flows[other] for other in operands)
    if flow.is_shape_arithmetic and op.type != "Broadcast":
        return  # the graph computes with the dimension itself, or asserts something about it
    values, is_complete = _summarize_values(analysis, var)
    mode = op.param.mode if op.type.startswith("Elemwise") else ""
    is_division = "DIV" in mode or "MOD" in mode
    is_scaling = (
        is_division or "MUL" in mode or mode == "POW" or op.type in ("Broadcast", "MatrixMul")
    )
    tolerance = 2e-3 if var.dtype.name in ("float16", "bfloat16") else _FLOAT32_TOLERANCE
    own_extents = analysis.extents[op.output]
    matches: dict[float, list[_Formula]] = {}
    for value in values:
        formulas: list[_Formula] = []
        if abs(value) != 1 or (is_division and position == 1 and not _is_weight(var)):
            formulas += _match_flow(abs(value), flow, is_scaling, tolerance)
        if mode in _COMPARISON_MODES:
            formulas += _match_threshold(abs(value), flow)
        if value not in strides and not _is_attention_scale(value, flow):
            fixed = [extent.example for extent in own_extents if not extent.factors]
            coincidences = _match_coincidence(
                abs(value),
                own_extents,
                [*flow.pooled, *characteristic],
                fixed,
                is_scaling,
                tolerance,
            )
            formulas += [formula for formula in coincidences if not _is_weight(var)]
        if formulas:
            matches[value] = formulas
    if matches:
        _select_value_policy(analysis, op, position, matches, is_complete)
        return
    extents = select_image_extents([*own_extents, *flow.pooled, *characteristic])
    # Half precision is too coarse to tell these formulas from a learned value.
    for value in values if is_complete and tolerance == _FLOAT32_TOLERANCE else ():
        match = _match_nonlinear(abs(value), list(dict.fromkeys(extents)), tolerance)
        if match and not _is_weight(var):
            formula, sources = match
            description = f"has the value {value:g}, which is {formula} at the old shape"
            analysis.report_stale(var, description, sources)


def _is_attention_scale(value: float, flow: ValueFlow) -> bool:
    length = flow.contracted_length or 0
    return any(math.isclose(value**exponent, length, rel_tol=1e-5) for exponent in (2, -2))


def _summarize_values(analysis: ShapeAnalysis, var: Var) -> tuple[list[float], bool]:
    """The nonzero values to compare with extents, and whether the constant has no others."""
    is_numeric = var.dtype.is_float or var.dtype.is_integer
    array = evaluate_constant(analysis, var) if is_numeric else None
    if array is None:
        return [], False
    values: Array = np.unique(np.asarray(array, float))
    if var in analysis.resized and len(values) > 1:  # a table, whose policy sets its values
        return [], False
    values = values[np.isfinite(values) & (values != 0)]
    if len(values) <= _MAX_DISTINCT_VALUES:
        return values.tolist(), True
    return [float(np.abs(values).max()), float(np.abs(values).min())], False


def _match_flow(
    value: float, flow: ValueFlow, is_scaling: bool, tolerance: float
) -> Iterator[_Formula]:
    """The formulas for `value` over the extents that its operand sums over or indexes."""

    def is_multiple(dividend: float, divisor: float) -> bool:
        ratio = dividend / divisor
        is_exact = dividend.is_integer() and dividend < 2**24
        if is_exact or ratio * tolerance > 0.01:
            return is_exact and ratio.is_integer()
        return math.isclose(ratio, max(round(ratio), 1), rel_tol=tolerance)

    extents = [*_list_parts(flow.indexed), *(_list_parts(flow.summed) if is_scaling else ())]
    exact, approximate = [], []
    for extent in extents:
        n = extent.example
        for exponent in (1, -1) if is_scaling else (1,):
            quantity = value**exponent
            candidates: list[_Candidate] = [
                (n, 0, 1),
                (n - 1, -1, 1),
                (n / 2, 0, 1),
                ((n - 1) / 2, -1, 1),
            ]
            candidates += [(math.sqrt(n), 0, 0.5), (n * n, 0, 2)] if flow.has_variable_sum else []
            matches = [
                _Formula(
                    extent,
                    offset,
                    exponent * power,
                    is_strong=example == n or flow.has_variable_sum,
                )
                for example, offset, power in candidates
                if math.isclose(quantity, example, rel_tol=tolerance)
                and (example > 2 or example == n)
            ]
            if matches:
                exact.append(matches[0])
            elif n > 1 and is_multiple(quantity, n):
                approximate.append(_Formula(extent, 0, exponent, is_strong=flow.has_variable_sum))
            elif flow.indexed and is_scaling and exponent == -1 and not (4 * value).is_integer():
                # A rescaling of coordinates to a fixed range, as in `x * (256 / w)`.
                approximate += [
                    _Formula(extent, offset, -1)
                    for offset in (0, -1)
                    if n + offset > 2 and is_multiple(value * (n + offset), 1)
                ]
    yield from sorted([*exact, *approximate], key=lambda formula: not formula.is_strong)


def _match_threshold(value: float, flow: ValueFlow) -> Iterator[_Formula]:
    """A sum that is compared with a percentage of its count, as in `sum(mask) > 0.4 * h * w`."""
    for extent in _list_parts(flow.summed):
        percent = 100 * value / extent.example
        if value > 1 and percent <= 100 and math.isclose(percent, round(percent), rel_tol=1e-6):
            yield _Formula(extent)


def _match_nonlinear(
    value: float, extents: Sequence[Extent], tolerance: float
) -> tuple[str, Sequence[Extent]] | None:
    """A formula for `value` that no policy recomputes, and the extents in it."""
    if (2 * value).is_integer() or math.isclose(1 / value, round(1 / value), rel_tol=tolerance):
        return None  # a simple number equals too many formulas
    formulas: list[tuple[float, str, Sequence[Extent]]] = []
    for extent in extents:
        if (n := extent.example) > 2:
            formulas.append((math.log(n), f"log({n})", [extent]))
            formulas.append((n / (n - 1), f"{n} / {n - 1}", [extent]))
            # A rescaling to a fixed image size, which is typically a multiple of 32 or 100.
            sizes = [round(value * n / step) * step for step in (32, 100)]
            formulas += [(size / n, f"{size} / {n}", [extent]) for size in sizes if size]
    sides = [extent for extent in extents if len(extent.factors) == 1]
    for a, b in itertools.combinations(sides, 2):
        formulas.append(
            (math.hypot(a.example, b.example), f"hypot({a.example}, {b.example})", [a, b])
        )
        formulas.append((a.example / b.example, f"{a.example} / {b.example}", [a, b]))
    for example, text, sources in formulas:
        if math.isclose(value, example, rel_tol=tolerance):
            return text, sources
        if math.isclose(1 / value, example, rel_tol=tolerance):
            return f"1 / ({text})", sources
    return None


def _list_parts(extents: Sequence[Extent]) -> list[Extent]:
    """The products of consecutive `extents`, each of them, and each factor, innermost first."""
    ranges = itertools.combinations(range(len(extents) + 1), 2)
    parts = [multiply_extents(extents[start:end]) for start, end in ranges if end > start + 1]
    for extent in reversed(extents):
        parts.append(extent)
        for factor in reversed(extent.factors):
            stride = extent.example // factor.outer
            parts += [factor.extent, factor.extent.scale_to(stride)]
    return [part for part in dict.fromkeys(parts) if part.factors and part.example > 0]


def _match_coincidence(
    value: float,
    own_extents: Sequence[Extent],
    characteristic: Sequence[Extent],
    fixed_dims: Sequence[int],
    is_scaling: bool,
    tolerance: float,
) -> Iterator[_Formula]:
    """The formulas for `value` over the input dimensions and the operand's own shape."""
    own = [extent for extent in own_extents if extent.example > 0]
    sizes = [multiply_extents(own[start:]) for start in range(len(own))]
    for extent in dict.fromkeys([*reversed(own), *characteristic, *sizes]):
        n = extent.example
        if not extent.factors:
            continue
        candidates: list[_Candidate] = [(n, 0, 1)]
        if len(extent.factors) == 1 and n > 6 and not extent.is_batch:
            candidates += [(n - 1, -1, 1), ((n - 1) / 2, -1, 1), (n / 2, 0, 1)]
        # The square root of a fixed dimension is the scale of an attention layer.
        is_own = extent in (*own, *sizes) and not extent.is_batch
        if is_scaling and is_own and n > 6 and n not in fixed_dims:
            candidates.append((math.sqrt(n), 0, 0.5))
        for example, offset, power in candidates:
            for exponent in (1, -1) if is_scaling else (1,):
                is_match = math.isclose(value**exponent, example, rel_tol=tolerance)
                if is_match and example not in _CONVENTIONAL_VALUES:
                    yield _Formula(extent, offset, exponent * power)


def _select_value_policy(
    analysis: ShapeAnalysis,
    op: Operator,
    position: int,
    matches: Mapping[float, Sequence[_Formula]],
    is_complete: bool,
) -> None:
    var = op.inputs[position]
    # Formulas over the same input dimensions are one policy, in the form that matches best.
    alternatives = {
        value: list({f.extent.input_changes: f for f in reversed(formulas)}.values())
        for value, formulas in matches.items()
    }
    for value, formulas in alternatives.items():
        formulas.sort(key=matches[value].index)
    policies, options = {"keep": KEEP_DESCRIPTION}, {}
    for index in range(max(map(len, alternatives.values())) if is_complete else 0):
        name = f"scale{index + 1 if index else ''}"
        options[name] = {value: f[min(index, len(f) - 1)] for value, f in alternatives.items()}
        policies[name] = ", and ".join(
            f"{value:g} scales with input axis {_format_input_axes(formula.extent)}"
            for value, formula in options[name].items()
        )
    value, (best, *_) = next(iter(alternatives.items()))
    ambiguity = Ambiguity(
        var,
        f"has the value {value:g}, which may derive from the old dimension {best.extent.example}",
        policies,
        ["scale" if options and best.is_strong else "keep"],
        [formula.extent for formulas in matches.values() for formula in formulas],
        key=(var, op),
        affects_shapes=False,
    )
    if (policy := analysis.select_policy(ambiguity)) != "keep":
        analysis.edits.setdefault(op, []).append(partial(_scale_values, position, options[policy]))


def _format_input_axes(extent: Extent) -> str:
    return " and ".join(sorted({str(change.axis) for change in extent.input_changes}))


def _scale_values(
    position: int,
    formulas: Mapping[float, _Formula],
    inputs: list[Var],
    build_extent: ExtentBuilder,
) -> None:
    old = inputs[position]
    for value, formula in formulas.items():
        base = as_var(build_extent(formula.extent) + formula.offset).astype(FLOAT32)
        new = (base if formula.exponent == 1 else base**formula.exponent) * (
            value / formula.example
        )
        new = (new if old.dtype.is_float else round_to_even(new)).astype(old.dtype)
        inputs[position] = where(equal(old, value), new, inputs[position])


def _analyze_lookup(
    analysis: ShapeAnalysis, op: Operator, position: int, flows: Mapping[Var, ValueFlow]
) -> None:
    """Constant indices into a variable extent, or a constant table for indices into one."""
    var, extents = op.inputs[position], analysis.extents[op.inputs[0]]
    if position == 0:
        flow = merge_flows(flows[index] for index in op.inputs[1:])
        for extent in _list_parts(flow.indexed) if flow.has_selected_indices else ():
            if extent.example > 1 and any(n % extent.example == 0 for n in var.shape or () if n):
                description = (
                    f"is a constant with a row for each of the old {extent.example} positions"
                )
                analysis.report_stale(var, description, [extent], is_likely_valid=False)
                return
    elif op.type in _SAMPLING_TYPES:
        image = select_image_extents(extents)
        if position == 1 and image and op not in analysis.aligned_warps:
            analysis.report_stale(var, "is a constant with coordinates in a resized image", image)
    elif var.dtype.is_integer and var not in analysis.resized:
        items = getattr(op.param, "items", None)
        indexed = [extents[item.axis] for item in items] if items and extents else extents[1:]
        indices = evaluate_constant(analysis, var)
        # The first two indices and the last, written as -1, are the same in any longer axis.
        stale = [
            extent
            for extent in indexed
            if extent.factors
            and (indices is None or np.any((abs(indices) > 1) | (indices == extent.example - 1)))
        ]
        if stale:
            analysis.report_stale(var, "is a constant with indices into a resized tensor", stale)


def _analyze_constant_output(
    analysis: ShapeAnalysis, var: Var, characteristic: Sequence[Extent]
) -> None:
    """An output that is a constant, such as the anchor boxes or the image size."""
    lengths = to_static_shape(var.dims)
    extents = [
        extent
        for extent in analysis.first_axes
        if (extent.is_batch and lengths[:1] == (extent.example,) and len(lengths) > 1)
        or (not extent.is_batch and extent.example > 2 and extent.example in lengths)
    ]
    areas = [extent for extent in characteristic if len(extent.factors) > 1 and extent.example > 2]
    extents += [area for area in areas if any(n % area.example == 0 for n in lengths)]
    for value in _summarize_values(analysis, var)[0]:
        matches = _match_coincidence(abs(value), (), characteristic, (), True, _FLOAT32_TOLERANCE)
        extents += [formula.extent for formula in matches]
    if extents:
        description = f"is a constant output for the old dimension {extents[0].example}"
        analysis.report_stale(var, description, extents)
