"""The former modules and names that pickles of the compatibility layer's objects contain.

Pickles of every release must remain loadable, so no entry is ever removed from here, and a new
attribute of a layer needs a class-level default.
"""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

from mgekit.megengine import serialization

_PACKAGE_NAME = "mgekit.megengine"
#: Maps each module of release 0.2.0 that no longer exists to the one that exports its names.
_MODULE_BY_FORMER_MODULE = {
    "functional.layers": "functional",
    "module.plain": "module",
    "traced_module.interpreter": "traced_module.call_interpreter",
    "traced_module.vocabulary": "traced_module.function_table",
}
_NAME_BY_FORMER_NAME = {
    "Call": "TracedCall",
    "Node": "TracedNode",
    "Program": "TracedProgram",
    "_assign": "_set_item",
    "_by_old_order": "_call_with_legacy_signature",
}


def _resolve_former_name(module_name: str, name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    module = importlib.import_module(f"{_PACKAGE_NAME}.{module_name}")
    return getattr(module, _NAME_BY_FORMER_NAME.get(name, name))


for _former_name, _module_name in _MODULE_BY_FORMER_MODULE.items():
    _module = ModuleType(f"{_PACKAGE_NAME}.{_former_name}")
    vars(_module)["__getattr__"] = functools.partial(_resolve_former_name, _module_name)
    sys.modules[_module.__name__] = _module
vars(serialization)["Loaded"] = serialization.UnpickledObject
