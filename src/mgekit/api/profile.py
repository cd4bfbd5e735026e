"""Measures the latency of a model, and of each of its operators."""

import json
import os
import time
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from mgekit.api import input_resolution
from mgekit.api.model_source import ModelSource, ProgressCallback, SourceArgument
from mgekit.api.report import Report, format_table, notes_logger, to_json_value
from mgekit.data.input_spec import (
    InputsArgument,
    ShapesArgument,
    create_input_spec,
)
from mgekit.dtypes import Array
from mgekit.errors import InputError
from mgekit.formats import files, input_protection
from mgekit.formats.detection import FileFormat, detect_format
from mgekit.formats.mge.package.options import parse_package_options
from mgekit.graph.formatting import pluralize, truncate_text
from mgekit.runtime import profiler
from mgekit.runtime.profiler import OperatorTime
from mgekit.runtime.session import Session
from mgekit.verification import embedded_tests

#: Without a run count, the benchmark lasts about this long, within these bounds on the count.
_DEFAULT_DURATION_SECONDS = 2.0
_MIN_RUN_COUNT, _MAX_RUN_COUNT = 5, 1000
_MAX_PROFILED_RUN_COUNT = 10
_MAX_LISTED_OPERATORS = 20


@input_protection.protect_inputs()
def profile(
    source: SourceArgument,
    inputs: InputsArgument = None,
    *,
    shapes: ShapesArgument = None,
    readings: Mapping[str, str] | None = None,
    runs: int | None = None,
    warmups: int = 1,
    operators: bool = True,
    target: files.Path | None = None,
    backend: str = "auto",
    threads: int | None = None,
    precision: str = "float32",
    device: str = "cpu",
    exact: bool = False,
    graph: int | None = None,
    key: bytes | None = None,
    cipher: str | None = None,
    progress: ProgressCallback | None = None,
) -> ProfileReport:
    """Time a model and find its slowest operators, as `mgekit bench` does.

    Args:
        source: A path, bytes or a `Model`.
        inputs: Arrays by input name. The default is the first embedded test, or generated values.
        shapes: The shapes of generated inputs, by name.
        readings: As for `with_shapes`.
        runs: The number of timed runs. The default is as many as fit in about two seconds.
        warmups: The number of untimed runs after the first, which compiles.
        operators: Whether to time each operator too, in additional runs.
        target: A file to write the operators' times to, as JSON.
        backend: As for `Session`, and so are `threads`, `precision`, `device` and `exact`.
        graph: The index of the graph, in a file that contains several.
        key: As for `load`.
        cipher: As for `load`.
        progress: As for `load`.

    Returns:
        A result with `median_ms` and other times, and `operators` with `name`, `type` and `ms`.
    """
    if runs is not None and runs < 1:
        raise InputError(f"runs= must be at least 1, got {runs}")
    if warmups < 0:
        raise InputError(f"warmups= must be at least 0, got {warmups}")
    start = time.perf_counter()
    model_source = ModelSource(source, key=key, cipher=cipher, graph=graph, progress=progress)
    with model_source.prefix_errors():
        model = input_resolution.select_runnable_model(model_source, threads)
        model = embedded_tests.remove_assertions(model)
        model = input_resolution.apply_input_shapes(model, shapes, readings)
        threads = resolve_thread_count(model_source, threads)
    load_ms = _get_elapsed_ms(start)
    spec = create_input_spec(model, inputs, shapes)
    spec.validate_single_run()
    input_protection.register_inputs(*map(os.path.expanduser, spec.paths))
    input_protection.check_outputs(target)
    validate_profile_path(target)
    with model_source.prefix_errors():
        arrays = input_resolution.resolve_input_arrays(spec, model_source)
        start = time.perf_counter()
        session = Session(
            model, backend=backend, threads=threads, precision=precision, device=device, exact=exact
        )
        input_resolution.run_with_image_hint(session, spec, arrays)
        first_run_ms = _get_elapsed_ms(start)
        timings = measure_latency(session, arrays, runs, warmups)
    return ProfileReport(
        **vars(timings),
        load_ms=load_ms,
        first_run_ms=first_run_ms,
        fallbacks=report_fallbacks(session),
        operators=profile_operators(session, arrays, runs, target) if operators or target else None,
    )


class LatencyReport(Report):
    """Statistics of the times of warm runs."""

    runs: int
    median_ms: float
    mean_ms: float
    min_ms: float
    max_ms: float

    def _format_lines(self) -> Iterator[str]:
        yield (
            f"{pluralize(self.runs, 'run')}: median {self.median_ms:.3f} ms, "
            f"mean {self.mean_ms:.3f}, min {self.min_ms:.3f}, max {self.max_ms:.3f}"
        )


class ProfileReport(LatencyReport):
    """The times of loading, of the first run, of warm runs, and of each operator."""

    load_ms: float
    first_run_ms: float
    #: The operator types that ran on NumPy.
    fallbacks: tuple[str, ...]
    operators: tuple[OperatorTime, ...] | None

    def _format_lines(self) -> Iterator[str]:
        yield (
            f"Loaded in {self.load_ms:.1f} ms; "
            f"the first run, which compiles, took {self.first_run_ms:.1f} ms"
        )
        yield from super()._format_lines()
        yield from format_slowest_operators(self.operators)


def resolve_thread_count(source: ModelSource, threads: int | None) -> int | None:
    """Return `threads`, or else the thread count of the source's Lite package."""
    if threads is None and (threads := parse_package_options(source.file).threads):
        notes_logger.info(
            "Using %s, as the package specifies; see threads=.", pluralize(threads, "thread")
        )
    return threads


def validate_profile_path(path: files.Path | None) -> None:
    """Reject the path of a model or an array, which is probably a misplaced argument."""
    if path and os.path.isfile(path):
        with input_protection.suspend_registration():
            file_format = detect_format(files.map_bytes(path))
        if file_format not in (FileFormat.TEXT, FileFormat.EMPTY, FileFormat.UNKNOWN):
            raise InputError(
                f"{files.get_display_name(path)}: a profile would overwrite {file_format.value}"
            )


def _get_elapsed_ms(start: float) -> float:
    return (time.perf_counter() - start) * 1000


def measure_latency(
    session: Session, arrays: Mapping[str, Array], runs: int | None, warmups: int
) -> LatencyReport:
    for _ in range(warmups):
        session.run(arrays)
    times: list[float] = []
    deadline = time.perf_counter() + _DEFAULT_DURATION_SECONDS
    while len(times) < (runs or _MAX_RUN_COUNT):
        start = time.perf_counter()
        if runs is None and len(times) >= _MIN_RUN_COUNT and start > deadline:
            break
        session.run(arrays)
        times.append(_get_elapsed_ms(start))
    median, mean = float(np.median(times)), float(np.mean(times))
    return LatencyReport(len(times), median, mean, min(times), max(times))


def report_fallbacks(session: Session) -> tuple[str, ...]:
    """Log and return the operator types that ran on NumPy."""
    op_types = tuple(sorted(session.fallbacks))
    if op_types:
        notes_logger.info("These operators ran on NumPy, which is slower: %s.", ", ".join(op_types))
    return op_types


def profile_operators(
    session: Session, arrays: Mapping[str, Array], runs: int | None, path: files.Path | None
) -> tuple[OperatorTime, ...]:
    """Return the time of each operator, and write the times to `path` if it is set."""
    run_count = min(runs or _MAX_PROFILED_RUN_COUNT, _MAX_PROFILED_RUN_COUNT)
    times = profiler.profile_operators(session, arrays, run_count)
    if path:
        with files.atomic_write(path) as file:
            file.write(json.dumps({"operators": to_json_value(times)}, indent=2).encode())
    return times


def format_slowest_operators(operators: Sequence[OperatorTime] | None) -> list[str]:
    """Return an empty line and a table, or no lines if the operators were not timed."""
    if operators is None:
        return []
    total_ms = sum(row.ms for row in operators) or 1
    ranked = sorted(operators, key=lambda row: -row.ms)
    if remaining := ranked[_MAX_LISTED_OPERATORS:]:
        summary_row = OperatorTime("", f"{len(remaining)} more", sum(row.ms for row in remaining))
        ranked[_MAX_LISTED_OPERATORS:] = [summary_row]
    rows = [
        [f"{x.ms:.3f}", f"{x.ms / total_ms:.1%}", x.type, truncate_text(x.name)] for x in ranked
    ]
    return ["", *format_table([["ms", "Share", "Operator", "Name"], *rows], ">><<")]
