"""MatrixInverse for TFLite, which has neither the loop nor the float64 of the default lowering."""

import numpy as np

from mgekit.errors import UnsupportedError
from mgekit.graph.nodes import Operator
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Value

#: Each row adds about 15 operators to the file.
_MAX_ROW_COUNT = 64
#: If sum(|x * inverse.T|) reaches this, a float32 inverse has no correct digit.
_MAX_CONDITION = 2.0**24


def lower_matrix_inverse(op: Operator, g: Emitter, x: Value) -> Value:
    """Unrolled Gauss-Jordan elimination with row pivoting. A singular matrix fails at run time."""
    row_count = op.output.dims[-1]
    if not isinstance(row_count, int) or row_count > _MAX_ROW_COUNT:
        raise UnsupportedError(
            f"the row count must be static and at most {_MAX_ROW_COUNT}, got {row_count}"
        )

    def slice_axis(value: Value, start: int, axis: int, length: int = 1) -> Value:
        return g.op("Slice", value, [start], [start + length], [axis])

    matrices = g.op("Reshape", g.cast(x, "float32"), [-1, row_count, row_count])
    rows = np.arange(row_count)[:, None]
    zeros = matrices * 0  # NaN where an element is not finite
    augmented = g.op("Concat", matrices, zeros + np.eye(row_count, dtype=np.float32), axis=2)
    for step in range(row_count):
        is_step_row = g.const(rows == step, "bool")
        candidates = slice_axis(slice_axis(augmented, step, 2), step, 1, row_count)
        pivot_index = g.op("ArgMax", g.op("Abs", candidates), axis=1)
        is_pivot_row = g.op("Equal", pivot_index, g.const(rows - step, "int64"))
        pivot_row = g.reduce("ReduceSum", g.op("Where", is_pivot_row, augmented, 0), [1])
        pivot_row = pivot_row / slice_axis(pivot_row, step, 2)
        augmented = g.op("Where", is_pivot_row, slice_axis(augmented, step, 1), augmented)
        eliminated = augmented - slice_axis(augmented, step, 2) * pivot_row
        augmented = g.op("Where", is_step_row, pivot_row, eliminated)
    y = slice_axis(augmented, row_count, 2, row_count)
    terms = g.op("Abs", matrices * g.op("Transpose", y, perm=[0, 2, 1]))
    is_invertible = g.reduce("ReduceSum", terms, [1, 2]) < _MAX_CONDITION
    nan_unless_finite = g.reduce("ReduceSum", zeros, [1, 2])
    y = g.assert_all(y + nan_unless_finite, is_invertible | g.op("IsNaN", nan_unless_finite))
    return g.op("Reshape", y, g.op("Shape", x))
