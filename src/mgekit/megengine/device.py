"""`megengine.device`. Every device name refers to the one device that `install` selects."""

import enum
import os
import re
from typing import Any, NoReturn

from mgekit.errors import GraphError, UnsupportedError
from mgekit.graph.tensor import validate_device
from mgekit.megengine.argument_errors import ArgumentValueError

__all__ = [
    "coalesce_free_memory", "get_allocated_memory", "get_cuda_compute_capability",
    "get_cuda_device_property", "get_cuda_driver_version", "get_cuda_version", "get_cudnn_version",
    "get_default_device", "get_device_count", "get_max_allocated_memory",
    "get_max_reserved_memory", "get_mem_status_bytes", "get_reserved_memory",
    "get_tensorrt_version", "is_atlas_available", "is_cambricon_available", "is_cuda_available",
    "is_rocm_available", "reset_max_memory_stats", "set_default_device", "set_prealloc_config",
]  # fmt: skip

DeviceType = enum.Enum("DeviceType", "UNSPEC CUDA CPU CAMBRICON ROCM ATLAS MULTITHREAD", start=0)
_DEVICE_TYPES = ("cpu", "gpu", "xpu", "rocm")
_default_device = "xpux"


def _validate_name(device: Any) -> str:
    try:
        return validate_device(device)
    except GraphError as error:
        raise ArgumentValueError(str(error)) from None


class Device(str):
    """A device name with its stream, such as "xpux:0". It equals each spelling of that name."""

    def __new__(cls, device: Any = None) -> Device:
        name = _validate_name(str(_default_device if device is None else device))
        return super().__new__(cls, name if ":" in name else f"{name}:0")

    @property
    def logical_name(self) -> str:
        return str(self)

    @property
    def physical_name(self) -> str:
        return re.sub(r"^xpu", "cpu", self).replace("x:", "0:")

    def to_c(self) -> Device:
        return self

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, str):
            return NotImplemented
        name = other if ":" in other else f"{other}:0"
        return self.physical_name == str.__new__(Device, name).physical_name

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.physical_name)


CompNode = Device


def as_device(obj: Any) -> Device:
    return Device(obj)


def get_default_device() -> str:
    return _default_device


def set_default_device(device: str = "xpux") -> None:
    """Set the device of each tensor that was not given one. Nothing is computed elsewhere."""
    global _default_device
    _default_device = _validate_name(device)


def what_is_xpu() -> str:
    return "cpu"


def get_device_count(device_type: str) -> int:
    if device_type not in _DEVICE_TYPES:
        raise AssertionError(f"device_type must be one of {_DEVICE_TYPES}, got {device_type!r}")
    return int(device_type in ("cpu", "xpu"))


def is_cuda_available() -> bool:
    return False


is_atlas_available = is_cambricon_available = is_rocm_available = is_cuda_available


def get_cuda_version() -> int:
    """-1, as in a build of MegEngine without CUDA."""
    return -1


get_cudnn_version = get_tensorrt_version = get_cuda_driver_version = get_cuda_version


def get_cuda_device_property(device: int, device_type: Any = DeviceType.CUDA) -> NoReturn:
    raise UnsupportedError(f"there is no CUDA device {device}: get_device_count('gpu') is 0")


get_cuda_compute_capability = get_cuda_device_property


def get_mem_status_bytes(device: str | None = None) -> tuple[int, int]:
    """Return the total and the free bytes of main memory."""
    as_device(device)
    try:
        page_size = os.sysconf("SC_PAGE_SIZE")
        return os.sysconf("SC_PHYS_PAGES") * page_size, os.sysconf("SC_AVPHYS_PAGES") * page_size
    except AttributeError, ValueError:
        raise UnsupportedError("get_mem_status_bytes requires Linux") from None


def get_allocated_memory(device: str | None = None) -> int:
    """0, as on MegEngine's CPU devices, which have no memory pool."""
    as_device(device)
    return 0


get_reserved_memory = get_max_allocated_memory = get_max_reserved_memory = get_allocated_memory


def reset_max_memory_stats(device: str | None = None) -> None:
    as_device(device)


def coalesce_free_memory() -> None:
    """Has no effect, because there is no memory pool."""


def set_prealloc_config(
    alignment: int = 1,
    min_req: int = 32 << 20,
    max_overhead: int = 0,
    growth_factor: float = 2.0,
    device_type: Any = DeviceType.CUDA,
) -> None:
    """Only validates its arguments, because there is no memory pool."""
    if alignment <= 0 or min_req <= 0 or max_overhead < 0 or growth_factor < 1:
        raise AssertionError(
            "expected alignment > 0, min_req > 0, max_overhead >= 0 and growth_factor >= 1, got "
            f"{alignment}, {min_req}, {max_overhead} and {growth_factor}"
        )
