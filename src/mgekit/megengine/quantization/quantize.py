"""Conversion of a network from float layers to QAT layers, and from those to integer layers."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from mgekit.megengine import functional as F
from mgekit.megengine import module as M
from mgekit.megengine.module import qat, quantized
from mgekit.megengine.module.module import Module
from mgekit.megengine.quantization.qconfig import QConfig, ema_fakequant_qconfig
from mgekit.megengine.tensor import Tensor

_LAYER_NAMES = [name for name in qat.__all__ if name != "QATModule"]
_TO_QAT = {getattr(M, name): getattr(qat, name) for name in _LAYER_NAMES}
TO_QUANTIZED = {getattr(qat, name): getattr(quantized, name) for name in _LAYER_NAMES}


def _get_quantable_module_names() -> list[str]:
    return list(_LAYER_NAMES)


def quantize_qat(
    module: Module,
    inplace: bool = True,
    qconfig: QConfig = ema_fakequant_qconfig,
    mapping: Mapping[type, Any] | None = None,
) -> Module:
    """Replace the float layers with QAT layers. `mapping` adds user-defined classes."""
    module = module if inplace else copy.deepcopy(module)
    classes = {**_TO_QAT, **(mapping or {})}

    def convert_layer(layer: Any) -> Any:
        return layer if layer.quantize_disabled else classes[type(layer)].from_float_module(layer)

    _replace_layers(module, classes, convert_layer)
    propagate_qconfig(module, qconfig)
    return module


def quantize(
    module: Module, inplace: bool = True, mapping: Mapping[type, Any] | None = None
) -> Module:
    """Replace the QAT layers with integer layers. `mapping` adds user-defined classes."""
    module = module if inplace else copy.deepcopy(module)
    classes = {**TO_QUANTIZED, **(mapping or {})}
    _replace_layers(module, classes, lambda layer: classes[type(layer)].from_qat_module(layer))
    return module


def _replace_layers(
    root: Module, classes: Mapping[type, Any], convert: Callable[[Any], Any]
) -> None:
    """Replace each layer whose type is in `classes`, without descending into replaced layers."""
    replaced: list[str] = []
    for path, layer in list(root.named_modules())[1:]:
        if type(layer) not in classes or (replaced and path.startswith(replaced[-1] + ".")):
            continue
        replaced.append(path)
        _set_member(root, path.split("."), convert(layer))


def _set_member(container: Any, keys: list[str], value: Any) -> Any:
    """Set the member at the path `keys`. Return `container`, or its copy if it is a tuple."""
    key: Any = int(keys[0]) if isinstance(container, list | tuple) else keys[0]
    is_module = isinstance(container, Module)
    if keys[1:]:
        value = _set_member(
            getattr(container, key) if is_module else container[key], keys[1:], value
        )
    if isinstance(container, tuple):
        return (*container[:key], value, *container[key + 1 :])
    if is_module:
        setattr(container, key, value)
    else:
        container[key] = value
    return container


def _find_qat_layers(module: Module) -> list[qat.QATModule]:
    return [layer for layer in module.modules() if isinstance(layer, qat.QATModule)]


def propagate_qconfig(module: Module, qconfig: QConfig) -> None:
    """Create new observers and fake quantizers from `qconfig` in every QAT layer."""
    for layer in _find_qat_layers(module):
        layer.set_qconfig(qconfig)


def reset_qconfig(module: Module, qconfig: QConfig, inplace: bool = True) -> Module:
    """Like `propagate_qconfig`, but pass the current scales to those that have `set_qparams`."""
    module = module if inplace else copy.deepcopy(module)
    for layer in _find_qat_layers(module):
        current_qparams = {
            "weight": layer.get_weight_qparams(),
            "act": layer.get_activation_qparams(),
        }
        layer.set_qconfig(qconfig)
        for name in QConfig._fields:
            if hasattr(quantizer := getattr(layer, name), "set_qparams"):
                quantizer.set_qparams(current_qparams[name.partition("_")[0]])
    return module


def enable_fake_quant(module: Module) -> None:
    """Enable every fake quantizer."""
    for layer in _find_qat_layers(module):
        layer.set_fake_quant(True)


def disable_fake_quant(module: Module) -> None:
    """Disable every fake quantizer."""
    for layer in _find_qat_layers(module):
        layer.set_fake_quant(False)


def enable_observer(module: Module) -> None:
    """Enable every observer."""
    for layer in _find_qat_layers(module):
        layer.set_observer(True)


def disable_observer(module: Module) -> None:
    """Disable every observer."""
    for layer in _find_qat_layers(module):
        layer.set_observer(False)


def apply_easy_quant(
    module: Module, data: Tensor, start: float = 0.8, stop: float = 1.2, num: int = 40
) -> Module:
    """Tune each `PassiveObserver`'s scale for cosine similarity with the float layer's output.

    It tries `num` factors from `start` to `stop`: first for the weights, then for the activations.
    """
    batch_size = data.shape[0]

    def search_scale(name: str, layer: Any, inputs: Any, output: Tensor) -> Tensor | None:
        # The first half of each batch has the float activations, the second the quantized ones.
        observer = getattr(layer, name)
        layer.set_fake_quant(False)
        float_output = layer.forward(*(x[:batch_size] for x in inputs))
        layer.set_fake_quant(True)
        if observer is None:
            return None

        def compute_similarity(scale: float) -> float:
            observer.scale = scale
            results = float_output, layer.forward(*(x[batch_size:] for x in inputs))
            a, b = (y.numpy().reshape(batch_size, -1) for y in results)
            return float(np.mean((a * b).sum(1) / np.sqrt((a * a).sum(1) * (b * b).sum(1))))

        observer.scale = max(
            np.linspace(start, stop, num) * observer.orig_scale, key=compute_similarity
        )
        return F.concat([float_output, output[batch_size:]])

    for name in ("weight_observer", "act_observer"):
        hooks = [
            x.register_forward_hook(partial(search_scale, name)) for x in _find_qat_layers(module)
        ]
        module(F.concat([data, data]))
        for hook in hooks:
            hook.remove()
    return module
