"""MegEngine's loggers, which write to standard error at level INFO and above."""

import contextlib
import enum
import logging
import os
from collections.abc import Iterator
from typing import IO, Any

_DATE_FORMAT = "%d %H:%M:%S"
_loggers: list[logging.Logger] = []
_file_handlers: list[logging.Handler] = []
_level: int | str = os.environ.get("MEGENGINE_LOGGING_LEVEL", "INFO").upper()


class MegEngineLogFormatter(logging.Formatter):
    def __init__(self, fmt: str = "%(asctime)s %(message)s", *args: Any, **kwargs: Any) -> None:
        super().__init__(fmt, *args, **kwargs)


def get_logger(name: str | None = None, formatter: Any = MegEngineLogFormatter) -> logging.Logger:
    """Return the logger `name`. Unlike in MegEngine, the default is not the root logger."""
    logger = logging.getLogger(name or "megengine")
    if logger not in _loggers:
        _loggers.append(logger)
        handler = logging.StreamHandler()
        handler.setFormatter(formatter(datefmt=_DATE_FORMAT))
        logger.propagate, logger.handlers = False, [handler, *_file_handlers]
        logger.setLevel(_level)
    return logger


def set_log_file(fout: str | os.PathLike[str] | IO[str], mode: str = "a") -> None:
    """Also write to `fout`, a path or an open file, in place of any earlier one."""
    is_path = isinstance(fout, str | os.PathLike)
    handler: Any = logging.FileHandler(fout, mode) if is_path else logging.StreamHandler(fout)  # type: ignore[arg-type]
    handler.setFormatter(MegEngineLogFormatter(datefmt=_DATE_FORMAT))
    for logger in _loggers:
        logger.handlers = [*(x for x in logger.handlers if x not in _file_handlers), handler]
    for previous_handler in _file_handlers:
        previous_handler.close()
    _file_handlers[:] = [handler]


def set_log_level(level: int | str, update_existing: bool = True) -> int:
    """Set the level of new loggers, and return the previous level."""
    global _level
    previous_level, _level = _to_level_number(_level), _to_level_number(level)
    if update_existing:
        for logger in _loggers:
            logger.setLevel(level)
    return previous_level


def _to_level_number(level: int | str) -> int:
    return logging.Handler(level).level


def enable_debug_log() -> None:
    set_log_level(logging.DEBUG)


class Logger:
    """The logger of MegEngine's native library, which here is the logger "megbrain"."""

    class LogLevel(enum.IntEnum):
        Debug, Info, Warn, Error = logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR

    @staticmethod
    def set_log_level(level: int | str) -> int:
        """Set the level, and return the previous one."""
        logger = get_logger("megbrain")
        previous_level = logger.level
        logger.setLevel(level)
        return previous_level


_imperative_rt_logger, set_mgb_log_level = Logger, Logger.set_log_level


@contextlib.contextmanager
def replace_mgb_log_level(level: int | str) -> Iterator[None]:
    previous_level = set_mgb_log_level(level)
    try:
        yield
    finally:
        set_mgb_log_level(previous_level)
