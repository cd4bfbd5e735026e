"""Operators that call the host program. Their `data` contains the function."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mgekit._frozen import Frozen
from mgekit.dtypes import BYTE, Array, DType, as_dtype
from mgekit.errors import GraphError, RunError
from mgekit.graph.inference import is_small
from mgekit.graph.interpreter import Context
from mgekit.graph.nodes import Operator, Var, apply
from mgekit.graph.pickling import picklable
from mgekit.graph.registry import Rules, register
from mgekit.graph.shapes import Shape
from mgekit.operators.control.passthrough import PassThrough, as_vars
from mgekit.operators.core import tensors
from mgekit.operators.core.tensors import VarLike, as_var, to_array

__all__ = ["callback_injector", "input_callback", "nop_callback", "output_callback"]

CALLBACK_TYPES = ("CallbackInjector", "InputCallback", "NopCallback", "OutputCallback")
#: A token has no value. It only orders its consumers after its producer.
_TOKEN = np.empty(0, np.uint8)


@picklable
class Callback(Frozen, eq=False):
    function: Callable[..., Any]
    borrow: bool = False
    dtype: DType = BYTE  # `dtype` and `shape` describe the output of an InputCallback
    shape: Shape | None = None
    allow_auto_dup: bool = False  # only CallbackInjector uses this field and the following
    ignore_side_effect: bool = False
    invoke_for_static_infer: bool = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not callable(self.function):
            raise GraphError(f"a callback must be a function, got {self.function!r}")


def input_callback(
    fn: Callable[[], Any], dtype: Any, shape: Sequence[int] | None = None, after: Sequence[Var] = ()
) -> tuple[Var, Var]:
    """The array that `fn()` returns in each run, and a token. `shape` is only an example.

    Args:
        fn: The function to call.
        dtype: The dtype of the array.
        shape: The example shape of the array.
        after: Variables that must be computed first.
    """
    dims = tensors.input("input_callback", dtype, shape).owner.tensors[0].shape
    data = Callback(fn, dtype=as_dtype(dtype), shape=dims)
    value, token = Operator("InputCallback", as_vars(after), data=data).outputs
    return value, token


def output_callback(
    fn: Callable[[Array], Any], x: VarLike, after: Sequence[Var] = (), borrow: bool = False
) -> Var:
    """A token for calling `fn(array)`. A borrowed array is read-only and valid during the call.

    Args:
        fn: The function to call.
        x: The tensor.
        after: Variables that must be computed first.
        borrow: Whether to pass the array without a copy.
    """
    return apply("OutputCallback", [as_var(x), *as_vars(after)], data=Callback(fn, borrow))


def nop_callback(fn: Callable[[], Any], after: Sequence[Var] = ()) -> Var:
    """A token for calling `fn()`.

    Args:
        fn: The function to call.
        after: Variables that must be computed first.
    """
    return apply("NopCallback", as_vars(after), data=Callback(fn))


def callback_injector(
    fn: Callable[..., Any],
    x: VarLike | Sequence[Var],
    *,
    allow_auto_dup: bool = False,
    ignore_side_effect: bool = False,
    invoke_for_static_infer: bool = False,
) -> Var:
    """`x`, once `fn(array)` has run. For a list, the first, once `fn(*arrays)` has.

    Args:
        fn: The function to call. It gets copies.
        x: A tensor, or a list of variables.
        allow_auto_dup: Whether `fn` may be called twice in a run, as when two merges share the
            branch that it is in.
        ignore_side_effect: Whether the call is skipped if it depends only on constants.
        invoke_for_static_infer: Whether inference propagates a small known value through it, and
            calls `fn` as it does.
    """
    has_multiple_inputs = isinstance(x, list | tuple) and any(isinstance(item, Var) for item in x)
    flags = map(bool, (allow_auto_dup, ignore_side_effect, invoke_for_static_infer))
    data = Callback(fn, False, BYTE, None, *flags)
    return apply("CallbackInjector", as_vars(x) if has_multiple_inputs else [as_var(x)], data=data)


class _CallbackRules(Rules):
    pure = False

    def is_host_operator(self, op: Operator[Callback]) -> bool:
        return True

    def dtypes(self, op: Operator[Callback], *inputs: Var) -> Any:
        return BYTE

    def shapes(self, op: Operator[Callback], *inputs: Var) -> Any:
        return _TOKEN.shape

    def gradient(self, op: Operator[Callback], *dys: Var | None) -> list[Var]:
        return []  # no output is computed from an input


@register()
class InputCallback(_CallbackRules):
    def dtypes(self, op: Operator[Callback], *after: Var) -> list[DType]:
        return [op.data.dtype, BYTE]

    def shapes(self, op: Operator[Callback], *after: Var) -> list[Shape | None]:
        return [op.data.shape, _TOKEN.shape]

    def run(self, op: Operator[Callback], arrays: Sequence[Array], context: Context) -> list[Array]:
        returned, dtype, example = op.data.function(), op.data.dtype, op.data.shape
        # As for a model's inputs, only NumPy's default types are converted.
        accepted = (dtype.storage_name, "float64", "int64")
        if isinstance(returned, np.ndarray) and returned.dtype.name not in accepted:
            raise RunError(f"the function of {op!r} must return {dtype}, got {returned.dtype}")
        try:
            value = to_array(returned, dtype)
        except GraphError as error:
            raise RunError(f"the function of {op!r} must return {dtype}: {error}") from None
        if example is not None and value.ndim != len(example):
            raise RunError(
                f"the function of {op!r} must return rank {len(example)}, like {example}, "
                f"got the shape {value.shape}"
            )
        return [value, _TOKEN]


@register()
class OutputCallback(_CallbackRules):
    def run(self, op: Operator[Callback], arrays: Sequence[Array], context: Context) -> Array:
        array = arrays[0].view() if op.data.borrow else arrays[0].copy()
        array.flags.writeable = not op.data.borrow
        op.data.function(array)
        return _TOKEN


@register()
class NopCallback(_CallbackRules):
    def run(self, op: Operator[Callback], arrays: Sequence[Array], context: Context) -> Array:
        op.data.function()
        return _TOKEN


@register()
class CallbackInjector(PassThrough):
    pure = False
    is_variadic = True
    propagates_error = True
    is_data_movement = False  # the callback reads the values

    def is_host_operator(self, op: Operator[Callback]) -> bool:
        return True

    def values(self, op: Operator[Callback], x: Var, *others: Var) -> Any:
        if not op.data.invoke_for_static_infer:
            return None
        if not all(var.is_known and is_small(var) for var in op.inputs):
            return None
        op.data.function(*(np.array(var.value) for var in op.inputs))
        return x.known_value

    def run(self, op: Operator[Callback], arrays: Sequence[Array], context: Context) -> Array:
        op.data.function(*(array.copy() for array in arrays))
        return arrays[0]

    def decompose(self, op: Operator[Callback], x: Var, *others: Var) -> Any:
        return NotImplemented
