"""Operators that make a file fail at an input shape that it was not exported for.

Only a strict resize compares a shape with the signature, and neither the signature runner nor the
Java API uses one by default. The file would run with its constants for the wrong shape.
"""

from collections.abc import Sequence

from mgekit.export.tflite.tflite_ir import (
    MAX_BROADCAST_RANK,
    TFLiteTensor,
    add_operator,
    build_shape_tensor,
    cast_tensor,
    create_constant,
    replace_tensor,
    sort_operators,
)
from mgekit.graph.shapes import Dim, is_static


def add_shape_checks(
    inputs: Sequence[TFLiteTensor], outputs: Sequence[TFLiteTensor]
) -> tuple[Sequence[TFLiteTensor], list[TFLiteTensor]]:
    """Return the new outputs, and the results of the checks that no output depends on."""
    used = {x for op in sort_operators(outputs) for x in op.inputs}
    assertions, seen_dims = [], set[Dim]()
    for x in inputs:
        has_maximum_kernel = x.dtype in ("float32", "int32", "int8", "uint8")
        is_image_like = 0 < len(x.shape) <= MAX_BROADCAST_RANK and 0 not in x.shape
        if x in used and is_static(x.shape) and has_maximum_kernel and is_image_like:
            outputs = replace_tensor(outputs, x, _build_checked_copy(x))
        elif any(
            isinstance(dim, int) or dim in seen_dims or x.shape.count(dim) > 1 for dim in x.shape
        ):
            assertions.append(_build_assertion(x, inputs))
        seen_dims.update(x.shape)
    return outputs, assertions


def _build_checked_copy(x: TFLiteTensor) -> TFLiteTensor:
    """Return `x`, through operators that every delegate takes.

    A shape with another element count fails the first RESHAPE. Any other wrong shape either does
    not broadcast with the right one, or broadcasts to an element count that fails the second.
    """

    def apply_operator(code: str, *operands: object) -> TFLiteTensor:
        y = add_operator(code, operands, x.shape)
        y.quantization, y.name = x.quantization, "input shape check"
        return y

    broadcast = apply_operator("MAXIMUM", x, apply_operator("RESHAPE", x, x.shape))
    return apply_operator("RESHAPE", broadcast, x.shape)


def _build_assertion(x: TFLiteTensor, inputs: Sequence[TFLiteTensor]) -> TFLiteTensor:
    """Return a GATHER whose index is out of range unless `x` has its declared dimensions."""
    rank = len(x.shape)
    actual = add_operator("SHAPE", [x], [rank], "int32", outType="int32")
    expected = build_shape_tensor(x.shape, *inputs)
    mismatches = add_operator("NOT_EQUAL", [actual, expected], [rank], "bool")
    y = add_operator("GATHER", [create_constant([0]), cast_tensor(mismatches, "int32")], [rank])
    y.name = "input shape check"
    return y
