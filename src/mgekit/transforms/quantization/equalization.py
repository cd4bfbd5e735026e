"""Cross-layer equalization of channel ranges, since an activation has only one scale.

Dividing a channel by a positive factor in its producer layers and multiplying it in its consumer
layers preserves the outputs if only sums, ReLUs and pooling are between them. This follows Nagel et
al., "Data-Free Quantization" (2019), extended to residual sums and to activation ranges.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from mgekit.dtypes import FLOAT32, Array
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.rewrite import build_consumer_map, rebuild_operator, rewrite, sort_topologically
from mgekit.operators.core.tensors import create_shared_constant
from mgekit.transforms.passes.pattern_matching import get_type_or_mode
from mgekit.transforms.quantization.quantizable_layers import QuantizableLayer, get_constant_value
from mgekit.transforms.quantization.quantization_plan import DisjointSets, get_variable_operands

#: Scaling all the operands of these, constants too, scales the result.
_HOMOGENEOUS_MODES = ("ADD", "FUSE_ADD_RELU", "RELU", "MIN", "MAX")
_ROUND_COUNT = 8
#: Activations have longer tails than weights, and often one bit less, so their noise weighs more.
_ACTIVATION_NOISE_WEIGHT = 4
#: The noise is only an estimate, so channels are rescaled only if it falls by this factor.
_MIN_GAIN = 1.5
#: Across a ReLU6, each rescaled channel needs its own bound, which costs an operator.
_MIN_GAIN_WITH_BOUND = 3
#: With per-channel weights, a rescaled channel stays this far below the largest. The range of one
#: channel varies between images far more than that of the whole tensor.
_HEADROOM = 4
_MIN_DIVISOR = 1e-4


@dataclass(eq=False)
class ChannelGroup:
    """Tensors that share their channels, with the layers that produce and consume them."""

    tensors: list[Var] = field(default_factory=list)
    producers: list[Operator] = field(default_factory=list)
    consumers: list[Operator] = field(default_factory=list)


def _is_scale_equivariant(op: Operator) -> bool:
    if op.type == "Elemwise" and op.output.shape and all(x.shape for x in op.inputs):
        has_same_channels = all(
            x.dims[1:2] == op.output.dims[1:2] for x in get_variable_operands(op)
        )
        has_same_channels = has_same_channels and all(
            x.ndim == op.output.ndim for x in get_variable_operands(op)
        )
        is_leaky = get_type_or_mode(op) == "PRELU" and op.inputs[1].is_known
        return has_same_channels and (get_type_or_mode(op) in _HOMOGENEOUS_MODES or is_leaky)
    return op.type in ("Pooling", "AdaptivePooling", "Resize") and op.param.format == "NCHW"


def find_channel_groups(outputs: Sequence[Var], layers: Collection[Operator]) -> list[ChannelGroup]:
    """The channel groups that can be rescaled by changing only the weights of `layers`."""
    operators = [op for op in sort_topologically(outputs) if op.inputs and op.type != "GetVarShape"]
    consumers, groups = build_consumer_map(operators), DisjointSets()
    equivariant = {op for op in operators if _is_scale_equivariant(op)}
    for op in equivariant:
        groups.merge_sets([op.output, *get_variable_operands(op)])
    groups_by_root: dict[Var, ChannelGroup] = {}
    fixed = {groups.find_root(var) for var in outputs}
    for var in dict.fromkeys([*consumers, *outputs]):
        channels = groups_by_root.setdefault(groups.find_root(var), ChannelGroup())
        channels.tensors.append(var)
        channels.producers += [var.owner] if var.owner in layers else []
        channels.consumers += [op for op in consumers.get(var, ()) if op in layers]
        if not all(
            op in layers or op in equivariant for op in (var.owner, *consumers.get(var, ()))
        ):
            fixed.add(groups.find_root(var))
    return [
        c for root, c in groups_by_root.items() if root not in fixed and c.producers and c.consumers
    ]


def _normalize_ranges(ranges: Iterable[Array]) -> Array:
    """For each tensor, the range of each channel relative to the largest."""
    rows = np.stack([row.ravel() for row in ranges]).astype(np.float64)
    return np.maximum(rows / np.maximum(rows.max(1, keepdims=True), 1e-30), 1e-9)


def _estimate_noise(
    producer_ranges: Array, activation_ranges: Array, consumer_ranges: Array
) -> float:
    """The rounding noise that reaches the consumers, relative to that of equal ranges.

    The noise of a channel is weighted by the consumers' weights, and the noise of those weights
    by the channel's magnitude.
    """

    def compute_inflation(ranges: Array, others: Array) -> float:
        importance = (others**2).sum(0)
        return float((importance.sum() / (ranges**2 @ importance)).sum())

    return (
        compute_inflation(producer_ranges, consumer_ranges)
        + _ACTIVATION_NOISE_WEIGHT * compute_inflation(activation_ranges, consumer_ranges)
        + compute_inflation(consumer_ranges, activation_ranges)
    )


def _compute_update(
    producer_ranges: Array, activation_ranges: Array, consumer_ranges: Array, gain: float
) -> Array | None:
    """The divisors that equalize the ranges, if they reduce the noise by the factor `gain`."""

    def estimate_updated_noise(update: Array) -> float:
        return _estimate_noise(
            *map(
                _normalize_ranges,
                (producer_ranges / update, activation_ranges / update, consumer_ranges * update),
            )
        )

    # The first candidate increases no range. The second favors the activations.
    before = (
        np.maximum(producer_ranges.max(0), activation_ranges.max(0)),
        np.maximum(producer_ranges.max(0) / 4, activation_ranges.max(0)),
    )
    best = min(
        (np.sqrt(ranges / consumer_ranges.max(0)) for ranges in before), key=estimate_updated_noise
    )
    is_worthwhile = estimate_updated_noise(best) * gain < _estimate_noise(
        producer_ranges, activation_ranges, consumer_ranges
    )
    return (best / np.median(best)).astype(np.float32) if is_worthwhile else None


def _compute_divisors(
    channel_groups: Sequence[ChannelGroup], peaks: Mapping[Var, Array]
) -> dict[ChannelGroup, Array]:
    """The divisor of each channel. A layer couples two groups, so this takes several rounds."""
    layers = {op for channels in channel_groups for op in channels.producers + channels.consumers}
    magnitudes = {op: np.abs(QuantizableLayer(op).weight).max((3, 4)) for op in layers}
    divisors: dict[ChannelGroup, Array] = {}
    for channels in [*channel_groups] * _ROUND_COUNT:
        current = divisors.get(channels, np.ones(1, np.float32))
        is_bounded = any(get_type_or_mode(var.owner) == "MIN" for var in channels.tensors)
        update = _compute_update(
            _normalize_ranges([magnitudes[op].max(2) for op in channels.producers]),
            _normalize_ranges([peaks[var] / current for var in channels.tensors if var in peaks]),
            _normalize_ranges([magnitudes[op].max(1) for op in channels.consumers]),
            _MIN_GAIN_WITH_BOUND if is_bounded and channels not in divisors else _MIN_GAIN,
        )
        if update is not None:
            divisors[channels] = current * update
            for op in channels.producers:
                magnitudes[op] /= update.reshape(len(magnitudes[op]), -1, 1)
            for op in channels.consumers:
                magnitudes[op] *= update.reshape(len(magnitudes[op]), 1, -1)
    return divisors


def _compute_activation_divisors(
    channel_groups: Sequence[ChannelGroup], peaks: Mapping[Var, Array]
) -> dict[ChannelGroup, Array]:
    """The divisors for weights with per-channel scales, with which a producer rescales for free.

    Each is at most 1 and leaves the largest range as it is, so a ReLU6 stays a saturation.
    """
    divisors = {}
    for channels in channel_groups:
        # The weights tell the range of a channel that the samples did not activate.
        norms = [
            np.square(QuantizableLayer(op).weight, dtype=np.float64).sum((2, 3, 4)) ** 0.5
            for op in channels.producers
        ]
        ranges = _normalize_ranges([*norms, *(peaks[x] for x in channels.tensors if x in peaks)])
        update = np.clip(_HEADROOM * ranges.max(0), _MIN_DIVISOR, 1)
        # The rounding noise of a channel reaches the consumers in proportion to its divisor.
        importance = sum(
            np.square(QuantizableLayer(op).weight, dtype=np.float64).sum((1, 3, 4)).ravel()
            for op in channels.consumers
        )
        if np.sum(importance * update**2) * _MIN_GAIN < np.sum(importance):
            divisors[channels] = update.astype(np.float32)
    return divisors


def list_measured_tensors(channel_groups: Sequence[ChannelGroup], per_channel: bool) -> list[Var]:
    """The tensors whose peaks `equalize_channels` requires."""
    operators = [op for channels in channel_groups for op in channels.consumers]
    if per_channel:
        producers = (var.owner for channels in channel_groups for var in channels.tensors)
        operators += [op for op in producers if "ADD" in get_type_or_mode(op)]
    return list(dict.fromkeys(x for op in operators for x in get_variable_operands(op)))


def equalize_channels(
    outputs: Sequence[Var],
    channel_groups: Sequence[ChannelGroup],
    peaks: Mapping[Var, Array],
    per_channel: bool,
) -> dict[Var, Var]:
    """Rescale the weights. `peaks` has the largest magnitude of each channel of some tensors."""
    compute_divisors = _compute_activation_divisors if per_channel else _compute_divisors
    divisors = {
        var: d
        for channels, d in compute_divisors(channel_groups, peaks).items()
        for var in channels.tensors
    }

    def copy_operator(op: Operator, inputs: Sequence[Var]) -> dict[Var, Var]:
        output_divisors, input_divisors = (
            divisors.get(var) for var in (op.output, (*op.inputs, op.output)[0])
        )
        if get_type_or_mode(op) in _HOMOGENEOUS_MODES and output_divisors is not None:
            by_channel = output_divisors.reshape(-1, *[1] * (op.output.ndim - 2))
            inputs = [
                _divide_constant(x, by_channel, op.output.ndim) if x.is_known else x for x in inputs
            ]
        elif (
            op.type != "GetVarShape"
            and not _is_scale_equivariant(op)
            and not (output_divisors is input_divisors is None)
        ):
            layer = QuantizableLayer(op)
            weight, bias = layer.weight, layer.bias
            if output_divisors is not None:
                weight, bias = (
                    weight / output_divisors.reshape(len(weight), -1, 1, 1, 1),
                    bias / output_divisors,
                )
            if input_divisors is not None:
                weight = weight * input_divisors.reshape(len(weight), 1, -1, 1, 1)
            arrays = layer.to_weight_layout(weight), layer.to_bias_layout(bias)
            constants = [create_shared_constant(x, FLOAT32) for x in arrays]
            inputs = [inputs[0], *constants][: len(inputs)]
        return rebuild_operator(op, inputs)

    return rewrite(outputs, copy=copy_operator)


def _divide_constant(constant: Var, divisor: Array, rank: int) -> Var:
    return create_shared_constant(
        np.array(get_constant_value(constant) / divisor, ndmin=rank), FLOAT32
    )
