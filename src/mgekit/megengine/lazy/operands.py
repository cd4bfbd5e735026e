"""Conversion of Python arguments (tensors, numbers, arrays, shapes) to operands of the builders."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mgekit import ops
from mgekit.dtypes import FLOAT32, INT32, DType
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.tensor import Tensor as Stored
from mgekit.megengine.lazy import eager
from mgekit.megengine.lazy.active_recordings import find_recording
from mgekit.megengine.lazy.dtype_rules import (
    infer_literal_dtype,
    promote_dtypes,
    to_array,
    to_dtype,
)
from mgekit.megengine.lazy.lazy_tensor import LazyTensor
from mgekit.megengine.lazy.symbolic_numbers import (
    SymbolicNumber,
    is_symbolic_number,
    to_builtin_number,
)


def is_symbolic(x: Any) -> bool:
    """Whether `x` is a tensor, a variable or a symbolic number, or a sequence that contains one."""
    if isinstance(x, list | tuple):
        return any(map(is_symbolic, x))
    return isinstance(x, LazyTensor | Var) or is_symbolic_number(x)


def get_rank(x: Any) -> int:
    """Return the rank of `x`, which may be 0."""
    if isinstance(x, LazyTensor):
        return 0 if x._scalar else x._var.ndim
    if isinstance(x, list | tuple):
        return 1 + (get_rank(x[0]) if x else 0)
    return x.ndim if isinstance(x, Var | np.ndarray) else 0


def to_var(x: Any, dtype: Any = None) -> Var:
    """The variable for a tensor, a number, an array or a list of them, converted to `dtype`."""
    if isinstance(x, LazyTensor):
        var = x._var
    elif isinstance(x, Var):
        var = x
    elif not is_symbolic(x):
        array, tensor_dtype = to_array(to_builtin_number(x), dtype)
        op_type = eager.DATA if isinstance(x, np.ndarray) else eager.CONSTANT
        array = np.atleast_1d(array)
        return Operator(op_type, data=(Stored(tensor_dtype, array.shape, array),)).output
    elif isinstance(x, SymbolicNumber):
        if isinstance(x, float) and not x.is_data and dtype and to_dtype(dtype).is_integer:
            return to_var(math.trunc(x), dtype)  # float32 could round across an integer
        var = x.var
    elif (source := _find_list_source(x)) is not None:
        var = source
    else:
        parts = promote_operands(*[to_var(row) if get_rank(row) else row for row in x])
        var = ops.stack(parts) if get_rank(x) > 1 else ops.concat(parts)
    return var if dtype is None else var.astype(to_dtype(dtype))


def _find_list_source(items: Any) -> Var | None:
    """Return the variable for an unmodified result of `tolist`, with no operator per element."""
    shape, elements = [], [items]
    while elements and all(type(x) is list and len(x) == len(elements[0]) for x in elements):
        shape.append(len(elements[0]))
        elements = [element for row in elements for element in row]
    if not (elements and all(map(is_symbolic_number, elements)) and elements[0].origin):
        return None
    vector = elements[0].origin[0]
    if vector.dims != (len(elements),):
        return None
    if any(x.origin != (vector, index) for index, x in enumerate(elements)):
        return None
    return ops.reshape(vector, shape).astype(INT32 if isinstance(elements[0], int) else FLOAT32)


def unwrap_tensors(x: Any) -> Any:
    """Replace each tensor and symbolic number in `x` with its variable."""
    if isinstance(x, list | tuple):
        return (list if isinstance(x, list) else tuple)(map(unwrap_tensors, x))
    if is_symbolic(x):
        return to_var(x)
    return x.item() if isinstance(x, np.generic) else to_builtin_number(x)


def to_dims(shape: Any) -> list[Any]:
    """Convert `shape`, in any of MegEngine's forms, to an int or an int32 variable per axis."""
    if isinstance(shape, np.ndarray):
        shape = shape.ravel().tolist()
    if not isinstance(shape, str) and isinstance(shape, Sequence):
        return [dim for item in shape for dim in to_dims(item)]
    if not is_symbolic(shape):
        return [None if shape is None else int(to_builtin_number(shape))]
    var = to_var(shape, INT32)
    if var.owner.type in eager.STORAGE_TYPES:
        return eager.get_known_value(var).ravel().tolist()
    dims: list[Any] = [var] if var.dims == (1,) else [var[i] for i in range(int(var.dims[0]))]
    if (recording := find_recording(var)) is not None:
        int(recording.get_dims(var)[0])  # guards the length, which sets a rank
        for axis, dim in enumerate(dims):
            if var.dims != (1,) and dim.is_known and dim.value.item() == -1:
                dims[axis] = recording.read_value(dim).item()  # an inferred axis is a param
    return dims


def promote_operands(*operands: Any, floating: bool = False) -> list[Var]:
    """Convert `operands` to the dtype that MegEngine's element-wise operators promote them to."""
    typed_classes = LazyTensor | Var | np.ndarray | np.generic
    items = [to_var(x) if isinstance(x, typed_classes) else x for x in operands]
    if numbers := [x for x in items if not isinstance(x, Var)]:
        literal_dtype = infer_literal_dtype(
            [_get_compute_dtype(x) for x in items if isinstance(x, Var)], numbers
        )
        items = [x if isinstance(x, Var) else to_var(x, literal_dtype) for x in items]
    dtype = promote_dtypes(map(_get_compute_dtype, items))
    if floating and not dtype.is_float:
        dtype = FLOAT32
    return [x if x.dtype is dtype else x.astype(dtype) for x in items]


def _get_compute_dtype(var: Var) -> DType:
    return FLOAT32 if var.dtype.is_quantized else var.dtype


def is_scalar(*operands: Any) -> bool:
    """Whether all `operands`, and so their element-wise result, have rank 0."""
    return not any(map(get_rank, operands))
