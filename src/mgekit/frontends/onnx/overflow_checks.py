"""Run-time checks that a 64-bit value fits the 32-bit dtype in which it is computed.

A check repeats the node in float32, whose range is far wider than int32's, and makes the run fail
if the two results disagree. It uses only MegEngine's operators, so every runtime enforces it.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from mgekit.dtypes import FLOAT32, INT32
from mgekit.frontends.onnx.dim_arithmetic import is_shape_like
from mgekit.frontends.onnx.onnx_values import NARROWED_DTYPES, OnnxValue, wrap_var
from mgekit.frontends.onnx.value_folding import is_shape_arithmetic
from mgekit.graph.nodes import Config, Var
from mgekit.operators.core import arithmetic as a
from mgekit.operators.core import reduce
from mgekit.operators.core.tensors import constant
from mgekit.operators.indexing.getitem import take
from mgekit.operators.indexing.slicing import IndexItem, apply_index_operator

_INT32_LIMIT = 2.0**31
#: Float32 represents every integer up to this magnitude.
_FLOAT32_INTEGER_LIMIT = 2.0**24
#: The static analysis takes this as the largest dimension, so that `2 * dim + 1` needs no check.
_MAX_DIM = 2.0**27
#: A larger constant in shape arithmetic is not a dimension, so its result is always checked.
_MAX_SHAPE_CONSTANT = 2**20
_MAX_ANALYSIS_DEPTH = 64
#: Part of the name of each operator that fails on an overflow.
_CHECK_PHRASE = "values must fit"
#: If the magnitudes of a sum's terms add up to more, float32 is too imprecise to check that sum.
_MAX_CHECKED_MAGNITUDE = 2.0**44

_CONTRACTIONS = ("MatMul", "Gemm", "Einsum")
#: The operators whose result can exceed their operands, each with the indices of those operands.
_OPERAND_INDICES: dict[str, Sequence[int]] = {
    **dict.fromkeys(
        ["Add", "Sub", "Mul", "Div", "Pow", "Sum", "Neg", "Abs", "PRelu", *_CONTRACTIONS],
        range(2**31),
    ),
    **dict.fromkeys(["Exp", "Sinh", "Cosh", "Reciprocal", "CumSum", "CumProd"], (0,)),
    **{f"Reduce{name}": (0,) for name in ("Sum", "Prod", "Mean", "SumSquare", "L1", "L2")},
    **dict.fromkeys(["ScatterND", "ScatterElements"], (0, 2)),
    "BitShift": (0, 1),
}
#: These return an infinity for an operand of 0, in any precision.
_SINGULAR_OP_TYPES = ("Div", "Pow", "Reciprocal")
#: By operator, the input that sets its output's shape. If that overflows, no tensor can have it.
_SHAPE_INPUT_INDICES = {
    **dict.fromkeys(["Reshape", "Expand", "Tile", "Split", "Pad", "TopK", "Range"], 1),
    **dict.fromkeys(["ConstantOfShape", "Shape", "Size"], 0),
    "Resize": 3,
}
#: By Elemwise mode, a bound on the result's magnitude from the bounds on the operands.
_MAGNITUDE_RULES: dict[str, Callable[[list[float]], float]] = {
    **dict.fromkeys(["ADD", "SUB"], sum),
    **dict.fromkeys(["MIN", "MAX", "NEGATE", "ABS", "MOD", "SWITCH_GT0"], max),
    **dict.fromkeys(["FLOOR", "CEIL"], lambda bounds: bounds[0] + 1),
    "MUL": math.prod,
}
_DATA_MOVEMENT_TYPES = (
    "TypeCvt",
    "Reshape",
    "AxisAddRemove",
    "Dimshuffle",
    "Broadcast",
    "Subtensor",
)

#: `(op_type, inputs)` converts the node again, as that operator and on those inputs.
type NodeConverter = Callable[[str, list[Any]], Var]


def find_data_names(nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> set[str]:
    """Return the tensors that affect more than shapes. `nodes` are in topological order."""
    names = set(outputs)
    for node in reversed(nodes):
        if not names.isdisjoint(node.output):
            shape_index = _SHAPE_INPUT_INDICES.get(node.op_type)
            names.update(name for i, name in enumerate(node.input) if i != shape_index)
            bodies = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
            for body in bodies:
                names |= find_data_names(body.node, [info.name for info in body.output])
    return names


def skip_shape_checks(op_type: str, inputs: list[Any], is_data: bool) -> list[Any]:
    """Use the unchecked form of each input that only sets a shape, so that it stays inferable."""
    return [
        x.unchecked or x
        if isinstance(x, OnnxValue) and (not is_data or i == _SHAPE_INPUT_INDICES.get(op_type))
        else x
        for i, x in enumerate(inputs)
    ]


def add_overflow_check(
    op_type: str,
    inputs: list[Any],
    attributes: dict[str, Any],
    result: OnnxValue,
    convert: NodeConverter,
    *,
    node_name: str,
    is_data: bool,
) -> OnnxValue:
    """Return `result` with a check, unless it provably fits or only sets the shape of a tensor."""
    y, is_cast = result.data, op_type in ("Cast", "CastLike")
    if not isinstance(y, Var) or result.shape is not None or result.clamped:
        return result
    indices = (0,) if is_cast else _OPERAND_INDICES.get(op_type, ())
    operands = {i: x for i, x in enumerate(inputs) if i in indices and x is not None}
    dtypes = {result.dtype, inputs[0].dtype} if is_cast else {result.dtype}
    if not operands or dtypes.isdisjoint(NARROWED_DTYPES):
        return result
    is_scatter = op_type.startswith("Scatter")
    if attributes.get("direction") == "RIGHT" or (
        is_scatter and attributes.get("reduction") not in ("add", "mul")
    ):
        return result
    is_shape = is_shape_like(y) and is_shape_arithmetic(result)
    constants = [x.array for x in operands.values() if x.array is not None]
    if is_shape and not is_data and all(np.all(abs(x) <= _MAX_SHAPE_CONSTANT) for x in constants):
        return result

    if is_cast:
        overflow = _detect_cast_overflow(operands[0], result)
    elif result.is_float and op_type in ("Neg", "Abs"):
        overflow = None
    elif result.is_float:
        overflow = _detect_float_overflow(op_type, list(operands.values()), y)
    elif not result.dtype.startswith("u") and _bound_magnitude(y, {}) < _INT32_LIMIT:
        overflow = None
    else:
        overflow = _detect_integer_overflow(op_type, inputs, operands, result, convert, is_shape)
    if overflow is None:
        return result
    narrowed = result.dtype if result.dtype in NARROWED_DTYPES else operands[0].dtype
    name = f"{op_type} {node_name!r}: its {narrowed} {_CHECK_PHRASE} {NARROWED_DTYPES[narrowed]}"
    flags = overflow.astype(INT32)
    # Each indexing operator fails for a flag above 0. MegEngine infers a Subtensor's value early.
    if is_shape:
        items = [IndexItem(0, idx=2 * reduce.sum(flags))]
        table = constant([0, 1], INT32)  # the simplifier removes an index into a single element
        zeros = apply_index_operator("Subtensor", [table], items)
    else:
        zeros = take([0], flags)
    zeros = zeros.owner.copy(config=Config(name=name)).output
    checked = result.wrap_result(result.var + zeros.astype(result.var.dtype), result.rank)
    return replace(checked, unchecked=result) if is_shape else checked


def skip_float_check(x: Var) -> Var:
    """Return the float tensor that `x` checks for overflow, or else `x`, for pattern matching."""
    if x.owner.type != "Elemwise" or x.owner.param.mode != "ADD":
        return x
    y, zeros = x.owner.inputs
    is_check = zeros.owner.type == "TypeCvt" and _CHECK_PHRASE in (
        zeros.owner.inputs[0].owner.name or ""
    )
    return y if is_check else x


def _detect_integer_overflow(
    op_type: str,
    inputs: list[Any],
    operands: dict[int, OnnxValue],
    result: OnnxValue,
    convert: NodeConverter,
    is_shape: bool,
) -> Var:
    def convert_in_float32(transform: Callable[[Var], Var] = lambda x: x) -> Var:
        floats = {
            i: wrap_var(transform(x.var.astype(FLOAT32)), "float32", x.rank)
            for i, x in operands.items()
        }
        if op_type == "BitShift":
            return floats[0].var * 2.0 ** a.minimum(floats[1].var, 64)
        return convert(op_type, [floats.get(i, x) for i, x in enumerate(inputs)])

    y = result.var
    if op_type == "ReduceMean":  # the division would hide an overflow of the sum
        op_type = "ReduceSum"
        y = convert(op_type, inputs)
    estimate = convert_in_float32()
    if is_shape:  # a back end may compute shapes in int64, and wrap them only afterwards
        conditions = [abs(estimate) >= _INT32_LIMIT * 0.999]
    else:  # a wrapped result is off by a multiple of 2**32
        error = abs(estimate - y.astype(FLOAT32))
        conditions = [error > _INT32_LIMIT / 2, abs(estimate) > _INT32_LIMIT]
    if op_type in _CONTRACTIONS:
        conditions.append(abs(convert_in_float32(abs)) > _MAX_CHECKED_MAGNITUDE)
    if result.dtype.startswith("u"):
        conditions.append(y < 0)
    return functools.reduce(operator.or_, conditions)


def _detect_float_overflow(op_type: str, operands: list[OnnxValue], y: Var) -> Var:
    """Detect an infinity in `y` that no operand accounts for."""
    overflow = a.equal(abs(y), math.inf)
    for x in operands:
        is_cause = a.equal(abs(x.var.astype(FLOAT32)), math.inf)
        if op_type in _SINGULAR_OP_TYPES:
            is_cause = is_cause | a.equal(x.var, 0)
        overflow = overflow & a.equal(reduce.sum(is_cause.astype(INT32)), 0)
    return overflow


def _detect_cast_overflow(x: OnnxValue, result: OnnxValue) -> Var | None:
    """Return None if the cast is exact in 32 bits for every value that `x` can have."""
    if x.dtype == result.dtype or "bool" in (x.dtype, result.dtype):
        return None
    if x.is_float == result.is_float:
        return x.var < 0 if result.dtype in ("uint32", "uint64") else None
    is_float64 = "float64" in (x.dtype, result.dtype)
    if not is_float64 and result.dtype not in NARROWED_DTYPES:
        return None
    limit = _FLOAT32_INTEGER_LIMIT if is_float64 else _INT32_LIMIT
    if _bound_magnitude(x.var, {}) < limit:
        return None
    magnitude = abs(x.var.astype(FLOAT32))
    return (magnitude >= limit) & (magnitude < 2.0**64)  # ONNX leaves larger values undefined


def _bound_magnitude(x: Var, bounds: dict[Var, float], depth: int = 0) -> float:
    """Return an upper bound on the magnitude of the elements of `x`. `bounds` is a cache."""
    if x in bounds:
        return bounds[x]
    op = x.owner

    def bound_inputs(inputs: Sequence[Var]) -> list[float]:
        return [_bound_magnitude(var, bounds, depth + 1) for var in inputs]

    bound = math.inf
    if x.is_known and x.value is not None and not x.dtype.is_quantized:
        bound = float(np.abs(x.value.astype(np.float64)).max(initial=0))
    elif not x.dtype.is_float and not x.dtype.is_quantized and x.dtype.bits <= 16:
        bound = 2.0**x.dtype.bits
    elif op.type in ("GetVarShape", "Argmax", "Argmin"):
        bound = _MAX_DIM
    elif depth < _MAX_ANALYSIS_DEPTH:
        mode = op.param.mode if op.type == "Elemwise" else None
        if op.type in _DATA_MOVEMENT_TYPES or mode == "FLOOR_DIV":
            (bound,) = bound_inputs(op.inputs[:1])
        elif op.type == "Concat":
            bound = max(bound_inputs(op.inputs))
        elif op.type == "Linspace":
            bound = max(bound_inputs(op.inputs[:2]))
        elif mode in _MAGNITUDE_RULES:
            bound = _MAGNITUDE_RULES[mode](bound_inputs(op.inputs))
    bounds[x] = math.inf if math.isnan(bound) else bound
    return bounds[x]
