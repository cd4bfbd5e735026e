"""Selection by a mask, and detection of non-finite elements."""

import operator
from collections.abc import Sequence

import numpy as np

from mgekit import params
from mgekit.dtypes import BOOL, FLOAT32, INT32, Array, DType
from mgekit.errors import GraphError
from mgekit.graph.nodes import Operator, Var, apply
from mgekit.graph.registry import Rules, register
from mgekit.graph.shapes import Shape, Symbol, unify_shapes
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Value
from mgekit.operators.core.arithmetic import elemwise, isinf, maximum, where
from mgekit.operators.core.checks import check_dtype, check_float, check_same_dtype
from mgekit.operators.core.reduce import count_elements, sum
from mgekit.operators.core.shape import concat, reshape, shape_of, stack, zeros
from mgekit.operators.core.tensors import VarLike, as_var
from mgekit.operators.indexing.slicing import IndexItem, apply_index_operator

__all__ = ["cond_take", "nonzero"]

_COMPARISONS = {"LT": operator.lt, "LEQ": operator.le, "GT": operator.gt, "GEQ": operator.ge}


def cond_take(mask: VarLike, x: VarLike) -> tuple[Var, Var]:
    """The elements of `x` where the mask is true, and their indices in the flattened `x`.

    Args:
        mask: A bool tensor in the shape of `x`.
        x: The tensor.
    """
    inputs = [as_var(x), as_var(mask).astype(BOOL)]
    values, positions = Operator("CondTake", inputs, [params.CondTake("EQ", 1.0)]).outputs
    return values, positions


def nonzero(x: VarLike) -> list[Var]:
    """The indices of the elements that are not 0, as one vector for each axis.

    Args:
        x: The tensor.
    """
    mask = as_var(x).astype(BOOL)
    return _unravel_indices(cond_take(mask, mask)[1], mask)


def _unravel_indices(positions: Var, x: Var) -> list[Var]:
    indices = []
    for axis in range(x.ndim - 1, 0, -1):
        size = maximum(shape_of(x, axis), 1)
        indices.append(elemwise("MOD", positions, size))
        positions = positions // size
    return [positions, *reversed(indices)]


def cast_fill_value(value: float, like: Var) -> Array:
    """Convert a param's float to the dtype of `like`, with C semantics."""
    with np.errstate(all="ignore"):
        scalar = np.array(value, np.float32)
        is_integer = like.dtype.storage.kind in "iu"
        return (scalar.astype(np.int64) if is_integer else scalar).astype(like.dtype.storage)


@register()
class CondTake(Rules):
    """Selects the elements whose mask satisfies the param's comparison."""

    def get_discontinuous_inputs(self, op: Operator) -> Sequence[Var]:
        return op.inputs[1:]

    def dtypes(self, op: Operator, x: Var, mask: Var) -> list[DType]:
        return [x.dtype, INT32]

    def shapes(self, op: Operator, x: Var, mask: Var) -> list[Shape]:
        unify_shapes(x.dims, mask.dims, "the shapes of x and mask")
        return [(Symbol(),)] * 2

    def _get_threshold_and_epsilon(self, op: Operator) -> list[Array]:
        mask = op.inputs[1]
        limits = [cast_fill_value(scalar, mask) for scalar in (op.param.val, op.param.eps)]
        return [x.astype(np.float32) if mask.dtype.is_float else x for x in limits]

    def kernel(self, op: Operator, x: Array, mask: Array) -> list[Array]:
        mode, (value, eps) = op.param.mode, self._get_threshold_and_epsilon(op)
        if mode in _COMPARISONS:
            is_selected = _COMPARISONS[mode](mask, value)
        else:
            is_selected = np.abs(value - mask) < eps if mask.dtype.kind == "f" else mask == value
        positions = np.flatnonzero(~is_selected if mode == "NEQ" else is_selected)
        return [x.ravel()[positions], positions]

    def gradient(self, op: Operator, dy: Var, _: None) -> Var:
        x, items = op.inputs[0], [IndexItem(0, idx=op.outputs[1])]
        flat = apply_index_operator(
            "IndexingSetMultiAxisVec", [zeros(count_elements(x), x.dtype), dy], items
        )
        return reshape(flat, shape_of(x))

    def lower(self, op: Operator, g: Emitter, x: Value, mask: Value) -> list[Value]:
        mode, (value, eps), dtype = (
            op.param.mode,
            self._get_threshold_and_epsilon(op),
            op.inputs[1].dtype,
        )
        if op.inputs[0].dims != op.inputs[1].dims:  # so that the back end rejects a size mismatch
            mask = g.op("Reshape", mask, g.op("Shape", x), allowzero=1)
        mask = g.op("Reshape", g.cast(mask, FLOAT32) if dtype.is_float else mask, [-1])
        if mode in _COMPARISONS:
            is_selected = _COMPARISONS[mode](mask, value)
        elif dtype.is_float:
            is_selected = g.op("Abs", mask - value) < eps
        else:
            is_selected = mask if dtype == BOOL and value else g.op("Equal", mask, value)
        positions = g.op(
            "Squeeze", g.op("NonZero", ~is_selected if mode == "NEQ" else is_selected), [0]
        )
        return [g.op("Gather", g.op("Reshape", x, [-1]), positions), positions]


@register()
class NonZero(Rules):
    """One row of indices for each axis. A float counts as 0 below 1e-6."""

    def get_discontinuous_inputs(self, op: Operator) -> Sequence[Var]:
        return op.inputs

    def dtypes(self, op: Operator, x: Var) -> DType:
        return INT32

    def shapes(self, op: Operator, x: Var) -> Shape:
        return x.ndim, Symbol()

    def decompose(self, op: Operator, x: Var) -> Var:
        positions = Operator("CondTake", [x, x], [params.CondTake("NEQ", 0.0)]).outputs[1]
        return stack(_unravel_indices(positions, x))


def _infer_masked_shape(mask: Var, *values: Var) -> Shape:
    check_dtype("mask", mask, BOOL)
    check_same_dtype("the values", *values)
    dims = mask.dims
    for value in values:
        dims = unify_shapes(dims, value.dims, "the shapes of mask and the values")
    return dims


@register()
class Where(Rules):
    propagates_error = True

    def dtypes(self, op: Operator, mask: Var, a: Var, b: Var) -> DType:
        return a.dtype

    def shapes(self, op: Operator, mask: Var, a: Var, b: Var) -> Shape:
        return _infer_masked_shape(mask, a, b)

    def kernel(self, op: Operator, mask: Array, a: Array, b: Array) -> Array:
        return np.where(mask, a, b)

    def decompose(self, op: Operator, mask: Var, a: Var, b: Var) -> Var:
        return where(mask, a, b)

    def lower(self, op: Operator, g: Emitter, mask: Value, a: Value, b: Value) -> Value:
        return g.op("Where", mask, a, b)


@register()
class WhereBackward(Rules):
    def dtypes(self, op: Operator, dy: Var, mask: Var) -> list[DType]:
        return [dy.dtype] * 2

    def shapes(self, op: Operator, dy: Var, mask: Var) -> list[Shape]:
        return [_infer_masked_shape(mask, dy)] * 2

    def decompose(self, op: Operator, dy: Var, mask: Var) -> list[Var]:
        return [where(mask, dy, 0), where(mask, 0, dy)]


@register()
class MaskedFill(Rules):
    """The mask is aligned with the leading axes of `x`."""

    propagates_error = True

    def shapes(self, op: Operator, x: Var, mask: Var) -> Shape:
        check_dtype("mask", mask, BOOL)
        leading = unify_shapes(
            x.dims[: mask.ndim], mask.dims, "the leading dimensions of x and mask"
        )
        return leading + x.dims[mask.ndim :]

    def kernel(self, op: Operator, x: Array, mask: Array) -> Array:
        mask = mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim))
        return np.where(mask, cast_fill_value(op.param.value, op.output).astype(x.dtype), x)

    def gradient(self, op: Operator, dy: Var) -> Var:
        return apply("MaskedFill", [dy, op.inputs[1]], params.Fill(0.0))

    def lower(self, op: Operator, g: Emitter, x: Value, mask: Value) -> Value:
        if added := list(range(op.inputs[1].ndim, op.inputs[0].ndim)):
            mask = g.op("Unsqueeze", mask, added)
        return g.op("Where", mask, cast_fill_value(op.param.value, op.output), x)


def _reduce_any(masks: list[Var]) -> Var:
    return (sum(concat([sum(mask) for mask in masks])) > 0).astype(INT32)


@register()
class CheckNonFinite(Rules):
    """Outputs each input with its finite elements scaled, then a flag set if any is non-finite."""

    def dtypes(self, op: Operator, *inputs: Var) -> list[DType]:
        if not inputs:
            raise GraphError("the input count must be 1 or more, got 0")
        for x in inputs:
            check_float("each input", x)
        return [x.dtype for x in inputs] + [INT32]

    def shapes(self, op: Operator, *inputs: Var) -> list[Shape]:
        return [x.dims for x in inputs] + [(1,)]

    def decompose(self, op: Operator, *inputs: Var) -> list[Var]:
        finite = [abs(x) < float("inf") for x in inputs]
        pairs = zip(inputs, finite)
        scaled = [x * where(mask, op.param.scale, 1.0).astype(x.dtype) for x, mask in pairs]
        return [*scaled, _reduce_any([~mask for mask in finite])]


@register()
class CheckHasInf(Rules):
    """The predecessor of CheckNonFinite. It does not detect NaN."""

    def dtypes(self, op: Operator, x: Var) -> DType:
        return INT32

    def shapes(self, op: Operator, x: Var) -> Shape:
        return (1,)

    def decompose(self, op: Operator, x: Var) -> Var:
        return _reduce_any([isinf(x)])
