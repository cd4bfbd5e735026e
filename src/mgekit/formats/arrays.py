"""Arrays in .npy and .npz files, in load_and_run's JSON, and in inline literals."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from mgekit import limits
from mgekit.dtypes import Array
from mgekit.errors import FormatError, InputError
from mgekit.formats import files
from mgekit.formats.detection import FileFormat, create_wrong_format_error, detect_format

_JSON_TYPES = {"float": "float32", "int": "int32"}
_ADVICE = "expected an .npy, .npz or .json file, or an image"


def read_text(path: str) -> str:
    """Read UTF-8, UTF-16 or UTF-32. Guessing a code page would silently misread short files."""
    data = bytes(files.read_bytes(path))
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeError:
        raise FormatError(
            f"{files.get_display_name(path)}: the file is not Unicode; save it as UTF-8"
        ) from None


def read_arrays(data: memoryview) -> Array | dict[str, Array]:
    """The one array of an .npy file or a tensor dump, or the named arrays of another file."""
    from mgekit.formats.weights import archives, tensor_dump
    from mgekit.formats.weights.entries import to_native_byte_order

    def copy_array(array: Array | None) -> Array:
        if array is None:
            raise FormatError("an array has a string or record dtype, expected a numeric one")
        return np.array(
            to_native_byte_order(array)
        )  # a view would change if the file were overwritten

    match file_format := detect_format(data):
        case FileFormat.NPY:
            return copy_array(archives.read_npy(data).array)
        case FileFormat.TENSOR_DUMP:
            return copy_array(tensor_dump.read_tensor_dump(data).children[0].array)
        case FileFormat.NPZ:  # a constant input compresses far better than weights do
            root = archives.read_npz(data, limits.TENSOR_BYTES.value)
        case FileFormat.SAFETENSORS:
            root = archives.read_safetensors(data)
        case FileFormat.TEXT | FileFormat.UNKNOWN:
            return _parse_json_arrays(bytes(data))
        case FileFormat.VIDEO:
            raise create_wrong_format_error(file_format, "an array or an image")
        case _:
            raise FormatError(f"this is {file_format.value}; {_ADVICE}")
    return {name: copy_array(array) for name, array in root.iter_arrays()}


def _parse_json_arrays(text: bytes) -> dict[str, Array]:
    try:
        entries = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"this is not valid JSON ({error}); {_ADVICE}") from None
    expected_form = (
        'expected JSON like {"data": {"shape": [1, 2], "type": "float32", "raw": [0.5, 1]}}'
    )
    if not isinstance(entries, dict):
        raise FormatError(expected_form)
    arrays = {}
    for name, entry in entries.items():
        if not isinstance(entry, dict) or not entry.keys() >= {"shape", "type", "raw"}:
            raise FormatError(f"{name!r} lacks its shape, type or raw; {expected_form}")
        try:
            arrays[name] = _build_typed_array(entry["raw"], entry["type"], entry["shape"])
        except (TypeError, ValueError, OverflowError) as error:
            raise FormatError(f"{name!r}: {error}") from None
    return arrays


def _build_typed_array(raw: Any, type_name: Any, shape: Any) -> Array:
    dtype = np.dtype(_JSON_TYPES.get(type_name, str(type_name)))
    values, dims = _to_numeric_array(raw), _to_numeric_array(shape).ravel().tolist()
    if dtype.kind not in "biuf":
        raise ValueError(f"{type_name!r} is not a numeric dtype")
    if any(dim < 0 or dim != int(dim) for dim in dims) or math.prod(dims) != values.size:
        raise ValueError(f"{values.size} values do not fill the shape {dims}")
    with np.errstate(all="ignore"):
        array = values.astype(dtype)
    if dtype.kind != "f" and not np.array_equal(array, values):
        raise ValueError(f"raw has values that {dtype} cannot represent")
    return array.reshape([int(dim) for dim in dims])


def _to_numeric_array(nested: Any) -> Array:
    array = np.array(nested)
    if array.dtype.kind not in "biuf":
        raise ValueError("expected only numbers, with no quotes or null")
    return array


def parse_numbers(text: str) -> Array:
    """Parse `[[1, 2], [3, 4]]`. The outer brackets are optional, as in load_and_run."""
    try:
        nested = json.loads(f"[{text}]")
        return _to_numeric_array(nested[0] if len(nested) == 1 else nested)
    except ValueError, RecursionError:
        raise InputError(f"{text!r} is not an array of numbers, such as [[1,2],[3,4]]") from None


def write_npy(path: str, array: Array) -> None:
    with files.atomic_write(path) as file:
        # NumPy would store bfloat16 as raw bytes.
        np.save(file, array.astype(np.float32) if array.dtype.name == "bfloat16" else array)


def write_npz(path: str, arrays: Mapping[str, Array]) -> None:
    from mgekit.formats.weights import save_weights
    from mgekit.formats.weights.entries import deduplicate_keys

    pairs = (
        (name.encode(errors="replace").decode()[:10_000], array) for name, array in arrays.items()
    )
    save_weights(deduplicate_keys(pairs), path, format="npz")
