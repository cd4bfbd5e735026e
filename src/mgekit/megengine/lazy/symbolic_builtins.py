"""Versions of `int`, `float` and `len` that keep a symbolic number symbolic.

The built-ins must return a built-in number, and so specialize their argument. If that makes a trace
fail, it is repeated with these versions in the globals of the modules that specialized a number.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

from mgekit.errors import GraphError
from mgekit.megengine.lazy.lazy_tensor import LazyTensor
from mgekit.megengine.lazy.source_analysis import UserModule, find_called_names
from mgekit.megengine.lazy.symbolic_numbers import is_symbolic_number


class SpecializationError(GraphError):
    """Code in `modules` specialized a number that must stay symbolic."""

    def __init__(self, message: str, modules: Iterable[UserModule] = ()) -> None:
        super().__init__(message)
        self.modules = list(modules)


class _Conversion:
    """Replaces `int` or `float`, in calls and in `isinstance`."""

    def __init__(self, builtin_type: type) -> None:
        self._builtin_type = builtin_type

    def __instancecheck__(self, x: Any) -> bool:
        return isinstance(x, self._builtin_type)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or not is_symbolic_number(x := args[0]):
            return self._builtin_type(*args, **kwargs)
        if isinstance(x, self._builtin_type):
            return x
        return math.trunc(x) if self._builtin_type is int else x * 1.0


def _get_length(x: Any) -> Any:
    dims = x.shape if isinstance(x, LazyTensor) else ()  # type: ignore[attr-defined]
    return dims[0] if dims and is_symbolic_number(dims[0]) else len(x)


_REPLACEMENTS = {"int": _Conversion(int), "float": _Conversion(float), "len": _get_length}


@contextlib.contextmanager
def override_builtins(modules: Iterable[UserModule]) -> Iterator[None]:
    """Shadow each built-in in those of `modules` that only call it, and restore them on exit."""
    with contextlib.ExitStack() as stack:
        for filename, namespace in modules:
            for name in find_called_names(filename).intersection(_REPLACEMENTS) - namespace.keys():
                namespace[name] = _REPLACEMENTS[name]
                stack.callback(namespace.pop, name, None)
        yield
