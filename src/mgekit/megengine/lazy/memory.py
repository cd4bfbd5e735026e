"""Timely release of the values of dead leaves.

An operator and its outputs form a reference cycle, so only the cyclic collector frees them. That
is triggered by object counts and not by bytes, and a full collection takes longer than a training
step on a GPU. So the cycles of a finished step are broken explicitly, and the collector runs only
when the bytes in leaves keep growing.
"""

import gc
import sys
import weakref

from mgekit.graph.nodes import Operator
from mgekit.graph.tensor import Tensor as Stored
from mgekit.operators.core.tensors import constant

_MIN_GROWTH_BYTES = 64 << 20

#: The size of each tracked value that has not been freed.
_byte_counts: dict[weakref.ref[Stored], int] = {}
_live_bytes = 0
_collection_threshold = _MIN_GROWTH_BYTES


def track_allocation(stored: Stored, byte_count: int) -> None:
    """Account for the new value `stored`, and collect garbage if the total has doubled."""
    global _live_bytes, _collection_threshold
    _byte_counts[weakref.ref(stored, _untrack_allocation)] = byte_count
    _live_bytes += byte_count
    if _live_bytes > _collection_threshold and gc.isenabled():
        gc.collect()
        _collection_threshold = 2 * _live_bytes + _MIN_GROWTH_BYTES


def _untrack_allocation(reference: weakref.ref[Stored]) -> None:
    global _live_bytes
    _live_bytes -= _byte_counts.pop(reference)


def _pop_operator(operators: dict[Operator, None]) -> tuple[Operator, tuple[int, int, int]]:
    """Return an operator, and the reference counts of it, its output tuple and its outputs."""
    op = operators.popitem()[0]
    operator_count = sys.getrefcount(op) - len(op.outputs)
    return op, (operator_count, sys.getrefcount(op.outputs), max(map(sys.getrefcount, op.outputs)))


#: The counts of an operator that only its own cycle refers to. They depend on the interpreter.
_UNREFERENCED_COUNTS = _pop_operator({constant(0).owner: None})[1]


def release_operators(operators: dict[Operator, None]) -> dict[Operator, None]:
    """Free each unreferenced one of `operators` and of their ancestors, and empty the dict.

    Return the leaves that are still referenced. No reachable operator is changed.
    """
    surviving_leaves: dict[Operator, None] = {}
    while operators:
        surviving_leaves.pop(next(reversed(operators)), None)
        op, counts = _pop_operator(operators)
        if counts == _UNREFERENCED_COUNTS:
            object.__setattr__(op, "outputs", ())
            operators.update({var.owner: None for var in op.inputs})
        elif not op.inputs:
            surviving_leaves[op] = None
        del op
    return surviving_leaves
