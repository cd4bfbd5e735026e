"""Operators that control differentiation. They are resolved before a graph runs."""

from collections.abc import Callable, Sequence
from typing import NoReturn

from mgekit import params
from mgekit.dtypes import FLOAT32, Array, DType
from mgekit.errors import GraphError, RunError
from mgekit.graph.interpreter import Context
from mgekit.graph.nodes import Operator, Var, apply
from mgekit.graph.registry import Rules, register
from mgekit.graph.shapes import Shape, unify_shapes
from mgekit.operators.control.passthrough import PassThrough, as_vars
from mgekit.operators.core.checks import check_float
from mgekit.operators.core.shape import broadcast_to, shape_of
from mgekit.operators.core.tensors import VarLike, as_var

__all__ = ["invalid_grad", "set_grad", "virtual_grad", "virtual_loss"]


def set_grad(x: VarLike, fn: Callable[[Var], VarLike] | None) -> Var:
    """`x`, with the gradient `fn(x)` in place of the incoming one. None means zero.

    Args:
        x: The tensor.
        fn: Builds the gradient from `x`.
    """
    if fn is not None and not callable(fn):
        raise GraphError(f"fn of set_grad must be a function or None, got {fn!r}")
    return apply("SetGrad", [as_var(x)], data=(fn,))


def virtual_grad(y: VarLike, x: VarLike) -> Var:
    """The gradient of the sum of `y`, as one operator that is expanded when the model runs.

    Args:
        y: The tensor to differentiate.
        x: The tensor with respect to which `y` is differentiated.
    """
    return apply("VirtualGrad", [as_var(y), as_var(x)], params.Empty())


def virtual_loss(values: Sequence[Var], gradients: Sequence[VarLike]) -> Var:
    """A loss that cannot be run, and whose gradient for each of `values` is the one given.

    Args:
        values: The variables on which the loss depends.
        gradients: A gradient for each.
    """
    ys, dys = as_vars(values), as_vars(gradients)
    if len(ys) != len(dys):
        raise GraphError(
            f"gradients must have one entry for each of {len(ys)} values, got {len(dys)}"
        )
    return apply("VirtualLoss", [*ys, *(dy.astype(y.dtype) for y, dy in zip(ys, dys))])


def invalid_grad(x: VarLike) -> Var:
    """An undefined gradient for `x`, as in `set_grad(x, invalid_grad)`. Using it is an error.

    Args:
        x: The tensor.
    """
    x = as_var(x)
    return apply("InvalidGrad", [x], data=f"the gradient of {x!r} is marked by InvalidGrad")


@register()
class SetGrad(PassThrough):
    """Its data contains the gradient function, or None."""

    def gradient(self, op: Operator[tuple[Callable[[Var], VarLike] | None]], dy: Var) -> Var | None:
        (x,), (fn,) = op.inputs, op.data
        custom_gradient = None if fn is None else fn(x)
        if custom_gradient is None:
            return None
        dx = as_var(custom_gradient, x.dtype).astype(x.dtype)
        return broadcast_to(dx, shape_of(x))


@register()
class VirtualGrad(Rules):
    pure = False

    def dtypes(self, op: Operator, y: Var, x: Var) -> DType:
        check_float("y", y)
        check_float("x", x)
        return x.dtype

    def shapes(self, op: Operator, y: Var, x: Var) -> Shape:
        return x.dims


@register()
class VirtualLoss(Rules):
    pure = False

    def dtypes(self, op: Operator, *inputs: Var) -> DType:
        if not inputs or len(inputs) % 2 != 0:
            raise GraphError(
                "the inputs must be one or more values and a gradient for each, "
                f"got {len(inputs)} inputs"
            )
        return FLOAT32

    def shapes(self, op: Operator, *inputs: Var) -> Shape:
        for y, dy in zip(inputs, inputs[len(inputs) // 2 :]):
            if y.shape is not None and dy.shape is not None:
                unify_shapes(y.dims, dy.dims, "the shapes of a value and its gradient")
        return (1,)

    def is_host_operator(self, op: Operator) -> bool:
        return True

    def run(self, op: Operator, arrays: Sequence[Array], context: Context) -> NoReturn:
        raise RunError(f"{op!r} has no value; it can only be differentiated")

    def gradient(self, op: Operator, dy: Var) -> list[Var]:
        return list(op.inputs[len(op.inputs) // 2 :])


@register()
class InvalidGrad(Rules):
    """Has the dtype and shape of its input. Its data is the error message."""

    pure = False

    def shapes(self, op: Operator[str], x: Var) -> Shape:
        return x.dims

    def kernel(self, op: Operator[str], x: Array) -> NoReturn:
        raise GraphError(op.data)

    def gradient(self, op: Operator[str], dy: Var) -> Var:
        return op.output
