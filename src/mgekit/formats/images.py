"""Image files. Reading one keeps its content, or raises an error that names what would be lost."""

import contextlib
import io
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from mgekit.dtypes import Array
from mgekit.errors import FormatError, InputError, MgekitError, UnsupportedError
from mgekit.formats import files, image_samples
from mgekit.formats.detection import FileFormat, detect_format
from mgekit.formats.image_samples import ORIENTATION_TAG, ImageSamples

if TYPE_CHECKING:
    from PIL.Image import Image

#: The format for each file suffix.
FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".bmp": "BMP"}
FORMATS |= {".ppm": "PPM", ".pgm": "PPM", ".tif": "TIFF", ".tiff": "TIFF", ".webp": "WEBP"}
#: Pillow's other readers are disabled, since some of them start external programs.
_READERS = ("PNG", "JPEG", "BMP", "PPM", "GIF", "TIFF", "WEBP", "AVIF")
#: Pillow's mode for each number of channels.
MODES = {1: "L", 3: "RGB", 4: "RGBA"}
#: The weights of red, green and blue in ITU-R BT.601, which Pillow and OpenCV use.
_LUMA_WEIGHTS = np.array([[0.299], [0.587], [0.114]], np.float32)
#: The TIFF tag NewSubfileType, and its bits for a thumbnail and for a transparency mask.
_SUBFILE_TYPE_TAG, _AUXILIARY_PAGE_BITS = 254, 0b101
_MPO_ENTRIES_TAG = 0xB002


def get_suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def is_pillow_image(value: object) -> bool:
    return any(cls.__module__ == "PIL.Image" for cls in type(value).__mro__)


def read_image(
    source: Any,
    channel_count: int,
    *,
    keeps_range: bool = False,
    frame: int | None = None,
    background: float | str | None = None,
) -> Image | Array:
    """Read a file or a Pillow image, with its EXIF orientation applied.

    Returns a Pillow image for 8-bit samples, which saves two copies if Pillow resizes it.
    Otherwise returns float32 (height, width, channels), from 0 to 255 unless `keeps_range`.
    `frame` and `background` are as for `ImagePreparation`.
    """
    with _translate_decoder_errors(source):
        image = _decode_frame(source, frame)
        if not isinstance(image, ImageSamples):
            if not _loses_transparency(image, channel_count):
                mode = MODES[channel_count]
                image = image.convert("RGBA") if "transparency" in image.info else image
                return image if image.mode == mode else image.convert(mode)
            if background == "ignore":
                return image.convert("RGBA").convert(MODES[channel_count])
            image = ImageSamples(np.asarray(image.convert("RGBA")), 255)
        return _convert_samples(image, channel_count, keeps_range, background)


def read_stored_samples(source: Any, frame: int | None = None) -> Array:
    """Read the unscaled samples or the palette indices, as (height, width, channels)."""
    with _translate_decoder_errors(source):
        image = _decode_frame(source, frame)
        if isinstance(image, ImageSamples):
            return _apply_orientation(image.values, image.orientation)
        return np.atleast_3d(np.asarray(image)).astype(np.uint8, copy=False)


@contextlib.contextmanager
def _translate_decoder_errors(source: Any) -> Iterator[None]:
    with files.prefix_errors(source):
        try:
            yield
        except MemoryError, MgekitError:
            raise
        except Exception as error:  # each decoder has its own exception types
            raise FormatError(f"cannot read the image: {error}") from None


def _decode_frame(source: Any, frame: int | None) -> Image | ImageSamples:
    """Return an upright Pillow image that has no CMYK, or the samples that Pillow cannot keep."""
    from PIL import Image, UnidentifiedImageError

    image, data = source, None
    if not is_pillow_image(source):
        data = bytes(files.read_bytes(source))
        try:
            image = Image.open(io.BytesIO(data), formats=_READERS)
        except UnidentifiedImageError:
            if data.startswith((b"II", b"MM")):
                return image_samples.decode_tiff(data, frame)
            file_format = detect_format(data)
            is_named = file_format not in (FileFormat.IMAGE, FileFormat.UNKNOWN)
            raise FormatError(
                f"this is {f'{file_format.value}, ' if is_named else ''}not an image in a format "
                f"that mgekit reads ({', '.join(_READERS)})"
            ) from None
        _seek_frame(image, data, frame)
    if (samples := image_samples.decode_samples(image, data)) is not None:
        return samples
    image.load()  # for a TIFF, this applies the orientation and removes its tag
    # Pillow's `exif_transpose` also writes the other tags back, and fails on a mistyped one.
    orientation = image.getexif().get(ORIENTATION_TAG)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms

        profiles = io.BytesIO(profile), ImageCms.createProfile("sRGB")
        image = ImageCms.profileToProfile(image, *profiles, outputMode="RGB")
    for method, is_applied in zip(
        (
            Image.Transpose.TRANSPOSE,
            Image.Transpose.FLIP_LEFT_RIGHT,
            Image.Transpose.FLIP_TOP_BOTTOM,
        ),
        _decompose_orientation(orientation),
    ):
        image = image.transpose(method) if is_applied else image
    return image


def _seek_frame(image: Any, data: bytes, frame: int | None) -> None:
    frame_count = getattr(image, "n_frames", 1)
    if frame is not None:
        if frame >= frame_count:
            raise InputError(f"frame= must be less than {frame_count} for this image, got {frame}")
        image.seek(frame)
        return
    indices = list(range(frame_count))
    if image.format == "MPO":  # the other frames of a photo are previews or gain maps
        types = [entry["Attribute"]["MPType"] for entry in image.mpinfo[_MPO_ENTRIES_TAG]]
        indices = [i for i in indices if i == 0 or types[i].startswith("Multi-Frame")]
    elif image.format == "TIFF" and frame_count > 1:
        indices = [i for i in indices if not _is_auxiliary_page(image, i)] or indices
        image.seek(indices[0])
    elif image.format == "PPM" and data.startswith((b"P5", b"P6")):
        indices = list(range(_count_netpbm_images(data)))
    image_samples.check_frame_count(len(indices))


def _is_auxiliary_page(image: Any, index: int) -> bool:
    image.seek(index)
    return bool(image.tag_v2.get(_SUBFILE_TYPE_TAG, 0) & _AUXILIARY_PAGE_BITS)


def _count_netpbm_images(data: bytes) -> int:
    """A binary Netpbm file may be a concatenation of images, of which Pillow reads the first."""
    header = re.compile(rb"\s*P([56])" + rb"(?:\s|#.*)+(\d+)" * 3 + rb"\s")
    offset = count = 0
    while match := header.match(data, offset):
        magic_number, width, height, max_sample = map(int, match.groups())
        pixel_size = (3 if magic_number == 6 else 1) * (2 if max_sample > 255 else 1)
        offset, count = min(match.end() + width * height * pixel_size, len(data)), count + 1
    return count


def _loses_transparency(image: Any, channel_count: int) -> bool:
    """Whether the image has transparent pixels, and the result has no alpha channel."""
    if channel_count == 4 or not image.has_transparency_data:
        return False
    return image.convert("RGBA").getchannel("A").getextrema()[0] < 255


def _convert_samples(
    samples: ImageSamples, channel_count: int, keeps_range: bool, background: float | str | None
) -> Array:
    stored = _apply_orientation(samples.values, samples.orientation)
    values, white = stored.astype(np.float32), samples.max_sample or 255
    if stored.dtype.kind != "f" and not np.array_equal(values, stored):
        raise UnsupportedError(
            f"float32 cannot represent all of the image's {stored.dtype} samples; "
            "pass them as an .npy file"
        )
    if samples.max_sample and not keeps_range:
        values, white = values / np.float32(white / 255), 255
    if samples.is_multiband:
        if values.shape[2] != channel_count:
            raise UnsupportedError(
                f"the image has {values.shape[2]} bands, but the input has {channel_count} "
                "channels; pass the bands that the model expects as an .npy file"
            )
        return values
    color_count = 1 if values.shape[2] < 3 else 3
    color, alpha = values[..., :color_count], values[..., color_count:]
    opacity = stored[..., color_count:] / np.float32(samples.max_sample or 1)
    if channel_count < 4 and background != "ignore" and (opacity < 1).any():
        if background is None:
            raise UnsupportedError(
                "the image has transparent pixels, but the input has no alpha channel; pass "
                "background= with a pixel value to composite onto, or background='ignore'"
            )
        color = (color * opacity + np.float32(background) * (1 - opacity)).astype(np.float32)
    if channel_count == 1:
        is_gray = (color == color[..., :1]).all()
        color = color[..., :1] if is_gray else color @ _LUMA_WEIGHTS
    else:
        color = np.broadcast_to(color, (*color.shape[:2], 3))
    if keeps_range and samples.max_sample:  # the luma and the composite are fractional
        color = np.rint(color)
    if channel_count == 4:
        color = np.dstack([color, alpha if alpha.size else np.full_like(color[..., :1], white)])
    return np.rint(color).astype(np.uint8) if samples.max_sample == 255 else color


def _decompose_orientation(orientation: Any) -> tuple[bool, bool, bool]:
    """Return whether to transpose, then to mirror the columns, and then to mirror the rows."""
    return orientation in (5, 6, 7, 8), orientation in (2, 3, 6, 7), orientation in (3, 4, 7, 8)


def _apply_orientation(pixels: Array, orientation: Any) -> Array:
    transposes, mirrors_columns, mirrors_rows = _decompose_orientation(orientation)
    pixels = pixels.swapaxes(0, 1) if transposes else pixels
    return pixels[:: -1 if mirrors_rows else 1, :: -1 if mirrors_columns else 1]


def write_image(path: str, pixels: Array, palette: Array | None = None) -> None:
    """Write uint8 or uint16 pixels of shape (height, width, channels), or palette indices."""
    from PIL import Image

    format = FORMATS[get_suffix(path)]
    if pixels.dtype == np.uint16 and format not in ("PNG", "TIFF"):
        raise InputError(f"a 16-bit image requires output= to end in .png or .tif, got {path!r}")
    if pixels.shape[-1] == 4 and format not in ("PNG", "TIFF", "WEBP"):
        raise InputError(
            f"an image with alpha requires output= to end in .png, .tif or .webp, got {path!r}"
        )
    if pixels.dtype == np.uint16 and pixels.shape[-1] > 1:
        codecs = image_samples.import_codec("imagecodecs", "writing a 16-bit color image")
        encode = codecs.png_encode if format == "PNG" else codecs.tiff_encode
        options = {} if format == "PNG" else {"photometric": "rgb"}
        with files.atomic_write(path) as file:
            file.write(encode(np.ascontiguousarray(pixels), **options))
        return
    image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    if palette is not None:
        image.putpalette(palette.tobytes())
        image = image if format in ("PNG", "BMP", "TIFF") else image.convert("RGB")
    with files.atomic_write(path) as file:
        image.save(file, format, **({"quality": 95} if format in ("JPEG", "WEBP") else {}))
