"""Assignment of the variable names that a file stores.

MegEngine identifies an output only by its variable's name, and requires a name for every variable
or for none. A file may therefore contain placeholders, and its extension stores the original names.
"""

from collections.abc import Collection, Hashable, Mapping

from mgekit.formats.mge.codec.loader import get_implied_name
from mgekit.formats.mge.wire.records import Dump, Record
from mgekit.formats.mge.wire.schema import TYPES
from mgekit.graph.model import Model
from mgekit.graph.nodes import Var
from mgekit.params import Empty

#: MegEngine collapses a chain of Identity operators, and VirtualDep rejects an empty tensor.
_FORWARDER = "Copy"


def name_variables(
    dump: Dump, model: Model, var_ids: Mapping[Var, int], level: int, merged: Mapping[Var, Hashable]
) -> None:
    """Fill in the outputs and names of `dump`, whose records are those of `model.operators`.

    `level` is keep_var_name. MegEngine merges the variables that have equal values in `merged`.
    """
    dump.outputs = [var_ids[var] for var in model.outputs]
    is_v2, requested = dump.container == "v2", model.raw_output_names
    implied = tuple(map(get_implied_name, model.outputs))
    if level == 0 or (
        requested == implied and all(var.name == get_implied_name(var) for var in var_ids)
    ):
        level, requested = 0, implied
    keeps_all = level >= (1 if is_v2 else 2)
    is_complete = keeps_all and (is_v2 or all(var.name for var in var_ids))
    output_names, forwarded = _assign_output_names(model, merged) if level else ({}, {})
    stored: dict[Var, str] = {}
    output_producers = {var.owner for var in model.outputs}
    names = dump.records.names
    for index, op in enumerate(model.operators):
        if is_complete and op.names and all(op.names) and op not in output_producers:
            names[index] = op.names
            continue
        has_explicit_name = keeps_all and any(
            var.name != get_implied_name(var) for var in op.outputs
        )
        if (
            is_complete
            or has_explicit_name
            or names[index]
            or any(var in output_names for var in op.outputs)
        ):
            for var in op.outputs:
                original_name = var.name if keeps_all else None
                stored[var] = output_names.get(var) or original_name or f"var{var_ids[var]}"
                # An input's variable is always named after its tensor.
                if not op.rules.is_input and stored[var] not in (
                    original_name,
                    var.name if level else None,
                ):
                    dump.extension.own_names[var_ids[var]] = original_name
            names[index] = [stored[var] for var in op.outputs]
    visible = [stored.get(var, name) for var, name in zip(model.outputs, implied)]
    type_id, version, spelling = TYPES[_FORWARDER].written[dump.container]
    last: dict[Hashable, int] = {}
    for (var, name), indices in forwarded.items():
        # The copies of one variable form a chain, since identical ones would be merged too.
        chain, var_id = merged.get(var, var), len(var_ids) + len(dump.extension.forwarded)
        inputs, last[chain] = [last.get(chain, var_ids[var])], var_id
        dump.records.append(Record(type_id, version, spelling, inputs, [Empty()], names=[name]))
        dump.output_counts.append(1)
        dump.shapes.append(None)
        dump.extension.forwarded.append(var_ids[var])
        for output_index in indices:
            dump.outputs[output_index], visible[output_index] = var_id, name
    if tuple(visible) != requested:
        dump.extension.output_names = list(requested)
    if (
        level
        and is_v2
        and any(v.name not in (None, name) for v, name in zip(model.outputs, visible))
    ):
        dump.aliases = [name or "" for name in visible]


def _assign_output_names(
    model: Model, merged: Collection[Var]
) -> tuple[dict[Var, str], dict[tuple[Var, str], list[int]]]:
    """Return the name of each output variable, and the outputs that need a forwarding copy."""
    output_names: dict[Var, str] = {}
    forwarded: dict[tuple[Var, str], list[int]] = {}
    owners: dict[str, Var] = {}
    for output_index, (var, requested) in enumerate(zip(model.outputs, model.raw_output_names)):
        unique = model.output_names[output_index]
        name = requested or output_names.get(var) or unique
        if owners.setdefault(name, var) is not var:
            name = unique  # MegEngine would keep only one of two outputs with the same name
        if var in merged or output_names.setdefault(var, name) != name:
            forwarded.setdefault((var, name), []).append(output_index)
    return output_names, forwarded
