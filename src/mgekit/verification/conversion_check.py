"""Verifies a conversion by running its source and its result. A failure raises `RunError`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from mgekit.data import input_generation
from mgekit.dtypes import Array
from mgekit.errors import MgekitError, RunError
from mgekit.graph.formatting import describe_var, format_shape, truncate_text
from mgekit.graph.input_shapes import Shapes
from mgekit.graph.model import Model
from mgekit.graph.nodes import Var
from mgekit.transforms import intermediates
from mgekit.verification import metrics, reference_runner
from mgekit.verification.comparator import (
    Candidate,
    CapturedRun,
    Comparator,
    ComparisonResult,
    ReferenceRun,
    RunFunction,
    create_model_candidate,
)
from mgekit.verification.onnx_runner import OnnxRunner
from mgekit.verification.reference_runner import InputArrays


class CheckInputs(NamedTuple):
    arrays: dict[str, Array]
    #: The inputs whose values were generated, not provided by the caller.
    generated_names: Sequence[str]


#: The results of `ConversionCheck.plan_source_runs`, in order. None is a run that does not apply.
type SourceRuns = Iterator[ReferenceRun | None]


@dataclass(frozen=True)
class VerificationRun:
    """One run in which the result matched the source, with its largest errors."""

    shapes: Mapping[str, tuple[int, ...]]
    absolute: float
    relative: float
    #: Differences that were accepted, and values that could not be compared.
    remarks: tuple[str, ...]

    def __str__(self) -> str:
        details = [str(metrics.ErrorStats(self.absolute, self.relative)), *self.remarks]
        return f"Checked{_describe_input_shapes(self.shapes)}: {'; '.join(details)}"


def _describe_input_shapes(shapes: Mapping[str, Sequence[int]]) -> str:
    entries = ", ".join(
        f"{truncate_text(name, 30)} {format_shape(x)}" for name, x in shapes.items()
    )
    return f" at {truncate_text(entries, 200)}" if entries else ""


@dataclass(frozen=True)
class ConversionCheck:
    """The two sides of a conversion. `model` runs on the NumPy reference, and names the tensors."""

    model: Model
    candidate: Candidate
    #: True for an import, where `model` is the result.
    is_candidate_source: bool = False

    def plan_source_runs(
        self, inputs: CheckInputs, shapes: Shapes
    ) -> list[Callable[[], ReferenceRun | None]]:
        """List the runs that do not need the conversion's result, and so can start before it."""
        feeds, generated_names = inputs
        run_source, _ = self._get_runners()
        dims = _get_dynamic_dims(feeds, shapes)
        return [
            lambda: ReferenceRun(feeds, run_source(feeds)),
            lambda: Comparator(self.model, self.candidate).run_on_signed_inputs(
                feeds, generated_names
            ),
            lambda: self._run_source_at_other_shape(feeds, shapes, dims) if dims else None,
        ]

    def run_comparisons(
        self, feeds: InputArrays, shapes: Shapes, tolerance: float | None, source_runs: SourceRuns
    ) -> Iterator[VerificationRun | str]:
        """Compare on `feeds`, on signed values, and at other values of the dynamic dimensions.

        Yields each run that passes, and a warning for each dimension that could not be varied.
        """
        comparator = Comparator(self.model, self.candidate, tolerance)
        try:
            run = next(source_runs)
        except MgekitError as error:
            condition = _describe_input_shapes({name: x.shape for name, x in feeds.items()})
            raise RunError(
                f"cannot check the result, since the source fails{condition}: {error}; "
                "pass inputs= or check=False"
            ) from error
        assert run is not None
        yield self._compare_once(comparator, *run)
        if failure := comparator.compare_signed_run(next(source_runs)):
            raise self._create_mismatch_error(failure, " on generated signed inputs")

        # Vary all dynamic dimensions together or, if the source rejects that, one at a time.
        if run := next(source_runs):
            yield self._compare_once(comparator, *run)
            return
        dims = _get_dynamic_dims(feeds, shapes)
        for name, dim in dims.items():
            run = None
            if len(dims) > 1:
                run = self._run_source_at_other_shape(feeds, shapes, {name: dim})
            if run:
                yield self._compare_once(comparator, *run)
            else:
                yield (
                    f"Warning: dimension {truncate_text(name)} was only checked at {dim}, since "
                    "the source fails at the other values tested"
                )

    def _get_runners(self) -> tuple[RunFunction, RunFunction]:
        """Return the functions that run the source and the result."""
        run_model = partial(reference_runner.run_reference, self.model)
        if self.is_candidate_source:
            return self.candidate.run, run_model
        return run_model, self.candidate.run

    def _compare_once(
        self, comparator: Comparator, feeds: InputArrays, source_outputs: Sequence[Array]
    ) -> VerificationRun:
        shapes = {name: array.shape for name, array in feeds.items()}
        condition = _describe_input_shapes(shapes)
        _, run_result = self._get_runners()
        try:
            result_outputs = run_result(feeds)
        except RunError as error:
            raise RunError(f"nothing was written: the result fails{condition}: {error}") from error
        if self.is_candidate_source:
            result = comparator.compare_outputs(feeds, result_outputs, source_outputs)
        else:
            result = comparator.compare_outputs(feeds, source_outputs, result_outputs)
        if result.failed_indices:
            raise self._create_mismatch_error(result, condition)
        stats = metrics.merge_error_stats(result.errors)
        return VerificationRun(
            shapes, stats.max_abs_error, stats.max_rel_error, tuple(result.notes)
        )

    def _create_mismatch_error(self, result: ComparisonResult, condition: str) -> RunError:
        assert result.first_divergence is not None
        (var, error), index = result.first_divergence, result.failed_indices[0]
        details = f"first in {describe_var(self.model, var)}: {error}"
        if var is not self.model.outputs[index]:
            name = truncate_text(self.model.output_names[index])
            details += f", and then in the output '{name}': {result.errors[index]}"
        hint = "inputs="
        if not error.mismatch:
            hint = f"tolerance= (currently {result.tolerances[index]:g}) and inputs="
        return RunError(
            f"nothing was written: the result differs from the source{condition}, {details}; "
            f"see {hint}"
        )

    def _run_source_at_other_shape(
        self, feeds: InputArrays, shapes: Shapes, dims: Mapping[str, int]
    ) -> ReferenceRun | None:
        """Run the source at the first other values of `dims` that it accepts, if any."""
        run_source, _ = self._get_runners()
        for new_dims in input_generation.propose_dims(dims):
            input_shapes = {name: list(array.shape) for name, array in feeds.items()}
            for name in shapes.keys() & input_shapes.keys():
                for axis, dim in enumerate(shapes[name]):
                    if isinstance(dim, str) and dim in new_dims:
                        input_shapes[name][axis] = new_dims[dim]
            try:
                generated = input_generation.generate_inputs(self.model, input_shapes)
                new_feeds = {
                    name: array if array.shape == generated[name].shape else generated[name]
                    for name, array in feeds.items()
                }
                return ReferenceRun(new_feeds, run_source(new_feeds))
            except MgekitError:
                continue
        return None


def _get_dynamic_dims(feeds: InputArrays, shapes: Shapes) -> dict[str, int]:
    """Return the value in `feeds` of each dimension that `shapes` names."""
    return {
        dim: value
        for name, shape in shapes.items()
        if name in feeds
        for dim, value in zip(shape, feeds[name].shape)
        if isinstance(dim, str)
    }


def create_transform_check(source: Model, result: Model) -> ConversionCheck:
    """Compare two models, both on the NumPy reference."""
    return ConversionCheck(source, create_model_candidate(source, result))


def create_export_check(
    model: Model,
    run_result: RunFunction,
    export_and_run: Callable[[Model, InputArrays], Sequence[Array]],
) -> ConversionCheck:
    """Compare `model` on the NumPy reference with the exported file on its own runtime."""

    def capture_tensors(variables: Sequence[Var], feeds: InputArrays) -> CapturedRun:
        arrays = export_and_run(intermediates.expose_as_outputs(model, variables), feeds)
        output_count = len(model.outputs)
        return CapturedRun(arrays[:output_count], dict(zip(variables, arrays[output_count:])))

    return ConversionCheck(model, Candidate(run_result, capture_tensors))


def create_import_check(source: OnnxRunner, model: Model) -> ConversionCheck:
    """Compare `source` on ONNX Runtime with the imported `model` on the NumPy reference."""

    def capture_tensors(variables: Sequence[Var], feeds: InputArrays) -> CapturedRun:
        all_names = source.tensor_names
        var_names = {var: str(var.name) for var in variables if var.name in all_names}
        names = sorted(set(var_names.values()) if len(var_names) == len(variables) else all_names)
        arrays, output_count = source.expose_tensors(names).run_model(feeds), len(model.outputs)
        values = dict(zip(names, arrays[output_count:]))
        matched = {var: values[name] for var, name in var_names.items()}
        return CapturedRun(arrays[:output_count], matched, arrays[output_count:])

    unoptimized = OnnxRunner(source.proto, source.data_directory, optimize=False)
    candidate = Candidate(source.run_model, capture_tensors, run_variant=unoptimized.run_model)
    return ConversionCheck(model, candidate, is_candidate_source=True)
