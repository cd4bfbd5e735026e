"""The published datasets and the transforms, where MegEngine is not the reference."""

import gzip
import os
import pickle
import shutil
import sys
import tarfile

import numpy as np
import pytest

import data_cases
import mgekit
from mgekit.megengine.data import dataset, transform


@pytest.fixture
def root(tmp_path):
    pytest.importorskip("cv2")
    data_cases.create_dataset_files(tmp_path)
    return tmp_path


def write_archive(path, members):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, source in members.items():
            archive.add(source, name)


@pytest.mark.parametrize(
    ("name", "file_name"),
    [
        ("MNIST", "train-images-idx3-ubyte.gz"),
        ("CIFAR100", "cifar-100-python.tar.gz"),
        ("ImageNet", "ILSVRC2012_img_train.tar"),
    ],
)
def test_missing_file_is_named_with_its_directory(name, file_name, tmp_path):
    with pytest.raises(FileNotFoundError, match=file_name) as caught:
        getattr(dataset, name)(tmp_path)
    assert str(tmp_path) in str(caught.value) and not os.listdir(tmp_path)


def test_mnist_reads_decompressed_file_and_rejects_truncated_one(root):
    path = root / "mnist/train-labels-idx1-ubyte.gz"
    contents = gzip.decompress(path.read_bytes())
    path.rename(path.with_suffix("")).write_bytes(contents)
    assert [label for _, label in dataset.MNIST(root / "mnist")] == [7, 0, 5]
    path.write_bytes(contents[:-1])
    with pytest.raises(mgekit.FormatError, match="complete IDX file"):
        dataset.MNIST(root / "mnist")


def test_cifar_reads_python_2_archive_and_executes_nothing(tmp_path):
    pixels = np.repeat(np.uint8([1, 2, 200]), 1024)[None]
    array = (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85U\1b\x87R(K\1K\1M\0\x0c\x86"
        b"cnumpy\ndtype\nU\2u1K\0K\1\x87R(K\3U\1|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\0tb\x89"
        b"T\0\x0c\0\0" + pixels.tobytes() + b"tb"
    )
    call = pickle.GLOBAL + f"os\nmkdir\n(V{(tmp_path / 'executed').as_posix()}\ntR".encode()
    batch = b"\x80\2}(U\4data" + array + b"U\6labels]K\7aU\4call" + call + b"u."
    (tmp_path / "batch").write_bytes(batch)
    members = {"cifar-10-batches-py/test_batch": tmp_path / "batch"}
    write_archive(tmp_path / "cifar-10-python.tar.gz", members)
    [(image, label)] = dataset.CIFAR10(tmp_path, train=False)
    assert (image.shape, image[0, 0].tolist(), label) == ((32, 32, 3), [200, 2, 1], 7)
    assert not (tmp_path / "executed").exists()


def test_archive_cannot_write_outside_its_directory(tmp_path):
    (tmp_path / "data").mkdir()
    write_archive(tmp_path / "data/cifar-10-python.tar.gz", {"../../escaped": __file__})
    with pytest.raises(mgekit.FormatError, match="cannot extract"):
        dataset.CIFAR10(tmp_path / "data")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["cifar-10-python.tar.gz", "data"]


def test_imagenet_is_extracted_from_its_archives(root):
    image, archives = root / "coco/2.png", root / "archives"
    (devkit := root / "ILSVRC2012_devkit_t12/data").mkdir(parents=True)
    archives.mkdir()
    fields = [(name, object) for name in ("id", "wnid", "words", "gloss", "children")]
    synsets = [(1, "n07", "cat, kitten", "-", 0), (2, "n01", "dog", "-", 0), (3, "n0", "a", "-", 2)]
    scipy_io = pytest.importorskip("scipy.io")
    scipy_io.savemat(devkit / "meta.mat", {"synsets": np.array(synsets, fields)})
    (devkit / "ILSVRC2012_validation_ground_truth.txt").write_text("1\n2\n")
    write_archive(archives / "ILSVRC2012_devkit_t12.tar.gz", {devkit.parent.name: devkit.parent})
    write_archive(archives / "ILSVRC2012_img_val.tar", {"v2.JPEG": image, "v1.JPEG": image})
    write_archive(root / "class.tar", {"t.JPEG": image})
    write_archive(archives / "ILSVRC2012_img_train.tar", {"n07.tar": root / "class.tar"})
    samples = [
        (os.path.relpath(path, archives).split(os.sep), label)
        for train in (True, False)
        for path, label in dataset.ImageNet(archives, train).samples
    ]
    assert samples == [
        (["train", "n07", "t.JPEG"], 0),
        (["val", "n01", "v2.JPEG"], 0),
        (["val", "n07", "v1.JPEG"], 1),
    ]


def test_text_files_may_have_bom_and_crlf(root):
    (root / "voc/ImageSets/Main/train.txt").write_bytes(b"\xef\xbb\xbfa\r\n\r\n")
    [(boxes,)] = dataset.PascalVOC(root / "voc", "train", order=["boxes"])
    assert boxes.tolist() == [[1, 2.5, 5, 4]]
    path = root / "coco/annotations.json"
    path.write_text(path.read_text(), "utf-8-sig")
    [(boxes,)] = dataset.COCO(root / "coco", path, True, order=["boxes"])
    assert boxes.tolist() == [[1, 2, 3.5, 5]]


def test_undecodable_image_is_named(root):
    shutil.copy(__file__, root / "imagenet/val/n2/v.JPEG")
    with pytest.raises(mgekit.FormatError, match=r"v\.JPEG"):
        dataset.ImageNet(root / "imagenet", train=False)[0]


def test_missing_opencv_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.raises(mgekit.UnsupportedError, match=r"mgekit\[opencv\]"):
        transform.Resize(2).apply(np.zeros((4, 4, 3), "uint8"))


def test_padded_crop_in_compose_keeps_fields_aligned():
    pytest.importorskip("cv2")
    image, coords = np.zeros((8, 8, 1), "uint8"), np.array([[3, 4]])
    image[4, 3] = 9
    transforms = [transform.RandomCrop(8, 2), transform.Pad(1)]
    compose = transform.Compose(transforms, order=("image", "mask", "coords"))
    for new_image, mask, [(x, y)] in compose.apply_batch([(image, image, coords)] * 5):
        assert new_image[y, x] == mask[y, x] == 9
    assert coords.tolist() == [[3, 4]]


def test_torchvision_transforms_receive_rgb_and_return_bgr():
    image = np.tile(np.uint8([10, 20, 30]), (3, 4, 1))
    extract_red = transform.TorchTransformCompose([lambda image: image.getchannel("R")])
    assert extract_red.apply(image).tolist() == image[..., 2:].tolist()
    to_planar = transform.TorchTransformCompose([lambda image: np.dstack([image]).T])
    assert to_planar.apply(image)[:, 0, 0].tolist() == [10, 20, 30]
