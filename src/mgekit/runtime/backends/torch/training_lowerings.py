"""Lowerings of the operators of a training step to PyTorch's own kernels.

Each keeps MegEngine's gradient at ties, and leaves the forms that it lacks to the decomposition.
"""

from collections.abc import Mapping
from typing import Any

from mgekit.dtypes import FLOAT32
from mgekit.export.pytorch.translator import format_literal
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.shapes import UnknownSize
from mgekit.onnx_ir.emitter import Emitter, Lowering
from mgekit.onnx_ir.nodes import Value
from mgekit.operators.conv.geometry import Geometry, get_geometry
from mgekit.operators.conv.kernels import lower_filter
from mgekit.operators.indexing.slicing import build_index_key

#: Elemwise modes that are one kernel if their operands have the same shape.
_SAME_SHAPE_CALLS = {
    "RELU6": "F.relu6({0})",
    "SWITCH_GT0": "torch.ops.aten.threshold_backward({1}, {0}, 0)",
    "RELU6_GRAD": "torch.ops.aten.hardtanh_backward({1}, {0}, 0, 6)",
    "SIGMOID_GRAD": "torch.ops.aten.sigmoid_backward({1}, {0})",
    "TANH_GRAD": "torch.ops.aten.tanh_backward({1}, {0})",
    "SILU_GRAD": "torch.ops.aten.silu_backward({1}, {0})",
    "GELU_GRAD": "torch.ops.aten.gelu_backward({1}, {0})",
}
_BROADCASTING_CALLS = {
    "FUSE_MUL_ADD3": "training.add_product({0}, {1}, {2})",
    "PRELU_GRAD": "torch.where({0} < 0, {1} * {2}, {1})",
}


def _format_call(function: str, operand_count: int, *arguments: Any) -> str:
    """Return the template of a call. A string among `arguments` is source code."""
    operands = [f"{{{index}}}" for index in range(operand_count)]
    return f"{function}({', '.join([*operands, *map(str, arguments)])})"


def _emit_call(g: Emitter, function: str, values: list[Value], *arguments: Any) -> Value:
    return g.op("Call", *values, text=_format_call(function, len(values), *arguments))


def _is_nonempty_float(*variables: Var) -> bool:
    return all(var.dtype in ("float32", "float16") and 0 not in var.dims for var in variables)


def _lower_elemwise(op: Operator, g: Emitter, *values: Value) -> Any:
    has_one_shape = all(var.dims == op.output.dims for var in op.inputs)
    text = _SAME_SHAPE_CALLS.get(op.param.mode) if has_one_shape else None
    text = text or _BROADCASTING_CALLS.get(op.param.mode)
    if text is None or not _is_nonempty_float(op.output):
        return NotImplemented
    return g.op("Call", *values, text=text)


def _get_float_geometry(op: Operator, weight: Var) -> Geometry | None:
    geometry = get_geometry(op.param, weight)
    is_supported = geometry.is_canonical and _is_nonempty_float(*op.inputs, op.output)
    return geometry if is_supported else None


def _get_window_arguments(geometry: Geometry, weight: Var) -> list[Any]:
    group_count = int(weight.dims[0]) if geometry.grouped else 1
    return [*map(list, (geometry.strides, geometry.pads, geometry.dilations)), group_count]


def _lower_convolution(op: Operator, g: Emitter, x: Value, weight: Value) -> Any:
    if _get_float_geometry(op, op.inputs[1]) is None:
        return NotImplemented
    converted = _emit_call(g, "training.to_convolution_format", [x])
    converted.dims = x.dims
    return op.rules.lower(op, g, converted, weight)


def _lower_input_gradient(op: Operator, g: Emitter, weight: Value, dy: Value, *like: Value) -> Any:
    geometry = _get_float_geometry(op, op.inputs[0])
    if geometry is None or not like:
        return NotImplemented
    weight = lower_filter(g, geometry, weight, op.inputs[0].dims)
    arguments = _get_window_arguments(geometry, op.inputs[0])
    return _emit_call(g, "training.compute_input_gradient", [weight, dy, *like], *arguments)


def _lower_filter_gradient(op: Operator, g: Emitter, x: Value, dy: Value, like: Value) -> Any:
    geometry = _get_float_geometry(op, op.inputs[2])
    if geometry is None:
        return NotImplemented
    weight = lower_filter(g, geometry, like, op.inputs[2].dims)
    arguments = _get_window_arguments(geometry, op.inputs[2])
    gradient = _emit_call(g, "training.compute_filter_gradient", [x, dy, weight], *arguments)
    return g.op("Reshape", gradient, g.op("Shape", like)) if geometry.grouped else gradient


def _is_per_channel(x: Var, scale: Var) -> bool:
    is_vector = scale.dims == (1, x.dims[1], 1, 1) and scale.dtype == FLOAT32
    return is_vector and _is_nonempty_float(x)


def _lower_batch_norm(op: Operator, g: Emitter, x: Value, *weights: Value) -> Any:
    if op.param.fwd_mode != "TRAINING" or not _is_per_channel(*op.inputs[:2]):
        return NotImplemented
    options = (
        f"factor={format_literal(op.param.avg_factor)}",
        f"eps={format_literal(op.param.epsilon)}",
    )
    text = _format_call("training.normalize_batch", len(op.inputs), *options)
    dtypes = ["float32"] * (len(op.outputs) - 2) + [x.dtype]
    *statistics, y = g.ops("Call", x, *weights, results=dtypes, text=text)
    return [*statistics, g.const([], "uint8"), y]


def _lower_batch_norm_gradients(op: Operator, g: Emitter, *values: Value) -> Any:
    if not _is_per_channel(op.inputs[0], op.inputs[4]):
        return NotImplemented
    function = "training.compute_batch_norm_gradients"
    text = _format_call(function, 5, format_literal(op.param.epsilon))
    return g.ops("Call", *values[:5], results=["float32", "float32", values[0].dtype], text=text)


def _has_native_layer_norm(op: Operator) -> bool:
    x = op.inputs[0]
    return op.param.affine and x.dtype == FLOAT32 and op.param.normalized_dim < x.ndim


def _lower_layer_norm(op: Operator, g: Emitter, *values: Value) -> Any:
    if not _has_native_layer_norm(op):
        return NotImplemented
    text = _format_call("training.normalize_layer", 3, format_literal(op.param.eps))
    return g.ops("Call", *values, results=["float32"] * 3, text=text)


def _lower_layer_norm_gradients(op: Operator, g: Emitter, *values: Value) -> Any:
    if not _has_native_layer_norm(op):
        return NotImplemented
    text = _format_call("training.compute_layer_norm_gradients", 5)
    return g.ops("Call", *values, results=["float32"] * 3, text=text)


def _lower_softmax_gradient(op: Operator, g: Emitter, y: Value, dy: Value) -> Any:
    if not _is_nonempty_float(op.output):
        return NotImplemented
    function = "torch.ops.aten._softmax_backward_data"
    return _emit_call(g, function, [dy, y], int(op.param.axis), f"torch.{y.dtype}")


def _lower_pooling_gradient(op: Operator, g: Emitter, x: Value, y: Value, dy: Value) -> Any:
    p = op.param
    if p.format != "NCHW" or not _is_nonempty_float(*op.inputs):
        return NotImplemented
    geometry = [p.window_h, p.window_w], [p.stride_h, p.stride_w], [p.pad_h, p.pad_w]
    if p.mode == "MAX":
        return _emit_call(g, "training.compute_max_pool_gradient", [x, y, dy], *geometry)
    if 2 * p.pad_h > p.window_h or 2 * p.pad_w > p.window_w:
        return NotImplemented
    function = "torch.ops.aten.avg_pool2d_backward"
    return _emit_call(g, function, [dy, x], *geometry, False, p.mode == "AVERAGE", None)


def _lower_slice_addition(op: Operator, g: Emitter, x: Value, value: Value, *indices: Value) -> Any:
    arrays: list[Any] = [index.array for index in indices]
    if any(array is None for array in arrays) or not _is_nonempty_float(op.output):
        return NotImplemented
    key = build_index_key(op, arrays)
    if any(isinstance(k, slice) and (k.step or 1) < 0 for k in key):
        return NotImplemented
    return _emit_call(g, "training.add_to_slice", [x, value], key)


def _lower_reduce(op: Operator, g: Emitter, x: Value, *target: Value) -> Any:
    """A sum whose axes are known only at run time, which is the gradient of a broadcast."""
    try:
        op.rules.get_reduced_axes(op)  # type: ignore[attr-defined]
    except UnknownSize:
        if op.param.mode == "SUM" and op.inputs[0].dtype.is_float:
            return g.op("Call", x, *target, text="training.sum_to_shape({0}, {1}.tolist())")
    return NotImplemented


_LOWERINGS: dict[str, Lowering] = {
    "Elemwise": _lower_elemwise,
    "Convolution": _lower_convolution,
    "ConvolutionBackwardData": _lower_input_gradient,
    "Convolution3DBackwardData": _lower_input_gradient,
    "ConvolutionBackwardFilter": _lower_filter_gradient,
    "Convolution3DBackwardFilter": _lower_filter_gradient,
    "BatchNorm": _lower_batch_norm,
    "BatchNormBackward": _lower_batch_norm_gradients,
    "LayerNorm": _lower_layer_norm,
    "LayerNormBackward": _lower_layer_norm_gradients,
    "SoftmaxBackward": _lower_softmax_gradient,
    "PoolingBackward": _lower_pooling_gradient,
    "IncrSubtensor": _lower_slice_addition,
    "Reduce": _lower_reduce,
}


def add_training_lowerings(lowerings: Mapping[str, Lowering]) -> dict[str, Lowering]:
    """Return `lowerings`, with those of this module tried first."""

    def lower_operator(op: Operator, g: Emitter, *values: Value) -> Any:
        result = _LOWERINGS[op.type](op, g, *values)
        if result is NotImplemented and op.type in lowerings:
            return lowerings[op.type](op, g, *values)
        return result

    return {**lowerings, **dict.fromkeys(_LOWERINGS, lower_operator)}
