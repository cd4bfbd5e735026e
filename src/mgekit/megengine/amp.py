"""`megengine.amp`: automatic mixed precision, and the scaling of gradients that it needs."""

import contextlib
import copy
import sys
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any, Self

from mgekit.megengine import functional as F
from mgekit.megengine.autodiff import GradManager, to_tensor_list
from mgekit.megengine.lazy.dtype_rules import to_dtype
from mgekit.megengine.lazy.lazy_tensor import state
from mgekit.megengine.optimizer.clip_grad import get_gradients
from mgekit.megengine.optimizer.optimizer import create_variable
from mgekit.megengine.tensor import Tensor


class _AmpModule(ModuleType):
    """`amp.enabled = True` is the global form of `autocast`."""

    low_prec_dtype, high_prec_dtype = "float16", "float32"

    @property
    def enabled(self) -> bool:
        return state.autocast_dtypes is not None

    @enabled.setter
    def enabled(self, value: bool) -> None:
        dtypes = to_dtype(self.low_prec_dtype), to_dtype(self.high_prec_dtype)
        state.autocast_dtypes = dtypes if value else None


sys.modules[__name__].__class__ = _AmpModule


class autocast(contextlib.ContextDecorator):
    """Computes convolutions, matrix products and most element-wise functions in low precision.

    As in MegEngine, `enabled=False` does not disable an enclosing context.
    """

    def __init__(
        self,
        enabled: bool = True,
        low_prec_dtype: str = "float16",
        high_prec_dtype: str = "float32",
    ) -> None:
        self.enabled = enabled
        self.low_prec_dtype, self.high_prec_dtype = low_prec_dtype, high_prec_dtype
        self._outer_dtypes: list[Any] = []

    def __enter__(self) -> None:
        self._outer_dtypes.append(state.autocast_dtypes)
        if self.enabled:
            state.autocast_dtypes = to_dtype(self.low_prec_dtype), to_dtype(self.high_prec_dtype)

    def __exit__(self, *error: object) -> None:
        state.autocast_dtypes = self._outer_dtypes.pop()


def convert_module_format(module: Any, inplace: bool = True) -> Any:
    """Apply `convert_tensor_format` to each parameter and buffer."""
    module = module if inplace else copy.deepcopy(module)
    for tensor in module.tensors():
        convert_tensor_format(tensor)
    return module


def convert_tensor_format(x: Tensor, inplace: bool = True) -> Tensor:
    """Set the format "nhwc" if `x` has rank 4 or 5. That changes no value or shape."""
    if x.ndim in (4, 5):
        x = x if inplace else Tensor(x.numpy())
        x.format = "nhwc"
    return x


class GradScaler:
    """Scales the loss so that small gradients survive float16, and skips steps that overflow."""

    _STATE_KEYS = (
        "scale_factor", "growth_factor", "backoff_factor", "growth_interval", "_growth_tracker",
    )  # fmt: skip

    def __init__(
        self,
        init_scale: float = 2.0**4,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
    ) -> None:
        self.scale_factor, self.growth_interval = float(init_scale), growth_interval
        self.growth_factor, self.backoff_factor = float(growth_factor), float(backoff_factor)
        self._growth_tracker, self._found_non_finite = 0, False

    def backward(
        self,
        gm: GradManager,
        y: Any = None,
        dy: Any = None,
        *,
        unscale_grad: bool = True,
        update_scale: Any = "if_unscale_grad",
    ) -> None:
        """`gm.backward` with scaled `dy`, followed by `unscale` and `update` unless disabled."""
        ys, scale = to_tensor_list(y), create_variable(self.scale_factor)
        dys = [F.ones_like(y) for y in ys] if dy is None else to_tensor_list(dy)
        gm.backward(ys, [dy * scale for dy in dys])
        if unscale_grad:
            self.unscale(gm.attached_tensors())
            if update_scale:
                self.update()

    def unscale(self, grad_tensors: Iterable[Tensor]) -> Self:
        """Divide the gradients by the scale, or set them all to None if any is not finite."""
        tensors = [tensor for tensor in grad_tensors if tensor is not None]
        gradients, factor = get_gradients(tensors), create_variable(1 / self.scale_factor)
        for gradient in gradients:
            gradient._reset((gradient * factor).astype(gradient.dtype))
        if not (self.growth_interval and gradients):
            return self
        # The difference is 0 for a finite element, and NaN for any other.
        if F.stack([(x - x).sum().astype("float32") for x in gradients]).sum().item() != 0:
            self._found_non_finite = True
            for tensor in tensors:
                tensor.grad = None
        return self

    def update(self, new_scale: float | None = None) -> None:
        """Reduce the scale after an overflow, or grow it after `growth_interval` steps without."""
        if not self.growth_interval:
            return
        if new_scale is not None:
            self.scale_factor = float(new_scale)
        else:
            self._growth_tracker += 1
            if self._found_non_finite or self._growth_tracker >= self.growth_interval:
                factor = self.backoff_factor if self._found_non_finite else self.growth_factor
                self.scale_factor, self._growth_tracker = self.scale_factor * factor, 0
        self._found_non_finite = False

    def state_dict(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in self._STATE_KEYS}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update({key: state[key] for key in self._STATE_KEYS})
