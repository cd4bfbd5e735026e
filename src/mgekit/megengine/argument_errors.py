"""Errors for invalid arguments. Each is also the built-in class that MegEngine raises for it."""

from mgekit.errors import GraphError


class ArgumentAssertionError(GraphError, AssertionError):
    """An argument that MegEngine checks with `assert`."""


class ArgumentIndexError(GraphError, IndexError):
    """An invalid index."""


class ArgumentTypeError(GraphError, TypeError):
    """An argument of an invalid type."""


class ArgumentValueError(GraphError, ValueError):
    """An argument with an invalid value."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise ArgumentAssertionError(message)
