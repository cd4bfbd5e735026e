"""`megengine.functional.vision`: resizing, warping and pooling over regions."""

from typing import Any

import numpy as np

from mgekit import ops
from mgekit.dtypes import FLOAT16, FLOAT32
from mgekit.errors import UnsupportedError
from mgekit.graph.nodes import Var
from mgekit.megengine.argument_errors import ArgumentValueError, require
from mgekit.megengine.functional.convolution import SpatialArgument, to_spatial_tuple
from mgekit.megengine.lazy.lazy_tensor import state
from mgekit.megengine.lazy.operands import to_dims, to_var
from mgekit.megengine.lazy.replay import cache_subgraph
from mgekit.megengine.tensor import Tensor, call_builder

__all__ = [
    "correlation", "cvt_color", "deformable_psroi_pooling", "interpolate", "nms", "nvof", "remap",
    "roi_align", "roi_pooling", "warp_affine", "warp_perspective",
]  # fmt: skip

#: The operator requires a bound, and a graph may receive more boxes than its example had.
_MAX_NMS_OUTPUT = 2**16


def _upcast_float16(inp: Tensor) -> Var:
    x = to_var(inp)
    return x.astype(FLOAT32) if x.dtype == FLOAT16 else x


def _round_up_to_float32(factor: float) -> float:
    """Round `factor` up to a float32, so that 0.7 * 10 in the graph is not less than 7."""
    nearest = np.float32(factor)
    return float(nearest if float(nearest) >= factor else np.nextafter(nearest, np.float32(np.inf)))


@cache_subgraph
def interpolate(
    inp: Tensor,
    size: SpatialArgument = None,
    scale_factor: Any = None,
    mode: str = "bilinear",
    align_corners: bool | None = None,
) -> Tensor:
    """Resize the spatial axes. As in MegEngine, a scalar `size` sets the other axes to 1."""
    rank = {"linear": 3, "trilinear": 5}.get(mode.lower(), inp.ndim)
    require(inp.ndim == rank, f"inp must have rank {rank} in the mode {mode}, got rank {inp.ndim}")
    output_size = factors = None
    if size is not None:
        output_size = to_dims(size)
        output_size += [1] * (inp.ndim - 2 - len(output_size))
    if scale_factor is not None:
        scale_factors = scale_factor if isinstance(scale_factor, list | tuple) else [scale_factor]
        if len(scale_factors) not in (1, inp.ndim - 2):
            raise ArgumentValueError(
                f"scale_factor must have 1 or {inp.ndim - 2} values, got {len(scale_factors)}"
            )
        factors = [_round_up_to_float32(float(x)) for x in scale_factors] * (
            (inp.ndim - 2) // len(scale_factors)
        )
    return call_builder(
        ops.interpolate, _upcast_float16(inp), output_size, factors, mode, align_corners
    )


def remap(
    inp: Tensor,
    map_xy: Tensor,
    border_mode: str = "replicate",
    scalar: float = 0.0,
    interp_mode: str = "linear",
) -> Tensor:
    """Read images at the pixel coordinates in `map_xy`, which is (N, height, width, 2)."""
    return call_builder(ops.remap, inp, map_xy, border_mode, float(scalar), interp_mode)


def warp_affine(
    inp: Tensor,
    mat: Tensor,
    out_shape: SpatialArgument,
    border_mode: str = "replicate",
    border_val: float = 0.0,
    format: str = "NHWC",
    interp_mode: str = "linear",
) -> Tensor:
    """Sample each image at the output coordinates, transformed by its 2x3 matrix in `mat`."""
    options = border_mode, float(border_val), format.upper(), interp_mode
    return call_builder(ops.warp_affine, inp, mat, to_dims(out_shape), *options)


def warp_perspective(
    inp: Tensor,
    mat: Tensor,
    out_shape: SpatialArgument,
    mat_idx: Any = None,
    border_mode: str = "replicate",
    border_val: float = 0.0,
    format: str = "NCHW",
    interp_mode: str = "linear",
) -> Tensor:
    """Sample each image at the output coordinates, transformed by its 3x3 matrix in `mat`."""
    index = None if mat_idx is None else to_var(mat_idx)
    options = border_mode, float(border_val), format.upper(), interp_mode
    return call_builder(
        ops.warp_perspective, _upcast_float16(inp), mat, to_dims(out_shape), index, *options
    )


def roi_pooling(
    inp: Tensor, rois: Tensor, output_shape: SpatialArgument, mode: str = "max", scale: float = 1.0
) -> Tensor:
    """Pool the pixels in each bin of regions (image, left, top, right, bottom)."""
    return call_builder(
        ops.roi_pooling, inp, rois, to_spatial_tuple(output_shape), mode, float(scale)
    )


def roi_align(
    inp: Tensor,
    rois: Tensor,
    output_shape: SpatialArgument,
    mode: str = "average",
    spatial_scale: float = 1.0,
    sample_points: SpatialArgument = 2,
    aligned: bool = True,
) -> Tensor:
    """Pool sampled points in each bin of regions (image, left, top, right, bottom)."""
    options = (
        to_spatial_tuple(output_shape),
        mode,
        float(spatial_scale),
        to_spatial_tuple(sample_points),
        aligned,
    )
    return call_builder(ops.roi_align, to_var(inp, FLOAT32), rois, *options)


def deformable_psroi_pooling(
    inp: Tensor,
    rois: Tensor,
    trans: Tensor,
    no_trans: bool,
    part_size: int,
    pooled_h: int,
    pooled_w: int,
    sample_per_part: int,
    spatial_scale: float,
    trans_std: float = 0.1,
) -> Tensor:
    """Average the bins of regions, after `trans` has moved them."""
    options = no_trans, part_size, pooled_h, pooled_w, sample_per_part, spatial_scale, trans_std
    return call_builder(ops.deformable_psroi_pooling, inp, rois, trans, *options)


def nms(boxes: Tensor, scores: Tensor, iou_thresh: float, max_output: int | None = None) -> Tensor:
    """The indices of the boxes that are kept by non-maximum suppression at `iou_thresh`."""
    if max_output is None:
        max_output = max(len(boxes), 1) if state.recording is None else _MAX_NMS_OUTPUT
    return call_builder(ops.nms, boxes, scores, float(iou_thresh), int(max_output))


def correlation(
    data1: Tensor,
    data2: Tensor,
    kernel_size: int = 1,
    max_displacement: int = 1,
    stride1: int = 1,
    stride2: int = 1,
    pad_size: int = 0,
    is_multiply: bool = True,
) -> Tensor:
    """Compare patches of two images, with a channel for each displacement."""
    options = kernel_size, max_displacement, stride1, stride2, pad_size, is_multiply
    return call_builder(ops.correlation, data1, data2, *options)


def cvt_color(inp: Tensor, mode: str = "") -> Tensor:
    """Convert NHWC images by a mode such as "RGB2GRAY"."""
    return call_builder(ops.cvt_color, inp, mode)


def nvof(src: Tensor, precision: int = 1) -> Tensor:
    """Unsupported, because it runs on dedicated GPU hardware."""
    raise UnsupportedError("nvof requires the optical flow hardware of an NVIDIA GPU")
