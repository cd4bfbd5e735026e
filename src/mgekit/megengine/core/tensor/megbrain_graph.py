"""MegEngine's low-level graph API."""
# ruff: noqa: F401

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mgekit import ops
from mgekit.errors import UnsupportedError
from mgekit.megengine.core.ops import builtin
from mgekit.megengine.core.tensor import graph_files
from mgekit.megengine.core.tensor.callback_nodes import (
    AttrOutputNode,
    InputNode,
    OutputNode,
    TensorAttr,
    ValueOutputNode,
    VirtualDepNode,
    input_callback,
    output_callback,
)
from mgekit.megengine.core.tensor.graph_files import (
    CompGraphDumpResult,
    SerializationMetadata,
    deserialize_infer_option,
)
from mgekit.megengine.core.tensor.graph_nodes import (
    Graph,
    OpNode,
    VarNode,
    build_model,
    get_graph,
    set_priority_to_id,
    unwrap_vars,
)
from mgekit.megengine.tensor import wrap_var


class CompGraphLoadResult(NamedTuple):
    graph: Graph
    output_vars_dict: dict[str, VarNode]
    output_vars_list: list[VarNode]
    metadata: SerializationMetadata


def load_graph(fpath: Any) -> CompGraphLoadResult:
    model, metadata = graph_files.load_model(fpath)
    graph = Graph()
    graph._is_loaded = True
    for op in model.operators:  # so that ids follow the order of the file
        graph._wrap(op.output)
    outputs = graph._wrap_outputs(model)
    return CompGraphLoadResult(graph, dict(zip(model.output_names, outputs)), outputs, metadata)


def dump_graph(
    output_vars: Mapping[str, VarNode] | Sequence[VarNode], **options: Any
) -> tuple[bytes, CompGraphDumpResult]:
    """Return the contents of a file. `options` are those of `graph_files.serialize_model`."""
    if isinstance(output_vars, Mapping):
        if len(set(output_vars.values())) != len(output_vars):
            raise AssertionError(f"output_vars must name each variable once, got {output_vars}")
        for name, var in output_vars.items():
            var.name = name
        output_vars = list(output_vars.values())
    return graph_files.serialize_model(build_model(list(output_vars)), **options)


def optimize_for_inference(dest_vars: Sequence[VarNode], **kwargs: Any) -> tuple[Any, int]:
    """Return the optimized variables, and the options as the metadata stores them."""
    encoded_options = graph_files.encode_infer_options(kwargs)
    model = graph_files.optimize_model(build_model(dest_vars), encoded_options)
    return get_graph(dest_vars)._wrap_outputs(model), encoded_options


def modify_opr_algo_strategy_inplace(dest_vars: Sequence[VarNode], strategy: str) -> None:
    """Only "HEURISTIC" is accepted, since the back end selects its own kernels."""
    if strategy != "HEURISTIC":
        raise UnsupportedError(f"strategy must be 'HEURISTIC', got {strategy!r}")


def apply_normal_varnode(op: Any, *args: VarNode) -> list[VarNode]:
    """Add the operator `op`, an instance of a class of `core.ops.builtin`, to the graph."""
    graph, inputs = get_graph(args), unwrap_vars(args)
    if any(var.optional_dims is None for var in inputs) and isinstance(op, builtin.Elemwise):
        outputs = [ops.elemwise(builtin.get_mode_name(op.mode), *inputs)]  # a tensor needs a rank
    else:
        outputs = [x._var for x in builtin.apply(op, *map(wrap_var, inputs))]
    return [graph._wrap(var) for var in outputs]
