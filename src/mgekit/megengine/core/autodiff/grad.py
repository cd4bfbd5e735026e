"""`Grad`, the low-level form of `GradManager`, which passes each gradient to a callback."""

from collections.abc import Callable
from typing import Any, Self

from mgekit.megengine.autodiff import Function as Function
from mgekit.megengine.autodiff import GradManager
from mgekit.megengine.tensor import Tensor


class Grad:
    def __init__(self, name: str | None = None) -> None:
        self._name, self._manager = name, GradManager()
        self._callbacks: dict[Tensor, list[Callable[[Tensor], Any]]] = {}

    def wrt(self, *tensors: Tensor, callback: Callable[[Tensor], Any] | None = None) -> Self:
        """Differentiate for `tensors`, and call `callback` with the gradient of each."""
        for tensor in tensors:
            if tensor not in self._callbacks:
                self._manager.attach(tensor, self._run_callbacks)
            self._callbacks.setdefault(tensor, []).extend([callback] if callback else [])
        return self

    def _run_callbacks(self, tensor: Tensor, gradient: Tensor) -> None:
        for callback in self._callbacks[tensor]:
            callback(gradient)

    def __call__(self, ys: Any, dys: Any) -> None:
        self._manager.backward(ys, dys)

    def __enter__(self) -> Self:
        self._manager.record()
        return self

    def __exit__(self, *error: object) -> None:
        self._manager.release()
        self._manager, self._callbacks = GradManager(), {}
