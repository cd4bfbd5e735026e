"""`Sequential`."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from mgekit.megengine.module.module import Module


class Sequential(Module):
    """Calls its modules in order. They are named by index, or by the keys of a single dict."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        is_dict = len(args) == 1 and isinstance(args[0], dict)
        layers = args[0] if is_dict else {str(i): module for i, module in enumerate(args)}
        self.layer_keys = list(layers)
        for key, module in layers.items():
            setattr(self, key, module)

    @property
    def layer_values(self) -> list[Any]:
        return [getattr(self, key) for key in self.layer_keys]

    def __getitem__(self, idx: int | slice) -> Any:
        if isinstance(idx, slice):
            return type(self)(OrderedDict(zip(self.layer_keys[idx], self.layer_values[idx])))
        return getattr(self, self.layer_keys[idx])

    def __setitem__(self, idx: int, module: Module) -> None:
        setattr(self, self.layer_keys[idx], module)

    def __delitem__(self, idx: int | slice) -> None:
        for key in self.layer_keys[idx] if isinstance(idx, slice) else [self.layer_keys[idx]]:
            delattr(self, key)
        del self.layer_keys[idx]

    def __len__(self) -> int:
        return len(self.layer_keys)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.layer_values)

    def forward(self, inp: Any) -> Any:
        for layer in self.layer_values:
            inp = layer(inp)
        return inp
