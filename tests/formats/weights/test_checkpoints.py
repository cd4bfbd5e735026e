import argparse
import collections
import io
import json
import os
import pickle
import struct
import subprocess
import sys
import tracemalloc
import zipfile
from importlib.util import find_spec
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import megengine_reference
import mgekit
from mgekit import ops
from mgekit.cli import main
from mgekit.formats import weights as checkpoint
from mgekit.formats.weights.entries import get_quantized_dtype

FIXTURES = Path(__file__).parents[2] / "fixtures" / "checkpoints"
FORMATS = ["safetensors", "npz", "pkl"]
Pair = collections.namedtuple("Pair", "first second")


def assert_weights_equal(actual, expected):
    assert sorted(actual) == sorted(expected)
    for key in expected:
        np.testing.assert_array_equal(actual[key], expected[key], key, strict=True)


def load_pickled_weights(value, protocol=4):
    return mgekit.load_weights(pickle.dumps(value, protocol))


def run_script(python, script, directory):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    command = [python, "-c", script]
    process = subprocess.run(
        command, cwd=directory, env=environment, capture_output=True, timeout=200
    )
    assert process.returncode == 0, process.stderr.decode()[-2000:]


@pytest.mark.parametrize(
    "path", sorted(p for p in FIXTURES.iterdir() if p.suffix != ".npz"), ids=lambda p: p.name
)
def test_megengine_checkpoints_load(path):
    assert_weights_equal(
        mgekit.load_weights(path), dict(np.load(path.with_suffix(".expected.npz")))
    )


@pytest.mark.parametrize("protocol", range(6))
def test_all_protocols_and_memory_layouts_load(protocol):
    x = np.arange(24, dtype="float32").reshape(2, 3, 4)
    arrays = {"c": x, "f": x.T, "k": x.transpose(1, 0, 2), "step": x[:, ::2], "empty": x[:0]}
    arrays |= {"rank0": np.array(True), "scalar": np.float16(2), "complex": x.astype("complex64")}
    arrays["bfloat16"] = x.astype(ml_dtypes.bfloat16)
    actual = load_pickled_weights({**arrays, "big_endian": x.astype(">f4")}, protocol)
    assert_weights_equal(actual, {**arrays, "big_endian": x})
    assert all(array.flags.writeable and array.flags.c_contiguous for array in actual.values())


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_containers_and_objects_are_flattened(protocol):
    value = {
        "args": argparse.Namespace(lr=0.5, name="text"),
        "nested": collections.defaultdict(list, {3: [1, (2.5,)]}),
        "queue": collections.deque([True]),
        "pair": Pair(4, None),
        "objects": np.array([5, "text"], object),
        "skipped": [np.array(["text"]), b"bytes", 2**80, np.dtype("int8"), len],
        np.int64(7): 8,
    }
    numbers = {"args.lr": 0.5, "nested.3.0": 1, "nested.3.1.0": 2.5, "queue.0": True}
    numbers |= {"pair.0": 4, "objects.0": 5, "7": 8}
    assert_weights_equal(load_pickled_weights(value, protocol), numbers)


def test_colliding_keys_are_deduplicated():
    actual = load_pickled_weights({"a.b": 1, "a": {"b": 2}, "a.b_1": 3, "": 4})
    assert_weights_equal(actual, {"a.b": 1, "a.b_2": 2, "a.b_1": 3, "": 4})


class Tensor:
    def __init__(self, data):
        self.data, self.dtype, self.device = data, np.float32, "xpux"


class Module:
    def __init__(self, **attributes):
        vars(self).update(attributes, _forward_hooks={})


def test_module_loads_as_state_dict():
    one = np.ones((1, 2, 1, 1), "float32")
    norm = Module(weight=Tensor(one), affine=True, eps=1, num_features=2, track_running_stats=True)
    net = Module(bn=norm, layers=[norm, {"x": Module(gain=Tensor(one))}], plain=one, size=3)
    norm.parent = [net]
    assert_weights_equal(
        load_pickled_weights({"net": net}),
        {"net.bn.weight": one.ravel(), "net.layers.1.x.gain": one},
    )
    assert_weights_equal(load_pickled_weights(Tensor(one)), {"value": one})


def test_nested_state_dict_is_unwrapped():
    weight = np.ones((2, 2), "float32")
    data = pickle.dumps({"epoch": 3, "state_dict": {"fc.w": weight}, "ema": {"fc.w": weight * 2}})
    assert_weights_equal(mgekit.load_weights(data, shapes={"fc.w": (2, 2)}), {"fc.w": weight})
    assert_weights_equal(mgekit.load_weights(data, within="ema"), {"fc.w": weight * 2})
    with pytest.raises(mgekit.InputError, match="start with"):
        mgekit.load_weights(data, within="model")
    with pytest.raises(mgekit.InputError, match="both 'a' and 'b'"):
        mgekit.load_weights(pickle.dumps({n: {"w": weight} for n in "ab"}), shapes={"w": (2, 2)})


def test_float8_loads_as_float32():
    header = b'{"w": {"dtype": "F8_E4M3", "shape": [3], "data_offsets": [0, 3]}}'
    data = len(header).to_bytes(8, "little") + header + b"\x38\x40\xb0"
    assert_weights_equal(mgekit.load_weights(data), {"w": np.float32([1, 2, -0.5])})


def test_weight_tree_describes_modules():
    layers = checkpoint.read_weight_tree(FIXTURES / "module_quantized.pkl").as_dict()
    assert (layers["kind"], layers["children"][1]["kind"]) == ("Sequential", "ConvBnRelu2d")
    weight = layers["children"][1]["children"][1]
    assert (weight["name"], weight["shape"]) == ("weight", [6, 3, 3, 3])
    assert weight["dtype"].startswith("qint8(scale=0.0053")
    scalars = checkpoint.read_weight_tree(
        pickle.dumps({"arch": "net", "loss": float("nan")})
    ).as_dict()
    assert [child["value"] for child in scalars["children"]] == ["net", "nan"]


def test_graph_weights_load_by_name(tmp_path):
    a, b = (ops.parameter(np.full(2, value, "float32"), "w") for value in (1, 2))
    mgekit.save(mgekit.Model([ops.input("x", "float32", (2,)) * a + b]), tmp_path / "net.mge")
    expected = {"w": np.ones(2, "float32"), "w_1": np.full(2, 2, "float32")}
    assert_weights_equal(mgekit.load_weights(tmp_path / "net.mge"), expected)
    with open(tmp_path / "net.mge", "rb") as file:
        assert_weights_equal(mgekit.load_weights(file), expected)


@pytest.mark.parametrize("call", [b"(tR", b"(t\x81", b"", b"(t}\x92"])
def test_pickled_global_is_neither_imported_nor_called(call, tmp_path, monkeypatch):
    (tmp_path / "named_by_a_pickle.py").write_text("def function(): pass")
    monkeypatch.syspath_prepend(tmp_path)
    data = b"\x80\x04](cnamed_by_a_pickle\nfunction\n" + call + b"K\x07e."
    assert_weights_equal(mgekit.load_weights(data), {"1": 7})
    assert "named_by_a_pickle" not in sys.modules

    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    assert load_pickled_weights(Call()) == {}
    assert not (tmp_path / "made").exists()


def build_exponential_tree(value, wrap):
    for _ in range(60):
        value = wrap([value, value])
    return value


class ForgedArray:
    def __init__(self, shape, dtype="float32", data=b""):
        self.state = 1, shape, np.dtype(dtype), False, data

    def __reduce__(self):
        return np.ndarray, ((2**40,),), self.state


def build_npz(content):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("x.npy", content)
    return stream.getvalue()


def build_npy(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def build_safetensors(fields):
    header = json.dumps({"x": {"dtype": "F32", "shape": [1], **fields}}).encode()
    return struct.pack("<Q", len(header)) + header + bytes(4)


INVALID_FILES = {
    "doubling": (lambda: pickle.dumps(build_exponential_tree(1, list)), "MGEKIT_MAX"),
    "doubling in a module": (
        lambda: pickle.dumps(Module(x=build_exponential_tree(1, tuple))),
        "MGEKIT_MAX",
    ),
    "one array many times": (lambda: pickle.dumps([np.zeros(2**16)] * 999), "MAX_EXPANSION"),
    "a long key many times": (lambda: pickle.dumps({"k" * 2**16: [1] * 9999}), "MAX_EXPANSION"),
    "tiny arrays": (lambda: pickle.dumps([[np.zeros(1)] * 50] * 50), "MAX_PICKLE_STEPS"),
    "deep": (lambda: b"\x80\x04)" + b"\x85" * 9000 + b".", "MAX_PICKLE_DEPTH"),
    "long": (lambda: b"\x80\x04" + b"N0" * 9000 + b"N.", "MAX_PICKLE_STEPS"),
    "claimed bytes": (lambda: b"\x80\x04\x8e" + struct.pack("<Q", 2**40), "cut short"),
    "claimed shape": (lambda: pickle.dumps(ForgedArray((2**20, 2**20))), "0 bytes cannot be"),
    "claimed empty shape": (lambda: pickle.dumps(ForgedArray((0, 2**40, 2**40))), "no valid shape"),
    "no such memo": (lambda: b"\x80\x04h\x05.", "damaged at byte 2"),
    "persistent id": (lambda: b"\x80\x04NQ.", "external data"),
    "zip bomb": (lambda: build_npz(bytes(2**26)), "MAX_EXPANSION"),
    "objects in npz": (lambda: build_npz(build_npy(np.array([None]))), "pickled objects"),
    "claimed npy": (lambda: build_npy(np.zeros(9))[:-8], "cannot be float64"),
    "cut npz": (lambda: build_npz(build_npy(np.zeros(9)))[:-30], "damaged"),
    "offsets": (lambda: build_safetensors({"data_offsets": [0, 2**40]}), "outside the file"),
    "no offsets": (lambda: build_safetensors({}), "damaged"),
    "text": (lambda: b"hello", "a text file"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_invalid_file_is_rejected_in_bounded_memory(name, monkeypatch):
    monkeypatch.setenv("MGEKIT_MAX_PICKLE_STEPS", "12000")
    build_file, message = INVALID_FILES[name]
    data = build_file()
    tracemalloc.start()
    try:
        with pytest.raises(mgekit.MgekitError, match=message):
            mgekit.load_weights(data)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def test_unusual_valid_pickles_load():
    ring = [1]
    ring.append(ring)
    assert_weights_equal(load_pickled_weights(ring), {"0": 1})
    assert_weights_equal(mgekit.load_weights(b"\x80\x04K\x01r\xff\xff\xff\xff."), {"value": 1})
    # Hashing this key would take 2**60 steps.
    assert_weights_equal(mgekit.load_weights(b"\x80\x04})" + b"2\x86" * 60 + b"K\x01s."), {"0": 1})
    assert load_pickled_weights(ForgedArray((2**40,), object, b"\xff" * 8)) == {}


@pytest.mark.parametrize("suffix", FORMATS)
def test_weights_round_trip(suffix, tmp_path):
    weights = mgekit.load_weights(FIXTURES / "tensors.pkl")
    weights |= {"file": np.arange(6).reshape(2, 3).T, "权重 ../x": np.array(1.5), "": np.array(1)}
    path = tmp_path / f"w.{suffix}"
    mgekit.save_weights(weights, path)
    assert_weights_equal(mgekit.load_weights(path), weights)
    if suffix == "safetensors":
        assert_weights_equal(pytest.importorskip("safetensors.numpy").load_file(path), weights)
    else:
        assert_weights_equal(dict(np.load(path, allow_pickle=True)), weights)
    mgekit.save_weights({}, path)
    assert mgekit.load_weights(path) == {}


def test_npz_member_names_prevent_path_traversal(tmp_path):
    members = {
        "../x": "_/x_1",
        "_/x": "_/x",
        "C:\\x": "__x",
        "c:/y": "_/y",
        "/etc/x": "_etc/x",
        "a/../../b": "a/_/_/b",
        "..\\..\\z": "____z",
        "a\0b": "a_b",
        "y:0": "y:0",
    }
    weights = {name: np.array([index]) for index, name in enumerate(members)}
    source, target = tmp_path / "w.pkl", tmp_path / "w.npz"
    mgekit.save_weights(weights, source)
    assert main(["convert", str(source), str(target)]) == 0
    with np.load(target) as archive:
        assert archive.files == list(members.values())
    assert_weights_equal(mgekit.load_weights(target), weights)


@pytest.mark.parametrize("suffix", FORMATS)
def test_bfloat16_and_quantized_dtypes_round_trip(suffix, tmp_path):
    weights = mgekit.load_weights(FIXTURES / "tensors_quantized.pkl")
    weights["half"] = np.array([1.5, 3e38], ml_dtypes.bfloat16)
    mgekit.save_weights(weights, tmp_path / f"w.{suffix}")
    back = mgekit.load_weights(tmp_path / f"w.{suffix}")
    if suffix != "safetensors":
        weights["half"] = weights["half"].astype("float32")
    assert_weights_equal(back, weights)
    kept = None if suffix == "npz" else ops.quantized_dtype("quint8", 0.04, 120)
    assert get_quantized_dtype(back["quint8"]) == kept


@pytest.mark.parametrize(
    ("name", "weights", "message"),
    [
        ("w.bin", {}, "end the name in"),
        ("w.npz", {"a" * 2**16: 1}, "at most 65,000 bytes"),
        ("w.npz", {"a": {"b": 1}}, "must be a numeric array"),
        ("w.pkl", {1: 1}, "key must be a str"),
        ("w.safetensors", {"a": np.ones(1, "complex128")}, "cannot store"),
    ],
)
def test_rejected_write_preserves_target(name, weights, message, tmp_path):
    (tmp_path / name).write_text("old")
    with pytest.raises(mgekit.MgekitError, match=message):
        mgekit.save_weights(weights, tmp_path / name)
    assert [path.read_text("utf-8") for path in tmp_path.iterdir()] == ["old"]


SHAPES = {  # MegEngine's, PyTorch's
    "gray.weight": ((4, 1, 3, 3), (4, 1, 3, 3)),
    "gray.bias": ((1, 4, 1, 1), (4,)),
    "depthwise.weight": ((4, 1, 1, 3, 3), (4, 1, 3, 3)),
    "head.weight": ((1, 4, 1, 1), (1, 4, 1, 1)),
    "head.bias": ((1, 1, 1, 1), (1,)),
    "up.weight": ((4, 1, 2, 2), (4, 1, 2, 2)),
    "up.bias": ((1, 1, 1, 1), (1,)),
    "line.weight": ((4, 1, 1, 5), (4, 1, 5)),
    "line.bias": ((1, 4, 1), (4,)),
    "cube.weight": ((2, 4, 3, 3, 3), (2, 4, 3, 3, 3)),
    "cube.bias": ((1, 2, 1, 1, 1), (2,)),
    "fc.weight": ((2, 4), (2, 4)),
    "fc.bias": ((2,), (2,)),
}


def convert_test_shapes(shapes, to):
    weights = checkpoint.convert_shapes({key: np.zeros(x) for key, x in shapes.items()}, to)
    return {key: array.shape for key, array in weights.items()}


def test_shapes_convert_in_both_directions():
    megengine_shapes, pytorch_shapes = (
        {key: pair[i] for key, pair in SHAPES.items()} for i in (0, 1)
    )
    assert (
        convert_test_shapes(megengine_shapes, "pytorch")
        == convert_test_shapes(megengine_shapes, pytorch_shapes)
        == pytorch_shapes
    )
    pytorch_shapes["bn.num_batches_tracked"] = ()
    assert (
        convert_test_shapes(pytorch_shapes, "megengine")
        == convert_test_shapes(pytorch_shapes, megengine_shapes)
        == megengine_shapes
    )
    norm = dict.fromkeys(["bn.weight", "bn.bias", "bn.running_mean"], (1, 4, 1, 1))
    assert set(convert_test_shapes(norm, "pytorch").values()) == {(4,)}
    for wrong, message in [
        ({"fc.weight": (4, 2)}, "cannot be regrouped"),
        ({"x": ()}, "none of the"),
    ]:
        with pytest.raises(mgekit.InputError, match=message):
            convert_test_shapes(megengine_shapes, wrong)


# `nn` is megengine.module or torch.nn. The groups of the last filter cannot be guessed.
NETWORK = """
import numpy as np
def network(nn, groups):
    return nn.Sequential(
        nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 3, groups=4, bias=False),
        nn.ConvTranspose2d(4, 6, 2, stride=2, groups=groups), nn.GroupNorm(2, 6),
        nn.Conv2d(6, 4, 3, groups=groups), nn.Linear(6, 3),
    )
rng = np.random.default_rng(0)
x = rng.normal(size=(2, 1, 8, 8)).astype("float32")
def drawn(state):
    return {
        key: rng.uniform(0.5 if "var" in key else -1, 1, tuple(v.shape)).astype("float32")
        for key, v in state.items()
    }
"""
MEGENGINE_SAVES = """
import megengine
net = network(megengine.module, 2)
net.eval()
net.load_state_dict(drawn(net.state_dict()))
megengine.save(net, "module.pkl")
np.save("megengine.npy", net(megengine.tensor(x)).numpy())
half = megengine.tensor([1.5, -2]).astype(megengine.core.tensor.dtype.bfloat16)
megengine.save(half, "half.pkl")
"""
TORCH_LOADS_AND_SAVES = """
import torch
def load(net, state):
    net.load_state_dict({key: torch.from_numpy(v) for key, v in state.items()})
    return net.eval()(torch.from_numpy(x)).detach().numpy()
got = load(network(torch.nn, 2), dict(np.load("for_torch.npz")))
np.testing.assert_allclose(got, np.load("megengine.npy"), 1e-4, 1e-4)
for groups in (1, 2):
    net = network(torch.nn, groups)
    np.save(f"torch{groups}.npy", load(net, drawn(net.state_dict())))
    np.savez(f"torch{groups}.npz", **net.state_dict())
"""
MEGENGINE_LOADS = """
import megengine
assert np.__version__ < "2"
for groups in (1, 2):
    net = network(megengine.module, groups)
    net.eval()
    net.load_state_dict(megengine.load(f"for_megengine{groups}.pkl"))
    got = net(megengine.tensor(x)).numpy()
    np.testing.assert_allclose(got, np.load(f"torch{groups}.npy"), 1e-4, 1e-4)
"""


@pytest.mark.megengine
@pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")
def test_converted_weights_match_in_both_frameworks(tmp_path):
    run_script(megengine_reference.PYTHON, NETWORK + MEGENGINE_SAVES, tmp_path)
    assert_weights_equal(
        mgekit.load_weights(tmp_path / "half.pkl"), {"value": np.array([1.5, -2], "bfloat16")}
    )
    original = mgekit.load_weights(tmp_path / "module.pkl")
    mgekit.save_weights(original, tmp_path / "for_torch.npz", shapes="pytorch")
    run_script(sys.executable, NETWORK + TORCH_LOADS_AND_SAVES, tmp_path)
    for groups, shapes in [(1, "megengine"), (2, original)]:
        weights = mgekit.load_weights(tmp_path / f"torch{groups}.npz", shapes=shapes)
        mgekit.save_weights(weights, tmp_path / f"for_megengine{groups}.pkl")
    run_script(megengine_reference.PYTHON, NETWORK + MEGENGINE_LOADS, tmp_path)


@pytest.mark.megengine
def test_megengine_reads_saved_pickle_with_scales(tmp_path):
    weights = mgekit.load_weights(FIXTURES / "tensors_quantized.pkl")
    mgekit.save_weights(weights, tmp_path / "w.pkl")
    script = """
import megengine
x = megengine.tensor(megengine.load("w.pkl")["quint8"]).astype("float32")
megengine.save(x.numpy(), "real.pkl")
"""
    run_script(megengine_reference.PYTHON, script, tmp_path)
    real = mgekit.load_weights(tmp_path / "real.pkl")["value"]
    np.testing.assert_allclose(real, (weights["quint8"] - 120.0) * 0.04, 1e-6)
