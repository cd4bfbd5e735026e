"""MegEngine's low-level graph: handles that add an id and a mutable name to our immutable nodes."""

import dataclasses
import itertools
import json
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any

from mgekit import ops
from mgekit.dtypes import Array
from mgekit.errors import GraphError, InputError
from mgekit.graph.model import Model
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.rewrite import rebuild_operator, rewrite, sort_topologically
from mgekit.graph.tensor import Tensor as Stored
from mgekit.megengine.device import Device, as_device
from mgekit.megengine.lazy import eager
from mgekit.megengine.lazy.dtype_rules import to_array, to_dtype, to_numpy_dtype
from mgekit.megengine.lazy.placement import set_leaf_device

#: The operators whose class in MegEngine is their type in a file, followed by "Forward".
FORWARD_TYPES = frozenset([
    "AdaptivePooling", "Argsort", "BatchConvBias", "BatchNorm", "ConvBias", "Convolution",
    "Convolution3D", "CvtColor", "DeformableConv", "DeformablePSROIPooling", "GroupLocal",
    "Pooling", "ROIAlign", "ROIPooling", "Remap", "Resize", "WarpAffine", "WarpPerspective",
])  # fmt: skip


def get_class_name(op: Operator) -> str:
    return f"{op.type}Forward" if op.type in FORWARD_TYPES else op.type


def get_operator_name(op: Operator) -> str:
    label = op.param.mode if "Elemwise" in op.type and op.params else op.type
    return op.name or (len(op.outputs) == 1 and op.output.name) or f"{label}[{op.serial}]"


def get_var_name(var: Var) -> str:
    suffix = f":o{var.index}" if len(var.owner.outputs) > 1 else ""
    return var.name or get_operator_name(var.owner) + suffix


def get_param_fields(op: Operator) -> dict[str, Any]:
    return dict(vars(op.param)) if op.params and hasattr(op.param, "_field_types") else {}


def rename_operator(op: Operator, name: str | None, var_names: Sequence[str | None]) -> Operator:
    """Return `op`, or a copy of it, with this name and these names for its outputs."""
    if op.name == name and [var.name for var in op.outputs] == list(var_names):
        return op
    data = op.data
    if op.tensors:
        data = tuple(
            dataclasses.replace(x, name=new_name) if x.name and var.name != new_name else x
            for x, var, new_name in zip(op.tensors, op.outputs, var_names)
        )
    return op.copy(data=data, config=dataclasses.replace(op.config, name=name), names=var_names)


def create_constant(data: Any, dtype: Any = None, name: str | None = None) -> Var:
    array, tensor_dtype = to_array(data, dtype)
    tensor = Stored(tensor_dtype, array.shape or (1,), array.reshape(array.shape or (1,)))
    return Operator("ImmutableTensor", data=(tensor,), names=[name]).output


def place_leaf(leaf: Var, device: Any) -> Var:
    """Return a copy of a constant or an input that is stored on `device`."""
    if device is None:
        return leaf
    tensor = dataclasses.replace(leaf.owner.tensors[0], device=str(as_device(device)))
    placed = leaf.owner.copy(data=(tensor,)).output
    set_leaf_device(placed, as_device(device))
    return placed


class VarNode:
    """A variable. `VarNode(x)` is `x`, since one class is both MegEngine's node and its wrapper."""

    graph: Graph
    id: int
    name: str
    _var: Var

    def __new__(cls, node: VarNode) -> VarNode:
        unwrap_vars([node])
        return node

    def __reduce__(self) -> str:
        raise TypeError("a VarNode cannot be pickled or copied; use dump_graph")

    @property
    def _node(self) -> VarNode:
        return self

    @property
    def owner(self) -> OpNode:
        return self.graph._operators[self._var.owner]

    op = owner

    @property
    def dtype(self) -> Any:
        return to_numpy_dtype(self._var.dtype)

    @property
    def device(self) -> Device:
        tensors = self._var.owner.tensors
        return as_device(tensors[self._var.index].device if tensors else None)

    comp_node = device

    @property
    def shape(self) -> tuple[Any, ...] | None:
        return self._var.dims if self._var.is_static else None

    @property
    def value(self) -> Array | None:
        value = self._var.value
        return None if value is None else value.view(to_numpy_dtype(self._var.dtype))

    def __repr__(self) -> str:
        return f"Var:{self.name}"


class OpNode:
    """An operator."""

    graph: Graph
    id: int
    priority: int
    _name: str
    _operator: Operator

    def _attach(self, graph: Graph, op: Operator) -> None:
        self.graph, self._operator, self.id = graph, op, next(graph._ids)
        self._name, self.priority = get_operator_name(op), op.config.priority
        graph._operators[op] = self
        for var in op.outputs:
            node = graph._vars[var] = object.__new__(VarNode)
            node.graph, node._var = graph, var
            node.id, node.name = next(graph._ids), get_var_name(var)

    @property
    def _node(self) -> OpNode:
        return self

    @property
    def name(self) -> str:
        return self._name

    @name.setter
    def name(self, name: str) -> None:
        self._name = name
        if len(self.outputs) == 1:
            self.outputs[0].name = name

    @property
    def type(self) -> str:
        return get_class_name(self._operator)

    @property
    def inputs(self) -> tuple[VarNode, ...]:
        return tuple(self.graph._vars[var] for var in self._operator.inputs)

    @property
    def outputs(self) -> tuple[VarNode, ...]:
        return tuple(self.graph._vars[var] for var in self._operator.outputs)

    @property
    def params(self) -> Any:
        """A dict. As in MegEngine, an operator of a loaded graph returns its JSON instead."""
        fields = get_param_fields(self._operator)
        if not self.graph._is_loaded:
            return fields
        return json.dumps(fields, default=lambda x: list(x) if isinstance(x, bytes) else vars(x))

    def __repr__(self) -> str:
        return f"Opr:{self.name}"


class _Options(SimpleNamespace):
    """The options of MegEngine's graph compiler. They change no result, and are only stored."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return vars(self).setdefault(name, _Options())


class PendingValue:
    """The callback of an `InputNode` or an `OutputNode`, which stores one value."""

    def __init__(self) -> None:
        self.value: Any = None
        #: The compiled function that waits for an input's value.
        self.function: CompiledFunction | None = None

    def __call__(self, *value: Any) -> Any:
        """Store `value`, or without one, remove and return the stored value."""
        previous, self.value = self.value, value[0] if value else None
        return previous


class Graph:
    """Owns the handles of some operators, and runs the function that was compiled last."""

    def __init__(self) -> None:
        self.options = _Options()
        self._vars: dict[Var, VarNode] = {}
        self._operators: dict[Operator, OpNode] = {}
        self._ids = itertools.count()
        self._is_loaded = False
        self._function: CompiledFunction | None = None

    def _wrap(self, var: Var, owner: OpNode | None = None) -> VarNode:
        """Return the handle of `var`. `owner` becomes the handle of its producer."""
        for op in sort_topologically([var], stop=self._vars):
            (owner if owner and op is var.owner else OpNode())._attach(self, op)
        return self._vars[var]

    def _wrap_outputs(self, model: Model) -> list[VarNode]:
        """Return a handle for each output of `model`, with the output's name."""
        nodes: list[VarNode] = []
        for var, name in zip(model.outputs, model.raw_output_names):
            is_named = var.owner.rules.is_input or self._wrap(var) in nodes
            if name and is_named and name != self._wrap(var).name:
                var = ops.copy(var)
            nodes.append(self._wrap(var))
            nodes[-1].name = name or nodes[-1].name
        return nodes

    def make_const(
        self, data: Any, dtype: Any = None, device: Any = None, name: str | None = None
    ) -> VarNode:
        return self._wrap(place_leaf(create_constant(data, dtype, name), device))

    def make_h2d(
        self, *, dtype: Any, device: Any, shape: Any = None, name: str | None = None
    ) -> VarNode:
        var = ops.input(name or f"h2d[{len(self._vars)}]", to_dtype(dtype), shape)
        return self._wrap(place_leaf(var, device))

    def make_input(self, *args: VarNode, **options: Any) -> VarNode:
        """Return the variable of a new `InputNode`, which takes the same arguments."""
        from mgekit.megengine.core.tensor.callback_nodes import InputNode  # it imports this module

        return InputNode(*args, graph=self, **options).outputs[0]

    def compile(self, *args: Any) -> CompiledFunction:
        """Compile the function that computes `args`: variables, or sequences of them."""
        nodes = [x for arg in args for x in (arg if isinstance(arg, Sequence) else [arg])]
        self._function = CompiledFunction(unwrap_vars(nodes))
        return self._function

    def _get_function(self) -> CompiledFunction:
        if self._function is None:
            raise GraphError("the graph has no function to run: call compile first")
        return self._function

    def execute(self) -> None:
        self._get_function().execute()

    def wait(self) -> None:
        self._get_function().wait()

    def __call__(self) -> None:
        self._get_function()()


def create_session(model: Model) -> Any:
    """Return a `Session` on the back end on which eager mode would evaluate `model`."""
    from mgekit.runtime.session import Session  # deferred to shorten start-up

    backend, device = eager.get_selected_backend()
    operators = [op for op in model.operators if op.type not in eager.LEAF_TYPES]
    has_static_inputs = all(var.is_static for op in operators for var in op.inputs)
    if (
        (backend, device) == ("auto", "cpu")
        and has_static_inputs
        and eager._is_small_graph(operators)
    ):
        backend = "numpy"
    return Session(model, backend=backend, device=device)


class CompiledFunction:
    """Runs a graph. A run that `execute` requests starts once every `InputNode` is set."""

    def __init__(self, outputs: list[Var]) -> None:
        model = Model(outputs)
        if model.inputs:
            raise GraphError(
                f"the inputs {[var.name for var in model.inputs]} have no values: replace each "
                "with an InputNode, as comp_graph_tools.convert_inputs does"
            )
        self._session, self._is_requested = create_session(model), False
        self._inputs = [
            op.data.function  # type: ignore[attr-defined]
            for op in model.operators
            if op.type == "InputCallback" and isinstance(op.data.function, PendingValue)  # type: ignore[attr-defined]
        ]
        for pending_value in self._inputs:
            pending_value.function = self

    def execute(self) -> None:
        self._is_requested = True
        self._run_if_ready()

    def _run_if_ready(self) -> None:
        if self._is_requested and all(x.value is not None for x in self._inputs):
            self._is_requested = False
            self._session.run({})

    def wait(self) -> None:
        if self._is_requested:
            raise InputError("the graph cannot finish: call set_value on each InputNode first")

    def __call__(self) -> None:
        self.execute()
        self.wait()


def unwrap_vars(nodes: Iterable[Any]) -> list[Var]:
    nodes = list(nodes)
    for node in nodes:
        if not isinstance(node, VarNode):
            raise TypeError(f"expected a VarNode of megbrain_graph, got {type(node).__name__}")
    return [node._var for node in nodes]


def get_graph(nodes: Sequence[VarNode], graph: Graph | None = None) -> Graph:
    """Return `graph`, or by default the graph of `nodes`, which must all belong to it."""
    unwrap_vars(nodes)
    graphs = {node.graph for node in nodes} | ({graph} if graph else set())
    if len(graphs) != 1:
        raise GraphError(f"the variables and graph= must select one graph, got {len(graphs)}")
    return graphs.pop()


def build_model(nodes: Sequence[VarNode]) -> Model:
    """Return the model that computes `nodes`, with the current names and priorities."""
    graph, outputs = get_graph(nodes), unwrap_vars(nodes)
    mapping = rewrite(outputs, copy=lambda op, inputs: copy_with_names(graph, op, inputs))
    return Model([mapping[var] for var in outputs])


def copy_with_names(graph: Graph, op: Operator, inputs: Sequence[Var]) -> dict[Var, Var]:
    """Rebuild `op` on `inputs`, with the names and the priority of its handle in `graph`."""
    node, copy = graph._operators[op], rebuild_operator(op, inputs)[op.output].owner
    copy = rename_operator(copy, node.name, [var.name for var in node.outputs])
    if node.priority != copy.config.priority:
        copy = copy.copy(config=dataclasses.replace(copy.config, priority=node.priority))
    return dict(zip(op.outputs, copy.outputs))


def set_priority_to_id(dest_vars: Sequence[VarNode]) -> None:
    """Make each operator's priority its id, unless it has one, so that a dump keeps their order."""
    graph = get_graph(dest_vars)
    for op in sort_topologically(unwrap_vars(dest_vars)):
        node = graph._operators[op]
        node.priority = node.priority or node.id
