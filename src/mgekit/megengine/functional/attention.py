"""Multi-head attention."""

import math
import secrets
from typing import Any

from mgekit import params
from mgekit.errors import UnsupportedError
from mgekit.graph.nodes import Operator
from mgekit.megengine.argument_errors import require
from mgekit.megengine.functional.operator_helpers import get_dim_tensor
from mgekit.megengine.functional.tensor import broadcast_to, expand_dims, where
from mgekit.megengine.lazy.operands import to_var
from mgekit.megengine.tensor import Tensor, wrap_var

__all__ = ["multi_head_attention"]


def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    num_heads: int,
    attn_drop: float,
    out_drop: float,
    io_weight_bias: Tensor,
    qproj_size: int | None = None,
    kproj_size: int | None = None,
    vproj_size: int | None = None,
    oproj_size: int | None = None,
    qbias: bool = False,
    kbias: bool = False,
    vbias: bool = False,
    obias: bool = False,
    bias_k: None = None,
    bias_v: None = None,
    add_zero_attn: bool = False,
    key_padding_mask: Tensor | None = None,
    attn_mask: Tensor | None = None,
    need_weights: bool = False,
    average_attn_weights: bool = False,
    is_causal: bool = False,
    maybe_cudnn_style_mask: bool = False,
    reslink: bool = False,
    training: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Return the attention output for (batch, time, features) inputs, and optionally its weights.

    A float mask is added to the scores, and a bool mask excludes the positions where it is true.
    `is_causal` only describes `attn_mask`, and masks nothing itself.
    """
    if maybe_cudnn_style_mask:
        raise UnsupportedError("maybe_cudnn_style_mask must be False: only cuDNN defines that mask")
    require(
        not is_causal or attn_mask is not None,
        "is_causal=True requires the causal mask as attn_mask, got None: without one, MegEngine "
        "is documented to mask, but does not on a CPU",
    )
    has_unsupported_options = bias_k is not None or bias_v is not None or add_zero_attn or reslink
    require(
        not has_unsupported_options,
        "as in MegEngine, bias_k and bias_v must be None, and add_zero_attn and reslink False",
    )
    require(
        query.ndim == key.ndim == 3,
        f"query and key must have rank 3 (batch, time, features), got {query.ndim} and {key.ndim}",
    )
    masks = _merge_masks(query, key, num_heads, attn_mask, key_padding_mask)
    projections: dict[str, Any] = {"qbias": qbias, "kbias": kbias, "vbias": vbias, "obias": obias}
    for name, size in zip("qkvo", (qproj_size, kproj_size, vproj_size, oproj_size)):
        projections[f"{name}proj_size"] = embed_dim if size is None else size
    param = params.MultiHeadAttn(
        num_heads,
        embeding_size=embed_dim,
        k_size=int(to_var(key).dims[2]),
        v_size=int(to_var(value).dims[2]),
        **projections,
        sm_scaler=(embed_dim if qproj_size == 0 else embed_dim // num_heads) ** -0.5,
        attn_mask_type="USER_DEFINED_MASK" if masks else "NO_MASK",
        tensor_combination_type="ONLY_MASK" if masks else "NONE",
        need_weights=need_weights,
        training=training,
        seed=secrets.randbits(32) if training and attn_drop + out_drop else 0,
        attn_prob=attn_drop,
        out_prob=out_drop,
    )
    inputs = map(to_var, [query, key, value, io_weight_bias, *masks])
    y, weights = map(wrap_var, Operator("MultiHeadAttn", inputs, [param]).outputs[:2])
    if need_weights and average_attn_weights:
        weights = weights.reshape(
            -1, num_heads, get_dim_tensor(query, 1), get_dim_tensor(key, 1)
        ).mean(1)
    return y, weights if need_weights else None


def _merge_masks(
    query: Tensor, key: Tensor, head_count: int, attn_mask: Any, key_padding_mask: Any
) -> list[Tensor]:
    """Return a list with the sum of the masks in additive form, or an empty list without masks."""
    masked_score, unmasked_score = Tensor(-math.inf, query.dtype), Tensor(0, query.dtype)
    attn_mask, key_padding_mask = (
        x
        if x is None or to_var(x).dtype.is_float
        else where(x.astype("bool"), masked_score, unmasked_score)
        for x in (attn_mask, key_padding_mask)
    )
    if key_padding_mask is None:
        return [] if attn_mask is None else [attn_mask]
    shape = [get_dim_tensor(query, 0), head_count, get_dim_tensor(query, 1), get_dim_tensor(key, 1)]
    mask = broadcast_to(expand_dims(key_padding_mask, [1, 2]), shape).flatten(0, 1)
    return [mask if attn_mask is None else mask + attn_mask]
