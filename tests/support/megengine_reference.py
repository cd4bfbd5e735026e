"""Runs models in real MegEngine, the reference implementation. MEGENGINE_PYTHON is its interpreter.

This file is also the script that runs there, so its top-level imports must exist on both sides.
"""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

PYTHON = os.environ.get("MEGENGINE_PYTHON")
TIMEOUT_SECONDS = 20
#: On some AMD processors, MKL-DNN prints this and hangs. It provides the NCHW88 and VNNI kernels.
MKL_DNN_ERROR = "bad err=45 in Xbyak::Error"


def run_in_megengine(jobs, reference_kernels=False, format="v2"):
    """Run (model, feeds) pairs. Return the outputs of each, or an error message.

    MegEngine's x86 kernels reject or miscompute some graphs that its reference kernels run. Those
    are also used for a graph whose x86 kernels cannot start on this processor.
    """
    import mgekit

    with tempfile.TemporaryDirectory() as scratch:
        directory = Path(scratch)
        for i, (model, feeds) in enumerate(jobs):
            mgekit.save(model, directory / f"{i}.mge", format=format)
            names = [var.name for var in model.inputs if var.name in feeds]
            np.savez(directory / f"{i}.in.npz", **{name: feeds[name] for name in names})
        environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        if reference_kernels:
            environment["MGB_USE_MEGDNN_DBG"] = "2"
        command = [PYTHON, __file__, scratch, str(len(jobs))]
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr[-2000:]
        outcomes = [_read_outcome(directory, i) for i in range(len(jobs))]
    hung_indices = [i for i, outcome in enumerate(outcomes) if outcome == MKL_DNN_ERROR]
    if hung_indices and not reference_kernels:
        for i, outcome in zip(
            hung_indices, run_in_megengine([jobs[i] for i in hung_indices], True, format)
        ):
            outcomes[i] = outcome
    return outcomes


def _read_outcome(directory, i):
    if (directory / f"{i}.out.npz").exists():
        with np.load(directory / f"{i}.out.npz") as saved:
            return [saved[name] for name in saved]
    if (directory / f"{i}.error").exists():
        return (directory / f"{i}.error").read_text("utf-8")
    return "MegEngine crashed or hung"


def _run_job(directory, i):
    from megengine.utils.comp_graph_tools import GraphInference

    signal.alarm(TIMEOUT_SECONDS)
    try:
        values = GraphInference(str(directory / f"{i}.mge")).run(
            inp_dict=dict(np.load(directory / f"{i}.in.npz"))
        )
        # The view drops the metadata that marks a quantized array.
        np.savez(directory / f"{i}.out.npz", *[x.view(x.dtype.name) for x in values.values()])
    except Exception as error:
        (directory / f"{i}.error").write_text(" ".join(str(error).split())[:400])


def _run_jobs(directory, count):
    import megengine.utils.comp_graph_tools  # noqa: F401  (once, before the children fork)

    for i in range(count):
        read_fd, write_fd = os.pipe()
        if (child := os.fork()) == 0:  # MegEngine crashes on some graphs
            os.dup2(write_fd, sys.stderr.fileno())
            _run_job(directory, i)
            os._exit(0)
        os.close(write_fd)
        with open(read_fd, errors="replace") as messages:
            if any(MKL_DNN_ERROR in line for line in messages):
                (directory / f"{i}.error").write_text(MKL_DNN_ERROR)
                os.kill(child, signal.SIGKILL)
        os.wait()


if __name__ == "__main__":
    _run_jobs(Path(sys.argv[1]), int(sys.argv[2]))
