"""Name scopes. In a trace, each prefixes the names of the operators that are built within it."""

import contextlib
from typing import ClassVar

from mgekit.megengine.lazy.lazy_tensor import state


class AutoNaming:
    _scopes: ClassVar[list[tuple[str | None, contextlib.ExitStack]]] = []

    @classmethod
    def push_scope(cls, scope: str | None) -> None:
        stack = contextlib.ExitStack()
        if scope and (recording := state.recording) is not None:
            path = f"{recording._scopes[-1][1]}.{scope}".lstrip(".")
            stack.enter_context(recording.enter_scope(path))
        cls._scopes.append((scope, stack))

    @classmethod
    def pop_scope(cls) -> None:
        cls._scopes.pop()[1].close()

    @classmethod
    def get_scope(cls) -> str:
        return ".".join(name for name, _ in cls._scopes if name)

    @classmethod
    def clear(cls) -> None:
        while cls._scopes:
            cls.pop_scope()
