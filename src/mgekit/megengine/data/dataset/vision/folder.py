"""A directory with one subdirectory of images for each class."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from mgekit.dtypes import Array
from mgekit.megengine.data.dataset.vision.meta_vision import VisionDataset
from mgekit.megengine.data.dataset.vision.utils import is_img, require_path
from mgekit.megengine.data.opencv import read_image


class ImageFolder(VisionDataset):
    """A sample is (BGR image, label): the class's sorted index, or its name with `class_name`."""

    def __init__(
        self,
        root: Any,
        check_valid_func: Callable[[str], bool] | None = None,
        class_name: bool = False,
    ) -> None:
        super().__init__(root, order=("image", "image_category"))
        require_path(self.root, "a directory with one subdirectory of images for each class")
        self.check_valid, self.class_name = check_valid_func or is_img, class_name
        self.class_dict = self.collect_class()
        self.samples = self.collect_samples()

    def collect_class(self) -> dict[str, Any]:
        names = sorted(entry.name for entry in os.scandir(self.root) if entry.is_dir())
        return {name: np.int32(index) for index, name in enumerate(names)}

    def collect_samples(self) -> list[tuple[str, Any]]:
        return [
            (path, name if self.class_name else label)
            for name, label in sorted(self.class_dict.items())
            for directory, _, file_names in sorted(
                os.walk(os.path.join(self.root, name), followlinks=True)
            )
            for file_name in sorted(file_names)
            if self.check_valid(path := os.path.join(directory, file_name))
        ]

    def __getitem__(self, index: int) -> tuple[Array, Any]:
        path, label = self.samples[index]
        return read_image(path), label

    def __len__(self) -> int:
        return len(self.samples)
