"""Constant folding during the import."""

import math
from dataclasses import replace
from typing import Any

from mgekit.dtypes import Array
from mgekit.frontends.onnx.converter_registry import NodeContext
from mgekit.frontends.onnx.dim_arithmetic import is_shape_like
from mgekit.frontends.onnx.onnx_values import NARROWED_DTYPES, OnnxValue, wrap_constant
from mgekit.graph.nodes import Var
from mgekit.graph.rewrite import sort_topologically
from mgekit.onnx_ir.constant_folding import fold_node
from mgekit.transforms.simplify import fold_constant_subgraphs

_MAX_FOLDED_ELEMENTS = 1 << 22

#: The operators that can move a constant out of the 32-bit range, or back into it.
_RANGE_CHANGING_OP_TYPES = {
    "Abs", "Add", "Ceil", "Concat", "Div", "Equal", "Floor", "Gather", "Greater", "GreaterOrEqual",
    "Less", "LessOrEqual", "Max", "Min", "Mod", "Mul", "Neg", "Pow", "ReduceProd", "ReduceSum",
    "Sqrt", "Sub", "Sum", "Where",
}  # fmt: skip


def fold_64_bit_node(
    node: NodeContext, inputs: list[Any], attributes: dict[str, Any]
) -> OnnxValue | None:
    """Evaluate a node on 64-bit constants exactly, since 32-bit arithmetic could overflow."""
    if node.op_type not in _RANGE_CHANGING_OP_TYPES or node.opset < 7:
        return None
    if not all(isinstance(x, OnnxValue) and x.array is not None for x in inputs):
        return None
    data = inputs[-1] if node.op_type == "Where" else inputs[0]
    counts = [x.array.size for x in inputs]
    max_elements = sum(counts) if node.op_type == "Concat" else math.prod(counts)
    if data.dtype not in NARROWED_DTYPES or max_elements > _MAX_FOLDED_ELEMENTS:
        return None
    if node.op_type == "Div" and not data.is_float and not inputs[1].array.all():
        raise ZeroDivisionError("the integer divisor B must be nonzero, got 0")
    return wrap_constant(fold_node(node.op_type, [x.array for x in inputs], attributes))


def finalize_result(value: Any, name: str | None, since: int) -> Any:
    """Fold a converter's result if it is constant, and assign its ONNX tensor name.

    `since` is the serial of the first operator that the converter created.
    """
    if not isinstance(value, OnnxValue) or value.shape is not None or value.clamped:
        return value
    var = value.data
    if not isinstance(var, Var):
        return replace(value, name=name) if value.name is None else value
    array = _evaluate_constant(var, since)
    if array is not None:
        return wrap_constant(array.reshape(value.dims), value.dtype, name)
    op = var.owner
    if name and op.serial >= since and len(op.outputs) == 1 and op.data is None:
        renamed = op.copy(names=[name]).output
        if is_shape_like(renamed):
            renamed.get_elements()
        return replace(value, data=renamed)
    return value


def _evaluate_constant(var: Var, since: int) -> Array | None:
    if var.is_known:
        return var.value
    new_operators = sort_topologically([var], since=since)
    external_inputs = [x for op in new_operators for x in op.inputs if x.owner.serial < since]
    if not new_operators or not all(
        x.is_known or x.owner.type == "TypeCvt" for x in external_inputs
    ):
        return None
    if not all(x.is_known or x.owner.inputs[0].is_known for x in external_inputs):
        return None
    return fold_constant_subgraphs([var], {x: x for x in external_inputs if x.is_known})[var].value


def is_shape_arithmetic(value: OnnxValue) -> bool:
    """Return whether `value` is a constant or an integer that depends only on shapes."""
    stack = [value.data] if isinstance(value.data, Var) else []
    for _ in range(200):
        if not stack:
            return True
        var = stack.pop()
        if not var.is_known and var.owner.type != "GetVarShape":
            if not var.owner.inputs or value.is_float:
                return False
            stack += var.owner.inputs
    return False
