"""Matches the tensors of two models by graph structure, without running either."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from mgekit.dtypes import Array
from mgekit.formats.mge.wire.records import UnknownParam
from mgekit.graph import formatting
from mgekit.graph.formatting import params_to_json
from mgekit.graph.model import Model
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.rewrite import sort_topologically
from mgekit.operators.control.bodies import Body
from mgekit.operators.core.external import Payload
from mgekit.operators.core.tensors import WEIGHT_TYPES
from mgekit.params import ExecutionPolicy
from mgekit.verification import metrics

#: Params that `_describe_difference` compares by their bytes, or that only select an algorithm.
_IGNORED_PARAM_TYPES = (UnknownParam, ExecutionPolicy)


@dataclass
class GraphMatch:
    """The structural correspondence between the variables of two models. Names are ignored."""

    pairs: dict[Var, Var] = field(default_factory=dict)
    #: An ordered set.
    weight_pairs: dict[tuple[Var, Var], None] = field(default_factory=dict)
    #: For a variable of the first model, how the producer of its counterpart differs.
    differences: dict[Var, str] = field(default_factory=dict)
    #: False if an operator has data that cannot be compared statically.
    is_conclusive: bool = True


def match_graphs(first: Model, second: Model) -> GraphMatch:
    """Traverse both graphs from their outputs, for as long as their operators match."""
    match = GraphMatch()
    stack = list(zip(first.outputs, second.outputs))
    visited: set[tuple[Operator, Operator]] = set()
    # Two operators may correspond to one only if that one is pure.
    impure_matches: dict[Operator, Operator] = {}
    while stack:
        a, b = stack.pop()
        if a.owner.type in WEIGHT_TYPES and b.owner.type in WEIGHT_TYPES:
            match.weight_pairs[a, b] = None
        elif a in match.pairs:
            if match.pairs[a] is not b:
                match.differences.setdefault(a, "corresponds to two tensors of the second model")
        else:
            match.pairs[a] = b
            if difference := _describe_difference(a, b):
                match.differences[a] = difference
            x, y = a.owner, b.owner
            if not y.rules.pure and impure_matches.setdefault(y, x) is not x:
                match.is_conclusive = False
            if (x, y) not in visited and x.type == y.type and len(x.inputs) == len(y.inputs):
                visited.add((x, y))
                stack += zip(x.inputs, y.inputs)
                if (
                    isinstance(x.data, Body)
                    and isinstance(y.data, Body)
                    and _has_same_signature(x.data, y.data)
                ):
                    match.pairs |= zip(
                        (*x.data.inputs, x.data.counter), (*y.data.inputs, y.data.counter)
                    )
                    stack += zip(x.data.outputs, y.data.outputs)
                elif not x.rules.is_input and not _has_same_data(x, y):
                    match.is_conclusive = False
    return match


def _describe_difference(a: Var, b: Var) -> str:
    """Describe how the producers of `a` and `b` differ, or return an empty string."""
    x, y = a.owner, b.owner
    if formatting.format_operator_type(x) != formatting.format_operator_type(y):
        return f"{formatting.format_operator_type(x)} vs {formatting.format_operator_type(y)}"
    if len(x.inputs) != len(y.inputs):
        return f"{formatting.pluralize(len(x.inputs), 'input')} vs {len(y.inputs)}"
    if a.index != b.index:
        return f"operator output {a.index} vs {b.index}"
    if x.rules.is_input and (a.name, a.dtype, a.shape) != (b.name, b.dtype, b.shape):
        return f"input {a!r} vs {b!r}"
    if x.rules.is_input:
        has_same_default = _is_same_array(x.tensors[0].array, y.tensors[0].array)
        return "" if has_same_default else "the default values differ"
    if x.params != y.params:
        x_fields, y_fields = params_to_json(x), params_to_json(y)
        changed = [key for key in x_fields if key in y_fields and x_fields[key] != y_fields[key]]
        if changed:
            return ", ".join(f"{key} {x_fields[key]} vs {y_fields[key]}" for key in changed)
        if any(isinstance(param, UnknownParam) for param in (*x.params, *y.params)):
            x_raw, y_raw = ([getattr(p, "fields", None) for p in op.params] for op in (x, y))
            return "" if x_raw == y_raw else "params of an unknown type differ"
    if a.dtype != b.dtype and all(p.dtype == q.dtype for p, q in zip(x.inputs, y.inputs)):
        return f"{a.dtype} vs {b.dtype}"
    return ""


def _has_same_signature(a: Body, b: Body) -> bool:
    return (a.states, a.modes, len(a.outputs)) == (b.states, b.modes, len(b.outputs))


def _has_same_data(x: Operator, y: Operator) -> bool:
    """Whether the params and the opaque data of `x` and `y` are known to be equal."""
    x_params, y_params = (
        [param for param in op.params if not isinstance(param, _IGNORED_PARAM_TYPES)]
        for op in (x, y)
    )
    if x_params != y_params:
        return False
    if isinstance(x.data, Payload) and isinstance(y.data, Payload):
        x_blobs, y_blobs = ([bytes(blob) for blob in data.blobs] for data in (x.data, y.data))
        if x_blobs != y_blobs or len(x.data.tensors) != len(y.data.tensors):
            return False
        return all(_is_same_array(a.array, b.array) for a, b in zip(x.data.tensors, y.data.tensors))
    return x.data is None and y.data is None


def _is_same_array(a: Array | None, b: Array | None) -> bool:
    if a is None or b is None:
        return a is b
    return a.shape == b.shape and (np.array_equal(a, b) or a.tobytes() == b.tobytes())


def match_by_name(first: Model, second: Model) -> dict[Var, Var]:
    """Pair the variables that have the same unique name, dtype and shape."""

    def index_by_name(model: Model) -> dict[str | None, Var]:
        variables = [var for op in model.operators for var in op.outputs if var.name]
        name_counts = Counter(var.name for var in variables)
        return {var.name: var for var in variables if name_counts[var.name] == 1}

    first_vars, second_vars = index_by_name(first), index_by_name(second)
    pairs = ((a, second_vars[name]) for name, a in first_vars.items() if name in second_vars)
    return {a: b for a, b in pairs if (a.dtype, a.shape) == (b.dtype, b.shape)}


def match_variables(first: Model, second: Model) -> dict[Var, Var]:
    """Map as many variables of `first` as possible to their counterparts in `second`.

    Upstream of a structural difference, names are more reliable than graph positions.
    """
    match = match_graphs(first, second)
    upstream = sort_topologically(var for a in match.differences for var in a.owner.inputs)
    unreliable = {var for op in upstream for var in op.outputs}.union(match.differences)
    name_matches = match_by_name(first, second)
    return name_matches | {
        a: b
        for a, b in match.pairs.items()
        if a not in unreliable or (a not in name_matches and a.shape == b.shape)
    }


def find_changed_weights(pairs: Sequence[tuple[Var, Var]]) -> dict[Var, str]:
    """Describe the difference of each pair of weights that is not equal."""
    differences = {}
    for a, b in pairs:
        expected, actual = a.value, b.value
        assert expected is not None and actual is not None
        if a.dtype != b.dtype:
            differences[a] = f"{a.dtype} vs {b.dtype}"
        elif not _is_same_array(expected, actual):
            error = metrics.compute_error_stats(expected, actual)
            differences[a] = error.mismatch or (
                f"{np.count_nonzero(expected != actual):,} of {expected.size:,} values, "
                f"by up to {error.max_abs_error:.3g}"
            )
    return differences


def are_identical(first: Model, second: Model) -> bool:
    """Whether two models have the same structure and weights, and so the same outputs."""
    match = match_graphs(first, second)
    return (
        len(first.outputs) == len(second.outputs)
        and not match.differences
        and match.is_conclusive
        and not find_changed_weights(list(match.weight_pairs))
    )
