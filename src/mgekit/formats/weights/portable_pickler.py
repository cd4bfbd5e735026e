"""Writes pickles that MegEngine's environment, which has NumPy 1, can load."""

import pickle
from collections.abc import Mapping
from typing import IO, Any

import numpy as np


class PortablePickler(pickle._Pickler):
    """Only the pure-Python pickler can write a global under a name other than its own.

    Args:
        file: The binary file to write.
        protocol: The pickle protocol.
        module_names: Maps a class to the module that the pickle must name for it.
    """

    def __init__(
        self, file: IO[bytes], protocol: int, module_names: Mapping[type, str] | None = None
    ) -> None:
        super().__init__(file, protocol)
        self._module_names = module_names or {}

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is np.ndarray:
            return np.ndarray, ((0,),), obj.__reduce__()[2]  # NumPy 1 and 2 both have this name
        return NotImplemented

    def save_global(self, obj: Any, name: str | None = None) -> None:
        module_name = getattr(obj, "__module__", None) or ""
        if isinstance(obj, type) and obj in self._module_names:
            module_name = self._module_names[obj]
        elif module_name.startswith("numpy._core."):
            module_name = module_name.replace("._core.", ".core.")
        elif obj is np.bool_:
            name = "bool_"
        else:
            super().save_global(obj, name)  # type: ignore[misc]
            return
        self.write(pickle.GLOBAL + f"{module_name}\n{name or obj.__name__}\n".encode())  # type: ignore[attr-defined]
        self.memoize(obj)  # type: ignore[attr-defined]
