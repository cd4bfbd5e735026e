"""The base of the vision datasets."""

import os
from collections.abc import Sequence
from typing import Any

from mgekit.megengine.data.dataset.meta_dataset import Dataset


class VisionDataset(Dataset):
    """A dataset under the directory `root`. A sample has one field for each name in `order`."""

    def __init__(
        self,
        root: Any = None,
        *,
        order: Sequence[str] | None = None,
        supported_order: Sequence[str] | None = None,
    ) -> None:
        self.root: Any = os.path.expanduser(root) if isinstance(root, str | os.PathLike) else root
        if not isinstance(order, Sequence | None) or isinstance(order, str):
            raise ValueError(f"order must be a sequence of field names, got {order!r}")
        self.order = ("image",) if order is None else order
        if supported_order is not None and not set(self.order) <= set(supported_order):
            raise NotImplementedError(f"order may contain only {supported_order}, got {order}")

    def __getitem__(self, index: int) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must implement __getitem__")

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must implement __len__")
