"""Preprocesses an image into a model input, and maps outputs back to the image's coordinates."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mgekit import limits
from mgekit.dtypes import FLOAT32, Array, DType
from mgekit.errors import InputError
from mgekit.formats import files, images
from mgekit.graph.formatting import format_shape
from mgekit.graph.nodes import Var
from mgekit.operators.core.casts import quantize

#: A height and a width.
type ImageSize = tuple[int, int]
_CHOICES: dict[str, tuple[str | None, ...]] = {
    "channels": ("rgb", "bgr"),
    "letterbox": (None, "corner", "center"),
    "resize_like": ("pillow", "opencv"),
}


class _Placement(NamedTuple):
    """The location of an image in the model's input. Each field is a (height, width) pair."""

    size: Array
    #: Negative where the image is cropped.
    offset: Array
    canvas: Array
    #: The canvas without the padding of `pad_multiple`.
    frame: Array

    def get_visible_range(self) -> tuple[Array, Array]:
        """Return the start and the stop of the part of the resized image that is not cropped."""
        return np.maximum(-self.offset, 0), np.minimum(self.size, self.frame - self.offset)


@dataclass(frozen=True, kw_only=True)
class ImagePreparation:
    """The preprocessing of an image. Call it with an image to get the input array.

    The image is resized, cropped and padded, and the input is `(pixel - mean) * scale / std`, where
    a pixel ranges from 0 to 255.

    Args:
        size: The height and width to resize to. By default the image is not resized.
        resize_shorter: The length to resize the shorter side to, keeping the aspect ratio.
        crop: The height and width of the center to keep, or one number for both.
        letterbox: Keep the aspect ratio within `size`, and pad the rest. With "corner" the image
            is at the top left, as for YOLOX, and with "center" in the middle.
        pad_multiple: Pad at the bottom and the right, until both sides are multiples of this.
        fill: The pixel value to pad with, or "edge" to repeat the image's border.
        resize_like: "pillow" antialiases when it downscales. "opencv" does not, and reproduces
            `cv2.resize`, with which most MegEngine models were trained.
        channels: The model's channel order, "rgb" or "bgr".
        mean: One number, or one for each channel in the model's order.
        scale: One number, or one for each channel in the model's order.
        std: One number, or one for each channel in the model's order.
        frame: The zero-based page or frame to read. By default a file with several is an error.
        background: The pixel value to composite transparent pixels onto, or "ignore" to discard
            the alpha channel. By default they are an error, unless the input has four channels.
    """

    size: ImageSize | None = None
    resize_shorter: int | None = None
    crop: int | ImageSize | None = None
    letterbox: str | None = None
    pad_multiple: int = 1
    fill: float | str = 0
    resize_like: str = "pillow"
    channels: str = "rgb"
    mean: float | Sequence[float] = (0.0,)
    scale: float | Sequence[float] = (1.0,)
    std: float | Sequence[float] = (1.0,)
    frame: int | None = None
    background: float | str | None = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise InputError(f"{name} must be one of {choices}, got {getattr(self, name)!r}")
        if self.size is not None and (np.shape(self.size) != (2,) or min(self.size) < 1):
            raise InputError(f"size must be a height and a width, got {self.size!r}")
        for name, shapes, minimum in (
            ("resize_shorter", [()], 1),
            ("crop", [(), (2,)], 1),
            ("frame", [()], 0),
        ):
            value = np.asarray(minimum if getattr(self, name) is None else getattr(self, name))
            if value.shape not in shapes or value.dtype.kind not in "iu" or value.min() < minimum:
                expected = "an integer" if len(shapes) == 1 else "one or two integers"
                raise InputError(
                    f"{name}= must be {expected} of at least {minimum}, got {getattr(self, name)!r}"
                )
        if self.size is not None and self.resize_shorter is not None:
            raise InputError("size= and resize_shorter= are mutually exclusive")
        if not np.all(np.asarray(self.std, np.float32) > 0):
            raise InputError(f"std= must be positive, got {self.std!r}")
        if isinstance(self.background, str) and self.background != "ignore":
            raise InputError(f"background= must be a number or 'ignore', got {self.background!r}")
        if self.letterbox and self.size is None:
            raise InputError("letterbox= requires size=")
        if self.pad_multiple < 1:
            raise InputError(f"pad_multiple must be at least 1, got {self.pad_multiple}")
        if isinstance(self.fill, str) and self.fill != "edge":
            raise InputError(f"fill must be a number or 'edge', got {self.fill!r}")

    def __call__(self, image: Any, input: Var | None = None) -> Array:
        """Preprocess one image, as a batch of one.

        Args:
            image: A path, a file's bytes, a Pillow image, or an array of the shape
                (height, width, channels) in RGB order.
            input: The model's input, whose shape sets the layout and the number of channels, and
                whose dtype the result has. By default that is float32 NCHW with three channels.
        """
        return preprocess_image(self, image, input)[0]

    def undo(self, output: Any, size: ImageSize, layout: str = "NCHW") -> Array:
        """Map an output with a value for each pixel, such as a mask, onto the original image.

        The padding is cropped, and the rest resized: floats bilinearly, and integers by the nearest
        pixel. The values are not rescaled. An upscaled output keeps its scale factor. With
        `crop`, the result covers only the part of the image that the model received.

        Args:
            output: The model's output.
            size: The original image's height and width.
            layout: The output's axes, of which "H" and "W" matter.
        """
        values, placement = np.asarray(output), self._compute_placement(size)
        visible_start, visible_stop = placement.get_visible_range()
        if values.ndim != len(layout) or not {"H", "W"} <= set(layout):
            raise InputError(
                f"layout must name each axis of the shape {values.shape}, "
                f"including H and W; got {layout!r}"
            )
        for index, axis in enumerate(map(layout.index, "HW")):
            ratio = values.shape[axis] / placement.canvas[index]
            window = compute_visible_window(self, size, round(size[index] * max(ratio, 1)), index)
            length = window.stop - window.start
            start = (placement.offset[index] + visible_start[index]) * ratio
            span = (visible_stop[index] - visible_start[index]) * ratio
            coordinates = start + (np.arange(length) + 0.5) * (span / length) - 0.5
            coordinates = coordinates.clip(np.floor(start), np.ceil(start + span - 1e-9) - 1)
            values = _interpolate_axis(values, coordinates, axis)
        return values

    def undo_points(self, points: Any, size: ImageSize) -> Array:
        """Map points or boxes from the model's input coordinates to the original image's.

        Args:
            points: An array whose last axis is x, y, or x1, y1, x2, y2 and so on.
            size: The original image's height and width.
        """
        content_size, offset, *_ = self._compute_placement(size)
        pairs = np.asarray(points, np.float32).reshape(-1, 2)
        return ((pairs - offset[::-1]) * (size / content_size)[::-1]).reshape(np.shape(points))

    def _compute_placement(self, original: ImageSize) -> _Placement:
        size = frame = np.array(self.size or original)
        if self.resize_shorter:  # torchvision and MegEngine both round down
            size = frame = size * self.resize_shorter // size.min()
        if self.letterbox:
            exact = np.multiply(original, min(frame / original))
            # YOLOX rounds down, and the detectors that centre an image round to the nearest.
            size = (np.rint(exact) if self.letterbox == "center" else exact).astype(int).clip(1)
        offset = (frame - size) // 2 * (self.letterbox == "center")
        if self.crop is not None:
            excess, frame = frame - self.crop, np.broadcast_to(self.crop, 2)
            # torchvision and MegEngine round a crop's offset half to even, and a padding down.
            offset = offset + np.where(excess > 0, -np.rint(excess / 2), -excess // 2).astype(int)
        return _Placement(size, offset, frame + -frame % self.pad_multiple, frame)

    def _get_normalization(self, channel_count: int) -> tuple[Array, Array, Array]:
        mean, scale, std = (
            np.array(x, np.float32).ravel() for x in (self.mean, self.scale, self.std)
        )
        for name, values in (("mean", mean), ("scale", scale), ("std", std)):
            if len(values) not in (1, channel_count):
                raise InputError(
                    f"{name}= must have 1 value or one per channel ({channel_count}), "
                    f"got {len(values)}"
                )
        return mean, scale, std

    def _normalize_pixels(self, pixels: Array) -> Array:
        """Convert (height, width, channels) to normalized float32 (channels, height, width)."""
        mean, scale, std = (x[:, None, None] for x in self._get_normalization(pixels.shape[2]))
        planes = self._reorder_channels(pixels).transpose(2, 0, 1).astype(np.float32, order="C")
        planes -= mean
        planes *= scale
        planes /= std
        return planes

    def _reorder_channels(self, pixels: Array) -> Array:
        channel_count = pixels.shape[-1]
        return (
            pixels[..., [2, 1, 0, 3][:channel_count]]
            if self.channels == "bgr" and channel_count > 1
            else pixels
        )


def preprocess_image(
    preparation: ImagePreparation, image: Any, input: Var | None
) -> tuple[Array, ImageSize]:
    """Return the input array, and the image's original height and width for `undo`."""
    shape, dtype = ((1, 3, 1, 1), FLOAT32) if input is None else (input.shape, input.dtype)
    description = "the input" if input is None else f"input {input.name!r}"
    layout = infer_image_layout(shape, description)
    channel_count = dict(zip(layout, shape or ())).get("C") or 1
    source = _load_image(preparation, image, channel_count, dtype)
    if isinstance(source, np.ndarray):
        original = source.shape[0], source.shape[1]
    else:
        original = source.height, source.width
    placement = preparation._compute_placement(original)
    for size in (placement.size, placement.canvas):
        limits.TENSOR_BYTES.check(4 * channel_count * int(size.prod()))
    start, stop = placement.get_visible_range()
    pixels = _resize_image(source, placement.size, preparation.resize_like)
    pixels = pixels[start[0] : stop[0], start[1] : stop[1]]
    if pixels.shape[:2] != tuple(placement.canvas):
        offset = placement.offset
        padding = [*zip(offset + start, placement.canvas - offset - stop), (0, 0)]
        if preparation.fill == "edge":
            pixels = np.pad(pixels, padding, "edge")
        else:
            pixels = np.pad(pixels.astype(np.float32), padding, constant_values=preparation.fill)
    values = _cast_to_input_dtype(preparation._normalize_pixels(pixels), dtype, description)
    return np.ascontiguousarray(_transpose_from_nchw(values[None], layout)), original


def compute_visible_window(
    preparation: ImagePreparation, size: ImageSize, length: int, axis: int
) -> slice:
    """Return the range that `crop` keeps, along `axis` of an image of `size` scaled to `length`."""
    placement = preparation._compute_placement(size)
    start, stop = (
        round(x[axis] * length / placement.size[axis]) for x in placement.get_visible_range()
    )
    start = min(start, length - 1)
    return slice(start, max(stop, start + 1))


def compute_canvas_size(preparation: ImagePreparation, size: ImageSize) -> ImageSize:
    """Return the height and width of the preprocessed input, for an image of `size`."""
    height, width = preparation._compute_placement(size).canvas.tolist()
    return height, width


def denormalize_pixels(preparation: ImagePreparation, values: Array) -> Array:
    """Invert the normalization and the channel order of `values`, whose last axis is channels."""
    mean, scale, std = preparation._get_normalization(values.shape[-1])
    return preparation._reorder_channels(values * std / scale + mean)


def infer_image_layout(shape: tuple[int | None, ...] | None, description: str) -> str:
    for layout in ("NCHW", "NHWC", "CHW", "HWC", "HW"):
        has_same_rank = shape is not None and len(shape) == len(layout)
        if has_same_rank and dict(zip(layout, shape or ())).get("C", 1) in images.MODES:
            return layout
    raise InputError(
        f"{description} must be an image of 1, 3 or 4 channels, got the shape {format_shape(shape)}"
    )


def _transpose_from_nchw(values: Array, layout: str) -> Array:
    """Transpose an NCHW array to `layout`. Each axis that `layout` omits must have length 1."""
    missing = [axis for axis in "NCHW" if axis not in layout]
    transposed = values.transpose(["NCHW".index(axis) for axis in [*missing, *layout]])
    return transposed.reshape(transposed.shape[len(missing) :])


def decode_image(
    preparation: ImagePreparation, source: Any, channel_count: int, keeps_range: bool
) -> Any:
    return images.read_image(
        source,
        channel_count,
        keeps_range=keeps_range,
        frame=preparation.frame,
        background=preparation.background,
    )


def _load_image(preparation: ImagePreparation, image: Any, channel_count: int, dtype: DType) -> Any:
    """Return a Pillow image, or an array of the shape (height, width, channels)."""
    if not isinstance(image, np.ndarray):
        pixels = decode_image(preparation, image, channel_count, dtype.storage_name == "uint16")
        is_deep = isinstance(pixels, np.ndarray) and pixels.dtype != np.uint8
        if is_deep and dtype.storage.kind in "iu" and not dtype.is_quantized:
            _check_samples_survive_rounding(preparation, np.asarray(pixels), image, dtype)
        return pixels
    pixels = np.atleast_3d(image)
    if image.ndim not in (2, 3) or pixels.shape[2] != channel_count or not pixels.size:
        raise InputError(
            f"image must have the shape (height, width, {channel_count}), got {image.shape}"
        )
    return pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32)


def _check_samples_survive_rounding(
    preparation: ImagePreparation, pixels: Array, source: Any, dtype: DType
) -> None:
    if dtype.storage_name == "uint16" and np.array_equal(pixels, np.rint(pixels)):
        return  # the input can store them, so only the requested scale merges levels
    values = preparation._normalize_pixels(pixels)
    level_count, kept_count = len(np.unique(values)), len(np.unique(np.rint(values)))
    if kept_count < level_count:
        raise InputError(
            f"{files.get_display_name(source)}: the image has more than 8 bits per sample, and a "
            f"{dtype} input would keep {kept_count:,} of its {level_count:,} levels; "
            "convert the image to that dtype, or pass a larger scale="
        )


def _resize_image(image: Any, size: Array, library: str) -> Array:
    """Resize a Pillow image or an array, and return (height, width, channels)."""
    from PIL import Image

    width_first, bilinear = (int(size[1]), int(size[0])), Image.Resampling.BILINEAR
    # With an alpha channel Pillow would premultiply, and so change the colors.
    if library == "pillow" and isinstance(image, Image.Image) and image.mode != "RGBA":
        return np.atleast_3d(np.asarray(image.resize(width_first, bilinear)))
    pixels = np.atleast_3d(np.asarray(image))
    if pixels.shape[:2] == tuple(size):
        return pixels
    if library == "opencv":
        return _resize_like_opencv(pixels, size)
    bands = (Image.fromarray(np.ascontiguousarray(band)) for band in np.moveaxis(pixels, -1, 0))
    return np.dstack([np.asarray(band.resize(width_first, bilinear)) for band in bands])


def _resize_like_opencv(pixels: Array, size: Array) -> Array:
    """Reproduce `cv2.resize`, which is fixed-point for uint8. OpenCV would double the install."""
    rows, columns = (
        ((np.arange(new) + 0.5) * (1 / (new / old)) - 0.5).astype(np.float32)
        for old, new in zip(pixels.shape, size)
    )
    columns = columns.clip(0, pixels.shape[1] - 1)
    if pixels.dtype != np.uint8:
        return _interpolate_axis(_interpolate_axis(pixels, columns, 1), rows, 0)
    (left, a), (right, b) = _gather_neighbors(pixels, columns, 1)
    horizontal = (left * _to_fixed_point(a) + right * _to_fixed_point(b)) >> 4
    (upper, a), (lower, b) = _gather_neighbors(horizontal, rows, 0)
    return (
        (((upper * _to_fixed_point(a)) >> 16) + ((lower * _to_fixed_point(b)) >> 16) + 2) >> 2
    ).astype(np.uint8)


def _to_fixed_point(weights: Array) -> Array:
    return np.rint(weights * 2048).astype(np.int32)


def _gather_neighbors(values: Array, coordinates: Array, axis: int) -> list[tuple[Array, Array]]:
    """Return the elements on both sides of each coordinate along `axis`, with their weights."""
    before = np.floor(coordinates)
    fraction = (coordinates - before).reshape(-1, *[1] * (values.ndim - 1 - axis))
    return [
        (values.take(before.astype(int) + offset, axis, mode="clip"), weight)
        for offset, weight in enumerate([1 - fraction, fraction])
    ]


def _interpolate_axis(values: Array, coordinates: Array, axis: int) -> Array:
    if values.dtype.kind in "biu" or np.array_equal(coordinates, np.rint(coordinates)):
        return values.take(np.floor(coordinates + 0.5).astype(int), axis, mode="clip")
    (first, a), (second, b) = _gather_neighbors(values, coordinates, axis)
    return (first * a + second * b).astype(values.dtype)


def _cast_to_input_dtype(values: Array, dtype: DType, description: str) -> Array:
    if dtype.storage.kind not in "iu":
        return values.astype(dtype.storage, copy=False)
    if dtype.is_quantized:
        return quantize(values, dtype)
    (low, high), values = dtype.bounds, np.rint(values)
    if values.min() < low or values.max() > high:
        raise InputError(
            f"values from {values.min():g} to {values.max():g} do not fit the {dtype} "
            f"{description}; see mean= and scale="
        )
    return values.astype(dtype.storage)
