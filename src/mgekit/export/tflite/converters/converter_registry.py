"""The registry of converters, and the argument checks that they share."""

from collections.abc import Callable
from typing import Any

from mgekit.errors import UnsupportedError
from mgekit.export.tflite.layout_propagation import View

CONVERTERS: dict[str, Callable[..., Any]] = {}


def register_converter[Rule: Callable[..., Any]](*op_types: str) -> Callable[[Rule], Rule]:
    def register_function(function: Rule) -> Rule:
        CONVERTERS.update(dict.fromkeys(op_types, function))
        return function

    return register_function


def check_condition(condition: object, message: str) -> None:
    if not condition:
        raise UnsupportedError(message)


def check_float_image(op_name: str, x: View) -> None:
    check_condition(
        x.rank == 4 and x.dtype == "float32",
        f"{op_name} requires a float32 input of rank 4, got {x.dtype} of rank {x.rank}",
    )


def get_constant_values(x: View) -> list[Any]:
    """Return the elements of an input that must be a constant."""
    array = x.array
    if array is None:
        raise UnsupportedError(f"the operand of shape {x.shape} must be constant, but is computed")
    return array.ravel().tolist()
