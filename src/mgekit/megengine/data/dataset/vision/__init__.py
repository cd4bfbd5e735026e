"""The published vision datasets, read from local files."""

from mgekit.megengine.data.dataset.vision.cifar import CIFAR10, CIFAR100
from mgekit.megengine.data.dataset.vision.cityscapes import Cityscapes
from mgekit.megengine.data.dataset.vision.coco import COCO
from mgekit.megengine.data.dataset.vision.folder import ImageFolder
from mgekit.megengine.data.dataset.vision.imagenet import ImageNet
from mgekit.megengine.data.dataset.vision.meta_vision import VisionDataset
from mgekit.megengine.data.dataset.vision.mnist import MNIST
from mgekit.megengine.data.dataset.vision.objects365 import Objects365
from mgekit.megengine.data.dataset.vision.voc import PascalVOC

__all__ = [
    "CIFAR10", "CIFAR100", "COCO", "MNIST", "Cityscapes", "ImageFolder", "ImageNet", "Objects365",
    "PascalVOC", "VisionDataset",
]  # fmt: skip
