"""Translation of the lowered IR to TFLite operators, by the rules in `converters`."""

from collections.abc import Sequence

import numpy as np

from mgekit.errors import UnsupportedError
from mgekit.export.tflite import folding
from mgekit.export.tflite.converters import CONVERTERS
from mgekit.export.tflite.layout_propagation import View, create_view
from mgekit.export.tflite.tflite_ir import create_constant
from mgekit.graph.registry import as_list
from mgekit.graph.shapes import Symbol, is_static, to_static_shape
from mgekit.onnx_ir.nodes import Graph, Node, Value
from mgekit.onnx_ir.rewrite import find_live_nodes
from mgekit.onnx_ir.traits import UNARY_DATA_MOVEMENT


def translate_graph(graph: Graph, inputs: Sequence[View]) -> list[View]:
    """Translate the live nodes of `graph`, and return its outputs."""
    views: dict[Value, View] = dict(zip(graph.inputs, inputs))

    def get_view(value: Value) -> View:
        if value not in views:
            views[value] = create_view(create_constant(value.array))
            views[value].stored.name = value.name
        return views[value]

    for node in find_live_nodes(graph):
        results = _translate_node(node, [get_view(x) if x else None for x in node.inputs])
        for value, result in zip(node.outputs, results):
            views[value] = _refine_shape(result, value)
            result.stored.name = result.stored.name or value.name or node.name
    return [get_view(value) for value in graph.outputs]


def _translate_node(node: Node, inputs: list[View | None]) -> list[View]:
    if (array := folding.fold_constant_node(node, inputs)) is not None:
        is_data_movement = node.op_type in UNARY_DATA_MOVEMENT
        params = inputs[0].stored.quantization if inputs[0] and is_data_movement else None
        return [create_view(create_constant(array, quantization=params))]
    shape_value = folding.fold_shape_arithmetic(node, inputs)
    if shape_value is not None and is_static(shape_value.ravel()):
        return [create_view(create_constant(shape_value.astype(np.int64)))]
    if node.op_type not in CONVERTERS:
        raise UnsupportedError(f"TFLite has no counterpart of ONNX's {node.op_type}")
    is_rounding = node.op_type in ("Round", "Floor", "Ceil") or "int" in node.outputs[0].dtype
    is_rounding &= node.op_type not in ("Shape", "Size")
    if is_rounding and node.inputs[0] and node.inputs[0].dtype == "float64":
        raise UnsupportedError(
            f"{node.op_type} rounds a float64 input, and TFLite has only float32"
        )
    try:
        results = as_list(CONVERTERS[node.op_type](*inputs, **node.attributes))
    except TypeError as error:  # an attribute that the rule does not know
        raise UnsupportedError(
            f"TFLite has no counterpart of ONNX's {node.op_type} "
            f"with the attributes {sorted(node.attributes)}"
        ) from error
    if any(0 not in y.shape and any(0 in x.shape for x in y.stored.inputs) for y in results):
        raise UnsupportedError(f"{node.op_type} computes a non-empty output from an empty input")
    return [
        View(x.stored, x.order, x.shape_value if shape_value is None else shape_value, x.source)
        for x in results
    ]


def _refine_shape(x: View, value: Value) -> View:
    """Replace the symbolic dimensions of `x` by those that shape inference found for `value`."""
    if value.dims is not None and len(value.dims) == x.rank and x.stored.op:
        inferred_dims = (value.dims[axis] for axis in x.order)
        x.stored.shape = tuple(
            new if isinstance(old, Symbol) else old
            for old, new in zip(x.stored.shape, inferred_dims)
        )
    if 0 in x.shape and is_static(x.shape):  # many kernels reject an empty tensor
        return create_view(create_constant(np.zeros(to_static_shape(x.shape), x.dtype)))
    return x
