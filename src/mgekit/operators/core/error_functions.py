"""erf, erfc and their inverses. NumPy lacks them, and SciPy is too large a dependency."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mgekit.dtypes import Array
from mgekit.graph.nodes import Var
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Value
from mgekit.operators.core import arithmetic as a

# A Chebyshev fit of log(erfc(x) / t) + x^2 in t = 1 / (1 + x/2); the relative error is 1.2e-7.
_ERFC = [-1.26551223, 1.00002368, 0.37409196, 0.09678418, -0.18628806]
_ERFC += [0.27886807, -1.13520398, 1.48851587, -0.82215223, 0.17087277]
# The normal quantile as three rational functions (Wichura, Algorithm AS 241, 1988).
_CENTRAL_COEFFICIENTS = (
    (3.3871327179, 50.434271938, 159.29113202, 59.10937472),
    (1, 17.895169469, 78.757757664, 67.1875636),
)
_NEAR_TAIL_COEFFICIENTS = (
    (1.4234372777, 2.75681539, 1.3067284816, 0.17023821103),
    (1, 0.7370016425, 0.12021132975),
)
_FAR_TAIL_COEFFICIENTS = (
    (6.657905115, 3.081226386, 0.42868294337, 0.017337203997),
    (1, 0.24197894225, 0.012258202635),
)


def _evaluate_polynomial(coefficients: Sequence[float], x: Any) -> Any:
    result: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        result = result * x + coefficient
    return result


def _approximate_erfc(magnitude: Any, exp: Callable[[Any], Any]) -> Any:
    t = 1 / (1 + magnitude * 0.5)
    return t * exp(_evaluate_polynomial(_ERFC, t) - magnitude * magnitude)


def erfc(x: Array) -> Array:
    tail = _approximate_erfc(np.abs(x, dtype=np.float64), np.exp)
    return np.where(x < 0, 2 - tail, tail)


def erf(x: Array) -> Array:
    # Near 0, 1 - erfc(x) loses precision to cancellation.
    series = (
        x
        * _evaluate_polynomial((1, -1 / 3, 1 / 10, -1 / 42, 1 / 216), x * x)
        * (2 / math.sqrt(math.pi))
    )
    return np.where(np.abs(x) < 0.3, series, 1 - erfc(x))


def lower_erfc(g: Emitter, x: Value) -> Value:
    # 1 - Erf(x) would round to 0 for x above about 4.
    x = g.cast(x, "float32")
    tail = _approximate_erfc(g.op("Abs", x), lambda y: g.op("Exp", y))
    return g.op("Where", x < 0, 2 - tail, tail)


def _approximate_erfinv(y: Var, distance: Var) -> Var:
    """erfinv(y), given `distance` = 1 - |y| to full precision."""

    def evaluate_rational(parts: tuple[Sequence[float], Sequence[float]], x: Var) -> Var:
        return _evaluate_polynomial(parts[0], x) / _evaluate_polynomial(parts[1], x)

    centre = y * 0.5 * evaluate_rational(_CENTRAL_COEFFICIENTS, 0.180625 - y * y * 0.25)
    depth = a.sqrt(-a.log(distance * 0.5))
    tail = a.where(
        depth <= 5,
        evaluate_rational(_NEAR_TAIL_COEFFICIENTS, depth - 1.6),
        evaluate_rational(_FAR_TAIL_COEFFICIENTS, depth - 5),
    )
    tail = a.where(a.equal(distance, 0), math.inf, tail)
    return a.where(abs(y) <= 0.85, centre, a.where(y < 0, -tail, tail)) * math.sqrt(0.5)


def erfinv(y: Var) -> Var:
    return _approximate_erfinv(y, 1 - abs(y))


def erfcinv(y: Var) -> Var:
    return _approximate_erfinv(1 - y, a.minimum(y, 2 - y))
