"""Execution of training steps, whose weights are inputs and outputs that stay on the device."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mgekit.dtypes import Array
from mgekit.graph.interpreter import Runner
from mgekit.graph.model import Model
from mgekit.runtime.backends.registry import create_backends
from mgekit.runtime.session import Session


class TrainingRuntime:
    """Computes with a `Session`. Its values are NumPy arrays, and a subclass's may be tensors."""

    def __init__(self, backend: str, device: str) -> None:
        self.backend, self.device = backend, device

    def compile_model(self, model: Model) -> Runner:
        """Return a runner for the values of `model.inputs`. No argument or result is mutated."""
        session = Session(model, backend=self.backend, device=self.device)
        names = [var.name or "" for var in model.inputs]
        return lambda values: session.run(dict(zip(names, values)))

    def upload_array(self, array: Array) -> Any:
        """Return `array` as a value on the device."""
        return array

    def download_value(self, value: Any) -> Array:
        """Return a result of a runner as an array."""
        return value

    def draw_samples(self, distribution: str, shape: Sequence[int], seed: int) -> Any:
        """Return float32 samples of "uniform" on [0, 1), or of the standard "normal"."""
        generator = np.random.default_rng(seed)
        draw = generator.random if distribution == "uniform" else generator.standard_normal
        return draw(shape, np.float32)


def create_training_runtime(backend: str, device: str) -> TrainingRuntime:
    """Return the runtime for these arguments of `Session`. Raises if a session would."""
    backends = create_backends(backend, None, "float32", device)
    if not backends or backends[0].name != "torch":
        return TrainingRuntime(backend, device)
    from mgekit.runtime.backends.torch.training_runtime import TorchTrainingRuntime

    return TorchTrainingRuntime("torch", device)
