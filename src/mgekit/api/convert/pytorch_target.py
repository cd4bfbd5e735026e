"""The PyTorch target."""

import contextlib
import functools
import importlib.util
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mgekit.api.convert.export_driver import StagedFiles
from mgekit.dtypes import Array, get_numpy_dtype
from mgekit.errors import FormatError, InputError, RunError, UnsupportedError
from mgekit.formats import files, input_protection
from mgekit.formats.weights import read_weight_tree
from mgekit.graph.input_shapes import Shapes
from mgekit.graph.model import Model
from mgekit.verification.comparator import RunFunction
from mgekit.verification.reference_runner import InputArrays


def write_pytorch(model: Model, shapes: Shapes, staged: StagedFiles) -> RunFunction:
    import safetensors.numpy

    from mgekit.export.pytorch import export_id, to_source

    conversion, target = staged.conversion, staged.conversion.target
    with conversion.source.prefix_errors():
        source_code, state_dict = to_source(model, shapes)
    weights_path = os.path.splitext(target)[0] + ".safetensors"
    if weights_path == target:
        raise InputError(
            f"{files.get_display_name(target)}: this path is needed for the weights; use a "
            ".py target"
        )
    _check_weights_file_is_replaceable(weights_path, target, state_dict)
    weights_file, source_file = staged.open_file(weights_path), staged.open_file(target)
    files.write_all(source_file, source_code.encode())
    arrays = {key: np.require(array, None, "C") for key, array in state_dict.items()}
    metadata = {export_id.METADATA_KEY: export_id.find_export_id(source_code)}
    files.write_all(weights_file, safetensors.numpy.save(arrays, metadata))
    staged.cleanup.callback(_remove_cached_bytecode, target)
    conversion.notes.append(
        f"The weights are in {weights_path}, which must stay beside the source."
    )

    @functools.cache
    def load_module() -> Any:
        # This executes only generated code, in which every string from the model is escaped.
        namespace: dict[str, Any] = {"__file__": target, "__name__": "converted"}
        exec(compile(source_code, target, "exec"), namespace)
        return namespace["load"](weights_file.name)

    def run_module(feeds: InputArrays) -> Sequence[Array]:
        try:
            import torch
        except ImportError:
            raise UnsupportedError(
                "checking the generated source requires PyTorch; install mgekit[torch], or pass "
                "check=False"
            ) from None
        arrays = [np.array(feeds[str(v.name)], v.dtype.storage, ndmin=1) for v in model.inputs]
        try:
            # Layers initialize their weights randomly, which must not advance the host's RNG.
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                outputs = load_module()(*map(_to_tensor, arrays))
            return [_to_array(x) for x in (outputs if isinstance(outputs, tuple) else [outputs])]
        except Exception as error:  # PyTorch raises errors of many types
            raise RunError(f"PyTorch failed: {' '.join(str(error).split())[:400]}") from error

    return run_module


def _check_weights_file_is_replaceable(
    path: str, target: str, state_dict: Mapping[str, Array]
) -> None:
    """A file at `path` must contain the new weights, or those that the old `target` was given."""
    from mgekit.export.pytorch.export_id import compute_weights_digest, find_export_id

    input_protection.check_outputs(path)
    if not os.path.lexists(path):
        return
    with (
        input_protection.suspend_registration(),
        contextlib.suppress(FormatError, UnsupportedError),
    ):
        if os.path.isfile(path):
            digest = compute_weights_digest(dict(read_weight_tree(path).iter_arrays()))
            if digest == compute_weights_digest(state_dict):
                return
            if find_export_id(str(files.read_bytes(target), "utf-8", "replace")).endswith(digest):
                return
    raise InputError(
        f"{files.get_display_name(path)}: the weights of {files.get_display_name(target)} would "
        "overwrite this file, which was not written for that target or has changed since; move "
        "it, or choose another target"
    )


def _remove_cached_bytecode(path: str) -> None:
    """Python would import the old bytecode of a source with the same size and mtime in seconds."""
    with contextlib.suppress(OSError):
        os.unlink(importlib.util.cache_from_source(path))


def _to_tensor(array: Array) -> Any:
    import torch

    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.astype(np.float32)).bfloat16()
    return torch.from_numpy(array)


def _to_array(tensor: Any) -> Array:
    if str(tensor.dtype) == "torch.bfloat16":
        return np.asarray(tensor.detach().float().numpy(), get_numpy_dtype("bfloat16"))
    return np.array(tensor.detach().numpy())
