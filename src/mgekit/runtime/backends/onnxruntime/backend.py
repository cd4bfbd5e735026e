"""ONNX Runtime, the default back end."""

import functools
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from mgekit.dtypes import Array
from mgekit.errors import UnsupportedError
from mgekit.export.onnx.barriers import add_barriers
from mgekit.export.onnx.float_layers import keep_float_layers
from mgekit.export.onnx.protobuf import pb
from mgekit.export.onnx.serialize import serialize_graph
from mgekit.export.pipeline import IRPass, Target
from mgekit.graph.interpreter import Runner
from mgekit.graph.pass_pipeline import run_pipeline
from mgekit.graph.shapes import is_static, to_static_shape
from mgekit.onnx_ir.nodes import Graph
from mgekit.onnx_ir.rewrite import walk_nodes
from mgekit.runtime.backends.channel_shuffle import fuse_channel_shuffle
from mgekit.runtime.backends.fork_safety import leak_after_fork
from mgekit.runtime.backends.onnxruntime.allocator import trim_heap_after
from mgekit.runtime.backends.onnxruntime.cpu_lowerings import CPU_LOWERINGS
from mgekit.runtime.backends.onnxruntime.external_weights import ExternalWeights
from mgekit.runtime.backends.onnxruntime.integer_kernels import convert_to_uint8_kernels
from mgekit.runtime.backends.onnxruntime.nchwc_conversion import convert_to_nchwc
from mgekit.runtime.backends.onnxruntime.nchwc_kernels import detect_block_size
from mgekit.runtime.backends.onnxruntime.node_fusion import fuse_reshapes_and_transposes
from mgekit.runtime.backends.onnxruntime.profiling import TraceRecorder
from mgekit.runtime.backends.onnxruntime.sessions import open_session
from mgekit.runtime.backends.onnxruntime.variable_filters import convert_variable_filters
from mgekit.runtime.backends.private_import import import_onnxruntime
from mgekit.runtime.backends.protocol import (
    OPSET,
    Backend,
    BackendOptions,
    KernelTime,
    OwnedArrays,
    generate_port_names,
    logger,
)

onnxruntime = import_onnxruntime()

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_CPU_TARGET = Target("ONNX", OPSET, lowerings=CPU_LOWERINGS)
_CUDA_TARGET = Target("ONNX", OPSET)
#: The maximum number of graphs of one session that run on several threads.
_MAX_THREAD_POOLS = 8
#: A graph whose tensors have fewer elements in total finishes before a second thread would wake.
_SMALL_GRAPH_ELEMENTS = 1 << 14
#: ONNX Runtime's common subexpression elimination is quadratic, and the simplifier has done it.
_MAX_CSE_NODES = 2000


class OnnxRuntime(Backend):
    name = "onnxruntime"

    def __init__(self, options: BackendOptions, recorder: TraceRecorder | None = None) -> None:
        super().__init__(options)
        options.check_supported(self.name, ["cpu", "cuda"], ["float32"])
        self._is_cpu, self._recorder = options.device_type == "cpu", recorder
        if not self._is_cpu:
            if _CUDA not in onnxruntime.get_available_providers():
                raise UnsupportedError(
                    "device 'cuda' requires onnxruntime-gpu: "
                    "pip uninstall onnxruntime, then pip install onnxruntime-gpu"
                )
            onnxruntime.preload_dlls()  # pip installs CUDA outside the library search path
        self.target = _CPU_TARGET if self._is_cpu else _CUDA_TARGET
        #: The sessions that have a thread pool, each with the id of the process that started it.
        self._thread_pools: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def compile_graph(self, graph: Graph, is_final: bool) -> Runner:
        # Transforming the filters takes longer than Winograd's algorithm saves in one run.
        run_graph = self._compile_variant(graph, is_final and not self.options.is_single_run)
        compile_direct = functools.cache(lambda: self._compile_variant(graph, False))
        output_count = len(graph.outputs)

        def run(arrays: Sequence[Array]) -> Sequence[Array]:
            results = run_graph(arrays)
            # An extra output is the checksum of the Winograd convolutions.
            if len(results) > output_count and not math.isfinite(results.pop()):
                return compile_direct()(arrays)
            return results

        return run

    def create_profiling_backend(self, directory: str) -> Backend:
        return OnnxRuntime(self.options, TraceRecorder(directory))

    def get_kernel_times(self) -> Iterable[KernelTime]:
        return self._recorder.read_kernel_times() if self._recorder else ()

    def list_passes(self, allows_winograd: bool) -> list[IRPass]:
        if not self._is_cpu:
            return [keep_float_layers, add_barriers]
        return [
            convert_to_uint8_kernels,
            fuse_channel_shuffle,
            functools.partial(
                convert_to_nchwc,
                get_block_size=_get_block_size,
                threads=self.options.threads or os.process_cpu_count() or 1,
                allows_winograd=allows_winograd,
            ),
            functools.partial(convert_variable_filters, get_block_size=_get_block_size),
            keep_float_layers,
            add_barriers,
            fuse_reshapes_and_transposes,
        ]

    def _compile_variant(
        self, graph: Graph, allows_winograd: bool
    ) -> Callable[[Sequence[Array]], OwnedArrays]:
        source, graph = graph, run_pipeline(self.name, self.list_passes(allows_winograd), graph)
        inputs, outputs = generate_port_names(graph)
        weights = ExternalWeights()
        model = serialize_graph(pb.ModelProto(), graph, OPSET, inputs, outputs, weights.store_array)
        has_loop = any(node.op_type == "Loop" for node in walk_nodes(graph))
        is_small = not has_loop and _count_elements(graph) < _SMALL_GRAPH_ELEMENTS
        options = self.create_session_options()
        options.intra_op_num_threads = 1 if is_small else self._choose_thread_count()
        if len(graph.nodes) > _MAX_CSE_NODES:
            key = "optimization.disable_specified_optimizers"
            options.add_session_config_entry(key, "CommonSubexpressionElimination")
        if len(outputs) > len(source.outputs):
            # The order of emission. The default would keep every Winograd band until the checksum.
            options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        weights.configure_session(options)
        if self._recorder:
            self._recorder.configure_session(options)
        session = self.create_session(model.SerializeToString(), options)
        if weights.is_file_replaced():  # the next attempt passes the weights as buffers
            return self._compile_variant(source, allows_winograd)
        session.mgekit_weights = weights  # the session reads their buffers
        if self._recorder:
            self._recorder.sessions.append(session)
        if not is_small:
            trim_heap_after(weights)
        if options.intra_op_num_threads != 1:
            self._thread_pools[session] = os.getpid()
            leak_after_fork(session)

        def run(arrays: Sequence[Array], run_options: Any = None) -> OwnedArrays:
            return OwnedArrays(session.run(outputs, dict(zip(inputs, arrays)), run_options))

        return functools.partial(_run_interruptibly, run) if has_loop else run

    def _choose_thread_count(self) -> int:
        """Each compiled graph has its own thread pool, so only the first few large ones get one."""
        if self.options.threads == 1:
            return 1
        if list(self._thread_pools.values()).count(os.getpid()) < _MAX_THREAD_POOLS:
            return self.options.threads or 0  # 0 is one for each core
        logger.info("this graph gets one thread, since %d others have a pool", _MAX_THREAD_POOLS)
        return 1

    @staticmethod
    def create_session_options() -> Any:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # failures arrive as exceptions
        # These two only cost memory. Buffer reuse keeps a dead buffer until one of the same size
        # is needed, and a memory pattern is cached for every input shape.
        options.enable_mem_reuse = options.enable_mem_pattern = False
        # Idle threads would keep spinning, and starve the next partition or the caller.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        return options

    def create_session(self, model: bytes, options: Any) -> Any:
        if self._is_cpu:
            return _open_cpu_session(model, options)
        device_index = self.options.device_index
        message = (
            f"ONNX Runtime could not start CUDA on GPU {device_index}; "
            "check the driver, and that CUDA and cuDNN match onnxruntime-gpu"
        )
        try:
            # TF32, which is on by default, keeps only ten bits of a float32 mantissa.
            provider = _CUDA, {"device_id": device_index, "use_tf32": 0}
            session = open_session(model, options, provider)
        except RuntimeError as error:
            raise UnsupportedError(message) from error
        if _CUDA not in session.get_providers():
            raise UnsupportedError(message)
        return session


def _open_cpu_session(model: bytes, options: Any) -> Any:
    """ONNX Runtime's fusions sometimes break a valid graph, which it then rejects."""
    try:
        return open_session(model, options, _CPU)
    except Exception as error:  # its errors have no common base class
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        session = open_session(model, options, _CPU)
        logger.warning("onnxruntime runs the graph without its fusions, which raised: %s", error)
        return session


@functools.cache
def _get_block_size() -> int | None:
    """The channel count of an NCHWc block, or None if this CPU has no NCHWc kernels."""

    def run_graph(graph: Graph) -> Any:
        options = OnnxRuntime.create_session_options()
        options.intra_op_num_threads = 1
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        model = serialize_graph(pb.ModelProto(), graph, OPSET, [], ["y"]).SerializeToString()
        return onnxruntime.InferenceSession(model, options, [_CPU]).run(None, {})[0]

    try:
        return detect_block_size(run_graph)
    except Exception as error:  # its errors have no common base class
        logger.info("onnxruntime has no NCHWc kernels: %s", error)
        return None


def _count_elements(graph: Graph) -> float:
    values = {x for node in graph.nodes for x in (*node.inputs, *node.outputs) if x}
    shapes = [x.array.shape if x.array is not None else x.dims for x in values]
    return sum(
        math.prod(to_static_shape(dims)) if is_static(dims) else math.inf for dims in shapes if dims
    )


def _run_interruptibly(
    run: Callable[[Sequence[Array], Any], OwnedArrays], arrays: Sequence[Array]
) -> OwnedArrays:
    """Python handles Ctrl-C only between its own instructions, so `run` gets another thread."""
    options = onnxruntime.RunOptions()
    if threading.current_thread() is not threading.main_thread():
        return run(arrays, options)
    outcome: list[Any] = []
    finished = threading.Event()

    def run_in_thread() -> None:
        try:
            outcome.append(run(arrays, options))
        except Exception as error:
            outcome.append(error)
        finished.set()

    try:
        threading.Thread(target=run_in_thread).start()
        while not finished.wait(0.05):  # Windows does not interrupt a wait without a timeout
            pass
    finally:
        options.terminate = True
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]
