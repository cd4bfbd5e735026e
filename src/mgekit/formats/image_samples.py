"""Decodes the images whose samples Pillow would truncate, wrap around or omit."""

import importlib
import io
import re
from typing import Any, NamedTuple

import numpy as np

from mgekit import limits
from mgekit.dtypes import Array
from mgekit.errors import FormatError, UnsupportedError

ORIENTATION_TAG = 274
_BITS_PER_SAMPLE, _PHOTOMETRIC, _SAMPLES_PER_PIXEL, _SAMPLE_FORMAT = 258, 262, 277, 339
#: Values of the TIFF tags PhotometricInterpretation, SampleFormat and ExtraSamples.
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2
_UNSIGNED, _SIGNED = 1, 2
_PREMULTIPLIED_ALPHA, _STRAIGHT_ALPHA = 1, 2


class ImageSamples(NamedTuple):
    """The samples of an image, as the file stores them."""

    #: (height, width, channels), where the channels are gray or RGB, and then alpha.
    values: Array
    #: The value of white, or None for samples without a fixed range, such as floats.
    max_sample: int | None
    #: The EXIF orientation that remains to be applied.
    orientation: Any = None
    #: Whether the channels are other bands, such as infrared, which allow no color conversion.
    is_multiband: bool = False


def import_codec(name: str, description: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise UnsupportedError(
            f"{description} requires {name}: pip install 'mgekit[images]'"
        ) from None


def decode_samples(image: Any, data: bytes | None) -> ImageSamples | None:
    """Decode the current frame of a Pillow image, or return None if its 8-bit mode is exact.

    `data` is the file's content, or None if the caller opened the image.
    """
    is_wide_gray = image.mode.startswith(("I", "F"))
    max_sample = _read_max_sample(image, data or b"")
    tags = image.tag_v2 if image.format == "TIFF" else {}
    if image.format == "PPM" and data and max_sample not in (255, None):
        return ImageSamples(_decode_netpbm(image, data, max_sample), max_sample)
    has_omitted_bands = tags.get(_SAMPLES_PER_PIXEL, 1) > len(image.getbands())
    if is_wide_gray and not has_omitted_bands:
        return _convert_wide_gray(image, max_sample, tags)
    if max_sample is not None and max_sample <= 255 and not has_omitted_bands:
        return None
    if data is None:
        raise UnsupportedError(
            f"Pillow's mode {image.mode} cannot represent the samples of this {image.format} "
            "file; pass its path instead of a Pillow image"
        )
    if image.format == "TIFF":
        return decode_tiff(data, image.tell())
    codecs = import_codec("imagecodecs", f"a {image.format} file of more than 8 bits per sample")
    if image.format == "AVIF":
        values = codecs.avif_decode(data, index=image.tell())
    elif image.is_animated:
        values = codecs.apng_decode(data, index=image.tell())
    else:
        values = codecs.png_decode(data)
    return ImageSamples(np.atleast_3d(values), max_sample, image.getexif().get(ORIENTATION_TAG))


def _read_max_sample(image: Any, data: bytes) -> int | None:
    arguments = image.tile[0].args if getattr(image, "tile", None) else None
    if image.format == "TIFF":
        if set(image.tag_v2.get(_SAMPLE_FORMAT, ())) - {_UNSIGNED}:
            return None
        return _compute_tiff_max_sample(max(8, *image.tag_v2.get(_BITS_PER_SAMPLE, (8,))))
    if image.mode == "F" or (image.mode == "I" and image.format != "PPM"):
        return None
    if image.format == "PPM" and image.mode != "1" and isinstance(arguments, tuple):
        return int(arguments[-1]) if data or image.mode != "I" else 65535  # Pillow rescales gray
    if image.format == "AVIF" and (flags := re.search(rb"(?s)av1C\x81.(.)", data)):
        return {0x40: 1023, 0x60: 4095}.get(ord(flags[1]) & 0x60, 255)
    is_16_bit_png = image.format == "PNG" and (data[24] == 16 if data else ";16" in str(arguments))
    return 65535 if is_16_bit_png or image.mode.startswith("I") else 255


def _compute_tiff_max_sample(bit_count: int) -> int | None:
    """Wider integers are measurements or counts, which do not span their range."""
    return 2**bit_count - 1 if bit_count <= 16 else None


def _convert_wide_gray(image: Any, max_sample: int | None, tags: Any) -> ImageSamples:
    values = np.atleast_3d(np.asarray(image))
    if tags and image.mode == "I" and _SIGNED not in tags.get(_SAMPLE_FORMAT, ()):
        values = values.view(np.uint32)
    if max_sample and (transparent_sample := image.info.get("transparency")) is not None:
        values = np.dstack([values, np.where(values == transparent_sample, 0, max_sample)])
    if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO:
        values = _invert_gray(values, max_sample)
    return ImageSamples(values, max_sample, image.getexif().get(ORIENTATION_TAG))


def _invert_gray(values: Array, max_sample: int | None) -> Array:
    if max_sample is None:
        raise UnsupportedError(
            f"the TIFF is WhiteIsZero, but its {values.dtype} samples have no value for black; "
            "save it as BlackIsZero, or as an .npy file"
        )
    return np.dstack([max_sample - values[..., :1], values[..., 1:]])


def _decode_netpbm(image: Any, data: bytes, max_sample: int) -> Array:
    """Read the raster behind the header that Pillow has parsed."""
    shape = image.height, image.width, len(image.getbands())
    count, raster = int(np.prod(shape)), data[image.tile[0].offset :]
    if data.startswith((b"P2", b"P3")):
        values = np.array(re.sub(rb"#.*", b"", raster).split()[:count]).astype(np.uint16)
    else:
        values = np.frombuffer(raster, ">u2" if max_sample > 255 else "u1", count)
    if values.max() > max_sample:
        raise FormatError(f"a sample is {values.max()}, but the header's maximum is {max_sample}")
    return values.reshape(shape)


def decode_tiff(data: bytes, page_index: int | None) -> ImageSamples:
    """Decode one page with tifffile. Without `page_index`, the file must have only one."""
    tifffile = import_codec("tifffile", "a TIFF file with this sample format")
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        if page_index is None:
            check_frame_count(sum(not (page.is_reduced or page.is_mask) for page in file.pages))
        page = file.pages[page_index or 0]
        if page.photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB) or page.imagedepth > 1:
            raise UnsupportedError(
                f"expected a two-dimensional gray or RGB image, got a {page.photometric.name} "
                f"TIFF of the shape {page.shape} and the dtype {page.dtype}"
            )
        limits.TENSOR_BYTES.check(page.nbytes)
        values = page.asarray()
        values = np.moveaxis(values, 0, -1) if page.axes[0] == "S" else np.atleast_3d(values)
        orientation = page.tags.valueof(ORIENTATION_TAG)
    is_unsigned = values.dtype.kind == "u"
    max_sample = _compute_tiff_max_sample(page.bitspersample) if is_unsigned else None
    if page.photometric == _WHITE_IS_ZERO:
        values = _invert_gray(values, max_sample)
    extra_count = values.shape[2] - (3 if page.photometric == _RGB else 1)
    has_alpha = extra_count == 1 and page.extrasamples in [
        (_PREMULTIPLIED_ALPHA,),
        (_STRAIGHT_ALPHA,),
    ]
    if has_alpha and page.extrasamples == (_PREMULTIPLIED_ALPHA,):
        alpha = values[..., -1:]
        opacity = np.where(alpha > 0, alpha / (max_sample or 1), 1)
        values = np.dstack([values[..., :-1] / opacity, alpha])
    return ImageSamples(values, max_sample, orientation, extra_count > 0 and not has_alpha)


def check_frame_count(frame_count: int) -> None:
    if frame_count > 1:
        raise UnsupportedError(
            f"the image has {frame_count} pages or frames, expected 1; select one with frame="
        )
