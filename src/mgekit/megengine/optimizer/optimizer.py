"""`Optimizer`, which manages parameter groups and their state."""

import abc
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from mgekit.graph.tensor import Tensor as Stored
from mgekit.megengine.lazy import eager
from mgekit.megengine.lazy.dtype_rules import to_array
from mgekit.megengine.lazy.lazy_tensor import materialize_if_idle
from mgekit.megengine.tensor import Parameter, Tensor, wrap_var

#: The default of an option that every parameter group must set.
required = object()


def create_variable(value: Any, dtype: Any = None) -> Tensor:
    """Return a tensor that is an input of the compiled step, so that it can change at no cost."""
    if isinstance(value, Tensor):
        return value.detach()
    array, tensor_dtype = to_array(value, dtype)
    stored = Stored(tensor_dtype, array.shape or (1,), np.atleast_1d(array))
    return wrap_var(eager.create_hidden_leaf(stored), scalar=not array.ndim)


def _create_state_tensor(value: Any) -> Tensor:
    tensor = create_variable(value)
    tensor._is_weight = True  # so that a step that fails leaves it unchanged
    return tensor


class Optimizer(metaclass=abc.ABCMeta):
    """The base of optimizers. A subclass defines `_create_state` and `_updates` for one group."""

    def __init__(self, params: Any, defaults: dict[str, Any]) -> None:
        self._state: dict[Tensor, dict[str, Tensor]] = {}
        self._defaults = defaults
        self.param_groups: list[dict[str, Any]] = []
        if not isinstance(params, Iterable):
            raise TypeError(
                f"params must be Parameters or dicts of options, got {type(params).__name__}"
            )
        entries: Any = [params] if isinstance(params, Tensor | dict) else list(params)
        if not entries:
            raise ValueError("params must contain at least one Parameter, got none")
        has_groups = all(isinstance(entry, dict) for entry in entries)
        for group in entries if has_groups else [{"params": entries}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add the parameters in `param_group["params"]`. Its other keys override the defaults."""
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, got {type(param_group).__name__}")
        params = param_group["params"]
        params = param_group["params"] = [params] if isinstance(params, Tensor) else list(params)
        for param in params:
            if not isinstance(param, Parameter):
                raise TypeError(f"params must contain only Parameters, got {type(param).__name__}")
        if not set(map(id, self._get_params())).isdisjoint(map(id, params)):
            raise ValueError("params contains a Parameter that is already in another group")
        for name, default in self._defaults.items():
            if param_group.setdefault(name, default) is required:
                raise ValueError(f"param_group must set {name!r}, which has no default")
        self.param_groups.append(param_group)
        self._create_state(param_group)

    def _add_state(self, param: Tensor, state_name: str, initializer: Any = None) -> None:
        value = np.zeros(param._tuple_shape, np.float32) if initializer is None else initializer
        self._state.setdefault(param, {})[state_name] = _create_state_tensor(value)

    @abc.abstractmethod
    def _create_state(self, param_group: dict[str, Any]) -> None:
        """Call `_add_state` for the parameters of a new group."""

    @abc.abstractmethod
    def _updates(self, param_group: dict[str, Any]) -> None:
        """Update the parameters of a group, and their state."""

    def _get_params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def step(self) -> Self:
        """Update each parameter that has a gradient."""
        for group in self.param_groups:
            self._updates(group)
        return self

    def clear_grad(self) -> None:
        """Set the gradient of each parameter to None."""
        for param in self._get_params():
            param.grad = None
        materialize_if_idle()  # the gradients are now intermediate values of the step's graph

    def zero_grad(self) -> None:
        """Fill each existing gradient with zeros."""
        for param in self._get_params():
            if param.grad is not None:
                param.grad.reset_zero()

    def state_dict(self, keep_var: bool = False) -> dict[str, Any]:
        """Return the options and the state. An index stands for each parameter."""
        indices = {param: index for index, param in enumerate(dict.fromkeys(self._get_params()))}
        groups = [
            {key: value for key, value in group.items() if key != "params"}
            | {"params": [indices[param] for param in group["params"]]}
            for group in self.param_groups
        ]
        state = {
            indices[param]: {key: x if keep_var else x.numpy() for key, x in values.items()}
            for param, values in self._state.items()
        }
        return {"param_groups": groups, "state": state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore a result of `state_dict`. If it does not match, nothing is changed."""
        saved_groups = state["param_groups"]
        _check_equal("group count", len(saved_groups), len(self.param_groups))
        new_state = {}
        for group, saved_group in zip(self.param_groups, saved_groups):
            _check_equal("option names", sorted(saved_group), sorted(group))
            _check_equal("parameter count", len(saved_group["params"]), len(group["params"]))
            for param, index in zip(group["params"], saved_group["params"]):
                values = {
                    k: _create_state_tensor(x) for k, x in state["state"].get(index, {}).items()
                }
                for key, current in self._state.get(param, {}).items():
                    shape = values[key]._tuple_shape if key in values else None
                    size = current._element_count
                    if shape is None or values[key]._element_count != size or size > 1:
                        _check_equal(
                            f"shape of {key} of parameter {index}", shape, current._tuple_shape
                        )
                if values:
                    new_state[param] = values
        _check_equal("count of parameters with state", len(state["state"]), len(new_state))
        self._state = new_state
        for group, saved_group in zip(self.param_groups, saved_groups):
            group.update(saved_group, params=group["params"])


def _check_equal(description: str, actual: Any, expected: Any) -> None:
    if actual != expected:
        raise ValueError(
            f"state does not match the optimizer: its {description} must be {expected}, "
            f"got {actual}"
        )
