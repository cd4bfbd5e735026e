"""The IR pass that puts quantized layers in the QDQ pattern that runtimes fuse."""

from dataclasses import replace
from typing import Any

import numpy as np

from mgekit.dtypes import Array
from mgekit.export.onnx.float_layers import expand_dequantize
from mgekit.onnx_ir.constant_folding import fold_node
from mgekit.onnx_ir.nodes import Graph, Node, Value
from mgekit.onnx_ir.rewrite import GraphRewriter, Replacement
from mgekit.onnx_ir.traits import CONVOLUTIONS, LINEAR_LAYERS, QUANTIZATION_INVARIANT
from mgekit.transforms.quantization.weight_rounding import is_pair_overflow_free
from mgekit.transforms.quantization_params import UINT8_OFFSET


def canonicalize_qdq_layers(graph: Graph) -> Graph:
    """Make each operand of a quantized layer the direct output of a DequantizeLinear.

    A runtime then runs the layer in integers, and `keep_float_layers` leaves it unchanged.
    """
    return _QdqLayerRewriter.apply(graph)


class _QdqLayerRewriter(GraphRewriter):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        #: The replacement of each Add that follows a rewritten layer.
        self._add_replacements: dict[Node, Node] = {}

    def rewrite_node(self, node: Node) -> Replacement:
        if node.op_type == "QuantizeLinear":
            return self._reuse_parameters(node) or self._fuse_hard_sigmoid(node)
        if node.op_type not in LINEAR_LAYERS:
            return self._add_replacements.get(node)
        data_source, weight_source = map(self._find_dequantize, node.inputs[:2])
        if data_source is None or weight_source is None:
            return None
        if "axis" in data_source.attributes:
            return self._keep_float(node, data_source)
        scale = _get_scale(data_source) * _get_scale(weight_source)
        weight: Value | None
        if "axis" not in weight_source.attributes:
            weight = self._emit_dequantize(node.inputs[1], weight_source)
        elif not (weight := self._emit_per_channel_weight(node, weight_source, scale)):
            return self._keep_float(node, weight_source)
        data = self._emit_dequantize(node.inputs[0], data_source)
        return self._rewrite_layer(node, [data, weight], scale)

    def _reuse_parameters(self, quantize: Any) -> Node | None:
        """Give a QuantizeLinear of values that were only moved the exact scale of their source.

        Its own scale is an ULP smaller, and a runtime moves integers only between equal scales.
        """
        source: Any = self._find_dequantize(quantize.inputs[0])
        if source is None or len(source.inputs) < 3 or "axis" in source.attributes:
            return None
        is_same_scale = np.isclose(_get_scale(source), _get_scale(quantize), 1e-6, 0)
        x, _, zero_point = quantize.inputs
        return (
            replace(quantize, inputs=[x, source.inputs[1], zero_point]) if is_same_scale else None
        )

    def _fuse_hard_sigmoid(self, quantize: Any) -> Node | None:
        """Write a quantized HardSigmoid as an Add, which has an integer kernel.

        The scale of the QuantizeLinear then applies the slope, and its saturation is the clip.
        """
        gate: Any = self.get_producer(quantize.inputs[0], "HardSigmoid")
        if gate is None or not self.get_producer(gate.inputs[0], "DequantizeLinear"):
            return None
        g, scale, zero_point = self.emitter, _get_scale(quantize), quantize.inputs[2]
        alpha, beta = gate.attributes["alpha"], gate.attributes["beta"]
        if zero_point.dtype != "uint8" or zero_point.array.any() or scale * 254.5 > 1:
            return None
        one, offset = g.const(1, "uint8"), g.const(beta / alpha, "float32")
        addend = g.op("DequantizeLinear", one, offset, zero_point, result="float32")
        inputs = [
            g.op("Add", gate.inputs[0], addend),
            g.const(scale / alpha, "float32"),
            zero_point,
        ]
        return replace(quantize, inputs=inputs)

    def _keep_float(self, layer: Node, source: Node) -> Node:
        """Return `layer` without `source` as a direct operand, so that no runtime fuses the two."""
        inputs = [
            expand_dequantize(self.emitter, source) if x is source.outputs[0] else x
            for x in layer.inputs
        ]
        return replace(layer, inputs=inputs)

    def _emit_per_channel_weight(self, layer: Any, source: Any, bias_scale: Array) -> Value | None:
        """Return the weight of `layer` as the output of a DequantizeLinear over its channels.

        Returns None if the layer has no integer form.
        """
        integers, scales = source.inputs[0].array, _get_scale(source)
        moves: list[Any] = [self.get_producer(layer.inputs[1])]
        while moves[-1] is not source:
            moves.append(self.get_producer(moves[-1].inputs[0]))
        channels = _index_channels(integers, source.attributes["axis"])
        for move in reversed(moves[:-1]):
            operands = [x.array for x in move.inputs[1:]]
            if move.op_type not in ("Reshape", "Transpose") or any(x is None for x in operands):
                return None
            integers, channels = (
                fold_node(move.op_type, [x, *operands], move.attributes)
                for x in (integers, channels)
            )
        axis = 0 if layer.op_type == "Conv" or layer.attributes.get("transB") else 1
        if layer.op_type not in CONVOLUTIONS and integers.ndim != 2:
            return None
        bias = [*layer.inputs, None][2]
        if not np.array_equal(channels, _index_channels(integers, axis)) or (
            bias and _quantize_bias(bias.array, bias_scale) is None
        ):
            return None
        zero_points = np.zeros(len(scales), np.int8)
        filters = np.moveaxis(integers, axis, 0)
        is_depthwise = filters.shape[1] == 1 < len(filters) == layer.attributes.get("group")
        if not (is_depthwise or is_pair_overflow_free(filters.reshape(*filters.shape[:2], 1, -1))):
            integers, zero_points = (
                x.view(np.uint8) ^ UINT8_OFFSET for x in (integers, zero_points)
            )
        g = self.emitter
        stored = Value(g, integers.dtype.name, integers, name=source.inputs[0].name)
        return g.op("DequantizeLinear", stored, scales, zero_points, result="float32", axis=axis)

    def _find_dequantize(self, x: Value | None) -> Node | None:
        """The DequantizeLinear that produces the elements of `x`."""
        while (producer := self.get_producer(x)) and producer.op_type in QUANTIZATION_INVARIANT:
            x = producer.inputs[0]
        return self.get_producer(x, "DequantizeLinear")

    def _emit_dequantize(self, x: Any, source: Any) -> Value:
        """Return `x` as the output of a DequantizeLinear. Requantizing it changes no value."""
        g = self.emitter
        producer: Any = self.get_producer(x)
        if producer is source:
            return x
        quantized, *parameters = source.inputs
        is_grouped_filter = (
            quantized.array is not None
            and producer.op_type == "Reshape"
            and producer.inputs[0] is source.outputs[0]
            and producer.inputs[1].array is not None
        )
        if is_grouped_filter:
            quantized = g.reshape(quantized, producer.inputs[1].array.tolist())
        else:
            quantized = g.op("QuantizeLinear", x, *parameters, result=quantized.dtype)
        return g.op("DequantizeLinear", quantized, *parameters, result="float32")

    def _rewrite_layer(self, layer: Node, operands: list[Any], scale: Array) -> Replacement:
        """Rewrite `layer`, and the Add that follows it if that adds its bias."""
        bias, add = [*layer.inputs, None][2], self._find_sole_add(layer)
        if bias is None and add is not None:
            if layer.op_type == "MatMul":  # ONNX Runtime would fuse the two into a Gemm
                self._add_replacements[add] = replace(add, is_exact=True)
            elif _is_per_channel(add.inputs[1], layer):
                self._add_replacements[add] = self._emit_bias(layer, operands, scale, add)
                return []
        if bias is None or bias.array is None:
            return replace(layer, inputs=[*operands, *layer.inputs[2:]])
        return self._emit_bias(layer, operands, scale, layer)

    def _find_sole_add(self, layer: Node) -> Node | None:
        """The Add, in the same graph, that is the only consumer of `layer`."""
        consumer = self.get_sole_consumer(layer.outputs[0])
        return consumer and self.get_producer(consumer.outputs[0], "Add")

    def _emit_bias(self, layer: Node, operands: list[Any], scale: Array, last: Any) -> Node:
        """Return the node that replaces `last`, whose last input is a constant bias.

        A bias that is a multiple of `scale` becomes an int32 input of the layer. Any other is added
        afterwards, because ONNX Runtime would round it.
        """
        g, bias = self.emitter, last.inputs[-1].array
        quantized = _quantize_bias(bias if last is layer else bias.reshape(-1), scale)
        if quantized is not None:
            axis = 0 if scale.ndim else None
            constants = g.const(quantized, "int32"), g.const(scale)
            dequantized = g.op("DequantizeLinear", *constants, result="float32", axis=axis)
            return replace(layer, inputs=[*operands, dequantized], outputs=last.outputs)
        y = g.op(layer.op_type, *operands, **layer.attributes)
        unit_dims = (1,) * len(layer.attributes.get("kernel_shape", ())) if last is layer else ()
        addend = g.const(bias.reshape(bias.shape + unit_dims))
        return Node("Add", [y, addend], last.outputs, {}, last.name)


def _get_scale(node: Any) -> Array:
    """The scale of a QuantizeLinear or a DequantizeLinear."""
    return np.asarray(node.inputs[1].array, np.float32)


def _index_channels(weight: Array, axis: int) -> Array:
    """For each element of `weight`, its index along `axis`."""
    return np.broadcast_to(np.indices(weight.shape, sparse=True)[axis], weight.shape)


def _quantize_bias(bias: Array | None, scale: Array) -> Array | None:
    """Return `bias` in units of `scale`, if those are whole numbers within int32."""
    if bias is None or (scale.ndim and scale.shape != bias.shape):
        return None
    quantized = np.rint(bias / scale)
    is_exact = (quantized * scale == bias).all() and np.abs(quantized).max(initial=0) < 2**31
    return quantized if is_exact else None


def _is_per_channel(bias: Any, layer: Node) -> bool:
    dims = layer.outputs[0].dims
    if dims is None or bias.array is None:
        return False
    return bool(bias.array.shape == (1, dims[1]) + (1,) * (len(dims) - 2))
