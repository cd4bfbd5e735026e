"""Prevents a command from overwriting a file that it reads.

Each command runs inside `protect_inputs`. `files.read_bytes` registers every path that it reads,
and `files.atomic_write` and `files.FileTransaction` reject a registered file as their target,
under any of its names. A command itself only has to:

- call `register_inputs` for files that it reads by other means, on another thread, or only after
  its first write (the members of a directory, for example);
- call `check_outputs` before slow work, if the error should come early.
"""

import contextlib
import os
import stat
from collections.abc import Iterator
from contextvars import ContextVar

from mgekit.errors import InputError

#: The absolute path of each input by device and inode, or None outside `protect_inputs`.
_INPUTS: ContextVar[dict[tuple[int, int], str] | None] = ContextVar("inputs", default=None)


@contextlib.contextmanager
def protect_inputs() -> Iterator[None]:
    """Protect the files that are read in the block. A nested block shares the outer one's files.

    It is also a decorator: `@protect_inputs()`.
    """
    inputs = _INPUTS.get()
    token = _INPUTS.set({} if inputs is None else inputs)
    try:
        yield
    finally:
        _INPUTS.reset(token)


@contextlib.contextmanager
def suspend_registration() -> Iterator[None]:
    """Do not register the reads in the block, such as that of an old result to be replaced."""
    token = _INPUTS.set(dict(_INPUTS.get() or {}))
    try:
        yield
    finally:
        _INPUTS.reset(token)


def register_inputs(*paths: object) -> None:
    """Protect these files. An argument that is not the path of a regular file is ignored."""
    if (inputs := _INPUTS.get()) is not None:
        for path in paths:
            if identified := _identify_file(path):
                inputs.setdefault(*identified)


def allow_replacement(path: object) -> None:
    """Exempt the source of an in-place operation, which must itself keep all of the content."""
    if (inputs := _INPUTS.get()) is not None and (identified := _identify_file(path)):
        inputs.setdefault(identified[0], "")  # unless it is already an input in another role


def check_outputs(*paths: object) -> None:
    """Raise `InputError` if one of `paths` is a registered file."""
    if not (inputs := _INPUTS.get()):
        return
    for file_id, path in filter(None, map(_identify_file, paths)):
        input_path = inputs.get(file_id)
        # The inode of an input that has been deleted may belong to another file now.
        if input_path and _identify_file(input_path) == (file_id, input_path):
            alias = "" if input_path == path else f" as {input_path!r}"
            raise InputError(
                f"the output {path!r} is a file that is being read{alias}; "
                "choose another output path"
            )


def _identify_file(path: object) -> tuple[tuple[int, int], str] | None:
    """Return the device and inode of a regular file, and its absolute path."""
    if isinstance(path, str | os.PathLike):
        with contextlib.suppress(OSError, ValueError):
            if stat.S_ISREG((status := os.stat(path)).st_mode):
                return (status.st_dev, status.st_ino), os.path.abspath(os.fsdecode(path))
    return None
