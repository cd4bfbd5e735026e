"""Rules for constant scales and shifts: elimination of no-ops, and folding into layers."""

import numpy as np

from mgekit import params
from mgekit.dtypes import FLOAT32, Array
from mgekit.graph.nodes import Operator, Var, apply
from mgekit.graph.shapes import to_static_shape
from mgekit.operators.conv.geometry import convert_param
from mgekit.operators.core.tensors import create_shared_constant
from mgekit.transforms.passes.pattern_matching import (
    RewriteScope,
    declare_rule,
    mark_inexact,
    match_constant_operand,
)

_FORWARD_CONVOLUTIONS = ("Convolution", "ConvBias")
_LAYERS = (*_FORWARD_CONVOLUTIONS, "ConvolutionBackwardData", "Deconvolution", "Linear")
_WITHOUT_BIAS = ("Convolution", "ConvolutionBackwardData")
_DEFAULT_FORMAT_AND_MODE = ("NCHW", "CROSS_CORRELATION")


@declare_rule("ADD", "SUB", "MUL", "TRUE_DIV")
def eliminate_identity_arithmetic(op: Operator, scope: RewriteScope) -> Var | None:
    """Remove `x + 0`, `x - 0`, `x * 1` and `x / 1`."""
    pair = match_constant_operand(op)
    if not pair or pair[0].optional_dims != op.output.optional_dims:
        return None
    mode, constant = op.param.mode, _get_value(pair[1])
    if mode in ("MUL", "TRUE_DIV"):
        return pair[0] if (constant == 1).all() else None
    if constant.any():
        return None
    # -0 + 0 is 0, and a divisor depends on that sign.
    adds_positive_zero = (np.signbit(constant) == (mode == "SUB")).any()
    return None if scope.exact and op.output.dtype.is_float and adds_positive_zero else pair[0]


@declare_rule("ADD", "SUB")
def fold_shift_into_bias(op: Operator, scope: RewriteScope) -> Var | None:
    if not (operands := _match_affine_operands(op)):
        return None
    y, shift = operands
    # A convolution adds its bias last, so only a layer without a bias keeps its rounding.
    if scope.exact and y.owner.type not in _WITHOUT_BIAS:
        return None
    with np.errstate(all="ignore"):
        return _fold_shift(y, shift if op.param.mode == "ADD" else -shift, scope)


@declare_rule("MUL", "TRUE_DIV")
@mark_inexact
def fold_scale_into_weights(op: Operator, scope: RewriteScope) -> Var | None:
    if not (operands := _match_affine_operands(op)):
        return None
    y, scale = operands
    if not scope.is_single_use(y, *_LAYERS) or not np.isfinite(scale).all() or not scale.all():
        return None
    with np.errstate(all="ignore"):
        return _scale_weights(y, scale if op.param.mode == "MUL" else 1 / scale, scope)


def _match_affine_operands(op: Operator) -> tuple[Var, Array] | None:
    """The operands of a float32 `x op constant` whose output has the shape of `x`."""
    pair = match_constant_operand(op)
    if not pair or op.output.dtype != FLOAT32 or pair[0].optional_dims != op.output.optional_dims:
        return None
    return pair[0], _get_value(pair[1])


def _get_value(constant: Var) -> Array:
    array = constant.value
    assert array is not None
    return array


def _create_constant(array: Array) -> Var:
    return create_shared_constant(array, FLOAT32)


def _get_weight_index(layer: Operator) -> int:
    return 0 if layer.type == "ConvolutionBackwardData" else 1


def _to_channel_vector(y: Var, coefficients: Array, scope: RewriteScope) -> Array | None:
    """`coefficients` with one value for each output channel, if the layer `y` can absorb them."""
    layer = y.owner
    if not scope.is_single_use(y, *_LAYERS) or y.shape is None:
        return None
    if (
        layer.type != "Linear"
        and (layer.param.format, layer.param.mode) != _DEFAULT_FORMAT_AND_MODE
    ):
        return None
    if layer.type == "ConvolutionBackwardData" and len(layer.inputs) != 2:
        return None
    weight = layer.inputs[_get_weight_index(layer)]
    has_constant_weights = weight.is_known and weight.dtype == FLOAT32
    has_constant_weights = has_constant_weights and all(bias.is_known for bias in layer.inputs[2:])
    axis = y.ndim - 1 if layer.type == "Linear" else 1
    dims, channels = (1,) * (y.ndim - coefficients.ndim) + coefficients.shape, y.dims[axis]
    if (
        not has_constant_weights
        or set(dims[:axis] + dims[axis + 1 :]) - {1}
        or not isinstance(channels, int)
    ):
        return None
    return (
        coefficients.ravel()
        if coefficients.size == channels
        else np.full(channels, coefficients.flat[0])
    )


def _fold_shift(y: Var, shift: Array, scope: RewriteScope) -> Var | None:
    if scope.is_single_use(y, "ADD"):
        # MegEngine's optimizer moves biases past the sum of a residual block; move them back.
        for addend, other in (y.owner.inputs, y.owner.inputs[::-1]):
            if (
                addend.optional_dims == y.optional_dims
                and (biased := _add_to_bias(addend, shift, scope)) is not None
            ):
                return biased + other
    return _add_to_bias(y, shift, scope)


def _add_to_bias(y: Var, shift: Array, scope: RewriteScope) -> Var | None:
    vector, layer = _to_channel_vector(y, shift, scope), y.owner
    if vector is None:
        return None
    vector = vector.reshape(1, -1, 1, 1) if layer.type in _FORWARD_CONVOLUTIONS else vector
    bias = _create_constant(_get_value(layer.inputs[2]) + vector if layer.inputs[2:] else vector)
    if layer.type == "Convolution":
        return apply("ConvBias", [*layer.inputs, bias], convert_param(layer.param, params.ConvBias))
    if layer.type == "ConvolutionBackwardData":
        return apply("Deconvolution", [*layer.inputs[::-1], bias], layer.param)
    return layer.copy([*layer.inputs[:2], bias]).output


def _scale_weights(y: Var, scale: Array, scope: RewriteScope) -> Var | None:
    vector, layer = _to_channel_vector(y, scale, scope), y.owner
    if vector is None:
        return None
    inputs = list(layer.inputs)
    weight_index = _get_weight_index(layer)
    weight = _get_value(inputs[weight_index])
    if layer.type == "Linear":
        shape = [-1, 1] if layer.param.transposeB else [1, -1]
    else:  # the axes are groups, if any, then outputs and inputs, which a deconvolution swaps
        shape = [
            *weight.shape[:-4],
            *([-1, 1] if layer.type in _FORWARD_CONVOLUTIONS else [1, -1]),
            1,
            1,
        ]
    inputs[weight_index] = _create_constant(weight * vector.reshape(shape))
    inputs[2:] = [
        _create_constant(_get_value(b) * vector.reshape(to_static_shape(b.dims)))
        for b in inputs[2:]
    ]
    return layer.copy(inputs).output
