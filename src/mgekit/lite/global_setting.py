"""Lite's process-wide state: decryption keys, the log level and the available devices."""

import functools
import itertools
import logging
import os
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from mgekit import ops
from mgekit.errors import MgekitError
from mgekit.formats import files
from mgekit.formats.detection import FileFormat, detect_format
from mgekit.formats.mge.package import ciphers
from mgekit.formats.mge.package.modelfile import ModelFile
from mgekit.graph.model import Model
from mgekit.lite.errors import ignore_call, make_unsupported_method, require, translate_errors
from mgekit.lite.structs import LiteDeviceType, LiteLogLevel
from mgekit.runtime.session import Session

#: `decrypt(data, key, out)` fills the uint8 array `out`. If that is None, it returns its length.
type Decryption = Callable[..., int]

_keys: dict[str, bytes] = {}
_decryptions: dict[str, Decryption] = {}


def decryption_func(func: Decryption) -> Decryption:
    """Return `func` unchanged. Lite wraps it in a C callback, which is unnecessary here."""
    return func


def set_log_level(level: int) -> None:
    """Set the level of the logger "mgekit" to `level`, a `LiteLogLevel`."""
    logging.getLogger("mgekit").setLevel(logging.DEBUG + 10 * level)


def get_log_level() -> int:
    """The level of the logger "mgekit", as a `LiteLogLevel`."""
    level = (logging.getLogger("mgekit").getEffectiveLevel() - logging.DEBUG) // 10
    return LiteLogLevel(min(max(level, 0), LiteLogLevel.ERROR))


class LiteGlobal:
    """The process-wide settings."""

    @staticmethod
    def update_decryption_key(decryption_name: str, key: Iterable[int]) -> None:
        """From now on, the method `decryption_name` uses the bytes of `key`."""
        key_bytes = bytes(list(key))
        if decryption_name not in _decryptions:
            with translate_errors():
                ciphers.validate_key(decryption_name, key_bytes)
        _keys[decryption_name] = key_bytes

    @staticmethod
    def register_decryption_and_key(
        decryption_name: str, decryption_func: Decryption, key: Iterable[int]
    ) -> None:
        """Add the method `decryption_name` for bare encrypted models.

        `decryption_func(data, key, out)` fills the uint8 array `out`, and returns the required
        length when `out` is None. It is called with the bytes of `key`.
        """
        is_registered = decryption_name in _decryptions or decryption_name in ciphers.DEFAULT_KEYS
        require(not is_registered, f"decryption_name {decryption_name!r} is already registered")
        _decryptions[decryption_name], _keys[decryption_name] = decryption_func, bytes(list(key))

    @staticmethod
    def get_device_count(device_type: int) -> int:
        """How many devices of `device_type` can be used."""
        if device_type == LiteDeviceType.LITE_CUDA:
            return next(device_id for device_id in itertools.count() if _find_cuda_error(device_id))
        return (os.cpu_count() or 1) if device_type == LiteDeviceType.LITE_CPU else 0

    @staticmethod
    def dump_persistent_cache(path: str) -> None:
        """Write an empty cache to `path`, unless the file exists."""
        if not os.path.exists(path):
            with translate_errors(), files.atomic_write(path) as file:
                file.write(bytes(4))  # the number of categories

    set_persistent_cache = staticmethod(ignore_call)
    set_tensorrt_cache = dump_tensorrt_cache = staticmethod(ignore_call)
    try_coalesce_all_free_memory = staticmethod(ignore_call)
    set_loader_lib_path = staticmethod(
        make_unsupported_method("external loaders", "it never loads native code")
    )
    register_memory_pair = clear_memory_pair = lookup_physic_ptr = staticmethod(
        make_unsupported_method("physical addresses", "pass arrays instead")
    )


def open_model_file(source: Any, method: str) -> ModelFile:
    """Open `source`, decrypting it with the registered keys. `method` is a bare model's cipher."""
    if not method and not _keys:
        return ModelFile(source)
    data = files.map_bytes(source)
    source = source if isinstance(source, str | os.PathLike) else data
    if detect_format(data) is FileFormat.PACKAGE:
        # A package names its own cipher, and a wrong key raises an error.
        for key in _keys.values():
            try:
                return ModelFile(source, key=key)
            except MgekitError:
                continue
        return ModelFile(source)
    if method in _decryptions:
        arrays = [np.frombuffer(x, np.uint8) for x in (data, _keys[method])]
        plaintext = np.zeros(_decryptions[method](*arrays, None), np.uint8)
        _decryptions[method](*arrays, plaintext)
        return ModelFile(plaintext.tobytes())
    return ModelFile(source, cipher=method or None, key=_keys.get(method))


@functools.cache
def _find_cuda_error(device_id: int) -> str | None:
    """Return why GPU `device_id` is unusable, or None. Only a run tests the whole CUDA stack."""
    try:
        session = Session(Model(-ops.input("x", "float32", (1,))), device=f"cuda:{device_id}")
        session.run({"x": np.zeros(1, np.float32)})
    except MgekitError as error:
        return str(error)
    return "the CUDA back end failed to run a test model" if session.fallbacks else None


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(f"mgekit.lite: {message}", stacklevel=2)


def select_device(device_type: int, device_id: int) -> str:
    """Return the `device` for a `Session`: the requested one if it is usable, otherwise the CPU."""
    requested_type = LiteDeviceType(device_type)
    if requested_type is LiteDeviceType.LITE_CUDA:
        if (cuda_error := _find_cuda_error(max(device_id, 0))) is None:
            return f"cuda:{max(device_id, 0)}"
        _warn_once(f"using the CPU, since CUDA is not available ({cuda_error})")
    elif requested_type not in (LiteDeviceType.LITE_CPU, LiteDeviceType.LITE_DEVICE_DEFAULT):
        _warn_once(f"using the CPU, since {requested_type.name} is not supported")
    return "cpu"
