"""Pickling that does not depend on the module in which a class or a function is defined."""

import copyreg
import functools
from typing import Any

from mgekit import _pickled


def picklable[Definition](definition: Definition) -> Definition:
    """Decorator: pickles refer to `definition` through `mgekit._pickled`, which must list it.

    A class keeps its `__module__`, so that `inspect` finds its source. The pickle of an instance
    calls a factory in `mgekit._pickled` with the name of the class.
    """
    if isinstance(definition, type):
        definition.__reduce_ex__ = functools.partialmethod(_reduce_instance, definition)  # type: ignore[method-assign, assignment]
    else:
        definition.__module__ = _pickled.__name__
    return definition


def _reduce_instance(instance: object, cls: type, protocol: int) -> tuple[Any, ...]:
    """The standard reduction of `instance`, with the reference to `cls` replaced by its name."""
    reduction: Any = object.__reduce_ex__(instance, max(protocol, 2))
    constructor, arguments, *state = reduction
    if constructor is copyreg.__newobj__ and arguments[0] is cls:  # type: ignore[attr-defined]
        return _pickled._allocate_instance, (cls.__name__, *arguments[1:]), *state
    keywords: dict[str, Any] = {}
    if isinstance(constructor, functools.partial):
        arguments, keywords = (*constructor.args, *arguments), constructor.keywords
        constructor = constructor.func
    if constructor is cls:
        name = cls.__name__
    elif getattr(constructor, "__self__", None) is cls:  # a class method
        name = f"{cls.__name__}.{constructor.__name__}"
    else:
        return reduction
    return _pickled._call_constructor, (name, arguments, keywords), *state
