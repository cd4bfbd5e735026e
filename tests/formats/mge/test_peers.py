"""MegEngine, MegEngine Lite and Netron read the files that mgekit writes."""

import importlib.util
import shutil
from pathlib import Path

import numpy as np
import pytest

import megengine_reference
import mgekit
from dumps import FIXTURES, FORMATS, run_json_command
from harness import run
from mgekit import Model, ops
from mgekit.formats.mge.package import ciphers
from stored_models import build_edge_case_model, build_random_model

NAMES = """
import json, sys
from megengine.core.tensor.megbrain_graph import load_graph
graphs = map(load_graph, sys.argv[1:])
print(json.dumps([[var.name for var in graph.output_vars_list] for graph in graphs]))
"""
LITE = """
import json, sys, numpy, megenginelite as lite
results = []
for path, cipher in zip(sys.argv[1::2], sys.argv[2::2]):
    config = lite.LiteConfig()
    if cipher:
        config.bare_model_cryption_name = cipher
    net = lite.LiteNetwork(config)
    net.load(path)
    net.get_io_tensor("x").set_data_by_copy(numpy.float32([1, 2]))
    net.forward()
    net.wait()
    results.append({n: net.get_io_tensor(n).to_numpy().tolist() for n in net.get_all_output_name()})
print(json.dumps(results))
"""
NETRON = """
import fs from "fs";
import {pathToFileURL} from "url";
const [directory, path] = process.argv.slice(1);
const load = (name) => import(pathToFileURL(`${directory}/${name}.js`));
const [base, megengine] = await Promise.all(["base", "megengine"].map(load));
const data = new Uint8Array(fs.readFileSync(path));
const context = {
    identifier: "net.mge",
    stream: new base.BinaryStream(data),
    peek: async () => null,
    set(type, value) { return Object.assign(this, {type, value}); },
    require: (name) => load(name.replace("./", "")),
    metadata: async () => ({type: () => null, attribute: () => null}),
};
const factory = new megengine.ModelFactory();
await factory.match(context);
const [graph] = (await factory.open(context)).modules;
const weights = graph.nodes.flatMap((node) => node.inputs.flatMap((input) => input.value));
console.log(JSON.stringify({
    types: graph.nodes.map((node) => node.type.name),
    weights: weights.filter((v) => v.initializer).map((v) => Array.from(v.initializer.values)),
}));
"""


@pytest.mark.megengine
@pytest.mark.parametrize("format", FORMATS)
def test_megengine_runs_edge_case_graph(format):
    model, feeds = build_edge_case_model()
    (outcome,) = megengine_reference.run_in_megengine([(model, feeds)], format=format)
    assert not isinstance(outcome, str), outcome
    for actual, expected in zip(outcome, run(model, feeds), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def is_supported_by_megengine(model):
    """MegEngine has no Complex64 on a CPU, and requires an image format to match its tensor."""
    tensors = [tensor for op in model.operators for tensor in op.data or ()]
    return all(t.format.kind == "default" and t.dtype != "complex64" for t in tensors)


@pytest.mark.megengine
def test_megengine_loads_random_graphs_with_output_names(tmp_path):
    models = [
        model for model in map(build_random_model, range(150)) if is_supported_by_megengine(model)
    ]
    models = [Model(dict(zip("ABCDEFGH", model.outputs))) for model in models]
    models += [mgekit.load(FIXTURES / "folded_constants_hwcd4.v2.mge")] * 3
    for index, model in enumerate(models):
        mgekit.save(model, tmp_path / str(index), format=FORMATS[index % 3])
    results = run_json_command(
        megengine_reference.PYTHON, "-c", NAMES, *(tmp_path / str(i) for i in range(len(models)))
    )
    for model, names in zip(models, results, strict=True):
        for var, expected, actual in zip(model.outputs, model.output_names, names, strict=True):
            # MegEngine's Python loader restores the original name of an input.
            assert actual == expected or (actual == var.name and var in model.inputs)


@pytest.mark.megengine
def test_lite_runs_saved_packages_and_ciphers(tmp_path):
    y = ops.input("x", "float32", (2,)) * 3
    arguments = []
    for index, cipher in enumerate([*ciphers.DEFAULT_KEYS] * 2):
        is_packed, path = index < 4, tmp_path / str(index)
        format = FORMATS[index % 3]
        mgekit.save(Model({"a": y, "b": y}), path, format=format, cipher=cipher, package=is_packed)
        arguments += [path, "" if is_packed or cipher == "NONE" else cipher]
    assert (
        run_json_command(megengine_reference.PYTHON, "-c", LITE, *arguments)
        == [{"a": [3, 6], "b": [3, 6]}] * 8
    )


def test_netron_opens_a_v2_file(tmp_path):
    netron = importlib.util.find_spec("netron")
    if netron is None or not shutil.which("node"):
        pytest.skip("needs the netron package and Node.js")
    for script in Path(netron.origin).parent.glob("*.js"):
        if script.stem in ("base", "flatbuffers", "megengine", "megengine-schema"):
            shutil.copy(script, tmp_path)
    (tmp_path / "package.json").write_text('{"type": "module"}')
    weight = np.float32([[1, 2], [3, 4]])
    model = Model({"y": ops.tanh(ops.input("x", "float32", (1, 2)) @ weight)})
    mgekit.save(model, tmp_path / "net.mge")
    results = run_json_command(
        "node", "--input-type=module", "-e", NETRON, tmp_path, tmp_path / "net.mge"
    )
    assert results == {"types": ["MatrixMul", "Elemwise"], "weights": [list(weight.tobytes())]}
