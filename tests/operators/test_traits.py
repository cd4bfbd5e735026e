"""Passes read an operator's traits from its `Rules`, so a user's operator can declare them too."""

import numpy as np
import pytest

import mgekit
from mgekit import extend, ops, params
from mgekit.graph.registry import load_all_rules
from mgekit.transforms.exactness import exact_variables


class Doubling(extend.Rules):
    def shapes(self, op, x):
        return x.dims

    def kernel(self, op, x):
        return x + x

    def lower(self, op, g, x):
        return x + x


@extend.register("TraitlessDoubling")
class TraitlessDoubling(Doubling):
    pass


@extend.register("ErrorPropagatingDoubling")
class ErrorPropagatingDoubling(Doubling):
    propagates_error = True


@extend.register("DiscontinuousDoubling")
class DiscontinuousDoubling(Doubling):
    def get_discontinuous_inputs(self, op):
        return op.inputs


def create_input():
    return ops.input("x", "float32", (2, 3))


@pytest.mark.parametrize(
    ("op_type", "expected"), [("TraitlessDoubling", False), ("ErrorPropagatingDoubling", True)]
)
def test_exactness_propagates_through_user_operator_with_trait(op_type, expected):
    quotient = create_input() / 3
    doubled = extend.apply(op_type, [quotient])
    exact = exact_variables([ops.floor(doubled)])
    assert doubled in exact
    assert (quotient in exact) == expected


@pytest.mark.parametrize(
    ("op_type", "expected"), [("TraitlessDoubling", False), ("DiscontinuousDoubling", True)]
)
def test_discontinuous_input_of_user_operator_is_exact(op_type, expected):
    quotient = create_input() / 3
    assert (quotient in exact_variables([extend.apply(op_type, [quotient])])) == expected


@pytest.mark.parametrize(
    ("op_type", "is_divided"), [("TraitlessDoubling", False), ("DiscontinuousDoubling", True)]
)
def test_simplifier_keeps_division_before_discontinuous_user_operator(op_type, is_divided):
    quotient = (create_input() @ np.ones((3, 4), "float32")) / 3
    proto = mgekit.to_onnx(mgekit.Model(extend.apply(op_type, [quotient])))
    assert ("Div" in {node.op_type for node in proto.graph.node}) == is_divided


def test_is_random_depends_on_param():
    x, sequence = create_input(), ops.zeros((1, 2, 3))

    def build_attention(**fields):
        param = params.MultiHeadAttn(1, 3, 3, 3, **fields)
        return extend.apply("MultiHeadAttn", [sequence] * 3 + [ops.zeros(1)], param)

    random = [ops.random_uniform(2), ops.dropout(x, 0.5), build_attention(out_prob=0.5)]
    deterministic = [x + 1, ops.dropout(x, 0), build_attention(out_prob=0.5, training=False)]
    assert all(y.owner.rules.is_random(y.owner) for y in random)
    assert not any(y.owner.rules.is_random(y.owner) for y in deterministic)


@pytest.mark.parametrize(
    ("trait", "expected"),
    [
        ("is_fake_quantizer", "FakeQuant LSQ TQT"),
        (
            "interpolates_pixels",
            "CvtColor GaussianBlur Remap Resize Resize3D WarpAffine WarpPerspective",
        ),
    ],
)
def test_builtin_operators_declare_trait(trait, expected):
    actual = [
        name
        for name, rules in load_all_rules().items()
        if type(rules).__module__.startswith("mgekit.") and getattr(rules, trait)
    ]
    assert sorted(actual) == expected.split()
