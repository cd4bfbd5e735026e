"""Rewrites a quantized graph so that ONNX Runtime runs it on its integer kernels.

ONNX Runtime fuses DequantizeLinear, an operator and QuantizeLinear if the tensors are uint8 and
no other node is between them. So each int8 tensor gets an unsigned form, and a ReLU moves after
the QuantizeLinear. The signed forms that lose their consumers are dead code.

Weights arrive as uint8, because the faster kernels for int8 weights add pairs of products in
16 bits. They become int8 again where that cannot overflow.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mgekit.dtypes import INT8
from mgekit.graph.nodes import Operator
from mgekit.graph.shapes import is_static, to_static_shape
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Graph, Node, Value
from mgekit.onnx_ir.rewrite import GraphRewriter, Replacement
from mgekit.onnx_ir.traits import CONVOLUTIONS, QUANTIZATION_INVARIANT
from mgekit.operators.core.casts import lower_unsigned
from mgekit.transforms.simplify import fold_constant_subgraphs

_DEPTH_TO_SPACE_PERMUTATION = [0, 3, 4, 1, 5, 2]


class _UnsignedForm(NamedTuple):
    value: Value
    zero_point: int  # 128, or 0 for a tensor with no negative element


def convert_to_uint8_kernels(graph: Graph) -> Graph:
    is_quantized = any(node.op_type == "DequantizeLinear" for node in graph.nodes)
    return _UnsignedConversion.apply(graph) if is_quantized else graph


def lower_quantized_conv_transpose(op: Operator, g: Emitter, *values: Value) -> Value:
    """ONNX Runtime has an integer kernel for Conv, but none for ConvTranspose."""
    if op.output.dtype.name != "qint8" or not op.output.is_static:
        return NotImplemented
    from mgekit.transforms.quantization.quantizable_layers import (
        convert_deconvolution_to_convolution,  # few models need it
    )

    x, convolution = op.inputs[1], convert_deconvolution_to_convolution(op)
    if convolution is None:
        return NotImplemented
    return g.emit([fold_constant_subgraphs([convolution], {x: x})[convolution]], {x: values[1]})[0]


class _UnsignedConversion(GraphRewriter):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._unsigned_forms: dict[Value, _UnsignedForm] = {}
        self._requantized = {
            self._skip_relu(node.inputs[0])
            for node in self.nodes
            if node.op_type == "QuantizeLinear"
        }
        self._rules: dict[str, Callable[[Node], Replacement]] = {
            **dict.fromkeys(CONVOLUTIONS, self._rewrite_convolution),
            **dict.fromkeys(QUANTIZATION_INVARIANT | {"Split", "Concat"}, self._propagate_form),
            "QuantizeLinear": self._rewrite_quantize,
            "DequantizeLinear": self._rewrite_dequantize,
            "Shape": self._rewrite_shape,
            "Reshape": self._rewrite_depth_to_space,
        }

    def rewrite_node(self, node: Node) -> Replacement:
        rule = self._rules.get(node.op_type)
        return rule(node) if rule else None

    def _skip_relu(self, value: Value | None) -> Value | None:
        relu = self.get_producer(value, "Relu")
        return relu.inputs[0] if relu else value

    def _rewrite_quantize(self, node: Node) -> Node | None:
        (x, scale, zero), (y,), g = node.inputs, node.outputs, self.emitter
        if y.dtype != "int8" or not _is_constant(zero, 0):
            return None
        source = self._skip_relu(x)
        zero_point = 128 if source is x else 0
        unsigned = g.op("QuantizeLinear", source, scale, np.array(zero_point, "u1"), result="uint8")
        if not zero_point:
            clip_inputs = [unsigned, None, g.const(127, "uint8")]
            unsigned = Value(g, "uint8")
            g.nodes.append(Node("Clip", clip_inputs, [unsigned], {}))
        self._unsigned_forms[y] = _UnsignedForm(unsigned, zero_point)
        signed = g.cast(g.cast(unsigned, "int32") - zero_point, "int8")
        return Node("Identity", [signed], [y], {}, node.name)

    def _propagate_form(self, node: Node) -> None:
        """Apply a data-movement node to the unsigned forms of its inputs too."""
        count = len(node.inputs) if node.op_type == "Concat" else 1
        forms = [self._unsigned_forms[x] for x in node.inputs[:count] if x in self._unsigned_forms]
        has_all_forms = len(forms) == count and all(y.dtype == "int8" for y in node.outputs)
        if has_all_forms and len({form.zero_point for form in forms}) == 1:
            outputs = [Value(self.emitter, "uint8") for _ in node.outputs]
            inputs = [*(form.value for form in forms), *node.inputs[count:]]
            self.emitter.nodes.append(replace(node, inputs=inputs, outputs=outputs))
            for y, value in zip(node.outputs, outputs):
                self._unsigned_forms[y] = _UnsignedForm(value, forms[0].zero_point)

    def _rewrite_shape(self, node: Node) -> Node | None:
        (x,) = node.inputs
        if x not in self._unsigned_forms:
            return None
        return replace(node, inputs=[self._unsigned_forms[x].value])

    def _rewrite_dequantize(self, node: Node) -> Node:
        (x, scale, zero), g = node.inputs, self.emitter
        if x is None or x.dtype != "int8" or x.array is not None or not _is_constant(zero, 0):
            return node
        if x not in self._unsigned_forms:
            self._unsigned_forms[x] = _UnsignedForm(lower_unsigned(g, x, INT8)[0], 128)
        form = self._unsigned_forms[x]
        return replace(node, inputs=[form.value, scale, g.const(form.zero_point, "uint8")])

    def _rewrite_convolution(self, node: Node) -> Node | None:
        from mgekit.transforms.quantization.weight_rounding import (
            is_pair_overflow_free,  # few models need it
        )

        x, w = (self.get_producer(value, "DequantizeLinear") for value in node.inputs[:2])
        if x is None or w is None:
            return None
        stored, scale, zero = (value.array if value else None for value in w.inputs)
        if stored is None or scale is None or zero is None:
            return None
        is_depthwise = stored.shape[1] == 1 < len(stored) == node.attributes.get("group")
        if node.outputs[0] in self._requantized:
            signed = (stored.astype(np.int16) - 128).astype(np.int8)
            is_safe = (
                is_depthwise
                or self._is_7_bit(x)
                or (stored.ndim == 4 and is_pair_overflow_free(signed))
            )
            if not (zero == 128 and node.op_type == "Conv" and is_safe):
                return None
            zero = np.array(0, np.int8)
            weights = self.emitter.op("DequantizeLinear", signed, scale, zero, result="float32")
        elif node.op_type == "Conv" and not is_depthwise and (y := self._emit_integer(node, x, w)):
            return y
        else:
            # The layer stays in float32, and its weights would be dequantized on every run.
            weights = self.emitter.const((stored.astype(np.float32) - zero) * scale)
        return replace(node, inputs=[node.inputs[0], weights, *node.inputs[2:]])

    def _is_7_bit(self, dequantize: Node) -> bool:
        """Whether the input is below 128, so that the sum of two products fits in 16 bits."""
        form = self._unsigned_forms.get(dequantize.inputs[0]) if dequantize.inputs[0] else None
        return form is not None and form.zero_point == 0

    def _emit_integer(self, conv: Node, x: Node, w: Node) -> Node | None:
        """Emit ConvInteger for a Conv that is not requantized at once, as before H_SWISH."""
        g = self.emitter
        image, x_scale, x_zero = self._rewrite_dequantize(x).inputs
        weight, w_scale, w_zero = w.inputs
        if not (image and weight and image.dtype == weight.dtype == "uint8"):
            return None
        sums = g.op("ConvInteger", image, weight, x_zero, w_zero, result="int32", **conv.attributes)
        y = g.cast(sums, "float32") * g.op("Mul", x_scale, w_scale)
        for bias in filter(None, conv.inputs[2:]):
            y = y + g.op("Reshape", self._expand_dequantize(bias), [-1, 1, 1])
        return Node("Identity", [y], conv.outputs, {}, conv.name)

    def _expand_dequantize(self, bias: Value) -> Value:
        """ONNX Runtime folds a constant Mul, but never a DequantizeLinear."""
        producer = self.get_producer(bias, "DequantizeLinear")
        quantized, scale = producer.inputs[:2] if producer else (None, None)
        return self.emitter.cast(quantized, "float32") * scale if quantized else bias

    def _rewrite_depth_to_space(self, node: Node) -> None:
        """Do a depth-to-space in NHWC, which is the layout of the integer kernels.

        ONNX Runtime then cancels the first and the last Transpose, and the other copies blocks.
        """
        transpose = self.get_producer(node.inputs[0], "Transpose")
        split = self.get_producer(transpose.inputs[0], "Reshape") if transpose else None
        if not (transpose and split) or transpose.attributes["perm"] != _DEPTH_TO_SPACE_PERMUTATION:
            return self._propagate_form(node)
        x, dims, (y,) = split.inputs[0], split.outputs[0].dims, node.outputs
        if not (x and x in self._unsigned_forms and dims and is_static(dims) and 0 not in dims):
            return self._propagate_form(node)
        g, (batch, block_h, block_w, depth, height, width) = self.emitter, to_static_shape(dims)
        shape = (batch, depth, height * block_h, width * block_w)
        if x.dims != (batch, block_h * block_w * depth, height, width) or y.dims != shape:
            return self._propagate_form(node)
        nhwc = g.op("Transpose", self._unsigned_forms[x].value, perm=[0, 2, 3, 1])
        nhwc = g.op("Reshape", nhwc, [batch * height, width, block_h, block_w * depth])
        nhwc = g.op("Transpose", nhwc, perm=[0, 2, 1, 3])
        nhwc = g.op("Reshape", nhwc, [batch, *shape[2:], depth])
        nchw = g.op("Transpose", nhwc, perm=[0, 3, 1, 2])
        self._unsigned_forms[y] = self._unsigned_forms[x]._replace(value=nchw)
        return None


def _is_constant(value: Value | None, scalar: int) -> bool:
    return value is not None and value.array is not None and bool((value.array == scalar).all())
