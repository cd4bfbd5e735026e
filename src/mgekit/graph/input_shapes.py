"""The `shapes` argument of `Session` and of the exporters."""

from collections.abc import Mapping, Sequence

from mgekit.errors import InputError
from mgekit.graph.model import Model
from mgekit.graph.shapes import Shape, Symbol

#: Maps an input name to its shape. A string names a dynamic dimension.
type Shapes = Mapping[str, Sequence[int | str]]


def resolve_input_dims(model: Model, shapes: Shapes | None) -> list[Shape]:
    """The shape of each input: its entry in `shapes`, or else its example shape."""
    inputs = {var.name: var for var in model.inputs}
    parsed: dict[str | None, Shape] = {}
    for name, shape in (shapes or {}).items():
        if name not in inputs:
            raise InputError(f"the model has no input {name!r}; its inputs are {list(inputs)}")
        example = inputs[name].shape
        if example is not None and len(shape) != len(example):
            raise InputError(f"input {name!r} has rank {len(example)}, got the shape {shape}")
        if not all(dim if isinstance(dim, str) else int(dim) == dim >= 0 for dim in shape):
            raise InputError(
                f"the dimensions of input {name!r} must be non-negative integers or names, "
                f"got {shape}"
            )
        parsed[name] = tuple(Symbol(dim) if isinstance(dim, str) else int(dim) for dim in shape)
    return [parsed.get(var.name) or var.dims for var in model.inputs]
