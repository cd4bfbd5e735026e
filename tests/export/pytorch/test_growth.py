import cProfile
import pstats

import numpy as np

import mgekit
from mgekit import ops
from mgekit.export.pytorch import to_source


def count_export_calls(block_count):
    """The number of function calls is a deterministic measure of the work."""
    y = ops.input("x", "float32", (1, 2, 2, 2))
    for block in range(block_count):
        x = y
        for layer in (0, 2):
            weight = ops.parameter(np.ones((2, 2, 1, 1)), f"blocks.{block}.body.{layer}.weight")
            y = ops.relu(ops.conv2d(y, weight))
        y = y + x
    profile = cProfile.Profile()
    source_code, _ = profile.runcall(to_source, mgekit.Model(y), None)
    assert source_code.count("nn.Conv2d(") == 2  # all blocks share one class
    return pstats.Stats(profile).total_calls


def test_work_is_linear_in_the_number_of_submodules():
    count_export_calls(2)  # imports and caches
    assert count_export_calls(100) < 10 * count_export_calls(10)
