"""Files of weights: checkpoints, safetensors and NumPy archives, and the weights of a graph."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from mgekit.dtypes import Array
from mgekit.errors import FormatError, InputError
from mgekit.formats import files
from mgekit.formats.detection import GRAPHS, FileFormat, create_wrong_format_error, detect_format
from mgekit.formats.files import Source, Target
from mgekit.formats.mge.package.modelfile import ModelFile
from mgekit.formats.weights import archives
from mgekit.formats.weights.entries import (
    Entry,
    annotate_dtype,
    deduplicate_keys,
    to_native_byte_order,
)
from mgekit.formats.weights.pytorch import Shapes, convert_shapes, select_prefix
from mgekit.formats.weights.tensor_dump import read_tensor_dump
from mgekit.graph.model import Model
from mgekit.graph.rewrite import walk_operators
from mgekit.operators.core.tensors import WEIGHT_TYPES

__all__ = [
    "SUFFIXES",
    "WEIGHT_FORMATS",
    "Entry",
    "collect_weights",
    "convert_shapes",
    "load_weights",
    "read_weight_tree",
    "save_weights",
    "unwrapped",
]


def _read_pickle(data: memoryview) -> Entry:
    from mgekit.formats.weights.pickles import read_pickle

    return read_pickle(data)


_READERS = {
    FileFormat.PICKLE: _read_pickle,
    FileFormat.SAFETENSORS: archives.read_safetensors,
    FileFormat.NPZ: archives.read_npz,
    FileFormat.NPY: archives.read_npy,
    FileFormat.TENSOR_DUMP: read_tensor_dump,
}
_WRITERS = {
    "pickle": archives.write_pickle,
    "safetensors": archives.write_safetensors,
    "npz": archives.write_npz,
}
#: The file formats that contain weights and no graph.
WEIGHT_FORMATS = tuple(_READERS)
#: The format for each file suffix.
SUFFIXES = {
    ".safetensors": "safetensors",
    ".npz": "npz",
    **dict.fromkeys([".pkl", ".pickle", ".ckp", ".ckpt"], "pickle"),
}


def read_weight_tree(source: Source) -> Entry:
    """Read a file of weights as a tree of containers, arrays and scalars."""
    data = files.map_bytes(source)
    with files.prefix_errors(source):
        file_format = detect_format(data)
        if file_format in GRAPHS:
            # A path is mapped again, where a buffer would be copied.
            model = ModelFile(source if isinstance(source, str | os.PathLike) else data).model
            weights = [Entry(name, "array", x) for name, x in collect_weights(model).items()]
            return Entry("", "graph", children=weights)
        if file_format is FileFormat.PYTORCH:
            raise FormatError(
                f"this is {file_format.value}: load it with PyTorch and save "
                "its state dict as safetensors"
            )
        if file_format not in _READERS:
            raise create_wrong_format_error(file_format, "a file of weights")
        return _READERS[file_format](data)


def load_weights(
    source: Source, *, shapes: Shapes | None = None, within: str | None = None
) -> dict[str, Array]:
    """Every array and number of a checkpoint, a TracedModule or a graph, by its dotted key.

    Nothing that the file names is imported or called.

    Args:
        source: A path, bytes or a binary file.
        shapes: "pytorch", "megengine" or a state dict to match. It reshapes grouped filters,
            biases and statistics. A state dict also finds its keys inside a training checkpoint.
        within: Return only the entries under this key, such as "state_dict", without that prefix.
    """
    arrays = deduplicate_keys(read_weight_tree(source).iter_arrays())
    if within is not None:
        top_level_keys = sorted({key.partition(".")[0] for key in arrays})[:20]
        if not (arrays := select_prefix(arrays, f"{within}.")):
            raise InputError(
                f"within={within!r} matches no key; the keys start with {top_level_keys}"
            )
    weights = {
        key: np.array(to_native_byte_order(array), order="C") for key, array in arrays.items()
    }
    return weights if shapes is None else convert_shapes(weights, shapes)


def collect_weights(model: Model) -> dict[str, Array]:
    """A graph's weights and constants, read-only, by their variables' names."""
    pairs = []
    for op in walk_operators(model.operators):
        for var, tensor in zip(op.outputs, op.tensors if op.type in WEIGHT_TYPES else ()):
            array = np.asarray(tensor.array)
            if var.dtype.is_quantized:
                array = array.view(annotate_dtype(array.dtype, var.dtype))
            pairs.append((var.name or tensor.name or "constant", array))
    return deduplicate_keys(pairs)


def save_weights(
    weights: Mapping[str, Any],
    target: Target,
    *,
    format: str | None = None,
    shapes: Shapes | None = None,
) -> None:
    """Write a flat dict of arrays. If anything fails, a file at `target` stays as it was.

    Args:
        weights: Arrays, or anything that NumPy can turn into them, by key.
        target: A path or a binary file.
        format: "safetensors", "npz" or "pickle". By default it follows the target's name.
            `megengine.load` reads the pickle.
        shapes: As for `load_weights`.
    """
    with files.prefix_errors(target):
        format = format or SUFFIXES.get(os.path.splitext(files.get_display_name(target))[1].lower())
        if format not in _WRITERS:
            raise InputError(
                f"end the name in {', '.join(SUFFIXES)}, or pass a format: {', '.join(_WRITERS)}"
            )
        if not isinstance(weights, Mapping):
            raise InputError(f"expected a dict of arrays, not {type(weights).__name__}")
        arrays = {key: _validate_weight(key, value) for key, value in weights.items()}
        if shapes is not None:
            arrays = convert_shapes(arrays, shapes)
        with files.atomic_write(target) as file:
            _WRITERS[format](arrays, file)


def _validate_weight(key: Any, value: Any) -> Array:
    if not isinstance(key, str) or key.encode(errors="replace").decode() != key:
        raise InputError(f"a key must be a str that UTF-8 can encode, got {key!r}")
    try:
        array = np.asarray(value)
    except (RuntimeError, TypeError, ValueError) as error:  # such as a tensor on a GPU
        raise InputError(
            f"the value of {key!r} cannot be converted to an array: {error}"
        ) from error
    if array.dtype.kind not in "biufc" and array.dtype.name != "bfloat16":
        raise InputError(
            f"the value of {key!r} must be a numeric array, got {type(value).__name__}"
        )
    return np.asarray(to_native_byte_order(array), order="C")
