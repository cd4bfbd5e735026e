"""A forked child inherits a back end's objects, but not their threads.

The destructor of such an object joins those threads and never returns, so the child leaks it.
"""

import ctypes
import os
import weakref
from typing import Any

_thread_owners: weakref.WeakSet[Any] = weakref.WeakSet()


def leak_after_fork(thread_owner: Any) -> None:
    """Keep `thread_owner` from being destroyed in any forked child."""
    _thread_owners.add(thread_owner)


def _leak_thread_owners() -> None:
    # A Python reference would not do: the interpreter clears it when the child exits.
    for thread_owner in _thread_owners:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(thread_owner))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leak_thread_owners)
