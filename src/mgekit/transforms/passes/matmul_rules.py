"""Rules for matrix products, which MegEngine limits to ranks 2 and 3 and surrounds by reshapes."""

from mgekit import params
from mgekit.dtypes import FLOAT32
from mgekit.graph.nodes import Operator, Var, apply
from mgekit.operators.conv.convolution import get_accumulator_dtype
from mgekit.operators.core.shape import swapaxes
from mgekit.transforms.passes.pattern_matching import RewriteScope, declare_rule, mark_inexact
from mgekit.transforms.passes.view_rules import build_reshape


def _is_default_float32_matmul(op: Operator) -> bool:
    is_float32 = all(var.dtype == FLOAT32 and var.shape for var in (*op.inputs, op.output))
    return is_float32 and op.param.format == "DEFAULT"


@declare_rule("MatrixMul")
def convert_matmul_to_linear(op: Operator, scope: RewriteScope) -> Var | None:
    if not _is_default_float32_matmul(op) or op.param.transposeA or not op.inputs[1].is_known:
        return None
    return apply("Linear", op.inputs, op.param)


@declare_rule("TypeCvt")
@mark_inexact
def convert_int8_matmul_to_qdq(op: Operator, scope: RewriteScope) -> Var | None:
    """Rewrite a dequantized int8 product to the Q/DQ form that other runtimes recognize."""
    (y,) = op.inputs
    if op.output.dtype != FLOAT32 or not scope.is_single_use(y, "MatrixMul"):
        return None
    x, weight = y.owner.inputs
    if x.dtype.name != "qint8" or x.is_known or not weight.is_known:
        return None
    if y.owner.param.format != "DEFAULT" or y.dtype != get_accumulator_dtype(x.dtype, weight.dtype):
        return None
    return apply("MatrixMul", [x.astype(FLOAT32), weight.astype(FLOAT32)], y.owner.param)


@declare_rule("Reshape")
def fold_reshapes_into_linear(op: Operator, scope: RewriteScope) -> Var | None:
    y = op.output
    if not scope.is_single_use(op.inputs[0], "Linear") or y.shape is None:
        return None
    layer = op.inputs[0].owner
    rows = layer.inputs[0]
    if rows.owner.type != "Reshape" or y.dims[-1] != layer.output.dims[-1] or y.ndim <= rows.ndim:
        return None
    x = build_reshape(rows, y.dims[:-1] + rows.dims[-1:], scope)
    return None if x is None else layer.copy([x, *layer.inputs[1:]]).output


@declare_rule("Reshape")
def fold_reshapes_into_batched_matmul(op: Operator, scope: RewriteScope) -> Var | None:
    y, matmul = op.output, op.inputs[0].owner
    if not scope.is_single_use(op.inputs[0], "BatchedMatrixMul") or not _is_default_float32_matmul(
        matmul
    ):
        return None
    if y.shape is None or y.ndim < 4 or y.dims[-2:] != matmul.output.dims[-2:]:
        return None
    operands = []
    for x, transposed in zip(matmul.inputs, (matmul.param.transposeA, matmul.param.transposeB)):
        unflattened = build_reshape(x, y.dims[:-2] + x.dims[-2:], scope)
        if unflattened is None:
            return None
        operands.append(swapaxes(unflattened, -1, -2) if transposed else unflattened)
    return apply("StackedMatrixMul", operands, params.Empty())
