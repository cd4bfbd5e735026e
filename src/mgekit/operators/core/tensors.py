"""Source operators: inputs, constants and weights. Their `data` is a tuple of tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mgekit import params
from mgekit.dtypes import Array, DType, as_dtype
from mgekit.errors import GraphError
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.registry import Rules, register
from mgekit.graph.shapes import MAX_RANK, Dim, Shape, Symbol
from mgekit.graph.tensor import Tensor, TensorFormat
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Value
from mgekit.operators.core.checks import check_choice

__all__ = [
    "constant",
    "input",
    "multiple_device_tensor_holder",
    "multiple_device_tensor_with_format_holder",
    "parameter",
    "quantized_dtype",
    "shared_device_tensor_with_format",
]

#: A `Var`, or a scalar or an array that is converted to a constant.
type VarLike = Any

INPUT = "Host2DeviceCopy"
WEIGHT_TYPES = (
    "ImmutableTensor",
    "SharedDeviceTensor",
    "VolatileSharedDeviceTensor",
    "SharedDeviceTensorWithFormat",
    "MultipleDeviceTensorHolder",
    "MultipleDeviceTensorWithFormatHolder",
)


class _TensorHolder(Rules):
    holds_tensors = True

    def dtypes(self, op: Operator) -> list[DType]:
        return [tensor.dtype for tensor in op.tensors]

    def shapes(self, op: Operator) -> list[Shape | None]:
        return [tensor.shape for tensor in op.tensors]


@register(INPUT)
class _Input(_TensorHolder):
    """Its variable has its tensor's name, and the tensor's value is only a default."""

    pure = False
    is_input = True


@register(*WEIGHT_TYPES)
class _Weight(_TensorHolder):
    def values(self, op: Operator) -> list[Tensor]:
        return list(op.tensors)

    def kernel(self, op: Operator) -> list[Array | None]:
        return [tensor.array for tensor in op.tensors]

    def lower(self, op: Operator, g: Emitter) -> list[Value]:
        return [g.const(tensor.array) for tensor in op.tensors]


def input(name: str, dtype: Any, shape: Sequence[Dim] | None, default: Any = None) -> Var:
    """An input of the model.

    Args:
        name: The key of its array in the inputs of a run.
        dtype: The dtype of that array.
        shape: The example shape, which a run may change. None leaves the rank unknown.
        default: The value to use when a run omits this input.
    """
    if not isinstance(name, str) or not name:
        raise GraphError(f"the name of an input must be a non-empty str, got {name!r}")
    dtype = as_dtype(dtype)
    dims = None if shape is None else _validate_example_shape(name, shape)
    value = None if default is None else to_array(default, dtype)
    if value is not None:
        if dims not in (None, value.shape):
            raise GraphError(
                f"the default of {name!r} must have the shape {dims}, got {value.shape}"
            )
        dims = value.shape
    param = params.Host2DeviceCopy(dump_default_value=value is not None)
    tensor = Tensor(dtype, dims, value, name)
    return Operator(INPUT, (), [param], data=(tensor,), names=[name]).output


def _validate_example_shape(name: str, shape: Sequence[Any]) -> Shape:
    is_valid = isinstance(shape, tuple | list) and len(shape) <= MAX_RANK
    is_valid = is_valid and all(isinstance(dim, int | np.integer | Symbol) for dim in shape)
    if not is_valid:
        raise GraphError(f"the shape of {name!r} must be up to {MAX_RANK} integers, got {shape!r}")
    return tuple(dim if isinstance(dim, Symbol) else int(dim) for dim in shape) or (1,)


def resize_input(var: Var, dims: Sequence[Dim]) -> Var:
    """Copy the input `var` with the shape `dims`. A change of shape drops its default value."""
    op = var.owner
    (tensor,) = op.tensors
    if tensor.shape == tuple(dims):
        return var
    param = replace(op.param, dump_default_value=False)
    return op.copy(params=[param], data=(replace(tensor, shape=tuple(dims), source=None),)).output


def constant(array: Any, dtype: Any = None) -> Var:
    """A constant. float64 and int64 are narrowed. For a quantized dtype, pass the stored integers.

    Args:
        array: An array, a list or a number.
        dtype: By default, that of the array.
    """
    value = to_array(array, None if dtype is None else as_dtype(dtype))
    return create_shared_constant(value, as_dtype(value.dtype if dtype is None else dtype))


def create_shared_constant(array: Array, dtype: DType) -> Var:
    """`constant` without validation or a copy, for an array that is never modified."""
    return Operator("ImmutableTensor", data=(Tensor(dtype, array.shape, array),)).output


def parameter(array: Any, name: str, dtype: Any = None) -> Var:
    """A named weight.

    Args:
        array: Its value.
        name: Its name in the model and in files of weights.
        dtype: By default, that of the array.
    """
    (tensor,) = constant(array, dtype).owner.tensors
    return Operator("SharedDeviceTensor", data=(replace(tensor, name=name),), names=[name]).output


def shared_device_tensor_with_format(
    array: Any, name: str, dtype: Any = None, *, align_axis: int | None = None
) -> Var:
    """A named weight that MegEngine lays out in a format of its device's. Its value is the same.

    A 4-bit tensor has its rows aligned to bytes.

    Args:
        array: Its value.
        name: Its name in the model.
        dtype: By default, that of the array.
        align_axis: Makes it an OpenCL image whose rows start at this axis. The last dimension
            must be 4.
    """
    tensor = _set_tensor_format(parameter(array, name, dtype).owner.tensors[0], align_axis)
    data = (replace(tensor, name=None),)
    return Operator("SharedDeviceTensorWithFormat", data=data, names=[name]).output


def multiple_device_tensor_holder(arrays: Mapping[str, Any]) -> list[Var]:
    """Several named weights in one operator, as `optimize_for_inference` stores them.

    Args:
        arrays: By name, an array or a constant.
    """
    data = _create_named_tensors(arrays)
    return list(Operator("MultipleDeviceTensorHolder", data=data, names=list(arrays)).outputs)


def multiple_device_tensor_with_format_holder(
    arrays: Mapping[str, Any], align_axes: Mapping[str, int] | None = None
) -> list[Var]:
    """Several named weights in one operator, each as in `shared_device_tensor_with_format`.

    Args:
        arrays: By name, an array or a constant.
        align_axes: By name, the `align_axis` of those that are OpenCL images.
    """
    tensors, axes = _create_named_tensors(arrays), align_axes or {}
    if not axes.keys() <= arrays.keys():
        raise GraphError(f"the keys of align_axes must be among {list(arrays)}, got {list(axes)}")
    data = tuple(
        _set_tensor_format(tensor, axes.get(name)) for name, tensor in zip(arrays, tensors)
    )
    holder = Operator("MultipleDeviceTensorWithFormatHolder", data=data, names=list(arrays))
    return list(holder.outputs)


def _create_named_tensors(arrays: Mapping[str, Any]) -> tuple[Tensor, ...]:
    if not isinstance(arrays, Mapping) or not arrays:
        raise GraphError(f"arrays must be a non-empty dict of name to array, got {arrays!r:.80}")
    tensors = []
    for name, array in arrays.items():
        var = as_var(array)
        if var.owner.type not in WEIGHT_TYPES:
            raise GraphError(
                f"arrays[{name!r}] must be an array or a constant, got the output of {var.owner!r}"
            )
        tensors.append(replace(var.owner.tensors[var.index], name=name, format=Tensor.format))
    return tuple(tensors)


def _set_tensor_format(tensor: Tensor, align_axis: int | None) -> Tensor:
    shape, dtype = tensor.shape or (), tensor.dtype
    if align_axis is not None:
        is_image = 0 < align_axis < len(shape) and shape[-1] == 4 and dtype.bits >= 8
        if not is_image:
            raise GraphError(
                "an OpenCL image requires 0 < align_axis < rank, a last dimension of 4 and at "
                "least 8 "
                f"bits per element, got align_axis={align_axis} for {dtype}{list(shape)}"
            )
        return replace(tensor, format=TensorFormat("image2d", align_axis))
    is_aligned = dtype.is_quantized and dtype.bits == 4
    return replace(tensor, format=TensorFormat("lowbits", 0, 4, 8)) if is_aligned else tensor


def quantized_dtype(name: str, scale: float, zero_point: int = 0) -> DType:
    """A dtype whose values are `scale * (stored - zero_point)`.

    Args:
        name: qint8, quint8, qint4, quint4, qint16, qint32 or qint1.
        scale: The real value of one quantization step.
        zero_point: The stored integer that represents 0, for the unsigned types.
    """
    type_names = {f"qint{bits}": f"QuantizedS{bits}" for bits in (1, 4, 8, 16, 32)}
    type_names |= {f"quint{bits}": f"Quantized{bits}Asymm" for bits in (4, 8)}
    check_choice("name", name, *type_names)
    return DType(type_names[name], scale, zero_point)


def as_var(x: VarLike, dtype: DType | None = None) -> Var:
    """Return `x` if it is a variable, and otherwise a constant with its value."""
    return x if isinstance(x, Var) else constant(x, dtype)


def to_array(data: Any, dtype: DType | None) -> Array:
    """Return a read-only copy in a MegEngine dtype. Integer values must be preserved exactly."""
    try:
        array = np.atleast_1d(np.asarray(data))
    except TypeError, ValueError:
        array = np.empty(1, object)
    if array.dtype.kind in "OUSMm":
        raise GraphError(f"expected a Var, a number or an array, not {type(data).__name__}")
    if array.ndim > MAX_RANK:
        raise GraphError(f"a tensor's rank must be at most {MAX_RANK}, got rank {array.ndim}")
    if dtype is None:
        narrow = {"float64": "float32", "complex128": "complex64"}
        narrow |= dict.fromkeys(["int64", "uint32", "uint64"], "int32")
        dtype = as_dtype(narrow.get(array.dtype.name, array.dtype))
    if dtype.storage.kind in "iu" and array.size:
        low, high = dtype.bounds
        is_integral = array.dtype.kind in "biu" or (array == np.floor(array)).all()
        is_in_range = is_integral and low <= int(array.min()) and int(array.max()) <= high
        if not is_in_range:
            raise GraphError(
                f"values from {array.min()} to {array.max()} do not fit {dtype}, which requires "
                f"integers from {low} to {high}"
            )
    with np.errstate(over="ignore"):
        result = np.array(array, dtype.storage, order="C")
    result.flags.writeable = False
    return result
