"""The arguments of `convert` that apply to only some target formats."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

from mgekit.data.input_spec import InputsArgument, SamplesArgument, ShapesArgument
from mgekit.formats import files
from mgekit.transforms.edit import DeviceMapper


@dataclass(frozen=True, kw_only=True)
class ConversionOptions:
    """Each field has the name and the default of the argument of `convert` that documents it."""

    shapes: ShapesArgument = None
    inputs: InputsArgument = None
    tolerance: float | None = None
    readings: Mapping[str, str] | None = None
    integer: bool = False
    dump_bugs: str = "auto"
    weights: files.Source | Mapping[str, Any] | None = None
    quantize: SamplesArgument | None = None
    calibrator: str | None = None
    keep_float: Sequence[str] = ()
    granularity: str | None = None
    max_error: float | None = None
    optimize: bool = False
    precision: str | None = None
    compute: str | None = None
    layout: str | None = None
    unfuse: bool = False
    compatible: bool = False
    compat_older_version: str | None = None
    unroll: bool = False
    keep_var_name: int = 2
    strip: Sequence[str] = ()
    tests: str = "keep"
    package: bool | Mapping[str, Any] = False
    encrypt: str | None = None
    encrypt_key: bytes | None = None
    map_device: DeviceMapper | None = None
    opset: int | None = None
    exact: bool = False
    nhwc: bool = False
    float16_weights: bool = False
    int8_io: bool = False
    runtime: str | None = None
    weight_shapes: str | None = None
    within: str | None = None

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """Select the fields from the arguments of `convert`. None selects a field's default."""
        names = [field.name for field in fields(cls)]
        return cls(**{name: arguments[name] for name in names if arguments[name] is not None})

    def list_overrides(self) -> list[str]:
        """List the fields that differ from their defaults."""
        names = []
        for field in fields(self):
            value = getattr(self, field.name)
            # The types are compared first, since `!=` on an array is elementwise.
            if type(value) is not type(field.default) or value != field.default:
                names.append(field.name)
        return names
