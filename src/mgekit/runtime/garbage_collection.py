"""Keeps the cyclic garbage collector from rescanning a large graph while it is compiled."""

import contextlib
import gc
from collections.abc import Iterator

#: The number of allocations between two collections. Python's default is 2,000.
ALLOCATION_THRESHOLD = 500_000


@contextlib.contextmanager
def defer_collections() -> Iterator[None]:
    """Collect rarely in this block. If several threads are in one, the first restores the rate."""
    threshold = gc.get_threshold()[0]
    if not 0 < threshold < ALLOCATION_THRESHOLD:
        yield
        return
    gc.set_threshold(ALLOCATION_THRESHOLD)
    try:
        yield
    finally:
        if gc.get_threshold()[0] == ALLOCATION_THRESHOLD:  # or the program has set its own
            gc.set_threshold(threshold)
