"""Reading files, and replacing them atomically."""

import contextlib
import errno
import io
import os
import stat
from collections.abc import Iterator
from contextvars import ContextVar
from typing import IO, Any, Self

import numpy as np

from mgekit.errors import FormatError, InputError, MgekitError
from mgekit.formats import input_protection
from mgekit.formats.mapped import MappedFile, wait_for_next_timestamp

type Path = str | os.PathLike[str]
type Source = Path | bytes | bytearray | memoryview | IO[bytes]
type Target = Path | IO[bytes]

#: A smaller file is read whole: that is as quick, and holds no file descriptor.
MAP_FROM_BYTES = 2**24
#: From this size, NumPy asks for large pages, which fill sooner than those of `bytes`.
_LARGE_PAGES_FROM_BYTES = 2**22
#: The errors of a write. Any other error inside `atomic_write` is not attributed to the target.
_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EROFS, errno.ESPIPE)
_OPEN_FILES = "/proc/self/fd"
_group: ContextVar[FileTransaction | None] = ContextVar("group", default=None)


def get_display_name(source: Any) -> str:
    """The name of a source or a target for use in a message."""
    if isinstance(source, str | os.PathLike):
        name = os.fsdecode(source)
    else:
        name = getattr(source, "name", "")
    if not isinstance(name, str) or not name:
        return "the data"
    return name if name.isprintable() else repr(name)


def is_utf8_path(path: str) -> bool:
    """Whether a library that accepts a path only as a UTF-8 string can open `path`."""
    return path.encode(errors="replace").decode() == path


@contextlib.contextmanager
def prefix_errors(source: Any) -> Iterator[None]:
    """Prefix the message of any `MgekitError` with the name of the file."""
    try:
        yield
    except MgekitError as error:
        prefix = f"{get_display_name(source)}: "
        if not str(error).startswith(prefix):
            error.args = (f"{prefix}{error}",)
        raise


def read_bytes(source: Source) -> memoryview:
    """A read-only copy of the bytes of a path, a buffer or a binary file."""
    return _read_source(source, allows_mapping=False)


def map_bytes(source: Source) -> memoryview:
    """`read_bytes`, but a large file is mapped. Retain a part only through `mapped.detach_view`."""
    return _read_source(source, allows_mapping=True)


def _read_source(source: Source, allows_mapping: bool) -> memoryview:
    if isinstance(source, bytes | bytearray | memoryview):
        return memoryview(bytes(source))  # weights are views, so they must not change later
    with prefix_errors(source):
        try:
            if isinstance(source, str | os.PathLike):
                return _read_path(os.fsdecode(source), allows_mapping)
            if not hasattr(source, "read"):
                type_name = type(source).__name__
                raise InputError(f"expected a path, bytes or a binary file, not {type_name}")
            if not isinstance(source.read(0), bytes):
                raise InputError("the file is open as text; open it with mode 'rb'")
            return memoryview(source.read())
        except FileNotFoundError:
            raise FormatError("no such file; check the path") from None
        except (OSError, ValueError) as error:
            raise FormatError(f"cannot read the file: {_get_error_reason(error)}") from None
        except MemoryError:
            raise FormatError("cannot read the file: out of memory") from None


def _read_path(path: str, allows_mapping: bool) -> memoryview:
    mode = os.stat(path).st_mode
    if stat.S_ISDIR(mode):
        raise FormatError("the path is a directory, expected a model file")
    if stat.S_ISCHR(mode) or stat.S_ISBLK(mode):  # reading it may never terminate
        raise FormatError("the path is a device, expected a regular file")
    input_protection.register_inputs(path)
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        # Windows cannot replace a file while it is mapped, and saving over it must work.
        is_mappable = allows_mapping and os.name != "nt" and status.st_size >= MAP_FROM_BYTES
        if is_mappable and wait_for_next_timestamp(status):
            with contextlib.suppress(OSError, ValueError):  # some file systems cannot map
                return memoryview(MappedFile(file, path, status))
        if status.st_size < _LARGE_PAGES_FROM_BYTES:
            return memoryview(file.read())
        data = np.empty(status.st_size, np.uint8)
        data = data[: file.readinto(data.data)]
        data.flags.writeable = False
        return data.data


@contextlib.contextmanager
def atomic_write(target: Target, named: bool = True) -> Iterator[IO[bytes]]:
    """Open a binary file that replaces `target` only if the block exits without an exception.

    This is a `FileTransaction` of one file, or a part of that of an enclosing `group_writes`.
    """
    with contextlib.ExitStack() as stack:
        transaction = _group.get() or stack.enter_context(FileTransaction())
        yield stack.enter_context(transaction.open_file(target, named))


@contextlib.contextmanager
def group_writes() -> Iterator[None]:
    """Make every `atomic_write` in the block a part of one `FileTransaction`."""
    with FileTransaction() as transaction:
        token = _group.set(transaction)
        try:
            yield
        finally:
            _group.reset(token)


class FileTransaction:
    """Replaces several files together when its block exits, or none of them after an exception.

        with FileTransaction() as transaction:
            for path, content in results.items():
                with transaction.open_file(path) as file:
                    file.write(content)

    Every file is on disk before the first is renamed, and a failed rename restores the files
    before it. They are renamed in the order of opening, so open last the one that refers to others.
    """

    def __init__(self) -> None:
        self._staged: dict[str, _StagedFile] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None:
                self._commit_files()
        finally:
            for staged in self._staged.values():
                staged.remove_temporaries()

    @contextlib.contextmanager
    def open_file(self, target: Target, named: bool = True) -> Iterator[IO[bytes]]:
        """Open the replacement for `target`, which is flushed to disk when this block exits.

        A `named` file is in the target's directory, and can be opened by its `name` until the
        transaction ends. An unnamed one leaves no file if the process is killed, where the system
        supports that. A target that cannot be replaced (an open file, a pipe, a device) is written
        directly. A target that `input_protection` has registered is rejected.
        """
        with _attribute_errors(target), self._open_target(target, named) as file:
            try:
                yield file
            except OSError as error:
                is_write_error = error.filename is None and error.errno in _WRITE_ERRORS
                if is_write_error or isinstance(error, io.UnsupportedOperation):
                    raise
                raise _UnrelatedError(error) from None

    def _open_target(
        self, target: Target, named: bool
    ) -> contextlib.AbstractContextManager[IO[bytes]]:
        if not isinstance(target, str | os.PathLike):
            return contextlib.nullcontext(_validate_writable(target))
        if os.path.isdir(target):
            raise MgekitError(
                f"{get_display_name(target)}: the target is a directory, expected a file path"
            )
        if os.path.exists(target) and not os.path.isfile(target):
            return open(target, "wb")
        input_protection.check_outputs(target)
        staged = _StagedFile(target)
        if self._staged.setdefault(os.path.normcase(staged.path), staged) is not staged:
            raise InputError(
                f"{get_display_name(target)}: two outputs have this path; choose one for each"
            )
        return staged.open_temporary(named)

    def _commit_files(self) -> None:
        staged_files = [staged for staged in self._staged.values() if staged.is_complete]
        # An input may have been read since its path was opened as a target.
        input_protection.check_outputs(*(staged.target for staged in staged_files))
        with contextlib.ExitStack() as rollback:
            for staged in staged_files:
                with _attribute_errors(staged.target):
                    if len(staged_files) > 1:
                        rollback.callback(staged.restore_backup)
                        staged.create_backup()
                    os.replace(staged.temporary_path, staged.path)
            rollback.pop_all()


class _StagedFile:
    """The temporary file that will replace `target`, and the backup of the old one."""

    def __init__(self, target: Path) -> None:
        self.target = target
        self.path = os.path.realpath(target)  # a link keeps pointing at it
        directory, name = os.path.split(self.path)
        prefix = os.path.join(directory, f".{name[:40]}.{os.urandom(6).hex()}")
        self.temporary_path, self._backup_path = f"{prefix}.tmp", f"{prefix}.old"
        self._keeps_backup = self.is_complete = False

    @contextlib.contextmanager
    def open_temporary(self, named: bool) -> Iterator[IO[bytes]]:
        directory = os.path.dirname(self.path)
        if not os.path.isdir(directory):
            raise OSError("the parent directory does not exist")
        exists = os.path.exists(self.path)
        if exists and not os.access(self.path, os.W_OK):
            raise OSError("the target is read-only")
        unnamed_file = None if named else _open_unnamed_file(directory)
        with unnamed_file or open(self.temporary_path, "x+b") as file:
            if exists:
                mode = stat.S_IMODE(os.stat(self.path).st_mode)
                with contextlib.suppress(PermissionError):  # a file system without modes
                    os.chmod(file.fileno() if unnamed_file else self.temporary_path, mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if unnamed_file:
                # Only with a src_dir_fd, which an absolute path ignores, is the link followed.
                link = f"{_OPEN_FILES}/{file.fileno()}"
                os.link(link, self.temporary_path, src_dir_fd=file.fileno())
        self.is_complete = True

    def create_backup(self) -> None:
        if os.path.exists(self.path):
            try:
                os.link(self.path, self._backup_path)
            except OSError:  # a file system without hard links
                os.rename(self.path, self._backup_path)

    def restore_backup(self) -> None:
        self._keeps_backup = True  # if the rename fails, it is the only copy of the old file
        with contextlib.suppress(OSError):
            if os.path.exists(self._backup_path):
                os.replace(self._backup_path, self.path)
            elif not os.path.exists(self.temporary_path):  # it was renamed to a new path
                os.unlink(self.path)
            self._keeps_backup = False

    def remove_temporaries(self) -> None:
        for path in (self.temporary_path, *([] if self._keeps_backup else [self._backup_path])):
            with contextlib.suppress(OSError):
                os.unlink(path)


class _UnrelatedError(Exception):
    """Carries an `OSError` of the caller's block past `_attribute_errors`."""


@contextlib.contextmanager
def _attribute_errors(target: Target) -> Iterator[None]:
    """Convert an `OSError` to an `MgekitError` that names `target`."""
    try:
        yield
    except _UnrelatedError as error:
        raise error.args[0] from error.args[0].__cause__
    except BrokenPipeError:  # the reader has exited, which the command line handles silently
        raise
    except OSError as error:
        raise MgekitError(
            f"{get_display_name(target)}: cannot write the file: {_get_error_reason(error)}"
        ) from error


def _validate_writable(file: IO[bytes]) -> IO[bytes]:
    try:
        file.write(b"")
    except AttributeError, TypeError, ValueError:
        type_name = type(file).__name__
        raise InputError(
            f"expected a path or a file open with mode 'wb', not {type_name}"
        ) from None
    return file


def _open_unnamed_file(directory: str) -> IO[bytes] | None:
    """Only Linux has such files, and not on every file system."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir(_OPEN_FILES):
        with contextlib.suppress(OSError):  # the fallback to a named file reports any other cause
            return open(os.open(directory, os.O_TMPFILE | os.O_RDWR, 0o666), "r+b")
    return None


def _get_error_reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def write_all(file: IO[bytes], data: Any) -> None:
    """Write all of `data`, since an unbuffered file may accept only a part in each call."""
    view = memoryview(data)
    while view:
        written = file.write(view)
        view = view[len(view) if written is None else written :]
