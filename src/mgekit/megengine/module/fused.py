"""Layers that combine a convolution or a `Linear` with a BatchNorm, to be quantized together."""

from typing import Any

import numpy as np

from mgekit.megengine import functional as F
from mgekit.megengine.functional.convolution import SpatialArgument
from mgekit.megengine.module.conv import Conv2d, ConvTranspose2d
from mgekit.megengine.module.linear import Linear
from mgekit.megengine.module.module import Module
from mgekit.megengine.module.normalization import BatchNorm1d, BatchNorm2d
from mgekit.megengine.tensor import Parameter, Tensor


class FusedBatchNormLayer(Module):
    """A layer, followed by a BatchNorm and optionally a ReLU."""

    _layer_name: str
    _has_relu = False
    bn: Any

    def forward(self, inp: Tensor) -> Tensor:
        y = self.bn(getattr(self, self._layer_name)(inp))
        return F.relu(y) if self._has_relu else y


class _ConvBnActivation2d(FusedBatchNormLayer):
    _layer_name = "conv"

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
        eps: float = 1e-5,
        momentum: float = 0.9,
        affine: bool = True,
        track_running_stats: bool = True,
        padding_mode: str = "zeros",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        conv_args = in_channels, out_channels, kernel_size, stride, padding, dilation
        self.conv = Conv2d(*conv_args, groups, bias, conv_mode, compute_mode, padding_mode)
        self.bn = BatchNorm2d(out_channels, eps, momentum, affine, track_running_stats)


class _ConvTransposeBnActivation2d(FusedBatchNormLayer):
    _layer_name = "conv_transpose2d"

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
        eps: float = 1e-5,
        momentum: float = 0.9,
        affine: bool = True,
        track_running_stats: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        conv_args = (
            in_channels,
            out_channels,
            kernel_size,
            stride,
            padding,
            output_padding,
            dilation,
        )
        self.conv_transpose2d = ConvTranspose2d(*conv_args, groups, bias, conv_mode, compute_mode)
        self.bn = BatchNorm2d(out_channels, eps, momentum, affine, track_running_stats)


class _LinearBnActivation1d(FusedBatchNormLayer):
    _layer_name = "linear"

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        compute_mode: str = "default",
        eps: float = 1e-5,
        momentum: float = 0.9,
        affine: bool = True,
        track_running_stats: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.in_features, self.out_features = in_features, out_features
        # This second bias is never read, but MegEngine's checkpoints contain it.
        self.bias = Parameter(np.zeros(out_features, np.float32)) if bias else None
        self.linear = Linear(in_features, out_features, bias, compute_mode)
        self.bn = BatchNorm1d(out_features, eps, momentum, affine, track_running_stats)


class ConvBn2d(_ConvBnActivation2d):
    """`Conv2d`, then `BatchNorm2d`."""


class ConvBnRelu2d(_ConvBnActivation2d):
    """`Conv2d`, `BatchNorm2d`, then ReLU."""

    _has_relu = True


class ConvTransposeBn2d(_ConvTransposeBnActivation2d):
    """`ConvTranspose2d`, then `BatchNorm2d`."""


class ConvTransposeBnRelu2d(_ConvTransposeBnActivation2d):
    """`ConvTranspose2d`, `BatchNorm2d`, then ReLU."""

    _has_relu = True


class LinearBn1d(_LinearBnActivation1d):
    """`Linear`, then `BatchNorm1d`."""


class LinearBnRelu1d(_LinearBnActivation1d):
    """`Linear`, `BatchNorm1d`, then ReLU."""

    _has_relu = True
