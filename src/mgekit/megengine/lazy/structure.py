"""Keys and templates of graphs, for the caches that outlive the operators of one iteration."""

from collections.abc import Container, Hashable, Sequence
from typing import Any

from mgekit.graph.inference_cache import get_output_types
from mgekit.graph.nodes import Operator, Var, create_inferred_outputs


def build_structure_key(
    operators: Sequence[Operator], outputs: Sequence[Var], excluded: Container[Var] = ()
) -> tuple[list[Var], Hashable]:
    """Return the inputs of a subgraph in order of first use, and a key that omits their types.

    A variable in `excluded` counts as an input even if one of `operators` produces it.
    """
    var_ids: dict[Var, int] = {}  # negative for inputs
    inputs: list[Var] = []

    def add_input(var: Var) -> int:
        inputs.append(var)
        var_ids[var] = -len(inputs)
        return var_ids[var]

    items: list[Hashable] = []
    last_id, get_id = 0, var_ids.get
    for op in operators:
        items += op.type, op.params, op.config.output_dtype, op.data
        items += [get_id(var) or add_input(var) for var in op.inputs]
        for var in op.outputs:
            last_id += 1
            if var not in excluded:
                var_ids[var] = last_id
    items.append(tuple([get_id(var) or add_input(var) for var in outputs]))
    return inputs, tuple(items)


class SubgraphTemplate:
    """Operators that can be created again on equivalent inputs, without builders or inference."""

    def __init__(
        self, inputs: Sequence[Var], operators: Sequence[Operator], outputs: Sequence[Var]
    ) -> None:
        indices = {var: index for index, var in enumerate(inputs)}
        #: Each operator's type, input indices, and other arguments of `create_inferred_outputs`.
        self._operators: list[tuple[str, list[int], tuple[Any, ...]]] = []
        for op in operators:
            names = op.names or (None,) * len(op.outputs)
            arguments = op.params, op.data, op.config, names, get_output_types(op)
            self._operators.append((op.type, [indices[var] for var in op.inputs], arguments))
            indices |= {var: len(indices) + var.index for var in op.outputs}
        self._output_indices = [indices[var] for var in outputs]

    def instantiate(self, inputs: Sequence[Var]) -> list[Var]:
        """Create the operators on `inputs`, and return the outputs."""
        variables = list(inputs)
        for op_type, input_indices, arguments in self._operators:
            operands = tuple([variables[index] for index in input_indices])
            variables += create_inferred_outputs(op_type, operands, *arguments)
        return [variables[index] for index in self._output_indices]
