"""Partitioning of a graph into horizontal bands, which are laid out separately."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

#: A band ends at the narrowest cut between these node counts, so a smaller graph stays whole.
_BAND_NODE_COUNTS = (50, 120)


@dataclass
class Band:
    """Consecutive layers of a graph. Each int is the index of a node in the whole graph."""

    nodes: list[int] = field(default_factory=list)
    #: The edges whose target is in this band.
    edges: list[tuple[int, int]] = field(default_factory=list)
    #: The nodes of this band or an earlier one that have an edge to a later band.
    exits: list[int] = field(default_factory=list)


def partition_into_bands(node_count: int, edges: Sequence[tuple[int, int]]) -> list[Band]:
    """Cut between the layers that the fewest values cross. Each edge goes to a later node."""
    layers = _assign_layers(node_count, edges)
    last_layers = list(layers)  # of each node's last consumer
    for source, target in edges:
        last_layers[source] = max(last_layers[source], layers[target])
    band_indices = _assign_bands(layers, last_layers)
    bands = [Band() for _ in range(band_indices[-1] + 1)]
    for node, (layer, last_layer) in enumerate(zip(layers, last_layers)):
        bands[band_indices[layer]].nodes.append(node)
        for band in bands[band_indices[layer] : band_indices[last_layer]]:
            band.exits.append(node)
    for source, target in edges:
        bands[band_indices[layers[target]]].edges.append((source, target))
    return bands


def _assign_layers(node_count: int, edges: Sequence[tuple[int, int]]) -> list[int]:
    """Each node is directly above its first consumer, so that a weight crosses no cut."""
    layers, ordered_edges = [0] * node_count, sorted(edges)
    for source, target in ordered_edges:
        layers[target] = max(layers[target], layers[source] + 1)
    for source, group in itertools.groupby(reversed(ordered_edges), key=lambda edge: edge[0]):
        layers[source] = min(layers[target] for _, target in group) - 1
    return layers


def _assign_bands(layers: Sequence[int], last_layers: Sequence[int]) -> list[int]:
    """Return the band index of each layer."""
    widths, ended_counts = [0] * (max(layers) + 1), [0] * (max(layers) + 1)
    for layer, last_layer in zip(layers, last_layers):
        widths[layer] += 1
        ended_counts[last_layer] += 1
    # For the cut above each layer: the nodes above it, and those of them with an edge across it.
    totals = list(itertools.accumulate(widths, initial=0))
    crossings = [a - b for a, b in zip(totals, itertools.accumulate(ended_counts, initial=0))]
    band_indices: list[int] = []
    while (start := len(band_indices)) < len(widths):
        first, last = (
            bisect.bisect_left(totals, totals[start] + node_count, hi=len(widths))
            for node_count in _BAND_NODE_COUNTS
        )
        end = min(range(first, last + 1), key=crossings.__getitem__)
        if totals[-1] - totals[end] < _BAND_NODE_COUNTS[0]:  # the remainder is too small for a band
            end = len(widths)
        band_indices += [band_indices[-1] + 1 if start else 0] * (end - start)
    return band_indices
