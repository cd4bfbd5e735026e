"""Execution of the generated code of one partition."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from mgekit.runtime.backends.protocol import FailedCheckError
from mgekit.runtime.backends.torch.cuda_graphs import Function, create_graph_cache
from mgekit.runtime.backends.torch.transfer import upload_value


class TorchExecutable:
    """Runs the static function, as a CUDA graph if `uses_graphs`, and then the dynamic one.

    Both take a `Require` function first. The dynamic one takes the inputs and then the results of
    the static one, and returns the outputs.
    """

    def __init__(
        self, static: Function, dynamic: Function, device: torch.device, uses_graphs: bool
    ) -> None:
        self._device, self._dynamic = device, dynamic
        self._static = _defer_checks(static)
        self._graphs = create_graph_cache(self._static, device) if uses_graphs else None

    def __call__(self, values: Sequence[Any]) -> Sequence[torch.Tensor]:
        if torch.is_autocast_enabled(self._device.type):
            with torch.autocast(self._device.type, enabled=False):
                return self(values)
        try:
            with torch.no_grad():
                inputs = [upload_value(value, self._device) for value in values]
                is_valid, *results = (self._graphs or self._static)(*inputs)
                if is_valid is not None:
                    _check_now(is_valid)
                return self._dynamic(_check_now, *inputs, *results)
        except torch.OutOfMemoryError:
            if self._graphs:
                self._graphs.clear()
            raise


def _defer_checks(function: Function) -> Callable[..., list[Any]]:
    """Return a function whose first result says whether all checks passed, or is None."""

    def run_unchecked(*inputs: torch.Tensor) -> list[Any]:
        conditions: list[torch.Tensor] = []
        results = function(lambda condition: conditions.append(condition.all()), *inputs)
        return [torch.stack(conditions).all() if conditions else None, *results]

    return run_unchecked


def _check_now(condition: torch.Tensor) -> None:
    if not condition.all():
        raise FailedCheckError("an index is out of range, a divisor is 0, or an assertion failed")
