"""The TFLite target."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mgekit.api.convert.export_driver import StagedFiles
from mgekit.dtypes import Array, DType
from mgekit.errors import InputError
from mgekit.formats import files
from mgekit.graph.formatting import pluralize
from mgekit.graph.input_shapes import Shapes
from mgekit.graph.model import Model
from mgekit.runtime.input_validation import InputValidator
from mgekit.transforms.quantization_params import UINT8_OFFSET
from mgekit.verification.comparator import RunFunction
from mgekit.verification.tolerances import FLOAT16_TOLERANCE

_MICRO_RUNTIME = "tflite-micro"


def write_tflite(model: Model, shapes: Shapes, staged: StagedFiles) -> RunFunction:
    from mgekit.export.tflite import export_tflite

    conversion, options = staged.conversion, staged.conversion.options
    if options.runtime not in (None, _MICRO_RUNTIME):
        raise InputError(
            f"runtime= must be {_MICRO_RUNTIME!r} for a target in tflite format, "
            f"got {options.runtime!r}"
        )
    if options.runtime and options.float16_weights:
        raise InputError(f"float16_weights= does not apply to runtime={options.runtime!r}")
    with conversion.source.prefix_errors():
        content, int8_count, float_count = export_tflite(
            model,
            shapes,
            nhwc=options.nhwc,
            float16_weights=options.float16_weights,
            int8_io=options.int8_io,
            is_micro=options.runtime == _MICRO_RUNTIME,
        )
    files.write_all(staged.open_file(conversion.target), content)
    if int8_count:
        total = pluralize(int8_count + float_count, "layer")
        conversion.notes.append(f"{int8_count} of its {total} compute in int8.")
    if options.int8_io:
        conversion.notes.append("Inputs and outputs are int8; the file has their scales.")
    if options.nhwc:
        conversion.notes.append(
            "Inputs and outputs of rank 4 are NHWC; this report lists their shapes as NCHW."
        )
    if options.float16_weights and options.tolerance is None:
        conversion.options = replace(options, tolerance=FLOAT16_TOLERANCE)
    return partial(run_in_litert, content, model, options.nhwc)


def run_in_litert(
    content: bytes, model: Model, nhwc: bool, feeds: Mapping[str, Array]
) -> list[Array]:
    """Run a TFLite file with LiteRT's default settings, as an application would."""
    from mgekit.runtime import litert

    def transpose_image(array: Array, axes: tuple[int, ...]) -> Array:
        return np.ascontiguousarray(array.transpose(axes) if nhwc and array.ndim == 4 else array)

    interpreter = litert.create_interpreter(content)
    arrays = [
        transpose_image(_convert_to_file_dtype(array, details), (0, 2, 3, 1))
        for array, details in zip(
            InputValidator(model.inputs).validate_inputs(feeds), interpreter.get_input_details()
        )
    ]
    outputs = litert.invoke_interpreter(interpreter, arrays)
    return [
        transpose_image(_convert_to_model_dtype(array, details, var.dtype), (0, 3, 1, 2))
        for array, details, var in zip(outputs, interpreter.get_output_details(), model.outputs)
    ]


def _convert_to_file_dtype(array: Array, details: Mapping[str, Any]) -> Array:
    """Convert an input that `int8_io` made int8, as the file's user must."""
    if array.dtype == details["dtype"]:
        return array
    if array.dtype == np.uint8:
        return (array.astype(np.int16) - UINT8_OFFSET).astype(np.int8)
    scale, zero_point = details["quantization"]
    return (np.rint(array / np.float32(scale)) + zero_point).clip(-128, 127).astype(np.int8)


def _convert_to_model_dtype(array: Array, details: Mapping[str, Any], dtype: DType) -> Array:
    """Convert an output that `int8_io` made int8 back to `dtype`."""
    if array.dtype.name == dtype.storage_name:
        return array
    if dtype.storage_name == "uint8":
        return (array.astype(np.int16) + UINT8_OFFSET).astype(np.uint8)
    scale, zero_point = details["quantization"]
    return (array.astype(np.float32) - zero_point) * np.float32(scale)
