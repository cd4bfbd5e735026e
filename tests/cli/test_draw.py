"""The `mgekit draw` command."""

import re
from pathlib import Path
from xml.etree import ElementTree

import mgekit
from mgekit import ops

SVG = "{http://www.w3.org/2000/svg}"


def read_headings(path):
    groups = ElementTree.parse(path).iter(f"{SVG}g")
    return [g.find(f"{SVG}text").text for g in groups if g.get("class") == "node"]


def test_weights_and_shape_arithmetic_are_hidden_by_default(cli):
    x = ops.input("x", "float32", (2, 3, 4))
    y = ops.tanh(x * 2).reshape(ops.shape_of(-x)[0], -1)
    mgekit.save(mgekit.Model({"y": y}), "m.mge")
    cli("draw m.mge m.svg")
    assert read_headings("m.svg") == ["x", "MUL", "TANH", "Reshape", "y"]
    cli("draw m.mge m.svg --all")
    assert "GetVarShape" in read_headings("m.svg")
    cli("draw m.mge m.dot")
    assert re.findall(r"n(\d) -> n(\d)", Path("m.dot").read_text("utf-8")) == [
        (str(i), str(i + 1)) for i in range(4)
    ]


def test_default_target_is_an_html_page(cli):
    cli("draw digits.mge")
    assert "<svg" in Path("digits.mge.html").read_text("utf-8")


def test_oversized_graph_error_suggests_dot(cli, monkeypatch):
    monkeypatch.setenv("MGEKIT_MAX_DRAWN", "5")
    assert "write .dot" in cli("draw digits.mge", status=1).error
