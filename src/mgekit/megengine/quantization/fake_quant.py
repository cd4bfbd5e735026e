"""The modules that simulate quantization in floats."""

import math
from typing import Any

from mgekit.megengine import functional as F
from mgekit.megengine.core.tensor.dtype import QuantDtypeMeta, get_dtype_meta
from mgekit.megengine.module.module import Module
from mgekit.megengine.quantization.utils import (
    LSQParams,
    QParams,
    QParamsModuleMixin,
    QuantMode,
    create_qparams,
    fake_quant_tensor,
    lsq_forward,
    tqt_forward,
)
from mgekit.megengine.tensor import Parameter, Tensor


class QuantizerBase(Module):
    """The base of observers and fake quantizers: a quantized dtype, and the `enabled` flag."""

    def __init__(self, dtype: str | QuantDtypeMeta, enable: bool = True, **kwargs: Any) -> None:
        super().__init__()
        self.dtype = get_dtype_meta(dtype)
        self.qmin, self.qmax, self.enabled = self.dtype.qmin, self.dtype.qmax, enable

    def enable(self) -> None:
        """Set `enabled`."""
        self.enabled = True

    def disable(self) -> None:
        """Clear `enabled`."""
        self.enabled = False


class _FakeQuantize(QuantizerBase):
    def fake_quant_forward(self, inp: Tensor, qparams: Any = None) -> Tensor:
        """The forward pass while `enabled` is set."""
        raise NotImplementedError

    def normal_forward(self, inp: Tensor, qparams: Any = None) -> Tensor:
        """The forward pass while `enabled` is not set."""
        return inp

    def forward(self, inp: Tensor, qparams: Any = None) -> Tensor:
        forward_function = self.fake_quant_forward if self.enabled else self.normal_forward
        return forward_function(inp, qparams=qparams)


class FakeQuantize(_FakeQuantize):
    """Fake quantization with the scale that an observer provides."""

    def fake_quant_forward(self, inp: Tensor, qparams: Any = None) -> Tensor:
        return fake_quant_tensor(inp, qparams)


class TQT(_FakeQuantize, QParamsModuleMixin):
    """Symmetric fake quantization that learns the binary logarithm of its scale."""

    def __init__(self, dtype: str | QuantDtypeMeta, enable: bool = True, **kwargs: Any) -> None:
        super().__init__(dtype, enable)
        self.scale = Parameter(0.0, dtype="float32")

    def fake_quant_forward(self, inp: Tensor, qparams: Any = None) -> Tensor:
        return tqt_forward(self.qmin, self.qmax, inp, self.scale)

    def set_qparams(self, qparams: QParams) -> None:
        """Initialize the scale from `qparams`."""
        if qparams.mode != QuantMode.SYMMERTIC:
            raise ValueError(f"TQT requires qparams.mode QuantMode.SYMMERTIC, got {qparams.mode}")
        self.scale[...] = F.log(qparams.scale) / math.log(2)

    def get_qparams(self) -> QParams:
        return create_qparams(QuantMode.SYMMERTIC, self.dtype, 2**self.scale)


class LSQ(_FakeQuantize, QParamsModuleMixin):
    """Fake quantization that learns its step size."""

    def __init__(
        self, dtype: str | QuantDtypeMeta, enable: bool = True, eps: float = 1e-5, **kwargs: Any
    ) -> None:
        super().__init__(dtype, enable)
        self.mode: QuantMode | None = None
        self.eps, self.step_size = Tensor(eps, dtype="float32"), Parameter(1.0, dtype="float32")
        self.zero_point, self.grad_scale = Tensor(0.0), Tensor(1.0)

    def fake_quant_forward(self, inp: Tensor, qparams: Any = None) -> Tensor:
        q = self.get_qparams()
        return lsq_forward(self.qmin, self.qmax, inp, q.scale, q.zero_point, q.grad_scale)

    def set_qparams(self, qparams: QParams) -> None:
        """Initialize the scale and the zero point from `qparams`."""
        self.mode = qparams.mode
        self.zero_point = qparams.zero_point if self.mode == QuantMode.ASYMMERTIC else Tensor(0.0)
        self.step_size = Parameter(F.relu(qparams.scale - self.eps).item(), dtype="float32")
        if isinstance(qparams, LSQParams):
            self.grad_scale = qparams.grad_scale

    def get_qparams(self) -> LSQParams:
        scale = F.abs(self.step_size) + self.eps
        return LSQParams(self.mode, self.dtype, scale, self.zero_point, self.grad_scale)
