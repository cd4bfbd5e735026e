"""The functions that the code of a training step calls, as `training.<name>`.

As in `kernels`, float32 keeps its precision whatever PyTorch's global flags are.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mgekit.runtime.backends.torch import kernels

aten = torch.ops.aten


def _get_format(x: Tensor) -> torch.memory_format:
    """The memory format of `x`, which may be a slice."""
    is_channels_last = x.ndim == 4 and x.stride(1) == 1 and x.stride(3) > 1
    return torch.channels_last if is_channels_last else torch.contiguous_format


def to_convolution_format(x: Tensor) -> Tensor:
    """oneDNN and the tensor cores are faster in NHWC. cuDNN's float32 kernels are not."""
    prefers_channels_last = x.is_cpu or (x.is_cuda and x.dtype != torch.float32)
    if x.ndim == 4 and prefers_channels_last:
        return x.contiguous(memory_format=torch.channels_last)
    return x


def compute_input_gradient(weight: Tensor, dy: Tensor, x: Tensor, *geometry: Any) -> Tensor:
    """`geometry` is the strides, pads, dilations and group count. `x` provides the shape."""
    strides, pads, dilations, groups = geometry
    axes = zip(x.shape[2:], dy.shape[2:], weight.shape[2:], strides, pads, dilations)
    output_pads = [n + 2 * p - (m - 1) * s - (k - 1) * d - 1 for n, m, k, s, p, d in axes]
    dy = to_convolution_format(dy)
    if _must_avoid_library(dy, weight, groups):  # only the forward form has an argument for TF32
        transposed = strides, pads, dilations, True, output_pads, groups
        return kernels.convolve(dy, weight, None, None, transposed, None, "heuristic")
    like = torch.empty_like(x, memory_format=_get_format(dy))
    return _run_convolution_backward(dy, like, weight, geometry, 0)


def compute_filter_gradient(x: Tensor, dy: Tensor, weight: Tensor, *geometry: Any) -> Tensor:
    """As `compute_input_gradient`. `weight` provides the shape."""
    if _must_avoid_library(dy, weight, geometry[-1]):
        return kernels.call_in_full_precision(multiply_windows, x, dy, weight.shape, *geometry)
    if x.is_cpu and geometry[-1] == 1 and weight.shape[1] > 4 and weight.shape[2:].numel() > 1:
        # For a dense window, oneDNN's NHWC kernel takes up to twice as long as its NCHW one.
        operands = dy.contiguous(), x.contiguous(), weight.new_empty(weight.shape)
        return to_convolution_format(_run_convolution_backward(*operands, geometry, 1))
    x, dy = to_convolution_format(x), to_convolution_format(dy)
    return _run_convolution_backward(dy, x, weight, geometry, 1)


def _must_avoid_library(dy: Tensor, weight: Tensor, groups: int) -> bool:
    """Whether a global flag would make `convolution_backward` round. CUDA's default does."""
    is_depthwise = dy.is_cuda and groups > 1 and weight.shape[1] == 1  # it has its own kernels
    return kernels._is_reduced_precision(dy, "conv") and not is_depthwise


def _run_convolution_backward(
    dy: Tensor, x: Tensor, weight: Tensor, geometry: Sequence[Any], index: int
) -> Tensor:
    strides, pads, dilations, groups = geometry
    arguments = strides, pads, dilations, False, [0] * len(pads), groups
    mask = [index == 0, index == 1, False]
    return aten.convolution_backward(dy, x, weight, None, *arguments, mask)[index]


def multiply_windows(x: Tensor, dy: Tensor, shape: Sequence[int], *geometry: Any) -> Tensor:
    """The gradient of a filter of `shape` as a matrix product, which cuDNN's flag cannot affect."""
    strides, pads, dilations, groups = geometry
    rank = len(pads)
    windows = F.pad(x, [pad for pad in pads[::-1] for _ in range(2)]) if any(pads) else x
    for axis, (size, stride, dilation) in enumerate(zip(shape[2:], strides, dilations), 2):
        windows = windows.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    # The axes become (channels, *window, batch, *positions).
    windows = windows.permute(1, *range(2 + rank, 2 + 2 * rank), 0, *range(2, 2 + rank))
    rows = dy.transpose(0, 1).reshape(groups, shape[0] // groups, -1)
    return (rows @ windows.reshape(groups, -1, rows.shape[-1]).mT).reshape(tuple(shape))


def normalize_batch(
    x: Tensor, scale: Tensor, bias: Tensor, *running: Tensor, factor: float, eps: float
) -> list[Tensor]:
    """Return the new `running` statistics, the batch's mean and inverse deviation, and `y`."""
    updated = [statistic.reshape(-1).clone() for statistic in running]
    x = x.contiguous(memory_format=_get_format(x))
    y, *saved = torch.native_batch_norm(
        x, scale.reshape(-1), bias.reshape(-1), *(updated or (None, None)), True, factor, eps
    )
    return [*(statistic.view(1, -1, 1, 1) for statistic in (*updated, *saved)), y]


def compute_batch_norm_gradients(
    x: Tensor, dy: Tensor, mean: Tensor, rstd: Tensor, scale: Tensor, eps: float
) -> list[Tensor]:
    """Return the gradients of the scale, the bias and `x`."""
    x, dy = (tensor.contiguous(memory_format=_get_format(x)) for tensor in (x, dy))
    scale, mean, rstd = (vector.reshape(-1) for vector in (scale, mean, rstd))
    dx, dscale, dbias = aten.native_batch_norm_backward(
        dy, x, scale, None, None, mean, rstd, True, eps, [True] * 3
    )
    return [dscale.view(1, -1, 1, 1), dbias.view(1, -1, 1, 1), dx]


def normalize_layer(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> list[Tensor]:
    """Return `y`, the mean and the inverse deviation."""
    y, *statistics = torch.native_layer_norm(x, weight.shape, weight, bias, eps)
    return [y, *(statistic.view(x.shape[: -weight.ndim]) for statistic in statistics)]


def compute_layer_norm_gradients(
    dy: Tensor, x: Tensor, weight: Tensor, mean: Tensor, rstd: Tensor
) -> Sequence[Tensor]:
    """Return the gradients of `x`, the weight and the bias."""
    statistics = mean.contiguous(), rstd.contiguous()
    return aten.native_layer_norm_backward(
        dy, x, weight.shape, *statistics, weight, weight, [True] * 3
    )


def compute_max_pool_gradient(x: Tensor, y: Tensor, dy: Tensor, *geometry: Any) -> Tensor:
    """Unlike in PyTorch's own gradient, every tied maximum of a window gets all of `dy`."""
    window, strides, (pad_h, pad_w) = geometry
    padded = F.pad(x, [pad_w, pad_w, pad_h, pad_h], value=torch.nan) if pad_h or pad_w else x
    dx, is_maximum = torch.zeros_like(padded), torch.empty_like(y)
    dy = dy.contiguous(memory_format=_get_format(y))
    for offsets in itertools.product(*map(range, window)):
        axes = zip(offsets, y.shape[2:], strides)
        key = (..., *(slice(i, i + (count - 1) * step + 1, step) for i, count, step in axes))
        dx[key].addcmul_(torch.eq(padded[key], y, out=is_maximum), dy)
    return dx[..., pad_h : pad_h + x.shape[2], pad_w : pad_w + x.shape[3]]


def add_to_slice(x: Tensor, value: Tensor, key: tuple[Any, ...]) -> Tensor:
    memory_format = _get_format(value) if x.ndim == 4 else torch.contiguous_format
    result = x.clone(memory_format=memory_format)
    part = result[key]
    (part if part.ndim else part[None]).add_(value)
    return result


def add_product(x: Tensor, y: Tensor, addend: Tensor) -> Tensor:
    """`x * y + addend`. A weight takes the memory format of its gradient in its first update."""
    if addend.ndim == 4 and _get_format(x) == torch.channels_last:
        addend = addend.contiguous(memory_format=torch.channels_last)
    return torch.addcmul(addend, x, y)


def sum_to_shape(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x.sum_to_size([1] * (x.ndim - len(shape)) + list(shape)).reshape(tuple(shape))
