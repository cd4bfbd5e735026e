"""Runs a TFLite file in LiteRT, and wraps it as a `Model` for the commands that only run one."""

import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from mgekit.dtypes import FLOAT32, Array, as_dtype
from mgekit.errors import FormatError, InputError, MgekitError, RunError, UnsupportedError
from mgekit.graph.formatting import format_shape
from mgekit.graph.model import Model
from mgekit.graph.nodes import Var
from mgekit.operators.control.callbacks import input_callback, nop_callback, output_callback
from mgekit.operators.core import tensors
from mgekit.runtime.cpu_limit import get_usable_cpu_count

#: LiteRT's description of an input or an output.
type TensorDetails = dict[str, Any]

_TO_NCHW, _TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)
#: The example value of a dynamic dimension other than the batch.
_DEFAULT_DIM = 64
_NARROWED_DTYPES = {"int64": "int32", "float64": "float32"}


def create_interpreter(content: bytes, threads: int | None = None) -> Any:
    try:
        from ai_edge_litert.interpreter import Interpreter
    except ImportError:
        raise UnsupportedError(
            "reading TFLite requires the package ai-edge-litert; "
            "install it with `pip install 'mgekit[tflite]'`"
        ) from None
    try:
        return Interpreter(model_content=content, num_threads=threads)
    except (RuntimeError, ValueError) as error:
        raise FormatError(f"LiteRT cannot load the model: {_format_error(error)}") from error


def invoke_interpreter(interpreter: Any, arrays: Sequence[Array]) -> list[Array]:
    """Run on one array for each input, in the file's own dtypes and layouts."""
    try:
        inputs = list(zip(interpreter.get_input_details(), arrays))
        for details, array in inputs:
            if array.shape != tuple(details["shape"]):
                interpreter.resize_tensor_input(details["index"], array.shape, strict=True)
        interpreter.allocate_tensors()
        for details, array in inputs:
            interpreter.set_tensor(details["index"], array)
        interpreter.invoke()
        return [
            np.empty(details["shape"], details["dtype"])  # get_tensor fails on an empty tensor
            if 0 in details["shape"]
            else interpreter.get_tensor(details["index"])
            for details in interpreter.get_output_details()
        ]
    except (RuntimeError, ValueError) as error:
        raise RunError(f"LiteRT failed with {_format_error(error)}") from error


def _format_error(error: Exception) -> str:
    return " ".join(str(error).split())


def list_io_tensors(interpreter: Any) -> tuple[list[TensorDetails], list[TensorDetails]]:
    """List the inputs and the outputs. A tensor has its name in the signature, if it has one."""
    sides = interpreter.get_input_details(), interpreter.get_output_details()
    if len(interpreter.get_signature_list()) == 1:
        runner = interpreter.get_signature_runner()
        for side, named in zip(sides, (runner.get_input_details(), runner.get_output_details())):
            names = {details["index"]: name for name, details in named.items()}
            for details in side:
                details["name"] = names.get(details["index"], details["name"])
    return sides


def get_signature_shape(details: TensorDetails) -> tuple[int | None, ...]:
    return tuple(None if dim < 0 else dim for dim in details["shape_signature"].tolist())


class _HostState(threading.local):
    """The interpreter and the arrays of the current run. Each thread has its own."""

    def __init__(self, content: bytes, threads: int | None) -> None:
        self._arguments = content, threads
        self.interpreter = create_interpreter(content, threads)
        self.inputs, self.outputs = list_io_tensors(self.interpreter)
        self._input_arrays: dict[int, Array] = {}
        self._output_arrays: list[Array] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return _HostState, self._arguments

    def set_input(self, index: int, array: Array) -> None:
        details = self.inputs[index]
        expected, (scale, zero_point) = get_signature_shape(details), details["quantization"]
        if any(dim not in (None, actual) for dim, actual in zip(expected or (1,), array.shape)):
            raise InputError(
                f"input {details['name']!r} of the TFLite model must have the shape "
                f"{format_shape(expected)}, got {format_shape(array.shape)}"
            )
        if scale:
            bounds = np.iinfo(details["dtype"])
            array = (np.rint(array / np.float32(scale)) + zero_point).clip(bounds.min, bounds.max)
        array = array.astype(details["dtype"], order="C")
        self._input_arrays[index] = array if expected else array.reshape(())

    def invoke(self) -> None:
        arrays = [self._input_arrays.pop(index) for index in range(len(self.inputs))]
        self._output_arrays = invoke_interpreter(self.interpreter, arrays)

    def get_output(self, index: int) -> Array:
        array = np.atleast_1d(self._output_arrays[index])
        scale, zero_point = self.outputs[index]["quantization"]
        return (array.astype(np.float32) - zero_point) * np.float32(scale) if scale else array


def wrap_tflite_model(
    content: bytes, threads: int | None = None, template: Model | None = None
) -> Model:
    """Return a model whose host operators call LiteRT. Quantized inputs and outputs are float32.

    With `template`, the model to compare with, each input and output gets the name, the layout and
    the quantized dtype of its counterpart.
    """
    state = _HostState(content, threads or get_usable_cpu_count())
    template_inputs = {str(var.name): var for var in template.inputs} if template else {}
    template_outputs = dict(zip(template.output_names, template.outputs)) if template else {}
    tokens, has_nhwc_input = [], False
    for index, (details, name, counterpart) in enumerate(
        _pair_tensors(state.inputs, template_inputs)
    ):
        dtype, shape = _get_value_type(details)
        # A file stores 1 for a dynamic dimension, which would look like a channel axis.
        shape = tuple(
            _DEFAULT_DIM if axis and dim == 1 and details["shape_signature"][axis] < 0 else dim
            for axis, dim in enumerate(shape)
        )
        is_transposed = counterpart is not None and _is_transposed(details, counterpart, False)
        if is_transposed:
            shape, has_nhwc_input = tuple(shape[axis] for axis in _TO_NCHW), True
        is_quantized = counterpart is not None and counterpart.dtype.is_quantized
        var = tensors.input(
            name, counterpart.dtype if counterpart is not None and is_quantized else dtype, shape
        )
        var = var.astype(dtype) if is_quantized and dtype == FLOAT32 else var
        var = var.transpose(*_TO_NHWC) if is_transposed else var
        tokens.append(output_callback(partial(state.set_input, index), var, borrow=True))
    invoked, outputs = nop_callback(state.invoke, tokens), {}
    for index, (details, name, counterpart) in enumerate(
        _pair_tensors(state.outputs, template_outputs)
    ):
        dtype, shape = _get_value_type(details)
        var, _ = input_callback(partial(state.get_output, index), dtype, shape, [invoked])
        if counterpart is not None:
            if _is_transposed(details, counterpart, has_nhwc_input):
                var = var.transpose(*_TO_NCHW)
            if counterpart.dtype.is_quantized and dtype == FLOAT32:
                var = var.astype(counterpart.dtype)
        outputs[f"{name}:{index}" if name in outputs else name] = var
    return Model(outputs)


def _pair_tensors(
    side: Sequence[TensorDetails], counterparts: dict[str, Var]
) -> list[tuple[TensorDetails, str, Var | None]]:
    """Pair each tensor with a name and a counterpart: by name if all match, or else by index."""
    names = [details["name"] or f"tensor{details['index']}" for details in side]
    if len(counterparts) != len(side):
        return [(details, name, None) for details, name in zip(side, names)]
    names = names if set(names) == counterparts.keys() else list(counterparts)
    return [(details, name, counterparts[name]) for details, name in zip(side, names)]


def _is_transposed(details: TensorDetails, counterpart: Var, default: bool) -> bool:
    """Whether the tensor is NHWC and `counterpart` NCHW. If both layouts fit, return `default`."""
    signature, shape = get_signature_shape(details), counterpart.shape
    if shape is None or not len(signature) == len(shape) == 4:
        return False
    fits_unchanged, fits_transposed = (
        all(signature[axis] in (None, shape[order[axis]]) for axis in (1, 2, 3))
        for order in (range(4), _TO_NHWC)
    )
    return default if fits_unchanged == fits_transposed else fits_transposed


def _get_value_type(details: TensorDetails) -> tuple[Any, tuple[int, ...]]:
    name = "float32" if details["quantization"][0] else np.dtype(details["dtype"]).name
    try:
        dtype = as_dtype(_NARROWED_DTYPES.get(name, name))
    except MgekitError:
        raise UnsupportedError(
            f"the tensor {details['name']!r} has the unsupported dtype {name}"
        ) from None
    return dtype, tuple(details["shape"].tolist()) or (1,)
