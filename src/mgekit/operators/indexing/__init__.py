"""Slicing, gathering, selecting, sorting and padding."""

from typing import Any


def __getattr__(name: str) -> Any:
    """The pickles of release 0.1.0 look for these builders here."""
    if name in ("add_at", "gather", "one_hot", "roll", "scatter", "set_at", "take"):
        from mgekit.operators.indexing import getitem

        return getattr(getitem, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
