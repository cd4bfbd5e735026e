"""Kernel times from ONNX Runtime's profiler."""

import json
import os
from collections.abc import Iterator
from typing import Any

from mgekit.errors import MgekitError
from mgekit.runtime.backends.protocol import KernelTime


class TraceRecorder:
    """Makes ONNX Runtime sessions write traces to `directory`, and reads them."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self.sessions: list[Any] = []

    def configure_session(self, options: Any) -> None:
        options.enable_profiling = True
        options.profile_file_prefix = os.path.join(self._directory, str(len(self.sessions)))

    def read_kernel_times(self) -> Iterator[KernelTime]:
        """Skip each session's first run. A Loop or an If includes the time of its body."""
        for session in self.sessions:
            try:
                with open(session.end_profiling(), encoding="utf-8") as file:
                    events = json.load(file)
            except (OSError, ValueError) as error:  # ONNX Runtime ignores its write errors
                raise MgekitError(
                    f"cannot write the profiler's trace to {self._directory!r}: the disk is full, "
                    "or a limit on file size was reached; TMPDIR selects another directory"
                ) from error
            start = next((e["ts"] + e["dur"] for e in events if e["name"] == "model_run"), 0)
            kernels = (event for event in events if event["name"].endswith("_kernel_time"))
            for event in sorted(kernels, key=lambda event: (event["ts"], -event["dur"])):
                if event["ts"] >= start:
                    op_type = event["args"]["op_name"]
                    yield KernelTime(event["name"], op_type, event["dur"] / 1e6)
                    if op_type in ("Loop", "If"):
                        start = event["ts"] + event["dur"]
