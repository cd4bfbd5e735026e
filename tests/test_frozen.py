import copy
import dataclasses

import pytest

from mgekit._frozen import Frozen


class Box(Frozen):
    width: int
    height: int = 1
    labels: tuple = dataclasses.field(default_factory=tuple)


class Token(Frozen, eq=False):
    text: str


def test_subclass_is_frozen_dataclass():
    box = Box(2, labels=("a",))
    assert repr(box) == "Box(width=2, height=1, labels=('a',))"
    assert dataclasses.replace(box, labels=()) == Box(width=2) != box
    assert len({box, copy.deepcopy(box), Box(labels=("a",), width=2)}) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        box.width = 3


def test_eq_false_compares_by_identity():
    token = Token("a")
    assert len({token, token, Token("a")}) == 2


@pytest.mark.parametrize(
    ("args", "kwargs"), [((), {}), ((1, 2, (), 4), {}), ((1,), {"depth": 2}), ((1,), {"width": 2})]
)
def test_invalid_arguments_raise_type_error(args, kwargs):
    with pytest.raises(TypeError, match="Box"):
        Box(*args, **kwargs)


def test_fields_are_defined_by_any_first_use():
    def define_class():
        class Crate(Box):
            depth: int = 3

        return Crate

    expected = ("width", "height", "labels", "depth")
    assert tuple(field.name for field in dataclasses.fields(define_class())) == expected
    assert define_class().__match_args__ == expected
    assert copy.replace(define_class()(1), height=2).depth == 3
