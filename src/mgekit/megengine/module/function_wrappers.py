"""The layers that call one function of `functional` with their stored arguments."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mgekit.megengine import functional as F
from mgekit.megengine.functional.convolution import SpatialArgument
from mgekit.megengine.module.module import Module
from mgekit.megengine.tensor import Parameter, Tensor


class ReLU(Module):
    """`max(x, 0)`."""

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x)


class Sigmoid(Module):
    """`1 / (1 + exp(-x))`."""

    def forward(self, inputs: Tensor) -> Tensor:
        return F.sigmoid(inputs)


class SiLU(Module):
    """`x * sigmoid(x)`."""

    def forward(self, inputs: Tensor) -> Tensor:
        return F.silu(inputs)


class GELU(Module):
    """`x` times the normal distribution's cumulative probability at `x`."""

    def forward(self, inputs: Tensor) -> Tensor:
        return F.gelu(inputs)


class LeakyReLU(Module):
    """ReLU with a fixed slope below zero."""

    def __init__(self, negative_slope: float = 0.01, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.negative_slope = negative_slope

    def forward(self, inputs: Tensor) -> Tensor:
        return F.leaky_relu(inputs, self.negative_slope)


class PReLU(Module):
    """ReLU with a learnt slope below zero: one, or one for each channel of an image."""

    def __init__(self, num_parameters: int = 1, init: float = 0.25, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_parameters = num_parameters
        shape = (1, num_parameters, 1, 1) if num_parameters > 1 else (1,)
        self.weight = Parameter(np.full(shape, init, np.float32))

    def forward(self, inputs: Tensor) -> Tensor:
        return F.prelu(inputs, self.weight)


class Softmax(Module):
    """`functional.softmax` along an axis."""

    def __init__(self, axis: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.axis = axis

    def forward(self, inputs: Tensor) -> Tensor:
        return F.softmax(inputs, self.axis)


class Identity(Module):
    """Returns a copy of its input."""

    def forward(self, x: Tensor) -> Tensor:
        return F.copy(x)


class Dropout(Module):
    """Zeroes elements at random while training, and otherwise does nothing."""

    def __init__(self, drop_prob: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.drop_prob = drop_prob

    def forward(self, inputs: Tensor) -> Tensor:
        return F.dropout(inputs, self.drop_prob, self.training)


class Elemwise(Module):
    """An element-wise mode, such as "add" or "fuse_add_relu", as a layer that can be quantized."""

    def __init__(self, method: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.method = method

    def forward(self, *inps: Tensor) -> Tensor:
        return F.elemwise._elwise(*inps, mode=self.method)


class Concat(Module):
    """`functional.concat`, as a layer that can be quantized."""

    def forward(self, inps: Sequence[Tensor], axis: int = 0) -> Tensor:
        return F.concat(inps, axis)


class QuantStub(Module):
    """Marks where quantization starts. In a float model it does nothing."""

    def forward(self, inp: Tensor) -> Tensor:
        return inp


class DequantStub(Module):
    """Marks where quantization ends. In a float model it does nothing."""

    def forward(self, inp: Tensor) -> Tensor:
        return inp


class Pad(Module):
    """`functional.pad` by fixed widths."""

    def __init__(self, pad_width: Any, mode: str = "constant", constant_val: float = 0.0) -> None:
        super().__init__()
        self.pad_width, self.mode, self.pad_val = pad_width, mode, constant_val

    def forward(self, src: Tensor) -> Tensor:
        return F.pad(src, self.pad_width, self.mode, self.pad_val)


class PixelShuffle(Module):
    """Moves channels into blocks of pixels."""

    def __init__(self, upscale_factor: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.upscale_factor = upscale_factor

    def forward(self, x: Tensor) -> Tensor:
        return F.pixel_shuffle(x, self.upscale_factor)


class _PoolNd(Module):
    """The stride defaults to the size of the window."""

    def __init__(
        self,
        kernel_size: SpatialArgument,
        stride: SpatialArgument | None = None,
        padding: SpatialArgument = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.kernel_size, self.stride, self.padding = kernel_size, stride or kernel_size, padding


class MaxPool2d(_PoolNd):
    """The largest value of each window."""

    def forward(self, inp: Tensor) -> Tensor:
        return F.max_pool2d(inp, self.kernel_size, self.stride, self.padding)


class AvgPool2d(_PoolNd):
    """The mean of each window."""

    mode = "average_count_exclude_padding"  # old releases saved none

    def __init__(
        self,
        kernel_size: SpatialArgument,
        stride: SpatialArgument | None = None,
        padding: SpatialArgument = 0,
        mode: str = "average_count_exclude_padding",
        **kwargs: Any,
    ) -> None:
        super().__init__(kernel_size, stride, padding, **kwargs)
        self.mode = mode

    def forward(self, inp: Tensor) -> Tensor:
        return F.avg_pool2d(inp, self.kernel_size, self.stride, self.padding, self.mode)


class _AdaptivePoolNd(Module):
    """`oshp` is the height and width of the result."""

    def __init__(self, oshp: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.oshp = oshp


class AdaptiveMaxPool2d(_AdaptivePoolNd):
    """Max pooling to a given size."""

    def forward(self, inp: Tensor) -> Tensor:
        return F.adaptive_max_pool2d(inp, self.oshp)


class AdaptiveAvgPool2d(_AdaptivePoolNd):
    """Average pooling to a given size."""

    def forward(self, inp: Tensor) -> Tensor:
        return F.adaptive_avg_pool2d(inp, self.oshp)


class DeformablePSROIPooling(Module):
    """Averages the bins of regions, after `trans` has moved them."""

    def __init__(
        self,
        no_trans: bool,
        part_size: int,
        pooled_h: int,
        pooled_w: int,
        sample_per_part: int,
        spatial_scale: float,
        trans_std: float = 0.1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.no_trans, self.part_size, self.sample_per_part = no_trans, part_size, sample_per_part
        self.pooled_h, self.pooled_w = pooled_h, pooled_w
        self.spatial_scale, self.trans_std = spatial_scale, trans_std

    def forward(self, inp: Tensor, rois: Tensor, trans: Tensor) -> Tensor:
        bins = self.part_size, self.pooled_h, self.pooled_w, self.sample_per_part
        scales = self.spatial_scale, self.trans_std
        return F.deformable_psroi_pooling(inp, rois, trans, self.no_trans, *bins, *scales)


class SlidingWindow(Module):
    """Extracts sliding windows from an image."""

    def __init__(
        self,
        kernel_size: SpatialArgument,
        padding: SpatialArgument = 0,
        stride: SpatialArgument = 1,
        dilation: SpatialArgument = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.kernel_size, self.padding = kernel_size, padding
        self.stride, self.dilation = stride, dilation

    def forward(self, inp: Tensor) -> Tensor:
        return F.sliding_window(inp, self.kernel_size, self.padding, self.stride, self.dilation)


class SlidingWindowTranspose(Module):
    """Sums windows into an image."""

    def __init__(
        self,
        output_size: SpatialArgument,
        kernel_size: SpatialArgument,
        padding: SpatialArgument = 0,
        stride: SpatialArgument = 1,
        dilation: SpatialArgument = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.output_size, self.kernel_size, self.padding = output_size, kernel_size, padding
        self.stride, self.dilation = stride, dilation

    def forward(self, inp: Tensor) -> Tensor:
        window = self.kernel_size, self.padding, self.stride, self.dilation
        return F.sliding_window_transpose(inp, self.output_size, *window)
