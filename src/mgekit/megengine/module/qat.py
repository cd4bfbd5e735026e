"""The layers of quantization-aware training, which simulate integer layers in floats."""

from collections.abc import Sequence
from typing import Any, Self

from mgekit.megengine import functional as F
from mgekit.megengine.functional.fake_quantization import fake_quant_bias
from mgekit.megengine.module import conv, function_wrappers, fused, linear
from mgekit.megengine.module.module import Module
from mgekit.megengine.tensor import Tensor

__all__ = [
    "BatchMatMulActivation", "Concat", "Conv2d", "ConvBn2d", "ConvBnRelu2d", "ConvRelu2d",
    "ConvTranspose2d", "ConvTransposeBn2d", "ConvTransposeBnRelu2d", "ConvTransposeRelu2d",
    "DequantStub", "Elemwise", "Linear", "LinearBn1d", "LinearBnRelu1d", "LinearRelu", "QATModule",
    "QuantStub",
]  # fmt: skip


def get_layer_attributes(layer: Module) -> dict[str, Any]:
    """Return the attributes of `layer`, except those that every module has, such as hooks."""
    return {name: value for name, value in vars(layer).items() if not hasattr(Module, name)}


class QATModule(Module):
    """A layer with an observer and a fake quantizer each for its weight and its activation.

    Any of the four may be None.
    """

    with_weight = True
    with_act = True

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.weight_observer: Any = None
        self.act_observer: Any = None
        self.weight_fake_quant: Any = None
        self.act_fake_quant: Any = None

    @classmethod
    def from_float_module(cls, float_module: Module) -> Self:
        """Create the QAT layer that shares the attributes and weights of `float_module`."""
        layer = cls.__new__(cls)
        QATModule.__init__(layer, name=float_module.name)
        vars(layer).update(get_layer_attributes(float_module))
        return layer

    def _get_quantizer_names(self, role: str) -> list[str]:
        return [f"weight_{role}"] * self.with_weight + [f"act_{role}"] * self.with_act

    def set_qconfig(self, qconfig: Any) -> None:
        """Create new observers and fake quantizers from `qconfig`."""
        for name in self._get_quantizer_names("observer") + self._get_quantizer_names("fake_quant"):
            factory = getattr(qconfig, name)
            setattr(self, name, factory and factory())

    def _set_enabled(self, role: str, enable: bool) -> None:
        for name in self._get_quantizer_names(role):
            if (quantizer := getattr(self, name)) is not None:
                (quantizer.enable if enable else quantizer.disable)()

    def set_fake_quant(self, enable: bool) -> None:
        """Enable or disable the fake quantizers."""
        self._set_enabled("fake_quant", enable)

    def set_observer(self, enable: bool) -> None:
        """Enable or disable the observers."""
        self._set_enabled("observer", enable)

    def _apply_fakequant_with_observer(
        self, target: Tensor, fake_quant: Any, observer: Any
    ) -> Tensor:
        qparams = None
        if observer is not None:
            target, qparams = observer(target), observer.get_qparams()
        if fake_quant is not None:
            target = fake_quant(target, qparams)
            qparams = fake_quant.get_qparams() if hasattr(fake_quant, "get_qparams") else qparams
        if qparams is not None:
            target.qparams.update(qparams)
        return target

    def apply_quant_weight(self, target: Tensor) -> Tensor:
        """Observe a weight, and fake-quantize it."""
        quantizers = self.weight_fake_quant, self.weight_observer
        return self._apply_fakequant_with_observer(target, *quantizers)

    def apply_quant_activation(self, target: Tensor) -> Tensor:
        """Observe an activation, and fake-quantize it."""
        return self._apply_fakequant_with_observer(target, self.act_fake_quant, self.act_observer)

    def apply_quant_bias(self, target: Tensor | None, inp: Tensor, w_qat: Tensor) -> Tensor | None:
        """Round a bias as the integer layer will, if both fake quantizers are enabled."""
        fake_quantizers = self.act_fake_quant, self.weight_fake_quant
        is_enabled = all(
            quantizer is not None and quantizer.enabled for quantizer in fake_quantizers
        )
        return fake_quant_bias(target, inp, w_qat) if is_enabled else target

    def _quantize_operands(
        self, inp: Tensor, weight: Tensor, bias: Any
    ) -> tuple[Tensor, Tensor, Any]:
        """Return `inp` unchanged, with the fake-quantized `weight` and `bias`."""
        weight = self.apply_quant_weight(weight)
        return inp, weight, self.apply_quant_bias(bias, inp, weight)

    def get_weight_dtype(self) -> Any:
        """The quantized dtype of the weight, or None."""
        return _call_first_available(
            "get_quantized_dtype", self.weight_fake_quant, self.weight_observer
        )

    def get_activation_dtype(self) -> Any:
        """The quantized dtype of the activation, or None."""
        return _call_first_available("get_quantized_dtype", self.act_fake_quant, self.act_observer)

    def get_weight_qparams(self) -> Any:
        """The `QParams` of the weight, or None."""
        return _call_first_available("get_qparams", self.weight_fake_quant, self.weight_observer)

    def get_activation_qparams(self) -> Any:
        """The `QParams` of the activation, or None."""
        return _call_first_available("get_qparams", self.act_fake_quant, self.act_observer)

    def __repr__(self) -> str:
        return "QAT." + super().__repr__()


def _call_first_available(method: str, *quantizers: Any) -> Any:
    """Call `method` on the first of `quantizers` that has it, or return None."""
    return next((getattr(x, method)() for x in quantizers if hasattr(x, method)), None)


class Conv2d(conv.Conv2d, QATModule):
    """`module.Conv2d` with fake quantization."""

    def calc_conv_qat(self, inp: Tensor) -> Tensor:
        """The convolution with the fake-quantized weight and bias."""
        return self.calc_conv(*self._quantize_operands(inp, self.weight, self.bias))

    def forward(self, inp: Tensor) -> Tensor:
        return self.apply_quant_activation(self.calc_conv_qat(inp))


class ConvRelu2d(Conv2d):
    """`module.ConvRelu2d` with fake quantization."""

    def forward(self, inp: Tensor) -> Tensor:
        return self.apply_quant_activation(F.relu(self.calc_conv_qat(inp)))


class ConvTranspose2d(conv.ConvTranspose2d, QATModule):
    """`module.ConvTranspose2d` with fake quantization."""

    def calc_conv_transpose2d_qat(self, inp: Tensor) -> Tensor:
        """The transposed convolution with the fake-quantized weight and bias."""
        return self.calc_conv_transpose2d(*self._quantize_operands(inp, self.weight, self.bias))

    def forward(self, inp: Tensor) -> Tensor:
        return self.apply_quant_activation(self.calc_conv_transpose2d_qat(inp))


class ConvTransposeRelu2d(ConvTranspose2d):
    """`module.ConvTransposeRelu2d` with fake quantization."""

    def forward(self, inp: Tensor) -> Tensor:
        return self.apply_quant_activation(F.relu(self.calc_conv_transpose2d_qat(inp)))


class Linear(linear.Linear, QATModule):
    """`module.Linear` with fake quantization."""

    def calc_linear_qat(self, inp: Tensor) -> Tensor:
        """The product with the fake-quantized weight and bias."""
        return self.calc_linear(*self._quantize_operands(inp, self.weight, self.bias))

    def forward(self, inp: Tensor) -> Tensor:
        return self.apply_quant_activation(self.calc_linear_qat(inp))


class LinearRelu(Linear):
    """`module.LinearRelu` with fake quantization."""

    def forward(self, inp: Tensor) -> Tensor:
        return self.apply_quant_activation(F.relu(self.calc_linear_qat(inp)))


class BatchMatMulActivation(linear.BatchMatMulActivation, QATModule):
    """`module.BatchMatMulActivation` with fake quantization."""

    @classmethod
    def from_float_module(cls, float_module: Module) -> Self:
        layer = super().from_float_module(float_module)
        layer.nonlinear_mode = "identity"  # MegEngine drops the ReLU here, and trains without it
        return layer

    def forward(self, inp: Tensor) -> Tensor:
        y = self._calc_linear(*self._quantize_operands(inp, self.weight, self.bias))
        return self.apply_quant_activation(y)


class _FoldedBatchNormLayer(fused.FusedBatchNormLayer, QATModule):
    """Folds its BatchNorm into the weight before that is fake-quantized."""

    def _fold_batch_norm(self, mean: Any, variance: Any) -> tuple[Tensor, Tensor, Tensor]:
        """Return the folded weight and bias, and BatchNorm's per-channel scale."""
        layer, bn = getattr(self, self._layer_name), self.bn
        is_linear = isinstance(layer, linear.Linear)
        gamma, beta, mean, variance = (
            (F.full((bn.num_features,), default) if x is None else x).reshape(
                (-1,) if is_linear else (1, -1, 1, 1)
            )
            for x, default in [(bn.weight, 1.0), (bn.bias, 0.0), (mean, 0.0), (variance, 1.0)]
        )
        inverse_std = 1.0 / F.sqrt(variance + bn.eps)
        shape = [-1, 1] if is_linear else [1, -1, 1, 1] if layer._transposed else [-1, 1, 1, 1]
        groups = [layer.groups] if layer.weight.ndim == 5 else []
        factor, offset = gamma * inverse_std, -mean if layer.bias is None else layer.bias - mean
        weight = layer.weight * factor.reshape(groups + shape)
        return weight, beta + gamma * offset * inverse_std, factor

    def fold_weight_bias(self, bn_mean: Any, bn_var: Any) -> tuple[Tensor, Tensor]:
        """Return the fake-quantized weight and the bias, with the BatchNorm folded in."""
        weight, bias, _ = self._fold_batch_norm(bn_mean, bn_var)
        return self.apply_quant_weight(weight), bias

    def forward(self, inp: Tensor) -> Tensor:
        layer = getattr(self, self._layer_name)
        compute_layer = getattr(layer, f"calc_{self._layer_name}")
        weight, bias, factor = self._fold_batch_norm(self.bn.running_mean, self.bn.running_var)
        if self.training:  # undo the fold, so that BatchNorm computes the batch's statistics
            y = compute_layer(*self._quantize_operands(inp, weight, None)) / factor
            y = self.bn(y if layer.bias is None else y + layer.bias)
        else:
            y = compute_layer(*self._quantize_operands(inp, weight, bias))
        return self.apply_quant_activation(F.relu(y) if self._has_relu else y)


class ConvBn2d(fused._ConvBnActivation2d, _FoldedBatchNormLayer):
    """`module.ConvBn2d` with fake quantization."""


class ConvBnRelu2d(fused._ConvBnActivation2d, _FoldedBatchNormLayer):
    """`module.ConvBnRelu2d` with fake quantization."""

    _has_relu = True


class ConvTransposeBn2d(fused._ConvTransposeBnActivation2d, _FoldedBatchNormLayer):
    """`module.ConvTransposeBn2d` with fake quantization."""


class ConvTransposeBnRelu2d(fused._ConvTransposeBnActivation2d, _FoldedBatchNormLayer):
    """`module.ConvTransposeBnRelu2d` with fake quantization."""

    _has_relu = True


class LinearBn1d(fused._LinearBnActivation1d, _FoldedBatchNormLayer):
    """`module.LinearBn1d` with fake quantization."""


class LinearBnRelu1d(fused._LinearBnActivation1d, _FoldedBatchNormLayer):
    """`module.LinearBnRelu1d` with fake quantization."""

    _has_relu = True


class Elemwise(function_wrappers.Elemwise, QATModule):
    """`module.Elemwise` with a fake-quantized result."""

    with_weight = False

    def forward(self, *inps: Tensor) -> Tensor:
        return self.apply_quant_activation(super().forward(*inps))


class Concat(function_wrappers.Concat, QATModule):
    """`module.Concat` with a fake-quantized result.

    It has no weight, but MegEngine creates a weight observer and fake quantizer for it, and its
    checkpoints contain them.
    """

    def forward(self, inps: Sequence[Tensor], axis: int = 0) -> Tensor:
        return self.apply_quant_activation(super().forward(inps, axis))


class QuantStub(function_wrappers.QuantStub, QATModule):
    """Fake-quantizes its input."""

    with_weight = False

    def forward(self, inp: Tensor) -> Tensor:
        return self.apply_quant_activation(inp)


class DequantStub(function_wrappers.DequantStub, QATModule):
    """Does nothing, since fake-quantized tensors are floats already."""

    with_weight = with_act = False
