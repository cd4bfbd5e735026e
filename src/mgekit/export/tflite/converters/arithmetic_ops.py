"""Elementwise nodes, casts and reductions."""

import math
from functools import partial, reduce
from typing import Any

import numpy as np

from mgekit.export.tflite.converters.converter_registry import (
    CONVERTERS,
    check_condition,
    get_constant_values,
    register_converter,
)
from mgekit.export.tflite.layout_propagation import (
    View,
    apply_elementwise,
    apply_select,
    create_view,
)
from mgekit.export.tflite.tflite_ir import (
    MAX_KERNEL_RANK,
    add_operator,
    cast_tensor,
    create_constant,
    get_compute_dtype,
)
from mgekit.transforms.quantization_params import UINT8_OFFSET, QuantizationParams

_ELEMENTWISE_OPCODES = {
    **{name: name.upper() for name in ("Add", "Sub", "Mul", "Pow", "Less", "Greater", "Equal")},
    **{name: name.upper() for name in ("Abs", "Neg", "Sign", "Floor", "Ceil", "Round", "Sqrt")},
    **{name: name.upper() for name in ("Exp", "Sin", "Cos", "Tanh")},
    **{name: f"LOGICAL_{name.upper()}" for name in ("And", "Or", "Not")},
    "GreaterOrEqual": "GREATER_EQUAL",
    "HardSwish": "HARD_SWISH",
    "LessOrEqual": "LESS_EQUAL",
    "Sigmoid": "LOGISTIC",
    "Where": "SELECT_V2",
    "Xor": "NOT_EQUAL",
}
CONVERTERS.update(
    {name: partial(apply_elementwise, code) for name, code in _ELEMENTWISE_OPCODES.items()}
)
absolute, exp, sign, sqrt = (CONVERTERS[name] for name in ("Abs", "Exp", "Sign", "Sqrt"))
maximum, minimum, equal = (
    partial(apply_elementwise, code) for code in ("MAXIMUM", "MINIMUM", "EQUAL")
)
_FLOAT32_MAX = np.finfo(np.float32).max


@register_converter("Log")
def convert_log(x: View) -> View:
    """XNNPACK returns 88 for log(inf), so the second term restores the infinity."""
    return x.apply_operator("LOG") + (x - _FLOAT32_MAX).apply_operator("RELU")


CONVERTERS.update(
    Acos=lambda x: apply_elementwise("ATAN2", sqrt((1 - x) * (x + 1)), x),
    Acosh=lambda x: convert_log(x + sqrt(x - 1) * sqrt(x + 1)),
    Asin=lambda x: apply_elementwise("ATAN2", x, sqrt((1 - x) * (x + 1))),
    Asinh=lambda x: sign(x) * convert_log(absolute(x) + sqrt(x * x + 1)),
    Atan=lambda x: apply_elementwise("ATAN2", x, sign(x) * 0 + 1),  # ATAN2 does not broadcast
    Atanh=lambda x: convert_log((x + 1) / (1 - x)) * 0.5,
    Cosh=lambda x: exp(x - math.log(2)) + exp(-math.log(2) - x),
    Gelu=lambda x, approximate="none": x.apply_operator("GELU", approximate=approximate == "tanh"),
    IsInf=lambda x: absolute(x) > _FLOAT32_MAX,
    IsNaN=lambda x: apply_elementwise("NOT_EQUAL", x, x),
    LeakyRelu=lambda x, alpha=0.01: x.apply_operator("LEAKY_RELU", alpha=alpha),
    Max=lambda *values: reduce(maximum, values),
    Min=lambda *values: reduce(minimum, values),
    Reciprocal=lambda x: 1 / x,
    Relu=lambda x: x.apply_operator("RELU") if x.dtype == "float32" else maximum(x, 0),
    Sinh=lambda x: apply_elementwise("TANH", x) * CONVERTERS["Cosh"](x),
    Softplus=lambda x: x.apply_operator("RELU") + (exp(0 - absolute(x)) + 1).apply_operator("LOG"),
    Tan=lambda x: apply_elementwise("SIN", x) / apply_elementwise("COS", x),
)


@register_converter("Clip")
def convert_clip(x: View, low: Any = None, high: Any = None) -> View:
    bounds = [
        b.array.item() if isinstance(b, View) and b.array is not None else b for b in (low, high)
    ]
    if x.dtype == "float32" and bounds == [0, 6]:
        return x.apply_operator("RELU6")
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


@register_converter("HardSigmoid")
def convert_hard_sigmoid(x: View, alpha: float = 0.2, beta: float = 0.5) -> View:
    x = x if math.isclose(alpha, 1 / 6, rel_tol=1e-7) else x * (6 * alpha)
    return (x + 6 * beta).apply_operator("RELU6") * (1 / 6)


@register_converter("PRelu")
def convert_prelu(x: View, slope: View) -> View:
    slopes = slope.expand_rank(x.rank).to_layout(x.order)
    if slopes.array is not None and x.rank <= 4 and slopes.array.size == slopes.shape[-1]:
        return x.apply_operator("PRELU", create_constant(slopes.array.ravel()))
    return apply_select(x > 0, x, x * slope)


@register_converter("Erf")
def convert_erf(x: View) -> View:
    """Computed from GELU, except near zero, where that cancels and a Taylor series is used."""
    scaled = convert_clip(x, -5, 5) * math.sqrt(2)
    square = x * x
    series = x * ((square * 0.1 - 1 / 3) * square + 1) * (2 / math.sqrt(math.pi))
    return apply_select(square < 0.01, series, scaled.apply_operator("GELU") * 2 / scaled - 1)


def _divide_integers(code: str, x: View, y: View) -> View:
    """A divisor of -1 is handled separately, since INT32_MIN / -1 would crash the process."""
    if y.array is not None and -1 not in y.array:
        return apply_elementwise(code, x, y)
    is_minus_one = equal(y, -1)
    result = apply_elementwise(code, x, apply_select(is_minus_one, 1, y))
    return apply_select(is_minus_one, 0 - result, result)


CONVERTERS["FloorDiv"] = partial(
    _divide_integers, "FLOOR_DIV"
)  # not an ONNX operator; see `target`


@register_converter("Div")
def convert_div(x: View, y: View) -> View:
    return x / y if x.dtype == "float32" else _divide_integers("DIV", x, y)


@register_converter("Mod")
def convert_mod(x: View, y: View, fmod: int = 0) -> View:
    if not fmod:
        return _divide_integers("FLOOR_MOD", x, y)
    if x.dtype == "float32":
        return sign(x) * apply_elementwise("FLOOR_MOD", absolute(x), absolute(y))
    return x - convert_div(x, y) * y


@register_converter("Cast")
def convert_cast(x: View, to: str) -> View:
    """Cast to `to` and then to its compute dtype, so that values round and wrap as in `to`."""
    if to == "bool" and x.dtype != "bool":
        return apply_elementwise("NOT_EQUAL", x, 0)
    stored = x.stored if to.endswith("64") else cast_tensor(x.stored, str(to))
    return View(cast_tensor(stored, get_compute_dtype(to)), x.order)


@register_converter("QuantizeLinear")
def convert_quantize(x: View, scale: View, zero_point: View, axis: int = 1) -> View:
    """The QUANTIZE operator always produces int8, with a shifted zero point for uint8."""
    scales, zero_points = get_constant_values(scale), get_constant_values(zero_point)
    check_condition(len(scales) == 1, f"an activation must have one scale, got {len(scales)}")
    offset = UINT8_OFFSET if np.asarray(zero_point.array).dtype == np.uint8 else 0
    y = View(add_operator("QUANTIZE", [x.stored], x.stored.shape, "int8"), x.order)
    y.stored.quantization = QuantizationParams(scales[0], zero_points[0] - offset)
    integers = View(cast_tensor(y.stored, "int32"), y.order)
    return integers + offset if offset else integers


@register_converter("DequantizeLinear")
def convert_dequantize(x: View, scale: View, zero_point: View | None = None, axis: int = 1) -> View:
    scales = np.array(get_constant_values(scale), np.float32)
    zero_points = np.array(get_constant_values(zero_point) if zero_point else [0])
    if x.array is not None:
        shape = [-1 if index == axis % x.rank else 1 for index in range(x.rank)]
        values = (x.array - zero_points.reshape(shape)).astype(np.float32) * scales.reshape(shape)
        params = QuantizationParams(scales[0] if scales.size == 1 else tuple(scales))
        return create_view(create_constant(values, quantization=params))
    check_condition(scales.size == 1, f"an activation must have one scale, got {scales.size}")
    integers = x.stored.inputs[0] if x.stored.code == "ADD" else x.stored
    source = integers.inputs[0] if integers.code == "CAST" else integers
    if (
        source.code == "QUANTIZE"
        and source.quantization
        and np.isclose(source.quantization.scale, scales[0], 1e-6, 0)
    ):
        shift = 0 if integers is x.stored else x.stored.inputs[1].array
        if np.array_equal(shift, zero_points[0] - source.quantization.zero_point):  # type: ignore[arg-type]
            # The lowering of a quantizer reduces its scale by one ulp, to round ties away from 0.
            source.quantization = source.quantization._replace(scale=scales[0])
            return View(add_operator("DEQUANTIZE", [source], source.shape, "float32"), x.order)
    return convert_cast(x - zero_points[0], "float32") * scales[0]


def convert_reduction(
    code: str, x: View, axes: Any = None, keepdims: int = 1, **attributes: int
) -> View:
    axes = get_constant_values(axes) if isinstance(axes, View) else axes
    if not axes and attributes.get("noop_with_empty_axes"):
        return x
    axes = [axis % x.rank for axis in axes or range(x.rank)]

    def reduce_axes(value: View, *reduced_axes: int) -> View:
        stored_axes = sorted(map(value.get_stored_axis, reduced_axes))
        unit_dims = dict.fromkeys(reduced_axes, 1)
        return value.apply_operator(code, stored_axes, new_dims=unit_dims, keepDims=True)

    if x.rank > MAX_KERNEL_RANK:
        y = reduce(lambda value, axis: value.apply_along_axis(axis, reduce_axes), axes, x)
    else:
        y = reduce_axes(x, *axes) if axes else x
    return y if keepdims else y.reshape([n for axis, n in enumerate(x.shape) if axis not in axes])


CONVERTERS.update(
    GlobalAveragePool=lambda x: convert_reduction("MEAN", x, range(2, x.rank)),
    GlobalMaxPool=lambda x: convert_reduction("REDUCE_MAX", x, range(2, x.rank)),
    ReduceL1=lambda x, *axes, **options: convert_reduction("SUM", absolute(x), *axes, **options),
    ReduceMax=partial(convert_reduction, "REDUCE_MAX"),
    ReduceMean=partial(convert_reduction, "MEAN"),
    ReduceMin=partial(convert_reduction, "REDUCE_MIN"),
    ReduceProd=partial(convert_reduction, "REDUCE_PROD"),
    ReduceSum=partial(convert_reduction, "SUM"),
)


@register_converter("CumSum")
def convert_cumsum(x: View, axis: View, exclusive: int = 0, reverse: int = 0) -> View:
    stored_axis = x.get_stored_axis(get_constant_values(axis)[0])
    return x.apply_operator("CUMSUM", stored_axis, exclusive=bool(exclusive), reverse=bool(reverse))
