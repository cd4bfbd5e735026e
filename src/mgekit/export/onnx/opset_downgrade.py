"""The IR pass for opsets 11 to 16, which rewrites the opset 17 nodes that lowerings emit."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from mgekit.errors import UnsupportedError
from mgekit.export.onnx.float_layers import expand_dequantize
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Graph, Node, Value
from mgekit.onnx_ir.rewrite import GraphRewriter, Replacement

_EMITTED_OPSET = 17
_INT64_MAX = np.iinfo(np.int64).max
#: These have no equivalent in an earlier opset. Before opset 16, RoiAlign widens every region to
#: at least one pixel.
_MIN_OPSETS = {"GridSample": 16, "RoiAlign": 16, "Trilu": 14, "Einsum": 12}

#: `(g, node, *inputs)` returns the outputs of the downgraded nodes, or None to keep the node.
_Rule = Callable[..., Any]
#: By node type, the first opset that needs no rule, and the rule.
_RULES: dict[str, tuple[int, _Rule]] = {}


def downgrade_opset(graph: Graph) -> Graph:
    """Rewrite the nodes that `graph.opset` lacks, or raise `UnsupportedError`."""
    return _OpsetDowngrader.apply(graph) if graph.opset < _EMITTED_OPSET else graph


class _OpsetDowngrader(GraphRewriter):
    revisits_replacements = True

    def rewrite_node(self, node: Node) -> Replacement:
        g = self.emitter
        if any(x and x.dtype == "bfloat16" for x in (*node.inputs, *node.outputs)):
            g.require_opset(13)
        g.require_opset(_MIN_OPSETS.get(node.op_type, 0))
        native_opset, rule = _RULES.get(node.op_type, (0, None))
        return rule(g, node, *node.inputs) if rule and g.opset < native_opset else None


def _register_downgrade(opset: int, *op_types: str) -> Callable[[_Rule], _Rule]:
    def register_rule(rule: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(op_types, (opset, rule)))
        return rule

    return register_rule


def _emit_copy(g: Emitter, node: Node, *inputs: Any, **attributes: Any) -> list[Value]:
    """Emit a copy of `node` on `inputs`, with `attributes` overridden. None removes one."""
    results = [y.dtype for y in node.outputs]
    return g.ops(node.op_type, *inputs, results=results, **node.attributes | attributes)


def _is_integer(x: Value) -> bool:
    return "int" in x.dtype


@_register_downgrade(17, "LayerNormalization")
def _downgrade_layer_norm(
    g: Emitter, node: Node, x: Value, weight: Value, bias: Value | None = None
) -> Any:
    axes, x_float32 = range(node.attributes["axis"], 0), g.cast(x, "float32")
    centred = x_float32 - g.reduce("ReduceMean", x_float32, axes)
    variance = g.reduce("ReduceMean", g.op("Pow", centred, 2), axes)
    y = g.cast(centred / g.op("Sqrt", variance + node.attributes["epsilon"]), x.dtype) * weight
    return y if bias is None else y + bias


@_register_downgrade(16, "ScatterElements")
def _check_scatter_reduction(g: Emitter, node: Node, *inputs: Value) -> None:
    if "reduction" in node.attributes:
        g.require_opset(16)


@_register_downgrade(15, "Shape")
def _downgrade_shape_slice(g: Emitter, node: Node, x: Value) -> Any:
    if not node.attributes:
        return None
    start, end = node.attributes.get("start", 0), node.attributes.get("end", _INT64_MAX)
    return g.op("Slice", g.op("Shape", x), [start], [end], [0])


@_register_downgrade(14, "HardSwish")
def _downgrade_hard_swish(g: Emitter, node: Node, x: Value) -> Any:
    return x * g.op("HardSigmoid", x, alpha=1 / 6, beta=0.5)


@_register_downgrade(14, "Relu")
def _downgrade_integer_relu(g: Emitter, node: Node, x: Value) -> Any:
    return g.op("Max", x, 0) if _is_integer(x) else None


@_register_downgrade(14, "CumSum")
def _downgrade_float16_cumsum(g: Emitter, node: Node, x: Value, axis: Value) -> Any:
    if x.dtype != "float16":
        return None
    return g.cast(g.op("CumSum", g.cast(x, "float32"), axis, **node.attributes), x.dtype)


@_register_downgrade(14, "Reshape")
def _downgrade_reshape(g: Emitter, node: Node, x: Value, shape: Value) -> Any:
    """Without `allowzero`, a 0 copies the input's dimension. Only an empty tensor is affected."""
    if "allowzero" not in node.attributes:
        return None
    if shape.array is not None and 0 in shape.array:
        return g.const(np.zeros(shape.array), x.dtype)
    return _emit_copy(g, node, x, shape, allowzero=None)


@_register_downgrade(13, "Squeeze", "Unsqueeze", "ReduceSum")
def _move_axes_to_attribute(g: Emitter, node: Node, x: Value, axes: Value | None = None) -> Any:
    if axes is None:
        return None
    if axes.array is None:
        raise UnsupportedError(
            f"{node.op_type} with dynamic axes needs opset 13 or later, got opset {g.opset}"
        )
    if not axes.array.size:
        return x
    return _emit_copy(g, node, x, axes=axes.array.tolist(), noop_with_empty_axes=None)


@_register_downgrade(13, "Split")
def _downgrade_split(g: Emitter, node: Node, x: Value, sizes: Value | None = None) -> Any:
    if sizes is None:
        return None
    if sizes.array is not None:
        return _emit_copy(g, node, x, split=sizes.array.tolist())
    ends = g.op("CumSum", sizes, g.const(0, "int64"))
    bounds = [[0], *(g.op("Gather", ends, [i]) for i in range(len(node.outputs)))]
    axis = [node.attributes["axis"]]
    return [g.op("Slice", x, start, end, axis) for start, end in itertools.pairwise(bounds)]


@_register_downgrade(13, "Softmax", "LogSoftmax")
def _downgrade_softmax(g: Emitter, node: Node, x: Value) -> Any:
    """Before opset 13 it normalizes over all axes from `axis` on, so `axis` is moved to the end."""
    axis = node.attributes["axis"]
    if axis == -1 or (x.dims and axis == len(x.dims) - 1):
        return None
    if x.dims is None:
        raise UnsupportedError(
            f"{node.op_type} on an input of unknown rank needs opset 13 or later, "
            f"got opset {g.opset}"
        )
    order = list(range(len(x.dims)))
    order[axis], order[-1] = order[-1], order[axis]
    y = g.op(node.op_type, g.op("Transpose", x, perm=order), axis=-1)
    return g.op("Transpose", y, perm=order)


@_register_downgrade(13, "Resize")
def _downgrade_resize(
    g: Emitter, node: Node, x: Value, roi: Any, scales: Any, *sizes: Value
) -> Any:
    """Before opset 13, the unused inputs `roi` and `scales` must be empty tensors."""
    empty = np.zeros(0, np.float32)
    return None if roi else _emit_copy(g, node, x, empty, scales or empty, *sizes)


@_register_downgrade(13, "QuantizeLinear", "DequantizeLinear")
def _downgrade_per_axis_scales(g: Emitter, node: Node, *inputs: Value) -> Any:
    if "axis" not in node.attributes:
        return None
    if node.op_type == "QuantizeLinear" or inputs[0].array is None:
        g.require_opset(13)
    return expand_dequantize(g, node)


@_register_downgrade(12, "LessOrEqual", "GreaterOrEqual")
def _downgrade_comparison(g: Emitter, node: Node, x: Value, y: Value) -> Any:
    return g.op(node.op_type.removesuffix("OrEqual"), x, y) | g.op("Equal", x, y)


@_register_downgrade(12, "Max", "Min")
def _downgrade_integer_min_max(g: Emitter, node: Node, x: Value, y: Value) -> Any:
    if not _is_integer(x):
        return None
    return g.op("Where", x > y if node.op_type == "Max" else x < y, x, y)


@_register_downgrade(12, "Clip")
def _downgrade_integer_clip(
    g: Emitter, node: Node, x: Value, low: Any = None, high: Any = None
) -> Any:
    if not _is_integer(x):
        return None
    x = g.op("Max", x, low) if low else x
    return g.op("Min", x, high) if high else x


@_register_downgrade(12, "MaxPool")
def _downgrade_integer_max_pool(g: Emitter, node: Node, x: Value) -> Any:
    if not _is_integer(x):
        return None
    return g.cast(g.op("MaxPool", g.cast(x, "float32"), **node.attributes), x.dtype)


@_register_downgrade(12, "ArgMax", "ArgMin")
def _downgrade_select_last_index(g: Emitter, node: Node, x: Value) -> Any:
    if "select_last_index" not in node.attributes:
        return None
    axis = node.attributes["axis"]
    flipped = g.op("Slice", x, [-1], [-_INT64_MAX], [axis], [-1])
    (flipped_index,) = _emit_copy(g, node, flipped, select_last_index=None)
    return g.op("Gather", g.op("Shape", x), g.const(axis, "int64")) - 1 - flipped_index
