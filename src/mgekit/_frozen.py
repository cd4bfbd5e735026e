"""Frozen dataclasses that are quick to define."""

import dataclasses
import threading
from typing import Any, ClassVar, Self, dataclass_transform

_definition_lock = threading.RLock()


class _DeferredAttribute:
    """A class attribute that `Frozen._define_fields` replaces, when it is first read."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, cls: type[Frozen]) -> Any:
        with _definition_lock:
            if vars(cls)[self._name] is self:
                cls._define_fields()
        return vars(cls)[self._name]


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Frozen:
    """A subclass is a frozen dataclass. With `eq=False`, it compares by identity.

    The methods are shared, and the fields are defined on first use. `dataclass` takes a millisecond
    for each class, in every program that imports it, and a hundred would take as long as NumPy.
    """

    _fields: ClassVar[dict[str, dataclasses.Field[Any]]]
    _defaults: ClassVar[dict[str, Any]]
    _deferred_names: ClassVar[tuple[str, ...]] = (
        "__dataclass_fields__",
        "__dataclass_params__",
        "__match_args__",
        "_defaults",
        "_fields",
    )

    def __init_subclass__(cls, eq: bool = True) -> None:
        cls.__doc__ = cls.__doc__ or cls.__name__  # or `dataclass` derives one, slowly
        for name in cls._deferred_names:
            setattr(cls, name, _DeferredAttribute(name))
        if not eq:
            cls.__eq__, cls.__hash__ = object.__eq__, object.__hash__  # type: ignore[method-assign]

    @classmethod
    def _define_fields(cls) -> None:
        dataclass_type: Any = dataclasses.dataclass(init=False, repr=False, eq=False)(cls)
        cls._fields = {field.name: field for field in dataclasses.fields(dataclass_type)}
        dataclass_type.__match_args__ = tuple(cls._fields)  # type: ignore[misc]
        cls._defaults = {name: cls._get_default(field) for name, field in cls._fields.items()}

    @staticmethod
    def _get_default(field: dataclasses.Field[Any]) -> Any:
        return field.default

    def __replace__(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        arguments, values = dict(zip(self._fields, args), **kwargs), self.__dict__
        values.update(self._defaults, **arguments)
        if len(arguments) < len(args) + len(kwargs) or len(values) > len(self._fields):
            raise TypeError(
                f"{type(self).__name__} accepts {', '.join(self._fields)} once each, got "
                f"{len(args)} positional arguments and the keywords {list(kwargs)}"
            )
        for name, value in values.items():
            if value is dataclasses.MISSING:
                values[name] = self._create_default(name)

    def _create_default(self, name: str) -> Any:
        factory = self._fields[name].default_factory
        if factory is dataclasses.MISSING:
            raise TypeError(f"{type(self).__name__} requires the argument {name!r}")
        return factory()

    def __setattr__(self, name: str, value: Any) -> None:
        raise dataclasses.FrozenInstanceError(
            f"cannot assign to the field {name!r}; use dataclasses.replace"
        )

    def __delattr__(self, name: str) -> None:
        raise dataclasses.FrozenInstanceError(f"cannot delete the field {name!r}")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash((type(self), *vars(self).values()))

    def __repr__(self) -> str:
        fields = (f"{name}={getattr(self, name)!r}" for name in self._fields)
        return f"{type(self).__name__}({', '.join(fields)})"
