"""Embedded tests, appended graphs, Lite packages and ciphers."""

import numpy as np
import pytest

import mgekit
from dumps import FIXTURES, FORMATS, save_to_bytes, snapshot_model
from mgekit import Model, ops
from mgekit.formats.mge.package import ciphers
from mgekit.formats.mge.package.modelfile import ModelFile

CIPHERS = (ciphers.AES, ciphers.RC4, ciphers.FAST_RC4)
AES_KEY = bytes.fromhex("a1213c3735cde22335e44725f9af6060f808911db0e88a623794b134c1ae810e")
ENCRYPTED = {
    "lite_packed_aes": {},
    "lite_packed_rc4_own_key": {"key": bytes.fromhex("162bbc690e8eb7e7af82dd004d01301d")},
    "lite_bare_rc4": {"cipher": ciphers.RC4},
    "lite_bare_aes_own_key": {"cipher": ciphers.AES, "key": AES_KEY},
    "lite_bare_fast_rc4_own_key": {
        "cipher": ciphers.FAST_RC4,
        "key": bytes.fromhex("bf414f1cfe37f7043913dc171ea0ea41"),
    },
}


def build_small_model():
    b, a = ops.input("b", "int32", (2,)), ops.input("a", "float32", (1, 2))
    return Model({"y": a * b + 0.5})


@pytest.mark.parametrize("name", ENCRYPTED)
def test_lite_encrypted_files_load(name):
    file = ModelFile(FIXTURES / f"{name}.v1.mge", **ENCRYPTED[name])
    assert "Convolution" in {op.type for op in file.model.operators}
    assert file.find_problems() == []  # which checks the graph's hash


def test_package_info_is_parsed():
    package = ModelFile(FIXTURES / "lite_packed_aes.v1.mge").package
    assert package.info["name"] == package.name and package.info["valid"]


@pytest.mark.parametrize("package", [False, {"name": "net", "options": {"no_profiling": True}}])
@pytest.mark.parametrize("cipher", CIPHERS)
def test_cipher_round_trips_and_rejects_wrong_key(cipher, package):
    model, key = build_small_model(), AES_KEY[: len(ciphers.DEFAULT_KEYS[cipher])]
    named = {} if package else {"cipher": cipher}
    default = save_to_bytes(model, cipher=cipher, package=package)
    assert b"mgv2" not in default
    assert snapshot_model(mgekit.load(default, **named)) == snapshot_model(model)
    custom_key_data = save_to_bytes(model, "v1", cipher=cipher, key=key, package=package)
    file = ModelFile(custom_key_data, key=key, **named)
    assert snapshot_model(file.model) == snapshot_model(model) and file.cipher == cipher
    assert not package or package.items() <= file.package.info.items()
    for wrong in (None, key[::-1], key[:-1] + b"?", b"?" + key[1:], b"short"):
        with pytest.raises(mgekit.MgekitError, match="wrong key"):
            mgekit.load(custom_key_data, key=wrong, **named)


def test_rc4_stream_is_independent_of_chunk_size(monkeypatch):
    data = bytes(range(200)) * 8
    whole = ciphers.encrypt(data, ciphers.RC4, None)
    monkeypatch.setattr(ciphers, "_STREAM_CHUNK", 37)
    assert ciphers.encrypt(data, ciphers.RC4, None) == whole


@pytest.mark.parametrize("cipher, parts", [(ciphers.FAST_RC4, [1]), (ciphers.RC4, [0.5, 1])])
def test_cipher_reports_progress(cipher, parts):
    fractions = []
    data = save_to_bytes(build_small_model(), cipher=cipher, progress=fractions.append)
    mgekit.load(data, cipher=cipher, progress=fractions.append)
    assert fractions == parts * 2


def test_missing_or_unknown_cipher_raises():
    with pytest.raises(mgekit.InputError, match="needs its cipher"):
        mgekit.load(FIXTURES / "lite_bare_aes_own_key.v1.mge", key=AES_KEY)
    data = save_to_bytes(build_small_model(), package=True, cipher=ciphers.RC4)
    with pytest.raises(mgekit.UnsupportedError, match="our_company"):
        mgekit.load(data.replace(b"RC4_default", b"our_company"))


def test_embedded_tests_load():
    path = FIXTURES / "tests_two_inputs_assert.v1.mge"
    (case,) = mgekit.load_tests(path)
    sample = np.load(FIXTURES / "tests_two_inputs_assert.0.npz")
    assert case.keys() == {var.name for var in mgekit.load(path).inputs}
    assert any(name.endswith(":expect") for name in case)
    for name, array in case.items():
        np.testing.assert_array_equal(array, sample[f"in:{name}"])
    assert len(mgekit.load_all(path)) == 1


def test_appended_graphs_load():
    first, second = mgekit.load_all(FIXTURES / "appended.v1.mge")
    assert snapshot_model(first) == snapshot_model(mgekit.load(FIXTURES / "appended.v1.mge"))
    assert snapshot_model(first) != snapshot_model(second)
    assert mgekit.load_tests(FIXTURES / "appended.v1.mge") == []


@pytest.mark.parametrize("format", FORMATS)
def test_combined_wrappers_round_trip(format):
    models = [build_small_model(), Model(ops.constant(np.int8([1, 2, 3])))]
    tests = [{"b": [1, i], "a": [[0.5, i]]} for i in range(3)]
    data = save_to_bytes(models, format, tests=tests, package=True, cipher=ciphers.FAST_RC4)
    assert list(map(snapshot_model, mgekit.load_all(data))) == list(map(snapshot_model, models))
    assert [{k: v.tolist() for k, v in case.items()} for case in mgekit.load_tests(data)] == tests


@pytest.mark.parametrize("case", [{"a": [[1, 2]]}, {"a": [1], "b": [1]}, {"a": [[1]], "b": [0.5]}])
def test_mismatched_test_case_is_rejected(case):
    with pytest.raises(mgekit.InputError, match="test case 0"):
        save_to_bytes(build_small_model(), tests=[case])


def test_missing_test_cases_fail_only_load_tests():
    data = b"mgbtest0\xff\xff\xff\xff" + save_to_bytes(build_small_model())
    assert mgekit.load(data).output_names == ("y",)
    with pytest.raises(mgekit.FormatError, match="4294967295 test cases, and has 0"):
        mgekit.load_tests(data)
