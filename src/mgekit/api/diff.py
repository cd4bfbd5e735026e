"""Compares two models, or two weight files."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from mgekit.api import input_resolution
from mgekit.api.model_source import ModelSource, ProgressCallback, SourceArgument
from mgekit.api.report import Message, Report, format_table
from mgekit.data.input_spec import (
    InputsArgument,
    InputSpec,
    ShapesArgument,
    create_input_spec,
    get_input_names,
    resolve_shapes,
)
from mgekit.data.preprocessing import ImagePreparation
from mgekit.dtypes import Array
from mgekit.errors import InputError, MgekitError
from mgekit.formats import files
from mgekit.formats import weights as checkpoint
from mgekit.formats.detection import FileFormat
from mgekit.formats.weights.pytorch import unwrap_state_dict
from mgekit.graph.formatting import (
    assign_var_labels,
    describe_var,
    format_operator_type,
    format_shape,
    pluralize,
    truncate_text,
)
from mgekit.graph.model import Model
from mgekit.graph.nodes import Var
from mgekit.graph.rewrite import walk_operators
from mgekit.graph.shapes import MAX_RANK
from mgekit.operators import cost
from mgekit.operators.core.tensors import WEIGHT_TYPES
from mgekit.verification import embedded_tests, graph_matching, metrics
from mgekit.verification.comparator import (
    Candidate,
    Comparator,
    ComparisonResult,
    create_model_candidate,
)
from mgekit.verification.graph_matching import GraphMatch
from mgekit.verification.reference_runner import run_reference

_MAX_LISTED_ENTRIES = 10
#: The number of signed inputs to test when decisions match although their scores do not.
_INCONCLUSIVE_ATTEMPT_COUNT = 9
#: Stored weights have no rounding noise, so even the smallest are compared relatively.
_WEIGHT_NOISE_FLOOR = 1e-30


@dataclass(frozen=True)
class DiffEntry:
    """One tensor that differs: its `name` in the first file, and in `how` a description."""

    name: str
    how: str
    _subject: str

    def __str__(self) -> str:
        return f"{self._subject}: {self.how}"


class DiffReport(Report):
    """The result of `diff`. Each entry has the `name` of a tensor, and says `how` it differs.

    Attributes:
        ok: False if an output differs, or if a weight differs between two equal graphs.
        first: The name of the first tensor that differs, or None.
        structure: The tensors whose producers differ.
        weights: The weights that differ.
        outputs: The outputs that differ.
        uncompared: Notes on what was not compared, and on differences that were accepted.
    """

    ok: bool
    first: str | None = None
    structure: tuple[DiffEntry, ...] = ()
    weights: tuple[DiffEntry, ...] = ()
    outputs: tuple[DiffEntry, ...] = ()
    uncompared: tuple[str, ...] = ()
    _report_lines: tuple[str, ...] = ()

    def _format_lines(self) -> tuple[str, ...]:
        return self._report_lines


def diff(
    first: SourceArgument,
    second: SourceArgument,
    *,
    inputs: InputsArgument = None,
    preparation: ImagePreparation | None = None,
    shapes: ShapesArgument = None,
    tolerance: float | None = None,
    graph: int | None = None,
    key: bytes | None = None,
    cipher: str | None = None,
    progress: ProgressCallback | None = None,
) -> DiffReport:
    """Compare the structure, the weights and the outputs of two models.

    If either file contains only weights, the arrays are compared by their keys. If either is a
    TFLite file, only the outputs are compared.

    Args:
        first: A path, bytes or a `Model`. The report uses its tensor names.
        second: The model to compare with `first`.
        inputs: The arrays to run both on, by input name, or the path of a file or of a directory
            of samples. The default is generated values.
        preparation: The preprocessing of images.
        shapes: The shapes of generated inputs, by name.
        tolerance: The relative error to accept. The default depends on each output's precision,
            and requires the arrays of weight files to be equal.
        graph: Compare only the graph at this index, in a file that contains several.
        key: The key of an encrypted model.
        cipher: The cipher of an encrypted model that is not in a Lite package.
        progress: As for `load`.

    Returns:
        The report. Graphs with different structures but matching outputs are `ok`.
    """
    sources = [ModelSource(x, key=key, cipher=cipher, progress=progress) for x in (first, second)]
    if graph is not None:
        for source in sources:
            if not source.is_weights and source.file and source.file.graph_count > 1:
                source.graph = graph
    if graph and all(source.graph is None for source in sources):
        raise InputError(f"graph= must be 0, since neither file has several graphs; got {graph}")
    if any(source.is_weights for source in sources):
        return _diff_weight_files(sources, tolerance)

    if any(source.kind is FileFormat.TFLITE for source in sources):
        # The tolerances follow from the dataflow of the first model, so that should be the graph.
        sources.sort(key=lambda source: source.kind is FileFormat.TFLITE)
        a, b = input_resolution.load_runnable_models(sources, shapes, None, None)
        spec = create_input_spec(a, inputs, shapes, preparation)
        return _GraphDiff(a, b, sources, spec, tolerance).create_output_report()

    first_models, second_models = (source.models for source in sources)
    reports: list[DiffReport] = []
    for pair in zip(first_models, second_models):
        a, b = map(embedded_tests.remove_assertions, pair)
        input_shapes = resolve_shapes(get_input_names(a), shapes)
        a, b = (
            input_resolution.apply_input_shapes(
                m, {n: input_shapes[n] for n in get_input_names(m) if n in input_shapes}, None
            )
            for m in (a, b)
        )
        spec = create_input_spec(a, inputs, shapes, preparation)
        reports.append(_GraphDiff(a, b, sources, spec, tolerance).create_report())
        inputs = shapes = preparation = None  # they apply only to the first pair of graphs
    if len(first_models) == len(second_models) == 1:
        return reports[0]
    graph_counts = len(first_models), len(second_models)
    return _merge_reports(reports, graph_counts, all(source.file for source in sources))


def _merge_reports(
    reports: list[DiffReport], graph_counts: tuple[int, int], requires_same_count: bool
) -> DiffReport:
    """Combine the reports for all the graphs of two files."""
    lines = []
    for index, report in enumerate(reports):
        lines.append(f"Graph {index}:")
        lines += [type(line)(f"  {line}") for line in report._report_lines]  # keeps a Message
    uncompared = [note for report in reports for note in report.uncompared]
    extra_count = abs(graph_counts[0] - graph_counts[1])
    if extra_count:
        uncompared.append(f"{pluralize(extra_count, 'additional graph')} not compared")
        lines.append(f"Graphs: {graph_counts[0]} vs {graph_counts[1]}; {uncompared[-1]}")
    return DiffReport(
        all(report.ok for report in reports) and not (extra_count and requires_same_count),
        next((report.first for report in reports if report.first), None),
        tuple(entry for report in reports for entry in report.structure),
        tuple(entry for report in reports for entry in report.weights),
        tuple(entry for report in reports for entry in report.outputs),
        tuple(uncompared),
        tuple(lines),
    )


@dataclass
class _GraphDiff:
    """The comparison of two graphs. Each stage appends to `lines` and `uncompared`."""

    a: Model
    b: Model
    sources: Sequence[ModelSource]
    spec: InputSpec
    tolerance: float | None
    lines: list[str] = field(default_factory=list)
    uncompared: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not self.spec.directories:
            self.spec.validate_single_run()

    def create_output_report(self) -> DiffReport:
        self.uncompared.append("not compared: the structure and the weights of a TFLite model")
        self.lines.append("Structure and weights: not compared, for a TFLite model")
        report = self._compare_values()
        return replace(report, uncompared=tuple(self.uncompared), _report_lines=tuple(self.lines))

    def create_report(self) -> DiffReport:
        a, b, a_names, b_names = self.a, self.b, self.a.output_names, self.b.output_names
        if set(a_names) == set(b_names):  # otherwise outputs are matched by index
            b = self.b = Model({name: b.outputs[b_names.index(name)] for name in a_names})
        match = graph_matching.match_graphs(a, b)
        is_same_structure = len(a.outputs) == len(b.outputs) and not match.differences
        structure = self._compare_structure(match, is_same_structure)
        if a_names != b_names:
            names = " vs ".join(truncate_text(", ".join(x), 80) for x in (a_names, b_names))
            self.lines.append(f"  outputs: {names}")
        weights = self._compare_weights(match, is_same_structure)
        if is_same_structure and match.is_conclusive and not weights:
            self.lines.append("Values: the same, as the graphs are identical")
            values = DiffReport(True)
        else:
            values = self._compare_values()
        ok = values.ok and not (is_same_structure and weights)
        first = values.first or next((entry.name for entry in (*weights, *structure)), None)
        return DiffReport(
            ok,
            None if ok else first,
            structure,
            weights,
            values.outputs,
            tuple(self.uncompared),
            tuple(self.lines),
        )

    def _compare_structure(
        self, match: GraphMatch, is_same_structure: bool
    ) -> tuple[DiffEntry, ...]:
        entries = _create_entries(self.a, match.differences)
        self.lines.append(f"Structure: {'the same' if is_same_structure else 'differs'}")
        self.lines += _format_entries(entries)
        if not is_same_structure:
            a_counts, b_counts = (
                Counter(op.type for op in walk_operators(model.operators))
                for model in (self.a, self.b)
            )
            rows = [
                [truncate_text(op_type), a_counts[op_type], "vs", b_counts[op_type]]
                for op_type in sorted(a_counts | b_counts)
                if a_counts[op_type] != b_counts[op_type]
            ]
            self.lines += format_table(rows, "<><>", indent=2)
        return entries

    def _compare_weights(self, match: GraphMatch, is_same_structure: bool) -> tuple[DiffEntry, ...]:
        pairs = list(match.weight_pairs)
        if not is_same_structure:
            named = graph_matching.match_by_name(self.a, self.b).items()
            pairs += [pair for pair in named if all(v.owner.type in WEIGHT_TYPES for v in pair)]
        pairs = list(dict.fromkeys(pairs))
        entries = _create_entries(self.a, graph_matching.find_changed_weights(pairs))
        total = pluralize(len(pairs), "matching pair")
        self.lines.append(f"Weights: {len(entries) or 'none'} of {total} differ")
        self.lines += _format_entries(entries)
        if is_same_structure:
            return entries
        for index, (ordinal, model) in enumerate([("first", self.a), ("second", self.b)]):
            weights = {
                v
                for op in walk_operators(model.operators)
                for v in op.outputs
                if cost.count_parameters(v)
            }
            if unmatched := weights.difference(pair[index] for pair in pairs):
                self.uncompared.append(
                    f"not compared, for lack of a match: {len(unmatched):,} of "
                    f"{pluralize(len(weights), 'weight')} of the {ordinal} model"
                )
                self.lines.append(f"  {self.uncompared[-1]}")
        return entries

    def _compare_values(self) -> DiffReport:
        a, b = self.a, self.b
        if len(a.outputs) != len(b.outputs) or len(a.inputs) != len(b.inputs):
            self.uncompared.append("not compared, as the numbers of inputs or outputs differ")
            self.lines.append(f"Values: {self.uncompared[-1]}")
            return DiffReport(False)
        b = input_resolution.match_interface(b, a)
        candidate = create_model_candidate(a, b)
        for source in self.sources:
            if source.kind is FileFormat.TFLITE:
                candidate = _add_tflite_precision(candidate, source)
        comparator = Comparator(a, candidate, self.tolerance)
        samples = self.spec.iter_directory() if self.spec.directories else [("", self.spec)]
        errors, notes, tolerance, sample_count = metrics.ErrorStats(), dict[str, None](), 0.0, 0
        for path, sample in samples:
            result = self._compare_sample(comparator, b, sample, path)
            if isinstance(result, DiffReport):
                return result
            errors = metrics.merge_error_stats([errors, *result.errors])
            notes |= dict.fromkeys(result.notes)
            tolerance, sample_count = max(tolerance, *result.tolerances), sample_count + 1
        listed_notes = list(notes)[:_MAX_LISTED_ENTRIES] if self.spec.directories else list(notes)
        self.uncompared += listed_notes
        condition = f" on {pluralize(sample_count, 'file')}" if self.spec.directories else ""
        details = "; ".join([str(errors), *listed_notes])
        self.lines.append(f"Values: the outputs agree within {tolerance:g}{condition}; {details}")
        return DiffReport(True)

    def _compare_sample(
        self, comparator: Comparator, b: Model, sample: InputSpec, path: str
    ) -> ComparisonResult | DiffReport:
        """Return the result if the outputs match, and otherwise the report of the failure."""
        a, condition = self.a, f" on {truncate_text(path)!r}" if path else ""
        with files.prefix_errors(path) if path else self.sources[0].prefix_errors():
            arrays = sample.complete_arrays()
            expected = run_reference(a, arrays)
        try:
            with self.sources[1].prefix_errors():
                actual = run_reference(b, arrays)
        except MgekitError as error:
            subject = condition or " on this input"
            self.lines.append(
                Message(f"Values: differ, as only the first model runs{subject}: {error}")
            )
            return DiffReport(False)

        result = comparator.compare_outputs(arrays, expected, actual)
        for index, (x, y) in enumerate(zip(a.outputs, b.outputs)):
            if x.dtype.is_quantized and y.dtype.is_quantized and x.dtype != y.dtype:
                result.errors[index] = metrics.ErrorStats(mismatch=f"{x.dtype} vs {y.dtype}")
        if not result.failed_indices:
            generated_names = sample.missing_names
            for attempt in range(_INCONCLUSIVE_ATTEMPT_COUNT if result.is_inconclusive else 1):
                if failure := comparator.find_signed_input_failure(
                    arrays, generated_names, attempt
                ):
                    result, condition = failure, " on generated signed inputs"
                    break
        if not result.failed_indices:
            return result

        self.uncompared += result.notes
        names, index = a.output_names, result.failed_indices[0]
        outputs = tuple(
            DiffEntry(names[i], str(result.errors[i]), f"output '{truncate_text(names[i])}'")
            for i in result.failed_indices
        )
        var, stats = result.first_divergence or (a.outputs[index], result.errors[index])
        self.lines.append(f"Values: differ by more than {result.tolerances[index]:g}{condition}")
        self.lines += [f"  first in {describe_var(a, var)}: {stats}", *_format_entries(outputs)]
        return DiffReport(False, assign_var_labels(a)[var], outputs=outputs)


def _add_tflite_precision(candidate: Candidate, source: ModelSource) -> Candidate:
    """LiteRT exposes only the outputs, so the dtypes in the file determine their precision."""
    from mgekit.api.tflite_summary import infer_tflite_precision

    precision = infer_tflite_precision(source)
    joined = [x | precision for x in candidate.output_precisions or ()]
    return replace(candidate, output_precisions=joined)


def _create_entries(model: Model, differences: Mapping[Var, str]) -> tuple[DiffEntry, ...]:
    """Sort `differences` topologically. A tensor in a loop body gets the name of its loop."""
    if not differences:
        return ()
    entries: list[DiffEntry] = []
    names = assign_var_labels(model)
    for outer_op in model.operators:
        for var in (
            var for op in walk_operators([outer_op]) for var in op.outputs if var in differences
        ):
            outer_var = var if var.owner is outer_op else outer_op.output
            is_listed = len(entries) < _MAX_LISTED_ENTRIES
            subject = describe_var(model, outer_var) if is_listed else names[outer_var]
            if outer_var is not var:
                subject = (
                    f"{truncate_text(var.name or format_operator_type(var.owner))} inside {subject}"
                )
            entries.append(DiffEntry(names[outer_var], differences[var], subject))
    return tuple(entries)


def _format_entries(entries: Sequence[DiffEntry]) -> Iterator[str]:
    yield from (f"  {entry}" for entry in entries[:_MAX_LISTED_ENTRIES])
    if len(entries) > _MAX_LISTED_ENTRIES:
        yield f"  and {len(entries) - _MAX_LISTED_ENTRIES:,} more"


def _diff_weight_files(sources: Sequence[ModelSource], tolerance: float | None) -> DiffReport:
    first, second = map(_load_arrays, sources)
    entries, constant_count, lines = [], 0, []
    directions = [(sources[0], first, second), (sources[1], second, first)]
    for source, weights, other in sorted(directions, key=lambda item: item[0].is_weights):
        prefix, stripped = _strip_key_prefix(weights, other, is_graph=not source.is_weights)
        if prefix:
            lines.append(f"Using the arrays of {source.name} under {truncate_text(prefix[:-1])!r}")
            # In a checkpoint, arrays outside the prefix are not weights. In a graph, all are.
            unprefixed = {key: x for key, x in weights.items() if not key.startswith(prefix)}
            weights.clear()
            weights.update(stripped if source.is_weights else unprefixed | stripped)
    has_graph = not all(source.is_weights for source in sources)
    for key in first | second:
        if key in first and key in second:
            if difference := _describe_array_difference(
                first[key], second[key], tolerance, has_graph
            ):
                entries.append(DiffEntry(key, difference, truncate_text(key)))
            continue
        source, array = (sources[0], first[key]) if key in first else (sources[1], second[key])
        is_shape = array.dtype == "int32" and array.ndim == 1 and array.size <= MAX_RANK
        if not source.is_weights and (array.size <= 1 or is_shape):
            constant_count += 1  # no checkpoint stores scalar and shape constants
        else:
            subject = f"{truncate_text(key)} {format_shape(array.shape)}"
            entries.append(DiffEntry(key, f"only in {source.name}", subject))
    total = pluralize(len(first | second) - constant_count, "array")
    uncompared = []
    if constant_count:
        uncompared.append(f"not compared: {pluralize(constant_count, 'constant')} of the graph")
    lines += [f"Weights: {len(entries) or 'none'} of {total} differ", *_format_entries(entries)]
    lines += [f"  {note}" for note in uncompared]
    first_name = entries[0].name if entries else None
    return DiffReport(
        not entries, first_name, (), tuple(entries), (), tuple(uncompared), tuple(lines)
    )


def _strip_key_prefix(
    weights: dict[str, Array], other: dict[str, Array], is_graph: bool
) -> tuple[str, dict[str, Array]]:
    """Return the prefix under which `weights` has the keys of `other`, and the arrays under it."""
    # A dump prefixes each key with the module's name, and a training script may add "state_dict".
    key_suffixes = [key.partition(".")[2] for key in other] if is_graph else []
    for keys in (other, key_suffixes):
        with contextlib.suppress(InputError):  # an ambiguous prefix is not stripped
            prefix, stripped = unwrap_state_dict(weights, keys)
            if prefix or weights.keys() & other.keys():
                return prefix, stripped
    return "", weights


def _describe_array_difference(a: Array, b: Array, tolerance: float | None, has_graph: bool) -> str:
    if has_graph and a.squeeze().shape == b.squeeze().shape:
        b = b.reshape(a.shape)  # a dump stores normalization weights with their broadcast axes
    is_8_bit = tolerance is not None and a.itemsize == 1
    error = metrics.compute_error_stats(a, b, is_8_bit, _WEIGHT_NOISE_FLOOR)
    if tolerance is not None:
        return str(error) if error.exceeds(tolerance) else ""
    if not error.is_exact:
        return str(error)
    return f"{a.dtype} vs {b.dtype}" if a.dtype != b.dtype else ""


def _load_arrays(source: ModelSource) -> dict[str, Array]:
    if source.kind in checkpoint.WEIGHT_FORMATS:
        return checkpoint.load_weights(source.content)
    return checkpoint.collect_weights(source.model)
