"""`megengine.traced_module`: running the calls that a `.tm` file records.

`tm_reader` converts the file's inert records to modules, and looks up every function and class in
`function_table`. `call_interpreter` runs their calls, which builds the graph.
"""

from typing import Any, NoReturn

from mgekit.errors import UnsupportedError
from mgekit.megengine.traced_module.call_interpreter import TracedModule

__all__ = ["TracedModule", "register_as_builtin", "trace_module", "wrap"]


def wrap[Marked](func: Marked) -> Marked:
    """Has no effect, because `mgekit.trace` can trace through any function."""
    return func


def register_as_builtin(mod_cls: type) -> None:
    """Has no effect, because `mgekit.trace` can trace through any module."""


def trace_module(mod: Any, *args: Any, **kwargs: Any) -> NoReturn:
    raise UnsupportedError(
        "mgekit reads TracedModules, but does not create them; use mgekit.trace or jit.trace"
    )
