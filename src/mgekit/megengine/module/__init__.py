"""`megengine.module`: the layers."""

# ruff: noqa: F401
from mgekit.megengine.module import init, qat, quantized
from mgekit.megengine.module.conv import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvRelu2d,
    ConvTranspose2d,
    ConvTranspose3d,
    ConvTransposeRelu2d,
    DeformableConv2d,
    LocalConv2d,
    RegionRestrictedConv,
    _ConvNd,
)
from mgekit.megengine.module.function_wrappers import (
    GELU,
    AdaptiveAvgPool2d,
    AdaptiveMaxPool2d,
    AvgPool2d,
    Concat,
    DeformablePSROIPooling,
    DequantStub,
    Dropout,
    Elemwise,
    Identity,
    LeakyReLU,
    MaxPool2d,
    Pad,
    PixelShuffle,
    PReLU,
    QuantStub,
    ReLU,
    Sigmoid,
    SiLU,
    SlidingWindow,
    SlidingWindowTranspose,
    Softmax,
)
from mgekit.megengine.module.fused import (
    ConvBn2d,
    ConvBnRelu2d,
    ConvTransposeBn2d,
    ConvTransposeBnRelu2d,
    LinearBn1d,
    LinearBnRelu1d,
)
from mgekit.megengine.module.linear import (
    BatchMatMulActivation,
    Embedding,
    Linear,
    LinearRelu,
    MultiHeadAttention,
)
from mgekit.megengine.module.module import Module
from mgekit.megengine.module.normalization import (
    BatchNorm1d,
    BatchNorm2d,
    GeneralNorm,
    GroupNorm,
    InstanceNorm,
    LayerNorm,
    LocalResponseNorm,
    SyncBatchNorm,
    _BatchNorm,
)
from mgekit.megengine.module.rnn import LSTM, RNN, LSTMCell, RNNCell
from mgekit.megengine.module.sequential import Sequential
