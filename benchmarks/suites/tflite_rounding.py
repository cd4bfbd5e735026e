"""The difference between LiteRT's and MegEngine's int8 outputs, for models and for subgraphs.

A difference of 1 LSB early in a network is amplified by later layers. Each subgraph between 8-bit
tensors is therefore also converted alone, and run on the reference's values for its inputs. If each
is within 1 LSB, the whole model differs only by rounding.
"""

import json
from pathlib import Path

import numpy as np

import mgekit
from benchmarks.tables import Table
from mgekit.api.convert.tflite_target import run_in_litert
from mgekit.export.tflite import export_tflite
from mgekit.graph.rewrite import rewrite_outputs


def add_arguments(parser):
    parser.add_argument("corpus_directory", type=Path, help="the corpus's group `quantized`")


def convert_and_run(model, feeds):
    feeds = {x.name: feeds[x.name] for x in model.inputs}
    content, integers, floats = export_tflite(model, {name: x.shape for name, x in feeds.items()})
    return run_in_litert(content, model, False, feeds), f"{integers} of {integers + floats}"


def measure_max_subgraph_error(model, feeds):
    """Return the largest error, in LSB, that any subgraph adds by itself."""
    computed = (var for op in model.operators if op.inputs for var in op.outputs)
    boundaries = [var for var in computed if var.dtype.is_quantized and var.dtype.bits <= 8]
    if not boundaries:
        return 0
    values = mgekit.Session(mgekit.Model(boundaries), backend="numpy").run(feeds)
    placeholders = {
        var: mgekit.ops.input(f"mark{i}", var.dtype, value.shape)
        for i, (var, value) in enumerate(zip(boundaries, values))
    }
    feeds = feeds | {x.name: value for x, value in zip(placeholders.values(), values)}
    max_error = 0
    for var, expected in zip(boundaries, values):
        others = {boundary: x for boundary, x in placeholders.items() if boundary is not var}
        (subgraph_output,) = rewrite_outputs([var], others)
        (actual,), _ = convert_and_run(mgekit.Model({"y": subgraph_output}), feeds)
        max_error = max(max_error, np.abs(actual.astype(int) - expected).max())
    return max_error


def run_suite(options):
    corpus_directory, table = options.corpus_directory, Table("int8 in LiteRT:", "Model")
    cases, passed_count = json.loads((corpus_directory / "cases.json").read_text("utf-8")), 0
    for case in cases:
        model = mgekit.load(corpus_directory / case["models"][-1])
        with np.load(corpus_directory / case["samples"][0]) as sample:
            feeds = {x.name: sample[f"in:{x.name}"] for x in model.inputs}
            expected = [sample[f"out:{i}"].astype(float) for i in range(len(model.outputs))]
        actual, layers = convert_and_run(model, feeds)
        is_within = all(
            np.allclose(a, b, case["rtol"], case["atol"]) for a, b in zip(actual, expected)
        )
        passed_count += is_within
        max_error = None if is_within else int(measure_max_subgraph_error(model, feeds))
        cells = {"Layers in integers": layers, "Within tolerance": "yes" if is_within else "no"}
        table.add_row(case["name"], cells | {"Largest subgraph error, LSB": max_error})
    table.print_markdown()
    print(f"{passed_count} of {len(cases)} are within their tolerance.")
