"""Operators on the bits of integers. MegEngine has shifts, but no bitwise logic."""

import numpy as np

from mgekit.dtypes import get_numpy_dtype
from mgekit.frontends.onnx.converter_registry import (
    NodeContext,
    register_converter,
    require_choice,
    require_supported,
)
from mgekit.frontends.onnx.onnx_values import (
    NARROWED_DTYPES,
    OnnxValue,
    get_dtype_name,
    wrap_constant,
    wrap_var,
)
from mgekit.graph.nodes import Var
from mgekit.operators.core import arithmetic as a
from mgekit.operators.indexing.getitem import take


def _get_bit_width(x: OnnxValue) -> int:
    return min(32, 8 * np.dtype(x.dtype).itemsize)


def _build_bitwise_and(x: OnnxValue, y: OnnxValue) -> Var:
    """Compute AND four bits at a time, with a lookup table."""
    table = np.bitwise_and.outer(np.arange(16), np.arange(16)).ravel()
    parts = []
    for shift in range(0, _get_bit_width(x), 4):
        first, second = (a.right_shift(operand.var, shift) % 16 for operand in (x, y))
        parts.append(a.left_shift(take(table, first * 16 + second), shift))
    return sum(parts[1:], parts[0])


@register_converter("BitwiseAnd", "BitwiseOr", "BitwiseXor")
def convert_bitwise(node: NodeContext, x: OnnxValue, y: OnnxValue) -> Var:
    conjunction = _build_bitwise_and(x, y)
    if node.op_type == "BitwiseAnd":
        return conjunction
    return x.var - conjunction + (y.var if node.op_type == "BitwiseOr" else y.var - conjunction)


@register_converter("BitwiseNot")
def convert_bitwise_not(node: NodeContext, x: OnnxValue) -> Var:
    require_supported(
        x.dtype not in ("uint32", "uint64"), f"the result for a {x.dtype} input does not fit int32"
    )
    return -1 - x.var


@register_converter("BitShift")
def convert_bit_shift(node: NodeContext, x: OnnxValue, count: OnnxValue, *, direction: str) -> Var:
    require_choice("direction", direction, "LEFT", "RIGHT")
    # MegEngine uses only the low five bits of the count.
    is_in_range = (count.var >= 0) & (count.var < _get_bit_width(x))
    if direction == "LEFT":
        return a.where(is_in_range, a.left_shift(x.var, count.var), 0)
    return a.right_shift(x.var, a.where(is_in_range, count.var, 31))


@register_converter("BitCast")
def convert_bit_cast(node: NodeContext, x: OnnxValue, *, to: int) -> OnnxValue:
    dtype = get_dtype_name(to)
    if x.array is not None:
        return wrap_constant(x.array.view(get_numpy_dtype(dtype)))
    is_integer_cast = (
        not x.is_float and "float" not in dtype and not {x.dtype, dtype} & set(NARROWED_DTYPES)
    )
    require_supported(
        is_integer_cast or dtype == x.dtype, f"MegEngine cannot reinterpret {x.dtype} as {dtype}"
    )
    return wrap_var(x.var, dtype, x.rank)
