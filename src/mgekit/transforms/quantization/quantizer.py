"""The stages of quantizing one model."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from mgekit.dtypes import FLOAT32, Array
from mgekit.errors import GraphError, InputError, RunError, UnsupportedError
from mgekit.graph.model import Model
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.pass_pipeline import log_pipeline, run_pipeline
from mgekit.graph.rewrite import decompose_operator
from mgekit.operators.autodiff.reverse_mode import backward
from mgekit.operators.core import tensors
from mgekit.operators.core.shape import squeeze
from mgekit.operators.nn.pooling import adaptive_avg_pool2d
from mgekit.transforms.lite import arithmetic_workarounds, layer_fusion, loadable_rules
from mgekit.transforms.passes import RewriteScope
from mgekit.transforms.passes.pattern_matching import RuleSet
from mgekit.transforms.passes.reduction_rules import fuse_global_average_pool
from mgekit.transforms.quantization import equalization, layer_labels
from mgekit.transforms.quantization.calibration import Histogram, simulate_quantization
from mgekit.transforms.quantization.int8_conversion import FakeQuantBuilder, Int8Builder
from mgekit.transforms.quantization.quantizable_layers import (
    QuantizableLayer,
    convert_deconvolution_to_convolution,
    find_unsupported_reason,
)
from mgekit.transforms.quantization.quantization_plan import QuantizationPlan, QuantizationScheme
from mgekit.transforms.quantization.sensitivity import (
    LayerSelection,
    Sensitivities,
    estimate_squared_effect,
)
from mgekit.transforms.quantization.weight_rounding import QuantizedWeight, WeightRounder
from mgekit.transforms.quantization_params import QuantizationParams
from mgekit.transforms.simplify import compose_mappings

type Feeds = Mapping[str, Array]
type Values = dict[Var, Array]
#: Yields the values of the variables for each sample.
type TensorEvaluator = Callable[[Sequence[Var], Iterable[Feeds]], Iterator[Sequence[Array]]]


class Probe(NamedTuple):
    """A sample, with the random vectors that are backpropagated from some outputs, by index."""

    sample: Feeds
    output_gradients: Mapping[int, Array]


def normalize_layers(outputs: Sequence[Var]) -> dict[Var, Var]:
    return loadable_rules.simplify_with_rules(
        outputs, layer_fusion.NORMALIZATION_RULES, layer_fusion.is_normalized
    )


def decompose_gated_activation(op: Operator, scope: RewriteScope) -> Var | None:
    """Split a SiLU or a hard swish into its gate and a product, which have int8 kernels."""
    parts = decompose_operator(op) if op.output.dtype == FLOAT32 else None
    return parts[0] if parts else None


def convert_mean_to_pooling(op: Operator, scope: RewriteScope) -> Var | None:
    """Match a mean over flattened spatial axes. Only the pooling has an int8 kernel."""
    rows, y = op.inputs[0], op.output
    if op.param.mode != "MEAN" or y.dtype != FLOAT32 or not scope.is_single_use(rows, "Reshape"):
        return None
    x = rows.owner.inputs[0]
    is_global = (
        x.shape and x.ndim == 4 and y.dims == (*x.dims[:2], 1) and rows.dims[:2] == y.dims[:2]
    )
    return squeeze(adaptive_avg_pool2d(x, 1), 3) if is_global else None


def fuse_quantizable_layers(outputs: Sequence[Var], scheme: QuantizationScheme) -> dict[Var, Var]:
    """Rewrite operators to those with int8 kernels, and fuse each ReLU with its producer."""
    rules: RuleSet = {
        convert_deconvolution_to_convolution: ["Deconvolution", "ConvolutionBackwardData"],
        decompose_gated_activation: ["SILU"] if scheme.has_hard_swish else ["SILU", "H_SWISH"],
        **layer_fusion.create_activation_fusion_rules("RELU"),
    }
    if scheme.is_per_channel:
        rules = {**rules, convert_mean_to_pooling: ["Reduce"], fuse_global_average_pool: ["Reduce"]}
    return loadable_rules.simplify_with_rules(outputs, rules)


class Quantizer:
    """Quantizes one model: call `equalize` (optional), `calibrate`, and then the other methods."""

    def __init__(
        self,
        model: Model,
        scheme: QuantizationScheme,
        keep_float: Collection[str],
        evaluate_tensors: TensorEvaluator,
    ) -> None:
        self._scheme, self._evaluate_tensors = scheme, evaluate_tensors
        self._graph = layer_fusion.SymbolicShapeGraph(model)
        mapping = self._graph.mapping
        # Each pass returns its mapping, by which `keep_float` is resolved.
        passes: list[Callable[[Sequence[Var]], dict[Var, Var]]] = [
            normalize_layers,
            partial(fuse_quantizable_layers, scheme=scheme),
        ]
        log_pipeline("quantization preparation", passes)
        for apply_pass in passes:
            mapping = compose_mappings(mapping, apply_pass([mapping[var] for var in model.outputs]))
        self._outputs = [mapping[var] for var in model.outputs]
        labels = layer_labels.label_layers(model, mapping)
        kept = {
            op
            for name in keep_float
            for op in layer_labels.find_layers(name, labels, model, mapping)
        }
        reasons = {
            op: "it was asked for" if op in kept else find_unsupported_reason(op) for op in labels
        }
        #: The name of each layer that stays in floating point, with the reason.
        self.float_layers = {labels[op]: reason for op, reason in reasons.items() if reason}
        #: The layers to quantize, with their names.
        self.layers = {op: name for op, name in labels.items() if not reasons[op]}
        self._rounded_weights: dict[tuple[Operator, bool], QuantizedWeight] = {}

    def equalize(self, samples: Iterable[Feeds]) -> None:
        """Apply cross-layer equalization, with activation ranges measured on `samples`."""
        log_pipeline("equalization", [equalization.equalize_channels])
        per_channel = self._scheme.is_per_channel
        channel_groups = equalization.find_channel_groups(self._outputs, self.layers)
        variables = equalization.list_measured_tensors(channel_groups, per_channel)
        peaks: dict[Var, Array] = {}
        for values in self._evaluate_finite(variables, samples):
            for var, x in values.items():
                peak = np.abs(x).max((0, *range(2, x.ndim)), initial=0)
                peaks[var] = np.maximum(peaks.get(var, peak), peak)
        mapping = equalization.equalize_channels(self._outputs, channel_groups, peaks, per_channel)
        self._outputs = [mapping[var] for var in self._outputs]
        self.layers = {mapping[op.output].owner: name for op, name in self.layers.items()}

    def calibrate(self, samples: Iterable[Feeds], sample_count: int, calibrator: str) -> None:
        """Choose the parameters of every tensor that may be int8. No sample is retained."""
        self._calibrator = calibrator
        self._plan = plan = QuantizationPlan(self._outputs, self.layers, self._scheme)
        self._rounders = {
            op: WeightRounder(QuantizableLayer(op), sample_count) for op in self.layers
        }
        histograms = {plan.groups.find_root(var): Histogram() for var in plan.tensors}
        for values in self._evaluate_finite(plan.calibration_tensors, samples):
            for var, x in values.items():
                bounds = plan.find_saturation_bounds(var)
                histograms[plan.groups.find_root(var)].add(np.clip(x, *bounds) if bounds else x)
            for op, rounder in self._rounders.items():
                rounder.add_input(values[op.inputs[0]])
        params = {root: self._compute_params(root, x) for root, x in histograms.items()}
        self._tensor_params = {var: params[plan.groups.find_root(var)] for var in plan.tensors}

    def _compute_params(self, root: Var, histogram: Histogram) -> QuantizationParams:
        # A clipped output would lose its largest scores, which are the ones that matter.
        is_output = root in map(self._plan.groups.find_root, self._outputs)
        calibrator = "minmax" if is_output else self._calibrator
        if self._scheme.is_symmetric or not self._scheme.is_per_channel:
            return histogram.compute_symmetric_params(calibrator)
        return histogram.compute_asymmetric_params(calibrator, self._plan.find_range_limits(root))

    def build_model(self, selection: LayerSelection) -> Model:
        """Return the model in which the layers of `selection` are quantized."""
        weights = {op: self._round_weight(op, True) for op in selection.int8}
        weights |= {op: self._round_weight(op, False) for op in selection.weight_only}
        builder_type = FakeQuantBuilder if self._scheme.is_per_channel else Int8Builder
        plan = QuantizationPlan(
            self._outputs, selection.int8, self._scheme, selection.rounds_outputs
        )

        def convert_to_int8(outputs: list[Var]) -> list[Var]:
            return builder_type(plan, self._tensor_params, weights).convert_graph(outputs)

        passes: list[Callable[[list[Var]], list[Var]]] = [
            convert_to_int8,
            partial(loadable_rules.unfuse_biases, types=["Linear", "Deconvolution"]),
            arithmetic_workarounds.copy_strided_operands,
        ]
        return self._graph.restore_model(run_pipeline("quantization", passes, self._outputs))

    def _round_weight(self, op: Operator, computes_in_int8: bool) -> QuantizedWeight:
        if (op, computes_in_int8) not in self._rounded_weights:
            x, shape = op.inputs[0], QuantizableLayer(op).weight.shape
            # On x86 without VNNI, weight pairs can overflow if an input uses all 8 bits.
            can_overflow = self._scheme.is_per_channel or not (
                op.type == "Linear" or x in self._plan.nonnegative
            )
            is_depthwise = shape[0] > 1 and shape[1:3] == (1, 1)
            self._rounded_weights[op, computes_in_int8] = self._rounders[op].round_weight(
                self._tensor_params[x].scale,
                self._calibrator,
                per_channel=self._scheme.is_per_channel or not computes_in_int8,
                paired=computes_in_int8 and can_overflow and not is_depthwise,
            )
        return self._rounded_weights[op, computes_in_int8]

    def measure_sensitivities(self, probes: Sequence[Probe]) -> Sensitivities:
        """Estimate the effect on the outputs of rounding each tensor and each layer's weights."""
        activations = self._plan.calibration_tensors
        try:
            effects = self._measure_effects(probes, backpropagates=True)
        except GraphError, RunError, UnsupportedError:  # an operator has no gradient
            effects = np.full(1, np.nan)
        if not (np.isfinite(effects).all() and effects.any()):
            effects = self._measure_effects(probes, backpropagates=False)
        weights = {}
        for op, effect in zip(self.layers, effects[len(activations) :]):
            # In float32, each channel has its own scale, and the error is proportional to those.
            weight, scales = QuantizableLayer(op).weight, self._round_weight(op, True).scales
            peaks = np.abs(weight).max((2, 3, 4)).astype(np.float64)
            ratio = np.mean(peaks**2) / np.mean(np.square(scales * 127.0, dtype=np.float64))
            weights[op] = effect, effect * min(float(ratio), 1)
        tensor_layers = {var: self._plan.find_dependent_layers(var) for var in activations}
        return Sensitivities(
            dict(zip(activations, effects)), tensor_layers, weights, self._plan.optional_tensors
        )

    def _measure_effects(self, probes: Sequence[Probe], backpropagates: bool) -> Array:
        """The squared effects of the calibration tensors, and then those of the layers' weights.

        Without `backpropagates`, each is only the squared relative error of that tensor.
        """
        activations = self._plan.calibration_tensors
        sources = [*activations, *(op.output for op in self.layers)]
        variables = [*activations, *map(self._build_weight_error, self.layers)]
        seeds = {
            index: tensors.input(f"output gradient {index}", y.dtype, y.dims)
            for index in probes[0].output_gradients
            if backpropagates and (y := self._outputs[index]).shape
        }
        gradients: Sequence[Var | None] = sources
        if backpropagates:
            gradients = backward({self._outputs[i]: seed for i, seed in seeds.items()}, sources)
        feeds = (
            {**sample, **{str(seed.name): arrays[index] for index, seed in seeds.items()}}
            for sample, arrays in probes
        )
        fetched = list(dict.fromkeys(x for x in (*variables, *gradients) if x is not None))
        effects = np.zeros(len(sources))
        for values in self._iter_values(fetched, feeds):
            for index, var, gradient in zip(itertools.count(), variables, gradients):
                if gradient is None:
                    continue
                error = values[var]
                if index < len(activations):
                    error = simulate_quantization(error, self._tensor_params[var]) - error
                if backpropagates:
                    effects[index] += estimate_squared_effect(values[gradient], error)
                else:
                    norms = [
                        np.square(x, dtype=np.float64).sum() for x in (error, values[gradient])
                    ]
                    effects[index] += norms[0] / (norms[1] + 1e-30) / len(probes)
        return effects

    def _build_weight_error(self, op: Operator) -> Var:
        layer, weight = QuantizableLayer(op), self._round_weight(op, True)
        constant = tensors.create_shared_constant(
            layer.to_weight_layout(weight.dequantize()), FLOAT32
        )
        return layer.build_float_layer(op.inputs[0], constant, weight.bias) - op.output

    def _iter_values(self, variables: list[Var], samples: Iterable[Feeds]) -> Iterator[Values]:
        """Each dict is cleared before the next run, which would otherwise double the memory."""
        runs = self._evaluate_tensors(variables, samples) if variables else ([] for _ in samples)
        for arrays in runs:
            values = dict(zip(variables, arrays))
            del arrays
            yield values
            values.clear()

    def _evaluate_finite(self, variables: list[Var], samples: Iterable[Feeds]) -> Iterator[Values]:
        for index, values in enumerate(self._iter_values(variables, samples)):
            for var, x in values.items():
                if not np.isfinite(x).all():
                    raise InputError(
                        f"sample {index} gives NaN or infinity in {var.owner!r}, but int8 "
                        "requires finite values; fix the sample, or list the layers there in "
                        "keep_float="
                    )
            yield values
