"""Pass-through operators: they output their first input, and add a hint, a check or a delay."""

import logging
import time
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from mgekit import params
from mgekit.dtypes import FLOAT32, Array, DType
from mgekit.errors import GraphError, RunError
from mgekit.graph.interpreter import Context, build_numpy_runner
from mgekit.graph.nodes import Config, Operator, Var, apply
from mgekit.graph.registry import Rules, register
from mgekit.graph.shapes import (
    MAX_RANK,
    Shape,
    Symbol,
    create_symbolic_shape,
    multiply_dims,
    unify_dims,
)
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Value
from mgekit.operators.core import arithmetic
from mgekit.operators.core.checks import check_input_count
from mgekit.operators.core.reduce import reduce_to
from mgekit.operators.core.tensors import VarLike, as_var

__all__ = [
    "assert_equal", "copy", "identity", "mark_dynamic_var", "mark_no_broadcast_elemwise",
    "persistent_output_storage", "require_input_dynamic_storage", "shape_hint", "sleep",
    "virtual_dep",
]  # fmt: skip

#: The data of a ShapeHint: the shape, and whether a run enforces it.
type Hint = tuple[tuple[int, ...], bool]
#: The data of an AssertEqual that logs a mismatch and does not raise.
ONLY_LOGS = ""


def identity(x: VarLike) -> Var:
    """`x`, as a new variable.

    Args:
        x: The tensor.
    """
    return apply("Identity", [as_var(x)], params.Empty())


def copy(x: VarLike, device: str = "xpux:0") -> Var:
    """`x` on another of MegEngine's devices. Only a saved file has devices.

    Args:
        x: The tensor.
        device: A MegEngine device, such as "cpu0".
    """
    return Operator("Copy", [as_var(x)], [params.Empty()], config=Config(devices=(device,))).output


def mark_dynamic_var(x: VarLike) -> Var:
    """`x`, with its dimensions and its value hidden from inference.

    Args:
        x: The tensor.
    """
    return apply("MarkDynamicVar", [as_var(x)], params.Empty())


def mark_no_broadcast_elemwise(x: VarLike) -> Var:
    """`x`. An element-wise operator that would broadcast the result fails.

    Args:
        x: The tensor.
    """
    return apply("MarkNoBroadcastElemwise", [as_var(x)], params.Empty())


def persistent_output_storage(x: VarLike, share_key: int = -1) -> Var:
    """`x`, in memory that outlives the run. Its shape must not depend on data.

    Args:
        x: The tensor.
        share_key: In MegEngine, operators with the same key share their memory. -1 shares none.
    """
    return apply("PersistentOutputStorage", [as_var(x)], params.PersistentOutputStorage(share_key))


def require_input_dynamic_storage(x: VarLike) -> Var:
    """`x`. MegEngine then allocates it while running, and not ahead of time.

    Args:
        x: The tensor.
    """
    return apply("RequireInputDynamicStorage", [as_var(x)])


def shape_hint(x: VarLike, shape: Sequence[int], *, const: bool = False) -> Var:
    """An example shape for dimensions that cannot be inferred. With `const`, a run enforces it.

    Args:
        x: The tensor.
        shape: The example shape.
        const: Whether it is the only shape allowed.
    """
    x = as_var(x)
    is_valid = isinstance(shape, tuple | list) and 0 < len(shape) <= MAX_RANK
    is_valid = is_valid and all(isinstance(size, int | np.integer) and size >= 0 for size in shape)
    if not is_valid:
        raise GraphError(f"shape must be 1 to {MAX_RANK} non-negative integers, got {shape!r}")
    hint = tuple(map(int, shape))
    if not is_hint_compatible(x, hint):
        warnings.warn(f"the shape hint {hint} conflicts with {x!r} and is ignored", stacklevel=2)
    return apply("ShapeHint", [x], data=(hint, bool(const)))


def is_hint_compatible(x: Var, hint: Sequence[int]) -> bool:
    shape = x.shape or hint
    return len(shape) == len(hint) and all(size in (None, b) for size, b in zip(shape, hint))


def virtual_dep(x: VarLike, after: Sequence[Var]) -> Var:
    """`x`, once everything in `after` has run.

    Args:
        x: The tensor.
        after: Variables that must be computed first.
    """
    others = as_vars(after)
    return apply("VirtualDep", [as_var(x), *others]) if others else as_var(x)


def as_vars(items: Var | Sequence[VarLike]) -> list[Var]:
    """Convert a variable or a sequence to a list of variables."""
    sequence = [items] if isinstance(items, Var) else items
    if not isinstance(sequence, list | tuple):
        raise GraphError(f"expected a list of variables, got {items!r}")
    return [as_var(item) for item in sequence]


def sleep(x: VarLike, seconds: float, *, device: bool = True, host: bool = False) -> Var:
    """`x`, after a wait.

    Args:
        x: The tensor.
        seconds: How long to wait.
        device: Whether MegEngine makes the device wait.
        host: Whether MegEngine makes the host wait.
    """
    param = params.MGBSleep(device=device, host=host, seconds=seconds)
    return apply("Sleep", [as_var(x)], param)


def assert_equal(
    expected: VarLike,
    actual: VarLike,
    maxerr: float = 1e-4,
    *,
    error: VarLike = None,
    verbose: bool = False,
    throw_on_error: bool = True,
) -> Var:
    """`expected`, or a `RunError` unless `0 <= error <= maxerr`.

    `error` defaults to the largest difference, relative to the smaller magnitude if that is over 1.

    Args:
        expected: The reference values.
        actual: The values to test.
        maxerr: The largest error that passes.
        error: Your own measure of the error.
        verbose: Whether to report each comparison.
        throw_on_error: If false, a failure is only logged, as an error of the logger `mgekit`.
    """
    expected, actual = as_var(expected), as_var(actual)
    error = compute_max_error(expected, actual) if error is None else as_var(error)
    param, data = params.AssertEqual(maxerr, verbose), None if throw_on_error else ONLY_LOGS
    return apply("AssertEqual", [expected, actual, error], param, data=data)


def compute_max_error(expected: Var, actual: Var) -> Var:
    if expected.dtype.is_integer and actual.dtype.is_integer:
        # Subtract first: float32 cannot distinguish large integers.
        difference = (arithmetic.widen(expected) - arithmetic.widen(actual)).astype(FLOAT32)
    else:
        difference = expected.astype(FLOAT32) - actual.astype(FLOAT32)
    smaller = arithmetic.minimum(abs(expected.astype(FLOAT32)), abs(actual.astype(FLOAT32)))
    return reduce_to("MAX", abs(difference) / arithmetic.maximum(smaller, 1), [1])


def add_runtime_check(x: Var, condition: Var, message: str) -> Var:
    """Return `x`. A run raises `RunError(message)` unless the one-element `condition` is true."""
    error = (~condition).astype(FLOAT32)
    return apply("AssertEqual", [x, error, error], params.AssertEqual(), data=message)


def create_undefined_gradient(op: Operator, index: int, reason: str = "") -> Var:
    """Create a placeholder for the gradient of one input, which raises if a model uses it."""
    x = op.inputs[index]
    message = f"{op!r} has no gradient for its input {index}, {x!r}"
    return apply("InvalidGrad", [x], data=f"{message}: {reason}" if reason else message)


@register("MarkNoBroadcastElemwise")
class PassThrough(Rules):
    """An operator whose only output is its first input."""

    is_data_movement = True
    is_variadic = False

    def dtypes(self, op: Operator[Any], x: Var, *others: Var) -> DType:
        if not self.is_variadic:
            check_input_count(op, 1)
        return x.dtype

    def shapes(self, op: Operator[Any], x: Var, *others: Var) -> Shape:
        return x.dims

    def values(self, op: Operator[Any], x: Var, *others: Var) -> Any:
        return None if self.is_host_operator(op) else x.known_value

    def run(self, op: Operator[Any], arrays: Sequence[Array], context: Context) -> Any:
        return arrays[0]

    def decompose(self, op: Operator[Any], x: Var, *others: Var) -> Any:
        return x

    def gradient(self, op: Operator[Any], dy: Var) -> Any:
        return dy


@register("Identity", "Copy")
class Identity(PassThrough):
    propagates_error = True


@register()
class VirtualDep(PassThrough):
    """Execution is partitioned at side effects before this is removed, which keeps their order."""

    is_variadic = True
    is_data_movement = False  # the other inputs are control dependencies


@register("PersistentOutputStorage", "RequireInputDynamicStorage")
class _StorageHint(PassThrough):
    """Memory hints. mgekit does not plan memory, and the caller owns every output."""

    def gradient(self, op: Operator, dy: Var) -> Var:
        return create_undefined_gradient(op, 0)


@register()
class MarkDynamicVar(PassThrough):
    def shapes(self, op: Operator, x: Var, *others: Var) -> Shape:
        return create_symbolic_shape(x.ndim)

    def values(self, op: Operator, x: Var, *others: Var) -> None:
        return None

    def gradient(self, op: Operator, dy: Var) -> Var:
        return mark_dynamic_var(dy)


@register()
class ShapeHint(PassThrough):
    def shapes(self, op: Operator[Hint], x: Var, *others: Var) -> Shape:
        return op.data[0] if is_hint_compatible(x, op.data[0]) else x.dims

    def values(self, op: Operator[Hint], x: Var, *others: Var) -> None:
        return None


@register()
class Sleep(PassThrough):
    pure = False
    propagates_error = True

    def dtypes(self, op: Operator, x: Var, *others: Var) -> DType:
        if not 0 <= op.param.seconds < 2**31:
            raise GraphError(f"seconds must be in [0, 2**31), got {op.param.seconds}")
        return super().dtypes(op, x, *others)

    def is_host_operator(self, op: Operator) -> bool:
        return True

    def run(self, op: Operator, arrays: Sequence[Array], context: Context) -> Array:
        if op.param.device or op.param.host:  # the two waits overlap
            time.sleep(op.param.seconds)
        return arrays[0]


@register()
class AssertEqual(PassThrough):
    """The inputs are (expected, actual, error). The data, if any, is the error message."""

    pure = False
    propagates_error = True
    is_data_movement = False  # it compares the values

    def dtypes(self, op: Operator[str | None], x: Var, *others: Var) -> DType:
        check_input_count(op, 2, 3)
        return x.dtype

    def shapes(self, op: Operator[str | None], x: Var, *others: Var) -> Shape:
        if len(others) == 2:
            size = Symbol() if others[1].shape is None else multiply_dims(others[1].dims)
            unify_dims(size, 1, "the actual and required element counts of error")
        return x.dims

    def is_host_operator(self, op: Operator[str | None]) -> bool:
        return True

    def run(self, op: Operator[str | None], arrays: Sequence[Array], context: Context) -> Array:
        if len(arrays) == 2:
            return build_numpy_runner(op.inputs, [self.decompose(op, *op.inputs)], context)(arrays)[
                0
            ]
        expected, actual, errors = arrays
        if errors.size != 1:
            raise RunError(
                f"the error of {op!r} must have one element, got the shape {errors.shape}"
            )
        error, limit = np.float32(errors.item()), np.float32(op.param.maxerr)
        if op.param.verbose:
            print(f"{op!r}: err={error:g}")
        if not 0 <= error <= limit:
            message = op.data or (
                f"{op!r} failed: the error {error:g} is not within 0 to {limit:g}"
                f"{_describe_worst_element(expected, actual)}"
            )
            if op.data != ONLY_LOGS:
                raise RunError(message)
            logging.getLogger("mgekit").error("%s", message)
        return expected

    def decompose(self, op: Operator[str | None], x: Var, *others: Var) -> Any:
        if len(others) == 2:
            return NotImplemented
        return op.copy([x, others[0], compute_max_error(x, others[0])]).output

    def gradient(self, op: Operator[str | None], dy: Var) -> list[Var]:
        return [create_undefined_gradient(op, index) for index in range(len(op.inputs))]

    def lower(self, op: Operator[str | None], g: Emitter, x: Value, *others: Value) -> Any:
        if len(others) != 2:
            return NotImplemented
        if op.data == ONLY_LOGS:
            return x
        error = g.cast(others[1], FLOAT32)
        if error.array is not None and 0 <= error.array.item() <= op.param.maxerr:
            return x
        return g.assert_all(x, (error >= 0) & (error <= op.param.maxerr))


def _describe_worst_element(expected: Array, actual: Array) -> str:
    if expected.shape != actual.shape or not expected.size:
        return f"; the shapes are {expected.shape} and {actual.shape}"
    a, b = expected.real.astype(np.float64), actual.real.astype(np.float64)
    with np.errstate(all="ignore"):
        errors = np.abs(a - b) / np.maximum(np.minimum(np.abs(a), np.abs(b)), 1)
    index = tuple(map(int, np.unravel_index(np.argmax(errors), errors.shape)))
    return f"; at {list(index)}, expected {a[index]:g} and got {b[index]:g}"
