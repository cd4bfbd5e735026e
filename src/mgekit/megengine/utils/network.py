"""`Network`: a dump as a mutable graph."""

import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from mgekit.errors import MgekitError
from mgekit.graph.model import Model
from mgekit.megengine import serialization
from mgekit.megengine.config import set_symbolic_shape as set_symbolic_shape
from mgekit.megengine.core.tensor import graph_files, graph_nodes
from mgekit.megengine.core.tensor.megbrain_graph import load_graph
from mgekit.megengine.logger import get_logger
from mgekit.megengine.utils.comp_graph_tools import find_vars_by_name, get_dep_vars, get_oprs_seq
from mgekit.megengine.utils.network_node import (
    Host2DeviceCopy,
    ImmutableTensor,
    OpNode,
    VarNode,
    import_var,
)
from mgekit.megengine.utils.node_filter import NodeFilter as NodeFilter
from mgekit.megengine.utils.node_filter import as_oprnode as as_oprnode
from mgekit.megengine.utils.node_filter import as_varnode as as_varnode


def _get_matches(nodes: NodeFilter, unique: bool, query: Any) -> Any:
    if unique and nodes.as_count() != 1:
        raise AssertionError(f"{query!r} must match one node, but matches {nodes.as_count()}")
    return nodes.as_unique() if unique else nodes.as_list()


class Network:
    """The graph that computes `output_vars`. Functions on its variables add operators to it."""

    def __init__(self) -> None:
        self.output_vars: list[VarNode] = []
        self.graph = graph_nodes.Graph()
        self._metadata = graph_files.SerializationMetadata()

    @classmethod
    def load(cls, model_path: Any, outspec: Sequence[str] | None = None) -> Network:
        """Load a dump. `outspec` selects variables by name in place of its outputs."""
        network, loaded = cls(), load_graph(model_path)
        outputs = loaded.output_vars_list
        network._metadata = loaded.metadata
        network.output_vars = network._import_model(
            graph_nodes.build_model(find_vars_by_name(outputs, outspec) if outspec else outputs)
        )
        return network

    def _import_model(self, model: Model) -> list[VarNode]:
        nodes = [import_var(var, self.graph, is_loaded=True) for var in model.outputs]
        for node, name in zip(nodes, model.raw_output_names):
            node.name = name or node.name
        return nodes

    def _compile(self, outputs: Sequence[VarNode]) -> Model:
        """Apply the edits upstream of `outputs`, and return the model that computes them."""
        for op in get_oprs_seq(outputs, False, False):
            op.compile()
        return Model([node._var for node in outputs])

    @property
    def metadata(self) -> dict[str, Any] | None:
        """The metadata. A `user_info` that `megengine.load` rejects is returned as bytes."""
        stored = self._metadata
        if not stored.is_valid:
            return None
        try:
            user_info = serialization.load(io.BytesIO(stored.user_info or b""))
        except MgekitError:
            user_info = stored.user_info
        return {
            "user_info": user_info,
            "graph_modified": stored.graph_modified,
            "optimized_for_inference": stored.optimized_for_inference,
        } | graph_files.deserialize_infer_option(stored.optimize_options)

    def optimize_for_inference(self, dest_vars: Any, **kwargs: Any) -> list[VarNode]:
        model = self._compile([dest_vars] if isinstance(dest_vars, VarNode) else dest_vars)
        encoded_options = graph_files.encode_infer_options(kwargs)
        return self._import_model(graph_files.optimize_model(model, encoded_options))

    def dump(
        self,
        file: Any,
        *,
        keep_var_name: int = 1,
        keep_opr_name: bool = False,
        keep_param_name: bool = False,
        keep_opr_priority: bool = False,
        strip_info_file: Any = None,
        append_json: bool = False,
        optimize_for_inference: bool = True,
        append: bool = False,
        user_info: Any = None,
        enable_metadata: bool = True,
        **kwargs: Any,
    ) -> graph_files.CompGraphDumpResult:
        """Write the graph to `file`. `kwargs` are the options of `optimize_for_inference`."""
        for key in ("arg_names", "output_names"):
            if kwargs.pop(key, None):
                get_logger(__name__).warning("%s has no effect; rename the variables instead", key)
        model, encoded_options = graph_files.optimize_if_enabled(
            self._compile(self.output_vars), optimize_for_inference, kwargs
        )
        content, result = graph_files.serialize_model(
            model,
            keep_var_name=keep_var_name,
            keep_opr_name=keep_opr_name,
            keep_param_name=keep_param_name,
            keep_opr_priority=keep_opr_priority,
            strip_info_file=strip_info_file,
            append_json=append_json,
            metadata=graph_files.create_metadata(enable_metadata, user_info, True, encoded_options),
        )
        graph_files.write_content(file, content, append)
        return result

    def make_const(self, data: Any, name: str | None = None, device: Any = None) -> VarNode:
        return ImmutableTensor(data, name, device, self.graph).outputs[0]

    def make_input_node(
        self, shape: Any, dtype: Any, name: str | None = None, device: Any = None
    ) -> VarNode:
        node = Host2DeviceCopy(shape, dtype, name, device).outputs[0]
        node.graph = self.graph
        return node

    def add_output(self, *vars: VarNode) -> None:
        self.output_vars[:] = dict.fromkeys([*self.output_vars, *self.add_dep_oprs(*vars)])

    def remove_output(self, *vars: VarNode) -> None:
        for var in set(vars).difference(self.output_vars):
            get_logger(__name__).warning("cannot remove %r, which is not an output", var)
        self.output_vars[:] = [var for var in self.output_vars if var not in set(vars)]

    def add_dep_oprs(self, *vars: VarNode) -> list[VarNode]:
        """Return `vars` as a list. Each has had its operators since it was created."""
        return NodeFilter(vars or self.output_vars).check_type(VarNode).as_list()

    def modify_opr_names(self, modifier: str | Callable[[str], str]) -> None:
        """Prefix the name of each operator with `modifier` and a dot, or pass it to `modifier`."""
        for op in self.all_oprs:
            name = f"{modifier}.{op.name}" if isinstance(modifier, str) else modifier(op.name)
            if not isinstance(name, str):
                raise TypeError(f"modifier must return a str, got {name!r}")
            op.name = name

    def reset_batch_size(self, batchsize: int, *, blacklist: Iterable[str] = ()) -> None:
        """Set the first dimension of each input, except for those named in `blacklist`."""
        inputs = self.data_providers_filter.as_dict()
        for name in set(blacklist):
            if inputs.pop(name, None) is None:
                raise AssertionError(f"blacklist must contain names of inputs, got {name!r}")
        shapes = {name: op.shape for name, op in inputs.items()}
        if len({shape[0] for shape in shapes.values()}) != 1:
            raise AssertionError(f"the inputs must have one batch size, got the shapes {shapes}")
        for op in inputs.values():
            op.shape = (batchsize, *op.shape[1:])
        self._compile(self.output_vars)

    def replace_vars(self, repl_dict: Mapping[VarNode, VarNode]) -> None:
        """Make the consumers of each key use its value, which may be computed from that key."""
        self.add_dep_oprs(*repl_dict, *repl_dict.values())
        upstream = {old: {x.owner for x in get_dep_vars(new)} for old, new in repl_dict.items()}
        for op in self.all_oprs:
            op.inputs[:] = [
                repl_dict[x] if x in repl_dict and op not in upstream[x] else x for x in op.inputs
            ]
        self._compile(self.output_vars)

    def replace_oprs(self, repl_dict: Mapping[OpNode, OpNode]) -> None:
        """Make each value of `repl_dict` the owner of its key's outputs."""
        for old, new in repl_dict.items():
            if len(old.outputs) != len(new.outputs):
                raise AssertionError(
                    f"{new!r} must have the {len(old.outputs)} outputs of {old!r}, got "
                    f"{len(new.outputs)}"
                )
        for old, new in repl_dict.items():
            if old is not new:
                replaced = dict(zip(new.outputs, old.outputs))
                new.take_outputs(old)
                self.output_vars[:] = [replaced.get(var, var) for var in self.output_vars]
        self._compile(self.output_vars)

    def get_opr_by_type(self, oprcls: type, unique: bool = True) -> Any:
        return _get_matches(self.opr_filter.type(oprcls), unique, oprcls)

    def get_opr_by_name(self, name: str, unique: bool = True) -> Any:
        return _get_matches(self.opr_filter.name(name), unique, name)

    def get_var_by_name(self, name: str, unique: bool = True) -> Any:
        return _get_matches(self.var_filter.name(name), unique, name)

    def get_var_receive_oprs(self, var: VarNode) -> list[OpNode]:
        return self.opr_filter.has_input(var).as_list()

    def get_dep_oprs(self, var: Any) -> list[OpNode]:
        return get_oprs_seq(var, False, False)

    @property
    def input_vars(self) -> list[VarNode]:
        return get_dep_vars(self.output_vars, "Host2DeviceCopy")

    @property
    def dest_vars(self) -> list[VarNode]:
        return self.output_vars

    @property
    def all_oprs(self) -> list[OpNode]:
        return self.get_dep_oprs(self.output_vars)

    @property
    def all_vars(self) -> list[VarNode]:
        return get_dep_vars(self.output_vars)

    @property
    def opr_filter(self) -> NodeFilter:
        return NodeFilter(self.all_oprs)

    @property
    def var_filter(self) -> NodeFilter:
        return NodeFilter(self.all_vars)

    @property
    def params_filter(self) -> NodeFilter:
        return self.opr_filter.param_provider()

    @property
    def data_providers_filter(self) -> NodeFilter:
        return self.opr_filter.data_provider()

    @property
    def all_vars_dict(self) -> dict[str, VarNode]:
        return self.var_filter.as_dict()

    @property
    def all_oprs_dict(self) -> dict[str, OpNode]:
        return self.opr_filter.as_dict()
