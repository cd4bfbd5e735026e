"""The effect of each source of rounding error on the outputs, and the order of their removal.

For a vector `v` of random signs, the expected value of `(v . J e)**2` is `|J e|**2`, where `J` is
the Jacobian of the outputs with respect to a tensor and `e` is that tensor's error. One backward
pass gives `v . J` for every tensor, so the cost does not grow with the square of the depth.
"""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mgekit.dtypes import Array
from mgekit.graph.nodes import Operator, Var

#: The cost of leaving one layer's weights in float32, relative to that of computing it in float32,
#: is this plus the ratio of its weight count to the mean.
_FLOAT_WEIGHT_COST = 0.5
#: After this many measurements the search bisects, until its interval is this share of the
#: selections, or its result has this share of the budget.
_SECANT_STEP_COUNT, _FINAL_INTERVAL_SHARE, _FINAL_ERROR_SHARE = 4, 0.04, 0.9
#: The exponent that relates a prediction to a measurement is 0.5 if the prediction is right.
_SLOPE_BOUNDS = 0.25, 1


class LayerSelection(NamedTuple):
    """The layers that compute in int8, and those that only store their weights in int8."""

    int8: frozenset[Operator]
    weight_only: frozenset[Operator] = frozenset()
    #: Whether to round the outputs of the model that int8 layers produce, where that is optional.
    rounds_outputs: bool = True


def estimate_squared_effect(gradient: Array, error: Array) -> float:
    """Add the squares of the channels, which are nearly independent, to lower the variance."""
    rows = (x.reshape(int(np.prod(x.shape[:2])), -1) for x in (gradient, error))
    return float(np.square(np.vecdot(*rows), dtype=np.float64).sum()) if error.size else 0.0


@dataclass
class Sensitivities:
    """The squared relative error that each source alone adds to the outputs."""

    tensors: Mapping[Var, float]
    #: For each tensor, the layers of which any one in int8 makes it int8.
    tensor_layers: Mapping[Var, Collection[Operator]]
    #: For each layer, the effect of its weights if it computes in int8, and in float32.
    weights: Mapping[Operator, tuple[float, float]]
    #: The outputs of the model that need not be rounded, although an int8 layer produces them.
    optional_tensors: Collection[Var]

    def compute_layer_effects(self) -> dict[Operator, float]:
        """The relative error from each layer's weights, input and output."""
        return {
            op: float(
                np.sqrt(effect + sum(self.tensors.get(x, 0) for x in (op.inputs[0], op.output)))
            )
            for op, (effect, _) in self.weights.items()
        }

    def list_selections(self) -> list[tuple[LayerSelection, float]]:
        """List selections from all int8 to one quantized layer, each with its squared error.

        Each step is the one that removes the most error for each layer that it changes.
        """
        layers = np.array(list(self.weights), object)
        int8_effects, weight_only_effects = np.array(list(self.weights.values())).T
        sizes = np.array([np.prod(op.inputs[1].shape) for op in layers], float)
        tensor_effects = np.array(
            [effect * (x not in self.optional_tensors) for x, effect in self.tensors.items()]
        )
        depends = np.array([[op in self.tensor_layers[x] for op in layers] for x in self.tensors])
        is_int8, is_quantized = np.ones(len(layers), bool), np.ones(len(layers), bool)
        selections = []
        while is_quantized.any():
            blockers: Array = (depends & is_int8).astype(np.float32)
            effects: Array = tensor_effects * blockers.any(1)
            weight_effects = np.select([is_int8, is_quantized], [int8_effects, weight_only_effects])
            selection = LayerSelection(
                frozenset(layers[is_int8]),
                frozenset(layers[is_quantized & ~is_int8]),
                rounds_outputs=False,
            )
            selections.append((selection, float(effects.sum() + weight_effects.sum())))
            # A step takes out of int8 all the layers of a tensor, or one layer.
            steps: Array = np.concatenate([blockers, np.diag(is_int8).astype(np.float32)])
            removes_tensor = steps @ blockers.T == blockers.sum(1)
            tensor_gains, costs = removes_tensor @ effects, steps.sum(1)
            gains = tensor_gains + steps @ (int8_effects - weight_only_effects)
            rates = np.where(costs > 0, gains / np.maximum(costs, 1), -np.inf)
            # Or it leaves one layer's weights in float32 too.
            float_gains = tensor_gains[-len(layers) :] + weight_effects
            float_costs = is_int8 + _FLOAT_WEIGHT_COST + sizes / sizes.mean()
            float_rates = np.where(is_quantized, float_gains / float_costs, -np.inf)
            # The last selection must be the most accurate one that has a quantized layer.
            is_last_layer = is_quantized.sum() == 1 and is_int8.any()
            if is_last_layer or rates.max() >= float_rates.max():
                is_int8 &= steps[rates.argmax()] == 0
            else:
                is_int8[float_rates.argmax()] = is_quantized[float_rates.argmax()] = False
        if self.optional_tensors:
            error = float(sum(self.tensors.values()) + int8_effects.sum())
            selections.insert(0, (LayerSelection(frozenset(layers)), error))
        return selections


def search_selection[Result](
    predictions: Sequence[float],
    measure: Callable[[int], tuple[float, Result]],
    first_error: float,
    max_error: float,
) -> Result | None:
    """Return the result of about the first selection whose measured error is within `max_error`.

    `predictions` are the squared errors of the selections, and the first has `first_error`, which
    is too large. This is the secant method on the logarithms, with bisection as its fallback.
    """
    log_predictions = np.log(np.maximum(predictions, 1e-300))
    failed, passed, result, result_error = 0, len(predictions), None, 0.0
    index, error, slope = 0, first_error, 0.5
    for count in itertools.count():
        is_close = (
            passed - failed <= _FINAL_INTERVAL_SHARE * len(predictions)
            or result_error >= _FINAL_ERROR_SHARE * max_error
        )
        if passed - failed <= 1 or (
            result is not None and is_close and count >= _SECANT_STEP_COUNT
        ):
            break
        previous_index, previous_error = index, error
        if count < _SECANT_STEP_COUNT and 0 < error < np.inf:
            limit = log_predictions[index] + np.log(max_error / error) / slope
            index = int(np.count_nonzero(log_predictions > limit))
        else:
            index = (failed + passed) // 2
        index = min(max(index, failed + 1), passed - 1)
        error, candidate = measure(index)
        if error <= max_error:
            passed, result, result_error = index, candidate, error
        else:
            failed = index
        distance = log_predictions[index] - log_predictions[previous_index]
        if distance and 0 < error < np.inf and 0 < previous_error < np.inf:
            slope = np.clip(np.log(error / previous_error) / distance, *_SLOPE_BOUNDS)
    return result
