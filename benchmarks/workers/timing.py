"""Timing of calls, by both clocks."""

import gc
import resource
import time


def read_clocks():
    """Return the wall time, and the CPU time of all threads and finished children, in seconds."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_seconds = time.process_time() + children.ru_utime + children.ru_stime
    return {"wall": time.perf_counter(), "cpu": cpu_seconds}


def time_call(function):
    """Return the seconds by clock, and the result, whose deallocation is therefore not timed."""
    start = read_clocks()
    result = function()
    return {clock: end - start[clock] for clock, end in read_clocks().items()}, result


def time_calls(function, call_count, warm_up_seconds):
    """After a pause, the scheduler needs the warm-up to assign a core to each thread."""
    if warm_up_seconds:
        end = time.perf_counter() + warm_up_seconds
        while time.perf_counter() < end:
            function()
    else:
        gc.collect()  # the previous round's garbage
    return [time_call(function)[0] for _ in range(call_count)]
