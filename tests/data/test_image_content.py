"""Reading an image keeps its content, or raises an error that names the cause."""

import io
import sys

import numpy as np
import pytest
from PIL import Image

from mgekit import ImagePreparation, MgekitError, ops
from mgekit.formats import images

SAMPLES = np.random.default_rng(0).integers(0, 65536, (4, 6, 4), "uint16")
RGB, GRAY = SAMPLES[..., :3].copy(), SAMPLES[..., 0].copy()


def read_pixels(data, dtype="float32", channel_count=3, **options):
    var = ops.input("x", dtype, (1, channel_count, 8, 8))
    return ImagePreparation(**options)(data, var)[0].transpose(1, 2, 0)


def encode_with_pillow(pixels, format, **options):
    Image.fromarray(pixels).save(stream := io.BytesIO(), format, **options)
    return stream.getvalue()


def encode_tiff(pixels, **options):
    pytest.importorskip("tifffile").imwrite(stream := io.BytesIO(), pixels, **options)
    return stream.getvalue()


ENCODERS = {
    "png": lambda x: pytest.importorskip("imagecodecs").png_encode(x),
    "tiff": lambda x: encode_tiff(x, photometric="rgb", byteorder=">"),
    "planar tiff": lambda x: encode_tiff(x.transpose(2, 0, 1), photometric="rgb", planarconfig=2),
    "rotated tiff": lambda x: encode_tiff(np.rot90(x), extratags=[(274, "H", 1, 6)]),
    "binary ppm": lambda x: b"P6 6 4 65535\n" + x.astype(">u2").tobytes(),
    "plain ppm": lambda x: b"P3 6 4 65535\n" + " ".join(map(str, x.ravel())).encode(),
}


@pytest.mark.parametrize("name", ENCODERS)
def test_16_bit_color_keeps_every_bit(name):
    data = ENCODERS[name](RGB)
    assert np.array_equal(read_pixels(data, "uint16"), RGB)
    np.testing.assert_allclose(read_pixels(data), RGB / 257, rtol=1e-6)
    with pytest.raises(MgekitError, match="more than 8 bits"):
        read_pixels(ENCODERS[name](RGB // 64), "uint8")


def test_10_bit_avif_keeps_its_depth():
    data = pytest.importorskip("imagecodecs").avif_encode(RGB // 64, level=100, bitspersample=10)
    assert np.array_equal(read_pixels(data, "uint16"), RGB // 64)


def test_missing_decoder_is_named(monkeypatch):
    data = ENCODERS["png"](RGB)
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    with pytest.raises(MgekitError, match=r"pip install 'mgekit\[images\]'"):
        read_pixels(data)


def test_truncating_pillow_image_is_rejected():
    with pytest.raises(MgekitError, match="pass its path"):
        read_pixels(Image.open(io.BytesIO(ENCODERS["png"](RGB))))


@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_white_is_zero_tiff_is_inverted(dtype, byteorder):
    samples = GRAY.astype(dtype)
    data = encode_tiff(samples, photometric="miniswhite", byteorder=byteorder)
    assert np.array_equal(read_pixels(data, dtype, 1)[..., 0], ~samples)


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("dtype", ["i1", ">i2", "<i2", ">i4", "u4", "f2", ">f4", "<f4", "f8"])
@pytest.mark.parametrize("shape", [(1, 3), (1, 1, 3)])
def test_signed_wide_and_float_samples_are_unscaled(dtype, shape, compression):
    samples = np.array([2**31 if dtype == "u4" else -100, 0, 77], dtype).reshape(shape)
    photometric = "rgb" if len(shape) == 3 else "minisblack"
    data = encode_tiff(samples, photometric=photometric, compression=compression)
    pixels = read_pixels(data, channel_count=3 if len(shape) == 3 else 1)
    assert pixels.ravel().tolist() == samples.ravel().tolist()


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int32"])
def test_integer_input_does_not_round_float_samples(dtype):
    data = encode_with_pillow(np.float32([[0.1, 0.2, 0.9]]), "TIFF")
    with pytest.raises(MgekitError, match="keep 2 of its 3 levels"):
        read_pixels(data, dtype, 1)
    assert read_pixels(data, dtype, 1, scale=10).ravel().tolist() == [1, 2, 9]


def test_infrared_band_is_kept_or_reported():
    bands = SAMPLES.astype("uint8")
    data = encode_tiff(bands, photometric="rgb", extrasamples=["unspecified"])
    assert np.array_equal(read_pixels(data, channel_count=4), bands)
    with pytest.raises(MgekitError, match="4 bands"):
        read_pixels(data)


@pytest.mark.parametrize("format", ["TIFF", "GIF", "PNG"])
def test_several_frames_require_a_selection(format):
    first, second = (np.full((2, 2, 3), level, "uint8") for level in (10, 200))
    data = encode_with_pillow(first, format, save_all=True, append_images=[Image.fromarray(second)])
    with pytest.raises(MgekitError, match=r"2 pages or frames.*frame="):
        read_pixels(data)
    assert np.array_equal(read_pixels(data, frame=1), second)
    with pytest.raises(MgekitError, match="less than 2"):
        read_pixels(data, frame=2)


def test_concatenated_netpbm_images_are_rejected():
    with pytest.raises(MgekitError, match="2 pages"):
        read_pixels(b"P5 1 1 255\n\7" * 2)


def test_tiff_thumbnail_is_not_a_page():
    tifffile = pytest.importorskip("tifffile")
    with tifffile.TiffWriter(stream := io.BytesIO()) as writer:
        writer.write(GRAY[:2, :2], subfiletype=1)
        writer.write(GRAY)
    assert np.array_equal(read_pixels(stream.getvalue(), "uint16", 1)[..., 0], GRAY)


def test_transparency_requires_a_background():
    pixels = np.uint8([[[10, 20, 30, 255], [10, 20, 30, 0], [0, 0, 0, 51]]])
    data = encode_with_pillow(pixels, "PNG")
    with pytest.raises(MgekitError, match=r"transparent pixels.*background="):
        read_pixels(data)
    assert read_pixels(data, background=255).tolist() == [[[10, 20, 30], [255] * 3, [204] * 3]]
    assert np.array_equal(read_pixels(data, background="ignore"), pixels[..., :3])
    assert np.array_equal(read_pixels(data, channel_count=4), pixels)
    assert read_pixels(encode_with_pillow(pixels[:, :1], "PNG")).tolist() == [[[10, 20, 30]]]


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("channel_count", [1, 3, 4])
def test_16_bit_image_round_trips(tmp_path, suffix, channel_count):
    pytest.importorskip("imagecodecs")
    path, pixels = str(tmp_path / f"image{suffix}"), SAMPLES[..., :channel_count]
    images.write_image(path, pixels)
    assert np.array_equal(read_pixels(path, "uint16", channel_count), pixels)


def test_video_is_named():
    with pytest.raises(MgekitError, match="this is a video"):
        read_pixels(b"\0\0\0\x20ftypisom" + bytes(40))
