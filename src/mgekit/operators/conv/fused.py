"""Fused operators that only the simplifier creates, each for an ONNX node that MegEngine lacks.

They never reach a file or a user's graph.
"""

from mgekit.dtypes import Array
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.registry import Rules, register
from mgekit.graph.shapes import Shape, broadcast_shapes, unify_dims
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Value
from mgekit.operators.conv.convolution import convolve_backward_data
from mgekit.operators.conv.geometry import get_geometry
from mgekit.operators.conv.kernels import get_onnx_attributes, lower_filter
from mgekit.operators.linalg.matmul import matmul


@register()
class Linear(Rules):
    """`x @ weight + bias` along the last axis, with a constant weight that may be transposed."""

    def shapes(self, op: Operator, x: Var, weight: Var, bias: Var | None = None) -> Shape:
        depth, width = weight.dims[:: -1 if op.param.transposeB else 1]
        unify_dims(x.dims[-1], depth, "the inner dimensions of x and weight")
        return (*x.dims[:-1], width)

    def kernel(self, op: Operator, x: Array, weight: Array, bias: Array | None = None) -> Array:
        y = x @ (weight.T if op.param.transposeB else weight)
        return y if bias is None else y + bias

    def decompose(self, op: Operator, x: Var, weight: Var, bias: Var | None = None) -> Var:
        y = matmul(x, weight, transpose_b=op.param.transposeB)
        return y if bias is None else y + bias

    def lower(
        self, op: Operator, g: Emitter, x: Value, weight: Value, bias: Value | None = None
    ) -> Value:
        dims, transposed = op.output.dims, int(op.param.transposeB) or None
        if len(dims) == 2:
            return g.op("Gemm", x, weight, bias, transB=transposed)
        if transposed:
            assert weight.array is not None
            weight = Value(g, weight.dtype, weight.array.T, name=weight.name)
        y = g.op("MatMul", x, weight)
        return y if bias is None else y + bias


@register()
class StackedMatrixMul(Rules):
    """A product of matrices with any number of leading axes."""

    def shapes(self, op: Operator, a: Var, b: Var) -> Shape:
        unify_dims(a.dims[-1], b.dims[-2], "the inner dimensions of a and b")
        return (*broadcast_shapes(a.dims[:-2], b.dims[:-2]), a.dims[-2], b.dims[-1])

    def kernel(self, op: Operator, a: Array, b: Array) -> Array:
        return a @ b

    def lower(self, op: Operator, g: Emitter, a: Value, b: Value) -> Value:
        return g.op("MatMul", a, b)


@register()
class Deconvolution(Rules):
    """A canonical transposed convolution with a bias vector."""

    def shapes(self, op: Operator, x: Var, weight: Var, bias: Var) -> Shape:
        return get_geometry(op.param, weight).infer_input_dims(x.dims, weight.dims)

    def decompose(self, op: Operator, x: Var, weight: Var, bias: Var) -> Var:
        return convolve_backward_data(weight, x, None, op.param) + bias.reshape(1, -1, 1, 1)

    def lower(self, op: Operator, g: Emitter, x: Value, weight: Value, bias: Value) -> Value:
        geo, dims = get_geometry(op.param, op.inputs[1]), op.inputs[1].dims
        weight = lower_filter(g, geo, weight, dims)
        return g.op("ConvTranspose", x, weight, bias, **get_onnx_attributes(geo, dims))
