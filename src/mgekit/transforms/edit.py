"""Edits of a whole model. Each returns a new `Model` that shares its weights with the original."""

import dataclasses
import functools
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mgekit.errors import GraphError
from mgekit.graph.model import Model
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.rewrite import rebuild_operator, rewrite, rewrite_into, sort_topologically
from mgekit.graph.shapes import require
from mgekit.graph.tensor import Tensor, validate_device
from mgekit.operators.control.bodies import transform_recursively
from mgekit.operators.core import tensors
from mgekit.operators.core.external import Payload

#: A variable, or its name.
type VarReference = Var | str
#: One or more variables. The keys of a dict are new names for them.
type VarReferences = VarReference | Sequence[VarReference] | Mapping[str, VarReference]
#: Maps a device that a file names to its replacement, or to None to keep it.
type DeviceMapper = Callable[[str], str | None] | Mapping[str, str]


class _VariableIndex:
    """Looks up the variables of one model in constant time."""

    def __init__(self, model: Model) -> None:
        require(isinstance(model, Model), f"model must be a Model, got {type(model).__name__}")
        self._model, self._operators = model, set(model.operators)
        self._by_name: dict[str | None, set[Var]] = {}
        for op in model.operators:
            for var in op.outputs:
                self._by_name.setdefault(var.name, set()).add(var)
        for name, var in zip(model.output_names, model.outputs):
            self._by_name.setdefault(name, set()).add(var)

    def __call__(self, reference: VarReference) -> Var:
        if isinstance(reference, str):
            matches = self._by_name.get(reference, ())
            return next(iter(matches)) if len(matches) == 1 else self._model.var(reference)
        require(
            isinstance(reference, Var), f"expected a Var or a name, got {type(reference).__name__}"
        )
        if reference.owner not in self._operators:
            raise GraphError(f"{reference!r} is not a variable of this model")
        return reference

    def find_with_names(self, references: VarReferences) -> list[tuple[str | None, Var]]:
        """Each variable, with its new name or the name by which it was referenced."""
        if isinstance(references, Mapping):
            return [(name, self(reference)) for name, reference in references.items()]
        reference_list = [references] if isinstance(references, Var | str) else references
        return [
            (reference if isinstance(reference, str) else None, self(reference))
            for reference in reference_list
        ]


def replace(model: Model, replacements: Mapping[Any, Any]) -> Model:
    """Return the model with some variables, operators or weights replaced.

    A replacement may be built on what it replaces, as in `{x: x * 2}`.

    Args:
        model: The original model. It is not modified.
        replacements: A key is a variable or its name, and its value is a variable, a name or an
            array. A key may also be an operator, with an operator or a list of variables.
    """
    find_variable = _VariableIndex(model)
    require(
        isinstance(replacements, Mapping),
        f"replacements must be a dict from old to new, got {type(replacements).__name__}",
    )
    substitutes: dict[Var, Var] = {}
    for key, value in replacements.items():
        for reference, new in _expand_replacement(key, value):
            old = find_variable(reference)
            if old in substitutes:
                raise GraphError(f"replacements lists {old!r} twice")
            substitutes[old] = (
                find_variable(new) if isinstance(new, str) else _to_replacement_var(old, new)
            )

    # A replacement receives the edits upstream of it, but the variables that it references are
    # not substituted within it. This allows wrapping a variable, or swapping two.
    copies: dict[Var, Var] = {}
    unreplaced, live_operators = (
        ChainMap[Var, Var]({}, copies),
        _find_live_operators(model, substitutes),
    )

    def copy_operator(op: Operator, inputs: Sequence[Var]) -> dict[Var, Var]:
        changes = rebuild_operator(op, inputs) if op in live_operators else {}
        copies.update(changes)
        for old in op.outputs:
            if old in substitutes:
                rewrite_into(unreplaced, sort_topologically([substitutes[old]], stop=unreplaced))
                changes[old] = unreplaced[substitutes[old]]
        return changes

    return model.apply_mapping(rewrite(model.outputs, copy=copy_operator))


def _expand_replacement(key: Any, value: Any) -> list[tuple[VarReference, Any]]:
    if not isinstance(key, Operator):
        return [(key, value.output if isinstance(value, Operator) else value)]
    values = value.outputs if isinstance(value, Operator) else value
    values = values if isinstance(values, list | tuple) else [values]
    require(
        len(values) == len(key.outputs),
        f"{key!r} has {len(key.outputs)} outputs, got {len(values)} replacements",
    )
    return list(zip(key.outputs, values))


def _to_replacement_var(old: Var, new: Any) -> Var:
    """An array gets the dtype and the name of `old`, and a parameter remains a parameter."""
    if isinstance(new, Var):
        return new
    weight = tensors.constant(new, old.dtype).owner
    if old.owner.type in tensors.WEIGHT_TYPES and old.owner.type != weight.type:
        stored = old.owner.tensors[old.index]
        tensor = dataclasses.replace(weight.tensors[0], name=stored.name, device=stored.device)
        return Operator("SharedDeviceTensor", data=(tensor,), names=[old.name]).output
    return weight.copy(names=[old.name]).output


def _find_live_operators(model: Model, substitutes: Mapping[Var, Var]) -> set[Operator]:
    """The operators that remain after the edit. The others need not accept the new shapes."""
    original_operators, live_operators = set(model.operators), set()
    stack = [substitutes.get(var, var) for var in model.outputs]
    while stack:
        op = stack.pop().owner
        if op not in live_operators:
            live_operators.add(op)
            stack += (
                [substitutes.get(var, var) for var in op.inputs]
                if op in original_operators
                else op.inputs
            )
    return live_operators


def extract(
    model: Model, *, inputs: VarReferences | None = None, outputs: VarReferences | None = None
) -> Model:
    """Return the subgraph between some variables as a model.

    Args:
        model: The original model. It is not modified.
        inputs: Variables or names that become inputs. The model's own inputs remain if they are
            still used. In a dict, the keys are the new names.
        outputs: Variables or names that replace the model's outputs, or such a dict.
    """
    find_variable = _VariableIndex(model)
    named_outputs = (
        list(zip(model.raw_output_names, model.outputs))
        if outputs is None
        else find_variable.find_with_names(outputs)
    )
    named_inputs = [] if inputs is None else find_variable.find_with_names(inputs)
    original_names = dict(zip(model.outputs[::-1], model.raw_output_names[::-1]))
    used_names = {var.name for var in model.inputs}

    substitutions: dict[Var, Var] = {}
    last_serial = -1
    for position, (name, var) in enumerate(named_inputs):
        require(var not in substitutions, f"{var!r} is listed twice among the inputs")
        if name is None:
            name = var.name or original_names.get(var) or f"input{position}"
            while name in used_names and not var.owner.rules.is_input:
                name = f"{name}_{position}"
        used_names.add(name)
        # Inputs are ordered by creation, so one that is out of order is recreated.
        if var.owner.rules.is_input and var.name == name and var.owner.serial > last_serial:
            substitutions[var] = var
        else:
            default = var.owner.tensors[0].array if var.owner.rules.is_input else None
            substitutions[var] = tensors.input(name, var.dtype, var.optional_dims, default)
        last_serial = substitutions[var].owner.serial

    mapping = rewrite([var for _, var in named_outputs], substitutions)
    new_names = [name or original_names.get(var) or var.name for name, var in named_outputs]
    result = model.replace_outputs([mapping[var] for _, var in named_outputs], new_names)
    if unused := set(substitutions.values()).difference(result.inputs):
        names = ", ".join(sorted(repr(var.name) for var in unused))
        raise GraphError(f"the outputs {list(result.output_names)} do not depend on {names}")
    return result


def rename(model: Model, names: Mapping[VarReference, str]) -> Model:
    """Return the model with new names for some inputs, outputs, weights or other variables.

    Args:
        model: The original model. It is not modified.
        names: Maps a variable, or its current name, to its new name.
    """
    find_variable = _VariableIndex(model)
    require(
        isinstance(names, Mapping),
        f"names must be a dict from old to new, got {type(names).__name__}",
    )
    output_names = list(model.raw_output_names)
    renamed: dict[Var, str] = {}
    for reference, name in names.items():
        require(
            isinstance(name, str) and name,
            f"the new name of {reference!r} must be a non-empty str, got {name!r}",
        )
        var = find_variable(reference)
        for position, pair in enumerate(zip(model.outputs, model.output_names)):
            if reference in pair:
                output_names[position] = name
        if reference is var or reference == var.name:
            renamed[var] = name
    for name in set(names.values()):
        require(output_names.count(name) <= 1, f"two outputs would be named {name!r}")

    def copy_operator(op: Operator, inputs: Sequence[Var]) -> dict[Var, Var]:
        if renamed.keys().isdisjoint(op.outputs):
            return rebuild_operator(op, inputs)
        data = op.data
        if op.tensors and op.type != "ImmutableTensor":
            pairs = zip(op.outputs, op.tensors)
            data = tuple(dataclasses.replace(t, name=renamed.get(v, t.name)) for v, t in pairs)
        new_names = [renamed.get(var, var.name) for var in op.outputs]
        return dict(zip(op.outputs, op.copy(inputs, data=data, names=new_names).outputs))

    mapping = rewrite(model.outputs, copy=copy_operator)
    return model.replace_outputs([mapping[var] for var in model.outputs], output_names)


def join(
    first: Model, second: Model, links: Mapping[VarReference, VarReference] | None = None
) -> Model:
    """Return one model in which `first` feeds `second`.

    Args:
        first: The model that runs first.
        second: The model whose outputs the result has.
        links: Maps inputs of `second` to variables of `first`. By default, outputs connect to the
            inputs with the same name or, if there are none, with the same index.
    """
    source, target = _VariableIndex(first), _VariableIndex(second)
    if links is not None:
        pairs = {target(old): source(new) for old, new in links.items()}
    else:
        outputs = dict(zip(first.output_names, first.outputs))
        pairs = {var: outputs[var.name] for var in second.inputs if var.name in outputs}
        if not pairs and len(first.outputs) == len(second.inputs):
            pairs = dict(zip(second.inputs, first.outputs))
    require(
        pairs,
        f"links= is required, since the outputs {list(first.output_names)} do not match "
        f"the inputs {[var.name for var in second.inputs]}",
    )
    for old, new in pairs.items():
        ranks = {len(var.shape) for var in (old, new) if var.shape is not None}
        require(
            old.dtype == new.dtype and len(ranks) <= 1,
            f"{new!r} cannot feed {old!r}: they must have the same dtype and rank",
        )
    return second.apply_mapping(rewrite(second.outputs, pairs))


def remap_devices(model: Model, mapper: DeviceMapper) -> Model:
    """Return the model on other devices. In a dict, "gpu0" also matches streams, as "gpu0:1"."""
    require(
        callable(mapper) or isinstance(mapper, Mapping),
        f"the device mapper must be a function or a dict, got {type(mapper).__name__}",
    )

    @functools.cache
    def map_device(device: str) -> str:
        if callable(mapper):
            new = mapper(device) if device else None
        else:
            new = mapper.get(device, mapper.get(device.partition(":")[0]))
        return device if new in (None, device) else validate_device(new)

    def move_tensors(stored_tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(dataclasses.replace(x, device=map_device(x.device)) for x in stored_tensors)

    def copy_operator(op: Operator, inputs: Sequence[Var]) -> dict[Var, Var]:
        data = move_tensors(op.tensors) if op.tensors else op.data
        if isinstance(data, Payload):
            data = dataclasses.replace(data, tensors=move_tensors(data.tensors))
        if data is op.data and not op.config.devices:
            return rebuild_operator(op, inputs)
        config = dataclasses.replace(op.config, devices=tuple(map(map_device, op.config.devices)))
        return dict(zip(op.outputs, op.copy(inputs, data=data, config=config).outputs))

    def rewrite_subgraph(outputs: Sequence[Var]) -> list[Var]:
        return list(map(rewrite(outputs, copy=copy_operator).__getitem__, outputs))

    return model.apply_mapping(
        dict(zip(model.outputs, transform_recursively(model.outputs, rewrite_subgraph))),
        is_edit=False,
    )
