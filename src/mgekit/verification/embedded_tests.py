"""Embedded tests: an AssertEqual compares each output `o` with an extra input, `o:expect`."""

from dataclasses import replace

from mgekit.graph.model import Model
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.rewrite import rewrite_outputs, walk_operators
from mgekit.operators.control.bodies import transform_recursively
from mgekit.operators.control.passthrough import assert_equal
from mgekit.operators.core import tensors

EXPECT_SUFFIX = ":expect"


def find_assertions(model: Model) -> dict[Var, str]:
    """Map each output that is such an assertion to the name of the output that it tests."""
    assertions = {}
    for var in model.outputs:
        if var.owner.type == "AssertEqual":
            expected = var.owner.inputs[0]
            if expected.owner.rules.is_input and str(expected.name).endswith(EXPECT_SUFFIX):
                assertions[var] = str(expected.name).removesuffix(EXPECT_SUFFIX)
    return assertions


def remove_assertions(model: Model) -> Model:
    """Return the model as it was before tests were embedded in it."""
    assertions = find_assertions(model)
    if not assertions:
        return model
    outputs = [var.owner.inputs[1] if var in assertions else var for var in model.outputs]
    names = [assertions.get(var, name) for var, name in zip(model.outputs, model.raw_output_names)]
    return Model(outputs, metadata=model.metadata, names=names)


def add_assertions(model: Model) -> Model:
    outputs = {
        name: assert_equal(tensors.input(name + EXPECT_SUFFIX, var.dtype, var.optional_dims), var)
        for name, var in zip(model.output_names, model.outputs)
    }
    return Model(outputs, metadata=model.metadata)


def remove_side_effects(model: Model) -> Model:
    """Remove each Sleep, and turn off the printing of each AssertEqual."""

    def visit_operator(op: Operator) -> Var | None:
        if op.type == "AssertEqual" and op.param.verbose:
            return op.copy(params=[replace(op.param, verbose=False)]).output
        return op.inputs[0] if op.type == "Sleep" else None

    if not any(op.type in ("AssertEqual", "Sleep") for op in walk_operators(model.operators)):
        return model
    outputs = transform_recursively(
        model.outputs, lambda roots: rewrite_outputs(roots, visit=visit_operator)
    )
    return model.apply_mapping(dict(zip(model.outputs, outputs)), is_edit=False)
