"""Matrix products."""

import functools
import operator
from dataclasses import replace

import numpy as np

from mgekit import params
from mgekit.dtypes import FLOAT32, INT32, Array, DType
from mgekit.errors import GraphError
from mgekit.graph.nodes import Operator, Var, apply
from mgekit.graph.registry import Rules, register
from mgekit.graph.shapes import Shape, unify_dims, unify_shapes
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Value
from mgekit.operators.core.arithmetic import promote_operands
from mgekit.operators.core.casts import lower_unsigned, subtract_zero_point
from mgekit.operators.core.checks import check_rank
from mgekit.operators.core.layouts import pack, pack_dims, unpack, unpack_dims
from mgekit.operators.core.shape import (
    broadcast_to,
    expand_dims,
    get_dim_vars,
    reshape,
    squeeze,
    swapaxes,
)
from mgekit.operators.core.tensors import VarLike

__all__ = ["linear", "matmul"]


def matmul(a: VarLike, b: VarLike, transpose_a: bool = False, transpose_b: bool = False) -> Var:
    """The matrix product. As in NumPy, vectors are accepted, and leading axes broadcast.

    Args:
        a: The left factor.
        b: The right factor.
        transpose_a: Whether to exchange the last two axes of `a` first.
        transpose_b: The same for `b`.
    """
    if not all(isinstance(x, Var) and x.dtype.is_quantized for x in (a, b)):
        a, b = promote_operands(a, b)
    if a.shape is None or b.shape is None:  # the ranks are checked at run time
        return apply("MatrixMul", [a, b], params.MatrixMul(transpose_a, transpose_b))
    if a.ndim == 1:
        return squeeze(matmul(expand_dims(a, 0), b, False, transpose_b), -1 if b.ndim == 1 else -2)
    if b.ndim == 1:
        return squeeze(matmul(a, expand_dims(b, 1), transpose_a), -1)
    param = params.MatrixMul(transpose_a, transpose_b)
    if a.ndim == b.ndim == 2:
        return apply("MatrixMul", [a, b], param)
    if b.ndim == 2:
        a = swapaxes(a, -1, -2) if transpose_a else a
        *leading, depth = get_dim_vars(a)
        rows = matmul(
            reshape(a, [functools.reduce(operator.mul, leading), depth]), b, False, transpose_b
        )
        return reshape(rows, [*leading, get_dim_vars(rows)[1]])
    rank = max(a.ndim, b.ndim)
    a, b = (expand_dims(x, range(rank - x.ndim)) for x in (a, b))
    # Broadcast a 1x1 slice of each operand to get the batch dimensions.
    corners = [x[..., :1, :1] for x in (a, b)]
    batch_dims = [apply("GetVarShape", corners, params.OptionalAxisV1(i)) for i in range(rank - 2)]
    a, b = (broadcast_to(x, [*batch_dims, *get_dim_vars(x)[-2:]]) for x in (a, b))
    if rank == 3:
        return apply("BatchedMatrixMul", [a, b], param)
    count = functools.reduce(operator.mul, batch_dims)  # -1 would be ambiguous for empty matrices
    y = apply(
        "BatchedMatrixMul", [reshape(x, [count, *get_dim_vars(x)[-2:]]) for x in (a, b)], param
    )
    return reshape(y, [*batch_dims, *get_dim_vars(y)[-2:]])


def linear(x: VarLike, weight: VarLike, bias: VarLike = None) -> Var:
    """`x @ weight.T + bias`.

    Args:
        x: The tensor.
        weight: A matrix of the shape (out, in).
        bias: A vector of the length out.
    """
    y = matmul(x, weight, transpose_b=True)
    return y if bias is None else y + bias


def _get_layouts(param: params.MatrixMul) -> tuple[str, str, str]:
    """Return the layouts of the operands and the output, for an M x K times K x N product."""
    if param.format == "N32K4_DOT":
        if param.transposeA or param.transposeB:
            raise GraphError(
                "the format N32K4_DOT does not support transposition, "
                f"got transposeA={param.transposeA} and transposeB={param.transposeB}"
            )
        return "MK", "NKn32k4", "MN"
    size = 8 if param.format == "MK8" else 4
    m, k = f"m{size}", f"k{size}"
    a = ("KM" if param.transposeA else "MK") + (m + k if param.format == "MK4_DOT" else k + m)
    return a, ("NK" if param.transposeB else "KN") + k, "MN" + m


@register("MatrixMul", "BatchedMatrixMul")
class MatrixMul(Rules):
    """Integer operands, quantized or not, produce the exact sum of their products."""

    def dtypes(self, op: Operator, a: Var, b: Var) -> DType:
        if a.dtype.type != b.dtype.type:
            raise GraphError(f"a and b must have the same dtype, got {a.dtype} and {b.dtype}")
        output_dtype = op.config.output_dtype
        if a.dtype.scale is None or b.dtype.scale is None:
            if output_dtype and output_dtype.is_quantized:
                raise GraphError(
                    f"the output dtype must be unquantized for {a.dtype} operands, "
                    f"got {output_dtype}"
                )
            return output_dtype or (a.dtype if a.dtype.is_float else INT32)
        if a.dtype.bits > 8:
            raise GraphError(f"quantized operands must have at most 8 bits, got {a.dtype}")
        accumulator_type = "QuantizedS16" if a.dtype.name == "qint4" else "QuantizedS32"
        dtype = DType(accumulator_type, a.dtype.scale * b.dtype.scale)
        if output_dtype is not None and output_dtype.type != accumulator_type:
            raise GraphError(f"the output dtype must be {dtype.name}, got {output_dtype}")
        return output_dtype or dtype

    def shapes(self, op: Operator, a: Var, b: Var) -> Shape:
        if op.param.format != "DEFAULT":
            if op.type != "MatrixMul":
                raise GraphError(f"the format must be DEFAULT, got {op.param.format}")
            left, right, result = _get_layouts(op.param)
            rows, depth = unpack_dims(a.dims, left, "MK")
            other, columns = unpack_dims(b.dims, right, "KN")
            unify_dims(depth, other, "the inner dimensions of a and b")
            return pack_dims((rows, columns), result, "MN")
        rank = 2 if op.type == "MatrixMul" else 3
        check_rank("a", a, rank)
        check_rank("b", b, rank)
        rows, depth = a.dims[-2:][:: -1 if op.param.transposeA else 1]
        other, columns = b.dims[-2:][:: -1 if op.param.transposeB else 1]
        unify_dims(depth, other, "the inner dimensions of a and b")
        return (*unify_shapes(a.dims[:-2], b.dims[:-2], "the batch sizes"), rows, columns)

    def kernel(self, op: Operator, a: Array, b: Array) -> Array:
        if op.param.format != "DEFAULT":
            return NotImplemented
        a, b = a.mT if op.param.transposeA else a, b.mT if op.param.transposeB else b
        if self._has_8bit_inputs(op):
            return (
                subtract_zero_point(a, op.inputs[0].dtype)
                @ subtract_zero_point(b, op.inputs[1].dtype)
            ).astype(np.int64)
        return a.astype(np.int32) @ b.astype(np.int32) if op.output.dtype.is_integer else a @ b

    def _has_8bit_inputs(self, op: Operator) -> bool:
        return op.inputs[0].dtype.storage_name in ("int8", "uint8")

    def decompose(self, op: Operator, a: Var, b: Var) -> Var:
        if op.param.format == "DEFAULT":
            return NotImplemented
        left, right, result = _get_layouts(op.param)
        inputs = [unpack(a, left, "MK"), unpack(b, right, "KN")]
        param = params.MatrixMul(compute_mode=op.param.compute_mode)
        return pack(apply(op.type, inputs, param, dtype=op.config.output_dtype), result, "MN")

    def gradient(self, op: Operator, dy: Var) -> list[Var]:
        if op.param.format != "DEFAULT":
            return NotImplemented
        (a, b), ta, tb = op.inputs, op.param.transposeA, op.param.transposeB
        dy = dy.astype(a.dtype)

        def multiply_matrices(x: Var, tx: bool, y: Var, ty: bool) -> Var:
            return apply(op.type, [x, y], replace(op.param, transposeA=tx, transposeB=ty))

        da = multiply_matrices(b, tb, dy, True) if ta else multiply_matrices(dy, False, b, not tb)
        db = multiply_matrices(dy, True, a, ta) if tb else multiply_matrices(a, not ta, dy, False)
        return [da, db]

    def lower(self, op: Operator, g: Emitter, a: Value, b: Value) -> Value:
        if op.param.format != "DEFAULT":
            return NotImplemented
        dtype, ta, tb = op.output.dtype, op.param.transposeA, op.param.transposeB
        if self._has_8bit_inputs(op):
            a, a_zero = lower_unsigned(g, a, op.inputs[0].dtype)
            b, b_zero = lower_unsigned(g, b, op.inputs[1].dtype)
        else:
            a, b = g.cast(a, dtype), g.cast(b, dtype)
        if op.type == "MatrixMul" and a.dtype == FLOAT32 and (ta or tb):
            return g.op("Gemm", a, b, transA=int(ta) or None, transB=int(tb) or None)
        perm = [1, 0] if op.type == "MatrixMul" else [0, 2, 1]
        a, b = (g.op("Transpose", x, perm=perm) if t else x for x, t in ((a, ta), (b, tb)))
        if self._has_8bit_inputs(op):
            return g.op("MatMulInteger", a, b, a_zero, b_zero, result="int32")
        return g.op("MatMul", a, b)
