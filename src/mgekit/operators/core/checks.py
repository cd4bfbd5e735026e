"""Argument checks that builders and inference rules share.

Each check raises a `GraphError` that names the input or param, the expected value and the actual
value. Inference runs for every operator, so a message is formatted only on failure.
"""

from collections.abc import Sequence
from typing import Any

from mgekit.dtypes import DType
from mgekit.errors import GraphError
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.shapes import Dim, unify_dims


def _format_choices(choices: Sequence[object]) -> str:
    *leading, last = map(str, choices)
    return f"{', '.join(leading)} or {last}" if leading else last


def check_input_count(op: Operator[Any], *counts: int) -> None:
    if len(op.inputs) not in counts:
        raise GraphError(f"the input count must be {_format_choices(counts)}, got {len(op.inputs)}")


def check_choice(name: str, value: object, *choices: object) -> None:
    if value not in choices:
        raise GraphError(f"{name} must be {_format_choices(choices)}, got {value!r}")


def check_positive(name: str, value: float) -> None:
    if not value > 0:
        raise GraphError(f"{name} must be positive, got {value}")


def check_rank(name: str, x: Var, *ranks: int) -> None:
    if x.ndim not in ranks:
        raise GraphError(f"{name} must have rank {_format_choices(ranks)}, got {x.ndim}")


def check_min_rank(name: str, x: Var, rank: int) -> None:
    if x.ndim < rank:
        raise GraphError(f"{name} must have rank {rank} or more, got {x.ndim}")


def check_unique_axes(name: str, axes: Sequence[int]) -> None:
    if len(set(axes)) != len(axes):
        raise GraphError(f"{name} must not contain a repeated axis, got {list(axes)}")


def check_not_empty(name: str, dims: Sequence[Dim]) -> None:
    if 0 in dims:
        raise GraphError(f"{name} must not be empty, got the dimensions {tuple(dims)}")


def check_divisible(name: str, dim: Dim, divisor: Dim) -> None:
    remainder = dim % divisor
    if isinstance(remainder, int) and remainder:
        raise GraphError(f"{name} must be a multiple of {divisor}, got {dim}")
    unify_dims(remainder, 0, name)  # records the constraint on a symbolic dimension


def check_dtype(name: str, x: Var, *dtypes: DType) -> None:
    if x.dtype not in dtypes:
        raise GraphError(f"{name} must have the dtype {_format_choices(dtypes)}, got {x.dtype}")


def check_float(name: str, x: Var) -> None:
    if not x.dtype.is_float:
        raise GraphError(f"{name} must have a floating-point dtype, got {x.dtype}")


def check_integer(name: str, x: Var) -> None:
    if not x.dtype.is_integer:
        raise GraphError(f"{name} must have an integer dtype, got {x.dtype}")


def check_numeric(name: str, x: Var) -> None:
    if not (x.dtype.is_float or x.dtype.is_integer):
        raise GraphError(f"{name} must have a floating-point or integer dtype, got {x.dtype}")


def check_same_dtype(name: str, first: Var, *others: Var) -> None:
    for other in others:
        if other.dtype != first.dtype:
            raise GraphError(
                f"{name} must have the same dtype, got {first.dtype} and {other.dtype}"
            )


def get_float_dtype(first: Var, *others: Var) -> DType:
    """Return the floating-point dtype that the inputs must share."""
    check_float("the inputs", first)
    check_same_dtype("the inputs", first, *others)
    return first.dtype
