"""Runs a model on the NumPy reference implementation, for verification."""

from collections.abc import Callable, Mapping, Sequence

from mgekit.data import input_generation
from mgekit.dtypes import Array
from mgekit.graph.interpreter import Context, Step, build_numpy_runner
from mgekit.graph.model import Model
from mgekit.graph.nodes import Operator, Var
from mgekit.runtime.session import Session
from mgekit.transforms import intermediates
from mgekit.transforms.legalize import legalize_model
from mgekit.verification import embedded_tests

type InputArrays = Mapping[str, Array]


def run_reference(model: Model, feeds: InputArrays) -> Sequence[Array]:
    """Return the outputs of `model`. Entries of `feeds` that are not its inputs are ignored."""
    names = {var.name for var in model.inputs}
    session = Session(embedded_tests.remove_side_effects(model), backend="numpy")
    return session.run({name: array for name, array in feeds.items() if name in names})


def compute_values(model: Model, variables: Sequence[Var], feeds: InputArrays) -> dict[Var, Array]:
    """Return the values of `variables`, and of the outputs of `model`."""
    arrays = run_reference(intermediates.expose_as_outputs(model, variables), feeds)
    return dict(zip([*model.outputs, *variables], arrays))


def run_with_overrides(
    model: Model,
    feeds: InputArrays,
    variables: Sequence[Var],
    override: Callable[[Var, Array], Array],
) -> Sequence[Array]:
    """Run `model`, replacing the value of each of `variables` with `override(var, value)`."""
    input_names = [str(var.name) for var in model.inputs]
    arrays = dict(zip(input_names, run_reference(Model(model.inputs), feeds)))
    instrumented = input_generation.set_example_shapes(
        embedded_tests.remove_side_effects(intermediates.expose_as_outputs(model, variables)),
        {name: array.shape for name, array in arrays.items()},
    )
    outputs, output_count = legalize_model(instrumented), len(model.outputs)
    originals = dict(zip(outputs[output_count:], variables))

    class OverridingContext(Context):
        def create_step(self, op: Operator) -> Step:
            step = super().create_step(op)

            def run_step(inputs: Sequence[Array]) -> list[Array]:
                return [
                    override(originals[var], value) if var in originals else value
                    for var, value in zip(op.outputs, step.run(inputs))
                ]

            return step._replace(run=run_step)

    runner = build_numpy_runner(instrumented.inputs, outputs[:output_count], OverridingContext())
    return runner([arrays[str(var.name)] for var in instrumented.inputs])
