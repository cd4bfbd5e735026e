"""Graph traversal and rewriting. No function here recurses over a graph's depth."""

from collections.abc import (
    Callable,
    Container,
    Iterable,
    Iterator,
    Mapping,
    MutableMapping,
    Sequence,
)
from dataclasses import replace
from operator import attrgetter

from mgekit.errors import GraphError
from mgekit.graph.nodes import Operator, Var, serials
from mgekit.graph.registry import as_list
from mgekit.graph.shapes import require
from mgekit.graph.tensor import validate_device
from mgekit.graph.validation import call_rule, check_size

#: Returns the replacements for the outputs of one operator, or None to keep them.
type Visitor = Callable[[Operator], Var | list[Var] | None]
#: Copies an operator onto new inputs, and returns the mapping from old outputs to new ones.
type Copier = Callable[[Operator, Sequence[Var]], Mapping[Var, Var]]


def sort_topologically(
    outputs: Iterable[Var], stop: Container[Var] = (), since: int = 0
) -> list[Operator]:
    """The operators that `outputs` depend on, in topological order.

    The traversal stops at the variables in `stop`, and at operators with a serial below `since`.
    """
    seen: dict[Operator, None] = {}  # in nearly reverse topological order, which sorts quickly
    stack = list(outputs)
    while stack:
        var = stack.pop()
        op = var.owner
        if op not in seen and op.serial >= since and var not in stop:
            seen[op] = None
            stack += op.inputs
    return sorted(seen, key=attrgetter("serial"))


def walk_operators(operators: Iterable[Operator]) -> Iterator[Operator]:
    """Yield each operator, followed by those of its subgraph, such as the body of a Loop."""
    for op in operators:
        yield op
        if (
            op.data is not None
            and not op.rules.holds_tensors
            and (subgraph_operators := op.rules.get_subgraph_operators(op))
        ):
            yield from walk_operators(subgraph_operators)


def build_consumer_map(operators: Iterable[Operator]) -> dict[Var, list[Operator]]:
    """Map each used variable to its consumers, with one entry for each use."""
    consumers: dict[Var, list[Operator]] = {}
    for op in operators:
        for var in op.inputs:
            consumers.setdefault(var, []).append(op)
    return consumers


def shallow_copy(
    operator: Operator, inputs: Sequence[Var], *, name: str | None = None, device: str | None = None
) -> dict[Var, Var]:
    """Rebuild one operator on new inputs, sharing its weights.

    Args:
        operator: The operator to copy.
        inputs: The new inputs, as many as `operator` has.
        name: A new name for the copy. It also names the copy's output, if it has only one.
        device: A new device for the copy and its tensors, such as "cpu0".

    Returns:
        The map from its outputs, and from the variables of a loop's body, to the new ones.
    """
    if len(inputs) != len(operator.inputs):
        raise GraphError(f"{operator!r} requires {len(operator.inputs)} inputs, got {len(inputs)}")
    data, mapping = operator.rules.copy_data(operator, inputs)
    config, names = operator.config, operator.names
    if name is not None:
        require(isinstance(name, str) and name, f"name must be a non-empty str, got {name!r}")
        config, names = replace(config, name=name), (name,) if len(operator.outputs) == 1 else names
        if len(operator.tensors) == 1 and data[0].name is not None:
            data = (replace(data[0], name=name),)
    if device is not None:
        config = replace(config, devices=(validate_device(device),))
        data = (
            tuple(replace(tensor, device=device) for tensor in data) if operator.tensors else data
        )
    copy = operator.copy(inputs, data=data, config=config, names=names)
    mapping.update(zip(operator.outputs, copy.outputs))
    return mapping


def rebuild_operator(op: Operator, inputs: Sequence[Var]) -> dict[Var, Var]:
    """`shallow_copy`, or the identity mapping if `op` already has these inputs."""
    if tuple(inputs) == op.inputs:
        return dict(zip(op.outputs, op.outputs))
    return shallow_copy(op, inputs)


def rewrite_outputs(
    outputs: Sequence[Var],
    substitutions: Mapping[Var, Var] | None = None,
    visit: Visitor | None = None,
) -> list[Var]:
    """Apply `rewrite`, and return the new variable for each of `outputs`."""
    mapping = rewrite(outputs, substitutions, visit)
    return [mapping[var] for var in outputs]


def rewrite(
    outputs: Iterable[Var],
    substitutions: Mapping[Var, Var] | None = None,
    visit: Visitor | None = None,
    on_replace: Callable[[Var, Var], None]
    | None = None,  # called with (old, new) for each variable
    copy: Copier = rebuild_operator,
) -> dict[Var, Var]:
    """Rebuild the graph upstream of `outputs`, and return the mapping from old variables to new.

    An operator is copied if one of its inputs changed, and then passed to `visit`. The operators
    that `visit` creates are visited too, so it must reach a fixed point. The graph upstream of a
    substituted variable is not traversed. `copy(old, new_inputs)` performs the copy, for a pass
    that needs the original operator.
    """
    mapping = dict(substitutions or {})
    rewrite_into(mapping, sort_topologically(outputs, stop=mapping), visit, on_replace, copy)
    return mapping


def rewrite_into(
    mapping: MutableMapping[Var, Var],
    operators: Iterable[Operator],
    visit: Visitor | None = None,
    on_replace: Callable[[Var, Var], None] | None = None,
    copy: Copier = rebuild_operator,
) -> None:
    """Continue a `rewrite` over `operators`, which are in topological order."""
    for old in operators:
        changes = copy(old, [mapping.get(var, var) for var in old.inputs])
        if visit is not None:
            visited = _apply_visitor(changes[old.outputs[0]].owner, visit)
            changes = {**changes, **dict(zip(old.outputs, visited))}
        for var, new in changes.items():
            mapping.setdefault(var, new)
            if on_replace is not None:
                on_replace(var, new)


def _apply_visitor(op: Operator, visit: Visitor) -> Sequence[Var]:
    since = next(serials)
    result = visit(op)
    if result is None or result is NotImplemented:
        return op.outputs
    results = as_list(result)
    if len(results) != len(op.outputs):
        raise GraphError(f"{op!r} has {len(op.outputs)} outputs, got {len(results)} replacements")
    mapping: dict[Var, Var] = {}
    rewrite_into(mapping, sort_topologically(results, since=since), visit)
    return [mapping.get(var, var) for var in results]


def decompose_operator(op: Operator) -> list[Var] | None:
    """Build the outputs of `op` from other operators. None if it has no decomposition."""
    if not op.rules.has_rule("decompose"):
        return None
    check_size(op)
    result = call_rule(op.rules.decompose, op, *op.inputs)
    if result is NotImplemented:
        return None
    results = as_list(result)
    for old, new in zip(op.outputs, results, strict=True):
        if new.dtype != old.dtype:
            raise GraphError(f"the decomposition of {op!r} returned {new!r}, expected {old!r}")
    return results
