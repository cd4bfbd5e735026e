"""`megengine.utils.profiler`. It writes no profile, and says so."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, Self

from mgekit.megengine.utils.naming import AutoNaming


class Profiler(contextlib.ContextDecorator):
    """Runs the code unprofiled, because the operators of a lazy graph are fused."""

    def __init__(
        self,
        path: str = "profile",
        format: str = "chrome_timeline.json",
        formats: Any = None,
        with_backtrace: bool = False,
        with_scopes: bool = False,
        **options: Any,
    ) -> None:
        warnings.warn(
            f"no profile is written to {path!r}; use mgekit.profile on the traced model",
            stacklevel=2,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        pass

    start, stop, dump = __enter__, __exit__, __exit__


profile = Profiler


def is_profiling() -> bool:
    return False


@contextlib.contextmanager
def scope(name: str) -> Iterator[None]:
    AutoNaming.push_scope(name)
    try:
        yield
    finally:
        AutoNaming.pop_scope()
