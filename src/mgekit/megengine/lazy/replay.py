"""Replays the operators that a function built in an earlier call with equivalent arguments.

A warm eager call thus skips argument validation, the operator builders and inference.
"""

import functools
from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any, NamedTuple

from mgekit.graph.inference import is_small
from mgekit.graph.inference_cache import InferenceCache
from mgekit.graph.nodes import Var, serials
from mgekit.graph.rewrite import sort_topologically
from mgekit.megengine.lazy import eager
from mgekit.megengine.lazy.active_recordings import active_recordings
from mgekit.megengine.lazy.lazy_tensor import LazyTensor, state
from mgekit.megengine.lazy.structure import SubgraphTemplate

_ATOMIC_TYPES = {int, bool, str, type(None), type(Ellipsis), FunctionType, type}


class _CallTemplate(NamedTuple):
    subgraph: SubgraphTemplate
    #: Each result's class, and whether it is a scalar.
    results: list[tuple[type[LazyTensor], bool]]
    container_type: type | None


_template_cache = InferenceCache[_CallTemplate](capacity=4000)


class _UncacheableArgumentError(Exception):
    """An argument has no cache key, so the function must be called."""


def cache_subgraph[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorator for a function that mutates no argument and returns one or more new tensors."""

    @functools.wraps(function)
    def call_or_replay(*args: Any, **kwargs: Any) -> Any:
        if active_recordings:  # on any thread, a replay would skip the reads that need guards
            return function(*args, **kwargs)
        tensors: list[LazyTensor] = []
        indices: dict[Var, int] = {}
        try:
            argument_key = _get_argument_key((*args, *kwargs.values()), indices, tensors)
        except _UncacheableArgumentError:
            return function(*args, **kwargs)
        key = function, bool(state.tapes), state.autocast_dtypes, *kwargs, argument_key
        inputs = list(indices)
        if template := _template_cache.get_entry(key, inputs):
            return _instantiate_template(template, inputs)
        first_serial, effect_count = next(serials), eager.side_effect_count
        result = function(*args, **kwargs)
        # An argument that was evaluated during the call was read, and its value is not in the key.
        if effect_count == eager.side_effect_count and all(x._var in indices for x in tensors):
            _add_template(key, inputs, result, first_serial)
        return result

    return call_or_replay  # type: ignore[return-value]


def _get_argument_key(argument: Any, indices: dict[Var, int], tensors: list[LazyTensor]) -> Any:
    """The cache key of `argument`. Its tensors are added to `tensors` and `indices`."""
    cls = type(argument)
    if cls in _ATOMIC_TYPES:
        return cls, argument
    if cls is tuple or cls is list:
        return cls, *[_get_argument_key(item, indices, tensors) for item in argument]
    if cls is float:
        return argument.hex()
    if cls is slice:
        bounds = argument.start, argument.stop, argument.step
        return cls, _get_argument_key(bounds, indices, tensors)
    var = argument._var if isinstance(argument, LazyTensor) else None
    if var is None or not var.is_static:
        raise _UncacheableArgumentError
    tensors.append(argument)
    return indices.setdefault(var, len(indices)), argument._scalar


def _add_template(key: Hashable, inputs: list[Var], result: Any, first_serial: int) -> None:
    """Cache the subgraph from `inputs` to `result`, if the call created all of it."""
    container_type = None if isinstance(result, LazyTensor) else type(result)
    tensors = result if container_type else [result]
    outputs = [tensor._var for tensor in tensors]
    operators = sort_topologically(outputs, stop=set(inputs))
    for op in operators:
        if op.serial < first_serial or (op.type in eager.LEAF_TYPES and op.type != eager.CONSTANT):
            return
    results = [(type(tensor), tensor._scalar) for tensor in tensors]
    _template_cache.add_entry(
        key,
        inputs,
        _CallTemplate(SubgraphTemplate(inputs, operators, outputs), results, container_type),
        outputs=[var for op in operators for var in op.outputs],
        # The function can read a small value without the accessors of `Var`, as in `x.item()`.
        read_inputs=set(filter(is_small, inputs)),
    )


def _instantiate_template(template: _CallTemplate, inputs: list[Var]) -> Any:
    tensors = []
    for (cls, is_scalar), var in zip(template.results, template.subgraph.instantiate(inputs)):
        tensors.append(object.__new__(cls))
        tensors[-1]._set_var(var, is_scalar)
    return template.container_type(tensors) if template.container_type else tensors[0]
