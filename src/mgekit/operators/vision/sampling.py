"""Sampling images at fractional coordinates, and its derivatives, built from other operators.

Images here are NHWC, so that a pixel is one row to gather. Points may have any shape. The samples
have that shape followed by the channels.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass

from mgekit.dtypes import FLOAT32, INT32
from mgekit.graph.nodes import Var
from mgekit.operators.core.arithmetic import (
    clip,
    elemwise,
    floor,
    maximum,
    minimum,
    round_to_even,
    sin,
    where,
)
from mgekit.operators.core.checks import check_choice
from mgekit.operators.core.reduce import sum
from mgekit.operators.core.shape import expand_dims, get_dim_vars, reshape, shape_of
from mgekit.operators.core.tensors import VarLike, as_var, constant
from mgekit.operators.indexing.getitem import take
from mgekit.operators.vision.images import scatter_add, to_pixel_values

_BORDERS = ("REPLICATE", "REFLECT", "REFLECT_101", "WRAP", "CONSTANT")
_CUBIC_SLOPE = -0.75
_MAX_COORDINATE = 2.0**30  # outside any image, but within int32


def check_border(border: str) -> None:
    # TRANSPARENT leaves the output uninitialized, and no MegEngine kernel implements ISOLATED.
    check_choice("the border mode", border, *_BORDERS)


def apply_border_mode(index: Var, size: Var, border: str) -> Var:
    """Map `index` into [0, size) by the border mode. CONSTANT maps to the nearest edge."""
    if border == "WRAP":
        return index % size
    if border == "REFLECT":
        index = index % (2 * size)
        return minimum(index, 2 * size - 1 - index)
    if border == "REFLECT_101":
        period = maximum(2 * size - 2, 1)
        return minimum(index % period, period - index % period)
    return minimum(maximum(index, 0), size - 1)


def guard_batch_index(index: Var, x: Var) -> Var:
    """Replace each invalid image index with an out-of-range one, so that the gather fails."""
    index, count = index.astype(INT32), shape_of(x, 0)
    return where(index < 0, count, minimum(index, count))


def apply_mask(mask: Var | None, x: VarLike) -> Var:
    """`x` where the mask is 1 and zero elsewhere, even if `x` is NaN there."""
    return as_var(x) if mask is None else elemwise("SWITCH_GT0", mask, x)


def compute_interpolation_weights(mode: str, t: Var) -> dict[int, Var]:
    """Return each neighbour's weight by its offset, for the fractional coordinate `t`."""
    if mode == "LINEAR":
        return {0: 1 - t, 1: t}
    if mode == "CUBIC":
        a = _CUBIC_SLOPE
        first = ((a * (t + 1) - 5 * a) * (t + 1) + 8 * a) * (t + 1) - 4 * a
        second, third = (((a + 2) * d - (a + 3)) * d * d + 1 for d in (t, 1 - t))
        return {-1: first, 0: second, 1: third, 2: 1 - first - second - third}
    lanczos = {}
    for offset in range(-3, 5):
        angle = maximum(abs(t - offset), 1e-7) * (math.pi / 4)
        lanczos[offset] = sin(angle) * sin(4 * angle) / (angle * angle)
    total = functools.reduce(operator.add, lanczos.values())
    return {offset: weight / total for offset, weight in lanczos.items()}


@dataclass(frozen=True)
class SamplePoints:
    """Sample points: float coordinates and an int32 image index, which broadcast together."""

    batch: Var
    rows: Var
    columns: Var
    border: str = "CONSTANT"
    fill: float = 0.0  # the value outside the image, for CONSTANT
    mode: str = "LINEAR"

    def sample(self, x: Var) -> Var:
        """Sample the pixel values of an image of any dtype, as float32."""
        terms = (
            self._gather_pixels(x, index, inside) * expand_dims(row_weight * column_weight, -1)
            for index, inside, (_, row_weight), (_, column_weight) in self._iterate_neighbours(x)
        )
        return functools.reduce(operator.add, terms)

    def compute_image_gradient(self, dy: Var, x: Var) -> Var:
        """Return the gradient of `sample` with respect to `x`, of which only the shape is used."""
        n, height, width, _ = get_dim_vars(x)
        terms = (
            scatter_add(
                apply_mask(inside, dy * expand_dims(row_weight * column_weight, -1)),
                index,
                0,
                n * height * width,
            )
            for index, inside, (_, row_weight), (_, column_weight) in self._iterate_neighbours(x)
        )
        return reshape(functools.reduce(operator.add, terms), shape_of(x))

    def compute_coordinate_gradients(self, dy: Var, x: Var) -> tuple[Var, Var]:
        """Return the gradients of a LINEAR `sample` with respect to the columns and the rows."""
        by_column, by_row = [], []
        for index, inside, (i, row_weight), (j, column_weight) in self._iterate_neighbours(x):
            product = sum(self._gather_pixels(x, index, inside) * dy, -1)
            by_column.append(product * (row_weight if j else -row_weight))
            by_row.append(product * (column_weight if i else -column_weight))
        return functools.reduce(operator.add, by_column), functools.reduce(operator.add, by_row)

    def _gather_pixels(self, x: Var, index: Var, inside: Var | None) -> Var:
        n, height, width, channels = get_dim_vars(x)
        pixels = apply_mask(
            inside, to_pixel_values(take(reshape(x, [n * height * width, channels]), index, 0))
        )
        return (
            pixels
            if inside is None or not self.fill
            else pixels + apply_mask(1 - inside, self.fill)
        )

    def _iterate_neighbours(
        self, x: Var
    ) -> Iterator[tuple[Var, Var | None, tuple[int, Var], tuple[int, Var]]]:
        """Yield each neighbour's flat index, in-bounds mask, and offset and weight on each axis."""
        _, height, width, _ = get_dim_vars(x)
        pairs = itertools.product(
            self._compute_taps(self.rows, height), self._compute_taps(self.columns, width)
        )
        for (row, row_inside, row_weight), (column, column_inside, column_weight) in pairs:
            inside = None
            if row_inside is not None and column_inside is not None:
                inside = expand_dims(row_inside * column_inside, -1)
            yield (self.batch * height + row) * width + column, inside, row_weight, column_weight

    def _compute_taps(self, point: Var, size: Var) -> list[tuple[Var, Var | None, tuple[int, Var]]]:
        if self.border == "CONSTANT":  # a point that is not finite is outside
            point = where(abs(point) < _MAX_COORDINATE, point, -_MAX_COORDINATE)
        if self.mode == "NEAREST":
            start, weights = round_to_even(point), {0: constant(1.0)}
        else:
            start = floor(point)
            weights = compute_interpolation_weights(self.mode, point - start)
        first = clip(start, -_MAX_COORDINATE, _MAX_COORDINATE).astype(INT32)
        taps = []
        for offset, weight in weights.items():
            index = first + offset if offset else first
            border_index, inside = apply_border_mode(index, size, self.border), None
            if self.border == "CONSTANT":
                inside = elemwise("EQ", border_index, index).astype(FLOAT32)
            taps.append((border_index, inside, (offset, weight)))
        return taps
