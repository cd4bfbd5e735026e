"""`mgekit.run`: batching, class name files and prediction files."""

import csv
import json

import numpy as np
import pytest
from PIL import Image

import mgekit
from mgekit import ImagePreparation, ops
from mgekit.data.labels import read_class_names
from mgekit.transforms.batch_independence import is_batch_independent

COLORS = {"=1+1.png": (9, 0, 0), "007": (0, 8, 0), 'a,"b".png': (0, 0, 7), "猫.png": (6, 0, 0)}


def build_model(function=lambda x: ops.mean(x.reshape(-1, 3, 16), axis=2)):
    return mgekit.Model({"y": function(ops.input("x", "float32", (1, 3, 4, 4)))})


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "in").mkdir()
    for name, color in COLORS.items():
        try:
            Image.new("RGB", (4, 4), color).save(tmp_path / "in" / name, "PNG")
        except OSError:
            pytest.skip("the file system rejects quotes in a name")
    return tmp_path / "in"


def test_one_image_returns_arrays_and_classes(directory):
    report = mgekit.run(build_model(), directory / "007", labels=["r", "g", "b"], top=1)
    assert report.arrays["y"].tolist() == [[0, 8, 0]]
    assert report.top[0][0].label == "g"


@pytest.mark.parametrize(
    ("function", "is_independent"),
    [
        (lambda x: ops.relu(x).reshape(ops.shape_of(x)[0], -1)[:, :5], True),
        (lambda x: x - ops.mean(x, axis=1, keepdims=True), True),
        (lambda x: ops.softmax(x, 1), True),
        (lambda x: ops.softmax(x, 0), False),
        (lambda x: ops.cumsum(x, 0), False),
        (lambda x: x - ops.mean(x, axis=0, keepdims=True), False),
        (lambda x: x[::-1], False),
        (lambda x: x / ops.shape_of(x)[0].astype("float32"), False),
        (lambda x: x.transpose(1, 0, 2, 3).reshape(-1, 3, 4, 4), False),
        (lambda x: x.reshape(1, 48), False),
    ],
)
def test_batching_never_changes_a_result(directory, function, is_independent):
    model, out = build_model(function), directory.parent / "out"
    assert is_batch_independent(model, {"x": (1, 3, 4, 4)}, "x", 2) == is_independent
    preparation = ImagePreparation(size=(4, 4))
    assert mgekit.run(model, directory, output=out, batch_size=2, preparation=preparation).ok
    session = mgekit.Session(model)
    for name in COLORS:
        (expected,) = session(preparation(directory / name))
        np.testing.assert_allclose(np.load(out / f"{name}.npz")["y"], expected, rtol=1e-6)


def test_prediction_files_keep_names_as_text(directory):
    (directory / "0.png").write_bytes(b"broken")
    for name in ("p.csv", "p.jsonl"):
        output = directory.parent / name
        report = mgekit.run(build_model(), directory, output=output, labels=["=r", "g", "b"], top=2)
        assert not report.ok
    with (directory.parent / "p.csv").open(encoding="utf-8", newline="") as file:
        rows = {row["file"]: row for row in csv.DictReader(file)}
    assert {name: row["label"] for name, row in rows.items()} == {
        "0.png": "",
        "./007": "g",
        "./=1+1.png": "'=r",
        'a,"b".png': "b",
        "猫.png": "'=r",
    }
    assert (rows["./007"]["score"], rows["./007"]["class_2"]) == ("8.0", "0")
    assert "0.png" in rows["0.png"]["error"]
    entries = list(map(json.loads, (directory.parent / "p.jsonl").read_text().splitlines()))
    assert [entry["file"] for entry in entries] == sorted([*COLORS, "0.png"])
    assert entries[2]["top"][0] == {"index": 0, "label": "=r", "score": 9}


def test_predictions_do_not_overwrite_the_labels(directory):
    (labels := directory.parent / "names.csv").write_text("r\ng\nb\n")
    with pytest.raises(mgekit.InputError, match="being read"):
        mgekit.run(build_model(), directory, output=labels, labels=labels)
    assert labels.read_text() == "r\ng\nb\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "red fox\n\ncat\n"),
        ("a.txt", "1: cat\r\n0: red fox\r\n"),
        ("a.csv", "red fox\ncat\n"),
        ("a.csv", "name\nred fox\ncat\n"),
        ("a.csv", 'index,display_name,mid\n1,cat,/m/1\n0,"red fox",/m/0\n'),
        ("a.json", '["red fox", "cat"]'),
        ("a.json", '{"1": ["n1", "cat"], "0": ["n0", "red fox"]}'),
        ("a.json", '{"cat": 1, "red fox": 0}'),
        ("a.json", '{"layers": 2, "id2label": {"0": "red fox", "1": "cat"}}'),
    ],
)
def test_class_name_files(tmp_path, name, content):
    (tmp_path / name).write_text(content, "utf-8-sig", newline="")
    assert read_class_names(tmp_path / name).names == ["red fox", "cat"]


def test_class_index_with_a_gap_is_rejected(tmp_path):
    (tmp_path / "a.json").write_text('{"0": "a", "2": "b"}')
    with pytest.raises(mgekit.FormatError, match="expected 1, got 2"):
        read_class_names(tmp_path / "a.json")
