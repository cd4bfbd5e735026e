"""Lowerings of Elemwise that avoid the slow paths of ONNX Runtime's CPU kernels."""

import math
from collections.abc import Callable
from typing import Any

from mgekit.dtypes import FLOAT32
from mgekit.graph.nodes import Operator
from mgekit.graph.shapes import to_static_shape
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Value

#: For a tensor with fewer elements, the additional nodes cost more than they save.
_MIN_ELEMENT_COUNT = 1 << 12
_ARITHMETIC_MODES = ("ADD", "SUB", "MUL", "TRUE_DIV", "MAX", "MIN")
#: For each mode whose result is its last operand or zero, the mask from its other operands.
_MASKS: dict[str, Callable[..., Value]] = {
    "SWITCH_GT0": lambda x: x > 0,
    "COND_LT_MOV": lambda x, y: x < y,
    "COND_LEQ_MOV": lambda x, y: x <= y,
    "RELU6_GRAD": lambda x: (x > 0) & (x < 6),
}


def emit_masking(g: Emitter, mask: Value, x: Value) -> Value:
    """Return `x` where `mask` is true, and zero elsewhere.

    A product is four times as fast as Where, but keeps a NaN or an infinity that the mask excludes.
    """
    is_finite = g.op("Abs", g.op("ReduceSum", x, keepdims=0)) < math.inf
    is_exact = g.produces_exact

    def emit_product() -> list[Value]:
        y = g.op("Mul", g.cast(mask, x.dtype), x)
        # A masked negative value is -0, which a divisor tells from 0. An Add would be eliminated.
        return [g.op("Sum", y, 0) if is_exact else y]

    product = g.subgraph([], emit_product)
    selection = g.subgraph([], lambda: [g.op("Where", mask, x, 0)])
    return g.op("If", is_finite, result=x.dtype, then_branch=product, else_branch=selection)


def lower_elemwise(op: Operator, g: Emitter, *values: Value) -> Any:
    mode, y = op.param.mode, op.output
    is_float32 = y.dtype == FLOAT32 and y.is_static
    if not is_float32 or math.prod(to_static_shape(y.dims)) < _MIN_ELEMENT_COUNT:
        return NotImplemented
    if mode in _MASKS:
        return emit_masking(g, _MASKS[mode](*values[:-1]), values[-1])
    if mode not in _ARITHMETIC_MODES or y.dims[-1] != 1:
        return NotImplemented
    # With operands of different ranks, a kernel's inner loop would cover only the last axis.
    operands = [
        x if var.ndim == y.ndim else g.op("Unsqueeze", x, [*range(y.ndim - var.ndim)])
        for x, var in zip(values, op.inputs)
    ]
    return op.rules.lower(op, g, *operands)
