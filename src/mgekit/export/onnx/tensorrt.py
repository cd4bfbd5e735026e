"""The ONNX subset that TensorRT's parser accepts, according to onnx-tensorrt's operator table.

An int8 tensor exists only between a QuantizeLinear and a DequantizeLinear with a zero point of 0,
and uint8 only as an input or output. Every other narrow integer tensor is computed in float32,
which holds its values exactly.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mgekit.errors import UnsupportedError
from mgekit.export.onnx.opset_downgrade import downgrade_opset
from mgekit.export.onnx.qdq import canonicalize_qdq_layers
from mgekit.export.pipeline import Target, simplify_graph
from mgekit.export.quantization_passes import (
    convert_to_qdq,
    decompose_quantized_operators,
)
from mgekit.graph.model import Model
from mgekit.graph.nodes import Operator
from mgekit.onnx_ir.nodes import Graph, Node, Value
from mgekit.onnx_ir.rewrite import GraphRewriter, Replacement, get_subgraphs, walk_nodes
from mgekit.transforms.quantization_params import UINT8_OFFSET

#: The last opset without LayerNormalization, which needs TensorRT 8.6.
DEFAULT_OPSET = 16
_MAX_OPSET = 25
_MAX_TOP_K = 3839
_NARROW_DTYPES = ("int8", "uint8", "int16", "uint16")
_UNSUPPORTED_TYPES = {
    "BitShift",
    "BitwiseAnd",
    "BitwiseNot",
    "BitwiseOr",
    "BitwiseXor",
    "Col2Im",
    "Compress",
    "Det",
    "MaxRoiPool",
    "MaxUnpool",
    "Multinomial",
    "Unique",
}


def restrict_target(target: Target, model: Model) -> Target:
    """Return the ONNX `target` with the passes and checks that TensorRT needs for `model`."""
    if target.opset > _MAX_OPSET:
        raise UnsupportedError(f"TensorRT accepts opsets up to {_MAX_OPSET}, got {target.opset}")
    names = [*(var.name for var in model.inputs), *model.output_names]
    for name, var in zip(names, [*model.inputs, *model.outputs]):
        if var.dtype.is_quantized or var.dtype in ("int8", "int16", "uint16"):
            raise UnsupportedError(
                f"TensorRT accepts no {var.dtype} input or output, which {name!r} is; use float, "
                "int32, uint8 or bool"
            )
    first_passes = [x for x in target.graph_passes if x is not simplify_graph]
    return replace(
        target,
        name="TensorRT",
        graph_passes=[*first_passes, decompose_quantized_operators, convert_to_qdq, simplify_graph],
        ir_passes=[canonicalize_qdq_layers, legalize_dtypes, downgrade_opset],
        check_nodes=_check_nodes,
    )


def _check_nodes(op: Operator, graph: Graph) -> None:
    """Raise `UnsupportedError` for a node that TensorRT lacks, so that `op` is decomposed."""
    downgrade_opset(graph)
    for node in walk_nodes(graph):
        if node.op_type in _UNSUPPORTED_TYPES:
            raise UnsupportedError(f"TensorRT has no {node.op_type}")
        if node.op_type == "Resize" and node.attributes.get("mode") == "cubic":
            raise UnsupportedError("TensorRT has no cubic Resize")
        count = node.inputs[1] if node.op_type == "TopK" else None
        if count and count.array is not None and count.array.max() > _MAX_TOP_K:
            raise UnsupportedError(
                f"TensorRT sorts at most {_MAX_TOP_K} elements, got {count.array.max()}"
            )
        if get_subgraphs(node) and any(y.dtype in _NARROW_DTYPES for y in node.outputs):
            raise UnsupportedError(f"TensorRT has no {node.op_type} on 8-bit or 16-bit integers")


def legalize_dtypes(graph: Graph) -> Graph:
    """Make all quantization symmetric int8, and compute other narrow integers in float32."""
    return _DtypeLegalizer.apply(graph, _NarrowValues())


@dataclass
class _NarrowValues:
    """What replaces each narrow integer value. A subgraph reads those of the outer graphs."""

    #: The same integers as float32.
    widened: dict[Value, Value] = field(default_factory=dict)
    #: For the result of a QuantizeLinear, the int8 value that is lower by an offset, and its scale.
    quantized: dict[Value, tuple[Value, int, Value]] = field(default_factory=dict)


class _DtypeLegalizer(GraphRewriter):
    def __init__(self, graph: Graph, values: _NarrowValues) -> None:
        super().__init__(graph)
        self._values = values

    def rewrite_node(self, node: Node) -> Replacement:
        g, (x, *others), y = self.emitter, [*node.inputs, None], node.outputs[0]
        if node.op_type == "DequantizeLinear":
            return self._emit_dequantize(node)
        if node.op_type == "NonZero" and x and "float" not in x.dtype:
            return replace(node, inputs=[g.cast(self._widen_value(x), "float32")])
        if node.op_type == "Clip" and y.dtype in ("int32", "int64"):
            for op_type, bound in zip(("Max", "Min"), others):
                x = g.op(op_type, x, bound) if bound else x
            return x
        is_narrow = any(v and v.dtype in _NARROW_DTYPES for v in (*node.inputs, *node.outputs))
        if not is_narrow or get_subgraphs(node):
            return None
        if node.op_type == "QuantizeLinear":
            self._values.quantized[y] = self._emit_quantize(node)
            return self._restore_outputs(node)
        results = self._emit_widened(node)
        if y.dtype not in _NARROW_DTYPES:
            return results
        self._values.widened.update(zip(node.outputs, results))
        return self._restore_outputs(node)

    def _restore_outputs(self, node: Node) -> list[Node]:
        """Return casts to the outputs of `node`. They stay only if the graph returns those."""
        casts = []
        for y in node.outputs:
            cast = self.emitter.cast(self._widen_value(y), y.dtype)
            producer = self.emitter.nodes[-1]
            is_cast = producer.outputs[0] is cast and producer.op_type == "Cast"
            casts.append(
                replace(producer, outputs=[y]) if is_cast else Node("Identity", [cast], [y], {})
            )
        return casts

    def _widen_value(self, x: Any) -> Any:
        """Return `x` as float32 if it is a narrow integer tensor, and otherwise unchanged."""
        g = self.emitter
        if x is None or (x.dtype not in _NARROW_DTYPES and x not in self._values.widened):
            return x
        if x in self._values.quantized:
            integers, offset, scale = self._values.quantized[x]
            y = g.op("Round", g.op("Div", self._emit_symmetric_dequantize(integers, scale), scale))
            return g.op("Add", y, offset) if offset else y
        return self._values.widened.get(x) or g.cast(x, "float32")

    def _emit_widened(self, node: Node) -> list[Value]:
        g, inputs, y = self.emitter, list(map(self._widen_value, node.inputs)), node.outputs[0]
        if node.op_type == "Cast" and y.dtype in _NARROW_DTYPES:
            bounds = np.iinfo(y.dtype)
            shifted = g.op("Sub", g.cast(inputs[0], "int32"), bounds.min)
            wrapped = g.op("Add", g.op("Mod", shifted, 2**bounds.bits), bounds.min)
            return [g.cast(wrapped, "float32")]
        if node.op_type in ("MatMulInteger", "ConvInteger"):
            operands = [g.op("Sub", x, zero) for x, zero in zip(inputs[:2], inputs[2:])]
            sums = g.op(node.op_type.removesuffix("Integer"), *operands, **node.attributes)
            return [g.cast(g.op("Round", sums), y.dtype)]
        attributes = dict(node.attributes)
        if node.op_type == "ConstantOfShape":
            attributes["value"] = attributes["value"].astype(np.float32)
        dtypes = ["float32" if v.dtype in _NARROW_DTYPES else v.dtype for v in node.outputs]
        return g.ops(node.op_type, *inputs, results=dtypes, **attributes)

    def _emit_quantize(self, node: Any) -> tuple[Value, int, Value]:
        """A zero point becomes a shift of the float input, which saturates at the same values."""
        g, (x, scale, zero_point) = self.emitter, node.inputs
        offset = UINT8_OFFSET if zero_point.dtype == "uint8" else 0
        if shift := int(zero_point.array) - offset:
            x = g.op("Add", x, shift * scale.array.item())
        return g.op("QuantizeLinear", x, scale, g.const(0, "int8"), result="int8"), offset, scale

    def _emit_symmetric_dequantize(self, x: Value, scale: Any, axis: int | None = None) -> Value:
        zero_point = np.zeros(scale.array.shape, np.int8)
        return self.emitter.op(
            "DequantizeLinear", x, scale, zero_point, result="float32", axis=axis
        )

    def _emit_dequantize(self, node: Any) -> Value:
        g, (x, scale), zero_point = self.emitter, node.inputs[:2], [*node.inputs, None][2]
        zeros = zero_point.array.astype(np.int32) if zero_point else np.zeros((), np.int32)
        if x.array is not None:
            return self._emit_weight(x, scale, zeros, node.attributes.get("axis"))
        if x not in self._values.quantized:
            centred = g.op("Sub", g.cast(self._widen_value(x), "float32"), zeros.item())
            return g.op("Mul", centred, scale)
        integers, offset, _ = self._values.quantized[x]
        y, shift = self._emit_symmetric_dequantize(integers, scale), offset - zeros.item()
        return g.op("Add", y, shift * scale.array.item()) if shift else y

    def _emit_weight(self, x: Any, scale: Any, zeros: Any, axis: int | None) -> Value:
        """TensorRT quantizes a float weight itself, and takes a bias only as floats."""
        g = self.emitter
        shape = [] if axis is None else [-1] + [1] * (x.array.ndim - axis - 1)
        integers = x.array.astype(np.int64) - (zeros.reshape(shape) if zeros.ndim else zeros)
        values = integers.astype(np.float32) * scale.array.reshape(shape)
        weight = Value(g, "float32", np.asarray(values), name=x.name)
        if x.dtype == "int32" or (integers != integers.astype(np.int8)).any():
            return weight
        zero_point = np.zeros(scale.array.shape, np.int8)
        quantized = g.op("QuantizeLinear", weight, scale, zero_point, result="int8", axis=axis)
        return self._emit_symmetric_dequantize(quantized, scale, axis)
