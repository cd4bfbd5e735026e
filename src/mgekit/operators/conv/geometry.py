"""The geometry of a convolution: its window, layouts and shapes, derived from its param."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

from mgekit import params
from mgekit.errors import GraphError
from mgekit.graph.nodes import Var
from mgekit.graph.shapes import Shape, count_windows, unify_dims
from mgekit.operators.core.layouts import IMAGE_LAYOUTS, pack, pack_dims, unpack, unpack_dims
from mgekit.operators.indexing.slicing import flip

#: The formats whose input and output differ.
_CONVERTING_FORMATS = {
    "NCHW4_NCHW32": ("NCHW4", "NCHW32"),
    "NCHW32_NCHW4": ("NCHW32", "NCHW4"),
    "NCHW4_NCHW": ("NCHW4", "NCHW"),
    "NCHW4_NHWC": ("NCHW4", "NHWC"),
    "NHWC_NCHW": ("NHWC", "NCHW"),
    "NHWC_NCHW4_IC_SMALL": ("NHWC", "NCHW4"),
    "NCHW_NCHW4_IC_SMALL": ("NCHW", "NCHW4"),
}
_IMAGE_LAYOUTS = {**IMAGE_LAYOUTS, "NCDHW": "NCDHW", "NDHWC": "NDHWC"}
#: One group of a filter, by the format of the input.
_FILTER_LAYOUTS = {
    "NCHW": "OIHW",
    "NHWC": "OHWI",
    "NCDHW": "OIDHW",
    "NDHWC": "ODHWI",
    **{f"NCHW{block}": f"OIHWi{block}" for block in (4, 8, 32, 64)},
    "CHWN4": "IHWOi4",
    "NHWCD4": "OHWIo4",
    "NCHW44": "OIHWi4o4",
    "NCHW44_DOT": "OIHWo4i4",
    "NCHW88": "OIHWi8o8",
}
_CPU_BLOCKS = {"NCHW44": 4, "NCHW44_DOT": 4, "NCHW88": 8}


class Geometry(NamedTuple):
    """`x` and `y` are the input and the output of the forward convolution."""

    param: Any
    space: str  # the spatial axes: "HW" or "DHW"
    grouped: bool
    x_layout: str
    w_layout: str
    y_layout: str
    strides: tuple[int, ...]
    pads: tuple[int, ...]
    dilations: tuple[int, ...]

    @property
    def image_axes(self) -> str:
        return "NC" + self.space

    @property
    def filter_axes(self) -> str:
        return "G" * self.grouped + "OI" + self.space

    @property
    def is_canonical(self) -> bool:
        """Whether the kernels and ONNX compute it directly: channels first, cross-correlation."""
        return self.param.format == self.image_axes and self.param.mode == "CROSS_CORRELATION"

    @property
    def canonical_param(self) -> Any:
        return replace(self.param, format=self.image_axes, mode="CROSS_CORRELATION")

    def unpack_image(self, x: Var, layout: str) -> Var:
        return unpack(x, layout, self.image_axes)

    def pack_image(self, x: Var, layout: str) -> Var:
        return pack(x, layout, self.image_axes)

    def unpack_filter(self, w: Var) -> Var:
        return self._flip_filter(unpack(w, self.w_layout, self.filter_axes))

    def pack_filter(self, w: Var) -> Var:
        return pack(self._flip_filter(w), self.w_layout, self.filter_axes)

    def _flip_filter(self, w: Var) -> Var:
        if self.param.mode == "CONVOLUTION":
            for axis in range(len(self.space)):
                w = flip(w, -1 - axis)
        return w

    def get_filter_dims(self, w: Shape) -> Shape:
        """Return (groups, output channels per group, input channels per group, *window)."""
        dims = unpack_dims(w, self.w_layout, self.filter_axes)
        return dims if self.grouped else (1, *dims)

    def infer_output_dims(self, x: Shape, w: Shape) -> Shape:
        batch, channels, *spatial_dims = unpack_dims(x, self.x_layout, self.image_axes)
        groups, outputs, inputs, *window = self.get_filter_dims(w)
        if groups == 0:
            raise GraphError(f"the filter must have at least one group, got the shape {w}")
        unify_dims(channels, groups * inputs, "the channel counts of the input and the filter")
        counts = map(count_windows, spatial_dims, window, self.strides, self.pads, self.dilations)
        return pack_dims((batch, groups * outputs, *counts), self.y_layout, self.image_axes)

    def infer_input_dims(self, y: Shape, w: Shape) -> Shape:
        """Return the smallest input shape whose output has the shape `y`."""
        batch, channels, *counts = unpack_dims(y, self.y_layout, self.image_axes)
        groups, outputs, inputs, *window = self.get_filter_dims(w)
        if groups == 0:
            raise GraphError(f"the filter must have at least one group, got the shape {w}")
        unify_dims(channels, groups * outputs, "the channel counts of the input and the filter")
        if 0 in (*self.strides, *self.dilations, *window):
            raise GraphError(
                "strides, dilations and window must be positive, "
                f"got {self.strides}, {self.dilations} and {tuple(window)}"
            )
        spatial_dims = self.infer_spatial_dims(counts, window)
        if any(isinstance(n, int) and n <= 0 for n in spatial_dims):
            raise GraphError(
                "the output's spatial dimensions must be positive, "
                f"got {tuple(spatial_dims)} with the padding {self.pads}"
            )
        return pack_dims((batch, groups * inputs, *spatial_dims), self.x_layout, self.image_axes)

    def infer_spatial_dims(self, counts: Any, window: Any) -> list[Any]:
        """Return the spatial dimensions of the smallest input, from `Dim`s or variables."""
        columns = zip(counts, window, self.strides, self.pads, self.dilations)
        return [n * s + (k * d + (1 - d - s - 2 * p)) for n, k, s, p, d in columns]


@functools.lru_cache(256)
def create_geometry(param: Any, w_rank: int, quantized: bool = False) -> Geometry:
    """The filter's rank, and for NHWCD4 its dtype, choose among a format's filter layouts."""
    source, target = _CONVERTING_FORMATS.get(param.format, (param.format, param.format))
    grouped = param.sparse == "GROUP"
    x_layout, w_layout = _IMAGE_LAYOUTS[source], "G" * grouped + _FILTER_LAYOUTS[source]
    if source == "NHWCD4":
        w_layout = "GOHWg4" if grouped and w_rank == 5 else w_layout + "i4" * quantized
    elif source in _CPU_BLOCKS and grouped and w_rank == 6:  # one channel in each group
        w_layout = f"GOIHWg{_CPU_BLOCKS[source]}"
    elif source in _CPU_BLOCKS and not grouped and w_rank == 5:  # a first layer, on an NCHW image
        x_layout, w_layout = "NCHW", f"OHWIo{_CPU_BLOCKS[source]}"
    space = "DHW" if isinstance(param, params.Convolution3D) else "HW"
    strides, pads, dilations = (
        tuple(getattr(param, f"{field}_{axis}") for axis in space.lower())
        for field in ("stride", "pad", "dilate")
    )
    y_layout = _IMAGE_LAYOUTS[target]
    return Geometry(param, space, grouped, x_layout, w_layout, y_layout, strides, pads, dilations)


def get_geometry(param: Any, w: Var) -> Geometry:
    return create_geometry(param, w.ndim, w.dtype.is_quantized)


def convert_param(param: Any, cls: Any, **changes: Any) -> Any:
    """Create a param of the class `cls` from the fields that it shares with `param`."""
    shared = {name: value for name, value in vars(param).items() if name in cls._field_types}
    return cls(**shared | changes)
