"""The names by which a report and `keep_float` refer to the layers of a normalized graph."""

from collections import Counter
from collections.abc import Mapping

from mgekit.errors import InputError
from mgekit.graph.formatting import assign_var_ids
from mgekit.graph.model import Model
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.rewrite import build_consumer_map, sort_topologically
from mgekit.transforms.quantization.quantizable_layers import FLOAT_ONLY_TYPES, QUANTIZABLE_TYPES


def label_layers(model: Model, mapping: Mapping[Var, Var]) -> dict[Operator, str]:
    """Label each layer of the graph that `mapping` maps `model` to.

    A label is the name of the layer's result or, if that is not unique and readable, its id in
    the summary of `model`.
    """
    operators = sort_topologically(mapping[var] for var in model.outputs)
    consumers = build_consumer_map(op for op in operators if op.type != "GetVarShape")
    ids = assign_var_ids(model)
    originals = {mapping[var]: var for var in reversed(ids) if var in mapping}
    name_counts = Counter(var.name for var in ids)
    labels: dict[Operator, str] = {}
    for op in operators:
        if op.type not in (*QUANTIZABLE_TYPES, *FLOAT_ONLY_TYPES):
            continue
        frontier = list(op.outputs)  # normalization may have added operators after the layer
        while (var := frontier.pop(0)) not in originals:
            frontier += [y for consumer in consumers.get(var, ()) for y in consumer.outputs]
        name = originals[var].name
        # MegEngine's automatic names contain whole expressions in parentheses.
        is_readable = name and name_counts[name] == 1 and not set(name) & set("(#")
        label = name if name and is_readable else ids[originals[var]]
        while label in labels.values():
            label += "'"
        labels[op] = label
    return labels


def find_layers(
    name: str, labels: Mapping[Operator, str], model: Model, mapping: Mapping[Var, Var]
) -> list[Operator]:
    """The layers that `name` selects: a label, an id, or a tensor, weight or operator name."""
    if labelled := [op for op, label in labels.items() if label == name]:
        return labelled
    frontier = [
        var
        for var, var_id in assign_var_ids(model).items()
        if name in (var.owner.name, var.name, var_id)
    ]
    frontier, candidates = frontier or [model.var(name)], []
    consumers = build_consumer_map(op for op in model.operators if op.type != "GetVarShape")
    live_operators = set(sort_topologically(mapping[var] for var in model.outputs))
    # Search downstream for a tensor that survived simplification, then upstream for a layer.
    for var in frontier:
        if var in mapping and mapping[var].owner in live_operators and not var.is_known:
            candidates.append(mapping[var].owner)
        else:
            frontier += [
                y for op in consumers.get(var, ()) for y in op.outputs if y not in frontier
            ]
    while candidates and labels.keys().isdisjoint(candidates):
        candidates = list({x.owner for op in candidates for x in op.inputs})
    if not candidates:
        raise InputError(f"keep_float= names {name!r}, which is not a layer and follows no layer")
    return [op for op in candidates if op in labels]
