"""The functions of the linear, embedding, one-hot, padding and pixel shuffle layers."""

from typing import Any

from mgekit import ops, params
from mgekit.dtypes import INT32
from mgekit.megengine.argument_errors import require
from mgekit.megengine.compute_mode import resolve_compute_mode
from mgekit.megengine.functional.operator_helpers import accept_legacy_keywords, apply_raw_operator
from mgekit.megengine.functional.tensor import squeeze
from mgekit.megengine.lazy.operands import is_scalar, to_dims, to_var
from mgekit.megengine.lazy.replay import cache_subgraph
from mgekit.megengine.tensor import (
    Tensor,
    apply_autocast,
    call_builder,
    multiply_matrices,
    wrap_var,
)
from mgekit.operators.core.shape import get_dim_vars

__all__ = ["embedding", "indexing_one_hot", "linear", "one_hot", "pad", "pixel_shuffle"]


def linear(
    inp: Tensor, weight: Tensor, bias: Tensor | None = None, compute_mode: str = "default"
) -> Tensor:
    """`inp @ weight.T + bias`."""
    return _apply_linear(inp, weight, bias, resolve_compute_mode(compute_mode))


@cache_subgraph
def _apply_linear(inp: Tensor, weight: Tensor, bias: Tensor | None, compute_mode: str) -> Tensor:
    if to_var(inp).dtype.is_quantized and to_var(weight).dtype.is_quantized:
        return call_builder(ops.linear, inp, weight, bias)
    y = multiply_matrices(inp, weight, transpose_b=True, compute_mode=compute_mode)
    return y if bias is None else y + apply_autocast(bias)


@accept_legacy_keywords(input="inp")
def embedding(
    inp: Tensor,
    weight: Tensor,
    padding_idx: None = None,
    max_norm: None = None,
    norm_type: None = None,
) -> Tensor:
    """The rows of `weight` at the indices in `inp`."""
    if (padding_idx, max_norm, norm_type) != (None, None, None):
        raise ValueError(
            "as in MegEngine, padding_idx, max_norm and norm_type must be None, got "
            f"{padding_idx}, {max_norm} and {norm_type}"
        )
    rows = call_builder(ops.take, weight, to_var(inp, INT32), 0)
    return rows[0] if is_scalar(inp) else rows


def one_hot(inp: Tensor, num_classes: int) -> Tensor:
    """A new last axis that is 1 at the class and 0 elsewhere."""
    encoding = call_builder(ops.one_hot, inp, *to_dims(num_classes))
    return encoding[0] if is_scalar(inp) else encoding


def indexing_one_hot(src: Tensor, index: Tensor, axis: int = 1, keepdims: bool = False) -> Tensor:
    """One element along `axis` for each entry of `index`, which lacks that axis."""
    axis = axis + src.ndim if axis < 0 else axis
    selected = apply_raw_operator("IndexingOneHot", [src, to_var(index, INT32)], params.Axis(axis))
    return selected if keepdims else squeeze(selected, axis)


@accept_legacy_keywords(pad_witdth="pad_width")
@cache_subgraph
def pad(src: Tensor, pad_width: Any, mode: str = "constant", constant_value: float = 0.0) -> Tensor:
    """Pad each axis, from the first, by a (before, after) pair of widths."""
    pairs = [to_dims(pair) for pair in pad_width]
    while len(pairs) > src.ndim and pairs[-1] == [0, 0]:
        pairs.pop()
    return call_builder(ops.pad, src, pairs, mode.lower(), float(constant_value))


@cache_subgraph
def pixel_shuffle(inp: Tensor, upscale_factor: int) -> Tensor:
    """Turn (..., C * r * r, H, W) into (..., C, H * r, W * r)."""
    x, r = to_var(inp), int(upscale_factor)
    require(
        x.ndim >= 3 and r > 0,
        f"inp must have rank 3 or more and upscale_factor must be positive, got {x!r} and {r}",
    )
    *leading, channels, height, width = get_dim_vars(x)
    batch_size = leading[0] if len(leading) == 1 else -1
    blocks = ops.reshape(x, [batch_size, channels // (r * r), r, r, height, width])
    shape = [*leading, channels // (r * r), height * r, width * r]
    return wrap_var(ops.reshape(ops.transpose(blocks, [0, 1, 4, 2, 5, 3]), shape))
