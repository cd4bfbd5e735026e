"""`Module`: a tree of submodules and tensors, which are discovered through attributes."""

import abc
import itertools
import logging
import textwrap
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from mgekit.graph.nodes import serials
from mgekit.megengine.argument_errors import ArgumentAssertionError
from mgekit.megengine.lazy.dtype_rules import to_array
from mgekit.megengine.lazy.lazy_tensor import materialize_if_idle, state
from mgekit.megengine.tensor import Parameter, Tensor

_logger = logging.getLogger("mgekit")
_hook_ids = itertools.count()


def _expand_structure(prefix: str, obj: Any) -> list[tuple[str, Any]]:
    """The tensors and modules in an attribute, which may nest them in lists and dicts."""
    if isinstance(obj, Tensor | Module):
        return [(prefix, obj)]
    if isinstance(obj, dict):
        items: Any = sorted(obj.items(), key=lambda item: str(item[0]))
        for key, x in items:
            if not isinstance(key, str) and _expand_structure(prefix, x):
                raise ArgumentAssertionError(
                    f"the key of a tensor or a module in {prefix} must be a str, got {key!r}"
                )
    else:
        items = enumerate(obj) if isinstance(obj, list | tuple) else ()
    return [member for key, x in items for member in _expand_structure(f"{prefix}.{key}", x)]


def _is_parameter(obj: Any) -> bool:
    return isinstance(obj, Parameter)


def _is_tensor(obj: Any) -> bool:
    return isinstance(obj, Tensor)


def _is_buffer(obj: Any) -> bool:
    return _is_tensor(obj) and not _is_parameter(obj)


def _is_module(obj: Any) -> bool:
    return isinstance(obj, Module)


class HookHandler:
    """A handle that removes a hook from its module."""

    def __init__(self, hooks: dict[int, Any], hook: Callable[..., Any]) -> None:
        self._hooks, self.id = hooks, next(_hook_ids)
        hooks[self.id] = hook

    def remove(self) -> None:
        self._hooks.pop(self.id, None)


class Module(metaclass=abc.ABCMeta):
    """The base of all layers and networks. Subclasses define `forward`."""

    # With these defaults, a module that is restored from its state needs no constructor.
    name: str | None = None
    training = True
    quantize_disabled = False
    _forward_pre_hooks: dict[int, Any] = {}  # noqa: RUF012
    _forward_hooks: dict[int, Any] = {}  # noqa: RUF012
    #: Set by normalization layers, whose tensors are stored in checkpoints as vectors.
    _flat_state = False

    def __init__(self, name: str | None = None) -> None:
        self.name = name
        self.training = True
        self.quantize_disabled = False
        self._forward_pre_hooks = OrderedDict()
        self._forward_hooks = OrderedDict()

    @abc.abstractmethod
    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        """Compute the module's outputs."""

    def __call__(self, *inputs: Any, **kwargs: Any) -> Any:
        if (recording := state.recording) is not None:
            path, start_serial = recording.get_module_path(self), next(serials)
            with recording.enter_scope(path):
                result = self._forward_with_hooks(inputs, kwargs)
            recording.name_result(result, path, start_serial)
            return result
        state.call_depth += 1
        try:
            result = self._forward_with_hooks(inputs, kwargs)
        finally:
            state.call_depth -= 1
        if not state.call_depth:
            # Each call of a network then has the same graph, and the graph does not keep growing.
            materialize_if_idle()
        return result

    def _forward_with_hooks(self, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for hook in self._forward_pre_hooks.values():
            if (replacement := hook(self, inputs)) is not None:
                inputs = replacement if isinstance(replacement, tuple) else (replacement,)
        result = self.forward(*inputs, **kwargs)
        for hook in self._forward_hooks.values():
            if (replacement := hook(self, inputs, result)) is not None:
                result = replacement
        return result

    def register_forward_pre_hook(self, hook: Callable[..., Any]) -> HookHandler:
        return HookHandler(vars(self).setdefault("_forward_pre_hooks", {}), hook)

    def register_forward_hook(self, hook: Callable[..., Any]) -> HookHandler:
        return HookHandler(vars(self).setdefault("_forward_hooks", {}), hook)

    def __setattr__(self, name: str, value: Any) -> None:
        if not state.call_depth:  # a tensor assigned in `forward` is an activation
            for _, member in _expand_structure(name, value):
                if isinstance(member, Tensor):
                    member._mark_as_weight()
        super().__setattr__(name, value)

    def _flatten(
        self,
        *,
        recursive: bool = True,
        with_key: bool = False,
        with_parent: bool = False,
        prefix: str | None = None,
        predicate: Callable[[Any], bool] = lambda _: True,
        seen: set[int] | None = None,
    ) -> Iterator[Any]:
        """Yield each tensor and submodule once, depth first, sorted by attribute name."""
        seen = {id(self)} if seen is None else seen
        for attribute in sorted(vars(self)):
            name = attribute if prefix is None else f"{prefix}.{attribute}"
            for key, member in _expand_structure(name, vars(self)[attribute]):
                if id(member) in seen:
                    continue
                seen.add(id(member))
                if predicate(member):
                    row = (key,) * with_key + (member,) + (self,) * with_parent
                    yield row if len(row) > 1 else member
                if recursive and isinstance(member, Module):
                    yield from member._flatten(
                        with_key=with_key,
                        with_parent=with_parent,
                        prefix=key,
                        predicate=predicate,
                        seen=seen,
                    )

    def parameters(self, recursive: bool = True, **kwargs: Any) -> Iterator[Any]:
        kwargs.pop("requires_grad", None)
        return self._flatten(predicate=_is_parameter, recursive=recursive, **kwargs)

    def named_parameters(
        self, prefix: str | None = None, recursive: bool = True, **kwargs: Any
    ) -> Iterator[Any]:
        return self.parameters(recursive, with_key=True, prefix=prefix, **kwargs)

    def buffers(self, recursive: bool = True, **kwargs: Any) -> Iterator[Any]:
        return self._flatten(predicate=_is_buffer, recursive=recursive, **kwargs)

    def named_buffers(
        self, prefix: str | None = None, recursive: bool = True, **kwargs: Any
    ) -> Iterator[Any]:
        return self.buffers(recursive, with_key=True, prefix=prefix, **kwargs)

    def tensors(self, recursive: bool = True, **kwargs: Any) -> Iterator[Any]:
        return self._flatten(predicate=_is_tensor, recursive=recursive, **kwargs)

    def named_tensors(
        self, prefix: str | None = None, recursive: bool = True, **kwargs: Any
    ) -> Iterator[Any]:
        return self.tensors(recursive, with_key=True, prefix=prefix, **kwargs)

    def children(self, **kwargs: Any) -> Iterator[Any]:
        return self._flatten(predicate=_is_module, recursive=False, **kwargs)

    def named_children(self, **kwargs: Any) -> Iterator[Any]:
        return self._flatten(predicate=_is_module, recursive=False, with_key=True, **kwargs)

    def modules(self, **kwargs: Any) -> Iterator[Any]:
        yield (self, None) if kwargs.get("with_parent") else self
        yield from self._flatten(predicate=_is_module, **kwargs)

    def named_modules(self, prefix: str | None = None, **kwargs: Any) -> Iterator[Any]:
        yield (prefix or "", self, None) if kwargs.get("with_parent") else (prefix or "", self)
        yield from self._flatten(predicate=_is_module, with_key=True, prefix=prefix, **kwargs)

    def apply(self, fn: Callable[[Module], Any]) -> None:
        for module in self.modules():
            fn(module)

    def train(self, mode: bool = True, recursive: bool = True) -> None:
        if recursive:
            self.apply(lambda module: module.train(mode, recursive=False))
        else:
            self.training = mode

    def eval(self) -> None:
        self.train(False)

    def zero_grad(self) -> None:
        for parameter in self.parameters():
            if parameter.grad is not None:
                parameter.grad.reset_zero()

    def replace_param(
        self, params: Mapping[int, Tensor], start_pos: int, seen: set[int] | None = None
    ) -> int:
        """Replace the parameter at each index in `params`, and return the parameter count.

        The indices start at `start_pos`, and skip the members of lists and dicts.
        """
        seen = {id(self)} if seen is None else seen
        index = start_pos
        for name, member in sorted(vars(self).items()):
            if id(member) in seen:
                continue
            seen.add(id(member))
            if isinstance(member, Module):
                index += member.replace_param(params, index, seen)
            elif isinstance(member, Parameter):
                replacement = params.get(index, member)
                if replacement._tuple_shape != member._tuple_shape:
                    raise ValueError(
                        f"params[{index}] must have the shape {member.shape} of {name}, got "
                        f"{replacement.shape}"
                    )
                vars(self)[name] = replacement
                index += 1
        return index - start_pos

    def disable_quantize(self, value: bool = True) -> None:
        self.apply(lambda module: setattr(module, "quantize_disabled", value))

    def _iterate_state(self, prefix: str = "") -> Iterator[tuple[str, Tensor, bool]]:
        """Yield (key, tensor, is_flat). A shared tensor is yielded under each of its keys."""
        for key, tensor in self._flatten(recursive=False, with_key=True, predicate=_is_tensor):
            yield prefix + key, tensor, self._flat_state
        for key, child in self._flatten(recursive=False, with_key=True, predicate=_is_module):
            yield from child._iterate_state(f"{prefix}{key}.")

    def state_dict(self, rst: Any = None, prefix: str = "", keep_var: bool = False) -> Any:
        result = OrderedDict() if rst is None else rst
        for key, tensor, is_flat in self._iterate_state(prefix):
            value = tensor if keep_var else tensor.numpy()
            result[key] = value.reshape(-1) if is_flat else value
        return result

    def load_state_dict(self, state_dict: Any, strict: bool = True) -> None:
        """Load values from `state_dict`: a dict, or a function of a key and its tensor."""
        unused = dict.fromkeys(state_dict) if isinstance(state_dict, Mapping) else {}
        missing, shape_mismatches = [], []
        for key, tensor, is_flat in self._iterate_state():
            value = state_dict(key, tensor) if callable(state_dict) else state_dict.get(key)
            unused.pop(key, None)
            if value is None or value is tensor:
                missing += [key] * (value is None)
                continue
            array, dtype = to_array(value)
            shape = tensor._tuple_shape
            if array.shape == shape or (is_flat and array.size == tensor._element_count):
                tensor._is_weight = True
                tensor._store_value(array, shape, dtype)
            else:
                shape_mismatches.append(f"the shape of {key} is {array.shape}, expected {shape}")
        keys_by_problem = {
            "mismatched shapes": shape_mismatches,
            "missing keys": missing,
            "unused keys": list(map(str, unused)),
        }
        problems = "; ".join(
            f"{problem}: {', '.join(keys)}" for problem, keys in keys_by_problem.items() if keys
        )
        message = f"state_dict does not match {type(self).__name__}: {problems}"
        if shape_mismatches:
            raise ValueError(message)
        if problems and strict:
            raise KeyError(message)
        if problems:
            _logger.warning("%s", message)

    def _module_info_string(self) -> str:
        return ""

    def __repr__(self) -> str:
        info = self._module_info_string()
        children = [
            f"({key}): {member!r}"
            for name, value in vars(self).items()
            for key, member in _expand_structure(name, value)
            if isinstance(member, Module)
        ]
        if not children:
            return f"{type(self).__name__}({info})"
        body = textwrap.indent("\n".join([*info.splitlines(), *children]), "  ")
        return f"{type(self).__name__}(\n{body}\n)"
