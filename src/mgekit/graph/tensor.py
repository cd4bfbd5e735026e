"""The tensor of an input or a weight operator."""

import re
from collections.abc import Callable
from typing import Any

from mgekit._frozen import Frozen
from mgekit.dtypes import Array, DType
from mgekit.graph.pickling import picklable
from mgekit.graph.shapes import Shape, require

_DEVICE_PATTERN = (
    r"(cpu|multithread):default(:\d+)?"
    r"|(cpu|gpu|xpu|rocm|atlas|cambricon|multithread)(x|\d+)(:\d+)?"
)


def validate_device(device: Any) -> str:
    """Return `device` if MegEngine can parse it as a device name."""
    is_valid = isinstance(device, str) and re.fullmatch(_DEVICE_PATTERN, device)
    require(is_valid, f"{device!r} is not a device; expected a name like 'cpu0', 'gpu1' or 'xpux'")
    return device


@picklable
class TensorFormat(Frozen):
    """A tensor's memory layout on its device. It does not affect mgekit's arrays."""

    kind: str = "default"  # or "image2d", or "lowbits"
    align_axis: int = 0
    size_bits: int = 0
    align_bits: int = 0


@picklable
class Tensor(Frozen, eq=False):
    """A tensor's attributes and, except for most inputs, its value. Operator copies share it."""

    dtype: DType
    shape: Shape | None  # for an input, only an example; None if the rank is unknown
    # A callable decodes the value on demand, so that inspecting a file is cheap.
    source: Array | Callable[[], Array] | None = None
    name: str | None = None
    device: str = "xpux:0"
    format: TensorFormat = TensorFormat()
    is_fixed: bool = False  # whether an input accepts only its example shape

    def __init__(
        self,
        dtype: DType,
        shape: Shape | None,
        source: Array | Callable[[], Array] | None = None,
        name: str | None = None,
        device: str = device,
        format: TensorFormat = format,
        is_fixed: bool = False,
    ) -> None:
        """A file has many tensors, and this takes half as long as a dataclass's `__init__`."""
        fields = self.__dict__
        fields["dtype"], fields["shape"], fields["source"] = dtype, shape, source
        fields["name"], fields["device"], fields["format"] = name, device, format
        fields["is_fixed"] = is_fixed

    @property
    def array(self) -> Array | None:
        """The value in `dtype.storage`. It is read-only, and may be unaligned."""
        return self.source() if callable(self.source) else self.source

    def __reduce__(self) -> tuple[Any, ...]:
        attributes = self.name, self.device, self.format, self.is_fixed
        return Tensor, (self.dtype, self.shape, self.array, *attributes)
