"""A change to a model's file never changes the model's results, or an array taken from it."""

import copy
import os
import pickle
import time
from types import SimpleNamespace

import numpy as np
import pytest

import mgekit
from dumps import FIXTURES, save_to_bytes
from mgekit import ops
from mgekit.formats import files, mapped
from mgekit.runtime.backends.onnxruntime.external_weights import ExternalWeights

pytestmark = pytest.mark.skipif(os.name == "nt", reason="files are not mapped there")
SIZE = 50_000
FEEDS = {"x": np.ones(1, "float32")}


def build_model(factor):
    weight = ops.parameter(np.full(SIZE, factor, "float32"), "w")
    return mgekit.Model(ops.input("x", "float32", (1,)) * weight)


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAP_FROM_BYTES", 1)
    mgekit.save(build_model(2), tmp_path / "net.mge")
    return tmp_path / "net.mge"


def edit_one_value(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(b"\x7f" * 4)


def edit_and_restore_mtime(path):
    status = path.stat()
    edit_one_value(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def move_and_truncate(path):
    os.truncate(path.rename(path.with_name("moved")), 10)


MODIFICATIONS = [edit_one_value, edit_and_restore_mtime, move_and_truncate]


@pytest.mark.parametrize("modify", MODIFICATIONS)
def test_unread_weights_of_a_modified_file_raise(path, modify):
    model = mgekit.load(path)
    modify(path)
    for use in (pickle.dumps, copy.deepcopy, mgekit.to_onnx, mgekit.Session, save_to_bytes):
        with pytest.raises(mgekit.FormatError, match="overwritten"):
            use(model)
    with pytest.raises(mgekit.FormatError, match="overwritten"):
        _ = model.var("w").value


@pytest.mark.parametrize("modify", MODIFICATIONS)
@pytest.mark.parametrize("run_count", [0, 1, 2])
def test_session_reports_a_modified_file(path, modify, run_count):
    session = mgekit.Session(mgekit.load(path))
    for _ in range(run_count):
        assert session.run(FEEDS)[0].sum() == 2 * SIZE
    modify(path)
    with pytest.raises(mgekit.FormatError, match="overwritten"):
        session.run(FEEDS)


@pytest.mark.parametrize("modify", MODIFICATIONS)
def test_weights_that_were_read_are_independent(path, modify):
    model = mgekit.load(path)
    mgekit.Session(model).run(FEEDS)  # it borrows views, which `value` must not return later
    arrays = [model.var("w").value, mgekit.load_weights(path)["w"]]
    mgekit.load(
        path, tensor_modifier=lambda _, has_value, x: (has_value and arrays.append(x)) or None
    )
    modify(path)
    for array in (*arrays, mgekit.Session(model).run(FEEDS)[0]):
        np.testing.assert_array_equal(array, np.full(SIZE, 2))


def test_traced_module_is_independent(path):
    source = FIXTURES.parent / "traced" / "qat_tqt.tm"
    path.write_bytes(source.read_bytes())
    model = mgekit.load(path)
    path.write_bytes(bytes(path.stat().st_size))
    assert save_to_bytes(model) == save_to_bytes(mgekit.load(source))


def test_modification_during_a_run_is_reported(path):
    model = mgekit.load(path)

    class ModifyingFeeds(dict):
        def __getitem__(self, key):
            edit_one_value(path)
            return super().__getitem__(key)

    with pytest.raises(mgekit.FormatError, match="overwritten"):
        mgekit.Session(model).run(ModifyingFeeds(FEEDS))


def test_session_accepts_new_timestamps_and_appended_bytes(path):
    session = mgekit.Session(mgekit.load(path))
    for _ in range(2):
        session.run(FEEDS)
    os.utime(path, (1, 1))
    assert session.run(FEEDS)[0].sum() == 2 * SIZE
    with path.open("ab") as file:
        file.write(b"more")
    assert session.run(FEEDS)[0].sum() == 2 * SIZE


@pytest.mark.parametrize(
    "change",
    [lambda path: mgekit.save(build_model(3), path), os.unlink, lambda path: path.chmod(0o400)],
    ids=["replace", "delete", "chmod"],
)
def test_model_survives_changes_that_keep_its_bytes(path, change):
    model = mgekit.load(path)
    change(path)
    assert mgekit.Session(model).run(FEEDS)[0].sum() == 2 * SIZE


def test_file_replaced_during_compilation_is_not_read(path, monkeypatch):
    configure_session, replacements = ExternalWeights.configure_session, [build_model(3)]

    def replace_and_configure(self, options):
        while replacements:
            assert self._file is not None  # the weight is passed as an offset, without a copy
            mgekit.save(replacements.pop(), path)
        configure_session(self, options)

    monkeypatch.setattr(ExternalWeights, "configure_session", replace_and_configure)
    assert mgekit.Session(mgekit.load(path)).run(FEEDS)[0].sum() == 2 * SIZE
    assert not replacements


def test_recent_file_with_coarse_timestamps_is_not_mapped():
    second_ns = time.time_ns() // 10**9 * 10**9
    assert not mapped.wait_for_next_timestamp(SimpleNamespace(st_ctime_ns=second_ns))
    assert mapped.wait_for_next_timestamp(SimpleNamespace(st_ctime_ns=second_ns - 3 * 10**9))
