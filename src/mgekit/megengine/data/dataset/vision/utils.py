"""Locates and extracts the files of a dataset."""

import contextlib
import os
import tarfile
import tempfile
import zlib
from collections.abc import Iterator
from typing import Any

from mgekit.errors import FormatError
from mgekit.megengine.serialization import MissingFileError

IMG_EXT = (".bmp", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")


def is_img(filename: str) -> bool:
    return filename.lower().endswith(IMG_EXT)


def resolve_root(root: Any, dataset: object) -> str:
    """Return `root`, or the directory of `dataset` in MegEngine's cache if it is None."""
    cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    default_root = os.path.join(cache, "megengine", type(dataset).__name__)
    return os.path.expanduser(default_root if root is None else root)


def require_path(path: Any, description: str) -> str:
    """Return `path` if it exists. Otherwise the error says to put `description` there."""
    if not os.path.exists(path):
        raise MissingFileError(
            f"{path} does not exist, and mgekit downloads nothing; put {description} at that path"
        )
    return os.fspath(path)


def extract_archive(path: str, output_directory: str) -> None:
    """Extract a tar file. A member that would be written outside the directory is an error."""
    try:
        with tarfile.open(path) as archive:
            archive.extractall(output_directory, filter="data")
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise FormatError(f"{path}: cannot extract the archive: {error}") from None


@contextlib.contextmanager
def stage_directory(path: str) -> Iterator[str]:
    """Yield a temporary path that becomes `path` on success, so no dataset is ever partial."""
    parent, name = os.path.split(path)
    with tempfile.TemporaryDirectory(dir=parent or ".", prefix=f".{name}.") as temporary:
        yield (staged_path := os.path.join(temporary, name))
        try:
            os.rename(staged_path, path)
        except OSError:
            if not os.path.isdir(path):  # otherwise another rank finished first
                raise


def extract_directory(archive_path: str, path: str) -> None:
    """Create the directory `path` from the top-level directory of that name in an archive."""
    with stage_directory(path) as staged_path:
        extract_archive(archive_path, os.path.dirname(staged_path))
        if not os.path.isdir(staged_path):
            name = os.path.basename(path)
            raise FormatError(f"{archive_path}: the archive must contain the directory {name}")
