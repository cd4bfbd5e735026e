"""Interleaved measurement of contenders, each in an isolated worker process."""

import collections
import contextlib
import dataclasses
import json
import math
import os
import random
import select
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from benchmarks.workers.timing import time_calls

ROOT = Path(__file__).parents[1]


class WorkerError(Exception):
    """A worker could not start, crashed, timed out or returned a wrong output."""


@dataclasses.dataclass(frozen=True)
class Contender:
    """`setup(*arguments)` runs in a worker, and returns the function to measure."""

    setup: Callable
    arguments: Sequence = ()
    #: "mgekit" is this checkout, whose failure is fatal. "library" is the same interpreter, for a
    #: baseline. "megengine" is --megengine-python, and "checkout" is --baseline.
    environment: str = "mgekit"
    is_pinned: bool = False  # to one core
    timeout_seconds: float = 900


@dataclasses.dataclass
class Measurement:
    """A skipped contender has NaN in each field, which a table shows as an empty cell."""

    seconds: float = math.nan  # the median call
    start_seconds: float = math.nan  # wall time from process start to the first output
    peak_megabytes: float = math.nan  # until the first output
    output: np.ndarray | None = None  # of the first call

    @property
    def milliseconds(self):
        return 1000 * self.seconds


class Worker:
    """A worker process. It is suspended between requests, so that its threads cannot spin."""

    def __init__(self, options, contender):
        self.contender = contender
        python, variables = sys.executable, dict(os.environ)
        import_paths = variables.get("PYTHONPATH", "").split(os.pathsep)
        if contender.environment == "checkout":
            import_paths = [options.baseline]
        elif contender.environment == "megengine":
            python, import_paths = options.megengine_python, []
            if not python:
                raise WorkerError("MegEngine requires --megengine-python or MEGENGINE_PYTHON")
            # MegEngine's idle threads spin, which only helps if each has a core.
            variables.pop("MGB_WORKER_MAX_SPIN", None)
            if contender.is_pinned:
                variables["MGB_WORKER_MAX_SPIN"] = "1"
        import_paths = map(os.path.abspath, filter(None, [*import_paths, ROOT]))
        variables["PYTHONPATH"] = os.pathsep.join(import_paths)
        setup = contender.setup
        request = setup.__module__, setup.__name__, contender.arguments, contender.is_pinned
        self.directory = tempfile.TemporaryDirectory(dir=options.scratch_directory)
        self.log_path = Path(self.directory.name, "worker.log")
        self.start_time = time.perf_counter()
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(
                [python, "-m", "benchmarks.workers", json.dumps(request, default=str)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                cwd=self.directory.name,
                env=variables,
                start_new_session=True,
            )

    def read_response(self):
        timeout_seconds = self.contender.timeout_seconds
        is_ready = select.select([self.process.stdout], [], [], timeout_seconds)[0]
        if not is_ready or not (line := self.process.stdout.readline()):
            self.kill_processes()
            cause = "failed" if is_ready else f"timed out after {timeout_seconds} s"
            log = self.log_path.read_text(errors="replace").strip()[-2000:]
            raise WorkerError(f"{self.contender.setup.__name__} {cause}:\n{log}")
        self.process.send_signal(signal.SIGSTOP)
        return json.loads(line)

    def measure_first_call(self, clock):
        timing, peak_megabytes = self.read_response()
        start_seconds = time.perf_counter() - self.start_time
        output_path = Path(self.directory.name, "output.npy")
        output = np.load(output_path) if output_path.exists() else None
        return Measurement(timing[clock], start_seconds, peak_megabytes, output)

    def time_calls(self, call_count, warm_up_seconds):
        self.process.send_signal(signal.SIGCONT)
        print(json.dumps([call_count, warm_up_seconds]), file=self.process.stdin, flush=True)
        return self.read_response()

    def kill_processes(self):
        if self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.communicate()

    def close(self):
        self.kill_processes()
        self.directory.cleanup()


def select_round_count(options, full, quick):
    if options.rounds is not None:
        return options.rounds
    return quick if options.quick else full


def interleave_labels(labels, round_count):
    """Shuffle each round, so that no contender always inherits the same predecessor's caches."""
    for _ in range(round_count):
        yield from random.sample(list(labels), len(labels))


def measure_contenders(options, contenders, round_count=0, call_count=1, warm_up_seconds=0):
    """Return a `Measurement` by label. With no rounds, its time is that of the first call."""
    results, workers = collections.defaultdict(Measurement), {}
    durations = collections.defaultdict(list)

    @contextlib.contextmanager
    def skip_failed_baseline(label):
        try:
            yield
        except WorkerError as error:
            if contenders[label].environment == "mgekit":
                raise
            print(f"skipped {label}: {str(error).strip().splitlines()[-1]}", file=sys.stderr)
            for mapping in (results, workers, durations):
                mapping.pop(label, None)

    with contextlib.ExitStack() as stack:
        for label, contender in contenders.items():
            if contender.environment == "checkout" and not options.baseline:
                continue
            with skip_failed_baseline(label):
                workers[label] = stack.enter_context(contextlib.closing(Worker(options, contender)))
                results[label] = workers[label].measure_first_call(options.clock)
        for label in interleave_labels(workers, round_count):
            with skip_failed_baseline(label):
                timings = workers[label].time_calls(call_count, warm_up_seconds)
                durations[label] += [timing[options.clock] for timing in timings]
    for label, seconds in durations.items():
        results[label].seconds = statistics.median(seconds)
    return results


def measure_starts(options, contenders, round_count):
    """Return the median first call of each contender, over `round_count` fresh processes."""
    rounds = [measure_contenders(options, contenders) for _ in range(max(1, round_count))]
    results = collections.defaultdict(Measurement)
    for label in contenders:
        values = [dataclasses.astuple(result[label])[:3] for result in rounds]
        results[label] = Measurement(*np.median(values, axis=0), rounds[0][label].output)
    return results


def measure_functions(options, functions, round_count, call_count=3):
    """Like `measure_contenders`, but in this process, for functions that leave no busy threads."""
    results = collections.defaultdict(Measurement)
    for label, function in functions.items():
        results[label].output = function()
    durations = collections.defaultdict(list)
    for label in interleave_labels(functions, max(1, round_count)):
        timings = time_calls(functions[label], call_count, warm_up_seconds=0.01)
        durations[label] += [timing[options.clock] for timing in timings]
    for label, seconds in durations.items():
        results[label].seconds = statistics.median(seconds)
    return results


def compute_relative_error(actual, expected):
    """Return the relative L2 error, or NaN for a skipped contender."""
    if actual is None:
        return math.nan
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def verify_output(label, measurement, expected, max_error):
    if measurement.output is not None:
        error = compute_relative_error(measurement.output, expected)
        if not error <= max_error:
            raise WorkerError(f"{label}: relative error {error:.2g}, expected at most {max_error}")
