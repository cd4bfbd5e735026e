"""`Tensor` and `Parameter`, and the helpers that implement MegEngine functions on `mgekit.ops`."""

import copy
import operator
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np

from mgekit import ops
from mgekit.dtypes import BOOL, FLOAT32, INT32, Array
from mgekit.graph.nodes import Var
from mgekit.graph.rewrite import sort_topologically
from mgekit.megengine.argument_errors import (
    ArgumentTypeError,
    ArgumentValueError,
    require,
)
from mgekit.megengine.compute_mode import apply_compute_mode
from mgekit.megengine.config import use_symbolic_shape
from mgekit.megengine.device import Device, as_device
from mgekit.megengine.lazy import eager, placement, tensor_indexing
from mgekit.megengine.lazy.dtype_rules import to_array, to_dtype, to_numpy_dtype
from mgekit.megengine.lazy.host_reads import ReadableTensor
from mgekit.megengine.lazy.lazy_tensor import (
    LazyTensor,
    state,
    track_pending_bytes,
)
from mgekit.megengine.lazy.operands import (
    get_rank,
    is_scalar,
    is_symbolic,
    promote_operands,
    to_dims,
    to_var,
    unwrap_tensors,
)
from mgekit.megengine.lazy.replay import cache_subgraph
from mgekit.megengine.lazy.symbolic_numbers import to_builtin_number
from mgekit.megengine.lazy.tape import stop_gradient
from mgekit.megengine.qparams import QParams, QuantMode
from mgekit.operators.core.reduce import reduce
from mgekit.operators.core.shape import dimshuffle

#: The element-wise modes that convert integer operands to float32.
_FLOAT_MODES = {
    "TRUE_DIV", "POW", "EXP", "EXPM1", "LOG", "LOG1P", "SQRT", "LOG_SUM_EXP", "SIN", "COS", "TAN",
    "ASIN", "ACOS", "ATAN2", "SINH", "COSH", "TANH", "ASINH", "ACOSH", "ATANH", "ERF", "SIGMOID",
    "HSIGMOID", "H_SWISH", "SILU", "GELU", "SOFTPLUS", "LOGSIGMOID", "FAST_TANH",
}  # fmt: skip
#: The element-wise modes that `amp.autocast` computes in high precision.
_HIGH_PRECISION_MODES = {
    "TRUE_DIV", "POW", "EXP", "EXPM1", "LOG", "LOG1P", "SQRT", "LOG_SUM_EXP", "SIN", "COS", "TAN",
    "ASIN", "ACOS", "ATAN2", "SOFTPLUS",
}  # fmt: skip


def apply_autocast(x: Any, is_high_precision: bool = False) -> Any:
    """Cast a floating-point tensor to the low or high precision of `amp.autocast`, if enabled."""
    if state.autocast_dtypes is None or not (isinstance(x, Tensor) and x._var.dtype.is_float):
        return x
    return x.astype(state.autocast_dtypes[is_high_precision])


def wrap_var(var: Var, scalar: bool = False) -> Tensor:
    """Return a new tensor for `var`. With `scalar`, a variable of shape (1,) has rank 0."""
    tensor = object.__new__(Tensor)
    tensor._set_var(var, scalar)
    return tensor


def _place_var(var: Var, device: Device | None) -> Var:
    """A trace names no device, so that its graph runs on any."""
    is_copied = device is not None and state.recording is None
    return placement.copy_to_device(var, device) if is_copied else var  # type: ignore[arg-type]


def move_to_device(tensor: Tensor, device: Any) -> Tensor:
    """Implement a function's `device`, for which None means that of its operands."""
    return tensor if device is None else tensor.to(device)


@cache_subgraph
def call_builder(builder: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `builder` with the variables of the tensor arguments, and wrap its results."""
    result = builder(*unwrap_tensors(args), **{key: unwrap_tensors(x) for key, x in kwargs.items()})
    return wrap_var(result) if isinstance(result, Var) else tuple(map(wrap_var, result))


@cache_subgraph
def apply_elemwise(mode: str, *operands: Any) -> Tensor:
    """Apply the Elemwise `mode`, such as "ADD", with MegEngine's type promotion and rank 0."""
    if mode in _HIGH_PRECISION_MODES:
        operands = tuple(apply_autocast(x, is_high_precision=True) for x in operands)
    inputs = promote_operands(*operands, floating=mode in _FLOAT_MODES)
    if mode in ("AND", "OR", "XOR", "NOT") and inputs[0].dtype != BOOL:
        raise ArgumentTypeError(f"the operands of {mode} must be bool, got {inputs[0].dtype}")
    is_no_op = mode in ("ROUND", "FLOOR", "CEIL") and not inputs[0].dtype.is_float
    return wrap_var(inputs[0] if is_no_op else ops.elemwise(mode, *inputs), is_scalar(*operands))


def _make_elemwise_method(mode: str, reflected: bool = False) -> Callable[..., Tensor]:
    if reflected:
        return lambda self, other: apply_elemwise(mode, other, self)
    return lambda self, *other: apply_elemwise(mode, self, *other)


def _make_in_place_method(method: Callable[[Any, Any], Tensor]) -> Callable[[Any, Any], Any]:
    def apply_in_place(self: Tensor, other: Any) -> Tensor:
        self._reset(method(self, other))
        return self

    return apply_in_place


def _make_binary_methods(mode: str) -> tuple[Callable[..., Tensor], ...]:
    return (
        _make_elemwise_method(mode),
        _make_elemwise_method(mode, reflected=True),
        _make_in_place_method(_make_elemwise_method(mode)),
    )


def _make_comparison_method(builder: Callable[[Var, Var], Var]) -> Callable[[Any, Any], Any]:
    def compare_tensors(self: Tensor, other: Any) -> Any:
        if other is None or isinstance(other, str):
            return NotImplemented
        inputs = [x.astype(INT32) if x.dtype == BOOL else x for x in promote_operands(self, other)]
        return wrap_var(builder(*inputs))  # as in MegEngine, even two scalars give the shape (1,)

    return compare_tensors


@cache_subgraph
def multiply_matrices(
    a: Any,
    b: Any,
    transpose_a: bool = False,
    transpose_b: bool = False,
    compute_mode: str = "DEFAULT",
) -> Tensor:
    x, y = to_var(a), to_var(b)
    if x.dtype.is_quantized != y.dtype.is_quantized:
        raise ArgumentTypeError(f"both matrices or neither must be quantized, got {x!r} and {y!r}")
    if not x.dtype.is_quantized:  # otherwise the product is a qint32
        x, y = promote_operands(apply_autocast(a), apply_autocast(b))
    product = apply_compute_mode(ops.matmul(x, y, transpose_a, transpose_b), [x, y], compute_mode)
    return wrap_var(product, x.ndim == y.ndim == 1)


@cache_subgraph
def apply_reduction(mode: str, x: Any, axis: Any, keepdims: bool) -> Tensor:
    """Apply the Reduce `mode`, such as "SUM", along `axis`: an int, a sequence, or None for all."""
    require(axis is not None or not keepdims, "keepdims must be False if axis is None")
    var = to_var(x)
    if mode == "MEAN":
        var = var.astype(FLOAT32)
    elif var.dtype == BOOL:
        var = var.astype(INT32)
    axes = range(var.ndim) if axis is None else [operator.index(i) for i in to_axes(axis)]
    require(
        len({i % var.ndim for i in axes if -var.ndim <= i < var.ndim}) == len(axes),
        f"axis must be distinct axes of a tensor of rank {var.ndim}, got {axis}",
    )
    result = reduce(mode, var, axes, keepdims)
    if mode in ("MIN", "MAX"):
        result = result.astype(to_var(x).dtype)
    return wrap_var(result, get_rank(x) == 0 or (len(axes) == var.ndim and not keepdims))


def to_axes(axis: Any) -> list[int]:
    """Convert `axis`, an int or a sequence, to a list."""
    return [operator.index(i) for i in axis] if np.iterable(axis) else [operator.index(axis)]


def _is_inferred_dim(dim: Any) -> bool:
    """Whether `dim`, an entry of a target shape, is a variable whose value is -1 in this call.

    A trace needs no guard for that: the inferred dimension is the only valid one in any call.
    """
    if not isinstance(dim, Var):
        return False
    if dim.is_known:
        return bool(eager.get_known_value(dim).item() == -1)
    operators = sort_topologically([dim])
    if state.recording is None:
        has_value = not any(op.rules.is_input for op in operators)  # those of a `Network`
        return has_value and wrap_var(dim).item() == -1
    # A trace would evaluate its graph again for each data-dependent dimension.
    is_evaluated = state.recording.can_evaluate and all(op.output.is_static for op in operators)
    return is_evaluated and eager.evaluate_vars([dim])[0].item() == -1


class Tensor(ReadableTensor):
    """MegEngine's tensor. Its value is computed when it is first read."""

    __array_priority__ = 1001  # so that `array + tensor` calls `Tensor.__radd__`
    dmap_callback: ClassVar[Any] = None
    grad: Any = None
    name: str | None = ""
    _format: str | None = None
    _qparams: Any = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        tensor = super().__new__(cls)
        if args:  # MegEngine's pickles pass the data here, and call `__setstate__`, not `__init__`
            vars(tensor)["_new_args"] = args
        return tensor

    def __init__(
        self,
        data: Any,
        dtype: Any = None,
        device: Any = None,
        is_const: bool = False,
        no_cache: bool = False,
        name: str | None = None,
        format: str = "default",
    ) -> None:
        vars(self).pop("_new_args", None)
        if name:
            self.name = name
        device = None if device is None else as_device(device)
        if isinstance(data, Tensor):
            data._validate_attributes(dtype, device)
            format = (data._format or format) if format == "default" else format
        if is_symbolic(data):
            self._set_var(_place_var(to_var(data, dtype), device), get_rank(data) == 0)
        else:
            array, tensor_dtype = to_array(to_builtin_number(data), dtype)
            track_pending_bytes(array.nbytes)
            self._store_value(array, array.shape, tensor_dtype)
            if device is not None:
                placement.set_leaf_device(self._var, device)
        if format != "default":
            self.format = format

    def _validate_attributes(self, dtype: Any, device: Device | None) -> None:
        """As in MegEngine, the constructor does not convert a tensor."""
        if state.recording is not None:  # a dimension, otherwise an int, can be a tensor here
            return
        if dtype is not None and to_dtype(dtype) != self._var.dtype:
            raise ArgumentTypeError(
                f"dtype must be {self._var.dtype}, as in data, got {to_dtype(dtype)}; use astype"
            )
        actual = None if device is None else placement.find_devices([self._var])[0]
        if actual is not None and actual != device:
            raise ArgumentValueError(f"device must be {actual}, as in data, got {device}; use to")

    @classmethod
    def _from_shared_array(cls, array: Array, dtype: Any = None) -> Self:
        """Return a weight that shares the memory of `array`, which must not be mutated."""
        tensor = cls.__new__(cls)
        tensor._is_weight = True
        tensor_dtype = to_dtype(array.dtype if dtype is None else dtype)
        tensor._store_value(
            array.astype(tensor_dtype.storage, copy=False), array.shape, tensor_dtype
        )
        return tensor

    def _reset(self, other: Any) -> None:
        if not isinstance(other, LazyTensor):
            other = Tensor(other, self._var.dtype)
        self._set_var(other._var, other._scalar)

    def _wrap_scalar(self, var: Var) -> Tensor:
        return wrap_var(var, scalar=True)

    @property
    def dtype(self) -> Any:
        """A NumPy dtype, which has metadata if it is quantized."""
        return to_numpy_dtype(self._var.dtype)

    @property
    def device(self) -> Device:
        return placement.find_devices([self._var])[0] or as_device(None)

    @property
    def format(self) -> str:
        """The memory format that was requested. The back end chooses the actual one."""
        is_nhwc = self._format is None and self._var in placement.find_nhwc_vars([self._var])
        return self._format or ("nhwc" if is_nhwc else "default")

    @format.setter
    def format(self, format: str) -> None:
        if format not in ("default", "nchw", "nhwc"):
            raise ArgumentValueError(f"format must be 'default', 'nchw' or 'nhwc', got {format!r}")
        if format == "nhwc" and self.ndim not in (4, 5):
            raise ArgumentValueError(f"format='nhwc' requires rank 4 or 5, got rank {self.ndim}")
        self._format = format
        placement.set_leaf_format(self._var, format)

    @property
    def shape(self) -> Any:
        """A tuple, or after `set_symbolic_shape(True)` an int32 vector unless the rank is 0."""
        return self.shapeof() if use_symbolic_shape() and self.ndim else self._tuple_shape

    @property
    def size(self) -> Any:
        return self.shape.prod() if use_symbolic_shape() and self.ndim else self._element_count

    @property
    def qparams(self) -> Any:
        if self._qparams is None:
            self._qparams = QParams(QuantMode.SYMMERTIC, None, None, None)
        return self._qparams

    @property
    def T(self) -> Tensor:
        return self.transpose()

    def detach(self) -> Tensor:
        return wrap_var(stop_gradient(self._var, state.tapes), self._scalar)

    def to(self, device: Any, *, _borrow: bool = False) -> Tensor:
        return wrap_var(_place_var(self._var, as_device(device)), self._scalar)

    _dev_tensor, comp_node = detach, device  # as an operand of the low-level graph API

    def set_value(self, value: Any) -> None:
        self._reset(value)

    def reset_zero(self) -> None:
        self._reset(self * 0)

    def astype(self, dtype: Any) -> Tensor:
        var = to_var(self, dtype.dtype if isinstance(dtype, Tensor) else dtype)
        return self if var is self._var else wrap_var(var, self._scalar)

    @cache_subgraph
    def reshape(self, *args: Any) -> Tensor:
        dims = to_dims(args)
        if not any(isinstance(dim, int) and dim == -1 for dim in dims):
            dims = [-1 if _is_inferred_dim(dim) else dim for dim in dims]
        return wrap_var(ops.reshape(self._var, dims), not dims)

    @cache_subgraph
    def _broadcast(self, *args: Any) -> Tensor:
        dims = to_dims(args)
        target_shape = [
            ops.shape_of(self._var, i - len(dims)) if x is None else x for i, x in enumerate(dims)
        ]
        return wrap_var(ops.broadcast_to(self._var, target_shape), not dims)

    @cache_subgraph
    def transpose(self, *args: Any) -> Tensor:
        pattern = list(args[0]) if len(args) == 1 and np.iterable(args[0]) else list(args)
        if self._scalar:
            return self.reshape([1] * len(pattern))
        if any(isinstance(axis, str) for axis in pattern):  # "x" adds an axis
            return wrap_var(dimshuffle(self._var, [-1 if i == "x" else i for i in pattern]))
        return wrap_var(ops.transpose(self._var, to_axes(pattern) or None))

    @cache_subgraph
    def flatten(self, start_axis: int = 0, end_axis: int = -1) -> Tensor:
        return wrap_var(ops.flatten(self._var, start_axis, end_axis))

    def dimshuffle(self, *pattern: Any) -> Tensor:
        """MegEngine 0.x's name for `transpose`."""
        return self.transpose(*pattern)

    def broadcast(self, *shape: Any) -> Tensor:
        """MegEngine 0.x's form of `functional.broadcast_to`."""
        return self._broadcast(*shape)

    def shapeof(self, axis: int | None = None) -> Tensor:
        """MegEngine 0.x's shape as an int32 vector, or one element of it."""
        return wrap_var(ops.shape_of(self._var, axis))

    def sum(self, axis: Any = None, keepdims: bool = False) -> Tensor:
        return apply_reduction("SUM", self, axis, keepdims)

    def prod(self, axis: Any = None, keepdims: bool = False) -> Tensor:
        return apply_reduction("PRODUCT", self, axis, keepdims)

    def min(self, axis: Any = None, keepdims: bool = False) -> Tensor:
        return apply_reduction("MIN", self, axis, keepdims)

    def max(self, axis: Any = None, keepdims: bool = False) -> Tensor:
        return apply_reduction("MAX", self, axis, keepdims)

    def mean(self, axis: Any = None, keepdims: bool = False) -> Tensor:
        return apply_reduction("MEAN", self, axis, keepdims)

    __add__, __radd__, __iadd__ = _make_binary_methods("ADD")
    __sub__, __rsub__, __isub__ = _make_binary_methods("SUB")
    __mul__, __rmul__, __imul__ = _make_binary_methods("MUL")
    __truediv__, __rtruediv__, __itruediv__ = _make_binary_methods("TRUE_DIV")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _make_binary_methods("FLOOR_DIV")
    __mod__, __rmod__, __imod__ = _make_binary_methods("MOD")
    __pow__, __rpow__, __ipow__ = _make_binary_methods("POW")
    __lshift__, __rlshift__, __ilshift__ = _make_binary_methods("SHL")
    __rshift__, __rrshift__, __irshift__ = _make_binary_methods("SHR")
    __and__, __rand__, __iand__ = _make_binary_methods("AND")
    __or__, __ror__, __ior__ = _make_binary_methods("OR")
    __xor__, __rxor__, __ixor__ = _make_binary_methods("XOR")
    __neg__, __abs__, __invert__ = (
        _make_elemwise_method("NEGATE"),
        _make_elemwise_method("ABS"),
        _make_elemwise_method("NOT"),
    )
    __round__, __floor__, __ceil__ = (
        _make_elemwise_method("ROUND"),
        _make_elemwise_method("FLOOR"),
        _make_elemwise_method("CEIL"),
    )
    __lt__, __le__ = _make_comparison_method(ops.less), _make_comparison_method(ops.less_equal)
    __gt__, __ge__ = (
        _make_comparison_method(ops.greater),
        _make_comparison_method(ops.greater_equal),
    )
    __eq__, __ne__ = _make_comparison_method(ops.equal), _make_comparison_method(ops.not_equal)
    __imatmul__ = _make_in_place_method(multiply_matrices)

    def __matmul__(self, other: Any) -> Tensor:
        return multiply_matrices(self, other)

    def __rmatmul__(self, other: Any) -> Tensor:
        return multiply_matrices(other, self)

    def __pos__(self) -> Tensor:
        return self

    @cache_subgraph
    def __getitem__(self, index: Any) -> Tensor:
        return wrap_var(*tensor_indexing.get_item(self, index))

    def __setitem__(self, index: Any, value: Any) -> None:
        if index is Ellipsis:  # MegEngine replaces the whole tensor, including its shape
            self._reset(value)
            self._format = getattr(value, "_format", None)
        else:
            self._set_var(tensor_indexing.set_item(self, index, value), self._scalar)

    def __hash__(self) -> int:
        return id(self)

    def __array_wrap__(self, array: Array, *context: Any) -> Tensor:
        return Tensor(array)

    def __copy__(self) -> Self:
        """As in MegEngine, the copy is detached and has no `grad`."""
        other = type(self).__new__(type(self))
        other.__dict__.update(self.__dict__, grad=None)
        other._set_var(stop_gradient(self._var, state.tapes), self._scalar)
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        other = copy.copy(self)
        other._qparams = copy.deepcopy(self._qparams, memo)
        return other

    def __getnewargs__(self) -> tuple[Array, Any, str]:
        """The default device is saved as "xpux:0", which every machine has."""
        array = self.numpy()
        return array, array.dtype, str(placement.find_devices([self._var])[0] or "xpux:0")

    def __getstate__(self) -> dict[str, Any]:
        return {} if self._qparams is None else {"qparams": self._qparams}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.__getnewargs__(), self.__getstate__() or None

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a pickle of mgekit or of MegEngine, which before 1.2 has the data in `state`."""
        if "data" in state:
            Tensor.__init__(self, state["data"], state["dtype"], state["device"])
        elif args := vars(self).get("_new_args"):
            Tensor.__init__(self, *args)
        self._qparams = state.get("qparams")

    def __repr__(self) -> str:
        with np.printoptions(precision=4):
            formatted_value = str(self.numpy())
        dtype = "" if self._var.dtype == FLOAT32 else f", dtype={np.dtype(self.dtype).name}"
        return f"{type(self).__name__}({formatted_value}{dtype}, device={self.device})"


class Parameter(Tensor):
    """A learnable weight of a module."""

    _is_weight = True
