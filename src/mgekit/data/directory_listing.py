"""Lists the input files of a directory, with the reason for skipping each other entry."""

import os
from collections.abc import Iterable, Mapping

from mgekit._frozen import Frozen
from mgekit.errors import FormatError
from mgekit.formats import files, images
from mgekit.formats.detection import FileFormat, detect_format
from mgekit.graph.formatting import truncate_text

_INPUT_FORMATS = (FileFormat.IMAGE, FileFormat.NPY, FileFormat.NPZ, FileFormat.TENSOR_DUMP)
#: A file with such a suffix is an input whatever its content, so that a corrupt one is a failure.
_INPUT_SUFFIXES = (".npy", ".npz", ".json", *images.FORMATS)
_MEDIA_REASONS = {
    FileFormat.VIDEO: "video",
    FileFormat.AUDIO: "audio",
    FileFormat.PDF: "PDF",
    FileFormat.DICOM: "DICOM",
    FileFormat.HDF5: "HDF5",
    FileFormat.ARCHIVE: "compressed",
    FileFormat.LFS_POINTER: "Git LFS pointer",
}
_MAX_PATHS_PER_REASON = 3


class DirectoryListing(Frozen):
    """The entries of a directory tree, as sorted relative paths."""

    files: list[str]
    #: The reason for each path that is not an input.
    skipped: dict[str, str]

    def describe_skipped(self) -> str:
        paths_by_reason: dict[str, list[str]] = {}
        for path, reason in self.skipped.items():
            paths_by_reason.setdefault(reason, []).append(truncate_text(path))
        parts = []
        for reason, paths in paths_by_reason.items():
            examples = paths[:_MAX_PATHS_PER_REASON]
            if len(paths) > len(examples):
                examples.append("...")
            parts.append(f"{len(paths):,} {reason} ({', '.join(examples)})")
        return f"Skipped: {'; '.join(parts)}."


def list_input_files(
    directory: str, excluded: Mapping[str, Iterable[object]] | None = None
) -> DirectoryListing:
    """List recursively. Follows symlinks, but skips visited directories.

    `excluded` has further paths to skip, by reason. A value that is not a path is ignored.
    """
    reasons = {
        os.path.realpath(path): reason
        for reason, paths in (excluded or {}).items()
        for path in paths
        if isinstance(path, str | os.PathLike)
    }
    excluded_names = set(map(os.path.basename, reasons))
    input_files, skipped = [], {}
    visited = {os.path.realpath(directory)}

    def skip_unreadable(error: OSError) -> None:
        skipped[os.path.relpath(error.filename, directory)] = "unreadable"

    def find_skip_reason(path: str) -> str | None:
        if os.path.basename(path).startswith("."):
            return "hidden"
        if not os.path.isdir(path):
            is_candidate = os.path.basename(path) in excluded_names  # realpath is slow
            reason = reasons.get(os.path.realpath(path)) if is_candidate else None
            return reason or _find_file_skip_reason(path)
        if (real_path := os.path.realpath(path)) in reasons:
            return reasons[real_path]
        if real_path in visited:
            return "linked twice"
        visited.add(real_path)
        return None

    for parent, subdirectories, names in os.walk(
        directory, onerror=skip_unreadable, followlinks=True
    ):
        # Visit a real directory before a symlink to it.
        subdirectories.sort(key=lambda name: (os.path.islink(os.path.join(parent, name)), name))
        for name in [*subdirectories, *sorted(names)]:
            path = os.path.join(parent, name)
            if reason := find_skip_reason(path):
                skipped[os.path.relpath(path, directory)] = reason
                if name in subdirectories:
                    subdirectories.remove(name)
            elif not os.path.isdir(path):
                input_files.append(os.path.relpath(path, directory))
    listing = DirectoryListing(sorted(input_files), skipped)
    if not input_files:
        message = (
            f"{files.get_display_name(directory)}: the directory contains no images, "
            ".npy, .npz or .json files"
        )
        raise FormatError(f"{message}. {listing.describe_skipped()}" if skipped else message)
    return listing


def _find_file_skip_reason(path: str) -> str | None:
    """Return None for an input file."""
    file_format = FileFormat.UNKNOWN
    if os.path.isfile(path) or not os.path.exists(path):  # reading a pipe may block forever
        if images.get_suffix(path) in _INPUT_SUFFIXES:
            return None
        try:
            with open(path, "rb") as file:
                file_format = detect_format(file.read(1024))
        except OSError:
            return None  # the run then reports why the file cannot be read
    if file_format in _INPUT_FORMATS:
        return None
    return _MEDIA_REASONS.get(file_format, "neither image nor array")
