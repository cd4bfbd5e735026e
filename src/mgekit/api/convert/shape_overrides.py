"""Applies the `shapes` argument of a conversion."""

from mgekit.api.convert.conversion_state import Conversion
from mgekit.data.input_spec import get_input_names, resolve_shapes
from mgekit.errors import InputError
from mgekit.graph.formatting import format_shape, truncate_text
from mgekit.graph.input_shapes import Shapes, resolve_input_dims
from mgekit.graph.model import Model
from mgekit.verification.reference_runner import InputArrays

_MAX_LISTED_INPUTS = 3


def apply_shapes(conversion: Conversion, model: Model, allow_dynamic: bool) -> tuple[Model, Shapes]:
    """Return the model respecialized for the requested shapes, and those shapes."""
    with conversion.source.prefix_errors():
        shapes = resolve_shapes(get_input_names(model), conversion.options.shapes, allow_dynamic)
        resolve_input_dims(model, shapes)  # rejects a wrong rank before any work
        if not shapes:
            return model, shapes
        from mgekit.transforms.respecialize import respecialize_model, set_input_shapes
        from mgekit.verification import respecialization

        if _are_declared_dynamic(conversion, model, shapes) and not conversion.options.readings:
            return set_input_shapes(model, shapes), shapes
        result = respecialize_model(model, shapes, conversion.options.readings)
        conversion.notes += respecialization.verify_respecialization(
            model, shapes, result, conversion.check
        )
        return result.model, shapes


def _are_declared_dynamic(conversion: Conversion, model: Model, shapes: Shapes) -> bool:
    """Whether an ONNX source declares every changed dimension dynamic, and so hard-codes none."""
    imported = conversion.source.imported
    return imported is not None and all(
        (var.name, axis) in imported.dynamic_axes
        for var in model.inputs
        for axis, (old, new) in enumerate(zip(var.shape or (), shapes.get(str(var.name), ())))
        if old != new
    )


def note_static_inputs(conversion: Conversion, model: Model, shapes: Shapes) -> None:
    """Note the inputs of an exported file that accept only one shape."""
    static_inputs = [
        f"{truncate_text(var.name)} {format_shape(dims)}"
        for var, dims in zip(model.inputs, resolve_input_dims(model, shapes))
        if all(isinstance(dim, int) for dim in dims)
    ]
    if static_inputs:
        description = ", ".join(static_inputs[:_MAX_LISTED_INPUTS])
        if remaining := static_inputs[_MAX_LISTED_INPUTS:]:
            description += f" and {len(remaining)} more"
        conversion.notes.append(
            f"The result accepts only {description}; shapes= can make dimensions dynamic."
        )


def validate_input_arrays(model: Model, shapes: Shapes, arrays: InputArrays) -> None:
    """Reject arrays whose shapes the exported file does not accept."""
    for var, dims in zip(model.inputs, resolve_input_dims(model, shapes)):
        shape = arrays[str(var.name)].shape if var.name in arrays else ()
        if any(isinstance(dim, int) and dim != actual for dim, actual in zip(dims, shape)):
            raise InputError(
                f"input {var.name!r} has the shape {format_shape(shape)}, but the result would "
                f"accept only {format_shape(dims)}; pass shapes="
            )
