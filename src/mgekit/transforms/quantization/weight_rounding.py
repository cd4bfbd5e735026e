"""Rounding of weights to int8 that minimizes the error of a layer's output.

The weights of a filter are rounded one at a time, and the remaining ones compensate for each
rounding error as far as their inputs are correlated. This is the method of Frantar et al., "GPTQ"
(2022), in the form that needs one Cholesky factorization and no inverse.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mgekit.dtypes import Array
from mgekit.transforms.quantization.calibration import INT8_MAX, MIN_PEAK, Histogram
from mgekit.transforms.quantization.quantizable_layers import QuantizableLayer

#: The largest sum of a weight pair whose products with uint8 inputs fit in 16 bits.
_MAX_PAIR_SUM = 128
#: Correlations are measured within blocks of about this many weights, which bounds their memory.
_BLOCK_SIZE = 1152
#: The number of input windows that are drawn from all samples, and the least from each.
_WINDOW_COUNT, _MIN_SAMPLE_WINDOW_COUNT = 8192, 16
#: Windows are buffered up to this count, since a product with few rows is slow.
_BUFFERED_WINDOW_COUNT = 256
#: The share of uncorrelated input that is assumed, so that the result holds on other samples.
#: It grows with the ratio of a block's size to the number of windows.
_MIN_DAMPING, _DAMPING_SLOPE = 0.05, 0.25
#: The errors of this many weights are propagated with one matrix product.
_BATCH_SIZE = 64
#: A quantized bias up to this magnitude is exact in float32.
_MAX_QUANTIZED_BIAS = 2**22


class QuantizedWeight(NamedTuple):
    """A layer's parameters, in the layouts of `QuantizableLayer`."""

    integers: Array
    #: One for all output channels, or one for each. It broadcasts to `integers`.
    scales: Array
    #: The float bias, corrected for the mean error that rounding causes.
    bias: Array

    def dequantize(self) -> Array:
        return self.integers * self.scales


def _group_weight_pairs(weight: Array) -> Array:
    """Group along a last axis the two weights whose products x86 kernels add in 16 bits.

    They are adjacent when each filter is stored with its channels innermost.
    """
    rows = np.moveaxis(weight, -3, -1).reshape(-1, np.prod(weight.shape[-3:]))
    return np.pad(rows, [(0, 0), (0, rows.shape[1] % 2)]).reshape(len(rows), -1, 2)


def is_pair_overflow_free(quantized_values: Array) -> bool:
    """Whether no pair of these int8 weights can overflow 16 bits, for any uint8 inputs."""
    pairs = _group_weight_pairs(quantized_values).astype(np.int16)
    return int(np.abs(pairs[..., 0] + pairs[..., 1]).max(initial=0)) <= _MAX_PAIR_SUM


def _find_pair_partners(filter_shape: tuple[int, ...]) -> Array:
    """For each index into a flattened filter, that of the other weight of its pair, or -1."""
    indices = np.arange(np.prod(filter_shape)).reshape(filter_shape)
    pairs = _group_weight_pairs(indices + 1)[0] - 1
    partners = np.empty(indices.size + 1, np.intp)
    partners[pairs] = pairs[:, ::-1]
    return partners[:-1]


class WeightRounder:
    """Collects the statistics of one layer's inputs, and then rounds its weights."""

    def __init__(self, layer: QuantizableLayer, sample_count: int) -> None:
        self._layer = layer
        self._window_count = max(_WINDOW_COUNT // sample_count, _MIN_SAMPLE_WINDOW_COUNT)
        self._random = np.random.default_rng(0)
        group_count, _, depth, height, width = layer.weight.shape
        size = max(_BLOCK_SIZE // (height * width), 1) * height * width
        length = depth * height * width
        self._blocks = [slice(i, min(i + size, length)) for i in range(0, length, size)]
        #: For each block and group, the sum of the outer products of the windows.
        self._moments = [
            np.zeros((group_count, *[block.stop - block.start] * 2), np.float32)
            for block in self._blocks
        ]
        self._buffered_windows: list[Array] = []
        self._drawn_count = 0
        self._window_sums, self._summed_count = np.zeros(()), 0

    def add_input(self, x: Array) -> None:
        sums, count = self._layer.compute_window_sums(x)
        self._window_sums, self._summed_count = self._window_sums + sums, self._summed_count + count
        self._buffered_windows.append(self._layer.draw_windows(x, self._window_count, self._random))
        if sum(windows.shape[2] for windows in self._buffered_windows) >= _BUFFERED_WINDOW_COUNT:
            self._flush_windows()

    def _flush_windows(self) -> None:
        if self._buffered_windows:
            windows = np.concatenate(self._buffered_windows, axis=2)
            for block, moments in zip(self._blocks, self._moments):
                rows = windows[:, block]
                with np.errstate(all="ignore"):
                    moments += rows @ rows.mT
            self._drawn_count += windows.shape[2]
            self._buffered_windows.clear()

    def round_weight(
        self, input_scale: float, calibrator: str, *, per_channel: bool, paired: bool
    ) -> QuantizedWeight:
        """With `paired`, the result satisfies `is_pair_overflow_free`."""
        self._flush_windows()
        weight, bias = self._layer.weight, self._layer.bias
        channel_shape = (*weight.shape[:2], 1, 1, 1)
        magnitudes = np.abs(weight)
        if paired:
            pairs = _group_weight_pairs(weight)
            first, second = pairs[..., 0], pairs[..., 1]
            magnitudes = np.maximum(np.abs(first + second), np.maximum(abs(first), abs(second)))
        min_scales = np.abs(bias).reshape(channel_shape) / input_scale / _MAX_QUANTIZED_BIAS
        if per_channel:
            peaks = magnitudes.reshape(len(bias), -1).max(1).reshape(channel_shape)
            scales = np.maximum(np.maximum(peaks, MIN_PEAK) / INT8_MAX, min_scales)
        else:
            scale = Histogram(magnitudes).compute_symmetric_params(calibrator).scale
            scales = np.array(max(scale, min_scales.max()), np.float32)
        integers = self._round_columns(weight / scales, paired)
        # Bias correction: cancel the shift of each output's mean that rounding the weights causes.
        means = self._window_sums.reshape(len(weight), -1, 1) / max(self._summed_count, 1)
        errors = (integers * scales - weight).reshape(*weight.shape[:2], -1)
        return QuantizedWeight(integers, scales, bias - (errors @ means.astype(np.float32)).ravel())

    def _round_columns(self, scaled: Array, paired: bool) -> Array:
        """Round a weight that is given in units of its scales."""
        # The axes are the index within a filter, the group and the output channel.
        columns = np.moveaxis(scaled.reshape(*scaled.shape[:2], -1), -1, 0)
        rounded = np.zeros(columns.shape, np.float32)
        partners = _find_pair_partners(scaled.shape[2:]) if paired else np.full(len(columns), -1)
        is_rounded = np.zeros(len(columns) + 1, bool)  # the last stands for "no partner"
        for indices, feedback in self._iter_feedback_matrices():
            targets = columns[indices]
            errors = targets.copy()
            for start in range(0, len(indices), _BATCH_SIZE):
                stop = min(start + _BATCH_SIZE, len(indices))
                carried = feedback[:, start:stop, :start] @ errors[:start].swapaxes(0, 1)
                targets[start:stop] += carried.swapaxes(0, 1)
                for step in range(start, stop):
                    index, partner = indices[step], partners[indices[step]]
                    carried = feedback[:, step, None, start:step] @ errors[start:step].swapaxes(
                        0, 1
                    )
                    values = np.rint(targets[step] + carried[:, 0])
                    if is_rounded[partner]:
                        other = rounded[partner]
                        values = np.maximum(values, -_MAX_PAIR_SUM - other)
                        values = np.minimum(values, _MAX_PAIR_SUM - other)
                    rounded[index] = np.minimum(np.maximum(values, -INT8_MAX), INT8_MAX)
                    errors[step] -= rounded[index]
                    is_rounded[index] = True
        return np.moveaxis(rounded, 0, -1).reshape(scaled.shape).astype(np.int8, order="C")

    def _iter_feedback_matrices(self) -> Iterator[tuple[Array, Array]]:
        """For each block, yield its indices in rounding order, and a matrix for each group.

        Element `[i, j]` is the share of the error of step `j` that step `i` compensates.
        """
        for block, moments in zip(self._blocks, self._moments):
            if not np.isfinite(moments).all():  # float32 overflowed, so round to nearest
                moments = np.zeros_like(moments)
            powers = np.diagonal(moments, axis1=1, axis2=2).astype(np.float64)
            order = powers.sum(0).argsort(kind="stable")  # the largest inputs are rounded first
            damped = moments.take(order, 1).take(order, 2).astype(np.float64)
            share = _MIN_DAMPING + _DAMPING_SLOPE * len(order) / max(self._drawn_count, 1)
            damping = min(share, 1) * (powers[:, order] + powers.mean(1, keepdims=True)) + 1e-30
            damped[:, np.arange(len(order)), np.arange(len(order))] += damping
            factor = np.linalg.cholesky(damped)
            factor /= np.diagonal(factor, axis1=1, axis2=2)[:, None].copy()
            yield block.start + order[::-1], factor.mT[:, ::-1, ::-1].astype(np.float32, order="C")
