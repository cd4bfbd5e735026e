"""Validation of the caller's arrays against a model's inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mgekit.dtypes import Array
from mgekit.errors import InputError
from mgekit.graph.nodes import Var
from mgekit.runtime.backends.protocol import Backend


class InputValidator:
    """Converts a dict by input name to one array for each input, in the input's dtype."""

    def __init__(self, inputs: Sequence[Var], backend: Backend | None = None) -> None:
        """The tensors of `backend` are accepted beside arrays."""
        self._backend = backend
        self._inputs = {var.name or "": var for var in inputs}
        # An array of this dtype and rank needs no further check.
        self._expected_types = [
            (name, var.dtype.storage if var.dtype.bits >= 8 else None, len(var.shape or (1,)))
            for name, var in self._inputs.items()
            if not _is_fixed(var)
        ]

    def bind_arguments(self, arrays: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
        inputs = dict(zip(self._inputs, arrays))
        if len(arrays) > len(inputs):
            raise InputError(f"{len(arrays)} arrays were given for the inputs {list(self._inputs)}")
        if duplicates := inputs.keys() & named.keys():
            raise InputError(f"input {min(duplicates)!r} was given both by position and by name")
        return {**inputs, **named}

    def validate_inputs(self, inputs: Mapping[str, Any]) -> list[Array]:
        if type(inputs) is dict and len(inputs) == len(self._expected_types) == len(self._inputs):
            arrays = []
            for name, dtype, rank in self._expected_types:
                array = inputs.get(name)
                if type(array) is not np.ndarray or array.dtype is not dtype or array.ndim != rank:
                    break
                arrays.append(array)
            else:
                return arrays
        names = list(self._inputs)
        if not isinstance(inputs, Mapping):
            raise InputError(
                f"inputs must be a dict with the keys {names}, got {type(inputs).__name__}"
            )
        for name in inputs:
            if name not in self._inputs:
                raise InputError(f"the model has no input {name!r}; its inputs are {names}")
        return [
            self._validate_input(var, inputs[name]) if name in inputs else _get_default(var)
            for name, var in self._inputs.items()
        ]

    def _validate_input(self, var: Var, data: Any) -> Array:
        if self._backend and self._backend.is_tensor(data):
            data = self._backend.import_tensor(data, var.dtype)
            if self._backend.is_tensor(data):
                _check_shape(var, tuple(data.shape))
                return data
        try:
            array = np.atleast_1d(np.asarray(data))
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"input {var.name!r} is not an array: {error}") from None
        _check_shape(var, array.shape)
        if array.dtype != var.dtype.storage or var.dtype.bits < 8:
            array = _convert_dtype(var, array)
        return array


def _is_fixed(var: Var) -> bool:
    return any(tensor.is_fixed for tensor in var.owner.tensors) and var.is_static


def _get_default(var: Var) -> Array:
    array = var.owner.tensors[0].array
    if array is None:
        raise InputError(f"no value was given for the input {var!r}")
    return np.require(array, None, "A")


def _check_shape(var: Var, shape: tuple[int, ...]) -> None:
    if var.shape is not None and len(shape) != var.ndim:
        raise InputError(
            f"input {var.name!r} must have rank {var.ndim}, like {var.shape}, got the shape {shape}"
        )
    if _is_fixed(var) and shape != var.shape:
        raise InputError(
            f"input {var.name!r} was loaded with const_var_shape, so it must have the shape "
            f"{var.shape}, got {shape}"
        )


def _convert_dtype(var: Var, array: Array) -> Array:
    """Only NumPy's default types are converted: any other mismatch is likely a mistake."""
    dtype, name = var.dtype, array.dtype.name
    expected = f"the stored {dtype.storage_name} of {dtype}" if dtype.is_quantized else str(dtype)
    message = f"input {var.name!r} must be {expected}, got {name}"
    if name not in ("float64", "int64", dtype.storage_name):
        raise InputError(f"{message}; convert it with .astype({dtype.storage_name!r})")
    with np.errstate(all="ignore"):
        result = array.astype(dtype.storage)
    if dtype.is_float and name != "int64":
        is_lossless = np.array_equal(np.isfinite(result), np.isfinite(array))
    else:
        is_lossless = np.array_equal(result, array) and not (
            dtype.is_quantized and name == "float64"
        )
    if is_lossless and dtype.bits < 8 and array.size:
        is_lossless = dtype.bounds[0] <= result.min() and result.max() <= dtype.bounds[1]
    if not is_lossless:
        raise InputError(f"{message}, with values that {dtype} cannot hold")
    return result
