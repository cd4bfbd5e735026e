"""The allowlist of the functions, methods and classes that a name in a `.tm` file can select."""

import functools
import re
from collections.abc import Callable
from typing import Any

from mgekit.errors import UnsupportedError
from mgekit.megengine import functional as F
from mgekit.megengine import module as M
from mgekit.megengine import quantization
from mgekit.megengine.core.ops import builtin
from mgekit.megengine.module import qat, quantized
from mgekit.megengine.module.module import Module
from mgekit.megengine.quantization import utils
from mgekit.megengine.tensor import Tensor
from mgekit.megengine.traced_module import fake_quant

#: MegEngine moves names between the modules of a package, so only the package is matched.
#: Only the first matching package is searched.
_PACKAGES = {
    "megengine.functional.distributed": None,
    "megengine.functional.external": None,
    "megengine.functional.quantized": F.quantized,
    "megengine.functional": F,
    "megengine.module.external": None,
    "megengine.module.qat": qat,
    "megengine.module.quantized": quantized,
    "megengine.module": M,
    "megengine.quantization": quantization,
    "megengine.traced_module.fake_quant": fake_quant,
}
_OTHER_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "QATModule._apply_fakequant_with_observer": qat.QATModule._apply_fakequant_with_observer,
    "fake_quant_bias": utils.fake_quant_bias,
    "fake_quant_tensor": utils.fake_quant_tensor,
}
_BINARY_OPERATORS = "add sub mul truediv floordiv mod pow lshift rshift and or xor matmul"
_SPECIAL_METHODS = "lt le gt ge eq ne neg pos abs invert round floor ceil getitem"
_NAMED_METHODS = "astype reshape transpose flatten _broadcast detach sum prod mean min max"


def _set_item(tensor: Tensor, index: Any, value: Any) -> Tensor:
    tensor[index] = value
    return tensor


def _create_tensor(cls: type, data: Any, dtype: Any = None, *args: Any, **kwargs: Any) -> Tensor:
    """Unlike `Tensor`, this converts a tensor to `dtype`, so that the files of old releases run."""
    is_cast = isinstance(data, Tensor) and dtype is not None
    return Tensor(data.astype(dtype) if is_cast else data, dtype, *args, **kwargs)


METHODS: dict[str, Callable[..., Any]] = {
    name: getattr(Tensor, name)
    for name in [
        *(f"__{form}{name}__" for name in _BINARY_OPERATORS.split() for form in ("", "r", "i")),
        *(f"__{name}__" for name in _SPECIAL_METHODS.split()),
        *_NAMED_METHODS.split(),
    ]
}
METHODS["__setitem__"] = _set_item
METHODS["__new__"] = _create_tensor


def _find_member(module_name: str, name: str) -> Any:
    package = next(
        (x for key, x in _PACKAGES.items() if f"{module_name}.".startswith(f"{key}.")), None
    )
    return None if package is None or name.startswith("_") else vars(package).get(name)


def find_function(module_name: str, name: str) -> Callable[..., Any] | None:
    """Return the implementation of MegEngine's function `module_name.name`, or None."""
    if not module_name.startswith("megengine.functional."):
        return _OTHER_FUNCTIONS.get(name) if module_name.startswith("megengine.") else None
    public = F.quantized.__all__ if module_name.endswith(".quantized") else vars(F)
    function = _find_member(module_name, name) if name in public else None
    return function if callable(function) else None


def find_layer(module_name: str, name: str) -> type[Module] | None:
    """Return the implementation of MegEngine's layer, observer or fake quantizer, or None."""
    layer_class = _find_member(module_name, name)
    is_layer = isinstance(layer_class, type) and issubclass(layer_class, Module)
    return layer_class if is_layer and not layer_class.__abstractmethods__ else None


def find_operator(
    name: str, options: dict[str, Any], output_count: int
) -> Callable[..., Any] | None:
    """Return a function that applies the raw operator `name` and has `output_count` outputs."""
    if name not in builtin.OPERATORS:
        return None
    try:
        function = builtin.OPERATORS[name]._from_state(options)
    except UnsupportedError:
        return None

    def apply_operator(*inputs: Tensor) -> list[Tensor]:
        results = list(builtin.apply(function, *inputs))
        if name == "BatchNorm" and len(results) != output_count:
            # Release 1.6 has no reserve output, and always returns the running statistics.
            results = [*inputs[3:], *results[:-2], *results[-2 + output_count % 2 :]][
                -output_count:
            ]
        return results

    return apply_operator


def make_unsupported_stub(module_name: str, name: str) -> Callable[..., Any]:
    """Return a stub that raises `UnsupportedError`, for a function or layer that is missing."""
    if not module_name.startswith("megengine."):
        reason = f"the file stores only its name; supply it with load(functions={{{name!r}: ...}})"
    elif "distributed" in module_name:
        reason = "collective operations require multiple processes"
    elif "external" in module_name:
        reason = "external operators require a vendor's runtime"
    else:
        reason = "mgekit.megengine does not implement this name"

    def raise_unsupported(*args: Any, **kwargs: Any) -> Any:
        raise UnsupportedError(f"{module_name}.{name}: {reason}")

    return raise_unsupported


_WINDOW = "stride padding dilation groups"
#: For each function whose signature changed, the parameter order in older releases.
_LEGACY_SIGNATURES = {
    F.zeros: "shape dtype device",
    F.ones: "shape dtype device",
    F.full: "shape value dtype device",
    F.arange: "start stop step dtype device",
    F.linspace: "start stop num dtype device",
    F.matmul: "inp1 inp2 transpose_a transpose_b compute_mode format",
    F.conv_transpose2d: f"inp weight bias {_WINDOW} conv_mode compute_mode",
    F.conv_transpose3d: f"inp weight bias {_WINDOW}",
    F.quantized.conv_transpose2d: f"inp weight bias dtype {_WINDOW} conv_mode compute_mode",
}


def adapt_to_release(function: Callable[..., Any], version: Any) -> Callable[..., Any]:
    """Adapt `function` to its behaviour in release `version`. Release 1.6 stores no version."""
    version_parts = re.findall(r"\d{1,6}", version[:40]) if isinstance(version, str) else [1, 6, 0]
    release = tuple(map(int, version_parts[:3]))
    if function is F.topk and release <= (1, 12, 0):
        return lambda inp, k, descending=False, *args, **keywords: F.topk(
            inp, k, descending, *args, **keywords
        )
    if function is F.square and release <= (1, 11, 1):
        return lambda x: F.square(x).astype("float32")
    if function in _LEGACY_SIGNATURES and release < (1, 13):
        return functools.partial(_call_with_legacy_signature, function, release < (1, 7))
    return function


def _call_with_legacy_signature(
    function: Any, has_verbatim_arguments: bool, /, *args: Any, **kwargs: Any
) -> Any:
    """Call `function` with arguments in either the legacy order or the current one.

    Since 1.7 a call stores every positional parameter, so their count identifies the order.
    """
    names = _LEGACY_SIGNATURES[function].split()
    if not has_verbatim_arguments and len(args) != len(names):
        return function(*args, **kwargs)
    keywords = dict(zip(names[: len(args)], args, strict=True)) | kwargs
    keywords.pop("format", None)
    return function(**keywords)
