"""The stable module through which a pickle of a Model, a Session or its results names our code.

Pickles of every release must remain loadable, so no name is ever removed from here, and a new
field of one of these classes needs a default. Pickles also name `mgekit.ops`, `mgekit.params` and
`mgekit.dtypes`.
"""

import importlib
import sys
from typing import Any

#: Maps each name that a pickle may contain to the module that defines it.
_DEFINING_MODULES = {
    "Body": "mgekit.operators.control.bodies",
    "Callback": "mgekit.operators.control.callbacks",
    "Config": "mgekit.graph.nodes",
    "Metadata": "mgekit.graph.model",
    "Payload": "mgekit.operators.core.external",
    "Results": "mgekit.runtime.session",
    "Session": "mgekit.runtime.session",
    "Slot": "mgekit.operators.control.bodies",
    "Symbol": "mgekit.graph.shapes",
    "Tensor": "mgekit.graph.tensor",
    "TensorFormat": "mgekit.graph.tensor",
    "UnknownParam": "mgekit.operators.core.external",
    "_from_rows": "mgekit.graph.model",
}
#: The pickles of release 0.1.0 name these modules, which now resolve to this one.
_FORMER_OPERATOR_MODULES = """
    arithmetic batch_norm bodies callbacks color conv_builders correlation external gradient_hints
    loop lrn matmul matrices nms norms padding pooling ranges reduce regions remap resize selection
    shape slicing softmax sorting state tensors utility warp windows
"""
_FORMER_MODULES = ["format.records", "graph.dims"]
for _name in [*_FORMER_MODULES, *(f"operators.{m}" for m in _FORMER_OPERATOR_MODULES.split())]:
    sys.modules[f"mgekit.{_name}"] = sys.modules[__name__]


def __getattr__(name: str) -> Any:
    if name in _DEFINING_MODULES:
        return getattr(importlib.import_module(_DEFINING_MODULES[name]), name)
    if name[0].islower():  # a builder, as in `set_grad(x, ops.invalid_grad)`
        return getattr(importlib.import_module("mgekit.ops"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _allocate_instance(class_name: str, *arguments: Any) -> Any:
    """Create an instance without calling `__init__`. The unpickler then restores its state."""
    cls = __getattr__(class_name)
    return cls.__new__(cls, *arguments)


def _call_constructor(name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Call the class or the class method `name`, such as "Session" or "Body.from_model"."""
    class_name, _, method_name = name.partition(".")
    cls = __getattr__(class_name)
    return (getattr(cls, method_name) if method_name else cls)(*arguments, **keywords)
