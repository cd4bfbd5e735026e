"""The semantic segmentation task of Cityscapes."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from mgekit.dtypes import Array
from mgekit.megengine.data.dataset.vision import label_names
from mgekit.megengine.data.dataset.vision.meta_vision import VisionDataset
from mgekit.megengine.data.dataset.vision.utils import is_img, require_path
from mgekit.megengine.data.opencv import read_image

#: The label ids of the evaluated classes. Every other id maps to 255.
_EVALUATED_IDS = [7, 8, 11, 12, 13, 17, *range(19, 29), 31, 32, 33]
_TRAIN_IDS = np.full(256, 255, np.uint8)
_TRAIN_IDS[_EVALUATED_IDS] = range(len(_EVALUATED_IDS))


class Cityscapes(VisionDataset):
    """The split `image_set`, with the masks of `mode`: "gtFine" or "gtCoarse"."""

    supported_order = ("image", "mask", "info")
    class_names = label_names.CITYSCAPES_CLASSES

    def __init__(
        self, root: Any, image_set: str, mode: str, *, order: Sequence[str] | None = None
    ) -> None:
        super().__init__(root, order=order, supported_order=self.supported_order)
        self.mode = mode
        self.images_dir = os.path.join(self.root, "leftImg8bit", image_set)
        self.masks_dir = os.path.join(self.root, mode, image_set)
        require_path(self.images_dir, "the split's directory from Cityscapes' leftImg8bit archive")
        # As in MegEngine, the samples are in the file system's order.
        cities = [entry.name for entry in os.scandir(self.images_dir) if entry.is_dir()]
        self.images, self.masks = [], []
        for city in cities:
            for name in filter(is_img, os.listdir(os.path.join(self.images_dir, city))):
                mask_name = f"{name.partition('_leftImg8bit')[0]}_{mode}_labelIds.png"
                self.images.append(os.path.join(self.images_dir, city, name))
                self.masks.append(os.path.join(self.masks_dir, city, mask_name))

    def _trans_mask(self, mask: Array) -> Array:
        return _TRAIN_IDS[mask]

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        fields: dict[str, Any] = {}
        if {"image", "info"} & set(self.order):
            image = read_image(self.images[index])
            fields |= {"image": image, "info": [*image.shape[:2], self.images[index]]}
        if "mask" in self.order:
            mask = read_image(self.masks[index], grayscale=True)
            fields["mask"] = self._trans_mask(mask)[..., None]
        return tuple(fields[name] for name in self.order)

    def __len__(self) -> int:
        return len(self.images)
