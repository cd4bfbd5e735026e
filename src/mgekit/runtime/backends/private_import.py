"""Imports the back ends with their telemetry disabled. Nothing else in the package imports them."""

import os
import sys
from typing import Any

from mgekit.errors import UnsupportedError


def import_onnxruntime() -> Any:
    """The official builds create a device id on import, and report each session to Microsoft."""
    is_disabled = os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1") == "1"
    try:
        import onnxruntime
    except ModuleNotFoundError:
        raise UnsupportedError("ONNX Runtime is required: pip install onnxruntime") from None
    if is_disabled:  # the variable comes too late if the program has imported it already
        onnxruntime.disable_telemetry_events()
    return onnxruntime


def import_openvino() -> Any:
    """The package imports its conversion tools, which send telemetry, unless they are hidden."""
    tools = "openvino.tools.ovc"
    is_hidden = tools not in sys.modules
    if is_hidden:
        sys.modules[tools] = None  # type: ignore[assignment]
    try:
        import openvino
    except ModuleNotFoundError:
        raise UnsupportedError(
            "backend 'openvino' requires OpenVINO: pip install openvino"
        ) from None
    finally:
        if is_hidden:
            del sys.modules[tools]
    return openvino
