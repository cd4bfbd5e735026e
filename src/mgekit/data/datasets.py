"""Datasets: the samples of a directory, an array or an iterable, each with its target."""

import contextlib
import logging
import math
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from mgekit.data import directory_listing
from mgekit.data import labels as label_files
from mgekit.data.input_spec import DeferredInputs, InputSpec, check_input_name, create_input_spec
from mgekit.data.preprocessing import ImagePreparation, preprocess_image
from mgekit.dtypes import Array
from mgekit.errors import InputError
from mgekit.formats import arrays, files, images
from mgekit.formats.detection import FileFormat, detect_format
from mgekit.graph.model import Model

#: A path, class names, a class for each file, or an array with a target for each sample.
type LabelsArgument = files.Path | Sequence[Any] | Mapping[str, Any] | Array | None

#: The label files that are found in the directory without `labels`.
_DEFAULT_LABEL_FILES = [f"labels.{suffix}" for suffix in ("csv", "tsv", "txt", "json", "jsonl")]

_notes = logging.getLogger("mgekit.notes")


class Sample(NamedTuple):
    name: str
    #: A path, an image or an array, or a dict of them by input name.
    inputs: Any
    #: A class index, an array, the path of a file, a Pillow image, or None.
    target: Any = None


class Dataset(NamedTuple):
    #: The preprocessing, and the inputs that all samples share.
    spec: InputSpec
    #: The input that differs between the samples, or None if several do.
    input_name: str | None
    samples: Iterable[Sample]
    #: The length of `samples`, if it is known.
    item_count: int | None


def open_dataset(
    model: Model,
    dataset: Any,
    preparation: ImagePreparation | None,
    labels: LabelsArgument,
    class_names: files.Path | Sequence[str] | None,
    requires_targets: bool,
) -> Dataset:
    """Resolve the arguments of `evaluate`. No sample is read yet."""
    is_iterable = not isinstance(dataset, str | os.PathLike | DeferredInputs | np.ndarray | Mapping)
    spec = create_input_spec(model, None if is_iterable else dataset, preparation=preparation)
    if spec.directories:
        name, directory = spec.get_only_directory()
        samples = _list_directory_samples(
            directory, labels, class_names, _get_class_count(model), requires_targets
        )
        return Dataset(spec, name, samples, len(samples))
    if class_names is not None:
        raise InputError("class_names= requires a directory as the dataset")
    input_name = spec.required_names[0] if len(spec.required_names) == 1 else None
    if not is_iterable:
        samples = _split_array_samples(spec, labels)
        remaining = ImagePreparation() if spec.image_size else spec.preparation
        return Dataset(InputSpec(model, remaining), input_name, samples, len(samples))
    if labels is not None:
        raise InputError("labels= requires a directory or an array; yield (inputs, target) instead")
    # A PyTorch dataset may have only __getitem__.
    is_supported = isinstance(dataset, Iterable) or hasattr(dataset, "__getitem__")
    if isinstance(dataset, bytes) or not is_supported:
        raise InputError(f"dataset must be a path or an iterable, got {type(dataset).__name__}")
    item_count = None
    with contextlib.suppress(TypeError):  # a loader of an iterable dataset has no length either
        item_count = len(dataset)
    return Dataset(spec, input_name, _iter_samples(dataset), item_count)


def _get_class_count(model: Model) -> int | None:
    """Return the number of scores per sample, or None if the first output may be an index."""
    var = model.outputs[0]
    if not var.is_static:
        return None
    count = math.prod(map(int, var.dims[1:] if var.ndim > 1 else var.dims))
    is_index = var.dtype.is_integer and not var.dtype.is_quantized and (var.ndim == 1 or count == 1)
    return None if is_index else count


def _list_directory_samples(
    directory: str,
    labels: LabelsArgument,
    class_names: files.Path | Sequence[str] | None,
    class_count: int | None,
    requires_targets: bool,
) -> list[Sample]:
    """List the files with their targets. Without `requires_targets`, `labels` may be missing."""
    if labels is None:
        paths = (os.path.join(directory, name) for name in _DEFAULT_LABEL_FILES)
        if labels := next(filter(os.path.isfile, paths), None):
            _notes.info("Using the labels in %s.", labels)
    label_path = os.fsdecode(labels) if isinstance(labels, str | os.PathLike) else None
    listing = directory_listing.list_input_files(
        directory, excluded={"labels": [labels, class_names]}
    )
    if listing.skipped:
        _notes.info(listing.describe_skipped())
    # Absolute paths are valid in a Ray worker too.
    paths_by_name = {
        PurePath(x).as_posix(): os.path.abspath(os.path.join(directory, x)) for x in listing.files
    }
    names = list(paths_by_name)
    targets: Mapping[str, Any]
    if label_path and os.path.isdir(label_path):
        targets = _pair_files(names, label_path)
    else:
        try:
            targets = _assign_classes(directory, names, labels, class_names, class_count)
        except InputError as error:
            if requires_targets or labels is not None or class_names is not None:
                raise
            if any("/" in name for name in names):
                _notes.info("The subdirectories are not used as classes: %s.", error)
            targets = dict.fromkeys(names)
    if unlabeled_count := len(names) - len(targets):
        _notes.info("Skipped: %s files that labels= does not list.", f"{unlabeled_count:,}")
    return [Sample(x, path, targets[x]) for x, path in paths_by_name.items() if x in targets]


def _assign_classes(
    directory: str,
    names: Sequence[str],
    labels: LabelsArgument,
    class_names: files.Path | Sequence[str] | None,
    class_count: int | None,
) -> dict[str, int]:
    annotations, find_file = None, _create_file_finder(names)
    if isinstance(labels, Mapping):
        annotations = label_files.resolve_annotations(labels.items(), find_file)
    elif isinstance(labels, str | os.PathLike):
        annotations = label_files.read_annotations(labels, find_file)
    if annotations is not None:
        keys = set(annotations.values())
    else:
        if labels is not None and class_names is not None:
            raise InputError("with class_names=, labels= must name the files of the directory")
        if unclassified := next((name for name in names if "/" not in name), None):
            raise InputError(
                f"{unclassified!r} is in no class subdirectory; pass labels= with a file that "
                "lists each file and its class or with a directory of targets, or pass reference="
            )
        annotations = {name: name.partition("/")[0] for name in names}
        class_names = class_names if labels is None else labels  # type: ignore[assignment]
        keys = set(annotations.values())
        if class_names is None and not all(key.isdecimal() for key in keys):
            # A class without samples has an index too.
            keys |= {x.name for x in os.scandir(directory) if x.is_dir() and x.name[0] != "."}
    known_names = None if class_names is None else label_files.read_class_names(class_names)
    indices = label_files.assign_class_indices(keys, known_names, class_count)
    return {name: indices[key] for name, key in annotations.items()}


def _index_uniquely(names: Iterable[str], get_key: Callable[[str], str]) -> dict[str, str | None]:
    """Map each key to its name, or to None if several names share it."""
    index: dict[str, str | None] = {}
    for name in names:
        key = get_key(name)
        index[key] = None if key in index else name
    return index


def _remove_suffix(name: str) -> str:
    return posixpath.splitext(name)[0]


def _create_file_finder(names: Sequence[str]) -> Callable[[str], str | None]:
    """A label file may omit the directories, or in a flat directory the suffix."""
    is_flat = not any("/" in name for name in names)
    index = _index_uniquely(names, _remove_suffix if is_flat else posixpath.basename)
    index |= {name: name for name in names}

    def find_file(name: str) -> str | None:
        parts = posixpath.normpath(name.replace("\\", "/")).split("/")
        # It may also include the dataset's own directory.
        suffixes = ("/".join(parts[start:]) for start in range(len(parts)))
        return index.get(name) or next((x for x in suffixes if index.get(x) == x), None)

    return find_file


def _pair_files(names: Sequence[str], target_directory: str) -> dict[str, str]:
    """Pair each file with the target of the same relative path, whose suffix may differ."""
    listing = directory_listing.list_input_files(target_directory)
    paths = {
        PurePath(x).as_posix(): os.path.abspath(os.path.join(target_directory, x))
        for x in listing.files
    }
    by_stem, targets = _index_uniquely(paths, _remove_suffix), {}
    for name in names:
        if (match := name if name in paths else by_stem.get(_remove_suffix(name))) is None:
            count = "several" if _remove_suffix(name) in by_stem else "none"
            raise InputError(
                f"{files.get_display_name(target_directory)}: expected one target named "
                f"{_remove_suffix(name) + '.*'!r} for {name!r}, found {count}"
            )
        targets[name] = paths[match]
    return targets


def _split_array_samples(spec: InputSpec, labels: LabelsArgument) -> list[Sample]:
    """Split the arrays of `spec` along axis 0, into batches of the model's example size."""
    lengths = {len(np.atleast_1d(array)) for array in spec.arrays.values()}
    if len(lengths) != 1:
        raise InputError(
            "the dataset must be a directory, or arrays with one row for each sample; "
            f"got the lengths {sorted(lengths)}"
        )
    (length,) = lengths
    targets = load_target(labels)
    if isinstance(targets, str | os.PathLike):
        raise InputError(f"for arrays, labels= must be an .npy file, got {os.fspath(targets)!r}")
    if targets is not None and len(targets := np.atleast_1d(targets)) != length:
        raise InputError(f"labels= must have one row per sample ({length}), got {len(targets)}")
    step = (spec.model.var(next(iter(spec.arrays))).shape or (1,))[0] or 1
    return [
        Sample(
            str(start),
            {name: array[start : start + step] for name, array in spec.arrays.items()},
            None if targets is None else targets[start : start + step],
        )
        for start in range(0, length, step)
    ]


def _iter_samples(dataset: Iterable[Any]) -> Iterator[Sample]:
    """Convert items that are `inputs` or `(inputs, target)`, as a PyTorch loader yields them."""

    def copy_value(value: Any) -> Any:
        """Samples are read ahead, and a generator may reuse its buffer."""
        if isinstance(value, Mapping):
            return {name: copy_value(item) for name, item in value.items()}
        if images.is_pillow_image(value):
            return value
        is_array = hasattr(value, "__array__") or isinstance(value, list)
        return np.asarray(value).copy() if is_array else value

    for index, item in enumerate(dataset):
        fields = item if isinstance(item, tuple | list) else (item,)
        if len(fields) not in (1, 2):
            raise InputError(
                f"item {index} of the dataset must be inputs or (inputs, target), "
                f"got {len(fields)} values"
            )
        name = os.fsdecode(fields[0]) if isinstance(fields[0], str | os.PathLike) else str(index)
        yield Sample(name, *map(copy_value, fields))


def load_inputs(spec: InputSpec, input_name: str | None, inputs: Any) -> InputSpec:
    """Return a copy of `spec` with the arrays of one sample. A missing batch axis is added."""
    sample = replace(spec, arrays={}, directories={}, paths=[], image_size=None)
    if not isinstance(inputs, Mapping):
        inputs = {input_name or spec.get_default_input("a sample"): inputs}
    variables = {str(var.name): var for var in spec.model.inputs}
    for name, value in inputs.items():
        check_input_name(spec.input_names, name)
        var = variables[name]
        is_unprepared = isinstance(value, np.ndarray) and spec.preparation != ImagePreparation()
        if is_unprepared and len(inputs) == 1 and value.ndim == 4:
            batch = [preprocess_image(spec.preparation, image, var) for image in value]
            sample.image_size = batch[0][1]
            sample.arrays[name] = np.concatenate([array for array, _ in batch])
        elif is_unprepared and value.ndim in (2, 3) and len(var.shape or ()) > 2:
            sample.add_image(name, value)
        else:
            sample.add_value(name, value)
        if var.shape and name in sample.arrays and sample.arrays[name].ndim == var.ndim - 1:
            sample.arrays[name] = sample.arrays[name][None]
    sample.arrays = spec.arrays | sample.arrays
    return sample


def load_target(target: Any) -> Any:
    """Read an array file. The path of an image is returned, since the metric decodes it."""
    if not isinstance(target, str | os.PathLike):
        return target
    data = files.read_bytes(target)
    if detect_format(data) is FileFormat.IMAGE:
        return target
    with files.prefix_errors(target):
        stored = arrays.read_arrays(data)
        if isinstance(stored, dict) and len(stored) != 1:
            raise InputError(f"a target must be one array, got {len(stored)}")
    return next(iter(stored.values())) if isinstance(stored, dict) else stored
