"""Scores a model on a dataset, and compares it with a reference model."""

import heapq
import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mgekit.api import batch_inference, input_resolution
from mgekit.api.batch_inference import BatchRunner
from mgekit.api.model_source import ModelSource, ProgressCallback, SourceArgument
from mgekit.api.report import Report, format_table
from mgekit.data import datasets
from mgekit.data.datasets import LabelsArgument, Sample
from mgekit.data.input_spec import DeferredInputs, InputSpec, ShapesArgument
from mgekit.data.preprocessing import ImagePreparation
from mgekit.dtypes import Array
from mgekit.errors import InputError, MgekitError
from mgekit.formats import files
from mgekit.graph.formatting import format_shape, pluralize, truncate_text
from mgekit.graph.model import Model
from mgekit.operators.core.casts import dequantize
from mgekit.verification import task_metrics
from mgekit.verification.metrics import RelativeL2Error
from mgekit.verification.task_metrics import Metric, Prediction, Statistics

type MetricFunction = Callable[[Any, Any], float]
type MetricsArgument = (
    str
    | MetricFunction
    | Iterable[str | MetricFunction]
    | Mapping[str, str | MetricFunction]
    | None
)

_WORST_SAMPLE_COUNT = 5
_REFERENCE_PREFIX = "reference_"
#: The title and the format of each built-in metric.
_FORMATS = {
    "top1": ("Top-1 accuracy", "{:.2%}"),
    "top5": ("Top-5 accuracy", "{:.2%}"),
    "miou": ("Mean IoU", "{:.2%}"),
    "psnr": ("PSNR", "{:.2f} dB"),
    "top1_agreement": ("Top-1 agreement", "{:.2%}"),
    "relative_error": ("Relative error", "{:.4g}"),
}


@dataclass(frozen=True)
class SampleError:
    name: str
    relative_error: float


class EvaluationReport(Report):
    """The result of `evaluate`.

    Attributes:
        sample_count: The number of samples that were scored.
        metrics: The value of each metric. Shares are from 0 to 1. The reference model's scores
            have the prefix `reference_`.
        worst_samples: The `name` and the `relative_error` of the samples that differ most from the
            reference model's outputs.
    """

    sample_count: int
    metrics: dict[str, float]
    worst_samples: tuple[SampleError, ...]

    def _format_lines(self) -> Iterator[str]:
        reference_keys = {_REFERENCE_PREFIX + key for key in self.metrics} & self.metrics.keys()
        rows = [[pluralize(self.sample_count, "sample"), "Model", "Reference"]]
        if not reference_keys:
            rows[0][1:] = "", ""
        for key in (key for key in self.metrics if key not in reference_keys):
            title, template = _FORMATS.get(key, (key, "{:.6g}"))
            values = self.metrics[key], self.metrics.get(_REFERENCE_PREFIX + key)
            rows.append([title, *("" if x is None else template.format(x) for x in values)])
        yield from format_table(rows, "<>>")
        if self.worst_samples:
            yield from ("", "Largest relative errors:")
            rows = [[f"{x.relative_error:.4g}", truncate_text(x.name)] for x in self.worst_samples]
            yield from format_table(rows, "><", indent=2)


def evaluate(
    source: SourceArgument,
    dataset: files.Path | Iterable[Any] | DeferredInputs,
    *,
    reference: SourceArgument | None = None,
    labels: LabelsArgument = None,
    metrics: MetricsArgument = None,
    preparation: ImagePreparation | None = None,
    batch_size: int | None = None,
    progress: ProgressCallback | None = None,
    class_names: files.Path | Sequence[str] | None = None,
    data_range: float | None = None,
    shapes: ShapesArgument = None,
    readings: Mapping[str, str] | None = None,
    executor: str = "local",
    backend: str = "auto",
    threads: int | None = None,
    precision: str = "float32",
    device: str = "cpu",
    exact: bool = False,
    graph: int | None = None,
    key: bytes | None = None,
    cipher: str | None = None,
) -> EvaluationReport:
    """Score a model on a dataset, as `mgekit eval` does.

    Args:
        source: A `Model`, or the path or the bytes of a MegEngine, ONNX or TFLite file.
        dataset: A directory; an array with a row for each sample, or its file; or an iterable of
            `inputs` or `(inputs, target)`. `inputs` is a path, a Pillow image, an array with or
            without its batch axis, or a dict of them. With `preparation`, an array is an image.
        reference: A second model to score, and to compare the outputs with. It needs no labels.
        labels: For a directory: the class names of its subdirectories, as a list or a file; a
            file or a dict with the class of each file; or a directory of masks or clean images.
            For an array: an array with a target for each row, or its file.
        metrics: Any of "top1", "top5", "miou" and "psnr", and functions `f(output, target)` that
            score one sample, in a list or a dict by name. By default the targets select them.
        preparation: The preprocessing of images.
        batch_size: The number of samples in a run, if the model provably keeps them apart.
        progress: Receives the completed fraction, from 0 to 1.
        class_names: The class names in the model's order, if `labels` names each file's class.
        data_range: The peak value for PSNR. By default it follows from the target's dtype.
        shapes: Input shapes to resize the model to first, as for `with_shapes`.
        readings: As for `with_shapes`.
        executor: "local", or "ray" to distribute a directory over a running Ray cluster.
        backend: As for `Session`, and so are `threads`, `precision`, `device` and `exact`.
        graph: The index of the graph of `source`, in a file that contains several.
        key: As for `load`.
        cipher: As for `load`.

    Returns:
        A result with `sample_count`, `metrics` and `worst_samples`.
    """
    selected_metrics = _resolve_metrics(metrics)
    if data_range is not None and not 0 < data_range < math.inf:
        raise InputError(f"data_range= must be positive, got {data_range!r}")
    sources = [ModelSource(source, key=key, cipher=cipher, graph=graph)]
    if reference is not None:
        sources.append(ModelSource(reference, key=key, cipher=cipher))
    models = input_resolution.load_runnable_models(sources, shapes, readings, threads)
    requires_targets = reference is None and selected_metrics is None
    spec, input_name, samples, item_count = datasets.open_dataset(
        models[0], dataset, preparation, labels, class_names, requires_targets
    )
    if executor == "ray" and not spec.directories:
        raise InputError("executor='ray' requires a directory as the dataset")

    options: dict[str, Any] = {"backend": backend, "threads": threads, "precision": precision}
    options |= {"device": device, "exact": exact}
    # A user's metric need not be thread-safe.
    has_user_metric = any(not x.is_builtin for x in (selected_metrics or {}).values())
    schedule = batch_inference.create_schedule(
        spec, options, batch_size, item_count, models, executor, requires_order=has_user_metric
    )
    runners = [BatchRunner(model, input_name, options, schedule) for model in models]
    task = _ScoringTask(spec, input_name, runners, selected_metrics, data_range)
    totals = _Totals(selected_metrics or task_metrics.METRICS)
    results = batch_inference.map_task(task, samples, schedule, models, options)
    with closing(results):
        for index, scores in enumerate(results):
            for score in scores:
                totals.add_sample(score)
            if progress and item_count:
                progress((index + 1) / item_count)
    if progress and not item_count:
        progress(1.0)
    return totals.create_report()


def _resolve_metrics(metrics: MetricsArgument) -> dict[str, Metric] | None:
    if metrics is None:
        return None
    if isinstance(metrics, Mapping):
        named = list(metrics.items())
    else:
        entries = (
            metrics if isinstance(metrics, Iterable) and not isinstance(metrics, str) else [metrics]
        )
        named = [(getattr(x, "__name__", str(x)), x) for x in entries]
    resolved = {}
    for name, metric in named:
        if name in resolved and callable(metric):
            raise InputError(f"metrics= has two functions named {name!r}; pass a dict by name")
        if callable(metric):
            resolved[name] = task_metrics.wrap_user_metric(metric)
        elif isinstance(metric, str) and metric in task_metrics.METRICS:
            resolved[name] = task_metrics.METRICS[metric]
        else:
            raise InputError(
                f"metrics= accepts functions and {list(task_metrics.METRICS)}, got {metric!r}"
            )
    return resolved or None


@dataclass
class _SampleScore:
    name: str
    #: By metric name, for the model and then for the reference.
    statistics: list[dict[str, Statistics]]
    #: The difference from the reference in each output.
    errors: list[RelativeL2Error]
    has_same_top_class: bool | None


@dataclass
class _ScoringTask:
    spec: InputSpec
    input_name: str | None
    runners: Sequence[BatchRunner]
    metrics: dict[str, Metric] | None
    data_range: float | None

    def load_sample(self, sample: Sample) -> tuple[Sample, list[InputSpec]]:
        """Prepare the inputs of each model. Their layouts and dtypes may differ."""
        with files.prefix_errors(_get_error_prefix(sample)):
            specs = [datasets.load_inputs(self.spec, self.input_name, sample.inputs)]
            for model in (runner.session.model for runner in self.runners[1:]):
                if _describe_inputs(model) == _describe_inputs(self.spec.model):
                    specs.append(replace(specs[0], model=model))
                else:
                    spec = replace(self.spec, model=model)
                    specs.append(datasets.load_inputs(spec, self.input_name, sample.inputs))
            return sample._replace(target=datasets.load_target(sample.target)), specs

    def process_samples(
        self, samples: Sequence[tuple[Sample, list[InputSpec]]]
    ) -> list[list[_SampleScore]]:
        results = [
            runner.run_samples([specs[index] for _, specs in samples])
            for index, runner in enumerate(self.runners)
        ]
        scores = []
        for (sample, specs), outputs in zip(samples, zip(*results)):
            with files.prefix_errors(_get_error_prefix(sample)):
                scores.append(list(self._score_rows(sample, specs, outputs)))
        return scores

    def _score_rows(
        self, sample: Sample, specs: Sequence[InputSpec], results: Sequence[Any]
    ) -> Iterator[_SampleScore]:
        """Score each row of an item, which may itself be a batch."""
        if error := next((x for x in results if isinstance(x, MgekitError)), None):
            raise error
        row_count = _count_rows(specs[0], self.input_name)
        targets = _split_target(sample.target, row_count)
        rows = [_split_outputs(x.model, outputs, row_count) for x, outputs in zip(specs, results)]
        for index, (target, *outputs) in enumerate(zip(targets, *rows)):
            predictions = [
                Prediction(row, target, spec, self.data_range) for row, spec in zip(outputs, specs)
            ]
            metrics = self._select_metrics(predictions[0])
            yield _SampleScore(
                sample.name if row_count == 1 else f"{sample.name}[{index}]",
                [{k: x.compute_statistics(p) for k, x in metrics.items()} for p in predictions],
                *(_compare_outputs(*outputs) if len(outputs) == 2 else ([], None)),
            )

    def _select_metrics(self, prediction: Prediction) -> Mapping[str, Metric]:
        if prediction.target is None:
            has_builtin = any(x.is_builtin for x in (self.metrics or {}).values())
            if has_builtin or (not self.metrics and len(self.runners) == 1):
                raise InputError("the sample has no target; pass labels= or reference=")
            return self.metrics or {}
        return self.metrics or {
            name: task_metrics.METRICS[name]
            for name in task_metrics.select_default_metrics(prediction)
        }


def _get_error_prefix(sample: Sample) -> str:
    is_path = isinstance(sample.inputs, str | os.PathLike)
    return os.fsdecode(sample.inputs) if is_path else f"item {sample.name}"


def _describe_inputs(model: Model) -> dict[str | None, Any]:
    return {var.name: (var.dtype, var.shape and var.shape[1:]) for var in model.inputs}


def _count_rows(spec: InputSpec, input_name: str | None) -> int:
    array = spec.arrays.get(input_name or "", next(iter(spec.arrays.values())))
    has_batch_axis = array.ndim == 4 if spec.image_size else array.ndim > 1
    return len(array) if has_batch_axis else 1


def _split_target(target: Any, row_count: int) -> Sequence[Any]:
    if not isinstance(target, np.ndarray) or not target.ndim:
        return [target] * row_count
    if len(target) == row_count:
        return list(target)
    if row_count != 1:
        raise InputError(f"the batch has {row_count} samples, but {len(target)} targets")
    return [target]


def _split_outputs(model: Model, outputs: Sequence[Array], row_count: int) -> list[list[Array]]:
    """Return the real-valued outputs of each sample, without the batch axis."""
    columns = []
    for name, var, array in zip(model.output_names, model.outputs, outputs):
        array = dequantize(array, var.dtype) if var.dtype.is_quantized else array
        array = array.astype(np.float32, copy=False) if var.dtype.is_float else array
        if row_count != 1 and len(array) != row_count:
            raise InputError(
                f"output {name!r} must have one row for each of the {row_count} samples, "
                f"got the shape {format_shape(array.shape)}"
            )
        columns.append(array if len(array) == row_count else array[None])
    return [[np.asarray(column[index]) for column in columns] for index in range(row_count)]


def _compare_outputs(
    actual: Sequence[Array], expected: Sequence[Array]
) -> tuple[list[RelativeL2Error], bool | None]:
    if len(actual) != len(expected):
        raise InputError(f"the model has {len(actual)} outputs, but reference= has {len(expected)}")
    errors = [RelativeL2Error() for _ in expected]
    for error, a, b in zip(errors, expected, actual):
        a, b = a.squeeze(), b.squeeze()
        if a.shape == b.shape:  # equal infinities, as in a masked score, are no difference
            is_ignored = ~np.isfinite(a) & ((a == b) | (np.isnan(a) & np.isnan(b)))
            a, b = a[~is_ignored], b[~is_ignored]
        with np.errstate(all="ignore"):
            error.add_sample(a, b)
        if not math.isfinite(error.squared_error):
            error.squared_error, error.squared_norm = math.inf, 0.0
    a, b = expected[0].squeeze(), actual[0].squeeze()
    if a.shape != b.shape or a.ndim > 1 or not a.size or (a.ndim == 0 and a.dtype.kind == "f"):
        return errors, None
    return errors, bool(a.argmax() == b.argmax() and not np.isnan(b).any() if a.ndim else a == b)


@dataclass
class _Totals:
    """Accumulates the scores of the samples, in constant memory."""

    metrics: Mapping[str, Metric]
    sample_count: int = 0
    statistics: dict[tuple[int, str], Counter[Any]] = field(
        default_factory=lambda: defaultdict(Counter)
    )
    errors: dict[int, RelativeL2Error] = field(default_factory=lambda: defaultdict(RelativeL2Error))
    agreements: Counter[bool | None] = field(default_factory=Counter)
    #: A min-heap of the error, the negated index and the name.
    worst: list[tuple[float, int, str]] = field(default_factory=list)

    def add_sample(self, score: _SampleScore) -> None:
        names = [name for model_index, name in self.statistics if model_index == 0]
        if self.sample_count and names != list(score.statistics[0]):
            raise InputError(
                f"{score.name!r} suggests the metrics {list(score.statistics[0])}, but earlier "
                f"samples {names}; select them with metrics="
            )
        self.sample_count += 1
        for model_index, statistics in enumerate(score.statistics):
            for name, values in statistics.items():
                self.statistics[model_index, name].update(values)
        for index, error in enumerate(score.errors):
            self.errors[index].squared_error += error.squared_error
            self.errors[index].squared_norm += error.squared_norm
        self.agreements[score.has_same_top_class] += 1
        if largest_error := max((error.value for error in score.errors), default=0):
            push = heapq.heappush if len(self.worst) < _WORST_SAMPLE_COUNT else heapq.heappushpop
            push(self.worst, (largest_error, -self.sample_count, score.name))

    def create_report(self) -> EvaluationReport:
        if not self.sample_count:
            raise InputError("the dataset has no samples")
        values = {
            _REFERENCE_PREFIX * model_index + name: float(self.metrics[name].compute_value(totals))
            for (model_index, name), totals in self.statistics.items()
        }
        if None not in self.agreements:
            values["top1_agreement"] = self.agreements[True] / self.sample_count
        if self.errors:
            values["relative_error"] = max(error.value for error in self.errors.values())
        worst = (SampleError(name, error) for error, _, name in sorted(self.worst, reverse=True))
        return EvaluationReport(self.sample_count, values, tuple(worst))
