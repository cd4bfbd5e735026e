"""The graph passes that bring quantized operators into the canonical QDQ form."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from mgekit.dtypes import FLOAT32, DType
from mgekit.export.pipeline import LoweringState
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.rewrite import rebuild_operator, rewrite, sort_topologically
from mgekit.operators.core import tensors
from mgekit.operators.core.arithmetic import elemwise
from mgekit.transforms.quantization_params import build_qdq, has_qdq_form, rewrite_fake_quantizers
from mgekit.transforms.simplify import simplify

#: Like data movement, these compute the same function of quantized and of dequantized tensors.
_FLOAT_EQUIVALENT_TYPES = {
    "BatchedMatrixMul",
    "ConvBias",
    "Convolution",
    "ConvolutionBackwardData",
    "GetVarShape",
    "MatrixMul",
    "Pooling",
    "Resize",
    "TypeCvt",
}
#: These round a qint32 result too. Any other operator's qint32 result is an exact accumulator.
_ROUNDING_TYPES = {"TypeCvt", "ElemwiseMultiType", "Pooling", "Resize"}


def is_quantized(op: Operator) -> bool:
    """Whether `op` is a fake quantizer or has a quantized output."""
    return op.rules.is_fake_quantizer or any(var.dtype.is_quantized for var in op.outputs)


def canonicalize_fake_quantizers(state: LoweringState) -> LoweringState:
    """Replace fake quantizers by QDQ pairs, in which other tools look for a QAT model's scales.

    Constant folding keeps a quantized weight quantized, so its scale reaches the target too.
    """
    if not any(map(has_qdq_form, sort_topologically(state.outputs))):
        return state
    return state.apply_mapping(rewrite_fake_quantizers(state.outputs))


def decompose_quantized_operators(state: LoweringState) -> LoweringState:
    """Decompose the quantized operators without a float equivalent, such as packed layouts."""
    if not any(map(is_quantized, sort_topologically(state.outputs))):
        return state

    def is_kept(op: Operator) -> bool:
        return _has_float_equivalent(op) or not _has_quantized_operand(op)

    return state.apply_mapping(simplify(state.outputs, state.substitutions, is_kept, {}))


def convert_to_qdq(state: LoweringState) -> LoweringState:
    """Replace each quantized operator by its float equivalent followed by a QDQ pair.

    Quantized inputs and outputs become float32. `decompose_quantized_operators` must run first.
    """
    if not any(map(is_quantized, sort_topologically(state.outputs))):
        return state
    float_inputs = {
        var: tensors.input(str(var.name), FLOAT32, var.dims) if var.dtype.is_quantized else var
        for var in state.inputs
    }
    return state.apply_mapping(rewrite(state.outputs, float_inputs, copy=_copy_in_float))


def _has_quantized_operand(op: Operator) -> bool:
    return any(var.dtype.is_quantized for var in (*op.inputs, *op.outputs))


def _has_float_equivalent(op: Operator) -> bool:
    if op.type == "ElemwiseMultiType":
        return op.param.mode.startswith("Q")
    if op.type == "Elemwise":  # a bias that is added to an accumulator, for example
        return op.param.mode == "ADD" and len({var.dtype for var in op.inputs}) == 1
    layout = getattr(op.params[0], "format", "NCHW") if op.params else "NCHW"
    is_listed = op.rules.is_data_movement or op.type in _FLOAT_EQUIVALENT_TYPES
    return is_listed and layout in ("NCHW", "DEFAULT")


def _needs_output_qdq(op: Operator) -> bool:
    if op.rules.is_data_movement and op.type != "Concat":  # a Concat merges several scales
        return False
    return op.output.dtype.name != "qint32" or op.type in _ROUNDING_TYPES


def _copy_in_float(op: Operator, operands: Sequence[Var]) -> Mapping[Var, Var]:
    """Copy `op` onto `operands`, in which float32 tensors replace the quantized ones."""
    if op.type == "Dequantize":  # it keeps its constant inputs
        return {op.output: op.output}
    if not _has_quantized_operand(op):
        return rebuild_operator(op, operands)
    if _has_float_equivalent(op):
        results = _build_float_equivalent(op, operands)
        if _needs_output_qdq(op):
            results = [_round_to_dtype(y, var.dtype) for y, var in zip(results, op.outputs)]
    else:
        quantized_operands = [_cast_var(new, old.dtype) for new, old in zip(operands, op.inputs)]
        outputs = rebuild_operator(op, quantized_operands).values()
        results = [y.astype(FLOAT32) if y.dtype.is_quantized else y for y in outputs]
    return dict(zip(op.outputs, results))


def _build_float_equivalent(op: Operator, operands: Sequence[Var]) -> Sequence[Var]:
    if op.type == "TypeCvt":
        return operands
    if op.type == "ElemwiseMultiType":
        return [elemwise(op.param.mode[1:], *operands)]
    return op.copy(operands, config=replace(op.config, output_dtype=None)).outputs


def _cast_var(x: Var, dtype: DType) -> Var:
    return x if x.dtype == dtype else x.astype(dtype)


def _round_to_dtype(x: Var, dtype: DType) -> Var:
    return build_qdq(x, dtype) if dtype.is_quantized else _cast_var(x, dtype)
