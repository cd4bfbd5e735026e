"""ConvBias and BatchConvBias: `activation(convolution(x, w) + bias + z)`.

The bias and z are optional. The bias has one value for each channel, or the result's shape.
"""

from dataclasses import replace

from mgekit import params
from mgekit.dtypes import FLOAT32, DType
from mgekit.errors import GraphError
from mgekit.graph.nodes import Operator, Var, apply
from mgekit.graph.registry import Rules, register
from mgekit.graph.shapes import Shape, is_static, unify_dims, unify_shapes
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Value
from mgekit.operators.conv.convolution import (
    convolve,
    get_accumulator_dtype,
    infer_convolution_dtype,
    is_accumulator_dtype,
)
from mgekit.operators.conv.geometry import Geometry, convert_param, create_geometry, get_geometry
from mgekit.operators.conv.kernels import get_onnx_attributes, lower_filter
from mgekit.operators.core.arithmetic import elemwise
from mgekit.operators.core.casts import lower_dequantize, lower_quantize
from mgekit.operators.core.checks import check_choice, check_dtype, check_input_count
from mgekit.operators.core.layouts import unpack, unpack_dims
from mgekit.operators.core.shape import broadcast_to, get_dim_vars, reshape, shape_of
from mgekit.operators.indexing.slicing import flip

_ACTIVATIONS = {"RELU": "Relu", "SIGMOID": "Sigmoid", "H_SWISH": "HardSwish"}


class _ConvBiasBase(Rules):
    def dtypes(self, op: Operator, x: Var, w: Var, *addends: Var) -> DType:
        check_input_count(op, 2, 3, 4)
        dtype = infer_convolution_dtype(op, x, w)
        if dtype.is_integer:
            check_choice(
                "nonlineMode for an integer output", op.param.nonlineMode, "IDENTITY", "RELU"
            )
        bias, accumulator_dtype = (
            addends[0].dtype if addends else None,
            get_accumulator_dtype(x.dtype, w.dtype),
        )
        if bias and accumulator_dtype.scale is not None and bias.type == accumulator_dtype.type:
            is_compatible = abs((bias.scale or 0) - accumulator_dtype.scale) <= max(
                1e-6, 1e-6 * accumulator_dtype.scale
            )
            if not is_compatible:
                raise GraphError(f"the bias must have the scale of {accumulator_dtype}, got {bias}")
        elif bias:
            expected = FLOAT32 if accumulator_dtype.is_quantized else dtype
            check_dtype("the bias", addends[0], expected)
        for z in addends[1:]:
            if z.dtype.type != dtype.type:
                raise GraphError(f"z must have the dtype {dtype.name}, got {z.dtype}")
        return dtype

    def _unify_with_addends(self, geo: Geometry, y: Shape, addends: tuple[Var, ...]) -> Shape:
        for bias in addends[:1]:
            bias_dims, output_dims = (
                unpack_dims(dims, geo.y_layout, "NCHW") for dims in (bias.dims, y)
            )
            unify_dims(
                bias_dims[1], output_dims[1], "the channel counts of the bias and the output"
            )
            is_compatible = all(
                a in (1, b) or not is_static((a, b)) for a, b in zip(bias_dims, output_dims)
            )
            if not is_compatible:
                raise GraphError(
                    f"the bias must broadcast to the output shape {y}, got {bias.dims}"
                )
        return (
            unify_shapes(y, addends[1].dims, "the shapes of the output and z") if addends[1:] else y
        )


def _is_per_channel(bias: Var) -> bool:
    return bias.dims[:1] + bias.dims[2:] == (1, 1, 1)


@register()
class ConvBias(_ConvBiasBase):
    def shapes(self, op: Operator, x: Var, w: Var, *addends: Var) -> Shape:
        geo = get_geometry(op.param, w)
        return self._unify_with_addends(geo, geo.infer_output_dims(x.dims, w.dims), addends)

    def decompose(self, op: Operator, x: Var, w: Var, *addends: Var) -> Var:
        geo, dtype, activation = get_geometry(op.param, w), op.output.dtype, op.param.nonlineMode
        if not geo.is_canonical:
            inputs = [geo.unpack_image(x, geo.x_layout), geo.unpack_filter(w)]
            inputs += [geo.unpack_image(addend, geo.y_layout) for addend in addends]
            y = apply(op.type, inputs, geo.canonical_param, dtype=op.config.output_dtype)
            return geo.pack_image(y, geo.y_layout)
        param, rest = convert_param(op.param, params.Convolution), list(addends)
        if x.dtype.is_quantized:
            # A quantized bias is added to the accumulator and sets its scale. The rest is float32.
            bias = rest.pop(0) if rest and rest[0].dtype.is_quantized else None
            y = convolve(x, w, param) if bias is None else convolve(x, w, param, bias.dtype) + bias
            if rest or activation != "IDENTITY":
                y = y.astype(FLOAT32)
        elif x.dtype.is_float and rest and (rest[1:] or activation != "IDENTITY"):
            y = apply(op.type, [x, w, rest.pop(0)], replace(op.param, nonlineMode="IDENTITY"))
        else:
            y = convolve(x, w, param, op.config.output_dtype)
        for addend in rest:
            y = y + addend.astype(y.dtype)
        return (y if activation == "IDENTITY" else elemwise(activation, y)).astype(dtype)

    def lower(self, op: Operator, g: Emitter, x: Value, w: Value, *addends: Value) -> Value:
        geo, dims = get_geometry(op.param, op.inputs[1]), op.inputs[1].dims
        if not geo.is_canonical or is_accumulator_dtype(op.output.dtype):
            return NotImplemented
        if op.inputs[0].dtype.is_quantized:
            return self._lower_quantized(op, g, x, lower_filter(g, geo, w, dims), list(addends))
        has_only_bias = len(addends) == 1 and op.param.nonlineMode == "IDENTITY"
        if not has_only_bias or not _is_per_channel(op.inputs[2]):
            return NotImplemented
        w, bias = lower_filter(g, geo, w, dims), g.reshape(addends[0], [-1])
        return g.op("Conv", x, w, bias, **get_onnx_attributes(geo, dims))

    def _lower_quantized(
        self, op: Operator, g: Emitter, x: Value, w: Value, addends: list[Value]
    ) -> Value:
        x_dtype, w_dtype, *dtypes = (var.dtype for var in op.inputs)
        if (
            dtypes
            and dtypes[0].scale
            and x_dtype.scale
            and dtypes[0] != get_accumulator_dtype(x_dtype, w_dtype)
        ):
            # If the scales differ slightly, MegEngine uses the scale of the bias.
            w_dtype = replace(w_dtype, scale=dtypes[0].scale / x_dtype.scale)
        inputs = [lower_dequantize(g, x, x_dtype), lower_dequantize(g, w, w_dtype, weight=True)]
        if addends and _is_per_channel(op.inputs[2]):
            bias, dtype = g.reshape(addends.pop(0), [-1]), dtypes.pop(0)
            inputs.append(
                lower_dequantize(g, bias, dtype, weight=True) if dtype.is_quantized else bias
            )
        window = get_onnx_attributes(get_geometry(op.param, op.inputs[1]), op.inputs[1].dims)
        y = g.op("Conv", *inputs, **window)
        for addend, dtype in zip(addends, dtypes):
            y = y + (lower_dequantize(g, addend, dtype) if dtype.is_quantized else addend)
        if op.param.nonlineMode != "IDENTITY":
            y = g.op(_ACTIVATIONS[op.param.nonlineMode], y)
        return lower_quantize(g, y, op.output.dtype) if op.output.dtype.is_quantized else y


@register()
class BatchConvBias(_ConvBiasBase):
    """The filter has a leading batch axis: each sample has its own filter."""

    def shapes(self, op: Operator, x: Var, w: Var, *addends: Var) -> Shape:
        geo = create_geometry(op.param, w.ndim - 1, w.dtype.is_quantized)
        unify_dims(unpack_dims(x.dims, geo.x_layout, "NCHW")[0], w.dims[0], "the batch sizes")
        return self._unify_with_addends(geo, geo.infer_output_dims(x.dims, w.dims[1:]), addends)

    def decompose(self, op: Operator, x: Var, w: Var, *addends: Var) -> Var:
        # The batch becomes the groups of one image.
        geo = create_geometry(op.param, w.ndim - 1, w.dtype.is_quantized)
        x = geo.unpack_image(x, geo.x_layout)
        w = unpack(w, "N" + geo.w_layout, "N" + geo.filter_axes)
        if op.param.mode == "CONVOLUTION":
            w = flip(flip(w, -1), -2)
        inputs = [_merge_batch_into_channels(x), reshape(w, [-1, *get_dim_vars(w)[-4:]])]
        batch = shape_of(x, 0)
        for addend in addends:
            addend = geo.unpack_image(addend, geo.y_layout)
            inputs.append(
                _merge_batch_into_channels(broadcast_to(addend, [batch, *get_dim_vars(addend)[1:]]))
            )
        param = convert_param(geo.canonical_param, params.ConvBias, sparse="GROUP")
        y = apply("ConvBias", inputs, param, dtype=op.config.output_dtype)
        return geo.pack_image(reshape(y, [batch, -1, *get_dim_vars(y)[2:]]), geo.y_layout)


def _merge_batch_into_channels(x: Var) -> Var:
    batch, channels, height, width = get_dim_vars(x)
    return reshape(x, [1, batch * channels, height, width])
