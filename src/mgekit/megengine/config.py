"""MegEngine's settings, most of which tune its memory and kernels and have no effect here."""

import contextlib
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from mgekit.errors import InputError
from mgekit.megengine.lazy.lazy_tensor import materialize_tensors, state

async_level = 2
benchmark_kernel = benchmark_with_subprocess = deterministic_kernel = False
disable_memory_forwarding = _auto_format_convert = _symbolic_shape = False
_compute_mode = "default"

# The options of the interpreter, and those of `megengine.dtr`.
catch_worker_execption = enable_host_compute = max_recompute_time = 1
enable_drop = enable_dtr_auto_drop = enable_dtr_sqrt_sampling = record_computing_path = 0
dtr_eviction_threshold = eviction_threshold = enable_sqrt_sampling = buffer_length = 0
dtr_evictee_minimum_size = evictee_minimum_size = 1 << 20
_execution_strategy: Any = "HEURISTIC"


class _ValidatedModule(ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        if name == "async_level" and value not in (0, 1, 2):
            raise AssertionError(f"async_level must be 0, 1 or 2, got {value!r}")
        super().__setattr__(name, value)


_settings = sys.modules[__name__]
_settings.__class__ = _ValidatedModule


def get_option(name: str) -> int:
    if not isinstance(value := vars(_settings).get(name), int):
        raise InputError(f"name must be an option of MegEngine's interpreter, got {name!r}")
    return int(value)


def set_option(name: str, value: int) -> None:
    get_option(name)
    setattr(_settings, name, value)


def _replace_setting(name: str, value: Any) -> Any:
    previous = getattr(_settings, name)
    setattr(_settings, name, value)
    return previous


def config_async_level(level: int) -> None:
    set_option("async_level", level)


def get_execution_strategy() -> Any:
    return _execution_strategy


def set_execution_strategy(option: Any) -> None:
    _replace_setting("_execution_strategy", option)


def get_auto_format_convert() -> bool:
    return _auto_format_convert


def set_auto_format_convert(enabled: bool) -> None:
    _replace_setting("_auto_format_convert", enabled)


def use_symbolic_shape() -> bool:
    """Whether the `shape` of a tensor is a tensor."""
    return _symbolic_shape


def set_symbolic_shape(option: bool) -> bool:
    """Set the result of `use_symbolic_shape`, and return the previous one."""
    return bool(_replace_setting("_symbolic_shape", option))


@contextlib.contextmanager
def _override(
    benchmark_kernel: bool | None = None,
    deterministic_kernel: bool | None = None,
    async_level: int | None = None,
    compute_mode: str | None = None,
) -> Iterator[None]:
    values = {
        "benchmark_kernel": benchmark_kernel,
        "deterministic_kernel": deterministic_kernel,
        "async_level": async_level,
        "_compute_mode": compute_mode,
    }
    with contextlib.ExitStack() as stack:
        for name, value in values.items():
            if value is not None:
                stack.callback(_replace_setting, name, _replace_setting(name, value))
        yield


def enable() -> None:
    """`dtr.enable`. The back end plans its own memory, so no tensor is evicted."""
    set_option("enable_dtr_auto_drop", 1)


def disable() -> None:
    set_option("enable_dtr_auto_drop", 0)


def sync() -> None:
    """Evaluate all pending tensors. Scripts call this before they measure time."""
    if state.recording is None:
        materialize_tensors()


full_sync = sync
