"""The public API for custom operators and tools."""

from collections.abc import Callable, Iterable
from typing import Any

from mgekit.dtypes import as_dtype
from mgekit.errors import GraphError
from mgekit.formats.mge.codec import codecs
from mgekit.formats.mge.codec.contents import (
    default_tensor_value_dumper,
    default_tensor_value_loader,
)
from mgekit.formats.mge.codec.context import DumpContext, LoadContext
from mgekit.formats.mge.codec.raw import RawDumpContext, RawLoadContext
from mgekit.formats.mge.wire import schema
from mgekit.graph import nodes, registry
from mgekit.graph.nodes import Var
from mgekit.graph.registry import Rules
from mgekit.graph.rewrite import shallow_copy

__all__ = [
    "DumpContext",
    "LoadContext",
    "RawDumpContext",
    "RawLoadContext",
    "Rules",
    "apply",
    "default_tensor_value_dumper",
    "default_tensor_value_loader",
    "register",
    "shallow_copy",
]

#: The module and qualified name of the class of each custom operator.
_DEFINITIONS: dict[str, tuple[str, str]] = {}


def apply(
    type: str, inputs: Iterable[Var], *params: Any, dtype: Any = None, data: Any = None
) -> Var:
    """Create an operator.

    Args:
        type: The name under which it is registered, or MegEngine's name for it.
        inputs: Its input variables.
        *params: Instances of the classes in `mgekit.params`.
        dtype: The output dtype, if its rules do not determine it.
        data: Any other attributes, which its rules read from `op.data`.

    Returns:
        Its first output. The others are in that variable's `owner.outputs`.
    """
    if type not in registry.REGISTRY and type not in registry.load_all_rules() | schema.TYPES:
        raise GraphError(f"no operator is registered as {type!r}")
    output_dtype = None if dtype is None else as_dtype(dtype)
    return nodes.apply(type, inputs, *params, dtype=output_dtype, data=data)


def register[RulesClass: type[Rules]](
    name: str, *, type_id: int | None = None, versions: tuple[int, int] = (1, 1)
) -> Callable[[RulesClass], RulesClass]:
    """Class decorator: this subclass of `Rules` defines the operator type `name`.

    If it also has `dump(self, context, op)` and `load(self, context, inputs)`, files store it as
    a dynamic operator whose loader id is `name`. Defining the same class again, as a notebook
    does when a cell is run twice, replaces it.

    Args:
        name: The type of the operator.
        type_id: The id to store it under instead, as a MegEngine build does that has the
            operator compiled in.
        versions: With a `type_id`, the first and last opr_version to read. The last is written.
    """
    if not isinstance(name, str) or not name:
        raise GraphError(f'name must be a non-empty str, as in @register("Swish"), got {name!r}')

    def register_class(cls: RulesClass) -> RulesClass:
        if not (isinstance(cls, type) and issubclass(cls, Rules)):
            raise GraphError(f"the rules of {name} must subclass mgekit.extend.Rules, got {cls!r}")
        is_redefinition = _DEFINITIONS.get(name) == (cls.__module__, cls.__qualname__)
        if not is_redefinition and (name in registry.load_all_rules() or name in schema.TYPES):
            raise GraphError(f"the operator {name} is already registered")
        is_stored = hasattr(cls, "dump")
        if is_stored != hasattr(cls, "load") or (type_id is not None and not is_stored):
            raise GraphError(f"{name} must define both dump and load to be stored in files")
        if is_redefinition:
            registry.REGISTRY.pop(name, None)
            codecs.CODECS.pop(name, None)
            schema.remove_type(name)
        if type_id is not None:
            schema.add_type(name, type_id, range(versions[0], versions[1] + 1))
        registry.register(name)(cls)
        _DEFINITIONS[name] = cls.__module__, cls.__qualname__
        if is_stored:
            rules: Any = registry.REGISTRY[name]
            codecs.register_codec(name, rules.dump, rules.load)
        return cls

    return register_class
