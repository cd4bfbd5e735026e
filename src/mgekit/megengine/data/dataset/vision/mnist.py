"""The MNIST digits, in the IDX format."""

import gzip
import math
import os
import zlib
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from mgekit.dtypes import Array
from mgekit.errors import FormatError
from mgekit.megengine.data.dataset.meta_dataset import ArrayDataset
from mgekit.megengine.data.dataset.vision import utils
from mgekit.megengine.data.dataset.vision.meta_vision import VisionDataset

#: An IDX file starts with this plus its rank if its elements are uint8.
_UINT8_MAGIC = 0x800


class MNIST(ArrayDataset, VisionDataset):
    """A sample is (uint8 image of shape (28, 28, 1), int32 label). `download` has no effect."""

    url_path = "https://ossci-datasets.s3.amazonaws.com/mnist/"
    raw_file_name: ClassVar[list[str]] = [
        f"{split}-{content}-ubyte.gz"
        for split in ("train", "t10k")
        for content in ("images-idx3", "labels-idx1")
    ]

    def __init__(self, root: Any = None, train: bool = True, download: bool = True) -> None:
        root = utils.resolve_root(root, self)
        VisionDataset.__init__(self, root, order=("image", "image_category"))
        image_file, label_file = self.raw_file_name[:2] if train else self.raw_file_name[2:]
        images, labels = self._read_idx_file(image_file, 3), self._read_idx_file(label_file, 1)
        super().__init__(list(images[..., None]), labels.astype(np.int32))
        self.meta = {
            "images": dict(
                zip(("magic", "imgs", "height", "width"), (_UINT8_MAGIC + 3, *images.shape))
            ),
            "labels": {"magic": _UINT8_MAGIC + 1, "imgs": len(labels)},
        }

    def _read_idx_file(self, name: str, rank: int) -> Array:
        """A browser may have decompressed the file, with or without removing its suffix."""
        path = os.path.join(self.root, name)
        if not os.path.exists(path) and os.path.isfile(path.removesuffix(".gz")):
            path = path.removesuffix(".gz")
        data = Path(utils.require_path(path, self.url_path + name)).read_bytes()
        try:
            data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        except (OSError, EOFError, zlib.error) as error:
            raise FormatError(f"{path}: cannot decompress the file: {error}") from None
        magic, *shape = (int.from_bytes(data[4 * i : 4 * i + 4]) for i in range(rank + 1))
        header_size = 4 * (rank + 1)
        if magic != _UINT8_MAGIC + rank or len(data) != header_size + math.prod(shape):
            raise FormatError(f"{path}: expected a complete IDX file of uint8 with rank {rank}")
        return np.frombuffer(data, np.uint8, offset=header_size).reshape(shape).copy()
