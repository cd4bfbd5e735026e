"""Lowerings that are faster on ONNX Runtime's CPU kernels, and unsuitable for an export."""

from collections.abc import Mapping

from mgekit.graph.nodes import Operator
from mgekit.graph.shapes import is_static
from mgekit.onnx_ir.emitter import Emitter, ExactLowering, Lowering
from mgekit.onnx_ir.nodes import Value
from mgekit.runtime.backends.onnxruntime.elemwise_lowerings import lower_elemwise
from mgekit.runtime.backends.onnxruntime.gradient_lowerings import (
    lower_filter_gradient,
    lower_input_gradient,
    lower_pooling_gradient,
)
from mgekit.runtime.backends.onnxruntime.integer_kernels import lower_quantized_conv_transpose
from mgekit.runtime.backends.onnxruntime.slice_lowerings import lower_slice_update


def _lower_linear(
    op: Operator, g: Emitter, x: Value, weight: Value, bias: Value | None = None
) -> Value:
    """Gemm reads the weight as the file stores it, whereas MatMul needs a transposed copy."""
    dims = op.output.dims
    if len(dims) == 2 or not is_static(dims) or 0 in dims:
        return NotImplemented
    rows = g.op("Reshape", x, [-1, op.inputs[0].dims[-1]])
    y = g.op("Gemm", rows, weight, bias, transB=int(op.param.transposeB))
    return g.op("Reshape", y, list(dims))


def _lower_backward_data(op: Operator, g: Emitter, *values: Value) -> Value:
    if op.output.dtype.is_float:  # only a gradient has a third input
        return lower_input_gradient(op, g, *values) if len(values) == 3 else NotImplemented
    return NotImplemented if g.produces_exact else lower_quantized_conv_transpose(op, g, *values)


#: No lowering fixes the order in which a convolution sums, so each is as exact as any other.
CPU_LOWERINGS: Mapping[str, Lowering] = {
    "ConvolutionBackwardData": ExactLowering(_lower_backward_data),
    "Convolution3DBackwardData": ExactLowering(_lower_backward_data),
    "ConvolutionBackwardFilter": ExactLowering(lower_filter_gradient),
    "Convolution3DBackwardFilter": ExactLowering(lower_filter_gradient),
    "Elemwise": ExactLowering(lower_elemwise),
    "PoolingBackward": ExactLowering(lower_pooling_gradient),
    "IncrSubtensor": lower_slice_update,
    "SetSubtensor": lower_slice_update,
    "Linear": _lower_linear,
}
