import ctypes
import json
import os
import subprocess
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest

import lite_programs
import megengine_reference
import mgekit
from lite_programs import (
    DATA,
    INPUT_NAMES,
    KEYS,
    PROGRAMS,
    load_network,
    record_transcript,
    run_network,
)
from mgekit import lite, ops
from mgekit.lite import global_setting

#: The programs' observations under megenginelite 1.13.0.
TRANSCRIPTS_PATH = Path(__file__).parents[1] / "fixtures" / "lite" / "transcripts.json"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("lite")
    weight = ops.parameter(np.array([[1, -2], [0.5, 3], [-1, 0.25]], "float32"), "weight")
    scores = ops.input("data", "float32", (2, 3)) @ weight
    model = mgekit.Model({"scores": scores, "best": ops.argmax(scores, 1)})
    mgekit.save(model, directory / "net.mge")
    io = {"name": "data", "dtype": "float32", "shape": {"dim0": 4, "dim1": 3}}
    mgekit.save(model, directory / "shaped.lite", package={"IO": {"inputs": [io]}})
    for method, size in KEYS.items():
        key = bytes(range(1, size + 1))
        mgekit.save(model, directory / f"{method}.default", cipher=method)
        mgekit.save(model, directory / f"{method}.bare", cipher=method, key=key)
        mgekit.save(model, directory / f"{method}.lite", cipher=method, key=key, package=True)
    for index, names in enumerate(INPUT_NAMES):
        concatenated = ops.concat([ops.input(name, "float32", (1,)) for name in names])
        mgekit.save(mgekit.Model({"y": concatenated}), directory / f"inputs{index}.mge")
    return directory


@pytest.fixture(autouse=True)
def clean_global_state(models, monkeypatch):
    monkeypatch.chdir(models)
    monkeypatch.setattr(global_setting, "_keys", {})
    monkeypatch.setattr(global_setting, "_decryptions", {})
    global_setting._warn_once.cache_clear()


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_matches_recorded_transcript(name):
    assert (
        record_transcript(PROGRAMS[name], lite)
        == json.loads(TRANSCRIPTS_PATH.read_text("utf-8"))[name]
    )


@pytest.mark.megengine
def test_programs_match_megenginelite(models):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    command = [megengine_reference.PYTHON, lite_programs.__file__, models]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert process.returncode == 0, process.stderr[-2000:]
    actual = {name: record_transcript(program, lite) for name, program in PROGRAMS.items()}
    assert actual == json.loads((models / "transcripts.json").read_text("utf-8"))


def test_missing_cuda_warns_once_and_falls_back_to_cpu():
    if lite.LiteGlobal.get_device_count(lite.LiteDeviceType.LITE_CUDA):
        pytest.skip("CUDA works here")
    config = lite.LiteConfig(device_type=lite.LiteDeviceType.LITE_CUDA)
    with warnings.catch_warnings(record=True, action="always") as caught:
        networks = [load_network(lite, "net.mge", config) for _ in range(2)]
    assert ["using the CPU" in str(warning.message) for warning in caught] == [True]
    on_device = lite.LiteTensor(lite.LiteLayout(DATA.shape), lite.LiteDeviceType.LITE_CUDA)
    on_device.set_data_by_copy(DATA)
    networks[1].get_io_tensor("data").share_memory_with(on_device)
    assert run_network(networks[1], None) == run_network(load_network(lite))


def test_async_callback_can_acquire_callers_lock():
    network, lock, calls = load_network(lite), threading.Lock(), []

    def acquire_lock():
        calls.append(lock.acquire(timeout=20))

    network.async_with_callback(acquire_lock)
    with lock:
        network.forward()
    network.wait()
    assert calls == [True]


def test_registered_decryption_function_loads_model(tmp_path):
    @lite.decryption_func
    def flip_bits(data, key, out):
        if out is not None:
            out[:] = data ^ key[0]
        return data.size

    (np.fromfile("net.mge", "uint8") ^ 7).tofile(tmp_path / "flipped")
    lite.LiteGlobal.register_decryption_and_key("flip", flip_bits, [7])
    config = lite.LiteConfig()
    config.bare_model_cryption_name = b"flip"
    assert run_network(load_network(lite, tmp_path / "flipped", config)) == run_network(
        load_network(lite)
    )


def test_network_supports_defaults_masks_and_data_dependent_shapes(tmp_path):
    x = ops.input("x", "float32", (3,), default=[1, 2, 3])
    mask = ops.input("mask", "bool", (3,))
    mgekit.save(mgekit.Model({"kept": x[mask], "large": x > 1}), tmp_path / "net.mge")
    network = load_network(lite, tmp_path / "net.mge")
    assert network.get_io_tensor("kept").layout.ndim == 0
    network.get_io_tensor("mask").set_data_by_copy([1, 0, 1])
    assert [description[-1] for description in run_network(network, None)] == [[1, 3], [0, 1, 1]]


def load_with_config(**fields):
    config = lite.LiteConfig()
    vars(config).update(fields)
    return load_network(lite, "net.mge", config)


def test_discrete_samples_form_one_batch():
    network = load_with_config(discrete_input_name=b"data")
    for index, row in enumerate(DATA[:2]):
        network.get_discrete_tensor("data", index).set_data_by_share(row[None])
    assert run_network(network, None) == run_network(load_network(lite), DATA[:2])


def test_dumps_contain_intermediate_tensors(tmp_path):
    network, directory = load_network(lite), tmp_path / "tensors"
    directory.mkdir()
    network.enable_profile_performance(str(tmp_path / "profile.json"))
    network.io_txt_dump(str(tmp_path / "io.txt"))
    network.io_bin_dump(str(directory))
    network.dump_layout_transform_model(str(tmp_path / "again.mge"))
    assert run_network(network) == run_network(load_network(lite, tmp_path / "again.mge"))

    dumped = {k: x for path in directory.iterdir() for k, x in mgekit.load_weights(path).items()}
    scores = dumped["scores"]
    np.testing.assert_allclose(scores, network.get_io_tensor("scores").to_numpy())
    text_dump = (tmp_path / "io.txt").read_text()
    assert (
        "name=scores layout={4,2 float32}" in text_dump and f"max={scores.max():.3g}" in text_dump
    )
    profile = json.loads((tmp_path / "profile.json").read_text())
    assert "Argmax" in [op["type"] for op in profile["graph_exec"]["operator"].values()]


@pytest.mark.parametrize(("valid", "threads"), [(True, 3), (False, 1)])
def test_package_settings_apply_only_if_valid(tmp_path, valid, threads):
    info = {"valid": valid, "device": {"type": "CPU", "number_threads": 3}}
    mgekit.save(mgekit.load("net.mge"), tmp_path / "net.lite", package=info)
    assert load_network(lite, tmp_path / "net.lite").threads_number == threads


def test_tensor_accepts_uint32_pointers_and_new_layouts():
    layout = lite.LiteLayout([2], "uint32")
    tensor = lite.LiteTensor(layout, physic_construct=True)
    assert tensor.layout == layout == lite.LiteLayout([2], "int32")
    tensor.set_data_by_copy(ctypes.byref((ctypes.c_int * 2)(4, 5)), 8)
    assert tensor.to_numpy().tolist() == [4, 5]
    tensor.set_data_by_share(np.full((1, 3), 7, "int8"))
    assert tensor.layout == lite.LiteLayout([1, 3], "int8")


def test_existing_cache_file_is_not_overwritten(tmp_path):
    (tmp_path / "filled").write_bytes(b"profiles")
    for name in ("filled", "new"):
        lite.LiteGlobal.dump_persistent_cache(str(tmp_path / name))
    assert [(tmp_path / name).read_bytes() for name in ("filled", "new")] == [b"profiles", bytes(4)]


def test_log_level_round_trips(caplog):
    with caplog.at_level("ERROR", "mgekit"):
        lite.set_log_level(lite.LiteLogLevel.INFO)
        assert lite.get_log_level() == 1


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: load_with_config(has_compression=True), "compressed weights"),
        (lambda: load_with_config(discrete_input_name=b"other"), "no input 'other'"),
        (lambda: load_network(lite, "missing.mge"), "no such file"),
        (lambda: load_network(lite, "AES_default.lite"), "wrong key"),
        (lambda: load_network(lite).get_discrete_tensor("data", 0), "discrete_input_name"),
        (lambda: lite.LiteGlobal.set_loader_lib_path("loader.so"), "external loaders"),
        (lambda: lite.LiteGlobal.update_decryption_key("AES_default", [1]), "expected 32 bytes"),
        (lambda: run_network(load_network(lite), DATA.astype("float64")), "no dtype float64"),
        (lambda: run_network(load_network(lite), DATA.astype("int32")), "must be float32"),
        (
            lambda: lite.LiteTensor(shapes=[1]).set_data_by_share(np.ones(1, "int32")),
            "dtype float32, got int32",
        ),
        (lambda: lite.LiteTensor(shapes=[2]).set_data_by_copy(b"1234", 8), "cannot fill"),
        (lambda: lite.LiteTensor(shapes=[2**40, 2**40]), "cannot allocate"),
    ],
)
def test_errors_are_also_runtime_errors(action, message):
    with pytest.raises(mgekit.MgekitError, match=message) as caught:
        action()
    assert isinstance(caught.value, RuntimeError)
