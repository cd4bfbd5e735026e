"""The PyTorch target, whose lowering leaves every weight unchanged.

The weights are lifted to graph inputs, so that no pass folds them. An operator for which PyTorch
has a layer or a function, and which ONNX decomposes, is lowered to a custom node.
"""

from collections.abc import Callable, Container
from dataclasses import replace
from typing import Any

import numpy as np

from mgekit import params
from mgekit.dtypes import FLOAT32
from mgekit.errors import UnsupportedError
from mgekit.export.pipeline import LoweringState, Target, lower_model
from mgekit.export.pytorch import operator_table
from mgekit.export.pytorch.state_dict_keys import (
    assign_weight_keys,
    skip_views,
)
from mgekit.export.pytorch.trainable_weights import find_trainable_weights
from mgekit.export.pytorch.translator import Weight
from mgekit.graph.input_shapes import Shapes
from mgekit.graph.model import Model
from mgekit.graph.nodes import Operator, Var, apply
from mgekit.graph.rewrite import rewrite
from mgekit.onnx_ir.emitter import Emitter, Lowering
from mgekit.onnx_ir.nodes import Graph, Value
from mgekit.operators.conv.geometry import convert_param
from mgekit.operators.core import tensors
from mgekit.operators.core.casts import lower_dequantize, lower_quantize
from mgekit.operators.random.inactive_dropout import get_inactive_drop_prob
from mgekit.transforms.passes import PEEPHOLE_RULE_TABLE, RewriteScope
from mgekit.transforms.passes.pattern_matching import PeepholeRule
from mgekit.transforms.simplify import simplify

_OPSET = 20
#: Elemwise modes that are one call in PyTorch, and several nodes in ONNX.
_CALLS = {
    "SILU": "F.silu({0})",
    "EXPM1": "{0}.expm1()",
    "LOG1P": "{0}.log1p()",
    "ERFC": "{0}.erfc()",
    "ERFINV": "{0}.erfinv()",
    "ATAN2": "torch.atan2({0}, {1})",
    "LOGSIGMOID": "F.logsigmoid({0})",
}
#: PyTorch has no 16-bit kernel for it.
_INVERSE_CALL = (
    "torch.linalg.inv({0}.to(torch.promote_types({0}.dtype, torch.float32))).to({0}.dtype)"
)


def create_target(weights: Container[Var] = ()) -> Target:
    """`weights` are the placeholders of the lifted weights, which are fused into layers."""
    rules = _build_rule_table(weights)

    def simplify_and_fuse_layers(state: LoweringState) -> LoweringState:
        is_supported = state.target.is_supported
        mapping = simplify(
            state.outputs,
            state.substitutions,
            is_supported,
            rules,
            state.exact,
            state.exact_outputs,
        )
        return state.apply_mapping(mapping)

    return Target(
        "PyTorch",
        _OPSET,
        graph_passes=[simplify_and_fuse_layers],
        lowerings=_LOWERINGS,
        check_nodes=lambda op, graph: operator_table.check_nodes(graph.nodes),
        marks_exact_nodes=False,
        # The input of a removed Identity keeps its name, which identifies the producing module.
        keeps_first_name=True,
    )


def lower_with_weights(model: Model, shapes: Shapes | None) -> tuple[Graph, dict[Value, Weight]]:
    """Return the lowered graph on the model's inputs, and the values in it that are weights."""
    keys = assign_weight_keys(model)
    placeholders = {var: tensors.input(key, var.dtype, var.dims) for var, key in keys.items()}
    target = create_target(set(placeholders.values()))
    target = replace(
        target,
        graph_passes=[_restore_dropouts, *target.graph_passes],
        lowerings={**target.lowerings, "Dropout": _lower_dropout, "Linspace": _lower_linspace},
    )
    graph, inputs, _ = lower_model(model, shapes, target, lifted_weights=placeholders)
    weights, trainable = {}, find_trainable_weights(model, keys)
    for value, (var, key) in zip(graph.inputs[len(inputs) :], keys.items()):
        assert var.value is not None
        weights[value] = Weight(key, var.value, var in trainable)
    return Graph(graph.inputs[: len(inputs)], graph.outputs, graph.nodes), weights


def _restore_dropouts(state: LoweringState) -> LoweringState:
    """Replace the Identity of each inactive dropout, which the simplifier would remove."""

    def restore_dropout(op: Operator) -> Var | None:
        if op.type != "Identity" or (drop_prob := get_inactive_drop_prob(op)) is None:
            return None
        return Operator("Dropout", op.inputs, [params.Dropout(drop_prob)], config=op.config).output

    return state.apply_mapping(rewrite(state.outputs, visit=restore_dropout))


def _lower_dropout(op: Operator, g: Emitter, x: Value) -> Any:
    """A dropout that was active in the model stays active. Any other follows the module's mode."""
    if (drop_prob := get_inactive_drop_prob(op)) is None:
        return NotImplemented
    y = g.op("Call", x, text=f"F.dropout({{0}}, {drop_prob!r}, self.training)")
    return [y, g.const(0, "uint8")]


def _lower_linspace(op: Operator, g: Emitter, start: Value, stop: Value, count: Value) -> Value:
    """Avoid float64, which MPS lacks. Dividing last, or by a factor, keeps integers exact."""
    start, stop = (g.cast(g.scalar(x), "float32") for x in (start, stop))
    size = g.index(g.scalar(count))
    intervals = g.cast(g.op("Max", size - 1 if op.param.endpoint else size, 1), "float32")
    indices, span = g.cast(g.op("Range", 0, size, 1), "float32"), stop - start
    step = span / intervals
    is_integral = g.op("Equal", g.op("Round", step), step)
    return start + g.op("Where", is_integral, indices * step, indices * span / intervals)


def _build_rule_table(weights: Container[Var]) -> dict[str, list[PeepholeRule]]:
    """Return the simplifier's rules, after those that fuse lifted `weights` into layers."""

    def fuse_linear(op: Operator, scope: RewriteScope) -> Var | None:
        is_float32 = (
            op.param.format == "DEFAULT" and op.output.dtype == op.inputs[0].dtype == FLOAT32
        )
        can_fuse = is_float32 and not op.param.transposeA and op.inputs[1] in weights
        return apply("Linear", op.inputs, op.param) if can_fuse else None

    def fuse_into_layer(op: Operator, scope: RewriteScope) -> Var | None:
        for y, other in (op.inputs, op.inputs[::-1]):
            if (
                skip_views(other) in weights
                and y.shape
                and y.dims == op.output.dims
                and not y.index
            ):
                fuse = _FUSIONS.get((op.param.mode, y.owner.type))
                if fuse and scope.is_single_use(y, y.owner.type) and y.dtype == other.dtype:
                    return fuse(y.owner, other)
        return None

    added: dict[str, list[PeepholeRule]] = {
        "MatrixMul": [fuse_linear],
        "ADD": [fuse_into_layer],
        "MUL": [fuse_into_layer],
    }
    return {
        op_type: added.get(op_type, []) + PEEPHOLE_RULE_TABLE.get(op_type, [])
        for op_type in added | PEEPHOLE_RULE_TABLE
    }


def _is_vector_along(weight: Var, y: Var, axis: int) -> bool:
    expected_shape = [dim if i == axis % y.ndim else 1 for i, dim in enumerate(y.dims)]
    return [1] * (y.ndim - weight.ndim) + list(weight.dims) == expected_shape


def _fuse_conv_bias(layer: Operator, bias: Var) -> Var | None:
    is_nchw = (layer.param.format, layer.param.mode) == ("NCHW", "CROSS_CORRELATION")
    if not is_nchw or layer.output.dtype != FLOAT32 or not _is_vector_along(bias, layer.output, 1):
        return None
    if layer.type == "Convolution":
        inputs = [*layer.inputs, bias.reshape(1, -1, 1, 1)]
        return apply("ConvBias", inputs, convert_param(layer.param, params.ConvBias))
    if len(layer.inputs) != 2:
        return None
    return apply("Deconvolution", [*layer.inputs[::-1], bias.reshape(-1)], layer.param)


def _fuse_linear_bias(layer: Operator, bias: Var) -> Var | None:
    can_fuse = len(layer.inputs) == 2 and _is_vector_along(bias, layer.output, -1)
    return layer.copy([*layer.inputs, bias.reshape(-1)]).output if can_fuse else None


def _create_norm_fusion(index: int, neutral: int) -> Callable[[Operator, Var], Var | None]:
    """A norm that was fused from its decomposition has constant ones and zeros as its weights."""

    def fuse_weight(norm: Operator, weight: Var) -> Var | None:
        inputs = list(norm.inputs)
        if len(inputs) != 3 or inputs[1].ndim != 1 or not _is_vector_along(weight, norm.output, -1):
            return None
        pairs = ((inputs[index], neutral), (inputs[2], 0))
        if not all(var.is_known and np.all(var.value == value) for var, value in pairs):
            return None
        inputs[index] = weight.reshape(-1)
        return norm.copy(inputs).output

    return fuse_weight


_FUSIONS = {
    ("ADD", "Convolution"): _fuse_conv_bias,
    ("ADD", "ConvolutionBackwardData"): _fuse_conv_bias,
    ("ADD", "Linear"): _fuse_linear_bias,
    ("MUL", "LayerNorm"): _create_norm_fusion(1, 1),
    ("ADD", "LayerNorm"): _create_norm_fusion(2, 0),
}


def _emit_norm_outputs(op: Operator, g: Emitter, index: int, result: Callable[[], Value]) -> Any:
    """Return the outputs of a norm, or NotImplemented if its statistics are used."""
    main = op.outputs[index]
    if main.dtype != FLOAT32 or any(g.is_needed(var) for var in op.outputs if var is not main):
        return NotImplemented
    return [result() if var is main else g.const(0, "uint8") for var in op.outputs]


def _lower_batch_norm(op: Operator, g: Emitter, x: Value, *weights: Value) -> Any:
    p, scale = op.param, op.inputs[1]
    if p.fwd_mode != "INFERENCE" or not _is_vector_along(scale, op.inputs[0], 1):
        return NotImplemented
    flat = [g.reshape(weight, [-1]) for weight in weights]
    momentum = p.avg_factor if 0 <= p.avg_factor < 1 else 0.1
    return _emit_norm_outputs(
        op, g, -1, lambda: g.op("BatchNorm", x, *flat, eps=p.epsilon, momentum=momentum)
    )


def _lower_group_norm(op: Operator, g: Emitter, x: Value, *weights: Value) -> Any:
    if op.param.format != "NCHW":
        return NotImplemented
    flat, p = [g.reshape(weight, [-1]) for weight in weights], op.param
    return _emit_norm_outputs(
        op, g, 0, lambda: g.op("GroupNorm", x, *flat, groups=p.group, eps=p.eps)
    )


def _lower_linear(op: Operator, g: Emitter, x: Value, weight: Value, *bias: Value) -> Any:
    if op.param.transposeB:
        return g.op("Linear", x, weight, *bias)
    y = g.op("MatMul", x, weight)
    return y + bias[0] if bias else y


def _lower_elemwise(op: Operator, g: Emitter, *values: Value) -> Any:
    mode, dtype = op.param.mode, op.output.dtype
    if mode in ("FLOOR_DIV", "MOD") and dtype == "int32":
        # These round toward negative infinity as in Python, so they can run on Python scalars.
        return g.op("FloorDiv", *values) if mode == "FLOOR_DIV" else NotImplemented
    if mode in _CALLS and dtype == FLOAT32:
        return g.op("Call", *values, text=_CALLS[mode])
    return NotImplemented


def _has_sub_byte_output(op: Operator) -> bool:
    """One LSB of 4 bits is so large that a single misrounded value changes a network's output."""
    return op.output.dtype.is_quantized and op.output.dtype.bits < 8


def _reject_sub_byte_conv(op: Operator, g: Emitter, *values: Value) -> Any:
    """The decomposition accumulates in integers, whereas the lowering would round in float32."""
    if _has_sub_byte_output(op):
        raise UnsupportedError(f"an output of {op.output.dtype} requires an exact accumulator")
    return NotImplemented


def _lower_sub_byte_cast(op: Operator, g: Emitter, x: Value) -> Any:
    if not _has_sub_byte_output(op):
        return NotImplemented
    source = op.inputs[0].dtype
    x = lower_dequantize(g, x, source) if source.is_quantized else x
    return lower_quantize(g, x, op.output.dtype, exact=True)


_LOWERINGS: dict[str, Lowering] = {
    "ConvBias": _reject_sub_byte_conv,
    "TypeCvt": _lower_sub_byte_cast,
    "BatchNorm": _lower_batch_norm,
    "GroupNorm": _lower_group_norm,
    "Linear": _lower_linear,
    "Elemwise": _lower_elemwise,
    "MatrixInverse": lambda op, g, x: g.op("Call", x, text=_INVERSE_CALL),
}
