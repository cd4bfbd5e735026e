"""The values, nodes and graphs of the lowered IR."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from mgekit.dtypes import Array
from mgekit.graph.shapes import Shape

if TYPE_CHECKING:
    from mgekit.onnx_ir.emitter import Emitter


def _define_binary_method(op_type: str) -> Callable[[Value, Any], Value]:
    return lambda self, other: self.emitter.op(op_type, self, other)


def _define_reflected_method(op_type: str) -> Callable[[Value, Any], Value]:
    return lambda self, other: self.emitter.op(op_type, other, self)


@dataclass(eq=False, slots=True)
class Value:
    """A tensor of the ONNX graph. Unlike a `Var` it may be int64, float64 or of rank 0."""

    emitter: Emitter = field(repr=False)
    dtype: str  # a NumPy name
    array: Array | None = None  # if it is a constant
    dims: Shape | None = None  # if it stands for a Var, or is an input of a graph
    name: str | None = None  # only a hint, until names are made unique
    source: Value | None = None  # the value that this one is a lossless cast of
    is_shape_value: bool = False  # an int64 that comes from shapes, and so fits MegEngine's int32

    __array_ufunc__ = None
    __add__, __radd__ = _define_binary_method("Add"), _define_reflected_method("Add")
    __sub__, __rsub__ = _define_binary_method("Sub"), _define_reflected_method("Sub")
    __mul__, __rmul__ = _define_binary_method("Mul"), _define_reflected_method("Mul")
    __truediv__, __rtruediv__ = (
        _define_binary_method("Div"),
        _define_reflected_method("Div"),
    )  # truncates integers
    __lt__, __le__ = _define_binary_method("Less"), _define_binary_method("LessOrEqual")
    __gt__, __ge__ = _define_binary_method("Greater"), _define_binary_method("GreaterOrEqual")
    __and__, __or__ = _define_binary_method("And"), _define_binary_method("Or")

    def __neg__(self) -> Value:
        return self.emitter.op("Neg", self)

    def __invert__(self) -> Value:
        return self.emitter.op("Not", self)


@dataclass(eq=False, slots=True)
class Node:
    """One ONNX operator. A type from another domain is written as "domain:type"."""

    op_type: str
    inputs: list[Value | None]
    outputs: list[Value]
    attributes: dict[str, Any]  # scalars, strings, lists, arrays, a `Graph`, or an `ElementType`
    name: str | None = None  # of the operator that it was written for
    is_exact: bool = False  # whether its rounding must stay as it is written


@dataclass(eq=False)
class Graph:
    """A whole model, or the body of an If or a Loop."""

    inputs: list[Value]
    outputs: list[Value]
    nodes: list[Node]

    @property
    def opset(self) -> int:
        return self.outputs[0].emitter.opset


class ElementType(str):
    """A NumPy type name as an attribute, where ONNX requires its own id for the type."""
