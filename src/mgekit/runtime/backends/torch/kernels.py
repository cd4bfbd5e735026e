"""The functions that generated code calls where a session needs more than exported source does.

They keep float32 in full precision whatever PyTorch's global flags are, and they never pass an
unchecked index to a kernel, since a device-side assert would destroy the CUDA context.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mgekit.runtime.backends.protocol import FailedCheckError

#: Accepts a boolean tensor, all of which must be true. It may defer the check.
type Require = Callable[[Tensor], None]


def _is_reduced_precision(x: Tensor, operator: str) -> bool:
    """Whether a global flag lets "conv" or "matmul" round `x` to TF32 or bfloat16."""
    if x.dtype != torch.float32 or not (x.is_cuda or x.is_cpu):
        return False
    gpu_library = torch.backends.cuda if operator == "matmul" else torch.backends.cudnn
    library = gpu_library if x.is_cuda else torch.backends.mkldnn
    return getattr(library, operator).fp32_precision in ("tf32", "bf16")


def _call_in_float64(function: Callable[..., Any], *arguments: Any) -> Any:
    """The only way around a flag that an operator has no argument for."""

    def cast_tensors(value: Any, dtype: torch.dtype) -> Any:
        if isinstance(value, tuple):
            return tuple(cast_tensors(item, dtype) for item in value)
        return value.to(dtype) if isinstance(value, Tensor) else value

    return cast_tensors(function(*cast_tensors(arguments, torch.float64)), torch.float32)


def call_in_full_precision(function: Callable[..., Any], x: Tensor, *arguments: Any) -> Any:
    """Call a `function` that multiplies matrices."""
    if _is_reduced_precision(x, "matmul"):
        return _call_in_float64(function, x, *arguments)
    return function(x, *arguments)


def multiply_integer_matrices(a: Tensor, b: Tensor) -> Tensor:
    """CUDA has no integer matrix product. Products of 16-bit halves are exact in float64."""
    (a_low, a_high), (b_low, b_high) = (((x & 0xFFFF).double(), (x >> 16).double()) for x in (a, b))
    middle = (a_low @ b_high).long() + (a_high @ b_low).long()
    return ((a_low @ b_low).long() + (middle << 16)).to(a.dtype)


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    geometry: tuple[Any, ...],
    bound: float | None,
    algorithm: str,
) -> Tensor:
    """Compute `convolution(x, weight, bias) + residual`, and clamp it to [0, `bound`] if given.

    Args:
        x: The input.
        weight: The filters, whose memory format the result takes.
        bias: One term for each output channel.
        residual: A tensor with the shape of the result.
        geometry: The arguments of `torch.convolution` after `bias`.
        bound: The upper bound of a fused ReLU, which may be infinite.
        algorithm: "benchmark" to time cuDNN's algorithms, "heuristic", or "direct".
    """
    stride, padding, dilation, is_transposed, _, groups = geometry
    is_direct = algorithm == "direct"
    if (x.is_cpu and _is_reduced_precision(x, "conv")) or (
        is_direct and _is_reduced_precision(x, "matmul")
    ):
        return _call_in_float64(convolve, x, weight, bias, residual, geometry, bound, algorithm)
    can_fuse = not (is_transposed or is_direct) and _has_fused_kernel(x, groups)
    if bound and can_fuse and not _is_reduced_precision(x, "conv"):
        if residual is None:
            y = torch.cudnn_convolution_relu(x, weight, bias, stride, padding, dilation, groups)
        else:
            y = torch.cudnn_convolution_add_relu(
                x, weight, residual, 1, bias, stride, padding, dilation, groups
            )
        return y if bound == torch.inf else y.clamp_(max=bound)
    # Only this entry point has arguments for what are otherwise global flags.
    y = torch._convolution(
        x,
        weight,
        bias,
        *geometry,
        benchmark=algorithm == "benchmark",
        deterministic=False,
        cudnn_enabled=not is_direct,
        allow_tf32=False,
    )
    y = y if residual is None else y.add_(residual)
    return y.clamp_(0, bound) if bound else y


def compute_attention(
    query: Tensor, transposed_key: Tensor, value: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    """`softmax(query @ transposed_key * scale + mask) @ value`, for equal batch dimensions."""
    shape = (*query.shape[:-1], value.shape[-1])
    operands = [query, transposed_key.transpose(-1, -2), value]
    if query.ndim == 3:  # the fused kernels require rank 4
        operands = [x[None] for x in operands]
    if mask is None:
        return F.scaled_dot_product_attention(*operands, scale=scale).reshape(shape)
    # The kernels scale the mask, which must not overflow. They also return 0 for a row that is
    # all minus infinity, where softmax returns NaN.
    finite_mask = torch.atleast_2d(mask).clamp(min=torch.finfo(query.dtype).min / 2)
    y = F.scaled_dot_product_attention(*operands, finite_mask.to(query.dtype), scale=scale)
    return y.reshape(shape) + (mask.amax(-1, keepdim=True) * 0).to(y.dtype)


def check_index(require: Require, index: Tensor, dim: int) -> Tensor:
    """Require `index` to be in [-dim, dim), and return one that is in [0, dim) in any case."""
    if not dim and index.numel():
        raise FailedCheckError("an index refers to an axis of length 0")
    require((index >= -dim) & (index < dim))
    return index.long().remainder(max(dim, 1))


def check_divisor(require: Require, divisor: Tensor) -> Tensor:
    """Require an integer `divisor` to be nonzero, and return one that is in any case."""
    is_nonzero = divisor != 0
    require(is_nonzero)
    return divisor.where(is_nonzero, 1)


def gather_slices(x: Tensor, index: Tensor, axis: int) -> Tensor:
    """ONNX's Gather, which keeps an image channels-last. `index` is checked already."""
    axis %= x.ndim
    if x.ndim == 4 and axis == index.ndim == 1 and x.stride(1) == 1:
        pixels = x.permute(0, 2, 3, 1)  # `gather` is three times as fast as indexing on the CPU
        return pixels.gather(3, index.expand(*pixels.shape[:3], -1)).permute(0, 3, 1, 2)
    shape = (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])
    return x.index_select(axis, index.reshape(-1)).reshape(shape)


def gather_nd(x: Tensor, index: Tensor, require: Require) -> Tensor:
    # An index of rank 0 would be read on the host, so each one gets a leading axis.
    columns = index[None].unbind(-1)
    return x[tuple(map(functools.partial(check_index, require), columns, x.shape))][0]


def scatter_last(x: Tensor, axis: int, index: Tensor, values: Tensor) -> Tensor:
    """`torch.scatter`, in which the last of equal indices wins. `index` is checked already."""
    positions = torch.ones_like(index).cumsum(axis) - 1
    last = torch.zeros_like(x, dtype=torch.int64).scatter_reduce_(axis, index, positions, "amax")
    return x.scatter(axis, index, values.gather(axis, last.gather(axis, index)))


def check_rois(require: Require, rois: Tensor, batch_size: int) -> Tensor:
    """`check_index` for the image index in the first column of `rois`."""
    images = check_index(require, rois[:, :1].long(), batch_size)
    return torch.cat([images.to(rois.dtype), rois[:, 1:]], 1)


def sample_categories(logits: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """`torch.multinomial` would assert on the device that the probabilities are valid."""
    bounds = logits.float().softmax(-1).cumsum(-1)
    shape = (len(logits), count)
    draws = torch.rand(shape, generator=generator, dtype=bounds.dtype, device=bounds.device)
    categories = torch.searchsorted(bounds, draws * bounds[:, -1:], right=True)
    return categories.clamp_(max=logits.shape[-1] - 1).int()


def create_tensor(data: Any, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """`torch.tensor` for a few scalars, without the transfer that a CUDA graph cannot capture."""
    if device.type != "cuda":
        return torch.tensor(data, dtype=dtype, device=device)
    if not isinstance(data, Sequence):
        return torch.full((), data, dtype=dtype, device=device)
    parts = [torch.full((1,), item, dtype=dtype, device=device) for item in data]
    return torch.cat(parts) if parts else torch.empty(0, dtype=dtype, device=device)


def _has_fused_kernel(x: Tensor, groups: int) -> bool:
    """Return whether cuDNN can apply the bias and the activation inside a convolution of `x`.

    A grouped convolution is left to PyTorch, which has its own depthwise kernels.
    """
    if not (x.is_cuda and x.ndim == 4 and x.numel() and groups == 1):
        return False
    return bool(torch.version.cuda and torch.backends.cudnn.is_acceptable(x))
