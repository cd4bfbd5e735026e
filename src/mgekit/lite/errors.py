"""`LiteError`, which is a RuntimeError and an AssertionError because Lite programs catch those."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from mgekit.errors import MgekitError


class LiteError(MgekitError, RuntimeError, AssertionError):
    pass


def require(condition: object, message: str) -> None:
    if not condition:
        raise LiteError(message)


@contextlib.contextmanager
def translate_errors() -> Iterator[None]:
    try:
        yield
    except LiteError:
        raise
    except MgekitError as error:
        raise LiteError(str(error)) from error


def make_unsupported_method(name: str, advice: str) -> Callable[..., NoReturn]:
    """Return a method that raises `LiteError`, for a feature that cannot safely be ignored."""

    def raise_unsupported(*arguments: Any, **options: Any) -> NoReturn:
        """Unsupported in mgekit. It raises an error that names an alternative."""
        raise LiteError(f"mgekit.lite does not support {name}; {advice}")

    return raise_unsupported


def ignore_call(*arguments: Any, **options: Any) -> None:
    """Has no effect. In Lite, it tunes MegEngine's kernels or memory."""
