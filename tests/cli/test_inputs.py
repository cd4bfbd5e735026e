"""Input files, directories and flags, and the protection of files that a command reads."""

import json
import os
import shutil
import signal
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

import mgekit
from mgekit import ops

PIXELS = np.arange(6 * 10 * 3, dtype="uint8").reshape(6, 10, 3)
posix = pytest.mark.skipif(os.name != "posix", reason="needs links, signals or descriptors")


def save_model(function=ops.identity, shape=(1, 3, 8, 8), **options):
    mgekit.save(mgekit.Model({"y": function(ops.input("x", "float32", shape))}), "m.mge", **options)


def write_image(path, format="PNG"):
    Path(path).parent.mkdir(exist_ok=True)
    Image.fromarray(PIXELS).save(path, format)


def encode_tensor_dump(array, name=b"var={id:1}"):
    dims = [*array.shape, *[0] * (7 - array.ndim)]
    return struct.pack("<10I", len(name), 0, 7, *dims) + name + array.tobytes()


def test_input_format_is_detected_by_content(cli):
    save_model()
    x = PIXELS.transpose(2, 0, 1)[None].astype("float32")
    write_image("photo.npy")
    np.save("array", x)
    os.rename("array.npy", "array.png")
    save_file({"x": np.ascontiguousarray(x)}, "tensors")
    Path("17").write_bytes(encode_tensor_dump(x))
    entry = {"shape": x.shape, "type": "float", "raw": x.ravel().tolist()}
    Path("values.txt").write_text(json.dumps({"x": entry}), "utf-16")
    for name in ("photo.npy", "array.png", "tensors", "17", "values.txt"):
        cli("run m.mge -o y.npy -i", name)
        assert np.array_equal(np.load("y.npy"), x)
    assert np.array_equal(mgekit.load_weights("17")["var={id:1}"], x)
    assert "[1,3,6,10]" in cli("info 17").out
    assert "is an image" in cli("info photo.npy", status=1).error


def test_compressed_zeros_pass_the_decompression_limit(cli):
    save_model(shape=(1,))
    np.savez_compressed("blank.npz", x=np.zeros(2**23 + 2**21, "float32"))
    assert "max 0" in cli("run m.mge --backend numpy -i blank.npz").out


@pytest.mark.parametrize("command", ["bench m.mge --iter 1", "convert m.mge m.onnx"])
def test_preprocessing_options_apply_to_every_command_with_inputs(cli, command):
    save_model(lambda x: x + np.ones((1, 3, 8, 8), "float32"))
    write_image("a.png")
    cli(command, "-i", "a.png", status=2)
    cli(command, "-i", "a.png", "--resize", "8x8")


def test_labels_in_a_legacy_encoding_are_rejected(cli):
    Path("names.txt").write_bytes("\r\n".join("零一二三四五六七八九").encode("gbk"))
    assert "save it as UTF-8" in cli("run digits.mge --labels names.txt", status=1).error


@pytest.mark.parametrize(("cipher", "size"), [("RC4_default", 16), ("AES_default", 32)])
def test_key_file_accepts_raw_and_hexadecimal_content(cli, cipher, size):
    key = (b"0123456789abcdef" * 2)[:size]
    save_model(package=True, cipher=cipher, key=key)
    c_initializer = ", ".join(f"0x{byte:02X}" for byte in key).encode()
    for content in (
        key,
        key + b"\r\n",
        key.hex().encode(),
        key.hex().encode("utf-16"),
        c_initializer,
    ):
        Path("k").write_bytes(content)
        cli("info m.mge --key k")


@pytest.mark.parametrize(
    "flags",
    [
        "-iter 2 -cpu",
        "-iter=2 --cpu=true --cuda=false --nofast_run",
        "--iter 2 --thread 1 --batch_size=-1 --noenable-ioc16 -disable_assert_throw",
        "-input images.npy --iter 2 --model_info=0 --io_dump=",
    ],
)
def test_gflags_spellings_are_accepted(cli, flags):
    assert "2 runs" in cli(f"bench digits.mge {flags}").out


def test_valid_package_sets_threads_and_shapes(cli):
    inputs = [{"name": "x", "shape": {"dim0": 5, "dim1": 4}}]
    info = {"device": {"type": "CPU", "number_threads": 1}, "IO": {"inputs": inputs}}
    for valid, shape in ((True, "[5,4]"), (False, "[1,4]")):
        save_model(shape=(1, 4), package={"valid": valid, **info})
        result = cli("run m.mge")
        assert shape in result.out
        assert ("1 thread, as the package specifies" in result.err) == valid


def test_boxes_are_not_ranked_as_classes(cli):
    save_model(lambda x: x.reshape(-1, 4))
    write_image("a.png")
    assert len(cli("run m.mge -i a.png").out.splitlines()) == 1


@posix
def test_directory_run_reports_every_entry(cli):
    save_model()
    long_name = "a" * 249 + ".png"
    for path in ("in/b.jfif", "in/plain", "in/.hidden.png", f"in/{long_name}", "other/d.png"):
        write_image(path)
    Path("in/notes.txt").write_text("text")
    os.symlink("../other", "in/linked")
    os.symlink(".", "in/loop")
    result = json.loads(cli("run m.mge -i in -o out --json").out)
    assert [file["path"] for file in result["files"]] == [
        long_name,
        "b.jfif",
        "linked/d.png",
        "plain",
    ]
    assert sorted(result["left_out"]) == [".hidden.png", "loop", "notes.txt"]
    errors = cli("run m.mge -i in -o out --resume").err
    assert "4 had a result" in errors
    assert "1 neither image nor array (notes.txt)" in errors


def test_resume_recomputes_stale_results(cli):
    def count_recomputed(flags=""):
        return len(json.loads(cli(f"run m.mge -i in -o out --resume --json {flags}").out)["files"])

    save_model()
    write_image("in/a.png")
    write_image("in/b.png")
    assert [
        count_recomputed(),
        count_recomputed("--threads 1"),
        count_recomputed("--mean 1"),
        count_recomputed(),
    ] == [2, 0, 2, 2]
    Image.new("RGB", (3, 3)).save("in/a.png")
    assert count_recomputed() == 1
    save_model(lambda x: x * 3)
    assert [count_recomputed(), count_recomputed()] == [2, 0]
    assert np.load("out/b.png.npz")["y"].max() == 3 * PIXELS.max(initial=0).item()


@pytest.mark.parametrize(
    "line",
    [
        "bench digits.mge --iter 1 --profile ./digits.mge",
        "bench digits.mge --iter 1 --profile model.npz",
        "bench digits.mge --iter 1 -i data=images.npy --profile images.npy",
        "run digits.mge -i images.npy -o images.npy",
        "run digits.mge --labels names.txt --profile names.txt",
        "run digits.mge -o same.npz --dump same.npz",
        "run model.npz -o model.npz",
        "run model.npz --dump model.npz",
        "draw model.svg model.svg",
    ],
)
def test_input_files_are_never_overwritten(cli, line):
    shutil.copy("digits.mge", "model.npz")
    shutil.copy("digits.mge", "model.svg")
    Path("names.txt").write_text("\n".join("0123456789"))
    before = {path: path.read_bytes() for path in Path().iterdir()}
    cli(line, status=2)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_padding_is_removed_from_outputs(cli):
    save_model()
    write_image("a.png")
    assert "[1,3,6,10]" in cli("run m.mge -i a.png --pad-multiple 32 -o y.npy").out
    assert np.array_equal(np.load("y.npy")[0].transpose(1, 2, 0), PIXELS)
    cli("run m.mge -i a.png --resize 10x16 --letterbox center --fill 114 -o y.png")
    assert np.array_equal(Image.open("y.png"), PIXELS)


def test_mask_and_depth_outputs_render_as_images(cli):
    write_image("a.png")
    red = PIXELS[..., 0]
    save_model(lambda x: ops.concat([x[:, :1] * 0] * 4 + [x[:, :1] - 100], 1))
    cli("run m.mge -i a.png --pad-multiple 8 --picture mask -o mask.png")
    mask = Image.open("mask.png")
    assert np.array_equal(mask, 4 * (red > 100))
    assert mask.getpalette()[:15] == [0, 0, 0, 128, 0, 0, 0, 128, 0, 128, 128, 0, 0, 0, 128]

    save_model(lambda x: x[:, :1] / 1000)
    assert "bright at 0.177" in cli("run m.mge -i a.png --picture depth -o depth.png").err
    brightness = np.asarray(Image.open("depth.png").convert("L")).ravel().astype(int)
    assert (np.diff(brightness) > 0).all()


@posix
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_signal_leaves_no_temporary_file(cli, monkeypatch, name):
    number, before = getattr(signal, name), sorted(os.listdir())
    previous = signal.signal(number, signal.SIG_DFL)
    monkeypatch.setattr(os, "fsync", lambda descriptor: signal.raise_signal(number))
    assert name in cli("run digits.mge -o y.npz", status=128 + number).error
    assert sorted(os.listdir()) == before
    assert signal.signal(number, previous) == signal.SIG_DFL


@posix
def test_closed_standard_streams_do_not_corrupt_output(cli):
    command = [sys.executable, "-m", "mgekit", "draw", "digits.mge", "d.dot"]
    assert subprocess.run(command, preexec_fn=lambda: os.closerange(0, 3)).returncode == 0
    assert Path("d.dot").read_text("utf-8").endswith("}\n")
