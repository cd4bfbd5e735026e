"""Builders for element-wise arithmetic. Their rules are in `elemwise`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from mgekit import params
from mgekit.dtypes import BOOL, FLOAT32, INT16, INT32, DType, as_dtype
from mgekit.errors import GraphError
from mgekit.graph.nodes import Var, apply
from mgekit.operators.core.tensors import VarLike, as_var, constant

__all__ = [
    "abs", "acos", "acosh", "add", "asin", "asinh", "astype", "atan", "atan2", "atanh", "ceil",
    "clip", "cos", "cosh", "divide", "elemwise", "equal", "erf", "erfc", "erfcinv", "erfinv", "exp",
    "expm1", "floor", "floor_divide", "fmod", "gelu", "greater", "greater_equal", "hsigmoid",
    "hswish", "isinf", "isnan", "leaky_relu", "left_shift", "less", "less_equal", "log", "log1p",
    "logaddexp", "logical_and", "logical_not", "logical_or", "logical_xor", "logsigmoid", "maximum",
    "minimum", "multiply", "negative", "not_equal", "power", "prelu", "relu", "relu6", "remainder",
    "right_shift", "round", "sigmoid", "sign", "silu", "sin", "sinh", "softplus", "sqrt", "square",
    "subtract", "tan", "tanh", "where",
]  # fmt: skip


def astype(x: VarLike, dtype: Any) -> Var:
    """Floats truncate to integers, which wrap. A quantized dtype rounds and saturates.

    Args:
        x: The tensor.
        dtype: The dtype of the result.
    """
    x, dtype = as_var(x), as_dtype(dtype)
    return x if x.dtype == dtype else apply("TypeCvt", [x], dtype)


def widen(x: Var) -> Var:
    """Cast a floating-point or quantized `x` to float32, and any other to int32."""
    return astype(x, FLOAT32 if x.dtype.is_float or x.dtype.is_quantized else INT32)


def _promote_dtypes(a: DType, b: DType) -> DType:
    if a == b:
        return a
    if a.is_quantized or b.is_quantized:
        raise GraphError(
            "a quantized operand must have the same dtype as the others, "
            f"got {a} and {b}; cast them with astype"
        )
    if a.is_float or b.is_float:
        return FLOAT32 if a.is_float and b.is_float else a if a.is_float else b
    if BOOL in (a, b):
        return b if a == BOOL else a
    return INT16 if np.promote_types(a.storage, b.storage) == np.int16 else INT32


def promote_operands(*operands: VarLike, floating: bool = False) -> list[Var]:
    """Cast the operands to a common dtype. As in NumPy, a Python scalar is weakly typed."""
    items = [x if type(x) in (bool, int, float) else as_var(x) for x in operands]
    typed = [x.dtype for x in items if isinstance(x, Var)]
    dtype = functools.reduce(_promote_dtypes, typed) if typed else BOOL
    if (floating or any(type(x) is float for x in items)) and not dtype.is_float:
        dtype = _promote_dtypes(dtype, FLOAT32)
    if dtype == BOOL and any(type(x) is int for x in items):
        dtype = INT32
    return [astype(x, dtype) if isinstance(x, Var) else constant(x, dtype) for x in items]


@functools.cache
def _create_mode_param(name: str) -> params.Elemwise:
    return params.Elemwise(name)


def elemwise(mode: str, *operands: VarLike) -> Var:
    """Any mode of MegEngine's Elemwise, by name, such as "FUSE_ADD_RELU".

    Args:
        mode: The name of the mode.
        *operands: Its operands, which broadcast.
    """
    return apply("Elemwise", promote_operands(*operands), _create_mode_param(mode))


def _define_unary_builder(
    mode: str, name: str, doc: str, floating: bool = True
) -> Callable[[VarLike], Var]:
    def build_operator(x: VarLike) -> Var:
        return apply("Elemwise", promote_operands(x, floating=floating), _create_mode_param(mode))

    build_operator.__name__ = build_operator.__qualname__ = name
    build_operator.__doc__ = f"{doc}, for each element.\n\nArgs:\n    x: The tensor."
    return build_operator


def _define_binary_builder(
    mode: str, name: str, doc: str, floating: bool = False
) -> Callable[[VarLike, VarLike], Var]:
    def build_operator(x: VarLike, y: VarLike) -> Var:
        return apply(
            "Elemwise", promote_operands(x, y, floating=floating), _create_mode_param(mode)
        )

    build_operator.__name__ = build_operator.__qualname__ = name
    build_operator.__doc__ = (
        f"{doc}, for each pair.\n\nArgs:\n    x: A tensor.\n    y: Broadcast with it."
    )
    return build_operator


negative = _define_unary_builder("NEGATE", "negative", "`-x`", floating=False)
abs = _define_unary_builder("ABS", "abs", "The absolute value", floating=False)
logical_not = _define_unary_builder("NOT", "logical_not", "`not x`", floating=False)
sign = _define_unary_builder("SIGN", "sign", "-1, 0 or 1, by the sign", floating=False)
square = _define_unary_builder("SQUARE", "square", "`x * x`", floating=False)
relu = _define_unary_builder("RELU", "relu", "`max(x, 0)`", floating=False)
relu6 = _define_unary_builder("RELU6", "relu6", "`clip(x, 0, 6)`", floating=False)
ceil = _define_unary_builder("CEIL", "ceil", "The smallest integer that is not less than `x`")
floor = _define_unary_builder("FLOOR", "floor", "The largest integer that is not greater than `x`")
round = _define_unary_builder(
    "ROUND", "round", "The nearest integer, with ties rounded away from zero"
)
sqrt = _define_unary_builder("SQRT", "sqrt", "The square root")
exp = _define_unary_builder("EXP", "exp", "`e ** x`")
expm1 = _define_unary_builder("EXPM1", "expm1", "`exp(x) - 1`")
log = _define_unary_builder("LOG", "log", "The natural logarithm")
log1p = _define_unary_builder("LOG1P", "log1p", "`log(1 + x)`")
sin = _define_unary_builder("SIN", "sin", "The sine")
cos = _define_unary_builder("COS", "cos", "The cosine")
tan = _define_unary_builder("TAN", "tan", "The tangent")
asin = _define_unary_builder("ASIN", "asin", "The inverse sine")
acos = _define_unary_builder("ACOS", "acos", "The inverse cosine")
sinh = _define_unary_builder("SINH", "sinh", "The hyperbolic sine")
cosh = _define_unary_builder("COSH", "cosh", "The hyperbolic cosine")
tanh = _define_unary_builder("TANH", "tanh", "The hyperbolic tangent")
asinh = _define_unary_builder("ASINH", "asinh", "The inverse of `sinh`")
acosh = _define_unary_builder("ACOSH", "acosh", "The inverse of `cosh`")
atanh = _define_unary_builder("ATANH", "atanh", "The inverse of `tanh`")
erf = _define_unary_builder("ERF", "erf", "The error function")
erfc = _define_unary_builder("ERFC", "erfc", "`1 - erf(x)`")
erfinv = _define_unary_builder("ERFINV", "erfinv", "The inverse of `erf`")
erfcinv = _define_unary_builder("ERFCINV", "erfcinv", "The inverse of `erfc`")
sigmoid = _define_unary_builder("SIGMOID", "sigmoid", "`1 / (1 + exp(-x))`")
hsigmoid = _define_unary_builder("HSIGMOID", "hsigmoid", "`relu6(x + 3) / 6`")
hswish = _define_unary_builder("H_SWISH", "hswish", "`x * hsigmoid(x)`")
silu = _define_unary_builder("SILU", "silu", "`x * sigmoid(x)`")
gelu = _define_unary_builder("GELU", "gelu", "`x * (1 + erf(x / sqrt(2))) / 2`")
softplus = _define_unary_builder("SOFTPLUS", "softplus", "`log(1 + exp(x))`")
logsigmoid = _define_unary_builder("LOGSIGMOID", "logsigmoid", "`log(sigmoid(x))`")

add = _define_binary_builder("ADD", "add", "`x + y`")
subtract = _define_binary_builder("SUB", "subtract", "`x - y`")
multiply = _define_binary_builder("MUL", "multiply", "`x * y`")
divide = _define_binary_builder("TRUE_DIV", "divide", "`x / y`", floating=True)
floor_divide = _define_binary_builder("FLOOR_DIV", "floor_divide", "`x // y`")
power = _define_binary_builder("POW", "power", "`x ** y`", floating=True)
logical_and = _define_binary_builder("AND", "logical_and", "`x and y`")
logical_or = _define_binary_builder("OR", "logical_or", "`x or y`")
logical_xor = _define_binary_builder("XOR", "logical_xor", "`x` or `y`, but not both")
maximum = _define_binary_builder("MAX", "maximum", "The larger of `x` and `y`")
minimum = _define_binary_builder("MIN", "minimum", "The smaller of `x` and `y`")
left_shift = _define_binary_builder("SHL", "left_shift", "`x << y`")
right_shift = _define_binary_builder("SHR", "right_shift", "`x >> y`")
atan2 = _define_binary_builder(
    "ATAN2", "atan2", "The angle whose tangent is `x / y`", floating=True
)
logaddexp = _define_binary_builder(
    "LOG_SUM_EXP", "logaddexp", "`log(exp(x) + exp(y))`", floating=True
)
prelu = _define_binary_builder("PRELU", "prelu", "`x` if it is positive, or else `x * y`")


def remainder(x: VarLike, y: VarLike) -> Var:
    """Python's `%`, which has the sign of `y`.

    Args:
        x: The tensor.
        y: The second operand, which broadcasts with `x`.
    """
    x, y = promote_operands(x, y)
    modulus = elemwise("MOD", x, y)
    return (
        modulus + elemwise("COND_LT_MOV", sign(modulus) * y, 0, y) if x.dtype.is_float else modulus
    )


def fmod(x: VarLike, y: VarLike) -> Var:
    """C's remainder, which has the sign of `x`.

    Args:
        x: The tensor.
        y: The second operand, which broadcasts with `x`.
    """
    x, y = promote_operands(x, y)
    modulus = elemwise("MOD", x, y)
    if x.dtype.is_float:
        return modulus
    return modulus - elemwise("COND_LT_MOV", sign(modulus) * sign(x), 0, y)


def round_to_even(x: Var) -> Var:
    """Round ties to even. MegEngine's ROUND mode rounds them away from zero."""
    rounded = round(x)
    return rounded + elemwise("COND_LEQ_MOV", 0.5, abs(x - rounded), round(x * 0.5) * 2 - rounded)


def atan(x: VarLike) -> Var:
    """The inverse tangent of each element.

    Args:
        x: The tensor.
    """
    return atan2(x, 1.0)


def leaky_relu(x: VarLike, negative_slope: float = 0.01) -> Var:
    """`x` where it is positive, and `negative_slope * x` elsewhere.

    Args:
        x: The tensor.
        negative_slope: The factor below zero.
    """
    return prelu(x, float(negative_slope))


def clip(x: VarLike, lower: VarLike = None, upper: VarLike = None) -> Var:
    """Limit each element to a range. At least one bound is required.

    Args:
        x: The tensor.
        lower: The smallest value.
        upper: The largest value.
    """
    if lower is None and upper is None:
        raise GraphError("clip requires lower or upper, got None for both")
    if lower is None:
        return minimum(x, upper)
    return maximum(x, lower) if upper is None else elemwise("CLIP", x, lower, upper)


def less(x: VarLike, y: VarLike) -> Var:
    """Where `x < y`, as bool.

    Args:
        x: The tensor.
        y: The second operand, which broadcasts with `x`.
    """
    return astype(elemwise("LT", x, y), BOOL)


def less_equal(x: VarLike, y: VarLike) -> Var:
    """Where `x <= y`, as bool.

    Args:
        x: The tensor.
        y: The second operand, which broadcasts with `x`.
    """
    return astype(elemwise("LEQ", x, y), BOOL)


def greater(x: VarLike, y: VarLike) -> Var:
    """Where `x > y`, as bool.

    Args:
        x: The tensor.
        y: The second operand, which broadcasts with `x`.
    """
    return less(y, x)


def greater_equal(x: VarLike, y: VarLike) -> Var:
    """Where `x >= y`, as bool.

    Args:
        x: The tensor.
        y: The second operand, which broadcasts with `x`.
    """
    return less_equal(y, x)


def equal(x: VarLike, y: VarLike) -> Var:
    """Where `x == y`, as bool.

    Args:
        x: The tensor.
        y: The second operand, which broadcasts with `x`.
    """
    return astype(elemwise("EQ", x, y), BOOL)


def not_equal(x: VarLike, y: VarLike) -> Var:
    """Where `x != y`, as bool.

    Args:
        x: The tensor.
        y: The second operand, which broadcasts with `x`.
    """
    return logical_not(equal(x, y))


def isnan(x: VarLike) -> Var:
    """Where `x` is NaN, as bool.

    Args:
        x: The tensor.
    """
    x = as_var(x)
    return not_equal(x, x)


def isinf(x: VarLike) -> Var:
    """Where `x` is infinite, as bool.

    Args:
        x: The tensor.
    """
    return equal(abs(astype(x, FLOAT32)), float("inf"))


def where(condition: VarLike, x: VarLike, y: VarLike) -> Var:
    """`x` where the condition is true and `y` elsewhere. The unselected value may be NaN.

    Args:
        condition: A bool tensor. All three broadcast.
        x: The values where `condition` is true.
        y: The other values.
    """
    x, y = promote_operands(x, y)
    condition = astype(condition, BOOL)
    if x.dtype == BOOL:
        return (condition & x) | (~condition & y)
    # MegEngine has no Where before 1.13.2.
    mask = astype(condition, x.dtype)
    return elemwise("SWITCH_GT0", mask, x) + elemwise("SWITCH_GT0", 1 - mask, y)
