"""Traversal of ONNX graphs and functions, which dispatches each node to its converter."""

import contextlib
import functools
import inspect
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import onnx

from mgekit import limits
from mgekit.dtypes import BOOL, get_numpy_dtype
from mgekit.errors import FormatError, GraphError, UnsupportedError
from mgekit.frontends.onnx import overflow_checks, value_folding
from mgekit.frontends.onnx.contrib_nodes import expand_contrib_nodes
from mgekit.frontends.onnx.converter_registry import (
    CONVERTERS,
    NEWEST_OPSET,
    NodeContext,
    SubgraphAttribute,
    require_supported,
)
from mgekit.frontends.onnx.dim_arithmetic import is_shape_like
from mgekit.frontends.onnx.model_file import OnnxFile
from mgekit.frontends.onnx.onnx_values import NARROWED_DTYPES, OnnxValue, wrap_constant, wrap_var
from mgekit.graph.inference import RULE_FAILURES
from mgekit.graph.nodes import Var, serials
from mgekit.graph.registry import as_list
from mgekit.graph.shapes import UnknownSize
from mgekit.graph.validation import create_unsupported_error

#: Data-movement operators, which can pass a sentinel such as the int64 maximum on to a Slice.
_SENTINEL_PRESERVING_OP_TYPES = ("Concat", "Unsqueeze", "Squeeze", "Reshape", "Where")
_LAYER_OP_TYPES = (
    "Conv",
    "ConvTranspose",
    "Gemm",
    "MatMul",
    "QLinearConv",
    "QLinearMatMul",
    "QGemm",
)


class _MissingInputError(Exception):
    """A node consumes the output of an unsupported node, which has already been recorded."""


_MISSING = object()  # the placeholder for an output of an unsupported node


@dataclass(frozen=True)
class _ImportScope:
    values: ChainMap[str, Any]
    opsets: Mapping[str, int]
    #: Inside a function, the attributes of the call.
    attributes: Mapping[str, Any]
    depth: int = 0
    #: Inside the function that defines a standard operator, that operator, which errors name.
    defining_op_type: str | None = None


class GraphImporter:
    """One conversion of a file's main graph."""

    def __init__(self, file: OnnxFile) -> None:
        self._file = file
        self._functions = {(f.domain, f.name, f.overload): f for f in file.proto.functions}
        self._unsupported: list[tuple[str, str]] = []
        self._node_count = 0
        self._has_layers = any(node.op_type in _LAYER_OP_TYPES for node in file.proto.graph.node)
        #: Whether the graph relies on the static dimensions of the inputs.
        self.uses_static_dims = False
        #: The ONNX dtypes whose arithmetic is checked for overflow at run time.
        self.narrowed: set[str] = set()

    def import_main_graph(self, inputs: Mapping[str, OnnxValue]) -> list[Any]:
        """Return the graph's outputs, or raise one error that lists all unsupported nodes."""
        proto = self._file.proto
        scope = _ImportScope(ChainMap(dict(inputs)), _parse_opsets(proto.opset_import), {})
        with contextlib.suppress(_MissingInputError):
            return self._import_graph(proto.graph, scope)
        raise create_unsupported_error("cannot import", self._unsupported)

    def _import_graph(self, graph: onnx.GraphProto, scope: _ImportScope) -> list[Any]:
        weights: dict[str, Any] = {tensor.name: tensor for tensor in graph.initializer}
        weights |= {tensor.values.name: tensor for tensor in graph.sparse_initializer}
        scope.values.update(weights)
        return self._import_nodes(graph.node, [info.name for info in graph.output], scope)

    def _import_nodes(
        self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str], scope: _ImportScope
    ) -> list[Any]:
        limits.NESTING.check(scope.depth)
        nodes = list(expand_contrib_nodes(nodes, scope.opsets.get("", 0)))
        live, used_names = sort_live_nodes(nodes, outputs)
        data_names = overflow_checks.find_data_names(live, outputs)
        for node in live:
            self._node_count += 1
            limits.OPERATORS.check(self._node_count)
            try:
                used_outputs = [name in used_names for name in node.output]
                is_data = not data_names.isdisjoint(node.output)
                results = self._import_node(node, used_outputs, is_data, scope)
            except _MissingInputError:
                results = [_MISSING] * len(node.output)
            except UnsupportedError as error:
                if self._node_count > limits.OPERATORS.value or scope.defining_op_type:
                    raise
                self._unsupported.append((_format_op_type(node), str(error)))
                results = [_MISSING] * len(node.output)
            except (GraphError, *RULE_FAILURES) as error:
                if scope.defining_op_type:
                    raise
                name = node.name or next(iter(node.output), "")
                raise GraphError(
                    f"the {_format_op_type(node)} node {name!r} is invalid: {error}"
                ) from error
            scope.values.update((name, x) for name, x in zip(node.output, results) if name)
        values = [self._lookup_value(name, scope) for name in outputs]
        if any(value is _MISSING for value in values):
            raise _MissingInputError
        return values

    def _lookup_value(self, name: str, scope: _ImportScope) -> Any:
        if not name:
            return None
        values = next((values for values in scope.values.maps if name in values), None)
        if values is None:
            raise FormatError(f"the tensor {name!r} is used before any node produces it")
        if isinstance(values[name], onnx.TensorProto | onnx.SparseTensorProto):
            values[name] = wrap_constant(self._file.read_tensor(values[name]), name=name)
        return values[name]

    def _import_node(
        self, proto: onnx.NodeProto, used_outputs: list[bool], is_data: bool, scope: _ImportScope
    ) -> list[Any]:
        """`is_data` is false for a node that affects only the shapes of other tensors."""
        inputs = [self._lookup_value(name, scope) for name in proto.input]
        function = self._functions.get((proto.domain, proto.op_type, proto.overload))
        schema = None if function else _find_schema(proto, scope.opsets)
        if any(x is _MISSING for x in inputs):
            self._record_unsupported_nodes(proto, scope.opsets, set())
            raise _MissingInputError
        inputs = overflow_checks.skip_shape_checks(proto.op_type, inputs, is_data)
        attributes = dict(self._parse_attributes(proto.attribute, scope))
        if function is not None:
            defaults = dict(self._parse_attributes(function.attribute_proto, scope))
            return self._inline_function(
                function, inputs, defaults | attributes, used_outputs, scope
            )
        assert schema is not None
        for name in attributes:
            require_supported(name in schema.attributes, f"unknown attribute {name!r}")
        if not schema.min_input <= len(inputs) <= schema.max_input:
            raise GraphError(
                f"expected {schema.min_input} to {schema.max_input} inputs, got {len(inputs)}"
            )
        if proto.op_type in CONVERTERS:
            node = NodeContext(
                proto.op_type, scope.opsets[""], used_outputs, self._has_layers, self._node_count
            )
            since = next(serials)
            results = self._run_converter(node, inputs, attributes)
            if results and isinstance(results[0], OnnxValue):
                name = proto.name or next(iter(proto.output), "")
                results[0] = self._check_overflow(
                    node, name, is_data, inputs, attributes, results[0]
                )
            if any(used_outputs[len(results) :]):
                raise GraphError(
                    f"expected at most {len(results)} outputs, got {len(used_outputs)}"
                )
            names = [None if scope.depth else name for name in proto.output]
            return [
                value_folding.finalize_result(x, name, since) for x, name in zip(results, names)
            ]
        function = _get_function_body(schema, proto, scope.opsets[""], inputs, attributes)
        default_attributes = [
            a.default_value for a in schema.attributes.values() if a.default_value.type
        ]
        attributes = dict(self._parse_attributes(default_attributes, scope)) | attributes
        return self._inline_function(
            function, inputs, attributes, used_outputs, replace(scope, defining_op_type=schema.name)
        )

    def _check_overflow(
        self,
        node: NodeContext,
        name: str,
        is_data: bool,
        inputs: list[Any],
        attributes: dict[str, Any],
        result: OnnxValue,
    ) -> OnnxValue:
        def convert_node(op_type: str, operands: list[Any]) -> Var:
            (value,) = self._run_converter(replace(node, op_type=op_type), operands, attributes)
            return cast(OnnxValue, value).var

        checked = overflow_checks.add_overflow_check(
            node.op_type, inputs, attributes, result, convert_node, node_name=name, is_data=is_data
        )
        if checked is not result and result.dtype in NARROWED_DTYPES:
            self.narrowed.add(result.dtype)
        return checked

    def _inline_function(
        self,
        function: onnx.FunctionProto,
        inputs: list[Any],
        attributes: dict[str, Any],
        used_outputs: list[bool],
        scope: _ImportScope,
    ) -> list[Any]:
        values = dict.fromkeys(function.input) | dict(zip(function.input, inputs))
        opsets = {**scope.opsets, **_parse_opsets(function.opset_import)}
        function_scope = _ImportScope(
            ChainMap(values), opsets, attributes, scope.depth + 1, scope.defining_op_type
        )
        outputs = [name if is_used else "" for name, is_used in zip(function.output, used_outputs)]
        return self._import_nodes(function.node, outputs, function_scope)

    def _run_converter(
        self, node: NodeContext, inputs: list[Any], attributes: dict[str, Any]
    ) -> list[Any]:
        folded = value_folding.fold_64_bit_node(node, inputs, attributes)
        if folded is not None:
            return [folded]
        converter = CONVERTERS[node.op_type]
        for name in attributes:
            require_supported(
                _has_parameter(converter, name), f"the attribute {name!r} is not supported"
            )
        tensors = [x for x in inputs if isinstance(x, OnnxValue)]
        preserves_sentinels = node.op_type in _SENTINEL_PRESERVING_OP_TYPES and any(
            x.array is None for x in tensors
        )
        clamped = preserves_sentinels and any(x.exceeds_int32 for x in tensors)
        if clamped:
            inputs = [x and x.saturate_to_int32() for x in inputs]
        try:
            results = as_list(converter(node, *inputs, **attributes))
        except UnknownSize:
            raise UnsupportedError(
                "an input has a dynamic dimension or rank where a static one is required"
            ) from None
        self.uses_static_dims |= node.uses_static_dims
        for i, x in enumerate(results):
            if isinstance(x, Var):
                rank = 0 if x.ndim == 1 and not any(entry.rank for entry in tensors) else x.ndim
                results[i] = wrap_var(x, "bool" if x.dtype == BOOL else tensors[0].dtype, rank)
        for x in results:
            if isinstance(x, OnnxValue) and isinstance(x.data, Var) and is_shape_like(x.data):
                x.data.get_elements()  # assigns symbols to its elements, which inference propagates
        return [replace(x, clamped=True) for x in results] if clamped else results

    def _parse_attributes(
        self, attributes: Iterable[onnx.AttributeProto], scope: _ImportScope
    ) -> Iterator[tuple[str, Any]]:
        for attribute in attributes:
            if not attribute.ref_attr_name:
                value = onnx.helper.get_attribute_value(attribute)
                yield attribute.name, self._parse_attribute(value, scope)
            elif attribute.ref_attr_name in scope.attributes:
                yield attribute.name, scope.attributes[attribute.ref_attr_name]

    def _parse_attribute(self, value: Any, scope: _ImportScope) -> Any:
        if isinstance(value, list):
            return [self._parse_attribute(item, scope) for item in value]
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
            return self._file.read_tensor(value)
        if isinstance(value, onnx.GraphProto):
            return SubgraphAttribute(functools.partial(self._import_subgraph, value, scope))
        return value

    def _import_subgraph(
        self, graph: onnx.GraphProto, scope: _ImportScope, inputs: Sequence[Any]
    ) -> list[Any]:
        if len(inputs) != len(graph.input):
            raise GraphError(
                f"the subgraph {graph.name!r} expects {len(graph.input)} inputs, got {len(inputs)}"
            )
        values = scope.values.new_child({info.name: x for info, x in zip(graph.input, inputs)})
        return self._import_graph(graph, replace(scope, values=values, depth=scope.depth + 1))

    def _record_unsupported_nodes(
        self, proto: onnx.NodeProto, opsets: Mapping[str, int], seen: set[Any]
    ) -> None:
        """Record the unsupported operators inside a node whose inputs are unavailable."""
        stack = [proto]
        while stack:
            node = stack.pop()
            key = (node.domain, node.op_type, node.overload)
            for attribute in node.attribute:
                stack += expand_contrib_nodes(attribute.g.node, opsets.get("", 0))
            if key in self._functions:
                stack += [] if key in seen else self._functions[key].node
                seen.add(key)
                continue
            try:
                _find_schema(node, opsets)
            except UnsupportedError as error:
                self._unsupported.append((_format_op_type(node), str(error)))


def _format_op_type(node: onnx.NodeProto) -> str:
    label = f"{node.domain}.{node.op_type}" if node.domain else str(node.op_type)
    return label if label.isprintable() else repr(label)


def _parse_opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in imports}


def is_supported(schema: onnx.defs.OpSchema) -> bool:
    defined = schema.has_function or schema.has_context_dependent_function  # type: ignore[attr-defined]
    return schema.since_version <= NEWEST_OPSET and (schema.name in CONVERTERS or defined)


def _find_schema(node: onnx.NodeProto, opsets: Mapping[str, int]) -> onnx.defs.OpSchema:
    require_supported(
        node.domain in ("", "ai.onnx"), f"domain must be 'ai.onnx', got {node.domain!r}"
    )
    if "" not in opsets:
        raise FormatError("opset_import has no entry for the default domain 'ai.onnx'")
    opset, newest = opsets[""], onnx.defs.onnx_opset_version()
    require_supported(
        opset <= newest, f"the onnx package supports opsets up to {newest}, got {opset}"
    )
    exists = isinstance(node.op_type, str) and opset > 0 and onnx.defs.has(node.op_type, opset)
    require_supported(exists, f"the operator is not defined in opset {opset}")
    schema = onnx.defs.get_schema(node.op_type, opset)
    require_supported(
        is_supported(schema), f"no converter for operator version {schema.since_version}"
    )
    return schema


@functools.cache
def _has_parameter(converter: Any, attribute: str) -> bool:
    parameters = inspect.signature(converter).parameters
    return attribute in parameters or any(p.kind == p.VAR_KEYWORD for p in parameters.values())


def _get_function_body(
    schema: Any, proto: onnx.NodeProto, opset: int, inputs: list[Any], attributes: dict[str, Any]
) -> onnx.FunctionProto:
    """Return the function body that ONNX's schema defines for this node."""
    dependent = not schema.has_function
    versions = (
        schema.context_dependent_function_opset_versions
        if dependent
        else schema.function_opset_versions
    )
    version = max((v for v in versions if v <= opset), default=min(versions))
    if not dependent:
        return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(version))
    names = [name if x is not None else "" for name, x in zip(proto.input, inputs)]
    node = onnx.helper.make_node(proto.op_type, names, proto.output, **attributes)
    types = [_create_type_proto(x).SerializeToString() for x in inputs]
    try:
        body = schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), types
        )
    except (RuntimeError, onnx.shape_inference.InferenceError) as error:
        raise GraphError(" ".join(str(error).split())) from None
    require_supported(body, "ONNX defines no function body for these input types and attributes")
    return onnx.FunctionProto.FromString(body)


def _create_type_proto(x: Any) -> onnx.TypeProto:
    if not isinstance(x, OnnxValue):
        require_supported(x is None, "each input must be a tensor, got a sequence")
        return onnx.TypeProto()
    dtype = get_numpy_dtype(x.dtype) if x.dtype == "bfloat16" else np.dtype(x.dtype)
    dims = [dim if isinstance(dim, int) else None for dim in x.dims]
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(dtype), dims)


def sort_live_nodes(
    nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]
) -> tuple[list[onnx.NodeProto], set[str]]:
    """Return the live nodes in topological order, and the tensor names that they consume."""
    producers = {name: i for i, node in enumerate(nodes) for name in node.output if name}
    used_names = {name for name in outputs if name}
    order: list[int] = []
    seen: set[int] = set()
    # A depth-first walk, since some tools write their nodes out of order.
    stack = [(producers[name], False) for name in reversed(outputs) if name in producers]
    while stack:
        i, finished = stack.pop()
        if finished:
            order.append(i)
        elif i not in seen:
            seen.add(i)
            consumed = [name for name in _find_consumed_names(nodes[i]) if name]
            used_names.update(consumed)
            stack.append((i, True))
            stack += [(producers[name], False) for name in reversed(consumed) if name in producers]
    return [nodes[i] for i in order], used_names


def _find_consumed_names(node: onnx.NodeProto) -> Iterator[str]:
    """Yield the node's inputs, and the outer-scope tensors that its subgraphs capture."""
    yield from node.input
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        local_names = {name for body_node in graph.node for name in body_node.output}
        local_names.update([x.name for x in graph.input], [x.name for x in graph.initializer])
        read = [name for body_node in graph.node for name in _find_consumed_names(body_node)]
        yield from (
            name for name in read + [x.name for x in graph.output] if name not in local_names
        )
