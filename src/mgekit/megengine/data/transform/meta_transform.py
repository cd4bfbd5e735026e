"""The base of all transforms."""

from collections.abc import Sequence
from typing import Any


class Transform:
    """Maps one sample to another. Subclasses override `apply`."""

    def apply(self, input: Any) -> Any:
        return input

    def apply_batch(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return tuple(map(self.apply, inputs))

    def __repr__(self) -> str:
        return type(self).__name__


class PseudoTransform(Transform):
    """The identity."""
