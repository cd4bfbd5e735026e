"""A user's function bound to its arguments, for running eagerly or recording as a graph.

Arguments and results may nest tensors in lists, tuples and dicts. A dotted path names each leaf.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mgekit import ops
from mgekit.dtypes import Array
from mgekit.errors import GraphError
from mgekit.graph.model import Model
from mgekit.graph.nodes import Var
from mgekit.graph.shapes import Shape
from mgekit.megengine.lazy.lazy_tensor import state
from mgekit.megengine.lazy.operands import to_var
from mgekit.megengine.lazy.recording import Recording
from mgekit.megengine.tensor import Tensor, wrap_var


def iterate_leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted path and the value of each leaf of `value`, with dict keys sorted."""
    if isinstance(value, Mapping):
        keys: Any = sorted(value, key=lambda key: (isinstance(key, str), key))
    elif isinstance(value, list | tuple):
        keys = range(len(value))
    else:
        yield path, value
        return
    for key in keys:
        yield from iterate_leaves(value[key], f"{path}.{key}" if path else str(key))


def replace_leaves(value: Any, replacements: Mapping[str, Any], path: str = "") -> Any:
    """Copy the containers of `value`, replacing the leaves at the paths in `replacements`."""
    prefix = f"{path}." if path else ""
    if path in replacements or not any(key.startswith(prefix) for key in replacements):
        return replacements.get(path, value)
    if isinstance(value, Mapping):
        result = copy.copy(value) if isinstance(value, dict) else {}
        result.update(
            {key: replace_leaves(x, replacements, f"{prefix}{key}") for key, x in value.items()}
        )
        return result
    items = [replace_leaves(x, replacements, f"{prefix}{i}") for i, x in enumerate(value)]
    return getattr(value, "_make", type(value))(items)


def collect_input_arrays(arguments: Mapping[str, Any]) -> dict[str, Array]:
    """Return the arrays and tensors in `arguments`, in order. They become the model's inputs."""
    argument_leaves = (
        leaf for name, value in arguments.items() for leaf in iterate_leaves(value, name)
    )
    return {
        path: Tensor(x).numpy()
        for path, x in argument_leaves
        if isinstance(x, Tensor | np.ndarray | np.generic)
    }


def _collect_outputs(result: Any) -> dict[str, Any]:
    """Return the tensors, arrays and numbers in `result`, keyed by output name."""
    numeric_types = Tensor | np.ndarray | np.generic | int | float
    outputs = {path: x for path, x in iterate_leaves(result) if isinstance(x, numeric_types)}
    if not outputs:
        raise GraphError(
            f"the traced function must return at least one tensor, got {type(result).__name__}"
        )
    return {
        path if isinstance(result, Mapping) else f"output{path}": x for path, x in outputs.items()
    }


@dataclass(frozen=True)
class RecordedCall:
    """A model and the recording that built it. `outputs` are in the recording's own graph."""

    model: Model
    recording: Recording
    outputs: list[Var]


@dataclass(frozen=True)
class BoundCall:
    """`function(**arguments)`, which can be repeated with other values for its array arguments."""

    function: Callable[..., Any]
    arguments: Mapping[str, Any]

    def _call_function(self, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        return _collect_outputs(self.function(**replace_leaves(dict(self.arguments), tensors)))

    def run_eagerly(self, arrays: Mapping[str, Array]) -> list[Array]:
        """Call the function on `arrays` in eager mode, and return its outputs."""
        state.call_depth += 1  # so that a function that calls several modules is one graph
        try:
            results = self._call_function({name: Tensor(x) for name, x in arrays.items()})
        finally:
            state.call_depth -= 1
        return [Tensor(x).numpy() for x in results.values()]

    def record_graph(
        self,
        arrays: Mapping[str, Array],
        dynamic_shapes: Mapping[str, Shape],
        allow_frozen: bool = False,
        specializes_reads: bool = False,
    ) -> RecordedCall:
        """Record the call on `arrays`. `dynamic_shapes` has the inputs with dynamic dimensions.

        Some code, such as `json.dumps`, accepts only built-in numbers. If the call fails with
        symbolic ones, it is recorded again with `specializes_reads`, which guards what it reads.
        """
        recording = Recording(allow_frozen=allow_frozen, specializes_reads=specializes_reads)
        try:
            return self._record_call(recording, arrays, dynamic_shapes)
        except Exception:
            if recording.has_rejected_read or not recording.has_symbolic_numbers:
                raise
        # The last attempt declares no dynamic dimension, and so returns no symbolic number.
        remaining_shapes = {} if specializes_reads else dynamic_shapes
        return self.record_graph(arrays, remaining_shapes, allow_frozen, specializes_reads=True)

    def _record_call(
        self, recording: Recording, arrays: Mapping[str, Array], dynamic_shapes: Mapping[str, Shape]
    ) -> RecordedCall:
        examples = {name: Tensor(x) for name, x in arrays.items()}
        with recording:
            inputs = {}
            for name, x in examples.items():
                var = ops.input(name, x._var.dtype, None, default=x._var.value)
                inputs[name] = wrap_var(
                    recording.add_input(var, dynamic_shapes.get(name)), x._scalar
                )
            results = self._call_function(inputs)
            outputs = [to_var(x) for x in results.values()]
            return RecordedCall(recording.build_model(outputs, list(results)), recording, outputs)
