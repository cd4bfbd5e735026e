"""Layout propagation. A value keeps the model's axis order, whatever order it is stored in.

Transposing a value only changes its recorded order. A convolution requests its input as NHWC, and
most other operators work in any order. So a TRANSPOSE is emitted only where two orders conflict.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from operator import mul
from typing import Any

import numpy as np

from mgekit.dtypes import Array
from mgekit.export.tflite.tflite_ir import (
    MAX_BROADCAST_RANK,
    MAX_KERNEL_RANK,
    TFLiteTensor,
    add_operator,
    build_shape_tensor,
    create_constant,
    merge_other_axes,
    reshape_tensor,
    transpose_tensor,
)
from mgekit.graph.shapes import (
    Dim,
    Shape,
    broadcast_shapes,
    is_static,
    multiply_dims,
)

_COMPARISONS = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")


def _create_binary_method(code: str, is_reflected: bool = False) -> Callable[[View, Any], View]:
    return lambda x, y: (
        apply_elementwise(code, y, x) if is_reflected else apply_elementwise(code, x, y)
    )


@dataclass(eq=False)
class View:
    """A logical tensor. `stored` is that tensor transposed by `order`."""

    stored: TFLiteTensor
    order: tuple[int, ...]
    #: The elements of a shape tensor, with a `Symbol` for each dynamic dimension.
    shape_value: Array | None = None
    #: The view that this one is a reshape of.
    source: View | None = None

    __array_ufunc__ = None
    __add__, __sub__, __mul__, __truediv__ = map(
        _create_binary_method, ("ADD", "SUB", "MUL", "DIV")
    )
    __rsub__, __rtruediv__ = _create_binary_method("SUB", True), _create_binary_method("DIV", True)
    __lt__, __gt__ = _create_binary_method("LESS"), _create_binary_method("GREATER")

    @property
    def rank(self) -> int:
        return len(self.order)

    @property
    def dtype(self) -> str:
        return self.stored.dtype

    @property
    def shape(self) -> Shape:
        return tuple(self.stored.shape[self.get_stored_axis(axis)] for axis in range(self.rank))

    @property
    def array(self) -> Array | None:
        return None if self.stored.array is None else self.logical_tensor.array

    @property
    def logical_tensor(self) -> TFLiteTensor:
        return self.to_layout(range(self.rank))

    def get_stored_axis(self, axis: int) -> int:
        """Return the axis of `stored` that holds the logical `axis`."""
        return self.order.index(axis % self.rank)

    def to_layout(self, order: Sequence[int]) -> TFLiteTensor:
        return transpose_tensor(self.stored, [self.get_stored_axis(axis) for axis in order])

    def move_axis_last(self, axis: int) -> View:
        """Return the same value, stored with `axis` last."""
        order = (*(other for other in self.order if other != axis % self.rank), axis % self.rank)
        return View(self.to_layout(order), order)

    def move_channels_last(self) -> View:
        """Return the same value, stored as NHWC or its counterpart at this rank."""
        order = get_channels_last_order(self.rank)
        return View(self.to_layout(order), order)

    def apply_operator(self, code: str, *inputs: Any, new_dims: Any = (), **options: Any) -> View:
        """Apply an operator to `stored`. `new_dims` maps each changed axis to its dimension."""
        if self.rank > MAX_KERNEL_RANK and not inputs:  # it acts on at most the last stored axis
            return self.apply_along_axis(
                self.order[-1], lambda x, _: x.apply_operator(code, **options)
            )
        changes = {axis % self.rank: dim for axis, dim in dict(new_dims).items()}
        shape = [changes.get(axis, dim) for axis, dim in zip(self.order, self.stored.shape)]
        return View(add_operator(code, [self.stored, *inputs], shape, **options), self.order)

    def apply_along_axis(
        self, axis: int, function: Callable[[View, int], View], max_rank: int = MAX_KERNEL_RANK
    ) -> View:
        """Call `function` with this value and `axis`, at a rank of at most `max_rank`.

        It may change the dimension of that axis, and must treat all other axes alike.
        """
        if self.rank <= max_rank:
            return function(self, axis % self.rank)
        stored_axis, shape = self.get_stored_axis(axis), self.stored.shape
        before, after = shape[:stored_axis], shape[stored_axis + 1 :]
        y = function(create_view(merge_other_axes(self.stored, stored_axis)), 1).logical_tensor
        return View(reshape_tensor(y, [*before, y.shape[1], *after]), self.order)

    def transpose(self, axes: Sequence[int]) -> View:
        return View(self.stored, tuple(list(axes).index(axis) for axis in self.order))

    def reshape(self, shape: Sequence[Dim]) -> View:
        """Axes that are split or merged keep their stored order where possible."""
        old, new = self.shape, tuple(shape)
        if old == new:
            return self
        if self.stored.array is not None or 0 in old or multiply_dims(old) != multiply_dims(new):
            return create_view(reshape_tensor(self.logical_tensor, new))
        groups = sorted(
            _match_axis_groups(old, new), key=lambda pair: min(map(self.get_stored_axis, pair[0]))
        )
        before = _insert_unit_axes([axis for axes, _ in groups for axis in axes], len(old))
        after = _insert_unit_axes([axis for _, axes in groups for axis in axes], len(new))
        stored = reshape_tensor(self.to_layout(before), [new[axis] for axis in after])
        return View(stored, after, source=self.source or self)

    def expand_rank(self, rank: int) -> View:
        return self.reshape((1,) * (rank - self.rank) + self.shape)


def create_view(x: TFLiteTensor) -> View:
    return View(x, tuple(range(len(x.shape))))


def get_channels_last_order(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def _match_axis_groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """Pair the smallest groups of axes that hold the same elements, ignoring unit axes."""
    sides = [
        {axis: end for axis, end in enumerate(accumulate(shape, mul)) if shape[axis] != 1}
        for shape in (old, new)
    ]
    boundaries = [end for end in sides[0].values() if end in sides[1].values()]
    groups: list[Any] = [([], []) for _ in boundaries]
    for side, ends in enumerate(sides):
        group_index = 0
        for axis, end in ends.items():
            groups[group_index][side].append(axis)
            group_index += end == boundaries[group_index]
    return groups


def _insert_unit_axes(order: list[int], rank: int) -> tuple[int, ...]:
    for axis in range(rank):
        if axis not in order:
            order.insert(axis, axis)
    return tuple(order)


def choose_common_order(values: Sequence[View]) -> tuple[int, ...]:
    """Return the order of the highest-rank non-constant value, preferring a permuted one."""

    def get_priority(x: View) -> tuple[bool, int, bool]:
        moved = [axis for axis in x.order if x.shape[axis] != 1]
        return x.stored.array is None, len(moved), moved != sorted(moved)

    return max(values, key=get_priority).order


def apply_elementwise(code: str, *operands: Any) -> View:
    """Apply a broadcasting operator. A scalar takes the dtype of the last `View` operand."""
    dtype = next(x.dtype for x in reversed(operands) if isinstance(x, View))
    values = [
        x if isinstance(x, View) else create_view(create_constant(x, dtype)) for x in operands
    ]
    rank = max(x.rank for x in values)
    values = [x.expand_rank(rank) for x in values]
    order = choose_common_order(values)
    tensors = [x.to_layout(order) for x in values]
    shape = broadcast_shapes(*(x.shape for x in tensors))
    result = "bool" if code in _COMPARISONS else dtype
    if rank > (MAX_BROADCAST_RANK if len(tensors) > 1 else MAX_KERNEL_RANK):
        return View(_apply_at_low_rank(code, tensors, shape, result), order)
    if any(x.array is None for x in tensors):
        tensors = [_drop_leading_unit_axes(x) for x in tensors]
    return View(add_operator(code, tensors, shape, result), order)


def _apply_at_low_rank(
    code: str, tensors: Sequence[TFLiteTensor], shape: Shape, dtype: str
) -> TFLiteTensor:
    """Merge the adjacent axes along which the same operands broadcast, and apply `code`."""

    def get_pattern(axis: int) -> object:
        if any(x.shape[axis] not in (1, shape[axis]) for x in tensors):
            return axis  # which operand broadcasts is only known at run time
        return [x.shape[axis] == 1 for x in tensors]

    axes = [axis for axis, dim in enumerate(shape) if dim != 1]
    groups = [list(group) for _, group in groupby(axes, get_pattern)] or [[]]

    def merge_axes(dims: Shape) -> list[Dim]:
        return [multiply_dims(dims[axis] for axis in group) for group in groups]

    operands = [reshape_tensor(x, merge_axes(x.shape)) for x in tensors]
    if len(groups) <= MAX_BROADCAST_RANK:
        return reshape_tensor(add_operator(code, operands, merge_axes(shape), dtype), shape)
    merged_shape = tuple(merge_axes(shape))
    if is_static(shape):
        target = build_shape_tensor(merged_shape)
    else:
        target, *others = (build_shape_tensor(x.shape, x) for x in operands)
        for other in others:
            target = add_operator("BROADCAST_ARGS", [target, other], target.shape)
    for index, x in enumerate(operands):
        if x.shape != merged_shape and multiply_dims(x.shape) != 1:
            x = add_operator("BROADCAST_TO", [x, target], merged_shape)
        operands[index] = reshape_tensor(x, [multiply_dims(x.shape)])
    return reshape_tensor(add_operator(code, operands, [multiply_dims(shape)], dtype), shape)


def _drop_leading_unit_axes(x: TFLiteTensor) -> TFLiteTensor:
    if x.array is None:
        return x
    return reshape_tensor(x, x.shape[int(np.cumprod(np.equal(x.array.shape, 1)).sum()) :])


def apply_select(condition: View, x: Any, y: Any) -> View:
    return apply_elementwise("SELECT_V2", condition, x, y)
