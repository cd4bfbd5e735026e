"""`VisionTransform`, which dispatches on the fields of a sample, and `Compose`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mgekit.dtypes import Array
from mgekit.megengine.data.transform.meta_transform import Transform

type Order = Sequence[str] | None


class VisionTransform(Transform):
    """Applies `_apply_NAME` to the field of a sample that `order` names NAME.

    Boxes, keypoints and polygons derive from `_apply_coords`, which maps rows of (x, y).
    """

    def __init__(self, order: Order = None) -> None:
        if not isinstance(order, Sequence | None) or isinstance(order, str):
            raise ValueError(f"order must be a sequence of field names, got {order!r}")
        self.order = ("image",) if order is None else order
        for name in self.order:
            if not name.endswith(("category", "info")) and self._get_apply(name) is None:
                raise NotImplementedError(
                    f"order contains {name!r}, but {type(self).__name__} has no _apply_{name}"
                )

    def apply(self, input: Any) -> Any:
        fields = list(input) if isinstance(input, tuple) else [input]
        for index, name in enumerate(self.order[: len(fields)]):
            if method := self._get_apply(name):
                fields[index] = method(fields[index])
        return fields[0] if len(fields) == 1 else tuple(fields)

    def _get_apply(self, key: str) -> Callable[[Any], Any] | None:
        return getattr(self, f"_apply_{key}", None)

    def _get_image(self, input: Any) -> Array:
        return input[self.order.index("image")] if isinstance(input, tuple) else input

    def _apply_image(self, image: Array) -> Array:
        raise NotImplementedError(f"{type(self).__name__} must implement _apply_image")

    def _apply_mask(self, mask: Array) -> Array:
        raise NotImplementedError(f"{type(self).__name__} must implement _apply_mask")

    def _apply_coords(self, coords: Array) -> Array:
        raise NotImplementedError(f"{type(self).__name__} must implement _apply_coords")

    def _apply_boxes(self, boxes: Any) -> Array:
        """Map the corners of each (left, top, right, bottom), and return their bounding box."""
        corners = np.reshape(boxes, (-1, 4))[:, [0, 1, 2, 1, 0, 3, 2, 3]]
        corners = self._apply_coords(corners.reshape(-1, 2)).reshape(-1, 4, 2)
        return np.hstack([corners.min(1), corners.max(1)])

    def _apply_keypoints(self, keypoints: Array) -> Array:
        """`keypoints` has the shape (instances, points, 3). The last column is the visibility."""
        if not len(keypoints):
            return keypoints
        coords = [self._apply_coords(instance[:, :2].copy()) for instance in keypoints]
        return np.concatenate([coords, keypoints[..., 2:]], axis=-1)

    def _apply_polygons(self, polygons: Any) -> list[list[Array]]:
        return [list(map(self._apply_coords, instance)) for instance in polygons]


class Compose(VisionTransform):
    """Applies `transforms` in sequence, each with this transform's `order`.

    Args:
        transforms: The transforms.
        batch_compose: Apply each transform to the whole batch before the next one.
        shuffle_indices: Groups of 1-based positions. Each group is permuted for each sample.
        order: The names of a sample's fields.
    """

    batch_compose = False
    shuffle_indices: Sequence[tuple[int, ...]] | None = None

    def __init__(
        self,
        transforms: Sequence[Any] = (),
        batch_compose: bool = False,
        shuffle_indices: Sequence[Sequence[int]] | None = None,
        *,
        order: Order = None,
    ) -> None:
        super().__init__(order)
        self.transforms, self.batch_compose = list(transforms), batch_compose
        if shuffle_indices is not None:
            if batch_compose:
                raise ValueError("shuffle_indices must be None with batch_compose=True")
            if not all(1 <= i <= len(transforms) for group in shuffle_indices for i in group):
                raise ValueError(
                    f"shuffle_indices must be from 1 to {len(transforms)}, got {shuffle_indices}"
                )
            self.shuffle_indices = [tuple(i - 1 for i in group) for group in shuffle_indices]
        self._set_order()

    def _set_order(self) -> None:
        for transform in self.transforms:
            transform.order = self.order

    def apply(self, input: Any) -> Any:
        self._set_order()
        transforms = list(self.transforms)
        for group in self.shuffle_indices or ():
            for target, source in zip(group, np.random.permutation(group)):
                transforms[target] = self.transforms[source]
        for transform in transforms:
            input = transform.apply(input)
        return input

    def apply_batch(self, inputs: Sequence[Any]) -> Sequence[Any]:
        if not self.batch_compose:
            return super().apply_batch(inputs)
        self._set_order()
        for transform in self.transforms:
            inputs = transform.apply_batch(inputs)
        return inputs
