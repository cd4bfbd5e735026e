"""The fake quantization functions, which `quantization.utils` exports.

They are defined here because `module.qat` uses them, and `quantization` depends on `module`.
"""

from mgekit import params
from mgekit.megengine.core.tensor.dtype import get_dtype_meta
from mgekit.megengine.functional.operator_helpers import apply_raw_operator
from mgekit.megengine.qparams import QParams, QuantMode
from mgekit.megengine.tensor import Tensor


def fake_quant_tensor(inp: Tensor, qparams: QParams) -> Tensor:
    """Quantize `inp` with `qparams`, and dequantize the result."""
    zero_point = qparams.zero_point if qparams.mode == QuantMode.ASYMMERTIC else 0.0
    param = params.FakeQuant(qparams.dtype_meta.qmin, qparams.dtype_meta.qmax)
    return apply_raw_operator("FakeQuant", [inp, qparams.scale, zero_point], param)


def fake_quant_bias(bias: Tensor | None, inp: Tensor, w_qat: Tensor) -> Tensor | None:
    """Fake-quantize `bias` to int32 if `inp` and the weight `w_qat` are both symmetric int8."""
    if bias is None or not (_is_symmetric_int8(inp.qparams) and _is_symmetric_int8(w_qat.qparams)):
        return bias
    scale = inp.qparams.scale * w_qat.qparams.scale
    qparams = QParams(QuantMode.SYMMERTIC, get_dtype_meta("qint32"), scale, None)
    rounded_bias = fake_quant_tensor(bias, qparams)
    rounded_bias.qparams.update(qparams)
    return rounded_bias


def _is_symmetric_int8(qparams: QParams | None) -> bool:
    if qparams is None or qparams.scale is None:
        return False
    return qparams.mode == QuantMode.SYMMERTIC and qparams.dtype_meta.np_dtype_str == "int8"
