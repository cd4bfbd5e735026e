"""The entry point of `mgekit` and `python -m mgekit`, with the settings that outlast a command."""

import atexit
import gc
import os
import sys

from mgekit.runtime.garbage_collection import ALLOCATION_THRESHOLD

#: These run a traced program or a plug-in, whose open files only the teardown flushes.
_USER_CODE_LOADERS = frozenset({"mgekit.api.trace_source", "importlib.metadata"})


def run_program() -> int:
    # An idle OpenBLAS thread spins for 2**28 cycles by default, and takes a core from the runtime
    # that runs next. The library reads this exponent when NumPy is imported.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
    # Imports and graphs allocate many objects and create little garbage, so collect rarely.
    gc.set_threshold(ALLOCATION_THRESHOLD)
    status = None
    atexit.register(lambda: _skip_teardown(status))  # it runs after the libraries' handlers

    from mgekit.cli import main
    from mgekit.runtime.backends.onnxruntime.allocator import tune_allocator
    from mgekit.verification.forked_calls import allow_forking

    tune_allocator()
    allow_forking()
    status = main()
    return status


def _skip_teardown(status: int | None) -> None:
    """Destroying the modules and the runtimes takes as long as loading a model."""
    gc.freeze()  # the interpreter's final collections then have nothing to scan
    if status is not None and _USER_CODE_LOADERS.isdisjoint(sys.modules):
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


if __name__ == "__main__":
    sys.exit(run_program())
