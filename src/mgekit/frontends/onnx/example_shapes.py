"""Search for example values of the symbolic dimensions.

A `.mge` file stores an example shape for each input, at which MegEngine validates the graph.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mgekit.errors import GraphError, InputError, UnsupportedError
from mgekit.graph.model import Model
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.rewrite import rewrite
from mgekit.graph.shapes import Dim, Symbol
from mgekit.operators.core.tensors import resize_input

_COMMON_DIMS = (
    32,
    64,
    128,
    224,
    256,
    384,
    512,
    640,
    96,
    112,
    160,
    192,
    240,
    288,
    299,
    320,
    416,
    448,
)

_DimBindings = dict[Dim, int]


@dataclass
class _ShapeProbe:
    bindings: _DimBindings
    accepted_count: int = 0  # the number of operators that accepted these dimensions
    outcome: Model | GraphError | None = None


def assign_example_shapes(
    model: Model, inputs: Mapping[str, Var], shapes: Mapping[str, Sequence[int]]
) -> Model:
    """Return `model` at valid example shapes. `shapes` has the caller's, for some `inputs`."""
    provided = _bind_provided_shapes(inputs, shapes)
    defaults: _DimBindings = {
        dim: 1 if axis == 0 and var.ndim > 1 else 224 if var.ndim == 4 and axis > 1 else 16
        for var in reversed(model.inputs)
        for axis, dim in enumerate(var.dims)
        if isinstance(dim, Symbol) and dim not in provided
    }
    best = first = _probe_bindings(model, {**provided, **defaults})
    # Hill climbing: keep each single change after which more operators accept their inputs.
    budget, improved = 5000 + 100 * len(model.operators), True  # in operators rebuilt
    while improved and not isinstance(best.outcome, Model):
        improved = False
        for change in _generate_candidates(model, defaults):
            probe = _probe_bindings(model, {**best.bindings, **change})
            budget -= probe.accepted_count + 1
            if probe.accepted_count > best.accepted_count:
                best, improved = probe, True
            if improved or budget < 0:
                break
    if isinstance(best.outcome, Model):
        return best.outcome
    if not defaults:
        raise InputError(
            f"the model is invalid at the input shapes {dict(shapes)}: {first.outcome}"
        )
    raise UnsupportedError(
        "found no input shapes at which the model is valid; pass example shapes in shapes=: "
        f"{best.outcome}"
    )


def _bind_provided_shapes(
    inputs: Mapping[str, Var], shapes: Mapping[str, Sequence[int]]
) -> _DimBindings:
    bindings: _DimBindings = {}
    for name, shape in shapes.items():
        if name not in inputs:
            raise InputError(f"the model has no input {name!r}; expected one of {list(inputs)}")
        dims, example = inputs[name].dims, tuple(shape) or (1,)
        is_compatible = len(dims) == len(example) and all(
            isinstance(value, int | np.integer)
            and value >= 0
            and value == (dim if isinstance(dim, int) else bindings.setdefault(dim, int(value)))
            for dim, value in zip(dims, example)
        )
        if not is_compatible:
            raise InputError(f"the shape of input {name!r} must match {dims}, got {example}")
    return bindings


def _generate_candidates(model: Model, defaults: _DimBindings) -> Iterator[_DimBindings]:
    """Yield candidates: first for related dimensions (height and width) together, then singly."""
    related_groups = [[dim for dim in defaults if defaults[dim] == value] for value in (224, 16, 1)]
    groups = [related for related in related_groups if len(related) > 1] + [
        [dim] for dim in defaults
    ]
    static_dims = (
        dim for op in model.operators for dim in op.output.shape or () if dim and dim <= 4096
    )
    # 1 is tried late, since it may be valid only through broadcasting.
    for candidates in (
        [*_COMMON_DIMS, *range(2, 32)],
        [1],
        [*dict.fromkeys(static_dims), *range(33, 1025)],
    ):
        for group, value in itertools.product(groups, candidates):
            yield dict.fromkeys(group, value)


def _probe_bindings(model: Model, bindings: _DimBindings) -> _ShapeProbe:
    probe = _ShapeProbe(bindings)

    def count_operator(op: Operator) -> None:
        probe.accepted_count += 1

    inputs = {
        var: resize_input(var, [bindings.get(dim, dim) for dim in var.dims]) for var in model.inputs
    }
    try:
        probe.outcome = model.apply_mapping(rewrite(model.outputs, inputs, count_operator))
    except GraphError as error:
        probe.outcome = error
    return probe
