"""Flat files of named arrays: safetensors, NumPy's formats, and the pickles that mgekit writes."""

import contextlib
import io
import json
import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import IO

import numpy as np

from mgekit.dtypes import Array, get_numpy_dtype
from mgekit.errors import FormatError, MgekitError, UnsupportedError
from mgekit.formats import files
from mgekit.formats.weights.entries import (
    Entry,
    ExpansionBudget,
    annotate_dtype,
    deduplicate_keys,
    get_quantized_dtype,
    parse_quantized_dtype,
    serialize_quantized_dtype,
    view_array,
)
from mgekit.formats.weights.portable_pickler import PortablePickler

_SAFETENSORS_TYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "BF16": "bfloat16",
    "BOOL": "bool",
    "C64": "complex64",
}
#: NumPy lacks these, and float32 holds them exactly.
_FLOAT8_TYPES = {
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_METADATA = "__metadata__"
#: mgekit's key in that metadata: JSON with the scale and zero point of each quantized array.
_QUANTIZED = "mgb_dtypes"
_HEADER_BYTES = 2**14  # NumPy refuses a longer header
#: Matches what a zip member name cannot contain, or what would escape the extraction directory.
_UNSAFE = re.compile(r"^/|^[A-Za-z]:(?=[/\\])|[\0\\]|(?<![^/\\])\.\.[. ]*(?=[/\\])")
#: The prefix of the comment of a renamed member. Its original name follows.
_ORIGINAL_NAME_PREFIX = b"mgekit name: "


@contextlib.contextmanager
def _translate_parse_errors(description: str) -> Iterator[None]:
    """zipfile, json and NumPy's header parser fail in many ways on bad bytes."""
    try:
        yield
    except MgekitError, MemoryError:
        raise
    except Exception as error:
        raise FormatError(f"the {description} is damaged: {str(error)[:100]!r}") from error


def read_safetensors(data: memoryview) -> Entry:
    """The library would copy every array, and has no bfloat16 for NumPy."""
    start, budget = 8 + int.from_bytes(data[:8], "little"), ExpansionBudget(len(data))
    if start > len(data):
        raise FormatError("the safetensors file is cut short; download or save it again")
    children = []
    with _translate_parse_errors("safetensors file"):
        header = json.loads(bytes(data[8:start]))
        quantized_dtypes = json.loads((header.pop(_METADATA, None) or {}).get(_QUANTIZED, "{}"))
        for name, fields in header.items():
            if fields["dtype"] in _FLOAT8_TYPES:
                import ml_dtypes

                dtype = np.dtype(getattr(ml_dtypes, _FLOAT8_TYPES[fields["dtype"]]))
            elif fields["dtype"] in _SAFETENSORS_TYPES:
                dtype = get_numpy_dtype(_SAFETENSORS_TYPES[fields["dtype"]])
            else:
                raise UnsupportedError(
                    f"{name[:80]!r} has the unsupported dtype {fields['dtype'][:20]!r}"
                )
            if name in quantized_dtypes:
                dtype = annotate_dtype(dtype, parse_quantized_dtype(quantized_dtypes[name]))
            begin, end = fields["data_offsets"]
            if not 0 <= begin <= end <= len(data) - start:
                raise FormatError(
                    f"the data of {name[:80]!r} is outside the file, which may be cut short"
                )
            budget.charge_bytes(end - begin)
            array = view_array(data[start + begin : start + end], dtype, fields["shape"])
            array = array.astype(np.float32) if fields["dtype"] in _FLOAT8_TYPES else array
            children.append(Entry(name, "array", array))
    return Entry("", "dict", children=children)


def read_npy(data: memoryview, name: str = "") -> Entry:
    with _translate_parse_errors("NumPy array"):
        head = io.BytesIO(data[:_HEADER_BYTES])
        old = np.lib.format.read_magic(head) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        shape, fortran, dtype = read(head)
    if dtype.hasobject:
        description = repr(name[:80]) if name else "the array"
        raise UnsupportedError(
            f"{description} contains Python objects, and pickled objects are never read"
        )
    if dtype.kind not in "biufc":
        return Entry(name, "array")
    return Entry(name, "array", view_array(data[head.tell() :], dtype, shape, fortran))


def read_npz(data: memoryview, extra_bytes: int = 0) -> Entry:
    """`extra_bytes` is added to the limit on the expanded size of the archive."""
    import zipfile

    budget, children = ExpansionBudget(len(data), extra_bytes), []
    with _translate_parse_errors(".npz archive"), zipfile.ZipFile(io.BytesIO(data)) as archive:
        for member in archive.infolist():
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise UnsupportedError(
                    "expected a stored or deflated member, got compression "
                    f"method {member.compress_type}"
                )
            if member.filename.endswith(".npy"):
                budget.charge_bytes(member.file_size + member.compress_size)
                with archive.open(member) as file:
                    content = memoryview(file.read(member.file_size))
                name = member.filename.removesuffix(".npy")
                if member.comment.startswith(_ORIGINAL_NAME_PREFIX):
                    name = member.comment.removeprefix(_ORIGINAL_NAME_PREFIX).decode()
                children.append(read_npy(content, name))
    return Entry("", "dict", children=children)


def _to_native_dtype(array: Array) -> Array:
    """Convert bfloat16, which NumPy lacks, to float32, which represents it exactly."""
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def write_safetensors(weights: Mapping[str, Array], file: IO[bytes]) -> None:
    import safetensors.numpy

    if _METADATA in weights:
        raise UnsupportedError(f"safetensors reserves the name {_METADATA}")
    quantized_dtypes = {
        name: serialize_quantized_dtype(dtype)
        for name, x in weights.items()
        if (dtype := get_quantized_dtype(x))
    }
    metadata = {_QUANTIZED: json.dumps(quantized_dtypes)} if quantized_dtypes else None
    try:
        content = safetensors.numpy.save(dict(weights), metadata)
    except safetensors.SafetensorError as error:
        raise UnsupportedError(f"safetensors cannot store these arrays: {error}") from None
    files.write_all(file, content)


def write_npz(weights: Mapping[str, Array], file: IO[bytes]) -> None:
    import zipfile

    # Not numpy.savez, whose own arguments conflict with the names "file" and "allow_pickle".
    renamed = [name for name in weights if _UNSAFE.search(name)]
    kept = [name for name in weights if not _UNSAFE.search(name)]  # first, so they keep their names
    safe = deduplicate_keys((_UNSAFE.sub("_", name), weights[name]) for name in kept + renamed)
    stored = dict(zip(kept + renamed, safe))
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in weights.items():
            if len(name.encode()) > 65_000:
                raise UnsupportedError(
                    f"an .npz member name has at most 65,000 bytes, got {name[:80]!r}..."
                )
            member = zipfile.ZipInfo(f"{stored[name]}.npy")
            if stored[name] != name:
                member.comment = _ORIGINAL_NAME_PREFIX + name.encode()
            array = _to_native_dtype(array)
            with archive.open(member, "w", force_zip64=True) as stream:
                np.lib.format.write_array(stream, array.view(array.dtype.str), allow_pickle=False)


def write_pickle(weights: Mapping[str, Array], file: IO[bytes]) -> None:
    PortablePickler(file, protocol=4).dump(
        OrderedDict((k, _to_native_dtype(x)) for k, x in weights.items())
    )
