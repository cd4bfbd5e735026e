"""Symbolic dimensions: how the extent of an axis depends on the model's input dimensions."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from mgekit.graph.nodes import Var
from mgekit.operators.core.shape import shape_of


class DimChange(NamedTuple):
    """A change of one input dimension. Equal changes of several inputs count as one variable."""

    axis: int
    old: int
    new: int | str


class TensorAxis(NamedTuple):
    """One axis of a tensor of the original model."""

    var: Var
    position: int

    @property
    def example(self) -> int:
        return int(self.var.dims[self.position])


class ExtentFactor(NamedTuple):
    """A factor of an extent that is proportional to the extent of the axis `source`.

    The extent is `outer * example * inner` in memory order, so the width of a flattened 6x8 image
    has an `outer` of 6 and an `example` of 8.
    """

    source: TensorAxis
    #: The changes that `source` depends on. Empty if it is an unresolved hard-coded dimension.
    input_changes: frozenset[DimChange]
    outer: int
    example: int

    @property
    def extent(self) -> Extent:
        return Extent(self.example, (self._replace(outer=1),))


class Extent(NamedTuple):
    """A dimension: its value in the original model, and its variable factors (none if fixed)."""

    example: int
    factors: tuple[ExtentFactor, ...] = ()

    @property
    def input_changes(self) -> frozenset[DimChange]:
        return frozenset().union(*(factor.input_changes for factor in self.factors))

    @property
    def is_batch(self) -> bool:
        """Whether it depends on axis 0 of the model's inputs, and on no other axis."""
        return {change.axis for change in self.input_changes} == {0}

    @property
    def is_unresolved(self) -> bool:
        """Whether it depends on a hard-coded dimension that has no binding yet."""
        return not all(factor.input_changes for factor in self.factors)

    def scale_to(self, example: int) -> Extent:
        """The extent that is proportional to this one and has the original value `example`."""
        if example == self.example:
            return self
        return Extent(example, tuple(p._replace(outer=1, example=example) for p in self.factors))


def create_symbolic_extent(axis: TensorAxis, causes: frozenset[DimChange]) -> Extent:
    """An extent whose only factor is `axis` itself, for one that is not a product of others."""
    return Extent(axis.example, (ExtentFactor(axis, causes, 1, axis.example),))


def multiply_extents(extents: Sequence[Extent]) -> Extent:
    """The extent of the axis that flattening axes with `extents` would produce."""
    product = Extent(1)
    for extent in extents:
        factors = (f._replace(outer=f.outer * product.example) for f in extent.factors)
        product = Extent(product.example * extent.example, (*product.factors, *factors))
    return product


def select_image_extents(extents: Sequence[Extent]) -> list[Extent]:
    """The variable extents other than the batch, such as the height, or a sequence length."""
    return [extent for extent in extents if extent.factors and not extent.is_batch]


def is_fraction_of(length: int, dim: int) -> bool:
    """Whether `length` is `dim`, or its half, third or quarter rounded either way."""
    return any(length in (dim // n, -(-dim // n)) for n in (1, 2, 3, 4))


#: Returns an int for a fixed extent, and otherwise a variable that computes it at run time.
type ExtentBuilder = Callable[[Extent], int | Var]
#: Modifies the input list of an operator in place to replace a hard-coded dimension.
type InputEdit = Callable[[list[Var], ExtentBuilder], None]
#: Builds the output of an operator from its inputs with another type of operator.
type Replacement = Callable[[Sequence[Var], ExtentBuilder], Var]


def build_extent(extent: Extent, mapping: Mapping[Var, Var]) -> int | Var:
    """Build the shape arithmetic for `extent` in the graph that `mapping` maps to."""
    if not extent.factors:
        return extent.example
    sources = [factor.source for factor in extent.factors]
    value = functools.reduce(operator.mul, (shape_of(mapping[var], k) for var, k in sources))
    source_example = math.prod(source.example for source in sources)
    divisor = math.gcd(extent.example, source_example)
    value = value if extent.example == divisor else value * (extent.example // divisor)
    return value if source_example == divisor else value // (source_example // divisor)


def has_changed_extent(extents: Sequence[Extent], mapping: Mapping[Var, Var]) -> bool:
    """Whether any of `extents` differs, or may differ, in the graph that `mapping` maps to."""
    sources = [factor.source for extent in extents for factor in extent.factors]
    shapes = [(mapping[s.var].shape if s.var in mapping else None) for s in sources]
    return any(not shape or shape[s.position] != s.example for s, shape in zip(sources, shapes))
