"""The worker processes of a `DataLoader`.

Workers are forked, regardless of the default start method of `multiprocessing`. The other methods
run the main script again and pickle the dataset, and a script for MegEngine expects neither.
"""

import contextlib
import gc
import multiprocessing
import multiprocessing.connection
import os
import pickle
import queue
import random
import signal
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np

#: macOS has `fork`, but its system libraries crash in the child of a multithreaded process.
CAN_FORK = hasattr(os, "fork") and sys.platform != "darwin"
_PARENT_POLL_SECONDS = 0.2


class WorkerInfo(NamedTuple):
    """A worker's index, the number of workers, and the seed of its random generators."""

    idx: int
    worker: int
    seed: int


_worker_info: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """Describe the calling worker process, or return None in any other process."""
    return _worker_info


def raise_timeout_error(timeout: float) -> NoReturn:
    raise RuntimeError(f"DataLoader received no data within timeout={timeout} seconds")


class Worker:
    """A process that applies `function` to each submitted task, in order.

    It is killed when this object is closed or collected, and exits by itself if the parent dies.
    """

    def __init__(self, function: Callable[[Any], Any], info: WorkerInfo) -> None:
        context = multiprocessing.get_context("fork")
        self._connection, child_connection = context.Pipe()
        self._index = info.idx
        self._process = context.Process(
            target=_serve_tasks, args=(function, info, child_connection, os.getpid()), daemon=True
        )
        with child_connection:  # closed here, so that the worker's death ends a read or a write
            self._process.start()
        self.close = weakref.finalize(
            self, _kill_process, self._process, self._connection, os.getpid()
        )

    def submit_task(self, task: Any) -> None:
        with contextlib.suppress(ConnectionError):  # `receive_message` reports a dead worker
            self._connection.send_bytes(pickle.dumps(task))

    def receive_message(self, timeout: float) -> bytes:
        """Wait for the outcome of the oldest task. A `timeout` of 0 waits indefinitely."""
        handles = [self._connection, self._process.sentinel]
        ready = multiprocessing.connection.wait(handles, timeout or None)  # type: ignore[arg-type]
        if not ready:
            raise_timeout_error(timeout)
        if self._connection in ready:
            with contextlib.suppress(EOFError, OSError):
                return self._connection.recv_bytes()
        self._process.join(1)
        exit_code = self._process.exitcode
        hint = "; the system may be out of memory" if exit_code == -signal.SIGKILL else ""
        raise RuntimeError(
            f"DataLoader worker {self._index} (pid {self._process.pid}) exited unexpectedly with "
            f"exit code {exit_code}{hint}"
        )


def decode_result(message: bytes) -> Any:
    """Return the result in a worker's `message`, or raise its error."""
    result, error_message = pickle.loads(message)
    if error_message is not None:
        raise RuntimeError(error_message)
    return result


def _kill_process(process: Any, connection: Any, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a forked child inherits the finalizer
        process.kill()
        process.join()
        connection.close()


def _serve_tasks(
    function: Callable[[Any], Any], info: WorkerInfo, connection: Any, parent_pid: int
) -> None:
    """The main function of a worker. Threads transfer the messages, so the parent never blocks."""
    tasks: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    results: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    _repeat_in_thread(lambda: _check_parent(parent_pid))
    _repeat_in_thread(lambda: tasks.put(connection.recv_bytes()))
    _repeat_in_thread(lambda: connection.send_bytes(results.get()))
    _initialize_worker(info)
    while True:
        task = tasks.get()
        try:
            message = pickle.dumps((function(pickle.loads(task)), None))
        except Exception as error:
            summary = f"Caught {type(error).__name__} in DataLoader worker process {info.idx}."
            message = pickle.dumps((None, f"{summary}\n{traceback.format_exc()}"))
        for stream in (sys.stdout, sys.stderr):  # the parent may kill the worker after any result
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        results.put(message)


def _initialize_worker(info: WorkerInfo) -> None:
    global _worker_info
    _worker_info = info
    gc.freeze()  # the parent's garbage may own threads or device memory, which the child lacks
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    random.seed(info.seed)
    np.random.seed(info.seed % 2**32)
    # The threads of these pools do not exist in the child, which would wait for them forever.
    if cv2 := sys.modules.get("cv2"):
        cv2.setNumThreads(0)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
        torch.default_generator.manual_seed(info.seed)


def _check_parent(parent_pid: int) -> None:
    """Siblings inherit the parent's end of the pipe, so its death does not close the pipe."""
    if os.getppid() != parent_pid:
        raise ProcessLookupError
    time.sleep(_PARENT_POLL_SECONDS)


def _repeat_in_thread(action: Callable[[], None]) -> None:
    """Call `action` repeatedly in a new thread. The process exits when it raises."""

    def run_loop() -> None:
        try:
            while True:
                action()
        finally:
            os._exit(1)

    threading.Thread(target=run_loop, daemon=True).start()
