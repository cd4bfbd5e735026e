"""Fusion of a convolution or a linear layer with the BatchNorm and the ReLU that follow it."""

import copy
from typing import Any

from mgekit.megengine import module as M
from mgekit.megengine.functional.elemwise import sqrt
from mgekit.megengine.tensor import Parameter, Tensor

_CONVOLUTION_ARGUMENTS = (
    "in_channels out_channels kernel_size stride padding dilation groups conv_mode compute_mode"
)
#: For each layer: the pattern of its fused classes' names, and its constructor's arguments.
_LAYERS = {
    "Conv2d": ("Conv{}2d", _CONVOLUTION_ARGUMENTS),
    "ConvTranspose2d": ("ConvTranspose{}2d", f"{_CONVOLUTION_ARGUMENTS} output_padding"),
    "Linear": ("Linear{}", "in_features out_features compute_mode"),
}


def fold_weight_bias(
    weight: Tensor,
    bias: Tensor | None,
    gamma: Tensor | None,
    beta: Tensor | None,
    bn_mean: Tensor | None,
    bn_var: Tensor | None,
    eps: float = 1e-5,
    transpose: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return the weight and the bias of a layer with a BatchNorm folded into it."""
    group_dims = weight._tuple_shape[: weight.ndim == 5]
    channel_dim = weight._tuple_shape[len(group_dims) + (transpose and weight.ndim > 2)]
    channel_count = channel_dim * (group_dims[0] if group_dims else 1)

    def to_vector(tensor: Tensor | None, default: float) -> Tensor:
        return Tensor([default] * channel_count) if tensor is None else tensor.reshape(-1)

    scale = to_vector(gamma, 1.0) / sqrt(to_vector(bn_var, 1.0) + eps)
    offset = to_vector(beta, 0.0) + (to_vector(bias, 0.0) - to_vector(bn_mean, 0.0)) * scale
    if weight.ndim == 2:
        return weight * scale.reshape(-1, 1), offset
    filter_dims = (1, -1, 1, 1) if transpose else (-1, 1, 1, 1)
    return weight * scale.reshape(*group_dims, *filter_dims), offset.reshape(1, -1, 1, 1)


def _fuse_layers(layer: Any, bn: Any, relu: Any) -> Any:
    """In training mode the BatchNorm stays a layer of the result. Otherwise it is folded."""
    class_name = type(layer).__name__
    if class_name not in _LAYERS:
        raise TypeError(f"the layer must be one of {list(_LAYERS)}, got {class_name}")
    if bn is not None and bn.training != layer.training:
        raise AssertionError(f"bn.training must be {layer.training}, as for the layer")
    pattern, argument_names = _LAYERS[class_name]
    keeps_bn = bn is not None and layer.training
    fused_name = pattern.format("Bn" * keeps_bn + "Relu" * (relu is not None))
    fused_class = getattr(M, fused_name + "1d" * (keeps_bn and class_name == "Linear"))
    weight, bias = layer.weight, layer.bias
    if bn is not None and not keeps_bn:
        statistics = bn.weight, bn.bias, bn.running_mean, bn.running_var, bn.eps
        weight, bias = fold_weight_bias(weight, bias, *statistics, "Transpose" in class_name)
    arguments = {name: getattr(layer, name) for name in argument_names.split()}
    fused = fused_class(**arguments, bias=bias is not None, name=layer.name)
    fused_layer = getattr(fused, fused._layer_name) if keeps_bn else fused
    fused_layer.weight, fused_layer.bias = (
        Parameter(weight),
        None if bias is None else Parameter(bias),
    )
    if keeps_bn:
        fused.bn = copy.deepcopy(bn)
    fused.train(layer.training)
    return fused


def fuse_conv_bn_relu_module(conv: Any, bn: Any, relu: Any) -> Any:
    return _fuse_layers(conv, bn, relu)


def fuse_linear_bn_relu_module(linear: Any, bn: Any, relu: Any) -> Any:
    return _fuse_layers(linear, bn, relu)
