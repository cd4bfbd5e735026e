"""Input specifications: the arrays, shapes, files and directories provided for a model's inputs."""

import io
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mgekit.data import directory_listing, input_generation
from mgekit.data.preprocessing import ImagePreparation, ImageSize, preprocess_image
from mgekit.dtypes import Array
from mgekit.errors import InputError
from mgekit.formats import arrays, files, images
from mgekit.formats.detection import FileFormat, detect_format
from mgekit.graph.formatting import format_shape, truncate_text
from mgekit.graph.model import Model

_notes = logging.getLogger("mgekit.notes")


class DeferredShapes(ABC):
    """Input shapes that can be resolved only once the model's input names are known."""

    @abstractmethod
    def resolve_shapes(self, input_names: Sequence[str], allow_dynamic: bool) -> dict[str, Any]:
        """Return the shapes by input name. With `allow_dynamic`, a dimension may be a string."""

    @abstractmethod
    def list_named_inputs(self) -> list[str]:
        """List the explicitly named inputs, for a caller that has no model yet."""


class DeferredInputs(ABC):
    """Input files that can be assigned and read only once the model is known."""

    @abstractmethod
    def create_spec(self, model: Model) -> InputSpec:
        """Read the files for `model`."""

    @abstractmethod
    def list_paths(self) -> list[str]:
        """List every path that `create_spec` might read."""


#: The `shapes` argument of the high-level API.
type ShapesArgument = Mapping[str, Sequence[Any]] | DeferredShapes | None
#: The `inputs` argument of the high-level API. A bare array or path is for the only input.
type InputsArgument = Mapping[str, Any] | Array | files.Path | DeferredInputs | None
#: Calibration samples: dicts of arrays by input name, or the path of a file or a directory.
type SamplesArgument = Iterable[Mapping[str, Any]] | str | os.PathLike[str] | DeferredInputs


class AmbiguousInputError(InputError):
    """A value has no input name, and the model does not have exactly one input."""


@dataclass
class InputSpec:
    """What the caller provided for each input of `model`. The dicts are keyed by input name."""

    model: Model
    preparation: ImagePreparation = field(default_factory=ImagePreparation)
    arrays: dict[str, Array] = field(default_factory=dict)
    shapes: dict[str, list[int]] = field(default_factory=dict)
    directories: dict[str, str] = field(default_factory=dict)
    #: The files that were read.
    paths: list[str] = field(default_factory=list)
    #: The height and width of the last image that was read, before preprocessing.
    image_size: ImageSize | None = None

    @property
    def input_names(self) -> list[str]:
        return get_input_names(self.model)

    @property
    def required_names(self) -> list[str]:
        """The inputs without a default value."""
        return [str(var.name) for var in self.model.inputs if var.owner.tensors[0].source is None]

    @property
    def missing_names(self) -> list[str]:
        """The inputs with neither a default value nor a provided array."""
        return [name for name in self.required_names if name not in self.arrays]

    def get_default_input(self, description: str) -> str:
        """Return the name of the input that an unnamed value, `description`, is for."""
        return get_only_input(self.required_names or self.input_names, description)

    def add_arrays(self, new_arrays: Mapping[str, Array]) -> None:
        if duplicates := new_arrays.keys() & self.arrays.keys():
            raise InputError(
                f"input {min(duplicates)!r} is specified twice; for many files, pass a directory"
            )
        self.arrays |= new_arrays

    def add_path(self, name: str | None, path: str) -> None:
        """Add a directory of samples, or the arrays of a file."""
        if os.path.isdir(path):
            self.directories[name or self.get_default_input(repr(path))] = path
        else:
            self.add_arrays(self.read_file(name, path))
            self.paths.append(path)

    def add_image(self, name: str, image: Any) -> None:
        """Preprocess a Pillow image, the bytes of a file, or an array of pixels."""
        (var,) = (var for var in self.model.inputs if var.name == name)
        array, self.image_size = preprocess_image(self.preparation, image, var)
        self.add_arrays({name: array})

    def add_value(self, name: str | None, value: Any) -> None:
        """Add a path, a Pillow image, the bytes of an image file, or an array."""
        if isinstance(value, str | os.PathLike):
            self.add_path(name, os.fsdecode(value))
        elif isinstance(value, bytes) or images.is_pillow_image(value):
            self.add_image(name or self.get_default_input("the image"), value)
        else:
            self.add_arrays({name or self.get_default_input("the array"): np.asarray(value)})

    def create_sample(self, name: str, path: str) -> InputSpec:
        """Return a copy that has the file `path` as the input `name`, and no directory."""
        sample = replace(self, arrays=dict(self.arrays), directories={}, image_size=None)
        sample.arrays |= sample.read_file(name, path)
        return sample

    def get_only_directory(self) -> tuple[str, str]:
        """Return the name of the input that has a directory of samples, and that directory."""
        if len(self.directories) != 1:
            raise InputError(
                "expected one directory and a file for each other input, got directories for "
                f"{quote_names(self.directories)}"
            )
        return next(iter(self.directories.items()))

    def read_file(self, name: str | None, path: str) -> dict[str, Array]:
        """Read the array for the input `name` or, without one, for each input the file names."""
        inputs = {str(var.name): var for var in self.model.inputs}
        data = files.read_bytes(path)
        if detect_format(data) is FileFormat.IMAGE:
            name = name or self.get_default_input(repr(path))
            stream = io.BytesIO(data)  # a pipe cannot be opened twice
            stream.name = path
            array, self.image_size = preprocess_image(self.preparation, stream, inputs[name])
            return {name: array}
        with files.prefix_errors(path):
            stored = arrays.read_arrays(data)
        if not isinstance(stored, dict):
            return {name or self.get_default_input(repr(path)): stored}
        if len(stored) == 1 and (name or "arr_0" in stored.keys() - inputs.keys()):
            return {name or self.get_default_input(repr(path)): next(iter(stored.values()))}
        matched = {key: array for key, array in stored.items() if key in inputs}
        if name and name not in matched:
            raise InputError(f"{path} contains {quote_names(stored)}, but not {name!r}")
        # Extra arrays are ignored, unless one of them may be a misspelled input name.
        if not name and len(matched) < len(inputs) and (len(matched) < len(stored) or not stored):
            raise InputError(
                f"{path} contains {quote_names(stored)}, but the inputs are {quote_names(inputs)}"
            )
        return {name: matched[name]} if name else matched

    def validate_single_run(self, writes_image: bool = False) -> None:
        """Reject directories and preprocessing options that a single run would ignore."""
        if self.directories:
            directory = next(iter(self.directories.values()))
            raise InputError(
                f"{directory} is a directory, which only `mgekit run`, `eval` and `diff` accept"
            )
        if self.preparation != ImagePreparation() and not (self.image_size or writes_image):
            raise InputError(
                "size=, mean= and the other preprocessing options are only for images, but no "
                "input is an image"
            )

    def iter_samples(self) -> Iterator[dict[str, Array]]:
        """Yield the provided arrays, once with each file of the directory if there is one."""
        if self.directories:
            yield from (sample.arrays for _, sample in self.iter_directory())
        else:
            yield self.complete_arrays()

    def iter_directory(self) -> Iterator[tuple[str, InputSpec]]:
        """Yield the relative path of each file of the directory, with its sample."""
        name, directory = self.get_only_directory()
        listing = directory_listing.list_input_files(directory)
        if listing.skipped:
            _notes.info(listing.describe_skipped())
        for path in listing.files:
            yield path, self.create_sample(name, os.path.join(directory, path))

    def complete_arrays(self, quiet: bool = False) -> dict[str, Array]:
        """Return the provided arrays, with generated ones for the inputs that have only a shape.

        If no array was provided, every input is generated.
        """
        names = [
            name
            for name in self.input_names
            if name not in self.arrays and (name in self.shapes or not self.arrays)
        ]
        if not names:
            return self.arrays
        shapes = self.shapes | {name: list(x.shape or [1]) for name, x in self.arrays.items()}
        generated = input_generation.generate_inputs(self.model, shapes)
        description = ", ".join(
            f"{truncate_text(name)} {format_shape(generated[name].shape)}"
            for name in names
            if name in self.shapes or name in self.required_names
        )
        if description and not quiet:
            _notes.info("Using generated values for %s; pass real ones with inputs=.", description)
        return self.arrays | {name: generated[name] for name in names}


def create_input_spec(
    model: Model,
    inputs: InputsArgument,
    shapes: ShapesArgument = None,
    preparation: ImagePreparation | None = None,
) -> InputSpec:
    """Resolve the `inputs` and `shapes` arguments for `model`."""
    input_shapes = resolve_shapes(get_input_names(model), shapes)
    if isinstance(inputs, DeferredInputs):
        spec = inputs.create_spec(model)
        spec.shapes = input_shapes | spec.shapes
        return spec
    if not isinstance(preparation, ImagePreparation | None):
        type_name = type(preparation).__name__
        raise InputError(f"preparation= must be an ImagePreparation, got {type_name}")
    spec = InputSpec(model, preparation or ImagePreparation(), shapes=input_shapes)
    if isinstance(inputs, np.ndarray | str | os.PathLike) or images.is_pillow_image(inputs):
        spec.add_value(None, inputs)
    elif isinstance(inputs, Mapping):
        for name, value in inputs.items():
            check_input_name(spec.input_names, name)
            spec.add_value(name, value)
    elif inputs is not None:
        raise InputError(f"inputs= must be a dict of arrays or a path, got {type(inputs).__name__}")
    return spec


def resolve_shapes(
    input_names: Sequence[str], shapes: ShapesArgument, allow_dynamic: bool = False
) -> dict[str, list[Any]]:
    """Resolve the `shapes` argument to a shape for each input that it names."""
    if isinstance(shapes, DeferredShapes):
        return shapes.resolve_shapes(input_names, allow_dynamic)
    if not shapes:
        return {}
    if not isinstance(shapes, Mapping):
        raise InputError(f"shapes= must map input names to shapes, got {type(shapes).__name__}")
    for name in shapes:
        check_input_name(input_names, name)
    return {name: list(shape) for name, shape in shapes.items()}


def get_input_names(model: Model) -> list[str]:
    return [str(var.name) for var in model.inputs]


def quote_names(names: Iterable[str]) -> str:
    return truncate_text(", ".join(map(repr, names)), 400) or "none"


def check_input_name(input_names: Sequence[str], name: str) -> None:
    if name not in input_names:
        raise InputError(
            f"the model has no input {name!r}; its inputs are {quote_names(input_names)}"
        )


def get_only_input(input_names: Sequence[str], description: str) -> str:
    """Return the name of the input that an unnamed value, `description`, is for."""
    if len(input_names) != 1:
        raise AmbiguousInputError(
            f"{description} needs an input name, since the model's inputs are "
            f"{quote_names(input_names)}"
        )
    return input_names[0]
