"""The names that NumPy 1.23 has and NumPy 2 removed. Source written for MegEngine uses them.

Only a program that owns its process may install them, so the library never does.
"""

import math

import numpy as np

_BUILTIN_ALIASES = {
    "float": float, "int": int, "complex": complex, "object": object, "str": str, "unicode": str,
    "math": math, "NINF": -math.inf, "PZERO": 0.0, "NZERO": -0.0,
}  # fmt: skip
_RENAMED = {
    "float_": "float64", "complex_": "complex128", "cfloat": "complex128", "string_": "bytes_",
    "unicode_": "str_", "bool8": "bool_", "int0": "intp", "uint0": "uintp", "NaN": "nan",
    "NAN": "nan", "Inf": "inf", "Infinity": "inf", "infty": "inf", "PINF": "inf",
    "product": "prod", "cumproduct": "cumprod", "alltrue": "all", "sometrue": "any",
    "round_": "round", "trapz": "trapezoid", "row_stack": "vstack", "mat": "asmatrix",
}  # fmt: skip


def install_numpy_aliases() -> None:
    """Add the removed names to the `numpy` module, for the rest of the process."""
    aliases = _BUILTIN_ALIASES | {old: getattr(np, new) for old, new in _RENAMED.items()}
    for name, value in aliases.items():
        vars(np).setdefault(name, value)
