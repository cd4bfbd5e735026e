"""Weight initializers. Values are generated on first read, so loading a checkpoint skips that."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mgekit.dtypes import Array
from mgekit.megengine.lazy.dtype_rules import to_array
from mgekit.megengine.random import rng
from mgekit.megengine.tensor import Tensor


def _fill_lazily(tensor: Tensor, generate_values: Callable[[tuple[int, ...]], Array]) -> None:
    shape, dtype = tuple(map(int, tensor.shape)), tensor._var.dtype
    tensor._store_value(
        functools.cache(lambda: to_array(generate_values(shape or (1,)), dtype)[0]), shape, dtype
    )


def fill_(tensor: Tensor, val: float) -> None:
    value = np.asarray(val)
    _fill_lazily(tensor, lambda shape: np.broadcast_to(value, shape))


def zeros_(tensor: Tensor) -> None:
    fill_(tensor, 0)


def ones_(tensor: Tensor) -> None:
    fill_(tensor, 1)


def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0) -> None:
    seed = rng.generate_seed()
    _fill_lazily(tensor, lambda shape: np.random.default_rng(seed).uniform(a, b, shape))


def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> None:
    seed = rng.generate_seed()
    _fill_lazily(tensor, lambda shape: np.random.default_rng(seed).normal(mean, std, shape))


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    if nonlinearity in ("linear", "sigmoid") or nonlinearity.startswith("conv"):
        return 1
    slope = 0.01 if param is None else param
    gains = {"tanh": 5 / 3, "relu": math.sqrt(2), "leaky_relu": math.sqrt(2 / (1 + slope**2))}
    if nonlinearity not in gains:
        raise ValueError(
            f"nonlinearity must be linear, sigmoid, conv*, {', '.join(gains)}, got {nonlinearity!r}"
        )
    return gains[nonlinearity]


def calculate_fan_in_and_fan_out(tensor: Any) -> tuple[float, float]:
    shape = tuple(map(int, tensor.shape))
    if len(shape) < 2:
        raise ValueError(f"tensor must have rank 2 or more to have a fan-in, got {shape}")
    # With rank 5 or more, the first axis is the group count.
    outputs, inputs, *window = shape[len(shape) >= 5 :]
    return inputs * math.prod(window), outputs * math.prod(window)


def calculate_correct_fan(tensor: Tensor, mode: str) -> float:
    if mode.lower() not in ("fan_in", "fan_out"):
        raise ValueError(f"mode must be 'fan_in' or 'fan_out', got {mode!r}")
    return calculate_fan_in_and_fan_out(tensor)[mode.lower() == "fan_out"]


def xavier_uniform_(tensor: Tensor, gain: float = 1.0) -> None:
    bound = gain * math.sqrt(6 / sum(calculate_fan_in_and_fan_out(tensor)))
    uniform_(tensor, -bound, bound)


def xavier_normal_(tensor: Tensor, gain: float = 1.0) -> None:
    normal_(tensor, 0, gain * math.sqrt(2 / sum(calculate_fan_in_and_fan_out(tensor))))


def msra_uniform_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> None:
    bound = calculate_gain(nonlinearity, a) * math.sqrt(3 / calculate_correct_fan(tensor, mode))
    uniform_(tensor, -bound, bound)


def msra_normal_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> None:
    gain = calculate_gain(nonlinearity, a)
    normal_(tensor, 0, gain / math.sqrt(calculate_correct_fan(tensor, mode)))
