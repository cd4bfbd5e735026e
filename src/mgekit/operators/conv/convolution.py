"""Convolutions in two and three dimensions, and their backward operators.

Each decomposes to the canonical form: NCHW layout and cross-correlation (no filter flip).
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mgekit import params
from mgekit.dtypes import FLOAT32, INT8, INT16, INT32, Array, DType
from mgekit.errors import GraphError
from mgekit.graph.nodes import Operator, Var, apply
from mgekit.graph.registry import Rules, register
from mgekit.graph.shapes import Shape, is_static, to_static_shape, unify_shapes
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Value
from mgekit.operators.conv.geometry import Geometry, get_geometry
from mgekit.operators.conv.kernels import (
    correlate,
    correlate_transposed,
    get_onnx_attributes,
    lower_filter,
)
from mgekit.operators.core.casts import (
    lower_dequantize,
    lower_quantize,
    lower_unsigned,
    subtract_zero_point,
)
from mgekit.operators.core.checks import check_float, get_float_dtype
from mgekit.operators.core.shape import full, get_dim_vars, reshape, swapaxes
from mgekit.operators.indexing.slicing import IndexItem, apply_index_operator


def _get_operator_type(param: Any, suffix: str = "") -> str:
    return type(param).__name__ + suffix


def convolve(x: Var, w: Var, param: Any, dtype: DType | None = None) -> Var:
    """`param` is a `Convolution` or a `Convolution3D`, and chooses the operator."""
    return apply(_get_operator_type(param), [x, w], param, dtype=dtype)


def convolve_backward_data(
    w: Var, y: Var, like: Var | None, param: Any, dtype: DType | None = None
) -> Var:
    inputs = [w, y] if like is None else [w, y, like]
    return apply(_get_operator_type(param, "BackwardData"), inputs, param, dtype=dtype)


def convolve_backward_filter(x: Var, y: Var, like: Var, param: Any) -> Var:
    return apply(_get_operator_type(param, "BackwardFilter"), [x, y, like], param)


def get_accumulator_dtype(x: DType, w: DType) -> DType:
    """Return the accumulator dtype for products of `x` and `w`."""
    if x.scale is not None and w.scale is not None:
        return DType("QuantizedS32", x.scale * w.scale)
    return x if x.is_float else INT32


def is_accumulator_dtype(dtype: DType) -> bool:
    """Whether an output of this dtype is the integer accumulator, without requantization."""
    return dtype.is_integer or dtype.type == "QuantizedS32"


def infer_convolution_dtype(op: Operator, x: Var, w: Var) -> DType:
    """Return the output dtype: the accumulator's, unless the operator's config sets another."""
    mixed = (x.dtype.name, w.dtype.name) == ("quint4", "qint4")
    if x.dtype.type != w.dtype.type and not mixed:
        raise GraphError(
            f"the input and the filter must have the same dtype, got {x.dtype} and {w.dtype}"
        )
    accumulator_dtype = get_accumulator_dtype(x.dtype, w.dtype)
    dtype = op.config.output_dtype or accumulator_dtype
    if x.dtype.is_quantized:
        if x.dtype.bits > 8:
            raise GraphError(f"a quantized input must have at most 8 bits, got {x.dtype}")
        is_valid = dtype == FLOAT32 or (dtype.is_quantized and dtype.bits <= 8)
        if dtype.type == accumulator_dtype.type:
            is_valid = math.isclose(
                dtype.scale or 0, accumulator_dtype.scale or 0, rel_tol=1e-6, abs_tol=1e-6
            )
        if not is_valid:
            raise GraphError(
                f"the output dtype must be {accumulator_dtype}, float32 or quantized to at most 8 "
                "bits, "
                f"got {dtype}"
            )
    else:
        if not x.dtype.is_float and x.dtype != INT8:
            raise GraphError(f"the input must be floating-point, int8 or quantized, got {x.dtype}")
        if dtype != accumulator_dtype and (x.dtype, dtype) != (INT8, INT16):
            raise GraphError(
                f"the output dtype must be {accumulator_dtype} (or int16 for int8 inputs), "
                f"got {dtype}"
            )
    if isinstance(op.param, params.Convolution3D):
        check_float("the input", x)
    return dtype


def _run_kernel(op: Operator, kernel: Callable[..., Array], *arrays: Array) -> Array:
    """Apply a floating-point kernel to the first two inputs, which may be integers."""
    if op.inputs[0].dtype.is_float:
        return kernel(*arrays)
    if not is_accumulator_dtype(op.output.dtype):
        return NotImplemented
    return kernel(*(subtract_zero_point(x, var.dtype) for x, var in zip(arrays, op.inputs))).astype(
        np.int64
    )


def _lower_float_convolution(
    g: Emitter, op_type: str, x: Value, w: Value, dtypes: Sequence[DType], **window: Any
) -> Value:
    """Emit a floating-point convolution. `dtypes` are those of `x`, `w` and the output."""
    if dtypes[0].is_quantized:
        x, w = lower_dequantize(g, x, dtypes[0]), lower_dequantize(g, w, dtypes[1], weight=True)
    y = g.op(op_type, x, w, **window)
    return lower_quantize(g, y, dtypes[2]) if dtypes[2].is_quantized else y


@register("Convolution", "Convolution3D")
class Convolution(Rules):
    def dtypes(self, op: Operator, x: Var, w: Var) -> DType:
        return infer_convolution_dtype(op, x, w)

    def shapes(self, op: Operator, x: Var, w: Var) -> Shape:
        return get_geometry(op.param, w).infer_output_dims(x.dims, w.dims)

    def kernel(self, op: Operator, x: Array, w: Array) -> Array:
        geo = get_geometry(op.param, op.inputs[1])
        return (
            _run_kernel(op, partial(correlate, geo), x, w) if geo.is_canonical else NotImplemented
        )

    def decompose(self, op: Operator, x: Var, w: Var) -> Var:
        geo, dtype = get_geometry(op.param, w), op.output.dtype
        if not geo.is_canonical:
            x, w = geo.unpack_image(x, geo.x_layout), geo.unpack_filter(w)
            y = convolve(x, w, geo.canonical_param, op.config.output_dtype)
            return geo.pack_image(y, geo.y_layout)
        if x.dtype.is_quantized and not is_accumulator_dtype(dtype):
            return convolve(x, w, op.param).astype(dtype)
        return NotImplemented

    def gradient(self, op: Operator, dy: Var) -> list[Var]:
        x, w = op.inputs
        if not get_geometry(op.param, w).is_canonical:
            return NotImplemented
        return [
            convolve_backward_data(w, dy, x, op.param),
            convolve_backward_filter(x, dy, w, op.param),
        ]

    def lower(self, op: Operator, g: Emitter, x: Value, w: Value) -> Value:
        geo, dims = get_geometry(op.param, op.inputs[1]), op.inputs[1].dims
        if not geo.is_canonical:
            return NotImplemented
        w, dtypes = lower_filter(g, geo, w, dims), [v.dtype for v in op.inputs + op.outputs]
        if not is_accumulator_dtype(op.output.dtype):
            return _lower_float_convolution(
                g, "Conv", x, w, dtypes, **get_onnx_attributes(geo, dims)
            )
        (x, x_zero), (w, w_zero) = lower_unsigned(g, x, dtypes[0]), lower_unsigned(g, w, dtypes[1])
        return g.op(
            "ConvInteger", x, w, x_zero, w_zero, result="int32", **get_onnx_attributes(geo, dims)
        )


@register("ConvolutionBackwardData", "Convolution3DBackwardData")
class BackwardData(Rules):
    """The transposed convolution. An optional third input provides the output shape."""

    def dtypes(self, op: Operator, w: Var, y: Var, like: Var | None = None) -> DType:
        return infer_convolution_dtype(op, y, w)

    def shapes(self, op: Operator, w: Var, y: Var, like: Var | None = None) -> Shape:
        geo = get_geometry(op.param, w)
        if like is None:
            return geo.infer_input_dims(y.dims, w.dims)
        unify_shapes(
            geo.infer_output_dims(like.dims, w.dims),
            y.dims,
            "the shapes of the forward output and y",
        )
        return like.dims

    def kernel(self, op: Operator, w: Array, y: Array, like: Array | None = None) -> Array:
        geo = get_geometry(op.param, op.inputs[0])
        if not geo.is_canonical:
            return NotImplemented
        return _run_kernel(
            op, partial(correlate_transposed, geo, shape=to_static_shape(op.output.dims)), w, y
        )

    def decompose(self, op: Operator, w: Var, y: Var, like: Var | None = None) -> Var:
        geo, dtype = get_geometry(op.param, w), op.output.dtype
        if not geo.is_canonical:
            w, y = geo.unpack_filter(w), geo.unpack_image(y, geo.y_layout)
            like = None if like is None else geo.unpack_image(like, geo.x_layout)
            x = convolve_backward_data(w, y, like, geo.canonical_param, op.config.output_dtype)
            return geo.pack_image(x, geo.x_layout)
        if is_accumulator_dtype(dtype):
            return self._decompose_to_forward(geo, w, y, like, dtype)
        if y.dtype.is_quantized:
            return convolve_backward_data(w, y, like, op.param).astype(dtype)
        return NotImplemented

    def _decompose_to_forward(
        self, geo: Geometry, w: Var, y: Var, like: Var | None, dtype: DType
    ) -> Var:
        """ONNX has no integer ConvTranspose, so insert zeros between the elements and convolve."""
        (batch, channels, *counts), window = get_dim_vars(y), get_dim_vars(w)[-2:]
        spatial_dims = (
            geo.infer_spatial_dims(counts, window) if like is None else get_dim_vars(like)[2:]
        )
        margins = [(k - 1) * dilation for k, dilation in zip(window, geo.dilations)]
        padded_dims = [
            n + 2 * pad + margin for n, pad, margin in zip(spatial_dims, geo.pads, margins)
        ]
        slices = [
            IndexItem(axis, margin, margin + (n - 1) * stride + 1, stride)
            for axis, margin, n, stride in zip((2, 3), margins, counts, geo.strides)
        ]
        dilated = full([batch, channels, *padded_dims], y.dtype.zero_point, y.dtype)
        dilated = apply_index_operator("SetSubtensor", [dilated, y], slices)
        param = replace(geo.param, mode="CONVOLUTION", pad_h=0, pad_w=0, stride_h=1, stride_w=1)
        x = convolve(dilated, swapaxes(w, -4, -3), param, dtype)
        return x[(..., *(slice(pad, pad + n) for pad, n in zip(geo.pads, spatial_dims)))]

    def gradient(self, op: Operator, dx: Var) -> list[Var]:
        w, y = op.inputs[:2]
        if not get_geometry(op.param, w).is_canonical:
            return NotImplemented
        return [convolve_backward_filter(dx, y, w, op.param), convolve(dx, w, op.param)]

    def lower(
        self, op: Operator, g: Emitter, w: Value, y: Value, like: Value | None = None
    ) -> Value:
        geo, dims = get_geometry(op.param, op.inputs[0]), op.inputs[0].dims
        if not geo.is_canonical or is_accumulator_dtype(op.output.dtype):
            return NotImplemented
        w, rank = lower_filter(g, geo, w, dims), len(geo.space)
        extra, crop = [0] * rank, False
        if like is not None:
            min_dims = geo.infer_spatial_dims(op.inputs[1].dims[2:], dims[-rank:])
            extra = [size - n for size, n in zip(op.output.dims[2:], min_dims)]
            if not is_static(extra):  # use the maximum output padding, and crop afterwards
                extra, crop = [stride - 1 for stride in geo.strides], max(geo.strides) > 1
        window = get_onnx_attributes(geo, dims) | {"output_padding": extra if any(extra) else None}
        dtypes = [op.inputs[1].dtype, op.inputs[0].dtype, op.output.dtype]
        x = _lower_float_convolution(g, "ConvTranspose", y, w, dtypes, **window)
        if crop:
            x = g.op("Slice", x, [0] * rank, g.op("Shape", like, start=2), [*range(2, 2 + rank)])
        return x


@register("ConvolutionBackwardFilter", "Convolution3DBackwardFilter")
class BackwardFilter(Rules):
    """The gradient of a filter. The third input provides its shape."""

    def dtypes(self, op: Operator, x: Var, y: Var, like: Var) -> DType:
        return get_float_dtype(x, y)

    def shapes(self, op: Operator, x: Var, y: Var, like: Var) -> Shape:
        expected = get_geometry(op.param, like).infer_output_dims(x.dims, like.dims)
        unify_shapes(expected, y.dims, "the shapes of the forward output and y")
        return like.dims

    def decompose(self, op: Operator, x: Var, y: Var, like: Var) -> Var:
        # This is a convolution with y as the filter, with the batch and channel axes swapped, and
        # with the strides and dilations swapped.
        geo = get_geometry(op.param, like)
        x, y = geo.unpack_image(x, geo.x_layout), geo.unpack_image(y, geo.y_layout)
        spatial_dims = get_dim_vars(geo.unpack_filter(like))
        x, y = swapaxes(x, 0, 1), swapaxes(y, 0, 1)
        if geo.grouped:
            groups, outputs, inputs = spatial_dims[:3]
            batch, *space = get_dim_vars(x)[1:]
            x = swapaxes(reshape(x, [groups, inputs, batch, *space]), 0, 1)
            x = reshape(x, [inputs, groups * batch, *space])
            y = reshape(y, [groups, outputs, *get_dim_vars(y)[1:]])
        swapped: dict[str, Any] = {}
        for axis, stride, dilation in zip(geo.space.lower(), geo.strides, geo.dilations):
            swapped |= {f"stride_{axis}": dilation, f"dilate_{axis}": stride}
        w = swapaxes(convolve(x, y, replace(geo.canonical_param, **swapped)), 0, 1)
        w = w[(..., *(slice(size) for size in spatial_dims[-len(geo.space) :]))]
        return geo.pack_filter(reshape(w, spatial_dims) if geo.grouped else w)

    def gradient(self, op: Operator, dw: Var) -> list[Var]:
        x, y, like = op.inputs
        if not get_geometry(op.param, like).is_canonical:
            return NotImplemented
        return [convolve_backward_data(dw, y, x, op.param), convolve(x, dw, op.param)]

    def lower(self, op: Operator, g: Emitter, x: Value, y: Value, like: Value) -> Value:
        if 0 not in op.inputs[0].dims:
            return NotImplemented
        # The decomposition would have zero channels, which back ends reject.
        return g.op("Expand", g.const(0, x.dtype), g.op("Shape", like))
