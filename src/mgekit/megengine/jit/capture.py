"""Recording of one call as the graph that MegEngine's trace dumps, with MegEngine's names."""

import collections
import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mgekit import ops
from mgekit.errors import GraphError
from mgekit.graph.model import Model
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.rewrite import rebuild_operator, rewrite
from mgekit.graph.shapes import create_symbolic_shape
from mgekit.megengine.bound_call import iterate_leaves, replace_leaves
from mgekit.megengine.core.tensor.graph_nodes import rename_operator
from mgekit.megengine.lazy import eager
from mgekit.megengine.lazy.lazy_tensor import LazyTensor
from mgekit.megengine.lazy.recording import Recording
from mgekit.megengine.lazy.symbolic_numbers import SymbolicNumber
from mgekit.megengine.module.normalization import _BatchNorm
from mgekit.megengine.tensor import Tensor


class _ModuleNameRecording(Recording):
    """Prefers the `name` of a module or a weight to its attribute, and names no module's result."""

    #: The class of a BatchNorm that normalized with the statistics of its batch.
    training_layer: str | None = None

    def get_module_path(self, module: Any) -> str:
        if isinstance(module, _BatchNorm) and module.training and not module.freeze:
            self.training_layer = type(module).__name__
        if id(module) not in self._module_paths:
            self._name_members(module, _join_names(self._scopes[-1][1], module.name))
        return self._module_paths[id(module)][0]

    def _name_members(self, module: Any, path: str) -> None:
        self._module_paths[id(module)] = path, module
        for key, tensor in module.named_tensors(recursive=False):
            if tensor._var.owner.type in eager.STORAGE_TYPES:
                self.name_tensor(tensor, _join_names(path, tensor.name or key))
        for key, child in module.named_children():
            if id(child) not in self._module_paths:
                self._name_members(child, _join_names(path, child.name or key))

    def name_result(self, result: Any, path: str, start_serial: int) -> None:
        pass


def _join_names(*names: str | None) -> str:
    return ".".join(filter(None, names))


class CapturedCall:
    """Calls a function while recording it. Its tensor arguments become the inputs of a graph."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        has_symbolic_shapes: bool,
    ) -> None:
        arguments = {f"arg_{i}": x for i, x in enumerate(args)} | dict(kwargs)
        tensors: dict[str, Tensor] = {}
        for path, x in iterate_leaves(arguments):
            if isinstance(x, Tensor | np.ndarray | np.generic):
                is_distinct = isinstance(x, Tensor) and all(x is not y for y in tensors.values())
                tensors[path] = x if is_distinct else Tensor(x)  # type: ignore[assignment]
        #: The recorded name and the default name of each positional input, in order.
        self.positional_names = {
            path: tensors[path].name or path
            for i, arg in enumerate(args)
            for path, _ in iterate_leaves(arg, f"arg_{i}")
            if path in tensors
        }
        arguments = replace_leaves(arguments, tensors)
        values = [arguments.pop(f"arg_{i}") for i in range(len(args))]
        arrays = {path: x._read_value() for path, x in tensors.items()}
        self._recording, originals = _ModuleNameRecording(allow_frozen=True), {}
        try:
            with self._recording:
                # The arguments themselves are rebound, since a GradManager may be attached to them.
                for path, x in tensors.items():
                    var = ops.input(path, x._var.dtype, None, default=arrays[path])
                    is_dynamic = has_symbolic_shapes and x.ndim
                    self._recording.add_input(
                        var, create_symbolic_shape(x.ndim) if is_dynamic else None
                    )
                    originals[path], x._var = (var, x._var), var
                self.result = function(*values, **arguments)
                # In MegEngine's trace, a dimension is a tensor.
                leaves = iterate_leaves([self.result])
                dims = {path: Tensor(x) for path, x in leaves if isinstance(x, SymbolicNumber)}
                (self.result,) = replace_leaves([self.result], dims)
        finally:
            for path, (var, original) in originals.items():
                if tensors[path]._var is var:
                    tensors[path]._var = original
        #: The path, the variable and the user's name of each output.
        self.outputs = [
            (path, x._var, getattr(x, "name", None))
            for path, x in iterate_leaves(self.result)
            if isinstance(x, LazyTensor)
        ]

    def build_model(self, input_names: Sequence[str], output_names: Sequence[str | None]) -> Model:
        """Return the graph, with these names for its positional inputs and for its outputs."""
        if layer := self._recording.training_layer:
            raise RuntimeError(f"{layer} was traced in training mode; call eval() before tracing")
        if locations := self._recording.specialized_locations:
            raise GraphError(
                f"{locations[0]}: Python reads a value that depends on an input, so the dump would "
                "be valid only for the example. Compute it with tensor functions, such as F.where"
            )
        outputs = [var for _, var, _ in self.outputs]
        model = self._recording.build_model(outputs, [None] * len(outputs))
        names = _number_duplicate_names(model)
        new_input_names = dict(zip(self.positional_names, input_names))
        names |= {var: new_input_names.get(var.name or "", var.name or "") for var in model.inputs}
        requested = [name or own_name for name, (*_, own_name) in zip(output_names, self.outputs)]
        var_names = names | {
            var: name
            for var, name in zip(model.outputs, requested)
            if name and not var.owner.rules.is_input
        }

        def copy_operator(op: Operator, inputs: Sequence[Var]) -> dict[Var, Var]:
            if op.type == "Identity" and op.output not in model.outputs:
                # A GradManager adds these, and they would reorder the inputs of GraphInference.
                return {op.output: inputs[0]}
            copy: Operator
            if op.type == "Elemwise" and op.param.mode in ("ADD", "MUL"):
                inputs = sorted(inputs, key=lambda var: var.is_known)  # MegEngine's order
            if op.type == eager.WEIGHT:
                copy = Operator(
                    eager.CONSTANT, data=(dataclasses.replace(op.tensors[0], name=None),)
                )
            else:
                copy = rebuild_operator(op, inputs)[op.output].owner
            copy = rename_operator(copy, names.get(op.output), [*map(var_names.get, op.outputs)])
            return dict(zip(op.outputs, copy.outputs))

        mapping = rewrite(model.outputs, copy=copy_operator)
        outputs = [mapping[var] for var in model.outputs]
        return Model(outputs, names=[name or var.name for name, var in zip(requested, outputs)])


def _number_duplicate_names(model: Model) -> dict[Var, str]:
    """Replace the suffix that makes each name unique, as in "ADD:2", with MegEngine's: "ADD[1]"."""
    vars_by_name = collections.defaultdict(list)
    for op in model.operators:
        for var in op.outputs:
            if var.name and not op.rules.is_input:
                vars_by_name[re.sub(r":\d+$", "", var.name)].append(var)
    return {
        var: f"{name}[{index}]" if len(variables) > 1 else name
        for name, variables in vars_by_name.items()
        for index, var in enumerate(variables)
    }
