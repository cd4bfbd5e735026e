"""Element-wise arithmetic, comparisons, activations and casts."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from mgekit.dtypes import BOOL, FLOAT32, INT32, get_numpy_dtype
from mgekit.frontends.onnx.converter_registry import (
    NodeContext,
    register_converter,
    require_choice,
    require_supported,
)
from mgekit.frontends.onnx.converters.random_ops import sample_uniform
from mgekit.frontends.onnx.dim_arithmetic import infer_non_negative, is_non_negative, is_shape_like
from mgekit.frontends.onnx.onnx_values import (
    SUB_BYTE_BOUNDS,
    OnnxValue,
    get_dtype_name,
    get_storage_dtype,
    wrap_constant,
    wrap_var,
)
from mgekit.frontends.onnx.overflow_checks import skip_float_check
from mgekit.frontends.onnx.value_folding import is_shape_arithmetic
from mgekit.graph.nodes import Var
from mgekit.graph.shapes import broadcast_shapes
from mgekit.operators.core import arithmetic as a
from mgekit.operators.core import reduce
from mgekit.operators.core.shape import as_shape_var, broadcast_to
from mgekit.operators.core.tensors import as_var
from mgekit.transforms.lite.arithmetic_workarounds import add_fusion_barrier, multiply_exactly


def clamp_values(x: Any, low: Any, high: Any) -> Var:
    """Clamp with MIN and MAX, which MegEngine vectorizes, unlike its CLIP."""
    return a.maximum(a.minimum(x, high), low)


def _skip_integers(function: Callable[[Var], Var]) -> Callable[[Var], Var]:
    return lambda x: function(x) if x.dtype.is_float else x


def split_log_sum_exp(x: Var, axis: int) -> tuple[Var, Var]:
    """Return log-sum-exp as two terms: the maximum, and a remainder that is precise near 0."""
    largest = float(np.finfo(np.float32).max)
    maximum = clamp_values(reduce.max(x, axis, True), -largest, largest)
    is_maximum = a.elemwise("EQ", x, maximum)
    others = reduce.sum(a.elemwise("SWITCH_GT0", 1 - is_maximum, a.exp(x - maximum)), axis, True)
    return maximum, a.log1p(others + add_fusion_barrier(reduce.sum(is_maximum, axis, True) - 1))


def _build_log(x: Var) -> Var:
    total = skip_float_check(x).owner  # the stable form of log-sum-exp cannot overflow
    if total.type == "Reduce" and total.param.mode == "SUM" and len(total.inputs) == 1:
        terms = skip_float_check(total.inputs[0]).owner
        if terms.type == "Elemwise" and terms.param.mode == "EXP":
            return a.add(*split_log_sum_exp(terms.inputs[0], total.param.axis))
    return a.log(x)


# fmt: off
_UNARY: dict[str, Callable[[Var], Var]] = {
    "Abs": a.abs, "Neg": a.negative, "Sign": a.sign, "Not": a.logical_not, "IsNaN": a.isnan,
    "Floor": _skip_integers(a.floor), "Ceil": _skip_integers(a.ceil), "Round": a.round_to_even,
    "Sqrt": a.sqrt, "Reciprocal": lambda x: 1 / x, "Erf": a.erf,
    "Exp": a.exp, "Expm1": a.expm1, "Log": _build_log,
    "Sin": a.sin, "Cos": a.cos, "Tan": a.tan, "Asin": a.asin, "Acos": a.acos, "Atan": a.atan,
    "Sinh": a.sinh, "Cosh": a.cosh, "Tanh": a.tanh,
    "Asinh": a.asinh, "Acosh": a.acosh, "Atanh": a.atanh,
    "Relu": a.relu, "Sigmoid": a.sigmoid, "Softplus": a.softplus, "HardSwish": a.hswish,
}
_BINARY: dict[str, Callable[[Var, Var], Var]] = {
    "Add": a.add, "Sub": a.subtract, "PRelu": a.prelu,
    "And": a.logical_and, "Or": a.logical_or, "Xor": a.logical_xor,
    "Less": a.less, "LessOrEqual": a.less_equal,
    "Greater": a.greater, "GreaterOrEqual": a.greater_equal,
}
# fmt: on


@register_converter(*_UNARY)
def convert_unary(node: NodeContext, x: OnnxValue) -> Var:
    return _UNARY[node.op_type](x.var)


@register_converter("Log1p")
def convert_log1p(node: NodeContext, x: OnnxValue) -> Var:
    producer = skip_float_check(x.var).owner
    is_positive = producer.type == "Elemwise" and producer.param.mode in ("EXP", "ABS")
    require_supported(
        x.dtype != "float64" or is_positive,
        "a float64 input must be provably non-negative, since float32 is imprecise near -1",
    )
    return a.log1p(x.var)


@register_converter(*_BINARY)
def convert_binary(node: NodeContext, x: OnnxValue, y: OnnxValue) -> Var:
    return _BINARY[node.op_type](x.var, y.var)


@register_converter("Mul")
def convert_mul(node: NodeContext, x: OnnxValue, y: OnnxValue) -> Var:
    is_shape = all(is_shape_like(v.var) and is_shape_arithmetic(v) for v in (x, y))
    is_exact = x.dtype.endswith("8") or is_shape
    return x.var * y.var if is_exact else multiply_exactly(x.var, y.var)


@register_converter("Equal")
def convert_equal(node: NodeContext, x: OnnxValue, y: OnnxValue) -> Var | OnnxValue:
    # PyTorch's `expand` compares a shape with -1, which no dimension can equal.
    if y.array is not None and x.rank == 1 and is_shape_like(x.var) and y.array.ndim <= 1:
        constants = np.broadcast_to(y.array, broadcast_shapes(x.dims, y.dims)).tolist()  # type: ignore[arg-type]
        rows = list(zip(x.var.get_elements(), infer_non_negative(x.var), constants))
        if len(rows) == len(constants) and all(
            isinstance(entry, int) or (is_dimension and other < 0)
            for entry, is_dimension, other in rows
        ):
            return wrap_constant([entry == other for entry, _, other in rows], "bool")
    return a.equal(x.numeric_var, y.numeric_var)


def divide_truncating(x: Var, y: Var) -> Var:
    """Divide as C does: integers truncate toward zero, whereas MegEngine's round down."""
    if x.dtype.is_float:
        return x / y
    if is_non_negative(x) and is_non_negative(y):
        return x // y
    return (x - a.fmod(x, y)) // y


@register_converter("Div")
def convert_div(node: NodeContext, x: OnnxValue, y: OnnxValue) -> Var:
    return divide_truncating(x.var, y.var)


@register_converter("Mod")
def convert_mod(node: NodeContext, x: OnnxValue, y: OnnxValue, *, fmod: int = 0) -> Var:
    return a.fmod(x.var, y.var) if fmod else a.remainder(x.var, y.var)


@register_converter("Pow")
def convert_pow(node: NodeContext, x: OnnxValue, y: OnnxValue) -> Var:
    single = y.array is not None and y.array.size == 1 and y.rank <= x.rank
    exponent = y.require_constant("exponent").item() if single else None
    if exponent in (2, 3):
        square = multiply_exactly(x.var, x.var)
        return square if exponent == 2 else multiply_exactly(square, x.var)
    rounded = x.var.astype(FLOAT32) ** y.var.astype(FLOAT32)
    if x.is_float:
        return rounded
    exact = _build_integer_power(x.var, y.var.astype(INT32))
    if not y.is_float:
        return exact
    return a.where(a.equal(a.floor(y.var), y.var), exact, rounded.astype(INT32))


def _build_integer_power(base: Var, exponent: Var) -> Var:
    """Exponentiate by squaring, since MegEngine's POW is float-only and loses the low bits."""
    # From exponent 32 on, only powers of 0, 1 and -1 fit int32, and only the parity matters.
    count = a.minimum(abs(exponent), 32 + exponent % 2)
    y, square = a.where(count % 2, base, 1), base
    for bit in range(1, 6):
        square = multiply_exactly(square, square)
        y = multiply_exactly(y, a.where(count // (1 << bit) % 2, square, 1))
    return a.where((exponent < 0) & (abs(base) > 1), 0, y)


@register_converter("Sum", "Mean")
def convert_sum_or_mean(node: NodeContext, *inputs: OnnxValue) -> Var:
    y = functools.reduce(a.add, [x.var for x in inputs])
    return y / len(inputs) if node.op_type == "Mean" else y


def _convert_bound(x: OnnxValue, is_upper: bool) -> Var:
    """Convert a bound, which may exceed the 32-bit range if it then has no effect."""
    if x.array is not None and x.dtype == "float64":
        largest = np.finfo(np.float32).max
        is_no_op = (x.array if is_upper else -x.array) > largest
        return wrap_constant(np.where(is_no_op, math.inf if is_upper else -math.inf, x.array)).var
    if x.array is not None and x.exceeds_int32:
        bounded = x.saturate_to_int32()
        is_no_op = x.array >= bounded.array if is_upper else x.array <= bounded.array
        return (bounded if is_no_op.all() else x).var
    return x.var


@register_converter("Max", "Min")
def convert_min_or_max(node: NodeContext, *inputs: OnnxValue) -> Var:
    is_min = node.op_type == "Min"
    operands = [_convert_bound(x, is_min) if len(inputs) > 1 else x.var for x in inputs]
    return functools.reduce(a.minimum if is_min else a.maximum, operands)


@register_converter("Clip")
def convert_clip(
    node: NodeContext,
    x: OnnxValue,
    low: OnnxValue | None = None,
    high: OnnxValue | None = None,
    *,
    min: float | None = None,
    max: float | None = None,
) -> OnnxValue:
    lower = min if low is None else _convert_bound(low, is_upper=False)
    upper = max if high is None else _convert_bound(high, is_upper=True)
    y = x.var if lower is None else a.maximum(x.var, lower)
    return x.wrap_result(y if upper is None else a.minimum(y, upper), x.rank)


@register_converter("LeakyRelu")
def convert_leaky_relu(node: NodeContext, x: OnnxValue, *, alpha: float = 0.01) -> Var:
    return a.maximum(x.var, x.var * alpha) if 0 < alpha <= 1 else a.prelu(x.var, alpha)


@register_converter("HardSigmoid")
def convert_hard_sigmoid(
    node: NodeContext, x: OnnxValue, *, alpha: float = 0.2, beta: float = 0.5
) -> Var:
    return clamp_values(x.var * alpha + beta, 0, 1)


@register_converter("Gelu")
def convert_gelu(node: NodeContext, x: OnnxValue, *, approximate: str = "none") -> Var:
    require_choice("approximate", approximate, "none", "tanh")
    v = x.var
    if approximate == "none":
        return a.gelu(v)
    return v / (1 + a.exp(v * (v * v * 0.044715 + 1) * -math.sqrt(8 / math.pi)))


@register_converter("IsInf")
def convert_is_inf(
    node: NodeContext, x: OnnxValue, *, detect_negative: int = 1, detect_positive: int = 1
) -> Var:
    if detect_negative and detect_positive:
        return a.isinf(x.var)
    target = math.inf if detect_positive else -math.inf if detect_negative else math.nan
    return a.equal(x.var, target)


@register_converter("Where")
def convert_where(node: NodeContext, condition: OnnxValue, x: OnnxValue, y: OnnxValue) -> OnnxValue:
    rank = max(condition.rank, x.rank, y.rank)
    mask = condition.array
    if mask is not None and (mask.all() or not mask.any()):
        selected = x if mask.all() else y
        if selected.dims == broadcast_shapes(condition.dims, x.dims, y.dims):
            return selected
    is_list = x.rank == 1 and x.dims == y.dims == condition.dims != (0,) and is_shape_like(x.var)
    if mask is not None and is_list:  # by element, so that inference propagates the dimensions
        pairs = zip(mask, x.get_entries(), y.get_entries())
        return x.wrap_result(
            as_shape_var([first if take else second for take, first, second in pairs])
        )
    for kept, other, keep in ((x, y, condition.var), (y, x, ~condition.var)):
        if other.array is not None and not other.array.any() and kept.var.dtype != BOOL:
            masked = a.elemwise("SWITCH_GT0", keep.astype(kept.var.dtype), kept.var)
            if broadcast_shapes(masked.dims, other.dims) == masked.dims:
                return x.wrap_result(masked, rank)
    return x.wrap_result(a.where(condition.var, x.var, y.var), rank)


def cast_value(x: OnnxValue, dtype: str) -> OnnxValue:
    if dtype == x.dtype:
        return x
    require_supported(dtype not in SUB_BYTE_BOUNDS, f"MegEngine has no dtype {dtype}")
    get_storage_dtype(dtype)  # raises if MegEngine cannot represent the dtype
    if x.array is not None:
        require_supported(x.array.dtype.kind not in "OSU", "MegEngine has no dtype string")
        with np.errstate(all="ignore"):
            return wrap_constant(x.array.astype(get_numpy_dtype(dtype)), name=x.name)
    if x.shape is not None:
        return replace(
            cast_value(replace(x, shape=None, rank=1), dtype), shape=x.shape, rank=x.rank
        )
    y = x.var
    if dtype != "bool":  # MegEngine casts to a narrow dtype only from float32 or int32
        y = y.astype(FLOAT32 if "float" in dtype else INT32)
    return wrap_var(y.astype(get_storage_dtype(dtype)), dtype, x.rank)


@register_converter("Cast")
def convert_cast(
    node: NodeContext, x: OnnxValue, *, to: int, saturate: int = 1, round_mode: str = "up"
) -> OnnxValue:
    return cast_value(x, get_dtype_name(to))


@register_converter("CastLike")
def convert_cast_like(
    node: NodeContext, x: OnnxValue, like: OnnxValue, *, saturate: int = 1, round_mode: str = "up"
) -> OnnxValue:
    return cast_value(x, like.dtype)


@register_converter("Identity")
def convert_identity(node: NodeContext, x: Any) -> Any:
    return x


@register_converter("Dropout")
def convert_dropout(
    node: NodeContext,
    x: OnnxValue,
    rate: OnnxValue | None = None,
    training: OnnxValue | None = None,
    *,
    ratio: float = 0.5,
    seed: int | None = None,
) -> list[OnnxValue]:
    if training is not None and training.require_constant("training_mode").any():
        drop_ratio = as_var(ratio) if rate is None else rate.var
        if drop_ratio.value is None or drop_ratio.value.any():
            mask = sample_uniform(node, node.read_shape(x), seed) >= drop_ratio
            y = a.where(mask, x.var / (1 - drop_ratio), 0)
            return [x.wrap_result(y, x.rank), wrap_var(mask, "bool", x.rank)]
    kept = broadcast_to(True, x.dim_values)
    return [x, wrap_var(kept, "bool" if node.opset >= 10 else x.dtype, x.rank)]
