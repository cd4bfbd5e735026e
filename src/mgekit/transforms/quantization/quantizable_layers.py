"""A common view of the quantizable layers: convolutions and matrix products."""

import math
from dataclasses import dataclass

import numpy as np

from mgekit import params
from mgekit.dtypes import FLOAT32, Array
from mgekit.graph.nodes import Operator, Var, apply
from mgekit.operators.conv.geometry import convert_param, get_geometry
from mgekit.operators.core.shape import dimshuffle, get_dim_vars, reshape
from mgekit.operators.core.tensors import create_shared_constant
from mgekit.transforms.passes import RewriteScope

QUANTIZABLE_TYPES = ("Convolution", "ConvBias", "Linear")
#: These also have weights or a similar cost, but always stay in floating point.
FLOAT_ONLY_TYPES = [
    "ConvolutionBackwardData",
    "Deconvolution",
    "Convolution3D",
    "Convolution3DBackwardData",
    "MatrixMul",
    "BatchedMatrixMul",
    "DeformableConvForward",
    "GroupLocal",
    "MultiHeadAttn",
    "LSTM",
    "LSTMCell",
    "RNN",
    "RNNCell",
    "Loop",
]


def find_unsupported_reason(op: Operator) -> str | None:
    """The reason why the layer `op` cannot be quantized, or None if it can."""
    if op.type not in QUANTIZABLE_TYPES:
        return "it has no constant weights" if "MatrixMul" in op.type else "it has no int8 form"
    x, *weights = op.inputs
    if x.dtype != FLOAT32:
        return f"it computes in {x.dtype.name}"
    if x.shape is None or not all(w.value is not None for w in weights):
        return "it has no constant weights" if x.shape else "the rank of its input is not known"
    if not all(np.isfinite(get_constant_value(w)).all() for w in weights):
        return "its weights are not finite"
    if not get_constant_value(weights[0]).size:
        return "its weights are empty"
    return None


def get_constant_value(constant: Var) -> Array:
    assert constant.value is not None
    return constant.value


@dataclass(frozen=True)
class QuantizableLayer:
    """A quantizable float operator. A matrix product is viewed as a 1x1 convolution."""

    op: Operator

    @property
    def weight(self) -> Array:
        """The weight, with the axes groups, output channels, input channels, height and width."""
        w = get_constant_value(self.op.inputs[1])
        if self.op.type == "Linear":
            return (w if self.op.param.transposeB else w.T)[None, :, :, None, None]
        return w if w.ndim == 5 else w[None]

    @property
    def bias(self) -> Array:
        """The bias, with one value for each output channel."""
        if len(self.op.inputs) > 2:
            return get_constant_value(self.op.inputs[2]).ravel()
        return np.zeros(self.weight.shape[0] * self.weight.shape[1], np.float32)

    def to_weight_layout(self, array: Array) -> Array:
        """Convert an array from the layout of `self.weight` to that of the operator's weight."""
        if self.op.type != "Linear":
            return array if self.op.inputs[1].ndim == 5 else array[0]
        matrix = array[0, :, :, 0, 0]
        return np.ascontiguousarray(matrix if self.op.param.transposeB else matrix.T)

    def to_bias_layout(self, bias: Array) -> Array:
        return bias if self.op.type == "Linear" else bias.reshape(1, -1, 1, 1)

    def build_float_layer(self, x: Var, weight: Var, bias: Array) -> Var:
        """Build this layer with other operands. `weight` has the operator's layout."""
        constant = create_shared_constant(self.to_bias_layout(bias), FLOAT32)
        if self.op.type == "Linear":
            return apply("MatrixMul", [x, weight], self.op.param) + constant
        param = convert_param(self.op.param, params.ConvBias)
        return apply("ConvBias", [x, weight, constant], param)

    def draw_windows(self, x: Array, max_count: int, random: np.random.Generator) -> Array:
        """Draw windows of `x` without replacement. The axes are group, weight index and window."""
        group_count, _, *filter_shape = self.weight.shape
        x, (rows, columns) = self._locate_windows(x)
        batch_size, channel_count, height, width = x.shape
        grid = batch_size, rows.shape[1], columns.shape[1]
        count = min(math.prod(grid), max_count)
        drawn = np.sort(random.choice(math.prod(grid), count, replace=False))
        images, output_rows, output_columns = np.unravel_index(drawn, grid)
        rows, columns = rows[:, None, output_rows], columns[:, output_columns]
        planes = x.swapaxes(0, 1).reshape(channel_count, batch_size * height * width)
        windows = planes.take((images * height + rows) * width + columns, axis=1, mode="clip")
        is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        if not is_inside.all():
            windows *= is_inside.astype(x.dtype)
        return windows.reshape(group_count, math.prod(filter_shape), count)

    def compute_window_sums(self, x: Array) -> tuple[Array, int]:
        """The sum of `x` for each channel and kernel offset, and the number of windows."""
        if self.op.type == "Linear":
            return x.sum(0, np.float64)[:, None, None], len(x)
        x, (rows, columns) = self._locate_windows(x)
        row_mask, column_mask = map(_create_window_mask, (rows, columns), x.shape[2:])
        sums = (row_mask @ x).sum(0) @ column_mask.T
        return sums.astype(np.float64), len(x) * rows.shape[1] * columns.shape[1]

    def _locate_windows(self, x: Array) -> tuple[Array, list[Array]]:
        """Return `x` as NCHW images, and the indices that the windows read on each spatial axis.

        Their axes are the kernel offset and the window. An index into the padding is out of range.
        """
        if self.op.type == "Linear":
            return x[:, :, None, None], [np.zeros((1, 1), np.intp)] * 2
        geometry = get_geometry(self.op.param, self.op.inputs[1])
        axes = zip(
            x.shape[2:], self.weight.shape[3:], geometry.strides, geometry.pads, geometry.dilations
        )
        return x, [
            np.arange(window)[:, None] * dilation
            + np.arange(-pad, dim + pad - (window - 1) * dilation, stride)
            for dim, window, stride, pad, dilation in axes
        ]


def _create_window_mask(indices: Array, dim: int) -> Array:
    """For each kernel offset, a mask of the `dim` pixels that are among its `indices`."""
    mask = np.zeros((len(indices), dim + 2), np.float32)
    np.put_along_axis(mask, np.clip(indices + 1, 0, dim + 1), 1, axis=1)
    return np.ascontiguousarray(mask[:, 1:-1])


def convert_deconvolution_to_convolution(
    op: Operator, scope: RewriteScope | None = None
) -> Var | None:
    """Rewrite a transposed convolution as a convolution followed by a pixel shuffle.

    Neither MegEngine nor ONNX Runtime has a fast int8 kernel for a transposed convolution.
    """
    x, w, *bias = op.inputs if op.type == "Deconvolution" else op.inputs[::-1]
    if op.type != "Deconvolution" and bias:
        return None  # a third input specifies the output shape
    geometry = get_geometry(op.param, w)
    if not geometry.is_canonical or geometry.grouped or max(geometry.dilations) > 1:
        return None
    if x.dtype.name not in ("float32", "qint8") or w.value is None:
        return None
    (depth, channels, *window), (stride_h, stride_w) = w.value.shape, geometry.strides
    taps = [-(-dim // stride) for dim, stride in zip(window, geometry.strides)]
    extra = [n * stride - dim for n, stride, dim in zip(taps, geometry.strides, window)]
    weight = np.pad(w.value, [(0, 0), (0, 0), (0, extra[0]), (0, extra[1])])
    weight = weight.reshape(depth, channels, taps[0], stride_h, taps[1], stride_w)[
        :, :, ::-1, :, ::-1
    ]
    weight = weight.transpose(3, 5, 1, 0, 2, 4).reshape(-1, depth, *taps)
    biases = [
        np.tile(get_constant_value(b), stride_h * stride_w).reshape(1, -1, 1, 1) for b in bias
    ]
    constants = [
        create_shared_constant(np.ascontiguousarray(c), w.dtype) for c in (weight, *biases)
    ]
    param = params.ConvBias(pad_h=taps[0] - 1, pad_w=taps[1] - 1)
    y = apply("ConvBias", [x, *constants], param, dtype=op.config.output_dtype)
    batch, _, height, width = get_dim_vars(y)
    y = dimshuffle(
        reshape(y, [batch, stride_h, stride_w, channels, height, width]), [0, 3, 4, 1, 5, 2]
    )
    y = reshape(y, [batch, channels, height * stride_h, width * stride_w])
    crops = [
        slice(pad or None, -(pad + extra_padding) or None)
        for pad, extra_padding in zip(geometry.pads, extra)
    ]
    return y[:, :, crops[0], crops[1]] if any((*geometry.pads, *extra)) else y
