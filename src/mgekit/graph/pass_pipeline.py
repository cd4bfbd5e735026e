"""Ordered lists of named passes, for the graph and for each IR below it."""

import functools
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

logger = logging.getLogger("mgekit.passes")


def run_pipeline[IR](name: str, passes: Sequence[Callable[[IR], IR]], ir: IR) -> IR:
    """Apply `passes` to `ir` in order. `functools.partial` binds the options of a pass."""
    log_pipeline(name, passes)
    for apply_pass in passes:
        ir = apply_pass(ir)
    return ir


def log_pipeline(name: str, passes: Iterable[Callable[..., Any]]) -> None:
    """Log the names of `passes` at level INFO."""
    if logger.isEnabledFor(logging.INFO):
        logger.info("%s passes: %s", name, ", ".join(map(get_pass_name, passes)))


def get_pass_name(function: Callable[..., Any]) -> str:
    """The name of a pass is that of its function."""
    return (function.func if isinstance(function, functools.partial) else function).__name__
