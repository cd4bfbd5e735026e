"""`megengine.save` and `megengine.load`."""

import argparse
import collections
import datetime
import io
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import megengine_reference
import mgekit
from mgekit.megengine import Parameter, Tensor, load, module, save

VALUES = [
    {0: "a", "0": "b", (1, 2.5): None, None: True, 2**80: -(2**90)},
    "long " * 1000,
    b"\x00\xff",
    [{1, 2}, frozenset("a"), (), 1j, range(1, 9, 2), slice(None, 3)],
    collections.OrderedDict(b=1, a={}),
    collections.defaultdict(list, a=[1]),
    collections.defaultdict(int),
    collections.Counter("aab"),
    collections.deque([1, 2], 5),
    argparse.Namespace(lr=0.1, output_directory=Path("runs/a")),
    datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC),
    [np.float32(0.1), np.int64(3), np.bool_(True), np.float32, np.bool_, np.dtype("int16")],
    [np.array(2.0, "float32"), np.arange(6).reshape(2, 3).T, np.array(["ab", "c"])],
    np.array([[None, "a"]], object),
]


def serialize_checkpoint(value, protocol=4):
    file = io.BytesIO()
    save(value, file, pickle_protocol=protocol)
    return file.getvalue()


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("serialize", [serialize_checkpoint, pickle.dumps])
def test_values_keep_their_types_and_contents(serialize, protocol):
    assert repr(load(serialize(VALUES, protocol))) == repr(VALUES)


def test_shared_objects_and_cycles_are_kept():
    weight, array = Parameter([1.0]), np.zeros(2**20)
    checkpoint = {"weights": [weight, weight], "arrays": [array] * 100}
    checkpoint["self"] = checkpoint
    loaded = load(serialize_checkpoint(checkpoint))
    assert loaded["self"] is loaded
    assert loaded["weights"][0] is loaded["weights"][1]
    assert type(loaded["weights"][0]) is Parameter
    assert loaded["arrays"][0] is loaded["arrays"][99] and loaded["arrays"][0].flags.writeable


def test_whole_module_yields_its_state_dict():
    net = module.Sequential(module.Linear(2, 2), module.Linear(2, 2), module.BatchNorm2d(2))
    net[1].weight = net[0].weight
    loaded = load(serialize_checkpoint(net))
    assert loaded["0"].weight is loaded["1"].weight
    assert list(loaded.state_dict()) == list(net.state_dict())
    np.testing.assert_equal(dict(loaded.state_dict()), dict(net.state_dict()))


def test_numpy_scalar_is_a_weight_under_its_own_key():
    assert mgekit.load_weights(serialize_checkpoint({"step": np.int64(3)})) == {"step": 3}


def test_consecutive_pickles_load_from_one_file():
    file = io.BytesIO(serialize_checkpoint([1]) + serialize_checkpoint([2]))
    assert (load(file), load(file)) == ([1], [2])


def test_missing_checkpoint_raises_file_not_found_error(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.pkl"):
        load(tmp_path / "absent.pkl")


def test_failed_save_keeps_the_previous_checkpoint(tmp_path):
    save({"epoch": 1}, tmp_path / "last.pkl")
    with pytest.raises(pickle.PicklingError):
        save({"epoch": 2, "hook": lambda: None}, tmp_path / "last.pkl")
    assert load(tmp_path / "last.pkl") == {"epoch": 1}


@pytest.mark.parametrize(
    "opcodes",
    [
        b"})" + b"2\x86" * 60 + b"Ns",  # a key that expands to 2**60 tuples
        b"}(" + b"".join(b"L%dL\nN" % (i * (2**61 - 1)) for i in range(100)) + b"u",  # one hash
        b")" + b"\x85" * 5000,
        b"}]Ns",  # an unhashable key
        b"cbuiltins\nbytearray\nJ\xff\xff\xff\x7f\x85R",
    ],
    ids=["expansion", "collisions", "depth", "unhashable", "allocation"],
)
def test_invalid_checkpoint_is_rejected(opcodes):
    with pytest.raises(mgekit.MgekitError):
        load(b"\x80\x04" + opcodes + b".")


EXCHANGE_SCRIPT = """
import sys, megengine, numpy as np
checkpoint = megengine.load(sys.argv[1])
first, second = checkpoint["state"][0], checkpoint["state"][1]
assert first is second and type(first) is megengine.Parameter
assert first.qparams.scale.item() == 0.5 and first.qparams.dtype_meta.qmax == 127
assert type(checkpoint["values"][11][0]) is np.float32
first += 1
megengine.save(checkpoint, sys.argv[1])
"""


@pytest.mark.megengine
def test_checkpoint_survives_a_pass_through_megengine(tmp_path):
    weight = Parameter([1.0, 2.0])
    quantization = mgekit.megengine.quantization
    mode = quantization.QuantMode.SYMMERTIC
    weight.qparams.update(quantization.create_qparams(mode, "qint8", Tensor(0.5)))
    save({"state": {0: weight, 1: weight}, "values": VALUES}, tmp_path / "last.pkl")
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    command = [megengine_reference.PYTHON, "-c", EXCHANGE_SCRIPT, tmp_path / "last.pkl"]
    subprocess.run(command, env=environment, check=True, timeout=120)
    loaded = load(tmp_path / "last.pkl")
    assert repr(loaded["values"]) == repr(VALUES)
    assert loaded["state"][0] is loaded["state"][1]
    assert loaded["state"][0].tolist() == [2, 3]
    assert (loaded["state"][0].qparams.mode, loaded["state"][0].qparams.scale.item()) == (mode, 0.5)


RESUME_SCRIPT = """
import os, sys, megengine, megengine.autodiff, megengine.optimizer, numpy as np
net = megengine.module.Linear(2, 1)
net.load_state_dict({"weight": np.float32([[1, -2]]), "bias": np.float32([0.5])})
optimizer = megengine.optimizer.Adam(net.parameters(), lr=0.3)
if os.path.exists(sys.argv[1]):
    checkpoint = megengine.load(sys.argv[1])
    net.load_state_dict(checkpoint["net"])
    optimizer.load_state_dict(checkpoint["optimizer"])
manager = megengine.autodiff.GradManager().attach(net.parameters())
for _ in range(int(sys.argv[2])):
    with manager:
        manager.backward((net(megengine.tensor([[1.0, 2.0], [3.0, -1.0]])) ** 2).sum())
    optimizer.step().clear_grad()
megengine.save({"net": net.state_dict(), "optimizer": optimizer.state_dict()}, sys.argv[1])
"""


@pytest.mark.megengine
def test_training_resumes_in_both_directions(tmp_path):
    (script := tmp_path / "train.py").write_text(RESUME_SCRIPT)
    reference, candidate = [megengine_reference.PYTHON], [sys.executable, "-m", "mgekit.megengine"]
    for interpreter, name, step_count in [
        (reference, "expected.pkl", "6"),
        (reference, "actual.pkl", "2"),
        (candidate, "actual.pkl", "2"),
        (reference, "actual.pkl", "2"),
    ]:
        subprocess.run([*interpreter, script, tmp_path / name, step_count], check=True, timeout=120)
    actual, expected = (load(tmp_path / name)["net"] for name in ("actual.pkl", "expected.pkl"))
    for key in ("weight", "bias"):
        np.testing.assert_allclose(actual[key], expected[key], rtol=1e-4, atol=2e-5)
