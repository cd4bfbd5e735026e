"""LRN, the normalization over neighbouring channels, and its backward operator."""

from mgekit import params
from mgekit.dtypes import FLOAT32
from mgekit.errors import GraphError
from mgekit.graph.nodes import Operator, Var, apply
from mgekit.graph.registry import Rules, register
from mgekit.graph.shapes import Shape, unify_shapes
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Value
from mgekit.operators.core.checks import check_float, check_rank
from mgekit.operators.core.shape import get_dim_vars, reshape, shape_of
from mgekit.operators.core.tensors import VarLike, as_var
from mgekit.operators.nn.pooling import avg_pool2d

__all__ = ["local_response_norm"]


def local_response_norm(
    x: VarLike, kernel_size: int = 5, k: float = 2.0, alpha: float = 1e-4, beta: float = 0.75
) -> Var:
    """`x / (k + alpha * s) ** beta`, where `s` sums the squares over neighbouring channels.

    Args:
        x: NCHW images.
        kernel_size: The number of channels that are summed.
        k: As in the formula.
        alpha: As in the formula.
        beta: As in the formula.
    """
    return apply("LRN", [as_var(x)], params.LRN(kernel_size, k, alpha, beta))


def _validate_shape(x: Var, p: params.LRN) -> Shape:
    check_rank("x", x, 4)
    check_float("x", x)
    if not p.n % 2:
        raise GraphError(f"the window size must be odd, got {p.n}")
    return x.dims


def _sum_channel_windows(x: Var, size: int) -> Var:
    n, c, height, width = get_dim_vars(x)
    columns = reshape(x, [n, 1, c, height * width])
    return reshape(avg_pool2d(columns, (size, 1), 1, (size // 2, 0), "average"), shape_of(x)) * size


def _compute_denominator_base(x: Var, p: params.LRN) -> Var:
    return _sum_channel_windows(x * x, p.n) * p.alpha + p.k


@register()
class LRN(Rules):
    def shapes(self, op: Operator, x: Var) -> Shape:
        return _validate_shape(x, op.param)

    def decompose(self, op: Operator, x: Var) -> Var:
        wide = x.astype(FLOAT32)
        return (wide * _compute_denominator_base(wide, op.param) ** -op.param.beta).astype(x.dtype)

    def gradient(self, op: Operator, dy: Var) -> Var:
        return apply("LRNBackward", [op.inputs[0], op.output, dy], op.param)

    def lower(self, op: Operator, g: Emitter, x: Value) -> Value:
        p = op.param
        if not (p.alpha > 0 and p.beta > 0):  # as ONNX Runtime requires
            return NotImplemented
        return g.op("LRN", g.cast(x, FLOAT32), size=p.n, alpha=p.alpha * p.n, beta=p.beta, bias=p.k)


@register()
class LRNBackward(Rules):
    def shapes(self, op: Operator, x: Var, y: Var, dy: Var) -> Shape:
        dims = unify_shapes(_validate_shape(x, op.param), y.dims, "the shapes of x and y")
        return unify_shapes(dims, dy.dims, "the shapes of y and dy")

    def decompose(self, op: Operator, x: Var, y: Var, dy: Var) -> Var:
        p, x = op.param, x.astype(FLOAT32)
        base = _compute_denominator_base(x, p)
        direct = dy * base**-p.beta
        through_sums = _sum_channel_windows(direct * x / base, p.n) * x * (2 * p.alpha * p.beta)
        return (direct - through_sums).astype(op.output.dtype)
