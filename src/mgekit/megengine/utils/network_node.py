"""The mutable nodes of a `Network`. `compile` rebuilds a node's immutable operator after an edit.

A `VarNode` is a tensor, so every function accepts it. `_classify_tensor` observes the results: one
that depends on a `VarNode` becomes a `VarNode` too, and is never materialized.
"""

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from mgekit import ops
from mgekit.dtypes import Array
from mgekit.formats.mge.wire import schema
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.rewrite import rebuild_operator, sort_topologically
from mgekit.megengine.config import use_symbolic_shape
from mgekit.megengine.core.tensor import graph_nodes
from mgekit.megengine.core.tensor.graph_nodes import Graph
from mgekit.megengine.device import as_device
from mgekit.megengine.lazy import eager
from mgekit.megengine.lazy.dtype_rules import to_array, to_dtype
from mgekit.megengine.lazy.lazy_tensor import LazyTensor, bind_hooks, state
from mgekit.megengine.lazy.operands import promote_operands
from mgekit.megengine.tensor import Tensor
from mgekit.megengine.utils.comp_graph_tools import get_dep_vars

_nodes_by_var: weakref.WeakValueDictionary[Var, VarNode] = weakref.WeakValueDictionary()
#: The variables of ordinary tensors, at which the search for a `VarNode` stops.
_tensors_by_var: weakref.WeakValueDictionary[Var, LazyTensor] = weakref.WeakValueDictionary()


class NetworkNode:
    name: Any


class VarNode(NetworkNode, Tensor):
    """A variable of a `Network`. `VarNode(x)` creates one for the low-level variable `x`."""

    owner: OpNode
    graph: Graph
    #: Whether no user holds this node, so that a new tensor may take its position.
    _is_placeholder: bool
    #: The variables that `_nodes_by_var` maps to this node.
    _keys: list[Var]
    _consumers: weakref.WeakSet[OpNode]

    def __init__(self, var: Any, *, owner_opr: Any = None, name: str | None = None) -> None:
        (source,) = [var._var] if isinstance(var, Tensor) else graph_nodes.unwrap_vars([var])
        self._scalar = False
        self._adopt_node(import_var(source, getattr(var, "graph", None) or Graph()))
        self.owner, self.name = owner_opr or self.owner, name or self.name

    def _adopt_node(self, node: VarNode) -> None:
        """Take the position of `node` in its graph, or if the user has that node, follow it."""
        if not node._is_placeholder:
            node = import_var(ops.identity(node._var), node.graph)
        self._move_from(node)
        self._is_placeholder = False

    def _move_from(self, node: VarNode) -> None:
        self.owner, self.graph, self.name = node.owner, node.graph, node.name
        self._var, self._keys, self._consumers = node._var, node._keys, node._consumers
        for nodes in (self.owner.outputs, *(op.inputs for op in self._consumers)):
            nodes[:] = [self if x is node else x for x in nodes]
        _nodes_by_var.update(dict.fromkeys(self._keys, self))

    @classmethod
    def _create_placeholder(cls, var: Var, owner: OpNode, graph: Graph) -> VarNode:
        node = cls.__new__(cls)
        node.owner, node.graph, node.name = owner, graph, graph_nodes.get_var_name(var)
        node._scalar, node._is_placeholder = False, True
        node._consumers, node._keys = weakref.WeakSet(), []
        node._rebind(var)
        return node

    def _rebind(self, var: Var) -> None:
        for key in self._keys:
            _nodes_by_var.pop(key, None)
        self._var, self._keys = var, [var]
        _nodes_by_var[var] = self

    def _vacate(self) -> VarNode:
        """Move a new node into the position of this one, and return it."""
        node = VarNode.__new__(VarNode)
        node._scalar, node._is_placeholder = self._scalar, False
        node._move_from(self)
        return node

    def _set_var(self, var: Var, scalar: bool = False) -> None:
        """An in-place operation. The consumers of the previous value keep that value."""
        if not hasattr(self, "owner"):  # a replayed call copied the class of an earlier result
            self.__class__ = Tensor  # type: ignore[assignment]
            return self._set_var(var, scalar)
        self._vacate()
        self._scalar = scalar
        return self._adopt_node(import_var(var, self.graph))

    def _read_value(self) -> Array:
        if not self._var.is_known:
            operators = sort_topologically([self._var], stop=_VarSet(lambda var: var.is_known))
            if names := [op.output.name for op in operators if op.rules.is_input]:
                raise ValueError(f"{self!r} has no value, because it depends on the inputs {names}")
        (array,) = eager.evaluate_vars([self._var])
        return array.reshape(()) if self._scalar else array

    @property
    def var(self) -> graph_nodes.VarNode:
        node = self.graph._wrap(self._var)
        node.name = self.name
        return node

    @property
    def id(self) -> int:
        return id(self)

    @property
    def users(self) -> list[OpNode]:
        consumers = [op for op in self._consumers if any(x is self for x in op.inputs)]
        return sorted(consumers, key=lambda op: op._operator.serial)

    @property
    def device(self) -> Any:
        return getattr(self.owner, "device", None) or super().device

    @property
    def partial_shape(self) -> tuple[Any, ...]:
        if self._scalar:
            return ()
        return self._var.dims if self._var.is_static else self._read_value().shape

    _tuple_shape = partial_shape

    @property
    def shape(self) -> Any:
        if use_symbolic_shape():
            return self.shapeof()
        return self.partial_shape if self._var.is_static else None

    def __bool__(self) -> bool:
        """False, so that `node in nodes` compares by identity although `==` builds an operator."""
        return False

    def __repr__(self) -> str:
        return f"VarNode:{self.name}"


class OpNode(NetworkNode):
    """An operator of a `Network`. Edit its `inputs`, `params` or `name`, and then dump."""

    type: str
    _classes: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls) -> None:
        OpNode._classes.setdefault(cls.__name__, cls)

    def _initialize(self, op: Operator, inputs: Sequence[VarNode], graph: Graph) -> None:
        self._operator, self.inputs, self.type = op, list(inputs), op.type
        self.params = graph_nodes.get_param_fields(op)
        self.outputs = [VarNode._create_placeholder(var, self, graph) for var in op.outputs]
        self.name = (
            self.outputs[0].name if len(op.tensors) == 1 else graph_nodes.get_operator_name(op)
        )
        for node in inputs:
            node._consumers.add(self)

    @property
    def id(self) -> int:
        return id(self)

    @property
    def priority(self) -> int:
        return self._operator.config.priority

    def _rebuild_operator(self) -> Operator:
        op, inputs = self._operator, [node._var for node in self.inputs]
        if op.type == "Elemwise" and len({var.dtype for var in inputs}) > 1:
            inputs = promote_operands(*inputs)
            self.inputs = [import_var(var, self.outputs[0].graph) for var in inputs]
            inputs = [node._var for node in self.inputs]
        if self.params != graph_nodes.get_param_fields(op):
            return op.copy(inputs, params=[type(op.param)(**self.params), *op.params[1:]])
        return rebuild_operator(op, inputs)[op.output].owner

    def compile(self) -> None:
        """Apply the edits of this node. Those of its inputs must have been applied."""
        names = [node.name for node in self.outputs]
        self._operator = graph_nodes.rename_operator(self._rebuild_operator(), self.name, names)
        for node in self.inputs:
            node._consumers.add(self)
        for node, var in zip(self.outputs, self._operator.outputs, strict=True):
            node._rebind(var)

    def take_outputs(self, other: OpNode) -> None:
        """Become the producer of the variables of `other`, which keep their names."""
        upstream = {node.owner for node in get_dep_vars(self.outputs)}
        for node, own_node in zip(other.outputs[:], self.outputs[:], strict=True):
            previous = node._vacate()  # for the operators upstream of this one
            consumers = set(previous._consumers) - upstream
            node._move_from(own_node)
            node.name = previous.name
            previous.name = f"{previous.name}:replaced"
            own_node._consumers, own_node._keys = weakref.WeakSet(), []
            for op in consumers:
                op.inputs[:] = [node if x is previous else x for x in op.inputs]
                node._consumers.add(op)
        if other not in upstream:
            other.outputs = list(self.outputs)

    def __repr__(self) -> str:
        mode = f":{self.params['mode']}" if "Elemwise" in self.type else ""
        return f"{self.name}{{{self.type}{mode}}}"


class ReadOnlyOpNode(OpNode):
    """An operator that has no class of its own."""


class _SourceNode(OpNode):
    """An input or a constant. It has the name of its variable."""

    @property
    def name(self) -> Any:
        return self.outputs[0].name

    @name.setter
    def name(self, name: str) -> None:
        self.outputs[0].name = name

    def _initialize(self, op: Operator, inputs: Sequence[VarNode], graph: Graph) -> None:
        super()._initialize(op, inputs, graph)
        self.outputs[0]._is_placeholder = False
        self.device = as_device(op.tensors[0].device)
        self.shape: Any = op.output.shape
        self.dtype = self.outputs[0].dtype

    def _replace_tensor(self, **changes: Any) -> Operator:
        op = self._operator
        changes = {key: x for key, x in changes.items() if x is not getattr(op.tensors[0], key)}
        return op.copy(data=(dataclasses.replace(op.tensors[0], **changes),))

    def _rebuild_operator(self) -> Operator:
        if as_device(self.device) == self._operator.tensors[0].device:
            return self._operator
        return self._replace_tensor(device=str(as_device(self.device)))


class Host2DeviceCopy(_SourceNode):
    """An input. Its `shape`, `dtype` and `device` can be assigned."""

    def __init__(
        self, shape: Any = None, dtype: Any = None, name: str | None = None, device: Any = None
    ) -> None:
        op = ops.input(name or f"input[{id(self)}]", to_dtype(dtype or "float32"), shape).owner
        self._initialize(op, [], Graph())
        self.device = as_device(device)

    def _rebuild_operator(self) -> Operator:
        var, shape = self._operator.output, None if self.shape is None else tuple(self.shape)
        if (var.shape, var.dtype) != (shape, to_dtype(self.dtype)):
            new = ops.input(self.name, to_dtype(self.dtype), shape).owner
            self._operator = var.owner.copy(params=new.params, data=new.data)
            self.params = graph_nodes.get_param_fields(new)
        return super()._rebuild_operator()


class ConstOpBase(_SourceNode):
    def __init__(
        self, data: Any, name: str | None = None, device: Any = None, graph: Graph | None = None
    ) -> None:
        (tensor,) = graph_nodes.place_leaf(graph_nodes.create_constant(data), device).owner.tensors
        op = Operator(type(self).__name__, data=(tensor,), names=[name])
        self._initialize(op, [], graph or Graph())
        self.device = as_device(device)

    def numpy(self) -> Array:
        return self.outputs[0].numpy()

    def set_value(self, data: Any, device: Any = None) -> None:
        array, dtype = to_array(data)
        array = array.reshape(array.shape or (1,))
        self._operator = self._replace_tensor(dtype=dtype, shape=array.shape, source=array)
        self.device = as_device(device or self.device)
        self.compile()
        self.shape, self.dtype = array.shape, self.outputs[0].dtype


class ImmutableTensor(ConstOpBase):
    pass


class SharedDeviceTensor(ConstOpBase):
    pass


for _op_type in schema.TYPES:
    _name = f"{_op_type}Forward" if _op_type in graph_nodes.FORWARD_TYPES else _op_type
    if _name not in OpNode._classes:
        globals()[_name] = type(_name, (OpNode,), {"type": _op_type, "__module__": __name__})


@dataclasses.dataclass
class _VarSet:
    """The set of the variables for which a predicate is true."""

    predicate: Callable[[Var], bool]

    def __contains__(self, var: Any) -> bool:
        return self.predicate(var)


def import_var(var: Var, graph: Graph, is_loaded: bool = False) -> VarNode:
    """Return the node of `var`, and create the missing nodes upstream of it.

    Each new node has a copy of its operator, since an ordinary tensor may share the original.
    Unless the graph `is_loaded` from a file, every leaf that has a value becomes a constant.
    """
    nodes: dict[Var, VarNode] = {}

    def get_node(var: Var) -> VarNode:
        return nodes[var] if var in nodes else _nodes_by_var[var]

    for op in sort_topologically([var], stop=_nodes_by_var):
        inputs = [get_node(x) for x in op.inputs]
        is_shared = not is_loaded and not any(x in _nodes_by_var for x in op.inputs)
        if is_shared and op.type in eager.LEAF_TYPES and op.tensors[0].source is not None:
            copy = Operator(eager.CONSTANT, data=op.data, names=op.names)
        else:
            copy = rebuild_operator(op, [x._var for x in inputs])[op.output].owner
        node = object.__new__(OpNode._classes.get(graph_nodes.get_class_name(copy), ReadOnlyOpNode))
        node._initialize(copy, inputs, graph)
        for original, output in zip(op.outputs, node.outputs):
            nodes[original] = output
            output._is_placeholder &= not is_loaded
            if not is_shared:  # the other outputs of `op` must resolve to the same node
                output._keys.append(original)
                _nodes_by_var[original] = output
    return get_node(var)


def _classify_tensor(tensor: Any) -> None:
    """Make `tensor` a `VarNode` if its new variable depends on one."""
    if not _nodes_by_var:
        return
    var = tensor._var
    is_classified = _VarSet(lambda x: x in _nodes_by_var or x in _tensors_by_var)
    operands = [var, *(x for op in sort_topologically([var], is_classified) for x in op.inputs)]
    source = next((x for x in operands if x in _nodes_by_var), None)
    if source is None:
        _tensors_by_var[var] = tensor
        return
    state.pending.pop(id(tensor), None)
    for key in [key for key, value in _tensors_by_var.items() if value is tensor]:
        del _tensors_by_var[key]
    tensor.__class__ = VarNode
    tensor._adopt_node(import_var(var, _nodes_by_var[source].graph))


bind_hooks.append(_classify_tensor)
