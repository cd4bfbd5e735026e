"""Proves that a model computes each sample of a batch as it would compute that sample alone."""

from collections.abc import Mapping, Sequence

import numpy as np

from mgekit.errors import MgekitError
from mgekit.graph.model import Model
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.rewrite import rewrite
from mgekit.operators.core.tensors import resize_input

# An operator of these sets treats its samples separately, provided that the batch is axis 0 of its
# result. Reducing, concatenating, transposing or contracting that axis shows in the shape.

#: Any operand may have a batch axis.
_VARIADIC_TYPES = {"Elemwise", "ElemwiseMultiType", "Where", "Concat", "BatchedMatrixMul"}
#: Only the first operand may have one.
_UNARY_TYPES = {
    *("Convolution", "Convolution3D", "ConvBias", "Deconvolution", "MatrixMul", "Linear"),
    *("Pooling", "AdaptivePooling", "Resize", "Resize3D", "LRN", "GroupNorm", "InstanceNorm"),
    *("TypeCvt", "PowC", "FakeQuant", "Identity", "Copy", "MarkNoBroadcastElemwise", "CvtColor"),
    *("Reshape", "Broadcast", "Dimshuffle", "AxisAddRemove", "Split", "Reduce", "Argmax", "Argmin"),
    *("BatchNorm", "LayerNorm", "Softmax", "Cumsum", "Subtensor", "Padding"),
}
#: The other operands only specify the shape of the result.
_TARGET_SHAPE_TYPES = {"Reshape", "Broadcast", "Reduce"}


def is_batch_independent(
    model: Model, shapes: Mapping[str, Sequence[int]], input_name: str, batch_size: int
) -> bool:
    """Whether concatenating samples along axis 0 of `input_name` concatenates their outputs.

    `shapes` has the input shapes for one sample. The graph is inferred for one sample and for
    `batch_size`, and each operator must be known to keep the samples apart. False means unproven.
    """
    inputs = {str(var.name): var for var in model.inputs}
    batch_shape = (batch_size, *shapes[input_name][1:])
    try:
        single, batched = (
            rewrite(model.outputs, {inputs[x]: resize_input(inputs[x], dims[x]) for x in dims})
            for dims in (shapes, {**shapes, input_name: batch_shape})
        )
    except MgekitError:  # such as a Reshape to a hard-coded batch size
        return False

    def has_batch_axis(var: Var) -> bool:
        a, b = single.get(var, var), batched.get(var, var)
        if not (a.is_static and b.is_static):
            return False
        return a.dims[0] == 1 and b.dims == (batch_size, *a.dims[1:])

    def has_same_value(var: Var) -> bool:
        a, b = single.get(var, var).value, batched.get(var, var).value
        return a is not None and b is not None and np.array_equal(a, b)

    if not has_batch_axis(inputs[input_name]):
        return False
    used = {var for op in model.operators for var in op.inputs} | set(model.outputs)
    #: The tensors with a row for each sample, and those that may depend on the batch size.
    per_sample, size_dependent = {inputs[input_name]}, set[Var]()
    for op in model.operators:
        if not (op.rules.pure or op.rules.holds_tensors):
            return False
        if op.type == "GetVarShape" or per_sample.isdisjoint(op.inputs):
            if any(var in per_sample or var in size_dependent for var in op.inputs):
                size_dependent.update(var for var in op.outputs if not has_same_value(var))
            continue
        results = used.intersection(op.outputs)
        if not (all(map(has_batch_axis, results)) and _separates_samples(op, per_sample)):
            return False
        if op.type not in _TARGET_SHAPE_TYPES and not size_dependent.isdisjoint(op.inputs):
            return False
        per_sample.update(results)
    return per_sample.issuperset(model.outputs)


def _separates_samples(op: Operator, per_sample: set[Var]) -> bool:
    """Check the cases that the shape of the result does not reveal."""
    indices = {index for index, var in enumerate(op.inputs) if var in per_sample}
    rank = op.inputs[min(indices)].ndim
    if op.type in _VARIADIC_TYPES:
        return all(op.inputs[index].ndim == op.outputs[0].ndim for index in indices)
    if op.type == "ConvolutionBackwardData":  # the filter comes first
        return indices == {1}
    residual_indices = {3} if op.type == "ConvBias" else set()
    if op.type not in _UNARY_TYPES or indices - residual_indices != {0}:
        return False
    match op.type:
        case "BatchNorm":
            return bool(op.param.fwd_mode == "INFERENCE")
        case "LayerNorm":
            return bool(op.param.normalized_dim < rank)
        case "Softmax" | "Cumsum":
            return 0 < abs(op.param.axis) < rank
        case "Subtensor":
            return all(item.axis % rank for item in op.param.items)
        case "Broadcast":
            return op.output.ndim == rank
    return True
