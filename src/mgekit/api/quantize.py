"""Post-training quantization of a model within an error budget, with a report of the errors."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from mgekit.api.quantize_check import (
    Spool,
    find_measured_tensors,
)
from mgekit.api.quantize_report import Quantization
from mgekit.api.quantize_search import BudgetSearch, FloatReference, compute_values
from mgekit.data import directory_listing
from mgekit.data.input_spec import DeferredInputs, InputSpec
from mgekit.data.preprocessing import ImagePreparation
from mgekit.errors import InputError
from mgekit.graph.model import Model
from mgekit.runtime.input_validation import InputValidator
from mgekit.transforms.intermediates import expose_as_outputs
from mgekit.transforms.lite import check_choice
from mgekit.transforms.quantization.calibration import CALIBRATORS
from mgekit.transforms.quantization.quantization_plan import (
    MEGENGINE_SCHEME,
    ONNX_SCHEME,
    QuantizationScheme,
)
from mgekit.transforms.quantization.quantizer import Quantizer
from mgekit.verification.reference_runner import InputArrays

DEFAULT_CALIBRATOR = "mse"
#: Other images give up to about twice the error of the samples.
DEFAULT_MAX_ERROR = 0.08
GRANULARITIES = ("per_tensor", "per_channel")


def quantize(
    model: Model,
    samples: Iterable[Mapping[str, Any]] | str | os.PathLike[str],
    *,
    preparation: ImagePreparation | None = None,
    calibrator: str = DEFAULT_CALIBRATOR,
    keep_float: Iterable[str] = (),
    equalize: bool = True,
    granularity: str = "per_tensor",
    max_error: float = DEFAULT_MAX_ERROR,
    progress: Callable[[int, int | None], object] | None = None,
    report: Callable[[Quantization], object] | None = None,
) -> Model:
    """Quantize a model to int8 within an error budget, calibrating on samples.

    Inputs and outputs keep their names and dtypes, and the result accepts every shape that `model`
    accepts. Layers that have no int8 form stay in floating point, and so do the fewest others that
    keep every output within `max_error`. Those keep int8 weights where the budget allows.

    Args:
        model: The float model, which is not modified.
        samples: Representative inputs, as dicts of input name to array. They are read once, into a
            temporary file, so a generator works. Or the path of a directory of images or arrays.
        preparation: The preprocessing for the images of such a directory.
        calibrator: "mse" clips outliers where that reduces the error, and "minmax" covers the
            whole observed range.
        keep_float: The layers not to quantize. Name each as the report does, or by its weight,
            its operator or its output.
        equalize: Whether to first equalize the ranges of channels across layers.
        granularity: "per_tensor" builds MegEngine's int8 operators. "per_channel" gives each output
            channel of a weight its own scale, and each activation a zero point. That result is
            made of fake quantizers, which become int8 kernels in ONNX and TFLite.
        max_error: The largest relative L2 error of each output, over all samples. A group of
            channels that is much smaller than the others may have twice that on its own scale.
        progress: Called after each sample with the number completed, and the total if it is known.
        report: Called once at the end with the errors, as a `Quantization`; `print` works.

    Raises:
        InputError: There are no samples, or one does not match the model's inputs or produces NaN
            or infinity.
        RunError: No layer can be quantized within `max_error`.
        UnsupportedError: The graph is a training graph.
    """
    if not isinstance(model, Model):
        raise InputError(f"model must be a Model, got {type(model).__name__}; see mgekit.load")
    check_choice("granularity", granularity, GRANULARITIES)
    samples, total_count = read_samples(model, samples, preparation)
    options = QuantizationOptions(
        ONNX_SCHEME if granularity == "per_channel" else MEGENGINE_SCHEME,
        calibrator,
        keep_float,
        max_error,
        equalize,
    )
    return quantize_with_options(
        model,
        samples,
        options,
        progress=progress and (lambda completed_count: progress(completed_count, total_count)),
        report=report,
    )


class QuantizationOptions(NamedTuple):
    """Except for `scheme`, these are the arguments of `quantize`."""

    scheme: QuantizationScheme
    calibrator: str
    keep_float: Iterable[str]
    max_error: float
    equalize: bool = True


def quantize_with_options(
    model: Model,
    samples: Iterable[Any],
    options: QuantizationOptions,
    *,
    check_inputs: InputArrays | None = None,
    progress: Callable[[int], object] | None = None,
    report: Callable[[Quantization], object] | None = None,
) -> Model:
    """`quantize`. The budget also holds for `check_inputs`, which does not calibrate."""
    check_choice("calibrator", options.calibrator, CALIBRATORS)
    if not (isinstance(options.max_error, int | float | np.number) and options.max_error > 0):
        raise InputError(f"max_error must be a positive number, got {options.max_error!r}")
    measured_tensors = find_measured_tensors(model)
    extra_outputs = [var for var in measured_tensors if var not in model.outputs]
    instrumented = expose_as_outputs(model, extra_outputs) if extra_outputs else model
    names = (
        [options.keep_float] if isinstance(options.keep_float, str) else list(options.keep_float)
    )
    quantizer = Quantizer(instrumented, options.scheme, names, compute_values)
    with ExitStack() as stack:
        spool = Spool(_validate_samples(model, samples), stack)
        if not spool:
            raise InputError("samples must contain at least one sample, got none")
        if not quantizer.layers:
            warnings.warn("the model has no layer to quantize, so it is unchanged", stacklevel=3)
        if options.equalize:
            quantizer.equalize(spool)
        quantizer.calibrate(_report_progress(spool, progress), len(spool), options.calibrator)
        sample_sets = {"the samples": spool}
        if check_inputs is not None:
            sample_sets["inputs="] = Spool(_validate_samples(model, [check_inputs]), stack)
        references = [
            FloatReference(name, instrumented, measured_tensors, sample_set, stack)
            for name, sample_set in sample_sets.items()
        ]
        search = BudgetSearch(quantizer, references, options.max_error)
        candidate = search.find_candidate()
        if report:
            report(search.create_report(candidate))
    if not extra_outputs:
        return candidate.model
    return model.apply_mapping(dict(zip(model.outputs, candidate.model.outputs)))


def _report_progress(
    samples: Iterable[InputArrays], progress: Callable[[int], object] | None
) -> Iterator[InputArrays]:
    for completed_count, sample in enumerate(samples, 1):
        yield sample
        if progress:
            progress(completed_count)


def read_samples(
    model: Model, samples: object, preparation: ImagePreparation | None = None
) -> tuple[Iterable[Any], int | None]:
    """Return the samples, which are read lazily if they are files, and their count if known."""
    if isinstance(samples, str | os.PathLike):
        path = os.fsdecode(samples)
        spec = InputSpec(model, preparation or ImagePreparation())
        spec.add_path(None, path if os.path.exists(path) else os.path.expanduser(path))
    elif preparation is not None:
        raise InputError(f"preparation= requires a path as samples, got {type(samples).__name__}")
    elif isinstance(samples, DeferredInputs):
        spec = samples.create_spec(model)
    elif isinstance(samples, Mapping | bytes) or not isinstance(samples, Iterable):
        raise InputError(f"samples must be an iterable of dicts, got {type(samples).__name__}")
    else:
        return samples, len(samples) if isinstance(samples, Sized) else None
    listings = map(directory_listing.list_input_files, spec.directories.values())
    return spec.iter_samples(), max((len(listing.files) for listing in listings), default=1)


def _validate_samples(model: Model, samples: Iterable[Any]) -> Iterator[InputArrays]:
    validator = InputValidator(model.inputs)
    for index, sample in enumerate(samples):
        try:
            if not isinstance(sample, Mapping):
                raise InputError(f"expected a dict of name to array, got {type(sample).__name__}")
            arrays = validator.validate_inputs(sample)
        except InputError as error:
            raise InputError(f"sample {index}: {error}") from None
        yield {str(var.name): array for var, array in zip(model.inputs, arrays)}
