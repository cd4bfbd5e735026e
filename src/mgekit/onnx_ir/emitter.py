"""The builder of the lowered IR, which each operator's lowering calls.

Values know their element type, so that a lowering can read like its formula:

    g.op("Sqrt", x * x + 1)
"""

import itertools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import numpy as np

from mgekit._frozen import Frozen
from mgekit.dtypes import DType, get_dtype_name, get_numpy_dtype
from mgekit.errors import UnsupportedError
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.registry import as_list
from mgekit.graph.rewrite import decompose_operator, sort_topologically
from mgekit.graph.shapes import Shape
from mgekit.graph.validation import call_rule, check_size
from mgekit.onnx_ir.nodes import ElementType, Graph, Node, Value
from mgekit.onnx_ir.traits import RESHAPES

#: `(op, g, *values)`, as `Rules.lower`.
type Lowering = Callable[..., Any]

_RESULT_TYPES = {
    **dict.fromkeys(["Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"], "bool"),
    **dict.fromkeys(["IsNaN", "IsInf"], "bool"),
    **dict.fromkeys(["Shape", "Size", "ArgMax", "ArgMin", "NonZero", "NonMaxSuppression"], "int64"),
}
# Runtimes lack most kernels for narrow types, so a node computes in a wider one and casts back.
# Integers wrap on the way back, as they do in MegEngine.
_COMPUTE_DTYPES = {
    "bfloat16": "float32",
    **dict.fromkeys(["int8", "uint8", "int16", "uint16", "bool"], "int32"),
}
_DTYPE_AGNOSTIC = (
    RESHAPES
    | {"Transpose", "Concat", "Slice", "Split", "Gather", "GatherND", "GatherElements", "Compress"}
    | {"Cast", "Shape", "Size", "ConstantOfShape", "BitShift", "If", "Loop", "Scan"}
    | {"QuantizeLinear", "DequantizeLinear", "QLinearConv", "QLinearMatMul"}
    | {"ConvInteger", "MatMulInteger"}
)
_SHAPE_ARITHMETIC = {
    "Concat",
    "Slice",
    "Reshape",
    "Gather",
    "Add",
    "Sub",
    "Mul",
    "Div",
    "Mod",
    "ReduceProd",
}
_SEQUENCES = (np.ndarray, list, tuple)
_NATIVE_OPERATORS = {
    "bool": {"Not", "And", "Or", "Xor", "Equal", "NonZero", "Expand", "Tile"},
    "int8": {"MaxPool", "Resize", "Pad", "Expand", "Tile"},
    "uint8": {"MaxPool", "Resize", "Pad", "Expand", "Tile", "DepthToSpace"},
}


class ExactLowering(Frozen):
    """A `Lowering` that preserves all the rounding that the operator's own rule does."""

    lowering: Lowering

    def __call__(self, *arguments: Any) -> Any:
        return self.lowering(*arguments)


class Emitter:
    """Collects nodes. Later passes and the serializer drop the dead ones."""

    def __init__(
        self,
        opset: int,
        lowerings: Mapping[str, Lowering] | None = None,
        exact: Container[Var] = (),
        stream: int = 0,
    ) -> None:
        """`lowerings` are tried, by operator type, before an operator's own rule.

        They may round differently, so only an `ExactLowering` is used for the variables in
        `exact`. Graphs with different values of `stream` draw different random numbers.
        """
        self.opset = opset
        #: A new id for each random node, which goes into its seed.
        self.random_node_ids = itertools.count(stream << 32)
        self.nodes: list[Node] = []
        self._lowerings = lowerings or {}
        self._names: Mapping[Var, str] = {}
        self._name: str | None = None
        self._needed: set[Var] = set()
        self._exact = exact
        #: Whether the operator that is being lowered produces an exact variable, or consumes one.
        self.produces_exact = self._consumes_exact = False

    def graph(
        self,
        inputs: Sequence[Var],
        outputs: Sequence[Var],
        names: Mapping[Var, str],
        outer_dtypes: Mapping[DType, DType] | None = None,
    ) -> Graph:
        """Lower a whole graph. Inputs and outputs of a dtype in `outer_dtypes` get another."""
        self._names, outer = names, outer_dtypes or {}
        graph_inputs = [
            self.placeholder(outer.get(var.dtype, var.dtype), var.optional_dims) for var in inputs
        ]
        values = {var: self.cast(value, var.dtype) for var, value in zip(inputs, graph_inputs)}
        results = self.emit(outputs, values)
        for var, value in values.items():
            value.name = value.name or names.get(var)
        graph_outputs = [
            self.cast(x, outer.get(var.dtype, var.dtype)) for var, x in zip(outputs, results)
        ]
        return Graph(graph_inputs, graph_outputs, self.nodes)

    def op(self, op_type: str, *inputs: Any, result: str | None = None, **attributes: Any) -> Value:
        """A node with one output, whose type is that of its data unless `result` names another.

        A number among the inputs becomes a rank-0 constant of the data's type, a list of ints an
        int64 vector, and an array a constant. None leaves an optional input out.
        """
        return self.ops(op_type, *inputs, results=[result], **attributes)[0]

    def ops(
        self, op_type: str, *inputs: Any, results: Sequence[str | None], **attributes: Any
    ) -> list[Value]:
        """`op`, for a node with one output for each entry of `results`."""
        first = 1 if op_type == "Where" else 0  # the first input that is data
        values = [self.const(x) if isinstance(x, _SEQUENCES) else x for x in inputs]
        typed = [x for x in values[first:] if isinstance(x, Value)]
        dtype = compute_dtype = typed[0].dtype if typed else "float32"
        values = [x if x is None or isinstance(x, Value) else self.const(x, dtype) for x in values]
        is_shape_arithmetic = False
        if op_type in _SHAPE_ARITHMETIC and "float" not in dtype:
            data = [x for x in typed if x.dtype == dtype and x.array is None]
            is_shape_arithmetic = bool(data) and all((x.source or x).is_shape_value for x in data)
        if is_shape_arithmetic and dtype == "int32":
            compute_dtype = (
                "int64"  # shape arithmetic stays in ONNX's type, without a Cast at every step
            )
        elif op_type not in _DTYPE_AGNOSTIC and op_type not in _NATIVE_OPERATORS.get(dtype, ()):
            compute_dtype = _COMPUTE_DTYPES.get(dtype, dtype)
            if dtype == "float16" and (self.produces_exact or self._consumes_exact):
                compute_dtype = "float32"  # a runtime that widens by itself skips the rounding
        if compute_dtype != dtype:
            values[first:] = [
                self._widen_operand(x, compute_dtype) if x and x.dtype == dtype else x
                for x in values[first:]
            ]
        types = [result or _RESULT_TYPES.get(op_type) for result in results]
        is_size = (is_shape_arithmetic and compute_dtype == "int64") or op_type in ("Shape", "Size")
        outputs = [Value(self, result or compute_dtype, is_shape_value=is_size) for result in types]
        attributes = {key: value for key, value in attributes.items() if value is not None}
        self.nodes.append(
            Node(op_type, values, outputs, attributes, self._name, self.produces_exact)
        )
        narrow = [x if result else self.cast(x, dtype) for x, result in zip(outputs, types)]
        if dtype == "float16" != compute_dtype:
            for x, y in zip(outputs, narrow):
                y.source = None if x is y else x  # an operator of several nodes rounds only once
        return narrow

    def _widen_operand(self, x: Value, dtype: str) -> Value:
        if x.dtype == "float16" and x.array is not None and x.array.size > 1:
            return self.op("Cast", x, result=dtype, to=ElementType(dtype))  # weights stay small
        return self.cast(x, dtype)

    def const(self, data: Any, dtype: str | None = None) -> Value:
        if dtype is None and isinstance(data, list | tuple):
            # A symbol raises UnknownSize here.
            return Value(self, "int64", np.array([int(x) for x in data], np.int64))
        array = np.asarray(data)
        if dtype is not None:
            with np.errstate(all="ignore"):
                array = array.astype(get_numpy_dtype(dtype), copy=False)
        return Value(self, get_dtype_name(array.dtype), array)

    def cast(self, x: Value, dtype: str | DType) -> Value:
        dtype = dtype.storage_name if isinstance(dtype, DType) else dtype
        x = x.source if x.source and x.dtype != dtype else x
        if x.dtype == dtype:
            return x
        if x.array is not None:
            return self.const(x.array, dtype)
        result = self.op("Cast", x, result=dtype, to=ElementType(dtype))
        if x.dtype == "bool" or (
            {x.dtype, dtype} == {"int32", "int64"} and (x.is_shape_value or dtype == "int64")
        ):
            result.source = x
        return result

    def index(self, x: Value) -> Value:
        """As int64, which ONNX requires for shapes and indices."""
        return self.cast(x, "int64")

    def reshape(self, x: Value, shape: list[int]) -> Value:
        """A Reshape node, which a constant does not need."""
        if x.array is None:
            return self.op("Reshape", x, shape)
        return Value(self, x.dtype, x.array.reshape(shape), name=x.name)

    def scalar(self, x: Value) -> Value:
        """A one-element tensor at rank 0."""
        return self.reshape(x, [])

    def reduce(self, op_type: str, x: Value, axes: Sequence[int], keepdims: bool = True) -> Value:
        """A Reduce* node; opset 18 moved their axes from an attribute to an input."""
        if self.opset >= 18 or op_type == "ReduceSum":
            return self.op(op_type, x, list(axes), keepdims=int(keepdims))
        return self.op(op_type, x, axes=list(axes), keepdims=int(keepdims))

    def assert_all(self, x: Value, condition: Value) -> Value:
        """Return `x` if all of `condition` is true, and else fail by an index out of range."""
        failure_count = self.op("ReduceSum", self.index(~condition), keepdims=0)
        return self.op("Gather", self.op("Unsqueeze", x, [0]), failure_count)

    def is_needed(self, var: Var) -> bool:
        """Whether anything uses this output of the operator that is being lowered."""
        return var in self._needed

    def require_opset(self, opset: int) -> None:
        if self.opset < opset:
            raise UnsupportedError(f"requires opset {opset} or later, got {self.opset}")

    def placeholder(self, dtype: str | DType, dims: Shape | None = None) -> Value:
        """An input of a graph."""
        return Value(self, dtype.storage_name if isinstance(dtype, DType) else dtype, dims=dims)

    def subgraph(self, inputs: Sequence[Value], build: Callable[[], Sequence[Value]]) -> Graph:
        """The body of an If or a Loop: the nodes that `build` writes. It may use outer values."""
        outer = self.nodes, self.produces_exact, self._consumes_exact
        self.nodes, self.produces_exact, self._consumes_exact = [], False, False
        try:
            return Graph(list(inputs), list(build()), self.nodes)
        finally:
            self.nodes, self.produces_exact, self._consumes_exact = outer

    def emit(self, outputs: Sequence[Var], values: dict[Var, Value]) -> list[Value]:
        """Lower the graph from the variables in `values` to `outputs`, adding to `values`."""
        operators = sort_topologically(outputs, stop=values)
        self._needed.update(outputs, *(op.inputs for op in operators))
        for op in operators:
            results = self.emit_operator(op, [values[var] for var in op.inputs])
            for var, result in zip(op.outputs, results):
                values.setdefault(var, result)
        return [values[var] for var in outputs]

    def emit_operator(self, op: Operator, inputs: Sequence[Value]) -> list[Value]:
        """Lower one operator, by its own rule or else through its decomposition."""
        outer, start = (self._name, self.produces_exact, self._consumes_exact), len(self.nodes)
        self._name = self._names.get(op.output) or op.name or self._name
        self.produces_exact |= op.output in self._exact
        self._consumes_exact |= any(var in self._exact for var in op.inputs)
        try:
            return self.lower(op, inputs)
        except UnsupportedError:
            del self.nodes[start:]
            parts = decompose_operator(op)
            if parts is None:
                raise
            return self.emit(parts, dict(zip(op.inputs, inputs)))
        finally:
            self._name, self.produces_exact, self._consumes_exact = outer

    def lower(self, op: Operator, inputs: Sequence[Value]) -> list[Value]:
        """Lower one operator by its own rule, or raise `UnsupportedError`."""
        if op.inputs:
            check_size(op)
        override = self._lowerings.get(op.type)
        if self.produces_exact and not isinstance(override, ExactLowering):
            override = None
        results = call_rule(override, op, self, *inputs) if override else NotImplemented
        if results is NotImplemented:
            results = call_rule(op.rules.lower, op, self, *inputs)
        if results is NotImplemented:
            raise UnsupportedError("no lowering exists")
        values = [self.cast(x, v.dtype) for v, x in zip(op.outputs, as_list(results), strict=True)]
        for var, value in zip(op.outputs, values):
            value.dims = value.dims or var.optional_dims
            if value.dtype == "float16" and value.source and value.source.dtype == "float32":
                value.source = None  # the next operator must see the rounded value
        return values
