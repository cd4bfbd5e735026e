"""Resource limits for untrusted files. An environment variable overrides each `Limit`."""

import os
from typing import NamedTuple

from mgekit.errors import InputError, UnsupportedError


class Limit(NamedTuple):
    variable: str
    default: int
    unit: str

    @property
    def value(self) -> int:
        text = os.environ.get(self.variable)
        try:
            return int(text) if text else self.default
        except ValueError:
            raise InputError(f"{self.variable} must be an integer, got {text!r}") from None

    def create_limit_error(self) -> UnsupportedError:
        return UnsupportedError(
            f"past the limit of {self.value:,} {self.unit}; set {self.variable} to raise it"
        )

    def check(self, amount: int) -> None:
        if amount > self.value:
            raise self.create_limit_error()


OPERATORS = Limit("MGEKIT_MAX_OPERATORS", 1_000_000, "operators in a file")
TABLES = Limit("MGEKIT_MAX_TABLES", 10_000_000, "tables in a file")
NESTING = Limit("MGEKIT_MAX_NESTING", 16, "levels of nested loops or wrappers")
#: Many entries of a file can reference the same bytes.
EXPANSION = Limit("MGEKIT_MAX_EXPANSION", 8, "bytes decoded for each byte of a file")
#: A larger result is not folded, and is computed at run time.
FOLDED_BYTES = Limit("MGEKIT_MAX_FOLDED_BYTES", 2**26, "bytes in a constant-folded tensor")
PICKLE_STEPS = Limit("MGEKIT_MAX_PICKLE_STEPS", 500_000, "instructions or entries in a pickle")
TRACED_STEPS = Limit("MGEKIT_MAX_TRACED_STEPS", 4_000_000, "instructions in a TracedModule")
#: A module's calls count each time that the module is called.
TRACED_CALLS = Limit("MGEKIT_MAX_TRACED_CALLS", 100_000, "calls in one run of a TracedModule")
PICKLE_DEPTH = Limit("MGEKIT_MAX_PICKLE_DEPTH", 100, "levels of nesting in a pickle")
TENSOR_BYTES = Limit("MGEKIT_MAX_TENSOR_BYTES", 2**33, "bytes in a computed tensor")
#: For runs on generated inputs or embedded tests, whose shapes come from the file.
TRIAL_BYTES = Limit("MGEKIT_MAX_TRIAL_BYTES", 2**28, "bytes in a tensor of a verification run")
#: Layout time is superlinear in the size of the graph.
DRAWN = Limit("MGEKIT_MAX_DRAWN", 3000, "nodes and edges in a diagram")

# These are not configurable: an operator that exceeds one is invalid.
BLUR_WINDOW = 4096  # each tap costs a few operators
CORRELATION_RADIUS = 64  # and so does each displacement
DCT_BLOCK = 1024
