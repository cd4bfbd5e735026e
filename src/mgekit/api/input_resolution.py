"""Selects the graph and the input arrays of a model file, and protects the files that are read."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from mgekit.api.model_source import ModelSource
from mgekit.api.report import notes_logger
from mgekit.data.input_spec import (
    InputSpec,
    ShapesArgument,
    get_input_names,
    resolve_shapes,
)
from mgekit.dtypes import Array
from mgekit.errors import InputError, UnsupportedError
from mgekit.formats import files
from mgekit.formats.detection import FileFormat
from mgekit.formats.mge.package.options import parse_package_options
from mgekit.graph.model import Model
from mgekit.transforms.edit import rename
from mgekit.verification import embedded_tests

if TYPE_CHECKING:
    from mgekit.runtime.session import Session


def select_model(source: ModelSource) -> Model:
    """Return the selected graph, with a note if that defaults to the first of several."""
    if source.graph is None and source.file and (count := source.file.graph_count) > 1:
        notes_logger.info("Using the first of the file's %d graphs; graph= selects another.", count)
    return source.model


def select_runnable_model(
    source: ModelSource, threads: int | None = None, template: Model | None = None
) -> Model:
    """As `select_model`, but a TFLite file is accepted too. See `wrap_tflite_model`."""
    if source.kind is FileFormat.TEXT and source.name.lower().endswith(".py"):
        raise UnsupportedError(
            f"{source.name}: mgekit does not execute Python source as a model; "
            "pass the model that it was converted from, or an ONNX export of it"
        )
    if source.kind is not FileFormat.TFLITE:
        return select_model(source)
    from mgekit.runtime.litert import wrap_tflite_model

    if source.graph:
        raise InputError(f"graph= must be 0 for a TFLite model, got {source.graph}")
    with source.prefix_errors():
        return wrap_tflite_model(bytes(files.read_bytes(source.content)), threads, template)


def apply_input_shapes(
    model: Model, shapes: ShapesArgument, readings: Mapping[str, str] | None
) -> Model:
    """Respecialize `model` if it requires that for `shapes`."""
    if not (named_shapes := resolve_shapes(get_input_names(model), shapes)):
        return model
    from mgekit.transforms.respecialize import respecialize_if_required  # slow to import

    return respecialize_if_required(model, named_shapes, readings)


def load_runnable_models(
    sources: Sequence[ModelSource],
    shapes: ShapesArgument,
    readings: Mapping[str, str] | None,
    threads: int | None,
) -> list[Model]:
    """Load models to compare, with the same input names and the same order of outputs.

    A TFLite model adopts the interface of the first model of another format.
    """
    models: dict[int, Model] = {}
    template, input_shapes = None, {}
    for index, source in sorted(enumerate(sources), key=lambda x: x[1].kind is FileFormat.TFLITE):
        with source.prefix_errors():
            model = select_runnable_model(source, threads, template)
            model = embedded_tests.remove_assertions(model)
            if template is None:
                input_shapes = resolve_shapes(get_input_names(model), shapes)
            else:
                model = match_interface(model, template)
            own_shapes = {x: input_shapes[x] for x in get_input_names(model) if x in input_shapes}
            models[index] = apply_input_shapes(model, own_shapes, readings)
        template = template or models[index]
    return [models[index] for index in range(len(sources))]


def match_interface(model: Model, template: Model) -> Model:
    """Match inputs and outputs by name if all names are shared, and otherwise by index."""
    names = template.output_names
    if set(names) == set(model.output_names) and names != model.output_names:
        model = Model({name: model.outputs[model.output_names.index(name)] for name in names})
    input_names = get_input_names(template)
    if len(input_names) == len(model.inputs) and set(input_names) != set(get_input_names(model)):
        model = rename(model, dict(zip(model.inputs, input_names)))
    return model


def resolve_input_arrays(
    spec: InputSpec, source: ModelSource, quiet: bool = False
) -> dict[str, Array]:
    """Return the arrays of `spec` or, if it is empty, of the first embedded test.

    Without a test, arrays are generated, at the shapes of the Lite package if it has any.
    """
    file, names = source.file, spec.input_names
    if file and not source.graph and not spec.arrays and not spec.shapes:
        # An extracted subgraph may have inputs that the test lacks.
        if file.test_count and (test_case := file.load_tests()[0]).keys() >= set(names):
            if not quiet:
                notes_logger.info(
                    "Using the first embedded test's inputs; pass others with inputs=."
                )
            return {name: test_case[name] for name in names}
        spec.shapes = {
            name: x for name, x in parse_package_options(file).shapes.items() if name in names
        }
    return spec.complete_arrays(quiet)


def run_with_image_hint(
    session: Session, spec: InputSpec, arrays: dict[str, Array]
) -> Sequence[Array]:
    """Run `session`. If an image was not resized, name that as the likely cause of a failure."""
    is_unresized = spec.image_size and spec.preparation.size is None and not spec.preparation.crop
    hint = "size= sets the size of an image"
    try:
        outputs = session.run(arrays)
    except InputError as error:
        if is_unresized and arrays.keys() >= set(spec.required_names):
            error.args = (f"{error}; {hint}",)
        raise
    example_shape = spec.model.outputs[0].shape or ()
    # A Reshape with an inferred dimension turns the excess pixels into a larger batch.
    is_one_row = spec.image_size and len(example_shape) == 2 and example_shape[0] == 1
    if is_one_row and len(outputs[0]) != 1 and _has_static_row_count(spec.model):
        raise InputError(f"one image produced {len(outputs[0])} results; {hint}")
    return outputs


def _has_static_row_count(model: Model) -> bool:
    """A host operator, such as a TFLite detector, may return any number of rows."""
    return not any(op.rules.is_host_operator(op) for op in model.operators)
