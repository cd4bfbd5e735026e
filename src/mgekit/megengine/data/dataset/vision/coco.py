"""Datasets with annotations in COCO's JSON format."""

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mgekit.errors import FormatError
from mgekit.megengine.data.dataset.vision import label_names
from mgekit.megengine.data.dataset.vision.meta_vision import VisionDataset
from mgekit.megengine.data.dataset.vision.utils import require_path
from mgekit.megengine.data.opencv import read_image

min_keypoints_per_image = 10
_SECTIONS = ("images", "annotations", "categories")
#: These are dropped, because each worker eventually copies the memory of the annotations.
_UNUSED_KEYS = frozenset(["license", "coco_url", "date_captured", "flickr_url", "segmentation"])


def has_valid_annotation(anno: Sequence[dict[str, Any]], order: Sequence[str]) -> bool:
    """Whether the annotations of an image suffice to train on the fields in `order`."""
    if not anno or ({"boxes", "boxes_category"} & set(order) and "bbox" not in anno[0]):
        return False
    visible_count = sum(flag > 0 for item in anno for flag in item.get("keypoints", ())[2::3])
    return "keypoints" not in order or visible_count >= min_keypoints_per_image


def _read_annotation_file(path: Any) -> list[list[dict[str, Any]]]:
    """Return the records of each of `_SECTIONS`. A test split has no annotations."""
    data = Path(require_path(os.path.expanduser(path), "the JSON annotation file")).read_bytes()
    try:
        contents = json.loads(
            data, object_pairs_hook=lambda pairs: {k: v for k, v in pairs if k not in _UNUSED_KEYS}
        )
    except ValueError as error:
        raise FormatError(f"{path}: the annotation file is not valid JSON: {error}") from None
    if not isinstance(contents, dict) or "images" not in contents:
        raise FormatError(f"{path}: expected a JSON object with the keys {_SECTIONS}")
    return [contents.get(section, []) for section in _SECTIONS]


class DetectionDataset(VisionDataset):
    """The images under `root` that `ann_file` lists, in order of their ids.

    Boxes are (left, top, right, bottom), and categories are renumbered from 1.
    """

    supported_order: Sequence[str] = ("image", "boxes", "boxes_category", "info")
    keypoint_names: Sequence[str] = ()

    def __init__(
        self,
        root: Any,
        ann_file: Any,
        remove_images_without_annotations: bool = False,
        *,
        order: Sequence[str] | None = None,
    ) -> None:
        super().__init__(root, order=order, supported_order=self.supported_order)
        images, annotations, categories = _read_annotation_file(ann_file)
        self.imgs = {image["id"]: image for image in images}
        self.cats = {category["id"]: category for category in categories}
        self.img_to_anns: dict[Any, list[dict[str, Any]]] = defaultdict(list)
        for annotation in annotations:
            self.img_to_anns[annotation["image_id"]].append(annotation)
        if remove_images_without_annotations:
            self._remove_unannotated_images()
        self.ids = sorted(self.imgs)
        self.contiguous_category_id_to_json_id = dict(enumerate(sorted(self.cats), 1))
        self.json_category_id_to_contiguous_id = {
            json_id: index for index, json_id in self.contiguous_category_id_to_json_id.items()
        }

    def _remove_unannotated_images(self) -> None:
        """Crowds and empty boxes are removed first."""
        for image_id in list(self.imgs):
            annotations = [
                item
                for item in self.img_to_anns.pop(image_id, ())
                if not item.get("iscrowd") and all(side > 0 for side in item.get("bbox", ())[2:])
            ]
            if has_valid_annotation(annotations, self.order):
                self.img_to_anns[image_id] = annotations
            else:
                del self.imgs[image_id]

    def get_img_info(self, index: int) -> dict[str, Any]:
        return self.imgs[self.ids[index]]

    def _read_field(self, name: str, index: int) -> Any:
        info, annotations = self.get_img_info(index), self.img_to_anns[self.ids[index]]
        match name:
            case "image":
                return read_image(os.path.join(self.root, info["file_name"]))
            case "boxes":
                boxes = np.array([item["bbox"] for item in annotations], np.float32).reshape(-1, 4)
                return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])
            case "boxes_category":
                indices = self.json_category_id_to_contiguous_id
                return np.array([indices[item["category_id"]] for item in annotations], np.int32)
            case "keypoints":
                keypoints = np.array([item["keypoints"] for item in annotations], np.float32)
                return keypoints.reshape(-1, len(self.keypoint_names), 3)
            case "info":
                return [info["height"], info["width"], info["file_name"]]
        raise NotImplementedError(f"{type(self).__name__} cannot read the field {name!r}")

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return tuple(self._read_field(name, index) for name in self.order)

    def __len__(self) -> int:
        return len(self.ids)


class COCO(DetectionDataset):
    """COCO's detection and keypoint tasks."""

    supported_order = ("image", "boxes", "boxes_category", "keypoints", "info")
    class_names = label_names.COCO_CLASSES
    classes_originID = label_names.COCO_CATEGORY_IDS
    keypoint_names = label_names.COCO_KEYPOINTS
