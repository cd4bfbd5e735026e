"""The classification task of ILSVRC 2012."""

import importlib
import os
from pathlib import Path
from typing import Any

from mgekit.errors import FormatError, UnsupportedError
from mgekit.megengine import serialization
from mgekit.megengine.data.dataset.vision import utils
from mgekit.megengine.data.dataset.vision.folder import ImageFolder


class ImageNet(ImageFolder):
    """Reads `root/train` or `root/val`, and extracts a missing one from its official archive."""

    default_train_dir, default_val_dir = "train", "val"
    default_devkit_dir = "ILSVRC2012_devkit_t12"

    def __init__(self, root: Any = None, train: bool = True, **kwargs: Any) -> None:
        root = utils.resolve_root(root, self)
        self.train = train
        self.devkit_dir = os.path.join(root, self.default_devkit_dir)
        split_directory = self.default_train_dir if train else self.default_val_dir
        self.target_folder = os.path.join(root, split_directory)
        if not os.path.exists(self.target_folder):
            self._extract_split(root)
        super().__init__(self.target_folder, **kwargs)

    @property
    def valid_ground_truth(self) -> list[int]:
        """The devkit's class index for each validation image."""
        path = self._find_devkit_file("data/ILSVRC2012_validation_ground_truth.txt")
        return list(map(int, Path(path).read_text("utf-8-sig").split()))

    @property
    def meta(self) -> tuple[dict[int, str], dict[str, tuple[str, ...]]]:
        """The WordNet id for each of the devkit's class indices, and the names for each id."""
        if os.path.exists(cache_path := os.path.join(self.devkit_dir, "meta.pkl")):
            return serialization.load(cache_path)  # MegEngine wrote it
        path = self._find_devkit_file("data/meta.mat")
        try:
            scipy_io = importlib.import_module("scipy.io")
        except ImportError:
            raise UnsupportedError(f"reading {path} requires SciPy; install scipy") from None
        synsets = scipy_io.loadmat(path, squeeze_me=True)["synsets"].tolist()
        leaves = [synset[:3] for synset in synsets if synset[4] == 0]  # 4 is the child count
        return (
            {index: wordnet_id for index, wordnet_id, _ in leaves},
            {wordnet_id: tuple(names.split(", ")) for _, wordnet_id, names in leaves},
        )

    def _find_devkit_file(self, name: str) -> str:
        if not os.path.exists(self.devkit_dir):
            archive = utils.require_path(f"{self.devkit_dir}.tar.gz", "ImageNet's development kit")
            utils.extract_directory(archive, self.devkit_dir)
        return utils.require_path(os.path.join(self.devkit_dir, name), "the development kit's file")

    def _extract_split(self, root: str) -> None:
        archive_name = f"ILSVRC2012_img_{'train' if self.train else 'val'}.tar"
        if not os.path.exists(archive := os.path.join(root, archive_name)):
            utils.require_path(
                self.target_folder,
                f"{archive_name} in {root}, or one subdirectory of images for each class",
            )
        with utils.stage_directory(self.target_folder) as directory:
            if self.train:
                utils.extract_archive(archive, directory)
                for class_archive in sorted(Path(directory).glob("*.tar")):
                    utils.extract_archive(str(class_archive), str(class_archive.with_suffix("")))
                    class_archive.unlink()
            else:
                wordnet_ids = self.meta[0]
                class_names = [wordnet_ids[index] for index in self.valid_ground_truth]
                utils.extract_archive(archive, directory)
                _group_images(Path(directory), class_names)


def _group_images(directory: Path, class_names: list[str]) -> None:
    """Move the images, in sorted order, to the subdirectories `class_names`."""
    images = sorted(directory.iterdir())
    if len(images) != len(class_names):
        raise FormatError(
            f"the validation archive must have the development kit's {len(class_names)} images, "
            f"got {len(images)}"
        )
    for image, class_name in zip(images, class_names):
        if not class_name.isalnum():
            raise FormatError(f"a WordNet id must be alphanumeric, got {class_name!r}")
        (directory / class_name).mkdir(exist_ok=True)
        image.move_into(directory / class_name)
