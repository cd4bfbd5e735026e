"""`evaluate` gives scikit-learn's and scikit-image's values, on each kind of dataset."""

import json

import numpy as np
import pytest
from PIL import Image

import mgekit
from mgekit import ImagePreparation, InputError, ops

RNG = np.random.default_rng(0)
CLASS_COUNT = 12
WEIGHTS = RNG.normal(size=(48, CLASS_COUNT)).astype("float32")
PIXELS = RNG.integers(0, 256, (36, 4, 4, 3), "uint8")
BATCH = PIXELS.transpose(0, 3, 1, 2).astype("float32") - 128
SCORES = BATCH.reshape(-1, 48) @ WEIGHTS
LABELS = np.where(np.arange(36) % 3, SCORES.argmax(1), np.arange(36) // 3)
NAMES = [f"class {letter}" for letter in "lkjihgfedcba"]
CENTERED = ImagePreparation(size=(4, 4), mean=128)


def build_classifier(weights=WEIGHTS):
    data = ops.input("data", "float32", (1, 3, 4, 4))
    return mgekit.Model({"scores": data.reshape(-1, 48) @ ops.constant(weights)})


def build_dense_model(function=lambda x: x + 0):
    return mgekit.Model({"y": function(ops.input("data", "float32", (1, 3, 8, 8)))})


def save_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


@pytest.fixture
def expected():
    metrics = pytest.importorskip("sklearn.metrics")
    return {
        "top1": metrics.accuracy_score(LABELS, SCORES.argmax(1)),
        "top5": metrics.top_k_accuracy_score(LABELS, SCORES, k=5),
    }


@pytest.mark.parametrize(
    ("directory_names", "labels"),
    [(range(CLASS_COUNT), None), (sorted(NAMES), None), (NAMES, NAMES)],
)
@pytest.mark.parametrize("batch_size", [None, 1, 5])
def test_class_directories(tmp_path, expected, directory_names, labels, batch_size):
    for index, (pixels, label) in enumerate(zip(PIXELS, LABELS)):
        save_image(tmp_path / str(directory_names[label]) / f"{index}.png", pixels)
    fractions = []
    report = mgekit.evaluate(
        build_classifier(),
        tmp_path,
        labels=labels,
        preparation=CENTERED,
        batch_size=batch_size,
        progress=fractions.append,
    )
    assert (report.sample_count, report.metrics) == (36, pytest.approx(expected))
    assert fractions == [(index + 1) / 36 for index in range(36)]


ROWS = [(f"image {index}.png", int(label)) for index, label in enumerate(LABELS)]
LABEL_FILES = {
    "a.txt": "".join(f"{name} {label}\r\n" for name, label in ROWS),
    "b.txt": "".join(f"images\\{name}\t{NAMES[label]}\n" for name, label in ROWS),
    "c.CSV": "label;id;fold\n" + "".join(f"{NAMES[y]};{name[:-4]};1\n" for name, y in ROWS),
    "d.csv": "".join(f'"{name}",{label}\n' for name, label in ROWS),
    "images/labels.json": json.dumps(dict(ROWS)),
    "e.jsonl": "".join(json.dumps({"file": name, "label": y}) + "\n" for name, y in ROWS),
}


@pytest.mark.parametrize("name", LABEL_FILES)
def test_label_files(tmp_path, expected, name):
    for (file_name, _), pixels in zip([*ROWS, ("unlisted.png", 0)], [*PIXELS, PIXELS[0]]):
        save_image(tmp_path / "images" / file_name, pixels)
    (tmp_path / name).write_text(LABEL_FILES[name], "utf-8-sig", newline="")
    report = mgekit.evaluate(
        build_classifier(),
        tmp_path / "images",
        labels=None if "/" in name else tmp_path / name,
        class_names=NAMES,
        preparation=CENTERED,
    )
    assert (report.sample_count, report.metrics) == (36, pytest.approx(expected))


def test_iterables_and_arrays(expected):
    def reuse_buffer():
        buffer = np.empty_like(BATCH[0])
        for buffer[...], label in zip(BATCH, LABELS):
            yield buffer, label

    batches = [[{"data": BATCH[i : i + 10]}, LABELS[i : i + 10]] for i in range(0, 36, 10)]
    for dataset, options in [
        (reuse_buffer(), {"batch_size": 8}),
        (batches, {}),
        (BATCH, {"labels": LABELS}),
        (PIXELS, {"labels": LABELS, "preparation": CENTERED}),
        (zip(map(Image.fromarray, PIXELS), LABELS.tolist()), {"preparation": CENTERED}),
    ]:
        report = mgekit.evaluate(build_classifier(), dataset, **options)
        assert (report.sample_count, report.metrics) == (36, pytest.approx(expected))


def test_user_metric_is_averaged():
    metrics = {"true_score": lambda output, target: output[target]}
    report = mgekit.evaluate(build_classifier(), zip(BATCH, LABELS), metrics=metrics)
    assert report.metrics == {"true_score": pytest.approx(SCORES[range(36), LABELS].mean())}


def test_reference_needs_no_labels(tmp_path):
    for index, pixels in enumerate(PIXELS):
        save_image(tmp_path / f"{index}.png", pixels)
    weights = np.round(WEIGHTS)
    scores = BATCH.reshape(-1, 48) @ weights
    report = mgekit.evaluate(
        build_classifier(weights), tmp_path, reference=build_classifier(), preparation=CENTERED
    )
    assert report.metrics == pytest.approx(
        {
            "top1_agreement": (scores.argmax(1) == SCORES.argmax(1)).mean(),
            "relative_error": np.linalg.norm(scores - SCORES) / np.linalg.norm(SCORES),
        },
        rel=1e-5,
    )
    errors = np.linalg.norm(scores - SCORES, axis=1) / np.linalg.norm(SCORES, axis=1)
    assert [x.name for x in report.worst_samples] == [f"{i}.png" for i in np.argsort(-errors)[:5]]


def test_nan_output_is_not_a_match():
    broken = build_classifier(np.full_like(WEIGHTS, np.nan))
    report = mgekit.evaluate(broken, zip(BATCH, [0] * 36), reference=build_classifier())
    assert report.metrics["top1"] == report.metrics["top1_agreement"] == 0
    assert report.metrics["relative_error"] == np.inf


@pytest.mark.parametrize(
    ("name", "options"), [("m.onnx", {}), ("m.tflite", {}), ("m.tflite", {"nhwc": True})]
)
def test_exported_files(tmp_path, expected, name, options):
    pytest.importorskip("ai_edge_litert")
    mgekit.convert(build_classifier(), tmp_path / name, **options)
    inputs = BATCH.transpose(0, 2, 3, 1) if options else BATCH
    report = mgekit.evaluate(tmp_path / name, inputs, labels=LABELS)
    assert report.metrics == pytest.approx(expected)
    report = mgekit.evaluate(tmp_path / name, zip(BATCH, LABELS), reference=build_classifier())
    assert report.metrics["reference_top1"] == report.metrics["top1"] == expected["top1"]
    assert report.metrics["relative_error"] < 1e-5


@pytest.mark.parametrize("options", [{}, {"pad_multiple": 8}, {"crop": (3, 4)}])
def test_mean_iou_matches_scikit_learn(tmp_path, options):
    metrics, truths, predictions = pytest.importorskip("sklearn.metrics"), [], []
    for index, size in enumerate([(5, 6), (7, 8), (9, 4)]):
        pixels = RNG.integers(0, 256, (*size, 3), "uint8")
        mask = RNG.choice(np.uint8([0, 1, 2, 255]), size)
        save_image(tmp_path / "images" / f"{index}.bmp", pixels)
        save_image(tmp_path / "masks" / f"{index}.png", mask)
        top, left = (size[0] - 3) // 2, (size[1] - 4) // 2
        window = np.s_[top : top + 3, left : left + 4] if "crop" in options else ...
        truths.extend(mask[window][mask[window] != 255])
        predictions.extend(pixels.argmax(2)[window][mask[window] != 255])
    report = mgekit.evaluate(
        build_dense_model(),
        tmp_path / "images",
        labels=tmp_path / "masks",
        preparation=ImagePreparation(**options),
    )
    expected = metrics.jaccard_score(truths, predictions, average="macro")
    assert report.metrics == {"miou": pytest.approx(expected)}


def test_white_is_the_foreground_of_a_black_and_white_mask():
    metrics = pytest.importorskip("sklearn.metrics")
    masks = RNG.choice(np.uint8([0, 255]), (36, 4, 4))
    report = mgekit.evaluate(build_dense_model(lambda x: x[:, :1] + 0.25), zip(BATCH, masks))
    expected = metrics.jaccard_score(masks.ravel() > 0, BATCH[:, 0].ravel() >= 0, average="macro")
    assert report.metrics == {"miou": pytest.approx(expected)}


def test_psnr_matches_scikit_image(tmp_path):
    psnr = pytest.importorskip("skimage.metrics").peak_signal_noise_ratio
    noisy, clean = PIXELS[:4], PIXELS[4:8]
    for index in range(4):
        save_image(tmp_path / "noisy" / f"{index}.png", noisy[index])
        save_image(tmp_path / "clean" / f"{index}.png", clean[index])
    model = build_dense_model(lambda x: x * 0.5)
    preparation = ImagePreparation(scale=1 / 255, channels="bgr", pad_multiple=8)
    report = mgekit.evaluate(
        model, tmp_path / "noisy", labels=tmp_path / "clean", preparation=preparation
    )
    expected = np.mean([psnr(y, x * 0.5, data_range=255) for x, y in zip(noisy, clean)])
    assert report.metrics == {"psnr": pytest.approx(expected)}
    pairs = np.float32([noisy, clean]).transpose(1, 0, 4, 2, 3) / 255
    assert mgekit.evaluate(model, map(tuple, pairs)).metrics == {"psnr": pytest.approx(expected)}


@pytest.mark.parametrize(
    ("paths", "labels", "message"),
    [
        (["cat/a.png", "dog/b.png"], None, "2 classes and the model has 12"),
        (["12/a.png"], None, "indices are 0 to 11"),
        (["cat/a.png"], NAMES, "'cat' must match one class name"),
        (["a.png"], None, "in no class subdirectory"),
        (["a.png"], {"a.png": 0, "b.png": 1}, "'b.png', which is not one file"),
    ],
)
def test_unknown_classes_raise(tmp_path, paths, labels, message):
    for path in paths:
        save_image(tmp_path / path, PIXELS[0])
    with pytest.raises(InputError, match=message):
        mgekit.evaluate(build_classifier(), tmp_path, labels=labels)


def test_corrupt_file_is_an_error(tmp_path):
    save_image(tmp_path / "0" / "a.png", PIXELS[0])
    (tmp_path / "0" / "b.png").write_bytes((tmp_path / "0" / "a.png").read_bytes()[:50])
    with pytest.raises(mgekit.FormatError, match=r"b\.png: cannot read the image"):
        mgekit.evaluate(build_classifier(), tmp_path)
