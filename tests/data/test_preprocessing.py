import io
import warnings

import numpy as np
import pytest
from PIL import Image, ImageOps

from mgekit import InputError, ops
from mgekit.data.preprocessing import ImagePreparation
from mgekit.formats.detection import FileFormat, detect_format

PHOTO = np.random.default_rng(0).integers(0, 256, (6, 10, 3), "uint8")
DEFAULT_PREPARATION = ImagePreparation()


def encode_image(pixels, format, **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(stream := io.BytesIO(), format, **options)
    return stream.getvalue()


def create_gray_input(dtype):
    return ops.input("x", dtype, (5, 5))


@pytest.mark.parametrize("format", ["PNG", "JPEG", "BMP", "PPM", "GIF", "TIFF", "WEBP", "AVIF"])
def test_image_format_is_detected_and_decoded_without_warning(format):
    data = encode_image(np.full((6, 10, 3), (200, 100, 50), "uint8"), format)
    assert detect_format(data) is FileFormat.IMAGE
    with warnings.catch_warnings(action="error"):
        np.testing.assert_allclose(DEFAULT_PREPARATION(data)[0, :, 3, 3], [200, 100, 50], atol=4)


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(format, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(encode_image(PHOTO, "PNG", exif=exif))))
    assert np.array_equal(
        DEFAULT_PREPARATION(encode_image(PHOTO, format, exif=exif)),
        DEFAULT_PREPARATION(np.asarray(upright)),
    )


def test_exif_orientation_survives_a_mistyped_tag():
    tags = b"\x12\x01\3\0\1\0\0\0\6\0\0\0" + b"\x1a\x01\2\0\3\0\0\0" + b"72\0\0"
    exif = b"Exif\0\0II*\0\x08\0\0\0\2\0" + tags + bytes(4)
    assert DEFAULT_PREPARATION(encode_image(PHOTO, "JPEG", exif=exif)).shape == (1, 3, 10, 6)


@pytest.mark.parametrize("top", [100, 1023, 4095, 65535])
def test_uint16_input_receives_unscaled_pgm_samples(top):
    samples = np.array([[0, 1, 37], [top // 2, top - 1, top]])
    data = b"P5\n3 2\n%d\n" % top + samples.astype(">u2" if top > 255 else "u1").tobytes()
    assert DEFAULT_PREPARATION(data, create_gray_input("uint16")).tolist() == samples.tolist()


@pytest.mark.parametrize("size", [(37, 53), (53, 37), (31, 31), (64, 21), (20, 45)])
@pytest.mark.parametrize(("shorter", "crop"), [(24, 19), (33, (20, 31)), (16, 21)])
def test_resize_shorter_crop_and_std_match_torchvision(size, shorter, crop):
    transforms = pytest.importorskip("torchvision.transforms")
    image = Image.fromarray(np.random.default_rng(1).integers(0, 256, (*size, 3), "uint8"))
    geometry = transforms.Compose([transforms.Resize(shorter), transforms.CenterCrop(crop)])
    options = {"resize_shorter": shorter, "crop": crop}
    pixels = ImagePreparation(**options)(image)[0].transpose(1, 2, 0)
    assert np.array_equal(pixels, geometry(image))
    mean, std = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
    expected = transforms.Normalize(mean, std)(transforms.ToTensor()(geometry(image)))
    actual = ImagePreparation(**options, mean=mean * 255, scale=1 / 255, std=std)(image)
    np.testing.assert_allclose(actual[0], expected, atol=1e-6)


@pytest.mark.parametrize(("size", "resized"), [((37, 53), (24, 34)), ((96, 48), (48, 24))])
def test_resize_shorter_like_opencv_matches_cv2(size, resized):
    cv2 = pytest.importorskip("cv2")
    image = np.random.default_rng(1).integers(0, 256, (*size, 3), "uint8")
    top, left = (round((length - 19) / 2) for length in resized)
    expected = cv2.resize(image, resized[::-1])[top : top + 19, left : left + 19]
    actual = ImagePreparation(resize_shorter=24, crop=19, resize_like="opencv")(image)
    assert np.array_equal(actual[0].transpose(1, 2, 0), expected)


def test_undo_after_a_crop_covers_the_cropped_part():
    preparation = ImagePreparation(crop=(4, 6), pad_multiple=8)
    restored = preparation.undo(preparation(PHOTO), (6, 10))
    assert np.array_equal(restored, DEFAULT_PREPARATION(PHOTO[1:5, 2:8]))
    assert preparation.undo_points([0, 0, 6, 4], (6, 10)).tolist() == [2, 1, 8, 5]


def test_opencv_resize_matches_cv2():
    """The expected values are from `cv2.resize` of OpenCV 5.1."""
    pixels = np.array([[0, 255, 30, 77, 140], [9, 101, 250, 3, 60], [200, 7, 90, 180, 33]], "uint8")
    smaller, larger = (
        ImagePreparation(size=size, resize_like="opencv")(
            pixels, create_gray_input("uint8")
        ).tolist()
        for size in [(2, 3), (4, 6)]
    )
    assert smaller == [[74, 85, 99], [111, 130, 72]]
    assert larger == [
        [0, 191, 123, 49, 93, 140],
        [6, 120, 164, 110, 46, 90],
        [81, 69, 138, 140, 64, 50],
        [200, 55, 55, 127, 143, 33],
    ]


@pytest.mark.parametrize(("alignment", "top"), [("corner", 0), ("center", 4)])
def test_undo_inverts_letterbox(alignment, top):
    preparation = ImagePreparation(size=(20, 20), letterbox=alignment, fill=114)
    ramp = np.add.outer(np.arange(6), np.arange(10))[..., None].repeat(3, 2).astype("float32")
    x = preparation(ramp)
    assert (np.delete(x, np.s_[top : top + 12], 2) == 114).all()
    assert x[:, :, top : top + 12].max() == 14
    np.testing.assert_allclose(preparation.undo(x, (6, 10)), DEFAULT_PREPARATION(ramp), atol=0.26)
    assert preparation.undo(x[:, :, ::4, ::4], (6, 10)).shape == (1, 3, 6, 10)
    assert preparation.undo_points([[0, top, 20, top + 12]], (6, 10)).tolist() == [[0, 0, 10, 6]]


def test_undo_inverts_pad_multiple_exactly():
    preparation = ImagePreparation(pad_multiple=8, fill="edge")
    x = preparation(PHOTO)
    assert x.shape == (1, 3, 8, 16)
    assert np.array_equal(x[0, :, -1, -1], PHOTO[-1, -1])
    assert np.array_equal(preparation.undo(x, (6, 10)), DEFAULT_PREPARATION(PHOTO))
    doubled = preparation.undo(x.repeat(2, 2).repeat(2, 3), (6, 10))
    assert np.array_equal(doubled, DEFAULT_PREPARATION(PHOTO).repeat(2, 2).repeat(2, 3))


@pytest.mark.parametrize(
    "settings",
    [
        {"letterbox": "corner"},
        {"channels": "BGR"},
        {"size": 5},
        {"fill": "gray"},
        {"crop": 0},
        {"crop": 2.5},
        {"std": (1, 0, 1)},
        {"size": (2, 2), "resize_shorter": 2},
        {"background": "white"},
    ],
)
def test_invalid_settings_raise_input_error(settings):
    with pytest.raises(InputError):
        ImagePreparation(**settings)
