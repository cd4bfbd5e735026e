"""`megengine.functional.external`. Its operators require a vendor's runtime, so each raises."""

from collections.abc import Callable
from typing import Any, NoReturn

from mgekit.errors import UnsupportedError


def _make_unsupported_function(runtime: str) -> Callable[..., NoReturn]:
    def raise_unsupported(*args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(f"this external operator requires {runtime}, which mgekit lacks")

    return raise_unsupported


tensorrt_runtime_opr = _make_unsupported_function("TensorRT")
cambricon_runtime_opr = _make_unsupported_function("Cambricon's runtime")
atlas_runtime_opr = _make_unsupported_function("the Atlas runtime")
magicmind_runtime_opr = _make_unsupported_function("MagicMind")
