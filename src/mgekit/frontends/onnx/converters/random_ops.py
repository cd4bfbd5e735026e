"""Random operators. ONNX specifies only their distributions, so the values differ by runtime."""

import zlib
from collections.abc import Sequence

from mgekit.dtypes import INT32
from mgekit.frontends.onnx.converter_registry import NodeContext, register_converter
from mgekit.frontends.onnx.dim_arithmetic import DimValue
from mgekit.frontends.onnx.onnx_values import OnnxValue, get_dtype_name, wrap_var
from mgekit.graph.nodes import Var
from mgekit.operators.core import arithmetic as a
from mgekit.operators.core import reduce
from mgekit.operators.core.ranges import cumsum
from mgekit.operators.core.shape import expand_dims
from mgekit.operators.random.generators import random_normal, random_uniform


def _derive_seed(node: NodeContext, seed: float | None) -> int | None:
    """Each node gets its own seed, so that the iterations of an unrolled loop are independent."""
    return None if seed is None else zlib.crc32(repr((seed, node.index)).encode())


def sample_uniform(node: NodeContext, shape: Sequence[DimValue], seed: float | None) -> Var:
    """Sample from [0, 1), as ONNX does. MegEngine samples from (0, 1]."""
    return 1 - random_uniform(list(shape) or [1], seed=_derive_seed(node, seed))


def _get_result_type(
    node: NodeContext, like: OnnxValue | None, shape: Sequence[int], dtype: int | None
) -> tuple[Sequence[DimValue], str]:
    default_dtype = like.dtype if like else "float32"
    dims = node.read_shape(like) if like else shape
    return dims, default_dtype if dtype is None else get_dtype_name(dtype)


@register_converter("RandomUniform", "RandomUniformLike")
def convert_random_uniform(
    node: NodeContext,
    like: OnnxValue | None = None,
    *,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> OnnxValue:
    dims, dtype_name = _get_result_type(node, like, shape, dtype)
    return wrap_var(sample_uniform(node, dims, seed) * (high - low) + low, dtype_name, len(dims))


@register_converter("RandomNormal", "RandomNormalLike")
def convert_random_normal(
    node: NodeContext,
    like: OnnxValue | None = None,
    *,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> OnnxValue:
    dims, dtype_name = _get_result_type(node, like, shape, dtype)
    y = random_normal(list(dims) or [1], mean, scale, seed=_derive_seed(node, seed))
    return wrap_var(y, dtype_name, len(dims))


@register_converter("Bernoulli")
def convert_bernoulli(
    node: NodeContext, x: OnnxValue, *, dtype: int | None = None, seed: float | None = None
) -> OnnxValue:
    dims, dtype_name = _get_result_type(node, x, (), dtype)
    return wrap_var((sample_uniform(node, dims, seed) < x.var).astype(INT32), dtype_name, x.rank)


@register_converter("Multinomial")
def convert_multinomial(
    node: NodeContext,
    logits: OnnxValue,
    *,
    dtype: int | None = None,
    sample_size: int = 1,
    seed: float | None = None,
) -> OnnxValue:
    """Count the cumulative weights that a uniform sample reaches."""
    totals = cumsum(a.exp(logits.var - reduce.max(logits.var, 1, True)), 1)
    samples = sample_uniform(node, [node.read_shape(logits)[0], sample_size], seed)
    is_reached = expand_dims(totals / totals[:, -1:], 1) <= expand_dims(samples, 2)
    indices = reduce.sum(is_reached.astype(INT32), 2)
    return wrap_var(indices, "int32" if dtype is None else get_dtype_name(dtype))
