"""The import hook that makes `import megengine` return this package."""

import contextlib
import functools
import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from mgekit.errors import InputError, UnsupportedError
from mgekit.megengine.lazy.eager import select_backend
from mgekit.megengine.tensor import Parameter, Tensor

_PACKAGE_NAME = "mgekit.megengine"

_LAYER_MODULES = [
    "activation", "adaptive_pooling", "batch_matmul_activation", "batchnorm", "concat", "conv",
    "conv_bn", "conv_transpose_bn", "deformable_psroi_pooling", "dropout", "elemwise", "embedding",
    "identity", "linear", "linear_bn", "lrn", "module", "multiheadattn", "padding", "pixel_shuffle",
    "pooling", "quant_dequant", "sliding_window",
]  # fmt: skip
#: Maps a module of this package to the MegEngine modules that it also implements.
_ALIASES_BY_MODULE = {
    "autodiff": "autodiff.grad_manager",
    "amp": "amp.grad_scaler core.tensor.amp",
    "config": "dtr core._config core._trace_option functional.debug_param",
    "core._imperative_rt": "core._imperative_rt.common core._imperative_rt.core2 "
    "core._imperative_rt.imperative core._imperative_rt.graph "
    "core._imperative_rt.ops core._imperative_rt.utils",
    "device": "core._wrap",
    "hub": "hub.hub",
    "distributed": "functional.distributed",
    "quantization.fake_quant": "quantization.internal_fake_quant",
    "jit": "jit.dtr_config jit.graph_opt_config jit.partial_tracing jit.sublinear_memory_config",
    "utils.comp_graph_tools": "cgtools",
    **{
        package: " ".join(f"{package}.{name}" for name in _LAYER_MODULES)
        for package in ("module", "module.qat", "module.quantized")
    },
    "optimizer": "optimizer.sgd optimizer.adam optimizer.adamw optimizer.adagrad "
    "optimizer.adadelta optimizer.lamb optimizer.multi_step_lr functional.inplace",
}
_MODULE_BY_ALIAS = {
    path: implementation
    for implementation, paths in _ALIASES_BY_MODULE.items()
    for path in paths.split()
}
#: The definition of each name that is renamed, or that its module cannot import at start-up.
_DEFINITION_BY_NAME = {
    "core.tensor.dtype.bfloat16": "core.tensor.bfloat16.bfloat16",
    "data.dataset.MapDataset": "data.dataset.Dataset",
    "data.dataset.meta_dataset.MapDataset": "data.dataset.Dataset",
    "functional.elemwise.Elemwise": "core.ops.builtin.Elemwise",
    "module.module._access_structure": "utils.module_utils._access_structure",
}


class MissingName(UnsupportedError, AttributeError):
    """The compatibility layer does not implement an attribute."""


class MissingModule(UnsupportedError, ImportError):
    """The compatibility layer does not implement a module, or a name imported from one."""


def _format_missing_message(name: str) -> str:
    return (
        f"mgekit's compatibility layer for MegEngine 1.13 has no {name}. If the model requires "
        "it, implement it with megengine.functional and assign it first, or dump the model with "
        "MegEngine and open that file with mgekit.load"
    )


class _AliasModule(ModuleType):
    """A MegEngine module whose names are those of another module. It keeps its own name."""

    def __init__(self, name: str, implementation: ModuleType) -> None:
        super().__init__(name, implementation.__doc__)
        vars(self).update(__path__=[], __wrapped__=implementation)

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            public_names = [x for x in dir(self.__wrapped__) if not x.startswith("_")]
            return vars(self.__wrapped__).get(name, public_names)
        if not name.startswith("__"):
            with contextlib.suppress(AttributeError):
                return getattr(self.__wrapped__, name)
        return _get_submodule(self.__name__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("__") or isinstance(value, _AliasModule):
            super().__setattr__(name, value)
        else:
            setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __dir__(self) -> list[str]:
        return dir(self.__wrapped__)


def _has_module(path: str) -> bool:
    parent = path.rpartition(".")[0]
    if parent and not _has_module(parent):
        return False
    package = importlib.import_module(f"{_PACKAGE_NAME}.{parent}".rstrip("."))
    return (
        PathFinder.find_spec(f"{_PACKAGE_NAME}.{path}", getattr(package, "__path__", []))
        is not None
    )


def _import_implementation(path: str) -> ModuleType | None:
    """Import the module that implements `megengine.<path>`, or return None."""
    implementation = path if _has_module(path) else _MODULE_BY_ALIAS.get(path)
    if implementation is None:
        return None
    module = importlib.import_module(f"{_PACKAGE_NAME}.{implementation}")
    _register_modules()
    if implementation == path:
        return module
    name = f"megengine.{path}"
    if not isinstance(sys.modules.get(name), _AliasModule):
        sys.modules[name] = _AliasModule(name, module)
    return sys.modules[name]


def _get_submodule(package: str, name: str) -> Any:
    """The `__getattr__` of each module: import a submodule on first use, or raise `MissingName`."""
    full_name = f"{package.removeprefix('mgekit.')}.{name}"
    path = full_name.removeprefix("megengine.")
    if path in _DEFINITION_BY_NAME:
        module_path, _, attribute = _DEFINITION_BY_NAME[path].rpartition(".")
        return getattr(_import_implementation(module_path), attribute)
    if not name.startswith("__") and (module := _import_implementation(path)):
        return module
    raise MissingName(_format_missing_message(full_name))


def _register_modules() -> None:
    """Register each loaded module of this package in `sys.modules` under its MegEngine name."""
    for name, module in list(sys.modules.items()):
        if f"{name}.".startswith(f"{_PACKAGE_NAME}.") and name != f"{_PACKAGE_NAME}.__main__":
            sys.modules.setdefault(name.removeprefix("mgekit."), module)
            vars(module).setdefault("__getattr__", functools.partial(_get_submodule, name))
            # Only for a package does `from x import missing` reach the finder and its message.
            vars(module).setdefault("__path__", [])


class _MegEngineFinder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.startswith(f"{_PACKAGE_NAME}.") and PathFinder.find_spec(name, path) is None:
            raise MissingModule(_format_missing_message(name.removeprefix("mgekit.")))
        if not name.startswith("megengine."):
            return None
        relative_name = name.removeprefix("megengine.")
        if not _has_module(relative_name) and relative_name not in _MODULE_BY_ALIAS:
            raise MissingModule(_format_missing_message(name))
        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        name = placeholder.__name__
        module = _import_implementation(name.removeprefix("megengine."))
        assert module is not None
        sys.modules[name] = module


def install(backend: str | None = None, device: str | None = None) -> None:
    """Make `import megengine`, and imports of its submodules, return the compatibility layer.

    The effect lasts for the rest of the process. A later call changes only the back end.

    Args:
        backend: The back end that computes, as for `mgekit.Session`.
        device: The device that it computes on, as for `mgekit.Session`.

    Raises:
        InputError: The real MegEngine is imported already.
    """
    if sys.modules.get("megengine") not in (None, sys.modules[_PACKAGE_NAME]):
        raise InputError(
            "the real MegEngine is imported already, and its tensors are incompatible with those "
            "of mgekit.megengine; call install() before the first import of megengine"
        )
    if backend or device:
        select_backend(backend or "auto", device or "cpu")
    sys.modules["megengine"] = sys.modules[_PACKAGE_NAME]
    if not any(isinstance(finder, _MegEngineFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _MegEngineFinder())
    _register_modules()
    Tensor.__module__ = Parameter.__module__ = "megengine.tensor"  # for MegEngine to load pickles
