"""The cost of an operator: its parameter count and its multiply-add count.

Multiply-adds are those of sums of products: convolutions, matrix products, recurrent cells and
attention, by their definitions, padding included. Biases, norms and activations count as none.
"""

import math
from collections.abc import Callable

from mgekit.dtypes import INT32
from mgekit.errors import UnsupportedError
from mgekit.graph.inference import MAX_PROPAGATED_ELEMENTS, RULE_FAILURES
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.registry import Opaque
from mgekit.operators.core.tensors import WEIGHT_TYPES


def count_parameters(var: Var) -> int:
    """Count the elements of a weight. Scalar and shape constants are not parameters."""
    if var.owner.type not in WEIGHT_TYPES or var.shape is None:
        return 0
    count = _count_elements(var)
    is_small = count == 1 or (var.dtype == INT32 and count <= MAX_PROPAGATED_ELEMENTS)
    return 0 if is_small and var.owner.type == "ImmutableTensor" else count


def count_stored_bytes(var: Var) -> int:
    if var.owner.type not in WEIGHT_TYPES or var.shape is None:
        return 0
    return -(-_count_elements(var) * var.dtype.bits // 8)


def count_multiply_adds(op: Operator) -> int | None:
    """Count at the example shapes. Returns None if the count is known only at run time."""
    if op.type in _MAC_COUNTERS:
        try:
            return _MAC_COUNTERS[op.type](op)
        except (UnsupportedError, *RULE_FAILURES):
            return None
    return None if op.type in _UNCOUNTED or isinstance(op.rules, Opaque) else 0


def _get_static_dims(var: Var) -> list[int]:
    return [int(dim) for dim in var.dims]


def _count_elements(var: Var) -> int:
    return math.prod(_get_static_dims(var))


def _count_output_pixels(op: Operator, y: Var) -> int:
    """Count the pixels of a convolution's output, over the whole batch."""
    layout, dims = op.param.format, _get_static_dims(y)
    if layout.endswith("HWC"):
        axes = list(range(len(dims) - 1))
    else:
        others = {"NHWCD4": [0, 1, 3], "CHWN4": [1, 2, 3], "NCDHW": [0, 2, 3, 4]}
        axes = others.get(layout, [0, 2, 3])
    return math.prod(dims[axis] for axis in axes)


def _count_convolution_macs(op: Operator, y: Var, filter: Var) -> int:
    """Each pixel of the output uses one whole filter bank, however that is grouped or packed."""
    positions = _count_output_pixels(op, y)
    if op.type == "BatchConvBias":
        banks = _get_static_dims(y)[0]
    elif op.type.startswith("LocalShare"):
        banks = op.param.spatial_groups_h * op.param.spatial_groups_w
    elif op.type.startswith(("Local", "GroupLocal")):
        banks = positions // max(_get_static_dims(y)[0], 1)
    else:
        banks = 1
    return positions * _count_elements(filter) // max(banks, 1)


def _count_matmul_macs(op: Operator) -> int:
    # (m k) (k n) (m n) is (m k n) squared, whichever way the matrices are transposed or packed.
    batch = _get_static_dims(op.output)[0] if op.type == "BatchedMatrixMul" else 1
    return math.isqrt(math.prod(map(_count_elements, (*op.inputs, op.output))) // max(batch, 1))


def _count_cell_macs(op: Operator) -> int:
    return _get_static_dims(op.inputs[0])[0] * (
        _count_elements(op.inputs[1]) + _count_elements(op.inputs[4])
    )


def _count_recurrent_macs(op: Operator) -> int:
    steps, batch, width = _get_static_dims(op.inputs[0])
    hidden, layers, directions = (
        op.param.hidden_size,
        op.param.num_layers,
        1 + op.param.bidirectional,
    )
    rows = hidden * (4 if op.type == "LSTM" else 1)
    columns = width + (layers - 1) * directions * hidden + layers * hidden
    return steps * batch * directions * rows * columns


def _count_attention_macs(op: Operator) -> int:
    param = op.param
    (batch, queries, q), (_, keys, k), (_, _, v) = map(_get_static_dims, op.inputs[:3])
    # Without a projection, every head uses all the features.
    key_width = param.kproj_size or k * param.num_heads
    value_width = param.vproj_size or v * param.num_heads
    projections = queries * (q * param.qproj_size + value_width * param.oproj_size)
    projections += keys * (k * param.kproj_size + v * param.vproj_size)
    attended = keys + param.add_zero_attn + (len(op.inputs) >= 6)
    return batch * (projections + queries * attended * (key_width + value_width))


def _count_correlation_macs(op: Operator) -> int:
    window = op.param.kernel_size**2 * _get_static_dims(op.inputs[0])[1]
    return _count_elements(op.output) * window if op.param.is_multiply else 0


_FAMILIES = ("Convolution", "Convolution3D", "RegionRestrictedConvolution")
_FAMILIES_WITH_BANKS = ("Local", "GroupLocal", "LocalShare")
_MAC_COUNTERS: dict[str, Callable[[Operator], int]] = {
    "BatchedMatrixMul": _count_matmul_macs,
    "Correlation": _count_correlation_macs,
    "DeformableConvBackwardData": lambda op: _count_convolution_macs(
        op, op.inputs[4], op.inputs[1]
    ),
    "DeformableConvBackwardFilter": lambda op: _count_convolution_macs(
        op, op.inputs[4], op.inputs[1]
    ),
    "Dot": lambda op: max(map(_count_elements, op.inputs)),
    "LSTM": _count_recurrent_macs,
    "LSTMCell": _count_cell_macs,
    "MatrixMul": _count_matmul_macs,
    "MultiHeadAttn": _count_attention_macs,
    "RNN": _count_recurrent_macs,
    "RNNCell": _count_cell_macs,
}
for _type in ("ConvBias", "BatchConvBias", "DeformableConv", "MaskConvolution"):
    _MAC_COUNTERS[_type] = lambda op: _count_convolution_macs(op, op.output, op.inputs[1])
for _type in (*_FAMILIES, *_FAMILIES_WITH_BANKS):
    _MAC_COUNTERS[_type] = lambda op: _count_convolution_macs(op, op.output, op.inputs[1])
    _MAC_COUNTERS[f"{_type}BackwardData"] = lambda op: _count_convolution_macs(
        op, op.inputs[1], op.inputs[0]
    )
    _MAC_COUNTERS[f"{_type}BackwardFilter"] = lambda op: _count_convolution_macs(
        op, op.inputs[1], op.output
    )

#: These operators expand to subgraphs.
_UNCOUNTED = {"Loop", "VirtualGrad", "RNNBackward", "LSTMBackward", "MultiHeadAttnBackward"}
_UNCOUNTED |= {"CorrelationBackwardData1", "CorrelationBackwardData2"}
