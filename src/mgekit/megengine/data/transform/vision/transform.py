"""Every vision transform, under the module name that MegEngine uses.

The random ones draw from `numpy.random` in MegEngine's order, so a seed gives the same samples.
"""

from mgekit.megengine.data.transform.vision.base import Compose, VisionTransform
from mgekit.megengine.data.transform.vision.color import (
    BrightnessTransform,
    ColorJitter,
    ContrastTransform,
    GaussianNoise,
    HueTransform,
    Lighting,
    Normalize,
    SaturationTransform,
    TorchTransformCompose,
)
from mgekit.megengine.data.transform.vision.geometry import (
    CenterCrop,
    Pad,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResize,
    RandomResizedCrop,
    RandomVerticalFlip,
    Resize,
    ShortestEdgeResize,
    ToMode,
)

__all__ = [
    "BrightnessTransform", "CenterCrop", "ColorJitter", "Compose", "ContrastTransform",
    "GaussianNoise", "HueTransform", "Lighting", "Normalize", "Pad", "RandomCrop",
    "RandomHorizontalFlip", "RandomResize", "RandomResizedCrop", "RandomVerticalFlip", "Resize",
    "SaturationTransform", "ShortestEdgeResize", "ToMode", "TorchTransformCompose",
    "VisionTransform",
]  # fmt: skip
