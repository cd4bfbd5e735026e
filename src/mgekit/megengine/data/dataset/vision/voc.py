"""The detection and segmentation tasks of PASCAL VOC."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from mgekit.dtypes import Array
from mgekit.errors import FormatError
from mgekit.megengine.data.dataset.vision import label_names
from mgekit.megengine.data.dataset.vision.meta_vision import VisionDataset
from mgekit.megengine.data.dataset.vision.utils import require_path
from mgekit.megengine.data.opencv import read_image

_IGNORED_LABEL = 255


def _compute_palette_color(label: int) -> list[int]:
    """VOC's palette distributes a label's bits over the high bits of the channels. Returns BGR."""
    return [
        sum((label >> (3 * bit + channel) & 1) << (7 - bit) for bit in range(3))
        for channel in (2, 1, 0)
    ]


class PascalVOC(VisionDataset):
    """The split `image_set` of a directory such as VOC2012, with either boxes or masks."""

    supported_order = ("image", "boxes", "boxes_category", "mask", "info")
    class_names: Sequence[str] = label_names.VOC_CLASSES
    class_colors: Sequence[list[int]] = list(map(_compute_palette_color, range(21)))

    def __init__(self, root: Any, image_set: str, *, order: Sequence[str] | None = None) -> None:
        super().__init__(root, order=order, supported_order=self.supported_order)
        has_masks = "mask" in self.order
        if has_masks and {"boxes", "boxes_category"} & set(self.order):
            raise ValueError(f"order must not contain both boxes and a mask, got {order}")
        self.image_set = image_set
        task = "Segmentation" if has_masks else "Main"
        split_path = os.path.join(self.root, "ImageSets", task, f"{image_set.strip()}.txt")
        require_path(split_path, f"VOC's list of the images in {image_set!r}")
        lines = Path(split_path).read_text("utf-8-sig").splitlines()
        self.file_names = [line.strip() for line in lines if line.strip()]
        self.images = self._list_paths("JPEGImages", ".jpg")
        if has_masks:
            suffix = "_aug" if "aug" in image_set else ""
            self.masks = self._list_paths(f"SegmentationClass{suffix}", ".png")
        else:
            self.annotations = self._list_paths("Annotations", ".xml")
        self.img_infos: dict[int, dict[str, Any]] = {}

    def _list_paths(self, directory: str, suffix: str) -> list[str]:
        return [os.path.join(self.root, directory, name + suffix) for name in self.file_names]

    def get_img_info(self, index: int, image: Array | None = None) -> dict[str, Any]:
        if index not in self.img_infos:
            height, width, _ = (read_image(self.images[index]) if image is None else image).shape
            name = self.file_names[index]
            self.img_infos[index] = {"height": height, "width": width, "file_name": name}
        return self.img_infos[index]

    def _read_objects(self, index: int) -> dict[str, Array]:
        path = require_path(self.annotations[index], "the image's annotation")
        try:
            objects = ElementTree.parse(path).findall("object")
            names = [item.findtext("name", "").strip() for item in objects]
            edges = "xmin", "ymin", "xmax", "ymax"
            boxes = [[float(item.findtext(f"bndbox/{x}", "")) for x in edges] for item in objects]
        except (ElementTree.ParseError, ValueError) as error:
            raise FormatError(f"{path}: the annotation is invalid: {error}") from None
        if unknown_names := set(names) - set(self.class_names):
            raise FormatError(f"{path}: class_names lacks the classes {sorted(unknown_names)}")
        return {
            "boxes": np.array(boxes, np.float32).reshape(-1, 4),
            "boxes_category": np.array([self.class_names.index(x) + 1 for x in names], np.int32),
        }

    def _trans_mask(self, mask: Array) -> Array:
        labels = np.full(mask.shape[:2], _IGNORED_LABEL, np.uint8)
        for label, color in enumerate(self.class_colors):
            labels[(mask == color).all(axis=2)] = label
        return labels

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        fields: dict[str, Any] = {}
        if "image" in self.order:
            fields["image"] = read_image(self.images[index])
        if {"boxes", "boxes_category"} & set(self.order):
            fields |= self._read_objects(index)
        if "mask" in self.order:
            has_labels = "aug" in self.image_set  # the other masks have colors
            mask = read_image(self.masks[index], grayscale=has_labels)
            fields["mask"] = (mask if has_labels else self._trans_mask(mask))[..., None]
        if "info" in self.order:
            info = self.get_img_info(index, fields.get("image"))
            fields["info"] = [info["height"], info["width"], info["file_name"]]
        return tuple(fields[name] for name in self.order)

    def __len__(self) -> int:
        return len(self.images)
