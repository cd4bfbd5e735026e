"""CIFAR-10 and CIFAR-100. Their pickles are parsed, and nothing in them is executed."""

import os
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from mgekit.errors import FormatError
from mgekit.megengine import serialization
from mgekit.megengine.data.dataset.meta_dataset import ArrayDataset
from mgekit.megengine.data.dataset.vision import utils
from mgekit.megengine.data.dataset.vision.meta_vision import VisionDataset

_PLANAR_SHAPE = (3, 32, 32)


def _encode_strings(value: Any) -> Any:
    """The files come from Python 2, whose strings MegEngine loads as bytes."""
    if isinstance(value, list):
        return [item.encode("latin-1") if isinstance(item, str) else item for item in value]
    return value.encode("latin-1") if isinstance(value, str) else value


class CIFAR10(ArrayDataset, VisionDataset):
    """A sample is (BGR image, int32 label). `download` and `timeout` have no effect."""

    url_path = "https://www.cs.toronto.edu/~kriz/"
    raw_file_name, raw_file_dir = "cifar-10-python.tar.gz", "cifar-10-batches-py"
    train_batch: Sequence[str] = [f"data_batch_{number}" for number in range(1, 6)]
    test_batch: Sequence[str] = ["test_batch"]
    meta_info: ClassVar[dict[str, str]] = {"name": "batches.meta"}
    _label_keys: Sequence[bytes] = [b"labels"]

    def __init__(
        self, root: Any = None, train: bool = True, download: bool = True, timeout: int = 500
    ) -> None:
        root = utils.resolve_root(root, self)
        VisionDataset.__init__(self, root, order=("image", "image_category"))
        self.target_file = os.path.join(root, self.raw_file_dir)
        if not os.path.exists(self.target_file):
            archive = os.path.join(root, self.raw_file_name)
            utils.require_path(archive, self.url_path + self.raw_file_name)
            utils.extract_directory(archive, self.target_file)
        super().__init__(*self.bytes2array(self.train_batch if train else self.test_batch))

    @property
    def meta(self) -> dict[bytes, Any]:
        return self._read_pickle(self.meta_info["name"], [])

    def bytes2array(self, filenames: Sequence[str]) -> tuple[Any, ...]:
        """Return the list of images in the files, and an array for each kind of label."""
        batches = [self._read_pickle(name, [b"data", *self._label_keys]) for name in filenames]
        planes = np.concatenate([batch[b"data"] for batch in batches]).reshape(-1, *_PLANAR_SHAPE)
        images = np.ascontiguousarray(planes[:, ::-1].transpose(0, 2, 3, 1))
        labels = [np.concatenate([batch[key] for batch in batches]) for key in self._label_keys]
        return list(images), *(array.astype(np.int32) for array in labels)

    def _read_pickle(self, name: str, required_keys: Sequence[bytes]) -> dict[bytes, Any]:
        path = os.path.join(self.target_file, name)
        contents = serialization.load(utils.require_path(path, f"{name} of {self.raw_file_name}"))
        items = contents.items() if isinstance(contents, dict) else ()
        entries = {_encode_strings(key): _encode_strings(value) for key, value in items}
        if not entries or not all(
            isinstance(entries.get(key), list | np.ndarray) for key in required_keys
        ):
            raise FormatError(f"{path}: expected a dict with arrays for the keys {required_keys}")
        return entries


class CIFAR100(CIFAR10):
    """A sample is (BGR image, fine label, coarse label)."""

    raw_file_name, raw_file_dir = "cifar-100-python.tar.gz", "cifar-100-python"
    train_batch, test_batch = ["train"], ["test"]
    meta_info: ClassVar[dict[str, str]] = {"name": "meta"}
    _label_keys = (b"fine_labels", b"coarse_labels")
