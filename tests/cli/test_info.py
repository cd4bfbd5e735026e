import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import mgekit
from mgekit import ops, params
from mgekit.graph.nodes import apply
from mgekit.operators import cost


def test_info_counts_parameters_and_multiply_adds(cli):
    macs = 8 * 8 * 16 * 9 + 4 * 4 * 32 * 16 * 9 + 128 * 10
    assert f"6,090 parameters (24.4 kB), {macs:,} multiply-adds" in cli("info digits.mge").out
    report = json.loads(cli("info digits.mge --json --shape 3,1,8,8").out)
    assert report["multiply_adds"] == 3 * macs
    assert [(x["name"], x["shape"]) for x in report["outputs"]] == [("scores", [3, 10])]
    first = next(row for row in report["operators"] if row["type"] == "Convolution")
    assert (first["parameters"], first["params"]["pad_h"]) == (144, 1)
    assert sum(row["parameters"] for row in report["operators"]) == report["parameters"]
    assert "73,728  net.conv2.Convolution" in cli("info digits.mge --operators").out


def build_convolution_case(op_type, shapes, **fields):
    return op_type, shapes, params.Convolution(**fields)


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (
            build_convolution_case("Convolution", [(2, 6, 5, 5), (3, 4, 2, 3, 3)], sparse="GROUP"),
            2 * 9 * 12 * 18,
        ),
        (
            build_convolution_case("Convolution", [(2, 5, 7, 3), (4, 3, 3, 3)], format="NHWC"),
            2 * 15 * 4 * 27,
        ),
        (
            build_convolution_case(
                "Convolution", [(1, 2, 5, 5, 8), (1, 2, 3, 3, 8, 8)], format="NCHW88"
            ),
            9 * 8 * 16 * 9,
        ),
        (
            build_convolution_case(
                "ConvolutionBackwardData", [(4, 3, 2, 2), (1, 4, 5, 5)], stride_h=2
            ),
            25 * 4 * 12,
        ),
        (build_convolution_case("Local", [(2, 3, 4, 4), (2, 2, 3, 3, 3, 5)]), 2 * 4 * 5 * 27),
        (("Convolution3D", [(1, 2, 4, 4, 4), (3, 2, 3, 3, 3)], params.Convolution3D()), 8 * 3 * 54),
        (("MatrixMul", [(5, 3), (7, 5)], params.MatrixMul(True, True)), 3 * 5 * 7),
        (("BatchedMatrixMul", [(2, 3, 5), (2, 5, 7)], params.MatrixMul()), 2 * 3 * 5 * 7),
        (
            ("RNN", [(6, 2, 3), (2, 2, 4), (4, 19)], params.RNN(2, hidden_size=4)),
            6 * 2 * (4 * (3 + 4) + 4 * (4 + 4)),
        ),
    ],
)
def test_multiply_adds_match_the_formula(case, expected):
    op_type, shapes, param = case
    inputs = [ops.input(f"x{i}", "float32", shape) for i, shape in enumerate(shapes)]
    assert cost.count_multiply_adds(apply(op_type, inputs, param).owner) == expected


def test_data_dependent_cost_is_a_lower_bound(cli):
    x = ops.input("x", "float32", (6,))
    mgekit.save(mgekit.Model([x[x > 0][:, None] @ np.ones((1, 3), "float32")]), "m.mge")
    assert "at least 0 multiply-adds" in cli("info m.mge").out


def test_info_detects_a_checkpoint_by_content(cli):
    state = {"epoch": 3, "state": {"fc.weight": np.zeros((2, 5), "float32")}}
    Path("c.mge").write_bytes(pickle.dumps(state))
    rows = [line.split() for line in cli("info c.mge").out.splitlines()]
    assert ["epoch", "int", "3"] in rows
    assert ["fc.weight", "float32", "[2,5]"] in rows
    assert json.loads(cli("info c.mge --json").out)["parameters"] == 10


def test_inspection_neither_allocates_nor_sleeps(cli):
    x = ops.sleep(ops.input("x", "float32", (2**20, 2**20)), 1e6, host=True)
    mgekit.save(mgekit.Model({"y": x + 1}), "m.mge")
    for line in ("info m.mge", "check m.mge", "draw m.mge m.svg", "convert m.mge n.mge"):
        cli(line)
    assert "MGEKIT_MAX_TRIAL_BYTES" in cli("run m.mge", status=1).error
    assert "MGEKIT_MAX_TENSOR_BYTES" in cli("convert m.mge m.onnx", status=1).error
    cli("convert m.mge small.mge --shape 2,2 --tests add")
    assert "1 embedded test passed" in cli("check small.mge").out
