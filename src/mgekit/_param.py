"""The base of the parameter classes in `mgekit.params`."""

import operator
import struct
from dataclasses import Field
from typing import TYPE_CHECKING, Any, ClassVar

from mgekit._frozen import Frozen
from mgekit.errors import GraphError

_INTEGER_RANGES = {
    "i8": range(-(2**7), 2**7),
    "i32": range(-(2**31), 2**31),
    "u32": range(2**32),
    "u64": range(2**64),
}


def _coerce_field(field_type: Any, value: Any) -> Any:
    """Convert `value` to its stored precision, so that it survives a save and load unchanged."""
    if isinstance(field_type, tuple):  # an enum: the names of its values, in order
        if isinstance(value, int) and 0 <= value < len(field_type):
            return field_type[value]
        if value not in field_type:
            raise ValueError(f"expected one of {', '.join(field_type)}")
        return value
    if isinstance(field_type, list):  # a vector
        return tuple(_coerce_field(field_type[0], item) for item in value)
    if isinstance(field_type, type):  # a struct
        if not isinstance(value, field_type):
            raise ValueError(f"expected a {field_type.__name__}, got {type(value).__name__}")
        return value
    if field_type == "bool":
        return bool(value)
    if field_type == "f64":
        return float(value)
    if field_type == "f32":
        return struct.unpack("f", struct.pack("f", value))[0]
    if field_type == "u8[4]":
        if len(value) != 4:
            raise ValueError(f"expected 4 bytes, got {len(value)}")
        return bytes(value)
    if operator.index(value) not in _INTEGER_RANGES[field_type]:
        raise ValueError(f"the value {value} does not fit {field_type}")
    return operator.index(value)


def _get_field_type(field: Any) -> Any:
    return field.type.__metadata__[0]


class Param(Frozen):
    """A frozen dataclass whose fields are validated against their types in the file format."""

    if TYPE_CHECKING:  # `dataclass` reads each annotated attribute, which would recurse
        _field_types: ClassVar[dict[str, Any]]
    _deferred_names = (*Frozen._deferred_names, "_field_types")

    @classmethod
    def _define_fields(cls) -> None:
        super()._define_fields()
        cls._field_types = {name: _get_field_type(field) for name, field in cls._fields.items()}

    @staticmethod
    def _get_default(field: Field[Any]) -> Any:
        return _coerce_field(_get_field_type(field), field.default)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        name = type(self).__name__
        if len(args) > len(self._field_types):
            raise GraphError(
                f"{name} has {len(self._field_types)} fields, got {len(args)} arguments"
            )
        values = self.__dict__
        values.update(self._defaults)
        for field, value in (*zip(self._field_types, args), *kwargs.items()):
            if field not in values:
                raise GraphError(
                    f"{name} has no field {field!r}; its fields are {', '.join(values)}"
                )
            try:
                values[field] = _coerce_field(self._field_types[field], value)
            except (TypeError, ValueError, OverflowError, struct.error) as error:
                raise GraphError(f"{name}.{field} cannot be {value!r}: {error}") from None

    def __repr__(self) -> str:
        changed = (f"{k}={v!r}" for k, v in vars(self).items() if v != self._defaults[k])
        return f"{type(self).__name__}({', '.join(changed)})"
