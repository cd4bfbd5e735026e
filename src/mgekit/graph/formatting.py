"""Formatting of models for messages and reports. Names come from files and are untrusted."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from mgekit._param import Param
from mgekit.graph.model import Model
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.rewrite import walk_operators


def escape_unprintable(text: object) -> str:
    """Return `text` as one line, with every non-printable character escaped."""
    line = str(text)
    if line.isprintable():
        return line
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)


def truncate_text(text: object, length: int = 60) -> str:
    """Elide the middle of `text`, since MegEngine's generated names differ at both ends."""
    line = escape_unprintable(text)
    half = (length - 3) // 2
    return line if len(line) <= length else f"{line[:half]}...{line[-half:]}"


def format_shape(shape: Sequence[Any] | None) -> str:
    if shape is None:
        return "[...]"
    return f"[{','.join('?' if dim is None else str(dim) for dim in shape)}]"


def format_byte_size(size: float) -> str:
    for unit, unit_bytes in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= unit_bytes:
            return f"{size / unit_bytes:,.1f} {unit}"
    return f"{size:.0f} bytes"


def pluralize(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_operator_type(op: Operator) -> str:
    """The operator type, followed by the mode for types that cover many operations."""
    if op.params and op.type.endswith(("Elemwise", "MultiType", "Pooling", "Reduce")):
        return f"{op.type} {getattr(op.param, 'mode', '')}".strip()
    return op.type


def assign_var_ids(model: Model) -> dict[Var, str]:
    """An id for each variable: `#7` is output 0 of operator 7, and `#7.1` is its output 1."""
    return {
        var: f"#{index}.{var.index}" if var.index else f"#{index}"
        for index, op in enumerate(model.operators)
        for var in op.outputs
    }


def find_main_outputs(model: Model) -> dict[Operator, Var]:
    """Each operator's largest used output. It need not be the first: BatchNorm's is the last."""
    used = {var for op in model.operators for var in op.inputs}.union(model.outputs)

    def get_priority(var: Var) -> tuple[bool, int]:
        return var in used, math.prod(dim or 1 for dim in var.shape or ())

    return {op: max(op.outputs, key=get_priority) for op in model.operators}


def assign_var_labels(model: Model) -> dict[Var, str]:
    """A unique label for each variable: its name if that is unique, or else its id."""
    ids = assign_var_ids(model)
    names = dict(zip(model.outputs, model.output_names)) | {v: v.name for v in model.inputs}
    name_hints = {var: names.get(var) or var.name for var in ids}
    use_counts = Counter([*name_hints.values(), *ids.values()])
    return {
        var: name_hint if name_hint and use_counts[name_hint] == 1 else ids[var]
        for var, name_hint in name_hints.items()
    }


def describe_var(model: Model, var: Var) -> str:
    """Format `var` for a message, with the id that the model's summary assigns to it."""
    label, var_id = assign_var_labels(model)[var], assign_var_ids(model)[var]
    if label == var_id:
        return f"{var_id} ({format_operator_type(var.owner)})"
    return f"'{truncate_text(label)}' ({var_id}, {format_operator_type(var.owner)})"


def count_subgraph_operator_types(operators: Iterable[Operator]) -> dict[str, int]:
    """The number of operators of each type in the subgraphs of `operators`."""
    types = (nested.type for op in operators for nested in walk_operators([op]) if nested is not op)
    return dict(Counter(types).most_common())


def params_to_json(op: Operator) -> dict[str, Any]:
    """The fields of the params of `op` as JSON values. A repeated name gets its param's index."""
    fields: dict[str, Any] = {}
    for index, param in enumerate(op.params):
        for name, value in (vars(param) if isinstance(param, Param) else {}).items():
            fields[f"{name}.{index}" if name in fields else name] = _convert_param_field(value)
    return fields


def _convert_param_field(value: Any) -> Any:
    if isinstance(value, Param):
        return {name: _convert_param_field(field) for name, field in vars(value).items()}
    if isinstance(value, tuple | bytes):
        return [_convert_param_field(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
