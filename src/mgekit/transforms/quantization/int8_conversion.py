"""Construction of the quantized graph, from MegEngine's int8 operators or from fake quantizers."""

from collections.abc import Mapping, Sequence

import numpy as np

from mgekit import params
from mgekit.dtypes import FLOAT32, Array, DType
from mgekit.graph.nodes import Config, Operator, Var, apply
from mgekit.operators.conv.convolution import get_accumulator_dtype
from mgekit.operators.conv.geometry import convert_param
from mgekit.operators.core.casts import quantize
from mgekit.operators.core.tensors import create_shared_constant
from mgekit.transforms.lite.arithmetic_workarounds import is_strided_view
from mgekit.transforms.lite.loadable_rules import copy_name
from mgekit.transforms.lite.region_conversion import RegionConverter, copy_unnamed, get_data_inputs
from mgekit.transforms.passes.pattern_matching import get_type_or_mode
from mgekit.transforms.quantization.calibration import INT8_MAX, UINT8_MAX, create_qint8_dtype
from mgekit.transforms.quantization.quantizable_layers import QuantizableLayer, get_constant_value
from mgekit.transforms.quantization.quantization_plan import QuantizationPlan, get_variable_operands
from mgekit.transforms.quantization.weight_rounding import QuantizedWeight
from mgekit.transforms.quantization_params import QuantizationParams


class QuantizedGraphBuilder(RegionConverter):
    """Quantizes the operators of `plan`, with the uint8 parameters in `tensor_params`.

    A layer that is in `weights` but not in `plan` computes in float32, from int8 weights.
    """

    def __init__(
        self,
        plan: QuantizationPlan,
        tensor_params: Mapping[Var, QuantizationParams],
        weights: Mapping[Operator, QuantizedWeight],
    ) -> None:
        super().__init__()
        self._plan, self._tensor_params, self._weights = plan, tensor_params, weights

    def _is_redundant_bound(self, op: Operator) -> bool:
        """Whether saturation makes `op` a no-op, as it does for the MIN of most ReLU6."""
        if get_type_or_mode(op) != "MIN":
            return False
        (x,), (limit,) = get_variable_operands(op), (y for y in op.inputs if y.is_known)
        scale, zero_point, _ = self._tensor_params[op.output]
        saturates = (get_constant_value(limit) / scale + zero_point > UINT8_MAX - 0.5).all()
        return len(x.owner.outputs) == 1 and x.dims == op.output.dims and bool(saturates)


class Int8Builder(QuantizedGraphBuilder):
    """Builds MegEngine's int8 operators, which have one symmetric scale for each tensor."""

    def __init__(
        self,
        plan: QuantizationPlan,
        tensor_params: Mapping[Var, QuantizationParams],
        weights: Mapping[Operator, QuantizedWeight],
    ) -> None:
        super().__init__(plan, tensor_params, weights)
        self._quantized_inputs: dict[Var, Var] = {}

    def restore_output(self, y: Var) -> Var:
        return y.astype(FLOAT32) if y.dtype.is_quantized else y

    def _get_dtype(self, var: Var) -> DType:
        return create_qint8_dtype(self._tensor_params[var].scale)

    def _quantize_input(self, old: Var, x: Var) -> Var:
        if (converted := self.get_converted(x)) is not None:
            return converted
        return self._quantized_inputs.setdefault(x, x.astype(self._get_dtype(old)))

    def convert_operator(self, op: Operator, inputs: Sequence[Var]) -> Operator | None:
        if op.type == "GetVarShape":  # it must not keep a float tensor alive
            return op.copy([x if (y := self.get_converted(x)) is None else y for x in inputs])
        if op not in self._plan.int8_operators:
            return self._build_weight_only_layer(op, inputs[0]) if op in self._weights else None
        if op in self._weights:
            return self._build_layer(op, self._quantize_input(op.inputs[0], inputs[0])).owner
        dtype = self._get_dtype(op.output)
        data = [
            create_shared_constant(quantize(get_constant_value(x), dtype), dtype)
            if x.is_known
            else self._quantize_input(old, x)
            for old, x in zip(op.inputs, get_data_inputs(op, inputs))
        ]
        if op.type != "Elemwise":
            return copy_unnamed(op, [*data, *inputs[len(data) :]])
        if len(data) == 1 and is_strided_view(data[0]):  # x86 kernels would ignore its strides
            return copy_unnamed(op, inputs).output.astype(dtype).owner
        if self._is_redundant_bound(op):
            return next(x for x in data if not x.is_known).owner
        mode = params.ElemwiseMultiType("Q" + op.param.mode)
        return Operator("ElemwiseMultiType", data, [mode], config=Config(output_dtype=dtype))

    def _build_layer(self, op: Operator, x: Var) -> Var:
        """Build `op` on the int8 `x`. A matrix product returns floats, to avoid requantizing."""
        layer, (integers, scale, bias) = QuantizableLayer(op), self._weights[op]
        weight_dtype = create_qint8_dtype(scale.item())
        weight = create_shared_constant(layer.to_weight_layout(integers), weight_dtype)
        bias = layer.to_bias_layout(bias)
        if op.type == "Linear":
            y = apply("MatrixMul", [x, weight], op.param).astype(FLOAT32)
            return y + create_shared_constant(bias, FLOAT32)
        dtype = get_accumulator_dtype(x.dtype, weight_dtype)
        param = convert_param(op.param, params.ConvBias, compute_mode="DEFAULT")
        inputs = [x, weight, create_shared_constant(quantize(bias, dtype), dtype)]
        return apply("ConvBias", inputs, param, dtype=self._get_dtype(op.output))

    def _build_weight_only_layer(self, op: Operator, x: Var) -> Operator:
        layer, (integers, scales, bias) = QuantizableLayer(op), self._weights[op]
        stored = create_shared_constant(layer.to_weight_layout(integers), create_qint8_dtype(1))
        factors = create_shared_constant(layer.to_weight_layout(scales), FLOAT32)
        return layer.build_float_layer(x, stored.astype(FLOAT32) * factors, bias).owner


class FakeQuantBuilder(QuantizedGraphBuilder):
    """Builds float operators between fake quantizers, which may have any scales and zero points."""

    def __init__(
        self,
        plan: QuantizationPlan,
        tensor_params: Mapping[Var, QuantizationParams],
        weights: Mapping[Operator, QuantizedWeight],
    ) -> None:
        super().__init__(plan, tensor_params, weights)
        #: Maps a tensor of the result to its quantized counterpart, which may be itself.
        self._quantized: dict[Var, Var] = {}

    def restore_output(self, y: Var) -> Var:
        return y

    def _quantize_tensor(self, old: Var, x: Var) -> Var:
        if x not in self._quantized:
            scale, zero_point, _ = self._tensor_params[old]
            y = _apply_fake_quant(x, np.array([scale]), zero_point, 0, UINT8_MAX)
            self._quantized |= {x: y, y: y}
        return self._quantized[x]

    def _copy_operator(self, op: Operator, inputs: Sequence[Var]) -> dict[Var, Var]:
        if op not in self._plan.int8_operators:
            return super()._copy_operator(op, inputs)
        operands = get_variable_operands(op)
        inputs = [
            self._quantize_tensor(old, x) if old in operands else x
            for old, x in zip(op.inputs, inputs)
        ]
        if self._is_redundant_bound(op):
            return {op.output: inputs[op.inputs.index(operands[0])]}
        if op in self._weights:
            outputs = self._build_layer(op, inputs[0], self._tensor_params[op.inputs[0]]).outputs
        else:
            outputs = copy_unnamed(op, inputs).outputs
        results = {}
        for old, y in zip(op.outputs, outputs):
            is_quantized = self._plan.has_int8_output(op) and old in self._tensor_params
            results[old] = copy_name(old, self._quantize_tensor(old, y) if is_quantized else y)
            if is_quantized:
                self._quantized[results[old]] = results[old]
        return results

    def convert_operator(self, op: Operator, inputs: Sequence[Var]) -> Operator | None:
        return self._build_layer(op, inputs[0], None) if op in self._weights else None

    def _build_layer(self, op: Operator, x: Var, x_params: QuantizationParams | None) -> Operator:
        layer, weight = QuantizableLayer(op), self._weights[op]
        bias = weight.bias
        if x_params:  # an integer kernel adds the bias to its accumulator
            bias_scales = np.float32(x_params.scale) * weight.scales.ravel()
            bias = np.rint(bias / bias_scales) * bias_scales
        values = create_shared_constant(layer.to_weight_layout(weight.dequantize()), FLOAT32)
        scales = layer.to_weight_layout(weight.scales)
        quantized = _apply_fake_quant(values, scales, 0, -INT8_MAX, INT8_MAX)
        return layer.build_float_layer(x, quantized, bias).owner


def _apply_fake_quant(x: Var, scales: Array, zero_point: int, qmin: int, qmax: int) -> Var:
    constants = [
        create_shared_constant(np.array(value, np.float32), FLOAT32)
        for value in (scales, [zero_point])
    ]
    return apply("FakeQuant", [x, *constants], params.FakeQuant(qmin, qmax))
