"""The linear, embedding and attention layers."""

from typing import Any, Self

import numpy as np

from mgekit.megengine import functional as F
from mgekit.megengine.module import init
from mgekit.megengine.module.conv import WeightedLayer
from mgekit.megengine.module.module import Module
from mgekit.megengine.tensor import Parameter, Tensor


class Linear(WeightedLayer):
    """`x @ weight.T + bias`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        compute_mode: str = "default",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.in_features, self.out_features = in_features, out_features
        self.compute_mode = compute_mode
        self._make_parameters((out_features, in_features), (out_features,) if bias else None)

    def _get_fanin(self) -> int:
        return self.in_features

    def calc_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """This layer's matrix product, with another weight and bias."""
        return F.linear(x, weight, bias, self.compute_mode)

    def forward(self, x: Tensor) -> Tensor:
        return self.calc_linear(x, self.weight, self.bias)

    def _module_info_string(self) -> str:
        features = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{features}, bias={self.bias is not None}"


class LinearRelu(Linear):
    """`Linear`, then ReLU."""

    def forward(self, inp: Tensor) -> Tensor:
        return F.relu(super().forward(inp))


class BatchMatMulActivation(WeightedLayer):
    """`weight @ x + bias`, with a matrix for each batch item, and an optional ReLU."""

    def __init__(
        self,
        batch: int,
        in_features: int,
        out_features: int,
        bias: bool = True,
        nonlinear_mode: str = "identity",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.batch, self.in_features, self.out_features = batch, in_features, out_features
        self.nonlinear_mode = nonlinear_mode.lower()
        self._make_parameters((batch, out_features, in_features), (out_features,) if bias else None)

    def _get_fanin(self) -> int:
        return self.in_features

    def _calc_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = F.matmul(weight, x) if bias is None else F.matmul(weight, x) + bias
        return F.relu(y) if self.nonlinear_mode == "relu" else y

    def forward(self, x: Tensor) -> Tensor:
        return self._calc_linear(x, self.weight, self.bias)


class Embedding(Module):
    """A table of vectors, looked up by integers."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: None = None,
        max_norm: None = None,
        norm_type: None = None,
        initial_weight: Tensor | None = None,
        freeze: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if (padding_idx, max_norm, norm_type) != (None, None, None):
            raise ValueError(
                "as in MegEngine, padding_idx, max_norm and norm_type must be None, got "
                f"{padding_idx}, {max_norm} and {norm_type}"
            )
        self.padding_idx = self.max_norm = self.norm_type = None
        self.num_embeddings, self.embedding_dim, self.freeze = num_embeddings, embedding_dim, freeze
        shape = (num_embeddings, embedding_dim)
        if initial_weight is None:
            self.weight = Parameter(np.zeros(shape, np.float32))
            self.reset_parameters()
        elif tuple(initial_weight.shape) == shape:
            self.weight = Parameter(initial_weight.numpy())
        else:
            raise ValueError(f"initial_weight must have shape {shape}, got {initial_weight.shape}")

    def reset_parameters(self) -> None:
        """Reinitialize the weight randomly."""
        init.normal_(self.weight)

    def forward(self, inputs: Tensor) -> Tensor:
        return F.embedding(inputs, self.weight)

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        padding_idx: None = None,
        max_norm: None = None,
        norm_type: None = None,
    ) -> Self:
        """Create a layer whose weight is a copy of `embeddings`."""
        rows, columns = map(int, embeddings.shape)
        return cls(rows, columns, padding_idx, max_norm, norm_type, embeddings, freeze)


class MultiHeadAttention(Module):
    """Attention over (batch, time, features), with its four projections in one parameter."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        attn_dropout: float = 0.0,
        out_dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if add_bias_kv or add_zero_attn:
            raise ValueError(
                "as in MegEngine, add_bias_kv and add_zero_attn must be False, got "
                f"{add_bias_kv} and {add_zero_attn}"
            )
        if embed_dim % num_heads:
            raise ValueError(
                f"embed_dim must be divisible by num_heads={num_heads}, got {embed_dim}"
            )
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim, self.bias = kdim or embed_dim, vdim or embed_dim, bias
        self.attn_dropout = self.out_dropout = 0.0  # MegEngine's constructor discards both rates
        self.add_bias_kv = self.add_zero_attn = False
        self.bias_k = self.bias_v = None
        self.weight_bias_len = (2 * embed_dim + self.kdim + self.vdim + 4 * bool(bias)) * embed_dim
        self.io_weight_bias = Parameter(np.zeros((1, self.weight_bias_len), np.float32))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Reinitialize the projection weights randomly, and set the biases to zero."""
        init.xavier_uniform_(self.io_weight_bias)
        if self.bias:
            self.io_weight_bias[0, -4 * self.embed_dim :] = 0

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        attn_mask: Tensor | None = None,
        need_weights: bool = False,
        average_attn_weights: bool = False,
        is_causal: bool = False,
        maybe_cudnn_style_mask: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        return F.multi_head_attention(
            query,
            key,
            value,
            self.embed_dim,
            self.num_heads,
            self.attn_dropout,
            self.out_dropout,
            self.io_weight_bias,
            qbias=self.bias,
            kbias=self.bias,
            vbias=self.bias,
            obias=self.bias,
            key_padding_mask=key_padding_mask,
            attn_mask=attn_mask,
            need_weights=need_weights,
            average_attn_weights=average_attn_weights,
            is_causal=is_causal,
            maybe_cudnn_style_mask=maybe_cudnn_style_mask,
            training=self.training,
        )
