"""Shapes with symbolic dimensions.

A dimension is an int or a `Symbol`. Symbols support integer arithmetic, so one shape rule serves
both. An operation whose result depends on a symbol's value (`<`, `int()`, `bool()`) raises
`UnknownSize`.
"""

import contextlib
import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn

from mgekit.errors import GraphError, UnsupportedError
from mgekit.graph.pickling import picklable

MAX_RANK = 7
_MAX_FACTORS = 16
_factor_ids = itertools.count()


class UnknownSize(UnsupportedError):
    """A dimension or a value is required that is only known at run time."""

    def __init__(self, message: str = "needs a size that is not known ahead of time") -> None:
        super().__init__(message)


@picklable
class Symbol:
    """A symbolic dimension: an integer coefficient times a product of opaque factors.

    Products are tracked, since Reshape multiplies and divides dimensions. Any other arithmetic
    returns an opaque symbol, the same one for the same expression. `==` means *provably* equal.
    """

    __slots__ = ("coefficient", "factors")

    def __init__(self, name: str | None = None) -> None:
        self.coefficient = 1
        self.factors: tuple[str | int, ...] = (next(_factor_ids) if name is None else name,)

    @property
    def name(self) -> str | None:
        """The user's name for this symbol, or None if it is unnamed or a product."""
        first = self.factors[0]
        is_single_factor = self.coefficient == 1 and len(self.factors) == 1
        return first if is_single_factor and isinstance(first, str) else None

    def split(self) -> list[Dim]:
        """Return each factor as a separate symbol."""
        return [_create_product(1, [factor]) for factor in self.factors]

    def __mul__(self, other: Dim) -> Dim:
        if isinstance(other, Symbol):
            return _create_product(
                self.coefficient * other.coefficient, self.factors + other.factors
            )
        return _create_product(self.coefficient * int(other), self.factors)

    __rmul__ = __mul__

    def __floordiv__(self, other: Dim) -> Dim:
        divisor, factors = (
            (other.coefficient, other.factors) if isinstance(other, Symbol) else (int(other), ())
        )
        dividend_factors, divisor_factors = Counter(self.factors), Counter(factors)
        if divisor and self.coefficient % divisor == 0 and divisor_factors <= dividend_factors:
            return _create_product(
                self.coefficient // divisor, (dividend_factors - divisor_factors).elements()
            )
        return _get_opaque_symbol("//", self, other)

    def __add__(self, other: Dim) -> Dim:
        if isinstance(other, Symbol) and other.factors == self.factors:
            return _create_product(self.coefficient + other.coefficient, self.factors)
        return self if other == 0 else _get_opaque_symbol("+", self, other)

    __radd__ = __add__

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __neg__(self) -> Dim:
        return self * -1

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _get_opaque_symbol("//", other, self)

    def __mod__(self, other: Dim) -> Dim:
        return _get_opaque_symbol("%", self, other)

    def __rmod__(self, other: Dim) -> Dim:
        return _get_opaque_symbol("%", other, self)

    def _raise_unknown_size(self, other: Any = None) -> NoReturn:
        raise UnknownSize

    __lt__ = __le__ = __gt__ = __ge__ = __truediv__ = __rtruediv__ = _raise_unknown_size
    __bool__ = __index__ = __int__ = __float__ = _raise_unknown_size

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Symbol):
            return False
        return self.coefficient == other.coefficient and self.factors == other.factors

    def __hash__(self) -> int:
        return hash((self.coefficient, self.factors))

    def __repr__(self) -> str:
        return self.name or "?"


type Dim = int | Symbol
type Shape = tuple[Dim, ...]


@functools.lru_cache(4096)
def _get_opaque_symbol(operation: str, *operands: object) -> Symbol:
    """Memoized, so that two branches that downsample an image equally get equal symbols."""
    return Symbol()


def _create_product(coefficient: int, factors: Iterable[str | int]) -> Dim:
    ordered = tuple(sorted(factors, key=repr))
    if not ordered or not coefficient:
        return coefficient
    result = Symbol()
    if len(ordered) <= _MAX_FACTORS and abs(coefficient) < 2**63:
        result.coefficient, result.factors = coefficient, ordered
    return result


def create_symbolic_shape(rank: int) -> Shape:
    return tuple(Symbol() for _ in range(rank))


def is_static(dims: Iterable[Dim]) -> bool:
    return Symbol not in map(type, dims)


def to_static_shape(dims: Iterable[Dim]) -> tuple[int, ...]:
    """Convert `dims` to ints. Raises `UnknownSize` for a symbol."""
    return tuple(map(int, dims))


def multiply_dims(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


def require(condition: object, message: str) -> None:
    if not condition:
        raise GraphError(message)


#: Receives two dimensions that must match and whether 1 broadcasts, and returns the merged one.
type _ConstraintHandler = Callable[[Dim, Dim, bool], Dim]
_constraint_handler: ContextVar[_ConstraintHandler | None] = ContextVar(
    "constraint_handler", default=None
)


@contextlib.contextmanager
def record_constraints(merge_dims: _ConstraintHandler) -> Iterator[None]:
    """Call `merge_dims` for each equality constraint that a shape rule places on a symbol."""
    token = _constraint_handler.set(merge_dims)
    try:
        yield
    finally:
        _constraint_handler.reset(token)


def unify_dims(a: Dim, b: Dim, description: str) -> Dim:
    """Require `a` and `b` to be equal, and return the static one if there is one."""
    if a == b:
        return a
    if not isinstance(a, Symbol) and not isinstance(b, Symbol):
        raise GraphError(f"{description} differ: {a} and {b}")
    if merge_dims := _constraint_handler.get():
        return merge_dims(a, b, False)
    return a if isinstance(b, Symbol) else b


def unify_shapes(a: Sequence[Dim], b: Sequence[Dim], description: str = "the shapes") -> Shape:
    if a == b:
        return tuple(a)
    is_compatible = len(a) == len(b) and all(x == y or not is_static((x, y)) for x, y in zip(a, b))
    require(is_compatible, f"{description} differ: {tuple(a)} and {tuple(b)}")
    return tuple(unify_dims(x, y, description) for x, y in zip(a, b))


def broadcast_shapes(*shapes: Shape) -> Shape:
    merge_dims = _constraint_handler.get()
    return (
        _compute_broadcast_shape.__wrapped__(shapes, merge_dims)
        if merge_dims
        else _compute_broadcast_shape(shapes, None)
    )


@functools.lru_cache(256)
def _compute_broadcast_shape(
    shapes: tuple[Shape, ...], merge_dims: _ConstraintHandler | None
) -> Shape:
    if all(shape == shapes[0] for shape in shapes):
        return shapes[0]
    result: list[Dim] = []
    for column in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        distinct_dims = {dim for dim in column if dim != 1}
        static_dims = [dim for dim in distinct_dims if not isinstance(dim, Symbol)]
        if len(static_dims) > 1:
            raise GraphError(f"the shapes do not broadcast: {' and '.join(map(str, shapes))}")
        if merge_dims and distinct_dims:
            ordered = sorted(distinct_dims, key=column.index)
            result.append(functools.reduce(lambda a, b: merge_dims(a, b, True), ordered))
            continue
        if not static_dims and len(distinct_dims) > 1:  # any of them may be 1
            distinct_dims = {_get_opaque_symbol("broadcast", frozenset(distinct_dims))}
        result.append(static_dims[0] if static_dims else next(iter(distinct_dims), 1))
    return tuple(reversed(result))


def check_axis(axis: int, rank: int) -> int:
    """Validate `axis`, and return it as a non-negative index."""
    if not -rank <= axis < rank:
        raise GraphError(f"there is no axis {axis} in a tensor of rank {rank}")
    return axis % rank


def count_windows(size: Dim, window: Dim, stride: int, pad: int, dilation: int = 1) -> Dim:
    """The number of positions of a sliding window along an axis of length `size`."""
    if not (stride > 0 and dilation > 0 and window != 0):
        raise GraphError(
            f"stride, dilation and window must be positive, got {stride}, {dilation} and {window}"
        )
    extent = size + (2 * pad - (window - 1) * dilation - 1 + stride)
    if isinstance(extent, int) and extent < stride:
        raise GraphError(f"a window of {window} does not fit a size of {size}")
    return extent // stride
