"""Small networks dumped by MegEngine, with the outputs that it computed."""

import json
from pathlib import Path

import numpy as np

import mgekit

NETWORKS_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "networks"
DIGITS = Path(__file__).parents[2] / "examples" / "digits"
CASES = {
    case["name"]: case
    for case in json.loads((NETWORKS_DIRECTORY / "cases.json").read_text("utf-8"))
}


def load_network(name):
    return mgekit.load(NETWORKS_DIRECTORY / CASES[name]["model"])


def load_samples(name):
    for file in CASES[name]["samples"]:
        with np.load(NETWORKS_DIRECTORY / file) as saved:
            inputs = {key[3:]: saved[key] for key in saved if key.startswith("in:")}
            yield inputs, [saved[f"out:{i}"] for i in range(len(saved) - len(inputs))]


def assert_outputs_match(name, actual, expected):
    assert [(x.shape, x.dtype) for x in actual] == [(x.shape, x.dtype) for x in expected]
    for a, b in zip(actual, expected):
        tolerances = CASES[name]["rtol"], CASES[name]["atol"]
        np.testing.assert_allclose(a.astype(float), b.astype(float), *tolerances)
