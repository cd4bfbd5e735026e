"""Workarounds for arithmetic bugs in the optimizer and the x86 kernels of MegEngine 1.13.0."""

import math
from collections.abc import Sequence

from mgekit import params
from mgekit.dtypes import INT32
from mgekit.graph.nodes import Operator, Var, apply
from mgekit.graph.rewrite import rebuild_operator, rewrite, rewrite_outputs, sort_topologically
from mgekit.graph.shapes import MAX_RANK, multiply_dims
from mgekit.operators.core import reduce
from mgekit.operators.core.arithmetic import maximum
from mgekit.operators.core.shape import broadcast_to, stack


def add_fusion_barrier(x: Var) -> Var:
    """Wrap `x` in a no-op that MegEngine's optimizer cannot merge with adjacent arithmetic."""
    return maximum(x, -math.inf if x.dtype.is_float else -(2**31))


def multiply_exactly(x: Var, y: Var) -> Var:
    """`x * y`. MegEngine's MUL computes four or more int32 values as floats; Reduce is exact."""
    result = x * y
    if (
        result.dtype != INT32
        or result.ndim == MAX_RANK
        or multiply_dims(result.dims) in (0, 1, 2, 3)
    ):
        return result
    shape = apply("GetVarShape", [x, y], params.OptionalAxisV1())
    return reduce.prod(stack([broadcast_to(x, shape), broadcast_to(y, shape)]), 0)


def _get_elemwise_mode(op: Operator) -> str:
    return op.param.mode if op.type == "Elemwise" else ""


_MAX_TRACKED_TERMS = 64


def isolate_repeated_int32_terms(outputs: Sequence[Var]) -> list[Var]:
    """Break up int32 sums with a repeated term, which MegEngine's optimizer counts in floats."""
    terms: dict[Var, set[Var]] = {}

    def visit_operator(op: Operator) -> Var | None:
        if _get_elemwise_mode(op) not in ("ADD", "SUB", "NEGATE") or op.output.dtype != INT32:
            return None
        first, *others = (terms.get(x, {x}) for x in op.inputs)
        if others and (first & others[0] or len(first) > _MAX_TRACKED_TERMS):
            return op.copy([add_fusion_barrier(op.inputs[0]), op.inputs[1]]).output
        terms[op.output] = {x for x in first.union(*others) if not x.is_known}
        return None

    return rewrite_outputs(outputs, visit=visit_operator)


_REASSOCIATED_MODES = ("ADD", "SUB", "MUL", "TRUE_DIV", "NEGATE", "MAX", "MIN", "POW")


def copy_strided_operands(outputs: Sequence[Var]) -> list[Var]:
    """Copy each strided view that is combined with a broadcast row: MegEngine ignores its strides.

    The optimizer may pair any two operands of an expression, so the whole expression is affected.
    """
    arithmetic = [
        op
        for op in sort_topologically(outputs)
        if _get_elemwise_mode(op) in _REASSOCIATED_MODES or "FUSE" in _get_elemwise_mode(op)
    ]
    members, affected = set(arithmetic), set[Operator]()
    for op in arithmetic:
        if any(x.owner in affected or _is_broadcast_row(x, op.output) for x in op.inputs):
            affected.add(op)
    for op in reversed(arithmetic):
        affected.update(x.owner for x in op.inputs if op in affected and x.owner in members)

    def copy_operator(op: Operator, inputs: Sequence[Var]) -> dict[Var, Var]:
        return rebuild_operator(
            op,
            [add_fusion_barrier(x) if op in affected and is_strided_view(x) else x for x in inputs],
        )

    mapping = rewrite(outputs, copy=copy_operator)
    return [mapping[var] for var in outputs]


def _is_broadcast_row(x: Var, result: Var) -> bool:
    if x.shape is None or result.shape is None or result.ndim == 1:
        return False
    is_broadcast = x.owner.type == "Broadcast" or x.dims != result.dims
    return is_broadcast and multiply_dims(x.dims) != 1 and (x.dims[-1] != 1 or result.dims[-1] == 1)


def is_strided_view(x: Var) -> bool:
    """Whether MegEngine may store `x` as a non-contiguous view of another tensor."""
    while x.owner.type in ("Dimshuffle", "AxisAddRemove", "Reshape"):
        x = x.owner.inputs[0]
    if x.owner.type in ("Subtensor", "Split"):
        return len(x.owner.inputs[0].shape or ()) != 1
    return x.owner.type == "Broadcast" and x.owner.inputs[0].shape != (1,)
