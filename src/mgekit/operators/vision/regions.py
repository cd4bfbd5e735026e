"""Pooling over regions of interest: ROIAlign, ROIPooling, DeformablePSROIPooling and backwards.

A region is a row (image, left, top, right, bottom). Each operator has a second output for its
backward operator, and as in MegEngine the regions get no gradient.
"""

from typing import Any

import numpy as np

from mgekit import params
from mgekit.dtypes import FLOAT32, INT32, Array, DType
from mgekit.graph.interpreter import Context, run_operator
from mgekit.graph.nodes import Operator, Var, apply
from mgekit.graph.registry import Rules, register
from mgekit.graph.shapes import Shape, to_static_shape, unify_dims, unify_shapes
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Value
from mgekit.operators.core.arithmetic import ceil, clip, elemwise, floor, maximum, round, where
from mgekit.operators.core.checks import (
    check_choice,
    check_dtype,
    check_float,
    check_not_empty,
    check_positive,
    check_rank,
)
from mgekit.operators.core.reduce import count_elements, max, mean, min, sum
from mgekit.operators.core.shape import (
    broadcast_to,
    concat,
    expand_dims,
    flatten,
    get_dim_vars,
    reshape,
    shape_of,
    stack,
    zeros,
    zeros_like,
)
from mgekit.operators.core.tensors import VarLike, as_var, constant
from mgekit.operators.indexing.getitem import take
from mgekit.operators.vision.images import (
    Pair,
    create_coordinates,
    from_nhwc,
    parse_output_size,
    scatter_add,
    to_nhwc,
    to_pair,
)
from mgekit.operators.vision.sampling import SamplePoints, apply_mask, guard_batch_index

__all__ = ["deformable_psroi_pooling", "roi_align", "roi_pooling"]

_REGION_BATCH_SIZE = 32
_NO_INDEX = 2**31 - 1


def roi_align(
    x: VarLike,
    rois: VarLike,
    output_shape: Pair,
    mode: str = "average",
    spatial_scale: float = 1.0,
    sample_points: Pair = 2,
    aligned: bool = True,
) -> Var:
    """The "average" or "max" of points in each bin of regions (image, left, top, right, bottom).

    Args:
        x: NCHW images.
        rois: A row for each region.
        output_shape: The number of bins along the height and the width.
        mode: "average" or "max".
        spatial_scale: Multiplies the coordinates of the regions.
        sample_points: The number of samples in a bin, along each axis.
        aligned: Whether to shift the coordinates by half a pixel.
    """
    fields = (*to_pair(output_shape), *to_pair(sample_points))
    param = params.ROIAlign(mode.upper(), "NCHW", spatial_scale, 0.5 if aligned else 0.0, *fields)
    return apply("ROIAlign", _cast_to_image_dtype(x, rois), param)


def roi_pooling(
    x: VarLike, rois: VarLike, output_shape: Pair, mode: str = "max", scale: float = 1.0
) -> Var:
    """The "max" or "average" of pixels in each bin of regions (image, left, top, right, bottom).

    Args:
        x: NCHW images.
        rois: A row for each region.
        output_shape: The number of bins along the height and the width.
        mode: "max" or "average".
        scale: Multiplies the coordinates of the regions.
    """
    inputs = [*_cast_to_image_dtype(x, rois), constant(to_pair(output_shape))]
    return apply("ROIPooling", inputs, params.ROIPooling(mode.upper(), scale))


def deformable_psroi_pooling(
    x: VarLike,
    rois: VarLike,
    trans: VarLike,
    no_trans: bool,
    part_size: int,
    pooled_h: int,
    pooled_w: int,
    sample_per_part: int,
    spatial_scale: float,
    trans_std: float = 0.1,
) -> Var:
    """Average bins that are shifted by `trans`, which is (regions, 2, pooled_h, pooled_w).

    Args:
        x: NCHW images.
        rois: A row (image, left, top, right, bottom) for each region.
        trans: The offsets of the bins.
        no_trans: Whether to ignore the offsets.
        part_size: The size of the grid of offsets.
        pooled_h: The number of bins along the height.
        pooled_w: The number of bins along the width.
        sample_per_part: The number of samples in a bin, along each axis.
        spatial_scale: Multiplies the coordinates of the regions.
        trans_std: Multiplies the offsets.
    """
    fields = (pooled_h, pooled_w, part_size, sample_per_part)
    param = params.DeformablePSROIPooling(no_trans, spatial_scale, trans_std, *fields)
    return apply("DeformablePSROIPooling", _cast_to_image_dtype(x, rois, trans), param)


def _cast_to_image_dtype(x: VarLike, *others: VarLike) -> list[Var]:
    x = as_var(x)
    return [x, *(as_var(other).astype(x.dtype) for other in others)]


def _infer_pooled_shape(x: Var, rois: Var, size: Shape) -> Shape:
    check_rank("x", x, 4)
    check_float("x", x)
    check_rank("rois", rois, 2)
    check_float("rois", rois)
    unify_dims(rois.dims[1], 5, "the actual and required last dimensions of rois")
    check_not_empty("the image", x.dims[2:])
    check_not_empty("the output size", size)
    return (rois.dims[0], x.dims[1], *size)


def _split_roi_fields(x: Var, rois: Var, rank: int) -> list[Var]:
    """Return the image index, left, top, right and bottom, each along axis 0 of rank `rank`."""
    rois = expand_dims(rois.astype(FLOAT32), range(1, rank))
    return [guard_batch_index(rois[..., 0], x), *(rois[..., i] for i in range(1, 5))]


def _find_first_maximum(values: Var, labels: Var, axes: tuple[int, ...]) -> tuple[Var, Var]:
    """Return the maximum, and the smallest label among the values that equal it."""
    best = max(values, axes)
    return best, min(where(expand_dims(best, axes) <= values, labels, _NO_INDEX), axes)


class _RegionPooling(Rules):
    def dtypes(self, op: Operator, x: Var, *others: Var) -> list[DType]:
        return [x.dtype, INT32]

    def kernel(self, op: Operator, x: Array, rois: Array, *size: Array) -> list[Array]:
        """Process the regions in batches, since the decomposition stores every sampled pixel."""
        if len(rois) <= _REGION_BATCH_SIZE:
            return NotImplemented
        x, rois = x.astype(op.inputs[0].dtype.storage), rois.astype(op.inputs[1].dtype.storage)
        batches = np.split(rois, range(_REGION_BATCH_SIZE, len(rois), _REGION_BATCH_SIZE))
        parts = [run_operator(op, [x, batch, *size], Context()) for batch in batches]
        return [np.concatenate(outputs) for outputs in zip(*parts)]

    def build_outputs(self, op: Operator, y: Var, index: Var | None) -> list[Var]:
        """Convert from NHWC. In AVERAGE mode the index, which MegEngine leaves unset, is zero."""
        y = from_nhwc(y).astype(op.output.dtype)
        return [y, zeros(shape_of(y), INT32) if index is None else from_nhwc(index)]


def _compute_align_points(x: Var, rois: Var, p: params.ROIAlign) -> SamplePoints:
    """Return the sample points, as (regions, bin row, bin column, sample row, sample column)."""

    def compute_coordinates(start: Var, end: Var, bins: int, samples: int) -> Var:
        start, end = (edge * p.spatial_scale - p.offset for edge in (start, end))
        steps = expand_dims(create_coordinates(bins), 1) + (create_coordinates(samples) + 0.5) * (
            1 / samples
        )
        return start + maximum(end - start, 0) / bins * steps

    batch, left, top, right, bottom = _split_roi_fields(x, rois, 3)
    rows = expand_dims(compute_coordinates(top, bottom, p.pooled_height, p.sample_height), (2, 4))
    columns = expand_dims(compute_coordinates(left, right, p.pooled_width, p.sample_width), (1, 3))
    return SamplePoints(expand_dims(batch, (3, 4)), rows, columns)


def _create_sample_indices(p: params.ROIAlign) -> Var:
    indices = create_coordinates(p.sample_height * p.sample_width, INT32)
    return reshape(indices, [p.sample_height, p.sample_width, 1])


def _infer_align_shape(x: Var, rois: Var, p: params.ROIAlign) -> Shape:
    check_choice("format", p.format, "NCHW")
    check_positive("sample_height", p.sample_height)
    check_positive("sample_width", p.sample_width)
    return _infer_pooled_shape(x, rois, (p.pooled_height, p.pooled_width))


def _compute_align_gradient(p: params.ROIAlign, dy: Var, x: Var, rois: Var, index: Var) -> Var:
    sample_gradients = expand_dims(to_nhwc(dy).astype(FLOAT32), (3, 4))
    if p.mode == "MAX":
        is_maximum = elemwise("EQ", expand_dims(to_nhwc(index), (3, 4)), _create_sample_indices(p))
        sample_gradients = apply_mask(is_maximum, sample_gradients)
    else:
        sample_gradients = sample_gradients / (p.sample_height * p.sample_width)
    return from_nhwc(
        _compute_align_points(x, rois, p).compute_image_gradient(sample_gradients, to_nhwc(x))
    ).astype(dy.dtype)


@register()
class ROIAlign(_RegionPooling):
    def shapes(self, op: Operator, x: Var, rois: Var) -> list[Shape]:
        return [_infer_align_shape(x, rois, op.param)] * 2

    def decompose(self, op: Operator, x: Var, rois: Var) -> list[Var]:
        samples = _compute_align_points(x, rois, op.param).sample(to_nhwc(x))
        if op.param.mode == "AVERAGE":
            return self.build_outputs(op, mean(samples, (3, 4)), None)
        return self.build_outputs(
            op, *_find_first_maximum(samples, _create_sample_indices(op.param), (3, 4))
        )

    def gradient(self, op: Operator, dy: Var, _: None) -> Var:
        # Not ROIAlignBackward, since MegEngine's CPU kernel for it adds to uninitialized memory.
        return _compute_align_gradient(op.param, dy, op.inputs[0], op.inputs[1], op.outputs[1])

    def lower(self, op: Operator, g: Emitter, x: Value, rois: Value) -> list[Value]:
        p = op.param
        if p.mode != "AVERAGE" or p.sample_height != p.sample_width or x.dtype != "float32":
            return NotImplemented
        if g.produces_exact:  # moving the regions, as below, rounds their corners
            return NotImplemented
        # ONNX replicates the edge where MegEngine reads zeros, so pad with zeros. That shifts the
        # regions by 1, and ONNX subtracts 0.5 from them.
        x, rois = g.op("Pad", x, [0, 0, 1, 1] * 2), g.cast(rois, FLOAT32)
        start, end = (g.op("Slice", rois, [i], [i + 2], [1]) * p.spatial_scale for i in (1, 3))
        boxes = g.op("Concat", start, g.op("Max", start, end), axis=1) + (1.5 - p.offset)
        batch = g.index(g.op("Gather", rois, g.const(0, "int64"), axis=1))
        size: Any = {"output_height": p.pooled_height, "output_width": p.pooled_width}
        y = g.op("RoiAlign", x, boxes, batch, sampling_ratio=p.sample_height, **size)
        return [y, g.op("Expand", g.const(0, "int32"), g.op("Shape", y))]


@register()
class ROIAlignBackward(Rules):
    def shapes(self, op: Operator, dy: Var, x: Var, rois: Var, index: Var) -> Shape:
        for var in (dy, index):
            unify_shapes(
                var.dims,
                _infer_align_shape(x, rois, op.param),
                "the shapes of dy and the forward output",
            )
        return x.dims

    def decompose(self, op: Operator, *inputs: Var) -> Var:
        return _compute_align_gradient(op.param, *inputs)


class _Bins:
    """The pixels of ROIPooling's bins, as (regions, bin row, bin column, row, column).

    Every bin is padded to the size of the largest, and `member` masks its own pixels.
    """

    def __init__(self, x: Var, rois: Var, size: Var, scale: float) -> None:
        self.batch, *edges = _split_roi_fields(x, rois, 5)
        self.left, self.top, self.right, self.bottom = (round(edge * scale) for edge in edges)
        _, _, self.height, self.width = get_dim_vars(x)
        rows, row_mask = self._compute_axis_pixels(self.top, self.bottom, size[0], self.height, 1)
        columns, column_mask = self._compute_axis_pixels(
            self.left, self.right, size[1], self.width, 2
        )
        self.member = expand_dims(row_mask * column_mask, -1)
        self.count = sum(self.member, (3, 4))
        self.within_image = rows * self.width + columns
        self.pixels = self.batch * (self.height * self.width) + self.within_image

    @staticmethod
    def _compute_axis_pixels(
        start: Var, end: Var, count: Var, size: Var, axis: int
    ) -> tuple[Var, Var]:
        step = maximum(end - start + 1, 1) / count
        bins = expand_dims(create_coordinates(count), range(1, 5 - axis))
        first = clip(floor(bins * step) + start, 0, size).astype(INT32)
        last = clip(ceil((bins + 1) * step) + start, 0, size).astype(INT32)
        longest = clip(max(concat([flatten(last - first), [1]])), 1, size)
        pixels = first + expand_dims(create_coordinates(longest, INT32), range(1, 3 - axis))
        return clip(pixels, 0, size - 1), (pixels < last).astype(FLOAT32)

    def is_in_region(self, within_image: Var) -> Var:
        """MegEngine's backward operator excludes a bin's pixels that are outside its region."""
        row, column = within_image // self.width, within_image % self.width
        inside = (self.top <= row) & (row <= self.bottom)
        return (inside & (self.left <= column) & (column <= self.right)).astype(FLOAT32)


@register()
class ROIPooling(_RegionPooling):
    def shapes(self, op: Operator, x: Var, rois: Var, size: Var) -> list[Shape]:
        return [_infer_pooled_shape(x, rois, parse_output_size(size))] * 2

    def decompose(self, op: Operator, x: Var, rois: Var, size: Var) -> list[Var]:
        bins = _Bins(x, rois, size, op.param.scale)
        values = take(flatten(to_nhwc(x), 0, 2), bins.pixels, 0).astype(FLOAT32)
        if op.param.mode == "AVERAGE":
            total = sum(apply_mask(bins.member, values), (3, 4))
            return self.build_outputs(op, total / maximum(bins.count, 1), None)
        values = where(bins.member, values, float("-inf"))
        y, index = _find_first_maximum(values, expand_dims(bins.within_image, -1), (3, 4))
        return self.build_outputs(op, apply_mask(bins.count, y), where(bins.count, index, -1))

    def gradient(self, op: Operator, dy: Var, _: None) -> Var:
        return apply("ROIPoolingBackward", [dy, *op.inputs[:2], op.outputs[1]], op.param)

    def lower(self, op: Operator, g: Emitter, *values: Value) -> list[Value]:
        x, rois, _ = values
        p = op.param
        if p.mode != "MAX" or not p.scale > 0 or {x.dtype, rois.dtype} != {"float32"}:
            return NotImplemented
        if g.opset >= 22:  # ONNX Runtime has no kernel for that version of MaxRoiPool
            return NotImplemented
        size = list(to_static_shape(op.output.dims[2:]))
        index = g.emit(self.decompose(op, *op.inputs)[1:], dict(zip(op.inputs, values)))
        return [g.op("MaxRoiPool", x, rois, pooled_shape=size, spatial_scale=p.scale), *index]


@register()
class ROIPoolingBackward(Rules):
    def shapes(self, op: Operator, dy: Var, x: Var, rois: Var, index: Var) -> Shape:
        check_rank("dy", dy, 4)
        check_dtype("index", index, INT32)
        for var in (dy, index):
            unify_shapes(
                var.dims,
                _infer_pooled_shape(x, rois, dy.dims[2:]),
                "the shapes of dy and the forward output",
            )
        return x.dims

    def decompose(self, op: Operator, dy: Var, x: Var, rois: Var, index: Var) -> Var:
        bins = _Bins(x, rois, shape_of(dy)[2:], op.param.scale)
        n, c, height, width = get_dim_vars(x)
        if op.param.mode == "MAX":
            index = expand_dims(index, 4)
            sample_gradients = apply_mask(
                bins.is_in_region(index) * (index >= 0), expand_dims(dy, 4)
            )
            planes = bins.batch * c + expand_dims(create_coordinates(c, INT32), (1, 2, 3))
            flat_indices = planes * (height * width) + maximum(index, 0)
            return reshape(
                scatter_add(sample_gradients, flat_indices, 0, count_elements(x)), shape_of(x)
            ).astype(dy.dtype)
        reached = bins.member * expand_dims(bins.is_in_region(bins.within_image), -1)
        sample_gradients = apply_mask(
            reached, expand_dims(to_nhwc(dy) / maximum(bins.count, 1), (3, 4))
        )
        dx = scatter_add(sample_gradients, bins.pixels, 0, n * height * width)
        return from_nhwc(reshape(dx, [n, height, width, c])).astype(dy.dtype)


class _DeformedBins:
    """The samples of deformable bins, as (regions, bin row, bin column, row, column)."""

    def __init__(self, x: Var, rois: Var, trans: Var, p: params.DeformablePSROIPooling) -> None:
        batch, *edges = _split_roi_fields(x, rois, 5)
        left, top, right, bottom = map(round, edges)
        rows = expand_dims(create_coordinates(p.pooled_h), (1, 2, 3))
        columns = expand_dims(create_coordinates(p.pooled_w), (1, 2))
        # As in MegEngine, `trans` is read as if it were (regions, 2, part_size, part_size).
        part_row = floor(rows / p.pooled_h * p.part_size).astype(INT32)
        part_column = floor(columns / p.pooled_w * p.part_size).astype(INT32)
        regions = expand_dims(create_coordinates(shape_of(rois, 0), INT32), (1, 2, 3, 4))
        self.offset_indices = [
            ((regions * 2 + i) * p.part_size + part_row) * p.part_size + part_column for i in (0, 1)
        ]
        samples = create_coordinates(p.sample_per_part)
        axes = [
            (left, right, columns, p.pooled_w, samples, shape_of(x, 3)),
            (top, bottom, rows, p.pooled_h, expand_dims(samples, 1), shape_of(x, 2)),
        ]
        self.extents, points, inside = [], [], []
        for flat_indices, (start, end, bins, count, steps, size) in zip(self.offset_indices, axes):
            start, end = start * p.spatial_scale - 0.5, (end + 1) * p.spatial_scale - 0.5
            extent = maximum(end - start, 0.1)
            point = bins * (extent / count) + start
            if not p.no_trans:
                point = point + take(trans, flat_indices) * p.trans_std * extent
            point = point + steps * (extent / count / p.sample_per_part)
            self.extents.append(extent)
            points.append(clip(point, 0, size - 1))
            inside.append((point >= -0.5) & (point <= size - 0.5))
        self.inside = expand_dims(inside[0] & inside[1], -1).astype(FLOAT32)
        self.points = SamplePoints(batch, points[1], points[0], "REPLICATE")


def _infer_deformable_shape(
    x: Var, rois: Var, trans: Var, p: params.DeformablePSROIPooling
) -> Shape:
    check_dtype("x", x, FLOAT32)
    check_positive("sample_per_part", p.sample_per_part)
    shape = _infer_pooled_shape(x, rois, (p.pooled_h, p.pooled_w))
    if not p.no_trans:
        unify_shapes(
            trans.dims[1:], (2, *shape[2:]), "the actual and expected trailing dimensions of trans"
        )
    return shape


@register()
class DeformablePSROIPooling(Rules):
    def dtypes(self, op: Operator, x: Var, rois: Var, trans: Var) -> list[DType]:
        return [x.dtype] * 2

    def shapes(self, op: Operator, x: Var, rois: Var, trans: Var) -> list[Shape]:
        return [_infer_deformable_shape(x, rois, trans, op.param)] * 2

    def decompose(self, op: Operator, x: Var, rois: Var, trans: Var) -> list[Var]:
        bins = _DeformedBins(x, rois, trans, op.param)
        count = sum(bins.inside, (3, 4))
        y = sum(apply_mask(bins.inside, bins.points.sample(to_nhwc(x))), (3, 4)) / maximum(count, 1)
        return [from_nhwc(y), from_nhwc(broadcast_to(count, shape_of(y)))]

    def gradient(self, op: Operator, dy: Var | None, _: Var | None) -> list[Var | None]:
        if dy is None:
            return []
        inputs = [*op.inputs, dy, op.outputs[1]]
        dx, dtrans = Operator("DeformablePSROIPoolingBackward", inputs, op.params).outputs
        return [dx, None, dtrans]


@register()
class DeformablePSROIPoolingBackward(Rules):
    def dtypes(self, op: Operator, x: Var, rois: Var, trans: Var, *others: Var) -> list[DType]:
        return [x.dtype, trans.dtype]

    def shapes(self, op: Operator, x: Var, rois: Var, trans: Var, dy: Var, count: Var) -> Any:
        for var in (dy, count):
            unify_shapes(
                var.dims,
                _infer_deformable_shape(x, rois, trans, op.param),
                "the shapes of dy and the forward output",
            )
        return [x.dims, trans.dims]

    def decompose(self, op: Operator, x: Var, rois: Var, trans: Var, dy: Var, count: Var) -> Any:
        bins, image = _DeformedBins(x, rois, trans, op.param), to_nhwc(x)
        sample_gradients = apply_mask(
            bins.inside, expand_dims(to_nhwc(apply_mask(count, dy / maximum(count, 1))), (3, 4))
        )
        dx = from_nhwc(bins.points.compute_image_gradient(sample_gradients, image))
        if op.param.no_trans:
            return [dx, zeros_like(trans)]
        points = (bins.points.columns, bins.points.rows)
        # As in MegEngine, the derivative is zero for a sample that is exactly on a pixel.
        shifts = [
            sum(apply_mask(point - floor(point), derivative), (3, 4), keepdims=True) * extent
            for point, derivative, extent in zip(
                points,
                bins.points.compute_coordinate_gradients(sample_gradients, image),
                bins.extents,
            )
        ]
        dtrans = scatter_add(
            stack(shifts) * op.param.trans_std, stack(bins.offset_indices), 0, count_elements(trans)
        )
        return [dx, reshape(dtrans, shape_of(trans))]
