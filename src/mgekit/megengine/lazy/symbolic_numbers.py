"""Python numbers that carry the variable that computes them, so that they stay in the graph.

While recording, `Tensor.shape` returns one for each dimension that depends on an input, and `item`
and `tolist` for each such value. Every use of a symbolic number falls in one of three classes:

- Arithmetic returns another symbolic number, and a builder receives its variable.
- A comparison returns the example's outcome, which the recording turns into a guard.
- Any other use specializes the number: the recording guards that it equals the example's value.

The classes do not derive from int and float, whose values C code reads without calling a method,
as in `range(h)`. They only report those as their `__class__`, so that `isinstance` accepts them.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mgekit import ops
from mgekit.dtypes import FLOAT32, INT32
from mgekit.graph.nodes import Var
from mgekit.megengine.lazy.source_analysis import is_building_cache_key

if TYPE_CHECKING:
    from mgekit.megengine.lazy.recording import Recording

type _Function = Callable[..., Any]

_INT32_LIMIT = 2**31
#: A larger constant factor could overflow int32 at realistic dimensions, so its product is guarded.
_MAX_UNGUARDED_FACTOR = 1024
#: A float is treated as an exact fraction if neither of its terms exceeds this.
_MAX_FRACTION_TERM = 1 << 16
_MAX_EXPRESSION_LENGTH = 80
_MAX_UNROLLED_EXPONENT = 4
_number_ids = itertools.count()

#: The operators that the graph computes, with the format of their expressions.
_ARITHMETIC_FORMATS: dict[_Function, str] = {
    operator.add: "({} + {})",
    operator.sub: "({} - {})",
    operator.mul: "{} * ({})",
    operator.truediv: "({} / ({}))",
    operator.floordiv: "({} // ({}))",
    operator.mod: "({} % ({}))",
    operator.pow: "pow({}, {})",
    operator.neg: "(-{})",
    operator.abs: "abs({})",
}
_SIGN_PRESERVING = (operator.add, operator.mul, operator.truediv, operator.floordiv, operator.mod)
#: Each comparison's symbol, its builder, and its negation.
_COMPARISONS: dict[_Function, tuple[str, _Function, _Function]] = {
    operator.lt: ("<", ops.less, operator.ge),
    operator.le: ("<=", ops.less_equal, operator.gt),
    operator.gt: (">", ops.greater, operator.le),
    operator.ge: (">=", ops.greater_equal, operator.lt),
    operator.eq: ("==", ops.equal, operator.ne),
    operator.ne: ("!=", ops.not_equal, operator.eq),
}


def is_symbolic_number(x: Any) -> bool:
    """Whether `x` can still vary: its recording is active, and it has not been specialized."""
    return isinstance(x, SymbolicNumber) and x.recording.is_active and not x.is_specialized


def to_builtin_number(x: Any) -> Any:
    """Specialize a symbolic number to a built-in int or float. Return anything else unchanged."""
    if is_symbolic_number(x):
        x.specialize()
    return _get_example(x)


def _get_example(x: Any) -> Any:
    return x.example if isinstance(x, SymbolicNumber) else x


def _get_operand(x: Any) -> Any:
    return x.var if isinstance(x, SymbolicNumber) else x


def _get_expression(x: Any) -> str:
    return x.expression if isinstance(x, SymbolicNumber) else repr(x)


def _normalize_operands(operands: Sequence[Any]) -> list[Any] | None:
    """Convert each constant to a built-in int or float. Return None if one is not a number."""
    if not all(isinstance(x, int | float | np.integer) for x in operands):
        return None
    return [
        x if is_symbolic_number(x) else float(x) if isinstance(x, float) else int(x)
        for x in operands
    ]


def _fits_graph(value: Any) -> bool:
    if isinstance(value, float):
        return value == 0 or 1e-30 < abs(value) < 1e30
    return isinstance(value, int) and abs(value) < _INT32_LIMIT


def _apply_arithmetic(function: _Function, *arguments: Any) -> Any:
    if (operands := _normalize_operands(arguments)) is None:
        return NotImplemented
    example = function(*map(_get_example, operands))
    symbols = [x for x in operands if isinstance(x, SymbolicNumber)]
    if not symbols:
        return example
    is_integer, last = isinstance(example, int), operands[-1]
    if is_integer and type(last) is int and last >= 0:
        if function is operator.pow and last <= _MAX_UNROLLED_EXPONENT:
            return math.prod([operands[0]] * last)
        if function in (operator.lshift, operator.rshift):
            return operands[0] * 2**last if function is operator.lshift else operands[0] // 2**last
    # In float32, a power is not an exact integer, and a discontinuity may move.
    inexact = [operator.pow] if is_integer else [operator.floordiv, operator.mod]
    is_supported = function in _ARITHMETIC_FORMATS and function not in inexact
    if not is_supported or not all(map(_fits_graph, [example, *map(_get_example, operands)])):
        return function(*map(to_builtin_number, operands))
    if function is operator.mul and is_integer:
        if neutral := [i for i, x in enumerate(operands) if type(x) is int and x == 1]:
            return operands[1 - neutral[0]]
        _guard_product(*sorted(operands, key=lambda x: type(x) is int))

    def build_var() -> Var:
        inputs = map(_get_operand, operands)
        return function(*[x if is_integer else _cast_to_float(x) for x in inputs])

    expression = _format_expression(function, operands)
    return create_symbolic_number(
        symbols[0].recording, example, build_var, expression, function=function, operands=operands
    )


def _format_expression(function: _Function, operands: Sequence[Any]) -> str:
    template = _ARITHMETIC_FORMATS[function]
    if not isinstance(operands[-1], SymbolicNumber):
        template = template.replace(" ({})", " {}")
    return template.format(*map(_get_expression, operands))


def _cast_to_float(x: Var | float) -> Var | float:
    return x.astype(FLOAT32) if isinstance(x, Var) else float(x)


def _guard_product(a: SymbolicNumber, b: Any) -> None:
    """Guard against int32 overflow, unless `a * b` is on the scale of a tensor's element count."""
    is_large = abs(b) > _MAX_UNGUARDED_FACTOR if type(b) is int else a.sources & b.sources
    if is_large and not (a.is_data or getattr(b, "is_data", False)):
        magnitude = abs(a.var.astype(FLOAT32) * _cast_to_float(_get_operand(b)))
        expression = f"abs({_format_expression(operator.mul, [a, b])}) < 2**31"
        a.recording.add_guard(expression, lambda: magnitude < float(_INT32_LIMIT))


def _compare_numbers(function: _Function, *arguments: Any) -> Any:
    if (operands := _normalize_operands(arguments)) is None:
        return NotImplemented
    a, b = operands
    outcome = function(_get_example(a), _get_example(b))
    symbols = [x for x in operands if isinstance(x, SymbolicNumber)]
    if not symbols or (a is b and isinstance(a, int)):
        return outcome
    is_sign_test = function in (operator.ge, operator.lt) and b is not symbols[-1] and b == 0
    if is_sign_test and a.is_nonnegative:
        return outcome
    if any(x.is_data for x in symbols):
        return function(*map(to_builtin_number, operands))
    if not all(isinstance(x, int) for x in operands):
        first, second = _to_fraction(a), _to_fraction(b)
        if first and second and first[1] > 0 and second[1] > 0:
            return function(first[0] * second[1], second[0] * first[1])
        if not any(type(x) is float and math.isinf(x) for x in operands):
            return function(*map(to_builtin_number, operands))
    elif all(_fits_graph(_get_example(x)) for x in operands):  # otherwise the outcome is constant
        symbol, builder, _ = _COMPARISONS[function if outcome else _COMPARISONS[function][2]]
        expression = f"{_get_expression(a)} {symbol} {_get_expression(b)}"
        symbols[0].recording.add_guard(expression, lambda: builder(*map(_get_operand, operands)))
    return outcome


def _to_fraction(x: Any) -> tuple[Any, Any] | None:
    """Return two integers whose quotient rounds to `x` in Python's float64, if there are any.

    The graph has only float32, so it rounds and compares floats through these integers.
    """
    if isinstance(x, int):
        return x, 1
    if is_symbolic_number(x):
        return x.fraction
    fraction = float(x).as_integer_ratio() if math.isfinite(x) else None
    return fraction if fraction and max(map(abs, fraction)) <= _MAX_FRACTION_TERM else None


def _create_method(function: _Function, dispatch: _Function = _apply_arithmetic) -> _Function:
    return lambda *operands: dispatch(function, *operands)


def _create_binary_methods(function: _Function) -> tuple[_Function, _Function]:
    return _create_method(function), lambda self, other: _apply_arithmetic(function, other, self)


def _create_specializing_method(function: _Function) -> _Function:
    return lambda self, *arguments: function(to_builtin_number(self), *arguments)


def _create_key_method(function: _Function) -> _Function:
    def convert_to_key(self: SymbolicNumber, *arguments: Any) -> Any:
        if is_symbolic_number(self) and not self.is_data and is_building_cache_key():
            # No earlier call has stored this key, so the code computes the entry in the graph.
            return function(f"<{self.expression} in trace {self.recording.serial}>", *arguments)
        return function(to_builtin_number(self), *arguments)

    return convert_to_key


class _NumberType(type):
    """Makes `type(x) == int` and `type(x) in (int, float)` true for a symbolic number."""

    builtin_type: type

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.builtin_type

    def __hash__(cls) -> int:
        return hash(cls.builtin_type)


class SymbolicNumber:
    """The base of `SymbolicInt` and `SymbolicFloat`. `var` computes the number in the graph."""

    def __init__(
        self,
        recording: Recording,
        example: Any,
        build_var: Callable[[], Var],
        expression: str | None = None,
        *,
        function: _Function | None = None,
        operands: Sequence[Any] = (),
        data_source: str | None = None,
    ) -> None:
        self.recording, self.example, self._build_var = recording, example, build_var
        self._function, self._operands = function, operands
        number_id = next(_number_ids)
        is_short = expression and len(expression) <= _MAX_EXPRESSION_LENGTH
        #: Identifies the number within its recording.
        self.expression = expression if expression and is_short else recording.create_symbol_name()
        symbols = [x for x in operands if isinstance(x, SymbolicNumber)]
        #: The ids of the dimensions and tensor elements that it is computed from.
        self.sources: frozenset[int] = frozenset(() if symbols else [number_id]).union(
            *(x.sources for x in symbols)
        )
        #: The input or random operator on whose values it depends. None if it depends on shapes.
        self.data_source: str | None = data_source or next(
            (x.data_source for x in symbols if x.data_source), None
        )
        self.is_specialized = False
        #: For a result of `tolist`: the flattened tensor, and the index of this element in it.
        self.origin: tuple[Var, int] | None = None
        #: Whether it is known to be at least 0, so that a test of its sign needs no guard.
        self.is_nonnegative: bool = function in _SIGN_PRESERVING and all(
            x.is_nonnegative if isinstance(x, SymbolicNumber) else x >= 0 for x in operands
        )
        if function is not None:
            _ = self.var  # built now, so that a long chain of arithmetic does not recurse

    @property
    def is_data(self) -> bool:
        return self.data_source is not None

    @functools.cached_property
    def var(self) -> Var:
        return self._build_var().astype(INT32 if isinstance(self.example, int) else FLOAT32)

    def specialize(self) -> None:
        """Make the graph valid only where this number has the example's value."""
        if self.recording.is_logging():
            return
        if self.data_source is not None:
            self.recording.freeze_value(self.data_source)
            return
        if isinstance(self.example, int):
            expression = f"{self.expression} == {self.example}"
            self.recording.add_guard(expression, lambda: ops.equal(self.var, self.example))
        elif self._operands:
            for operand in self._operands:
                to_builtin_number(operand)
        else:
            self.recording.guard_value(self.var)
        self.is_specialized = True

    __add__, __radd__ = _create_binary_methods(operator.add)
    __sub__, __rsub__ = _create_binary_methods(operator.sub)
    __mul__, __rmul__ = _create_binary_methods(operator.mul)
    __mod__, __rmod__ = _create_binary_methods(operator.mod)
    __pow__, __rpow__ = _create_binary_methods(operator.pow)
    __truediv__, __rtruediv__ = _create_binary_methods(operator.truediv)
    __floordiv__, __rfloordiv__ = _create_binary_methods(operator.floordiv)
    __divmod__, __rdivmod__ = (
        lambda self, other: (self // other, self % other),
        lambda self, other: (other // self, other % self),
    )
    __neg__, __abs__ = _create_method(operator.neg), _create_method(operator.abs)
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = (
        _create_method(function, _compare_numbers) for function in _COMPARISONS
    )
    __float__ = _create_specializing_method(float)
    __hash__, __repr__ = _create_key_method(hash), _create_key_method(repr)
    __format__ = _create_key_method(format)

    def __pos__(self) -> SymbolicNumber:
        return self

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __int__(self) -> int:
        return to_builtin_number(math.trunc(self))

    def __getattr__(self, name: str) -> Any:
        """Provide the other members of int and float, such as `bit_length`."""
        if name.startswith("_") or not hasattr(self.example, name):
            raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")
        return getattr(to_builtin_number(self), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(to_builtin_number(self), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return getattr(ufunc, method)(*map(to_builtin_number, inputs), **kwargs)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return self.__class__, (to_builtin_number(self),)

    def __copy__(self) -> SymbolicNumber:
        return self

    def __deepcopy__(self, memo: Any) -> SymbolicNumber:
        return self


class SymbolicInt(SymbolicNumber, metaclass=_NumberType):
    """An integer that depends on an input."""

    builtin_type = int
    __class__ = property(lambda self: int)
    __index__ = _create_specializing_method(int)
    __floor__ = __ceil__ = __trunc__ = SymbolicNumber.__pos__
    __lshift__, __rlshift__ = _create_binary_methods(operator.lshift)
    __rshift__, __rrshift__ = _create_binary_methods(operator.rshift)
    __and__, __rand__ = _create_binary_methods(operator.and_)
    __or__, __ror__ = _create_binary_methods(operator.or_)
    __xor__, __rxor__ = _create_binary_methods(operator.xor)

    def __invert__(self) -> Any:
        return -self - 1

    def __round__(self, digit_count: int | None = None) -> Any:
        return round(to_builtin_number(self), digit_count) if digit_count else self


class SymbolicFloat(SymbolicNumber, metaclass=_NumberType):
    """A float that depends on an input."""

    builtin_type = float
    __class__ = property(lambda self: float)
    __round__ = _create_specializing_method(round)

    @functools.cached_property
    def fraction(self) -> tuple[Any, Any] | None:
        """See `_to_fraction`. An operand is exact in float64 if its denominator is a power of 2."""
        terms: list[Any] = []
        for operand in self._operands:
            fraction = _to_fraction(operand)
            if not fraction or type(fraction[1]) is not int or fraction[1].bit_count() != 1:
                return None
            terms += fraction
        match self._function, terms:
            case operator.neg | operator.abs, [a, b] if b > 0:
                return self._function(a), b
            case operator.add | operator.sub, [a, b, c, d]:
                return self._function(a * d, c * b), b * d
            case operator.mul, [a, b, c, d]:
                return a * c, b * d
            case operator.truediv, [a, b, c, d]:
                return a * d, b * c
        return None

    def __floor__(self) -> Any:
        fraction = _to_fraction(self)
        return fraction[0] // fraction[1] if fraction else math.floor(to_builtin_number(self))

    def __ceil__(self) -> Any:
        return -math.floor(-self)

    def __trunc__(self) -> Any:
        return math.floor(self) if self >= 0 else math.ceil(self)


def create_symbolic_number(
    recording: Recording, example: Any, build_var: Callable[[], Var], *args: Any, **kwargs: Any
) -> SymbolicNumber:
    """Return a `SymbolicInt` or a `SymbolicFloat`, by the type of `example`."""
    cls = SymbolicInt if isinstance(example, int) else SymbolicFloat
    return cls(recording, example, build_var, *args, **kwargs)
