"""OpenVINO, an optional back end for x86."""

import functools
import threading
import warnings
from collections.abc import Sequence
from typing import Any

from mgekit.dtypes import Array
from mgekit.export.onnx.barriers import add_barriers
from mgekit.export.onnx.protobuf import pb
from mgekit.export.onnx.serialize import serialize_graph
from mgekit.export.pipeline import Target
from mgekit.graph.interpreter import Runner
from mgekit.graph.pass_pipeline import run_pipeline
from mgekit.onnx_ir.nodes import Graph, Node
from mgekit.onnx_ir.rewrite import walk_nodes
from mgekit.onnx_ir.traits import DATA_MOVEMENT, LINEAR_LAYERS
from mgekit.runtime.backends.fork_safety import leak_after_fork
from mgekit.runtime.backends.private_import import import_openvino
from mgekit.runtime.backends.protocol import (
    OPSET,
    Backend,
    BackendOptions,
    OwnedArrays,
    UnsupportedGraphError,
    generate_port_names,
)

# OpenVINO computes integers in floats and checks few indices, so it gets only float32 graphs of
# data movement and of these operators. ONNX Runtime runs the others.
_ARITHMETIC = (
    LINEAR_LAYERS
    | {"MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "Resize", "LSTM"}
    | {"LayerNormalization", "Softmax", "ReduceMean", "ReduceSum"}
    | {"Add", "Sub", "Mul", "Div", "Neg", "Abs", "Max", "Min", "Sqrt", "Reciprocal", "Exp", "Erf"}
    | {"Relu", "LeakyRelu", "PRelu", "Clip", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Gelu"}
)


@functools.cache
def _get_core() -> Any:
    core = import_openvino().Core()
    leak_after_fork(core)
    return core


class OpenVino(Backend):
    name = "openvino"
    target = Target("ONNX", OPSET)
    fallback = "onnxruntime"

    def __init__(self, options: BackendOptions) -> None:
        options.check_supported(self.name, ["cpu"], ["float32", "bfloat16"])
        capabilities = _get_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        if options.precision == "bfloat16" and "BF16" not in capabilities:
            warnings.warn("this processor has no bfloat16, so float32 is used", stacklevel=4)
            options = options._replace(precision="float32")
        super().__init__(options)

    def compile_graph(self, graph: Graph, is_final: bool) -> Runner:
        _check_graph(graph)
        graph = run_pipeline(self.name, [add_barriers], graph)
        inputs, outputs = generate_port_names(graph)
        config = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": "bf16" if self.options.precision == "bfloat16" else "f32",
            "INFERENCE_NUM_THREADS": self.options.threads or 0,
            # On Linux it would pin the threads of all of a server's processes to the same cores.
            "ENABLE_CPU_PINNING": False,
        }
        proto = serialize_graph(pb.ModelProto(), graph, OPSET, inputs, outputs)
        model = _get_core().read_model(proto.SerializeToString())
        compiled = _get_core().compile_model(model, "CPU", config)
        used_inputs = {name for port in compiled.inputs for name in port.names}
        request, lock = compiled.create_infer_request(), threading.Lock()
        leak_after_fork(compiled)
        leak_after_fork(request)

        def run(arrays: Sequence[Array]) -> OwnedArrays:
            feeds = {name: array for name, array in zip(inputs, arrays) if name in used_inputs}
            with lock:  # a request stores the tensors of one run
                return OwnedArrays(request.infer(feeds).to_tuple())

        return run


def _check_graph(graph: Graph) -> None:
    nodes = list(walk_nodes(graph))
    if not nodes or any(x.dtype != "float32" for x in graph.inputs):
        dtypes = [x.dtype for x in graph.inputs]
        raise UnsupportedGraphError(f"expected operators on float32 inputs, got {dtypes}")
    if unsupported := {node.op_type for node in nodes if not _is_supported(node)}:
        raise UnsupportedGraphError(f"unsupported form of {', '.join(sorted(unsupported))}")
    if any(node.is_exact and node.op_type in {*LINEAR_LAYERS, "Div"} for node in nodes):
        raise UnsupportedGraphError("fusion would change the rounding of an exact value")
    if _has_arithmetic_after_rank_3_reduction(nodes):
        raise UnsupportedGraphError("fusion would scale or shift a reduction along the wrong axis")


def _is_supported(node: Node) -> bool:
    if any(x.dims and 0 in x.dims for x in (*node.inputs, *node.outputs) if x):
        return False
    parameters = [] if node.op_type == "Concat" else node.inputs[1:]
    if node.op_type in DATA_MOVEMENT and any(x and x.array is None for x in parameters):
        return False
    return node.op_type in DATA_MOVEMENT | _ARITHMETIC and node.outputs[0].dtype == "float32"


def _has_arithmetic_after_rank_3_reduction(nodes: Sequence[Node]) -> bool:
    reductions = [node.outputs[0] for node in nodes if node.op_type.startswith("Reduce")]
    affected = {y for y in reductions if y.dims is None or len(y.dims) == 3}
    return any(node.op_type in _ARITHMETIC and affected.intersection(node.inputs) for node in nodes)
