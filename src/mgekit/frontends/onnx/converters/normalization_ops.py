"""Softmax and the normalizations."""

from mgekit.frontends.onnx.converter_registry import (
    NodeContext,
    register_converter,
    require_choice,
    require_supported,
)
from mgekit.frontends.onnx.converters.elementwise_ops import split_log_sum_exp
from mgekit.frontends.onnx.converters.reduction_ops import apply_softmax_axis
from mgekit.frontends.onnx.converters.slicing_ops import pad_axis
from mgekit.frontends.onnx.dim_arithmetic import align_to_axis, multiply_all
from mgekit.frontends.onnx.onnx_values import OnnxValue, wrap_var
from mgekit.graph.nodes import Var
from mgekit.graph.shapes import check_axis
from mgekit.operators.core import arithmetic as a
from mgekit.operators.core import reduce
from mgekit.operators.core.shape import reshape, squeeze
from mgekit.operators.indexing.slicing import slice_axis
from mgekit.operators.nn.softmax import softmax
from mgekit.transforms.lite.arithmetic_workarounds import add_fusion_barrier


@register_converter("Softmax", "LogSoftmax")
def convert_softmax(node: NodeContext, x: OnnxValue, *, axis: int | None = None) -> Var:
    return apply_softmax_axis(
        node, x, axis, softmax if node.op_type == "Softmax" else _build_log_softmax
    )


def _build_log_softmax(x: Var, axis: int) -> Var:
    maximum, remainder = split_log_sum_exp(x, axis)
    return add_fusion_barrier(x - maximum) - remainder


def _normalize_axes(x: Var, axes: list[int], epsilon: float) -> tuple[Var, Var, Var]:
    """Return the normalized tensor, the mean and the variance.

    MegEngine's normalization operators compute the variance as E[x^2] - E[x]^2, which suffers
    from catastrophic cancellation when the mean is large.
    """
    mean = reduce.mean(x, axes, True)
    centred = x - mean
    variance = reduce.mean(centred * centred, axes, True)
    return centred * (variance + epsilon) ** -0.5, mean, variance


@register_converter("BatchNormalization")
def convert_batch_norm(
    node: NodeContext,
    x: OnnxValue,
    *statistics: OnnxValue,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> list[OnnxValue]:
    require_choice("spatial", spatial, 1)
    scale, bias, mean, variance = (
        align_to_axis(v.var, min(1, x.rank - 1), x.rank) for v in statistics
    )
    if not training_mode:
        require_supported(
            len(node.used_outputs) == 1 or node.opset >= 14,
            f"expected 1 output before opset 14, got {len(node.used_outputs)} (training mode)",
        )
        factor = scale / a.sqrt(variance + epsilon)
        return [x.wrap_result(x.var * factor + (bias - mean * factor))]
    axes = [i for i in range(x.rank) if i != 1]
    y, *current = _normalize_axes(x.var, axes, epsilon)
    running = [
        old.wrap_result(old.var * momentum + squeeze(new, axes) * (1 - momentum))
        for old, new in zip(statistics[2:], current)
    ]
    return [x.wrap_result(y * scale + bias), *running]


@register_converter("LayerNormalization")
def convert_layer_norm(
    node: NodeContext,
    x: OnnxValue,
    scale: OnnxValue,
    bias: OnnxValue | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[OnnxValue]:
    y, mean, variance = _normalize_axes(
        x.var, list(range(check_axis(axis, x.rank), x.rank)), epsilon
    )
    y = y * scale.var if bias is None else y * scale.var + bias.var
    return [
        x.wrap_result(y),
        wrap_var(mean, "float32"),
        wrap_var((variance + epsilon) ** -0.5, "float32"),
    ]


@register_converter("InstanceNormalization")
def convert_instance_norm(
    node: NodeContext, x: OnnxValue, scale: OnnxValue, bias: OnnxValue, *, epsilon: float = 1e-5
) -> Var:
    n, c, *spatial_dims = x.dim_values
    y = _normalize_axes(reshape(x.var, [n, c, multiply_all(spatial_dims)]), [2], epsilon)[0]
    return reshape(y * align_to_axis(scale.var, 1, 3) + align_to_axis(bias.var, 1, 3), x.dim_values)


@register_converter("GroupNormalization")
def convert_group_norm(
    node: NodeContext,
    x: OnnxValue,
    scale: OnnxValue,
    bias: OnnxValue,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Var:
    n, c, *spatial_dims = x.dim_values
    groups = reshape(x.var, [n, num_groups, c // num_groups * multiply_all(spatial_dims)])
    y = _normalize_axes(groups, [2], epsilon)[0]
    if node.opset >= 21:  # in earlier opsets, scale and bias are per group instead of per channel
        y = reshape(y, [n, c, multiply_all(spatial_dims)])
    return reshape(y * align_to_axis(scale.var, 1, 3) + align_to_axis(bias.var, 1, 3), x.dim_values)


@register_converter("LpNormalization")
def convert_lp_norm(node: NodeContext, x: OnnxValue, *, axis: int = -1, p: int = 2) -> Var:
    require_choice("p", p, 1, 2)
    powers = reduce.sum(abs(x.var) if p == 1 else x.var * x.var, axis, True)
    return a.where(a.equal(powers, 0), 0, x.var / (powers if p == 1 else a.sqrt(powers)))


@register_converter("LRN")
def convert_lrn(
    node: NodeContext,
    x: OnnxValue,
    *,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    bias: float = 1.0,
) -> Var:
    require_supported(0 < size <= 1024, f"size must be from 1 to 1024, got {size}")
    squares = pad_axis(x.var * x.var, 1, (size - 1) // 2, size // 2)
    first, *others = (slice_axis(squares, 1, i, i + 1 - size or None) for i in range(size))
    return x.var * (sum(others, first) * (alpha / size) + bias) ** -beta
