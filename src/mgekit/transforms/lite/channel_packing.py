"""Conversion to the packed layouts of MegEngine's CPU kernels, with a channel block innermost."""

from collections.abc import Sequence
from dataclasses import replace

from mgekit.dtypes import FLOAT16, FLOAT32
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.shapes import check_axis, to_static_shape
from mgekit.operators.conv.geometry import create_geometry, get_geometry
from mgekit.operators.core.layouts import from_nchw, to_nchw
from mgekit.operators.core.shape import expand_dims
from mgekit.transforms.lite.region_conversion import RegionConverter, copy_unnamed

#: For each layout: MegEngine's format, the channel block size, and the dtypes of its kernels.
LAYOUTS = {
    "nchw44": ("NCHW44", 4, (FLOAT32.type, "QuantizedS8")),
    "nchw44-dot": ("NCHW44", 4, (FLOAT32.type, "QuantizedS8")),
    "nchw88": ("NCHW88", 8, (FLOAT32.type, FLOAT16.type)),
}


class PackedLayoutConverter(RegionConverter):
    """Packs the convolutions whose channels fill whole blocks, and the operators between them."""

    def __init__(self, layout: str) -> None:
        super().__init__()
        self._format, self._block_size, self._dtypes = LAYOUTS[layout]
        self._is_dot_layout = layout.endswith("-dot")

    def restore_output(self, y: Var) -> Var:
        return to_nchw(y, self._format)

    def _pack_input(self, x: Var) -> Var:
        converted = self.get_converted(x)
        return from_nchw(x, self._format) if converted is None else converted

    def convert_operator(self, op: Operator, inputs: Sequence[Var]) -> Operator | None:
        if op.type in ("Convolution", "ConvBias"):
            return self._convert_convolution(op, *inputs)
        is_packed = [self.get_converted(x) is not None for x in inputs]
        if op.type in ("Pooling", "Resize") and is_packed[0] and self._has_kernel(op):
            param = replace(op.param, format=self._format)
            return copy_unnamed(op, [self._pack_input(inputs[0]), *inputs[1:]], params=[param])
        if op.type == "Concat" and all(is_packed) and check_axis(op.param.axis, 4) == op.param.axis:
            return copy_unnamed(op, [self._pack_input(x) for x in inputs])
        if op.type in ("Elemwise", "ElemwiseMultiType", "TypeCvt") and any(is_packed):
            return self._convert_elementwise(op, inputs)
        return None

    def _has_kernel(self, op: Operator) -> bool:
        dtype = op.output.dtype
        if op.type == "Resize" and not (dtype.is_float and op.param.imode in ("LINEAR", "NEAREST")):
            return False
        return op.param.format == "NCHW" and dtype.type in self._dtypes

    def _convert_elementwise(self, op: Operator, inputs: Sequence[Var]) -> Operator | None:
        channels, operands = op.output.dims[1], []
        if op.output.ndim != 4:
            return None
        for x in inputs:
            if x.dims == (1,):
                operands.append(x)
            elif x.ndim == 4 and x.dims[1] == channels:
                operands.append(self._pack_input(x))
            elif x.ndim == 4 and x.dims[1] == 1:
                operands.append(expand_dims(x, 4))
            else:
                return None
        return copy_unnamed(op, operands)

    def _convert_convolution(self, op: Operator, x: Var, w: Var, *addends: Var) -> Operator | None:
        conv_geometry, block = get_geometry(op.param, w), self._block_size
        dtypes = {x.dtype.type, op.output.dtype.type}
        if not (conv_geometry.is_canonical and w.is_known and dtypes <= set(self._dtypes)):
            return None
        if set(conv_geometry.dilations) != {1}:
            return None
        groups, output_channels, input_channels = to_static_shape(
            conv_geometry.get_filter_dims(w.dims)[:3]
        )
        is_depthwise = groups % block == 0 and output_channels == input_channels == 1
        # A first layer reads its few channels from an NCHW image.
        is_first = (
            not conv_geometry.grouped and input_channels < block and output_channels % block == 0
        )
        if not (is_depthwise or is_first or output_channels % block == input_channels % block == 0):
            return None
        uses_dot_kernel = self._is_dot_layout and x.dtype.is_quantized and not is_depthwise
        param = replace(op.param, format="NCHW44_DOT" if uses_dot_kernel else self._format)
        rank = w.ndim + (1 if is_depthwise or is_first else 2)
        operands = [
            x if is_first else self._pack_input(x),
            create_geometry(param, rank).pack_filter(w),
        ]
        return copy_unnamed(op, [*operands, *map(self._pack_input, addends)], params=[param])
