"""Legalization of a model for execution, export or saving.

The semantics of some operators depend on the whole graph: VirtualGrad, AddUpdate, the CondExec
family and a few hints. The passes here replace them by self-contained operators.
"""

from collections.abc import Callable, Sequence
from typing import cast

from mgekit.dtypes import BOOL, FLOAT32, INT32
from mgekit.errors import GraphError, UnsupportedError
from mgekit.graph.model import Model
from mgekit.graph.nodes import Operator, Var, apply
from mgekit.graph.pass_pipeline import log_pipeline
from mgekit.graph.rewrite import rewrite_outputs, sort_topologically, walk_operators
from mgekit.operators.autodiff.reverse_mode import expand_virtual_gradients
from mgekit.operators.control.bodies import (
    ENTRY_TYPES,
    Body,
    create_escape_error,
    rewrite_bodies,
    transform_recursively,
)
from mgekit.operators.control.callbacks import CALLBACK_TYPES, Callback
from mgekit.operators.control.conditional import get_branch_outputs
from mgekit.operators.control.passthrough import (
    ONLY_LOGS,
    Hint,
    add_runtime_check,
    compute_max_error,
    is_hint_compatible,
)
from mgekit.operators.core import reduce
from mgekit.operators.core.arithmetic import equal, isnan, where
from mgekit.operators.core.shape import reshape, shape_of
from mgekit.operators.core.tensors import WEIGHT_TYPES, constant
from mgekit.transforms.cond_exec_conversion import convert_cond_exec_to_branches
from mgekit.transforms.loop_transforms import prune_loops, unroll_loops

#: A pass, and the operator types of which the model needs one to trigger it. None always does.
type _TriggeredPass = tuple[Callable[[list[Var]], list[Var]], Sequence[str] | None]

_NOT_EXPORTED = {
    **dict.fromkeys(CALLBACK_TYPES, "it calls a Python function"),
    "UpdateState": "it keeps state between runs",
    "VirtualLoss": "it has no value",
}
#: MegEngine may alias the output of these with their input, so an update of one changes both.
_ALIASING_TYPES = [
    "AxisAddRemove",
    "Broadcast",
    "Copy",
    "Dimshuffle",
    "Identity",
    "MarkNoBroadcastElemwise",
    "Reshape",
    "SetGrad",
    "Subtensor",
    "VirtualDep",
]


def legalize_model(model: Model, *, export: bool = False) -> list[Var]:
    """The outputs to run or to export in place of the model's. They have the same inputs."""
    op_types = _collect_op_types(model)
    for op in model.operators:
        if op.type in ENTRY_TYPES:
            raise create_escape_error(op.output)
    if "PersistentOutputStorage" in op_types:
        _check_static_storage(model)
    pipeline: list[_TriggeredPass] = [
        (expand_gradients, ["VirtualGrad"]),
        (prune_loops, ["Loop"]),
        (check_gradients_defined, ["InvalidGrad", "VirtualGrad"]),
        (lower_shape_hints, ["MarkNoBroadcastElemwise", "ShapeHint"]),
        (eliminate_constant_callbacks, ["CallbackInjector"]),
        (propagate_nan_to_assertions, ["AssertEqual"]),
        (convert_updates_to_state, ["AddUpdate"]),
        (convert_cond_exec_to_branches, ["CondExecMark", "CondExecMerge"]),
    ]
    if export:
        pipeline += [(check_exportable, None), (move_assertions_to_output, None)]
    return _run_triggered_passes("legalize", pipeline, model, op_types)


def legalize_for_saving(model: Model, unroll: bool) -> Model:
    """The model to serialize, which is `model` itself unless a file cannot represent it."""
    op_types = _collect_op_types(model)
    pipeline: list[_TriggeredPass] = [
        # No file can contain SetGrad or VirtualLoss, so gradients that use them are expanded.
        (expand_gradients, ["SetGrad", "VirtualLoss"] if "VirtualGrad" in op_types else []),
        (unroll_loops, ["Loop"] if unroll else []),
        (adapt_operands_to_megengine, ["AssertEqual", "Loop", "VirtualGrad"]),
        (prune_undefined_gradients, ["InvalidGrad", "VirtualGrad"]),
    ]
    outputs = _run_triggered_passes("legalize for saving", pipeline, model, op_types)
    if outputs == list(model.outputs):
        return model
    return Model(outputs, metadata=model.metadata, names=model.raw_output_names)


def _run_triggered_passes(
    name: str, pipeline: Sequence[_TriggeredPass], model: Model, op_types: set[str]
) -> list[Var]:
    log_pipeline(name, (apply_pass for apply_pass, _ in pipeline))
    outputs = list(model.outputs)
    for apply_pass, triggers in pipeline:
        if triggers is None or not op_types.isdisjoint(triggers):
            outputs = apply_pass(outputs)
    return outputs


def _collect_op_types(model: Model) -> set[str]:
    types = {op.type for op in model.operators}
    return (
        {op.type for op in walk_operators(model.operators)} if types & {"Branch", "Loop"} else types
    )


def _visit_all_subgraphs(
    outputs: Sequence[Var], visit_operator: Callable[[Operator], Var | None]
) -> list[Var]:
    return transform_recursively(
        outputs, lambda subgraph: rewrite_outputs(subgraph, visit=visit_operator)
    )


def expand_gradients(outputs: Sequence[Var]) -> list[Var]:
    """Replace each VirtualGrad by the operators that compute the gradient."""

    def expand_subgraph(subgraph: Sequence[Var]) -> list[Var]:
        mapping = expand_virtual_gradients(subgraph)
        return [mapping[var] for var in subgraph]

    return transform_recursively(outputs, expand_subgraph)


def adapt_operands_to_megengine(outputs: Sequence[Var]) -> list[Var]:
    """MegEngine requires a scalar target for VirtualGrad, and one dtype for AssertEqual."""
    return _visit_all_subgraphs(outputs, _adapt_operands)


def _adapt_operands(op: Operator) -> Var | None:
    if op.type == "VirtualGrad" and set(op.inputs[0].shape or ()) != {1}:
        return op.copy([reduce.reduce_to("SUM", op.inputs[0], [1]), op.inputs[1]]).output
    if op.type == "AssertEqual" and op.data == ONLY_LOGS:
        raise UnsupportedError(f"{op!r} only logs, but a file can store only assertions that raise")
    if op.type == "AssertEqual" and len({x.dtype for x in op.inputs}) > 1:
        check = op.copy([x.astype(FLOAT32) for x in op.inputs], names=None)
        return Operator("VirtualDep", [op.inputs[0], check.output], names=op.names).output
    return None


def _find_undefined_gradients(outputs: Sequence[Var]) -> list[str]:
    operators = walk_operators(sort_topologically(outputs))
    return list(dict.fromkeys(str(op.data) for op in operators if op.type == "InvalidGrad"))


def check_gradients_defined(outputs: list[Var]) -> list[Var]:
    if messages := _find_undefined_gradients(outputs):
        more = f" (and {len(messages) - 3} more)" if len(messages) > 3 else ""
        raise GraphError(
            "the outputs depend on an undefined gradient (InvalidGrad): "
            f"{'; '.join(messages[:3])}{more}"
        )
    return outputs


def prune_undefined_gradients(outputs: list[Var]) -> list[Var]:
    """Remove InvalidGrad from the dead parts of loops, and reject any that remains."""
    if not _find_undefined_gradients(outputs):
        return outputs
    return check_gradients_defined(prune_loops(outputs))


def _check_static_storage(model: Model) -> None:
    if all(var.is_static for var in model.inputs):
        for op in walk_operators(model.operators):
            if op.type == "PersistentOutputStorage" and not op.output.is_static:
                raise GraphError(f"{op!r} requires a static shape, got the input {op.inputs[0]!r}")


def lower_shape_hints(outputs: Sequence[Var]) -> list[Var]:
    """Replace ShapeHint and MarkNoBroadcastElemwise by run-time checks."""
    return _visit_all_subgraphs(outputs, _lower_shape_hint)


def _lower_shape_hint(op: Operator) -> Var | None:
    if op.type == "ShapeHint":
        (x,), (hint, is_promise) = op.inputs, cast(Hint, op.data)
        if not is_promise or not is_hint_compatible(x, hint) or x.shape == hint:
            return x
        message = f"{op!r} promises the shape {hint}, but its input has a different shape"
        return reshape(
            add_runtime_check(x, _build_all_equal(shape_of(x), constant(hint)), message), hint
        )
    marked = [x for x in op.inputs if x.owner.type == "MarkNoBroadcastElemwise"]
    if op.type != "Elemwise" or not marked:
        return None
    y = op.copy([x.owner.inputs[0] if x in marked else x for x in op.inputs]).output
    for x in marked:
        message = f"{op!r} would broadcast an input that is marked with MarkNoBroadcastElemwise"
        y = add_runtime_check(y, _build_all_equal(shape_of(x), shape_of(y)), message)
    return y


def _build_all_equal(a: Var, b: Var) -> Var:
    return reduce.min(equal(a, b).astype(INT32)).astype(BOOL)


def eliminate_constant_callbacks(outputs: Sequence[Var]) -> list[Var]:
    """Remove each callback with `ignore_side_effect` whose inputs are constant."""

    def visit_operator(op: Operator) -> Var | None:
        if not (isinstance(op.data, Callback) and op.data.ignore_side_effect):
            return None
        is_constant = all(source.rules.pure for source in sort_topologically(op.inputs))
        return op.inputs[0] if is_constant else None

    return _visit_all_subgraphs(outputs, visit_operator)


def propagate_nan_to_assertions(outputs: Sequence[Var]) -> list[Var]:
    """NaN must fail an assertion, but back ends ignore it when they reduce the errors with MAX."""
    return transform_recursively(outputs, _propagate_nan_in_subgraph)


def _propagate_nan_in_subgraph(outputs: Sequence[Var]) -> list[Var]:
    visited: set[Operator] = set()

    def visit_operator(op: Operator) -> Var | None:
        if op.type != "AssertEqual" or op in visited:
            return None
        error = op.inputs[2] if len(op.inputs) == 3 else compute_max_error(*op.inputs)
        source = error.owner
        if source.type == "Reduce" and source.param.mode == "MAX" and error.dtype.is_float:
            errors = source.inputs[0]
            error = error + reduce.reduce_to("SUM", where(isnan(errors), errors, 0.0), [1])
        visited.add(new := op.copy([*op.inputs[:2], error]))
        return new.output

    return rewrite_outputs(outputs, visit=visit_operator)


def convert_updates_to_state(outputs: Sequence[Var]) -> list[Var]:
    """Make every consumer of an updated parameter read it from the session's state."""
    updates = [op for op in walk_operators(sort_topologically(outputs)) if op.type == "AddUpdate"]
    reads = {}
    for update in updates:
        var = _find_updated_variable(update)
        if var.owner.type in WEIGHT_TYPES:
            reads[var] = apply("ReadState", [], data=var)

    def visit_operator(op: Operator) -> Var | None:
        source = _find_updated_variable(op).owner if op.type == "AddUpdate" else op
        if source is op or source.type not in ("ReadState", "UpdateState"):
            return None
        names = [op.output.name]
        return Operator("UpdateState", op.inputs, op.params, data=source.data, names=names).output

    return rewrite_outputs(outputs, reads, visit_operator)


def _find_updated_variable(update: Operator) -> Var:
    var, view = update.inputs[0], None
    while var.owner.type in ("AddUpdate", "CondExecMark", *_ALIASING_TYPES):
        view = var.owner if var.owner.type in _ALIASING_TYPES else view
        var = var.owner.inputs[var.index]
    if var.owner.type == "InputMaker":
        raise UnsupportedError(
            f"{update!r} cannot update the loop input {var!r}; assign to a loop state instead"
        )
    if var.owner.type == "ImmutableTensor":
        raise GraphError(f"{update!r} requires a parameter, got the constant {var!r}")
    if view is not None and var.owner.type in WEIGHT_TYPES:
        raise UnsupportedError(
            f"{update!r} updates the parameter {var!r} through {view!r}; "
            "only direct updates are supported"
        )
    return var


def check_exportable(outputs: list[Var]) -> list[Var]:
    """Reject stateful and host operators before the simplifier can drop those with no data use."""
    op_types = {op.type for op in walk_operators(sort_topologically(outputs))}.intersection(
        _NOT_EXPORTED
    )
    if op_types:
        reasons = "; ".join(f"{type} ({_NOT_EXPORTED[type]})" for type in sorted(op_types))
        raise UnsupportedError(f"ONNX cannot express {reasons.replace('UpdateState', 'AddUpdate')}")
    return outputs


def move_assertions_to_output(outputs: Sequence[Var]) -> list[Var]:
    """Chain the assertions onto the last output, so that no optimizer eliminates them."""
    if not any(op.type == "AssertEqual" for op in walk_operators(sort_topologically(outputs))):
        return list(outputs)

    def rewrite_body(op: Operator[Body]) -> list[Var]:
        parts = get_branch_outputs(op.data) if op.type == "Branch" else [op.data.outputs]
        return [var for part in parts for var in move_assertions_to_output(part)]

    assertions = []

    def visit_operator(op: Operator) -> Var | None:
        if op.type != "AssertEqual":
            return None
        assertions.append(op)
        return op.inputs[0]

    mapping = rewrite_bodies(outputs, rewrite_body)
    *others, last = rewrite_outputs([mapping[var] for var in outputs], visit=visit_operator)
    for op in assertions:
        last = op.copy([last, op.inputs[2], op.inputs[2]], names=None).output
    return [*others, last]
