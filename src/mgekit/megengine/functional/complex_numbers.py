"""Complex tensors, as pairs of real tensors. As in MegEngine, few operators support them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mgekit.dtypes import Array
from mgekit.errors import UnsupportedError
from mgekit.megengine.functional.elemwise import cos, sin
from mgekit.megengine.tensor import Tensor


def _make_partwise_method(method: Callable[..., Tensor]) -> Callable[..., Any]:
    return lambda self, *args: Complex(*(method(part, *args) for part in self.parts))


class Complex(Tensor):
    """A complex64 tensor."""

    dtype = np.complex64

    def __init__(self, real: Any, imag: Any) -> None:
        self.parts = Tensor(real).astype("float32"), Tensor(imag).astype("float32")
        self._scalar = self.parts[0]._scalar

    @property
    def _var(self) -> Any:  # type: ignore[override]
        raise UnsupportedError(
            "this function requires a real tensor, got complex64; apply it to F.real(x) and "
            "F.imag(x)"
        )

    @property
    def _tuple_shape(self) -> tuple[Any, ...]:
        return self.parts[0]._tuple_shape

    @property
    def ndim(self) -> int:
        return self.parts[0].ndim

    def _read_value(self) -> Array:
        return np.asarray(self.parts[0].numpy() + 1j * self.parts[1].numpy(), np.complex64)

    numpy = _read_value

    def __add__(self, other: Any) -> Complex:
        return Complex(real(self) + real(other), imag(self) + imag(other))

    def __sub__(self, other: Any) -> Complex:
        return self + -other

    def __rsub__(self, other: Any) -> Complex:
        return -self + other

    def __mul__(self, other: Any) -> Complex:
        (a, b), c, d = self.parts, real(other), imag(other)
        return Complex(a * c - b * d, a * d + b * c)

    def __repr__(self) -> str:
        return f"Complex{self.parts}"

    __radd__ = __iadd__ = __add__
    __rmul__ = __imul__ = __mul__
    __neg__, __getitem__ = (
        _make_partwise_method(Tensor.__neg__),
        _make_partwise_method(Tensor.__getitem__),
    )
    reshape, transpose = (
        _make_partwise_method(Tensor.reshape),
        _make_partwise_method(Tensor.transpose),
    )


def complex(real: Any, imag: Any) -> Tensor:
    return Complex(real, imag)


def polar(abs: Tensor, angle: Tensor) -> Tensor:
    return Complex(abs * cos(angle), abs * sin(angle))


def real(complex: Any) -> Any:
    return complex.parts[0] if isinstance(complex, Complex) else getattr(complex, "real", complex)


def imag(complex: Any) -> Any:
    return complex.parts[1] if isinstance(complex, Complex) else getattr(complex, "imag", 0.0)
