"""Traversal, editing and execution of a low-level graph. A `Network` shares the traversals."""

import collections
import graphlib
import heapq
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mgekit.dtypes import Array
from mgekit.errors import UnsupportedError
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.rewrite import rewrite
from mgekit.megengine.core.tensor import graph_files
from mgekit.megengine.core.tensor.callback_nodes import InputNode, OutputNode
from mgekit.megengine.core.tensor.graph_nodes import (
    OpNode,
    VarNode,
    build_model,
    copy_with_names,
    create_session,
    get_graph,
    unwrap_vars,
)
from mgekit.megengine.core.tensor.graph_nodes import set_priority_to_id as set_priority_to_id
from mgekit.megengine.core.tensor.megbrain_graph import load_graph
from mgekit.megengine.lazy.dtype_rules import to_numpy_dtype
from mgekit.megengine.tensor import Tensor

_INPUT, _CONSTANT = "Host2DeviceCopy", "ImmutableTensor"


def _to_list(nodes: Any) -> list[Any]:
    return [nodes] if isinstance(nodes, VarNode | Tensor | str) else list(nodes)


def get_dep_vars(var: Any, var_type: str | Sequence[str] | None = None) -> list[Any]:
    """Return `var` and its ancestors, breadth first. `var_type` filters by their owners' type."""
    queue = list({id(x): x for x in _to_list(var)}.values())
    visited = set(map(id, queue))
    for node in queue:
        for operand in node.owner.inputs:
            if id(operand) not in visited:
                visited.add(id(operand))
                queue.append(operand)
    return [x for x in queue if var_type is None or x.owner.type in _to_list(var_type)]


def get_owner_opr_inputs(var: Any) -> Any:
    return var.owner.inputs


def get_owner_opr_type(var: Any) -> str:
    return get_opr_type(var.owner)


def get_opr_type(opr: Any) -> str:
    return str(opr.type)


def graph_traversal(outputs: Any) -> tuple[dict[int, Any], ...]:
    """Index the graph by ids.

    The results are the operators, the consumed variables, each variable's (operator, input index)
    pairs, each operator's consumers, the operators by their input count, and those counts.
    """
    operators = {var.owner.id: var.owner for var in get_dep_vars(outputs)}
    variables, input_counts = {}, {key: len(op.inputs) for key, op in operators.items()}
    uses, consumers = collections.defaultdict(list), collections.defaultdict(list)
    operators_by_input_count = collections.defaultdict(set)
    for op in operators.values():
        operators_by_input_count[len(op.inputs)].add(op.id if op.inputs else op)
        for index, var in enumerate(op.inputs):
            variables[var.id] = var
            uses[var.id].append((op.id, index))
            consumers[var.owner.id].append(op.id)
    return operators, variables, uses, consumers, operators_by_input_count, input_counts


def _sort_operators(outputs: Any) -> list[Any]:
    """Sort topologically, and otherwise by priority and then in order of creation."""
    producers = {x.owner: [y.owner for y in x.owner.inputs] for x in get_dep_vars(outputs)}
    sorter, result = graphlib.TopologicalSorter(producers), []
    ready: list[Any] = []
    sorter.prepare()
    while sorter.is_active():
        for op in sorter.get_ready():
            heapq.heappush(ready, (op.priority, op._operator.serial, id(op), op))
        result.append(heapq.heappop(ready)[-1])
        sorter.done(result[-1])
    return result


def get_oprs_seq(
    outputs: Any, prune_reshape: bool = False, prune_immtensor: bool = True
) -> list[Any]:
    """Return the operators in topological order, each input and constant just before its first use.

    `prune_reshape` omits those that only compute the target shape of a Reshape, and
    `prune_immtensor` omits the constants.
    """
    operators = _sort_operators(outputs)
    ordered: dict[Any, None] = {}
    for op in operators:
        if op.type not in (_INPUT, _CONSTANT):
            ordered |= dict.fromkeys([*(var.owner for var in op.inputs), op])
    ordered |= dict.fromkeys(operators)
    required = {var.owner for var in _to_list(outputs)}
    for op in reversed(operators):
        if op in required:
            is_pruned = prune_reshape and op.type == "Reshape"
            required.update(var.owner for var in (op.inputs[:1] if is_pruned else op.inputs))
    return [
        op for op in ordered if op in required and not (prune_immtensor and op.type == _CONSTANT)
    ]


def _get_pairs(mapping: Any) -> Iterable[tuple[Any, Any]]:
    return mapping.items() if isinstance(mapping, Mapping) else mapping


def replace_vars(dst: Sequence[VarNode], varmap: Any) -> list[VarNode]:
    """Return `dst`, rebuilt with each key of `varmap` replaced by its value."""
    pairs = list(_get_pairs(varmap))
    graph = get_graph([*dst, *(node for pair in pairs for node in pair)])

    def copy_operator(op: Operator, inputs: Sequence[Var]) -> dict[Var, Var]:
        if tuple(inputs) == op.inputs:
            return dict(zip(op.outputs, op.outputs))
        return copy_with_names(graph, op, inputs)

    substitutions = {old._var: new._var for old, new in pairs}
    mapping = rewrite(unwrap_vars(dst), substitutions, copy=copy_operator)
    return [graph._wrap(mapping[node._var]) for node in dst]


def replace_oprs(dst: Sequence[VarNode], oprmap: Any) -> list[VarNode]:
    """`replace_vars` for the outputs of the operators in `oprmap`."""
    pairs = (zip(old.outputs, new.outputs, strict=True) for old, new in _get_pairs(oprmap))
    return replace_vars(dst, [pair for outputs in pairs for pair in outputs])


def find_vars_by_name(dst: Sequence[Any], names: Sequence[str]) -> list[Any]:
    variables = {var.name: var for var in reversed(get_dep_vars(dst))}
    if missing := [name for name in names if name not in variables]:
        raise AssertionError(f"the graph has no variables named {missing}")
    return [variables[name] for name in names]


def _replace_inputs(dst: Sequence[VarNode], varmap: Mapping[VarNode, VarNode]) -> list[VarNode]:
    outputs = replace_vars(dst, varmap)
    for old, new in (*varmap.items(), *zip(dst, outputs)):
        new.name = old.name
    return outputs


def convert_inputs(
    dst: Sequence[VarNode], inputs: Sequence[VarNode] | None = None
) -> tuple[list[VarNode], dict[str, OpNode]]:
    """Replace `inputs`, by default all, with `InputNode`s. Return the outputs and those nodes."""
    nodes = {
        var: InputNode(device=var.device, dtype=var.dtype, shape=var.shape, graph=var.graph)
        for var in (get_dep_vars(dst, _INPUT) if inputs is None else inputs)
    }
    for var, node in nodes.items():
        node.name = var.name
    outputs = _replace_inputs(dst, {var: node.outputs[0] for var, node in nodes.items()})
    return outputs, {var.name: node for var, node in nodes.items()}


def convert_outputs(dst: Sequence[VarNode]) -> tuple[list[VarNode], dict[str, OutputNode]]:
    """Add an `OutputNode` to each of `dst`. Return the variables to compile, and those nodes."""
    nodes = {var.name: OutputNode(var) for var in dst}
    return [node.outputs[0] for node in nodes.values()], nodes


def embed_inputs(
    dst: Sequence[VarNode], data: Sequence[Any], inputs: Sequence[VarNode] | None = None
) -> tuple[list[VarNode], dict[str, VarNode]]:
    """Replace `inputs`, by default all, with the constants `data`."""
    inputs = get_dep_vars(dst, _INPUT) if inputs is None else inputs
    constants = {var: var.graph.make_const(x) for var, x in zip(inputs, data, strict=True)}
    return _replace_inputs(dst, constants), {var.name: x for var, x in constants.items()}


class GraphInference:
    """Runs a dump. `outputs` selects variables by name in place of the dump's outputs."""

    def __init__(
        self,
        file: Any,
        outputs: Sequence[str] | None = None,
        profiling: bool = False,
        optimize_for_inference: bool = False,
        **kwargs: Any,
    ) -> None:
        if profiling:
            raise UnsupportedError("profiling=True is unsupported; use mgekit.profile on the file")
        encoded_options = graph_files.encode_infer_options(kwargs)
        nodes = load_graph(file).output_vars_list
        if outputs is not None:
            nodes = find_vars_by_name(nodes, outputs)
        self._inp_dict = {var.name: var for var in get_dep_vars(nodes, _INPUT)}
        self._oup_dict = {var.name: var for var in nodes}
        model = build_model(list(self._oup_dict.values()))
        if optimize_for_inference:
            model = graph_files.optimize_model(model, encoded_options)
        self._session = create_session(model)

    def run(self, *inp_args: Any, inp_dict: Mapping[str, Any] | None = None) -> dict[str, Array]:
        """Return the outputs by name. `inp_args` are in the order of `get_dep_vars`."""
        inputs = dict(zip(self._inp_dict, inp_args)) | dict(inp_dict or {})
        if len(inp_args) > len(self._inp_dict) or inputs.keys() != self._inp_dict.keys():
            raise AssertionError(
                f"the model expects the inputs {list(self._inp_dict)}, got {len(inp_args)} "
                f"positional ones and {list(inp_dict or ())}"
            )
        names = [str(var.name) for var in self._session.model.inputs]
        results = self._session.run({name: Tensor(inputs[name]).numpy() for name in names})
        return collections.OrderedDict(
            (name, array.view(to_numpy_dtype(var._var.dtype)))
            for (name, var), array in zip(self._oup_dict.items(), results)
        )
