"""NMSKeep: non-maximum suppression of boxes that are already sorted by their scores."""

import numpy as np

from mgekit import params
from mgekit.dtypes import FLOAT32, INT32, Array, DType
from mgekit.errors import GraphError
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.registry import Rules, register
from mgekit.graph.shapes import Shape, unify_dims
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Value
from mgekit.operators.core.checks import check_dtype, check_rank
from mgekit.operators.core.shape import expand_dims
from mgekit.operators.core.tensors import VarLike, as_var
from mgekit.operators.indexing.sorting import argsort

__all__ = ["nms"]


def nms(boxes: VarLike, scores: VarLike, iou_thresh: float, max_output: int) -> Var:
    """The indices of up to `max_output` boxes (left, top, right, bottom), the best scored first.

    A box is dropped if its intersection over union with one that is kept exceeds `iou_thresh`.

    Args:
        boxes: A row for each box.
        scores: A score for each box.
        iou_thresh: The largest overlap that two kept boxes may have.
        max_output: The maximum number of boxes to keep.
    """
    boxes, scores = as_var(boxes).astype(FLOAT32), as_var(scores)
    check_rank("boxes", boxes, 2)
    check_rank("scores", scores, 1)
    unify_dims(boxes.dims[0], scores.dims[0], "the lengths of boxes and scores")
    order = argsort(scores, descending=True)
    param = params.NMSKeep(iou_thresh, max_output)
    kept, count = Operator("NMSKeep", [expand_dims(boxes[order], 0)], [param]).outputs
    return order[kept[0, : count[0]]]


@register()
class NMSKeep(Rules):
    """Outputs the kept indices, padded by repeating the last, and their count.

    A box whose corners are swapped is empty.
    """

    def dtypes(self, op: Operator, boxes: Var) -> list[DType]:
        check_dtype("boxes", boxes, FLOAT32)
        return [INT32, INT32]

    def shapes(self, op: Operator, boxes: Var) -> list[Shape]:
        check_rank("boxes", boxes, 3)
        unify_dims(boxes.dims[2], 4, "the actual and required last dimensions of boxes")
        if not op.param.iou_thresh >= 0:
            raise GraphError(f"iou_thresh must be non-negative, got {op.param.iou_thresh}")
        return [(boxes.dims[0], op.param.max_output), boxes.dims[:1]]

    def kernel(self, op: Operator, boxes: Array) -> list[Array]:
        indices = np.zeros((len(boxes), op.param.max_output), np.int32)
        counts = np.zeros(len(boxes), np.int32)
        for i, group in enumerate(boxes):
            if kept := _suppress_overlaps(group, op.param):
                indices[i], counts[i] = kept[-1], len(kept)
                indices[i, : len(kept)] = kept
        return [indices, counts]

    def lower(self, op: Operator, g: Emitter, boxes: Value) -> list[Value]:
        limit = op.param.max_output
        start, end = (g.op("Slice", boxes, [i], [i + 2], [2]) for i in (0, 2))
        boxes = g.op("Concat", start, g.op("Max", start, end), axis=2)
        batch, count = (g.op("Shape", boxes, start=i, end=i + 1) for i in (0, 1))
        ranks = g.cast(g.op("Range", g.scalar(count), 0, -1), FLOAT32)
        scores = g.op("Expand", ranks, g.op("Concat", batch, [1], count, axis=0))
        threshold = np.array([min(op.param.iou_thresh, 1)], np.float32)
        selected = g.op("NonMaxSuppression", boxes, scores, [limit], threshold)
        # ONNX lists (batch, class, box) for the whole batch, so split that into rows.
        batch_indices, indices = (
            g.op("Gather", selected, g.const(i, "int64"), axis=1) for i in (0, 2)
        )
        rows = g.op("Unsqueeze", g.op("Range", 0, g.scalar(batch), 1), [1])
        counts = g.reduce("ReduceSum", g.index(g.op("Equal", rows, batch_indices)), [1])
        starts = g.op("CumSum", counts, g.const(0, "int64"), exclusive=1)
        gather_indices = starts + g.op(
            "Min", g.op("Range", g.const(0, "int64"), limit, 1), counts - 1
        )
        padded = g.op("Gather", g.op("Concat", indices, [0], axis=0), gather_indices)
        return [padded, g.op("Squeeze", counts, [1])]


def _suppress_overlaps(boxes: Array, p: params.NMSKeep) -> list[int]:
    """Each step keeps the best remaining box, and drops the boxes that overlap it."""
    start, end = boxes[:, :2], np.maximum(boxes[:, :2], boxes[:, 2:])
    areas = (end - start).prod(1)
    remaining = np.arange(len(boxes))
    kept: list[int] = []
    while len(remaining) and len(kept) < p.max_output:
        best, remaining = remaining[0], remaining[1:]
        kept.append(int(best))
        sides = np.minimum(end[remaining], end[best]) - np.maximum(start[remaining], start[best])
        intersection = np.maximum(sides, 0).prod(1)
        remaining = remaining[
            ~(
                intersection
                > (areas[remaining] + areas[best] - intersection) * np.float32(p.iou_thresh)
            )
        ]
    return kept
