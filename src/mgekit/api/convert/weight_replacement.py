"""The conversion step that replaces a model's weights, for example with fine-tuned ones."""

from collections.abc import Mapping

import numpy as np

from mgekit.api.convert.conversion_state import Conversion
from mgekit.data.input_spec import quote_names
from mgekit.errors import InputError
from mgekit.formats.weights import load_weights
from mgekit.formats.weights.pytorch import convert_shapes, unwrap_state_dict
from mgekit.graph.formatting import pluralize
from mgekit.graph.input_shapes import Shapes
from mgekit.graph.model import Model
from mgekit.transforms.edit import replace


def replace_weights(conversion: Conversion, model: Model, shapes: Shapes) -> Model:
    """Match each weight by its key in the generated PyTorch source, or by its own name."""
    from mgekit.export.pytorch.state_dict_keys import (
        AUXILIARY_KEYS,
        assign_weight_keys,
        derive_key_from_name,
    )

    weights = conversion.options.weights
    assert weights is not None
    if not isinstance(weights, Mapping):
        weights = load_weights(weights)
    keys = assign_weight_keys(model)
    vars_by_key = {
        var.name: var for var, key in keys.items() if var.name and derive_key_from_name(var) == key
    }
    vars_by_key |= {key: var for var, key in keys.items()}
    _, weights = unwrap_state_dict(weights, vars_by_key)
    arrays = {key: np.asarray(x) for key, x in weights.items() if not AUXILIARY_KEYS.fullmatch(key)}
    unknown = [key for key in arrays if key not in vars_by_key]
    if unknown or not arrays:
        raise InputError(
            f"the model has no weight for {quote_names(unknown) if arrays else 'any array'}; "
            f"its weights are {quote_names(keys.values())}"
        )
    # Numbered keys identify the same weights only if they were generated from this graph.
    numbered = {key for var, key in keys.items() if key != derive_key_from_name(var) and "." in key}
    numbered -= {
        key for var, key in keys.items() if set(var.dims) == {1}
    }  # older exports lack these
    if numbered & arrays.keys() and (missing := sorted(numbered - arrays.keys())):
        raise InputError(f"the weights lack {quote_names(missing)}, so they are another graph's")
    arrays = convert_shapes(arrays, {key: vars_by_key[key].dims for key in arrays})
    for key, array in arrays.items():
        if not np.isfinite(array).all() and np.isfinite(np.asarray(vars_by_key[key].value)).all():
            raise InputError(f"the new weight {key!r} must be finite, but contains NaN or infinity")
    conversion.notes.append(f"Replaced {len(arrays):,} of {pluralize(len(keys), 'weight')}.")
    return replace(model, {vars_by_key[key]: array for key, array in arrays.items()})
