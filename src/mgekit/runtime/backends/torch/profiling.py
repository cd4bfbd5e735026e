"""The device time of each statement of the generated code."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from mgekit.graph.interpreter import Runner
from mgekit.runtime.backends.protocol import KernelTime

_LABEL_PREFIX = "mgekit:"


class StatementProfiler:
    """Records calls, and repeats them under a profiler, which so never outlives a failure."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._calls: list[tuple[Runner, Sequence[Any]]] = []
        self._host_times: list[KernelTime] = []

    def record_calls(self, run: Runner) -> Runner:
        is_warm = False

        def run_and_record(values: Sequence[Any]) -> Sequence[Any]:
            nonlocal is_warm
            if is_warm:
                self._calls.append((run, values))
            is_warm = True
            return run(values)

        return run_and_record

    @contextlib.contextmanager
    def time_statement(self, node_name: str) -> Iterator[None]:
        if self._device.type == "cuda":
            with torch.profiler.record_function(_LABEL_PREFIX + node_name):
                yield
            return
        synchronize = torch.get_device_module(self._device).synchronize
        synchronize()
        start = time.perf_counter()
        yield
        synchronize()
        self._host_times.append(KernelTime(node_name, "Copy", time.perf_counter() - start))

    def measure_kernel_times(self) -> list[KernelTime]:
        self._host_times.clear()
        if self._device.type != "cuda":
            self._repeat_calls()
            return self._host_times
        activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
        with torch.profiler.profile(activities=activities, acc_events=True) as profile:
            self._repeat_calls()
            torch.cuda.synchronize(self._device)
        # The GPU's own copy of each label includes the idle time between its kernels.
        return [
            KernelTime(event.name, "Copy", event.device_time_total / 1e6)
            for event in profile.events()
            if event.name.startswith(_LABEL_PREFIX)
            and event.device_type == torch.autograd.DeviceType.CPU
        ]

    def _repeat_calls(self) -> None:
        for run, values in self._calls:
            run(values)
