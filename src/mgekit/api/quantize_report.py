"""The report of `quantize`."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field

from mgekit.api.quantize_check import (
    CHANNEL_ERROR_FACTOR,
)
from mgekit.api.report import Report, format_table
from mgekit.graph.formatting import pluralize

MAX_LISTED_LAYERS = 5


class Quantization(Report):
    """The accuracy of a quantized model on its samples. Each error is a relative L2 error.

    Attributes:
        samples: The number of calibration samples.
        errors: For each output's name, its error. For an index, a mask or the values that an
            index selects, it is the largest error of the tensors that the decision is made from.
        losses: For each layer that computes in int8, the estimated error that it adds to the
            outputs, in descending order.
        float_layers: For each layer that was not quantized, the reason.
        weight_only_layers: The layers that store int8 weights but compute in float32.
        channel_errors: For each output's name, the largest error of a group of channels with
            similar magnitudes.
        agreements: For each output of class scores, the share of samples, from 0 to 1, whose top
            class is that of the float model.
    """

    samples: int
    errors: Mapping[str, float]
    losses: Mapping[str, float]
    float_layers: Mapping[str, str]
    weight_only_layers: tuple[str, ...] = ()
    channel_errors: Mapping[str, float] = field(default_factory=dict)
    agreements: Mapping[str, float] = field(default_factory=dict)

    def _format_lines(self) -> Iterator[str]:
        layer_count = len(self.losses) + len(self.weight_only_layers) + len(self.float_layers)
        total, samples = pluralize(layer_count, "layer"), pluralize(self.samples, "sample")
        yield f"Quantized {len(self.losses)} of {total}, on {samples}."
        yield "The relative L2 error of each output, on those samples:"
        rows = [
            (name, f"{error:.2%}", self._format_details(name))
            for name, error in self.errors.items()
        ]
        yield from format_table(rows, "<><", 2)
        if self.losses:
            yield "The int8 layers with the largest estimated effects on the outputs:"
            largest = itertools.islice(self.losses.items(), MAX_LISTED_LAYERS)
            yield from format_table([(name, f"{loss:.2%}") for name, loss in largest], "<>", 2)
        if names := self.weight_only_layers:
            yield f"Int8 weights only, to stay within the error budget: {_format_names(names)}"
        for reason in dict.fromkeys(self.float_layers.values()):
            matches = [name for name, other in self.float_layers.items() if other == reason]
            yield f"Not quantized ({reason}): {_format_names(matches)}"

    def _format_details(self, name: str) -> str:
        details = []
        if self.channel_errors.get(name, 0) > CHANNEL_ERROR_FACTOR * self.errors[name]:
            details.append(f"{self.channel_errors[name]:.2%} in some channels")
        if name in self.agreements:
            details.append(f"same top class in {self.agreements[name]:.1%}")
        return ", ".join(details)


def _format_names(names: Sequence[str]) -> str:
    remaining_count = len(names) - MAX_LISTED_LAYERS
    suffix = f" and {remaining_count} more" if remaining_count > 0 else ""
    return ", ".join(names[:MAX_LISTED_LAYERS]) + suffix
