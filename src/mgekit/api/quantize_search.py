"""The search for the model with the most int8 layers within the error budget."""

import gc
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mgekit.api.quantize_check import (
    Spool,
    TensorError,
    TensorErrorMeter,
)
from mgekit.api.quantize_report import MAX_LISTED_LAYERS, Quantization
from mgekit.data.input_spec import quote_names
from mgekit.dtypes import FLOAT32, Array
from mgekit.errors import RunError
from mgekit.graph.model import Model
from mgekit.graph.nodes import Var
from mgekit.runtime.session import Session
from mgekit.transforms.quantization.quantizer import Probe, Quantizer
from mgekit.transforms.quantization.sensitivity import (
    LayerSelection,
    Sensitivities,
    search_selection,
)
from mgekit.transforms.quantization_params import rewrite_fake_quantizers
from mgekit.transforms.simplify import fold_constant_subgraphs
from mgekit.verification.reference_runner import InputArrays

#: The effect of each layer is estimated from one backward pass for each sample, within these
#: bounds. The minimum is enough to rank the layers in a report.
_MIN_PROBE_COUNT, _MAX_PROBE_COUNT = 4, 12
_BUDGET_REASON = "it exceeds the error budget"


class FloatReference:
    """The float model's results on one set of samples."""

    def __init__(
        self,
        name: str,
        model: Model,
        measured_tensors: Mapping[Var, Sequence[str]],
        samples: Spool[InputArrays],
        stack: ExitStack,
    ) -> None:
        self.name, self.samples, self._measured_tensors = name, samples, measured_tensors
        self._indices = [model.outputs.index(var) for var in measured_tensors]
        self._expected = Spool(map(list, self._run_model(model)), stack)
        self._meters = [
            TensorErrorMeter(arrays[index] for arrays in self._expected)
            for index in range(len(measured_tensors))
        ]

    def _run_model(self, model: Model) -> Iterator[Sequence[Array]]:
        outputs = [model.outputs[index] for index in self._indices]
        if any(op.rules.is_fake_quantizer for op in model.operators):
            # A session runs QDQ pairs several times as fast as the fake quantizers they replace.
            for apply_pass in (fold_constant_subgraphs, rewrite_fake_quantizers):
                outputs = list(map(apply_pass(outputs).__getitem__, outputs))
        outputs = [y.astype(FLOAT32) if y.dtype != FLOAT32 else y for y in outputs]
        return compute_values(outputs, self.samples) if outputs else iter(())

    def measure_errors(self, model: Model) -> dict[str, TensorError]:
        """For each output's name, the error of the worst tensor that stands for it."""
        accumulators = [meter.create_accumulator() for meter in self._meters]
        for expected, actual in zip(self._expected, self._run_model(model)):
            for accumulator, *arrays in zip(accumulators, expected, actual):
                accumulator.add_sample(*arrays)
        errors: dict[str, list[TensorError]] = {}
        for names, accumulator in zip(self._measured_tensors.values(), accumulators):
            for name in names:
                errors.setdefault(name, []).append(accumulator.compute_error())
        return {name: max(values, key=lambda x: x.value) for name, values in errors.items()}

    def iter_probes(self, probe_count: int) -> Iterator[Probe]:
        """Yield probes that are spread over the samples, and that stand for all of them."""
        random, count = np.random.default_rng(0), len(self.samples)
        for index in (step * count // probe_count for step in range(probe_count)):
            expected = self._expected[index] if self._meters else []
            gradients = [
                meter.create_probe(x, random) * math.sqrt(count / probe_count)
                for meter, x in zip(self._meters, expected)
            ]
            yield Probe(self.samples[index], dict(zip(self._indices, gradients)))


class _Candidate(NamedTuple):
    selection: LayerSelection
    model: Model
    #: For each reference, the error of each output.
    errors: list[dict[str, TensorError]]

    @property
    def largest_error(self) -> float:
        return max((x.value for errors in self.errors for x in errors.values()), default=0)


class BudgetSearch:
    """Finds the model with the most int8 layers that is within `max_error` on every reference."""

    def __init__(
        self, quantizer: Quantizer, references: Sequence[FloatReference], max_error: float
    ) -> None:
        self._quantizer, self._references, self._max_error = quantizer, references, max_error
        self._first_candidate = self._measure_selection(LayerSelection(frozenset(quantizer.layers)))

    @cached_property
    def _sensitivities(self) -> Sensitivities:
        """These are measured on the reference with the largest error when all layers are int8."""
        errors = [
            max((x.value for x in errors.values()), default=0)
            for errors in self._first_candidate.errors
        ]
        reference = self._references[int(np.argmax(errors))]
        probe_count = _MIN_PROBE_COUNT
        if max(errors) > self._max_error:  # the search uses them
            probe_count = min(max(len(reference.samples), probe_count), _MAX_PROBE_COUNT)
        return self._quantizer.measure_sensitivities(list(reference.iter_probes(probe_count)))

    def _measure_selection(self, selection: LayerSelection) -> _Candidate:
        model = self._quantizer.build_model(selection)
        return _Candidate(selection, model, [x.measure_errors(model) for x in self._references])

    def find_candidate(self) -> _Candidate:
        first = self._first_candidate
        if first.largest_error <= self._max_error or not self._quantizer.layers:
            return first
        selections, predictions = zip(*self._sensitivities.list_selections())

        def measure_index(index: int) -> tuple[float, _Candidate]:
            candidate = self._measure_selection(selections[index])
            return candidate.largest_error, candidate

        candidate = search_selection(
            predictions, measure_index, first.largest_error, self._max_error
        )
        if candidate is None:
            raise self._create_budget_error(first)
        return candidate

    def _create_budget_error(self, first: _Candidate) -> RunError:
        reference, name, error = max(
            (
                (reference.name, name, error)
                for reference, errors in zip(self._references, first.errors)
                for name, error in errors.items()
            ),
            key=lambda entry: entry[2].value,
        )
        details = f"{error.overall:.1%}"
        if error.value > error.overall:
            details += f" ({error.channels:.1%} in some channels)"
        layers = quote_names(list(self._rank_layers(first))[:MAX_LISTED_LAYERS])
        return RunError(
            f"in int8, the output {name!r} has a relative L2 error of {details} on {reference}, "
            "and int8 weights in only one layer also exceed max_error= "
            f"(currently {self._max_error:g}). The layers with the largest effects are {layers}"
        )

    def _rank_layers(self, candidate: _Candidate) -> dict[str, float]:
        if not candidate.selection.int8:
            return {}
        effects, labels = self._sensitivities.compute_layer_effects(), self._quantizer.layers
        ranked = sorted(effects, key=lambda op: -effects[op])
        return {labels[op]: effects[op] for op in ranked if op in candidate.selection.int8}

    def create_report(self, candidate: _Candidate) -> Quantization:
        (int8, weight_only, _), errors = candidate.selection, candidate.errors[0]
        labels = self._quantizer.layers
        excluded = [name for op, name in labels.items() if op not in int8 | weight_only]
        return Quantization(
            len(self._references[0].samples),
            {name: error.overall for name, error in errors.items()},
            self._rank_layers(candidate),
            self._quantizer.float_layers | dict.fromkeys(excluded, _BUDGET_REASON),
            tuple(name for op, name in labels.items() if op in weight_only),
            {name: error.channels for name, error in errors.items()},
            {name: x.agreement for name, x in errors.items() if x.agreement is not None},
        )


def compute_values(
    variables: Sequence[Var], samples: Iterable[InputArrays]
) -> Iterator[Sequence[Array]]:
    # The previous stage's graphs are cycles of few objects, which hold copies of the weights.
    gc.collect()
    session = Session(Model(variables))
    for sample in samples:
        yield session.run({str(x.name): sample[str(x.name)] for x in session.model.inputs})
