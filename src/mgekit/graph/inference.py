"""Inference of dtypes, shapes and small values, run once when an operator is constructed."""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from mgekit.dtypes import INT32, UNKNOWN, Array, DType, as_dtype
from mgekit.errors import GraphError, RunError, UnsupportedError
from mgekit.graph.registry import as_list, convert_kernel_inputs
from mgekit.graph.shapes import Shape, Symbol, is_static, to_static_shape

if TYPE_CHECKING:
    from mgekit.graph.nodes import Operator, Var

#: Values of up to this many elements are propagated, which is enough for shape arithmetic.
MAX_PROPAGATED_ELEMENTS = 64
#: The exceptions that a rule raises on invalid inputs or params, such as a missing input.
RULE_FAILURES = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
)
#: Nodes are frozen. Only inference initializes their remaining fields.
_set_field = object.__setattr__


def infer_outputs(op: Operator, create_var: Callable[..., Var]) -> None:
    """Create the outputs of `op`, and infer their dtypes, shapes and values."""
    is_opaque = False  # whether an input is produced by an unknown operator
    for var in op.inputs:
        is_opaque = is_opaque or var.dtype is UNKNOWN
    try:
        if is_opaque and op.names:
            dtypes = [UNKNOWN] * len(op.names)
        else:
            dtypes = as_list(op.rules.dtypes(op, *op.inputs))
        names = op.names or (None,) * len(dtypes)
        if len(names) != len(dtypes):
            raise GraphError(f"expected {len(dtypes)} output names, got {len(names)}")
        outputs = [
            create_var(op, i, names[i], dtype if type(dtype) is DType else as_dtype(dtype))
            for i, dtype in enumerate(dtypes)
        ]
        _set_field(op, "outputs", tuple(outputs))
        if not is_opaque:
            _infer_shapes_and_values(op)
    except (GraphError, *RULE_FAILURES) as error:
        inputs = ", ".join(map(repr, op.inputs[:8])) or "no inputs"
        raise GraphError(f"{op!r} on {inputs}: {error}") from error


def _infer_shapes_and_values(op: Operator) -> None:
    rules = op.rules
    try:
        shapes = as_list(rules.shapes(op, *op.inputs))
    except UnsupportedError:
        return  # such a model can still be loaded; the output ranks stay unknown
    for var, shape in zip(op.outputs, shapes, strict=True):
        _set_field(var, "_dims", None if shape is None else _validate_shape(tuple(shape)))
    try:
        values = _fold_constants(op) if rules.infers_values else None
        if values is None:
            values = rules.values(op, *op.inputs)
    except UnsupportedError, RunError:
        return  # execution reports the error if the value is needed
    if values is not None:
        for var, value in zip(op.outputs, as_list(values), strict=True):
            _set_field(
                var, "_known", _cast_value(var, value) if isinstance(value, np.ndarray) else value
            )


@functools.lru_cache(1024)  # a network has few distinct shapes
def _validate_shape(shape: Shape) -> Shape:
    dims = tuple(dim if isinstance(dim, Symbol) else int(dim) for dim in shape)
    if any(isinstance(dim, int) and not 0 <= dim < 2**32 for dim in dims):
        raise GraphError(f"output dimensions must be in [0, 2**32), got the shape {dims}")
    return dims or (1,)  # MegEngine has no rank 0


def is_small(var: Var) -> bool:
    dims: Any = var._dims
    return dims is not None and is_static(dims) and math.prod(dims) <= MAX_PROPAGATED_ELEMENTS


def _fold_constants(op: Operator) -> Any:
    for var in op.inputs:
        if not var.is_known:
            return None
    if not all(map(is_small, op.inputs + op.outputs)):
        return None
    arrays = convert_kernel_inputs(op, [var.value for var in op.inputs])
    with np.errstate(all="ignore"):
        results = op.rules.kernel(op, *arrays)
    return None if results is NotImplemented else [np.asarray(x) for x in as_list(results)]


def get_partial_values(op: Operator, count: int) -> list[Any] | None:
    """The input values as arrays, with symbols for the unknown elements of the first `count`.

    Returns None unless `op` is shape arithmetic: those inputs are small, int32 and at least partly
    known, and the remaining inputs are fully known.
    """
    data, other_inputs = op.inputs[:count], op.inputs[count:]
    if not all(var.dtype == INT32 for var in data) or all(var._known is None for var in data):
        return None
    if not all(map(is_small, op.inputs + op.outputs)) or not all(v.is_known for v in other_inputs):
        return None
    arrays = [
        np.array(var.get_elements(), object).reshape(to_static_shape(var.dims)) for var in data
    ]
    return arrays + [var.value for var in other_inputs]


def _cast_value(var: Var, value: Array) -> Array:
    """Cast `value` to the dtype of `var`, unless it contains symbols, and reshape it to match."""
    storage = var.dtype.storage
    if value.dtype.hasobject:
        if is_static(value.flat):
            value = value.astype(np.int64).astype(storage)
    elif value.dtype != storage:
        with np.errstate(all="ignore"):
            value = value.astype(storage)
    return value if value.shape == var._dims else value.reshape(to_static_shape(var.dims))
