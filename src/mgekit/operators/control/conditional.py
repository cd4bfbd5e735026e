"""MegEngine's conditional execution, and the Branch that `transforms.branches` turns it into.

A predicate is an int32 of shape (1,) that is 1 or 0. CondExecMark puts what follows it under a
predicate, and CondExecMerge takes the values of the branches that ran.
"""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from mgekit.dtypes import BOOL, INT32, Array, DType
from mgekit.errors import GraphError
from mgekit.graph.interpreter import Context
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.registry import Rules, register
from mgekit.graph.shapes import (
    Shape,
    Symbol,
    create_symbolic_shape,
    multiply_dims,
    unify_dims,
    unify_shapes,
)
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Graph, Value
from mgekit.operators.control.bodies import Body, ControlFlow, get_optional_dims
from mgekit.operators.core.arithmetic import equal, widen
from mgekit.operators.core.checks import check_choice, check_dtype, check_numeric, check_same_dtype
from mgekit.operators.core.shape import get_shape_dims, reshape

_PREDICATE_TYPES = ("CondExecPred", "CondExecPredLogical")


def _check_predicate_dtype(var: Var) -> None:
    check_dtype("a predicate", var, INT32)


def _check_predicate_producer(var: Var) -> None:
    check_choice("the producer of the predicate", var.owner.type, *_PREDICATE_TYPES)


@register()
class CondExecPred(Rules):
    """Compares its last input with each of the others, the keys."""

    def dtypes(self, op: Operator, *inputs: Var) -> list[DType]:
        if len(inputs) <= 1:
            raise GraphError(
                f"the inputs must be one or more keys and a value, got {len(inputs)} inputs"
            )
        for x in inputs:
            check_numeric("each input", x)
        return [INT32] * (len(inputs) - (op.param.mode == "CASE"))

    def shapes(self, op: Operator, *inputs: Var) -> list[Shape]:
        for x in inputs:
            if x.shape is not None:
                unify_dims(
                    multiply_dims(x.dims), 1, f"the actual and required element counts of {x!r}"
                )
        return [(1,)] * len(op.outputs)

    def decompose(self, op: Operator, *inputs: Var) -> list[Var]:
        *keys, value = (widen(reshape(x, [1]).astype(inputs[-1].dtype)) for x in inputs)
        is_float = value.dtype.is_float
        matches = [
            abs(value - key) < op.param.eps if is_float else equal(value, key) for key in keys
        ]
        if op.param.mode == "CASE_FALLBACK":
            matches.append(~functools.reduce(operator.or_, matches))
        elif op.param.mode == "PIECEWISE":
            below = [(value < key) & ~is_match for key, is_match in zip(keys, matches)]
            matches = [below[0], *(~a & b for a, b in itertools.pairwise(below)), ~below[-1]]
        return [is_match.astype(INT32) for is_match in matches]


@register()
class CondExecPredLogical(Rules):
    def dtypes(self, op: Operator, first: Var, *others: Var) -> DType:
        for x in op.inputs:
            _check_predicate_dtype(x)
        return INT32

    def shapes(self, op: Operator, *inputs: Var) -> Shape:
        return (1,)

    def decompose(self, op: Operator, *inputs: Var) -> Var:
        mode = op.param.mode
        combine = operator.and_ if "AND" in mode else operator.xor if "X" in mode else operator.or_
        result = functools.reduce(combine, [x.astype(BOOL) for x in inputs])
        return (~result if mode in ("NOR", "NAND", "XNOR") else result).astype(INT32)


@register()
class CondExecMark(Rules):
    """Forwards its inputs, of which the last is the predicate."""

    pure = False

    def dtypes(self, op: Operator, first: Var, *others: Var) -> list[DType]:
        if not others:
            raise GraphError("the inputs must be one or more values and a predicate, got 1 input")
        _check_predicate_producer(others[-1])
        return [x.dtype for x in op.inputs[:-1]]

    def shapes(self, op: Operator, *inputs: Var) -> list[Shape | None]:
        hidden = op.param.static_infer == "NONE"
        return [
            create_symbolic_shape(x.ndim) if hidden and x.shape else get_optional_dims(x)
            for x in inputs[:-1]
        ]

    def values(self, op: Operator, *inputs: Var) -> list[Any] | None:
        return (
            [x.known_value for x in inputs[:-1]] if op.param.static_infer == "SHAPE_VALUE" else None
        )

    def decompose(self, op: Operator, *inputs: Var) -> list[Var]:
        return list(inputs[:-1])


def split_merge_inputs(op: Operator) -> tuple[list[tuple[Var, ...]], tuple[Var, ...]]:
    """Return the values of each branch of a CondExecMerge, and its remaining inputs."""
    width = op.param.nr_output
    count = len(op.inputs) - {"SUM": width, "SUM_COND_OUT": 1}.get(op.param.mode, 0)
    if not width or count <= 0 or count % width != 0:
        raise GraphError(
            f"the branch value count must be a positive multiple of nr_output={width}, got {count}"
        )
    return [op.inputs[i : i + width] for i in range(0, count, width)], op.inputs[count:]


@register()
class CondExecMerge(Rules):
    pure = False

    def dtypes(self, op: Operator, *inputs: Var) -> list[DType]:
        branches, extra = split_merge_inputs(op)
        if op.param.mode == "SUM_COND_OUT":
            _check_predicate_producer(extra[0])
        return [_get_common_dtype(values) for values in zip(*branches)]

    def shapes(self, op: Operator, *inputs: Var) -> list[Shape | None]:
        branches, extra = split_merge_inputs(op)
        if op.param.mode == "EXACT_ONE":
            return [_get_common_dims(values) for values in zip(*branches)]
        columns = [[x.dims for x in values] for values in zip(*branches)]
        if op.param.mode == "SUM":
            columns = [[get_shape_dims(shape), *dims] for shape, dims in zip(extra, columns)]
        return [functools.reduce(unify_shapes, dims) for dims in columns]


def _get_common_dtype(values: Sequence[Var]) -> DType:
    check_same_dtype("the branches", *values)
    return values[0].dtype


def _get_common_dims(values: Sequence[Var]) -> Shape | None:
    """Return the most specific shape that covers all the `values`."""
    if any(x.shape is None or x.ndim != values[0].ndim for x in values):
        return None
    return tuple(d[0] if len(set(d)) == 1 else Symbol() for d in zip(*(x.dims for x in values)))


def get_branch_outputs(body: Body) -> tuple[tuple[Var, ...], tuple[Var, ...]]:
    """Return the outputs of a Branch's then-branch and else-branch."""
    half = len(body.outputs) // 2
    return body.outputs[:half], body.outputs[half:]


@register()
class Branch(ControlFlow):
    """The first input is a bool that selects the first or second half of the body's outputs."""

    def dtypes(self, op: Operator[Body], *inputs: Var) -> list[DType]:
        return [_get_common_dtype(values) for values in zip(*get_branch_outputs(self.bind(op)))]

    def shapes(self, op: Operator[Body], *inputs: Var) -> list[Shape | None]:
        return [_get_common_dims(values) for values in zip(*get_branch_outputs(op.data))]

    def run(self, op: Operator[Body], arrays: Sequence[Array], context: Context) -> list[Array]:
        branch_outputs = get_branch_outputs(op.data)[not arrays[0].item()]
        return list(self.get_runner(op, branch_outputs, context)([*arrays, np.zeros(1, np.int32)]))

    def lower(self, op: Operator[Body], g: Emitter, *inputs: Value) -> list[Value]:
        def build_subgraph(branch_outputs: Sequence[Var]) -> Graph:
            return g.subgraph([], lambda: g.emit(branch_outputs, dict(zip(op.data.inputs, inputs))))

        then, otherwise = map(build_subgraph, get_branch_outputs(op.data))
        results = [var.dtype.storage_name for var in op.outputs]
        condition = g.scalar(inputs[0])
        return g.ops("If", condition, results=results, then_branch=then, else_branch=otherwise)
