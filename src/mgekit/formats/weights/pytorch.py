"""MegEngine's and PyTorch's weight shapes. The elements and their order are the same in both."""

import itertools
import math
import operator
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from mgekit.dtypes import Array
from mgekit.errors import InputError

#: "pytorch", "megengine", or the state dict (of arrays, tensors or shapes) that is to be matched.
type Shapes = str | Mapping[str, Any]
type _Shape = tuple[int, ...]
_STATISTICS = ("running_mean", "running_var")
_COUNTER = "num_batches_tracked"  # only PyTorch has it, and it is optional there


def convert_shapes(weights: Mapping[str, Array], shapes: Shapes) -> dict[str, Array]:
    """The same weights, shaped for the other framework."""
    if isinstance(shapes, Mapping):
        return _reshape_to_match(weights, shapes)
    if shapes not in ("pytorch", "megengine"):
        raise InputError(f"shapes must be 'pytorch', 'megengine' or a state dict, not {shapes!r}")
    layers: dict[str, dict[str, _Shape]] = {}
    for key, array in weights.items():
        layer, part = _split_key(key)
        layers.setdefault(layer, {})[part] = array.shape
    first = next((name for name, x in layers.items() if len(x.get("weight", ())) > 2), None)
    result = {}
    for key, array in weights.items():
        layer, part = _split_key(key)
        if shapes == "pytorch":
            result[key] = array.reshape(_get_pytorch_shape(part, layers[layer]))
        elif part != _COUNTER:
            result[key] = array.reshape(_get_megengine_shape(part, layers[layer], layer == first))
    return result


def _split_key(key: str) -> tuple[str, str]:
    layer, _, part = key.rpartition(".")
    return layer, part


def _is_per_channel(shape: _Shape) -> bool:
    return len(shape) > 2 and math.prod(shape) == shape[1]


def _get_pytorch_shape(part: str, layer: Mapping[str, _Shape]) -> _Shape:
    shape, bias = layer[part], layer.get("bias", ())
    is_norm = _STATISTICS[0] in layer or (layer.get("weight") == bias and math.prod(bias) > 1)
    if part in ("bias", *_STATISTICS) or (part == "weight" and is_norm):
        return shape[1:2] if _is_per_channel(shape) else shape
    # A convolution's bias has the rank of its ungrouped filter. Without one, assume 2-D.
    ungrouped_rank = len(bias) if _is_per_channel(bias) else max(4, len(shape) - 1)
    if part == "weight" and len(shape) == ungrouped_rank + 1 <= 6:
        return (shape[0] * shape[1], *shape[2:])
    return shape


def _get_megengine_shape(part: str, layer: Mapping[str, _Shape], is_first: bool) -> _Shape:
    shape, weight, bias = layer[part], layer.get("weight", ()), layer.get("bias", (0,))
    if not 3 <= len(weight) <= 5 or len(bias) != 1 or _STATISTICS[0] in layer:
        return shape  # no convolution, or one that is converted already
    if part == "bias":
        return (1, *shape, *[1] * (len(weight) - 2))
    # PyTorch does not record groups. Past the first layer, one input channel means depthwise,
    # unless the bias shows a transposed convolution that has one output channel.
    depthwise = not is_first and weight[1] == 1 < weight[0] and bias[0] in (0, weight[0])
    converted = len(weight) == 5 and weight[2] == 1 < weight[3]  # it has its axis of groups
    return (shape[0], 1, *shape[1:]) if part == "weight" and depthwise and not converted else shape


def select_prefix(weights: Mapping[str, Array], prefix: str) -> dict[str, Array]:
    return {key.removeprefix(prefix): x for key, x in weights.items() if key.startswith(prefix)}


def unwrap_state_dict(
    weights: Mapping[str, Array], keys: Iterable[str]
) -> tuple[str, dict[str, Array]]:
    """Return the prefix under which a checkpoint has the most `keys`, and the weights under it.

    Training scripts wrap the weights in a dict, as in `{"epoch": 3, "state_dict": {...}}`.
    """
    expected_keys = set(keys)
    if expected_keys & weights.keys():
        return "", dict(weights)
    splits = ((key, dot.end()) for key in weights for dot in re.finditer(r"\.", key))
    counts = Counter(key[:end] for key, end in splits if key[end:] in expected_keys)
    max_count = max(counts.values(), default=0)
    best = [prefix for prefix, count in counts.items() if count == max_count] or [""]
    if len(best) > 1 and "state_dict." not in best:
        raise InputError(
            f"the checkpoint has these weights under both {best[0][:-1]!r} and {best[1][:-1]!r}; "
            "choose one with `within`"
        )
    prefix = best[0] if len(best) == 1 else "state_dict."
    return prefix, select_prefix(weights, prefix)


def _reshape_to_match(weights: Mapping[str, Array], model: Mapping[str, Any]) -> dict[str, Array]:
    _, weights = unwrap_state_dict(weights, model)
    if weights and not weights.keys() & model.keys():
        raise InputError(f"the state dict to match has none of the keys, such as {min(weights)!r}")
    result = {}
    for key, array in weights.items():
        if key in model:
            shape = tuple(int(dim) for dim in getattr(model[key], "shape", model[key]))
            if not _can_regroup(array.shape, shape):
                raise InputError(
                    f"{key!r} has the shape {array.shape}, which cannot be regrouped as {shape}"
                )
            result[key] = array.reshape(shape)
        elif _split_key(key)[1] != _COUNTER:
            result[key] = array
    return result


def _can_regroup(a: _Shape, b: _Shape) -> bool:
    """Whether one shape only merges axes of the other. A transposed matrix does not pass."""
    boundaries_a, boundaries_b = (
        {1, *itertools.accumulate(shape, operator.mul)} for shape in (a, b)
    )
    return math.prod(a) == math.prod(b) and (
        boundaries_a <= boundaries_b or boundaries_b <= boundaries_a
    )
