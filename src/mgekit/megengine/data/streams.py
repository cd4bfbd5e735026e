"""Iteration over a `StreamDataset`."""

import queue
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from mgekit.megengine.data.workers import raise_timeout_error


def iterate_stream(dataset: Iterable[Any], timeout: float = 0) -> Iterator[Any]:
    """Iterate over the samples that are not None, waiting at most `timeout` seconds for each."""
    samples = _iterate_samples(dataset)
    return _iterate_with_timeout(samples, timeout) if timeout else samples


def _iterate_samples(dataset: Iterable[Any]) -> Iterator[Any]:
    try:
        yield from (sample for sample in dataset if sample is not None)
    except RuntimeError as error:
        # Generators that were written for MegEngine often end with `raise StopIteration`.
        if not isinstance(error.__cause__, StopIteration):
            raise


def _iterate_with_timeout(samples: Iterator[Any], timeout: float) -> Iterator[Any]:
    """Read in a daemon thread, and only on request, so that random draws keep their order."""
    requests: queue.SimpleQueue[bool] = queue.SimpleQueue()
    responses: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()

    def serve_requests() -> None:
        while requests.get():
            try:
                responses.put((next(samples, None), None))
            except BaseException as error:
                responses.put((None, error))

    threading.Thread(target=serve_requests, daemon=True).start()
    try:
        while True:
            requests.put(True)
            try:
                sample, error = responses.get(timeout=timeout)
            except queue.Empty:
                raise_timeout_error(timeout)
            if error is not None:
                raise error
            if sample is None:
                return
            yield sample
    finally:
        requests.put(False)
