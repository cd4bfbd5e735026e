"""The pickles of every release must remain loadable. Add golden files, and never modify one."""

import copy
import inspect
import io
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import mgekit
from mgekit import ops

GOLDENS = sorted((Path(__file__).parent / "golden").glob("pickled.*.pkl"))
FEEDS = {"x": [1.0, 2.0], "free": [4.0]}
EXPECTED_OUTPUTS = {
    "loop": [7, 26],
    "callbacks": [6, 7],
    "gradient": [0, -1],
    "quantized": [5, 7],
    "nibbles": [-8, 7],
    "branch": [10, 20],
    "state": [2],
    "checked": [1, 2],
    "free": [4],
}


@pytest.mark.parametrize("path", GOLDENS, ids=lambda path: path.name)
def test_golden_pickle_loads_in_new_process(path):
    code = "import pickle, sys; pickle.load(open(sys.argv[1], 'rb'))"
    subprocess.run([sys.executable, "-c", code, path], check=True, timeout=120)


@pytest.mark.parametrize("path", GOLDENS, ids=lambda path: path.name)
def test_golden_pickle_has_expected_contents(path):
    contents = pickle.loads(path.read_bytes())
    sessions = contents["session"], mgekit.Session(contents["model"], backend="numpy")
    for results in (contents["results"], *(session.run(FEEDS) for session in sessions)):
        assert {name: results[name].tolist() for name in EXPECTED_OUTPUTS} == EXPECTED_OUTPUTS
    assert contents["model"].metadata.user_info == b"note"
    _, unknown, vendor = contents["foreign"].operators
    assert (unknown.param.tag, unknown.data.tensors[0].array.tolist()) == (200, [1, 2, 3])
    assert (vendor.type, vendor.data.blobs) == ("TensorRTRuntimeOpr", (b"engine",))
    mgekit.save(contents["foreign"], io.BytesIO())
    with pytest.raises(mgekit.GraphError, match="InvalidGrad"):
        mgekit.Session(contents["undefined"])


@pytest.mark.parametrize("qualified_name", ["indexing.roll", "random.dropout", "shape.reshape"])
def test_builder_resolves_from_former_module(qualified_name):
    module, name = qualified_name.split(".")
    assert pickle.loads(f"cmgekit.operators.{module}\n{name}\n.".encode()) is getattr(ops, name)


def test_new_pickle_names_only_stable_modules():
    modules = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    Recorder(io.BytesIO(pickle.dumps(pickle.loads(GOLDENS[0].read_bytes())))).load()
    mgekit_modules = {module for module in modules if module.startswith("mgekit")}
    assert mgekit_modules == {"mgekit._pickled", "mgekit.dtypes", "mgekit.ops", "mgekit.params"}


def test_pickle_preserves_fixed_input_shape():
    file = io.BytesIO()
    mgekit.save(mgekit.Model(-ops.input("x", "float32", (2,))), file)
    model = pickle.loads(pickle.dumps(mgekit.load(file.getvalue(), const_var_shape=True)))
    assert model.inputs[0].owner.tensors[0].is_fixed


def test_var_can_be_copied_and_pickled():
    y = ops.input("x", "float32", (2,)) + 1
    for other in (copy.deepcopy(y), pickle.loads(pickle.dumps(y))):
        assert other is not y and other.owner.output is other
        assert mgekit.Session(mgekit.Model(other), backend="numpy").run({"x": [1.0]})[0] == 2


@pytest.mark.parametrize("name", ["Metadata", "Session"])
def test_picklable_public_class_keeps_its_source(name):
    assert f"class {name}" in inspect.getsource(getattr(mgekit, name))
