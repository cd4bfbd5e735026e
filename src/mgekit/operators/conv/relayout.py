"""RelayoutFormat, which moves images and filters between layouts, padding their channels."""

from dataclasses import dataclass
from typing import Any

from mgekit.dtypes import FLOAT32, UINT8, DType
from mgekit.errors import GraphError
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.registry import Rules, register
from mgekit.graph.shapes import Dim, Shape, Symbol
from mgekit.operators.core.checks import check_divisible, check_positive
from mgekit.operators.core.layouts import pack, pack_dims, unpack, unpack_dims
from mgekit.operators.core.shape import concat, full, get_dim_vars, reshape
from mgekit.operators.indexing.slicing import slice_axis


@dataclass(frozen=True)
class _RelayoutMode:
    source: str
    target: str
    padded: str = ""  # the axes that are padded to a multiple of `block`
    block: int = 4

    @property
    def logical_layout(self) -> str:
        """The unblocked layout between `source` and `target`."""
        return "NCHW" if "N" in self.source else self.source


# A mode with an I is the same, but for an OpenCL image.
_MODES = {
    name: mode
    for names, mode in {
        "NHWC_NHWCD4": _RelayoutMode("NHWC", "NHCWc4"),
        "NHWC_NHWCD4I": _RelayoutMode("NHWC", "NHCWc4", "C"),
        "NCHW_NHWCD4 NCHW_NHWCD4I": _RelayoutMode("NCHW", "NHCWc4", "C"),
        "NHWCD4_NHWC NHWCD4I_NHWC": _RelayoutMode("NHCWc4", "NHWC"),
        "NHWCD4_NCHW NHWCD4I_NCHW": _RelayoutMode("NHCWc4", "NCHW"),
        "INTER_WEIGHT_DENSE INTER_WEIGHT_DENSEI": _RelayoutMode("OIHW", "OHWIo4", "I"),
        "INTER_WEIGHT_GROUP INTER_WEIGHT_GROUPI": _RelayoutMode("GOIHW", "GOHWIo4"),
        "INTER_WEIGHT_CHAN INTER_WEIGHT_CHANI": _RelayoutMode("GOIHW", "GOHWg4"),
        "INTER_WEIGHT_DENSEI_DOT": _RelayoutMode("OIHW", "OHWIo4i4", "I"),
        "INTER_WEIGHT_GROUPI_DOT": _RelayoutMode("GOIHW", "GOHWIo4i4"),
        "NCHW4_CHWN4": _RelayoutMode("NCHWc4", "CHWNc4"),
        "CHWN4_NCHW4": _RelayoutMode("CHWNc4", "NCHWc4"),
        "NCHW_NCHW88": _RelayoutMode("NCHW", "NCHWc8", "C", 8),
        "NCHW88_NCHW": _RelayoutMode("NCHWc8", "NCHW"),
        "NCHW_NCHW88_CONV_DENSE_WEIGHT": _RelayoutMode("OIHW", "OIHWi8o8", "I", 8),
        "NCHW_NCHW88_CONV_CHAN_WEIGHT": _RelayoutMode("GOIHW", "GOIHWg8", "G", 8),
        "NCHW_NCHW88_CONV_GROUP_WEIGHT": _RelayoutMode("GOIHW", "GOIHWi8o8", "I", 8),
        "NCHW_NCHW4 NCHW_NCHW4_IC_SMALL": _RelayoutMode("NCHW", "NCHWc4", "C"),
        "NCHW_NCHW4_IC_SMALL_CONV_DENSE_WEIGHT": _RelayoutMode("OIHW", "OIHWi4", "I"),
        "NCHW_NCHW4_WEIGHT": _RelayoutMode("OIHW", "OIHWi4", "OI"),
        "NCHW4_NCHW": _RelayoutMode("NCHWc4", "NCHW"),
        "NCHW_NCHW64": _RelayoutMode("NCHW", "NCHWc64", "C", 64),
        "NCHW64_NCHW": _RelayoutMode("NCHWc64", "NCHW"),
        "NCHW_NHWC": _RelayoutMode("NCHW", "NHWC"),
        "NHWC_NCHW": _RelayoutMode("NHWC", "NCHW"),
    }.items()
    for name in names.split()
}


def _get_mode(op: Operator) -> _RelayoutMode:
    if op.param.mode == "NCHW_NCHW4_WEIGHT" and op.inputs[0].ndim == 5:
        return _RelayoutMode("GOIHW", "GOIHWi4", "OI")
    return _MODES[op.param.mode]


def _get_group_count(op: Operator) -> int:
    """Return the number of channel groups, each of which is padded or cropped separately."""
    grouped = op.param.mode in ("NCHW_NCHW4", "NCHW4_NCHW", "NCHW64_NCHW")
    if grouped:
        check_positive("group", op.param.group)
    return op.param.group if grouped else 1


def _infer_resized_dims(op: Operator, dims: Shape) -> dict[int, Dim]:
    """Map each logical axis that is padded or cropped to its new dimension."""
    mode, groups, kept = _get_mode(op), _get_group_count(op), op.param.oc
    if isinstance(dims[1], int):
        check_divisible("the channel count", dims[1], groups)
    if kept and op.param.mode in ("NCHW4_NCHW", "NCHW64_NCHW"):
        is_valid = kept % groups == 0 and (isinstance(dims[1], Symbol) or kept <= dims[1])
        if not is_valid:
            raise GraphError(
                f"oc must be a multiple of group={groups} and at most the channel count {dims[1]}, "
                f"got {kept}"
            )
        return {1: kept}
    step = mode.block * groups
    return {
        i: (dims[i] + step - 1) // step * step for i in map(mode.logical_layout.index, mode.padded)
    }


def _pad_or_crop(x: Var, axis: int, size: int, groups: int, fill_value: int) -> Var:
    old = int(x.dims[axis])
    if size == old:
        return x
    new_dims: list[Any] = get_dim_vars(x)
    before, after = new_dims[:axis], new_dims[axis + 1 :]
    if groups > 1:
        x = reshape(x, [*before, groups, old // groups, *after])
        return reshape(
            _pad_or_crop(x, axis + 1, size // groups, 1, fill_value), [*before, size, *after]
        )
    if size < old:
        return slice_axis(x, axis, end=size)
    return concat([x, full([*before, size - old, *after], fill_value, x.dtype)], axis)


@register()
class RelayoutFormat(Rules):
    """Can also requantize, and convert uint8 pixels to a quantized dtype after subtracting 128."""

    def dtypes(self, op: Operator, x: Var) -> DType:
        dtype = op.config.output_dtype or x.dtype
        converts = dtype.is_quantized and (x.dtype.is_quantized or x.dtype == UINT8)
        if dtype != x.dtype and not converts:
            raise GraphError(
                f"the output dtype must be {x.dtype}, or quantized for a quantized or uint8 input, "
                f"got {dtype}"
            )
        return dtype

    def shapes(self, op: Operator, x: Var) -> Shape:
        mode = _get_mode(op)
        dims = unpack_dims(x.dims, mode.source, mode.logical_layout)
        new_dims = _infer_resized_dims(op, dims)
        dims = tuple(new_dims.get(axis, size) for axis, size in enumerate(dims))
        return pack_dims(dims, mode.target, mode.logical_layout)

    def decompose(self, op: Operator, x: Var) -> Var:
        mode, dtype = _get_mode(op), op.output.dtype
        x = unpack(x, mode.source, mode.logical_layout)
        x = (x.astype(FLOAT32) - 128 if x.dtype == UINT8 != dtype else x).astype(dtype)
        # The OpenCL layouts pad with the stored integer 0, and the others with the zero point.
        fill_value = (
            0 if op.param.mode.startswith("INTER") or "D4" in op.param.mode else dtype.zero_point
        )
        for axis, size in _infer_resized_dims(op, x.dims).items():
            x = _pad_or_crop(x, axis, int(size), _get_group_count(op), fill_value)
        return pack(x, mode.target, mode.logical_layout)
