"""Converts the inert records of a `.tm` file to modules and their recorded calls.

The records are treated only as data. Every function and class comes from `function_table` or from
the caller. The links between nodes and expressions form long chains, and are never followed.
"""

import collections
import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from mgekit import limits
from mgekit.errors import FormatError, InputError, UnsupportedError
from mgekit.formats.weights.pickles import PickleReader, is_array
from mgekit.formats.weights.unpickle import Name, PickleRecord, unpickle
from mgekit.graph.inference import RULE_FAILURES
from mgekit.graph.model import Model
from mgekit.megengine.core.tensor.dtype import QuantDtypeMeta
from mgekit.megengine.lazy.dtype_rules import to_dtype
from mgekit.megengine.module.module import Module
from mgekit.megengine.quantization.quantize import TO_QUANTIZED
from mgekit.megengine.quantization.utils import QParams, QuantMode
from mgekit.megengine.tensor import Parameter, Tensor
from mgekit.megengine.traced_module import function_table
from mgekit.megengine.traced_module.call_interpreter import (
    TracedCall,
    TracedModule,
    TracedNode,
    TracedProgram,
)

type FunctionOverrides = Mapping[str, Callable[..., Any]]

_CONSTANTS: dict[str, Any] = {
    "Ellipsis": ...,
    "bool": bool,
    "bool_": bool,
    "int": int,
    "long": int,
    "float": float,
    **{f"float{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"{u}int{bits}": np.dtype(f"{u}int{bits}") for u in ("", "u") for bits in (8, 16, 32, 64)},
}
_MAPPINGS = {"dict": dict, "defaultdict": dict, "OrderedDict": collections.OrderedDict}
_QPARAMS_FIELDS = "mode", "dtype_meta", "scale", "zero_point"
_MAX_NAME_LENGTH = 200


def load_model(
    data: memoryview, functions: FunctionOverrides | None = None, integer: bool = False
) -> Model:
    """Return the graph of the `.tm` file `data`. The other arguments are as in `mgekit.load`."""
    module = read_module(data, functions, integer)
    with _translate_errors():
        return module.to_model()


def read_module(
    data: memoryview, functions: FunctionOverrides | None = None, integer: bool = False
) -> TracedModule:
    """Return the TracedModule at the root of the pickle, or the only one in a root dict or list."""
    root = unpickle(data)
    members = [x for _, x in root.pairs] if isinstance(root, PickleRecord) else root
    traced_records = [
        x for x in [root, *(members if isinstance(members, list | tuple) else ())] if _is_traced(x)
    ]
    if len(traced_records) != 1:
        raise FormatError(
            f"the pickle must contain 1 TracedModule at its top level, got {len(traced_records)}"
        )
    reader = _RecordReader(len(data), functions or {}, integer)
    with _translate_errors():
        module: TracedModule = reader.read_value(traced_records[0])
    if integer and not reader.has_integer_layers:
        raise InputError(
            "integer=True requires QAT layers, but the TracedModule has no QAT layers; use "
            "mgekit.quantize"
        )
    return module


@contextlib.contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise FormatError("the modules of the TracedModule are nested too deeply") from None
    except (*RULE_FAILURES, StopIteration) as error:
        # The message of a KeyError contains its key, which may be very large.
        detail = (
            "a field is missing" if isinstance(error, KeyError) else str(error)[:_MAX_NAME_LENGTH]
        )
        raise FormatError(
            f"the TracedModule is damaged: {detail or 'a list is too short'}"
        ) from error


def _is_traced(value: Any) -> bool:
    return isinstance(value, PickleRecord) and value.kind == "TracedModule"


def _validate_name(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"a name must be a str, got {type(value).__name__}")
    return value[:_MAX_NAME_LENGTH]


def _parse_qualified_name(name: Any) -> tuple[str, str]:
    """Return (module name, name). Release 1.6 pickles a global, and later releases the pair."""
    module_name, name = (name.module, name.name) if isinstance(name, Name) else name
    return _validate_name(module_name), _validate_name(name)


class _RecordReader:
    """Converts records to objects. A malformed record raises a built-in exception."""

    def __init__(self, file_size: int, functions: FunctionOverrides, integer: bool) -> None:
        self.arrays = PickleReader(file_size)
        self.functions, self.integer = functions, integer
        self.has_integer_layers = False
        #: The records that are already converted, because tensors and modules may be shared.
        self.objects: dict[PickleRecord, Any] = {}
        self.max_depth, self.max_calls = (
            limits.PICKLE_DEPTH.value,
            limits.TRACED_CALLS.value,
        )
        # Without shared containers, each step here corresponds to at least one pickle opcode.
        self.steps_left = min(limits.EXPANSION.value * file_size, limits.TRACED_STEPS.value)

    def consume_steps(self, steps: int, depth: int = 0) -> None:
        self.steps_left -= steps
        if self.steps_left < 0:
            raise limits.EXPANSION.create_limit_error()
        if depth > self.max_depth:
            raise limits.PICKLE_DEPTH.create_limit_error()

    def read_fields(self, record: Any) -> dict[str, Any]:
        """Return the attributes of an object, or the entries of a dict that have str keys."""
        state = record if record.state is None else record.state
        pairs = (state[1] if isinstance(state, tuple) else state).pairs  # a pair if it has slots
        self.consume_steps(1 + len(pairs) // 2)
        return {key: value for key, value in pairs if isinstance(key, str)}

    def read_value(self, item: Any, depth: int = 0) -> Any:
        """Convert an attribute or a constant."""
        self.consume_steps(1, depth)
        if isinstance(item, list | tuple):
            return type(item)([self.read_value(x, depth + 1) for x in item])
        if isinstance(item, Name):
            return _CONSTANTS.get(item.name, item)
        if not isinstance(item, PickleRecord):
            return item
        if item.kind in _MAPPINGS:
            entries = self.read_fields(item).items()
            return _MAPPINGS[item.kind]({k: self.read_value(x, depth + 1) for k, x in entries})
        if item not in self.objects:
            self.objects[item] = self.read_object(item, depth + 1)
        if isinstance(converted := self.objects[item], np.ndarray):
            self.arrays.budget.charge_bytes(converted.nbytes)  # each use of it is a copy
        return converted

    def read_object(self, record: PickleRecord, depth: int) -> Any:
        """Convert `record` to an object. A record of an unknown class is returned unchanged."""
        if is_array(record):
            array = self.arrays.read_array(record)
            return array[()] if isinstance(array, np.ndarray) and record.kind == "scalar" else array
        match record.kind:
            case "dtype":
                return self.arrays.read_dtype(record)
            case "CompNode" | "Device" | "Group":
                return None
            case "slice":
                return slice(*self.read_value(record.args, depth))
            case "QuantMode":
                return QuantMode(*self.read_value(record.args, depth))
            case "QuantDtypeMeta":
                return QuantDtypeMeta(*self.read_value(record.args, depth))
            case "QParams" | "LSQParams":
                fields = self.read_fields(record)
                return QParams(*(self.read_value(fields[key], depth) for key in _QPARAMS_FIELDS))
            case "TracedModule":
                return self.read_traced_module(self.read_fields(record), depth)
            case "_ModuleState":
                fields = self.read_fields(record)
                return self.read_layer(fields["module"], self.read_fields(fields["state"]), depth)
        if (data := self.arrays.find_tensor_data(record)) is not None:
            return self.read_tensor(record, self.read_value(data, depth), depth)
        if isinstance(record.state, PickleRecord) and "training" in (
            fields := self.read_fields(record)
        ):
            return self.read_layer(record.maker, fields, depth)
        return record

    def read_tensor(self, record: PickleRecord, array: Any, depth: int) -> Tensor:
        dtype = self.read_value(record.args[1], depth) if record.args else None
        tensor_class = Parameter if record.kind == "Parameter" else Tensor
        tensor = tensor_class._from_shared_array(np.asarray(array, order="C"), dtype)
        if record.state is not None:
            tensor._qparams = self.read_value(self.read_fields(record).get("qparams"), depth)
        return tensor

    def resolve_callable(self, module_name: str, name: str, builtin: Any) -> Any:
        """Return the caller's implementation of `name`, or `builtin`, or a stub that raises."""
        function = (
            self.functions.get(f"{module_name}.{name}") or builtin or self.functions.get(name)
        )
        return function or function_table.make_unsupported_stub(module_name, name)

    def read_layer(self, class_reference: Any, fields: dict[str, Any], depth: int) -> Module:
        """Restore a layer that was traced as a single call, without running its constructor."""
        module_name, name = _parse_qualified_name(class_reference)
        cls = self.resolve_callable(module_name, name, function_table.find_layer(module_name, name))
        if not isinstance(cls, type):
            cls = type("Layer", (Module,), {"forward": cls})
        layer: Any = object.__new__(cls)
        for key, item in fields.items():
            if _is_settable(cls, key):
                vars(layer)[key] = self.read_value(item, depth)
        if self.integer and cls in TO_QUANTIZED:
            return self.convert_to_integer_layer(layer)
        return layer

    def convert_to_integer_layer(self, layer: Any) -> Module:
        self.has_integer_layers = True
        try:
            return TO_QUANTIZED[type(layer)].from_qat_module(layer)
        except ValueError as error:
            raise UnsupportedError(
                f"integer=True cannot convert a {type(layer).__name__} layer: {error}"
            ) from None

    def read_traced_module(self, fields: dict[str, Any], depth: int) -> TracedModule:
        if self.integer and fields.get("is_qat"):
            raise UnsupportedError(
                "integer=True cannot convert the TracedModule: it has a user-defined QAT layer"
            )
        module = TracedModule()
        for key, item in fields.items():
            if (
                isinstance(item, PickleRecord)
                and item.kind not in _MAPPINGS
                and key not in vars(module)
            ):
                member = self.read_value(item, depth)
                if isinstance(member, Tensor | Module) and _is_settable(TracedModule, key):
                    vars(module)[key] = member
        graphs, results = fields["argdef_graph_map"].pairs, fields["argdef_outdef_map"].pairs
        if len(graphs) > 1:
            raise UnsupportedError(
                f"each traced submodule must have at most 1 graph, got {len(graphs)}, for "
                "different arguments"
            )
        if graphs:
            reader = _TracedGraphReader(self, module, depth)
            module._program = reader.read_program(
                graphs[0][1], results[0][1], fields.get("argspec")
            )
        return module


def _is_settable(cls: type, key: str) -> bool:
    """Whether a file may set the attribute `key`: not a method, a property or a private default."""
    if not hasattr(cls, key):
        return key != "_m_dump_modulestate"
    default = getattr(cls, key)
    return not (key.startswith("_") or callable(default) or isinstance(default, property))


class _TracedGraphReader:
    """Reads the graph of a TracedModule whose members are already converted."""

    def __init__(self, reader: _RecordReader, module: TracedModule, depth: int) -> None:
        self.reader, self.module, self.depth = reader, module, depth
        #: Maps each node's record to the member that it names, or to its `TracedNode`.
        self.node_values: dict[PickleRecord, Any] = {}
        self.qualname = ""

    def read_program(
        self, graph: PickleRecord, result: PickleRecord, argspec: Any
    ) -> TracedProgram:
        fields = self.reader.read_fields(graph)
        self_node, *input_nodes = fields["_inputs"]
        self.node_values[self_node], self.qualname = self.module, fields.get("_qualname", "")
        inputs, calls, call_count = self.read_nodes(input_nodes), [], 0
        for expression in fields["_exprs"]:
            steps_before = self.reader.steps_left
            call = self.read_call(expression.kind, self.reader.read_fields(expression))
            if call is not None:
                calls.append(call)
                callee_program = (
                    call.function._program if isinstance(call.function, TracedModule) else None
                )
                # A call with very many arguments counts as several.
                call_count += 1 + (steps_before - self.reader.steps_left) // 200
                call_count += callee_program.call_count if callee_program else 0
                if call_count > self.reader.max_calls:
                    raise limits.TRACED_CALLS.create_limit_error()
        outputs = self.unflatten_values(
            result, iter([self.node_values[node] for node in fields["_outputs"]])
        )
        names = self.reader.read_value(argspec.args[0][1:]) if argspec else ()
        return TracedProgram(names, inputs, calls, outputs, call_count)

    def read_nodes(self, records: list[PickleRecord]) -> list[TracedNode]:
        for record in records:
            fields = self.reader.read_fields(record)
            dtype, shape = (self.reader.read_value(fields.get(key)) for key in ("_dtype", "_shape"))
            self.node_values[record] = TracedNode(
                _validate_name(fields["_name"]),
                None if dtype is None else to_dtype(dtype),
                None if shape is None else tuple(map(operator.index, shape)),
            )
        return [self.node_values[record] for record in records]

    def read_call(self, expression_type: str, fields: dict[str, Any]) -> TracedCall | None:
        """Convert an expression to a call. Return None if it only names a member."""
        self.reader.consume_steps(len(fields["inputs"]))
        inputs, outputs = [self.node_values[node] for node in fields["inputs"]], fields["outputs"]
        args, kwargs = self.read_arguments(fields, inputs) if "arg_def" in fields else (inputs, {})
        function: Any
        match expression_type:
            case "GetAttr":
                path = fields["name"].split(".")
                self.node_values[outputs[0]] = functools.reduce(_get_member, path, inputs[0])
                return None
            case "Constant":
                value = self.reader.read_value(fields["value"], self.depth)
                if isinstance(value, Module):
                    self.node_values[outputs[0]] = value
                    return None
                label, function = "a constant", functools.partial(Tensor.detach, value)
            case "CallMethod" if fields["method"] == "__call__":
                function, *args = args
                if not isinstance(function, Module) or function is self.module:
                    raise TypeError(
                        f"the target of __call__ must be a submodule, got {type(function).__name__}"
                    )
                label = type(function).__name__
            case "CallMethod":
                name = _validate_name(fields["method"])
                label = f"Tensor.{name}"
                function = self.reader.resolve_callable(
                    "megengine", label, function_table.METHODS.get(name)
                )
            case "CallFunction":
                module_name, label = _parse_qualified_name(fields["func"])
                builtin = function_table.find_function(module_name, label)
                builtin = builtin and function_table.adapt_to_release(
                    builtin, fields.get("version")
                )
                function = self.reader.resolve_callable(module_name, label, builtin)
            case "Apply":
                label, function = self.read_operator(fields)
            case _:
                raise TypeError(
                    f"the expression type {_validate_name(expression_type)!r} is unknown"
                )
        return TracedCall(
            label, function, args, kwargs, self.read_nodes(outputs), self.get_scope(outputs)
        )

    def read_operator(self, fields: dict[str, Any]) -> tuple[str, Callable[..., Any]]:
        options = self.reader.read_value(fields.get("opdef_state") or fields["opdef"], self.depth)
        _, name = _parse_qualified_name(options.pop("opdef_type", None) or options.pop("type"))
        builtin = function_table.find_operator(name, options, len(fields["outputs"]))
        return name, self.reader.resolve_callable("megengine.core.ops.builtin", name, builtin)

    def get_scope(self, outputs: list[PickleRecord]) -> str:
        """Return the submodule path that `flatten` keeps in an output's name: "Net.a.b.[relu]"."""
        name = self.reader.read_fields(outputs[0]).get("_qualname", "") if outputs else ""
        relative_name = name.removeprefix(f"{self.qualname}.")
        return _validate_name(relative_name.rpartition(".[")[0]) if relative_name != name else ""

    def read_arguments(self, fields: dict[str, Any], inputs: list[Any]) -> tuple[Any, Any]:
        constants = {operator.index(i): self.reader.read_value(x) for i, x in fields["const_val"]}
        tensors, count = iter(inputs), len(inputs) + len(constants)
        flat = [constants[i] if i in constants else next(tensors) for i in range(count)]
        args, kwargs = self.unflatten_values(fields["arg_def"], iter(flat))
        return list(args), dict(kwargs)

    def unflatten_values(self, tree: PickleRecord, flat: Iterator[Any], depth: int = 0) -> Any:
        """Nest the next values of `flat` as `tree` does. User-defined containers become tuples."""
        self.reader.consume_steps(1, depth)
        if tree.kind == "LeafDef":
            return next(flat)
        fields = self.reader.read_fields(tree)
        container_type = fields["type"].name
        children = [
            self.unflatten_values(child, flat, depth + 1) for child in fields["children_defs"]
        ]
        if container_type in _MAPPINGS:
            return _MAPPINGS[container_type](
                zip(self.reader.read_value(fields["aux_data"]), children, strict=True)
            )
        if container_type in ("QParams", "LSQParams"):
            return QParams(*children[: len(_QPARAMS_FIELDS)])
        if container_type == "slice":
            return slice(*children)
        return children if container_type == "list" else tuple(children)


def _get_member(module: Any, name: str) -> Any:
    member = vars(module)[name]
    if not isinstance(member, Tensor | Module) or not isinstance(module, Module):
        raise TypeError(
            f"the attribute {_validate_name(name)!r} must be a module's tensor or submodule, got "
            f"{type(member).__name__}"
        )
    return member
