"""Random graphs of common operators, which meet the peephole rules and the back ends' own fusions.

`tests/support/compose.py` runs many more seeds.
"""

import importlib.util

import numpy as np
import pytest

import mgekit
from compose import find_megengine_failures, find_seed_failures
from compositions.execution_paths import CompositionCase, create_model
from compositions.graphs import RandomGraph


# 1217, 2343 and 2909 break fusions of ONNX Runtime. 1299 and 2499 seem to hard-code the batch.
@pytest.mark.parametrize("seed", [*range(20), 1217, 1299, 2343, 2499, 2909])
def test_every_route_agrees_with_numpy(seed):
    assert not find_seed_failures(seed)


@pytest.mark.megengine
def test_megengine_runs_what_was_saved():
    assert not find_megengine_failures(range(200))


@pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="no OpenVINO")
def test_openvino_agrees_with_numpy():
    accepted_count = 0
    for seed in range(40):
        graph = RandomGraph(seed)
        model = create_model([graph.items[len(graph.names) + 3].var])  # it rejects most long graphs
        session = mgekit.Session(model, backend="openvino", threads=1)
        case = CompositionCase(graph, model, graph.example_dims, np.random.default_rng(seed))
        case.check(lambda feeds, s=session: s(*(feeds[x.name] for x in s.model.inputs)))
        accepted_count += session.engines == {"openvino"}
    assert accepted_count >= 20, "most of these graphs were left to ONNX Runtime"
