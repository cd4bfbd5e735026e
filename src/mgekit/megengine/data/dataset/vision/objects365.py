"""The Objects365 detection dataset."""

from mgekit.megengine.data.dataset.vision import label_names
from mgekit.megengine.data.dataset.vision.coco import DetectionDataset


class Objects365(DetectionDataset):
    class_names = label_names.OBJECTS365_CLASSES
