"""`megengine.load` and `megengine.save`. Loading executes no code that the file refers to."""

import os
import pickle
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from mgekit.errors import FormatError, UnsupportedError
from mgekit.formats import files
from mgekit.megengine.argument_errors import require
from mgekit.megengine.device import Device, as_device


class MissingFileError(FormatError, FileNotFoundError):
    """A checkpoint or a dataset's file does not exist."""


class UnpickledObject(dict[Any, Any]):
    """The attributes of a pickled object whose class was not imported, such as a module."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(
                f"the pickled object has no attribute {name!r}. mgekit does not import the classes "
                "in a pickle, so build the model and load this object's state_dict() into it"
            )
        return self[name]

    def state_dict(self) -> dict[str, Any]:
        from mgekit.megengine.checkpoint_objects import iterate_state

        return OrderedDict(iterate_state(self))


def _create_device_map(map_location: Any) -> Callable[[Device], Any]:
    if callable(map_location):
        return lambda device: map_location(device.logical_name)
    if isinstance(map_location, str):
        target = as_device(map_location)
        return lambda _: target
    require(
        map_location is None or isinstance(map_location, dict),
        f"map_location must be a str, a dict or a function, got {map_location!r}",
    )
    targets = {str(as_device(key)): as_device(x) for key, x in (map_location or {}).items()}
    # A key without a stream matches every stream of its device.
    return lambda device: targets.get(str(device), targets.get(f"{device.split(':')[0]}:0", device))


def load(f: Any, map_location: Any = None, pickle_module: Any = pickle) -> Any:
    """Read a checkpoint from a path or a binary file.

    `map_location` is a device name, or a dict or a function that maps the stored names.
    """
    from mgekit.megengine.checkpoint_objects import read_checkpoint  # deferred to shorten start-up

    if pickle_module not in (None, pickle):
        raise UnsupportedError(
            f"pickle_module must be pickle, got {pickle_module!r}, which would execute the file's "
            "code. For a file that you trust, call its load function"
        )
    map_device = _create_device_map(map_location)
    if isinstance(f, str | os.PathLike) and not os.path.exists(f):
        raise MissingFileError(f"{files.get_display_name(f)}: no such file; check the path")
    data = files.read_bytes(f)
    with files.prefix_errors(f):
        checkpoint, byte_count = read_checkpoint(data, map_device)
    if byte_count < len(data) and hasattr(f, "seekable") and f.seekable():
        f.seek(f.tell() - len(data) + byte_count)  # the file may contain another pickle
    return checkpoint


def save(obj: Any, f: Any, pickle_module: Any = pickle, pickle_protocol: int = 4) -> None:
    """Write a pickle that MegEngine can load. If that fails, a file at `f` stays as it was."""
    from mgekit.megengine.checkpoint_objects import CheckpointPickler

    with files.atomic_write(f) as file:
        if pickle_module in (None, pickle):
            CheckpointPickler(file, pickle_protocol).dump(obj)
        else:
            pickle_module.dump(obj, file, pickle_protocol)
