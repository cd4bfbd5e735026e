"""Translation of the lowered IR to Python statements, in which names are still placeholders.

`$v3` is a variable, `$c3` a constant tensor, `$[a.b]` the member with that key, and `$device` the
device of the inputs. Dimensions stay Python scalars where possible, since `torch.export` traces
those symbolically, but cannot trace the elements of a tensor.
"""

import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mgekit.dtypes import Array
from mgekit.export.pytorch.state_dict_keys import group_keys_by_prefix
from mgekit.onnx_ir.nodes import Graph, Node, Value

VARIABLE = re.compile(r"\$v\d+")


class Weight(NamedTuple):
    key: str
    #: The weight, in the shape of the graph value that refers to it.
    array: Array
    is_trainable: bool


class Argument(NamedTuple):
    name: str
    text: str
    #: An argument with a default is passed by keyword, and omitted if it has that value.
    default: str | None = None


class Member(NamedTuple):
    """The constructor call of an attribute of a module."""

    callee: str
    arguments: tuple[Argument, ...]


@dataclass
class Statement:
    """One statement. For an assignment, `expression` is the right-hand side."""

    targets: list[str]
    expression: str
    #: Whether `expression` is instead a whole block, such as a loop, that sets the targets.
    is_block: bool = False
    #: The tensor's name in the model, which identifies the module that it belongs to.
    origin: str = ""
    #: Whether it must not be inlined into another statement, as for the call of a submodule.
    is_standalone: bool = False

    @property
    def uses(self) -> list[str]:
        return [name for name in VARIABLE.findall(self.expression) if name not in self.targets]

    @property
    def text(self) -> str:
        return (
            self.expression if self.is_block else f"{', '.join(self.targets)} = {self.expression}"
        )


@dataclass
class SourceProgram:
    #: The model's name for each input variable.
    inputs: dict[str, str] = field(default_factory=dict)
    #: The shape that each input must have. Dimensions with the same name must be equal.
    input_shapes: list[tuple[int | str, ...]] = field(default_factory=list)
    lines: list[Statement] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    #: The variables that hold Python scalars.
    scalar_variables: set[str] = field(default_factory=set)
    layers: dict[str, Member] = field(default_factory=dict)
    #: By key, in the shape of the PyTorch parameter.
    weights: dict[str, Weight] = field(default_factory=dict)
    constants: list[Array] = field(default_factory=list)


class ScalarList(NamedTuple):
    """A tensor of rank 0 or 1 whose elements are Python expressions."""

    items: list[str]
    is_scalar: bool = False


#: `(translator, node, *inputs)` returns an expression, or None if it has defined the outputs.
type NodeTranslator = Callable[..., str | ScalarList | None]


def format_literal(number: Any) -> str:
    """Return the shortest literal that round-trips at the precision of `number`."""
    number = np.asarray(number).reshape(())[()]
    if number.dtype.kind in "biu":
        return repr(number.item())
    if not math.isfinite(number):
        return "torch.nan" if math.isnan(number) else "-torch.inf" if number < 0 else "torch.inf"
    if number % 1 == 0:  # the largest float32 would otherwise be rounded out of its range
        return repr(float(number))
    return repr(float(str(number if number.itemsize > 2 else np.float32(number))))


def remove_dead_statements(lines: Sequence[Statement], results: Sequence[str]) -> list[Statement]:
    live_names, live_lines = (
        {name for expression in results for name in VARIABLE.findall(expression)},
        [],
    )
    for line in reversed(lines):
        if not live_names.isdisjoint(line.targets):
            live_names.update(line.uses)
            live_lines.append(line)
    return live_lines[::-1]


class Translator:
    """The state of a translation, which each entry of the operator table receives."""

    def __init__(
        self, table: Mapping[str, NodeTranslator], weights: Mapping[Value, Weight]
    ) -> None:
        self.table, self.result = table, SourceProgram()
        self.lines: list[Statement] = []
        #: The values that are weights, or reshapes of weights.
        self.weights = dict(weights)
        self.variables: dict[Value, str] = {}
        self.scalars: dict[Value, ScalarList] = {}
        self._stored = {weight.key: weight for weight in weights.values()}
        self._keys_by_prefix = group_keys_by_prefix(self._stored)
        self._constants: dict[Any, str] = {}
        self._counter, self._origin = itertools.count(), ""

    def translate_graph(self, graph: Graph, names: Sequence[str]) -> SourceProgram:
        # The first pass finds the layers, which decide the shape in which each weight is stored.
        for _ in range(2):
            self.variables = {value: self.create_variable() for value in graph.inputs}
            self.result.inputs = dict(zip(self.variables.values(), names))
            self.result.lines, self.result.outputs = self.translate_block(graph)
        self.result.weights = self._stored
        self.result.input_shapes = [
            tuple(dim if isinstance(dim, int) else dim.name or "" for dim in value.dims or ())
            for value in graph.inputs
        ]
        return self.result

    def translate_block(self, graph: Graph) -> tuple[list[Statement], list[str]]:
        """Return the live statements of `graph`, and the expressions of its outputs."""
        outer, self.lines = self.lines, []
        for node in graph.nodes:
            self._origin = node.name or ""
            result = self.table[node.op_type](self, node, *self.prepare_inputs(node))
            if isinstance(result, ScalarList):
                self.scalars[node.outputs[0]] = result
            elif result is not None:
                self.lines.append(
                    Statement(self.define_variables(node.outputs), result, origin=self._origin)
                )
        results = [self.format_tensor(value) for value in self.prepare_outputs(graph)]
        lines, self.lines = self.lines, outer
        return remove_dead_statements(lines, results), results

    def prepare_inputs(self, node: Node) -> Sequence[Value | None]:
        """Return the values to pass to the entry of `node`. A subclass may cast them."""
        return node.inputs

    def prepare_outputs(self, graph: Graph) -> Sequence[Value]:
        """Return the values that the block of `graph` results in. A subclass may cast them."""
        return graph.outputs

    def wrap_value(self, value: Value, template: str) -> Value:
        """Return a tensor variable for `template`, in which `{}` stands for `value`."""
        result = Value(value.emitter, value.dtype, dims=value.dims)
        expression = template.format(self.format_tensor(value))
        self.lines.append(
            Statement(self.define_variables([result]), expression, origin=self._origin)
        )
        return result

    def create_variable(self, is_scalar: bool = False) -> str:
        name = f"$v{next(self._counter)}"
        self.result.scalar_variables.update([name] if is_scalar else [])
        return name

    def define_variables(self, values: Sequence[Value]) -> list[str]:
        self.variables.update((value, self.create_variable()) for value in values)
        return [self.variables[value] for value in values]

    def assign_scalar(self, expression: str) -> str:
        """Assign a scalar to a variable, so that the tensor that it is read from can be freed."""
        self.lines.append(
            Statement([self.create_variable(is_scalar=True)], expression, origin=self._origin)
        )
        return self.lines[-1].targets[0]

    def format_tensor(self, value: Value | None) -> str:
        if value is None:
            return "None"
        if weight := self.weights.get(value):
            shape = weight.array.shape
            is_stored = shape == self._stored[weight.key].array.shape
            return f"$[{weight.key}]" + ("" if is_stored else f".reshape({shape})")
        if scalars := self.scalars.get(value):
            data = scalars.items[0] if scalars.is_scalar else f"[{', '.join(scalars.items)}]"
            return f"torch.tensor({data}, dtype=torch.{value.dtype}, device=$device)"
        if (array := value.array) is None:
            return self.variables[value]
        key = (value.dtype, array.shape, array.tobytes()) if array.size <= 1024 else id(array)
        if key not in self._constants:
            self._constants[key] = f"$c{len(self.result.constants)}"
            self.result.constants.append(array)
        return self._constants[key]

    def get_scalars(self, value: Value | None) -> ScalarList | None:
        """Return the elements of a shape tensor or a short constant as Python expressions."""
        if value is not None and (x := value.array) is not None and x.ndim <= 1 and x.size <= 64:
            return ScalarList([format_literal(item) for item in x.reshape(-1)], x.ndim == 0)
        return None if value is None else self.scalars.get(value)

    def format_items(self, value: Value) -> str:
        """Format the elements of a vector as the arguments of a call."""
        scalars = self.get_scalars(value)
        return ", ".join(scalars.items) if scalars else f"*{self.format_tensor(value)}.tolist()"

    def format_item(self, value: Value) -> str:
        if value.array is not None:
            return format_literal(value.array)
        scalars = self.get_scalars(value)
        return scalars.items[0] if scalars else f"{self.format_tensor(value)}.item()"

    def format_scalar(self, value: Value, *others: Value) -> str | None:
        """Format `value` as a Python scalar, if that keeps the rank of its broadcast result."""
        scalars = self.scalars.get(value)
        if value.array is not None and value.array.size == 1:
            rank = value.array.ndim
        elif scalars and len(scalars.items) == 1:
            rank = int(not scalars.is_scalar)
        else:
            return None
        keeps_rank = rank == 0 or any(len(other.dims or ()) >= rank for other in others)
        return f"({self.format_item(value)})" if keeps_rank else None

    def format_operands(self, a: Value, b: Value) -> tuple[str, str]:
        """Format the operands of a binary operation, of which one may become a Python scalar."""
        if second := self.format_scalar(b, a):
            return self.format_tensor(a), second
        return self.format_scalar(a, b) or self.format_tensor(a), self.format_tensor(b)

    def get_weight_shape(self, value: Value) -> tuple[int, ...]:
        """Return the shape of `value` if it is a weight, and otherwise an empty tuple."""
        return self.weights[value].array.shape if value in self.weights else ()

    def define_layer(
        self, callee: str, arguments: Sequence[Argument], **parts: Value | None
    ) -> str | None:
        """Define a layer that owns the weights `parts`. Return None if their keys do not match."""
        candidates = {part: self.weights.get(value) for part, value in parts.items() if value}
        weights = {part: weight for part, weight in candidates.items() if weight}
        if not weights or len(weights) < len(candidates):
            return None
        first = next(iter(weights.values()))
        key = first.key.rpartition(".")[0]
        if not key or any(weight.key != f"{key}.{part}" for part, weight in weights.items()):
            return None
        if len(self._keys_by_prefix[key]) > len(weights):
            return None
        dtype = Argument("dtype", f"torch.{first.array.dtype.name}", "torch.float32")
        member = Member(callee, (*arguments, dtype))
        if self.result.layers.setdefault(key, member) != member:
            return None
        self._stored.update((weight.key, weight) for weight in weights.values())
        return f"$[{key}]"

    def mark_as_buffer(self, value: Value) -> None:
        key = self.weights[value].key
        self._stored[key] = self._stored[key]._replace(is_trainable=False)
