"""Generation of unique names."""

from collections.abc import Iterable


class NameScope:
    """A set of names in which each new name is made unique by a numeric suffix."""

    def __init__(self, reserved: Iterable[str] = (), separator: str = "_") -> None:
        self._names = set(reserved)
        self._separator = separator
        self._last_suffixes: dict[str, int] = {}

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def add_name(self, name_hint: str) -> str:
        """Add and return `name_hint`, or `name_hint_1`, `name_hint_2`, ... if it is in use."""
        name, suffix = name_hint, self._last_suffixes.get(name_hint, 0)
        while name in self._names:
            suffix += 1
            name = f"{name_hint}{self._separator}{suffix}"
        self._last_suffixes[name_hint] = suffix
        self._names.add(name)
        return name
