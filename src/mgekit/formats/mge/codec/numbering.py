"""Inference of each operator's output count, which v1 files usually do not store.

A valid dump has no dead operator and uses no variable before its definition. A candidate is
accepted only if it is the only one that satisfies both constraints.
"""

import itertools
import math
from collections.abc import Sequence

from mgekit.errors import FormatError, UnsupportedError
from mgekit.formats.mge.wire.records import Dump

#: The total number of operators and inputs that the search may visit.
_SEARCH_STEPS = 2_000_000


def _is_consistent(dump: Dump, counts: Sequence[int]) -> bool:
    used = set(dump.outputs).union(*dump.records.inputs)
    first = 0
    for inputs, count in zip(dump.records.inputs, counts):
        if max(inputs, default=-1) >= first or used.isdisjoint(range(first, first + count)):
            return False
        first += count
    return max(dump.outputs) < first


def solve_output_counts(dump: Dump, counts: Sequence[int | None]) -> list[list[int]]:
    """Return up to two consistent assignments of the counts that are None."""
    unknown = [index for index, count in enumerate(counts) if count is None]
    min_counts = [1 if count is None else count for count in counts]
    if not unknown:
        return [min_counts] if _is_consistent(dump, min_counts) else []
    # The last operator produces the highest output id, which bounds the total.
    max_extra = max(dump.outputs) - sum(min_counts[:-1])
    extras = range(max(0, max_extra + 1 - min_counts[-1]), max_extra + 1)
    cost = sum(1 + len(inputs) for inputs in dump.records.inputs)
    remaining_candidates = _SEARCH_STEPS // (cost + max(max_extra, 0)) + (max_extra < cost)
    for extra in extras:
        remaining_candidates -= math.comb(
            len(unknown) + extra - 1, min(extra, len(unknown) - 1, 64)
        )
        if remaining_candidates < 0:
            raise create_ambiguous_counts_error()
    solutions = []
    for extra in extras:
        for chosen in itertools.combinations_with_replacement(unknown, extra):
            candidate = list(min_counts)
            for index in chosen:
                candidate[index] += 1
            if _is_consistent(dump, candidate):
                solutions.append(candidate)
            if len(solutions) == 2:
                return solutions
    return solutions


def create_ambiguous_counts_error() -> UnsupportedError:
    return UnsupportedError(
        "the file does not store the output counts of its plug-in or unknown operators, and they "
        "cannot be inferred; dump the model again as v2, or with keep_var_name=2"
    )


def create_inconsistent_counts_error() -> FormatError:
    return FormatError("the file is damaged: no output counts are consistent with the input ids")
