"""The lowering pipeline that every exporter and `Session` share.

`lower_model` runs it on a whole model. Its stages also work on the inputs and outputs of one
partition: `run_graph_passes`, `find_unsupported_reason` and `emit_graph`.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import field, replace
from typing import NamedTuple

from mgekit._frozen import Frozen
from mgekit.dtypes import DType
from mgekit.errors import UnsupportedError
from mgekit.formats.mapped import check_files
from mgekit.graph.input_shapes import Shapes, resolve_input_dims
from mgekit.graph.model import Model
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.pass_pipeline import run_pipeline
from mgekit.graph.registry import Opaque
from mgekit.graph.rewrite import decompose_operator, sort_topologically
from mgekit.graph.validation import check_size, translate_shape_errors
from mgekit.onnx_ir.emitter import Emitter, Lowering
from mgekit.onnx_ir.nodes import Graph, Value
from mgekit.operators.control.shape_guards import skip_guard
from mgekit.operators.core.tensors import resize_input
from mgekit.transforms.exactness import exact_variables
from mgekit.transforms.legalize import legalize_model
from mgekit.transforms.simplify import simplify

#: The report of unsupported operators names at most this many tensors for each reason.
_MAX_REPORTED_TENSORS = 3

type GraphPass = Callable[[LoweringState], LoweringState]
type IRPass = Callable[[Graph], Graph]


class LoweringState(Frozen, eq=False):
    """The argument and the result of a graph pass."""

    target: Target
    #: Maps each input of the graph to the placeholder that is to replace it, and that has the
    #: shape to lower for. After a pass has substituted a placeholder, it maps to itself.
    substitutions: Mapping[Var, Var]
    outputs: Sequence[Var]
    #: The dtypes of the outputs before the first pass.
    output_dtypes: Sequence[DType]
    #: Whether the passes must preserve the rounding of every variable.
    exact: bool = False
    #: The outputs whose rounding the passes must preserve.
    exact_outputs: Sequence[Var] = ()
    #: Maps the variables of the original graph to those of this one. Empty before any rewrite.
    mapping: Mapping[Var, Var] = field(default_factory=dict)

    @property
    def inputs(self) -> list[Var]:
        return list(self.substitutions.values())

    def apply_mapping(self, mapping: Mapping[Var, Var]) -> LoweringState:
        """Return the state after the rewrite that returned `mapping`."""
        substitutions = {}
        for old, placeholder in self.substitutions.items():
            new = mapping.get(old, old)
            substitutions[new] = placeholder if new is old else new
        composed = {original: mapping.get(var, var) for original, var in self.mapping.items()}
        return replace(
            self,
            substitutions=substitutions,
            outputs=[mapping[var] for var in self.outputs],
            exact_outputs=[mapping[var] for var in self.exact_outputs],
            mapping=composed or mapping,
        )


def simplify_graph(state: LoweringState) -> LoweringState:
    """Substitute the inputs, simplify, and decompose the operators that the target lacks."""
    mapping = simplify(
        state.outputs,
        state.substitutions,
        state.target.is_supported,
        exact=state.exact,
        exact_outputs=state.exact_outputs,
    )
    return state.apply_mapping(mapping)


class Target(Frozen, eq=False):
    """A file format or a back end that a graph is lowered for."""

    #: The name in logs and error messages.
    name: str
    #: The ONNX opset of the emitted nodes.
    opset: int
    #: These run before lowering. One of them must substitute the inputs, as `simplify_graph` does.
    graph_passes: Sequence[GraphPass] = (simplify_graph,)
    #: These run on the emitted nodes.
    ir_passes: Sequence[IRPass] = ()
    #: By operator type, the lowerings that are tried before `Rules.lower`.
    lowerings: Mapping[str, Lowering] = field(default_factory=dict)
    #: Raises `UnsupportedError` for an operator that must not be lowered at all.
    check_operator: Callable[[Operator], object] | None = None
    #: Raises `UnsupportedError` unless the target supports the nodes that one operator lowers to.
    check_nodes: Callable[[Operator, Graph], object] | None = None
    #: Whether `lower_model` marks the nodes whose rounding a runtime's optimizer must preserve.
    marks_exact_nodes: bool = True
    #: Whether merged variables take the name of the first in topological order, not of the last.
    keeps_first_name: bool = False

    def is_supported(self, op: Operator) -> bool:
        """Whether the target supports `op` without a decomposition."""
        return find_unsupported_reason(op, self) is None


class LoweredModel(NamedTuple):
    graph: Graph
    #: The placeholders of the model's inputs, with the shapes that the graph was lowered for.
    inputs: list[Var]
    #: The variables that `graph.outputs` were lowered from.
    outputs: list[Var]


def lower_model(
    model: Model,
    shapes: Shapes | None,
    target: Target,
    *,
    exact: bool = False,
    lifted_weights: Mapping[Var, Var] | None = None,
) -> LoweredModel:
    """Lower `model` to the IR of `target`.

    Args:
        model: The model to lower.
        shapes: Input shapes by name. Any other input keeps its example shape.
        target: The target, whose passes all run.
        exact: Skip every rewrite that changes rounding.
        lifted_weights: Maps weights to placeholders. They become inputs of the graph, after the
            model's own, so that no pass folds them.

    Raises:
        UnsupportedError: It lists every operator that `target` does not support.
    """
    check_files(model)
    inputs = [resize_input(*pair) for pair in zip(model.inputs, resolve_input_dims(model, shapes))]
    substitutions = {**dict(zip(model.inputs, inputs)), **(lifted_weights or {})}
    legal_outputs = legalize_model(model, export=True)
    with translate_shape_errors(inputs):
        state = run_graph_passes(legal_outputs, substitutions, target, exact=exact)
    outputs, pairs = list(state.outputs), list(state.mapping.items())
    if target.keeps_first_name:
        pairs.reverse()
    names = {new: old.name for old, new in pairs if old.name}
    check_supported(outputs, target, dict(zip(outputs, model.output_names)) | names)
    exact_vars = exact_variables(outputs, everything=exact) if target.marks_exact_nodes else ()
    graph = emit_graph(state.inputs, outputs, target, names, exact_vars)
    # A guard hides the names of the dimensions, but leaves the shape unchanged.
    for value, guarded in zip(graph.outputs, legal_outputs):
        if (var := skip_guard(guarded)) is not guarded and var in state.mapping:
            value.dims = state.mapping[var].optional_dims or value.dims
    return LoweredModel(graph, inputs, outputs)


def run_graph_passes(
    outputs: Sequence[Var],
    substitutions: Mapping[Var, Var],
    target: Target,
    *,
    exact: bool = False,
    exact_outputs: Sequence[Var] = (),
) -> LoweringState:
    """Run the graph passes of `target`. The arguments are the fields of `LoweringState`."""
    dtypes = [var.dtype for var in outputs]
    state = LoweringState(target, substitutions, outputs, dtypes, exact, exact_outputs)
    return run_pipeline(f"{target.name} graph", target.graph_passes, state)


def find_unsupported_reason(op: Operator, target: Target) -> UnsupportedError | None:
    """Lower `op` alone, without its decomposition, and return the error if `target` rejects it.

    The error has a `__cause__` if a lowering crashed.
    """
    if isinstance(op.rules, Opaque):
        return UnsupportedError(op.rules.describe_requirement(op))
    if op.rules.is_input or (not op.inputs and all(var.is_known for var in op.outputs)):
        return None
    try:
        if target.check_operator:
            target.check_operator(op)
        if not op.rules.has_rule("lower") and op.type not in target.lowerings:
            return UnsupportedError(f"{target.name} has no counterpart")
        emitter = Emitter(target.opset, target.lowerings)
        inputs = [Value(emitter, x.dtype.storage_name, x.value, x.optional_dims) for x in op.inputs]
        outputs = emitter.lower(op, inputs)
        if target.check_nodes:
            target.check_nodes(op, Graph(inputs, outputs, emitter.nodes))
    except UnsupportedError as error:
        return error
    return None


def check_supported(outputs: Sequence[Var], target: Target, names: Mapping[Var, str]) -> None:
    """Raise one `UnsupportedError` for all the operators that `target` does not support."""
    unsupported: dict[tuple[str, str], list[Operator]] = defaultdict(list)
    for op in sort_topologically(outputs):
        if op.inputs:
            check_size(op)
        if error := find_unsupported_reason(op, target):
            unsupported[op.type, str(_find_decomposition_error(op) or error)].append(op)
    if unsupported:
        entries = [
            f"{len(operators)} x {op_type} ({reason}){_format_output_names(operators, names)}"
            for (op_type, reason), operators in unsupported.items()
        ]
        raise UnsupportedError(f"{target.name} cannot express {'; '.join(entries)}")


def emit_graph(
    inputs: Sequence[Var],
    outputs: Sequence[Var],
    target: Target,
    names: Mapping[Var, str],
    exact_vars: Container[Var] = (),
    *,
    stream: int = 0,
    io_dtypes: Mapping[DType, DType] | None = None,
) -> Graph:
    """Lower the operators from `inputs` to `outputs`, and run the IR passes of `target`.

    Args:
        inputs: The inputs of the graph.
        outputs: The outputs of the graph.
        target: The target, which must support each operator or its decomposition.
        names: Name hints for the lowered values.
        exact_vars: The variables whose rounding must be preserved.
        stream: The index of the random stream. Graphs with different indices draw different values.
        io_dtypes: Maps the dtype of an input or output to the one that it has in the result.
    """
    emitter = Emitter(target.opset, target.lowerings, exact_vars, stream)
    graph = emitter.graph(inputs, outputs, names, io_dtypes)
    return run_pipeline(f"{target.name} IR", target.ir_passes, graph) if target.ir_passes else graph


def _find_decomposition_error(op: Operator) -> UnsupportedError | None:
    """The reason why the simplifier did not apply the decomposition of `op`, if it has one."""
    try:
        decompose_operator(op)
    except UnsupportedError as error:
        return error
    return None


def _format_output_names(operators: Sequence[Operator], names: Mapping[Var, str]) -> str:
    quoted = [
        repr(name) for op in operators for var in op.outputs if (name := names.get(var) or var.name)
    ]
    if not quoted:
        return ""
    omitted_count = len(quoted) - _MAX_REPORTED_TENSORS
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return f" at {', '.join(quoted[:_MAX_REPORTED_TENSORS])}{suffix}"
