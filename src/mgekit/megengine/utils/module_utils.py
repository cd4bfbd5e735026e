"""Access to the members of a module by their dotted keys."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from mgekit.megengine.module.module import Module
from mgekit.megengine.module.sequential import Sequential


def _find_member(obj: Module, key: str) -> tuple[Any, Any]:
    """Return the container of the member `key`, and the member's index or name in it."""
    parent: Any = obj
    *parent_names, name = key.split(".")
    for parent_name in parent_names:
        parent = get_expand_structure(parent, parent_name)
    is_indexed = isinstance(parent, list | tuple | Sequential) and name.isdigit()
    return parent, int(name) if is_indexed else name


def _access_structure(obj: Module, key: str, callback: Callable[[Any, Any, Any], Any]) -> Any:
    """Return `callback(container, index or name, member)` for the member `key`."""
    return callback(*_find_member(obj, key), get_expand_structure(obj, key))


def get_expand_structure(obj: Module, key: str) -> Any:
    parent, name = _find_member(obj, key)
    is_attribute = isinstance(name, str) and not isinstance(parent, dict)
    return getattr(parent, name) if is_attribute else parent[name]


def set_expand_structure(obj: Module, key: str, value: Any) -> None:
    parent, name = _find_member(obj, key)
    if isinstance(name, str) and not isinstance(parent, dict):
        setattr(parent, name, value)
    else:
        parent[name] = value


@contextlib.contextmanager
def set_module_mode_safe(module: Module, training: bool = False) -> Iterator[Module]:
    """Set the mode of `module` and its submodules, and restore that of each afterwards."""
    modes = [(submodule, submodule.training) for submodule in module.modules()]
    module.train(training)
    try:
        yield module
    finally:
        for submodule, mode in modes:
            submodule.training = mode
