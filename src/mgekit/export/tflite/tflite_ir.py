"""The TFLite IR: tensors and operators, in which each tensor refers to its producer."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mgekit.dtypes import Array
from mgekit.errors import UnsupportedError
from mgekit.graph.shapes import (
    Dim,
    Shape,
    Symbol,
    UnknownSize,
    is_static,
    multiply_dims,
    to_static_shape,
)
from mgekit.transforms.quantization_params import QuantizationParams

#: The highest rank at which a kernel broadcasts. Above it, some abort the process.
MAX_BROADCAST_RANK = 4
#: The highest rank of the other kernels, in older runtimes and in TFLite Micro.
MAX_KERNEL_RANK = 5


@dataclass(eq=False)
class TFLiteTensor:
    dtype: str
    shape: Shape
    array: Array | None = None  # if it is a constant
    op: TFLiteOperator | None = None  # None for a constant or an input
    #: Set on a quantized tensor, and on a float constant that was dequantized. On the latter,
    #: per-channel scales have no axis, since a transpose moves it.
    quantization: QuantizationParams | None = None
    name: str | None = None
    transposes: dict[tuple[int, ...], TFLiteTensor] = field(default_factory=dict)

    @property
    def code(self) -> str | None:
        return self.op.code if self.op else None

    @property
    def inputs(self) -> list[TFLiteTensor]:
        return self.op.inputs if self.op else []


@dataclass(eq=False)
class TFLiteOperator:
    code: str  # of a builtin operator
    inputs: list[TFLiteTensor]
    options: dict[str, Any]  # keyed by the field names of the schema
    outputs: list[TFLiteTensor]


def get_compute_dtype(dtype: str) -> str:
    """Return the compute dtype: TFLite has all its kernels only for float32, int32 and bool."""
    return "float32" if "float" in dtype else "int32" if "int" in dtype else dtype


def create_constant(
    data: Any, dtype: str | None = None, quantization: QuantizationParams | None = None
) -> TFLiteTensor:
    """Without `dtype`, the array keeps its precision for folding until an operator consumes it."""
    array = np.asarray(data, dtype)
    return TFLiteTensor(
        dtype or get_compute_dtype(array.dtype.name), array.shape, array, quantization=quantization
    )


def add_multi_output_operator(
    code: str, inputs: Iterable[Any], results: Sequence[tuple[str, Shape]], **options: Any
) -> list[TFLiteTensor]:
    """Add an operator, and return its outputs. A non-tensor input becomes an int32 constant."""
    tensors = [
        _narrow_to_int32(x) if isinstance(x, TFLiteTensor) else create_constant(x, "int32")
        for x in inputs
    ]
    op = TFLiteOperator(code, tensors, options, [])
    op.outputs = [TFLiteTensor(dtype, tuple(shape), op=op) for dtype, shape in results]
    return op.outputs


def _narrow_to_int32(x: TFLiteTensor) -> TFLiteTensor:
    """Clamp an int64 constant to int32. Only the int64 limits, which mean unbounded, may change."""
    if x.array is None or x.array.dtype != np.int64:
        return x
    narrow = x.array.clip(-(2**31), 2**31 - 1)
    if ((narrow != x.array) & (np.abs(x.array.astype(np.float64)) < 2.0**62)).any():
        raise UnsupportedError(
            f"an integer constant must fit in int32, got {x.array.min()} to {x.array.max()}"
        )
    return create_constant(narrow, "int32")


def add_operator(
    code: str, inputs: Sequence[Any], shape: Sequence[Dim], dtype: str | None = None, **options: Any
) -> TFLiteTensor:
    """Add an operator with one output, whose `dtype` defaults to that of the first input."""
    return add_multi_output_operator(
        code, inputs, [(dtype or inputs[0].dtype, tuple(shape))], **options
    )[0]


def sort_operators(outputs: Sequence[TFLiteTensor]) -> list[TFLiteOperator]:
    """Return the operators that `outputs` depend on, in topological order."""
    visited: dict[TFLiteOperator, None] = {}
    pending = [x.op for x in reversed(outputs) if x.op]
    while pending:
        missing = [x.op for x in pending[-1].inputs if x.op and x.op not in visited]
        if missing:
            pending += reversed(missing)
        else:
            visited[pending.pop()] = None
    return list(visited)


def replace_tensor(
    outputs: Sequence[TFLiteTensor], old: TFLiteTensor, new: TFLiteTensor
) -> list[TFLiteTensor]:
    """Make each consumer of `old` read `new`, and return the outputs. `new` may depend on `old`."""
    for op in sort_operators(outputs):
        op.inputs = [new if x is old else x for x in op.inputs]
    return [new if x is old else x for x in outputs]


def cast_tensor(x: TFLiteTensor, dtype: str) -> TFLiteTensor:
    if x.code == "CAST" and x.dtype == get_compute_dtype(source_dtype := x.inputs[0].dtype):
        is_widened = source_dtype.endswith(("8", "16")) and not x.inputs[0].quantization
        if source_dtype == dtype or (is_widened and dtype == "float32"):
            x = x.inputs[0]
    return x if x.dtype == dtype else add_operator("CAST", [x], x.shape, dtype)


def build_shape_tensor(shape: Sequence[Dim], *sources: TFLiteTensor) -> TFLiteTensor:
    """Return `shape` as a tensor. A dynamic dimension is read from `sources` or their ancestors."""
    if is_static(shape):
        return create_constant(shape, "int32")
    parts = [
        create_constant([dim], "int32") if isinstance(dim, int) else _build_dim(dim, sources)
        for dim in shape
    ]
    return add_operator("CONCATENATION", parts, [len(parts)]) if len(parts) > 1 else parts[0]


def _iterate_ancestors(sources: Sequence[TFLiteTensor]) -> Iterator[TFLiteTensor]:
    """Yield `sources` and their ancestors, the nearest first."""
    queue, seen = list(sources), set(sources)
    for x in queue:
        yield x
        queue += [operand for operand in x.inputs if operand not in seen]
        seen.update(x.inputs)


def _build_dim(dim: Symbol, sources: Sequence[TFLiteTensor]) -> TFLiteTensor:
    """Return `dim` as a product of dimensions that exist at run time."""
    for x in _iterate_ancestors(sources):
        if dim in x.shape:
            return _read_dim(x, x.shape.index(dim))
    factors, coefficient, missing = [], dim.coefficient, Counter(dim.factors)
    for x in _iterate_ancestors(sources):
        for axis, other in enumerate(x.shape):
            while isinstance(other, Symbol) and Counter(other.factors) <= missing:
                missing -= Counter(other.factors)
                factors.append(_read_dim(x, axis))
                if other.coefficient != 1:
                    factors[-1] = add_operator("DIV", [factors[-1], [other.coefficient]], [1])
        if not missing:
            product, *others = factors + [create_constant([coefficient])] * (coefficient != 1)
            for factor in others:
                product = add_operator("MUL", [product, factor], [1])
            return product
    raise UnknownSize


def _read_dim(x: TFLiteTensor, axis: int) -> TFLiteTensor:
    shape = add_operator("SHAPE", [x], [len(x.shape)], "int32", outType="int32")
    return add_operator("SLICE", [shape, [axis], [1]], [1])


def reshape_tensor(x: TFLiteTensor, shape: Sequence[Dim]) -> TFLiteTensor:
    shape = tuple(shape)
    if x.array is not None:
        return TFLiteTensor(
            x.dtype, shape, x.array.reshape(to_static_shape(shape)), quantization=x.quantization
        )
    dynamic_axes, source = [axis for axis, dim in enumerate(shape) if isinstance(dim, Symbol)], x
    if x.code == "RESHAPE" and x.inputs[1].array is not None:  # a computed shape may be a guard
        x = x.inputs[0]
    if x.shape == shape:
        return x
    if not shape:
        return add_operator("SQUEEZE", [x], shape)
    # TFLite infers one dimension. Prefer one that cannot be read from the input's shape.
    inferred_axis = min(dynamic_axes, key=lambda axis: shape[axis] in source.shape, default=None)
    target_shape = [-1 if axis == inferred_axis else dim for axis, dim in enumerate(shape)]
    y = add_operator("RESHAPE", [x, build_shape_tensor(target_shape, source)], shape)
    y.quantization = x.quantization
    return y


def merge_other_axes(x: TFLiteTensor, axis: int) -> TFLiteTensor:
    """Merge the axes before `axis` into axis 0, and any after it into axis 2."""
    after = [multiply_dims(x.shape[axis + 1 :])] if axis + 1 < len(x.shape) else []
    return reshape_tensor(x, [multiply_dims(x.shape[:axis]), x.shape[axis], *after])


def transpose_tensor(x: TFLiteTensor, axes: Sequence[int]) -> TFLiteTensor:
    axes, shape = tuple(axes), tuple(x.shape[axis] for axis in axes)
    if x.array is not None:
        return TFLiteTensor(x.dtype, shape, x.array.transpose(axes), quantization=x.quantization)
    if axes not in x.transposes:
        x.transposes[axes] = _build_transpose(x, axes, shape)
    return x.transposes[axes]


def _build_transpose(x: TFLiteTensor, axes: tuple[int, ...], shape: Shape) -> TFLiteTensor:
    moved = [axis for axis in axes if x.shape[axis] != 1]
    ordered = sorted(moved)
    if moved == ordered:
        return x if axes == tuple(sorted(axes)) else reshape_tensor(x, shape)
    if len(axes) <= (MAX_BROADCAST_RANK if is_static(shape[1:]) else MAX_KERNEL_RANK):
        return add_operator("TRANSPOSE", [x, axes], shape)
    runs: list[list[int]] = []  # axes that stay adjacent, and so can be merged
    for axis in moved:
        if runs and ordered.index(axis) == ordered.index(runs[-1][-1]) + 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    if len(runs) > MAX_KERNEL_RANK:  # move the first misplaced run alone, which needs rank 4
        prefix_length = next(i for i, run in enumerate(runs) if run != sorted(runs)[i]) + 1
        prefix = [axis for run in runs[:prefix_length] for axis in run]
        first = prefix + [axis for axis in range(len(axes)) if axis not in prefix]
        return transpose_tensor(transpose_tensor(x, first), [first.index(axis) for axis in axes])
    before, after = (
        [multiply_dims(x.shape[axis] for axis in run) for run in groups]
        for groups in (sorted(runs), runs)
    )
    order = [sorted(runs).index(run) for run in runs]
    return reshape_tensor(
        add_operator("TRANSPOSE", [reshape_tensor(x, before), order], after), shape
    )
