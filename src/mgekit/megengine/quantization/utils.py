"""`megengine.quantization.utils`: quantization parameters and fake quantization functions."""

from dataclasses import dataclass
from typing import Any

from mgekit import params
from mgekit.megengine.core.tensor.dtype import (
    QuantDtypeMeta,
    create_quantized_dtype,
    get_dtype_meta,
)
from mgekit.megengine.functional.fake_quantization import fake_quant_bias as fake_quant_bias
from mgekit.megengine.functional.fake_quantization import fake_quant_tensor as fake_quant_tensor
from mgekit.megengine.functional.operator_helpers import apply_raw_operator
from mgekit.megengine.qparams import QParams as QParams
from mgekit.megengine.qparams import QuantMode as QuantMode
from mgekit.megengine.tensor import Tensor


@dataclass
class LSQParams(QParams):
    """`QParams` with the factor by which LSQ multiplies the gradient of its scale."""

    grad_scale: Any


class QParamsModuleMixin:
    """A mixin for a module that provides quantization parameters."""

    def get_qparams(self) -> Any:
        """Return the `QParams` derived from the module's state."""
        raise NotImplementedError

    def get_quantized_dtype(self) -> Any:
        """Return the quantized dtype for `get_qparams()`."""
        qparams = self.get_qparams()
        has_zero_point = qparams.zero_point is not None and qparams.mode != QuantMode.SYMMERTIC
        zero_point = int(qparams.zero_point.item()) if has_zero_point else None
        return create_quantized_dtype(qparams.dtype_meta, qparams.scale.item(), zero_point)


def create_qparams(
    mode: QuantMode | None = QuantMode.SYMMERTIC,
    dtype_meta: str | QuantDtypeMeta | None = None,
    scale: Any = None,
    zero_point: Any = None,
) -> QParams:
    """Create `QParams`. `dtype_meta` may be the name of a dtype."""
    return QParams(mode, dtype_meta and get_dtype_meta(dtype_meta), scale, zero_point)


def tqt_forward(qmin: int, qmax: int, inp: Tensor, scale: Tensor) -> Tensor:
    """Fake quantization with the scale `2 ** scale`."""
    return apply_raw_operator("TQT", [inp, scale], params.TQT(qmin, qmax))


def lsq_forward(
    qmin: int,
    qmax: int,
    inp: Tensor,
    step_size: Tensor,
    zero_point: Tensor | None = None,
    scale_grad: Tensor | None = None,
) -> Tensor:
    """Fake quantization with the scale `step_size`."""
    optional_inputs = [
        0.0 if zero_point is None else zero_point,
        1.0 if scale_grad is None else scale_grad,
    ]
    return apply_raw_operator("LSQ", [inp, step_size, *optional_inputs], params.LSQ(qmin, qmax))
