"""The `Backend` that compiles each partition to PyTorch calls."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch

from mgekit.dtypes import Array, DType
from mgekit.errors import UnsupportedError
from mgekit.export.pipeline import IRPass, simplify_graph
from mgekit.export.pytorch.target import create_target
from mgekit.graph.interpreter import Runner
from mgekit.graph.nodes import Operator
from mgekit.graph.pass_pipeline import run_pipeline
from mgekit.graph.shapes import is_static
from mgekit.onnx_ir.emitter import Emitter, Lowering
from mgekit.onnx_ir.nodes import Graph, Value
from mgekit.runtime.backends.channel_shuffle import fuse_channel_shuffle
from mgekit.runtime.backends.protocol import Backend, BackendOptions, KernelTime, OwnedArrays
from mgekit.runtime.backends.torch.codegen import CodegenOptions, check_graph, generate_functions
from mgekit.runtime.backends.torch.executable import TorchExecutable
from mgekit.runtime.backends.torch.layer_fusion import (
    fuse_attention,
    fuse_convolutions,
    fuse_scale_and_shift,
)
from mgekit.runtime.backends.torch.mixed_precision import convert_to_mixed_precision
from mgekit.runtime.backends.torch.profiling import StatementProfiler
from mgekit.runtime.backends.torch.transfer import download_tensors, upload_value
from mgekit.runtime.backends.torch.weight_cache import WeightCache, get_address


class Torch(Backend):
    name = "torch"
    io_dtypes: ClassVar[Mapping[DType, DType]] = {}
    has_tensors = True

    def __init__(self, options: BackendOptions) -> None:
        options.check_supported(
            self.name, ["cpu", "cuda", "mps"], ["float32", "float16", "bfloat16"]
        )
        super().__init__(options)
        self.device = _find_device(options)
        target = create_target()
        lower_batch_norm = functools.partial(_lower_unless_constant, target.lowerings["BatchNorm"])
        self.target = replace(
            target,
            graph_passes=[simplify_graph],
            lowerings={**target.lowerings, "BatchNorm": lower_batch_norm},
            check_nodes=lambda op, graph: check_graph(graph, options.device_type),
        )
        self._weights = WeightCache(self.device)
        self._profiler: StatementProfiler | None = None

    def compile_graph(self, graph: Graph, is_final: bool) -> Runner:
        options, profiler = self.options, self._profiler
        check_graph(graph, options.device_type)
        passes: list[IRPass] = [
            fuse_channel_shuffle,
            fuse_attention,
            fuse_convolutions,
            fuse_scale_and_shift,
            functools.partial(convert_to_mixed_precision, dtype=options.precision),
        ]
        graph = run_pipeline(self.name, passes, graph)
        codegen_options = CodegenOptions(
            self.device,
            benchmarks_convolutions=all(x.dims and is_static(x.dims) for x in graph.inputs),
            time_statement=profiler.time_statement if profiler else None,
        )
        with torch.inference_mode(False):
            static, dynamic = generate_functions(graph, codegen_options, self._weights)
        uses_graphs = options.device_type == "cuda" and not profiler
        run: Runner = TorchExecutable(static, dynamic, self.device, uses_graphs)
        if options.device_type == "cuda":
            run = functools.partial(_run_on_gpu, run, options.device_index)
        elif options.device_type == "cpu" and options.threads:
            run = functools.partial(_run_with_thread_count, run, options.threads)
        return profiler.record_calls(run) if profiler else run

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def import_tensor(self, tensor: Any, dtype: DType) -> Any:
        tensor = tensor.detach()
        if dtype.bits >= 8 and tensor.dtype == getattr(torch, dtype.storage_name):
            return (tensor if tensor.ndim else tensor[None]).to(self.device)
        return download_tensors([tensor], tensor.device)[0]

    def export_tensors(self, values: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        addresses = {get_address(x) for x in inputs if isinstance(x, torch.Tensor)}
        tensors = []
        for value in values:
            tensor = upload_value(value, self.device)
            address = get_address(tensor)
            is_shared = address in addresses or self._weights.contains_address(address)
            if is_shared or tensor is not value or not tensor.is_contiguous():
                tensor = tensor.clone(memory_format=torch.contiguous_format)
            addresses.add(address)
            tensors.append(tensor)
        return tensors

    def to_numpy(self, values: Sequence[Any]) -> Sequence[Array]:
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        if len(tensors) == len(values):
            return OwnedArrays(download_tensors(tensors, self.device))
        arrays = iter(download_tensors(tensors, self.device) if tensors else ())
        return [next(arrays) if isinstance(value, torch.Tensor) else value for value in values]

    def create_profiling_backend(self, directory: str) -> Backend:
        backend = Torch(self.options)
        backend._profiler = StatementProfiler(self.device)
        return backend

    def get_kernel_times(self) -> Iterable[KernelTime]:
        return self._profiler.measure_kernel_times() if self._profiler else ()


def _lower_unless_constant(lower: Lowering, op: Operator, g: Emitter, *values: Value) -> Any:
    """A norm with constant weights is decomposed, so that it folds into the layer before it."""
    return NotImplemented if all(x.is_known for x in op.inputs[1:]) else lower(op, g, *values)


def _find_device(options: BackendOptions) -> torch.device:
    if options.device_type == "cpu":
        return torch.device("cpu")
    device = torch.device(options.device_type, options.device_index)
    module = torch.get_device_module(device)
    # Unlike `is_available`, this leaves CUDA usable in the processes that `launcher` forks.
    device_count = module.device_count()
    if options.device_index >= device_count:
        raise UnsupportedError(
            f"device '{device}' is not available: PyTorch {torch.__version__} finds "
            f"{device_count} {options.device_type} devices"
        )
    return device


def _run_on_gpu(run: Runner, device_index: int, values: Sequence[Any]) -> Sequence[Any]:
    with torch.cuda.device(device_index):
        return run(values)


def _run_with_thread_count(run: Runner, thread_count: int, values: Sequence[Any]) -> Sequence[Any]:
    """PyTorch has no thread count for one call, so the setting is restored afterwards."""
    previous_count = torch.get_num_threads()
    if previous_count == thread_count:
        return run(values)
    torch.set_num_threads(thread_count)
    try:
        return run(values)
    finally:
        torch.set_num_threads(previous_count)
