"""Measures the error of a quantized model against its source, over all samples."""

import math
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import numpy as np

from mgekit.dtypes import Array
from mgekit.graph.model import Model
from mgekit.graph.nodes import Var
from mgekit.verification.metrics import RelativeL2Error
from mgekit.verification.tolerances import infer_precisions

#: A group of channels may have this many times the error of a whole output.
CHANNEL_ERROR_FACTOR = 2
#: Channels are grouped by how many times they are this factor below the magnitude of the tensor.
_MAGNITUDE_RATIO = 4
#: The probability that a channel falls outside its group only because it has few values.
_MISGROUPING_PROBABILITY = 1e-3
#: The floor of a channel's magnitude, as a fraction of the largest or of 1. Without it, the
#: probabilities of classes that no sample has would decide the error.
_MIN_MAGNITUDE = 0.01


class Spool[Item]:
    """A sequence in an unnamed temporary file, which can be iterated any number of times."""

    def __init__(self, items: Iterable[Item], stack: ExitStack) -> None:
        """`stack` closes the file."""
        self._file: IO[bytes] = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._offsets = []
        for item in items:
            self._offsets.append(self._file.tell())
            pickle.dump(item, self._file)

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, index: int) -> Item:
        self._file.seek(self._offsets[index])
        return pickle.load(self._file)  # only this object can write the file

    def __iter__(self) -> Iterator[Item]:
        return map(self.__getitem__, range(len(self)))


def find_measured_tensors(model: Model) -> dict[Var, list[str]]:
    """The tensors whose errors are bounded, each with the names of the outputs that it stands for.

    A near-tie can change an index or a mask, and every value that an index selects. For such an
    output, these are the scores and the values that the decision is made from.
    """
    precisions = infer_precisions(model.operators)

    def is_real_valued(var: Var) -> bool:
        return var.dtype.is_float or var.dtype.is_quantized

    selected: set[Var] = set()
    for op in model.operators:
        has_index = op.type == "CondTake" or any(
            x.dtype == "int32" and precisions[x].is_discrete and x.owner.type != "GetVarShape"
            for x in op.inputs
        )
        if has_index or not selected.isdisjoint(op.inputs):
            selected.update(op.outputs)
    measured_tensors: dict[Var, list[str]] = {}
    for output, name in zip(model.outputs, model.output_names):
        frontier, visited = [output], {output}
        for var in frontier:
            precision = precisions[var]
            if not precision.depends_on_inputs or not var.owner.inputs:
                continue
            is_stable = not (var in selected or precision.is_discrete or precision.is_random)
            if is_stable and is_real_valued(var) and var.shape is not None:
                measured_tensors.setdefault(var, []).append(name)
            elif var.owner.type != "GetVarShape":
                frontier += [x for x in dict.fromkeys(var.owner.inputs) if x not in visited]
                visited.update(var.owner.inputs)
    return measured_tensors


class TensorError(NamedTuple):
    #: The relative L2 error of the whole tensor, and the largest of a group of its channels.
    overall: float
    channels: float
    #: For class scores, the share of samples with the same top class.
    agreement: float | None

    @property
    def value(self) -> float:
        """The number that `max_error` bounds."""
        return max(self.overall, self.channels / CHANNEL_ERROR_FACTOR)


@dataclass
class _ChannelGroups:
    """The channels along one axis, in groups of similar magnitude."""

    axis: int
    #: For each channel, the index of its group.
    indices: Array
    #: For each group, the sum of its squared values.
    squared_norms: Array


def _sum_channels(x: Array, axis: int) -> Array:
    return x.sum(tuple(other for other in range(x.ndim) if other != axis))


def _group_channels(squares: Array, nonzero_counts: Array, count: int, axis: int) -> _ChannelGroups:
    """Group channels that have `count` values each, whose squares have the sums `squares`."""
    floor = _MIN_MAGNITUDE * min(math.sqrt(squares.max() / count), 1)
    squares = np.maximum(squares, count * floor**2)
    ratio = _MAGNITUDE_RATIO * _MISGROUPING_PROBABILITY ** (-1 / count)
    indices = np.maximum(np.log(squares.mean() / squares) // np.log(ratio**2), 0)
    # The few values that pass the ReLU of a mostly inactive channel say nothing about its scale.
    indices[nonzero_counts < count / 2] = -1
    indices = np.unique(indices, return_inverse=True)[1]
    return _ChannelGroups(axis, indices, np.bincount(indices, squares))


class TensorErrorMeter:
    """Compares one tensor with its expected values, overall and for each group of channels."""

    def __init__(self, expected_values: Iterable[Array]) -> None:
        self._squared_norm = 0.0
        totals: dict[int, Any] = {}
        dims: dict[int, set[int]] = {}
        for x in map(_zero_nonfinite, expected_values):
            squares = np.square(x)
            self._squared_norm += squares.sum()
            for axis in {1, x.ndim - 1} if x.ndim > 1 and x.size else ():  # channels first or last
                dims.setdefault(axis, set()).add(x.shape[axis])
                if len(dims[axis]) == 1:
                    parts = [_sum_channels(y, axis) for y in (squares, x != 0, np.ones_like(x))]
                    totals[axis] = totals.get(axis, 0) + np.array(parts)
        groupings = [
            _group_channels(squares, nonzero_counts, int(counts[0]), axis)
            for axis, (squares, nonzero_counts, counts) in totals.items()
            if len(dims[axis]) == 1 and squares.any()
        ]
        self._groupings = [groups for groups in groupings if len(groups.squared_norms) > 1]

    def create_probe(self, expected: Array, random: np.random.Generator) -> Array:
        """Random signs, scaled so that a product with an error estimates the relative error."""
        weights = np.full((1,) * expected.ndim, 1 / (self._squared_norm + 1e-30))
        for groups in self._groupings if expected.size else ():
            norms = groups.squared_norms[groups.indices] * CHANNEL_ERROR_FACTOR**2
            weights = np.maximum(
                weights, 1 / norms.reshape(-1, *[1] * (expected.ndim - groups.axis - 1))
            )
        return (random.choice([-1, 1], expected.shape) * np.sqrt(weights)).astype(expected.dtype)

    def create_accumulator(self) -> ErrorAccumulator:
        return ErrorAccumulator(self._groupings)


def _zero_nonfinite(x: Array) -> Array:
    return np.nan_to_num(x.astype(np.float64), nan=0, posinf=0, neginf=0)


class ErrorAccumulator:
    def __init__(self, groupings: Sequence[_ChannelGroups]) -> None:
        self._groupings, self._overall = groupings, RelativeL2Error()
        self._channel_errors = [np.zeros(len(groups.indices)) for groups in groupings]
        self._row_count = self._agreeing_count = 0

    def add_sample(self, expected: Array, actual: Array) -> None:
        if expected.shape != actual.shape or (np.isfinite(expected) != np.isfinite(actual)).any():
            self._overall.squared_error = math.inf
            return
        if expected.ndim > 1 and expected.size == len(expected) * expected.shape[1] > len(expected):
            self._row_count += len(expected)
            self._agreeing_count += int((expected.argmax(1) == actual.argmax(1)).sum())
        expected, actual = _zero_nonfinite(expected), _zero_nonfinite(actual)
        self._overall.add_sample(expected, actual)
        for groups, errors in zip(self._groupings, self._channel_errors) if actual.size else ():
            errors += _sum_channels(np.square(actual - expected), groups.axis)

    def compute_error(self) -> TensorError:
        squares = [
            (np.bincount(groups.indices, errors) / groups.squared_norms).max()
            for groups, errors in zip(self._groupings, self._channel_errors)
        ]
        overall = self._overall.value
        agreement = self._agreeing_count / self._row_count if self._row_count else None
        return TensorError(overall, math.sqrt(max(squares, default=overall**2)), agreement)
