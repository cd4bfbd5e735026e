"""ONNX's protobuf classes, without importing the `onnx` package.

That import takes longer than loading, compiling and running a network. The generated module has no
dependency on the package, and protobuf returns the same classes when `onnx` imports it later. Code
that needs more than these classes should `import onnx` instead.
"""

import functools
import importlib.util
import os
import sys
from typing import TYPE_CHECKING, Any

from mgekit.errors import UnsupportedError


class _DeferredModule:
    """Loads on first use, since that is slow, and some platforms have no wheel of `onnx`."""

    def __getattr__(self, name: str) -> Any:
        if (module := _load_protobuf_module()) is None:
            raise UnsupportedError(f"onnx.{name} requires the package onnx: pip install onnx")
        return getattr(module, name)


@functools.cache
def _load_protobuf_module() -> Any:
    if "onnx.onnx_ml_pb2" in sys.modules:
        return sys.modules["onnx.onnx_ml_pb2"]
    package = importlib.util.find_spec("onnx")
    if package is None:
        return None
    path = os.path.join(os.path.dirname(package.origin or ""), "onnx_ml_pb2.py")
    spec = importlib.util.spec_from_file_location("onnx.onnx_ml_pb2", path)
    if spec is None or spec.loader is None or not os.path.isfile(path):
        return importlib.import_module("onnx")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    import onnx as pb
else:
    pb = _DeferredModule()

__all__ = ["pb"]
