"""Functions of an image with the shape (height, width, channels)."""

import functools
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mgekit.dtypes import Array
from mgekit.megengine.data.opencv import INTER_LINEAR, import_opencv


def wrap_keepdims(func: Callable[..., Array]) -> Callable[..., Array]:
    """Validate the image's rank, and restore the channel axis that OpenCV drops if it is 1."""

    @functools.wraps(func)
    def apply_to_image(image: Array, *args: Any, **kwargs: Any) -> Array:
        if image.ndim != 3:
            raise ValueError(
                f"image must have the shape (height, width, channels), got {image.shape}"
            )
        return np.atleast_3d(func(image, *args, **kwargs))

    return apply_to_image


def convert_color(image: Array, conversion: str) -> Array:
    """Apply the OpenCV color `conversion`, such as "BGR2GRAY"."""
    cv2 = import_opencv()
    return cv2.cvtColor(image, getattr(cv2, f"COLOR_{conversion}"))


@wrap_keepdims
def to_gray(image: Array) -> Array:
    return convert_color(image, "BGR2GRAY")


@wrap_keepdims
def to_bgr(image: Array) -> Array:
    return convert_color(image, "GRAY2BGR")


def expand_padding(size: Any) -> tuple[int, ...]:
    """Convert an int or (bottom, right) to (top, bottom, left, right)."""
    match size:
        case int():
            return (size,) * 4
        case (bottom, right):
            return 0, bottom, 0, right
        case (_, _, _, _):
            return tuple(size)
    raise ValueError(
        f"size must be an int, (bottom, right) or (top, bottom, left, right), got {size!r}"
    )


@wrap_keepdims
def pad(input: Array, size: Any, value: Any) -> Array:
    """Pad with `value`. A float makes the result float32."""
    cv2 = import_opencv()
    if np.asarray(value).dtype == float:
        input = input.astype(np.float32)
    return cv2.copyMakeBorder(input, *expand_padding(size), cv2.BORDER_CONSTANT, value=value)


@wrap_keepdims
def flip(image: Array, flipCode: int) -> Array:
    """Flip vertically if `flipCode` is 0, horizontally if it is positive, and otherwise both."""
    return np.flip(image, (0, 1) if flipCode < 0 else min(flipCode, 1)).copy()


@wrap_keepdims
def resize(input: Array, size: Sequence[int], interpolation: Any = INTER_LINEAR) -> Array:
    """Resize to (height, width). From a sequence of interpolations, one is chosen at random."""
    if len(size) != 2:
        raise ValueError(f"size must be (height, width), got {size!r}")
    if isinstance(interpolation, Sequence):
        interpolation = random.choice(interpolation)
    return import_opencv().resize(input, (size[1], size[0]), interpolation=interpolation)
