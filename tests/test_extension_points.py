"""The pass and the back end that docs/architecture.md shows work as they are written."""

import re
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import onnx.reference
import pytest

import mgekit
from mgekit import ops
from mgekit.export import pipeline
from mgekit.export.onnx import serialize
from mgekit.onnx_ir import rewrite
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Graph
from mgekit.runtime.backends import protocol, registry
from mgekit.transforms.passes import pattern_matching
from mgekit.transforms.simplify import simplify

PAGE = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text("utf-8")


@pytest.fixture
def examples(monkeypatch):
    module = ModuleType("architecture_examples")
    for source in (onnx, onnx.reference, pipeline, serialize, rewrite, protocol, pattern_matching):
        vars(module).update((key, x) for key, x in vars(source).items() if key[0] != "_")
    sections = PAGE[PAGE.index("## Adding a pass") : PAGE.index("## Tests")]
    exec("\n".join(re.findall(r"```text\n(.*?)```", sections, re.S)), vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


def test_peephole_rule(examples):
    x = ops.input("x", "float32", (2,))
    y = ops.negative(ops.negative(x))
    rules = examples.index_rules(examples.create_rule_set(examples.eliminate_double_negation))
    assert simplify([y], {x: x}, lambda op: True, rules)[y] is x


def test_ir_pass(examples):
    g = Emitter(20)
    x = g.placeholder("float32", (2,))
    graph = examples.expand_reciprocal(Graph([x], [g.op("Reciprocal", x)], g.nodes))
    assert [node.op_type for node in graph.nodes] == ["Div"]


def test_back_end(examples, monkeypatch):
    name = examples.OnnxReference.name
    monkeypatch.setitem(registry._BACKEND_CLASSES, name, f"{examples.__name__}:OnnxReference")
    monkeypatch.setattr(registry, "BACKENDS", (name,))
    session = mgekit.Session(mgekit.Model(ops.input("x", "float32", (2,)) * 2), backend=name)
    assert session(np.float32([1, 2]))[0].tolist() == [2, 4] and session.engines == {name}
