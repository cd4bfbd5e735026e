"""Data-flow analysis of how the values of a tensor, rather than its shape, depend on an extent."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from mgekit.graph.nodes import Operator, Var
from mgekit.graph.shapes import MAX_RANK
from mgekit.transforms.respecialize.shape_analysis import ShapeAnalysis
from mgekit.transforms.respecialize.symbolic_dims import Extent, select_image_extents

_MATRIX_PRODUCT_TYPES = ("BatchedMatrixMul", "MatrixMul", "StackedMatrixMul")
#: Besides data movement, these pass the values of their inputs on without a change of units.
_TRANSPARENT_TYPES = (
    "Cumsum",
    "Elemwise",
    "ElemwiseMultiType",
    "PowC",
    "Reduce",
    "TypeCvt",
    "Where",
)


class ValueFlow(NamedTuple):
    #: The extents that the values are sums over, in order.
    summed: tuple[Extent, ...] = ()
    #: The variable extents that the values are indices or coordinates of.
    indexed: tuple[Extent, ...] = ()
    #: Whether some of those indices were selected by data, as by Argmax.
    has_selected_indices: bool = False
    #: Whether the values include a coordinate grid whose length the graph computes.
    has_computed_grid: bool = False
    #: Whether the values depend only on run-time shapes and constants.
    is_shape_arithmetic: bool = False
    #: The fixed length that the latest matrix product contracted, such as a head dimension.
    contracted_length: int | None = None
    #: The extents of the feature map that a pooling or a reduction upstream removed.
    pooled: tuple[Extent, ...] = ()

    @property
    def has_variable_sum(self) -> bool:
        return any(extent.factors for extent in self.summed)


def trace_value_flows(analysis: ShapeAnalysis, order: Sequence[Operator]) -> dict[Var, ValueFlow]:
    """The flow of every tensor. It ends at a layer with weights, whose output has other units."""
    flows: dict[Var, ValueFlow] = {}
    for op in order:
        flow = _propagate_flow(analysis, op, flows)
        flow = flow._replace(pooled=_get_pooled_extents(analysis, op, flows))
        flows.update(dict.fromkeys(op.outputs, flow))
        if extents := _get_searched_extents(analysis, op):
            flows[op.outputs[-1]] = ValueFlow(
                indexed=extents, has_selected_indices=True, pooled=flow.pooled
            )
    return flows


def merge_flows(flows: Iterable[ValueFlow]) -> ValueFlow:
    flows = list(flows)
    return ValueFlow(
        tuple(dict.fromkeys(extent for flow in flows for extent in flow.summed))[-MAX_RANK:],
        _select_variable(extent for flow in flows for extent in flow.indexed),
        any(flow.has_selected_indices for flow in flows),
        any(flow.has_computed_grid for flow in flows),
        bool(flows) and all(flow.is_shape_arithmetic for flow in flows),
        next((flow.contracted_length for flow in flows if flow.contracted_length), None),
        _select_variable(extent for flow in flows for extent in flow.pooled),
    )


def _select_variable(extents: Iterable[Extent]) -> tuple[Extent, ...]:
    return tuple(dict.fromkeys(extent for extent in extents if extent.factors))


def _propagate_flow(
    analysis: ShapeAnalysis, op: Operator, flows: Mapping[Var, ValueFlow]
) -> ValueFlow:
    if op.type == "GetVarShape":
        return ValueFlow(is_shape_arithmetic=True)
    if op.type == "Linspace":
        is_computed = flows[op.inputs[-1]].is_shape_arithmetic
        indexed = () if is_computed else _select_variable(analysis.extents[op.output])
        return ValueFlow(indexed=indexed, has_computed_grid=is_computed)
    if op.type in (*_MATRIX_PRODUCT_TYPES, "Dot"):
        return _get_product_flow(analysis, op, flows)
    is_elementwise = op.type.startswith("Elemwise") or op.type == "Where"
    if not (op.rules.is_data_movement or op.type in _TRANSPARENT_TYPES or "Indexing" in op.type):
        return ValueFlow()
    data = op.inputs if is_elementwise or op.type == "Concat" else op.inputs[:1]
    flow = merge_flows(flows[var] for var in data if var not in analysis.constants)
    is_division = op.type.startswith("Elemwise") and op.param.mode == "TRUE_DIV"
    if is_division and op.inputs[1] not in analysis.constants:
        divisor = flows[op.inputs[1]]
        if (
            divisor.has_variable_sum or divisor.is_shape_arithmetic
        ):  # the graph normalizes the sum itself
            return flow._replace(summed=())
    if op.type == "Cumsum" or (op.type == "Reduce" and op.param.mode in ("SUM", "SUM_SQR")):
        reduced = [extent for extent in _get_reduced_extents(analysis, op) if extent.example > 0]
        return flow._replace(summed=(*flow.summed, *reduced))
    return flow


def _get_pooled_extents(
    analysis: ShapeAnalysis, op: Operator, flows: Mapping[Var, ValueFlow]
) -> tuple[Extent, ...]:
    def count_factors(var: Var) -> int:
        return sum(len(extent.factors) for extent in select_image_extents(analysis.extents[var]))

    if op.type == "GetVarShape" or not op.outputs:
        return ()
    count, pooled = count_factors(op.outputs[-1]), list[Extent]()
    for var in op.inputs:
        if count_factors(var) >= count:
            pooled += flows[var].pooled
        if count_factors(var) > count:
            pooled += select_image_extents(analysis.extents[var])
    return _select_variable(pooled)


def _get_product_flow(
    analysis: ShapeAnalysis, op: Operator, flows: Mapping[Var, ValueFlow]
) -> ValueFlow:
    extents = analysis.extents[op.inputs[0]]
    if not extents:
        return ValueFlow()
    is_transposed = op.type != "Dot" and op.param.transposeA and len(extents) > 1
    contracted = extents[-2 if is_transposed else -1]
    if not contracted.factors:
        return ValueFlow(contracted_length=contracted.example)
    # A product with a coordinate grid is an expected coordinate, as in a soft argmax.
    return ValueFlow((contracted,), merge_flows(flows[var] for var in op.inputs).indexed)


def _get_reduced_extents(analysis: ShapeAnalysis, op: Operator) -> Sequence[Extent]:
    extents = analysis.extents[op.inputs[0]]
    if len(op.inputs) > 1:  # a reduction to a target shape
        return [extent for extent in extents if extent not in analysis.extents[op.output]]
    is_single_axis = -len(extents) <= op.param.axis < len(extents)
    return [extents[op.param.axis]] if is_single_axis else extents


def _get_searched_extents(analysis: ShapeAnalysis, op: Operator) -> tuple[Extent, ...]:
    """The variable extents into which the last output of `op` has indices."""
    if op.type in ("Argmax", "Argmin"):
        return _select_variable(_get_reduced_extents(analysis, op))
    if op.type in ("Argsort", "TopK") and len(op.outputs) > 1:
        return _select_variable(analysis.extents[op.inputs[0]][-1:])
    if op.type in ("CondTake", "NonZero"):
        return _select_variable(analysis.extents[op.inputs[0]])
    return ()
