"""Elemwise. Each mode is a primitive, with a kernel and a lowering, or a formula over others."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mgekit.dtypes import BOOL, Array, DType
from mgekit.errors import GraphError, RunError
from mgekit.graph.inference import get_partial_values
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.registry import Rules, register
from mgekit.graph.shapes import Shape, broadcast_shapes, unify_shapes
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Value
from mgekit.operators.core import arithmetic as a
from mgekit.operators.core import error_functions
from mgekit.operators.core.arithmetic import elemwise
from mgekit.operators.core.checks import check_float, check_input_count, check_same_dtype
from mgekit.operators.core.reduce import unbroadcast

type Function = Callable[..., Any]


class ElemwiseMode(NamedTuple):
    arity: int
    dtype_kinds: str  # the accepted dtypes: f for floating-point, i for integer, b for bool
    kernel: Function | None = None  # (*arrays)
    onnx: str | Function | None = None  # an ONNX operator's name, or (g, *values)
    formula: Function | None = None  # (*vars)
    gradient: Function | None = None  # (dy, y, *vars); without one, that of the formula


def _get_zero_gradients(dy: Var, y: Var, *inputs: Var) -> list[None]:
    return []


def _is_integer(x: Array | Value) -> bool:
    return "int" in x.dtype if isinstance(x, Value) else x.dtype.kind in "iu"


def _validate_divisor(y: Array) -> Array:
    if _is_integer(y) and not y.all():
        raise RunError("an integer was divided by zero")
    return y


def _floor_divide(x: Array, y: Array) -> Array:
    return x // _validate_divisor(y) if _is_integer(x) else np.floor(x / y)


def _lower_floor_div(g: Emitter, x: Value, y: Value) -> Value:
    if not _is_integer(x):
        return g.op("Floor", x / y)
    x, y = g.index(x), g.index(y)  # in int32, INT_MIN / -1 traps
    return (x - g.op("Mod", x, y)) / y


def _lower_power_of_two(g: Emitter, exponent: Value) -> Value:
    return g.op("Gather", [1 << bits for bits in range(32)], g.op("Mod", g.index(exponent), 32))


def _compute_rmulh(x: Array, y: Array) -> Array:
    top = np.iinfo(x.dtype).max
    bits = int(top).bit_length()
    return np.minimum((x.astype(np.int64) * y + (1 << (bits - 1))) >> bits, top)


def _lower_rmulh(g: Emitter, x: Value, y: Value) -> Value:
    top = int(np.iinfo(x.dtype).max)
    rounded = g.index(x) * g.index(y) + (top + 1) // 2
    result = _lower_floor_div(g, rounded, g.const(top + 1, "int64"))
    return g.op("Where", result > top, top, result)


def round_half_away(x: Array) -> Array:
    """C's `roundf`. Adding a half first would round 0.49999997 up."""
    integer_part = np.trunc(x)
    return integer_part + np.copysign(np.abs(x - integer_part) >= 0.5, x).astype(x.dtype)


def lower_round_half_away(g: Emitter, x: Value) -> Value:
    magnitude = g.op("Abs", x)
    integer_part = g.op("Floor", magnitude)
    return g.op("Sign", x) * g.op(
        "Where", magnitude - integer_part >= 0.5, integer_part + 1, integer_part
    )


def _lower_log1p(g: Emitter, x: Value) -> Value:
    # Below 0.01, 1 + x loses precision, while three terms of the Taylor series do not.
    series = x * (1 - x * (0.5 - x / 3))
    return g.op("Where", g.op("Abs", x) < 0.01, series, g.op("Log", x + 1))


def _lower_atan2(g: Emitter, y: Value, x: Value) -> Value:
    def is_negative(z: Value) -> Value:
        return (z < 0) | (1 / z < 0)  # -0 too

    height, width = g.op("Abs", y), g.op("Abs", x)
    # Two zeros or two infinities have no quotient.
    slope = g.op("Where", g.op("Equal", height, width), g.cast(width > 0, x.dtype), height / width)
    angle = g.op("Atan", slope)
    angle = g.op("Where", is_negative(x), math.pi - angle, angle)
    return g.op("Where", is_negative(y), -angle, angle)


def _get_scalar_constant(x: Value) -> float | None:
    """Return the value of a constant of shape (1,), or None for any other value."""
    return float(x.array[0]) if x.array is not None and x.array.shape == (1,) else None


def _lower_pow(g: Emitter, x: Value, y: Value) -> Value:
    exponent = _get_scalar_constant(y)
    if exponent == 0.5:
        return g.op("Sqrt", x)
    return g.op("Reciprocal", x) if exponent == -1 else g.op("Pow", x, y)


def _lower_prelu(g: Emitter, x: Value, slope: Value) -> Value:
    alpha = _get_scalar_constant(slope)
    if _is_integer(x):
        return NotImplemented
    if alpha is not None:
        return g.op("LeakyRelu", x, alpha=alpha)
    if x.dims and slope.dims and broadcast_shapes(x.dims, slope.dims) == x.dims:
        return g.op("PRelu", x, slope)
    return NotImplemented


def _lower_clip(g: Emitter, x: Value, low: Value, high: Value) -> Value:
    bottom, top = _get_scalar_constant(low), _get_scalar_constant(high)
    if bottom is not None and top is not None and bottom <= top:
        return g.op("Clip", x, bottom, top)
    return g.op("Where", x <= low, low, g.op("Min", x, high))


def _lower_gelu(g: Emitter, x: Value) -> Value:
    if g.opset >= 20:
        return g.op("Gelu", x)
    x = g.cast(x, "float32")
    return x * (g.op("Erf", x / math.sqrt(2)) + 1) * 0.5


def _compute_sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def _differentiate_gelu(x: Var) -> Var:
    density = a.exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return a.erf(x * math.sqrt(0.5)) * 0.5 + 0.5 + x * density


def _differentiate_silu(x: Var) -> Var:
    gate = a.sigmoid(x)
    return gate * (1 + x * (1 - gate))


def _differentiate_fast_tanh(x: Var) -> Var:
    ratio = (x * x - 9) / (x * x + 3)
    return ratio * ratio / 9


def _select_if_less(x: Any, y: Any, value: Var) -> Var:
    return elemwise("COND_LT_MOV", x, y, value)


def _select_if_less_equal(x: Any, y: Any, value: Var) -> Var:
    return elemwise("COND_LEQ_MOV", x, y, value)


def _select_if_positive(x: Any, value: Var) -> Var:
    return elemwise("SWITCH_GT0", x, value)


def _make_gradient_rule(mode: str) -> Function:
    """Return the gradient function of a unary mode whose gradient is the binary `mode`."""
    return lambda dy, y, x: elemwise(mode, x, dy)


_ERF_DERIVATIVE_SCALE = 2 / math.sqrt(math.pi)

MODES: dict[str, ElemwiseMode] = {
    "NEGATE": ElemwiseMode(1, "fi", np.negative, "Neg", gradient=lambda dy, y, x: -dy),
    "ABS": ElemwiseMode(1, "fi", np.abs, "Abs", gradient=_make_gradient_rule("ABS_GRAD")),
    "SIGN": ElemwiseMode(1, "fi", np.sign, "Sign", gradient=_get_zero_gradients),
    "CEIL": ElemwiseMode(1, "f", np.ceil, "Ceil", gradient=_get_zero_gradients),
    "FLOOR": ElemwiseMode(1, "f", np.floor, "Floor", gradient=_get_zero_gradients),
    "ROUND": ElemwiseMode(
        1, "f", round_half_away, lower_round_half_away, gradient=_get_zero_gradients
    ),
    "SQRT": ElemwiseMode(1, "f", np.sqrt, "Sqrt", gradient=lambda dy, y, x: dy * 0.5 / y),
    "SQUARE": ElemwiseMode(1, "fi", formula=lambda x: x * x),
    "EXP": ElemwiseMode(1, "f", np.exp, "Exp", gradient=lambda dy, y, x: dy * y),
    "EXPM1": ElemwiseMode(
        1,
        "f",
        np.expm1,
        lambda g, x: g.op("Tanh", x * 0.5) * (g.op("Exp", x) + 1),
        gradient=lambda dy, y, x: dy * a.exp(x),
    ),
    "LOG": ElemwiseMode(1, "f", np.log, "Log", gradient=lambda dy, y, x: dy / x),
    "LOG1P": ElemwiseMode(1, "f", np.log1p, _lower_log1p, gradient=lambda dy, y, x: dy / (x + 1)),
    "SIN": ElemwiseMode(1, "f", np.sin, "Sin", gradient=lambda dy, y, x: dy * a.cos(x)),
    "COS": ElemwiseMode(1, "f", np.cos, "Cos", gradient=lambda dy, y, x: -dy * a.sin(x)),
    "TAN": ElemwiseMode(1, "f", np.tan, "Tan", gradient=lambda dy, y, x: dy * (1 + y * y)),
    "ASIN": ElemwiseMode(1, "f", np.arcsin, "Asin", gradient=lambda dy, y, x: dy / a.cos(y)),
    "ACOS": ElemwiseMode(1, "f", np.arccos, "Acos", gradient=lambda dy, y, x: -dy / a.sin(y)),
    "SINH": ElemwiseMode(1, "f", np.sinh, "Sinh", gradient=lambda dy, y, x: dy * a.cosh(x)),
    "COSH": ElemwiseMode(1, "f", np.cosh, "Cosh", gradient=lambda dy, y, x: dy * a.sinh(x)),
    "TANH": ElemwiseMode(
        1, "f", np.tanh, "Tanh", gradient=lambda dy, y, x: elemwise("TANH_GRAD", y, dy)
    ),
    "ASINH": ElemwiseMode(1, "f", np.arcsinh, "Asinh", gradient=_make_gradient_rule("ASINH_GRAD")),
    "ACOSH": ElemwiseMode(1, "f", np.arccosh, "Acosh", gradient=_make_gradient_rule("ACOSH_GRAD")),
    "ATANH": ElemwiseMode(1, "f", np.arctanh, "Atanh", gradient=_make_gradient_rule("ATANH_GRAD")),
    "ERF": ElemwiseMode(
        1,
        "f",
        error_functions.erf,
        "Erf",
        gradient=lambda dy, y, x: dy * a.exp(-x * x) * _ERF_DERIVATIVE_SCALE,
    ),
    "ERFC": ElemwiseMode(
        1,
        "f",
        error_functions.erfc,
        error_functions.lower_erfc,
        gradient=lambda dy, y, x: dy * a.exp(-x * x) * -_ERF_DERIVATIVE_SCALE,
    ),
    "ERFINV": ElemwiseMode(
        1,
        "f",
        formula=error_functions.erfinv,
        gradient=lambda dy, y, x: dy * a.exp(y * y) / _ERF_DERIVATIVE_SCALE,
    ),
    "ERFCINV": ElemwiseMode(
        1,
        "f",
        formula=error_functions.erfcinv,
        gradient=lambda dy, y, x: dy * a.exp(y * y) / -_ERF_DERIVATIVE_SCALE,
    ),
    "NOT": ElemwiseMode(1, "b", np.logical_not, "Not"),
    "ISNAN": ElemwiseMode(1, "f", np.isnan, "IsNaN", gradient=_get_zero_gradients),
    "ISINF": ElemwiseMode(
        1,
        "f",
        np.isinf,
        lambda g, x: g.op("IsInf", g.cast(x, "float32")),
        gradient=_get_zero_gradients,
    ),
    "RELU": ElemwiseMode(
        1,
        "fi",
        lambda x: np.maximum(x, 0),
        "Relu",
        gradient=lambda dy, y, x: _select_if_positive(y, dy),
    ),
    "RELU6": ElemwiseMode(
        1,
        "fi",
        formula=lambda x: elemwise("CLIP", x, 0, 6),
        gradient=lambda dy, y, x: elemwise("RELU6_GRAD", y, dy),  # so that x need not be kept
    ),
    "SIGMOID": ElemwiseMode(
        1,
        "f",
        _compute_sigmoid,
        "Sigmoid",
        gradient=lambda dy, y, x: elemwise("SIGMOID_GRAD", y, dy),
    ),
    "HSIGMOID": ElemwiseMode(
        1,
        "f",
        onnx=lambda g, x: g.op("HardSigmoid", x, alpha=1 / 6, beta=0.5),
        formula=lambda x: a.relu6(x + 3) / 6,
        gradient=_make_gradient_rule("HSIGMOID_GRAD"),
    ),
    "H_SWISH": ElemwiseMode(
        1,
        "f",
        onnx="HardSwish",
        formula=lambda x: x * a.hsigmoid(x),
        gradient=_make_gradient_rule("H_SWISH_GRAD"),
    ),
    "SILU": ElemwiseMode(
        1, "f", formula=lambda x: x * a.sigmoid(x), gradient=_make_gradient_rule("SILU_GRAD")
    ),
    "GELU": ElemwiseMode(
        1,
        "f",
        onnx=_lower_gelu,
        formula=lambda x: x * (a.erf(x / math.sqrt(2)) + 1) * 0.5,
        gradient=_make_gradient_rule("GELU_GRAD"),
    ),
    "SOFTPLUS": ElemwiseMode(
        1,
        "f",
        lambda x: np.logaddexp(x, 0),
        "Softplus",
        gradient=_make_gradient_rule("SOFTPLUS_GRAD"),
    ),
    "LOGSIGMOID": ElemwiseMode(1, "f", formula=lambda x: -a.softplus(-x)),
    "FAST_TANH": ElemwiseMode(
        1,
        "f",
        formula=lambda x: x * (27 + x * x) / (27 + 9 * x * x),
        gradient=_make_gradient_rule("FAST_TANH_GRAD"),
    ),
    "PRELU": ElemwiseMode(
        2,
        "fi",
        onnx=_lower_prelu,
        formula=lambda x, slope: a.relu(x) + _select_if_less_equal(x, 0, x * slope),
        gradient=lambda dy, y, x, slope: [
            elemwise("PRELU_GRAD", x, dy, slope),
            _select_if_positive(-x, dy * x),
        ],
    ),
    "CLIP": ElemwiseMode(
        3,
        "fi",
        lambda x, low, high: np.where(x <= low, low, np.minimum(x, high)),
        _lower_clip,
        gradient=lambda dy, y, x, low, high: [
            _select_if_less_equal(low, x, _select_if_less_equal(x, high, dy)),
            _select_if_less_equal(x, low, dy),
            _select_if_less(low, x, _select_if_less_equal(high, x, dy)),
        ],
    ),
    "ADD": ElemwiseMode(2, "fi", np.add, "Add", gradient=lambda dy, z, x, y: [dy, dy]),
    "SUB": ElemwiseMode(2, "fi", np.subtract, "Sub", gradient=lambda dy, z, x, y: [dy, -dy]),
    "MUL": ElemwiseMode(2, "fi", np.multiply, "Mul", gradient=lambda dy, z, x, y: [dy * y, dy * x]),
    "TRUE_DIV": ElemwiseMode(
        2, "f", np.divide, "Div", gradient=lambda dy, z, x, y: [dy / y, -dy * z / y]
    ),
    "FLOOR_DIV": ElemwiseMode(
        2, "fi", _floor_divide, _lower_floor_div, gradient=_get_zero_gradients
    ),
    # The remainder of floats has the sign of x, and that of integers the sign of y.
    "MOD": ElemwiseMode(
        2,
        "fi",
        lambda x, y: x % _validate_divisor(y) if _is_integer(x) else np.fmod(x, y),
        lambda g, x, y: (
            g.op("Mod", g.index(x), g.index(y)) if _is_integer(x) else g.op("Mod", x, y, fmod=1)
        ),
        gradient=lambda dy, z, x, y: [dy, dy * a.round((z - x) / y)],
    ),
    "POW": ElemwiseMode(
        2,
        "f",
        np.power,
        _lower_pow,
        gradient=lambda dy, z, x, y: [dy * y * x ** (y - 1), dy * z * a.log(x)],
    ),
    "MAX": ElemwiseMode(
        2,
        "fi",
        np.maximum,
        "Max",
        gradient=lambda dy, z, x, y: [_select_if_less_equal(y, x, dy), _select_if_less(x, y, dy)],
    ),
    "MIN": ElemwiseMode(
        2,
        "fi",
        np.minimum,
        "Min",
        gradient=lambda dy, z, x, y: [_select_if_less_equal(x, y, dy), _select_if_less(y, x, dy)],
    ),
    "ATAN2": ElemwiseMode(
        2,
        "f",
        np.arctan2,
        _lower_atan2,
        gradient=lambda dy, z, y, x: [dy * x / (x * x + y * y), -dy * y / (x * x + y * y)],
    ),
    "LOG_SUM_EXP": ElemwiseMode(
        2,
        "f",
        formula=lambda x, y: a.maximum(x, y) + a.softplus(-abs(x - y)),
        gradient=lambda dy, z, x, y: [dy * a.exp(x - z), dy * a.exp(y - z)],
    ),
    "LT": ElemwiseMode(2, "fib", np.less, "Less", gradient=_get_zero_gradients),
    "LEQ": ElemwiseMode(2, "fib", np.less_equal, "LessOrEqual", gradient=_get_zero_gradients),
    "EQ": ElemwiseMode(2, "fib", np.equal, "Equal", gradient=_get_zero_gradients),
    "NEQ": ElemwiseMode(
        2, "fib", np.not_equal, lambda g, x, y: ~g.op("Equal", x, y), gradient=_get_zero_gradients
    ),
    "AND": ElemwiseMode(2, "b", np.logical_and, "And"),
    "OR": ElemwiseMode(2, "b", np.logical_or, "Or"),
    "XOR": ElemwiseMode(2, "b", np.logical_xor, "Xor"),
    # As on x86, only the low five bits of a shift count.
    "SHL": ElemwiseMode(
        2,
        "i",
        lambda x, y: x.astype(np.int64) << (y & 31),
        lambda g, x, y: g.index(x) * _lower_power_of_two(g, y),
    ),
    "SHR": ElemwiseMode(
        2,
        "i",
        lambda x, y: x.astype(np.int64) >> (y & 31),
        lambda g, x, y: _lower_floor_div(g, x, _lower_power_of_two(g, y)),
    ),
    "RMULH": ElemwiseMode(2, "i", _compute_rmulh, _lower_rmulh),
    "SWITCH_GT0": ElemwiseMode(
        2,
        "fi",
        lambda x, y: np.where(x > 0, y, 0),
        lambda g, x, y: g.op("Where", x > 0, y, 0),
        gradient=lambda dy, z, x, y: [None, _select_if_positive(x, dy)],
    ),
    "COND_LT_MOV": ElemwiseMode(
        3,
        "fi",
        lambda x, y, z: np.where(x < y, z, 0),
        lambda g, x, y, z: g.op("Where", x < y, z, 0),
        gradient=lambda dy, _, x, y, z: [None, None, _select_if_less(x, y, dy)],
    ),
    "COND_LEQ_MOV": ElemwiseMode(
        3,
        "fi",
        lambda x, y, z: np.where(x <= y, z, 0),
        lambda g, x, y, z: g.op("Where", x <= y, z, 0),
        gradient=lambda dy, _, x, y, z: [None, None, _select_if_less_equal(x, y, dy)],
    ),
    "FUSE_MUL_ADD3": ElemwiseMode(3, "fi", formula=lambda x, y, z: x * y + z),
    "FUSE_MUL_ADD4": ElemwiseMode(4, "fi", formula=lambda x, y, z, w: x * y + z * w),
    # The sum of narrow integers is compared before it wraps.
    "FUSE_ADD_RELU": ElemwiseMode(
        2, "fi", formula=lambda x, y: a.relu(a.widen(x) + y).astype(x.dtype)
    ),
    "FUSE_ADD_SIGMOID": ElemwiseMode(2, "f", formula=lambda x, y: a.sigmoid(x + y)),
    "FUSE_ADD_TANH": ElemwiseMode(2, "f", formula=lambda x, y: a.tanh(x + y)),
    "FUSE_ADD_H_SWISH": ElemwiseMode(2, "f", formula=lambda x, y: a.hswish(x + y)),
    # The first operand is the function's argument, or for sigmoid and tanh its result.
    "ABS_GRAD": ElemwiseMode(
        2, "fi", formula=lambda x, dy: _select_if_positive(x, dy) - _select_if_less_equal(x, 0, dy)
    ),
    "SIGMOID_GRAD": ElemwiseMode(2, "fi", formula=lambda y, dy: y * (1 - y) * dy),
    "TANH_GRAD": ElemwiseMode(2, "fi", formula=lambda y, dy: (1 - y * y) * dy),
    "FAST_TANH_GRAD": ElemwiseMode(2, "f", formula=lambda x, dy: _differentiate_fast_tanh(x) * dy),
    "H_SWISH_GRAD": ElemwiseMode(
        2,
        "f",
        formula=lambda x, dy: (
            _select_if_less(3, x, dy) + _select_if_less_equal(abs(x), 3, (2 * x + 3) / 6 * dy)
        ),
    ),
    "SILU_GRAD": ElemwiseMode(2, "f", formula=lambda x, dy: _differentiate_silu(x) * dy),
    "GELU_GRAD": ElemwiseMode(2, "f", formula=lambda x, dy: _differentiate_gelu(x) * dy),
    "ASINH_GRAD": ElemwiseMode(2, "f", formula=lambda x, dy: dy / a.sqrt(x * x + 1)),
    "ACOSH_GRAD": ElemwiseMode(2, "f", formula=lambda x, dy: dy / a.sqrt(x * x - 1)),
    "ATANH_GRAD": ElemwiseMode(2, "f", formula=lambda x, dy: dy / (1 - x * x)),
    "SOFTPLUS_GRAD": ElemwiseMode(2, "f", formula=lambda x, dy: a.sigmoid(x) * dy),
    "RELU6_GRAD": ElemwiseMode(
        2, "f", formula=lambda x, dy: _select_if_positive(x, _select_if_less(x, 6, dy))
    ),
    "HSIGMOID_GRAD": ElemwiseMode(2, "f", formula=lambda x, dy: _select_if_less(abs(x), 3, dy / 6)),
    "PRELU_GRAD": ElemwiseMode(
        3,
        "f",
        formula=lambda x, dy, slope: (
            _select_if_less_equal(0, x, dy) + _select_if_less(x, 0, dy * slope)
        ),
    ),
}

_DTYPE_KIND_NAMES = {"f": "floating-point", "i": "integer", "b": "bool"}

#: The modes that accept symmetric quantized dtypes, and compute on their stored integers.
_QUANTIZED_MODES = ("ADD", "SUB", "NEGATE", "RELU", "MAX", "MIN")

#: The modes that shape arithmetic uses, which inference also evaluates on symbolic dimensions.
_SYMBOLIC_KERNELS: dict[str, Function] = {
    "ADD": np.add,
    "SUB": np.subtract,
    "MUL": np.multiply,
    "FLOOR_DIV": np.floor_divide,
}


#: By mode, the operands in which the result has a discontinuity or a pole.
DISCONTINUOUS_OPERANDS = {
    **dict.fromkeys(["LT", "LEQ", "EQ", "NEQ", "ISNAN", "ISINF", "SIGN", "ATAN2"], slice(None)),
    **dict.fromkeys(["FLOOR", "CEIL", "ROUND", "FLOOR_DIV", "MOD", "SQRT", "LOG"], slice(None)),
    **dict.fromkeys(["SWITCH_GT0", "ABS_GRAD"], slice(1)),
    **dict.fromkeys(["COND_LT_MOV", "COND_LEQ_MOV"], slice(2)),
    "TRUE_DIV": slice(1, 2),
}


def _is_natural_number(exponent: Array | None) -> bool:
    """Whether `exponent` is known to be a non-negative integer. Any other divides or is a root."""
    return exponent is not None and bool(((exponent >= 0) & (exponent.round() == exponent)).all())


@register()
class Elemwise(Rules):
    infers_values = True
    propagates_error = True

    def get_discontinuous_inputs(self, op: Operator) -> Sequence[Var]:
        if op.param.mode in DISCONTINUOUS_OPERANDS:
            return op.inputs[DISCONTINUOUS_OPERANDS[op.param.mode]]
        if op.param.mode == "POW" and not _is_natural_number(op.inputs[1].value):
            return op.inputs[:1]
        # A back end would otherwise skip the rounding of an explicit cast to float16.
        return [x for x in op.inputs if x.owner.type == "TypeCvt" and x.dtype == "float16"]

    def dtypes(self, op: Operator, *inputs: Var) -> DType:
        mode = MODES[op.param.mode]
        check_input_count(op, mode.arity)
        dtype = inputs[0].dtype
        check_same_dtype("the operands", *inputs)
        dtype_kind = (
            "f" if dtype.is_float else "i" if dtype.is_integer else "b" if dtype == BOOL else "?"
        )
        if dtype.name in ("qint8", "qint32") and op.param.mode in _QUANTIZED_MODES:
            return dtype
        if dtype_kind not in mode.dtype_kinds:
            expected = " or ".join(_DTYPE_KIND_NAMES[code] for code in mode.dtype_kinds)
            raise GraphError(f"the mode does not take {dtype}: the operands must be {expected}")
        return dtype

    def shapes(self, op: Operator, *inputs: Var) -> Shape:
        dims = broadcast_shapes(*(x.dims for x in inputs))
        for x in inputs:
            if x.owner.type == "MarkNoBroadcastElemwise":
                unify_shapes(
                    x.dims, dims, "the shapes of a MarkNoBroadcastElemwise input and the output"
                )
        return dims

    def values(self, op: Operator, *inputs: Var) -> Array | None:
        function = _SYMBOLIC_KERNELS.get(op.param.mode)
        arrays = function and get_partial_values(op, len(inputs))
        return function(*arrays) if function and arrays else None

    def kernel(self, op: Operator, *arrays: Array) -> Array:
        kernel = MODES[op.param.mode].kernel
        return kernel(*arrays) if kernel else NotImplemented

    def decompose(self, op: Operator, *inputs: Var) -> Var:
        formula = MODES[op.param.mode].formula
        if formula is None:
            return NotImplemented
        # Half-precision kernels compute in float32, and round once.
        widened_inputs = [a.widen(x) if x.dtype.is_float else x for x in inputs]
        return formula(*widened_inputs).astype(op.output.dtype)

    def gradient(self, op: Operator, dy: Var) -> list[Var | None]:
        gradient = MODES[op.param.mode].gradient
        if gradient is None:
            return NotImplemented
        result = gradient(dy, op.output, *op.inputs)
        if isinstance(result, Var):
            return [result]
        return [None if dx is None else unbroadcast(dx, x) for dx, x in zip(result, op.inputs)]

    def lower(self, op: Operator, g: Emitter, *values: Value) -> Value:
        onnx = MODES[op.param.mode].onnx
        if isinstance(onnx, str):
            return g.op(onnx, *values)
        return onnx(g, *values) if onnx else NotImplemented


@register()
class PowC(Rules):
    """A power with a fixed exponent."""

    propagates_error = True

    def get_discontinuous_inputs(self, op: Operator) -> Sequence[Var]:
        return () if op.param.exp >= 0 and op.param.exp % 1 == 0 else op.inputs

    def shapes(self, op: Operator, x: Var) -> Shape:
        check_float("x", x)
        return x.dims

    def decompose(self, op: Operator, x: Var) -> Var:
        return x * x if op.param.exp == 2 else x**op.param.exp
