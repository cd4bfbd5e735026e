"""Softmax, and the functions and the loss that are built on it."""

from collections.abc import Sequence

import numpy as np

from mgekit import params
from mgekit.dtypes import FLOAT32, INT32, Array, DType
from mgekit.graph.nodes import Operator, Var, apply
from mgekit.graph.registry import Rules, register
from mgekit.graph.shapes import Shape, check_axis, unify_shapes
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Value
from mgekit.operators.core import reduce
from mgekit.operators.core.arithmetic import exp, log, maximum, minimum, promote_operands
from mgekit.operators.core.checks import check_choice, check_integer, get_float_dtype
from mgekit.operators.core.shape import squeeze
from mgekit.operators.core.tensors import VarLike, as_var

__all__ = ["cross_entropy", "logsoftmax", "logsumexp", "softmax"]

_FLOAT32_MAX = float(np.finfo(np.float32).max)


def softmax(x: VarLike, axis: int | Sequence[int] = -1) -> Var:
    """`exp(x) / sum(exp(x))` along an axis, by default the last.

    Args:
        x: The tensor.
        axis: The axis or axes to normalize.
    """
    (x,) = promote_operands(x, floating=True)
    if isinstance(axis, Sequence):
        return exp(logsoftmax(x, axis))
    return apply(
        "Softmax", [x], params.Softmax(axis if x.shape is None else check_axis(axis, x.ndim))
    )


def logsoftmax(x: VarLike, axis: int | Sequence[int] = -1) -> Var:
    """`log(softmax(x))`, which stays finite where the softmax itself would be 0.

    Args:
        x: The tensor.
        axis: The axis or axes to normalize.
    """
    (x,) = promote_operands(x, floating=True)
    shifted = x - reduce.max(x, axis, keepdims=True)
    return shifted - log(reduce.sum(exp(shifted), axis, keepdims=True))


def logsumexp(x: VarLike, axis: reduce.Axes = None, keepdims: bool = False) -> Var:
    """`log(sum(exp(x)))` without overflow.

    Args:
        x: The tensor.
        axis: One axis or several. None means all.
        keepdims: Whether to keep the reduced axes, with size 1.
    """
    (x,) = promote_operands(x, floating=True)
    wide = x.astype(FLOAT32)
    # An infinite shift would give inf - inf.
    shift = minimum(maximum(reduce.max(wide, axis, keepdims=True), -_FLOAT32_MAX), _FLOAT32_MAX)
    y = (shift + log(reduce.sum(exp(wide - shift), axis, keepdims=True))).astype(x.dtype)
    return y if keepdims else squeeze(y, range(x.ndim) if axis is None else axis)


def cross_entropy(
    pred: VarLike,
    label: VarLike,
    axis: int = 1,
    with_logits: bool = True,
    label_smooth: float = 0,
    reduction: str = "mean",
) -> Var:
    """The cross-entropy loss of class scores, given the true classes.

    Args:
        pred: The scores.
        label: Integers, in the shape of `pred` without `axis`.
        axis: The axis of the classes.
        with_logits: False if the scores are probabilities already.
        label_smooth: The fraction of each label that is distributed over all classes.
        reduction: "mean", "sum" or "none".
    """
    pred, label = as_var(pred), as_var(label)
    check_choice("reduction", reduction, "mean", "sum", "none")
    check_integer("label", label)
    axis = check_axis(axis, pred.ndim)
    logs = logsoftmax(pred, axis) if with_logits else log(pred)
    picked = apply("IndexingOneHot", [logs, label.astype(INT32)], params.Axis(axis))
    loss = -squeeze(picked, axis)
    if label_smooth:
        loss = loss * (1 - label_smooth) - reduce.mean(logs, axis) * label_smooth
    if reduction == "none":
        return loss
    return reduce.mean(loss) if reduction == "mean" else reduce.sum(loss)


@register()
class Softmax(Rules):
    def dtypes(self, op: Operator, x: Var) -> DType:
        return get_float_dtype(x)

    def shapes(self, op: Operator, x: Var) -> Shape:
        check_axis(op.param.axis, x.ndim)
        return x.dims

    def kernel(self, op: Operator, x: Array) -> Array:
        powers: Array = np.exp(x - x.max(op.param.axis, keepdims=True, initial=-np.inf))
        powers /= powers.sum(op.param.axis, keepdims=True)
        return powers

    def gradient(self, op: Operator, dy: Var) -> Var:
        return apply("SoftmaxBackward", [op.output, dy], op.param)

    def lower(self, op: Operator, g: Emitter, x: Value) -> Value:
        return g.op("Softmax", x, axis=op.param.axis)


def _compute_softmax_gradient(y: Var, dy: Var, axis: int) -> Var:
    return y * (dy - reduce.sum(y * dy, axis, keepdims=True))


@register()
class SoftmaxBackward(Rules):
    def dtypes(self, op: Operator, y: Var, dy: Var) -> DType:
        return get_float_dtype(y, dy)

    def shapes(self, op: Operator, y: Var, dy: Var) -> Shape:
        check_axis(op.param.axis, y.ndim)
        return unify_shapes(y.dims, dy.dims, "the shapes of y and dy")

    def decompose(self, op: Operator, y: Var, dy: Var) -> Var:
        return _compute_softmax_gradient(y, dy, op.param.axis)
