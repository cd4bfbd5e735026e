"""Access to OpenCV, an optional dependency that is imported on first use."""

import importlib
import os
from typing import Any

from mgekit.dtypes import Array
from mgekit.errors import FormatError, UnsupportedError
from mgekit.megengine.serialization import MissingFileError

INTER_NEAREST, INTER_LINEAR = 0, 1


def import_opencv() -> Any:
    try:
        return importlib.import_module("cv2")
    except ImportError as error:
        raise UnsupportedError(
            "megengine.data requires OpenCV to decode, resize, pad or recolor an image; install "
            f"mgekit[opencv] ({error})"
        ) from error


def read_image(path: str, grayscale: bool = False) -> Array:
    """Decode a file to uint8, as (height, width, 3) in BGR order or as (height, width)."""
    cv2 = import_opencv()
    if not os.path.isfile(path):
        raise MissingFileError(f"the dataset's image {path} does not exist")
    image = cv2.imread(path, cv2.IMREAD_GRAYSCALE if grayscale else cv2.IMREAD_COLOR)
    if image is None:
        raise FormatError(f"{path}: OpenCV cannot decode the file as an image")
    return image
