"""Arithmetic on dimensions: an int for a static dimension, and a `Var` for a dynamic one."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, TypeGuard

import numpy as np

from mgekit.dtypes import INT32
from mgekit.graph.inference import is_small
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.rewrite import rewrite_outputs
from mgekit.graph.shapes import Dim, Shape, Symbol
from mgekit.operators.core import arithmetic, ranges
from mgekit.operators.core.shape import concat, dimshuffle, shape_of
from mgekit.operators.core.tensors import constant

#: An int, or an int32 `Var` of the shape (1,).
type DimValue = Any


def get_shape(x: Var) -> list[DimValue]:
    return [dim if isinstance(dim, int) else shape_of(x, axis) for axis, dim in enumerate(x.dims)]


def get_symbolic_dim(dim_value: DimValue) -> Dim:
    return dim_value.get_elements()[0] if isinstance(dim_value, Var) else int(dim_value)


def is_static(values: Iterable[DimValue]) -> bool:
    return not any(isinstance(x, Var) for x in values)


def is_equal(dim_value: DimValue, expected: float) -> TypeGuard[int]:
    """Return whether `dim_value` is static and equal to `expected`."""
    return not isinstance(dim_value, Var) and dim_value == expected


def multiply_all(values: Iterable[DimValue]) -> DimValue:
    """Return the product of `values`, with the static factors folded."""
    static, dynamic = 1, None
    for x in values:
        if isinstance(x, Var):
            dynamic = x if dynamic is None else dynamic * x
        else:
            static *= x
    return static if dynamic is None else dynamic if static == 1 else dynamic * static


def compute_max(a: DimValue, b: DimValue) -> DimValue:
    return max(a, b) if is_static((a, b)) else arithmetic.maximum(a, b)


def compute_min(a: DimValue, b: DimValue) -> DimValue:
    return min(a, b) if is_static((a, b)) else arithmetic.minimum(a, b)


def divide_round_up(a: DimValue, b: DimValue) -> DimValue:
    """Divide and round up. `b` must be positive."""
    return (a + (b - 1)) // b


def align_to_axis(vector: Var, axis: int, rank: int) -> Var:
    """Reshape `vector` to rank `rank`, with its elements along `axis` and 1 elsewhere."""
    return dimshuffle(vector, [0 if i == axis % rank else -1 for i in range(rank)])


def create_iota(dim_value: DimValue, axis: int = 0, rank: int = 1) -> Var:
    """Return the indices 0 to `dim_value - 1` along `axis` of a tensor of rank `rank`."""
    return align_to_axis(ranges.arange(dim_value), axis, rank)


def replace_dim(values: Sequence[DimValue], axis: int, *new: DimValue) -> list[DimValue]:
    """Return `values` with the entry at `axis` replaced by the entries `new`."""
    return [*values[:axis], *new, *values[axis + 1 :]]


def is_shape_like(var: Var) -> bool:
    return var.dtype == INT32 and is_small(var)


def infer_non_negative(var: Var) -> list[bool]:
    """Return, for each element of a small int32 tensor, whether it is provably non-negative."""
    producers: set[Operator] = set()
    stack = [var]
    while stack and len(producers) < 200:  # bounds the cost of the analysis
        op = stack.pop().owner
        if op not in producers:
            producers.add(op)
            stack += [] if op.type == "GetVarShape" else filter(is_shape_like, op.inputs)
    proven: set[Dim] = set()

    def check_elements(x: Var) -> list[bool]:
        if not is_shape_like(x):
            return [False]
        return [dim in proven if isinstance(dim, Symbol) else dim >= 0 for dim in x.get_elements()]

    for op in sorted(producers, key=lambda op: op.serial):
        mode = op.param.mode if op.type in ("Elemwise", "Reduce") else None
        operands = [all(check_elements(x)) for x in op.inputs] if mode else []
        keeps_sign = mode in ("ADD", "MUL", "FLOOR_DIV", "MOD", "MIN", "PRODUCT") and all(operands)
        is_proven = op.type == "GetVarShape" or keeps_sign or (mode == "MAX" and any(operands))
        if is_proven and is_shape_like(op.output):
            proven.update(op.output.get_elements())
    return check_elements(var)


def is_non_negative(x: DimValue) -> bool:
    """Return whether every element of `x` is provably non-negative."""
    if not isinstance(x, Var):
        return bool(x >= 0)
    if x.value is not None:
        return bool(np.all(x.value >= 0))
    return is_shape_like(x) and all(infer_non_negative(x))


def deduplicate_shape_reads(outputs: Sequence[Var]) -> list[Var]:
    """Rewrite shape arithmetic to read each dimension from the first tensor that has it."""
    dim_sources: dict[Dim, tuple[Var, int]] = {}
    vectors: dict[Shape, Var] = {}

    def build_shape_vector(entries: Shape) -> Var:
        if entries not in vectors:
            parts: list[Var] = []
            for is_dynamic, run in itertools.groupby(entries, lambda dim: isinstance(dim, Symbol)):
                if is_dynamic:
                    parts += [
                        vectors.setdefault((dim,), shape_of(*dim_sources[dim])) for dim in run
                    ]
                else:
                    parts.append(constant(list(run), INT32))
            vectors[entries] = concat(parts)
        return vectors[entries]

    def visit_operator(op: Operator) -> Var | None:
        y = op.output
        if len(op.outputs) == 1 and op.inputs and is_shape_like(y) and y.ndim == 1:
            dynamic = [dim for dim in y.get_elements() if isinstance(dim, Symbol)]
            if dynamic and all(dim in dim_sources for dim in dynamic):
                return build_shape_vector(y.get_elements())
        for var in op.outputs:
            if var.shape:
                for axis, dim in enumerate(var.dims):
                    dim_sources.setdefault(dim, (var, axis))
        return None

    return rewrite_outputs(outputs, visit=visit_operator)
