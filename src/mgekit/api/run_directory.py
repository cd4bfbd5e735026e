"""Runs a model on each file of a directory, and writes each result as soon as it is ready."""

import collections
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mgekit.api import batch_inference
from mgekit.api.report import Report, notes_logger
from mgekit.data import directory_listing, postprocessing, prediction_files
from mgekit.data.input_spec import InputSpec, quote_names
from mgekit.data.prediction_files import PredictionRecord
from mgekit.dtypes import Array
from mgekit.errors import InputError, MgekitError
from mgekit.formats import files, images, input_protection
from mgekit.graph.formatting import pluralize

#: These name a file in a format that mgekit does not write, and so not a directory.
_OTHER_FILE_SUFFIXES = (".json", ".ndjson", ".txt", ".tsv", ".xlsx", ".parquet", ".pkl", ".h5")
_MAX_FILE_NAME_BYTES = 255  # on the common file systems


class FileReport(Report):
    path: str  # relative to the input directory
    outputs: tuple[postprocessing.OutputSummary, ...] = ()
    top: Sequence[list[postprocessing.ClassScore]] = ()
    error: str | None = None

    def _format_lines(self) -> list[str]:
        lines = [", ".join(map(str, top)) for top in self.top] or list(map(str, self.outputs[:1]))
        return [f"{self.path}: {line}" for line in lines]


class DirectoryReport(Report):
    ok: bool
    files: list[FileReport]
    #: The files whose results were already up to date.
    resumed: list[str]
    #: The reason for each path that is not an input.
    left_out: dict[str, str]

    def _format_lines(self) -> Iterator[str]:
        return (line for file in self.files for line in file._format_lines())


class _FileItem(NamedTuple):
    path: str  # relative to the input directory
    source: str
    target: str | None


class _FileResult(NamedTuple):
    report: FileReport
    #: The outputs, if a predictions file needs them.
    arrays: dict[str, Array] | None = None
    journal_entry: bytes | None = None


@dataclass
class _FileTask:
    spec: InputSpec
    input_name: str
    runner: batch_inference.BatchRunner
    ranker: postprocessing.ClassRanker
    picture: str
    journal: _ResultJournal
    keeps_arrays: bool

    def load_sample(self, item: _FileItem) -> tuple[_FileItem, InputSpec | MgekitError]:
        try:
            return item, self.spec.create_sample(self.input_name, item.source)
        except batch_inference.SAMPLE_ERRORS as error:
            return item, error

    def process_samples(
        self, samples: Sequence[tuple[_FileItem, InputSpec | MgekitError]]
    ) -> list[_FileResult]:
        outcomes = iter(
            self.runner.run_samples([x for _, x in samples if isinstance(x, InputSpec)])
        )
        results = []
        for item, sample in samples:
            outcome = next(outcomes) if isinstance(sample, InputSpec) else sample
            if isinstance(outcome, MgekitError):
                prefix = f"{files.get_display_name(item.source)}: "
                message = prefix + str(outcome).removeprefix(prefix)
                results.append(_FileResult(FileReport(item.path, error=message)))
            else:
                assert isinstance(sample, InputSpec)
                results.append(self._write_result(item, sample, outcome))
        return results

    def _write_result(
        self, item: _FileItem, sample: InputSpec, outputs: Sequence[Array]
    ) -> _FileResult:
        """A failure here, such as a full disk, would recur for every file, so it ends the run."""
        batch_size = 1 if sample.image_size else len(np.atleast_2d(sample.arrays[self.input_name]))
        top_classes = self.ranker.rank_classes(outputs[0], default_k=1, batch_size=batch_size)
        summaries = postprocessing.summarize_outputs(sample, outputs)
        result = _FileResult(FileReport(item.path, summaries, top_classes))
        if self.keeps_arrays:
            arrays = postprocessing.remove_padding(sample, outputs)
            return result._replace(arrays=dict(zip(sample.model.output_names, arrays)))
        if item.target is None:
            return result
        os.makedirs(os.path.dirname(item.target), exist_ok=True)
        postprocessing.write_outputs(item.target, sample, outputs, self.picture)
        return result._replace(journal_entry=self.journal.compute_entry(item.source, item.target))


def run_directory(
    spec: InputSpec,
    output: str | None,
    session_options: dict[str, Any],
    *,
    resume: bool,
    settings_digest: bytes,
    picture: str,
    ranker: postprocessing.ClassRanker,
    labels: object,
    batch_size: int | None,
    executor: str,
    on_file: Callable[[FileReport, float], object] | None,
) -> DirectoryReport:
    """Run the model of `spec` on each file of its directory. The arguments are as for `run`.

    `settings_digest` covers everything that a result depends on, except its input file.
    """
    input_name, directory = spec.get_only_directory()
    if generated_names := spec.shapes.keys() - {input_name, *spec.arrays}:
        raise InputError(
            "expected one directory and a file for each other input, got only a shape for "
            f"{quote_names(sorted(generated_names))}"
        )
    predictions_path = output if output and prediction_files.has_prediction_suffix(output) else None
    output_directory, suffix = None, ""
    if output and (not predictions_path or os.path.basename(output).startswith("*")):
        output_directory, suffix = _parse_output_pattern(output, directory)
    if resume and output_directory is None:
        raise InputError("resume=True requires output= to be a directory or a pattern")
    listing = directory_listing.list_input_files(
        directory,
        {"output directory": [output_directory], "output": [predictions_path], "labels": [labels]},
    )
    # A Ray worker has another working directory.
    resolve_path = os.path.abspath if executor == "ray" else os.fspath
    sources = {path: resolve_path(os.path.join(directory, path)) for path in listing.files}
    targets = {}
    if output_directory:
        targets = {
            x: resolve_path(_build_output_path(output_directory, x, suffix)) for x in sources
        }
    input_protection.register_inputs(*sources.values())  # other threads read them
    input_protection.check_outputs(predictions_path, *targets.values())
    journal = _ResultJournal(output_directory or "", settings_digest)
    existing = [path for path, target in targets.items() if resume and os.path.isfile(target)]
    resumed = [path for path in existing if journal.is_up_to_date(sources[path], targets[path])]
    if stale_count := len(existing) - len(resumed):
        notes_logger.info(
            "Recomputing %s of another model, option or input.", pluralize(stale_count, "result")
        )
    items = [_FileItem(x, sources[x], targets.get(x)) for x in sorted(sources.keys() - resumed)]
    models, reports = [spec.model], list[FileReport]()
    schedule = batch_inference.create_schedule(
        spec, session_options, batch_size, len(items), models, executor
    )
    runner = batch_inference.BatchRunner(spec.model, input_name, session_options, schedule)
    task = _FileTask(spec, input_name, runner, ranker, picture, journal, bool(predictions_path))

    def collect_results(results: Iterable[_FileResult]) -> Iterator[PredictionRecord]:
        for report, arrays, journal_entry in results:
            if journal_entry:
                journal.add_entry(journal_entry)
            if report.error:
                notes_logger.info("skipped %s", report.error)
            reports.append(report)
            if on_file:
                on_file(report, len(reports) / len(items))
            yield PredictionRecord(report.path, report.top, arrays, report.error)

    with closing(
        batch_inference.map_task(task, items, schedule, models, session_options)
    ) as results:
        if predictions_path:
            prediction_files.write_predictions(predictions_path, collect_results(results))
        else:
            collections.deque(collect_results(results), maxlen=0)
    failure_count = sum(report.error is not None for report in reports)
    status = f"Ran {pluralize(len(reports) - failure_count, 'file')}"
    status += f"; {len(resumed)} had a result already" if resume else ""
    status += f"; {failure_count} failed" if failure_count else ""
    location = output_directory or predictions_path
    notes_logger.info(f"{status}. The results are in {location}" if location else f"{status}.")
    if listing.skipped:
        notes_logger.info(listing.describe_skipped())
    return DirectoryReport(not failure_count, reports, resumed, listing.skipped)


class _ResultJournal:
    """A hidden file in the output directory, with one digest for each result.

    A digest covers the result, its input and the settings. So a result is up to date if its digest
    is in the journal, however the previous run terminated.
    """

    def __init__(self, output_directory: str, settings_digest: bytes) -> None:
        self._path = Path(output_directory, ".mgekit-results")
        self._settings_digest = settings_digest

    @cached_property
    def _entries(self) -> set[bytes]:
        return set(self._path.read_bytes().split()) if self._path.is_file() else set()

    def compute_entry(self, source: str, target: str) -> bytes:
        # `files.read_bytes` would protect the old result from being replaced.
        contents = (Path(path).read_bytes() for path in (source, target))
        return compute_digest([self._settings_digest, *contents])

    def is_up_to_date(self, source: str, target: str) -> bool:
        is_readable = os.access(source, os.R_OK) and os.access(target, os.R_OK)
        return is_readable and self.compute_entry(source, target) in self._entries

    def add_entry(self, entry: bytes) -> None:
        if entry not in self._entries:
            with self._path.open("ab") as file:
                file.write(entry + b"\n")


def compute_digest(buffers: Iterable[Any]) -> bytes:
    import xxhash

    return xxhash.xxh3_128_hexdigest(b"".join(map(xxhash.xxh3_128_digest, buffers))).encode()


def _build_output_path(output_directory: str, path: str, suffix: str) -> str:
    """Append `suffix` to the input's own, so that cat.png and cat.jpg have separate results."""
    parent, name = os.path.split(path)
    if len(encoded := os.fsencode(name + suffix)) > _MAX_FILE_NAME_BYTES:
        prefix = encoded[: _MAX_FILE_NAME_BYTES - 50].decode(errors="ignore")
        name = f"{prefix}-{compute_digest([encoded]).decode()}"
        notes_logger.info(
            "The result of %s is named %s, to fit the file system.", path, name + suffix
        )
    return os.path.join(output_directory, parent, name + suffix)


def _parse_output_pattern(output: str, input_directory: str) -> tuple[str, str]:
    """Return the output directory, and the suffix of the result files."""
    parent, name = os.path.split(output)
    directory, suffix = (parent or ".", name[1:]) if name.startswith("*") else (output, ".npz")
    suffixes = postprocessing.OUTPUT_SUFFIXES
    if suffix not in suffixes or images.get_suffix(directory) in (*suffixes, *_OTHER_FILE_SUFFIXES):
        raise InputError(
            "for a directory of inputs, output= must be a directory or a pattern such as "
            f"'out/*.png', or a .csv or .jsonl file, got {output!r}"
        )
    if os.path.realpath(directory) == os.path.realpath(input_directory):
        raise InputError(f"output= must differ from the input directory, got {output!r}")
    return directory, suffix
