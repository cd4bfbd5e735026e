"""MegEngine's quantization parameters, which `quantization.utils` exports.

They are defined here because `Tensor` uses them, and `quantization` depends on `Tensor`.
"""

from dataclasses import dataclass, fields
from enum import Enum
from typing import Any


class QuantMode(Enum):
    """Whether there is a zero point. The spelling is MegEngine's."""

    SYMMERTIC = 1
    ASYMMERTIC = 2


@dataclass
class QParams:
    """The quantization parameters of a tensor. An unknown field is None."""

    mode: QuantMode | None
    dtype_meta: Any
    scale: Any
    zero_point: Any

    def update(self, qparams: QParams) -> None:
        """Copy every field from `qparams`."""
        for field in fields(self):
            setattr(self, field.name, getattr(qparams, field.name))
