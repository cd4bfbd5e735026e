"""The NumPy interpreter: the reference implementation, and the fallback for other back ends."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mgekit.dtypes import Array
from mgekit.errors import GraphError, RunError, UnsupportedError
from mgekit.graph.inference import RULE_FAILURES
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.registry import as_list
from mgekit.graph.rewrite import decompose_operator, shallow_copy, sort_topologically
from mgekit.graph.shapes import Symbol
from mgekit.graph.tensor import Tensor
from mgekit.graph.validation import check_size

#: Computes the values of a subgraph's outputs from those of its inputs.
type Runner = Callable[[Sequence[Array]], Sequence[Array]]


@dataclass(eq=False, repr=False)
class Context:
    """State that persists between runs. A `Session` has one, and `Rules.run` receives it."""

    state: dict[Any, Any] = field(default_factory=dict)

    def compile(self, inputs: Sequence[Var], outputs: Sequence[Var]) -> Runner:
        """Build a runner for a subgraph, such as a loop's body."""
        return build_numpy_runner(inputs, outputs, self)

    def create_step(self, op: Operator) -> Step:
        """Create the step that runs `op` on NumPy."""
        return Step(op.inputs, op.outputs, lambda arrays: run_operator(op, arrays, self))


def build_numpy_runner(inputs: Sequence[Var], outputs: Sequence[Var], context: Context) -> Runner:
    """Build a runner. The arrays passed to it must match the `dims` and values of `inputs`."""
    operators = sort_topologically(outputs, stop=set(inputs))
    return Schedule(inputs, outputs, [context.create_step(op) for op in operators])


class Step(NamedTuple):
    inputs: Sequence[Var]
    outputs: Sequence[Var]
    run: Runner


class Schedule:
    """Runs steps in order, freeing each value after its last use."""

    def __init__(self, inputs: Sequence[Var], outputs: Sequence[Var], steps: Sequence[Step]):
        self._inputs, self._outputs = inputs, outputs
        last_use = {var: i for i, step in enumerate(steps) for var in (*step.inputs, *step.outputs)}
        self._steps: list[tuple[Step, list[Var]]] = [(step, []) for step in steps]
        for var in last_use.keys() - set(outputs):
            self._steps[last_use[var]][1].append(var)

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        values = dict(zip(self._inputs, arrays, strict=True))
        for step, dead_vars in self._steps:
            results = step.run([values[var] for var in step.inputs])
            for var, result in zip(step.outputs, results, strict=True):
                values.setdefault(var, result)
            for var in dead_vars:
                del values[var]
        return [values[var] for var in self._outputs]


def run_operator(op: Operator, arrays: Sequence[Array], context: Context) -> Sequence[Array]:
    if op.rules.is_host_operator(op):
        # These call the user's code, whose exceptions must reach the caller unchanged.
        results = as_list(op.rules.run(op, arrays, context))
        return [
            np.asarray(x, var.dtype.storage) for var, x in zip(op.outputs, results, strict=True)
        ]
    try:
        op = _specialize_operator(op, arrays)
        if op.inputs:
            check_size(op)
        with np.errstate(all="ignore"):
            results = op.rules.run(op, arrays, context)
            if results is not NotImplemented:
                return [
                    _validate_result(v, x)
                    for v, x in zip(op.outputs, as_list(results), strict=True)
                ]
    except GraphError as error:
        raise RunError(str(error)) from error
    except MemoryError as error:
        raise RunError(f"{op!r} ran out of memory: {error}") from None
    except RULE_FAILURES as error:
        raise RunError(f"{op!r} on {', '.join(map(repr, op.inputs[:8]))}: {error}") from error
    outputs = decompose_operator(op)
    if outputs is None:
        raise UnsupportedError(f"mgekit cannot run {op!r} with the params {op.params}")
    return build_numpy_runner(op.inputs, outputs, context)(arrays)


def _specialize_operator(op: Operator, arrays: Sequence[Array]) -> Operator:
    """Copy `op` with `arrays` as constant inputs, so that its rules see the actual shapes."""
    shapes_match = all(var._dims == array.shape for var, array in zip(op.inputs, arrays))
    if shapes_match and all(var.is_static for var in op.outputs):
        return op
    inputs = [
        Operator("ImmutableTensor", data=(Tensor(v.dtype, x.shape, x),), names=[v.name]).output
        for v, x in zip(op.inputs, arrays)
    ]
    return shallow_copy(op, inputs)[op.output].owner


def _validate_result(var: Var, result: Any) -> Array:
    # Weights may be unaligned in their file, which NumPy's fast paths do not handle.
    array = np.require(np.atleast_1d(result), var.dtype.storage, "A")
    dims = var._dims
    if dims is not None and dims != array.shape:
        shapes_match = all(
            isinstance(dim, Symbol) or dim == actual_dim
            for dim, actual_dim in zip(dims, array.shape)
        )
        if not shapes_match or len(dims) != array.ndim:
            raise ValueError(f"the kernel returned the shape {array.shape}, expected {var!r}")
    return array
