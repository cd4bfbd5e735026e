"""Evaluation of ONNX operators on constant NumPy arrays, for the importer and the exporters."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mgekit.dtypes import Array

type _Kernel = Callable[..., Any]


def _fold_div(x: Array, y: Array) -> Array:
    """Integer division truncates toward zero. Symbolic dimensions are never negative."""
    if x.dtype.kind == "f":
        return x / y
    return x // y if object in (x.dtype, y.dtype) else (x - np.fmod(x, y)) // y


def _fold_pow(base: Array, exponent: Array) -> Array:
    # NumPy rejects a negative integer exponent of an integer base.
    exponent = exponent if np.all(exponent >= 0) else exponent.astype(float)
    return np.power(base, exponent).astype(base.dtype)


def _fold_slice(x: Array, starts: Any, ends: Any, axes: Any, steps: Any = None) -> Array:
    index = [slice(None)] * x.ndim
    for i, axis in enumerate(axes):
        index[axis] = slice(int(starts[i]), int(ends[i]), 1 if steps is None else int(steps[i]))
    return x[tuple(index)]


def _fold_reshape(x: Array, shape: Array, allowzero: int = 0) -> Array:
    return x.reshape([dim if dim or allowzero else x.shape[axis] for axis, dim in enumerate(shape)])


def _create_reduction_kernel(function: _Kernel) -> _Kernel:
    def fold_reduction(
        x: Array, axes: Any = (), keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Any:
        reduced_axes = tuple(axes) if len(axes) or noop_with_empty_axes else None
        return function(x, reduced_axes, x.dtype, keepdims=bool(keepdims))

    return fold_reduction


#: Each kernel receives a node's inputs by position and its attributes by keyword.
_KERNELS: dict[str, _Kernel] = {
    "Abs": np.abs,
    "Add": operator.add,
    "And": np.logical_and,
    "Cast": lambda x, to: x,
    "Ceil": np.ceil,
    "Clip": np.clip,
    "Concat": lambda *arrays, axis: np.concatenate(arrays, axis),
    "Div": _fold_div,
    "Equal": np.equal,
    "Expand": lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape))),
    "Floor": np.floor,
    "Gather": lambda x, indices, axis=0: x.take(indices.astype(np.int64), axis),
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": lambda *arrays: functools.reduce(np.maximum, arrays),
    "Min": lambda *arrays: functools.reduce(np.minimum, arrays),
    "Mod": lambda x, y, fmod=0: np.fmod(x, y) if fmod else np.mod(x, y),
    "Mul": operator.mul,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Pow": _fold_pow,
    "Range": np.arange,
    "Reciprocal": lambda x: 1 / x,
    "ReduceProd": _create_reduction_kernel(np.prod),
    "ReduceSum": _create_reduction_kernel(np.sum),
    "Reshape": _fold_reshape,
    "Round": np.rint,
    "Sign": np.sign,
    "Slice": _fold_slice,
    "Sqrt": np.sqrt,
    "Squeeze": lambda x, axes: x.squeeze(tuple(axes)),
    "Sub": operator.sub,
    "Sum": lambda *arrays: functools.reduce(np.add, arrays),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(axes)),
    "Where": np.where,
}

#: The operators whose kernels also accept object arrays of symbolic dimensions.
SYMBOLIC_OP_TYPES = frozenset(
    {
        "Add",
        "Cast",
        "Concat",
        "Div",
        "Gather",
        "Mul",
        "ReduceProd",
        "Reshape",
        "Slice",
        "Squeeze",
        "Sub",
        "Unsqueeze",
    }
)


def can_fold(op_type: str) -> bool:
    """Return whether `fold_node` has a kernel for `op_type`."""
    return op_type in _KERNELS


def fold_node(op_type: str, inputs: Sequence[Array | None], attributes: Mapping[str, Any]) -> Array:
    """Return the output of a node whose `inputs` are constants. An omitted input is None.

    The kernels compute in the dtypes of the inputs, without floating-point warnings. Cast returns
    its input unchanged, so a caller that folds it converts the result to the output's dtype.
    Expand returns a view, so a caller can check its size before it allocates memory.
    """
    with np.errstate(all="ignore"):
        return np.asarray(_KERNELS[op_type](*inputs, **attributes))
