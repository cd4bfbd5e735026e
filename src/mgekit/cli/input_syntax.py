"""Parses the values of `--input` and `--shape`.

An input name may contain `=` and `:`, so a value can be split only once the model is known.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import field
from typing import Any

from mgekit._frozen import Frozen
from mgekit.data.input_spec import (
    AmbiguousInputError,
    DeferredInputs,
    DeferredShapes,
    InputSpec,
    check_input_name,
    get_only_input,
)
from mgekit.data.preprocessing import ImagePreparation
from mgekit.errors import InputError
from mgekit.formats import arrays
from mgekit.graph.model import Model

_NUMBER_LIST = re.compile(r"[\[\]\s,\d.eE+-]*\d[\]\s.]*")


class ShapeFlags(DeferredShapes, Frozen):
    """The values of `--shape`, each `[NAME=]DIM,DIM,...`."""

    values: Sequence[str]

    def resolve_shapes(self, input_names: Sequence[str], allow_dynamic: bool) -> dict[str, Any]:
        shapes = {}
        for value in self.values:
            name, dims = _split_input_name(input_names, value)
            if name is None and "=" in value:
                check_input_name(input_names, value.rpartition("=")[0])
            shape = _parse_shape(dims, allow_dynamic)
            try:
                shapes[name or get_only_input(input_names, repr(value))] = shape
            except AmbiguousInputError as error:
                raise InputError(f"{error}; write it as NAME={value}") from None
        return shapes

    def list_named_inputs(self) -> list[str]:
        return [value.partition("=")[0] for value in self.values if "=" in value]


class InputFlags(DeferredInputs, Frozen):
    """The values of `--input`, and the preprocessing options for images."""

    values: Sequence[str] = ()
    preparation: ImagePreparation = field(default_factory=ImagePreparation)

    def create_spec(self, model: Model) -> InputSpec:
        spec = InputSpec(model, self.preparation)
        for value in self.values:
            _add_input(spec, value)
        return spec

    def list_paths(self) -> list[str]:
        # Without the model's input names, the text after any separator may be the path.
        entries = [entry for value in self.values for entry in {value, *value.split(";")}]
        return [x[separator.end() :] for x in entries for separator in re.finditer("^|[=:]", x)]

    def split_named_paths(self) -> list[tuple[str, str]]:
        """Split each value as `[NAME=]PATH`, for a command that has no model yet."""
        return [("", x) if os.path.exists(x) else x.rpartition("=")[::2] for x in self.values]


def _add_input(spec: InputSpec, value: str) -> None:
    """Add a path, or one of load_and_run's forms: a `;` list, a `{shape}`, or literal numbers."""
    name, content = _split_input_value(spec.input_names, value)
    is_path = os.path.exists(content)
    try:
        if ";" in content and not is_path:
            for entry in filter(None, value.split(";")):
                _add_input(spec, entry)
        elif content.startswith("{") and not is_path:
            spec.shapes |= ShapeFlags([value]).resolve_shapes(spec.input_names, allow_dynamic=False)
        elif _NUMBER_LIST.fullmatch(content) and not is_path:
            name = name or spec.get_default_input(repr(content))
            spec.add_arrays({name: arrays.parse_numbers(content)})
        else:
            spec.add_path(name, content)
    except AmbiguousInputError as error:
        raise InputError(f"{error}; write it as NAME={value}") from None


def _split_input_value(input_names: Sequence[str], value: str) -> tuple[str | None, str]:
    """Split a value of `--input` into an optional name and the rest. An existing path has none."""
    if os.path.exists(value):
        return None, value
    name, content = _split_input_name(input_names, value)
    if name is None:
        # If valid content follows a separator, the text before it is a misspelled input name.
        for separator in re.finditer("[=:]", value):
            suffix = value[separator.end() :].partition(";")[0]
            if os.path.exists(suffix) or suffix.startswith("{") or _NUMBER_LIST.fullmatch(suffix):
                check_input_name(input_names, value[: separator.start()])
    return name, content if os.path.exists(content) else os.path.expanduser(content)


def _split_input_name(input_names: Sequence[str], value: str) -> tuple[str | None, str]:
    """Split `NAME=REST` or `NAME:REST` at the longest input name that matches."""
    for name in sorted(input_names, key=len, reverse=True):
        if value.startswith((f"{name}=", f"{name}:")):
            return name, value[len(name) + 1 :]
    return None, value


def _parse_shape(value: str, allow_dynamic: bool) -> list[int | str]:
    value = value.strip("{}[]() ")
    dims = re.split(r"\s*,\s*|(?<=\d)x(?=\d)", value)
    if not all(re.fullmatch(r"\d{1,10}", x) or (allow_dynamic and x.isidentifier()) for x in dims):
        example = "N,3,224,224" if allow_dynamic else "1,3,224,224"
        raise InputError(f"expected a shape such as {example}, got {value!r}")
    return [int(dim) if dim.isdecimal() else dim for dim in dims]
