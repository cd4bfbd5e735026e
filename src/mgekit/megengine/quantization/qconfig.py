"""MegEngine's predefined configurations of observers and fake quantizers."""

from functools import partial
from typing import Any, NamedTuple

from mgekit.megengine.quantization.fake_quant import TQT, FakeQuantize
from mgekit.megengine.quantization.observer import (
    ExponentialMovingAverageObserver,
    HistogramObserver,
    MinMaxObserver,
    PassiveObserver,
    SyncExponentialMovingAverageObserver,
    SyncMinMaxObserver,
)


class QConfig(NamedTuple):
    """The factories of a QAT layer's observers and fake quantizers. Each may be None."""

    weight_observer: Any
    act_observer: Any
    weight_fake_quant: Any
    act_fake_quant: Any


def _build_qconfig(
    weight_observer: Any, act_observer: Any, fake_quant: Any, dtype: str | None = None
) -> QConfig:
    weight_dtype, act_dtype = dtype or "qint8_narrow", dtype or "qint8"
    classes = weight_observer, act_observer, fake_quant, fake_quant
    dtypes = weight_dtype, act_dtype, weight_dtype, act_dtype
    return QConfig(*(cls and partial(cls, dtype=name) for cls, name in zip(classes, dtypes)))


min_max_fakequant_qconfig = _build_qconfig(MinMaxObserver, MinMaxObserver, FakeQuantize)
ema_fakequant_qconfig = _build_qconfig(
    MinMaxObserver, ExponentialMovingAverageObserver, FakeQuantize
)
sync_ema_fakequant_qconfig = _build_qconfig(
    SyncMinMaxObserver, SyncExponentialMovingAverageObserver, FakeQuantize
)
ema_lowbit_fakequant_qconfig = _build_qconfig(
    MinMaxObserver, ExponentialMovingAverageObserver, FakeQuantize, "qint4"
)
calibration_qconfig = _build_qconfig(MinMaxObserver, HistogramObserver, None)
tqt_qconfig = _build_qconfig(None, None, TQT)
passive_qconfig = easyquant_qconfig = _build_qconfig(PassiveObserver, PassiveObserver, FakeQuantize)
