"""A large graph is laid out in bands, which must join into one valid diagram."""

import itertools
import random

import numpy as np
import pytest

from mgekit.visualization.bands import partition_into_bands
from mgekit.visualization.node_layout import compute_layout

pytest.importorskip("graphlay")

NODE_COUNT = 330
CHAIN = [(node, node + 1) for node in range(NODE_COUNT - 1)]
GRAPHS = {
    "residual": CHAIN + [(node, node + 4) for node in range(0, NODE_COUNT - 4, 4)],
    "shared mask": CHAIN + [(0, node) for node in range(10, NODE_COUNT, 10)],
    "long skips": CHAIN + [(node, NODE_COUNT - 1 - node) for node in range(0, 150, 40)],
    "weights first": [*CHAIN[165:], *((node, node + 165) for node in range(165))],
    "parallel chains": [(node, node + 3) for node in range(NODE_COUNT - 3)],
    "side outputs": [(node - 2 + node % 2, node) for node in range(1, NODE_COUNT)],
    "no edges": [],
}


@pytest.mark.parametrize("name", GRAPHS)
def test_nodes_are_disjoint_and_each_edge_is_drawn(name):
    rng, edges = random.Random(0), GRAPHS[name]
    sizes = [(rng.randrange(66, 160), rng.choice([39, 54])) for _ in range(NODE_COUNT)]
    centres, routes = compute_layout(sizes, edges)
    centres, half_sizes = np.array(centres), np.array(sizes) / 2

    def find_nodes(point, margin):
        return np.flatnonzero((abs(centres - point) < half_sizes + margin).all(axis=1)).tolist()

    for node, centre in enumerate(centres):
        assert find_nodes(centre, half_sizes[node]) == [node]
    drawn_edges, port_sources = [], {}
    for route in routes:
        # A route starts at its source, or branches from an earlier route of that source.
        (source,) = find_nodes(route[0], 1) or [port_sources[tuple(np.round(route[0]))]]
        port_sources |= dict.fromkeys(map(tuple, np.round(route)), source)
        drawn_edges.append((source, *find_nodes(route[-1], 1)))
        for start, end in itertools.pairwise(route):
            assert not find_nodes(np.add(start, end) / 2, -1)
    assert sorted(drawn_edges) == sorted(edges)


def test_bands_end_at_articulation_points():
    bands = partition_into_bands(NODE_COUNT, GRAPHS["residual"])
    assert [band.exits for band in bands] == [[52], [104], [156], [208], [260], []]
    assert [node for band in bands for node in band.nodes] == list(range(NODE_COUNT))
