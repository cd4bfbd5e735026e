"""AddUpdate, which changes a parameter from run to run. The state belongs to the `Session`."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from mgekit import params
from mgekit.dtypes import Array, DType, as_dtype
from mgekit.errors import GraphError, RunError
from mgekit.graph.interpreter import Context
from mgekit.graph.nodes import Operator, Var, apply
from mgekit.graph.registry import Rules, register
from mgekit.graph.shapes import Shape, broadcast_shapes, unify_shapes
from mgekit.operators.control.passthrough import create_undefined_gradient
from mgekit.operators.core.arithmetic import widen
from mgekit.operators.core.checks import check_numeric
from mgekit.operators.core.shape import broadcast_to, shape_of
from mgekit.operators.core.tensors import VarLike, as_var

__all__ = ["add_update"]

#: Makes each read-modify-write atomic, so that concurrent runs lose no update.
_UPDATE_LOCK = threading.Lock()


def add_update(
    dest: Var, delta: VarLike, alpha: float = 1, beta: float = 1, bias: float = 0
) -> Var:
    """`alpha * dest + beta * delta + bias`. A parameter keeps it for the session's next run.

    Args:
        dest: The parameter to change.
        delta: The change.
        alpha: The factor of `dest`.
        beta: The factor of `delta`.
        bias: A constant to add.
    """
    dest = as_var(dest)
    if dest.owner.type == "ImmutableTensor":
        raise GraphError(f"dest must be a parameter, got the constant {dest!r}")
    stored = [np.array(coefficient, "<f4").tobytes() for coefficient in (alpha, beta, bias)]
    param = params.MGBAddUpdate(*(params.PersistentDTypeScalar("Float32", x) for x in stored))
    return apply("AddUpdate", [dest, as_var(delta, dest.dtype).astype(dest.dtype)], param)


def _get_coefficients(op: Operator) -> list[Any]:
    """Return alpha, beta and bias."""
    coefficients = []
    for scalar in (op.param.alpha, op.param.beta, op.param.bias):
        stored = as_dtype(scalar.dtype).storage
        coefficient = float(np.frombuffer(scalar.storage, stored, count=1)[0])
        if not op.inputs[0].dtype.is_float:
            is_integral = coefficient.is_integer() and abs(coefficient) < 2**24
            if not is_integral:
                raise GraphError(
                    "alpha, beta and bias must be integers below 2**24 for an integer dest, "
                    f"got {coefficient:g}"
                )
        coefficients.append(coefficient if op.inputs[0].dtype.is_float else int(coefficient))
    return coefficients


def _compute_update(op: Operator, dest: Any, delta: Any) -> Any:
    """Compute the new value from arrays or variables of float32 or int32."""
    alpha, beta, bias = _get_coefficients(op)
    if (alpha, beta, bias) == (0, 1, 0):
        return delta  # a copy, which also replaces a NaN
    return alpha * dest + beta * delta + bias


@register()
class AddUpdate(Rules):
    """Only computes the new value. An AddUpdate of a parameter is resolved to an UpdateState."""

    pure = False

    def dtypes(self, op: Operator, dest: Var, delta: Var) -> DType:
        check_numeric("dest", dest)
        _get_coefficients(op)
        return dest.dtype

    def shapes(self, op: Operator, dest: Var, delta: Var) -> Shape:
        unify_shapes(
            dest.dims, broadcast_shapes(dest.dims, delta.dims), "the shapes of dest and the update"
        )
        return dest.dims

    def decompose(self, op: Operator, dest: Var, delta: Var) -> Var:
        result = _compute_update(op, widen(dest), widen(delta.astype(dest.dtype)))
        return broadcast_to(result.astype(dest.dtype), shape_of(dest))

    def gradient(self, op: Operator, dy: Var) -> list[Var]:
        return [create_undefined_gradient(op, 0), create_undefined_gradient(op, 1)]


class _StateAccess(Rules):
    """Its data is the parameter's variable, which provides the initial value."""

    pure = False

    def dtypes(self, op: Operator[Var], *inputs: Var) -> DType:
        return op.data.dtype

    def shapes(self, op: Operator[Var], *inputs: Var) -> Shape:
        return op.data.dims

    def is_host_operator(self, op: Operator[Var]) -> bool:
        return True


@register()
class ReadState(_StateAccess):
    def run(self, op: Operator[Var], arrays: Sequence[Array], context: Context) -> Array:
        key = ("parameter", op.data)
        if key not in context.state:
            context.state.setdefault(key, np.array(op.data.value))
        return context.state[key]


@register()
class UpdateState(_StateAccess):
    """Has the inputs of its AddUpdate. The first only orders it after the ReadState."""

    def run(self, op: Operator[Var], arrays: Sequence[Array], context: Context) -> Array:
        key, dtype = ("parameter", op.data), op.output.dtype
        compute_dtype = np.float32 if dtype.is_float else np.int32
        with _UPDATE_LOCK, np.errstate(all="ignore"):
            old = context.state[key]
            if arrays[1].ndim > old.ndim or not all(
                size in (1, full) for size, full in zip(arrays[1].shape[::-1], old.shape[::-1])
            ):
                raise RunError(
                    f"the delta of AddUpdate must broadcast to {op.data!r}, "
                    f"got the shape {arrays[1].shape}"
                )
            new = _compute_update(
                op, old.astype(compute_dtype), arrays[1].astype(dtype.storage).astype(compute_dtype)
            )
            # A new array, since other runs may still be reading the old one.
            new = context.state[key] = np.broadcast_to(new, old.shape).astype(dtype.storage)
        return new
