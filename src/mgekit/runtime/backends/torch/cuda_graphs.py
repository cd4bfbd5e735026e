"""Capture and replay of a function as CUDA graphs."""

import functools
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from mgekit.runtime.backends.protocol import logger

type Function = Callable[..., Sequence[Any]]
type _Shapes = tuple[tuple[int, ...], ...]

#: For one function. Each graph keeps the memory of its intermediate tensors.
MAX_GRAPHS = 4
_MAX_COUNTED_SHAPES = 1024
#: A capture costs about this many eager calls, so new shapes must lead by that to evict a graph.
_EVICTION_MARGIN = 8


class _DeviceState:
    """Orders the captures and replays on one GPU.

    Graphs that were captured on the same stream share a cuBLAS workspace, so two replays must not
    overlap even if they come from different streams.
    """

    def __init__(self, device: torch.device) -> None:
        self.lock = threading.Lock()
        self.capture_stream = torch.cuda.Stream(device)
        self._last_stream = torch.cuda.current_stream(device)

    def wait_for_last_stream(self, stream: torch.cuda.Stream) -> None:
        """Make `stream` wait for the previous use of any graph."""
        if stream != self._last_stream:
            stream.wait_stream(self._last_stream)
            self._last_stream = stream


_device_states: dict[torch.device, _DeviceState] = {}


class CapturedGraph:
    """`function` for the shapes of `examples`. It must not read a tensor on the host."""

    def __init__(self, function: Function, examples: Sequence[Any], device: torch.device) -> None:
        state = _device_states.get(device) or _device_states.setdefault(
            device, _DeviceState(device)
        )
        self._device, self._state, self._graph = device, state, torch.cuda.CUDAGraph()
        # Tensors from inference mode could not be overwritten by a call outside that mode.
        with state.lock, torch.inference_mode(False), torch.no_grad():
            current_stream = torch.cuda.current_stream(device)
            state.wait_for_last_stream(current_stream)
            self._inputs = [x.clone() for x in examples]
            state.wait_for_last_stream(state.capture_stream)
            with torch.cuda.stream(state.capture_stream):
                function(*self._inputs)  # libraries initialize lazily, for each thread and stream
                # Other threads may use CUDA meanwhile, and the collector may destroy old graphs.
                self._graph.capture_begin(capture_error_mode="relaxed")
                try:
                    torch.zeros((), device=device)  # a function of views launches no kernel
                    self._outputs = function(*self._inputs)
                finally:
                    self._graph.capture_end()

    def __call__(self, *inputs: torch.Tensor) -> list[Any]:
        stream = torch.cuda.current_stream(self._device)
        with self._state.lock:
            self._state.wait_for_last_stream(stream)
            if inputs:
                torch._foreach_copy_(self._inputs, inputs)
            self._graph.replay()
            return [y.clone() if isinstance(y, torch.Tensor) else y for y in self._outputs]


class GraphCache:
    """Calls `function`, and from the second call with the same shapes replays it as a graph."""

    def __init__(
        self, function: Function, capture: Callable[[Function, Sequence[Any]], Function]
    ) -> None:
        self._function, self._capture = function, capture
        self._graphs: dict[_Shapes, Function] = {}
        self._call_counts = Counter[_Shapes]()
        self._lock = threading.Lock()

    def __call__(self, *inputs: torch.Tensor) -> Sequence[Any]:
        shapes = tuple([x.shape for x in inputs])
        with self._lock:
            if len(self._call_counts) >= _MAX_COUNTED_SHAPES:
                self._call_counts.clear()
            self._call_counts[shapes] += 1
            if shapes not in self._graphs and self._reserve_slot(self._call_counts[shapes]):
                self._graphs[shapes] = self._capture_or_fall_back(inputs)
            function = self._graphs.get(shapes, self._function)
        return function(*inputs)

    def clear(self) -> None:
        """Release the graphs and their memory."""
        with self._lock:
            self._graphs.clear()
            self._call_counts.clear()

    def _reserve_slot(self, call_count: int) -> bool:
        if len(self._graphs) < MAX_GRAPHS:
            return call_count > 1
        rarest = min(self._graphs, key=self._call_counts.__getitem__)
        if call_count <= 2 * self._call_counts[rarest] + _EVICTION_MARGIN:
            return False
        del self._graphs[rarest]
        return True

    def _capture_or_fall_back(self, inputs: Sequence[torch.Tensor]) -> Function:
        try:
            return self._capture(self._function, inputs)
        except RuntimeError as error:  # as when the graph's own memory does not fit
            logger.warning("CUDA graph capture failed, so kernels launch one by one: %s", error)
            return self._function


def create_graph_cache(function: Function, device: torch.device) -> GraphCache:
    return GraphCache(function, functools.partial(CapturedGraph, device=device))
