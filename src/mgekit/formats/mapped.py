"""Memory-mapped model files, which are cheap to load but can be modified by any process.

A view of such a file never reaches the user. A weight is copied when it is first read, except
inside `borrow_views`, whose caller checks the file after each use of the views.
"""

import contextlib
import mmap
import os
import time
import weakref
from collections.abc import Collection, Iterator
from contextvars import ContextVar
from typing import IO, Any, Self

import numpy as np
from numpy.lib.array_utils import byte_bounds

from mgekit.dtypes import Array
from mgekit.errors import FormatError
from mgekit.graph.model import Model
from mgekit.graph.rewrite import walk_operators
from mgekit.operators.core.external import Payload

#: The kernel's longest clock tick. Two writes within one tick can have the same timestamps.
_CLOCK_RESOLUTION_NS = 10_000_000
#: The same for a file system that stores whole seconds, or even seconds as FAT does.
_COARSE_RESOLUTION_NS = 2_000_000_000
_DIGEST_CHUNK_BYTES = 2**22
#: A smaller value is always copied, since inference and its cache may retain it.
_MIN_BORROWED_BYTES = 2**12
_OPEN_FILES: weakref.WeakSet[MappedFile] = weakref.WeakSet()
#: The files of the innermost `borrow_views`, or None outside it.
_borrowed_files: ContextVar[Collection[MappedFile] | None] = ContextVar("borrowed", default=None)


def wait_for_next_timestamp(status: os.stat_result) -> bool:
    """Wait until a write would change the timestamps in `status`. False if that takes too long."""
    age_ns = abs(time.time_ns() - status.st_ctime_ns)
    if status.st_ctime_ns % 10**9 == 0:
        return age_ns >= _COARSE_RESOLUTION_NS
    if age_ns < _CLOCK_RESOLUTION_NS:
        time.sleep((_CLOCK_RESOLUTION_NS - age_ns) / 1e9)
    return True


class MappedFile(mmap.mmap):
    def __new__(cls, file: IO[bytes], path: str, status: os.stat_result) -> Self:
        size = status.st_size
        return super().__new__(cls, file.fileno(), size, access=mmap.ACCESS_READ, trackfd=False)

    def __init__(self, file: IO[bytes], path: str, status: os.stat_result) -> None:
        self.path, self._status = os.path.realpath(path), status
        self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self.address = _get_address(self)
        self._digest: int | None = None
        _OPEN_FILES.add(self)

    def check(self) -> None:
        """Raise `FormatError` unless the mapped bytes are known to be those that were loaded."""
        old, new = self._status, os.fstat(self._descriptor)
        is_same_write = (new.st_size, new.st_mtime_ns) == (old.st_size, old.st_mtime_ns)
        if is_same_write and new.st_ctime_ns == old.st_ctime_ns:
            return
        if self._digest is not None:
            # Touching a page past the end of a file that has shrunk would kill the process.
            is_intact = new.st_size >= len(self) and self._compute_digest() == self._digest
        else:
            # A writer can restore the mtime, so a new ctime needs another visible cause.
            attributes = [(x.st_nlink, x.st_mode, x.st_uid, x.st_gid) for x in (old, new)]
            is_intact = is_same_write and (attributes[0] != attributes[1] or not self.is_at_path())
        if not is_intact:
            raise FormatError(
                f"{self.path!r} was overwritten or modified after a model was loaded from it; load "
                "it again, and next time replace it by renaming another file over it"
            )
        self._status = new

    def is_at_path(self) -> bool:
        """Whether `path` still refers to this file. Renaming or deleting it keeps its contents."""
        try:
            return os.path.samestat(os.stat(self.path), self._status)
        except OSError:
            return False

    def record_digest(self) -> None:
        """Let `check` accept new timestamps from now on, provided that the bytes are the same."""
        if self._digest is None:
            self.check()
            digest = self._compute_digest()
            self.check()
            self._digest = digest

    def _compute_digest(self) -> int:
        import xxhash

        digest, view = xxhash.xxh3_64(), memoryview(self)
        for start in range(0, len(self), _DIGEST_CHUNK_BYTES):
            digest.update(view[start : start + _DIGEST_CHUNK_BYTES])
            self.madvise(mmap.MADV_DONTNEED, start, _DIGEST_CHUNK_BYTES)
        return digest.intdigest()

    def get_offset(self, view: memoryview | Array) -> int:
        return _get_address(view) - self.address

    def copy_view(self, view: memoryview) -> memoryview:
        """Return a read-only copy. It is read by system calls, which truncation cannot crash."""
        copy, offset, position = np.empty(len(view), np.uint8), self.get_offset(view), 0
        while position < len(copy) and (
            size := os.preadv(self._descriptor, [copy[position:].data], offset + position)
        ):
            position += size
        self.check()
        copy.flags.writeable = False
        return copy.data


def _get_address(buffer: Any) -> int:
    array = buffer if isinstance(buffer, np.ndarray) else np.frombuffer(buffer, np.uint8)
    return array.ctypes.data


@contextlib.contextmanager
def borrow_views(files: Collection[MappedFile]) -> Iterator[None]:
    """Read weights without copying them, and check `files` before and after the block.

    An array that is read in the block may be used only in another such block.
    """
    for file in files:
        file.check()
    token = _borrowed_files.set(files)
    try:
        yield
    finally:
        _borrowed_files.reset(token)
        for file in files:  # a change may also be the cause of the block's exception
            file.check()


def detach_view(data: memoryview) -> memoryview:
    """Return `data`, or a private copy if it views a mapped file."""
    return data.obj.copy_view(data) if isinstance(data.obj, MappedFile) else data


def is_borrowed(data: memoryview) -> bool:
    """Whether `data` views a mapped file, and `borrow_views` allows its use without a copy."""
    is_large_view = isinstance(data.obj, MappedFile) and len(data) >= _MIN_BORROWED_BYTES
    return is_large_view and _borrowed_files.get() is not None


def _find_mapped_file(data: Any) -> MappedFile | None:
    while isinstance(data, np.ndarray | memoryview):
        data = data.base if isinstance(data, np.ndarray) else data.obj
    return data if isinstance(data, MappedFile) else None


def locate_array(array: Array) -> tuple[MappedFile, int] | None:
    """The mapped file and offset of an array's bytes, if the file can still be opened by path."""
    file = _find_mapped_file(array)
    if file is None or not array.flags.c_contiguous or not file.is_at_path():
        return None
    return file, file.get_offset(array)


def drop_pages(array: Array) -> None:
    """Release the array's resident pages, if it views a mapped file. They are read on demand."""
    if (file := _find_mapped_file(array)) is not None:
        low, high = (bound - file.address for bound in byte_bounds(array))
        start = low - low % mmap.PAGESIZE
        file.madvise(mmap.MADV_DONTNEED, start, high - start)


def drop_borrowed_pages() -> None:
    """Release the resident pages of the files of the enclosing `borrow_views`."""
    for file in _borrowed_files.get() or ():
        file.madvise(mmap.MADV_DONTNEED)


def check_view(data: memoryview) -> None:
    """Raise `FormatError` if `data` views a mapped file that has been overwritten."""
    if isinstance(data.obj, MappedFile):
        data.obj.check()


def check_files(model: Model) -> set[MappedFile]:
    """Check and return the mapped files that contain the model's values."""
    files: set[MappedFile] = set()
    if not _OPEN_FILES:
        return files
    for op in walk_operators(model.operators):
        for tensor in op.data.tensors if isinstance(op.data, Payload) else op.tensors:
            source = tensor.source
            # A value that is read on demand keeps its bytes as `data`.
            if file := _find_mapped_file(
                getattr(source, "data", None) if callable(source) else source
            ):
                files.add(file)
    for file in files:
        file.check()
    return files
