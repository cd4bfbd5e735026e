"""Transforms that move an image's pixels, and its masks and coordinates with them."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from mgekit.dtypes import Array
from mgekit.megengine.data.opencv import INTER_LINEAR, INTER_NEAREST
from mgekit.megengine.data.transform.vision import functional
from mgekit.megengine.data.transform.vision.base import Order, VisionTransform

#: (left, top, width, height)
type Window = tuple[int, int, int, int]

_CROP_ATTEMPTS = 10


def _expand_pair(size: Any) -> Any:
    return (size, size) if isinstance(size, int | np.integer) else size


def _replace_coords(coords: Array, x: Array, y: Array) -> Array:
    """Return a copy with the dtype of `coords`, which may be the dataset's own array."""
    result = coords.copy()
    result[:, 0], result[:, 1] = x, y
    return result


def _translate_coords(coords: Array, x_offset: int, y_offset: int) -> Array:
    return _replace_coords(coords, coords[:, 0] + x_offset, coords[:, 1] + y_offset)


class ToMode(VisionTransform):
    """Transposes (height, width, channels) to (channels, height, width)."""

    def __init__(self, mode: str = "CHW", *, order: Order = None) -> None:
        super().__init__(order)
        if mode != "CHW":
            raise ValueError(f"mode must be 'CHW', got {mode!r}")
        self.mode = mode

    def _apply_image(self, image: Array) -> Array:
        return np.ascontiguousarray(np.moveaxis(image, 2, 0))

    def _apply_mask(self, mask: Array) -> Array:
        return ToMode._apply_image(self, mask)

    def _apply_coords(self, coords: Array) -> Array:
        return coords


class Pad(VisionTransform):
    """Pads by `size`: an int, (bottom, right) or (top, bottom, left, right)."""

    def __init__(
        self, size: Any = 0, value: Any = 0, mask_value: int = 0, *, order: Order = None
    ) -> None:
        super().__init__(order)
        if not isinstance(mask_value, int):
            raise ValueError(f"mask_value must be an int, got {mask_value!r}")
        self.size, self.value, self.mask_value = functional.expand_padding(size), value, mask_value

    def _apply_image(self, image: Array) -> Array:
        return functional.pad(image, self.size, self.value)

    def _apply_mask(self, mask: Array) -> Array:
        return functional.pad(mask, self.size, self.mask_value)

    def _apply_coords(self, coords: Array) -> Array:
        return _translate_coords(coords, self.size[2], self.size[0])


class _ResizeTransform(VisionTransform):
    """Resizes to the size that `_get_shape` selects for each image."""

    def __init__(self, interpolation: Any, order: Order) -> None:
        super().__init__(order)
        self.interpolation = interpolation

    def _get_shape(self, image: Array) -> tuple[int, ...]:
        """Return the height and width of `image`, and then those of the result."""
        raise NotImplementedError

    def apply(self, input: Any) -> Any:
        self._shape_info = self._get_shape(self._get_image(input))
        return super().apply(input)

    def _resize_array(self, array: Array, interpolation: Any) -> Array:
        size, new_size = self._shape_info[:2], self._shape_info[2:]
        return array if size == new_size else functional.resize(array, new_size, interpolation)

    def _apply_image(self, image: Array) -> Array:
        return self._resize_array(image, self.interpolation)

    def _apply_mask(self, mask: Array) -> Array:
        return self._resize_array(mask, INTER_NEAREST)

    def _apply_coords(self, coords: Array) -> Array:
        height, width, new_height, new_width = map(int, self._shape_info)
        x, y = coords[:, 0] * (new_width / width), coords[:, 1] * (new_height / height)
        return _replace_coords(coords, x, y)


class Resize(_ResizeTransform):
    """Resizes to (height, width), or to a length of the shorter side."""

    def __init__(
        self, output_size: Any, interpolation: Any = INTER_LINEAR, *, order: Order = None
    ) -> None:
        super().__init__(interpolation, order)
        self.output_size = output_size

    def _get_shape(self, image: Array) -> tuple[int, ...]:
        size = image.shape[:2]
        if isinstance(self.output_size, int | np.integer):
            return *size, *(int(self.output_size * side / min(size)) for side in size)
        return *size, *self.output_size


class ShortestEdgeResize(_ResizeTransform):
    """Resizes the shorter side to a length from `min_size`, and the longer to at most `max_size`.

    With `sample_style="range"`, `min_size` is an inclusive range. With "choice", it lists lengths.
    """

    def __init__(
        self,
        min_size: Any,
        max_size: int,
        sample_style: str = "range",
        interpolation: Any = INTER_LINEAR,
        *,
        order: Order = None,
    ) -> None:
        super().__init__(interpolation, order)
        if sample_style not in ("range", "choice"):
            raise ValueError(f"sample_style must be 'range' or 'choice', got {sample_style!r}")
        self.min_size, self.max_size = _expand_pair(min_size), max_size
        self.sample_style = sample_style

    def _get_shape(self, image: Array) -> tuple[int, ...]:
        size = image.shape[:2]
        if self.sample_style == "range":
            length = np.random.randint(self.min_size[0], self.min_size[1] + 1)
        else:
            length = np.random.choice(self.min_size)
        sides = [length if side == min(size) else length / min(size) * side for side in size]
        limit_scale = min(1, self.max_size / max(sides))
        return *size, *(round(side * limit_scale) for side in sides)


class RandomResize(_ResizeTransform):
    """Scales both sides by one factor from `scale_range`."""

    def __init__(
        self, scale_range: Any, interpolation: Any = INTER_LINEAR, *, order: Order = None
    ) -> None:
        super().__init__(interpolation, order)
        self.scale_range = scale_range

    def _get_shape(self, image: Array) -> tuple[int, ...]:
        size, scale = image.shape[:2], np.random.uniform(*self.scale_range)
        return *size, *(round(side * scale) for side in size)


class _CropTransform(VisionTransform):
    """Crops the window that `_select_window` returns for each image."""

    def __init__(self, output_size: Any, *, order: Order = None) -> None:
        super().__init__(order)
        self.output_size = _expand_pair(output_size)

    def _select_window(self, height: int, width: int) -> Window:
        raise NotImplementedError

    def apply(self, input: Any) -> Any:
        self._window = self._select_window(*self._get_image(input).shape[:2])
        return super().apply(input)

    def _crop_array(self, array: Array) -> Array:
        left, top, width, height = self._window
        return array[top : top + height, left : left + width]

    def _apply_image(self, image: Array) -> Array:
        return self._crop_array(image)

    def _apply_mask(self, mask: Array) -> Array:
        return self._crop_array(mask)

    def _apply_coords(self, coords: Array) -> Array:
        return _translate_coords(coords, -self._window[0], -self._window[1])


class CenterCrop(_CropTransform):
    """Crops `output_size`, an int or (height, width), from the center."""

    def _select_window(self, height: int, width: int) -> Window:
        new_height, new_width = self.output_size
        if new_height > height or new_width > width:
            raise ValueError(
                f"the image size must be at least output_size={self.output_size}, got "
                f"{(height, width)}"
            )
        left, top = round((width - new_width) / 2), round((height - new_height) / 2)
        return left, top, new_width, new_height


class RandomCrop(_CropTransform):
    """Pads by `padding_size` and crops at random. A smaller image is padded at its far edges."""

    def __init__(
        self,
        output_size: Any,
        padding_size: Any = 0,
        padding_value: Any = (0, 0, 0),
        padding_maskvalue: int = 0,
        *,
        order: Order = None,
    ) -> None:
        super().__init__(output_size, order=order)
        self.pad = Pad(padding_size, padding_value)
        self.padding_value, self.padding_maskvalue = padding_value, padding_maskvalue

    def apply(self, input: Any) -> Any:
        self.pad.order = self.order  # which a `Compose` may have replaced
        return super().apply(self.pad.apply(input))

    def _select_window(self, height: int, width: int) -> Window:
        new_height, new_width = self.output_size
        left = np.random.randint(max(0, width - new_width) + 1)
        top = np.random.randint(max(0, height - new_height) + 1)
        return left, top, new_width, new_height

    def _crop_and_pad(self, array: Array, value: Any) -> Array:
        array = self._crop_array(array)
        padding = [int(expected - dim) for expected, dim in zip(self.output_size, array.shape)]
        return functional.pad(array, padding, value) if any(padding) else array

    def _apply_image(self, image: Array) -> Array:
        return self._crop_and_pad(image, self.padding_value)

    def _apply_mask(self, mask: Array) -> Array:
        return self._crop_and_pad(mask, self.padding_maskvalue)


class RandomResizedCrop(_CropTransform):
    """Crops a random share of the area with a random aspect ratio, and resizes it."""

    def __init__(
        self,
        output_size: Any,
        scale_range: Sequence[float] = (0.08, 1.0),
        ratio_range: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: Any = INTER_LINEAR,
        *,
        order: Order = None,
    ) -> None:
        super().__init__(output_size, order=order)
        for name, bounds in ("scale_range", scale_range), ("ratio_range", ratio_range):
            if bounds[0] > bounds[1]:
                raise ValueError(f"{name} must be (minimum, maximum), got {bounds}")
        self.scale_range, self.ratio_range = scale_range, ratio_range
        self.interpolation = interpolation

    def _select_window(self, height: int, width: int) -> Window:
        min_ratio, max_ratio = self.ratio_range
        for _ in range(_CROP_ATTEMPTS):
            area = np.random.uniform(*self.scale_range) * (height * width)  # type: ignore[call-overload]
            ratio = math.exp(np.random.uniform(math.log(min_ratio), math.log(max_ratio)))
            new_width, new_height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < new_width <= width and 0 < new_height <= height:
                left = np.random.randint(width - new_width + 1)
                return left, np.random.randint(height - new_height + 1), new_width, new_height
        # The largest central window with a permitted ratio.
        new_width = min(width, round(height * max_ratio))
        new_height = min(height, round(width / min_ratio))
        return (width - new_width) // 2, (height - new_height) // 2, new_width, new_height

    def _apply_image(self, image: Array) -> Array:
        return functional.resize(self._crop_array(image), self.output_size, self.interpolation)

    def _apply_mask(self, mask: Array) -> Array:
        return functional.resize(self._crop_array(mask), self.output_size, INTER_NEAREST)

    def _apply_coords(self, coords: Array) -> Array:
        left, top, width, height = self._window
        new_height, new_width = self.output_size
        x, y = (coords[:, 0] - left) * new_width / width, (coords[:, 1] - top) * new_height / height
        return _replace_coords(coords, x, y)


class _FlipTransform(VisionTransform):
    """Reverses `_axis` of the image with the probability `prob`."""

    _axis: ClassVar[int]

    def __init__(self, prob: float = 0.5, *, order: Order = None) -> None:
        super().__init__(order)
        self.prob = prob

    def apply(self, input: Any) -> Any:
        self._flipped = np.random.random() < self.prob
        self._length = self._get_image(input).shape[self._axis]
        return super().apply(input)

    def _apply_image(self, image: Array) -> Array:
        return functional.flip(image, self._axis) if self._flipped else image

    def _apply_mask(self, mask: Array) -> Array:
        return _FlipTransform._apply_image(self, mask)

    def _apply_coords(self, coords: Array) -> Array:
        result, column = coords.copy(), 1 - self._axis
        if self._flipped:
            result[:, column] = self._length - coords[:, column]
        return result


class RandomHorizontalFlip(_FlipTransform):
    _axis = 1


class RandomVerticalFlip(_FlipTransform):
    _axis = 0
