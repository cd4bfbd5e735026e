import numpy as np
import pytest

import megengine_reference
from mgekit.runtime.backends.private_import import import_onnxruntime

import_onnxruntime()  # before any test imports it with its telemetry on

SKIPPED_KEY = "mgekit/skipped"


def pytest_addoption(parser):
    parser.addoption(
        "--last-skipped",
        action="store_true",
        help="run only what the last run without this option skipped, as for a missing package",
    )


def pytest_collection_modifyitems(config, items):
    if config.getoption("last_skipped"):
        skipped = set(config.cache.get(SKIPPED_KEY, []))  # tests, and whole modules
        items[:] = [x for x in items if {x.nodeid, x.nodeid.partition("::")[0]} & skipped]


def pytest_terminal_summary(terminalreporter, config):
    if hasattr(config, "cache") and not config.getoption("last_skipped"):
        config.cache.set(SKIPPED_KEY, [x.nodeid for x in terminalreporter.stats.get("skipped", [])])


def pytest_runtest_setup(item):
    if item.get_closest_marker("megengine") and not megengine_reference.PYTHON:
        pytest.skip("MEGENGINE_PYTHON is not set")


@pytest.fixture
def t():
    from harness import CaseContext

    return CaseContext(np.random.default_rng(0))
