"""ElemwiseMultiType: element-wise modes whose result has another dtype than their operands."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mgekit.dtypes import BOOL, FLOAT32, INT8, INT16, INT32, UINT8, Array, DType
from mgekit.errors import GraphError
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.registry import Rules, register
from mgekit.graph.shapes import Shape, broadcast_shapes
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Value
from mgekit.operators.core import arithmetic as a
from mgekit.operators.core.casts import enumerate_real_values
from mgekit.operators.core.checks import check_dtype, check_input_count, check_integer
from mgekit.operators.core.elemwise import DISCONTINUOUS_OPERANDS, MODES

_AFFINE = "FUSE_MUL_ADD3_IXxF32xF32xI8"


def _multiply_add(x: Var, k: Var, b: Var) -> Var:
    return x.astype(k.dtype) * k + b


def _shift_right_rounded(x: Var, bits: Var, dtype: DType = INT8) -> Var:
    """Compute `x / 2 ** bits`, rounding ties away from zero and saturating to `dtype`."""
    x, bits = x.astype(INT32), bits.astype(INT32)
    floor = a.right_shift(x, bits)
    threshold = a.right_shift(a.left_shift(1, bits) - 1, 1) + a.elemwise("LT", x, 0)
    return a.clip(floor + a.elemwise("LT", threshold, x - a.left_shift(floor, bits)), *dtype.bounds)


def _rescale(x: Var, b: Var, k: Var, bits: Var, low: Var, high: Var) -> Var:
    return a.maximum(
        a.minimum(_shift_right_rounded(a.elemwise("RMULH", x + b, k), bits), high), low
    )


@dataclass(frozen=True)
class _FixedDTypeMode:
    operands: tuple[DType | None, ...]  # None accepts any integer dtype
    result: DType
    formula: Callable[..., Var] | None


_FIXED_DTYPE_MODES = {
    _AFFINE: _FixedDTypeMode((None, FLOAT32, FLOAT32), INT8, None),
    "FUSE_MUL_ADD3_INT16x32x32x32": _FixedDTypeMode((INT16, INT32, INT32), INT32, _multiply_add),
    "FUSE_MUL_ADD3_INT16xF32xF32xF32": _FixedDTypeMode(
        (INT16, FLOAT32, FLOAT32), FLOAT32, _multiply_add
    ),
    "FUSE_MUL_ADD3_UINT8xF32xF32xF32": _FixedDTypeMode(
        (UINT8, FLOAT32, FLOAT32), FLOAT32, _multiply_add
    ),
    "MUL_INT16xF32xF32": _FixedDTypeMode((INT16, FLOAT32), FLOAT32, a.multiply),
    "ROUND_SHR_SATURATE_IXxI8xI8": _FixedDTypeMode((None, INT8), INT8, _shift_right_rounded),
    "ROUND_SHR_SATURATE_IXxI8xI16": _FixedDTypeMode(
        (None, INT8), INT16, functools.partial(_shift_right_rounded, dtype=INT16)
    ),
    "FUSE_ADD_RMULH_ROUND_SHR_SATURATE_INT16x16x16x8": _FixedDTypeMode(
        (INT16,) * 3 + (INT8,) * 3, INT8, _rescale
    ),
    "FUSE_ADD_RMULH_ROUND_SHR_SATURATE_INT32x32x32x8": _FixedDTypeMode(
        (INT32,) * 3 + (INT8,) * 3, INT8, _rescale
    ),
}
COMPARISONS: dict[str, Callable[..., Var]] = {
    "EQ": a.equal,
    "NEQ": a.not_equal,
    "LT": a.less,
    "LEQ": a.less_equal,
    "ISNAN": a.isnan,
    "ISINF": a.isinf,
}
#: The quantized modes that back ends fuse into integer kernels, whose rounding differs.
_FUSED_MODES: dict[str, Any] = {"QADD": np.add, "QFUSE_ADD_RELU": np.add, "QMUL": np.multiply}


@functools.lru_cache(256)
def _has_frequent_ties(mode: str, x: DType, y: DType, result: DType) -> bool:
    """Whether the scales have a simple ratio, so that many results are rounding ties."""
    if max(x.bits, y.bits, result.bits) > 8 or not result.scale:
        return False
    with np.errstate(all="ignore"):
        quantized = (
            _FUSED_MODES[mode].outer(enumerate_real_values(x), enumerate_real_values(y))
            / result.scale
        )
        # By chance alone, one result in 5,000 is this near to a tie.
        return bool((np.abs(quantized - np.floor(quantized) - 0.5) < 1e-4).mean() > 1e-3)


@register("ElemwiseMultiType", "AffineInt")
class ElemwiseMultiType(Rules):
    """A mode that starts with Q is that of Elemwise, between a dequantize and a quantize."""

    propagates_error = True

    def get_discontinuous_inputs(self, op: Operator) -> Sequence[Var]:
        return op.inputs[DISCONTINUOUS_OPERANDS.get(self._get_mode(op), slice(0))]

    def _get_mode(self, op: Operator) -> str:
        return _AFFINE if op.type == "AffineInt" else op.param.mode

    def dtypes(self, op: Operator, *inputs: Var) -> DType:
        mode, dtypes = self._get_mode(op), [x.dtype for x in inputs]
        arity = (
            len(_FIXED_DTYPE_MODES[mode].operands)
            if mode in _FIXED_DTYPE_MODES
            else MODES[mode.lstrip("Q")].arity
        )
        check_input_count(op, arity)
        if mode in _FIXED_DTYPE_MODES:
            for index, (x, expected) in enumerate(zip(inputs, _FIXED_DTYPE_MODES[mode].operands)):
                if expected:
                    check_dtype(f"input {index}", x, expected)
                else:
                    check_integer(f"input {index}", x)
            return _FIXED_DTYPE_MODES[mode].result
        if mode in COMPARISONS:
            if len({dtype.type for dtype in dtypes}) != 1:
                raise GraphError(
                    f"the operands must have the same dtype, got {dtypes[0]} and {dtypes[-1]}"
                )
            return BOOL
        result = op.config.output_dtype
        for index, dtype in enumerate(dtypes):
            if not dtype.is_quantized:
                raise GraphError(f"input {index} must have a quantized dtype, got {dtype}")
        if result is None or not result.is_quantized:
            raise GraphError(f"the output dtype must be quantized, got {result}")
        return result

    def shapes(self, op: Operator, *inputs: Var) -> Shape:
        return broadcast_shapes(*(x.dims for x in inputs))

    def decompose(self, op: Operator, *inputs: Var) -> Var:
        mode, dtype = self._get_mode(op), op.output.dtype
        if mode in _FIXED_DTYPE_MODES:
            formula = _FIXED_DTYPE_MODES[mode].formula
            return formula(*inputs).astype(dtype) if formula else NotImplemented
        real = [x.astype(FLOAT32) if x.dtype.is_quantized else x for x in inputs]
        if mode in COMPARISONS:
            return COMPARISONS[mode](*real)
        y = a.elemwise(mode[1:], *real)
        if mode in _FUSED_MODES and _has_frequent_ties(
            mode, inputs[0].dtype, inputs[1].dtype, dtype
        ):
            y = a.round(y / dtype.scale) * dtype.scale
        return y.astype(dtype)

    # The affine mode rounds ties to even, which no mode of Elemwise does.

    def kernel(self, op: Operator, *arrays: Array) -> Array:
        if self._get_mode(op) != _AFFINE:
            return NotImplemented
        x, k, b = arrays
        return np.fmin(np.fmax(np.rint(x.astype(np.float32) * k + b), -128), 127)

    def lower(self, op: Operator, g: Emitter, *values: Value) -> Value:
        if self._get_mode(op) != _AFFINE:
            return NotImplemented
        x, k, b = values
        return g.op("Clip", g.op("Round", g.cast(x, FLOAT32) * k + b), -128, 127)
