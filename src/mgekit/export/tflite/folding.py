"""Constant folding and shape propagation during the translation to TFLite.

The simplifier has folded whole operators. This module folds the nodes that their lowerings add,
such as a coordinate grid, in the dtypes that the lowering specifies. What the converters then
compute from constants is folded by LiteRT's own kernels.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mgekit.dtypes import Array, get_numpy_dtype
from mgekit.export.tflite import flatbuffer_writer
from mgekit.export.tflite.layout_propagation import View
from mgekit.export.tflite.tflite_ir import TFLiteOperator, TFLiteTensor, sort_operators
from mgekit.graph.shapes import UnknownSize, is_static, multiply_dims
from mgekit.onnx_ir.constant_folding import SYMBOLIC_OP_TYPES, can_fold, fold_node
from mgekit.onnx_ir.nodes import Node

#: An Expand with a larger output is computed at run time, unless an input is as large.
_MAX_EXPANDED_ELEMENTS = 2**16


def fold_constant_node(node: Node, inputs: Sequence[View | None]) -> Array | None:
    """Return the output of `node` if all its inputs are constants, and otherwise None."""
    if not can_fold(node.op_type) or any(x and x.stored.array is None for x in inputs):
        return None
    arrays: Any = [
        x and value and np.asarray(x.array).astype(get_numpy_dtype(value.dtype), copy=False)
        for x, value in zip(inputs, node.inputs)
    ]
    try:
        result = fold_node(node.op_type, arrays, node.attributes)
    except IndexError:
        return None  # a failing assertion, which must be reported at run time
    max_elements = max(_MAX_EXPANDED_ELEMENTS, *(np.size(x) for x in arrays if x is not None))
    if node.op_type == "Expand" and result.size > max_elements:
        return None
    with np.errstate(all="ignore"):
        return result.astype(get_numpy_dtype(node.outputs[0].dtype), copy=False)


def fold_shape_arithmetic(node: Node, inputs: Sequence[View | None]) -> Array | None:
    """Return the output as an array of symbolic dimensions, if `node` is shape arithmetic."""
    operands = [x for x in inputs if x]
    if node.op_type not in SYMBOLIC_OP_TYPES or "int" not in node.outputs[0].dtype:
        return None
    arrays: Any = [x.array if x.shape_value is None else x.shape_value for x in operands]
    if any(array is None for array in arrays) or all(x.shape_value is None for x in operands):
        return None
    try:
        result = fold_node(node.op_type, [x.astype(object) for x in arrays], node.attributes)
    except IndexError, TypeError, UnknownSize:
        return None  # the kernel requires an integer where the input has a symbol
    return result.astype(object)


def fold_constant_operators(outputs: Sequence[TFLiteTensor]) -> Sequence[TFLiteTensor]:
    """Replace each operator whose inputs are constants by its outputs."""
    operators, foldable = sort_operators(outputs), dict[TFLiteOperator | None, None]()
    for op in operators:
        if all(x.array is not None or x.op in foldable for x in op.inputs) and _is_foldable(op):
            foldable[op] = None
    used = [*outputs, *(x for op in operators if op not in foldable for x in op.inputs)]
    results = [x for x in dict.fromkeys(used) if x.op in foldable]
    for x, array in zip(results, _evaluate_tensors(results) if results else ()):
        x.array, x.op = array, None
    return outputs


def _is_foldable(op: TFLiteOperator) -> bool:
    """A QUANTIZE carries a scale for later passes, and a large broadcast would inflate the file."""
    if op.code == "QUANTIZE" or not all(is_static(x.shape) for x in (*op.inputs, *op.outputs)):
        return False
    max_elements = max(_MAX_EXPANDED_ELEMENTS, sum(multiply_dims(x.shape) for x in op.inputs))
    return all(0 < multiply_dims(y.shape) <= max_elements for y in op.outputs)


def _evaluate_tensors(tensors: Sequence[TFLiteTensor]) -> list[Array]:
    """Return the values of `tensors`, or an empty list if an assertion among them fails."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    content = flatbuffer_writer.serialize_model({}, {str(i): x for i, x in enumerate(tensors)})
    interpreter: Any = Interpreter(
        model_content=content,
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    )
    try:
        interpreter.allocate_tensors()
        interpreter.invoke()
    except RuntimeError:
        return []  # it must be reported at run time
    return [
        interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details()
    ]
