"""The convolution layers."""

import math
from typing import Any

import numpy as np

from mgekit.megengine import functional as F
from mgekit.megengine.functional.convolution import SpatialArgument, to_spatial_tuple
from mgekit.megengine.module import init
from mgekit.megengine.module.module import Module
from mgekit.megengine.tensor import Parameter, Tensor


class WeightedLayer(Module):
    """A layer with a weight and an optional bias, which are initialized as in MegEngine."""

    weight: Any
    bias: Any

    compute_mode = "default"  # old releases saved their layers without it

    def _make_parameters(self, weight: tuple[int, ...], bias: tuple[int, ...] | None) -> None:
        self.weight = Parameter(np.zeros(weight, np.float32))
        self.bias = None if bias is None else Parameter(np.zeros(bias, np.float32))
        self.reset_parameters()

    def _get_fanin(self) -> int:
        raise NotImplementedError

    def reset_parameters(self) -> None:
        """Reinitialize the weight randomly, and set the bias to zero."""
        init.normal_(self.weight, 0.0, self._get_fanin() ** -0.5)
        if self.bias is not None:
            init.zeros_(self.bias)


class _ConvNd(WeightedLayer):
    _transposed = False
    # Old releases saved their layers without these.
    padding_mode = "zeros"
    output_padding: Any = 0

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any,
        padding: Any,
        output_padding: Any,
        dilation: Any,
        groups: int,
        bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if in_channels % groups or out_channels % groups:
            raise ValueError(
                f"in_channels and out_channels must be divisible by groups={groups}, got "
                f"{in_channels} and {out_channels}"
            )
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.stride, self.dilation = kernel_size, stride, dilation
        self.padding, self.output_padding = padding, output_padding
        self._make_parameters(
            self._infer_weight_shape(), self._infer_bias_shape() if bias else None
        )

    def _get_kernel_shape(self) -> tuple[int, ...]:
        return tuple(np.atleast_1d(self.kernel_size).tolist())

    def _get_fanin(self) -> int:
        channels = self.out_channels if self._transposed else self.in_channels
        return channels * math.prod(self._get_kernel_shape())

    def _infer_weight_shape(self) -> tuple[int, ...]:
        channels = (self.out_channels // self.groups, self.in_channels // self.groups)
        shape = (*(channels[::-1] if self._transposed else channels), *self._get_kernel_shape())
        return shape if self.groups == 1 else (self.groups, *shape)

    def _infer_bias_shape(self) -> tuple[int, ...]:
        return (1, self.out_channels) + (1,) * len(self._get_kernel_shape())

    def _pad_input(self, inp: Tensor) -> tuple[Tensor, Any]:
        """Apply `padding_mode` to `inp`. Also return the zero padding for the convolution."""
        if self.padding_mode == "zeros":
            return inp, self.padding
        widths = [(size, size) for size in to_spatial_tuple(self.padding, inp.ndim - 2)]
        return F.pad(inp, [(0, 0), (0, 0), *widths], self.padding_mode), 0

    def _module_info_string(self) -> str:
        options = [f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}"]
        for name, default in {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}.items():
            if np.any(np.not_equal(getattr(self, name), default)):
                options.append(f"{name}={getattr(self, name)}")
        return ", ".join(options + ["bias=False"] * (self.bias is None))


class Conv1d(_ConvNd):
    """A convolution over (N, C, L)."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int = 1,
        padding: int = 0,
        dilation: int = 1,
        groups: int = 1,
        bias: bool = True,
        conv_mode: str = "cross_correlation",
        compute_mode: str = "default",
        padding_mode: str = "zeros",
        **kwargs: Any,
    ) -> None:
        window = kernel_size, stride, padding, 0, dilation
        super().__init__(in_channels, out_channels, *window, groups, bias, **kwargs)
        self.conv_mode, self.compute_mode, self.padding_mode = conv_mode, compute_mode, padding_mode

    def calc_conv(self, inp: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """This layer's convolution, with another weight and bias."""
        inp, padding = self._pad_input(inp)
        window = self.stride, padding, self.dilation
        modes = self.conv_mode, self.compute_mode
        return F.conv1d(inp, weight, bias, *window, self.groups, *modes)

    def forward(self, inp: Tensor) -> Tensor:
        return self.calc_conv(inp, self.weight, self.bias)


class Conv2d(_ConvNd):
    """A convolution over (N, C, H, W)."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: SpatialArgument,
        stride: SpatialArgument = 1,
        padding: SpatialArgument = 0,
        dilation: SpatialArgument = 1,
        groups: int = 1,
        bias: bool = True,
        conv_mode: str = "cross_correlation",
        compute_mode: str = "default",
        padding_mode: str = "zeros",
        **kwargs: Any,
    ) -> None:
        window = (
            to_spatial_tuple(kernel_size),
            to_spatial_tuple(stride),
            to_spatial_tuple(padding),
            0,
            to_spatial_tuple(dilation),
        )
        super().__init__(in_channels, out_channels, *window, groups, bias, **kwargs)
        self.conv_mode, self.compute_mode, self.padding_mode = conv_mode, compute_mode, padding_mode

    def calc_conv(self, inp: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """This layer's convolution, with another weight and bias."""
        inp, padding = self._pad_input(inp)
        window = self.stride, padding, self.dilation
        modes = self.conv_mode, self.compute_mode
        return F.conv2d(inp, weight, bias, *window, self.groups, *modes)

    def forward(self, inp: Tensor) -> Tensor:
        return self.calc_conv(inp, self.weight, self.bias)


class ConvRelu2d(Conv2d):
    """`Conv2d`, then ReLU."""

    def forward(self, inp: Tensor) -> Tensor:
        return F.relu(super().forward(inp))


class Conv3d(_ConvNd):
    """A convolution over (N, C, D, H, W)."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: SpatialArgument,
        stride: SpatialArgument = 1,
        padding: SpatialArgument = 0,
        dilation: SpatialArgument = 1,
        groups: int = 1,
        bias: bool = True,
        conv_mode: str = "cross_correlation",
    ) -> None:
        window = (
            to_spatial_tuple(kernel_size, 3),
            to_spatial_tuple(stride, 3),
            to_spatial_tuple(padding, 3),
            0,
            to_spatial_tuple(dilation, 3),
        )
        super().__init__(in_channels, out_channels, *window, groups, bias)
        self.conv_mode = conv_mode

    def calc_conv(self, inp: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """This layer's convolution, with another weight and bias."""
        window = self.stride, self.padding, self.dilation
        return F.conv3d(inp, weight, bias, *window, self.groups, self.conv_mode)

    def forward(self, inp: Tensor) -> Tensor:
        return self.calc_conv(inp, self.weight, self.bias)


class ConvTranspose2d(_ConvNd):
    """The transpose of `Conv2d`."""

    _transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: SpatialArgument,
        stride: SpatialArgument = 1,
        padding: SpatialArgument = 0,
        output_padding: SpatialArgument = 0,
        dilation: SpatialArgument = 1,
        groups: int = 1,
        bias: bool = True,
        conv_mode: str = "cross_correlation",
        compute_mode: str = "default",
        **kwargs: Any,
    ) -> None:
        window = (
            to_spatial_tuple(kernel_size),
            to_spatial_tuple(stride),
            to_spatial_tuple(padding),
            to_spatial_tuple(output_padding),
        )
        super().__init__(
            in_channels, out_channels, *window, to_spatial_tuple(dilation), groups, bias, **kwargs
        )
        self.conv_mode, self.compute_mode = conv_mode, compute_mode

    def calc_conv_transpose2d(self, inp: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """This layer's transposed convolution, with another weight and bias."""
        window = self.stride, self.padding, self.output_padding, self.dilation
        modes = self.conv_mode, self.compute_mode
        return F.conv_transpose2d(inp, weight, bias, *window, self.groups, *modes)

    def forward(self, inp: Tensor) -> Tensor:
        return self.calc_conv_transpose2d(inp, self.weight, self.bias)


class ConvTransposeRelu2d(ConvTranspose2d):
    """`ConvTranspose2d`, then ReLU."""

    def forward(self, inp: Tensor) -> Tensor:
        return F.relu(super().forward(inp))


class ConvTranspose3d(_ConvNd):
    """The transpose of `Conv3d`."""

    _transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: SpatialArgument,
        stride: SpatialArgument = 1,
        padding: SpatialArgument = 0,
        output_padding: SpatialArgument = 0,
        dilation: SpatialArgument = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        window = (
            to_spatial_tuple(kernel_size, 3),
            to_spatial_tuple(stride, 3),
            to_spatial_tuple(padding, 3),
            output_padding,
        )
        super().__init__(
            in_channels, out_channels, *window, to_spatial_tuple(dilation, 3), groups, bias
        )

    def forward(self, inp: Tensor) -> Tensor:
        window = self.stride, self.padding, self.output_padding, self.dilation
        return F.conv_transpose3d(inp, self.weight, self.bias, *window, self.groups)


class LocalConv2d(Conv2d):
    """A convolution with a separate filter for each output position."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        input_height: int,
        input_width: int,
        kernel_size: SpatialArgument,
        stride: SpatialArgument = 1,
        padding: SpatialArgument = 0,
        dilation: SpatialArgument = 1,
        groups: int = 1,
        conv_mode: str = "cross_correlation",
        **kwargs: Any,
    ) -> None:
        self.input_height, self.input_width = input_height, input_width
        window = kernel_size, stride, padding, dilation
        super().__init__(in_channels, out_channels, *window, groups, False, conv_mode, **kwargs)

    def _infer_weight_shape(self) -> tuple[int, ...]:
        axes = zip(
            (self.input_height, self.input_width),
            self.padding,
            self._get_kernel_shape(),
            self.stride,
        )
        output_size = [(size + 2 * pad - window) // step + 1 for size, pad, window, step in axes]
        inputs, outputs = self.in_channels // self.groups, self.out_channels // self.groups
        return (self.groups, *output_size, inputs, *self._get_kernel_shape(), outputs)

    def forward(self, inp: Tensor) -> Tensor:
        window = self.stride, self.padding, self.dilation
        return F.local_conv2d(inp, self.weight, None, *window, self.conv_mode)


class DeformableConv2d(_ConvNd):
    """A convolution whose taps are moved by `offset` and scaled by `mask`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: SpatialArgument,
        stride: SpatialArgument = 1,
        padding: SpatialArgument = 0,
        dilation: SpatialArgument = 1,
        groups: int = 1,
        bias: bool = True,
        conv_mode: str = "cross_correlation",
        compute_mode: str = "default",
        **kwargs: Any,
    ) -> None:
        window = (
            to_spatial_tuple(kernel_size),
            to_spatial_tuple(stride),
            to_spatial_tuple(padding),
            0,
            to_spatial_tuple(dilation),
        )
        super().__init__(in_channels, out_channels, *window, groups, bias, **kwargs)
        self.conv_mode, self.compute_mode = conv_mode, compute_mode

    def calc_conv(
        self, inp: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor | None
    ) -> Tensor:
        """This layer's convolution, with another weight and bias."""
        options = self.stride, self.padding, self.dilation, self.groups, self.conv_mode
        return F.deformable_conv2d(inp, weight, offset, mask, bias, *options, self.compute_mode)

    def forward(self, inp: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        return self.calc_conv(inp, self.weight, offset, mask, self.bias)


class RegionRestrictedConv(_ConvNd):
    """A convolution in which an output pixel reads only the input pixels of its own region."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: SpatialArgument,
        groups: int = 1,
        bias: bool = True,
        stride: SpatialArgument = 1,
        padding: SpatialArgument = 0,
        dilation: SpatialArgument = 1,
        conv_mode: str = "cross_correlation",
        compute_mode: str = "default",
        padding_mode: str = "zeros",
        **kwargs: Any,
    ) -> None:
        window = (
            to_spatial_tuple(kernel_size),
            to_spatial_tuple(stride),
            to_spatial_tuple(padding),
            0,
            to_spatial_tuple(dilation),
        )
        super().__init__(in_channels, out_channels, *window, groups, bias, **kwargs)
        # MegEngine stores `padding_mode`, but always pads with zeros.
        self.conv_mode, self.compute_mode, self.padding_mode = conv_mode, compute_mode, padding_mode

    def _infer_weight_shape(self) -> tuple[int, ...]:
        return (self.groups, *super()._infer_weight_shape()[-4:])

    def forward(self, inp: Tensor, rin: Tensor, rout: Tensor) -> Tensor:
        options = self.stride, self.padding, self.dilation, self.groups, self.conv_mode
        return F.region_restricted_conv(
            inp, self.weight, rin, rout, self.bias, *options, self.compute_mode
        )
