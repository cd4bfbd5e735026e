"""The integer layers. `from_qat_module` converts a QAT layer to one."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from mgekit import params
from mgekit.errors import UnsupportedError
from mgekit.megengine import functional as F
from mgekit.megengine.argument_errors import require
from mgekit.megengine.core.tensor.dtype import qint32
from mgekit.megengine.functional.convolution import SpatialArgument
from mgekit.megengine.functional.operator_helpers import apply_raw_operator
from mgekit.megengine.lazy.operands import to_var
from mgekit.megengine.module import conv, linear, qat
from mgekit.megengine.module.module import Module
from mgekit.megengine.tensor import Parameter, Tensor

__all__ = ["QuantizedModule", *(name for name in qat.__all__ if name != "QATModule")]


class QuantizedModule(Module):
    """A layer whose result has the quantized `output_dtype`."""

    output_dtype: Any
    _nonlinear_mode = "identity"

    def __init__(self, dtype: Any = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.output_dtype = dtype

    @classmethod
    def from_qat_module(cls, qat_module: Any) -> Self:
        """Create the integer layer with the learned weights and scales of `qat_module`."""
        layer = cls.__new__(cls)
        QuantizedModule.__init__(layer, qat_module.get_activation_dtype(), name=qat_module.name)
        layer._copy_qat_state(qat_module)
        return layer

    def _copy_qat_state(self, qat_module: Any) -> None:
        """Copy the subclass's own attributes from `qat_module`."""

    def __repr__(self) -> str:
        return "Quantized." + super().__repr__()


class _QuantizedWeightedLayer(QuantizedModule):
    """The weight is quantized. The bias is a float, since its scale depends on the input's."""

    weight: Any = None
    bias: Any = None

    def _copy_qat_state(self, qat_module: Any) -> None:
        if isinstance(qat_module, qat._FoldedBatchNormLayer):
            layer = getattr(qat_module, qat_module._layer_name)
            weight, bias = qat_module.fold_weight_bias(
                qat_module.bn.running_mean, qat_module.bn.running_var
            )
        else:
            layer, weight, bias = qat_module, qat_module.weight, qat_module.bias
        for name, value in qat.get_layer_attributes(layer).items():
            if not isinstance(value, Module):
                setattr(self, name, value)
        dtype = qat_module.get_weight_dtype()
        require(
            dtype is not None,
            f"the QAT {type(qat_module).__name__} must have a weight observer or fake quantizer to "
            "provide the weight's scale, but it has neither",
        )
        self.weight = Parameter(weight.astype(dtype).numpy())
        self.bias = None if bias is None else Parameter(bias.numpy())

    def _quantize_bias(self, inp: Tensor) -> Any:
        """Quantize the bias to int32, with the scale of `inp` times the scale of the weight."""
        scales = to_var(inp).dtype.scale, to_var(self.weight).dtype.scale
        if scales[0] is None or scales[1] is None:
            raise UnsupportedError(
                f"the input and the weight of a quantized {type(self).__name__} must have "
                f"quantized dtypes, got {to_var(inp).dtype} and {to_var(self.weight).dtype}"
            )
        return None if self.bias is None else self.bias.astype(qint32(scales[0] * scales[1]))


class Conv2d(conv.Conv2d, _QuantizedWeightedLayer):
    """`module.Conv2d` in integers. It always has a bias."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: SpatialArgument,
        stride: SpatialArgument = 1,
        padding: SpatialArgument = 0,
        dilation: SpatialArgument = 1,
        groups: int = 1,
        conv_mode: str = "cross_correlation",
        compute_mode: str = "default",
        dtype: Any = None,
        padding_mode: str = "zeros",
        **kwargs: Any,
    ) -> None:
        conv_args = in_channels, out_channels, kernel_size, stride, padding, dilation
        super().__init__(
            *conv_args, groups, True, conv_mode, compute_mode, padding_mode, dtype=dtype
        )

    def _copy_qat_state(self, qat_module: Any) -> None:
        super()._copy_qat_state(qat_module)
        if self.bias is None:
            self.bias = Parameter(np.zeros(self._infer_bias_shape(), np.float32))

    def forward(self, inp: Tensor) -> Tensor:
        padded, padding = self._pad_input(inp)
        operands = padded, self.weight, self._quantize_bias(inp), self.output_dtype
        window = self.stride, padding, self.dilation, self.groups
        modes = self._nonlinear_mode, self.conv_mode, self.compute_mode
        return F.quantized.conv_bias_activation(*operands, *window, *modes)


class ConvTranspose2d(conv.ConvTranspose2d, _QuantizedWeightedLayer):
    """`module.ConvTranspose2d` in integers. MegEngine supports neither a bias nor a ReLU in it."""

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
        dtype: Any = None,
        **kwargs: Any,
    ) -> None:
        conv_args = (
            in_channels,
            out_channels,
            kernel_size,
            stride,
            padding,
            output_padding,
            dilation,
        )
        super().__init__(*conv_args, groups, bias, conv_mode, compute_mode, dtype=dtype)

    def forward(self, inp: Tensor) -> Tensor:
        if self._nonlinear_mode != "identity":
            raise UnsupportedError(
                f"as in MegEngine, a quantized {type(self).__name__} cannot run: the quantized "
                "conv_transpose2d does not support a ReLU"
            )
        operands = inp, self.weight, self._quantize_bias(inp), self.output_dtype
        options = self.stride, self.padding, self.output_padding, self.dilation, self.groups
        return F.quantized.conv_transpose2d(*operands, *options, self.conv_mode, self.compute_mode)


class Linear(_QuantizedWeightedLayer):
    """`module.Linear` in integers."""

    def forward(self, inp: Tensor) -> Tensor:
        y = F.linear(inp, self.weight, self._quantize_bias(inp))
        y = y if self.output_dtype is None else y.astype(self.output_dtype)
        if self._nonlinear_mode == "identity":
            return y
        return apply_raw_operator(
            "ElemwiseMultiType", [y], params.ElemwiseMultiType("QRELU"), dtype=y.dtype
        )


class BatchMatMulActivation(linear.BatchMatMulActivation, _QuantizedWeightedLayer):
    """`module.BatchMatMulActivation` in integers, as a convolution with a window of one pixel."""

    def __init__(
        self,
        batch: int,
        in_features: int,
        out_features: int,
        bias: bool = True,
        nonlinear_mode: str = "identity",
        dtype: Any = None,
        **kwargs: Any,
    ) -> None:
        # MegEngine does not forward `nonlinear_mode` to the base class.
        super().__init__(batch, in_features, out_features, bias, dtype=dtype, **kwargs)

    def _copy_qat_state(self, qat_module: Any) -> None:
        super()._copy_qat_state(qat_module)
        bias = np.zeros(self.out_features, np.float32) if self.bias is None else self.bias.numpy()
        self.weight = Parameter(self.weight.numpy()[..., None, None])
        self.bias, self.nonlinear_mode = Parameter(bias.reshape(1, -1, 1, 1)), "identity"

    def forward(self, inp: Tensor) -> Tensor:
        operands = F.expand_dims(inp, -1), self.weight, self._quantize_bias(inp), self.output_dtype
        y = F.quantized.batch_conv_bias_activation(*operands, nonlinear_mode=self.nonlinear_mode)
        return F.squeeze(y, -1)


class Elemwise(QuantizedModule):
    """`module.Elemwise` in integers."""

    def __init__(self, method: str, dtype: Any = None, **kwargs: Any) -> None:
        super().__init__(dtype, **kwargs)
        self.method = "q" + method

    def _copy_qat_state(self, qat_module: Any) -> None:
        self.method = "q" + qat_module.method

    def forward(self, *inps: Tensor) -> Tensor:
        param = params.ElemwiseMultiType(self.method.upper())
        return apply_raw_operator("ElemwiseMultiType", inps, param, dtype=self.output_dtype)


class Concat(QuantizedModule):
    """Converts its inputs to `output_dtype`, and concatenates them."""

    def forward(self, inps: Sequence[Tensor], axis: int = 0) -> Tensor:
        return F.concat([x.astype(self.output_dtype) for x in inps], axis)


class QuantStub(QuantizedModule):
    """Converts floats to its quantized dtype."""

    def forward(self, inp: Tensor) -> Tensor:
        return inp.astype(self.output_dtype)


class DequantStub(QuantizedModule):
    """Converts a quantized tensor to float32."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name=name)

    def forward(self, inp: Tensor) -> Tensor:
        return inp.astype("float32")


class ConvRelu2d(Conv2d):
    """`Conv2d`, then ReLU."""

    _nonlinear_mode = "relu"


class ConvBn2d(Conv2d):
    """`Conv2d` with a BatchNorm folded in."""


class ConvBnRelu2d(Conv2d):
    """`Conv2d` with a BatchNorm folded in, then ReLU."""

    _nonlinear_mode = "relu"


class ConvTransposeRelu2d(ConvTranspose2d):
    """`ConvTranspose2d`, then ReLU."""

    _nonlinear_mode = "relu"


class ConvTransposeBn2d(ConvTranspose2d):
    """`ConvTranspose2d` with a BatchNorm folded in."""


class ConvTransposeBnRelu2d(ConvTranspose2d):
    """`ConvTranspose2d` with a BatchNorm folded in, then ReLU."""

    _nonlinear_mode = "relu"


class LinearRelu(Linear):
    """`Linear`, then ReLU."""

    _nonlinear_mode = "relu"


class LinearBn1d(Linear):
    """`Linear` with a BatchNorm folded in."""


class LinearBnRelu1d(Linear):
    """`Linear` with a BatchNorm folded in, then ReLU."""

    _nonlinear_mode = "relu"
