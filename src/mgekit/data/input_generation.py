"""Generates the inputs, and chooses the input shapes, on which models are run and compared."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from mgekit import limits
from mgekit.dtypes import Array, DType
from mgekit.errors import InputError
from mgekit.graph.input_shapes import Shapes
from mgekit.graph.model import Model
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.rewrite import rewrite, walk_operators
from mgekit.graph.validation import check_size, translate_shape_errors
from mgekit.operators.core.tensors import WEIGHT_TYPES, resize_input

#: A value for each dynamic dimension, by its name.
type DimValues = dict[str, int]

#: The standard deviation of signed inputs in successive attempts.
_SIGNED_INPUT_STDS = (3, 1, 0.3)
#: A relative perturbation of a few float32 ULPs.
_PERTURBATION = 3e-7
#: The weight of the shuffled copy in `vary_values`.
_SHUFFLED_WEIGHT = 0.25
#: From this value on, a dimension grows by a network stride, since doubling an image is slow.
_LARGE_DIM = 64
#: The usual total strides of a convolutional network, of which its input must be a multiple.
_MIN_STRIDE, _MAX_STRIDE = 32, 64
#: The example value of a dynamic dimension other than the batch, where there is no model yet.
_DEFAULT_DIM = 64


def generate_inputs(
    model: Model, shapes: Mapping[str, Sequence[int]] | None = None
) -> dict[str, Array]:
    """Generate deterministic inputs. An input keeps its default value if that has the shape."""
    reshaped = set_example_shapes(model, shapes or {})
    check_tensor_sizes(reshaped)
    rng = np.random.default_rng(0)
    feeds = {}
    for var in reshaped.inputs:
        array = var.owner.tensors[0].array
        if array is None:
            array = generate_array(rng, var.dtype, _get_static_shape(var))
        feeds[str(var.name)] = array
    if any(map(_has_variable_integer_divisor, walk_operators(model.operators))):
        for var in reshaped.inputs:
            if var.dtype.is_integer and var.owner.tensors[0].source is None:
                array = feeds[str(var.name)]
                array[array == 0] = 1
    return feeds


def generate_array(rng: np.random.Generator, dtype: DType, shape: Sequence[int]) -> Array:
    # Floats in [0, 1) are valid for logarithms and roots. Wide integers are usually indices.
    if dtype.storage.kind not in "biu":
        return rng.random(shape, np.float32).astype(dtype.storage, copy=False)
    is_index = dtype.storage.kind == "b" or (dtype.bits > 8 and not dtype.is_quantized)
    low, high = (0, 1) if is_index else dtype.bounds
    return rng.integers(max(low, -255), min(high, 255), shape, dtype.storage, endpoint=True)


def generate_signed_inputs(
    feeds: Mapping[str, Array], names: Iterable[str], attempt: int = 0
) -> dict[str, Array]:
    """Generate normally distributed replacements for the float32 inputs among `names`."""
    rng = np.random.default_rng([1, attempt])
    std = _SIGNED_INPUT_STDS[attempt % len(_SIGNED_INPUT_STDS)]
    return {
        name: np.asarray(rng.normal(0, std, feeds[name].shape), np.float32)
        for name in names
        if feeds[name].dtype == np.float32
    }


def perturb_inputs(feeds: Mapping[str, Array]) -> dict[str, Array]:
    """Change the last few bits of each floating-point input."""
    rng = np.random.default_rng(2)
    perturbed = dict(feeds)
    for name, array in feeds.items():
        if array.dtype.kind not in "biu":
            factors = rng.uniform(1 - _PERTURBATION, 1 + _PERTURBATION, array.shape)
            perturbed[name] = array * np.asarray(factors, array.dtype)
    return perturbed


def shuffle_elements(array: Array, rng: np.random.Generator) -> Array:
    """Permute the elements, which keeps indices and masks in range."""
    return rng.permutation(array.ravel()).reshape(array.shape)


def vary_values(array: Array, rng: np.random.Generator) -> Array:
    """Derive another input: floats vary within their range, and other dtypes are permuted."""
    shuffled = shuffle_elements(array, rng)
    if array.dtype.kind != "f":
        return shuffled
    if array.size and array.min() == array.max():
        shuffled = array + rng.random(array.shape)
    return np.asarray((1 - _SHUFFLED_WEIGHT) * array + _SHUFFLED_WEIGHT * shuffled, array.dtype)


def resize_examples(
    examples: Mapping[str, Array], shapes: Mapping[str, Sequence[int]]
) -> dict[str, Array]:
    """Crop or tile the arrays that `shapes` names, and vary their values."""
    rng, arrays = np.random.default_rng(1), dict(examples)
    for name, shape in shapes.items():
        array = arrays[name]
        if array.ndim:
            indices = (np.arange(new) % old for new, old in zip(shape, array.shape))
            arrays[name] = vary_values(array[np.ix_(*indices)], rng)
    return arrays


def propose_dims(dims: Mapping[str, int]) -> list[DimValues]:
    """List other values to test for the dynamic dimensions `dims`, in order of preference."""
    return [grow_dims(dims), scale_dims(dims, 2), {name: dim + 1 for name, dim in dims.items()}]


def grow_dims(dims: Mapping[str, int], step_count: int = 1) -> DimValues:
    """Return larger values that keep the divisibility that a strided network requires.

    The values differ from one another, which exposes a graph that confuses two dimensions.
    """
    grown: DimValues = {}
    for name, dim in dims.items():
        step = max(dim, 1) if dim < _LARGE_DIM else max(_MIN_STRIDE, math.gcd(dim, _MAX_STRIDE))
        value = max(dim + step, 3) + (step_count - 1) * step
        while value in grown.values():
            value += step
        grown[name] = value
    return grown


def scale_dims(dims: Mapping[str, int], factor: float) -> DimValues:
    return {name: max(1, int(dim * factor)) for name, dim in dims.items()}


def make_odd_dims(dims: Mapping[str, int]) -> DimValues:
    """Return slightly larger odd values, which expose an assumption of divisibility."""
    return {name: (dim + 2 + 2 * index) | 1 for index, (name, dim) in enumerate(dims.items())}


def make_default_shape(shape: Sequence[int | str]) -> list[int]:
    """Replace the dynamic dimensions of an input that has no example shape."""
    return [
        (_DEFAULT_DIM if axis else 1) if isinstance(dim, str) else dim
        for axis, dim in enumerate(shape)
    ]


def bind_example_dims(model: Model, shapes: Shapes) -> dict[str, list[int]]:
    """Replace each dynamic dimension with the model's example value where it first occurs."""
    examples = {var.name: var.shape for var in model.inputs}
    values: DimValues = {}
    return {
        name: [
            values.setdefault(dim, example or 1) if isinstance(dim, str) else dim
            for dim, example in zip(shape, examples[name] or [1] * len(shape), strict=True)
        ]
        for name, shape in shapes.items()
    }


def set_example_shapes(model: Model, shapes: Mapping[str, Sequence[int]]) -> Model:
    """Infer the same operators again, with other example shapes for the inputs."""
    inputs = {var.name: var for var in model.inputs}
    for name, shape in shapes.items():
        example = inputs[name].shape
        if example is not None and len(shape) != len(example):
            raise InputError(
                f"input {name!r} must have rank {len(example)}, like {example}, got {tuple(shape)}"
            )
    changes = {inputs[name]: resize_input(inputs[name], shape) for name, shape in shapes.items()}
    with translate_shape_errors(changes.values()):
        return model.apply_mapping(rewrite(model.outputs, changes)) if changes else model


def check_tensor_sizes(model: Model) -> None:
    """Enforce the size limit of a run on inputs that the caller did not provide."""
    for op in walk_operators(model.operators):
        if op.type not in WEIGHT_TYPES:
            check_size(op, limits.TRIAL_BYTES)


def _has_variable_integer_divisor(op: Operator) -> bool:
    is_division = op.type == "Elemwise" and op.param.mode in ("FLOOR_DIV", "MOD")
    return is_division and op.inputs[1].dtype.is_integer and not op.inputs[1].is_known


def _get_static_shape(var: Var) -> list[int]:
    if not var.is_static:
        raise InputError(f"input {var.name!r} has no example shape; pass inputs= or shapes=")
    return [int(dim) for dim in var.dims]
