"""Transforms that change the values of an image's pixels, which are in BGR order."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mgekit.dtypes import Array
from mgekit.megengine.data.transform.vision import functional
from mgekit.megengine.data.transform.vision.base import Compose, Order, VisionTransform


def _validate_range(name: str, value: float, maximum: float = np.inf) -> float:
    if not 0 <= value <= maximum:
        raise ValueError(f"{name} must be from 0 to {maximum}, got {value}")
    return value


def _saturate_pixels(values: Array, image: Array) -> Array:
    return values.clip(0, 255).astype(image.dtype)


class _ColorTransform(VisionTransform):
    """Leaves masks and coordinates unchanged."""

    def _apply_mask(self, mask: Array) -> Array:
        return mask

    def _apply_coords(self, coords: Array) -> Array:
        return coords


class _MeanStdTransform(_ColorTransform):
    def __init__(self, mean: Any = 0.0, std: Any = 1.0, *, order: Order = None) -> None:
        super().__init__(order)
        self.mean, self.std = np.array(mean, np.float32), np.array(std, np.float32)


class Normalize(_MeanStdTransform):
    """Computes `(image - mean) / std`, with a scalar or a value for each channel."""

    def _apply_image(self, image: Array) -> Array:
        return (image - self.mean) / self.std


class GaussianNoise(_MeanStdTransform):
    """Adds normal noise. `mean` and `std` are in units of 255."""

    def _apply_image(self, image: Array) -> Array:
        noise = 255 * np.random.normal(self.mean, self.std, image.shape)
        return _saturate_pixels(image + noise.astype(np.float32), image)


class _BlendTransform(_ColorTransform):
    """Scales the distance from a baseline image by a random factor within `value` of 1."""

    def __init__(self, value: float, *, order: Order = None) -> None:
        super().__init__(order)
        self.value = _validate_range("value", value)

    def _compute_baseline(self, pixels: Array) -> Array | float:
        return 0.0

    def _apply_image(self, image: Array) -> Array:
        if not self.value:
            return image
        pixels = image.astype(np.float32)
        factor = np.random.uniform(max(0, 1 - self.value), 1 + self.value)
        baseline = self._compute_baseline(pixels)
        return _saturate_pixels(factor * pixels + (1 - factor) * baseline, image)


class BrightnessTransform(_BlendTransform):
    """Blends with black."""


class ContrastTransform(_BlendTransform):
    """Blends with the mean gray level."""

    def _compute_baseline(self, pixels: Array) -> float:
        return float(functional.to_gray(pixels).mean())


class SaturationTransform(_BlendTransform):
    """Blends with the grayscale image."""

    def _compute_baseline(self, pixels: Array) -> Array:
        return functional.to_gray(pixels)


class HueTransform(_ColorTransform):
    """Rotates the hue by a random fraction of a full turn, at most `value`."""

    def __init__(self, value: float, *, order: Order = None) -> None:
        super().__init__(order)
        self.value = _validate_range("value", value, 0.5)

    def _apply_image(self, image: Array) -> Array:
        if not self.value:
            return image
        hsv = functional.convert_color(image.astype(np.uint8), "BGR2HSV_FULL")
        hsv[..., 0] += int(255 * np.random.uniform(-self.value, self.value)) % 256
        return functional.convert_color(hsv, "HSV2BGR_FULL").astype(image.dtype)


class ColorJitter(Compose):
    """Changes the brightness, contrast, saturation and hue, in a random order."""

    def __init__(
        self,
        brightness: float = 0,
        contrast: float = 0,
        saturation: float = 0,
        hue: float = 0,
        *,
        order: Order = None,
    ) -> None:
        classes = BrightnessTransform, ContrastTransform, SaturationTransform, HueTransform
        values = brightness, contrast, saturation, hue
        transforms = [cls(value) for cls, value in zip(classes, values) if value]
        super().__init__(transforms, shuffle_indices=[range(1, len(transforms) + 1)], order=order)


class Lighting(_ColorTransform):
    """Adds a random color along the principal components of ImageNet's pixels, as AlexNet does."""

    def __init__(self, scale: float, *, order: Order = None) -> None:
        super().__init__(order)
        self.scale = _validate_range("scale", scale)
        self.eigval = np.array([0.2175, 0.0188, 0.0045])
        self.eigvec = np.array(
            [[-0.5836, -0.6948, 0.4203], [-0.5808, -0.0045, -0.8140], [-0.5675, 0.7192, 0.4009]]
        )

    def _apply_image(self, image: Array) -> Array:
        if not self.scale:
            return image
        offset = self.eigvec @ (np.random.normal(0, 255 * self.scale, 3) * self.eigval)
        return _saturate_pixels(image.astype(np.float32) + offset, image)


class TorchTransformCompose(VisionTransform):
    """Applies torchvision's `transforms`, which receive a PIL image in RGB order."""

    def __init__(self, transforms: Sequence[Callable[[Any], Any]], *, order: Order = None) -> None:
        super().__init__(order)
        self.transforms = transforms

    def _apply_image(self, image: Array) -> Array:
        from PIL import Image  # deferred to shorten start-up

        pixels = image[..., 0] if image.shape[2] == 1 else image[..., ::-1]
        result: Any = Image.fromarray((image if image.shape[2] == 4 else pixels).astype(np.uint8))
        for transform in self.transforms:
            result = transform(result)
        # `ToTensor` moves the channels to the first axis.
        is_planar = not isinstance(result, Image.Image) and result.shape[0] == 3
        array = np.atleast_3d(np.asarray(result))
        channel_axis = 0 if is_planar else 2
        return (np.flip(array, channel_axis) if array.shape[channel_axis] == 3 else array).copy()
