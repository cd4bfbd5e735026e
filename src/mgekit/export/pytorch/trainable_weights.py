"""Classification of a model's float tensors as learnt parameters or as constant buffers."""

from collections.abc import Mapping

import numpy as np

from mgekit.dtypes import Array
from mgekit.export.pytorch.state_dict_keys import derive_key_from_name
from mgekit.graph.model import Model
from mgekit.graph.nodes import Var


def find_trainable_weights(model: Model, keys: Mapping[Var, str]) -> set[Var]:
    """Return the weights among `keys` that training should update.

    A file that was optimized, or imported from ONNX, stores learnt weights as unnamed constants.
    Those are told from grids, masks and input statistics by their values and their position.
    """
    trainable = {
        var
        for var, key in keys.items()
        if var.owner.type != "ImmutableTensor" or derive_key_from_name(var) or "." in key
    }
    #: For each tensor that is computed from stored ones alone, those that may be learnt.
    candidates = {var: {var} for var in keys if _has_learnt_values(np.asarray(var.value))}
    activations, features = set(model.inputs), set[Var]()
    for op in model.operators:
        sources = set[Var]().union(*(candidates.get(x, ()) for x in op.inputs))
        if activations.isdisjoint(op.inputs):
            candidates.update((y, sources) for y in op.outputs if op.inputs)
            continue
        activations.update(op.outputs)
        is_after_layer = not features.isdisjoint(op.inputs)
        if is_after_layer or op.type != "Elemwise":
            trainable |= sources
        if is_after_layer or (sources and op.type != "Elemwise"):
            features.update(op.outputs)
    return trainable


def _has_learnt_values(array: Array) -> bool:
    """False for a mask, a uniform grid, and a table of round numbers such as anchor sizes."""
    values = np.unique(array.ravel()[: 1 << 16]).astype(np.float64)
    if not np.isfinite(values).all() or np.all(values * 64 % 1 == 0):
        return False
    steps = np.diff(values)
    return len(values) == array.size <= 2 or not np.allclose(steps, steps[:1], rtol=1e-2, atol=0)
