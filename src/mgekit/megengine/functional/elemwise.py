"""Element-wise functions."""

import operator
from collections.abc import Callable
from typing import Any

from mgekit import params
from mgekit.megengine.argument_errors import require
from mgekit.megengine.functional.operator_helpers import apply_raw_operator
from mgekit.megengine.tensor import Tensor, apply_elemwise

__all__ = [
    "abs", "acos", "acosh", "add", "asin", "asinh", "atan", "atan2", "atanh", "ceil", "clip", "cos",
    "cosh", "div", "equal", "exp", "expm1", "floor", "floor_div", "greater", "greater_equal",
    "left_shift", "less", "less_equal", "log", "log1p", "logaddexp", "logical_and", "logical_not",
    "logical_or", "logical_xor", "maximum", "minimum", "mod", "mul", "neg", "not_equal", "pow",
    "right_shift", "round", "sin", "sinh", "sqrt", "square", "sub", "tan", "tanh",
]  # fmt: skip


def _elwise(*args: Any, mode: Any) -> Tensor:
    return apply_elemwise(str(getattr(mode, "name", mode)).upper(), *args)


def _elemwise_multi_type(*args: Any, mode: Any, dtype: Any) -> Tensor:
    param = params.ElemwiseMultiType(str(getattr(mode, "name", mode)).upper())
    return apply_raw_operator("ElemwiseMultiType", args, param, dtype=dtype)


def _make_unary_function(mode: str) -> Callable[[Any], Tensor]:
    return lambda x: apply_elemwise(mode, x)


def _make_binary_function(mode: str) -> Callable[[Any, Any], Tensor]:
    return lambda x, y: apply_elemwise(mode, x, y)


def _make_comparison_function(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda x, y: function(x, y)


abs = _make_unary_function("ABS")
neg = _make_unary_function("NEGATE")
logical_not = _make_unary_function("NOT")
acos = _make_unary_function("ACOS")
acosh = _make_unary_function("ACOSH")
asin = _make_unary_function("ASIN")
asinh = _make_unary_function("ASINH")
atanh = _make_unary_function("ATANH")
ceil = _make_unary_function("CEIL")
cos = _make_unary_function("COS")
cosh = _make_unary_function("COSH")
exp = _make_unary_function("EXP")
expm1 = _make_unary_function("EXPM1")
floor = _make_unary_function("FLOOR")
log = _make_unary_function("LOG")
log1p = _make_unary_function("LOG1P")
round = _make_unary_function("ROUND")
sin = _make_unary_function("SIN")
sinh = _make_unary_function("SINH")
sqrt = _make_unary_function("SQRT")
square = _make_unary_function("SQUARE")
tan = _make_unary_function("TAN")
tanh = _make_unary_function("TANH")
add = _make_binary_function("ADD")
sub = _make_binary_function("SUB")
mul = _make_binary_function("MUL")
div = _make_binary_function("TRUE_DIV")
floor_div = _make_binary_function("FLOOR_DIV")
mod = _make_binary_function("MOD")
pow = _make_binary_function("POW")
maximum = _make_binary_function("MAX")
minimum = _make_binary_function("MIN")
logaddexp = _make_binary_function("LOG_SUM_EXP")
left_shift = _make_binary_function("SHL")
right_shift = _make_binary_function("SHR")
logical_and = _make_binary_function("AND")
logical_or = _make_binary_function("OR")
logical_xor = _make_binary_function("XOR")
equal = _make_comparison_function(operator.eq)
not_equal = _make_comparison_function(operator.ne)
less = _make_comparison_function(operator.lt)
less_equal = _make_comparison_function(operator.le)
greater = _make_comparison_function(operator.gt)
greater_equal = _make_comparison_function(operator.ge)


def atan(x: Any) -> Tensor:
    return atan2(x, Tensor(1.0))


def atan2(y: Any, x: Any) -> Tensor:
    return apply_elemwise("ATAN2", y, x)


def clip(x: Any, lower: Any = None, upper: Any = None) -> Tensor:
    require(lower is not None or upper is not None, "lower and upper must not both be None")
    if lower is None:
        return minimum(x, upper)
    return maximum(x, lower) if upper is None else apply_elemwise("CLIP", x, lower, upper)
