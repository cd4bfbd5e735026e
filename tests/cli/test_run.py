import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mgekit
from mgekit import ops


def save_identity_model(shape, dtype="float32"):
    x = ops.input("x", dtype, shape)
    mgekit.save(mgekit.Model({"y": ops.identity(x)}), "same.mge")


def save_two_input_model():
    a, b = ops.input("a", "float32", (2,)), ops.input("a:b=c", "float32", (2,))
    mgekit.save(mgekit.Model({"file": a - b}), "two.mge")
    np.save("one.npy", [1.0, 1.0])
    np.save("five.npy", [5.0, 6.0])


@pytest.mark.parametrize("source", ["images.npy", "data=images.npy", "data:images.npy", "in.npz"])
def test_run_matches_megengine_outputs(cli, source):
    np.savez("in.npz", data=np.load("images.npy").astype(">f8"))
    cli("run digits.mge --output out.npz --input", source)
    np.testing.assert_allclose(np.load("out.npz")["scores"], np.load("scores.npy"), atol=1e-4)


def test_generated_inputs_are_reported(cli):
    result = cli("run digits.mge --input data:{4,1,8,8}")
    assert "generated values for data [4,1,8,8]" in result.err
    assert "[4,10]" in result.out
    assert cli("run digits.mge").out == cli("run digits.mge").out


@pytest.mark.parametrize(
    "sources",
    [
        "-i a=five.npy -i a:b=c=one.npy",
        "-i a:five.npy;a:b=c:one.npy",
        "-i a=5,6 -i a:b=c=[1,1]",
        "-i in.json",
    ],
)
def test_input_syntaxes_are_equivalent(cli, sources):
    save_two_input_model()
    raw = {"a": [5, 6], "a:b=c": [1, 1]}
    content = json.dumps({n: {"shape": [2], "type": "float", "raw": x} for n, x in raw.items()})
    Path("in.json").write_text(content.replace(", ", ",\r\n\r\n"), "utf-8-sig")
    cli(f"run two.mge {sources} -o out.npz")
    assert np.load("out.npz")["file"].tolist() == [4, 5]


def test_existing_path_takes_precedence_over_a_name(cli):
    np.save("data=images.npy", np.zeros((2, 1, 8, 8)))
    assert "[2,10]" in cli("run digits.mge -i data=images.npy").out


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("digits.mge -i image=images.npy", 2, "no input 'image'; its inputs are 'data'"),
        ("digits.mge -i labels.npy", 2, "must have rank 4"),
        ("digits.mge -i gone.npy", 1, "gone.npy: no such file"),
        ("digits.mge -i objects.npy", 1, "contains Python objects"),
        ("digits.mge -i other.npz", 2, "contains 'image', but the inputs are 'data'"),
        ("digits.mge -i images.npy --mean 3", 2, "only for images"),
        ("digits.mge -o out.txt", 2, "must end in"),
        ("digits.mge --to-tensor scor", 2, "did you mean 'scores'"),
        ("digits.mge --enable-ioc16", 2, "--precision"),
        ("two.mge -i one.npy", 2, "write it as NAME=one.npy"),
        ("two.mge -i a=one.npy", 2, "a:b=c"),
        ("two.mge -i a=one.npy -i a=five.npy", 2, "specified twice"),
        ("two.mge -i bad.json", 1, "int8 cannot represent"),
    ],
)
def test_invalid_arguments_name_their_cause(cli, line, status, message):
    save_two_input_model()
    np.save("objects.npy", np.array([{}]))
    np.savez("other.npz", image=np.zeros(1))
    Path("bad.json").write_text('{"a": {"shape": [1], "type": "int8", "raw": [300]}}')
    assert message in cli(f"run {line}", status=status).error


def test_subgraph_outputs_match_dumped_tensors(cli):
    cli("run digits.mge -i images.npy --dump all.npz")
    cli("run digits.mge -i images.npy --to-tensor #7 -o head.npy")
    np.testing.assert_allclose(np.load("head.npy"), np.load("all.npz")["net.Pooling[0]"], atol=1e-5)
    cli("run digits.mge -i head.npy --from-tensor net.Pooling[0] -o tail.npy")
    np.testing.assert_allclose(np.load("tail.npy"), np.load("scores.npy"), atol=1e-4)


def test_embedded_test_supplies_default_inputs(cli):
    cli("convert digits.mge t.mge --tests add -i images.npy")
    assert "first embedded test" in cli("run t.mge -o out.npz").err
    np.testing.assert_allclose(np.load("out.npz")["scores"], np.load("scores.npy"), atol=1e-4)
    assert "[2,10]" in cli("run t.mge --shape 2,1,8,8").out


def test_load_and_run_flags_are_translated(cli):
    result = cli(
        "run digits.mge --cpu --multithread 1 --fast_run --workspace-limit 9 --iter=3 "
        "--warmup_iter 0 --profile p.json --bin-out-dump ."
    )
    assert "Ignoring --fast-run, --workspace-limit 9" in result.err
    assert "3 runs: median" in result.out
    assert list(np.load("outputs.npz")) == ["scores"]
    assert any(
        "conv1" in x["name"] for x in json.loads(Path("p.json").read_text("utf-8"))["operators"]
    )


def test_bench_reports_latency_and_operators(cli):
    report = json.loads(cli("bench digits.mge --iter 4 --backend numpy --json --profile").out)
    assert report["runs"] == 4
    assert 0 < report["min_ms"] <= report["median_ms"] <= report["max_ms"]
    assert [row["type"] for row in report["operators"]].count("Convolution") == 2


def test_tensor_names_are_escaped(cli):
    names = ["\x1b[2J[bold red]x[/]\n\u202e", "../../up", "/root", "a\0b"]
    x = ops.input(names[0], "float32", (1,))
    mgekit.save(mgekit.Model({name: x + i for i, name in enumerate(names)}), "m.mge")
    for line in (
        "info m.mge --operators",
        "run m.mge -o out.npz --profile",
        "convert m.mge m.onnx",
    ):
        result = cli(line)
        assert r"\x1b[2J[bold red]x[/]\n\u202e" in result.out
        assert (result.out + result.err).replace("\n", "").isprintable()
    assert zipfile.ZipFile("out.npz").namelist()[1:] == ["_/_/up.npy", "_root.npy", "a_b.npy"]


PIXELS = np.arange(2 * 3 * 4, dtype="uint8").reshape(2, 3, 4) * 10


def run_on_image(cli, image, flags="", **save_options):
    image.save("图 1.png", **save_options)
    cli(f"run same.mge -o y.npy {flags} -i", "图 1.png")
    return np.load("y.npy")


def test_images_follow_the_layout_of_the_input(cli):
    save_identity_model((1, 3, 8, 8))
    actual = run_on_image(
        cli, Image.fromarray(PIXELS[..., :3]), "--channels bgr --mean 1,2,3 --scale 1/2"
    )
    assert np.array_equal(actual[0].transpose(1, 2, 0), (PIXELS[..., 2::-1] - [1.0, 2, 3]) / 2)
    assert run_on_image(cli, Image.fromarray(PIXELS[..., :3]), "--resize 6x4").shape == (1, 3, 4, 6)
    assert run_on_image(cli, Image.fromarray(PIXELS[..., :3]), "--resize 6,4").shape == (1, 3, 6, 4)
    save_identity_model((1, 8, 8, 4), "uint8")
    assert np.array_equal(run_on_image(cli, Image.fromarray(PIXELS))[0], PIXELS)


def test_grayscale_16_bit_and_rotated_images_are_decoded(cli):
    gray = PIXELS[..., 0]
    save_identity_model((1, 3, 8, 8))
    assert np.array_equal(run_on_image(cli, Image.fromarray(gray))[0], [gray] * 3)
    image_16_bit = Image.fromarray(gray.astype("uint16") * 257 + 100)
    np.testing.assert_allclose(
        run_on_image(cli, image_16_bit)[0], [gray + 100 / 257] * 3, rtol=1e-6
    )
    exif = Image.Exif()
    exif[0x0112] = 6  # rotate clockwise
    assert np.array_equal(
        run_on_image(cli, Image.fromarray(gray), exif=exif)[0, 0], np.rot90(gray, -1)
    )
    save_identity_model((1, 1, 8, 8), "uint16")
    assert np.array_equal(run_on_image(cli, image_16_bit)[0, 0], np.asarray(image_16_bit))


def test_unresized_image_suggests_the_resize_flag(cli):
    Image.new("L", (16, 16)).save("big.png")
    assert (
        "one image produced 4 results; --resize" in cli("run digits.mge -i big.png", status=2).error
    )
    Image.new("L", (12, 12)).save("odd.png")
    assert "--resize" in cli("run digits.mge -i odd.png", status=2).error


def test_output_image_inverts_the_preprocessing(cli):
    save_identity_model((1, 3, 8, 8))
    Image.fromarray(PIXELS[..., :3]).save("in.png")
    cli("run same.mge -i in.png -o out.png --channels bgr --mean 1,2,3 --scale 1/255")
    assert np.array_equal(Image.open("out.png"), PIXELS[..., :3])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_labels_are_decoded_and_counted(cli, encoding):
    Path("names.txt").write_bytes("\r\n\r\n".join("零一二三四五六七八九\n").encode(encoding))
    lines = cli("run digits.mge -i images.npy --labels names.txt --top 1").out.splitlines()
    assert [line.split()[2] for line in lines[1:]] == list("零一二三四五六七八九")
    Path("names.txt").write_text("a\nb\n")
    assert "2 labels" in cli("run digits.mge --labels names.txt", status=2).error


def test_directory_run_skips_corrupt_files_and_resumes(cli):
    save_identity_model((1, 3, 8, 8))
    Path("in/more").mkdir(parents=True)
    for name in ("a.png", "c.png", "more/a.png"):
        Image.fromarray(PIXELS[..., :3]).save(f"in/{name}")
    Path("in/b.png").write_bytes(Path("in/a.png").read_bytes()[:50])
    result = cli("run same.mge -i in -o in/out", status=1)
    assert "b.png: cannot read the image" in result.err
    assert "Ran 3 files; 1 failed" in result.err
    assert np.load("in/out/more/a.png.npz")["y"].shape == (1, 3, 2, 3)

    Path("in/b.png").write_bytes(Path("in/a.png").read_bytes())
    assert "Ran 1 file; 3 had a result" in cli("run same.mge -i in -o in/out --resume").err
    cli("run same.mge -i in/more -o pictures/*.png")
    assert np.array_equal(Image.open("pictures/a.png.png"), PIXELS[..., :3])
