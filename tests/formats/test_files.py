"""Format detection, reading, memory mapping and atomic replacement of files."""

import errno
import gzip
import io
import os
import pickle
import stat
import zipfile

import pytest

import mgekit
from dumps import FIXTURES, snapshot_model
from mgekit import ops
from mgekit.formats import files


def build_zip_archive(name):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as zipped:
        zipped.writestr(name, b"x")
    return file.getvalue()


@pytest.mark.parametrize(
    ("data", "pattern"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (b"\n\n<!DOCTYPE html>\n<html>", "HTML"),
        (b"\x08\x09\x12\x07pytorch", "ONNX.*from_onnx"),
        (build_zip_archive("model/data.pkl"), "PyTorch"),
        (pickle.dumps(0x1950A86A20F9469CFC6C, 2), "PyTorch"),
        (build_zip_archive("x.npy"), "npz"),
        (build_zip_archive("net.mge"), "unpack"),
        (gzip.compress(b"x", mtime=0), "unpack"),
        (pickle.dumps({"w": 1}, 4), "pickle.*load_weights"),
        (pickle.dumps({"w": 1}, 0), "pickle"),
        (b"\x02\0\0\0\0\0\0\0{}", "safetensors"),
        (b"mgb0001\0", "mgb0001"),
        (b"404: Not Found", "text"),
        (bytes(range(64)), "encrypted"),
        (b"\x80\x04\0\0\x10\0\0\0mgv2", "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_format_error_names_format_in_one_line(tmp_path, data, pattern):
    (tmp_path / "net.mge").write_bytes(data)
    with pytest.raises(mgekit.MgekitError, match=rf"^[^\n]*net\.mge: [^\n]*{pattern}[^\n]*$"):
        mgekit.load(tmp_path / "net.mge")


def test_invalid_source_raises(tmp_path):
    with pytest.raises(mgekit.FormatError, match="no such file"):
        mgekit.load(tmp_path / "absent.mge")
    with pytest.raises(mgekit.FormatError, match="directory"):
        mgekit.load(tmp_path)
    with pytest.raises(mgekit.InputError, match="'rb'"):
        mgekit.load(io.StringIO("x"))
    with pytest.raises(mgekit.InputError, match="not int"):
        mgekit.load(3)


def test_all_source_types_load_equal_models():
    path = FIXTURES / "perceptron.v1.mge"
    expected, buffer = snapshot_model(mgekit.load(path)), bytearray(path.read_bytes())
    with path.open("rb") as file:
        models = [mgekit.load(source) for source in (str(path), file, bytes(buffer), buffer)]
    buffer[:] = bytes(len(buffer))
    assert all(snapshot_model(model) == expected for model in models)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
def test_failed_write_preserves_target(tmp_path, error):
    path = tmp_path / "net.mge"
    path.write_bytes(b"old")
    expected = mgekit.MgekitError if isinstance(error, OSError) else KeyboardInterrupt
    with pytest.raises(expected), files.atomic_write(path) as file:
        file.write(b"new")
        file.flush()
        assert path.read_bytes() == b"old"  # so a kill loses nothing either
        raise error
    assert os.listdir(tmp_path) == ["net.mge"]
    assert path.read_bytes() == b"old"


@pytest.mark.skipif(os.name == "nt", reason="modes and links")
def test_atomic_write_preserves_mode_and_symlink(tmp_path):
    path, link = tmp_path / "net.mge", tmp_path / "link.mge"
    path.write_bytes(b"old")
    path.chmod(0o640)
    link.symlink_to(path)
    with files.atomic_write(link) as file:
        file.write(b"new")
    assert link.is_symlink() and path.read_bytes() == b"new"
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_invalid_target_raises(tmp_path):
    model = mgekit.Model(ops.constant(1))
    for target, pattern in [
        (tmp_path, "directory"),
        (tmp_path / "a" / "b", "directory"),
        (io.StringIO(), "wb"),
    ]:
        with pytest.raises(mgekit.MgekitError, match=pattern):
            mgekit.save(model, target)


@pytest.mark.skipif(not hasattr(os, "O_TMPFILE"), reason="needs Linux")
def test_save_uses_unnamed_temporary_file(tmp_path):
    def dump_value(array, operator):
        assert not os.listdir(tmp_path)
        return array.tobytes()

    mgekit.save(mgekit.Model(ops.constant(1)), tmp_path / "m", tensor_value_dumper=dump_value)
    assert os.listdir(tmp_path) == ["m"]
