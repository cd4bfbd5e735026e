"""The conversion steps that make a model smaller or faster: quantization and optimization."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from mgekit.api.convert.conversion_state import Conversion
from mgekit.errors import InputError
from mgekit.graph.input_shapes import Shapes
from mgekit.graph.model import Model
from mgekit.verification import conversion_check
from mgekit.verification.tolerances import INT8_TOLERANCE

if TYPE_CHECKING:
    from mgekit.api.quantize_report import Quantization
    from mgekit.transforms.quantization.quantization_plan import QuantizationScheme

#: The options that enable `optimize_model`.
OPTIMIZATION_OPTIONS = ("optimize", "precision", "compute", "layout", "unfuse")
#: Two runtimes round ties differently, so in a deep network each gets its own quantization noise.
#: Their outputs then differ by up to this many times the error of either.
_DRIFT_FACTOR = 2
#: The first ONNX opset in which DequantizeLinear has an axis.
_PER_AXIS_OPSET = 13
#: The tolerance for float16 weights, by the dtype of the arithmetic.
_FLOAT16_TOLERANCES = {"float32": 1e-2, "float16": 5e-2}


def optimize_model(conversion: Conversion, model: Model, shapes: Shapes) -> Model:
    from mgekit.transforms.lite import optimize

    options = conversion.options
    precision = options.precision or options.compute or "float32"
    arguments: dict[str, Any] = {"compute": options.compute, "layout": options.layout}
    arguments = {name: value for name, value in arguments.items() if value is not None}
    result = optimize(model, fuse=not options.unfuse, precision=precision, **arguments)
    before, after = (sum(bool(op.inputs) for op in x.operators) for x in (model, result))
    conversion.notes.append(f"Optimized {before:,} operators into {after:,}.")
    if precision == "float16" and options.tolerance is None:
        tolerance = _FLOAT16_TOLERANCES[options.compute or "float32"]
        conversion = conversion.override_options(tolerance=tolerance)
    conversion.run_check(conversion_check.create_transform_check(model, result), shapes)
    return result


def quantize_model(conversion: Conversion, model: Model, shapes: Shapes) -> Model:
    """Quantize within the error budget, which holds for the samples and for `inputs`."""
    from mgekit.api.quantize import (
        DEFAULT_CALIBRATOR,
        DEFAULT_MAX_ERROR,
        QuantizationOptions,
        quantize_with_options,
        read_samples,
    )

    options = conversion.options
    if options.quantize is None:
        raise InputError("calibrator=, keep_float=, granularity= and max_error= require quantize=")
    samples, sample_count = read_samples(model, options.quantize)
    check_inputs = None
    if conversion.check and options.inputs is not None:
        check_inputs = conversion.create_check_inputs(model, shapes).arrays

    def iter_samples() -> Iterator[Any]:
        for sample in samples:
            if conversion.options.inputs is None and _has_example_shapes(model, sample):
                # The later checks then run on a real input too.
                conversion.options = replace(conversion.options, inputs=copy.deepcopy(sample))
            yield sample

    def report_progress(completed_count: int) -> None:
        if conversion.progress and sample_count:
            conversion.progress(completed_count / sample_count)

    def record_report(report: Quantization) -> None:
        conversion.notes += str(report).splitlines()
        drift = _DRIFT_FACTOR * max(report.errors.values(), default=0)
        is_export = conversion.format in ("onnx", "tflite", "pytorch")
        if is_export and options.tolerance is None and drift > INT8_TOLERANCE:
            conversion.options = replace(conversion.options, tolerance=drift)

    max_error = options.tolerance if options.max_error is None else options.max_error
    return quantize_with_options(
        model,
        iter_samples(),
        QuantizationOptions(
            _choose_scheme(conversion),
            options.calibrator or DEFAULT_CALIBRATOR,
            options.keep_float,
            DEFAULT_MAX_ERROR if max_error is None else max_error,
        ),
        check_inputs=check_inputs,
        progress=report_progress,
        report=record_report,
    )


def _choose_scheme(conversion: Conversion) -> QuantizationScheme:
    """The scheme for `granularity`, which defaults to the finest that the target runs in int8."""
    from mgekit.api.quantize import GRANULARITIES
    from mgekit.transforms.lite import check_choice
    from mgekit.transforms.quantization import quantization_plan as plan

    options, obstacle = conversion.options, None
    if conversion.format not in ("onnx", "tflite"):
        obstacle = f"the format {conversion.format}"
    elif options.opset is not None and options.opset < _PER_AXIS_OPSET:
        obstacle = f"opset={options.opset}"
    elif names := [name for name in (*OPTIMIZATION_OPTIONS, "exact") if getattr(options, name)]:
        obstacle = f"{names[0]}="
    granularity = options.granularity or ("per_tensor" if obstacle else "per_channel")
    check_choice("granularity", granularity, GRANULARITIES)
    if granularity == "per_tensor":
        return plan.MEGENGINE_SCHEME
    if obstacle:
        conversion.notes.append(
            f"Warning: with {obstacle}, per-channel scales only simulate int8, and every layer "
            "computes in float32."
        )
    if options.runtime == "tensorrt":
        return plan.TENSORRT_SCHEME
    return plan.TFLITE_SCHEME if conversion.format == "tflite" else plan.ONNX_SCHEME


def _has_example_shapes(model: Model, sample: Any) -> bool:
    """An export accepts no other shapes, unless it has dynamic dimensions."""
    return isinstance(sample, Mapping) and all(
        getattr(sample.get(var.name), "shape", None) == var.shape for var in model.inputs
    )
