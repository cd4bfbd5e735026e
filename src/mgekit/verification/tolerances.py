"""Dataflow analysis of the numerical precision, and so the default tolerance, of each tensor."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from mgekit.graph.model import Model
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.rewrite import sort_topologically
from mgekit.operators.control.bodies import Body

#: The relative error that rounding explains, by the least precise dtype upstream of a tensor.
FLOAT32_TOLERANCE = 1e-3
FLOAT16_TOLERANCE = 1e-2
#: For bfloat16, quantized values and interpolated uint8 pixels.
INT8_TOLERANCE = 5e-2

#: Elemwise modes that map floats to piecewise constant floats.
_PIECEWISE_CONSTANT_MODES = frozenset(
    ["LT", "LEQ", "EQ", "NEQ", "SIGN", "FLOOR", "CEIL", "ROUND", "FLOOR_DIV"]
)
_DISCONTINUOUS_MODES = _PIECEWISE_CONSTANT_MODES.union(
    ["MOD", "SWITCH_GT0", "ABS_GRAD", "COND_LEQ_MOV", "COND_LT_MOV"]
)


@dataclass(frozen=True)
class TensorPrecision:
    """The abstract value of one tensor. `|` is the join of the lattice."""

    tolerance: float = FLOAT32_TOLERANCE
    #: The tensor depends on random numbers, so only its shape can be compared.
    is_random: bool = False
    #: The tensor depends on input values, and not only on weights and shapes.
    depends_on_inputs: bool = False
    #: Some path from an input passes through no decision, such as an argmax.
    is_continuous: bool = False
    #: An upstream value was rounded to an integer, which another runtime may round the other way.
    is_rounded: bool = False

    def __or__(self, other: TensorPrecision) -> TensorPrecision:
        if other is self:
            return self
        return TensorPrecision(*map(max, vars(self).values(), vars(other).values()))

    def relax_for_rounding(self) -> TensorPrecision:
        """Use the int8 tolerance after a rounding whose operand cannot be inspected."""
        return replace(self, tolerance=INT8_TOLERANCE) if self.is_rounded else self

    @property
    def is_discrete(self) -> bool:
        return self.depends_on_inputs and not self.is_continuous

    @property
    def is_low_precision(self) -> bool:
        return self.tolerance > FLOAT32_TOLERANCE


type PrecisionMap = dict[Var, TensorPrecision]
_CONSTANT = TensorPrecision()
_INPUT = TensorPrecision(depends_on_inputs=True, is_continuous=True)


def infer_precisions(
    operators: Iterable[Operator], initial: PrecisionMap | None = None
) -> PrecisionMap:
    """Infer the precision of every output of `operators`, which are in topological order."""
    precisions = dict(initial or {})
    for op in operators:
        if op.outputs[0] in precisions:
            continue
        inputs = [precisions[var] for var in op.inputs]
        if isinstance(op.data, Body):
            precisions.update(zip(op.outputs, _infer_body_precisions(op, op.data, inputs)))
            continue
        upstream = _INPUT if op.rules.is_input else _join_precisions(inputs)
        precisions.update((var, _infer_output_precision(var, upstream)) for var in op.outputs)
    return precisions


def _join_precisions(precisions: Iterable[TensorPrecision]) -> TensorPrecision:
    joined = _CONSTANT
    for precision in set(precisions):
        joined |= precision
    return joined


def _infer_output_precision(var: Var, upstream: TensorPrecision) -> TensorPrecision:
    op, dtype = var.owner, var.dtype
    if op.type == "GetVarShape":
        is_static = all(x.is_static for x in op.inputs)
        return _CONSTANT if is_static else replace(upstream, is_continuous=False)
    if op.rules.is_random(op):
        return upstream | TensorPrecision(is_random=True)
    if not op.inputs:
        return upstream
    is_pixel = dtype == "uint8" and op.rules.interpolates_pixels
    if op.rules.is_fake_quantizer or is_pixel or dtype.is_quantized or dtype == "bfloat16":
        upstream |= TensorPrecision(INT8_TOLERANCE)
    elif dtype == "float16":
        upstream |= TensorPrecision(FLOAT16_TOLERANCE)
    if upstream.depends_on_inputs and _is_decision(var):
        mode = _get_elemwise_mode(op)
        is_narrowing_cast = op.type == "TypeCvt" and dtype.is_integer and dtype.bits <= 16
        is_truncated = mode in ("FLOOR", "CEIL") and upstream.is_low_precision
        is_rounded = upstream.is_rounded or mode == "ROUND" or is_narrowing_cast or is_truncated
        return TensorPrecision(
            is_random=upstream.is_random, depends_on_inputs=True, is_rounded=is_rounded
        )
    return upstream


def _infer_body_precisions(
    op: Operator, body: Body, inputs: Sequence[TensorPrecision]
) -> list[TensorPrecision]:
    """Iterate to a fixed point, since loop-carried states feed the next iteration."""
    body_inputs = list(inputs)
    while True:
        precisions = infer_precisions(body.operators, dict(zip(body.inputs, body_inputs)))
        previous = list(body_inputs)
        for index, var in zip(body.states, body.next_values):
            body_inputs[index] |= precisions[var]
        if body_inputs == previous:
            break
    if op.type != "Loop":
        joined = _join_precisions([*inputs, *(precisions[var] for var in body.outputs)])
        return [joined] * len(op.outputs)
    trip_count = precisions[body.condition]  # the last output of a Loop
    return [*(precisions[var] | trip_count for var in body.recorded), trip_count]


def _get_elemwise_mode(op: Operator) -> str | None:
    return op.param.mode if op.type == "Elemwise" else None


def _is_real_valued(var: Var) -> bool:
    return var.dtype.is_float or var.dtype.is_quantized


def _is_decision(var: Var) -> bool:
    """Whether `var` is an index, a boolean or an integer computed from real values."""
    op = var.owner
    if op.type in ("Argmax", "Argmin") or (op.type == "ElemwiseMultiType" and var.dtype == "bool"):
        return True
    if op.type == "GetVarShape" or not any(map(_is_real_valued, op.inputs)):
        return False
    return not _is_real_valued(var) or _get_elemwise_mode(op) in _PIECEWISE_CONSTANT_MODES


def find_upstream_scores(outputs: Sequence[Var], precisions: PrecisionMap) -> list[Var]:
    """Find the operands of each decision or random operator upstream of `outputs`."""
    operators = sort_topologically(outputs)
    used = {var for op in operators for var in op.inputs}.union(outputs)
    scores: list[Var] = []
    for op in operators:
        is_discontinuous = (
            any(_is_decision(var) for var in op.outputs if var in used)
            or op.type == "CondTake"
            or _get_elemwise_mode(op) in _DISCONTINUOUS_MODES
        )
        if is_discontinuous or precisions[op.output].is_random:
            for var in op.inputs:
                # Near a tie, `a - b` is only rounding error, so `a` and `b` are scores too.
                is_sum = _get_elemwise_mode(var.owner) in ("ADD", "SUB")
                if is_sum and all(precisions[x].depends_on_inputs for x in var.owner.inputs):
                    scores += var.owner.inputs
                scores.append(var)
    return [
        var
        for var in dict.fromkeys(scores)
        if precisions[var].depends_on_inputs and var.owner.inputs and not precisions[var].is_random
        if _is_real_valued(var) or precisions[var].is_low_precision
    ]


def find_decision_dependent_vars(model: Model) -> set[Var]:
    """Find the indices and masks computed from floats, and every tensor downstream of them."""
    input_dependent, decision_dependent = set(model.inputs), set[Var]()
    for op in model.operators:
        is_downstream = not decision_dependent.isdisjoint(op.inputs)
        if op.type == "GetVarShape" and not is_downstream:
            continue
        operands = [x for x in op.inputs if x in input_dependent]
        if operands:
            input_dependent.update(op.outputs)
        reads_scores = any(x.dtype.is_float and x.owner.inputs for x in operands)
        decision_dependent.update(
            y
            for y in op.outputs
            if is_downstream or (reads_scores and y.dtype in ("int32", "bool"))
        )
    return decision_dependent
