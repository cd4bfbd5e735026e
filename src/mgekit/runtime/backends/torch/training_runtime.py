"""The `TrainingRuntime` whose values are PyTorch tensors, in any memory format."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from mgekit.dtypes import Array
from mgekit.graph.interpreter import Runner
from mgekit.graph.model import Model
from mgekit.runtime.backends.registry import create_backends
from mgekit.runtime.backends.torch.in_place import reuse_dead_operands
from mgekit.runtime.backends.torch.training_lowerings import add_training_lowerings
from mgekit.runtime.backends.torch.transfer import download_tensors, upload_value
from mgekit.runtime.compiler import Compiler
from mgekit.runtime.training import TrainingRuntime
from mgekit.transforms.legalize import legalize_model


class TorchTrainingRuntime(TrainingRuntime):
    def compile_model(self, model: Model) -> Runner:
        # A `Session` would copy each result to a contiguous tensor, and validate each input.
        (backend,) = create_backends("torch", None, "float32", self.device)
        lowerings = add_training_lowerings(backend.target.lowerings)
        passes = [*backend.target.ir_passes, reuse_dead_operands]
        backend.target = replace(backend.target, lowerings=lowerings, ir_passes=passes)
        compiler = Compiler(backends=[backend], marks_exact_nodes=False)
        return compiler.compile_model(model.inputs, legalize_model(model))

    def upload_array(self, array: Array) -> torch.Tensor:
        return upload_value(array, torch.device(self.device))

    def download_value(self, value: Any) -> Array:
        is_tensor = isinstance(value, torch.Tensor)
        return download_tensors([value], value.device)[0] if is_tensor else value

    def draw_samples(self, distribution: str, shape: Sequence[int], seed: int) -> torch.Tensor:
        generator = torch.Generator(self.device).manual_seed(seed)
        draw = torch.rand if distribution == "uniform" else torch.randn
        return draw(shape, generator=generator, dtype=torch.float32, device=self.device)
