"""Computes values ahead of time in a child process.

An export holds the GIL while it lowers and serializes, so a thread could not run the reference
meanwhile. A library must not fork its host, so nothing forks until `allow_forking` is called.
"""

import contextlib
import gc
import operator
import os
import pickle
import select
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import IO, NoReturn

from mgekit.runtime.cpu_limit import get_usable_cpu_count

_is_allowed = False


def allow_forking() -> None:
    """This lasts as long as the process, so it is only for a program that owns its process."""
    global _is_allowed
    _is_allowed = sys.platform == "linux"  # the system libraries of macOS do not survive a fork


@contextlib.contextmanager
def start_calls[T](functions: Sequence[Callable[[], T]]) -> Iterator[Iterator[T]]:
    """Yield an iterator over the results of `functions`, which must have no side effects.

    If there is no child, or it fails in any way, each remaining function is called in this process
    instead, and so raises its error here. The child exits with the block.
    """
    cpu_count = get_usable_cpu_count() if _is_allowed else 1
    if cpu_count == 1 or threading.active_count() > 1:  # another thread may hold a lock
        yield map(operator.call, functions)
        return
    cpus = sorted(os.sched_getaffinity(0))
    with contextlib.ExitStack() as stack:
        read_descriptor, write_descriptor = os.pipe()
        with open(write_descriptor, "wb") as writer, contextlib.suppress(OSError):
            reader = stack.enter_context(open(read_descriptor, "rb"))
            if (pid := os.fork()) == 0:
                reader.close()
                _run_child(functions, writer, cpu_count // 2)
            stack.callback(_reap_child, pid, reader)
            os.sched_setaffinity(pid, cpus[1:])  # the scheduler is slow to separate the two

        def read_result(function: Callable[[], T]) -> T:
            try:
                result: T = pickle.load(reader)
            except EOFError, pickle.UnpicklingError:
                result = function()
            return result

        yield map(read_result, functions)


def _run_child(
    functions: Sequence[Callable[[], object]], writer: IO[bytes], thread_count: int
) -> NoReturn:
    def send_result(result: object) -> None:
        try:
            pickle.dump(result, writer)
            writer.flush()
        except Exception:  # the parent must not take the next result for this one
            os._exit(0)

    try:
        gc.freeze()  # the destructor of an inherited session would wait for the parent's threads
        from concurrent.futures import ThreadPoolExecutor

        import threadpoolctl

        threading.Thread(target=_exit_when_reader_closes, args=(writer,)).start()
        # The threads of a matrix product spin while one of them waits for a core.
        threadpoolctl.threadpool_limits(thread_count, "blas")
        with ThreadPoolExecutor(1) as sender:  # a write blocks until the parent reads
            for function in functions:
                sender.submit(send_result, function())
    finally:
        os._exit(0)  # unwinding would remove the parent's temporary files


def _exit_when_reader_closes(writer: IO[bytes]) -> NoReturn:
    """The parent closes the pipe when it no longer needs the results, and when it is killed."""
    poller = select.poll()
    poller.register(writer, select.POLLERR)
    poller.poll()
    os._exit(0)


def _reap_child(pid: int, reader: IO[bytes]) -> None:
    reader.close()
    with contextlib.suppress(ChildProcessError):  # SIGCHLD is ignored
        os.waitpid(pid, 0)
