"""The registry of converters, and the context that a converter receives.

A converter is a function `(node, *inputs, **attributes)`. An omitted input is None. The signature
declares ONNX's defaults, and an attribute that it does not declare is rejected. A converter returns
an `OnnxValue` or a list of them. A bare `Var` gets the ONNX dtype of the first input, unless it is
bool, and has rank 0 if all the inputs do.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mgekit.errors import UnsupportedError
from mgekit.frontends.onnx.dim_arithmetic import DimValue
from mgekit.frontends.onnx.onnx_values import OnnxValue

#: The newest opset that the converters implement. A later version of an operator is rejected.
NEWEST_OPSET = 29

type Converter = Callable[..., Any]
CONVERTERS: dict[str, Converter] = {}


def register_converter[F: Converter](*op_types: str) -> Callable[[F], F]:
    def register_function(converter: F) -> F:
        CONVERTERS.update(dict.fromkeys(op_types, converter))
        return converter

    return register_function


@dataclass
class NodeContext:
    op_type: str
    opset: int
    #: For each output, whether it has a consumer.
    used_outputs: Sequence[bool]
    #: Whether the model has convolutions or matrix products, whose int8 speed justifies
    #: MegEngine's rounding mode.
    keeps_int8: bool = False
    #: The number of nodes that were imported before it.
    index: int = 0
    #: Whether the converter has hard-coded a static dimension of an input in the graph.
    uses_static_dims: bool = False

    def is_output_used(self, output: int) -> bool:
        return output < len(self.used_outputs) and self.used_outputs[output]

    def read_shape(self, x: OnnxValue) -> list[DimValue]:
        """Return the shape of `x`, and record that the result is only correct at that shape."""
        self.uses_static_dims |= x.array is None and any(isinstance(dim, int) for dim in x.dims)
        return x.dim_values


@dataclass(frozen=True)
class SubgraphAttribute:
    """A graph attribute. Each call converts the subgraph again, on the inputs passed."""

    convert: Callable[[Sequence[Any]], list[Any]]

    def __call__(self, *inputs: Any) -> list[Any]:
        return self.convert(inputs)


def require_supported(condition: object, reason: str) -> None:
    if not condition:
        raise UnsupportedError(reason)


def require_choice(attribute: str, value: Any, *choices: Any) -> None:
    require_supported(
        value in choices, f"{attribute} must be one of {list(choices)}, got {value!r}"
    )
