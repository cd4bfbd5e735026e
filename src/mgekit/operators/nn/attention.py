"""MultiHeadAttn and its backward operator.

Queries, keys and values are (batch, time, features). One flat tensor holds the matrices of their
projections and of the output's, and then the four biases. A projection whose size is 0 is omitted,
and every head then uses all the features. The outputs are y, the attention weights and two reserve
buffers for the backward operator: the first contains the dropout masks, and the second is empty.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mgekit import params
from mgekit.dtypes import BYTE, UINT8, DType
from mgekit.errors import GraphError, UnsupportedError
from mgekit.graph.nodes import Operator, Var, apply
from mgekit.graph.registry import Rules, register
from mgekit.graph.shapes import Dim, Shape, multiply_dims, unify_dims, unify_shapes
from mgekit.operators.autodiff.adjoint import compute_vjp
from mgekit.operators.core.checks import (
    check_divisible,
    check_input_count,
    check_positive,
    check_rank,
    get_float_dtype,
)
from mgekit.operators.core.reduce import count_elements
from mgekit.operators.core.shape import (
    broadcast_to,
    concat,
    flatten,
    get_dim_vars,
    reshape,
    shape_of,
    swapaxes,
    tile,
)
from mgekit.operators.core.tensors import VarLike, as_var, constant
from mgekit.operators.indexing.padding import pad
from mgekit.operators.linalg.matmul import matmul
from mgekit.operators.nn.softmax import softmax

__all__ = ["multi_head_attention"]

#: Drops elements with some probability, and scales the others up.
_Dropout = Callable[[Var, float], Var]


def multi_head_attention(
    query: VarLike,
    key: VarLike,
    value: VarLike,
    weights: VarLike,
    num_heads: int,
    *,
    bias: bool = True,
    mask: VarLike = None,
) -> tuple[Var, Var]:
    """Scaled dot-product attention with several heads, and its four projections.

    Args:
        query: A tensor of (batch, queries, features). Every projection outputs that many features.
        key: A tensor of (batch, keys, key features).
        value: A tensor of (batch, keys, value features).
        weights: All the weights in one tensor, as in MegEngine's `io_weight_bias`. The matrices
            for the queries, keys, values and output come first, each as (in, out), and then
            their four biases.
        num_heads: The number of heads, which divide the features among them.
        bias: Whether `weights` contains biases.
        mask: An additive mask for the scores, as (queries, keys) or (batch * heads, queries, keys).

    Returns:
        The result, which has the shape of `query`, and the attention weights, as
        (batch * heads, queries, keys).
    """
    inputs = [as_var(x) for x in (query, key, value, weights)]
    for name, x in zip(("query", "key", "value"), inputs):
        check_rank(name, x, 3)
    feature_counts = [int(x.dims[2]) for x in inputs[:3]]
    if not 0 < num_heads <= feature_counts[0]:
        raise GraphError(
            f"num_heads must be from 1 to the feature count {feature_counts[0]}, got {num_heads}"
        )
    projections: dict[str, Any] = {f"{name}proj_size": feature_counts[0] for name in "qkvo"}
    projections |= {f"{name}bias": bias for name in "qkvo"}
    param = params.MultiHeadAttn(
        num_heads,
        embeding_size=feature_counts[0],
        k_size=feature_counts[1],
        v_size=feature_counts[2],
        **projections,
        sm_scaler=(feature_counts[0] // num_heads) ** -0.5,
        attn_mask_type="NO_MASK" if mask is None else "USER_DEFINED_MASK",
        tensor_combination_type="NONE" if mask is None else "ONLY_MASK",
        need_weights=True,
        training=False,
    )
    masks = [] if mask is None else [as_var(mask).astype(inputs[0].dtype)]
    y, attention, *_ = Operator("MultiHeadAttn", inputs + masks, [param]).outputs
    return y, attention


def _has_mask(p: Any) -> bool:
    return p.tensor_combination_type in ("ONLY_MASK", "ALL")


def _has_kv_bias(p: Any) -> bool:
    """Whether two more inputs, bias_k and bias_v, are appended to each projected sequence."""
    return p.tensor_combination_type in ("ONLY_BIASKV", "ALL")


def _get_dropout_rates(p: Any) -> tuple[float, float]:
    """Return the dropout rates of the attention weights and of the output."""
    return (p.attn_prob, p.out_prob) if p.training else (0, 0)


def _get_feature_counts(p: Any) -> dict[str, tuple[int, int]]:
    """Return the input and output feature counts of each projection, over all heads."""
    feature_counts = {"q": p.embeding_size, "k": p.k_size, "v": p.v_size}
    features = {
        n: (s, getattr(p, f"{n}proj_size") or s * p.num_heads) for n, s in feature_counts.items()
    }
    return features | {"o": (features["v"][1], p.oproj_size or features["v"][1])}


def _get_weight_shapes(p: Any) -> dict[str, tuple[int, ...]]:
    """Return the shape of each part of the flat weights, in storage order."""
    matrices = {
        n: shape for n, shape in _get_feature_counts(p).items() if getattr(p, f"{n}proj_size")
    }
    biases = {f"{n}bias": shape[1:] for n, shape in matrices.items() if getattr(p, f"{n}bias")}
    return {**matrices, **biases}


def _infer_output_shapes(p: Any, q: Var, k: Var, v: Var, flat: Var, *others: Var) -> list[Shape]:
    """Return the shapes of y and of the attention weights."""
    check_positive("num_heads", p.num_heads)
    for name, x in zip("qkv", (q, k, v)):
        check_rank(name, x, 3)
    if not all(0 <= rate < 1 for rate in _get_dropout_rates(p)):
        raise GraphError(
            f"attn_prob and out_prob must be in [0, 1), got {p.attn_prob} and {p.out_prob}"
        )
    features, batch = _get_feature_counts(p), q.dims[0]
    for name, x in zip("qkv", (q, k, v)):
        batch = unify_dims(batch, x.dims[0], "the batch sizes")
        unify_dims(x.dims[2], features[name][0], f"the feature counts of {name} and the param")
        check_divisible(f"the projected size of {name}", features[name][1], p.num_heads)
    unify_dims(features["q"][1], features["k"][1], "the sizes of projected queries and keys")
    if weight_count := sum(map(math.prod, _get_weight_shapes(p).values())):
        unify_dims(
            multiply_dims(flat.dims),
            weight_count,
            "the actual and expected element counts of the weights",
        )
    keys = unify_dims(k.dims[1], v.dims[1], "the sequence lengths of k and v")
    scores = (batch * p.num_heads, q.dims[1], keys + (_has_kv_bias(p) + p.add_zero_attn))
    if _has_mask(p) and p.attn_mask_type != "CUDNN_STYLE_MASK":
        expected = scores[1:] if others[0].ndim == 2 else scores
        unify_shapes(others[0].dims, expected, "the shapes of the mask and of the scores")
    for name, extra in zip("kv", others[_has_mask(p) :]):
        size = getattr(p, f"{name}proj_size") or features[name][0]
        unify_shapes(extra.dims, (1, 1, size), f"the actual and expected shapes of bias_{name}")
    return [(batch, q.dims[1], features["o"][1]), scores]


def _compute_attention(
    p: Any, apply_dropout: _Dropout, q: Var, k: Var, v: Var, flat: Var, *others: Var
) -> list[Var]:
    """Return y and the attention weights."""
    if p.reslink or p.attn_mask_type == "CUDNN_STYLE_MASK":
        raise UnsupportedError(
            "MultiHeadAttn supports reslink and CUDNN_STYLE_MASK only on cuDNN, "
            f"got reslink={p.reslink} and attn_mask_type={p.attn_mask_type}"
        )
    weights, start, flat = {}, 0, flatten(flat)
    for name, shape in _get_weight_shapes(p).items():
        weights[name] = reshape(flat[start : start + math.prod(shape)], shape)
        start += math.prod(shape)
    extras = dict(zip("kv", others[_has_mask(p) :]))
    batch, heads, features = shape_of(q, 0), p.num_heads, _get_feature_counts(p)

    def project_features(name: str, x: Var) -> Var:
        x = matmul(x, weights[name]) if name in weights else x
        return x + weights[f"{name}bias"] if f"{name}bias" in weights else x

    def split_heads(name: str, x: Var) -> Var:
        x = project_features(name, x)
        if name in extras:
            x = concat([x, broadcast_to(extras[name], [batch, 1, shape_of(x, 2)])], 1)
        if name != "q" and p.add_zero_attn:
            x = pad(x, [(0, 0), (0, 1)])
        x = x if name in weights else tile(x, heads)
        time, size = shape_of(x, 1), features[name][1] // heads
        x = swapaxes(reshape(x, [batch, time, heads, size]), 1, 2)
        return reshape(x, [batch * heads, time, size])

    def multiply_batched(a: Var, b: Var, transposed: bool) -> Var:
        return apply("BatchedMatrixMul", [a, b], params.MatrixMul(transposeB=transposed))

    scores = multiply_batched(split_heads("q", q), split_heads("k", k), True) * p.sm_scaler
    if _has_mask(p) and p.attn_mask_type != "NO_MASK":
        scores = scores + others[0]
    attention_rate, output_rate = _get_dropout_rates(p)
    attention = (
        apply_dropout(softmax(scores), attention_rate) if attention_rate else softmax(scores)
    )
    context = multiply_batched(attention, split_heads("v", v), False)
    context = swapaxes(reshape(context, [batch, heads, *get_dim_vars(context)[1:]]), 1, 2)
    y = project_features("o", reshape(context, [batch, shape_of(q, 1), features["v"][1]]))
    return [apply_dropout(y, output_rate) if output_rate else y, attention]


@register()
class MultiHeadAttn(Rules):
    """The inputs are q, k, v, the weights and, as the param specifies, mask, bias_k and bias_v."""

    pure = False

    def is_random(self, op: Operator) -> bool:
        return bool(op.param.training and (op.param.attn_prob or op.param.out_prob))

    def dtypes(self, op: Operator, *inputs: Var) -> list[DType]:
        count = 4 + _has_mask(op.param) + 2 * _has_kv_bias(op.param)
        check_input_count(op, count)
        has_lengths = _has_mask(op.param) and op.param.attn_mask_type == "CUDNN_STYLE_MASK"
        dtype = get_float_dtype(*inputs[: 4 if has_lengths else None])
        return [dtype, dtype, BYTE, dtype]

    def shapes(self, op: Operator, *inputs: Var) -> list[Shape]:
        y, attention = _infer_output_shapes(op.param, *inputs)
        dropped: Dim = 0
        for shape, rate in zip((attention, y), _get_dropout_rates(op.param)):
            dropped = dropped + (multiply_dims(shape) if rate else 0)
        return [y, attention, (dropped,), (0,)]

    def decompose(self, op: Operator, *inputs: Var) -> list[Var]:
        masks: list[Var] = []

        def apply_dropout(x: Var, rate: float) -> Var:
            seed = (op.param.seed + len(masks)) % 2**64
            y, mask = Operator("Dropout", [x], [params.Dropout(rate, seed)]).outputs
            masks.append(flatten(mask).astype(UINT8))
            return y

        results = _compute_attention(op.param, apply_dropout, *inputs)
        reserve = concat(masks).astype(BYTE) if masks else constant(np.zeros(0, np.uint8), BYTE)
        return [*results, reserve, constant([], op.output.dtype)]

    def gradient(self, op: Operator, dy: Var | None, *others: Var | None) -> list[Var]:
        if not any(_get_dropout_rates(op.param)):
            return NotImplemented
        # The decomposition would draw new masks, so they must come from the reserve.
        if dy is None or others[0] is not None or _has_kv_bias(op.param):
            raise UnsupportedError(
                f"{op!r} with dropout has a gradient only through y, and without bias_k and bias_v"
            )
        inputs = [dy, *op.inputs, *op.outputs[1:]]
        return list(Operator("MultiHeadAttnBackward", inputs, op.params).outputs[:4])


@register()
class MultiHeadAttnBackward(Rules):
    """The inputs are dy, q, k, v, the weights, any mask, and the last three forward outputs.

    The outputs are the gradients of q, k, v and the weights, and then empty gradients for bias_k
    and bias_v. Those two are not inputs, so a forward operator that has them is unsupported.
    """

    def dtypes(self, op: Operator, *inputs: Var) -> list[DType]:
        count = 8 + _has_mask(op.param)
        check_input_count(op, count)
        return [get_float_dtype(*inputs[:5])] * 6

    def shapes(self, op: Operator, dy: Var, *inputs: Var) -> list[Shape]:
        y, _ = _infer_output_shapes(op.param, *inputs[:-3])
        unify_shapes(dy.dims, y, "the shapes of dy and the forward output")
        return [*(x.dims for x in inputs[:4]), (0,), (0,)]

    def decompose(self, op: Operator, dy: Var, *inputs: Var) -> list[Var]:
        if _has_kv_bias(op.param):
            raise UnsupportedError(
                f"{op!r} does not support bias_k and bias_v, "
                f"got tensor_combination_type={op.param.tensor_combination_type}"
            )

        def compute_forward(*forward_inputs: Var) -> list[Var]:
            masks = inputs[-2].astype(UINT8)

            def apply_dropout(x: Var, rate: float) -> Var:
                nonlocal masks
                kept, masks = masks[: count_elements(x)], masks[count_elements(x) :]
                return x * reshape(kept, shape_of(x)).astype(x.dtype) / (1 - rate)

            return _compute_attention(op.param, apply_dropout, *forward_inputs)

        empty = constant([], dy.dtype)
        return [*compute_vjp(compute_forward, inputs[:-3], [dy])[:4], empty, empty]
