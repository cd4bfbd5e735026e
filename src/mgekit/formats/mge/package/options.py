"""The runtime options in the JSON of a Lite package."""

from typing import NamedTuple

from mgekit.errors import FormatError
from mgekit.formats.mge.package.modelfile import ModelFile


class PackageOptions(NamedTuple):
    threads: int | None
    #: The shape of each input, by name.
    shapes: dict[str, list[int]]


def parse_package_options(file: ModelFile | None) -> PackageOptions:
    """Like Lite, this ignores an info that is not marked as valid."""
    info = file.package.info if file and file.package else None
    if not info or not info.get("valid"):
        return PackageOptions(None, {})
    try:
        threads = int(info.get("device", {}).get("number_threads", 0))
        shapes = {
            str(io["name"]): [int(dim) for _, dim in sorted(io["shape"].items())]
            for io in info.get("IO", {}).get("inputs", [])
            if io.get("shape")
        }
    except AttributeError, KeyError, OverflowError, TypeError, ValueError:
        raise FormatError("the package's info has a damaged 'device' or 'IO' section") from None
    return PackageOptions(threads if threads > 0 else None, shapes)
