"""Random numbers."""

from typing import Any


def __getattr__(name: str) -> Any:
    """The pickles of release 0.1.0 look for these builders here."""
    if name == "dropout" or name.startswith("random_"):
        from mgekit.operators.random import generators

        return getattr(generators, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
