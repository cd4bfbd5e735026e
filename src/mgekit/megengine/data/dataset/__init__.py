"""`megengine.data.dataset`."""

from mgekit.megengine.data.dataset.meta_dataset import (
    ArrayDataset,
    ConcatDataset,
    Dataset,
    StreamDataset,
)
from mgekit.megengine.data.dataset.vision import (
    CIFAR10,
    CIFAR100,
    COCO,
    MNIST,
    Cityscapes,
    ImageFolder,
    ImageNet,
    Objects365,
    PascalVOC,
    VisionDataset,
)

__all__ = [
    "CIFAR10", "CIFAR100", "COCO", "MNIST", "ArrayDataset", "Cityscapes", "ConcatDataset",
    "Dataset", "ImageFolder", "ImageNet", "Objects365", "PascalVOC", "StreamDataset",
    "VisionDataset",
]  # fmt: skip
