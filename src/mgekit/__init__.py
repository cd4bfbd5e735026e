"""Read, write, edit, differentiate, run and convert MegEngine graphs, without MegEngine."""

import importlib
from typing import TYPE_CHECKING, Any

from mgekit import _pickled  # noqa: F401
from mgekit.errors import (
    FormatError,
    GraphError,
    InputError,
    MgekitError,
    RunError,
    UnsupportedError,
)
from mgekit.graph import hooks as _hooks

__version__ = "0.3.0"

#: Imported on first use, so that a program's start-up time covers only what it calls.
_LAZY_MODULES = ("dtypes", "extend", "lite", "megengine", "ops", "params")
_LAZY_NAMES = {
    "ImagePreparation": "mgekit.data.preprocessing",
    "Metadata": "mgekit.graph.model",
    "Model": "mgekit.graph.model",
    "Operator": "mgekit.graph.nodes",
    "Session": "mgekit.runtime.session",
    "Var": "mgekit.graph.nodes",
    "check": "mgekit.api.check",
    "convert": "mgekit.api.convert",
    "diff": "mgekit.api.diff",
    "draw": "mgekit.api.draw",
    "evaluate": "mgekit.api.evaluate",
    "extract": "mgekit.transforms.edit",
    "from_onnx": "mgekit.frontends.onnx",
    "grad": "mgekit.operators.autodiff.reverse_mode",
    "join": "mgekit.transforms.edit",
    "load": "mgekit.api.load_save",
    "load_all": "mgekit.api.load_save",
    "load_tests": "mgekit.api.load_save",
    "load_weights": "mgekit.formats.weights",
    "optimize": "mgekit.transforms.lite",
    "profile": "mgekit.api.profile",
    "quantize": "mgekit.api.quantize",
    "rename": "mgekit.transforms.edit",
    "replace": "mgekit.transforms.edit",
    "run": "mgekit.api.run",
    "save": "mgekit.api.load_save",
    "save_weights": "mgekit.formats.weights",
    "summary": "mgekit.api.summary",
    "to_onnx": "mgekit.export.onnx.exporter",
    "trace": "mgekit.api.trace",
    "with_shapes": "mgekit.transforms.respecialize",
}

__all__ = [
    "FormatError",
    "GraphError",
    "InputError",
    "MgekitError",
    "RunError",
    "UnsupportedError",
]

if TYPE_CHECKING:
    from mgekit.api.check import check as check
    from mgekit.api.convert import convert as convert
    from mgekit.api.diff import diff as diff
    from mgekit.api.draw import draw as draw
    from mgekit.api.evaluate import evaluate as evaluate
    from mgekit.api.load_save import load as load
    from mgekit.api.load_save import load_all as load_all
    from mgekit.api.load_save import load_tests as load_tests
    from mgekit.api.load_save import save as save
    from mgekit.api.profile import profile as profile
    from mgekit.api.quantize import quantize as quantize
    from mgekit.api.run import run as run
    from mgekit.api.summary import summary as summary
    from mgekit.api.trace import trace as trace
    from mgekit.data.preprocessing import ImagePreparation as ImagePreparation
    from mgekit.export.onnx.exporter import to_onnx as to_onnx
    from mgekit.formats.weights import load_weights as load_weights
    from mgekit.formats.weights import save_weights as save_weights
    from mgekit.frontends.onnx import from_onnx as from_onnx
    from mgekit.graph.model import Metadata as Metadata
    from mgekit.graph.model import Model as Model
    from mgekit.graph.nodes import Operator as Operator
    from mgekit.graph.nodes import Var as Var
    from mgekit.operators.autodiff.reverse_mode import grad as grad
    from mgekit.runtime.session import Session as Session
    from mgekit.transforms.edit import extract as extract
    from mgekit.transforms.edit import join as join
    from mgekit.transforms.edit import rename as rename
    from mgekit.transforms.edit import replace as replace
    from mgekit.transforms.lite import optimize as optimize
    from mgekit.transforms.respecialize import with_shapes as with_shapes
else:
    __all__ += _LAZY_NAMES

    def __getattr__(name: str) -> Any:
        if name in _LAZY_MODULES:
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _LAZY_NAMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(_LAZY_NAMES[name]), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "extend", "lite", "ops", "params"]


def _register_operators() -> None:
    import mgekit.operators.catalogue  # noqa: F401


def _render_notebook_svg(model: Model) -> str | None:
    from mgekit.visualization.render import render_model_for_notebook

    return render_model_for_notebook(model)


_hooks.RULE_PROVIDERS.append(_register_operators)
_hooks.NOTEBOOK_RENDERERS["svg"] = _render_notebook_svg
