"""Serialization of the lowered IR as an ONNX model."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mgekit.dtypes import Array, get_dtype_name
from mgekit.graph.naming import NameScope
from mgekit.onnx_ir.nodes import ElementType, Graph, Node, Value
from mgekit.onnx_ir.rewrite import find_live_nodes

if TYPE_CHECKING:
    import onnx

ELEMENT_TYPES = {
    "float32": 1,
    "uint8": 2,
    "int8": 3,
    "uint16": 4,
    "int16": 5,
    "int32": 6,
    "int64": 7,
    "bool": 9,
    "float16": 10,
    "float64": 11,
    "uint32": 12,
    "uint64": 13,
    "complex64": 14,
    "bfloat16": 16,
}
#: The supported opsets, each with the oldest IR version that allows it.
IR_VERSIONS = {11: 6, 12: 7, 13: 7, 14: 7, 15: 8, 16: 8, 17: 8, 18: 8, 19: 9, 20: 9}
IR_VERSIONS |= {21: 10, 22: 10, 23: 11, 24: 12, 25: 13, 26: 13, 27: 13, 28: 14}
#: Constants that feed shapes must be inline, and they are all far below this many bytes.
_INLINE_LIMIT = 1024

#: Stores a large constant outside the model, and returns the entries of its `external_data`.
type ExternalDataStore = Callable[[str, Array], dict[str, str]]


def serialize_graph(
    model: onnx.ModelProto,
    graph: Graph,
    opset: int,
    input_names: Sequence[str],
    output_names: Sequence[str],
    store: ExternalDataStore | None = None,
) -> onnx.ModelProto:
    """Fill the empty `model` with the live nodes of `graph`, and return it.

    The caller creates `model`, so that `Session` need not import `onnx`. All of `input_names` and
    `output_names` must differ.
    """
    model.ir_version, model.producer_name = IR_VERSIONS[opset], "mgekit"
    model.opset_import.add(domain="", version=opset)
    writer = _ProtoWriter(model.graph, store, [*input_names, *output_names])
    writer.write_graph(model.graph, graph, input_names, output_names)
    for domain in sorted(writer.domains):
        model.opset_import.add(domain=domain, version=1)
    return model


class _ProtoWriter:
    def __init__(
        self,
        main_graph: onnx.GraphProto,
        store: ExternalDataStore | None,
        reserved_names: Sequence[str],
    ) -> None:
        self._main_graph, self._store = main_graph, store
        #: The domains of the nodes whose type has the form "domain:type".
        self.domains: set[str] = set()
        self._names: dict[Value, str] = {}
        self._scope = NameScope(reserved_names)
        self._constants: dict[Any, str] = {}

    def write_graph(
        self,
        proto: onnx.GraphProto,
        graph: Graph,
        input_names: Sequence[str],
        output_names: Sequence[str],
    ) -> None:
        proto.name = self._generate_name("graph")
        for value, name in zip(graph.inputs, input_names, strict=True):
            self._names[value] = name
            _write_value_info(proto.input.add(name=name), value)
        nodes = find_live_nodes(graph)
        produced = {value for node in nodes for value in node.outputs}
        for value, name in zip(graph.outputs, output_names, strict=True):
            if value not in produced or value in self._names:  # an input, a constant or a duplicate
                copy = Value(value.emitter, value.dtype, dims=value.dims)
                nodes.append(Node("Identity", [value], [copy], {}))
                value = copy
            self._names[value] = name
            _write_value_info(proto.output.add(name=name), value)
        for node in nodes:
            self._write_node(proto.node.add(), node)

    def _write_node(self, proto: onnx.NodeProto, node: Node) -> None:
        domain, _, op_type = node.op_type.rpartition(":")
        if domain:
            proto.domain = domain
            self.domains.add(domain)
        proto.op_type = op_type
        proto.name = self._generate_name(f"{node.name}/{op_type}" if node.name else op_type)
        inputs = [self._get_value_name(value, proto.name) if value else "" for value in node.inputs]
        while inputs and not inputs[-1]:
            inputs.pop()
        proto.input.extend(inputs)
        proto.output.extend(self._get_value_name(value, proto.name) for value in node.outputs)
        for name, value in node.attributes.items():
            self._write_attribute(proto.attribute.add(name=name), value)

    def _write_attribute(self, proto: onnx.AttributeProto, value: Any) -> None:
        if isinstance(value, ElementType):
            proto.type, proto.i = proto.INT, ELEMENT_TYPES[value]
        elif isinstance(value, str):
            proto.type, proto.s = proto.STRING, value.encode()
        elif isinstance(value, float | np.floating):
            proto.type, proto.f = proto.FLOAT, float(value)
        elif isinstance(value, np.ndarray):
            proto.type = proto.TENSOR
            _write_tensor_type(proto.t, value).raw_data = value.tobytes()
        elif isinstance(value, Graph):
            proto.type = proto.GRAPH
            inputs = [self._generate_name(x.name or "in") for x in value.inputs]
            self.write_graph(
                proto.g, value, inputs, [self._generate_name("out") for _ in value.outputs]
            )
        elif not isinstance(value, list | tuple):
            proto.type, proto.i = proto.INT, int(value)
        elif any(isinstance(item, str) for item in value):
            proto.type = proto.STRINGS
            proto.strings.extend(item.encode() for item in value)
        elif any(isinstance(item, float | np.floating) for item in value):
            proto.type = proto.FLOATS
            proto.floats.extend(map(float, value))
        else:
            proto.type = proto.INTS
            proto.ints.extend(map(int, value))

    def _get_value_name(self, value: Value, node_name: str) -> str:
        if value not in self._names:
            if value.array is None:
                self._names[value] = self._generate_name(value.name or f"{node_name}_out")
            else:
                self._names[value] = self._add_initializer(
                    value.array, value.name or f"{node_name}_in"
                )
        return self._names[value]

    def _add_initializer(self, array: Array, name_hint: str) -> str:
        is_small = array.nbytes <= _INLINE_LIMIT
        # With session.x64quantprecision, ONNX Runtime fails if weights share their zero points.
        is_shared = is_small and not (array.dtype == "int8" and array.ndim <= 1)
        key: Any = id(array)
        if is_shared:
            key = get_dtype_name(array.dtype), array.shape, array.tobytes()
        if key not in self._constants:
            name = self._constants[key] = self._generate_name(name_hint)
            tensor = _write_tensor_type(self._main_graph.initializer.add(name=name), array)
            if is_small or self._store is None:
                tensor.raw_data = array.tobytes()
            else:
                tensor.data_location = tensor.EXTERNAL
                for entry_key, entry_value in self._store(name, array).items():
                    tensor.external_data.add(key=entry_key, value=entry_value)
        return self._constants[key]

    def _generate_name(self, name_hint: str) -> str:
        return self._scope.add_name(name_hint.encode(errors="replace").decode())


def _write_value_info(info: onnx.ValueInfoProto, value: Value) -> None:
    info.type.tensor_type.elem_type = ELEMENT_TYPES[value.dtype]
    if value.dims is not None:
        shape = info.type.tensor_type.shape
        shape.SetInParent()
        for dim in value.dims:
            if isinstance(dim, int):
                shape.dim.add(dim_value=dim)
            else:
                shape.dim.add(dim_param=dim.name)


def _write_tensor_type(tensor: onnx.TensorProto, array: Array) -> onnx.TensorProto:
    tensor.data_type = ELEMENT_TYPES[get_dtype_name(array.dtype)]
    tensor.dims.extend(array.shape)
    return tensor
