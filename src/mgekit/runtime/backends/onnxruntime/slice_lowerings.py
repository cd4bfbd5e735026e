"""Updates of a contiguous slice, such as the gradient of one, as Concat or Pad.

The operators' own rule scatters. ONNX Runtime folds its indices to constants, which take several
times the memory of the tensor for each update.
"""

from collections.abc import Sequence
from typing import Any

from mgekit.dtypes import FLOAT32
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.shapes import to_static_shape
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Value
from mgekit.operators.indexing.slicing import build_index_key


def lower_slice_update(op: Operator, g: Emitter, x: Value, value: Value, *indices: Value) -> Any:
    arrays: list[Any] = [index.array for index in indices]
    is_static = op.output.is_static and op.inputs[1].is_static
    if op.output.dtype != FLOAT32 or not is_static or any(array is None for array in arrays):
        return NotImplemented
    shape, key = to_static_shape(op.output.dims), build_index_key(op, arrays)
    ranges = [
        range(dim)[k] if isinstance(k, slice) else range(dim)[k:][:1] for dim, k in zip(shape, key)
    ]
    if not all(span and span.step == 1 for span in ranges):
        return NotImplemented
    value_shape = [len(span) for span, k in zip(ranges, key) if isinstance(k, slice)] or [1]
    if list(op.inputs[1].dims) != value_shape:
        value = g.op("Expand", value, value_shape)
    value = g.reshape(value, [len(span) for span in ranges])
    if _is_zero(op.inputs[0]):
        ends = [dim - span.stop for dim, span in zip(shape, ranges)]
        return g.op("Pad", value, [*(span.start for span in ranges), *ends])
    return _replace_slice(g, x, value, shape, ranges, op.type == "IncrSubtensor")


def _is_zero(x: Var) -> bool:
    array = (x.owner.inputs[0] if x.owner.type == "Broadcast" else x).value
    return array is not None and not array.view("int32").any()


def _replace_slice(
    g: Emitter, x: Value, value: Value, shape: Sequence[int], ranges: Sequence[range], adds: bool
) -> Value:
    """Cut `x` down to the slice one axis at a time, and then put the other parts back."""
    remainders = []
    for axis, (dim, span) in enumerate(zip(shape, ranges)):
        if len(span) < dim:
            before, after = (
                [g.op("Slice", x, [start], [stop], [axis])] if start < stop else []
                for start, stop in ((0, span.start), (span.stop, dim))
            )
            remainders.append((axis, before, after))
            x = g.op("Slice", x, [span.start], [span.stop], [axis])
    y = g.op("Add", x, value) if adds else value
    for axis, before, after in reversed(remainders):
        y = g.op("Concat", *before, y, *after, axis=axis)
    return y
