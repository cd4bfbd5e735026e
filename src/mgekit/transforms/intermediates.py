"""Access to the intermediate tensors of a model, for subgraph extraction and for inspection."""

from collections.abc import Sequence

from mgekit.errors import GraphError, InputError
from mgekit.graph import formatting
from mgekit.graph.model import Model
from mgekit.graph.nodes import Var
from mgekit.operators.core.tensors import WEIGHT_TYPES


def find_tensor(model: Model, label: str) -> Var:
    """The tensor whose name or id, such as `#7`, is `label`."""
    for var, tensor_id in formatting.assign_var_ids(model).items():
        if tensor_id == label:
            return var
    try:
        return model.var(label)
    except GraphError as error:
        hint = "the summary with operators=True lists the tensor names and ids"
        raise InputError(f"{error} ({hint})") from None


def extract_by_labels(model: Model, starts: Sequence[str], ends: Sequence[str]) -> Model:
    if not starts and not ends:
        return model
    from mgekit.transforms.edit import extract

    inputs, outputs = (
        [find_tensor(model, label) for label in labels] or None for labels in (starts, ends)
    )
    try:
        return extract(model, inputs=inputs, outputs=outputs)
    except GraphError as error:
        raise InputError(f"cannot extract the requested subgraph: {error}") from None


def list_intermediates(model: Model) -> list[Var]:
    """The inputs and all used tensors other than weights, in topological order."""
    used = {var for op in model.operators for var in op.inputs}.union(model.outputs)
    operators = (op for op in model.operators if op.type not in WEIGHT_TYPES)
    return [var for op in operators for var in op.outputs if var in used]


def expose_as_outputs(model: Model, variables: Sequence[Var]) -> Model:
    """Append `variables` to the outputs. The original ones stay, so the inputs are the same."""
    labels = formatting.assign_var_labels(model)
    names = [*model.output_names, *(labels[var] for var in variables)]
    return Model([*model.outputs, *variables], names=names)
