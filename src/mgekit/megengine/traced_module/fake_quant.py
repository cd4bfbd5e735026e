"""The module with which MegEngine's tracer replaces a user-defined observer and fake quantizer."""

from typing import Any

from mgekit.megengine.quantization.fake_quant import _FakeQuantize
from mgekit.megengine.quantization.utils import QParams, QParamsModuleMixin, fake_quant_tensor
from mgekit.megengine.tensor import Tensor


class FakeQuantize(_FakeQuantize, QParamsModuleMixin):
    """Fake quantization with stored `QParams`."""

    qparams: Any = None

    def fake_quant_forward(self, inp: Tensor, qparams: Any = None) -> Tensor:
        return fake_quant_tensor(inp, qparams or self.qparams)

    def get_qparams(self) -> Any:
        return self.qparams

    def set_qparams(self, qparams: QParams) -> None:
        """Store `qparams`, with this module's dtype."""
        self.qparams = QParams(qparams.mode, self.dtype, qparams.scale, qparams.zero_point)
