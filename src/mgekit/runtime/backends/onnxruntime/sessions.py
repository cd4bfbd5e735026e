"""Opens ONNX Runtime sessions, for the back end and for checks, which import none of its passes."""

from typing import Any

from mgekit.runtime.backends.private_import import import_onnxruntime


def open_session(model: str | bytes, options: Any, provider: Any) -> Any:
    """By default ONNX Runtime would print a failure and retry on the CPU."""
    return import_onnxruntime().InferenceSession(model, options, [provider], enable_fallback=0)
