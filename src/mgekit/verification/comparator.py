"""Compares a candidate's outputs with a model's, and finds the first tensor that diverges.

The tolerance of each output follows from the dtypes upstream of it. A decision, such as an argmax
or a comparison, can flip at a near-tie, and can be correct although its operands (its scores) are
wrong. So a decision is compared through its scores: they must match, and the reference must
reproduce the candidate's output from the candidate's scores.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from mgekit.data import input_generation
from mgekit.dtypes import Array
from mgekit.errors import MgekitError
from mgekit.graph.formatting import describe_var, pluralize, truncate_text
from mgekit.graph.model import Model
from mgekit.graph.nodes import Var
from mgekit.graph.rewrite import sort_topologically
from mgekit.transforms import intermediates
from mgekit.verification import graph_matching, metrics, reference_runner
from mgekit.verification.metrics import NOISE_FLOOR, ErrorStats
from mgekit.verification.reference_runner import InputArrays
from mgekit.verification.tolerances import (
    INT8_TOLERANCE,
    TensorPrecision,
    find_upstream_scores,
    infer_precisions,
)

#: An error on signed inputs counts only if it is this many times the reference's own sensitivity
#: to a perturbation of those inputs.
_SENSITIVITY_MARGIN = 30
#: An output below this magnitude gets a noise floor that is measured for it.
_TINY_OUTPUT = 10 * NOISE_FLOOR
#: That noise floor, as a multiple of the output's change under perturbed inputs.
_NOISE_FLOOR_PER_CHANGE = 1e4
_FLOAT32_RESOLUTION = 1e-7
#: An error may grow on its way to an output. While searching upstream, a float32 tensor counts as
#: divergent from the larger of `tolerance / 10` and `the output's error / 30`.
_UPSTREAM_TOLERANCE_DIVISOR = 10
_MAX_ERROR_GROWTH = 30
#: `_may_match` samples about 256 elements of an array of at least 1000, and rejects the array if
#: their L1 error is more than half of their L1 norm.
_PREFILTER_MIN_SIZE = 1000
_PREFILTER_SAMPLE_COUNT = 256
_PREFILTER_MAX_ERROR = 0.5
_MAX_COVERAGE_NOTES = 5
#: A quantized output may differ by this multiple of the candidate's difference from its variant.
_VARIANT_NOISE_MARGIN = 3

type RunFunction = Callable[[InputArrays], Sequence[Array]]


class ReferenceRun(NamedTuple):
    """The inputs and outputs of one run of the model on the NumPy reference."""

    feeds: InputArrays
    outputs: Sequence[Array]


class CapturedRun(NamedTuple):
    """The outputs and the intermediate tensors of one run of a candidate."""

    outputs: Sequence[Array]
    #: For a variable of the model, the value of the corresponding tensor of the candidate.
    matched: Mapping[Var, Array]
    #: Further tensors, with no known correspondence. These are matched by value.
    unmatched: Sequence[Array] = ()


@dataclass(frozen=True)
class Candidate:
    """An implementation that is compared with a model: an exported file, or another model."""

    run: RunFunction
    #: Runs the candidate, and captures the tensors that correspond to the variables.
    capture: Callable[[Sequence[Var], InputArrays], CapturedRun]
    #: The precisions of its outputs, if it is a graph whose structure may differ from the model's.
    output_precisions: Sequence[TensorPrecision] | None = None
    #: Runs an equivalent form that rounds differently, such as one without optimizations.
    run_variant: RunFunction | None = None


def create_model_candidate(model: Model, candidate: Model) -> Candidate:
    """Wrap the model `candidate`, which runs on the NumPy reference, for comparison to `model`."""

    def capture_tensors(variables: Sequence[Var], feeds: InputArrays) -> CapturedRun:
        matches = graph_matching.match_variables(model, candidate)
        shapes = {var.shape for var in variables}
        required = {matches[var] for var in variables if var in matches}
        captured = [
            var
            for var in intermediates.list_intermediates(candidate)
            if var in required or var.shape in shapes
        ]
        values = reference_runner.compute_values(candidate, captured, feeds)
        matched = {var: values[matches[var]] for var in variables if matches.get(var) in values}
        outputs = [values[var] for var in candidate.outputs]
        return CapturedRun(outputs, matched, list(values.values()))

    precisions = infer_precisions(candidate.operators)
    return Candidate(
        partial(reference_runner.run_reference, candidate),
        capture_tensors,
        [precisions[var] for var in candidate.outputs],
    )


class Divergence(NamedTuple):
    """A tensor that differs, and its error."""

    var: Var
    error: ErrorStats


@dataclass
class ComparisonResult:
    """The result of one comparison. `errors` and `tolerances` have one entry for each output."""

    errors: list[ErrorStats]
    tolerances: list[float]
    #: Differences that were accepted, and values that could not be compared.
    notes: list[str] = field(default_factory=list)
    #: The earliest tensor whose difference reaches an output. It is None if all outputs match.
    first_divergence: Divergence | None = None
    #: Decisions matched although their scores did not, so more inputs should be tested.
    is_inconclusive: bool = False

    @property
    def failed_indices(self) -> list[int]:
        """The indices of the outputs that differ."""
        return [
            index
            for index, error in enumerate(self.errors)
            if error.exceeds(self.tolerances[index])
        ]


class Comparator:
    """Compares outputs with those of `model`.

    Args:
        model: The model, whose dataflow determines the tolerances and which names the tensors.
        candidate: The implementation under test. Use None if it exposes only its outputs, as an
            eager call does. Nothing is then run again, and rounded values get the int8 tolerance.
        tolerance: Overrides the default tolerance of every tensor.
    """

    def __init__(
        self, model: Model, candidate: Candidate | None = None, tolerance: float | None = None
    ) -> None:
        self.model, self.candidate, self.tolerance = model, candidate, tolerance
        self._precisions = infer_precisions(model.operators)
        self._candidate_precisions = candidate.output_precisions if candidate else None
        self.output_precisions = [self._precisions[var] for var in model.outputs]
        if candidate is None:
            self.output_precisions = [x.relax_for_rounding() for x in self.output_precisions]
        for index, candidate_precision in enumerate(self._candidate_precisions or ()):
            precision = self.output_precisions[index]
            # An output that is random on only one side is a difference, and so is compared.
            is_random = precision.is_random and candidate_precision.is_random
            joined = precision | candidate_precision
            self.output_precisions[index] = replace(joined, is_random=is_random)

    def compare_outputs(
        self, feeds: InputArrays, expected: Sequence[Array], actual: Sequence[Array]
    ) -> ComparisonResult:
        """Compare the model's outputs, `expected`, with the candidate's for the same `feeds`."""
        noise_floors = self._measure_noise_floors(feeds, expected)
        operands = zip(expected, actual, self.output_precisions, noise_floors, strict=True)
        result = ComparisonResult(
            [_compare_tensors(*arguments) for arguments in operands],
            list(map(self._get_tolerance, self.output_precisions)),
            self._describe_coverage(expected),
        )
        wrong_scores: dict[int, Divergence] = {}
        if self.candidate:
            wrong_scores = self._compare_scores(result, feeds, expected, actual, noise_floors)
            self._allow_variant_noise(result, feeds, actual)
        if result.failed_indices:
            index = result.failed_indices[0]
            start = wrong_scores.get(index) or Divergence(
                self.model.outputs[index], result.errors[index]
            )
            result.first_divergence = self._find_first_divergence(start, feeds)
        return result

    def find_signed_input_failure(
        self, feeds: InputArrays, generated_names: Sequence[str], attempt: int = 0
    ) -> ComparisonResult | None:
        """Compare on inputs of both signs, which expose a missing ReLU or clip.

        Such inputs may be outside the model's domain, so a failure is returned only if the
        reference is finite and well-conditioned on them.
        """
        return self.compare_signed_run(self.run_on_signed_inputs(feeds, generated_names, attempt))

    def run_on_signed_inputs(
        self, feeds: InputArrays, generated_names: Sequence[str], attempt: int = 0
    ) -> ReferenceRun | None:
        """The reference's half of `find_signed_input_failure`. None if it does not apply."""
        signed = input_generation.generate_signed_inputs(feeds, generated_names, attempt)
        if not signed or any(precision.is_low_precision for precision in self.output_precisions):
            return None
        feeds = {**feeds, **signed}
        try:
            return ReferenceRun(feeds, reference_runner.run_reference(self.model, feeds))
        except MgekitError:  # such as an index that is now out of range
            return None

    def compare_signed_run(self, run: ReferenceRun | None) -> ComparisonResult | None:
        """The candidate's half of `find_signed_input_failure`."""
        assert self.candidate is not None
        if run is None:
            return None
        feeds, expected = run
        try:
            result = self.compare_outputs(feeds, expected, self.candidate.run(feeds))
            if result.first_divergence is None:
                return None
            variables = intermediates.list_intermediates(self.model)
            values = reference_runner.compute_values(self.model, variables, feeds)
            perturbed = reference_runner.compute_values(
                self.model, variables, input_generation.perturb_inputs(feeds)
            )
        except MgekitError as error:
            logging.getLogger("mgekit").warning(
                "signed inputs were not compared, since only one model accepts them: %s", error
            )
            return None
        var, stats = result.first_divergence
        if self._precisions[var].is_discrete:  # large values saturate, which creates ties
            return None
        is_finite = all(
            np.isfinite(values[x]).all() for x in variables if self._precisions[x].depends_on_inputs
        )
        sensitivity = metrics.compute_error_stats(values[var], perturbed[var]).max_rel_error
        is_significant = stats.mismatch or _SENSITIVITY_MARGIN * sensitivity < stats.max_rel_error
        return result if is_finite and is_significant else None

    def is_close(self, expected: Array, actual: Array) -> bool:
        """Whether two arrays match within the tolerance of the least precise output."""
        precision = TensorPrecision(
            max(x.relax_for_rounding().tolerance for x in self.output_precisions)
        )
        error = _compare_tensors(expected, actual, precision)
        return not error.exceeds(self._get_tolerance(precision))

    def _get_tolerance(self, precision: TensorPrecision) -> float:
        return precision.tolerance if self.tolerance is None else self.tolerance

    def _get_precision(self, var: Var) -> TensorPrecision:
        return self._precisions[var] | self._lowest_candidate_precision

    @cached_property
    def _lowest_candidate_precision(self) -> TensorPrecision:
        precisions = self._candidate_precisions or [TensorPrecision()]
        return TensorPrecision(max(precision.tolerance for precision in precisions))

    @cached_property
    def _has_rounding_in_loop(self) -> bool:
        loops = (op for op in self.model.operators if op.rules.get_subgraph_operators(op))
        return any(self._precisions[var].is_rounded for op in loops for var in op.outputs)

    def _measure_noise_floors(self, feeds: InputArrays, expected: Sequence[Array]) -> list[float]:
        """Perturb the inputs, to distinguish a tiny output from pure rounding error."""
        noise_floors = [NOISE_FLOOR] * len(expected)
        tiny_indices = [
            index
            for index, array in enumerate(expected)
            if array.dtype == np.float32 and 0 < np.abs(array).max(initial=0) < _TINY_OUTPUT
        ]
        if not tiny_indices or self.candidate is None:
            return noise_floors
        perturbed_feeds = input_generation.perturb_inputs(feeds)
        perturbed = reference_runner.run_reference(self.model, perturbed_feeds)
        for index in tiny_indices:
            change = max(
                metrics.compute_error_stats(expected[index], perturbed[index]).max_abs_error,
                _FLOAT32_RESOLUTION * np.abs(expected[index]).max(),
            )
            noise_floors[index] = min(NOISE_FLOOR, _NOISE_FLOOR_PER_CHANGE * float(change))
        return noise_floors

    def _describe_coverage(self, expected: Sequence[Array]) -> list[str]:
        """List the output values that the comparison does not cover."""
        notes = []
        if random_count := sum(precision.is_random for precision in self.output_precisions):
            total = pluralize(len(expected), "output")
            notes.append(f"random values not compared ({random_count} of {total})")
        for name, array in zip(self.model.output_names, expected):
            if not array.size:
                notes.append(f"'{truncate_text(name)}' is empty, so no values were compared")
            elif array.dtype.kind == "f" and (count := np.count_nonzero(np.isnan(array))):
                notes.append(
                    f"{count:,} of {array.size:,} values of '{truncate_text(name)}' are NaN"
                )
        return notes[:_MAX_COVERAGE_NOTES]

    def _compare_scores(
        self,
        result: ComparisonResult,
        feeds: InputArrays,
        expected: Sequence[Array],
        actual: Sequence[Array],
        noise_floors: Sequence[float],
    ) -> dict[int, Divergence]:
        """Update `result` from the scores upstream of failed, discrete and random outputs.

        Returns the wrong score upstream of each output that would otherwise pass, by its index.
        """
        assert self.candidate is not None
        outputs, failed_indices = self.model.outputs, result.failed_indices
        suspect_indices = set(failed_indices).union(
            index
            for index, precision in enumerate(self.output_precisions)
            if precision.is_discrete or precision.is_random
        )
        scores = find_upstream_scores([outputs[i] for i in suspect_indices], self._precisions)
        wrong_scores: list[Divergence] = []
        rescaled: list[Var] = []
        unavailable: list[Var] = []

        def substitute_score(var: Var, value: Array) -> Array:
            precision = self._get_precision(var)
            match = _find_match(var, value, captured, precision, self._get_tolerance(precision))
            if match is not None:
                return match.astype(value.dtype)
            paired = captured.matched.get(var)
            # Downstream of a rounding whose score is unavailable, a difference is inconclusive.
            is_inconclusive = unavailable and precision.is_rounded
            if paired is None or paired.shape != value.shape or is_inconclusive:
                unavailable.append(var)
            elif self._candidate_precisions is not None and metrics.has_same_order(value, paired):
                rescaled.append(var)  # valid in a different graph, such as one without a softmax
            else:
                wrong_scores.append(Divergence(var, _compare_tensors(value, paired, precision)))
            return value

        replayed: Sequence[Array] = ()
        is_conclusive = False
        if scores:
            try:
                captured = self.candidate.capture(scores, feeds)
                replayed = reference_runner.run_with_overrides(
                    self.model, feeds, scores, substitute_score
                )
                # Additional outputs can change how a runtime fuses operators, and so its rounding.
                is_same_run = all(
                    metrics.compute_error_stats(a, b).is_exact
                    for a, b in zip(captured.outputs, actual)
                )
                is_conclusive = is_same_run and not (
                    unavailable or rescaled or self._has_rounding_in_loop
                )
            except MgekitError as error:
                result.notes.append(
                    f"intermediate tensors are unavailable ({truncate_text(error, 100)})"
                )
        if rescaled:
            result.is_inconclusive = True
            name = describe_var(self.model, rescaled[0])
            result.notes.append(f"the scores in {name} match only in their order")
        if replayed:
            for index in failed_indices:
                precision, noise_floor = self.output_precisions[index], noise_floors[index]
                stats = _compare_tensors(replayed[index], actual[index], precision, noise_floor)
                if not stats.exceeds(result.tolerances[index]):
                    name = truncate_text(self.model.output_names[index])
                    result.notes.append(
                        f"'{name}' differs only at near-ties ({result.errors[index]})"
                    )
                    result.errors[index] = stats
        if not is_conclusive:
            self._relax_rounded_outputs(result, expected, actual)
        return self._fail_wrong_scores(result, sorted(suspect_indices), wrong_scores)

    def _fail_wrong_scores(
        self, result: ComparisonResult, indices: Sequence[int], wrong_scores: Sequence[Divergence]
    ) -> dict[int, Divergence]:
        """Fail each passing output of `indices` that is downstream of one of `wrong_scores`."""
        causes: dict[int, Divergence] = {}
        if not wrong_scores:
            return causes
        for index in indices:
            upstream = set(sort_topologically([self.model.outputs[index]]))
            cause = next((score for score in wrong_scores if score.var.owner in upstream), None)
            if cause and index not in result.failed_indices:
                causes[index] = cause
                mismatch = f"the upstream scores differ: {cause.error}"
                result.errors[index] = replace(cause.error, mismatch=mismatch)
        return causes

    def _relax_rounded_outputs(
        self, result: ComparisonResult, expected: Sequence[Array], actual: Sequence[Array]
    ) -> None:
        """Use the int8 tolerance downstream of a rounding whose operand is unavailable."""
        for index in result.failed_indices:
            if self.output_precisions[index].is_rounded:
                is_index = expected[index].dtype.kind in "biu" and expected[index].itemsize > 2
                result.errors[index] = metrics.compute_error_stats(
                    expected[index], actual[index], is_low_precision=not is_index
                )
                result.tolerances[index] = self._get_tolerance(TensorPrecision(INT8_TOLERANCE))

    def _allow_variant_noise(
        self, result: ComparisonResult, feeds: InputArrays, actual: Sequence[Array]
    ) -> None:
        """Accept as much quantization noise as the candidate shows against its own variant."""
        assert self.candidate is not None
        indices = [
            index
            for index in result.failed_indices
            if self.output_precisions[index].relax_for_rounding().is_low_precision
        ]
        if not indices or self.candidate.run_variant is None or self.tolerance is not None:
            return
        try:
            variant = self.candidate.run_variant(feeds)
        except MgekitError:  # the failure stands
            return
        for index in indices:
            noise = metrics.compute_error_stats(actual[index], variant[index], True)
            tolerance = _VARIANT_NOISE_MARGIN * noise.max_rel_error
            if not noise.mismatch and not result.errors[index].exceeds(tolerance):
                result.tolerances[index] = tolerance
                name = truncate_text(self.model.output_names[index])
                result.notes.append(
                    f"the source's '{name}' varies as much with its optimization level ({noise})"
                )

    def _find_first_divergence(self, start: Divergence, feeds: InputArrays) -> Divergence:
        """Search upstream of `start`, stopping at tensors that the candidate also computes."""
        if self.candidate is None:
            return start
        variables = intermediates.list_intermediates(self.model)
        try:
            captured = self.candidate.capture(variables, feeds)
            values = reference_runner.compute_values(self.model, variables, feeds)
        except MgekitError:  # the failure stands, and `start` is the only tensor known to differ
            return start
        first, pending = start, set(start.var.owner.inputs)
        for var in reversed(variables):
            if var not in pending:
                continue
            precision = self._get_precision(var)
            tolerance = self._get_tolerance(precision)
            if not precision.is_low_precision and not start.error.mismatch:
                upstream_tolerance = max(
                    tolerance / _UPSTREAM_TOLERANCE_DIVISOR,
                    start.error.max_rel_error / _MAX_ERROR_GROWTH,
                )
                tolerance = min(tolerance, upstream_tolerance)
            if _find_match(var, values[var], captured, precision, tolerance) is None:
                pending.update(var.owner.inputs)
                if var in captured.matched:
                    error = _compare_tensors(values[var], captured.matched[var], precision)
                    first = Divergence(var, error)
        return first


def _compare_tensors(
    expected: Array, actual: Array, precision: TensorPrecision, noise_floor: float = NOISE_FLOOR
) -> ErrorStats:
    """Compare two values of a tensor. Of a random tensor, only the shape is compared."""
    if precision.is_random and np.atleast_1d(expected).shape == np.atleast_1d(actual).shape:
        return ErrorStats()
    return metrics.compute_error_stats(expected, actual, precision.is_low_precision, noise_floor)


def _find_match(
    var: Var, expected: Array, captured: CapturedRun, precision: TensorPrecision, tolerance: float
) -> Array | None:
    """Find a captured tensor that matches `expected`, preferring the one paired to `var`."""
    paired = [captured.matched[var]] if var in captured.matched else []
    for actual in map(np.atleast_1d, (*paired, *captured.unmatched)):
        if actual.shape != expected.shape or not (
            precision.is_random or _may_match(expected, actual)
        ):
            continue
        if not _compare_tensors(expected, actual, precision).exceeds(tolerance):
            return actual
    return None


def _may_match(a: Array, b: Array) -> bool:
    """Compare a sample of the elements, which cheaply rejects most unrelated tensors."""
    if a.size < _PREFILTER_MIN_SIZE:
        return True
    stride = a.size // _PREFILTER_SAMPLE_COUNT
    x, y = (array.flat[::stride].astype(np.float64) for array in (a, b))
    with np.errstate(all="ignore"):
        return not np.abs(x - y).sum() > _PREFILTER_MAX_ERROR * np.abs(x).sum() > 1
