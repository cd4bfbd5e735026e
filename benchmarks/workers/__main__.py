"""A worker process: `python -m benchmarks.workers REQUEST`, as `measurement.Worker` starts it.

It calls the requested function, which returns the function to measure, and calls that once. Then
it times more calls for each line on standard input. It responds in JSON Lines on standard output.
"""

import importlib
import json
import os
import resource
import sys

from benchmarks.workers.timing import time_call, time_calls


def read_peak_megabytes():
    """Return the peak resident memory of this process or of its largest child."""
    # RUSAGE_SELF would start from the peak of the parent process.
    with open("/proc/self/status") as status:
        own_peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    return max(own_peak, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss) / 1024


def serve_requests(module_name, function_name, arguments, is_pinned):
    responses = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever the measured code prints goes to the log
    if is_pinned:
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    function = getattr(importlib.import_module(module_name), function_name)(*arguments)
    timing, output = time_call(function or (lambda: None))
    peak_megabytes = read_peak_megabytes()
    if type(output).__name__ == "ndarray":
        sys.modules["numpy"].save("output.npy", output)
    del output
    print(json.dumps([timing, peak_megabytes]), file=responses)
    for line in sys.stdin:
        print(json.dumps(time_calls(function, *json.loads(line))), file=responses)


if __name__ == "__main__":
    serve_requests(*json.loads(sys.argv[1]))
