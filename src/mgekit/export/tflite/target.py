"""The TFLite target: its graph passes, its lowerings and its capability checks."""

from dataclasses import replace

import numpy as np

from mgekit.dtypes import DType
from mgekit.errors import UnsupportedError
from mgekit.export.pipeline import LoweringState, Target, simplify_graph
from mgekit.export.quantization_passes import (
    canonicalize_fake_quantizers,
    convert_to_qdq,
    decompose_quantized_operators,
)
from mgekit.export.tflite.layout_propagation import View, create_view
from mgekit.export.tflite.matrix_inverse import lower_matrix_inverse
from mgekit.export.tflite.tflite_ir import TFLiteTensor, create_constant, get_compute_dtype
from mgekit.export.tflite.translate import translate_graph
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.rewrite import sort_topologically
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Graph, Value
from mgekit.transforms.loop_transforms import unroll_loops
from mgekit.transforms.quantization_params import QuantizationParams


def get_io_quantization(dtype: DType) -> QuantizationParams | None:
    """Return the parameters of an input or output, if `dtype` is quantized in at most 8 bits."""
    if dtype.is_quantized and dtype.bits <= 8:
        return QuantizationParams(dtype.scale, dtype.zero_point)
    return None


def unroll_and_simplify_loops(state: LoweringState) -> LoweringState:
    """Unroll the loops, which include the recurrent layers that `simplify_graph` decomposed."""
    if not any(op.type == "Loop" for op in sort_topologically(state.outputs)):
        return state
    try:
        return simplify_graph(replace(state, outputs=unroll_loops(state.outputs)))
    except UnsupportedError:
        return state  # the report of unsupported operators lists the loop


def quantize_wide_outputs(state: LoweringState) -> LoweringState:
    """Restore the quantized outputs of more than 8 bits, for which TFLite has no QUANTIZE."""
    outputs = [
        var.astype(dtype) if dtype.is_quantized and not get_io_quantization(dtype) else var
        for var, dtype in zip(state.outputs, state.output_dtypes)
    ]
    return replace(state, outputs=outputs)


def _lower_floor_division(op: Operator, g: Emitter, *values: Value) -> Value:
    """The default lowering needs int64, and TFLite has FLOOR_DIV."""
    is_integer = op.param.mode == "FLOOR_DIV" and op.output.dtype.is_integer
    return g.op("FloorDiv", *values) if is_integer else NotImplemented


def _lower_integer_product(op: Operator, g: Emitter, x: Value, *target_shape: Value) -> Value:
    """The default lowering needs int64 for ONNX Runtime. TFLite wraps around as MegEngine does."""
    if op.param.mode != "PRODUCT" or not op.output.dtype.is_integer or target_shape:
        return NotImplemented
    return g.reduce("ReduceProd", x, op.rules.get_reduced_axes(op))  # type: ignore[attr-defined]


def _check_operator(op: Operator) -> None:
    if any(var.shape is None for var in (*op.inputs, *op.outputs)):
        raise UnsupportedError("the rank of an input or output is only known at run time")
    if op.type == "Loop":
        raise UnsupportedError("a Loop must have a static trip count to be unrolled")


def _check_nodes(op: Operator, graph: Graph) -> None:
    translate_graph(graph, [_create_placeholder(var) for var in op.inputs])


def _create_placeholder(var: Var) -> View:
    if var.value is not None:
        return create_view(create_constant(var.value))
    x = create_view(TFLiteTensor(get_compute_dtype(var.dtype.storage_name), var.dims))
    if var.ndim == 1 and isinstance(var.known_value, np.ndarray):
        x.shape_value = var.known_value
    return x


TFLITE_TARGET = Target(
    "TFLite",
    opset=20,
    graph_passes=[
        canonicalize_fake_quantizers,  # before constant folding, which would lose a weight's scale
        decompose_quantized_operators,
        canonicalize_fake_quantizers,  # for the scales that constant folding has computed
        convert_to_qdq,
        simplify_graph,
        unroll_and_simplify_loops,
        quantize_wide_outputs,
    ],
    lowerings={
        "Elemwise": _lower_floor_division,
        "MatrixInverse": lower_matrix_inverse,
        "Reduce": _lower_integer_product,
    },
    check_operator=_check_operator,
    check_nodes=_check_nodes,
    marks_exact_nodes=False,
)
