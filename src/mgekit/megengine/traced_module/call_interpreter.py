"""Runs the recorded calls of a TracedModule on lazy tensors, which builds its graph."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from mgekit.dtypes import DType
from mgekit.errors import FormatError, GraphError, UnsupportedError
from mgekit.graph.inference import RULE_FAILURES
from mgekit.graph.model import Model
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.registry import Opaque, register
from mgekit.megengine.lazy.lazy_tensor import state
from mgekit.megengine.lazy.operands import to_var
from mgekit.megengine.lazy.recording import Recording
from mgekit.megengine.module.module import Module
from mgekit.megengine.quantization.utils import QParams
from mgekit.megengine.tensor import Tensor, wrap_var
from mgekit.operators.core import tensors


@dataclass(frozen=True, eq=False)
class TracedNode:
    """A tensor of the trace, with its dtype and shape at trace time. Either may be unknown."""

    name: str
    dtype: DType | None
    shape: tuple[int, ...] | None


@dataclass(frozen=True)
class TracedCall:
    """One recorded call. Its arguments are nested as in the source, with nodes for tensors."""

    label: str
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    outputs: Sequence[TracedNode]
    #: In a flattened graph, the dotted path of the inner module that made the call.
    scope: str = ""


@dataclass(frozen=True)
class TracedProgram:
    """The recorded calls of one `forward`."""

    parameters: Sequence[str]  # the names of its parameters, where they are known
    inputs: Sequence[TracedNode]
    calls: Sequence[TracedCall]
    result: Any  # nodes, in the containers of the result
    call_count: int  # in one run, including the calls of its submodules


def _iterate_leaves(value: Any) -> Iterator[Any]:
    """Yield the leaves of nested lists, tuples, dicts and slices, in MegEngine's order."""
    if isinstance(value, dict):
        value = [value[key] for key in (sorted(value) if type(value) is dict else value)]
    elif isinstance(value, slice):
        value = [value.start, value.stop, value.step]
    elif isinstance(value, QParams):
        value = [value.scale, value.zero_point]
    if type(value) in (list, tuple):
        for item in value:
            yield from _iterate_leaves(item)
    else:
        yield value


def _substitute_nodes(template: Any, values: dict[TracedNode, Tensor]) -> Any:
    """Copy `template`, replacing each node with its tensor in `values`."""
    if isinstance(template, TracedNode):
        return values[template]
    if type(template) in (list, tuple):
        return type(template)([_substitute_nodes(item, values) for item in template])
    if isinstance(template, dict):
        return type(template)(
            {key: _substitute_nodes(item, values) for key, item in template.items()}
        )
    if isinstance(template, slice):
        return slice(*_substitute_nodes((template.start, template.stop, template.step), values))
    return (
        QParams(**_substitute_nodes(vars(template), values))
        if type(template) is QParams
        else template
    )


def _collect_tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in _iterate_leaves(value) if isinstance(leaf, Tensor)]


class TracedModule(Module):
    """A module whose `forward` replays recorded calls. It accepts the traced arguments."""

    #: None for a list or a dict of modules, which cannot be called.
    _program: TracedProgram | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        program = self._program
        if program is None:
            raise FormatError("the TracedModule calls a submodule that has no graph")
        named_args = [
            kwargs.pop(name) for name in program.parameters[len(args) :] if name in kwargs
        ]
        input_tensors = _collect_tensors([args, named_args, kwargs])
        if len(input_tensors) != len(program.inputs):
            raise GraphError(
                f"the TracedModule expects {len(program.inputs)} input tensors, got "
                f"{len(input_tensors)}"
            )
        # A node maps to the tensor object, so that an in-place update is visible to every alias.
        values = dict(zip(program.inputs, input_tensors))
        for call in program.calls:
            args, kwargs = _substitute_nodes((call.args, call.kwargs), values)
            if isinstance(call.function, TracedModule):
                results = _collect_tensors(call.function(*args, **kwargs))
            else:
                results = self._run_call(call, args, kwargs)
            if len(results) != len(call.outputs):
                raise FormatError(
                    f"{call.label} must return {len(call.outputs)} tensors, as it did in the "
                    f"trace, got {len(results)}"
                )
            values.update(zip(call.outputs, results))
        return _substitute_nodes(program.result, values)

    def _run_call(self, call: TracedCall, args: Any, kwargs: Any) -> list[Tensor]:
        recording = state.recording
        if recording is None or recording.can_evaluate:
            return _collect_tensors(call.function(*args, **kwargs))
        path = ".".join(filter(None, [recording.get_module_path(self), call.scope]))
        location = f"{call.label} in {path}" if path else call.label
        recording.call_description = location
        with recording.enter_scope(path):
            try:
                return _collect_tensors(call.function(*args, **kwargs))
            except UnsupportedError as error:
                return _build_placeholder(call, [args, kwargs], str(error))
            except (GraphError, MemoryError, NotImplementedError, *RULE_FAILURES) as error:
                raise GraphError(f"the call to {location} failed: {error}") from error

    def to_model(self) -> Model:
        """Return the graph of one call, on inputs with the dtypes and shapes of the trace."""
        if self._program is None:
            raise FormatError("the TracedModule has no graph")
        with Recording(can_evaluate=False) as recording:
            inputs = []
            for node in self._program.inputs:
                if node.dtype is None:
                    raise FormatError(f"the input {node.name!r} has no dtype")
                var = recording.add_input(tensors.input(node.name, node.dtype, node.shape))
                inputs.append(wrap_var(var, node.shape == ()))
            result = self(*inputs)
            if isinstance(result, dict) and all(isinstance(x, Tensor) for x in result.values()):
                return recording.build_model([*map(to_var, result.values())], [*map(str, result)])
            return recording.build_model([*map(to_var, _collect_tensors(result))])


@register()
class MissingCall(Opaque):
    """A placeholder for an unsupported call. Its data is the reason and the output types."""

    def dtypes(self, op: Operator[Any], *inputs: Var) -> list[DType]:
        return [dtype for dtype, _ in op.data[1]]

    def shapes(self, op: Operator[Any], *inputs: Var) -> list[Any]:
        return [shape for _, shape in op.data[1]]

    def describe_requirement(self, op: Operator[Any]) -> str:
        return op.data[0]


def _build_placeholder(call: TracedCall, arguments: Any, reason: str) -> list[Tensor]:
    """Return outputs with the traced types, so that the rest of the model can be built."""
    if not call.outputs or any(None in (node.dtype, node.shape) for node in call.outputs):
        raise UnsupportedError(reason)
    weights = list(call.function.tensors()) if isinstance(call.function, Module) else []
    inputs = [to_var(x) for x in _collect_tensors(arguments) + weights]
    data = reason, tuple((node.dtype, node.shape) for node in call.outputs)
    results = Operator("MissingCall", inputs, data=data).outputs
    return [wrap_var(var, node.shape == ()) for var, node in zip(results, call.outputs)]
