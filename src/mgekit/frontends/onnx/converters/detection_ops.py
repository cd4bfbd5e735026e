"""NonMaxSuppression and MaxRoiPool."""

import math
from collections.abc import Sequence

from mgekit import params
from mgekit.dtypes import INT32
from mgekit.frontends.onnx.converter_registry import NodeContext, register_converter
from mgekit.frontends.onnx.converters.slicing_ops import pad_axis
from mgekit.frontends.onnx.converters.sorting_ops import argsort_descending
from mgekit.frontends.onnx.dim_arithmetic import align_to_axis, create_iota, get_shape
from mgekit.frontends.onnx.onnx_values import OnnxValue, wrap_var
from mgekit.graph.nodes import Operator, Var
from mgekit.operators.control.passthrough import mark_dynamic_var
from mgekit.operators.core import arithmetic as a
from mgekit.operators.core import reduce
from mgekit.operators.core.shape import concat, reshape, stack
from mgekit.operators.indexing.getitem import gather, take
from mgekit.operators.indexing.selection import nonzero
from mgekit.operators.indexing.slicing import IndexItem, apply_index_operator
from mgekit.operators.vision.regions import roi_pooling

#: MegEngine requires a bound. If the model has none, a run that would keep this many boxes fails.
_MAX_KEPT_BOXES = 1 << 16


@register_converter("MaxRoiPool")
def convert_max_roi_pool(
    node: NodeContext,
    x: OnnxValue,
    rois: OnnxValue,
    *,
    pooled_shape: Sequence[int],
    spatial_scale: float = 1.0,
) -> Var:
    height, width = pooled_shape
    return roi_pooling(x.var, rois.var, (height, width), "max", spatial_scale)


@register_converter("NonMaxSuppression")
def convert_non_max_suppression(
    node: NodeContext,
    boxes: OnnxValue,
    scores: OnnxValue,
    max_boxes: OnnxValue | None = None,
    iou_threshold: OnnxValue | None = None,
    score_threshold: OnnxValue | None = None,
    *,
    center_point_box: int = 0,
) -> OnnxValue:
    threshold = (
        0.0 if iou_threshold is None else iou_threshold.require_constant("iou_threshold").item()
    )
    limit = 0 if max_boxes is None else max_boxes.saturate_to_int32().get_entries()[0]
    batch, classes, count = node.read_shape(scores)
    first, second = boxes.var[:, :, :2], boxes.var[:, :, 2:]
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    corners = concat([a.minimum(first, second), a.maximum(first, second)], 2)

    # One row for each image and class. A padding box, which sorts last, keeps rows non-empty.
    rows = reshape(scores.var, [batch * classes, count])
    order = argsort_descending(pad_axis(rows, 1, 0, 1, -math.inf))
    eligible = (
        a.elemwise("LEQ", rows, rows) if score_threshold is None else rows > score_threshold.var
    )
    candidates = reduce.sum(pad_axis(eligible.astype(INT32), 1, 0, 1), 1, True)
    # Without the marker, MegEngine infers this dimension from the scores, and fails on empty ones.
    order = order[:, : mark_dynamic_var(a.maximum(reduce.max(candidates), 1))]
    items = [
        IndexItem(0, idx=create_iota(batch * classes, 0, 2) // classes),
        IndexItem(1, idx=order),
    ]
    ranked = apply_index_operator("IndexingMultiAxisVec", [pad_axis(corners, 1, 0, 1)], items)

    bounds = [size for size in (limit, count) if isinstance(size, int)]
    capacity = max(min([*bounds, _MAX_KEPT_BOXES]), 1)
    kept, lengths = Operator("NMSKeep", [ranked], [params.NMSKeep(threshold, capacity)]).outputs
    if (
        capacity == _MAX_KEPT_BOXES
    ):  # a full row produces an out-of-range index, which fails the run
        lengths = lengths + take([0], lengths // capacity)
    kept = kept[:, : reduce.max(lengths)]
    columns = create_iota(get_shape(kept)[1], 1, 2)
    row, column = nonzero(
        (columns < a.minimum(align_to_axis(lengths, 0, 2), limit)) & (kept < candidates)
    )
    items = [IndexItem(0, idx=row), IndexItem(1, idx=column)]
    box_indices = apply_index_operator("IndexingMultiAxisVec", [gather(order, 1, kept)], items)
    return wrap_var(stack([row // classes, row % classes, box_indices], 1), "int64")
