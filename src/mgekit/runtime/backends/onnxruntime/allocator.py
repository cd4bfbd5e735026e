"""The glibc heap, in which ONNX Runtime copies and frees each weight several times.

No allocator setting changes unless the program calls `tune_allocator`.
"""

import ctypes
import functools
import os
import sys
import weakref
from typing import Any

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_MAX_MMAP_THRESHOLD_BYTES = 32 << 20
_TRIM_THRESHOLD_BYTES = 256 << 20


def tune_allocator() -> None:
    """Make glibc reuse large freed blocks instead of unmapping them, which saves page faults.

    This lasts as long as the process, so it is only for a program that owns its process.
    """
    has_settings = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if not has_settings and (libc := _load_glibc()):
        libc.mallopt(_M_MMAP_THRESHOLD, _MAX_MMAP_THRESHOLD_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)
        libc.mallopt(_M_ARENA_MAX, 1)  # a thread reuses what another has freed


def trim_heap_after(owner: object) -> None:
    """Return free pages to the system when `owner` is destroyed. glibc would keep them."""
    if libc := _load_glibc():
        weakref.finalize(owner, libc.malloc_trim, 0).atexit = False


@functools.cache
def _load_glibc() -> Any:
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    return libc if hasattr(libc, "gnu_get_libc_version") else None
